"""Sums a gradient in two steps, inside each node and then between the nodes.

The first step gives a *node shard* of the node's own sum. The second is a `sum_across`, which
`crossings` later hides behind the matmuls. If a budget has room for the nodes' sums, the
microbatches are added up in those, and only the last one crosses:

    before                      each microbatch crosses         only the last one does
    s = reduce_scatter dw       n = reduce_scatter dw           n = reduce_scatter dw
    t = add_to total s          s = sum_across n                t = add_to total n
                                t = add_to total s              s = sum_across t

A replica's shard is its own sum already, so replicas always take the last form. Where collectives
cannot overlap the matmuls, the step runs that last `sum_across` after the program.
"""

import dataclasses
from collections.abc import Mapping

from jaxzero._comm.backends import carried_fraction
from jaxzero._comm.routes import by_node, routed_nodes
from jaxzero._ir.analysis import every_op, use_counts
from jaxzero._ir.graph import Block, Op, Value, like
from jaxzero._ir.rewrite import Scan, makers
from jaxzero._passes.program import (
    ADD_LAYER,
    ADD_TO,
    AFTER,
    CAST,
    GET_LAYER,
    SET_LAYER,
    SUM_ACROSS,
    Program,
    added,
    arranged,
    is_sent,
)
from jaxzero._passes.records import sharding_of
from jaxzero._sharding.dtypes import at_least_float32_dtype


def sum_by_node(program: Program) -> Program:
    group, block = program.group, program.block
    if routed_nodes(group, group.axes).count == 1:
        return program
    if program.choice.keeps_node_sums:
        _keep_by_node(program)
    if not carried_fraction(group):
        return program

    def split(op: Op, is_outermost: bool = True) -> list[Op]:
        if op.name == "scan" and is_outermost:
            scan = Scan(op)
            scan.ops = [y for x in scan.ops for y in split(x, False)]
            return [scan.assembled()]
        if not is_sent(group, op) or sharding_of(op.outputs[0]).is_by_node:
            return [op]
        (term,), (total,) = op.inputs, op.outputs
        inside = by_node(group, sharding_of(total))
        if not inside.is_by_node:
            return [op]
        # A node that has a single device adds nothing up, so its term need not be widened.
        own = like(
            total, splits=inside.splits, dtype=(total if inside.splits[-1].n > 1 else term).dtype
        )
        crossing = added(SUM_ACROSS, [own], [total], op, with_replicas=False, is_once=False)
        return [dataclasses.replace(op, outputs=[own]), crossing]

    ops = [x for op in block.ops for x in split(op)]
    return program._replace(block=Block(block.arguments, ops, block.results))


def _keep_by_node(program: Program) -> None:
    """Tags as node shards all the values that lead from reduce-scatters to a gradient."""
    group, block = program.group, program.block
    made, uses = makers(every_op(block)), use_counts(block)
    for body in (body for op in every_op(block) for body in op.blocks):
        uses.update(use_counts(body))

    def traced_back(result: Value) -> list[Value]:
        """Returns those values, or none if anything else goes into `result` or reads them."""
        found = [result]
        for x in found:
            op = made.get(x)
            if op is None or uses[x] > 1 or not by_node(group, sharding_of(x)).is_by_node:
                return []
            if op.name == "scan" and x in (stacked := Scan(op).stacked):
                found.append(stacked[x])
            elif op.primitive is CAST or (op.task and op.task.padding is None):
                found += [y for y in op.inputs if y.splits]
            elif not is_sent(group, op):
                return []
        return found

    for x in (x for i in program.reduced for x in traced_back(block.results[i])):
        x.splits = by_node(group, sharding_of(x)).splits


def finish_sums(program: Program) -> Program:
    """In the last microbatch, sums the totals between nodes and replicas as they are completed."""
    if not (program.is_last and program.finishes_sums):
        return program
    block, uses = program.block, use_counts(program.block)
    results, ops = list(block.results), list(block.ops)
    scans = {op: Scan(op) for op in ops if op.name == "scan"}
    made, finisher = makers(ops), _Finisher(program.sums_replicas)
    for i in program.reduced:
        if program.sums_replicas or sharding_of(results[i]).is_by_node:
            x, scan = results[i], scans.get(made[results[i]])
            in_loop = finisher.in_loop(scan, x) if scan and uses[x] == 1 else None
            results[i] = in_loop or finisher.finished(x, ops, uses)
    ops = [scans[op].assembled() if op in scans else op for op in ops]
    return program._replace(block=arranged(block.arguments, ops, results))


@dataclasses.dataclass
class _Finisher:
    with_replicas: bool

    def finished(self, x: Value, ops: list[Op], uses: Mapping[Value, int]) -> Value:
        """Adds to `ops` the `sum_across` of `x`. If `x` has just crossed, that one does both."""
        how = {"with_replicas": self.with_replicas, "is_once": True}
        if x.source and x.source.primitive is SUM_ACROSS and uses[x] == 1:
            x.source.params = how
            return x
        ops.append(added(SUM_ACROSS, [x], [_over_all_nodes(x)], x.source, **how))
        return ops[-1].outputs[0]

    def in_loop(self, scan: Scan, stack: Value) -> Value | None:
        """Finishes each layer of `stack` inside `scan`. Returns the new stack, if that can be."""
        uses, made = use_counts(scan.assembled().blocks[0]), makers(scan.ops)
        if stack in scan.stacked:
            return self._stacked(
                scan, stack, self.finished(scan.stacked.pop(stack), scan.ops, uses)
            )
        (carry,) = (x for x in scan.carries if x.output is stack)
        write = made.get(carry.result)
        if write is None or write.primitive is not ADD_LAYER:
            return None
        scan.ops.remove(write)
        total, layer, index = write.inputs
        old, new = like(layer, dtype=stack.dtype), like(layer, dtype=stack.dtype)
        if sharding_of(stack).is_by_node:  # The result is smaller, and so has a stack of its own.
            scan.carries.remove(carry)
            scan.ops.append(added(ADD_TO, [scan.slice_of(carry.initial, old), layer], [new], write))
            return self._stacked(scan, stack, self.finished(new, scan.ops, uses))
        # Unless a stack is written only after it has been read, XLA copies all of it.
        tied = [like(total), like(old)]
        scan.ops += [
            added(GET_LAYER, [total, index], [old], write),
            added(AFTER, [total, old], tied, later=1),
            added(ADD_TO, [tied[1], layer], [new], write),
        ]
        operands = [tied[0], self.finished(new, scan.ops, uses), index]
        scan.ops.append(added(SET_LAYER, operands, [carry.result], write))
        return stack

    def _stacked(self, scan: Scan, old: Value, layer: Value) -> Value:
        stack = like(_over_all_nodes(old), dtype=layer.dtype)
        scan.stacked[stack] = layer
        return stack


def _over_all_nodes(x: Value) -> Value:
    splits = sharding_of(x).over_all_nodes.splits
    return like(x, splits=splits, dtype=at_least_float32_dtype(x.dtype))
