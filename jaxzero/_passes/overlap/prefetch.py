"""Moves gathers earlier and reductions later, so that they overlap the matmuls in between.

Two to twelve buckets of gathers are in flight at a time, and as many of reductions. The pass
applies to layers that are not scanned, on a backend that can overlap collectives with computation.
`pipeline` does the same for a scan.

    before                              after
    a = all_gather w1                   a = all_gather w1
    h = dot_general x a                 b = all_gather w2
    b = all_gather w2                   h = dot_general x a
    y = dot_general h b                 y = dot_general h b
    ...                                 ...
    s = reduce_scatter dw2              dw1 = dot_general x dh
    dw1 = dot_general x dh              m = mark
                                        s = reduce_scatter dw2 m

XLA starts a reduction as early as it can, and waits for it to end at the mark.
"""

import collections
import dataclasses
from collections.abc import Iterable, Iterator

from jaxzero._comm.backends import carried_fraction
from jaxzero._ir.graph import Block, Op, Value
from jaxzero._ir.primitives import LOOPS
from jaxzero._passes.program import (
    REDUCE_SCATTER,
    Program,
    arranged,
    earliest_positions,
    is_compute,
    is_movable,
    is_on_demand,
    new_mark,
)

# This is about two layers of a large model, which leaves XLA room to order the transfers.
_MOST_BUCKETS = 12


def prefetch(program: Program) -> Program:
    def change(block: Block, is_flat: bool) -> Block:
        if not (is_flat and carried_fraction(program.group)):
            return block
        bucket = program.limits(is_flat).bucket
        shard = sum(x.size for x in program.weights) // program.group.n
        window = max(2 * bucket, min(_MOST_BUCKETS * bucket, shard // 2))
        ops = list(_reduce_later(_gather_earlier(block, window), window))
        return arranged(block.arguments, ops, block.results)

    return program.with_each_block(change)


def _gather_earlier(block: Block, window: int) -> Iterator[Op]:
    """Yields the operations of `block`, with the gathers moved earlier.

    Before each use of a weight, the gathers of the next weights start, until more than `window`
    elements are ahead.
    """
    earliest = earliest_positions(block)
    gathers = {x: op for op in earliest for x in op.outputs}
    weights = {x: x for x in gathers}
    for op in filter(is_on_demand, block.ops):  # Follow a weight through a cast after its gather.
        if op.inputs[0] in weights:
            weights[op.outputs[0]] = weights[op.inputs[0]]
    used = {
        op: [weights[x] for x in op.inputs + op.captures if x in weights]
        for op in filter(is_compute, block.ops)
    }
    upcoming = collections.deque(x for each in used.values() for x in each)
    unsent = set(earliest)
    for position, op in enumerate(block.ops):
        ahead, seen = 0, set[Value]()
        for x in upcoming if used.get(op) else ():
            if ahead > window:
                break
            if gathers[x] in unsent and earliest[gathers[x]] <= position:
                unsent.remove(gathers[x])
                yield gathers[x]
            ahead += 0 if x in seen or x in used[op] else x.size
            seen.add(x)
        for _ in used.get(op, ()):
            upcoming.popleft()
        if op in unsent or op not in earliest:
            unsent.discard(op)
            yield op


def _reduce_later(ops: Iterable[Op], window: int) -> Iterator[Op]:
    """Yields `ops`, with each reduction delayed until `window` more elements are in flight.

    All reductions in flight end before a loop, or a collective that `pipeline` has pinned.
    """
    in_flight = collections.deque[Op]()

    def finish_first() -> list[Op]:
        op, mark = in_flight.popleft(), new_mark()
        return [mark, dataclasses.replace(op, inputs=op.inputs + mark.outputs)]

    for op in ops:
        if is_movable(op, REDUCE_SCATTER):
            in_flight.append(op)
            while sum(x.size for later in list(in_flight)[1:] for x in later.outputs) > window:
                yield from finish_first()
            continue
        # A gradient that is in flight would be held through the whole loop.
        while in_flight and (op.name in LOOPS or op.params.get("is_pinned")):
            yield from finish_first()
        yield op
    while in_flight:
        yield from finish_first()
