"""Runs a chain of operations on one tile of a dimension at a time, so that no large array is whole.

The pass works on the differentiated program. Where a chain ends in the loss, its forward and
backward operations are neighbours, so they land in one loop and nothing is computed twice:

    before                                  after
    z = dot_general x w     [8192, vocab]   loss, dx, dw = scan over 8 tiles
    loss = cross_entropy z                    z = dot_general x[tile] w     [1024, vocab]
    dz = softmax z - labels                   loss[tile] = cross_entropy z
    dx = dot_general dz w                     dz = softmax z - labels[tile]
    dw = dot_general x dz                     dx[tile] = dot_general dz w
                                              dw += dot_general x[tile] dz

The later passes gather `w` before the loop, and reduce `dw` after it. All other chains are tiled
after `recompute`, which has by then put a copy of each large activation beside its use in the
backward pass. `chains` finds what to tile, and `loops` builds the loop.
"""

import dataclasses
from collections.abc import Hashable, Iterator

from jaxzero._comm.backends import backend_of
from jaxzero._ir.graph import Block, Op, Value
from jaxzero._ir.rewrite import makers, take_needed
from jaxzero._passes.costs import Costs
from jaxzero._passes.memory.tile.chains import Chain, ChainFinder
from jaxzero._passes.memory.tile.loops import Tiling, loop_ops
from jaxzero._passes.program import BACKWARD, FORWARD, Program, backward_start, in_scope

__all__ = ["Tiling", "tile_loss", "tile_rest"]


def tile_loss(program: Program) -> Program:
    """Tiles the chains that end in the loss, each together with its own backward pass."""
    if program.choice.tile is None or program.backward == len(program.block.ops):
        return program
    finder = _finder(program, Costs(program), program.block, joins_passes=True)
    # The last array of a shape is the nearest to the loss. If its chain does not get there, the
    # same array of an earlier layer need not be tried.
    refused = set[Hashable]()
    for x in finder.large_arrays():
        if finder.is_new(x) and finder.is_forward(finder.makers[x]) and x.shape not in refused:
            if (chain := finder.best_chain(x)) and finder.ends_in_the_loss(chain):
                _replace(program, finder, chain)
            else:
                refused.add(x.shape)
    return program.with_ops(finder.ops)


def tile_rest(program: Program) -> Program:
    """Tiles the forward and the backward pass apart, and inside the model's loops too."""
    if program.choice.tile is None:
        return program
    costs = Costs(program)

    def visit(op: Op) -> Op:
        if not op.blocks or "tiling" in op.params:
            return op
        return dataclasses.replace(op, blocks=list(map(tiled, op.blocks)))

    def tiled(block: Block) -> Block:
        block = Block(block.arguments, list(map(visit, block.ops)), block.results)
        finder = _finder(program, costs, block, joins_passes=False)
        for x in finder.large_arrays():
            if finder.is_new(x) and (chain := finder.best_chain(x)):
                _replace(program, finder, chain)
        return Block(block.arguments, finder.ops, block.results)

    return program.with_ops(tiled(program.block).ops)


def _finder(program: Program, costs: Costs, block: Block, joins_passes: bool) -> ChainFinder:
    return ChainFinder(block, costs, program.choice.tile or 0, joins_passes)


def _replace(program: Program, finder: ChainFinder, chain: Chain) -> None:
    """Replaces the operations of `chain` by its loops.

    A loop stands where its last operation stood, or earlier if one of its results is needed there.
    """
    span, last = finder.span(chain.ways), {loop.ops[-1]: loop for loop in chain.loops}
    old = finder.ops[span]
    has_both = any(op.primitive is BACKWARD for op in old)
    forward = set(old[: backward_start(old)] if has_both else ())

    last_use: dict[Value, Op] = {}
    for op in old:
        read = op.inputs + op.captures if op not in chain.ways else []
        last_use |= dict.fromkeys([x for x, _ in last[op].inputs] if op in last else read, op)
    in_place = backend_of(program.group).updates_in_place

    def replaced() -> Iterator[Op]:
        for op in old:
            if op in last:
                ending = (x for x, _ in last[op].inputs if in_place and last_use[x] is op)
                spent = [x for x in ending if finder.is_free_after(x, span)]
                latest = finder.latest_input(last[op])
                whole = finder.uncut_activations(last[op]) if chain.cuts_tokens else {}
                yield from loop_ops(program.group, last[op], chain, forward, spent, latest, whole)
            elif op not in chain.ways:
                yield op

    ops = list(replaced())
    waiting, ordered = makers(ops), []
    for op in ops:
        pulled = take_needed(op.outputs or op.inputs + op.captures, waiting)
        ordered += pulled if op.outputs else [*pulled, op]
    start = backward_start(ordered)
    later = (in_scope(op, FORWARD) if op in forward else op for op in ordered[start:])
    finder.splice(span, [*ordered[:start], *later])
