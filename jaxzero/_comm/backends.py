"""Holds all that differs between CPUs, GPUs and TPUs, in one `Backend` class for each.

A backend gives the bucket sizes, the transport and the layout of a bucket, and the facts about its
compiler that the passes and the estimates need. `backend_of(group)` picks it. The measurements
behind the sizes are in docs/performance.md.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxzero._comm.buckets import MOST_ELEMENTS, BucketLimits
from jaxzero._comm.levels import Groups
from jaxzero._comm.topology import are_nodes_known, grid_of, nodes_along
from jaxzero._sharding.compat import barrier, is_typed_as_sharded, platform_of, vary, varying_axes
from jaxzero._sharding.dtypes import as_bits, from_bits
from jaxzero._sharding.group import Group
from jaxzero._sharding.memory import is_on_host
from jaxzero._sharding.sharding import Split
from jaxzero._sharding.types import Axes, DType, PyTree, Shape

Columns = Sequence[jax.Array]
PACKED_LIMITS = BucketLimits(bucket=2**28, leaf=2**27)  # These fit a layer of a large model.
_USUAL_NODE = 8  # Up to this many devices are assumed to be close together, if that is not known.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Overlap:
    """How a collective is to run at the same time as some of a model's matmuls.

    Attributes:
        is_packed: Whether it must be one transfer, even if large leaves have to be copied for that.
        marks: Scalars that are computed as those matmuls finish. The last exists once all have.
    """

    is_packed: bool = dataclasses.field(default=False, metadata={"static": True})
    marks: tuple[jax.Array, ...] = ()

    def delay_use(self, result: jax.Array) -> jax.Array:
        """Keeps a collective's `result` from being used until the matmuls have run.

        XLA waits for a transfer at the first use of its result, which would end the overlap.
        """
        if not self.marks:
            return result
        mark = vary(self.marks[-1], varying_axes(result))
        # XLA drops from a barrier an operand that nothing else reads, so there are two.
        return barrier([barrier([result, mark])[0], mark])[0]

    def first_half(self) -> "Overlap":
        """For the first of two transfers that share the matmuls: it ends at the mark before."""
        return Overlap(self.is_packed, self.marks[:-1])


NO_OVERLAP = Overlap()


class Backend:
    """The backend of GPUs. The others subclass it, and override what their compilers need."""

    # The limits for `group_bucket_size="auto"`.
    auto_limits = BucketLimits(bucket=2**25, leaf=2**20 - 1)
    # Whether each reduce-scatter must wait for the one before, so that they share one buffer.
    serializes_buckets = False
    # Whether the compiler drops barriers before it schedules, so that `after` needs another way.
    drops_barriers = False
    # Whether a bit cast costs nothing.
    bit_casts_freely = True
    # The fraction of a scanned layer's weights that is gathered one iteration early, and of its
    # gradients that is reduced one iteration late. It is small because XLA copies whatever a loop
    # carries, and the rest can overlap the layer's own matmuls. It is 0 where collectives cannot
    # overlap with computation.
    carried_fraction = 1 / 6
    # Whether a model's gathers and sums are left to the compiler, wherever it sees the whole batch.
    leaves_model_to_compiler = False
    # Whether its kernels take 16-bit floats. If not, the compiler keeps them in float32.
    has_16_bit_kernels = True
    # Whether the compiler computes a gradient only when it is needed, and keeps its operands.
    puts_off_gradients = False
    # Whether a kernel can write over an operand. A loop can then add a matmul to its carry, or read
    # and write a part of it, with no copy.
    updates_in_place = True
    # The FLOPs of a matmul that take as long as one byte of memory traffic.
    flops_per_byte = 240
    # The bytes of memory traffic that take as long as starting a kernel.
    launch_bytes = 10**7
    # An array of up to this many bytes is likely to stay in a cache, and so is quicker to use.
    cached_bytes = 0
    # How many times as long a byte takes between two devices, or between a device and its host, as
    # in the device's own memory.
    device_link_cost = 8
    host_link_cost = 100
    # The bytes of memory traffic in a second, by which a link between nodes is priced.
    bytes_per_second = 2.85e12
    # Whether its reduce-scatter sends no more bytes than an all-to-all of the same dtype does.
    scatters_between_nodes = True
    # Whether the device's memory is separate from the host's.
    has_own_memory = True
    # A leaf of more than this many buckets is sent in chunks, if the bucket size is "auto".
    most_buckets_in_a_leaf = math.inf

    def sums_on_arrival(self, group: Group, axes: Axes, widening: float) -> bool:
        """Whether a node sends gradients by an all-to-all, and adds them up where they arrive.

        An all-to-all can send 16-bit gradients as they are. A reduce-scatter sends them in the
        dtype of the sum, which is `widening` times as wide.
        """
        # A flat all-to-all over several nodes would send most of its bytes over the slow links.
        return widening > 1 and (are_nodes_known(group) or group.size(axes) <= _USUAL_NODE)

    def sends_in_place(self, split: Split) -> bool:
        """Whether a leaf that is alone in its bucket is sent as it is, with no packing."""
        # For a collective along a later dimension, XLA would transpose the leaf, and also its
        # optimizer state and the stack that it was sliced from.
        return split.dim == 0

    def as_rows(self, x: jax.Array, split: Split) -> jax.Array:
        """Reshapes a padded block to a matrix whose row r is device r's shard, flattened."""
        before = math.prod(x.shape[: split.dim])
        return x.reshape(before, split.n, -1).swapaxes(0, 1).reshape(split.n, -1)

    def from_rows(self, rows: jax.Array, split: Split, shape: Shape) -> jax.Array:
        """The inverse of `as_rows`, for a padded block of this `shape`."""
        before = math.prod(shape[: split.dim])
        return rows.reshape(split.n, before, -1).swapaxes(0, 1).reshape(shape)

    def pack(self, columns: Columns) -> jax.Array:
        """Joins matrices that have the same number of rows into one buffer."""
        return jnp.concatenate(columns, axis=1)

    def pack_as(self, columns: Columns, dtype: DType) -> jax.Array:
        return self.pack(columns).astype(dtype)

    def unpack(self, buffer: jax.Array, widths: Sequence[int]) -> list[jax.Array]:
        """The inverse of `pack`, for matrices of these `widths`."""
        return self.cut(buffer, widths, 1)

    def cut(self, buffer: jax.Array, widths: Sequence[int], dim: int) -> list[jax.Array]:
        """Cuts `buffer` along `dim` into consecutive parts of these `widths`."""
        pairs = zip(itertools.accumulate(widths, initial=0), widths, strict=False)
        return [lax.slice_in_dim(buffer, start, start + n, axis=dim) for start, n in pairs]

    def sum_by_all_to_all(
        self, x: jax.Array, split: Split, groups: Groups | None, dtype: DType, overlap: Overlap
    ) -> jax.Array:
        """Equals a reduce-scatter in `dtype`, but sends `x` in its own dtype."""
        dim = split.dim
        parts = as_bits(x).reshape(*x.shape[:dim], split.n, -1, *x.shape[dim + 1 :])
        parts = lax.all_to_all(parts, split.axes, dim, dim, axis_index_groups=groups, tiled=True)
        return from_bits(overlap.delay_use(parts), x.dtype).astype(dtype).sum(dim)

    def after(self, x: PyTree, earlier: PyTree) -> tuple[PyTree, PyTree]:
        """Returns `(x, earlier)`, tied so that `x` cannot be used until `earlier` exists."""
        return lax.optimization_barrier((x, earlier))


class _Tpu(Backend):
    """The backend of TPUs.

    Their compiler turns a bucket's reduce-scatter into an all-reduce, unless the buffer has the
    shape (N, k, 128), is laid out in that order, and is sliced only behind a barrier.
    """

    bit_casts_freely = False
    # The compiler overlaps the collectives that it makes itself, and none from a `shard_map`.
    carried_fraction = 0
    leaves_model_to_compiler = True
    _LANES = 128

    def sums_on_arrival(self, group: Group, axes: Axes, widening: float) -> bool:
        # A byte of a reduce-scatter crosses one link, and one of an all-to-all several.
        grid = grid_of(group, axes)
        is_near = nodes_along(group, axes).size <= _USUAL_NODE
        return grid.mean_hops < widening if grid else widening > 1 and is_near

    def sends_in_place(self, split: Split) -> bool:
        return True

    def pack(self, columns: Columns) -> jax.Array:
        padded = (jnp.pad(x, [(0, 0), (0, -x.shape[1] % self._LANES)]) for x in columns)
        buffer = jnp.concatenate([x.reshape(len(x), -1, self._LANES) for x in padded], axis=1)
        return with_layout_constraint(buffer, Layout(major_to_minor=(0, 1, 2)))

    def unpack(self, buffer: jax.Array, widths: Sequence[int]) -> list[jax.Array]:
        buffer = lax.optimization_barrier(buffer)
        tiles = self.cut(buffer, [-(-width // self._LANES) for width in widths], 1)
        return [x.reshape(len(x), -1)[:, :width] for x, width in zip(tiles, widths, strict=True)]


class _Cpu(Backend):
    """The backend of CPU devices in one process."""

    auto_limits = BucketLimits(bucket=2**20, leaf=2**16)
    serializes_buckets = True  # The one buffer that they share also stays in cache.
    drops_barriers = jax.__version_info__ < (0, 11)
    carried_fraction = 0
    has_16_bit_kernels = False
    puts_off_gradients = True
    flops_per_byte, launch_bytes, cached_bytes = 10, 10**4, 2**19
    device_link_cost = 1  # The devices of a process share one memory.
    bytes_per_second = 1e10
    updates_in_place = has_own_memory = False
    most_buckets_in_a_leaf = 4  # A larger buffer is allocated from the system in every step.
    _CACHED = 2**20  # A bucket of up to this many elements is cheap to copy.

    def sums_on_arrival(self, group: Group, axes: Axes, widening: float) -> bool:
        return False  # In one process, a reduce-scatter reads each term where it lies.

    def _joins_slices(self, split: Split, shape: Shape) -> bool:
        """Whether to make rows by joining one slice for each device, and not by a transposition.

        That runs five times as fast, but takes longer to compile the more devices there are.
        """
        return split.dim > 0 and split.n <= 8 and math.prod(shape) >= 2**15

    def as_rows(self, x: jax.Array, split: Split) -> jax.Array:
        if not self._joins_slices(split, x.shape):
            return super().as_rows(x, split)
        x = x.reshape(math.prod(x.shape[: split.dim]), -1)
        return jnp.concatenate(jnp.split(x, split.n, axis=1)).reshape(split.n, -1)

    def from_rows(self, rows: jax.Array, split: Split, shape: Shape) -> jax.Array:
        if not self._joins_slices(split, shape):
            return super().from_rows(rows, split, shape)
        rows = rows.reshape(split.n * math.prod(shape[: split.dim]), -1)
        return jnp.concatenate(jnp.split(rows, split.n), axis=1).reshape(shape)

    def pack_as(self, columns: Columns, dtype: DType) -> jax.Array:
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
        # With their offsets behind a barrier, leaves of one size share a kernel, compiled once.
        offsets = itertools.accumulate(widths[:-1], initial=0)
        starts = lax.optimization_barrier([np.int32(offset) for offset in offsets])
        return [
            lax.dynamic_slice_in_dim(buffer, start, width, dim, allow_negative_indices=False)
            for start, width in zip(starts, widths, strict=True)
        ]

    def sum_by_all_to_all(
        self, x: jax.Array, split: Split, groups: Groups | None, dtype: DType, overlap: Overlap
    ) -> jax.Array:
        # On a CPU the split is always on the first dimension, so the buffer can be flattened. If it
        # were not flat, XLA might lay out a part that is all padding differently, and then fail.
        rows = as_bits(x).reshape(-1)
        rows = lax.all_to_all(rows, split.axes, 0, 0, axis_index_groups=groups, tiled=True)
        # A reduction over a leading dimension is several times slower than these additions.
        terms = (from_bits(row, x.dtype).astype(dtype) for row in jnp.split(rows, split.n))
        return functools.reduce(jnp.add, terms).reshape(-1, *x.shape[1:])

    def after(self, x: PyTree, earlier: PyTree) -> tuple[PyTree, PyTree]:
        if not self.drops_barriers:
            return super().after(x, earlier)
        # In place of a barrier, `x` passes through a select whose condition reads `earlier` and is
        # never true. The compiler cannot drop that.
        first = next((a for a in jax.tree.leaves(earlier) if a.size and _is_float(a)), None)
        if first is None:
            return x, earlier
        # One element will do, but an array that is typed as sharded cannot be indexed.
        sample = first if is_typed_as_sharded(first) else first[(0,) * first.ndim]
        never = jnp.any(sample > jnp.inf)

        def held_back(a: jax.Array) -> jax.Array:
            return (
                jnp.where(never, jnp.zeros((), a.dtype), a)
                if _is_float(a) and not is_on_host(a)
                else a
            )

        return jax.tree.map(held_back, x), earlier


class _Gloo(_Cpu):
    """The backend of CPU devices in several processes, which communicate through Gloo."""

    auto_limits = BucketLimits(bucket=2**20, leaf=2**19)
    scatters_between_nodes = False

    def sums_on_arrival(self, group: Group, axes: Axes, widening: float) -> bool:
        return widening > 1


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def backend_of(group: Group) -> Backend:
    platform = platform_of(group.mesh)
    if platform == "cpu":
        return _Gloo() if jax.process_count() > 1 else _Cpu()
    return _Tpu() if platform == "tpu" else Backend()


def carried_fraction(group: Group) -> float:
    """The backend's fraction, or less on few devices: they send less, but copy just as much."""
    return min(backend_of(group).carried_fraction, (1 - 1 / group.n) / 5)


def bucket_limits(group: Group, overlap: Overlap = NO_OVERLAP) -> BucketLimits:
    size = group.context.group_bucket_size
    if not isinstance(size, str):
        return BucketLimits(*[min(int(size), MOST_ELEMENTS)] * 2)
    return PACKED_LIMITS if overlap.is_packed else backend_of(group).auto_limits
