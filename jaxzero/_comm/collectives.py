"""Decides which collectives move a set of arrays, without moving any.

Each function returns a list of `Collective` records, one for each bucket. The function of the same
name in `transports` sends them, and a plan adds up their bytes, so the two cannot disagree. Only
dtypes and types are read from the arrays, which may be abstract.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp

from jaxzero._comm import routes
from jaxzero._comm.backends import NO_OVERLAP, Overlap, backend_of, bucket_limits
from jaxzero._comm.buckets import fill_buckets
from jaxzero._comm.levels import CollectiveKind, Level, Levels
from jaxzero._comm.rounding import BLOCK, padded_size
from jaxzero._comm.routes import sum_dtype
from jaxzero._comm.topology import devices_in_a_node, nodes_along
from jaxzero._sharding.compat import varying_axes
from jaxzero._sharding.dtypes import FLOAT32, is_narrow
from jaxzero._sharding.group import Group
from jaxzero._sharding.sharding import MOST_LAYERS, Sharding, Split, others
from jaxzero._sharding.types import Axes, DType, Shape

Combine = Literal["sum", "max", "min"]
# Arrays, their shardings and their names go by the same keys, which may be of any type.
Arrays = Mapping[Any, Any]
Shardings = Mapping[Any, Sharding]
Names = Mapping[Any, str]
UNNAMED: Names = {}


class Member(NamedTuple):
    """One array of a bucket.

    Attributes:
        key: The array's key among those that the caller gave.
        shape: Its shape on a device before it is scattered, or after it is gathered.
        split: How it is scattered or gathered. After an all-reduce, a device keeps only its shard
            under this split, if there is one.
        leaves: If it is a fused group, the number of its leaves.
    """

    key: Any
    shape: Shape
    split: Split | None = None
    leaves: int = 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sharding(self) -> Sharding:
        return Sharding(self.shape, (self.split,) if self.split else ())


@dataclasses.dataclass(frozen=True)
class Collective:
    """The record of one bucket's collective among `n` devices along the mesh `axes`.

    Attributes:
        members: The arrays in the bucket.
        dtype: The dtype in which the bucket is sent.
        combine: The operation of an all-reduce.
        chunks: If it is more than 1, the bucket is a single large array. That is cut along the
            first dimension of its shard, and sent in this many chunks of equal size. The last
            chunk may overlap the one before.
        levels: The steps in which it is sent, as `levels` explains. The `kind` and the `dtype` are
            then those of the first. With none, it is one step among all the devices.
    """

    kind: CollectiveKind
    axes: Axes
    n: int
    members: tuple[Member, ...]
    dtype: DType
    combine: Combine = "sum"
    chunks: int = 1
    levels: Levels = ()

    @property
    def keys(self) -> list[Any]:
        return [member.key for member in self.members]

    @property
    def elements(self) -> int:
        """The size of the unsharded buffer, with its padding, summed over the chunks."""
        if self.kind == "all-reduce" and self.levels:
            return sum(self.widths) + -sum(self.widths) % (self.n * BLOCK)
        if self.kind in ("all-reduce", "collective-permute"):
            return sum(member.size for member in self.members) * (1 + self.flags_nan)
        if self.chunks > 1:
            return self.chunks * self.chunk.elements
        return self.n * sum(self.widths)

    @property
    def is_in_blocks(self) -> bool:
        """Whether it is packed in blocks, as `rounding` needs and an all-reduce in levels is."""
        return bool(self.levels and (self.levels[-1].code or self.kind == "all-reduce"))

    @property
    def widths(self) -> list[int]:
        """The elements of each member in one device's row of the buffer."""
        sizes = ((member.sharding.shard_size, member.leaves) for member in self.members)
        return [padded_size(*size) if self.is_in_blocks else size[0] for size in sizes]

    @property
    def chunk(self) -> "Collective":
        """The collective that sends one chunk."""
        (member,) = self.members
        split: Any = member.split
        rows = -(-member.sharding.shard_shape[0] // self.chunks) * (1 if split.dim else self.n)
        chunk = member._replace(shape=(rows, *member.shape[1:]))
        return dataclasses.replace(self, members=(chunk,), chunks=1)

    @property
    def flags_nan(self) -> bool:
        """Whether each element is sent with a NaN flag. Some backends' max and min drop NaNs."""
        return self.combine != "sum" and jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize

    @property
    def sent(self) -> list[tuple[Level, int]]:
        """Each level with the bytes that one device sends there, if each group is a ring."""
        levels = self.levels or (Level(self.kind, self.n, None, self.dtype),)
        if self.kind == "collective-permute":
            return [(levels[0], self.nbytes)]
        # An all-reduce is a reduce-scatter and an all-gather.
        held, sent = self.elements * (2 if self.kind == "all-reduce" else 1), []
        for level in levels:
            width = level.code.bytes_per_element if level.code else level.dtype.itemsize
            sent.append((level, int(held * width) * (level.size - 1) // level.size))
            held //= level.size
        return sent

    @property
    def wire_bytes(self) -> int:
        """The bytes that one device sends in all."""
        return sum(nbytes for _, nbytes in self.sent)

    def internode_bytes(self, group: Group) -> int:
        """The bytes that leave one node, from all of its devices."""
        nodes = nodes_along(group, self.axes)
        if nodes.count == 1:
            return 0
        if self.levels and routes.routed_nodes(group, self.axes).count > 1:
            each = sum(nbytes for level, nbytes in self.sent if level.crosses)
        elif self.kind == "all-to-all":
            each = self.nbytes * (nodes.count - 1) // nodes.count
        else:  # A flat ring takes all its bytes out of a node through one of the node's devices.
            each = self.wire_bytes // nodes.size
        return each * devices_in_a_node(group)


def reduce_scatter(
    group: Group, grads: Arrays, shardings: Shardings, overlap: Overlap = NO_OVERLAP
) -> list[Collective]:
    """The collectives that sum `grads` over the shard axes and leave each device with its shards.

    Most are reduce-scatters, or all-to-alls where it is faster to sum on arrival. A gradient is
    all-reduced if ZeRO does not split it, and at stage 1 within one node. An expert is not
    summed over the axes that the model splits it on. Buckets fill in the order of `grads`.
    """
    scattered, reduced = [], []
    for key, x in grads.items():
        sharding, dtype = shardings[key], sum_dtype(group, x.dtype)
        split, tag = sharding.zero, _tag(x, sharding)
        member = Member(key, sharding.model.shard_shape, split, sharding.leaves)
        axes = split.axes if split else others(group.axes, sharding.axes)
        if split and (group.stage.shards_grads or routes.routed_nodes(group, axes).count > 1):
            scattered += _in_levels(member, routes.for_scatter(group, split, x.dtype), tag)
        else:
            reduced.append(_Request("all-reduce", axes, member, dtype, tag))
    buckets = [reduced] if group.stage.shards_grads else [[request] for request in reduced]
    all_reduces = [one for requests in buckets for one in _bucketed(group, requests)]
    return _bucketed(group, scattered, overlap=overlap) + all_reduces


def all_gather(
    group: Group,
    shards: Arrays,
    shardings: Shardings,
    splits: Mapping[Any, Split] | None = None,
    overlap: Overlap = NO_OVERLAP,
) -> list[Collective]:
    """The all-gathers that undo one split of each array: the one in `splits`, or else ZeRO's."""
    requests = []
    for key, x in shards.items():
        sharding = shardings[key]
        if split := splits[key] if splits else sharding.zero:
            member, tag = Member(key, sharding.without(split).shard_shape, split), _tag(x, sharding)
            requests += _in_levels(member, routes.for_gather(group, split, x.dtype), tag)
    return _bucketed(group, requests, overlap=overlap)


def sum_replicas(
    group: Group, shards: Arrays, shardings: Shardings, overlap: Overlap = NO_OVERLAP
) -> list[Collective]:
    """The all-reduces that sum shards of gradients over the replica axes."""

    def request(key: Any, x: Any) -> _Request:
        sharding, dtype = shardings[key], sum_dtype(group, x.dtype)
        axes = others(group.context.replica_axes, sharding.axes)
        member = Member(key, sharding.shard_shape, None, sharding.leaves)
        levels = routes.for_replicas(group, axes, x.dtype) if member.size else ()
        return _Request("all-reduce", axes, member, dtype, _tag(x, sharding), levels)

    return _bucketed(group, (request(key, x) for key, x in shards.items()), overlap=overlap)


def all_reduce(
    group: Group, arrays: Arrays, axes: Axes, combine: Combine = "sum"
) -> list[Collective]:
    """The all-reduces of `arrays` over `axes`. Narrow floats and booleans are sent in 32 bits."""

    def request(key: Any, x: Any) -> _Request:
        dtype = FLOAT32 if is_narrow(x.dtype) else x.dtype
        dtype = jnp.dtype(jnp.int32) if dtype == jnp.bool_ else dtype
        return _Request(
            "all-reduce", axes, Member(key, x.shape), dtype, varying_axes(x) - set(axes)
        )

    return _bucketed(group, (request(key, x) for key, x in arrays.items()), combine)


class _Request(NamedTuple):
    """The collective that one array needs. Requests that differ only in `member` share buckets."""

    kind: CollectiveKind
    axes: Axes
    member: Member
    dtype: DType
    tag: Hashable
    levels: Levels = ()


def _tag(x: Any, sharding: Sharding) -> Hashable:
    # An array that shared a buffer with one that varies over more axes would be typed like it.
    return x.dtype, varying_axes(x) | set(sharding.axes)


def _in_levels(member: Member, levels: Levels, tag: Hashable) -> list[_Request]:
    """The request for a scatter or a gather. A node that has one device needs none inside it."""
    split: Any = member.split
    if (
        split.outer > 1
    ):  # `in_device_order` pads and reorders it, and it is then split as any other.
        member = member._replace(shape=member.sharding.padded_shape, split=split._replace(outer=1))
    return [_Request(x.kind, split.axes, member, x.dtype, tag, levels) for x in levels[:1]]


def _bucketed(
    group: Group,
    requests: Iterable[_Request],
    combine: Combine = "sum",
    overlap: Overlap = NO_OVERLAP,
) -> list[Collective]:
    needed = [request for request in requests if request.axes]
    leaves = (
        ((kind, axes, dtype, tag, levels), math.prod(member.sharding.padded_shape))
        for kind, axes, member, dtype, tag, levels in needed
    )
    collectives = []
    for bucket in fill_buckets(leaves, bucket_limits(group, overlap)):
        kind, axes, _, dtype, _, levels = needed[bucket[0]]
        members = tuple(needed[i].member for i in bucket)
        n = math.prod(level.size for level in levels) if levels else group.size(axes)
        collective = Collective(kind, axes, n, members, dtype, combine, levels=levels)
        collectives.append(_in_chunks(group, collective))
    return collectives


def _in_chunks(group: Group, collective: Collective) -> Collective:
    """Cuts a very large array into chunks of about one bucket, if the bucket size is "auto"."""
    member, bucket = collective.members[0], bucket_limits(group).bucket
    may_cut = group.context.group_bucket_size == "auto" and collective.kind != "all-reduce"
    may_cut &= not collective.is_in_blocks  # The blocks would depend on the size of a chunk.
    if not (may_cut and member.split and len(collective.members) == 1 and member.size > bucket):
        return collective
    length = member.sharding.shard_shape[0]
    rows = max(1, length * bucket // member.size)
    is_stack = len(member.shape) > 2 and length <= MOST_LAYERS and member.split.dim
    if is_stack and collective.kind == "all-gather":
        # A gather along a later dimension copies its result. Gathering a stack a few layers at a
        # time keeps that copy small.
        rows = next(k for k in range(rows, 0, -1) if length % k == 0)
    elif member.size <= bucket * backend_of(group).most_buckets_in_a_leaf:
        return collective
    return dataclasses.replace(collective, chunks=-(-length // rows))
