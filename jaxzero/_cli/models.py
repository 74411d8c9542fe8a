"""A model's shapes from what the user names, reading headers only."""

import json
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxzero._cli.units import parse_count
from jaxzero._context import is_count
from jaxzero.checkpoint import _folder, _manifest

Shapes = dict[str, jax.ShapeDtypeStruct]

_MOST_HEADER_BYTES = 100_000_000  # The safetensors format's own limit.
_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}


def shapes_of(model: str, n: int, dtype: Any) -> Shapes:
    """The parameters of `model`. With a `dtype`, the floating-point ones take that."""
    path = Path(model).expanduser()
    if model and path.exists():
        shapes = _from_folder(path) if path.is_dir() else _from_file(path)
    elif count := parse_count(model):
        if count < 1000:
            raise ValueError(f"{model!r} is too few parameters. Write it with a unit, as 7.5B.")
        shapes = _from_count(count, n)
    else:
        raise ValueError(f"{model!r} is neither a file, a folder, nor a count such as 7.5B.")
    if not shapes:
        raise ValueError(f"{model!r} holds no tensors. Name a model's safetensors file.")
    floats = {name for name, x in shapes.items() if dtype and jnp.issubdtype(x.dtype, jnp.floating)}
    return {name: x.update(dtype=dtype) if name in floats else x for name, x in shapes.items()}


def _from_count(count: int, n: int) -> Shapes:
    """About a hundred square matrices, as in a transformer, with exactly `count` elements."""
    width = max(1, math.isqrt(count // 100))
    width = width // n * n or width
    matrices, rest = divmod(count, width * width)
    shapes: dict[str, tuple[int, ...]] = {f"matrix{i}": (width, width) for i in range(matrices)}
    shapes |= {"rows": (rest // width, width), "vector": (rest % width,)}
    return {name: jax.ShapeDtypeStruct(s, jnp.bfloat16) for name, s in shapes.items() if all(s)}


def _from_folder(path: Path) -> Shapes:
    if (path / _manifest.MANIFEST).exists() or _folder.steps(path):
        entries = _manifest.read(_folder.find(path, None)).arrays["masters"]
        return {
            name: jax.ShapeDtypeStruct(e.shape, jnp.dtype(e.stands_for))
            for name, e in entries.items()
        }
    indexes = sorted(path.glob("*.safetensors.index.json"))
    files = sorted(file for file in path.glob("*.safetensors") if not file.name.startswith("."))
    if len(indexes) > 1:
        raise ValueError(
            f"{path} holds several indexes. Name one: {', '.join(i.name for i in indexes)}."
        )
    if not files and not indexes:
        raise ValueError(f"{path} holds neither safetensors files nor a jaxzero checkpoint.")
    return _from_index(indexes[0]) if indexes else _merged(files)


def _from_file(path: Path) -> Shapes:
    if path.name == _manifest.MANIFEST:
        return _from_folder(path.parent)
    return _from_index(path) if path.suffix.lower() == ".json" else _from_header(path)


def _from_index(path: Path) -> Shapes:
    try:
        if path.stat().st_size > _MOST_HEADER_BYTES:
            raise ValueError("it is too large")
        weight_map = json.loads(path.read_bytes())["weight_map"]
        files = sorted({path.parent / name for name in weight_map.values()})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is not a safetensors index with a weight_map: {error}") from error
    if absent := [file.name for file in files if not file.is_file()]:
        raise ValueError(f"{path} names {absent[0]!r}, which is not beside it. Download that too.")
    shapes = _merged(files)
    if lost := weight_map.keys() - shapes.keys():
        raise ValueError(f"{path} lists {min(lost)!r}, which none of its files holds.")
    return shapes


def _merged(files: list[Path]) -> Shapes:
    shapes: Shapes = {}
    for file in files:
        more = _from_header(file)
        if twice := more.keys() & shapes.keys():
            raise ValueError(
                f"{min(twice)!r} is in {file.name} and in another file. "
                "Name one model's file or index."
            )
        shapes |= more
    return shapes


def _from_header(path: Path) -> Shapes:
    def wrong(cause: str) -> ValueError:
        return ValueError(f"{path} is not a valid safetensors file: {cause}. Download it again.")

    with path.open("rb") as file:
        start = file.read(8)
        length = int.from_bytes(start, "little")
        if start == b"version ":
            raise ValueError(f"{path} is a Git LFS pointer. Fetch the file with git lfs pull.")
        if length > _MOST_HEADER_BYTES:
            raise wrong(f"its header claims {length:,} bytes")
        text = file.read(length)
    if len(start) < 8 or len(text) < length:
        raise wrong("its header is truncated")
    try:
        tensors = {name: x for name, x in json.loads(text).items() if name != "__metadata__"}
    except (ValueError, AttributeError, RecursionError):
        raise wrong("its header is not a JSON object") from None

    shapes = {}
    for name, tensor in tensors.items():
        try:
            shape, dtype = tuple(tensor["shape"]), jnp.dtype(_DTYPES[tensor["dtype"]])
            begin, end = tensor["data_offsets"]
            fits = (
                all(is_count(d, 0) for d in shape)
                and math.prod(shape) * dtype.itemsize == end - begin
            )
        except (KeyError, TypeError, ValueError):
            fits = False
        if not fits:
            raise wrong(f"the dtype, shape and offsets of {name!r:.80} are unknown or disagree")
        shapes[name] = jax.ShapeDtypeStruct(shape, dtype)
    return shapes
