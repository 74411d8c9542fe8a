"""Writing a checkpoint."""

import concurrent.futures
import dataclasses
import json
import operator
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxzero._context import is_count, require
from jaxzero._share import is_share
from jaxzero._split import is_key
from jaxzero._unshard import as_shares
from jaxzero._zero import ZeroTransformation, engine_of
from jaxzero.checkpoint import _extra, _folder, _manifest, _storage
from jaxzero.checkpoint._manifest import Entry, Manifest, leaves_by_path, name_of
from jaxzero.checkpoint._storage import Key


class SaveHandle:
    """A save that is under way, or over."""

    def __init__(self, finish: Callable[[], None]) -> None:
        writer = concurrent.futures.ThreadPoolExecutor(1, "jaxzero-checkpoint")
        self._outcome = writer.submit(finish)
        writer.shutdown(wait=False)

    def wait(self) -> None:
        """Returns once the checkpoint is on disk, or raises what went wrong."""
        self._outcome.exception()  # An interrupt here leaves the save among the unfinished.
        if self in _unfinished:
            _unfinished.remove(self)
        self._outcome.result()


# Processes meet at barriers during a save, so they must all do their saves in the same order.
_unfinished: list[SaveHandle] = []


def save(
    directory: _folder.Directory,
    step: int,
    tx: ZeroTransformation,
    params: Any,
    state: Any,
    *,
    extra: Any = None,
    keep: int | None = 3,
    background: bool = False,
) -> SaveHandle:
    """Saves `directory/step`, which knows nothing of N, the stage or the buckets.

    Every process must call this. It first waits for an earlier save, and raises its error if no
    one has seen that.

    Args:
        directory: A folder that every process sees. It is made if need be.
        step: A step that is not there yet.
        tx: From `jaxzero.zero`.
        params: Whole or shares, or stacked by `jax.pmap`.
        state: Their state.
        extra: A pytree of arrays, JSON values and bytes, the same on every process.
        keep: How many steps up to this one stay once it is safe. Later ones are left alone, and
            `None` keeps them all.
        background: Return as soon as `params` and `state` may be donated. Call `wait` on the
            result before the program ends.
    """
    context, root = engine_of(tx).context, _folder.resolve(directory)
    if getattr(step, "shape", None) == () and np.issubdtype(step.dtype, np.integer):  # type: ignore[attr-defined]
        step = operator.index(step)
    require(is_count(step, 0), "step", step, "a whole number, 0 or more")
    require(keep is None or is_count(keep, 1), "keep", keep, "a whole number, 1 or more, or None")
    arrays, manifest = _contents(context, step, params, state, extra)

    for earlier in list(_unfinished):
        earlier.wait()
    final = root / str(step)
    if final.exists() and (not final.is_dir() or any(final.iterdir())):
        raise FileExistsError(f"{final} exists already. Save another step, or remove that first.")
    root.mkdir(parents=True, exist_ok=True)
    if jax.process_index() == 0:
        _folder.clear_scratch(root)
    _storage.from_every_process([0])  # No one writes until the scratch folder is clear.

    true_shapes = {
        (section, name): manifest.arrays[section][name].shape for section, name in arrays
    }
    padded = {key: shape for key, shape in true_shapes.items() if list(arrays[key].shape) != shape}
    written = _storage.start_writing(_folder.draft_of(root, step), step, arrays)
    handle = SaveHandle(lambda: _finish(root, manifest, padded, keep, written))
    _unfinished.append(handle)
    if not background:
        handle.wait()
    return handle


def _contents(
    context: Any, step: int, params: Any, state: Any, extra: Any
) -> tuple[dict[Key, Any], Manifest]:
    extra_arrays: list[tuple[list[str], Any]] = []
    encoded = _extra.encode(extra, extra_arrays)
    _, whole = as_shares(context, params, state)
    sections = {
        "masters": leaves_by_path(whole.masters),
        "inner_state": leaves_by_path(whole.inner_state),
        "loss_scale": leaves_by_path(whole.loss_scale if context.loss_scale else None),
        "skips": leaves_by_path(None if context.loss_scale else whole.loss_scale),
        "extra": extra_arrays,
    }
    dtypes = (slot.dtype.name for slot in state.layout.slots)
    arrays, entries = {}, {}
    for section, leaves in sections.items():
        for path, leaf in leaves:
            x, shape = leaf.data if is_share(leaf) else leaf, leaf.shape
            stands_for = next(dtypes) if section == "masters" else None
            if is_key(x.dtype):
                stands_for, x = str(jax.random.key_impl(x)), jax.random.key_data(x)
                shape = x.shape
            if section == "extra" and getattr(x, "is_fully_addressable", True):
                x = np.array(x)
            key = (section, name_of(path))
            if key in arrays:
                raise ValueError(
                    f"Two leaves are both named {_storage.label(section, path)}. Rename one."
                )
            arrays[key], entries[key] = x, Entry(path, list(shape), x.dtype.name, 0, stands_for)

    _require_same_everywhere(
        step, encoded, [x for x in arrays.values() if isinstance(x, np.ndarray)]
    )
    listed: dict[str, dict[str, Entry]] = {section: {} for section in sections}
    for (key, entry), checksum in zip(
        entries.items(), _storage.checksums(arrays, entries), strict=True
    ):
        listed[key[0]][key[1]] = dataclasses.replace(entry, checksum=checksum)
    return arrays, Manifest(step, listed, encoded, files={})


def _require_same_everywhere(step: int, encoded: Any, host_arrays: list[np.ndarray]) -> None:
    digest = zlib.crc32(json.dumps([step, encoded]).encode())
    for x in host_arrays:
        digest = zlib.crc32(x.tobytes(), digest)
    if len(np.unique(_storage.from_every_process([digest]))) > 1:
        raise ValueError(
            "step or extra differs between processes, and only one of each is saved. Gather what "
            "differs first, as with jax.experimental.multihost_utils.process_allgather."
        )


def _finish(
    root: Path,
    manifest: Manifest,
    padded: dict[Key, list[int]],
    keep: int | None,
    written: Callable[[], None],
) -> None:
    draft, final = _folder.draft_of(root, manifest.step), root / str(manifest.step)
    leads = jax.process_index() == 0
    try:
        written()
        try:
            if leads:
                _storage.finish_writing(draft, padded)
                _manifest.write(
                    draft, dataclasses.replace(manifest, files=_storage.file_sizes(draft))
                )
                _folder.publish(root, manifest.step, keep)
        finally:
            _storage.barrier()
        if not leads and not (final / _manifest.MANIFEST).exists():
            raise OSError("process 0 failed, or does not see the same folder")
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        raise OSError(
            f"Could not save {final}: {error}. Earlier checkpoints are unharmed. Check that the "
            "folder is writable and that its disk has room."
        ) from error
    finally:
        if leads:
            _folder.clear_scratch(root)
