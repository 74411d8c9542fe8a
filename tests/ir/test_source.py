"""A line of the model is found through the frameworks that run it."""

import pytest

from jaxzero._ir import source
from jaxzero._sharding.internals import Frame


@pytest.mark.parametrize(
    ("callers", "expected"),
    [
        ("user optax", 0),
        ("user flax user flax", 2),
        ("user keras keras_hub keras keras_hub keras_hub keras keras", 5),
        ("user torchax torch transformers torch transformers torch torchax", 5),
        ("user torchax torch transformers torch user torch torchax", 5),
        ("flax flax", 1),
    ],
)
def test_the_line_is_the_innermost_of_the_models_own_code(callers, expected):
    folders = ("/home" if x == "user" else f"{source._LIBRARIES}/{x}" for x in callers.split())
    stack = [Frame(f"{folder}/a.py", line, "f") for line, folder in enumerate(folders)]
    assert source._innermost(stack) == f"a.py:{expected} (f)"
