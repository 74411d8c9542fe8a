"""Names the line of the user's model that an operation comes from, for plans and errors.

A line is given as "model.py:12 (attention)". It is the innermost line of the model's own code,
which is either the user's or that of an installed model. An installed model is told from the
framework that runs it because the framework both calls it and is called by it:

    train.py -> framework -> model zoo -> framework       the line is the model zoo's
    train.py -> framework                                 the line is in train.py
"""

import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxzero._ir.graph import Op
from jaxzero._sharding.internals import Frame, user_frames

_OURS = str(Path(__file__).parents[1])
# `jaxzero plan` has a model of its own, which counts as a user's.
_COMMAND = str(Path(_OURS, "_plan", "cli"))
_LIBRARIES = sysconfig.get_path("purelib")


def is_library_code(jaxpr: Any) -> bool:
    """Whether this is a function such as `jax.nn.gelu`, whose own lines tell a user little."""
    return (jaxpr.debug_info.func_filename or "").startswith(_LIBRARIES)


def source_line(op: Op) -> str:
    return _innermost(user_frames(op.origin.traceback))


def failing_line(error: BaseException) -> str:
    """Returns the line of the model that has raised `error`."""
    stack = traceback.extract_tb(error.__traceback__)
    frames = (Frame(x.filename, x.lineno or 0, x.name) for x in stack)
    return _innermost([frame for frame in frames if not frame.path.startswith(_OURS)])


def _innermost(stack: Sequence[Frame]) -> str:
    user, installed = None, list[Frame]()  # The user's innermost frame, and those that it calls.
    for frame in reversed(stack):
        is_our_model = frame.path.startswith(_COMMAND)
        if frame.path.startswith(_OURS) and not is_our_model:
            break  # This is where jaxzero called the model, so the outer frames are not its.
        if is_our_model or not frame.path.startswith(_LIBRARIES):
            user = frame
            break
        installed.insert(0, frame)
    found = _in_an_installed_model(installed) or user or next(reversed(installed), None)
    return f"{Path(found.path).name}:{found.line} ({found.function})" if found else "jaxzero"


def _in_an_installed_model(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the last package to be entered that calls back into an earlier one."""
    packages = [Path(frame.path).relative_to(_LIBRARIES).parts[0] for frame in frames]
    entered = list(map(packages.index, packages))
    calling_back = [i for i in range(len(frames) - 1) if entered[i + 1] < entered[i]]
    return frames[max(calling_back, key=lambda i: (entered[i], i))] if calling_back else None
