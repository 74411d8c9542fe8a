"""Hides the collectives between nodes behind the matmuls.

A link between nodes is slow, so each of its transfers needs about a layer of computation to hide
behind. And XLA never overlaps two collectives of the same devices. So the *crossings*, which are
the `gather_across` and `sum_across` operations, are packed into about one for each layer:

    in a scan                           in a list of layers
    for i in range(n):                  n2 = gather_across w2       starts when n1 has arrived
        next_n = gather_across W[i+1]   x = layer1(n1, x)
        dW[i-1] = sum_across dn         mark                        n2 must have arrived
        x, dn = layer(n, x)             n3 = gather_across w3
        n = next_n                      x = layer2(n2, x)

In a list, a bucket of gradients likewise crosses while the next one is computed. Where collectives
cannot overlap the matmuls, the crossings are only packed.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from jaxzero._comm.backends import PACKED_LIMITS, carried_fraction
from jaxzero._ir.analysis import every_op
from jaxzero._ir.graph import Block, Op, Value, like
from jaxzero._ir.rewrite import Scan
from jaxzero._passes.overlap.pipeline import pipelined, stacked_results
from jaxzero._passes.program import (
    AFTER,
    BACKWARD,
    GATHER_ACROSS,
    SUM_ACROSS,
    Program,
    added,
    arranged,
    gathers_of_slices,
    is_movable,
    is_on_demand,
    new_mark,
)
from jaxzero._passes.records import records_of

_BUCKETS = 32  # In a list of layers. The first and the last have nothing to hide behind.


def pipeline_crossings(program: Program) -> Program:
    def sent(ops: Sequence[Op]) -> int:
        return sum(x.wire_bytes for op in ops for x in records_of(program.group, op))

    def changed(op: Op) -> list[Op]:
        if op.name != "scan" or op.params["length"] < 2:
            return [op]
        scan, stacked = Scan(op), stacked_results(op)
        early = gathers_of_slices(scan, GATHER_ACROSS)
        late = [x for x in scan.ops if x.primitive is SUM_ACROSS and x.outputs[0] in stacked]
        late = [x for x in late if x.params == late[0].params]
        if not (early or late):
            return [op]
        middle = sent(late) / max(1, sent(late) + sent(early))  # They share the layer by bytes.
        return pipelined(scan, early, late, reducing=(0, middle), gathering=(middle, 1))

    if not carried_fraction(program.group):
        return program
    block = program.block
    ops = [x for op in block.ops for x in changed(op)]
    return program._replace(block=Block(block.arguments, ops, block.results))


def place_crossings(program: Program) -> Program:
    """Packs and places the crossings that `pipeline_crossings` has left."""
    if not any(op.primitive in (GATHER_ACROSS, SUM_ACROSS) for op in every_op(program.block)):
        return program
    overlaps, weights = carried_fraction(program.group) > 0, sum(x.size for x in program.weights)

    def change(block: Block, is_flat: bool) -> Block:
        most = min(PACKED_LIMITS.bucket, weights // _BUCKETS if overlaps and is_flat else weights)
        ops = list(_gathers_in_buckets(block.ops, most, overlaps and is_flat))
        ops = list(_sums_in_buckets(ops, most, overlaps and is_flat))
        return arranged(block.arguments, ops, block.results)

    return program.with_each_block(change)


def _gathers_in_buckets(ops: Sequence[Op], most: int, overlaps: bool) -> Iterator[Op]:
    """Merges gathers into buckets of `most` elements, each where its first weight is needed."""
    ready, buckets, start = _positions(ops), dict[int, list[Op]](), -1
    for position, op in enumerate(ops):
        if op.blocks or op.primitive is BACKWARD:
            start = -1
        elif is_movable(op, GATHER_ACROSS):
            if ready[op] > start or _size(buckets[start]) >= most:
                buckets[start := position] = []
            buckets[start].append(op)
    previous = list[Value]()
    for position, op in enumerate(ops):
        if position in buckets:
            bucket = buckets[position]
            shards = [x.inputs[0] for x in bucket]
            if previous:  # Otherwise XLA could start them in any order, or all at once.
                tied = list(map(like, shards + previous))
                yield added(AFTER, shards + previous, tied, later=len(shards))
                shards = tied[: len(shards)]
            yield from _packed(bucket, shards, overlaps)
            previous = bucket[0].outputs * overlaps
        elif not is_movable(op, GATHER_ACROSS):
            yield op


def _sums_in_buckets(ops: Sequence[Op], most: int, overlaps: bool) -> Iterator[Op]:
    """Merges sums into buckets. One ends when the next is full, or before a loop."""
    ready = _positions(ops)
    sums = sorted((op for op in ops if is_movable(op, SUM_ACROSS)), key=ready.__getitem__)
    at = {position: list(each) for position, each in itertools.groupby(sums, ready.__getitem__)}
    buckets = list[list[Op]]()  # One may be in flight, and one is being filled.

    def finish(count: int) -> Iterator[Op]:
        for bucket in buckets[:count]:
            yield from _packed(bucket, [x.inputs[0] for x in bucket], overlaps)
        del buckets[:count]

    for position, op in enumerate([*ops, None]):
        for x in at.get(position, ()):
            if not buckets or _size(buckets[-1]) >= most or buckets[-1][0].params != x.params:
                buckets.append([])
            buckets[-1].append(x)
            yield from finish(len(buckets) - 1 if _size(buckets[-1]) >= most else 0)
        if op is None or op.blocks:
            yield from finish(len(buckets))
        if op and not is_movable(op, SUM_ACROSS):
            yield op


def _packed(bucket: list[Op], inputs: list[Value], overlaps: bool) -> Iterator[Op]:
    """Yields one operation for all of `bucket`. If it `overlaps`, it stays in flight until here."""
    if overlaps:
        yield (mark := new_mark())
        inputs = inputs + mark.outputs
    params = bucket[0].params | {"is_pinned": True, "is_packed": overlaps}
    outputs = [op.outputs[0] for op in bucket]
    yield dataclasses.replace(bucket[0], params=params, inputs=inputs, outputs=outputs)


def _positions(ops: Sequence[Op]) -> dict[Op, int]:
    """Returns the first position at which each operation's operands exist, or can be made."""
    exists, ready = dict[Value, int](), dict[Op, int]()
    for position, op in enumerate(ops):
        ready[op] = max((exists.get(x, 0) for x in op.inputs), default=0)
        exists.update(dict.fromkeys(op.outputs, ready[op] if is_on_demand(op) else position + 1))
    return ready


def _size(bucket: Sequence[Op]) -> int:
    return sum(op.outputs[0].size for op in bucket)
