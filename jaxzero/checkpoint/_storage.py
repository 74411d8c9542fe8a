"""Arrays to and from disk, through Orbax, with each process handling only its own shards.

JAX cannot shard an array unevenly. So a padded array is written as it is, and the stored one is
then cut to its true shape, which changes metadata only. Reading pads it again for the new N.
"""

import dataclasses
import functools
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxzero.checkpoint import _manifest
from jaxzero.checkpoint._checksum import checksums
from jaxzero.checkpoint._folder import ARRAYS
from jaxzero.checkpoint._manifest import Entry, Manifest
from jaxzero.checkpoint._optional import optional, orbax

Key = tuple[str, str]  # A section and a name.

_MISREAD_PATHS = {
    r"\\": "TensorStore reads a backslash as a slash",
    r"[\ud800-\udfff]": "TensorStore needs a name in UTF-8",
    r"\.__lock(/|$)": "TensorStore reserves names that end in .__lock",
    r"^/(gs|s3|az|hf)/": "Orbax takes it for the URL of an object store",
}


def require_usable(folder: Path) -> None:
    """Refuses a folder that Orbax or TensorStore would take for another, or cannot name."""
    for pattern, cause in _MISREAD_PATHS.items():
        if re.search(pattern, str(folder)):
            raise ValueError(
                f"{str(folder)!r} cannot hold checkpoints: {cause}. Rename it, or choose another."
            )


@functools.cache
def _literal_path() -> type:
    """A path class for Orbax, whose own reads `[` and `*` in a folder's name as a pattern."""

    def glob(self: Any, pattern: str) -> Iterator[Any]:
        return map(type(self), Path(self).glob(pattern))

    return type("LiteralPath", (type(optional("etils.epath").Path()),), {"glob": glob})


def _context() -> Any:
    context = orbax().Context()
    context.file_options.path_class = _literal_path()
    context.asynchronous.create_directories_asynchronously = False
    context.array.saving.enable_write_sharding_file = False  # It would name N.
    # So would this. Processes also poll for its folder, and stall where "not found" is cached.
    context.array.saving.array_metadata_store = None
    context.array.loading.enable_padding_and_truncation = True
    context.pytree.loading.partial_load = True
    return context


def _nested(arrays: dict[Key, Any]) -> dict[str, dict[str, Any]]:
    tree: dict[str, dict[str, Any]] = {}
    for (section, name), x in arrays.items():
        if math.prod(x.shape):  # Orbax refuses an empty array. The manifest has all there is to it.
            tree.setdefault(section, {})[name] = x
    return tree


def start_writing(folder: Path, step: int, arrays: dict[Key, Any]) -> Callable[[], None]:
    """Copies this process's shards off its devices. The function returned waits for the write."""
    with _context():
        tree = {**_nested(arrays), "step": step}
        return orbax().save_async(folder, tree, checkpointable_name=ARRAYS).result


def _open(folder: Path, key: Key) -> Any:
    store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder / ARRAYS}/"}}
    spec = {"driver": "zarr3", "kvstore": {**store, "path": "{}.{}/".format(*key)}}
    return optional("tensorstore").open({**spec, "fill_missing_data_reads": False}).result()


def finish_writing(folder: Path, manifest: Manifest, padded: list[Key]) -> None:
    """Cuts `padded` arrays to their true shapes and adds the manifest, once all have written."""
    if (marker := folder / "commit_success.txt").exists():
        marker.write_text("Complete.\n", "utf-8")  # Orbax put an absolute path in it.
    # Listed as host arrays, they load with no template on any machine, and say nothing of N.
    listing = folder / ARRAYS / "_METADATA"
    metadata = json.loads(listing.read_bytes())
    for leaf in metadata["tree_metadata"].values():
        value = leaf["value_metadata"]
        value.pop("write_shape", None)
        value["value_type"] = value["value_type"].replace("jax.Array", "np.ndarray")
    listing.write_text(json.dumps(metadata), "utf-8")
    for section, name in padded:
        shape = manifest.arrays[section][name].shape
        stored = _open(folder, (section, name))
        stored.resize(exclusive_max=shape, resize_metadata_only=True).result()
    sizes = _file_sizes(folder)
    crcs = {name: _crc(folder / name) for name in sizes if name.endswith("_METADATA")}
    _manifest.write(folder, dataclasses.replace(manifest, files=sizes, metadata_crc32=crcs))


def verify(folder: Path) -> None:
    """Opens every array as a restore would, and checks that none of its chunks is missing."""
    manifest = _manifest.read(folder)
    with _context():
        listed = orbax().metadata(folder, checkpointable_name=ARRAYS).metadata
    for section, entries in manifest.arrays.items():
        for name, entry in entries.items():
            if not math.prod(entry.shape):
                continue
            found, leaf = listed[section][name], label(section, entry.path)
            if (list(found.shape), np.dtype(found.dtype).name) != (entry.shape, entry.dtype):
                raise OSError(f"{leaf} was stored as {found.dtype}{list(found.shape)}")
            stored = _open(folder, (section, name)).storage_statistics(query_fully_stored=True)
            if not stored.result().fully_stored:
                raise OSError(f"part of {leaf} is missing, as when processes see different folders")


def _file_sizes(folder: Path) -> dict[str, int]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}


def _crc(file: Path) -> int:
    return zlib.crc32(file.read_bytes())


def _check_files(folder: Path, manifest: Manifest, entries: dict[Key, Entry]) -> None:
    sizes = _file_sizes(folder)
    for name, size in manifest.files.items():
        if sizes.get(name) != size:
            fault = (
                f"is truncated or changed ({sizes[name]} bytes of {size})"
                if name in sizes
                else "is missing"
            )
            raise _manifest.damaged(folder, f"{name} {fault}{_first_loss(folder, entries)}")
    for name, crc in manifest.metadata_crc32.items():
        if _crc(folder / name) != crc:
            raise _manifest.damaged(folder, f"{name} fails its checksum")


def read(folder: Path, manifest: Manifest, wanted: dict[Key, Any]) -> dict[Key, Any]:
    """Verified arrays. Each wanted value is a padded shape with a sharding, or else `None`."""
    require_usable(folder)
    entries = {key: manifest.arrays[key[0]][key[1]] for key in wanted}
    _check_files(folder, manifest, entries)

    def empty(entry: Entry) -> np.ndarray:  # Its shape and dtype, with no memory behind them.
        return np.broadcast_to(np.zeros((), jax.numpy.dtype(entry.dtype)), entry.shape)

    abstract = {key: empty(entries[key]) if like is None else like for key, like in wanted.items()}
    context, tree = _context(), _nested(abstract)
    try:
        with context:
            tree = orbax().load(folder, tree, checkpointable_name=ARRAYS) if tree else {}
    except (ValueError, LookupError, TypeError, AssertionError, OSError) as error:
        if loss := _first_loss(folder, entries):
            raise _manifest.damaged(folder, f"its data is corrupt{loss}") from error
        if manifest.metadata_crc32 or isinstance(error, OSError):
            raise  # The files are as they were saved, so the cause lies elsewhere.
        raise _manifest.damaged(folder, f"Orbax cannot read its metadata ({error!r})") from error

    def found(key: Key) -> Any:
        like: Any = abstract[key]
        if not math.prod(like.shape):
            nothing = np.zeros(like.shape, like.dtype)
            return nothing if wanted[key] is None else jax.device_put(nothing, like.sharding)
        x = tree.get(key[0], {}).get(key[1])
        if not isinstance(x, jax.Array | np.ndarray | np.generic):
            leaf = label(key[0], entries[key].path)
            raise _manifest.damaged(folder, f"Orbax's metadata does not list {leaf}")
        return x

    arrays = {key: found(key) for key in wanted}
    sums = checksums([(arrays[key], e.shape) for key, e in entries.items()], manifest.version)
    for (key, entry), checksum in zip(entries.items(), sums, strict=True):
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
        except (OSError, ValueError) as error:
            return f", so {label(key[0], entry.path)} cannot be read ({error!s:.300})"
    return ""
