"""A folder of numbered steps. Each appears and disappears by one rename, so none is partial."""

import os
import re
import shutil
from pathlib import Path

from jaxzero.checkpoint._manifest import MANIFEST

Directory = str | os.PathLike[str]

ARRAYS = "state"
_SCRATCH = ".jaxzero-scratch"


def resolve(directory: Directory) -> Path:
    if "://" in os.fspath(directory):
        raise ValueError(
            f"{os.fspath(directory)!r} is a URL. Pass a path on a file system that every process "
            "sees and that renames folders atomically."
        )
    return Path(directory).expanduser().resolve()


def steps(root: Path) -> list[int]:
    """The saved steps in order. A damaged one counts, or training would quietly start over."""
    if not root.exists():
        return []
    numbered = (path for path in root.iterdir() if re.fullmatch("0|[1-9][0-9]*", path.name))
    return sorted(int(p.name) for p in numbered if (p / MANIFEST).exists() or (p / ARRAYS).exists())


def latest_step(directory: Directory) -> int | None:
    """The newest step whose save was completed, or `None` if there is none."""
    return max(steps(resolve(directory)), default=None)


def find(directory: Directory, step: int | None) -> Path:
    """The folder of `step`, or of the newest. `directory` may be one step's own folder."""
    root = resolve(directory)
    if (root / MANIFEST).exists():
        if step is None or root.name == str(step):
            return root
        raise FileNotFoundError(
            f"{root} is one step's own folder. For step {step!r}, name the folder above it."
        )
    saved = steps(root)
    if not saved:
        raise FileNotFoundError(
            f"There is no checkpoint in {root}. To start afresh when there is none, ask "
            "jaxzero.checkpoint.latest_step first."
        )
    if step is not None and step not in saved:
        raise FileNotFoundError(f"There is no step {step!r} in {root}. Choose one of {saved}.")
    return root / str(saved[-1] if step is None else int(step))


def draft_of(root: Path, step: int) -> Path:
    return root / _SCRATCH / str(step)


def clear_scratch(root: Path) -> None:
    """Removes what an interrupted or failed save left behind."""
    shutil.rmtree(root / _SCRATCH, ignore_errors=True)


def publish(root: Path, step: int, keep: int | None) -> None:
    """Makes the draft of `step` a checkpoint, and only then drops all but `keep` steps up to it."""
    _sync(draft_of(root, step))
    draft_of(root, step).rename(root / str(step))
    _sync(root)
    ours = [saved for saved in steps(root) if (root / str(saved) / MANIFEST).exists()]
    for old in [] if keep is None else ours[: ours.index(step) + 1][:-keep]:
        (root / str(old)).rename(draft_of(root, old))


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
