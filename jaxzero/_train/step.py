"""A whole training step, from a loss function."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxzero._adapters.flax import refuse_fp8_statistic
from jaxzero._core.context import require
from jaxzero._core.group import Group, locate
from jaxzero._core.placement import is_concrete, onto_mesh
from jaxzero._core.shard import is_shard
from jaxzero._core.trees import FlatParams, is_array
from jaxzero._core.types import Batch, OptState, Params, PyTree
from jaxzero._optimizer.checks import check_step
from jaxzero._optimizer.gradients import Gradients
from jaxzero._optimizer.loss_scale import LossScaleState, scale_of
from jaxzero._optimizer.programs import UpdateProgram, trace_update
from jaxzero._optimizer.state import ZeroState
from jaxzero._optimizer.step import run_step
from jaxzero._optimizer.update import placed_for, with_new_leaves
from jaxzero._optimizer.wrapped import Wrapped
from jaxzero._plan.model import MAIN, Traced
from jaxzero._plan.plan import lasting_bytes, plan_of
from jaxzero._plan.report import Plan
from jaxzero._train.accumulate import Objective, Results
from jaxzero._train.averages import keep_floats_unless
from jaxzero._train.batch import Data, place_data
from jaxzero._train.budget import Attempt, Memory, compiler_options
from jaxzero._train.build import Wanted
from jaxzero._train.common import JittedStep, objective_of, run_model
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
        aux: With `has_aux`, that of the whole batch.
        model_state: With `has_state`, what to give the next step.
    """

    loss: jax.Array
    grad_norm: jax.Array
    applied: jax.Array
    loss_scale: jax.Array
    consecutive_skips: jax.Array
    aux: PyTree
    model_state: PyTree = None


def train_step(
    loss_fn: Callable[..., Any],
    tx: ZeroTransformation,
    *,
    microbatches: int = 1,
    weight_fn: Callable[[Batch], Any] | None = None,
    has_aux: bool = False,
    has_state: bool = False,
    per_device: bool | None = None,
    memory: Memory = None,
) -> "TrainStep":
    """A compiled `step(params, state, batch, key=None, **inputs) -> (params, state, metrics)`.

    The step computes what `loss_fn` and plain optax would on one device that sees the whole batch.
    It splits the rows over the devices, and donates `params` and `state`. Under `jax.distributed`,
    a batch of host arrays is this process's own part. An optimizer that needs `value` is given the
    loss.

    `loss_fn` sees plain arrays at every stage. Its gradients are reduced as the backward pass makes
    them, and stage-3 shards, among the inputs too, are gathered where they are used.

    Example:
        >>> import jax, jax.numpy as jnp, jaxzero, optax
        >>> mesh = jax.sharding.Mesh(jax.devices(), ("data",))
        >>> tx = jaxzero.zero(optax.sgd(1.0), "data", mesh=mesh)
        >>> step = jaxzero.train_step(lambda w, x: (w * x).mean(), tx, microbatches=2)
        >>> w = jnp.zeros(())
        >>> w, state, metrics = step(w, tx.init(w), jnp.full(2 * mesh.size, 3.0))
        >>> float(w), float(metrics.grad_norm)
        (-3.0, 3.0)

    Args:
        loss_fn: `loss_fn(params, batch, **inputs)`. If the step is given a key, that is a third
            argument. `inputs` arrive whole, and are neither donated nor differentiated.
        tx: From `jaxzero.zero`.
        microbatches: The number of slices of the batch to run in turn. The i-th gets
            `fold_in(key, i)`. The loss, its gradient and `aux` are still the whole batch's, or the
            step is refused. Only batch norm and the routing of experts see a single microbatch.
        weight_fn: A microbatch's weight. With it, each microbatch is a batch of its own. The loss
            is the weighted mean of theirs, to which a weight of 0 contributes nothing.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        has_state: Whether the input `model_state`, such as batch statistics or RNG counters, passes
            through the microbatches in turn. `loss_fn` then returns `(loss, model_state)` or
            `(loss, model_state, aux)`. Its floats stay as they were if the step is skipped.
        per_device: Whether `loss_fn` is written for one device's rows and experts, and may call
            collectives. The devices' losses are then averaged, or summed with `reduction="sum"`.
            By default it is if it names a data axis, or if `reduction` is not "mean".
        memory: A device's budget: bytes, a size such as "80GB", or "auto" for what the device
            reports. Activations are then recomputed, tiled or offloaded as far as is needed for
            the compiled step to fit, and no further. The numbers stay the same.
    """
    wrapped = wrapped_of(tx)
    context = wrapped.context
    objective = objective_of(
        context, loss_fn, weight_fn, microbatches, has_aux, has_state, per_device
    )
    wanted = '"mean" or "sum" to jaxzero.zero, since train_step takes local gradients'
    is_valid = context.reduction != "none" or not objective.per_device
    require(is_valid, "reduction", context.reduction, wanted)
    step = functools.partial(_step, wrapped, objective)
    jitted = jax.jit(
        step,
        donate_argnums=(0, 1),
        static_argnums=(4, 5),
        compiler_options=compiler_options(memory),
    )
    return TrainStep(wrapped, objective, jitted, memory)


class TrainStep(JittedStep):
    def __init__(self, wrapped: Wrapped, objective: Objective, jitted: Any, memory: Memory) -> None:
        super().__init__(wrapped.context, objective, jitted, memory)
        self._wrapped = wrapped
        self._closed_over: list[Any] | None = None

    def __call__(
        self,
        params: Params,
        state: OptState,
        batch: Batch,
        key: jax.Array | None = None,
        **inputs: Any,
    ) -> tuple[Params, OptState, Metrics]:
        arguments = self._fitted(self._arguments(params, state, batch, key, **inputs), runs=True)
        if self._closed_over is None:
            self._closed_over = list(
                filter(is_concrete, self._jitted.trace(*arguments).jaxpr.consts)
            )
        donated = _donatable(arguments[:2], kept=(arguments[2:4], self._closed_over))
        return self._jitted(*donated, *arguments[2:])

    def plan(
        self,
        params: Params,
        state: OptState,
        batch: Batch,
        key: jax.Array | None = None,
        **inputs: Any,
    ) -> Plan:
        """The memory and traffic of this call, activations included, read from its program.

        Arguments may be `jax.ShapeDtypeStruct`s. Nothing is run or donated. It compiles only to
        confirm a memory budget.
        """
        *arguments, _, attempt = self._fitted(self._arguments(params, state, batch, key, **inputs))
        plans: list[Plan] = []

        def trace(params: Params, state: ZeroState, data: Data, model_state: PyTree) -> None:
            built: dict[str, Traced] = {}
            caller, update, _ = _gradients(
                self._wrapped, self._objective, params, state, data, model_state, attempt, built
            )
            main = built.pop(MAIN)
            plans.append(plan_of(caller, update, state.abstract_inner(), main, others=built))

        jax.jit(trace).trace(*arguments)
        if self._budget:
            self._budget.confirm(locate(self._context), plans[0])
        return plans[0]

    def _arguments(
        self,
        params: Params,
        state: OptState,
        batch: Batch,
        key: jax.Array | None = None,
        **inputs: Any,
    ) -> tuple[Any, ...]:
        group = self._locate(params)
        model_state = _take_model_state(inputs) if self._objective.has_state else None
        params = placed_for(group, state, params)
        state, model_state = onto_mesh(group, (state, model_state))
        data = place_data(group, batch, key, inputs)
        return params, state, data, model_state, _auto_shardings(group, params)


def _donatable(tree: PyTree, kept: PyTree) -> PyTree:
    """`tree` with a copy of each array that is also in use elsewhere, as by a teacher."""
    seen = set(map(id, jax.tree.leaves(kept)))

    def own(x: Any) -> Any:
        is_shared = id(x) in seen
        seen.add(id(x))
        return x.copy() if is_shared and is_concrete(x) else x

    return jax.tree.map(own, tree)


def _take_model_state(inputs: dict[str, Any]) -> PyTree:
    if "model_state" not in inputs:
        raise TypeError("This step has has_state=True. Call it with model_state=... as a keyword.")

    def as_array(x: Any) -> Any:
        if is_shard(x) or not (is_array(x) or isinstance(x, int | float)):
            raise TypeError(
                f"model_state holds {x!r:.60}, which is not a plain array. Pass what does not "
                "change as another keyword input."
            )
        # A weak type would come back strong, and compile the step again.
        return (
            x if is_array(x) and not jax.typeof(x).weak_type else jnp.asarray(x, jnp.result_type(x))
        )

    return jax.tree.map(as_array, inputs.pop("model_state"), is_leaf=is_shard)


def _auto_shardings(group: Group, params: Params) -> tuple[Any, ...]:
    """The parameters' shardings, if the compiler is free to change them and cause a recompile."""
    if not group.model_axes or group.mesh.abstract_mesh.explicit_axes:
        return ()
    return tuple(x.sharding if is_concrete(x) else None for x in jax.tree.leaves(params))


def _gradients(
    wrapped: Wrapped,
    objective: Objective,
    params: Params,
    state: ZeroState,
    data: Data,
    model_state: PyTree,
    attempt: Attempt | None,
    built: dict[str, Traced] | None = None,
) -> tuple[Group, UpdateProgram, Results]:
    """For a plan, the model's programs are added to `built`."""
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

    needed = [i for i, needs_grad in enumerate(update.needs_grad) if needs_grad]

    shardings = [leaf.sharding for leaf in layout.leaves]
    lasting = lasting_bytes(caller, update, state.abstract_inner()) if attempt else 0
    wanted = Wanted(shardings, needed, layout.fusion, len(shardings), attempt, lasting, built)
    scale = scale_of(state.zero_scaler)
    return caller, update, run_model(caller, objective, wanted, flat, data, scale, model_state)


def _step(
    wrapped: Wrapped,
    objective: Objective,
    params: Params,
    state: ZeroState,
    data: Data,
    model_state: PyTree,
    shardings: tuple[Any, ...],
    attempt: Attempt | None,
) -> tuple[Params, ZeroState, Metrics]:
    flat = FlatParams.of(params)
    caller, update, results = _gradients(
        wrapped, objective, params, state, data, model_state, attempt
    )
    grads, extra = Gradients(final=results.grads), [results.loss] * len(update.extra_is_read)
    outcome = run_step(caller, update, grads, state, flat, extra, with_norm=True)

    params = flat.tree(with_new_leaves(caller, flat, outcome.params))
    if shardings and all(shardings):
        pinned = jax.tree.unflatten(jax.tree.structure(params), shardings)
        params = jax.lax.with_sharding_constraint(params, pinned)
    scaler = LossScaleState(*outcome.state.zero_scaler or (jnp.float32(1), *[jnp.int32(0)] * 2))
    metrics = Metrics(
        results.loss,
        outcome.grad_norm,
        outcome.applied,
        scaler.scale,
        scaler.consecutive_skips,
        results.aux,
        keep_floats_unless(outcome.applied, model_state, results.model_state),
    )
    return params, outcome.state, metrics
