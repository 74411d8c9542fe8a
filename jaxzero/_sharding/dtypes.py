"""Classifies dtypes, and casts arrays in ways that XLA cannot optimize away."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxzero._sharding.types import DType

FLOAT32 = jnp.dtype(jnp.float32)


def is_key(dtype: DType) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_trainable(dtype: DType) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_narrow(dtype: DType) -> bool:
    """Whether `dtype` is a float of fewer than 32 bits, such as bfloat16."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def dtype_of(x: Any) -> DType:
    """Returns the dtype that an array or a Python number has once JAX holds it."""
    return (
        jax.dtypes.canonicalize_dtype(x.dtype, True) if hasattr(x, "dtype") else jnp.result_type(x)
    )


def widest_float(arrays: Iterable[Any]) -> DType:
    """Returns float64 if any of `arrays` has that precision, and otherwise float32."""
    wide = any(x.dtype in (jnp.float64, jnp.complex128) for x in arrays)
    return jnp.float64 if wide else jnp.float32


def cast(x: jax.Array, dtype: DType) -> jax.Array:
    """Like `x.astype(dtype)`, which fails on a random key even for the key's own dtype."""
    return x if x.dtype == dtype else x.astype(dtype)


def at_least_float32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) if is_narrow(x.dtype) else x


def at_least_float32_dtype(dtype: DType) -> DType:
    return FLOAT32 if is_narrow(dtype) else dtype


def as_bits(x: jax.Array) -> jax.Array:
    """Reinterprets a narrow float as an unsigned integer, and leaves other dtypes alone.

    XLA may widen a float before a collective sends it, or skip its rounding. It does neither to an
    integer. `from_bits` is the inverse.
    """
    if not is_narrow(x.dtype):
        return x
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{jnp.finfo(x.dtype).bits}"))


def from_bits(x: jax.Array, dtype: DType) -> jax.Array:
    return lax.bitcast_convert_type(x, dtype) if is_narrow(dtype) else x
