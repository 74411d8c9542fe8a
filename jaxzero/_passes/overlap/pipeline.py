"""Moves some of a scanned layer's collectives into the neighbouring iterations.

A collective cannot stay in flight from one iteration to the next. So the gather of a layer's first
weights has no matmul before it to overlap with, and the reduction of its last gradients has none
after it. This pass gathers those weights an iteration *early* and reduces those gradients an
iteration *late*, by making them part of the scan's carry:

    before                          after
    for i in range(n):              w = all_gather(W[0]); dw = 0
        w = all_gather(W[i])        for i in range(n):
        x, dw = layer(w, x)             next_w = all_gather(W[i + 1])       both overlap
        dW[i] = reduce_scatter(dw)      dW[i - 1] = reduce_scatter(dw)      the layer
                                        x, dw = layer(w, x); w = next_w
                                    dW[n - 1] = reduce_scatter(dw)

The last iteration gathers its own weights again, and the first reduces zeros. Taking those two
iterations out of the loop would avoid that waste, but XLA would compile the layer three times.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from jaxzero._comm.backends import backend_of, carried_fraction
from jaxzero._ir.analysis import use_counts
from jaxzero._ir.graph import Op, Value, constant, like
from jaxzero._ir.primitives import MATMULS
from jaxzero._ir.rewrite import Carry, Scan, copied, makers, rewrite, swapped, take_needed
from jaxzero._passes.program import (
    ADD_LAYER,
    AFTER,
    ALL_GATHER,
    FILL,
    GET_LAYER,
    REDUCE_SCATTER,
    SET_LAYER,
    Program,
    added,
    arranged,
    gathers_of_slices,
    is_movable,
    is_on_demand,
    is_sent,
    new_mark,
)
from jaxzero._passes.shard.accumulate import carry_stack
from jaxzero._sharding.group import Group

_FEWEST_ITERATIONS = 4  # In a shorter loop, the wasted collectives cost more than is gained.
# A part of a layer, given as the fractions of its matmul work at which the part starts and ends.
Interval = tuple[float, float]


def pipeline(program: Program) -> Program:
    def rule(op: Op) -> list[Op]:
        is_long = op.name == "scan" and op.params["length"] >= _FEWEST_ITERATIONS
        return _within_nodes(program.group, op) if is_long else [op]

    if not carried_fraction(program.group):
        return program
    return program._replace(block=rewrite(program.block, rule))


def _within_nodes(group: Group, op: Op) -> list[Op]:
    scan, fraction = Scan(op), carried_fraction(group)
    small = backend_of(group).auto_limits.leaf
    early = _leading(gathers_of_slices(scan, ALL_GATHER), fraction, small)
    late = _leading(_stacked_reductions(group, op)[::-1], fraction, small)
    if not (early or late):
        return [op]
    # The gather overlaps the end of the layer. The reduction overlaps its start, unless the layer
    # gathers weights, which keeps the links busy there. It then comes just before the gather, or
    # in the middle if a model axis fills the end of the layer with all-reduces.
    each = fraction / 2 if early and late else fraction
    end = each if not early else 0.5 if group.model_axes else 1 - fraction
    return pipelined(scan, early, late, reducing=(end - each, end), gathering=(1 - each, 1.0))


def pipelined(
    scan: Scan, early: list[Op], late: list[Op], reducing: Interval, gathering: Interval
) -> list[Op]:
    """Returns the operations that replace `scan`, with its `early` and `late` collectives moved.

    Each list becomes one packed collective, which overlaps the matmuls of its part of the layer.
    """
    scan.ops = [x for x in scan.ops if x not in early and x not in late]
    state = [x.initial for x in scan.carries if not x.initial.splits]
    before, after = list[Op](), list[Op]()
    sums = _reduce_late(scan, late, reducing, before, after) if late else []
    if early:
        slices = dict(scan.slices)
        first = _gather_layer(scan, early, slices, scan.ends[0], state, before)
        before.append(_pinned(early[0], first, _whole(early)))
        following = _gather_layer(scan, early, slices, scan.index(1), sums, scan.ops)
        gathered = _overlapped(scan, following, _whole(early), gathering, early[0])
        arguments = (gather.outputs[0] for gather in early)
        scan.carries += map(Carry, before[-1].outputs, arguments, gathered, _whole(early))
    loop = scan.assembled()
    loop.blocks = [arranged(body.arguments, body.ops, body.results) for body in loop.blocks]
    return [*before, loop, *after]


def stacked_results(scan: Op) -> set[Value]:
    """Returns the values that the body of `scan` computes, and then only writes into a stack."""
    (body,), uses = scan.blocks, use_counts(scan.blocks[0])
    layers = [op.inputs[1] for op in body.ops if op.primitive in (ADD_LAYER, SET_LAYER)]
    return {x for x in layers + body.results[scan.params["carries"] :] if uses[x] == 1}


def _stacked_reductions(group: Group, scan: Op) -> list[Op]:
    (body,), stacked = scan.blocks, stacked_results(scan)
    made = makers(op for op in body.ops if op.primitive is not ALL_GATHER and not is_on_demand(op))
    reductions = (op for op in body.ops if is_movable(op, REDUCE_SCATTER))
    sent = (op for op in reductions if is_sent(group, op))
    return [op for op in sent if op.outputs[0] in stacked and op.inputs[0] in made]


def _reduce_late(
    scan: Scan, late: list[Op], window: Interval, before: list[Op], after: list[Op]
) -> list[Value]:
    """Carries the unreduced gradients of `late` into the next iteration, and reduces them there.

    It adds the first iteration's zeros to `before`, and the last one's reduction to `after`. It
    returns the reduced gradients inside the loop.
    """
    terms, sums = [op.inputs[0] for op in late], [op.outputs[0] for op in late]

    def zeros(example: Value) -> Value:
        zero = constant(np.zeros((), example.dtype))
        before.append(added(FILL, [zero], [like(example)], is_carried=True))
        return before[-1].outputs[0]

    carried = [Carry(zeros(x), like(x), x, like(x)) for x in terms]
    scan.carries += carried
    for stack in [stack for stack, x in scan.stacked.items() if x in sums]:
        carry_stack(scan, stack, zeros(stack), stack, SET_LAYER)
    last = {x: like(x) for x in sums}
    after.append(_pinned(late[0], [x.output for x in carried], [*last.values()]))
    writes = makers(op for op in scan.ops if op.primitive in (ADD_LAYER, SET_LAYER))
    for i, carry in enumerate(scan.carries):
        if (write := writes.get(carry.result)) and write.inputs[1] in last:
            write.inputs[2] = scan.index(-1)  # The sum is that of the previous iteration's layer.
            scan.carries[i] = carry._replace(output=like(carry.output))
            operands = [scan.carries[i].output, last[write.inputs[1]], scan.ends[1]]
            after.append(added(write.primitive, operands, [carry.output], write))
    return _overlapped(scan, [x.argument for x in carried], sums, window, late[0])


def _gather_layer(
    scan: Scan,
    gathers: list[Op],
    stacks: dict[Value, Value],
    index: Value,
    earlier: list[Value],
    ops: list[Op],
) -> list[Value]:
    """Returns the shards that `gathers` need for the layer at `index`.

    The operations that make them are added to `ops`, and wait until the values in `earlier` exist.
    """
    shards = [op.inputs[0] for op in gathers]
    chain = take_needed(shards, makers(filter(is_on_demand, scan.ops)))
    read = dict.fromkeys(x for op in chain + gathers for x in op.inputs if x in stacks)
    slices = list(map(like, read))
    ops += [added(GET_LAYER, [stacks[x], index], [y]) for x, y in zip(read, slices, strict=True)]
    if earlier:
        ops.append(
            added(AFTER, slices + earlier, list(map(like, slices + earlier)), later=len(read))
        )
    new = dict(zip(read, ops[-1].outputs if earlier else slices, strict=False))
    ops += copied(chain, new)
    return swapped(shards, new)


def _whole(gathers: Sequence[Op]) -> list[Value]:
    return [like(op.outputs[0]) for op in gathers]


def _overlapped(
    scan: Scan,
    inputs: list[Value],
    outputs: list[Value],
    window: Interval,
    near: Op,
) -> list[Value]:
    """Adds one packed collective that overlaps the matmuls in `window`, and returns `outputs`.

    Two marks tie it to those matmuls: one a third of the way in, and one at the end. The replicas'
    sum is two transfers, and the first mark parts them. It then stands two thirds of the way in,
    because XLA puts off the matmuls that the mark's activation does not need.
    """
    marks, thirds = list[Value](), 2 if near.params.get("with_replicas") else 1
    for fraction in (window[0] + thirds * (window[1] - window[0]) / 3, window[1]):
        position = _position(scan.ops, fraction)
        scan.ops.insert(position, mark := new_mark())
        marks += mark.outputs
    scan.ops.insert(position + 1, _pinned(near, inputs + marks, outputs, is_packed=True))
    return outputs


def _pinned(collective: Op, inputs: list[Value], outputs: list[Value], **how: bool) -> Op:
    """Returns another operation like `collective`, which no later pass may move."""
    params = collective.params | how | {"is_pinned": True}
    return added(collective.primitive, inputs, outputs, collective, **params)


def _leading(collectives: Sequence[Op], fraction: float, small: int) -> list[Op]:
    """Returns the first collectives, which together have about `fraction` of all the elements.

    Those of at most `small` elements are included wherever they are. XLA has few collectives
    of a kind in flight at a time, so a small one that stayed behind would delay a large one.
    """
    sizes = [op.outputs[0].size for op in collectives]
    ends, most = itertools.accumulate(sizes), fraction * sum(sizes)
    tiny = min(small, sum(sizes) // 1000)
    return [
        op
        for op, end, size in zip(collectives, ends, sizes, strict=True)
        if end == size or size <= tiny or (end - size < most and end < 2 * most)
    ]


def _position(ops: Sequence[Op], fraction: float) -> int:
    """Returns the position in `ops` by which `fraction` of the matmuls' work has been done."""
    work = {i: _work(op) for i, op in enumerate(ops) if op.name in MATMULS}
    starts = list(itertools.accumulate(work.values(), initial=0))
    late = (i for i, start in zip(work, starts, strict=False) if start >= fraction * starts[-1])
    # A barrier before a batched matmul would split attention in two.
    position = next((i for i in late if not _is_batched(ops[i])), len(ops))
    while position and (is_movable(op := ops[position - 1], ALL_GATHER) or is_on_demand(op)):
        position -= 1  # Step back over the gather of the matmul's own weight.
    return position


def _work(matmul: Op) -> float:
    """Returns the weight of a matmul in the layer's running time.

    For a product of two matrices it is half of the FLOPs. A batched product, as in attention,
    weighs more than its FLOPs, by the square root of its batch. The windows above are set for these
    weights, and with exact FLOPs a transformer's collectives would land beside other matmuls.
    """
    return math.sqrt(math.prod(x.size for x in matmul.inputs + matmul.outputs))


def _is_batched(matmul: Op) -> bool:
    return matmul.name == "dot_general" and bool(matmul.params["dimension_numbers"][1][0])
