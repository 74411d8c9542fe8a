"""Runs a model's program as the two passes say, gathering and reducing a bucket at a time.

A value is held in up to three forms: as a plain array, as this device's shard, and as this device's
shard of its sum over devices. Plain operations run in their order. Those on shards and on sums run
when their result is asked for, so that a gather can take along the weights that are needed next.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxzero._comm.buckets import BucketLimits
from jaxzero._comm.collectives import sum_dtype
from jaxzero._core.compat import vary
from jaxzero._core.dtypes import cast
from jaxzero._core.group import Group
from jaxzero._core.mapping import unsharded_along
from jaxzero._core.sharding import Sharding, Splits, shifted
from jaxzero._core.types import Axes
from jaxzero._model import operations, ordering
from jaxzero._model.gather_pass import LABELS, Sharded
from jaxzero._model.reduce_pass import Summed, is_skipped, terms_of
from jaxzero._partitioner.graph import Block, Op, Value

BACKWARD = "jaxzero.backward"  # The name of the value with which the backward pass starts.
# Cheap enough to do again after a gather.
_REPEATABLE = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose"}


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """What holds for a whole program.

    Attributes:
        limits: On a bucket outside any loop.
        loop_limits: On one inside, where a turn bounds what is held at once.
        before_sum: Applied to each device's term before it is added to the others'.
    """

    group: Group
    sharded: Sharded
    summed: Summed
    limits: BucketLimits
    loop_limits: BucketLimits
    before_sum: Callable[[jax.Array], jax.Array]

    def run(
        self,
        block: Block,
        arguments: Sequence[Any],
        wanted: Sequence[Splits | None],
        totals: Mapping[int, jax.Array],
    ) -> list[Any]:
        """Each result: plain, or if `wanted` a shard of its sum, added to any total it has."""
        frame = _Frame(self, block, is_flat=True)
        in_place = {i: frame.stack_behind(block.results[i], wanted[i]) for i in totals}
        frame.totals = {stack: totals[i] for i, stack in in_place.items() if stack}
        frame.run(arguments)
        results = frame.results(wanted)
        for i in (i for i, stack in in_place.items() if not stack):
            results[i] = totals[i] + results[i].astype(totals[i].dtype)
        return results


class _Frame:
    """One run of one block. `is_flat` if nothing but barriers keeps its collectives apart."""

    def __init__(self, interpreter: Interpreter, block: Block, is_flat: bool) -> None:
        self.interpreter, self.block, self.is_flat = interpreter, block, is_flat
        self.group, self.sharded = interpreter.group, interpreter.sharded
        self.summed, self.wishes = interpreter.summed, interpreter.summed.wishes.get(block, {})
        self.limits = interpreter.limits if is_flat else interpreter.loop_limits
        self.own = {*block.arguments, *(x for op in block.ops for x in op.outputs)}
        self.arrays: dict[Value, Any] = {}
        self.shards: dict[Value, Any] = {}
        self.sums: dict[tuple[Value, Splits], Any] = {}
        self.totals: dict[Value, jax.Array] = {}  # What a scan adds its stacked sums to.
        self.unreduced: dict[tuple[Value, Splits], None] = {}
        self.position = 0

    def run(self, arguments: Sequence[Any]) -> None:
        ops = self.block.ops
        self.hold(self.block.arguments, arguments)
        uses = [(i, x) for i, op in enumerate(ops) for x in self.plain_operands(op)]
        self.frontier = ordering.Frontier(self.block, {x: i for i, x in uses})
        self.frontier.add(self.arrays)
        self.upcoming = collections.deque(
            (i, self.narrowest(x)) for i, x in uses if self.is_shard(x)
        )
        self.ready = self.positions_of_readiness()
        self.backward = next((i for i, op in enumerate(ops) if _starts_backward(op)), len(ops))
        for position, op in enumerate(ops):
            self.position = position
            if position == self.backward:  # It gathers again, so that nothing is held in between.
                self.arrays = {x: a for x, a in self.arrays.items() if not self.is_shard(x)}
            if not self.is_deferred(op):
                self.gather(self.plain_operands(op))
                self.hold(op.outputs, self.evaluate(op))
                self.frontier.add(x for x in op.outputs if x in self.arrays)
                self.position += 1
                self.send_off(op.outputs)
        self.position = len(ops)

    def results(self, wanted: Sequence[Splits | None], as_shards: Sequence[bool] = ()) -> list[Any]:
        forms = list(itertools.zip_longest(self.block.results, wanted, as_shards))
        self.gather([x for x, splits, as_shard in forms if not (splits or as_shard)])
        self.reduce()
        for op in self.block.ops:  # In order, or a long chain of additions would recurse as deep.
            if op in self.summed.tasks:
                self.sum(op.outputs[0], self.summed.derived[op.outputs[0]])
        return [
            self.sum(x, splits) if splits else self.shard(x) if as_shard else self.array(x)
            for x, splits, as_shard in forms
        ]

    def hold(self, values: Sequence[Value], arrays: Sequence[Any]) -> None:
        for value, x in zip(values, arrays, strict=True):
            if value in self.summed.derived:
                self.sums[value, self.summed.derived[value]] = x
            else:
                (self.shards if self.is_shard(value) else self.arrays)[value] = x

    def is_shard(self, value: Value) -> bool:
        return value in (self.sharded.splits if value in self.own else self.shards)

    def is_deferred(self, op: Op) -> bool:
        if op.blocks or op.name == "optimization_barrier" or not op.outputs:
            return False
        return op.outputs[0] in self.sharded.splits or op.outputs[0] in self.summed.derived

    def plain_operands(self, op: Op) -> list[Value]:
        if op.blocks:
            return self.sharded.plain_operands(op)
        if op.name == "optimization_barrier" or op in self.sharded.tasks:
            return [x for x in op.inputs if not self.is_shard(x)]
        return [] if self.is_deferred(op) else op.inputs

    def evaluate(self, op: Op) -> Sequence[Any]:
        if op in self.sharded.tasks:  # It reduces a shard to a plain array, as a penalty does.
            return list(map(_typed_as, op.outputs, self.on_shards(op)))
        if op.name == "optimization_barrier":
            return ordering.barrier([self.as_held(x) for x in op.inputs])
        with op.origin.restored(on_its_mesh=True):
            return self.control_flow(op) if op.blocks else op.bind(*map(self.array, op.inputs))

    def as_held(self, value: Value) -> Any:
        return self.shard(value) if self.is_shard(value) else self.array(value)

    def array(self, value: Value) -> Any:
        if value.constant is not None and value not in self.arrays:
            return value.constant
        self.gather([value])
        return self.arrays[value]

    def shard(self, value: Value) -> jax.Array:
        waiting = [value]  # A chain of operations may be too long to recurse along.
        while waiting:
            op: Any = waiting[-1].source
            if waiting[-1] in self.shards:
                waiting.pop()
            elif missing := [x for x in op.inputs if self.is_shard(x) and x not in self.shards]:
                waiting += missing
            else:
                results = [self.shards[op.inputs[0]]] if op.name in LABELS else self.on_shards(op)
                self.shards.update(zip(op.outputs, results, strict=True))
        return self.shards[value]

    def on_shards(self, op: Op) -> list[jax.Array]:
        task = self.sharded.tasks[op]
        operands = [
            self.filled(x, splits) if splits and not self.is_shard(x) else self.as_held(x)
            for x, splits in task.operands
        ]
        return operations.run_task(self.group, task, operands)

    def filled(self, value: Value, splits: Splits) -> jax.Array:
        x = unsharded_along(jnp.asarray(self.array(value)))  # XLA never makes it at full size.
        return operations.filled(self.group, x[(0,) * x.ndim], Sharding(value.shape, splits))

    def narrowest(self, value: Value) -> Value:
        """What to gather for `value`: itself, or the narrower shard that it was cast up from."""
        best = source = value
        while source in self.own and source.source and source.source.name in _REPEATABLE:
            (source,) = source.source.inputs
            best = source if source.dtype.itemsize < best.dtype.itemsize else best
        return best

    def positions_of_readiness(self) -> dict[Value, int]:
        """For each value that is made here, the operation that must have run before it can be."""
        ready: dict[Value, int] = {}
        for position, op in enumerate(self.block.ops):
            if self.is_deferred(op):
                position = max((ready.get(x, -1) for x in op.inputs), default=-1)
            ready.update(dict.fromkeys(op.outputs, position))
        return ready

    def gather(self, operands: Sequence[Value]) -> None:
        """Makes the shards among `operands` plain, and as many later ones as a bucket holds."""
        missing = [x for x in operands if x not in self.arrays and self.is_shard(x)]
        needed = dict.fromkeys(x for x in map(self.narrowest, missing) if x not in self.arrays)
        if needed:
            values = [*needed, *self.next_needed(needed)]
            shards = list(map(self.shard, values))
            activations = [x for x in operands if x in self.arrays and not self.is_shard(x)]
            anchor = self.anchor([x for x in activations if ordering.is_activation(x)])
            if anchor:
                shards, (self.arrays[anchor],) = ordering.after(
                    self.group, shards, [self.arrays[anchor]]
                )
            shardings = {i: Sharding(x.shape, self.sharded.splits[x]) for i, x in enumerate(values)}
            blocks = operations.all_gather(self.group, dict(enumerate(shards)), shardings)
            self.arrays.update((x, _typed_as(x, blocks[i])) for i, x in enumerate(values))
        for value in missing:
            self.arrays[value] = self.widened(value)

    def widened(self, value: Value) -> jax.Array:
        if value in self.arrays:
            return self.arrays[value]
        op: Any = value.source
        return op.bind(self.widened(op.inputs[0]))[0]

    def next_needed(self, needed: Collection[Value]) -> list[Value]:
        """The small weights that are used next, up to a bucket, in this half of the program."""
        small = [x.size for x in needed if x.size <= self.limits.leaf]
        room = self.limits.bucket - sum(small)
        chosen: dict[Value, None] = {}
        while self.upcoming and self.upcoming[0][0] < self.position:
            self.upcoming.popleft()
        for position, x in self.upcoming if small else ():
            if self.position < self.backward <= position:
                break
            if x.size <= self.limits.leaf and not (x in needed or x in chosen or x in self.arrays):
                if x.size > room:
                    break
                if self.ready.get(x, -1) < self.position:
                    chosen[x], room = None, room - x.size
        return list(chosen)

    def anchor(self, among: Sequence[Value] = ()) -> Value | None:
        return self.frontier.deepest(self.position, among) if self.is_flat else None

    def send_off(self, values: Sequence[Value]) -> None:
        """Queues the sums that are wished of new `values`, and reduces what fills a bucket."""
        for value in values:
            is_sent = value in self.arrays and not self.sharded.is_filled(value)
            for splits in self.wishes.get(value, ()) if is_sent else ():
                if value.size > self.limits.leaf:
                    self.reduce([(value, splits)])
                    continue
                if sum(x.size for x, _ in self.unreduced) + value.size > self.limits.bucket:
                    self.reduce()
                self.unreduced[value, splits] = None

    def reduce(self, chosen: Sequence[tuple[Value, Splits]] | None = None) -> None:
        if chosen is None:
            chosen, self.unreduced = list(self.unreduced), {}
        chosen = [key for key in chosen if key not in self.sums]
        if not chosen:
            return
        terms = {i: self.interpreter.before_sum(self.array(x)) for i, (x, _) in enumerate(chosen)}
        shardings = {i: Sharding(x.shape, splits) for i, (x, splits) in enumerate(chosen)}
        found = operations.reduce_scatter(self.group, terms, shardings)
        sums = [found[i] for i in terms]
        if anchor := self.anchor():
            (self.arrays[anchor],), sums = ordering.after(self.group, [self.arrays[anchor]], sums)
        self.sums.update(zip(chosen, sums, strict=True))

    def sum(self, value: Value, splits: Splits) -> jax.Array:
        """This device's shard of the sum of `value` over the devices that it is split over."""
        if (value, splits) not in self.sums:
            self.sums[value, splits] = self.new_sum(value, splits)
        return self.sums[value, splits]

    def new_sum(self, value: Value, splits: Splits) -> jax.Array:
        op: Any = value.source
        if value in self.own and value in self.summed.derived:
            if op.blocks:  # The scan has stacked it under other splits.
                old, new = (Sharding(value.shape, s) for s in (self.summed.derived[value], splits))
                return operations.resplit(self.group, self.sums[value, old.splits], old, new)
            return self.sum(op.inputs[0], splits) if is_skipped(op) else self.on_sums(op)
        if self.is_shard(value) and self.sharded.splits[value] == splits:
            same = self.shard(value)
        elif not self.is_shard(value) and self.sharded.is_filled(value):
            same = self.filled(value, splits)
        else:
            self.reduce([(value, splits)])
            return self.sums[value, splits]
        # Every device has the same term, so nothing need be sent.
        count = splits[-1].n if self.group.mapped else 1
        return vary(same.astype(sum_dtype(self.group, same.dtype)) * count, self.mapped_data_axes)

    def on_sums(self, op: Op) -> jax.Array:
        task, count = self.summed.tasks[op], len(terms_of(op))
        terms = [self.sum(*operand) for operand in task.operands[:count]]
        dtype = max((x.dtype for x in terms), key=lambda dtype: dtype.itemsize)
        rest = [jnp.zeros((), dtype)] if op.name == "pad" else map(self.array, op.inputs[count:])
        return operations.run_task(self.group, task, [*(cast(x, dtype) for x in terms), *rest])[0]

    @property
    def mapped_data_axes(self) -> Axes:
        return self.group.context.data_axes if self.group.mapped else ()

    def stack_behind(self, value: Value, splits: Splits | None) -> Value | None:
        """The output of a scan that is the sum of `value` as it stands, and serves nothing else."""
        while self.summed.derived.get(value) == splits and len(self.wishes[value]) == 1:
            op: Any = value.source
            if not is_skipped(op):
                return value if op.name == "scan" else None
            value = op.inputs[0]
        return None

    def control_flow(self, op: Op) -> list[Any]:
        closed, splits = self.sharded.passed[op]
        shards = {x: self.shard(x) for x in closed}
        arrays = {x: self.array(x) for x in op.captures if x not in closed}
        inputs = [
            self.stack(x, wanted) if wanted else self.array(x)
            for x, wanted in zip(op.inputs, splits, strict=True)
        ]

        def call(block: Block, arguments: Sequence[Any] = ()) -> list[Any]:
            # What a loop closes over, XLA would gather before the loop.
            frame = _Frame(self.interpreter, block, is_flat=bool(closed))
            frame.shards, frame.arrays = dict(shards), dict(arrays)
            frame.run(arguments)
            if op.name == "while":
                return frame.results(())
            sums = (self.summed.derived.get(x) for x in op.outputs)
            wanted = [s and shifted(s, -(op.name == "scan")) for s in sums]
            results = frame.results(wanted, [self.is_shard(x) for x in op.outputs])
            if op.name == "scan":
                return results
            return [
                cast(x, sum_dtype(self.group, y.dtype)) if s else x
                for x, y, s in zip(results, op.outputs, wanted, strict=True)
            ]

        if op.name == "cond":
            return lax.switch(inputs[0], [functools.partial(call, block) for block in op.blocks])
        if op.name == "while":
            test, body = op.blocks
            return lax.while_loop(lambda x: call(test, x)[0], functools.partial(call, body), inputs)
        totals = {i: self.totals[x] for i, x in enumerate(op.outputs) if x in self.totals}
        return _scan(op, functools.partial(call, op.blocks[0]), inputs, totals)

    def stack(self, value: Value, splits: Splits) -> jax.Array:
        old, new = (Sharding(value.shape, s) for s in (self.sharded.splits[value], splits))
        return operations.resplit(self.group, self.shard(value), old, new)


def _scan(
    op: Op, body: Callable[[list[Any]], list[Any]], inputs: list[Any], totals: dict[int, jax.Array]
) -> list[Any]:
    """A scan that adds some of its stacked outputs to `totals`, and so makes no second copy."""
    carries, length = op.params["carries"], op.params["length"]

    def turn(carry: Any, slices: Any) -> tuple[Any, dict[int, Any]]:
        (state, totals), (index, slices) = carry, slices
        results = body(state + slices)
        added = {}
        for i, total in totals.items():
            row = lax.dynamic_index_in_dim(total, index) + results[i][None].astype(total.dtype)
            added[i] = lax.dynamic_update_index_in_dim(total, row, index, 0)
        stacked = {i: x for i, x in enumerate(results) if i >= carries and i not in totals}
        return (results[:carries], added), stacked

    options = {name: op.params[name] for name in ("length", "reverse", "unroll")}
    slices = jnp.arange(length) if totals else None, inputs[carries:]
    (state, totals), stacked = lax.scan(turn, (inputs[:carries], totals), slices, **options)
    return state + [x for _, x in sorted((stacked | totals).items())]


def _starts_backward(op: Op) -> bool:
    return op.name == "name" and op.params["name"] == BACKWARD


def _typed_as(value: Value, x: jax.Array) -> jax.Array:
    """`x` with the type that `value` was traced with, which the operations after it expect."""
    spec = value.aval.sharding.spec
    if any(spec) and jax.typeof(x).sharding.spec != spec:
        x = jax.reshard(x, value.aval.sharding)
    return vary(x, value.aval.manual_axis_type.varying)
