"""A whole training step, from a loss function."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.tree_util import keystr

from jaxzero._comm.collectives import at_least_float32
from jaxzero._core.context import is_count, require
from jaxzero._core.group import Group, locate, spec_of
from jaxzero._core.placement import (
    constrain,
    is_concrete,
    onto_mesh,
    run_mapped,
    split_axes,
    unsplit,
)
from jaxzero._core.shard import is_share
from jaxzero._core.trees import Params, require_params
from jaxzero._optimizer import update as _update
from jaxzero._optimizer.extras import as_given, as_tree_of_arrays
from jaxzero._optimizer.gradients import fp8_refusal, global_norm, is_statistic
from jaxzero._optimizer.loss_scale import LossScaleState, scale_of
from jaxzero._optimizer.programs import seen_state, trace_with_loss
from jaxzero._optimizer.state import ZeroState
from jaxzero._optimizer.wrapped import Engine
from jaxzero._train.accumulate import Objective, accumulate
from jaxzero._zero import ZeroTransformation, engine_of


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
    aux: Any


def train_step(
    loss_fn: Callable[..., Any],
    tx: ZeroTransformation,
    *,
    microbatches: int = 1,
    weight_fn: Callable[[Any], Any] | None = None,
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
    engine = engine_of(tx)
    require(callable(loss_fn), "loss_fn", loss_fn, "a function of the parameters and a batch")
    require(is_count(microbatches, 1), "microbatches", microbatches, "a whole number, 1 or more")
    require(weight_fn is None or callable(weight_fn), "weight_fn", weight_fn, "a function or None")
    reduction = engine.context.reduction
    wanted = '"mean" or "sum" to jaxzero.zero, since train_step takes local gradients'
    require(reduction != "none", "reduction", reduction, wanted)
    objective = Objective(functools.partial(_loss, loss_fn, has_aux), weight_fn, int(microbatches))
    return TrainStep(engine, objective)


class TrainStep:
    """A jitted step that first puts its arguments on the mesh, so that it compiles only once."""

    def __init__(self, engine: Engine, objective: Objective) -> None:
        self._context, self._microbatches = engine.context, objective.microbatches
        self._jitted = jax.jit(
            functools.partial(_step, engine, objective), donate_argnums=(0, 1), static_argnums=5
        )

    def __call__(
        self, params: Any, state: Any, batch: Any, key: jax.Array | None = None, **inputs: Any
    ) -> tuple[Any, Any, Metrics]:
        return self._jitted(*self._arguments(params, state, batch, key, **inputs))

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As for a jitted function. Arguments may be abstract."""
        return self._jitted.trace(*self._arguments(*args, **kwargs))

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As for a jitted function, to look at the program's memory or HLO."""
        return self.trace(*args, **kwargs).lower()

    def _arguments(
        self, params: Any, state: Any, batch: Any, key: jax.Array | None = None, **inputs: Any
    ) -> tuple[Any, ...]:
        group = locate(self._context)
        if group.mapped:
            raise ValueError("train_step maps itself. Call it outside pmap and shard_map.")
        require_params(params)
        inputs = as_tree_of_arrays(inputs, mapped=False, pure=True)
        params, state, key, inputs = onto_mesh(group, (params, state, key, inputs))
        batch = _split_batch(group, batch, self._microbatches)
        return params, state, batch, key, inputs, _auto_shardings(group, params)


def _auto_shardings(group: Group, params: Any) -> tuple[Any, ...]:
    """The parameters' shardings, if the compiler is free to change them and cause a recompile."""
    if not group.model_axes or group.mesh.abstract_mesh.explicit_axes:
        return ()
    return tuple(x.sharding if is_concrete(x) else None for x in jax.tree.leaves(params))


def _split_batch(group: Group, batch: Any, microbatches: int) -> Any:
    sharding = NamedSharding(group.mesh, P(group.context.data_axes))
    on_devices = isinstance(group.mesh, Mesh)
    spans_processes = on_devices and not sharding.is_fully_addressable
    sizes: dict[int, str] = {}

    def place(path: Any, x: Any) -> Any:
        name, shape = f"batch{keystr(path)}", np.shape(x)
        if not shape:
            raise ValueError(
                f"{name} is a scalar, with no first axis to split over devices. Pass it to the "
                "step as a keyword input."
            )
        is_local = isinstance(x, np.ndarray) or (is_concrete(x) and x.is_fully_addressable)
        devices = group.workers
        if spans_processes and is_local:
            devices = len(
                {str(i) for i in sharding.addressable_devices_indices_map((devices,)).values()}
            )
        if not shape[0] or shape[0] % (devices * microbatches):
            raise ValueError(
                f"{name} has {shape[0]} rows, which do not divide into {devices} devices x "
                f"{microbatches} microbatches. Pass a multiple of {devices * microbatches}; to pad "
                "a last batch, give the padding no weight with weight_fn."
            )
        if spans_processes and is_local:
            x = jax.make_array_from_process_local_data(sharding, np.asarray(x))
        elif on_devices and (is_local or is_concrete(x)):
            x = jax.device_put(x, sharding)
        sizes.setdefault(x.shape[0], name)
        return x

    batch = jax.tree.map_with_path(place, batch)
    if len(sizes) > 1:
        found = " and ".join(f"{name} has {size} rows" for size, name in sizes.items())
        raise ValueError(f"{found}. Pass what is not one row an example as a keyword input.")
    return batch


def _loss(
    loss_fn: Callable[..., Any], has_aux: bool, params: Any, batch: Any, key: Any, /, **inputs: Any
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
    engine: Engine,
    objective: Objective,
    params: Any,
    state: Any,
    batch: Any,
    key: Any,
    inputs: Any,
    shardings: tuple[Any, ...],
) -> tuple[Any, ZeroState, Metrics]:
    caller, flat = locate(engine.context), Params.of(params)
    _update.check_step(caller, state, flat)
    for name, leaf in zip(flat.names, flat.leaves, strict=True):
        if is_share(leaf) and caller.context.stage < 3:
            raise ValueError(
                f"{name} is a stage-3 share, but this optimizer has stage={caller.context.stage}. "
                "Pass stage=3 to jaxzero.zero, or make the parameters whole with tx.gather."
            )
    axes, rest = caller.context.data_axes, (flat.leaves, state, key, inputs)
    leaves, treedef = jax.tree.flatten((batch, *rest))
    specs = [P(axes)] * len(jax.tree.leaves(batch))
    specs += [spec_of(caller.axes, axis) for axis in split_axes(rest)]

    def on_device(group: Group, leaves: list[Any]) -> Any:
        batch, weights, state, key, inputs = jax.tree.unflatten(treedef, leaves)
        loss_fn = functools.partial(objective.loss_fn, **as_given(inputs))
        bound = dataclasses.replace(objective, loss_fn=loss_fn)
        return _device_step(engine, group, bound, flat.holding(weights), state, batch, key)

    # The compiler goes on partitioning the model over any other axes of the mesh.
    manual = frozenset(caller.mesh.axis_names) - caller.model_axes
    moved, state, metrics = run_mapped(caller, on_device, leaves, specs, manual)
    params = _update.new_params(caller, flat, moved)
    if caller.model_axes:
        pinned = zip(jax.tree.leaves(state), state.split_axes(), strict=True)
        state = jax.tree.unflatten(
            jax.tree.structure(state),
            [constrain(caller, x, spec_of(caller.axes, axis)) for x, axis in pinned],
        )
    if shardings and all(shardings):
        params = jax.lax.with_sharding_constraint(
            params, jax.tree.unflatten(jax.tree.structure(params), shardings)
        )
    return params, state, metrics


def _device_step(
    engine: Engine,
    group: Group,
    objective: Objective,
    params: Params,
    state: ZeroState,
    batch: Any,
    key: Any,
) -> tuple[dict[int, Any], ZeroState, Metrics]:
    layout = state.layout
    traced = trace_with_loss(engine.optimizer, params, layout, seen_state(state))
    wanted = [i for i, is_wanted in enumerate(traced.wanted) if is_wanted]
    if statistics := [params.names[i] for i in wanted if is_statistic(params.names[i])]:
        raise ValueError(fp8_refusal(statistics[0]))
    scale = scale_of(state.zero_scaler)
    grads, loss, aux = accumulate(group, objective, params, layout, wanted, scale, batch, key)
    params = params.holding(jax.tree.map(unsplit, params.leaves))
    outcome = _update.apply(group, traced, params, grads, state, [loss] * len(traced.extra_read))
    scaler = LossScaleState(
        *outcome.state.zero_scaler or (jnp.float32(1), jnp.int32(0), jnp.int32(0))
    )
    norm = global_norm(group, outcome.grads, layout.splits)
    metrics = Metrics(loss, norm, outcome.applied, scaler.scale, scaler.consecutive_skips, aux)
    return _update.gathered(group, params, outcome), outcome.state, metrics
