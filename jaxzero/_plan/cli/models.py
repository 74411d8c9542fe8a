"""Finds the shapes of the model that the user names, without reading any weights."""

import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxzero._plan.cli import config, hub
from jaxzero._plan.cli.decoder import ADAPTER, Decoder
from jaxzero._sharding.types import DType
from jaxzero._sharding.units import LARGEST, parse_count
from jaxzero.checkpoint import _paths
from jaxzero.checkpoint._safetensors import _tensors
from jaxzero.checkpoint._safetensors._headers import Shapes
from jaxzero.checkpoint._steps import _folder, _manifest


class ModelShapes(NamedTuple):
    """The shapes of a model's weights, by name.

    Attributes:
        decoder: What is needed to count activations. Only a config gives it.
        is_text_only: Whether the model has other parts, such as vision, which are left out.
    """

    shapes: Shapes
    decoder: Decoder | None = None
    is_text_only: bool = False


def read(name: str, n: int, dtype: DType | None = None, needs_decoder: bool = False) -> ModelShapes:
    """Reads the model `name`, for `n` devices. Floating-point weights take `dtype`, if given."""
    model = _find(name, n, dtype, needs_decoder)
    if not model.shapes:
        raise ValueError(f"{name!r} holds no tensors. Name a model's safetensors file.")
    if needs_decoder and not model.decoder:
        raise ValueError(
            f"--tokens needs the model's {config.NAME}, and {name!r} has none. Name that file, a "
            "folder with it, or a model on the Hub. For any other model, use step.plan in Python."
        )
    if not model.decoder and any(".experts." in tensor for tensor in model.shapes):
        _note("the peak counts one tensor of experts at a time. For whole layers, use step.plan.")
    floats = (k for k, x in model.shapes.items() if dtype and jnp.issubdtype(x.dtype, jnp.floating))
    cast = {k: model.shapes[k].update(dtype=dtype) for k in floats}
    return model._replace(shapes=model.shapes | cast)


def adapters(shapes: Shapes, rank: int) -> Shapes:
    """The shapes of two LoRA matrices for each matrix of a layer.

    A matrix counts as a layer's if it is in a stack, or if it has a number in its name.
    """
    found = {}
    for name, x in shapes.items():
        if config.is_stack(name):
            is_adapted = x.ndim > 2 and not name.endswith("router")
        else:
            is_adapted = x.ndim == 3 or (x.ndim == 2 and any(map(str.isdigit, name)))
        if is_adapted and min(x.shape) > (not config.is_stack(name)):
            dtype = x.dtype if x.dtype in (jnp.float16, jnp.float32) else jnp.bfloat16
            sides = (*x.shape[:-1], rank), (*x.shape[:-2], rank, x.shape[-1])
            for suffix, shape in zip(ADAPTER, sides, strict=True):
                found[name + suffix] = jax.ShapeDtypeStruct(shape, dtype)
    if not found:
        raise ValueError(f"--lora finds no layers' matrices in this model. Name its {config.NAME}.")
    return found


def tensor_parallel(shapes: Shapes, axis: str, n: int) -> dict[str, P]:
    """Specs that split each matrix, or stack of them, on the longest side that `n` divides."""
    specs = dict.fromkeys(shapes, P())
    matrices = {name: x for name, x in shapes.items() if x.ndim >= 2 + config.is_stack(name)}
    for name, x in matrices.items():
        if even := [dim for dim in (x.ndim - 1, x.ndim - 2) if x.shape[dim] % n == 0]:
            specs[name] = P(*[None] * max(even, key=x.shape.__getitem__), axis)
    if uneven := [name for name in matrices if specs[name] == P()]:
        _note(
            f"--model-axis {n} divides neither side of {len(uneven):,} of the matrices, such as "
            f"{uneven[0]!r}, of shape {shapes[uneven[0]].shape}. It leaves those unsplit."
        )
    return specs


def _from_count(text: str, count: int, n: int) -> Shapes:
    """About a hundred square matrices, as in a transformer, with exactly `count` elements."""
    if count < 1000:
        raise ValueError(f"{text!r} is too few parameters. Write it with a unit, as 7.5B.")
    if count > LARGEST:
        raise ValueError(f"{text!r:.40} is too many parameters. The most is {LARGEST:.0e}.")
    width = max(1, math.isqrt(count // 100))
    width = width // n * n or width
    matrices, rest = divmod(count, width * width)
    shapes: dict[str, tuple[int, ...]] = {f"matrix{i}": (width, width) for i in range(matrices)}
    shapes |= {"rows": (rest // width, width), "vector": (rest % width,)}
    return {name: jax.ShapeDtypeStruct(s, jnp.bfloat16) for name, s in shapes.items() if all(s)}


def _find(name: str, n: int, dtype: DType | None, needs_decoder: bool) -> ModelShapes:
    def either(found: config.Config | None, tensors: Callable[[], Shapes]) -> ModelShapes:
        if found is None:
            return ModelShapes(tensors())
        if needs_decoder or found.says_more_than_tensors or not (shapes := tensors()):
            return ModelShapes(found.shapes(dtype, _note), found.decoder(), found.is_text_only)
        if found.is_quantized:
            _note("the model is quantized. Packed tensors have fewer elements than parameters.")
        head = shapes.get("lm_head.weight") if found.values.get("tie_word_embeddings") else None
        if head is not None and list(shapes.values()).count(head) > 1:
            del shapes["lm_head.weight"]
            _note("the config ties lm_head.weight to the embedding, so it is not counted.")
        return ModelShapes(shapes)

    path = _paths.location(name)
    # Path.exists raises for text too long to be a name.
    if not (path.exists() if _paths.in_bucket(path) else name and os.path.exists(path)):
        if count := parse_count(name):
            return ModelShapes(_from_count(name, count, n))
        if not hub.is_name(name):
            raise ValueError(
                f"{name!r} is neither a file, a folder, a Hub name, nor a count such as 7.5B."
            )
        file = hub.config_of(name)
        if not (file and hub.is_offline(name)):
            found = config.Config(file, f"The {config.NAME} of {name}") if file else None
            return either(found, lambda: hub.tensors_of(name))
        path = file.parent  # The cache has the model's folder.
    if _folder.holds_steps(path):
        return ModelShapes(_from_checkpoint(path))
    if path.is_dir() and (path / config.NAME).exists():
        has_tensors = any(path.glob("[!.]*.safetensors"))
        return either(
            config.Config(path / config.NAME), lambda: _from_files(path) if has_tensors else {}
        )
    is_json = path.suffix.lower() == ".json" and "index" not in path.name.lower()
    if is_json and "weight_map" not in (found := config.Config(path)).values:
        return either(found, dict)
    return ModelShapes(_from_files(path))


def _from_files(path: Path) -> Shapes:
    return {name: tensor.like for name, tensor in _tensors.find(path, _note).items()}


def _from_checkpoint(path: Path) -> Shapes:
    entries = _manifest.read(_folder.find(str(path), None)).arrays["masters"]
    return {
        name: jax.ShapeDtypeStruct(e.shape, jnp.dtype(e.stands_for)) for name, e in entries.items()
    }


def _note(text: str) -> None:
    print(f"jaxzero: {text}", file=sys.stderr)
