"""Finds what a custom rule does in its backward pass that its forward pass does not show.

The backward pass may mix rows or count them, so that a microbatch cannot run the call. It may also
add a loss of its own.
"""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxzero._ir.analysis import every_op, prune
from jaxzero._ir.constants import host_copy, is_known, is_zero
from jaxzero._ir.dataflow import dependents
from jaxzero._ir.evaluate import evaluate
from jaxzero._ir.graph import REMAT, Block, Op, Value, constant, like
from jaxzero._ir.linear import addends
from jaxzero._ir.primitives import ADD_OR_SUB, ALONG_AN_AXIS, CUSTOM_RULES, ELEMENTWISE, REDUCTIONS
from jaxzero._ir.rewrite import Scan
from jaxzero._ir.trace import called_body, emit, function_of, trace_model
from jaxzero._passes.loss.microbatches.facts import Facts
from jaxzero._passes.loss.microbatches.kinds import Kind
from jaxzero._passes.loss.microbatches.ways import way_through
from jaxzero._passes.rows import find_rows, summed_dims
from jaxzero._sharding.dtypes import is_trainable

_JAX = str(Path(jax.__file__).parent)


def needs_all_rows_backward(
    call: Op, operands: Sequence[Kind], facts: Facts, is_a_mean: bool = False
) -> bool:
    """Whether the microbatches' backward passes would not add up to the whole batch's.

    They would not if a row's gradient depends on a sum over all rows, as in clipping by norm, or if
    a weight's gradient is not linear in such sums, as in clipping that gradient. If `is_a_mean`,
    the call may count rows, but all its gradients must be proportional to the cotangent.
    """
    dims = {i: kind.dim for i, kind in enumerate(operands) if kind.role == "rows"}
    if not (_has_a_rule_to_check(call, facts) and (trained := _trained(call, facts.to_loss))):
        return False
    block = pull_back_of(call, trained)
    given = {block.arguments[i]: dim for i, dim in dims.items()}
    lengths, cotangents = {x.shape[d] for x, d in given.items()}, block.arguments[len(operands) :]
    for x in cotangents:
        given.update((x, dim) for dim in reversed(range(len(x.shape))) if x.shape[dim] in lengths)
    rows, ops = find_rows(block, given, (), 1), [op for op in every_op(block) if not op.blocks]

    def reduces(op: Op) -> bool:
        if op.name in REDUCTIONS:
            return rows.get(op.inputs[0]) in op.params["axes"]
        if op.name in ALONG_AN_AXIS and op.inputs[0] in rows:
            return way_through(op, 0, Kind("rows", rows[op.inputs[0]]), 1) is None
        return summed_dims(op, [*map(rows.get, op.inputs)]) is not None

    # A mean's count depends on neither the weights nor the cotangents.
    live = dependents(block, [block.arguments[i] for i in trained] + cotangents)
    sums = [x for op in ops if reduces(op) for x in op.outputs if x in live or not is_a_mean]
    totals, of_rows = dependents(block, sums if dims else cotangents), dependents(block, given)

    def is_curved(op: Op) -> bool:
        read = [i for i, x in enumerate(op.inputs) if x in totals]
        if not read or op.name not in ELEMENTWISE | REDUCTIONS or op.name == "optimization_barrier":
            return False
        linear = read[:1] if op.name == "mul" else addends(op)
        others = (op.inputs[i] for i in linear if i not in read)
        return not ({*read} <= {*linear} and all(x in of_rows or is_zero(x) for x in others))

    by_row = (x for i, x in zip(trained, block.results, strict=True) if i in dims)
    is_shifted = is_a_mean and not _scales_with(block, cotangents)
    return is_shifted or not totals.isdisjoint(by_row) or any(map(is_curved, ops))


def _scales_with(block: Block, cotangents: Sequence[Value]) -> bool:
    """Whether every result of `block` depends on the `cotangents`, with no offset added."""
    scaled = dependents(block, cotangents)
    sums = (op for op in every_op(block) if op.name in ADD_OR_SUB)
    terms = (x for op in sums if op.outputs[0] in scaled for x in op.inputs)
    return all(x in scaled or is_zero(x) for x in (*block.results, *terms))


def _has_a_rule_to_check(call: Op, facts: Facts) -> bool:
    """Whether `call` has a custom rule that the gradient uses.

    JAX's own `custom_jvp` rules, such as that of `relu`, are true derivatives and need no check.
    """
    is_true = call.name == "custom_jvp_call" and _JAX in function_of(call)
    return call.name in CUSTOM_RULES and not (is_true or facts.to_loss.isdisjoint(call.outputs))


def counts_rows_backward(call: Op, counterpart: Op, facts: Facts) -> bool:
    """Whether the two backward passes have different constants, as `g / len(x)` would give."""
    if not (_has_a_rule_to_check(call, facts) and (trained := _trained(call, facts.to_loss))):
        return False

    def numbers(op: Op) -> set[float]:
        read = (x for inner in every_op(pull_back_of(op, trained)) for x in inner.inputs)
        scalars = (x for x in read if is_known(x) and not x.shape and is_trainable(x.dtype))
        return {number for x in scalars if (number := host_copy(x).item()) and number == number}

    return numbers(call) != numbers(counterpart)


def with_attached_losses(block: Block, weights: Collection[Value]) -> Block:
    """Adds each attached loss to the first result of `block`, without changing that result's value.

    A router's balance loss is often *attached*: a `custom_vjp` passes an activation through, and
    gives the balance loss a gradient of 1 whatever its own cotangent is. Once that loss is an
    explicit addend, `x - stop_gradient(x)`, the tail can differentiate it.
    """
    if not any(op.name in CUSTOM_RULES for op in every_op(block)):
        return block
    trained = dependents(block, weights, lambda op: op.name != "stop_gradient")
    block, terms = _attached(block, block, trained)
    if not terms:
        return block
    ops, operands = list(block.ops), [block.results[0], *terms]
    loss = emit(lambda loss, *xs: sum((x.sum(dtype=loss.dtype) for x in xs), loss), operands, ops)
    return Block(block.arguments, ops, [loss, *block.results[1:]])


def _attached(loss: Block, block: Block, trained: set[Value]) -> tuple[Block, list[Value]]:
    """Returns `block` with its losses detached, and the addends for `loss` that replace them."""
    ops, terms = list[Op](), list[Value]()
    for op in block.ops:
        if op.name in CUSTOM_RULES:
            op = _detach(loss, op, trained, ops, terms)
        elif op.name == "scan" or op.primitive is REMAT:
            body, inner = _attached(loss, op.blocks[0], trained)
            if inner and op.name == "scan":
                scan = Scan(dataclasses.replace(op, blocks=[body]))
                terms += map(scan.stack, inner)
                op = scan.assembled()
            elif inner:
                terms += (outer := list(map(like, inner)))
                body = Block([], body.ops, body.results + inner)
                op = dataclasses.replace(op, outputs=op.outputs + outer, blocks=[body])
        ops.append(op)
    return Block(block.arguments, ops, block.results), terms


def _detach(loss: Block, call: Op, trained: set[Value], ops: list[Op], terms: list[Value]) -> Op:
    """Returns `call` with zeros for the scalar operands that it uses only to give them a gradient.

    For each such operand, it adds to `terms` a value of zero that has the same gradient.
    """
    positions = _trained(call, trained)
    if all(call.inputs[i].shape for i in positions) or not (body := called_body(call)):
        return call
    inputs = list(call.inputs)
    for at, i in enumerate(positions):
        if inputs[i].shape or body.arguments[i] in body.reads:
            continue
        if loss.results[0] not in dependents(
            loss, call.outputs, lambda op: op.name != "stop_gradient"
        ):
            break
        block = pull_back_of(call, positions)
        arguments, gradient = block.arguments[: len(inputs)], block.results[at]
        others = block.results[:at] + block.results[at + 1 :]
        if is_zero(gradient) or gradient in dependents(block, block.arguments[len(inputs) :]):
            continue
        if dependents(block, [arguments[i]]).isdisjoint(others):
            needed = prune(Block(arguments, block.ops, [gradient]))

            def term(x: jax.Array, *xs: jax.Array, needed: Block = needed) -> jax.Array:
                return lax.stop_gradient(evaluate(needed, xs)[0]) * (x - lax.stop_gradient(x))

            terms.append(emit(term, [inputs[i], *call.inputs], ops))
            inputs[i] = constant(np.zeros((), inputs[i].dtype))
    return dataclasses.replace(call, inputs=inputs)


def _trained(call: Op, trained: Collection[Value]) -> list[int]:
    """Returns the positions of the operands that get a gradient. A closed-over one gets none."""
    operands = list(enumerate(call.inputs))[call.params.get("num_consts", 0) :]
    return [i for i, x in operands if x in trained and is_trainable(x.dtype)]


def pull_back_of(call: Op, positions: Sequence[int]) -> Block:
    """Traces the VJP of `call`, from operands and cotangents to the gradients at `positions`."""

    def gradients(inputs: list[jax.Array], cotangents: list[jax.Array]) -> list[jax.Array]:
        def run(chosen: dict[int, jax.Array]) -> list[jax.Array]:
            results = call.bind(*(chosen.get(i, x) for i, x in enumerate(inputs)))
            return [jnp.asarray(y) for y in results if is_trainable(y.dtype)]

        (found,) = jax.vjp(run, {i: inputs[i] for i in positions})[1](cotangents)
        return [found[i] for i in positions]

    cotangents = [x.aval for x in call.outputs if is_trainable(x.dtype)]
    with call.origin.restored(on_its_mesh=True):
        return trace_model(gradients, [x.aval for x in call.inputs], cotangents)[0]
