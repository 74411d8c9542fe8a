"""A model's shapes from what the user names, reading headers only."""

import json
import math
import os
import re
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxzero._cli import headers
from jaxzero._cli.headers import Shapes
from jaxzero._cli.units import LARGEST, parse_count
from jaxzero.checkpoint import _folder, _manifest

_PART = re.compile(r"(.*?)(\d+)-of-(\d+)(.*)")  # As in model-00001-of-00002.
# Names that libraries give to a whole model, or to an adapter for one.
_OWN_MODEL = re.compile(r"(^|_)model($|\.)|consolidated|adapter|lora", re.IGNORECASE)


def shapes_of(model: str, n: int, dtype: Any) -> Shapes:
    """The parameters of `model`. With a `dtype`, the floating-point ones take that."""
    path = _folder.local_path(model)
    if model and os.path.exists(path):  # Path.exists raises for text too long to be a name.
        shapes = _from_folder(path) if path.is_dir() else _from_file(path)
    elif count := parse_count(model):
        if count < 1000:
            raise ValueError(f"{model!r} is too few parameters. Write it with a unit, as 7.5B.")
        if count > LARGEST:
            raise ValueError(f"{model!r:.40} is too many parameters. The most is {LARGEST:.0e}.")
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
    if _folder.is_one_step(path) or _folder.steps(path):
        entries = _manifest.read(_folder.find(path, None)).arrays["masters"]
        return {
            name: jax.ShapeDtypeStruct(e.shape, jnp.dtype(e.stands_for))
            for name, e in entries.items()
        }
    visible = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    indexes = [file for file in visible if file.match("*.safetensors.index*.json")]
    files = [file for file in visible if file.suffix == ".safetensors"]
    if len(indexes) > 1:
        raise ValueError(f"{path} holds several indexes. Name one: {_names(indexes)}.")
    if indexes or files:
        return _from_index(indexes[0]) if indexes else _from_parts(path, files)
    if others := [file for file in visible if file.suffix.lower() in headers.OTHER_FORMATS]:
        raise ValueError(
            f"{path} holds {others[0].name}, but no safetensors file. {headers.CONVERT}"
        )
    raise ValueError(f"{path} holds neither safetensors files nor a jaxzero checkpoint.")


def _from_parts(folder: Path, files: list[Path]) -> Shapes:
    """The files of a folder with no index, if their names allow that they are one whole model."""
    series: dict[str, list[Path]] = {}
    for file in files:
        series.setdefault(_series_of(file), []).append(file)
    if len(series) > 1 and any(_OWN_MODEL.search(f.stem) or _PART.match(f.stem) for f in files):
        raise ValueError(
            f"{folder} holds several models: {_names([parts[0] for parts in series.values()])}. "
            "Which one is meant? Name its file."
        )
    if _PART.match(files[0].stem):
        _require_all_parts(files)
    shapes = _merged(files)
    if len(series) > 1:
        _note(f"counting {_names(files)} as one model. If they are not, name one file.")
    return shapes


def _series_of(file: Path) -> str:
    """What the names of one model's numbered files have in common."""
    if part := _PART.match(file.stem):
        return f"{part[1]}*-of-{part[3]}{part[4]}"
    return re.sub(r"(?<![a-z\d])\d+$", "*", file.stem)


def _require_all_parts(files: list[Path]) -> None:
    parts = [part for file in files if (part := _PART.match(file.stem))]
    numbers, total = sorted(int(part[2]) for part in parts), int(parts[0][3])
    # Some writers count from 0, and end either at the total or just before it.
    first = min(numbers[0], 1)
    if len(numbers) < total or numbers != list(range(first, first + len(numbers))):
        raise ValueError(
            f"{files[0].parent} holds only parts {numbers} of {total} of {files[0].name}. "
            "Download the rest."
        )


def _from_file(path: Path) -> Shapes:
    if path.name == _manifest.MANIFEST:
        return _from_folder(path.parent)
    if path.suffix.lower() == ".json":
        return _from_index(path)
    if path.suffix != ".safetensors" or not _PART.match(path.stem):
        return headers.read(path)
    series = _series_of(path)
    files = sorted(f for f in path.parent.glob("*.safetensors") if _series_of(f) == series)
    _require_all_parts(files)
    _note(f"{path.name} is part of a model, so all its parts are counted.")
    return _merged(files)


def _from_index(path: Path) -> Shapes:
    try:
        if path.stat().st_size > headers.MOST_HEADER_BYTES:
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
        more = headers.read(file)
        if twice := more.keys() & shapes.keys():
            raise ValueError(
                f"{min(twice)!r} is in {file.name} and in another file. "
                "Name one model's file or index."
            )
        shapes |= more
    return shapes


def _names(files: list[Path]) -> str:
    return ", ".join(file.name for file in files)


def _note(text: str) -> None:
    print(f"jaxzero: {text}", file=sys.stderr)
