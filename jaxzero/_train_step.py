"""`train_step` and `eval_step`, and the objects that they return.

An object places its arguments on the mesh, settles the memory budget if there is one, and calls a
jitted function. Those functions are in `_step`.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxzero._optimizer import specs
from jaxzero._optimizer.state import ZeroState
from jaxzero._optimizer.update import placed_for
from jaxzero._optimizer.wrapped import Wrapped
from jaxzero._plan.compiled import with_compiled
from jaxzero._plan.plan import plan_of
from jaxzero._plan.report import Plan
from jaxzero._sharding.context import DistContext, require
from jaxzero._sharding.group import Group, locate
from jaxzero._sharding.param_specs import model_shardings
from jaxzero._sharding.placement import is_concrete, onto_mesh, place_params
from jaxzero._sharding.shard import is_shard
from jaxzero._sharding.trees import FlatParams, is_array, require_params
from jaxzero._sharding.types import Batch, OptState, Params, PyTree
from jaxzero._step.batch import Data, place_data
from jaxzero._step.budget import Budget, MemoryBudget, types_of
from jaxzero._step.compiling import options_for, options_of_step
from jaxzero._step.evaluate import Evaluation, evaluate
from jaxzero._step.objective import Objective, Static, objective_of
from jaxzero._step.placed import Placed, donatable
from jaxzero._step.train import Metrics, gradients, train
from jaxzero._zero import ZeroTransformation, wrapped_of


def train_step(
    loss_fn: Callable[..., Any],
    tx: ZeroTransformation,
    *,
    microbatches: int = 1,
    weight_fn: Callable[[Batch], Any] | None = None,
    has_aux: bool = False,
    has_state: bool = False,
    per_device: bool | None = None,
    memory: MemoryBudget = None,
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
        microbatches: The number of slices of the batch to run one by one. The i-th gets
            `fold_in(key, i)`. The loss, its gradient and `aux` are still the whole batch's, or the
            step is refused. Only batch norm and the routing of experts see a single microbatch.
        weight_fn: A microbatch's weight. With it, each microbatch is a batch of its own. The loss
            is the weighted mean of theirs, to which a weight of 0 contributes nothing.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        has_state: Whether the input `model_state`, such as batch statistics or RNG counters, passes
            from each microbatch to the next. `loss_fn` then returns `(loss, model_state)` or
            `(loss, model_state, aux)`. Its floats stay as they were if the step is skipped.
        per_device: Whether `loss_fn` is written for one device's rows and experts, and may call
            collectives. The devices' losses are then averaged, or summed with `reduction="sum"`.
            By default it is if it names a data axis, or if `reduction` is not "mean".
        memory: A device's budget: bytes, a size such as "80GB", or "auto" for what the device
            has free. A size is lowered to that too. Activations are then recomputed, tiled or
            offloaded as far as is needed for the compiled step to fit, and no further. The numbers
            stay the same.
    """
    wrapped = wrapped_of(tx)
    context = wrapped.context
    objective = objective_of(
        context, loss_fn, weight_fn, microbatches, has_aux, has_state, per_device
    )
    wanted = '"mean" or "sum" to jaxzero.zero, since train_step takes local gradients'
    is_valid = context.reduction != "none" or not objective.per_device
    require(is_valid, "reduction", context.reduction, wanted)
    return TrainStep(wrapped, objective, memory)


def eval_step(
    loss_fn: Callable[..., Any],
    tx: ZeroTransformation,
    *,
    microbatches: int = 1,
    weight_fn: Callable[[Batch], Any] | None = None,
    has_aux: bool = False,
    per_device: bool | None = None,
    memory: MemoryBudget = None,
) -> "EvalStep":
    """A compiled `step(params, batch, key=None, **inputs)`, with `.loss`, `.weight` and `.aux`.

    It computes the loss that `train_step` would report, with the same arguments, and donates
    nothing. If `tx` has made a state, that is taken to be on the devices, and counts in `memory`.

    Example:
        >>> import jax, jax.numpy as jnp, jaxzero, optax
        >>> mesh = jax.sharding.Mesh(jax.devices(), ("data",))
        >>> tx = jaxzero.zero(optax.sgd(1.0), "data", mesh=mesh, stage=3)
        >>> evaluate = jaxzero.eval_step(lambda w, x: w.sum() * x.mean(), tx)
        >>> float(evaluate(tx.shard_params(jnp.ones(5)), jnp.full(mesh.size, 2.0)).loss)
        10.0
    """
    context = (wrapped := wrapped_of(tx)).context
    objective = objective_of(context, loss_fn, weight_fn, microbatches, has_aux, False, per_device)
    return EvalStep(wrapped, objective, memory)


class JittedStep:
    """A jitted step that first puts its arguments on the mesh, so that it compiles only once.

    The last argument of `fn` is static: the budget's `Goal`, or None. `options` go to `jax.jit`.
    """

    def __init__(
        self, wrapped: Wrapped, fn: Callable[..., Any], memory: MemoryBudget, **options: Any
    ) -> None:
        self._wrapped, self._context = wrapped, wrapped.context
        self._budget = None if memory is None else Budget(memory)
        self._with_options = functools.cache(
            lambda **chosen: jax.jit(fn, compiler_options=chosen or None, **options)
        )

    @property
    def _jitted(self) -> Any:
        """The compiler's options depend on the mesh, which may be set only around the call."""
        group = locate(self._context)
        return self._with_options(**options_of_step(group, self._budget is not None))

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As for a jitted function. Arguments may be abstract."""
        return self._jitted.trace(*self._with_goal(self._arguments(*args, **kwargs)))

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As for a jitted function, to look at the program's memory or HLO."""
        return self.trace(*args, **kwargs).lower()

    def _arguments(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def _with_goal(self, arguments: tuple[Any, ...], runs: bool = False) -> tuple[Any, ...]:
        if self._budget is None:
            return *arguments, None
        step = locate(self._context), self._jitted, arguments, self._types(arguments)
        return *arguments, self._budget.goal(*step, runs, self._beside())

    def _types(self, arguments: tuple[Any, ...]) -> Hashable:
        return types_of(arguments)

    def _beside(self) -> int:
        """The bytes on a device that count against the budget, and are no argument."""
        return 0

    def _run(self, *arguments: Any) -> Any:
        outputs = self._jitted(*arguments)
        return outputs if self._budget is None else outputs[0]  # See `with_reports`.

    def _locate(self) -> Group:
        group = locate(self._context)
        if group.mapped:
            raise ValueError("This step maps itself. Call it outside pmap and shard_map.")
        return group


class TrainStep(JittedStep):
    def __init__(self, wrapped: Wrapped, objective: Objective, memory: MemoryBudget) -> None:
        fn = functools.partial(train, wrapped, objective)
        super().__init__(wrapped, fn, memory, donate_argnums=(0, 1), static_argnums=(4, 5))
        self._objective, self._placed = objective, Placed()
        self._closed_over: list[Any] | None = None

    def __call__(
        self,
        params: Params,
        state: OptState,
        batch: Batch,
        key: jax.Array | None = None,
        **inputs: Any,
    ) -> tuple[Params, OptState, Metrics]:
        arguments, leaves = self._place(params, state, batch, key, inputs)
        arguments = self._with_goal(arguments, runs=True)
        if self._closed_over is None:
            constants = self._jitted.trace(*arguments).jaxpr.consts
            self._closed_over = list(filter(is_concrete, constants))
        donated = donatable(arguments[:2], leaves, kept=(arguments[2:4], self._closed_over))
        return self._run(*donated, *arguments[2:])

    def plan(
        self,
        params: Params,
        state: OptState,
        batch: Batch,
        key: jax.Array | None = None,
        **inputs: Any,
    ) -> Plan:
        """The memory and traffic of this call, activations included, read from its program.

        Arguments may be `jax.ShapeDtypeStruct`s. Nothing is run or donated. If the mesh has
        devices, the step is compiled, and the peak is the compiler's.
        """
        group = self._locate()
        if group.has_devices:
            params, state = _with_shardings(self._context, (params, state))
        arguments = self._with_goal(self._arguments(params, state, batch, key, **inputs))
        goal = arguments[-1]

        def trace(
            params: Params, state: ZeroState, data: Data, model_state: PyTree
        ) -> Static[Plan]:
            given = params, state, data, model_state, goal
            group, update, results = gradients(self._wrapped, self._objective, *given, True)
            return Static(plan_of(group, update, state.abstract_inner(), results.reports))

        plan = jax.eval_shape(trace, *arguments[:4]).value
        if group.has_devices:
            lowered = self._jitted.trace(*arguments).lower()
            return with_compiled(plan, group, lowered.compile(options_for(group, runs=False)))
        if self._budget:
            self._budget.confirm(group, plan.peak)
        return plan

    def _arguments(
        self,
        params: Params,
        state: OptState,
        batch: Batch,
        key: jax.Array | None = None,
        **inputs: Any,
    ) -> tuple[Any, ...]:
        return self._place(params, state, batch, key, inputs)[0]

    def _place(
        self, params: Params, state: OptState, batch: Batch, key: Any, inputs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], list[Any]]:
        """Returns the jitted function's arguments, and the leaves of the two that are donated."""
        group = self._locate()

        def place(held: tuple[Params, OptState]) -> tuple[Params, OptState]:
            require_params(held[0])
            return placed_for(group, held[1], held[0]), onto_mesh(group, held[1])

        (params, state), leaves = self._placed(group, (params, state), place)
        model_state = _take_model_state(inputs) if self._objective.has_state else None
        data, model_state = place_data(group, batch, key, inputs), onto_mesh(group, model_state)
        return (params, state, data, model_state, _auto_shardings(group, params)), leaves

    def _types(self, arguments: tuple[Any, ...]) -> Hashable:
        # The state's structure holds its layout, which has the shapes of all its arrays.
        return self._placed.kind, types_of(arguments[2:4]), arguments[4]


class EvalStep(JittedStep):
    def __init__(self, wrapped: Wrapped, objective: Objective, memory: MemoryBudget) -> None:
        fn = functools.partial(evaluate, wrapped.context, objective)
        super().__init__(wrapped, fn, memory, static_argnums=2)

    def __call__(
        self, params: Params, batch: Batch, key: jax.Array | None = None, **inputs: Any
    ) -> Evaluation:
        return self._run(*self._with_goal(self._arguments(params, batch, key, **inputs), runs=True))

    def _arguments(
        self, params: Params, batch: Batch, key: jax.Array | None = None, **inputs: Any
    ) -> tuple[Any, ...]:
        require_params(params)
        group, flat = self._locate(), FlatParams.of(params)
        flat = place_params(group, flat, model_shardings(group, flat))
        return flat.tree(flat.leaves), place_data(group, batch, key, inputs)

    def _beside(self) -> int:
        return self._wrapped.last_state.nbytes


def _with_shardings(context: DistContext, tree: PyTree) -> PyTree:
    """Gives each abstract array that has no sharding the one that a real array would have."""

    def lacks_one(x: Any) -> bool:
        mesh = getattr(getattr(x, "sharding", None), "mesh", None)
        return isinstance(x, jax.ShapeDtypeStruct) and not isinstance(mesh, jax.sharding.Mesh)

    def completed(x: Any, sharding: Any) -> Any:
        return x.update(sharding=sharding) if lacks_one(x) else x

    if not any(map(lacks_one, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(completed, tree, specs.shardings(context, tree))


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
    """The shardings to pin the new parameters to, where the compiler would be free to change them.

    A change would make the next call compile the step again.
    """
    if not group.model_axes or group.mesh.abstract_mesh.explicit_axes:
        return ()
    return tuple(x.sharding if is_concrete(x) else None for x in jax.tree.leaves(params))
