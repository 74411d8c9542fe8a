"""Bucketed collectives over lists of arrays, for use inside a mapped function.

A bucket is a buffer of N rows. Row r holds device r's share of every leaf in it, so offsets are
static and the same everywhere. A leaf that is alone in its bucket travels as it is.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxzero._core.buckets import fill_buckets
from jaxzero._core.compat import after, varying_axes
from jaxzero._core.context import Axes
from jaxzero._core.group import Group
from jaxzero._core.shard import pad, take_share, unpad
from jaxzero._core.sharding import Split

Arrays = Sequence[jax.Array]

# The TPU compiler turns a bucket's reduce-scatter into an all-reduce unless the buffer is
# (N, k, 128), is laid out in that order, and has a barrier between it and the slices of it.
_TPU_LANES = 128
_CPU_CACHE = 2**20  # The elements of a bucket that is cheap to copy.


def buckets_of(group: Group, splits: Sequence[Split], kinds: Sequence[Hashable]) -> list[list[int]]:
    """Indices of the split leaves, bucket by bucket."""
    leaves = enumerate(zip(splits, kinds, strict=True))
    sized = [(i, kind, split.padded_size) for i, (split, kind) in leaves if split.axis is not None]
    return fill_buckets(sized, group.limits)


def sum_dtype(group: Group, dtype: Any) -> Any:
    """The dtype in which gradients of `dtype` are added up."""
    keeps_own = dtype == jnp.float64 or jnp.issubdtype(dtype, jnp.complexfloating)
    return dtype if keeps_own else group.context.reduce_dtype


def at_least_float32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) if is_narrow(x.dtype) else x


def is_narrow(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def as_bits(x: jax.Array) -> jax.Array:
    """A narrow float's bits. XLA would widen the float on the wire, or skip its rounding."""
    if not is_narrow(x.dtype):
        return x
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{jnp.finfo(x.dtype).bits}"))


def _from_bits(x: jax.Array, dtype: Any) -> jax.Array:
    return lax.bitcast_convert_type(x, dtype) if is_narrow(dtype) else x


def sum_to_shares(group: Group, arrays: Arrays, splits: Sequence[Split]) -> list[jax.Array]:
    """Sums each device's whole `arrays` over the shard axes, leaving it with its shares.

    Buckets fill in the order given. The sums are at least float32.
    """
    out = list(arrays)
    if group.context.stage == 1:
        for i, (x, split) in enumerate(zip(arrays, splits, strict=True)):
            total = lax.psum(x.astype(sum_dtype(group, x.dtype)), group.axes)
            out[i] = take_share(group, total, split)
        return [at_least_float32(x) for x in out]

    buckets = buckets_of(group, splits, [x.dtype for x in arrays])
    for bucket, following in itertools.pairwise([*buckets, []]):
        first = bucket[0]
        if _travels_as_it_is(group, bucket, splits):
            total = _sum_scatter(group, pad(out[first], splits[first]), splits[first].axis)
        else:
            buffer = _pack_terms(group, [_as_rows(out[i], splits[i]) for i in bucket])
            total = _sum_scatter(group, buffer, 0)
        if following and (group.platform == "cpu" or group.context.transport == "all_to_all"):
            # Left alone, XLA holds all of these buffers at once. In turn they share one, which on
            # a CPU also stays in cache.
            waiting, total = after([out[i] for i in following], total, group.platform)
            for i, x in zip(following, waiting, strict=True):
                out[i] = x
        parts = _unpack(group, total, [splits[i] for i in bucket]) if bucket[1:] else [total]
        for i, part in zip(bucket, parts, strict=True):
            out[i] = part.reshape(splits[i].share_shape)

    whole = [i for i, split in enumerate(splits) if split.axis is None]
    terms = [arrays[i].astype(sum_dtype(group, arrays[i].dtype)) for i in whole]
    for i, total in zip(whole, all_reduce(group, terms, group.axes), strict=True):
        out[i] = total
    return [at_least_float32(x) for x in out]


def sum_over_replicas(group: Group, shares: Arrays) -> list[jax.Array]:
    if not group.context.replica_axes:
        return list(shares)
    terms = [x.astype(sum_dtype(group, x.dtype)) for x in shares]
    return [at_least_float32(x) for x in all_reduce(group, terms, group.context.replica_axes)]


def gather(
    group: Group, shares: Arrays, splits: Sequence[Split], to: str = "invarying"
) -> list[jax.Array]:
    """The whole arrays, bit for bit, with one `all_gather` for each bucket.

    Stage 3 gathers `to="varying"`, for each device to use on its own data.
    """

    def all_gather(x: jax.Array, axis: Any) -> jax.Array:
        return lax.all_gather(group.own(x), group.axes, axis=axis, tiled=True, to=to)

    # On a TPU a bit cast is a copy, and stage 3 gathers only what is rounded already.
    as_floats = group.platform == "tpu" and to == "varying"
    out = list(shares)
    for bucket in buckets_of(group, splits, [x.dtype for x in shares]):
        sent = [shares[i] if as_floats else as_bits(shares[i]) for i in bucket]
        if _travels_as_it_is(group, bucket, splits):
            (i,) = bucket
            parts = [unpad(all_gather(sent[0], splits[i].axis), splits[i])]
        else:
            row = _pack(group, [x.reshape(1, -1) for x in sent])
            columns = _unpack(group, all_gather(row, 0), [splits[i] for i in bucket])
            parts = [_from_rows(x, splits[i]) for i, x in zip(bucket, columns, strict=True)]
        for i, part in zip(bucket, parts, strict=True):
            out[i] = _from_bits(part, shares[i].dtype)
    return out


def all_reduce(
    group: Group, arrays: Arrays, axes: Axes, reduce: Callable[..., Any] = lax.psum
) -> list[jax.Array]:
    """Applies `reduce` over `axes` to every array, a bucket at a time."""
    out = list(arrays)
    # Sharing a buffer with a varying array would type an invariant one as varying too.
    sized = [(i, (x.dtype, varying_axes(x)), x.size) for i, x in enumerate(arrays)]
    for bucket in fill_buckets(sized, group.limits):
        if len(bucket) == 1:
            out[bucket[0]] = reduce(arrays[bucket[0]], axes)
            continue
        total = reduce(jnp.concatenate([arrays[i].reshape(-1) for i in bucket]), axes)
        for i, part in zip(
            bucket, cut(group, total, [arrays[i].size for i in bucket]), strict=True
        ):
            out[i] = part.reshape(arrays[i].shape)
    return out


def _travels_as_it_is(group: Group, bucket: list[int], splits: Sequence[Split]) -> bool:
    # For a collective along a later axis, XLA:CPU transposes the leaf and its state with it.
    return len(bucket) == 1 and (group.platform != "cpu" or splits[bucket[0]].axis == 0)


def _sum_scatter(group: Group, x: jax.Array, axis: Any) -> jax.Array:
    dtype = sum_dtype(group, x.dtype)
    if group.context.transport == "psum_scatter":
        return lax.psum_scatter(x.astype(dtype), group.axes, scatter_dimension=axis, tiled=True)
    if group.platform == "cpu":  # Its reduction over a leading axis is several times slower.
        rows = lax.all_to_all(as_bits(x), group.axes, axis, axis, tiled=True)
        terms = (_from_bits(row, x.dtype).astype(dtype) for row in jnp.split(rows, group.n, axis))
        return functools.reduce(jnp.add, terms)
    parts = as_bits(x).reshape(*x.shape[:axis], group.n, -1, *x.shape[axis + 1 :])
    parts = lax.all_to_all(parts, group.axes, axis, axis, tiled=True)
    return _from_bits(parts, x.dtype).astype(dtype).sum(axis)


def _as_rows(x: jax.Array, split: Split) -> jax.Array:
    before = math.prod(split.shape[: split.axis])
    return pad(x, split).reshape(before, split.n, -1).swapaxes(0, 1).reshape(split.n, -1)


def _from_rows(rows: jax.Array, split: Split) -> jax.Array:
    before = math.prod(split.shape[: split.axis])
    whole = rows.reshape(split.n, before, -1).swapaxes(0, 1).reshape(split.padded_shape)
    return unpad(whole, split)


def _pack(group: Group, columns: Arrays) -> jax.Array:
    if group.platform != "tpu":
        return jnp.concatenate(columns, axis=1)
    padded = (jnp.pad(x, [(0, 0), (0, -x.shape[1] % _TPU_LANES)]) for x in columns)
    buffer = jnp.concatenate([x.reshape(len(x), -1, _TPU_LANES) for x in padded], axis=1)
    return with_layout_constraint(buffer, Layout(major_to_minor=(0, 1, 2)))


def _unpack(group: Group, buffer: jax.Array, splits: Sequence[Split]) -> list[jax.Array]:
    widths = [split.share_size for split in splits]
    if group.platform != "tpu":
        return cut(group, buffer, widths)
    buffer = lax.optimization_barrier(buffer)
    tiles = cut(group, buffer, [-(-width // _TPU_LANES) for width in widths], axis=1)
    return [x.reshape(len(x), -1)[:, :width] for x, width in zip(tiles, widths, strict=True)]


def _pack_terms(group: Group, columns: Arrays) -> jax.Array:
    dtype, widths = sum_dtype(group, columns[0].dtype), [x.shape[1] for x in columns]
    widens = group.context.transport == "psum_scatter" and dtype != columns[0].dtype
    if not widens or group.platform != "cpu" or group.n * sum(widths) <= _CPU_CACHE:
        return _pack(group, columns)
    # XLA:CPU would pack a narrow copy of the whole bucket, and then widen that.
    buffer = jnp.zeros((group.n, sum(widths)), dtype)
    for x, start in zip(columns, itertools.accumulate(widths, initial=0), strict=False):
        buffer = lax.dynamic_update_slice_in_dim(buffer, x.astype(dtype), start, axis=1)
    return buffer


def cut(group: Group, buffer: jax.Array, widths: Sequence[int], axis: int = -1) -> list[jax.Array]:
    """The consecutive parts of `buffer` that have these `widths`."""
    starts: list[Any] = list(itertools.accumulate(widths[:-1], initial=0))
    axis %= buffer.ndim
    if widths == [buffer.shape[axis]]:
        return [buffer]
    if group.platform != "cpu":
        return [
            lax.slice_in_dim(buffer, a, a + n, axis=axis)
            for a, n in zip(starts, widths, strict=True)
        ]
    # With their offsets hidden, like leaves get the same kernel, which XLA:CPU compiles once.
    starts = lax.optimization_barrier([np.int32(start) for start in starts])
    return [
        lax.dynamic_slice_in_dim(buffer, start, width, axis, allow_negative_indices=False)
        for start, width in zip(starts, widths, strict=True)
    ]
