"""What `train_step` and `eval_step` have in common."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from jaxzero._core.context import DistContext, is_count, require
from jaxzero._core.group import Group, locate
from jaxzero._core.mapping import constrain, run_mapped
from jaxzero._core.placement import onto_mesh
from jaxzero._core.shard import Shard, is_shard
from jaxzero._core.sharding import others
from jaxzero._core.trees import FlatParams, require_params
from jaxzero._core.types import Batch, ExtraArgs, Params, PyTree
from jaxzero._optimizer.extras import as_tree_of_arrays
from jaxzero._train.accumulate import Objective, Results, Wanted, accumulate
from jaxzero._train.batch import split_batch


def objective_of(
    loss_fn: Callable[..., Any],
    weight_fn: Callable[[Batch], Any] | None,
    microbatches: int,
    has_aux: bool,
    has_state: bool = False,
) -> Objective:
    require(callable(loss_fn), "loss_fn", loss_fn, "a function of the parameters and a batch")
    require(is_count(microbatches, 1), "microbatches", microbatches, "a whole number, 1 or more")
    require(weight_fn is None or callable(weight_fn), "weight_fn", weight_fn, "a function or None")
    return Objective(loss_fn, weight_fn, int(microbatches), bool(has_aux), bool(has_state))


class JittedStep:
    """A jitted step that first puts its arguments on the mesh, so that it compiles only once."""

    def __init__(self, context: DistContext, objective: Objective, jitted: Any) -> None:
        self._context, self._objective, self._jitted = context, objective, jitted

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As for a jitted function. Arguments may be abstract."""
        return self._jitted.trace(*self._arguments(*args, **kwargs))

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As for a jitted function, to look at the program's memory or HLO."""
        return self.trace(*args, **kwargs).lower()

    def _arguments(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def _locate(self, params: Params) -> Group:
        group = locate(self._context)
        if group.mapped:
            raise ValueError("This step maps itself. Call it outside pmap and shard_map.")
        require_params(params)
        return group

    def _data(self, group: Group, batch: Batch, key: Any, inputs: ExtraArgs) -> tuple[Any, ...]:
        key, inputs = onto_mesh(group, (key, as_tree_of_arrays(inputs, mapped=False, pure=True)))
        return split_batch(group, batch, self._objective.microbatches), key, inputs


def run_model(
    caller: Group,
    objective: Objective,
    wanted: Wanted,
    params: FlatParams,
    data: tuple[Batch, Any, ExtraArgs],
    scale: Any = 1.0,
    model_state: PyTree = None,
) -> Results:
    """Runs the model on each device's batch. The compiler partitions it over any model axes."""

    def on_device(leaves: list[Any], data: Any, scale: Any, model_state: PyTree) -> Results:
        group, flat, (batch, key, inputs) = locate(caller.context), params.holding(leaves), data
        return accumulate(group, objective, wanted, flat, scale, batch, key, inputs, model_state)

    def spec_of(x: Any) -> P:
        return x.sharding.spec if is_shard(x) else P()

    def resolved(x: Any) -> Any:
        return x.resolved(caller) if is_shard(x) else x

    leaves, specs = [], []
    for name, x, sharding in zip(params.names, params.leaves, wanted.shardings, strict=True):
        specs.append(sharding.spec if is_shard(x) else sharding.model.spec)
        if is_shard(x):
            x.check_held_by(caller, name)
            x = Shard.of(x.data, sharding)
        elif caller.context.param_specs is not None:
            x = constrain(caller, x, specs[-1])  # The compiler partitions the model by these.
        leaves.append(x)
    batch, key, inputs = data
    inputs = jax.tree.map(resolved, inputs, is_leaf=is_shard)
    input_specs = jax.tree.map(spec_of, inputs, is_leaf=is_shard)
    in_specs = specs, (P(caller.context.data_axes), P(), input_specs), P(), P()
    shardings = wanted.fusion.shardings(wanted.shardings)
    grad_specs = {
        i: shardings[i].spec for i in wanted.fusion.fuse(dict.fromkeys(wanted.needed), len)
    }
    out_specs = Results(grad_specs, P(), P(), P(), P())
    manual = others(caller.mesh.axis_names, caller.model_axes)
    arguments = leaves, (batch, key, inputs), scale, model_state
    return run_mapped(caller, on_device, arguments, in_specs, out_specs, manual)
