"""Arrays to and from disk, through Orbax, with each process handling only its own shares.

JAX cannot shard an array unevenly. So a padded array is written as it is, and the stored one is
then cut to its true shape, which changes metadata only. Reading pads it again for the new N.
"""

import asyncio
import importlib
import itertools
import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxzero.checkpoint import _manifest
from jaxzero.checkpoint._folder import ARRAYS
from jaxzero.checkpoint._manifest import Entry, Manifest

Key = tuple[str, str]  # A section and a name.

_barriers = itertools.count()


def optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs the package {error.name}. Install it with: "
            "pip install orbax-checkpoint safetensors"
        ) from error


def _orbax() -> Any:
    return optional("orbax.checkpoint").v1


def barrier() -> None:
    """Waits for every process. It uses no device, so it is safe beside a running step."""
    if jax.process_count() > 1:
        wait = _orbax().multihost.sync_global_processes
        asyncio.run(wait("jaxzero", operation_id=str(next(_barriers))))


def from_every_process(numbers: list[int]) -> np.ndarray:
    row = np.array(numbers, np.uint32)
    return multihost_utils.process_allgather(row) if jax.process_count() > 1 else row[None]


def _local_checksum(x: Any, shape: list[int]) -> int:
    """The sum of this process's words of `x` within `shape`, counting repeated shards once."""
    if isinstance(x, jax.Array):
        total = 0
        for shard in (shard for shard in x.addressable_shards if not shard.replica_id):
            ends = zip(shard.index, shape, strict=True)
            real = tuple(slice(max(0, end - (at.start or 0))) for at, end in ends)
            total += _local_checksum(np.asarray(shard.data)[real], shape)
        return total % 2**32
    words = np.ascontiguousarray(x).reshape(-1).view(f"u{min(x.dtype.itemsize, 4)}")
    return int(words.sum(dtype=np.uint32))


def checksums(arrays: dict[Key, Any], entries: dict[Key, Entry]) -> list[int]:
    """Of global arrays, and of host arrays that every process holds."""
    leads = jax.process_index() == 0
    local = [
        _local_checksum(x, entries[key].shape) if leads or isinstance(x, jax.Array) else 0
        for key, x in arrays.items()
    ]
    return from_every_process(local).sum(axis=0, dtype=np.uint32).tolist() if local else []


def _nested(arrays: dict[Key, Any]) -> dict[str, dict[str, Any]]:
    tree: dict[str, dict[str, Any]] = {}
    for (section, name), x in arrays.items():
        if math.prod(x.shape):  # Orbax refuses an empty array. The manifest has all there is to it.
            tree.setdefault(section, {})[name] = x
    return tree


def start_writing(folder: Path, step: int, arrays: dict[Key, Any]) -> Callable[[], None]:
    """Copies this process's shares off its devices. The function returned waits for the write."""
    orbax = _orbax()
    context = orbax.Context()
    context.array.saving.enable_write_sharding_file = False  # It would name N.
    context.asynchronous.create_directories_asynchronously = False
    with context:
        tree = {**_nested(arrays), "step": step}
        return orbax.save_async(folder, tree, checkpointable_name=ARRAYS).result


def _open(folder: Path, key: Key) -> Any:
    store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder / ARRAYS}/"}}
    spec = {"driver": "zarr3", "kvstore": {**store, "path": "{}.{}/".format(*key)}}
    return optional("tensorstore").open({**spec, "fill_missing_data_reads": False}).result()


def finish_writing(folder: Path, shapes: dict[Key, list[int]]) -> None:
    """Cuts the padded arrays to their true `shapes`. One process does this, after all wrote."""
    if (marker := folder / "commit_success.txt").exists():
        _manifest.write_durably(marker, "Complete.\n")  # Orbax put an absolute path in it.
    # Listed as host arrays, they load with no template on any machine, and say nothing of N.
    listing = folder / ARRAYS / "_METADATA"
    metadata = json.loads(listing.read_bytes())
    for leaf in metadata["tree_metadata"].values():
        value = leaf["value_metadata"]
        value.pop("write_shape", None)
        value["value_type"] = value["value_type"].replace("jax.Array", "np.ndarray")
    _manifest.write_durably(listing, json.dumps(metadata))
    shutil.rmtree(folder / ARRAYS / "array_metadatas", ignore_errors=True)
    for key, shape in shapes.items():
        _open(folder, key).resize(exclusive_max=shape, resize_metadata_only=True).result()


def file_sizes(folder: Path) -> dict[str, int]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def read(folder: Path, manifest: Manifest, wanted: dict[Key, Any]) -> dict[Key, Any]:
    """Verified arrays. Each wanted value is a padded shape with a sharding, or else `None`."""
    entries = {key: manifest.arrays[key[0]][key[1]] for key in wanted}
    sizes = file_sizes(folder)
    for name, size in manifest.files.items():
        if sizes.get(name) != size:
            fault = (
                f"is truncated or changed ({sizes[name]} bytes of {size})"
                if name in sizes
                else "is missing"
            )
            raise _manifest.damaged(folder, f"{name} {fault}{_first_loss(folder, entries)}")

    def empty(entry: Entry) -> np.ndarray:  # Its shape and dtype, with no memory behind them.
        return np.broadcast_to(np.zeros((), jax.numpy.dtype(entry.dtype)), entry.shape)

    abstract = {key: empty(entries[key]) if like is None else like for key, like in wanted.items()}
    orbax, tree = _orbax(), _nested(abstract)
    context = orbax.Context()
    context.array.loading.enable_padding_and_truncation = True
    context.pytree.loading.partial_load = True
    try:
        with context:
            tree = orbax.load(folder, tree, checkpointable_name=ARRAYS) if tree else {}
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        if loss := _first_loss(folder, entries):
            raise _manifest.damaged(folder, f"its data is corrupt{loss}") from error
        raise

    def found(key: Key) -> Any:
        like: Any = abstract[key]
        if math.prod(like.shape):
            return tree[key[0]][key[1]]
        nothing = np.zeros(like.shape, like.dtype)
        return nothing if wanted[key] is None else jax.device_put(nothing, like.sharding)

    arrays = {key: found(key) for key in wanted}
    for (key, entry), checksum in zip(entries.items(), checksums(arrays, entries), strict=True):
        if checksum != entry.checksum:
            raise _manifest.damaged(folder, f"{label(key[0], entry.path)} fails its checksum")
    return arrays


def label(section: str, path: list[str]) -> str:
    return f"{section} leaf {'/'.join(path)!r}"


def _first_loss(folder: Path, entries: dict[Key, Entry]) -> str:
    for key, entry in entries.items():
        try:
            if math.prod(entry.shape):
                _open(folder, key).read().result()
        except (OSError, ValueError):
            return f", so {label(key[0], entry.path)} cannot be read"
    return ""
