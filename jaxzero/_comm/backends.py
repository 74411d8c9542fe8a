"""All that differs between CPUs, GPUs and TPUs: bucket sizes, and how a bucket is laid out.

The measurements behind the sizes are in docs/performance.md.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxzero._comm.buckets import MOST_ELEMENTS, BucketLimits
from jaxzero._core.compat import is_typed_as_sharded, platform_of
from jaxzero._core.dtypes import as_bits, from_bits
from jaxzero._core.group import Group
from jaxzero._core.sharding import Split
from jaxzero._core.types import DType, PyTree

Arrays = Sequence[jax.Array]


class Backend:
    """A GPU, for which the obvious code is right. The others override what their compiler needs."""

    auto_limits = BucketLimits(bucket=2**25, leaf=2**20 - 1)
    # Whether each reduce-scatter must wait for the one before, so that they share one buffer.
    serializes_buckets = False
    # Whether a bit cast costs nothing.
    bit_casts_freely = True

    def sends_in_place(self, split: Split) -> bool:
        """Whether a leaf that is alone in its bucket is sent as it is, with no packing."""
        # For a collective along a later dimension, XLA transposes the leaf, and with it its state
        # and the stack that it was sliced from.
        return split.dim == 0

    def pack(self, columns: Arrays) -> jax.Array:
        """One buffer from arrays that have the same number of rows."""
        return jnp.concatenate(columns, axis=1)

    def pack_as(self, columns: Arrays, dtype: DType) -> jax.Array:
        return self.pack(columns).astype(dtype)

    def unpack(self, buffer: jax.Array, widths: Sequence[int]) -> list[jax.Array]:
        return self.cut(buffer, widths, 1)

    def cut(self, buffer: jax.Array, widths: Sequence[int], dim: int) -> list[jax.Array]:
        """The consecutive parts of `buffer` that have these `widths`."""
        pairs = zip(itertools.accumulate(widths, initial=0), widths, strict=False)
        return [lax.slice_in_dim(buffer, start, start + n, axis=dim) for start, n in pairs]

    def sum_by_all_to_all(self, x: jax.Array, split: Split, dtype: DType) -> jax.Array:
        """A reduce-scatter that sends `x` as it is, and sums in `dtype` on arrival."""
        dim = split.dim
        parts = as_bits(x).reshape(*x.shape[:dim], split.n, -1, *x.shape[dim + 1 :])
        parts = lax.all_to_all(parts, split.axes, dim, dim, tiled=True)
        return from_bits(parts, x.dtype).astype(dtype).sum(dim)

    def after(self, x: PyTree, earlier: PyTree) -> tuple[PyTree, PyTree]:
        """`(x, earlier)`, where the compiler cannot use `x` before `earlier` has been computed."""
        return lax.optimization_barrier((x, earlier))


class _Tpu(Backend):
    """Its compiler turns a bucket's reduce-scatter into an all-reduce, unless the buffer is
    (N, k, 128), is laid out in that order, and has a barrier between it and the slices of it.
    """

    bit_casts_freely = False
    _LANES = 128

    def sends_in_place(self, split: Split) -> bool:
        return True

    def pack(self, columns: Arrays) -> jax.Array:
        padded = (jnp.pad(x, [(0, 0), (0, -x.shape[1] % self._LANES)]) for x in columns)
        buffer = jnp.concatenate([x.reshape(len(x), -1, self._LANES) for x in padded], axis=1)
        return with_layout_constraint(buffer, Layout(major_to_minor=(0, 1, 2)))

    def unpack(self, buffer: jax.Array, widths: Sequence[int]) -> list[jax.Array]:
        buffer = lax.optimization_barrier(buffer)
        tiles = self.cut(buffer, [-(-width // self._LANES) for width in widths], 1)
        return [x.reshape(len(x), -1)[:, :width] for x, width in zip(tiles, widths, strict=True)]


class _Cpu(Backend):
    auto_limits = BucketLimits(bucket=2**20, leaf=2**16)
    serializes_buckets = True  # Their one buffer also stays in cache.
    _CACHED = 2**20  # The elements of a bucket that is cheap to copy.

    def pack_as(self, columns: Arrays, dtype: DType) -> jax.Array:
        rows, widths = len(columns[0]), [x.shape[1] for x in columns]
        if dtype == columns[0].dtype or rows * sum(widths) <= self._CACHED:
            return super().pack_as(columns, dtype)
        # XLA would pack a narrow copy of the whole bucket, and then widen that.
        buffer = jnp.zeros((rows, sum(widths)), dtype)
        for x, start in zip(columns, itertools.accumulate(widths, initial=0), strict=False):
            buffer = lax.dynamic_update_slice_in_dim(buffer, x.astype(dtype), start, axis=1)
        return buffer

    def cut(self, buffer: jax.Array, widths: Sequence[int], dim: int) -> list[jax.Array]:
        if len(widths) == 1:
            return [buffer]
        # With their offsets hidden, like leaves get the same kernel, which XLA compiles once.
        offsets = itertools.accumulate(widths[:-1], initial=0)
        starts = lax.optimization_barrier([np.int32(offset) for offset in offsets])
        return [
            lax.dynamic_slice_in_dim(buffer, start, width, dim, allow_negative_indices=False)
            for start, width in zip(starts, widths, strict=True)
        ]

    def sum_by_all_to_all(self, x: jax.Array, split: Split, dtype: DType) -> jax.Array:
        # A reduction over a leading dimension is several times slower than these additions.
        # The split is on the first dimension. Unless it is flat, XLA may give a part that is all
        # padding another layout than the others, and fail.
        rows = lax.all_to_all(as_bits(x).reshape(-1), split.axes, 0, 0, tiled=True)
        terms = (from_bits(row, x.dtype).astype(dtype) for row in jnp.split(rows, split.n))
        return functools.reduce(jnp.add, terms).reshape(-1, *x.shape[1:])

    def after(self, x: PyTree, earlier: PyTree) -> tuple[PyTree, PyTree]:
        if jax.__version_info__ >= (0, 11):
            return super().after(x, earlier)
        # That compiler drops barriers before it schedules, but keeps a condition that never holds.
        first = next((a for a in jax.tree.leaves(earlier) if a.size and _is_float(a)), None)
        if first is None:
            return x, earlier
        # One element will do, but an array that is typed as sharded cannot be indexed.
        sample = first if is_typed_as_sharded(first) else first[(0,) * first.ndim]
        never = jnp.any(sample > jnp.inf)

        def held_back(a: jax.Array) -> jax.Array:
            return jnp.where(never, jnp.zeros((), a.dtype), a) if _is_float(a) else a

        return jax.tree.map(held_back, x), earlier


class _Gloo(_Cpu):
    """CPUs in several processes."""

    auto_limits = BucketLimits(bucket=2**20, leaf=2**19)


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def backend_of(group: Group) -> Backend:
    platform = platform_of(group.mesh)
    if platform == "cpu":
        return _Gloo() if jax.process_count() > 1 else _Cpu()
    return _Tpu() if platform == "tpu" else Backend()


def bucket_limits(group: Group) -> BucketLimits:
    size = group.context.group_bucket_size
    if isinstance(size, str):
        return backend_of(group).auto_limits
    return BucketLimits(*[min(int(size), MOST_ELEMENTS)] * 2)
