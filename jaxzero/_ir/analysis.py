"""Answers questions about a graph's structure: what it holds, what is used, and what is dead."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jax.extend.core import jaxprs_in_params

from jaxzero._ir.graph import Block, Op, Value
from jaxzero._ir.primitives import (
    UNREPEATABLE,
)


def prune(block: Block, keep_effects: bool = True) -> Block:
    """Returns `block` without the operations that neither its results nor an effect depend on."""
    live, ops = set(block.results), []
    for op in reversed(block.ops):
        if (keep_effects and op.effectful) or not live.isdisjoint(op.outputs):
            op = _prune_inside(op, live, keep_effects) if op.blocks else op
            live.update(op.inputs, op.captures)
            ops.append(op)
    return Block(block.arguments, ops[::-1], block.results)


def _prune_inside(op: Op, live: set[Value], keep_effects: bool) -> Op:
    if op.name == "while":
        return dataclasses.replace(op, blocks=[prune(block, keep_effects) for block in op.blocks])

    def pruned(block: Block, kept: list[int]) -> Block:
        return prune(Block([], block.ops, [block.results[i] for i in kept]), keep_effects)

    kept = [i for i, output in enumerate(op.outputs) if output in live]
    blocks, inputs, params = [pruned(block, kept) for block in op.blocks], op.inputs, op.params
    if op.name == "scan":
        arguments, carries = op.blocks[0].arguments, op.params["carries"]
        # A carry that the body reads is needed too, and computing it may need further carries.
        while more := {i for i in range(carries) if arguments[i] in blocks[0].reads} - set(kept):
            kept = sorted({*kept, *more})
            blocks = [pruned(op.blocks[0], kept)]
        carried = [i for i in kept if i < carries]
        used = carried + [
            i for i, x in enumerate(arguments) if i >= carries and x in blocks[0].reads
        ]
        blocks = [Block([arguments[i] for i in used], blocks[0].ops, blocks[0].results)]
        inputs, params = [inputs[i] for i in used], params | {"carries": len(carried)}
    outputs = [op.outputs[i] for i in kept]
    return dataclasses.replace(op, params=params, inputs=inputs, outputs=outputs, blocks=blocks)


def every_op(block: Block) -> Iterator[Op]:
    """Yields the operations of `block`, including those inside its branches and loops."""
    for op in block.ops:
        yield op
        for body in op.blocks:
            yield from every_op(body)


def use_counts(block: Block) -> collections.Counter[Value]:
    """Counts each value's uses. All the reads in one operation's bodies count as a single use."""
    used = [x for op in block.ops for x in op.inputs + op.captures]
    return collections.Counter(used + block.results)


def is_pure(op: Op) -> bool:
    """Whether `op` can be run a second time, with the same result and no side effect."""
    return not op.effectful and UNREPEATABLE.isdisjoint(primitives_in(op.name, op.params))


def primitives_in(name: str, params: Any) -> Iterator[str]:
    """Yields `name`, and the names of the primitives inside a call such as a `custom_vjp`."""
    yield name
    for eqn in (eqn for jaxpr in jaxprs_in_params(params) for eqn in jaxpr.eqns):
        yield from primitives_in(eqn.primitive.name, eqn.params)


def meshes_of(values: Iterable[Value]) -> set[Any]:
    """The meshes in the types of `values`. Where a model uses `auto_axes`, there are several."""
    shardings = (x.aval.sharding for x in values if hasattr(x.aval, "sharding"))
    return {sharding.mesh for sharding in shardings if not sharding.mesh.empty}


def has_explicit_axes(mesh: Any, values: Iterable[Value]) -> bool:
    """Whether `mesh`, or one in the types of `values`, has an Explicit axis."""
    return any(x.explicit_axes for x in (mesh.abstract_mesh, *meshes_of(values)))


def axes_named_by(op: Op) -> set[object]:
    """Returns the mesh axes of a collective. For any other operation the set has no strings."""
    named = op.params.get("axis_name", op.params.get("axes"))
    return set(named) if isinstance(named, tuple) else {named}


def ancestors(values: Sequence[Value]) -> list[Op]:
    """Returns the operations that `values` depend on, each after those whose outputs it reads."""
    order, seen, waiting = list[Op](), set[Op](), list[Op | Value](values)
    while waiting:
        x = waiting.pop()
        if isinstance(x, Op):
            order.append(x)
        elif x.source and x.source not in seen:
            seen.add(x.source)
            waiting += [x.source, *x.source.inputs, *x.source.captures]
    return order
