"""A whole training step, from a loss function."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxzero._adapters.flax import refuse_fp8_statistic
from jaxzero._core.context import is_count, require
from jaxzero._core.dtypes import at_least_float32
from jaxzero._core.group import Group, locate
from jaxzero._core.mapping import constrain, run_mapped
from jaxzero._core.placement import is_concrete, onto_mesh
from jaxzero._core.shard import Shard, is_shard
from jaxzero._core.sharding import others
from jaxzero._core.trees import FlatParams, require_params
from jaxzero._core.types import Batch, ExtraArgs, Leaves, OptState, Params, PyTree
from jaxzero._optimizer.checks import check_step
from jaxzero._optimizer.extras import as_given, as_tree_of_arrays
from jaxzero._optimizer.gradients import Gradients
from jaxzero._optimizer.loss_scale import LossScaleState, scale_of
from jaxzero._optimizer.masters import HeldParams
from jaxzero._optimizer.programs import UpdateProgram, trace_update
from jaxzero._optimizer.state import ZeroState
from jaxzero._optimizer.step import run_step
from jaxzero._optimizer.update import placed_for, with_new_leaves
from jaxzero._optimizer.wrapped import Wrapped
from jaxzero._train.accumulate import Objective, accumulate
from jaxzero._train.batch import split_batch
from jaxzero._zero import ZeroTransformation, wrapped_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Metrics:
    """What one training step reports. Every device holds the same values.

    Attributes:
        loss: The loss of the whole batch, unscaled.
        grad_norm: The global norm of its gradient, unscaled and before any clipping.
        applied: False if the step was skipped for inf or NaN.
        loss_scale: The scale that the next step will use, or 1 if there is none.
        consecutive_skips: The number of steps skipped since the last one that was applied.
        aux: With `has_aux`, floats averaged with the loss's weights and integers summed.
    """

    loss: jax.Array
    grad_norm: jax.Array
    applied: jax.Array
    loss_scale: jax.Array
    consecutive_skips: jax.Array
    aux: PyTree


def train_step(
    loss_fn: Callable[..., Any],
    tx: ZeroTransformation,
    *,
    microbatches: int = 1,
    weight_fn: Callable[[Batch], Any] | None = None,
    has_aux: bool = False,
) -> "TrainStep":
    """A compiled `step(params, state, batch, key=None, **inputs) -> (params, state, metrics)`.

    The step splits the batch along its first axis, over devices and then into microbatches, and
    donates `params` and `state`. Under `jax.distributed`, a batch of host arrays is this process's
    own part. An optimizer that needs `value` is given the loss.

    Example:
        >>> import jax, jax.numpy as jnp, jaxzero, optax
        >>> mesh = jax.make_mesh((jax.device_count(),), ("data",))
        >>> tx = jaxzero.zero(optax.sgd(1.0), "data", mesh=mesh)
        >>> step = jaxzero.train_step(lambda w, x: (w * x).mean(), tx, microbatches=2)
        >>> w = jnp.zeros(())
        >>> w, state, metrics = step(w, tx.init(w), jnp.full(2 * mesh.size, 3.0))
        >>> float(w), float(metrics.grad_norm)
        (-3.0, 3.0)

    Args:
        loss_fn: `loss_fn(params, microbatch, **inputs)`, the mean loss of one device's microbatch.
            If the step is given a key, a third argument is that key folded with the device and the
            microbatch. `inputs` arrive unsplit, undonated and undifferentiated.
        tx: From `jaxzero.zero`. With `reduction="sum"`, losses are summed and not averaged.
        microbatches: The number of pieces of each device's batch, whose gradients are summed in
            float32. The optimizer runs once.
        weight_fn: A microbatch's weight, such as its number of tokens. The step then follows the
            true weighted mean, to which a weight of 0 contributes nothing.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
    """
    wrapped = wrapped_of(tx)
    require(callable(loss_fn), "loss_fn", loss_fn, "a function of the parameters and a batch")
    require(is_count(microbatches, 1), "microbatches", microbatches, "a whole number, 1 or more")
    require(weight_fn is None or callable(weight_fn), "weight_fn", weight_fn, "a function or None")
    reduction = wrapped.context.reduction
    wanted = '"mean" or "sum" to jaxzero.zero, since train_step takes local gradients'
    require(reduction != "none", "reduction", reduction, wanted)
    objective = Objective(functools.partial(_loss, loss_fn, has_aux), weight_fn, int(microbatches))
    return TrainStep(wrapped, objective)


class TrainStep:
    """A jitted step that first puts its arguments on the mesh, so that it compiles only once."""

    def __init__(self, wrapped: Wrapped, objective: Objective) -> None:
        self._context, self._microbatches = wrapped.context, objective.microbatches
        self._jitted = jax.jit(
            functools.partial(_step, wrapped, objective), donate_argnums=(0, 1), static_argnums=5
        )

    def __call__(
        self,
        params: Params,
        state: OptState,
        batch: Batch,
        key: jax.Array | None = None,
        **inputs: Any,
    ) -> tuple[Params, OptState, Metrics]:
        return self._jitted(*self._arguments(params, state, batch, key, **inputs))

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As for a jitted function. Arguments may be abstract."""
        return self._jitted.trace(*self._arguments(*args, **kwargs))

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As for a jitted function, to look at the program's memory or HLO."""
        return self.trace(*args, **kwargs).lower()

    def _arguments(
        self,
        params: Params,
        state: OptState,
        batch: Batch,
        key: jax.Array | None = None,
        **inputs: Any,
    ) -> tuple[Any, ...]:
        group = locate(self._context)
        if group.mapped:
            raise ValueError("train_step maps itself. Call it outside pmap and shard_map.")
        require_params(params)
        inputs = as_tree_of_arrays(inputs, mapped=False, pure=True)
        params = placed_for(group, state, params)
        state, key, inputs = onto_mesh(group, (state, key, inputs))
        batch = split_batch(group, batch, self._microbatches)
        return params, state, batch, key, inputs, _auto_shardings(group, params)


def _auto_shardings(group: Group, params: Params) -> tuple[Any, ...]:
    """The parameters' shardings, if the compiler is free to change them and cause a recompile."""
    if not group.model_axes or group.mesh.abstract_mesh.explicit_axes:
        return ()
    return tuple(x.sharding if is_concrete(x) else None for x in jax.tree.leaves(params))


def _loss(
    loss_fn: Callable[..., Any],
    has_aux: bool,
    params: Params,
    batch: Batch,
    key: Any,
    /,
    **inputs: Any,
) -> tuple[jax.Array, Any]:
    result = loss_fn(params, batch, *([] if key is None else [key]), **inputs)
    if has_aux != isinstance(result, tuple | list) or (has_aux and len(result) != 2):
        raise TypeError(
            f"loss_fn returned a {type(result).__name__} with has_aux={has_aux}. Return the loss "
            "alone, or (loss, aux) with has_aux=True."
        )
    loss, aux = result if has_aux else (result, None)
    if jnp.shape(loss) != ():
        raise TypeError(f"loss_fn returned a loss of shape {jnp.shape(loss)}. Return its mean.")
    return at_least_float32(jnp.asarray(loss)), aux


def _step(
    wrapped: Wrapped,
    objective: Objective,
    params: Params,
    state: ZeroState,
    batch: Batch,
    key: jax.Array | None,
    inputs: ExtraArgs,
    shardings: tuple[Any, ...],
) -> tuple[Params, ZeroState, Metrics]:
    caller, flat = locate(wrapped.context), FlatParams.of(params)
    layout = check_step(caller, state, flat)
    update = trace_update(wrapped.optimizer, caller, flat, layout.leaves, state.abstract_inner())
    update.use(layout)
    for name, leaf, needs_grad in zip(flat.names, flat.leaves, update.needs_grad, strict=True):
        if is_shard(leaf) and not caller.stage.shards_params:
            raise ValueError(
                f"{name} is a stage-3 shard, but this optimizer has stage={caller.context.stage}. "
                "Pass stage=3 to jaxzero.zero, or get plain arrays with tx.gather."
            )
        if needs_grad:
            refuse_fp8_statistic(name)

    scale = scale_of(state.zero_scaler)
    grads, loss, aux = _loss_and_grads(caller, objective, update, flat, scale, batch, key, inputs)
    extra = [loss] * len(update.extra_is_read)
    outcome = run_step(caller, update, Gradients(final=grads), state, flat, extra, with_norm=True)

    params = flat.tree(with_new_leaves(caller, flat, outcome.params))
    if shardings and all(shardings):
        pinned = jax.tree.unflatten(jax.tree.structure(params), shardings)
        params = jax.lax.with_sharding_constraint(params, pinned)
    scaler = LossScaleState(*outcome.state.zero_scaler or (jnp.float32(1), *[jnp.int32(0)] * 2))
    metrics = Metrics(
        loss, outcome.grad_norm, outcome.applied, scaler.scale, scaler.consecutive_skips, aux
    )
    return params, outcome.state, metrics


def _loss_and_grads(
    caller: Group,
    objective: Objective,
    update: UpdateProgram,
    params: FlatParams,
    scale: Any,
    batch: Batch,
    key: jax.Array | None,
    inputs: ExtraArgs,
) -> tuple[Leaves, jax.Array, PyTree]:
    """Runs the model on each device's batch. The compiler partitions it over any model axes."""
    layout, held = update.layout, HeldParams.of(params, update.layout)
    needed = [i for i, needs_grad in enumerate(update.needs_grad) if needs_grad]

    def on_device(leaves: list[Any], scale: Any, batch: Batch, key: Any, inputs: ExtraArgs) -> Any:
        loss_fn = functools.partial(objective.loss_fn, **as_given(inputs))
        bound = dataclasses.replace(objective, loss_fn=loss_fn)
        group = locate(caller.context)
        return accumulate(group, bound, params.holding(leaves), layout, needed, scale, batch, key)

    def spec_of(x: Any) -> P:
        return x.sharding.spec if is_shard(x) else P()

    pairs = zip(params.leaves, layout.leaves, strict=True)
    leaves: list[Any] = [Shard.of(x.data, leaf.sharding) if is_shard(x) else x for x, leaf in pairs]
    inputs = jax.tree.map(
        lambda x: x.resolved(caller) if is_shard(x) else x, inputs, is_leaf=is_shard
    )
    if (
        caller.context.param_specs is not None
    ):  # The compiler must see these to partition the model.
        leaves = [
            x if is_shard(x) else constrain(caller, x, held.specs[i]) for i, x in enumerate(leaves)
        ]
    in_specs = (
        list(held.specs.values()),
        P(),
        P(caller.context.data_axes),
        P(),
        jax.tree.map(spec_of, inputs, is_leaf=is_shard),
    )
    grad_specs = {i: layout.shardings[i].spec for i in update.fused_positions(update.needs_grad)}
    manual = others(caller.mesh.axis_names, caller.model_axes)
    arguments = (leaves, scale, batch, key, inputs)
    return run_mapped(caller, on_device, arguments, in_specs, (grad_specs, P(), P()), manual)
