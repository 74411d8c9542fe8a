"""Runs a built program on each microbatch, and adds up the gradients.

At stages 2 and 3, every microbatch's gradients are reduce-scattered at once, so the totals are
shards. At stage 1 they add up unsharded, and are reduced once after the last microbatch.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxzero._comm import operations
from jaxzero._passes import runs_of
from jaxzero._sharding.compat import barrier
from jaxzero._sharding.dtypes import at_least_float32
from jaxzero._sharding.types import Leaves, PyTree
from jaxzero._step import averages
from jaxzero._step.averages import Weight, times
from jaxzero._step.build import Built
from jaxzero._step.objective import Returned


class Microbatch(NamedTuple):
    """What differs between microbatches. Several are stacked on a new first dimension."""

    batch: PyTree
    key: PyTree
    weight: Weight


# The `fn` of a step's `Loss`. It takes the weights and `(microbatch, model_state)`, and returns the
# scalar to differentiate and what to report.
LossFn = Callable[[list[Any], tuple[Microbatch, PyTree]], tuple[Any, Returned]]


def scaled(loss: Callable[[list[Any], PyTree, Any, PyTree], Returned], scale: Any) -> LossFn:
    """A `LossFn` for the gradient of `scale * weight * loss(weights, batch, key, state)`."""

    def fn(arrays: list[Any], example: tuple[Microbatch, PyTree]) -> tuple[Any, Returned]:
        (batch, key, weight), state = example
        result = loss(arrays, batch, key, state)
        return times(times(result.loss, scale), 1 if weight is None else weight), result

    return fn


def accumulate(built: Built, microbatches: Microbatch | None = None) -> tuple[Leaves, Returned]:
    """Shards of the summed gradient, the last state, and each microbatch's loss and `aux`.

    With no `microbatches`, the example that the loss was traced on is the only one. The caller has
    yet to call `built.sum_replicas`.
    """
    if microbatches is None:
        only, state = built.loss.example
        carry, each = _run(built, _Carry({}, {}, state, []), only)
        each = jax.tree.map(lambda x: x[None], each)
    else:
        carry, each = _run_all(built, microbatches)
    late = carry.late if built.loss.group.stage.shards_grads else built.reduce_late(carry.late)
    grads = built.sum_between_nodes(carry.early) | late
    like = built.shapes[1]
    loss, aux = jax.tree.map(_finished, each, (like.loss, like.aux))
    return grads, Returned(loss, carry.state, aux)


class _Carry(NamedTuple):
    """What one microbatch passes to the next: the gradients' totals, and the model's state."""

    early: Leaves
    late: Leaves
    state: PyTree
    node_weights: list[jax.Array]


def _run(built: Built, carry: _Carry, microbatch: Microbatch) -> tuple[_Carry, Any]:
    """Runs one microbatch, and returns its loss and `aux`. `late` becomes its own gradients."""
    gate = functools.partial(averages.unless_weightless, microbatch.weight)
    example = microbatch, carry.state
    grads, result, node_weights = built.run(example, carry.early, gate, carry.node_weights)
    late = {i: gate(grads.pop(i)) for i in built.late}
    late = built.reduce_late(late) if built.loss.group.stage.shards_grads else late
    state = averages.next_state(microbatch.weight, carry.state, result.model_state)
    return _Carry(grads, late, state, node_weights), (result.loss, result.aux)


def _run_all(built: Built, microbatches: Microbatch) -> tuple[_Carry, Any]:
    totals = {
        i: operations.filled(built.loss.group, jnp.zeros((), built.totals[i]), sharding)
        for i, sharding in built.total_shardings().items()
    }
    carry, results, start = _Carry(totals, {}, built.loss.example[1], []), list[Any](), 0
    for program, count in runs_of(built.program):
        rows = slice(start, start := start + count)
        part = jax.tree.map(operator.itemgetter(rows), microbatches)
        if results:  # Otherwise XLA could run two microbatches side by side, and hold both.
            leaves, structure = jax.tree.flatten((part, carry, results))
            part, carry, results = jax.tree.unflatten(structure, barrier(leaves))
        carry, each = _repeat(built._replace(program=program), carry, part, count)
        results.append(each)
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), *results)


def _repeat(
    built: Built, carry: _Carry, microbatches: Microbatch, count: int
) -> tuple[_Carry, Any]:
    """Runs one program on `count` microbatches, in a scan unless that is a single one."""
    run = jax.jit(functools.partial(_run, built), inline=True)  # So that it is traced only once.
    first = jax.tree.map(lambda x: x[0], microbatches)
    shapes = jax.eval_shape(run, carry._replace(late={}), first)[0].late
    zeros = jax.tree.map(lambda x: at_least_float32(jnp.zeros_like(x)), shapes)
    carry = carry._replace(late=carry.late or zeros)

    def iteration(carry: _Carry, microbatch: Microbatch) -> tuple[_Carry, Any]:
        new, results = run(carry._replace(late={}), microbatch)
        sums = jax.tree.map(lambda a, b: a + b.astype(a.dtype), carry.late, new.late)
        return new._replace(late=sums), results

    if count > 1:
        return lax.scan(iteration, carry, microbatches, count)
    carry, results = iteration(carry, first)
    return carry, jax.tree.map(lambda x: x[None], results)


def _finished(each: jax.Array, like: Any) -> jax.Array:
    """Sums a result over the devices, if the program has left it as one term for each."""
    return at_least_float32(each).sum(1).astype(each.dtype) if each.ndim > like.ndim + 1 else each
