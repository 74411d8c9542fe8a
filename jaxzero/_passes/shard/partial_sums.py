"""Keeps the compiler from summing gradients over devices, so that jaxzero's buckets can do it.

A parameter's gradient is a sum over the rows of the batch. Left alone, the compiler would finish
that sum across devices at once, in the dtype of the activations. This pass has each device sum its
own rows only. The result is a *partial* value: one term for each device. It stays partial through
the linear operations that lead on to the gradient, and `reduce` later adds the reduce-scatter.

Below is the gradient of `loss(x @ w) + penalty(w)`. `g` is the cotangent of `x @ w`, and `g@0`
means that each device takes its own rows of `g`, along dimension 0.

    before                                  after
    a: f32[2,4] = dot_general g x           a: partial f32[2,4] = dot_general g@0 x@0
    b: f32[4,2] = transpose a               b: partial f32[4,2] = transpose a
    c: f32[4,2] = add_any b dpenalty        d: partial f32[4,2] = to_partial dpenalty
                                            c: partial f32[4,2] = add_any b d

`to_partial` gives the first device its operand as a term, and the others zeros. A sum that is used
by more than gradients, such as batch norm's mean, is left to the compiler.
"""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from jaxzero._comm.routes import leaves_model_to_compiler
from jaxzero._ir.analysis import every_op
from jaxzero._ir.dataflow import flows, reach
from jaxzero._ir.graph import Block, Op, Value, like
from jaxzero._ir.linear import addends
from jaxzero._ir.primitives import PRODUCTS
from jaxzero._ir.rewrite import rewrite
from jaxzero._ir.trace import emit
from jaxzero._ir.verify import verified
from jaxzero._passes.program import Program
from jaxzero._passes.rows import Rows
from jaxzero._sharding.dtypes import at_least_float32, is_narrow, is_trainable

TO_PARTIAL = Primitive("to_partial")


def partial_sums(program: Program) -> Program:
    """Runs the pass. A mapped function needs none, as each device sees only its own rows there."""
    group, block, ours = program.group, program.block, set(program.partial)
    if group.mapped or group.workers == 1:
        return program
    rows = Rows(block, group.workers)
    for x in (*block.arguments, *block.captures, *rows):
        x.rows = rows.get(x, ())
    if leaves_model_to_compiler(group):
        block, ours = widen_sums(block, rows, program.reduced), ours - set(program.reduced)
    return program._replace(block=keep_sums_partial(block, rows, ours))


@verified
def keep_sums_partial(block: Block, rows: Rows, gradients: Collection[int]) -> Block:
    """Returns `block` with its results at the positions `gradients` made partial where possible."""
    partial = _find_partial(block, rows, gradients)
    for value in partial:
        value.is_partial = True

    def rule(op: Op) -> list[Op]:
        if partial.isdisjoint(op.outputs) or op.name == "optimization_barrier":
            return [op]

        def as_partial(values: list[Value], chosen: Iterable[int], ops: list[Op]) -> list[Value]:
            values = list(values)
            for i in (i for i in chosen if not values[i].is_partial):
                new = dataclasses.replace(like(values[i]), is_partial=True)
                ops.append(Op(TO_PARTIAL, {}, [values[i]], [new], op.origin))
                values[i] = new
            return values

        before: list[Op] = []
        if not op.blocks:
            own = rows.summed_by(op) or [()] * len(op.inputs)
            inputs = as_partial(op.inputs, (i for i in addends(op) if not own[i]), before)
            return [*before, dataclasses.replace(op, inputs=inputs, rows=own)]
        chosen, bodies = [i for i, x in enumerate(op.outputs) if x.is_partial], []
        for body in op.blocks:
            results = as_partial(body.results, chosen, ops := list(body.ops))
            bodies.append(Block(body.arguments, ops, results))
        inputs = as_partial(
            op.inputs, (i for i in chosen if i < op.params.get("carries", 0)), before
        )
        return [*before, dataclasses.replace(op, inputs=inputs, blocks=bodies)]

    return rewrite(block, rule)


@verified
def widen_sums(block: Block, rows: Rows, gradients: Collection[int]) -> Block:
    """Makes the gradients' sums over rows float32, for a backend whose compiler reduces them."""
    partial = _find_partial(block, rows, gradients)

    def rule(op: Op) -> list[Op]:
        if partial.isdisjoint(op.outputs) or op.blocks or not rows.summed_by(op):
            return [op]
        (narrow,), ops = op.outputs, list[Op]()
        if not is_narrow(narrow.dtype):
            return [op]
        if op.name in PRODUCTS:
            wide = emit(
                lambda *x: op.bind(*x, preferred_element_type=jnp.dtype("float32")), op.inputs, ops
            )
        else:
            wide = emit(lambda *x: _in_float32(op, x), op.inputs, ops)
        emit(lambda x: x.astype(narrow.dtype), [wide], ops)
        return [*ops[:-1], dataclasses.replace(ops[-1], outputs=[narrow])]

    return rewrite(block, rule)


def _in_float32(op: Op, operands: Sequence[jax.Array]) -> list[jax.Array]:
    wide = list(map(at_least_float32, operands))
    if op.name != "scatter-add":
        return op.bind(*wide)
    # The operation's parameters hold an addition that was traced in the narrow dtype.
    options = {name: op.params[name] for name in ("dimension_numbers", "mode")}
    return [lax.scatter_add(wide[0], wide[1], wide[2], **options)]


def _find_partial(block: Block, rows: Rows, gradients: Collection[int]) -> set[Value]:
    """Returns the values that come from a sum over rows, and lead only linearly to `gradients`."""
    ops = list(every_op(block))
    sums = {op.outputs[0] for op in ops if rows.summed_by(op)}
    barred = {x for i, x in enumerate(block.results) if i not in gradients} | rows.keys()
    edges = []
    for x, y in (pair for op in ops for pair in _linear_uses(op, rows)):
        if y is None or not is_trainable(x.dtype):
            barred.add(x)
        else:
            edges.append((x, y))
    while True:
        barred = reach(barred, ((y, x) for x, y in edges))
        partial = reach((x for x in sums - barred if is_trainable(x.dtype)), edges)
        # The product of two sums is not the sum of the products of their terms.
        pairs = [op.inputs for op in ops if op.name in PRODUCTS and partial.issuperset(op.inputs)]
        if not pairs:
            return partial
        barred.update(min(pair, key=lambda x: x.size) for pair in pairs)


def _linear_uses(op: Op, rows: Rows) -> Iterator[tuple[Value, Value | None]]:
    """Yields `(x, y)` for each value `x` that `op` uses, where `y` is partial if `x` is.

    `y` is None if this use needs the finished sum, so that `x` must not be partial.
    """
    if op.name == "optimization_barrier":
        yield from zip(op.inputs, op.outputs, strict=True)
    elif op.name == "while" and op.blocks:
        yield from ((x, None) for x, _ in flows(op))
    elif op.blocks:
        carries = op.params.get("carries", 0)
        yield from ((x, None) for x in op.inputs[carries:])
        yield from flows(op)
        # A carry is partial in every iteration or in none.
        yield from zip(op.blocks[0].arguments[:carries], op.outputs, strict=False)
    else:
        linear = range(2) if op.name in PRODUCTS else addends(op)
        own = rows.summed_by(op) or ()
        meets_rows = not own and any(x in rows for x in op.inputs)
        for i, x in enumerate(op.inputs):
            passes = i in linear and not meets_rows and not (own and own[i])
            yield from ((x, y) for y in (op.outputs if passes else [None]))
