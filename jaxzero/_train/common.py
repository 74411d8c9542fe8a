"""What `train_step` and `eval_step` have in common."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxzero._core.context import DistContext, is_count, require
from jaxzero._core.group import Group, locate
from jaxzero._core.shard import is_shard
from jaxzero._core.trees import FlatParams, require_params
from jaxzero._core.types import Batch, Params, PyTree
from jaxzero._ir.verify import MalformedGraphError
from jaxzero._passes.microbatches import InseparableError
from jaxzero._train.accumulate import Objective, Results
from jaxzero._train.batch import Data
from jaxzero._train.budget import Budget, Memory
from jaxzero._train.build import Wanted
from jaxzero._train.per_device import NamesNoAxisError, on_each_device
from jaxzero._train.whole_batch import on_whole_batch


def objective_of(
    context: DistContext,
    loss_fn: Callable[..., Any],
    weight_fn: Callable[[Batch], Any] | None,
    microbatches: int,
    has_aux: bool,
    has_state: bool,
    per_device: bool | None,
) -> Objective:
    require(callable(loss_fn), "loss_fn", loss_fn, "a function of the parameters and a batch")
    require(is_count(microbatches, 1), "microbatches", microbatches, "a whole number, 1 or more")
    require(weight_fn is None or callable(weight_fn), "weight_fn", weight_fn, "a function or None")
    is_valid = per_device is None or isinstance(per_device, bool)
    require(is_valid, "per_device", per_device, "True, False or None")
    if per_device is None and context.reduction != "mean":
        per_device = True
    return Objective(
        loss_fn, weight_fn, int(microbatches), bool(has_aux), bool(has_state), per_device
    )


class JittedStep:
    """A jitted step that first puts its arguments on the mesh, so that it compiles only once."""

    def __init__(
        self, context: DistContext, objective: Objective, jitted: Any, memory: Memory
    ) -> None:
        self._context, self._objective, self._jitted = context, objective, jitted
        self._budget = None if memory is None else Budget(memory)

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As for a jitted function. Arguments may be abstract."""
        return self._jitted.trace(*self._fitted(self._arguments(*args, **kwargs)))

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As for a jitted function, to look at the program's memory or HLO."""
        return self.trace(*args, **kwargs).lower()

    def _arguments(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def _fitted(self, arguments: tuple[Any, ...], runs: bool = False) -> tuple[Any, ...]:
        """With the last argument, which says how to keep within the budget, if there is one."""
        if self._budget is None:
            return *arguments, None
        return *arguments, self._budget.attempt(
            locate(self._context), self._jitted, arguments, runs
        )

    def _locate(self, params: Params) -> Group:
        group = locate(self._context)
        if group.mapped:
            raise ValueError("This step maps itself. Call it outside pmap and shard_map.")
        require_params(params)
        return group


def run_model(
    caller: Group,
    objective: Objective,
    wanted: Wanted,
    params: FlatParams,
    data: Data,
    scale: Any = 1.0,
    model_state: PyTree = None,
) -> Results:
    """Runs the loss on the whole batch or on each device's, as `per_device` or the loss says."""
    for name, x in zip(params.names, params.leaves, strict=True):
        if is_shard(x):
            x.check_held_by(caller, name)
    arguments = wanted, params, data, scale, model_state
    if objective.per_device:
        return on_each_device(caller, objective, *arguments)
    try:
        results = on_whole_batch(caller, objective, *arguments)
    except (InseparableError, MalformedGraphError):
        raise
    except Exception as error:
        is_named = _is_unbound(error, caller.context)
        if objective.per_device is False:
            if is_named:
                error.add_note("A loss that calls collectives needs per_device=True.")
            raise
        failure = error
    else:
        if objective.per_device is None:
            _refuse_doubtful_specs(caller.context, wanted, params)
        return results

    if is_named:
        return on_each_device(caller, dataclasses.replace(objective, per_device=True), *arguments)
    try:  # A loss for one device's experts may fail on their shapes, before it names the axis.
        return on_each_device(caller, objective, *arguments)
    except NamesNoAxisError:
        _refuse_doubtful_specs(caller.context, wanted, params)
        failure.add_note(
            "The loss is given the whole batch. It does take one device's rows: if it is written "
            "for those, pass per_device=True."
        )
    except Exception:
        pass
    raise failure


def _is_unbound(error: Exception, context: DistContext) -> bool:
    """Whether this is what JAX raises for a collective over a data axis outside a `shard_map`."""
    words = (f"unbound axis name: {axis}" for axis in context.data_axes)
    return isinstance(error, NameError) and any(word in str(error) for word in words)


def _refuse_doubtful_specs(context: DistContext, wanted: Wanted, params: FlatParams) -> None:
    for name, sharding in zip(params.names, wanted.shardings, strict=True):
        if axes := [axis for axis in sharding.model.axes if axis in context.data_axes]:
            raise ValueError(
                f"param_specs splits {name} over the data axis {axes[0]!r}, and the loss calls no "
                "collective that shows what is meant. Pass per_device=False if the loss is written "
                "for whole weights, as with FSDP, or per_device=True if for one device's experts."
            )
