"""Lets the backward pass reuse the forward pass's gathered weights, if there is memory to spare.

    before                                  after
    a = all_gather w                        a = all_gather w
    ... backward                            ... backward
    b = all_gather w
    dx = dot_general dy b                   dx = dot_general dy a

A forward scan stacks its gathered weights for the backward scan. With one all-gather in place of
two, a step sends a third fewer bytes.
"""

from collections.abc import Hashable, Iterator, Sequence

from jax.extend.core import Primitive

from jaxzero._ir.analysis import every_op
from jaxzero._ir.dataflow import dependents
from jaxzero._ir.graph import Op, Value
from jaxzero._ir.numbering import Numbering
from jaxzero._ir.rewrite import Scan, makers
from jaxzero._passes.program import ALL_GATHER, Program
from jaxzero._passes.residuals import Policy, apply
from jaxzero._passes.shard.gather import weight_numbering


def keep_weights(program: Program) -> Program:
    return gathered_once(program, ALL_GATHER) if program.choice.keeps_weights else program


def gathered_once(program: Program, gather: Primitive) -> Program:
    """Makes the backward pass use the results of the forward pass's `gather`s, and not its own."""
    ops, start = program.block.ops, program.backward
    number = weight_numbering(makers(every_op(program.block)))
    halves = ops[:start], ops[start:]
    forward, backward = (dict(_gathered(half, gather, number)) for half in halves)
    kept = {name: x for x, name in forward.items()}
    return apply(program, Policy({x: kept[name] for x, name in backward.items() if name in kept}))


def _gathered(
    ops: Sequence[Op], gather: Primitive, number: Numbering
) -> Iterator[tuple[Value, Hashable]]:
    """Yields each gathered weight in `ops`, with the number of its shard.

    Inside a scan, it yields only the weights that are layers of a stack.
    """
    for op in ops:
        if op.primitive is gather:
            yield op.outputs[0], number(op.inputs[0])
        elif op.name == "scan":
            slices, (body,) = Scan(op).slices, op.blocks
            number.names |= {x: ("a layer of", number(stack)) for x, stack in slices.items()}
            layers = dependents(body, slices)
            gathers = (x for x in body.ops if x.primitive is gather and x.inputs[0] in layers)
            yield from ((x.outputs[0], number(x.inputs[0])) for x in gathers)
