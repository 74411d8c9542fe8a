"""Gathers a weight in two steps, between the nodes and then inside them, so that it crosses once.

The first step gives a *node shard*: the node's own copy of the weight, spread over its devices.
`crossings` later hides that step behind the matmuls. If a budget has room to keep the node shards,
the backward pass gathers from those, and so do the later microbatches:

    before                      after                           in a later microbatch
    (w) {                       (w) {                           (w, n) {
      a = all_gather w            n = gather_across w
      ...                         a = all_gather n                a = all_gather n
      backward                    backward                        backward
      b = all_gather w            b = all_gather n                b = all_gather n
      return ...                  return ... n                    return ...

A scan stacks its node shards. A weight that changes between microbatches, or that a loop picks by
an index, is left to one `all_gather`, which has both levels.
"""

import dataclasses

from jaxzero._comm.backends import carried_fraction
from jaxzero._comm.routes import by_node, routed_nodes
from jaxzero._ir.analysis import every_op, is_pure, prune
from jaxzero._ir.dataflow import dependents
from jaxzero._ir.graph import Block, Op, Value, like
from jaxzero._ir.rewrite import Scan, substitute, swapped
from jaxzero._passes.memory.keep_weights import gathered_once
from jaxzero._passes.program import ALL_GATHER, GATHER_ACROSS, Program, added, gathers_of_slices
from jaxzero._passes.records import sharding_of


def gather_by_node(program: Program) -> Program:
    group, keeps = program.group, program.choice.keeps_node_weights
    if routed_nodes(group, group.axes).count == 1 or not (keeps or carried_fraction(group)):
        return program
    program = program._replace(block=_split(program))
    if not keeps:
        return program
    program = gathered_once(program, GATHER_ACROSS)
    if program.microbatches == 1:
        return program
    return program._replace(block=(_returning if program.is_first else _given)(program.block))


def _split(program: Program) -> Block:
    block = program.block
    effects = (x for op in every_op(block) if not is_pure(op) for x in op.outputs)
    changing = dependents(block, [*block.arguments[len(program.weights) :], *effects])

    def split(op: Op) -> list[Op]:
        if op.name == "scan":
            scan = Scan(op)
            chosen = set(gathers_of_slices(scan, ALL_GATHER))
            scan.ops = [y for x in scan.ops for y in (split(x) if x in chosen else [x])]
            return [scan.assembled()]
        if op.primitive is not ALL_GATHER or op.inputs[0] in changing:
            return [op]
        inside = by_node(program.group, sharding_of(op.inputs[0]))
        if not inside.is_by_node:
            return [op]
        kept, is_once = like(op.inputs[0], splits=inside.splits), program.choice.keeps_node_weights
        crossing = added(GATHER_ACROSS, op.inputs, [kept], op, is_once=is_once)
        return [crossing, dataclasses.replace(op, inputs=[kept])]

    return Block(block.arguments, [x for op in block.ops for x in split(op)], block.results)


def _returning(block: Block) -> Block:
    """Returns `block` with its node shards as further results."""
    ops, kept = list[Op](), list[Value]()
    for op in block.ops:
        kept += op.outputs * (op.primitive is GATHER_ACROSS)
        if op.name == "scan":
            kept += _stacks(scan := Scan(op)).values()
            op = scan.assembled()
        ops.append(op)
    return Block(block.arguments, ops, block.results + kept)


def _given(block: Block) -> Block:
    """Returns `block` with further arguments in place of what `_returning` would return."""
    ops, given = list[Op](), dict[Value, Value]()
    for op in (substitute(op, given) for op in block.ops):
        if op.primitive is GATHER_ACROSS:
            given[op.outputs[0]] = like(op.outputs[0])
        elif op.name == "scan":
            stacks = _stacks(scan := Scan(op))
            given |= {stack: like(stack) for stack in stacks.values()}
            slices = {x: scan.slice_of(given[stack], x) for x, stack in stacks.items()}
            scan.ops = [substitute(x, slices) for x in scan.ops]
            op = scan.assembled()
        ops.append(op)
    arguments = [*block.arguments, *given.values()]
    return prune(Block(arguments, ops, swapped(block.results, given)))


def _stacks(scan: Scan) -> dict[Value, Value]:
    """Maps each node shard in the body of `scan` to its stack, which is added if there is none."""
    stacked = {x: stack for stack, x in scan.stacked.items()}
    made = (op.outputs[0] for op in scan.ops if op.primitive is GATHER_ACROSS)
    return {x: stacked.get(x) or scan.stack(x) for x in made}
