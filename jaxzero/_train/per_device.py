"""`per_device=True`: the loss sees one device's rows and experts, and may call collectives."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from jax.tree_util import keystr

from jaxzero._core.dtypes import at_least_float32, is_key
from jaxzero._core.group import Group, locate
from jaxzero._core.mapping import constrain, run_mapped
from jaxzero._core.shard import Shard, is_shard
from jaxzero._core.sharding import others
from jaxzero._core.trees import FlatParams
from jaxzero._core.types import Batch, ExtraArgs, PyTree
from jaxzero._model.program import shards_in
from jaxzero._train import averages
from jaxzero._train.accumulate import (
    Accumulation,
    Microbatch,
    Objective,
    Results,
    Returned,
    scaled,
)
from jaxzero._train.averages import times
from jaxzero._train.batch import Data, require_same_rows
from jaxzero._train.build import Wanted


class NamesNoAxisError(Exception):
    """The loss runs on one device's rows, but nothing says that it is meant to."""


def on_each_device(
    caller: Group,
    objective: Objective,
    wanted: Wanted,
    params: FlatParams,
    data: Data,
    scale: Any,
    model_state: PyTree,
) -> Results:
    """Runs the model on each device's batch. The compiler partitions it over any model axes."""
    _check_rows(caller, data.batch, objective.microbatches)

    def on_device(leaves: list[Any], *rest: Any) -> Results:
        return _on_device(locate(caller.context), objective, wanted, params.holding(leaves), *rest)

    def spec_of(x: Any) -> P:
        return x.sharding.spec if is_shard(x) else P()

    def resolved(x: Any) -> Any:
        return x.resolved(caller) if is_shard(x) else x

    leaves, specs = [], []
    for x, sharding in zip(params.leaves, wanted.shardings, strict=True):
        specs.append(sharding.spec if is_shard(x) else sharding.model.spec)
        if is_shard(x):
            x = Shard.of(x.data, sharding)
        elif caller.context.param_specs is not None:
            x = constrain(caller, x, specs[-1])  # The compiler partitions the model by these.
        leaves.append(x)
    inputs = jax.tree.map(resolved, data.inputs, is_leaf=is_shard)
    input_specs = jax.tree.map(spec_of, inputs, is_leaf=is_shard)
    in_specs = specs, P(caller.context.data_axes), P(), input_specs, P(), P()
    shardings = wanted.fusion.shardings(wanted.shardings)
    grad_specs = {
        i: shardings[i].spec for i in wanted.fusion.fuse(dict.fromkeys(wanted.needed), len)
    }
    out_specs = Results(grad_specs, P(), P(), P(), P())
    manual = others(caller.mesh.axis_names, caller.model_axes)
    arguments = leaves, data.batch, data.key, inputs, scale, model_state
    return run_mapped(caller, on_device, arguments, in_specs, out_specs, manual)


def _check_rows(group: Group, batch: Batch, microbatches: int) -> None:
    arrays = {f"batch{keystr(path)}": x for path, x in jax.tree.leaves_with_path(batch)}
    why, pieces = "A loss that runs per device", group.workers * microbatches
    for name, x in arrays.items():
        if not x.shape:
            raise ValueError(
                f"{name} is a scalar. {why} splits the batch along its first axis, so pass it to "
                "the step as a keyword input."
            )
        if not len(x) or len(x) % pieces:
            raise ValueError(
                f"{name} has {len(x)} rows, which do not divide into {group.workers} devices x "
                f"{microbatches} microbatches. {why} needs a multiple of {pieces}; to pad a last "
                "batch, give the padding no weight with weight_fn."
            )
    require_same_rows(arrays, "Pass what is not one row an example as a keyword input.")


def _is_typed_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and is_key(x.dtype)


def _own_key(keys: jax.Array, piece: jax.Array) -> jax.Array:
    """Other keys for each `piece` of the batch but the first, whose state is the one that is kept.

    They are folded with large numbers, since a model folds the same keys with its small counters.
    """
    fold = functools.partial(jax.random.fold_in, data=~piece.astype(jnp.uint32))
    return jnp.where(piece == 0, keys, jax.vmap(fold)(keys.ravel()).reshape(keys.shape))


def _on_device(
    group: Group,
    objective: Objective,
    wanted: Wanted,
    params: FlatParams,
    batch: Batch,
    key: jax.Array | None,
    inputs: ExtraArgs,
    scale: Any,
    model_state: PyTree,
) -> Results:
    """Runs this device's microbatches in turn, and combines them with the other devices'."""
    count, pieces = objective.microbatches, objective.microbatches * group.workers
    rows = sum(len(x) for x in jax.tree.leaves(batch)[:1]) * group.workers
    batch = jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), batch)
    weights, total_weight = averages.weights_of(group, objective.weight_fn, batch, count)
    device = lax.axis_index(group.context.data_axes)
    if key is not None:
        key = averages.keys_of(jax.random.fold_in(key, device), count)
    typed = [x for x in jax.tree.leaves(inputs) if _is_typed_key(x)]
    others = [jnp.stack([_own_key(x, device * count + i) for i in range(count)]) for x in typed]
    microbatches = Microbatch(batch, (key, others), weights)
    shards, names, rebuild = shards_in(group, "inputs", inputs)
    own_state = jax.tree.map(lambda x: _own_key(x, device) if _is_typed_key(x) else x, model_state)

    def loss(arrays: list[Any], batch: Batch, keys: Any, state: PyTree) -> Returned:
        length, own = len(params.leaves), iter(keys[1])
        given = jax.tree.map(
            lambda x: next(own) if _is_typed_key(x) else x, rebuild(arrays[length:])
        )
        return objective(params.tree(arrays[:length]), batch, keys[0], state, given)

    wanted = wanted._replace(shardings=[*wanted.shardings, *(x.sharding for x in shards)])
    first = jax.tree.map(lambda x: x[0], microbatches)
    weights_and_names = params.leaves + shards, params.names + names
    of_each = scaled(loss, scale)
    run = Accumulation(group, wanted, *weights_and_names, of_each, first, own_state, count)
    if objective.per_device is None and not run.model.names_a_data_axis:
        raise NamesNoAxisError
    grads, each = run(microbatches if count > 1 else None)

    grads = jax.tree.map(at_least_float32, run.summed(grads))
    loss, aux = averages.over_devices(group, (each.loss, each.aux), weights, pieces)
    state = averages.combine_states(group, weights, model_state, each.model_state)
    weight = jnp.asarray(rows, loss.dtype) if weights is None else total_weight
    if group.context.reduction == "sum":
        grads = {i: times(x, total_weight / pieces) for i, x in grads.items()}
        return Results(grads, times(loss, total_weight), weight, aux, state)
    return Results({i: x / pieces for i, x in grads.items()}, loss, weight, aux, state)
