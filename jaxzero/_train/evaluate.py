"""A whole evaluation step, from a loss function."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxzero._core.context import DistContext
from jaxzero._core.group import locate
from jaxzero._core.param_specs import model_shardings
from jaxzero._core.placement import place_params
from jaxzero._core.trees import FlatParams
from jaxzero._core.types import Batch, Params, PyTree
from jaxzero._train.accumulate import Objective
from jaxzero._train.batch import Data, place_data
from jaxzero._train.budget import Attempt, Memory, compiler_options
from jaxzero._train.build import Wanted
from jaxzero._train.common import JittedStep, objective_of, run_model
from jaxzero._train.transforms import master_shardings
from jaxzero._zero import ZeroTransformation, wrapped_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Evaluation:
    """What one evaluation step reports. Every device holds the same values.

    Attributes:
        loss: The loss of the whole batch.
        weight: The sum of `weight_fn`, or else the loss's denominator if it has just one that comes
            from the batch, such as `mask.sum()`, or else the number of rows. The mean loss of
            several batches is `sum(loss * weight) / sum(weight)`.
        aux: With `has_aux`, that of the whole batch.
    """

    loss: jax.Array
    weight: jax.Array
    aux: PyTree


def eval_step(
    loss_fn: Callable[..., Any],
    tx: ZeroTransformation,
    *,
    microbatches: int = 1,
    weight_fn: Callable[[Batch], Any] | None = None,
    has_aux: bool = False,
    per_device: bool | None = None,
    memory: Memory = None,
) -> "EvalStep":
    """A compiled `step(params, batch, key=None, **inputs)`, with `.loss`, `.weight` and `.aux`.

    It computes the loss that `train_step` would report, with the same arguments, and donates
    nothing.

    Example:
        >>> import jax, jax.numpy as jnp, jaxzero, optax
        >>> mesh = jax.sharding.Mesh(jax.devices(), ("data",))
        >>> tx = jaxzero.zero(optax.sgd(1.0), "data", mesh=mesh, stage=3)
        >>> evaluate = jaxzero.eval_step(lambda w, x: w.sum() * x.mean(), tx)
        >>> float(evaluate(tx.shard_params(jnp.ones(5)), jnp.full(mesh.size, 2.0)).loss)
        10.0
    """
    context = wrapped_of(tx).context
    objective = objective_of(context, loss_fn, weight_fn, microbatches, has_aux, False, per_device)
    jitted = jax.jit(
        functools.partial(_evaluate, context, objective),
        static_argnums=2,
        compiler_options=compiler_options(memory),
    )
    return EvalStep(context, objective, jitted, memory)


class EvalStep(JittedStep):
    def __call__(
        self, params: Params, batch: Batch, key: jax.Array | None = None, **inputs: Any
    ) -> Evaluation:
        return self._jitted(*self._fitted(self._arguments(params, batch, key, **inputs), runs=True))

    def _arguments(
        self, params: Params, batch: Batch, key: jax.Array | None = None, **inputs: Any
    ) -> tuple[Any, ...]:
        group, flat = self._locate(params), FlatParams.of(params)
        flat = place_params(group, flat, model_shardings(group, flat))
        return flat.tree(flat.leaves), place_data(group, batch, key, inputs)


def _evaluate(
    context: DistContext, objective: Objective, params: Params, data: Data, attempt: Attempt | None
) -> Evaluation:
    caller, flat = locate(context), FlatParams.of(params)
    wanted = Wanted(list(map(caller.resolve, master_shardings(caller, flat))), attempt=attempt)
    results = run_model(caller, objective, wanted, flat, data)
    return Evaluation(results.loss, results.weight, results.aux)
