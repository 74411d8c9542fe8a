"""Defines the `Program` that every pass takes and returns, and the operations that passes add.

The passes use these terms:

    plain array   An array that ZeRO does not split, such as an activation or a gathered weight.
    term          One device's contribution to a sum over devices that has yet to be taken.
    stack         An array with one layer for each iteration of a scan, along its first dimension.
    node shard    A device's part of an array that is sharded inside each node, and not over all.
    mapped        Inside `shard_map` or `pmap`, where the program sees only one device's arrays.
    flat block    A block in which only barriers keep XLA from gathering all weights at once.
    mark          A scalar that stands for a point in the computation. A collective that takes it
                  as an operand stays in flight until that point.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Primitive

from jaxzero._comm.backends import backend_of, bucket_limits, carried_fraction
from jaxzero._comm.buckets import BucketLimits
from jaxzero._ir.analysis import every_op, prune
from jaxzero._ir.dataflow import fixed_point, varying
from jaxzero._ir.graph import Block, Op, Origin, Value, constant, like
from jaxzero._ir.primitives import ELEMENTWISE, SIDE_BY_SIDE
from jaxzero._ir.rewrite import Scan, makers, renamed, rewrite, take_needed
from jaxzero._sharding.group import Group
from jaxzero._sharding.sharding import Sharding, Splits
from jaxzero._sharding.types import DType

# This is the identity on the loss's cotangent. The operations after it are the backward pass.
BACKWARD = Primitive("backward")
BACKWARD.def_abstract_eval(lambda aval: aval)

# These are the collectives. The first four take a bucket of arrays, followed by any marks.
ALL_GATHER = Primitive("all_gather")  # Turns shards into plain arrays.
REDUCE_SCATTER = Primitive("reduce_scatter")  # Turns terms into shards of their sums.
GATHER_ACROSS = Primitive("gather_across")  # Turns shards into node shards.
SUM_ACROSS = Primitive("sum_across")  # Finishes sums between the nodes, or between the replicas.
RESPLIT = Primitive("resplit")  # Moves a shard's split to another dimension.
TAKE_ROWS = Primitive("take_rows")  # Looks up the tokens' rows in a sharded embedding table.
SUM_ROWS = Primitive("sum_rows")  # Makes a table's reduced gradient from tokens and their rows.

# These need no communication.
FILL = Primitive("fill")  # Makes a shard or a term whose elements are all the same number.
SUM_EQUAL = Primitive("sum_equal")  # Sums over devices a shard whose terms are all equal.
CAST = Primitive("cast")
ADD_TO = Primitive("add_to")  # Adds a shard to a total, in the total's dtype.
GET_LAYER = Primitive("get_layer")  # stack[index]
SET_LAYER = Primitive("set_layer")  # stack.at[index].set(layer)
ADD_LAYER = Primitive("add_layer")  # stack.at[index].add(layer)

# These fix the order of operations. `after` returns its operands unchanged, but the first `later`
# of them cannot be used until the others exist.
AFTER = Primitive("after")
MARK = Primitive("mark")  # Makes a mark, which exists once the computation has come this far.

# These `named_scope`s also show in profiles. The first holds recomputed work, and the second holds
# work of the forward pass that tiling has moved into the backward pass.
REPEATED, FORWARD = "jaxzero_recomputed", "jaxzero_forward"

_SPREADING = (ELEMENTWISE | {"broadcast_in_dim"}) - SIDE_BY_SIDE
_SMALLEST_BUCKET = 2**16  # Below this many elements, a bucket is too small to matter to memory.


class Choice(NamedTuple):
    """Says how a program trades time for memory. The defaults leave it as the model wrote it.

    Attributes:
        keeps_weights: Whether the backward pass reuses the forward pass's gathered weights.
        saved: The bytes of activations that a device may keep for the backward pass. The rest is
            recomputed.
        tile: An activation of more bytes than this on a device is computed a tile at a time.
        offloads: Whether what exceeds `saved`, and cannot be recomputed, goes to the host.
        keeps_node_weights: Whether a node keeps the weights that it has fetched from other nodes,
            for the backward pass and the later microbatches.
        keeps_node_sums: Whether a node adds up its own gradients until the last microbatch.
    """

    keeps_weights: bool = False
    saved: int | None = None
    tile: int | None = None
    offloads: bool = False
    keeps_node_weights: bool = False
    keeps_node_sums: bool = False


class Program(NamedTuple):
    """A model's forward and backward pass, with what the passes need to know about it.

    The arguments of `block` say themselves whether they are shards, and where they hold the rows of
    the batch.

    Attributes:
        weights: The sharding of each weight. The weights are the block's first arguments.
        reduced: Maps the position of each result that must be summed over devices to the splits
            that its sum must have.
        names: Maps the same positions to the parameter whose gradient the result is.
        partial: The positions of the results that may come back as each device's own terms.
        totals: Maps the position of each reduced result that is added to a running total to that
            total's dtype. `accumulate` appends the totals to the arguments.
        local: In a mapped function, the arguments and constants that differ between devices.
        microbatches: How many times it runs in a step.
        sums_replicas: Whether its last run also sums the reduced results over the replica axes.
        is_first, is_last: Whether it does what only the first or the last of those runs does. A
            program that does both is the one that is estimated. `runs_of` makes the others.
        original: If its runs differ, the program before the passes.
        saved: The bytes that `recompute` has kept on a device for the backward pass.
        repeated: The time of the operations that it runs again, in the unit of `Costs`.
    """

    block: Block
    group: Group
    weights: Sequence[Sharding]
    reduced: Mapping[int, Splits] = {}
    names: Mapping[int, str] = {}
    partial: Collection[int] = ()
    totals: Mapping[int, DType] = {}
    local: Sequence[Value] = ()
    microbatches: int = 1
    sums_replicas: bool = False
    is_first: bool = True
    is_last: bool = True
    original: "Program | None" = None
    choice: Choice = Choice()
    saved: int = 0
    repeated: float = 0

    def with_ops(self, ops: list[Op]) -> "Program":
        """Returns the program with copies of `ops` as its operations, less those that are unused.

        `ops` may assign a value twice. Each use then reads the latest assignment.
        """
        block = renamed(Block([], ops, self.block.results))
        for x in self.block.arguments:  # Building an operation that assigns to `x` sets its source.
            x.source = None
        return self._replace(block=prune(Block(self.block.arguments, block.ops, block.results)))

    @property
    def backward(self) -> int:
        return backward_start(self.block.ops)

    @property
    def finishes_sums(self) -> bool:
        """Whether its last run sends the totals between nodes or replicas, behind its matmuls."""
        overlaps = carried_fraction(self.group) > 0
        return self.sums_replicas or (overlaps and self.choice.keeps_node_sums)

    def varying(self) -> Collection[Value]:
        """Returns the values that may differ between devices."""
        group = self.group
        if not group.mapped:
            return {
                x for op in every_op(self.block) for x in op.inputs + op.outputs if x.is_partial
            }
        manual = (axis for axis in group.manual_axes if axis in group.context.data_axes)
        axes = [axis for axis in manual if group.size((axis,)) > 1]
        loops = [op for op in every_op(self.block) if op.name == "while" and op.blocks]

        def with_uneven_loops(found: set[Value]) -> set[Value]:
            """Adds the carries of `while` loops that some devices may leave before others.

            A device that has finished keeps its carry while the others go on, so the carries
            differ.
            """
            uneven = (op for op in loops if op.blocks[0].results[0] in found)
            carries = {x for op in uneven for body in op.blocks for x in body.arguments}
            return found if carries <= found else varying(self.block, axes, found | carries, True)

        return fixed_point(
            with_uneven_loops, varying(self.block, axes, self.local, by_effects=True)
        )

    def limits(self, is_flat: bool) -> BucketLimits:
        """Returns the bucket sizes for a block.

        In a flat block, one bucket could hold the whole model. So a bucket there is limited to a
        quarter of one device's shards, unless those are tiny.
        """
        group, limits = self.group, bucket_limits(self.group)
        sharded = sum(x.size for x in self.block.arguments[: len(self.weights)] if x.splits)
        if not (is_flat and sharded):
            return limits
        most = max(sharded // (4 * group.n), _SMALLEST_BUCKET)
        most = min(most, limits.bucket, backend_of(group).auto_limits.bucket)
        return BucketLimits(bucket=most, leaf=min(most, limits.leaf))

    def with_each_block(self, change: Callable[[Block, bool], Block]) -> "Program":
        """Applies `change(block, is_flat)` to every body, and then to the outermost block.

        The outermost block is flat. So is a body that closes over shards, because XLA would move
        their gathers out of the loop.
        """

        def rule(op: Op) -> list[Op]:
            bodies = [change(body, op.params["is_flat"]) for body in op.blocks]
            return [dataclasses.replace(op, blocks=bodies) if bodies else op]

        return self._replace(block=change(rewrite(self.block, rule), True))


def backward_start(ops: Sequence[Op]) -> int:
    """Returns the position at which the backward pass starts, or the end if there is none."""
    return next((i for i, op in enumerate(ops) if op.primitive is BACKWARD), len(ops))


def added(
    primitive: Primitive,
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    near: Op | None = None,
    **params: Any,
) -> Op:
    """Returns a new operation, with the scope and the source line of the operation `near`."""
    origin = dataclasses.replace(near.origin, settings=None) if near else Origin.nowhere()
    return Op(primitive, params, list(inputs), list(outputs), origin)


def new_mark() -> Op:
    return added(MARK, [], [like(constant(np.float32(0)))])


def in_scope(op: Op, name: str) -> Op:
    """Returns `op` inside one more `named_scope`. The new operation assigns the same values."""
    bodies = [Block(x.arguments, [in_scope(y, name) for y in x.ops], x.results) for x in op.blocks]
    origin = dataclasses.replace(op.origin, scope=op.origin.scope.extend(name))
    return dataclasses.replace(op, origin=origin, blocks=bodies)


def is_filled(value: Value, differing: Collection[Value], depth: int = 8) -> bool:
    """Whether all elements of `value` are one number, which is the same on every device.

    `differing` holds the values that may differ between devices.
    """
    op = value.source
    if not value.shape or value in differing:
        return value not in differing
    if op is None or op.name not in _SPREADING or not (depth and value.size):
        return False
    return all(is_filled(x, differing, depth - 1) for x in op.inputs)


def is_movable(op: Op, collective: Primitive) -> bool:
    """Whether `op` is a `collective` that no pass has pinned to a position."""
    return op.primitive is collective and not op.params.get("is_pinned")


def is_sent(group: Group, op: Op) -> bool:
    """Whether `op` is a reduce-scatter of terms, and no slice of what the compiler has summed."""
    return op.primitive is REDUCE_SCATTER and (group.mapped or op.inputs[0].is_partial)


def is_on_demand(op: Op) -> bool:
    """Whether `op` is local work on a weight or a reduced gradient, such as a cast or a slice.

    Such an operation has no position of its own: `arranged` puts it just before its first use.
    """
    if op.blocks or _has_a_position(op):
        return False
    return any(x.splits or x.name for x in op.outputs[:1])


def is_compute(op: Op) -> bool:
    """Whether `op` is the model's own work, around which the collectives are placed."""
    return not (is_on_demand(op) or _has_a_position(op) or op.primitive is MARK)


def _has_a_position(op: Op) -> bool:
    """Whether `op` is a collective with a place. A crossing is on demand until it is pinned."""
    return op.primitive in (ALL_GATHER, REDUCE_SCATTER) or "is_pinned" in op.params


def gathers_of_slices(scan: Scan, gather: Primitive) -> list[Op]:
    """Returns each `gather` that depends on no carry, but only on this layer's slices of shards."""
    own = {*makers(scan.ops), *scan.slices, *(carry.argument for carry in scan.carries)}
    sliced = {x for x in scan.slices if x.splits}
    for op in filter(is_on_demand, scan.ops):
        if (sources := own.intersection(op.inputs)) and sources <= sliced:
            sliced.update(op.outputs)
    return [op for op in scan.ops if is_movable(op, gather) and op.inputs[0] in sliced]


def arranged(arguments: list[Value], ops: Sequence[Op], results: list[Value]) -> Block:
    """Returns a block of `ops` in order, but with each on-demand one just before its first use.

    A pass can therefore move a collective, and the casts and slices that it needs move with it.
    """
    waiting, order = makers(filter(is_on_demand, ops)), []
    for op in ops:
        if not is_on_demand(op):
            order += [*take_needed(op.inputs + op.captures, waiting), op]
    return Block(arguments, order + take_needed(results, waiting), results)


def earliest_positions(block: Block) -> dict[Op, int]:
    """Returns the first position to which each movable gather may move.

    A gather must come after its operands, and a gather of the backward pass must stay in that pass.
    """
    ready: dict[Value, int] = {}
    earliest, start = {}, 0
    for position, op in enumerate(block.ops):
        operands = max((ready.get(x, 0) for x in op.inputs), default=0)
        ready.update(dict.fromkeys(op.outputs, operands if is_on_demand(op) else position + 1))
        start = position + 1 if op.primitive is BACKWARD else start
        if is_movable(op, ALL_GATHER):
            earliest[op] = max(operands, start)
    return earliest
