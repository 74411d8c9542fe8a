"""From a loss function and one device's batch to the whole batch's loss and gradient."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxzero import _comm as comm
from jaxzero._core.dtypes import at_least_float32, widest_float
from jaxzero._core.group import Group
from jaxzero._core.mapping import run_mapped
from jaxzero._core.sharding import Sharding
from jaxzero._core.trees import FlatParams
from jaxzero._core.types import Batch, ExtraArgs, Leaves, PyTree
from jaxzero._model import operations
from jaxzero._model.program import ModelProgram, gradients, shards_in
from jaxzero._model.transforms import split_result
from jaxzero._optimizer.extras import as_given
from jaxzero._optimizer.fusion import Fusion
from jaxzero._train import averages
from jaxzero._train.averages import times


@dataclasses.dataclass(frozen=True)
class Objective:
    """The arguments of `train_step` or `eval_step` that say what to compute."""

    loss_fn: Callable[..., Any]
    weight_fn: Callable[[Batch], Any] | None
    microbatches: int
    has_aux: bool
    has_state: bool = False


class Wanted(NamedTuple):
    """The gradients to compute.

    Attributes:
        shardings: That of each parameter's master.
        needed: The positions of the parameters that need a gradient. An evaluation has none.
        fusion: The groups in which gradients are returned.
    """

    shardings: Sequence[Sharding]
    needed: Sequence[int] = ()
    fusion: Fusion = Fusion()


class Results(NamedTuple):
    """Of the whole batch. `grads` are fused shards of the gradient of `scale * loss`."""

    grads: Leaves
    loss: Any
    weight: Any
    aux: PyTree
    model_state: PyTree


def accumulate(
    group: Group,
    objective: Objective,
    wanted: Wanted,
    params: FlatParams,
    scale: Any,
    batch: Batch,
    key: jax.Array | None,
    inputs: ExtraArgs,
    model_state: PyTree,
) -> Results:
    """Runs this device's microbatches in turn, and combines them with the other devices'."""
    count, pieces = objective.microbatches, objective.microbatches * group.workers
    rows = sum(len(x) for x in jax.tree.leaves(batch)[:1]) * group.workers
    batch = jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), batch)
    weights, total_weight = averages.weights_of(group, objective.weight_fn, batch, count)
    microbatches = batch, weights, _keys(group, key, count)
    first = jax.tree.map(lambda x: x[0], microbatches)

    # A fused group is reduced as one leaf, after the backward pass. So is everything at stage 1.
    fused = wanted.fusion.members_among(dict.fromkeys(wanted.needed))
    shardable = (i for i in wanted.needed if wanted.shardings[i].zero and i not in fused)
    early = list(shardable) if group.stage.shards_grads else []
    program = _trace(group, objective, wanted, early, params, scale, inputs, (first, model_state))
    late = program.order_of_arrival([i for i in wanted.needed if i not in early])
    averages.check_state(model_state, program.shapes[1][2])

    def run(totals: Leaves, state: PyTree, piece: Any) -> tuple[Leaves, PyTree, Any]:
        """The reduced gradients added to `totals`, the model's state, and all else to add up."""
        gate = functools.partial(averages.unless_weightless, piece[1])
        grads, (loss, aux, new_state) = program((piece, state), totals, gate)
        terms = {i: gate(grads.pop(i)) for i in late}
        terms = _scatter(group, wanted, terms) if group.stage.shards_grads else terms
        state = averages.next_state(piece[1], state, new_state)
        return grads, state, (terms, averages.weighted((loss, aux), piece[1]))

    if count == 1:
        grads, state, (terms, results) = run({}, model_state, first)
    else:
        totals = {i: _zeros(group, params.leaves[i], wanted.shardings[i]) for i in early}
        grads, state, (terms, results) = _in_turn(run, totals, model_state, microbatches, first)
    grads |= (
        terms if group.stage.shards_grads else _scatter(group, wanted, {i: terms[i] for i in late})
    )
    grads = operations.sum_replicas(group, grads, wanted.fusion.shardings(wanted.shardings))
    grads = {i: at_least_float32(x) for i, x in grads.items()}

    loss, aux = averages.combine(group, results, program.shapes[1][:2], pieces)
    state = averages.combine_states(group, weights, model_state, state)
    weight = jnp.asarray(rows, loss.dtype) if weights is None else total_weight
    if group.context.reduction == "sum":
        grads = {i: times(x, total_weight / pieces) for i, x in grads.items()}
        return Results(grads, times(loss, total_weight), weight, aux, state)
    return Results({i: x / pieces for i, x in grads.items()}, loss, weight, aux, state)


def _trace(
    group: Group,
    objective: Objective,
    wanted: Wanted,
    early: list[int],
    params: FlatParams,
    scale: Any,
    inputs: ExtraArgs,
    example: PyTree,
) -> ModelProgram:
    """One microbatch's gradients, loss, `aux` and new model state."""
    shards, rebuild = shards_in(group, "inputs", inputs)
    count = len(params.leaves)

    def on_arrays(arrays: list[Any], own: PyTree) -> tuple[Leaves, PyTree]:
        (microbatch, weight, key), state = own
        given = as_given(rebuild(arrays[count:]))
        given |= {"model_state": state} if objective.has_state else {}

        def scaled_loss(at: Leaves) -> tuple[jax.Array, PyTree]:
            tree = params.tree(at.get(i, x) for i, x in enumerate(arrays[:count]))
            result = objective.loss_fn(tree, microbatch, *[key] * (key is not None), **given)
            loss, state, aux = split_result(result, objective.has_aux, objective.has_state)
            loss = at_least_float32(loss)
            return times(times(loss, scale), 1 if weight is None else weight), (loss, aux, state)

        if not wanted.needed:
            return {}, scaled_loss({})[1]
        return gradients(scaled_loss, {i: arrays[i] for i in wanted.needed})

    shardings = [*wanted.shardings, *(x.sharding for x in shards)]
    return ModelProgram(group, on_arrays, params.leaves + shards, shardings, example, early)


def _keys(group: Group, key: jax.Array | None, count: int) -> jax.Array | None:
    if key is None:
        return None
    device_key = jax.random.fold_in(key, lax.axis_index(group.context.data_axes))
    return jax.vmap(lambda i: jax.random.fold_in(device_key, i))(jnp.arange(count))


def _zeros(group: Group, param: Any, sharding: Sharding) -> jax.Array:
    dtype = param.dtype if param.dtype.kind == "c" else widest_float([param])
    return operations.filled(group, jnp.zeros((), dtype), sharding)


def _scatter(group: Group, wanted: Wanted, blocks: Leaves) -> Leaves:
    """Fused shards of the sums over the shard axes. Buckets fill in the order of `blocks`."""
    order, shardings = list(blocks), wanted.fusion.shardings(wanted.shardings)

    def on_device(blocks: Leaves) -> Leaves:
        fused = wanted.fusion.fuse({i: blocks[i] for i in order})
        return comm.scatter_grads(group.per_device(), fused, shardings)

    in_specs = {i: wanted.shardings[i].model.spec for i in blocks}
    out_specs = {i: shardings[i].spec for i in wanted.fusion.fuse(blocks, len)}
    return run_mapped(group, on_device, (blocks,), (in_specs,), out_specs) if blocks else {}


def _in_turn(
    run: Callable[..., Any], totals: Leaves, state: PyTree, microbatches: PyTree, first: PyTree
) -> tuple[Leaves, PyTree, PyTree]:
    """`run` on each microbatch, with the last of its results summed in at least float32."""
    run = jax.jit(run, inline=True)  # So that it is traced once.

    def turn(carry: Any, piece: PyTree) -> tuple[Any, None]:
        totals, state, terms = run(carry[0], carry[1], piece)
        sums = jax.tree.map(lambda a, b: a + b.astype(a.dtype), carry[2], terms)
        return (totals, state, sums), None

    shapes = jax.eval_shape(run, totals, state, first)[2]
    zeros = jax.tree.map(lambda x: at_least_float32(jnp.zeros_like(x)), shapes)
    return lax.scan(turn, (totals, state, zeros), microbatches)[0]
