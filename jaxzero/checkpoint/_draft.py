"""The leader's side of a save: it locks the folder, publishes the new step and drops old ones.

A step is drafted in a scratch folder with a random name, so two saves never write the same file.
Steps and scratch folders are renamed before they are deleted, so a half-deleted one cannot be
published or restored. That keeps checkpoints whole even where there are no locks. The lock is there
so that a second run is refused, and does not take the first one's draft for a crash's remains.
"""

import contextlib
import errno
import logging
import os
import shutil
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

from jaxzero.checkpoint import _folder
from jaxzero.checkpoint._manifest import MANIFEST

_SCRATCH = ".jaxzero-scratch"
_LOCK = ".jaxzero-lock"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)

_log = logging.getLogger("jaxzero")

# The steps in each folder after this process last saved there. Any others are another run's.
known_steps: dict[Path, set[int]] = {}


@contextlib.contextmanager
def scratch_for(root: Path, step: int) -> Iterator[Path]:
    """An empty scratch folder in `root`, which stays locked until the scratch folder is gone."""
    if _folder.is_one_step(root):
        raise FileExistsError(f"{root} is one step's own folder. Save to the folder above it.")
    created = [folder for folder in (root, *root.parents) if not folder.exists()]
    root.mkdir(parents=True, exist_ok=True)
    for folder in created:
        sync(folder.parent)
    with _locked(root):
        _check_place(root, step)
        stale = list(root.glob(f"{_SCRATCH}*"))
        scratch = root / f"{_SCRATCH}-{uuid.uuid4().hex}"
        scratch.mkdir()
        try:
            for folder in stale:
                remove(folder.rename(scratch / folder.name))
            yield scratch
        finally:
            remove(scratch)


def _check_place(root: Path, step: int) -> None:
    final, present = root / str(step), set(_folder.steps(root))
    if final.exists() and (not final.is_dir() or any(final.iterdir())):
        raise FileExistsError(
            f"{final} exists already. Save another step, or remove that first. If another run "
            "saved it, give each run its own folder."
        )
    if foreign := present - known_steps.get(root, present):
        warnings.warn(
            f"Another run saved steps {sorted(foreign)} in {root} since this run last saved there. "
            "Give each run its own folder, or they will drop and restore each other's steps.",
            stacklevel=1,
        )


@contextlib.contextmanager
def _locked(root: Path) -> Iterator[None]:
    """A POSIX lock: it ends with its process however that dies, and no forked child inherits it."""
    busy = BlockingIOError(
        f"Another run is saving to {root}, so nothing was saved. Give each run its own folder."
    )
    path = root / _LOCK
    with path.open("ab") as file:
        try:
            os.lockf(file.fileno(), os.F_TLOCK, 0)
            # The last holder may have removed this file between our opening and our locking it.
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                raise busy
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES, errno.ENOENT, errno.ESTALE):
                raise busy from error
            if error.errno not in _NO_LOCKS:
                raise
            _log.info("%s cannot be locked (%s), so it is used without a lock.", root, error)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def publish(draft: Path, final: Path) -> None:
    """Makes `draft` a checkpoint that survives a power failure."""
    for path in [*draft.rglob("*"), draft]:
        sync(path)
    draft.rename(final)
    known_steps[final.parent] = set(_folder.steps(final.parent))
    sync(final.parent)


def drop_old_steps(scratch: Path, step: int, keep: int | None) -> None:
    """Moves all but `keep` steps up to `step` into `scratch`, to be deleted with it."""
    root = scratch.parent
    ours = [s for s in _folder.steps(root) if s <= step and (root / str(s) / MANIFEST).exists()]
    for old in [] if keep is None else ours[:-keep]:
        (root / str(old)).rename(scratch / str(old))
    sync(root)  # Or a power failure could bring back a step whose files are gone.


def remove(folder: Path) -> None:
    """Deletes scratch data. A failure harms no checkpoint, so it is logged and not raised."""
    try:
        shutil.rmtree(folder)
    except OSError as error:
        if folder.exists():
            _log.warning("Could not delete %s: %s. The next save tries again.", folder, error)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
