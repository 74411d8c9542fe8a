"""Sends one packed buffer through the levels of its collective.

This is where `lax.psum_scatter`, `lax.all_to_all` and `lax.all_gather` are called. Everything here
runs inside `pmap` or `shard_map`. With an `overlap`, only the last transfer waits for its marks.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxzero._comm.backends import NO_OVERLAP, Backend, Overlap
from jaxzero._comm.levels import Level, Levels, for_receivers, from_receivers
from jaxzero._sharding.compat import vary
from jaxzero._sharding.dtypes import as_bits, from_bits
from jaxzero._sharding.internals import as_invariant
from jaxzero._sharding.sharding import Split
from jaxzero._sharding.types import Axes, DType


def scatter(
    backend: Backend, x: jax.Array, split: Split, levels: Levels, dtype: DType, overlap: Overlap
) -> jax.Array:
    """Equals `lax.psum_scatter` of `x` in `dtype`, along the dimension and the axes of `split`."""
    x = for_receivers(x, split.dim, levels)
    for level in levels:
        x = _summed(backend, x, split, level, dtype, overlap if level is levels[-1] else NO_OVERLAP)
    return levels[-1].code.rotated(x).astype(dtype) if levels[-1].code else x


def gather(
    x: jax.Array, split: Split, levels: Levels, is_varying: bool, overlap: Overlap
) -> jax.Array:
    """Equals `lax.all_gather` of `x`, along the dimension and the axes of `split`.

    Unless it `is_varying`, the result is typed as the same on all devices along the axes.
    """
    x = vary(x, split.axes)
    if not levels[0].groups:
        to = "varying" if is_varying else "invarying"
        return overlap.delay_use(lax.all_gather(x, split.axes, axis=split.dim, tiled=True, to=to))
    for level in reversed(levels):
        x = _gathered(x, split.axes, level, split.dim)
    x = from_receivers(overlap.delay_use(x), split.dim, levels)
    return x if is_varying else as_invariant(x, split.axes)


def all_reduce(
    backend: Backend, x: jax.Array, axes: Axes, levels: Levels, overlap: Overlap
) -> jax.Array:
    """Equals `lax.psum` of `x`, which has a row for each device. All devices get the same bits.

    The last of `levels` is between nodes. What is gathered there is rounded a second time.
    """
    (*inside, across), split, dtype = levels, Split(True, axes, len(x), 0), x.dtype
    for level in inside:
        x = _summed(backend, x, split, level, dtype, NO_OVERLAP)
    code, shape = across.code, x.shape
    if across.size == 2 and (code or across.dtype != dtype):
        # Two nodes can just swap their terms. That sends as many bytes, and rounds only once.
        term = x.reshape(1, -1, *shape[2:])
        sent = code.encode(term, _node(axes, across)) if code else _bits(term, across)
        sent = overlap.delay_use(_gathered(sent, axes, across))
        x = (
            code.total(sent, dtype)
            if code
            else jnp.add(*from_bits(sent, across.dtype).astype(dtype))
        )
    else:
        x = _summed(backend, x, split, across, dtype, overlap.first_half())
        sent = code.encode(x, is_rotated=True) if code else _bits(x, across)
        sent = overlap.delay_use(_gathered(sent, axes, across))
        x = code.decode(sent) if code else from_bits(sent, across.dtype)
    x = (code.rotated(x) if code else x).astype(dtype).reshape(shape)
    for level in reversed(inside):
        x = _gathered(x, axes, level)
    return as_invariant(x, axes)


def _summed(
    backend: Backend, x: jax.Array, split: Split, level: Level, dtype: DType, overlap: Overlap
) -> jax.Array:
    """Runs one level of a reduce-scatter. The sum of rounded blocks is left in its code's basis."""
    axes, groups = split.axes, level.groups
    if code := level.code:
        sent = code.encode(x, _node(axes, level))
        sent = lax.all_to_all(sent.reshape(-1), axes, 0, 0, axis_index_groups=groups, tiled=True)
        return code.total(overlap.delay_use(sent).reshape(level.size, -1), dtype)
    x = x.astype(level.dtype)
    if level.kind == "all-to-all":
        return backend.sum_by_all_to_all(x, split._replace(n=level.size), groups, dtype, overlap)
    x = lax.psum_scatter(x, axes, scatter_dimension=split.dim, axis_index_groups=groups, tiled=True)
    return overlap.delay_use(x)


def _gathered(x: jax.Array, axes: Axes, level: Level, dim: int = 0) -> jax.Array:
    return lax.all_gather(x, axes, axis=dim, axis_index_groups=level.groups, tiled=True)


def _node(axes: Axes, across: Level) -> jax.Array:
    return lax.axis_index(axes) // (lax.axis_size(axes) // across.size)


def _bits(x: jax.Array, level: Level) -> jax.Array:
    return as_bits(x.astype(level.dtype))
