"""Which line of the user's model an operation comes from."""

import re
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jax.extend import source_info_util

from jaxzero._ir.graph import Op

_OURS = str(Path(__file__).parents[1])
_COMMAND = str(Path(_OURS, "_cli"))  # It plans with a model of its own.
_LIBRARIES = sysconfig.get_path("purelib")
_FRAME = re.compile(r"^(.*?):(\d+)(?::\d+)? \((.*)\)$", re.MULTILINE)


def is_library_code(jaxpr: Any) -> bool:
    """Whether this is a function such as `jax.nn.gelu`, whose own lines tell a user little."""
    return (jaxpr.debug_info.func_filename or "").startswith(_LIBRARIES)


def source_line(op: Op) -> str:
    """As in "model.py:12 (attention)". It is a line of a library only if the whole model is."""
    info = source_info_util.SourceInfo(op.origin.traceback, op.origin.scope)
    return _innermost(_FRAME.findall(source_info_util.summarize(info, 100)))


def failing_line(error: BaseException) -> str:
    """The line of the model that has raised `error`."""
    frames = [
        (x.filename, str(x.lineno), x.name) for x in traceback.extract_tb(error.__traceback__)
    ]
    return _innermost([frame for frame in frames if not frame[0].startswith(_OURS)])


def _innermost(stack: Sequence[tuple[str, str, str]]) -> str:
    frames = []
    for path, line, function in reversed(stack):
        is_a_model = path.startswith(_COMMAND)
        if path.startswith(_OURS) and not is_a_model:
            break
        is_library = path.startswith(_LIBRARIES) and not is_a_model
        frames.append((is_library, f"{Path(path).name}:{line} ({function})"))
    return min(frames, key=lambda frame: frame[0], default=(True, "jaxzero"))[1]
