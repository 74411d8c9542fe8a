"""The shapes in one safetensors file, from its header.

The safetensors package is not used: `jaxzero plan` needs no extra, and no data after the header.
"""

import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxzero._cli.units import LARGEST
from jaxzero._core.context import is_count

Shapes = dict[str, jax.ShapeDtypeStruct]

MOST_HEADER_BYTES = 100_000_000  # The safetensors format's own limit.
CONVERT = "Convert it to safetensors, or give its parameter count, as 7.5B."

# JAX's dtype, and the bits that an element takes in the file.
_DTYPES = {
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
    "BF16": ("bfloat16", 16),
    "BOOL": ("bool", 8),
    "C64": ("complex64", 64),
    "F4": ("float4_e2m1fn", 4),
    # JAX cannot compute in 6 bits. This is the narrowest dtype that holds all their values.
    "F6_E2M3": ("float8_e4m3fn", 6),
    "F6_E3M2": ("float8_e4m3fn", 6),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
}
OTHER_FORMATS = {
    ".gguf": "a GGUF file",
    ".h5": "an HDF5 file",
    ".msgpack": "a Flax msgpack file",
    ".onnx": "an ONNX file",
    **dict.fromkeys([".npy", ".npz"], "a NumPy file"),
    **dict.fromkeys([".bin", ".ckpt", ".pt", ".pth"], "a PyTorch file"),
}


def read(path: Path) -> Shapes:
    def wrong(cause: str) -> ValueError:
        if other := OTHER_FORMATS.get(path.suffix.lower()):
            return ValueError(f"{path} is named as {other}, and is not safetensors. {CONVERT}")
        if path.suffix.lower() != ".safetensors":
            return ValueError(f"{path} is not a safetensors file: {cause}. {CONVERT}")
        return ValueError(f"{path} is not a valid safetensors file: {cause}. Download it again.")

    with path.open("rb") as file:
        start = file.read(8)
        length = int.from_bytes(start, "little")
        if start == b"version ":
            raise ValueError(f"{path} is a Git LFS pointer. Fetch the file with git lfs pull.")
        if length > MOST_HEADER_BYTES:
            raise wrong(f"its header claims {length:,} bytes")
        text = file.read(length)
    if len(start) < 8 or len(text) < length:
        raise wrong("its header is truncated")
    try:
        tensors = {name: x for name, x in json.loads(text).items() if name != "__metadata__"}
    except (ValueError, AttributeError, RecursionError) as error:
        raise wrong("its header is not a JSON object") from error

    shapes = {}
    for name, tensor in tensors.items():
        match tensor:
            case {"dtype": str(code)} if code not in _DTYPES:
                raise ValueError(
                    f"{name!r:.80} in {path} has the dtype {code!r:.20}, which jaxzero does not "
                    "know. Give the model's parameter count, as 7.5B."
                )
            case {
                "dtype": str(code),
                "shape": list(shape),
                "data_offsets": [int(begin), int(end)],
            } if _fills(shape, _DTYPES[code][1], end - begin):
                shapes[name] = jax.ShapeDtypeStruct(shape, jnp.dtype(_DTYPES[code][0]))
            case _:
                raise wrong(f"the dtype, shape and offsets of {name!r:.80} are missing or disagree")
    return shapes


def _fills(shape: list[int], bits: int, nbytes: int) -> bool:
    possible = nbytes <= LARGEST and all(is_count(d, 0) and d <= LARGEST for d in shape)
    return possible and math.prod(shape) * bits == nbytes * 8
