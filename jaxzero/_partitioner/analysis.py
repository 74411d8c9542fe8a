"""What can be told of a graph without running it."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxzero._partitioner.graph import Block, Op, Value

_KEEP_VALUES = {"broadcast_in_dim", "convert_element_type", "neg", "reshape", "transpose"}
_MOVES = _KEEP_VALUES - {"neg"} | {"concatenate", "rev", "split", "squeeze", "stack", "unstack"}
_MOVES |= {"dynamic_slice", "gather", "slice", "stop_gradient"}


def prune(block: Block) -> Block:
    """The block without the operations that neither its results nor an effect need."""
    live, ops = set(block.results), []
    for op in reversed(block.ops):
        if op.effectful or not live.isdisjoint(op.outputs):
            op = _prune_inside(op, live) if op.blocks else op
            live.update(op.inputs, op.captures)
            ops.append(op)
    return Block(block.arguments, ops[::-1], block.results)


def _prune_inside(op: Op, live: set[Value]) -> Op:
    if op.name == "cond":
        kept = [i for i, output in enumerate(op.outputs) if output in live]
        blocks = [prune(Block([], b.ops, [b.results[i] for i in kept])) for b in op.blocks]
        return dataclasses.replace(op, outputs=[op.outputs[i] for i in kept], blocks=blocks)
    blocks, inputs = [prune(block) for block in op.blocks], op.inputs
    if op.name == "scan":
        (body,) = blocks
        kept = [
            i for i, x in enumerate(body.arguments) if i < op.params["carries"] or x in body.reads
        ]
        blocks = [Block([body.arguments[i] for i in kept], body.ops, body.results)]
        inputs = [inputs[i] for i in kept]
    return dataclasses.replace(op, inputs=inputs, blocks=blocks)


def is_move(op: Op) -> bool:
    return op.name in _MOVES


def every_op(block: Block) -> Iterator[Op]:
    """The operations of `block`, and of its branches and loops."""
    for op in block.ops:
        yield op
        for body in op.blocks:
            yield from every_op(body)


def origins(
    block: Block, sources: Iterable[Value], follows: Callable[[Op], bool]
) -> dict[Value, Value]:
    """Each value that a source reaches by operations that it `follows`, with one such source."""
    onward = collections.defaultdict(list)
    for op in every_op(block):
        for x, y in _flows(op) if op.blocks or follows(op) else ():
            onward[x].append(y)
    found = {x: x for x in sources}
    waiting = list(found)
    while waiting:
        x = waiting.pop()
        reached = {y: found[x] for y in onward[x] if y not in found}
        found |= reached
        waiting += reached
    return found


def _flows(op: Op) -> Iterator[tuple[Value, Value]]:
    if op.name == "cond" or not op.blocks:
        yield from itertools.product(op.inputs, op.outputs)
    for body in op.blocks:
        yield from zip(op.inputs, body.arguments, strict=False)
        if op.name == "while" and body is op.blocks[0]:  # The predicate.
            yield from itertools.product(body.results, op.outputs)
        else:
            yield from zip(body.results, op.outputs, strict=True)
            yield from zip(body.results[: op.params.get("carries")], body.arguments, strict=False)


def is_zero(value: Value, depth: int = 32) -> bool:
    """Whether `value` is zero whatever the arguments are, inf and NaN included."""
    op = value.source
    if op is None or depth == 0:
        return is_known(value) and not np.any(np.asarray(value.constant))

    def zero(x: Value) -> bool:
        return is_zero(x, depth - 1)

    if op.name in _KEEP_VALUES or op.name in ("add", "sub"):
        return all(map(zero, op.inputs))
    if op.name == "select_n":
        return all(map(zero, op.inputs[1:]))
    if op.name == "mul":
        a, b = op.inputs
        return (_is_finite(b) and zero(a)) or (_is_finite(a) and zero(b))
    if op.name == "cond" and op.blocks:
        return all(zero(branch.results[op.outputs.index(value)]) for branch in op.blocks)
    return False


def is_known(value: Value) -> bool:
    return value.constant is not None and not isinstance(value.constant, jax.core.Tracer)


def _is_finite(value: Value) -> bool:
    op = value.source
    if not jnp.issubdtype(value.dtype, jnp.inexact):
        return True
    if op is None:
        return is_known(value) and bool(np.all(np.isfinite(np.asarray(value.constant))))
    if op.name not in _KEEP_VALUES:
        return False
    (operand,) = op.inputs
    fits = value.dtype.itemsize >= max(4, operand.dtype.itemsize) or value.dtype == operand.dtype
    return fits and _is_finite(operand)
