"""Runs the microbatches in turn, and reduces their gradients as the stage says."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxzero._core.dtypes import at_least_float32, widest_float
from jaxzero._core.group import Group
from jaxzero._core.sharding import Sharding
from jaxzero._core.types import Batch, DType, ExtraArgs, Leaves, Params, PyTree, Shape
from jaxzero._ir.graph import Op
from jaxzero._model import operations
from jaxzero._model.program import ModelProgram, for_a_budget, gradients
from jaxzero._model.transforms import split_result
from jaxzero._optimizer.extras import as_given
from jaxzero._optimizer.fusion import Fusion
from jaxzero._passes import run_passes
from jaxzero._plan.model import MAIN, Traced, with_flops
from jaxzero._train import averages
from jaxzero._train.averages import Weight, times
from jaxzero._train.budget import Attempt


class Returned(NamedTuple):
    """What a loss function returns."""

    loss: Any
    model_state: PyTree
    aux: PyTree


@dataclasses.dataclass(frozen=True)
class Objective:
    """The arguments of `train_step` or `eval_step` that say what to compute."""

    loss_fn: Callable[..., Any]
    weight_fn: Callable[[Batch], Any] | None
    microbatches: int
    has_aux: bool
    has_state: bool
    per_device: bool | None

    def __call__(
        self, params: Params, batch: Batch, key: Any, model_state: PyTree, inputs: ExtraArgs
    ) -> Returned:
        given = as_given(inputs) | ({"model_state": model_state} if self.has_state else {})
        result = self.loss_fn(params, as_given(batch), *[key] * (key is not None), **given)
        loss, new_state, aux = split_result(result, self.has_aux, self.has_state)
        averages.check_state(model_state, new_state)
        return Returned(at_least_float32(loss), new_state, aux)


class Wanted(NamedTuple):
    """The gradients to compute.

    Attributes:
        shardings: That of each parameter's master.
        needed: The positions of the parameters that need a gradient. An evaluation has none.
        fusion: The groups in which gradients are returned.
        parameters: How many weights an optimizer holds.
        attempt: With a budget, the peak to aim for.
        lasting: The bytes of the parameters and the state, which count towards that peak.
        built: For a plan, each program is added to this under its name.
    """

    shardings: Sequence[Sharding]
    needed: Sequence[int] = ()
    fusion: Fusion = Fusion()
    parameters: int = 0
    attempt: Attempt | None = None
    lasting: int = 0
    built: dict[str, Traced] | None = None


class Results(NamedTuple):
    """Of the whole batch. `grads` are fused shards of the gradient of `scale * loss`."""

    grads: Leaves
    loss: Any
    weight: Any
    aux: PyTree
    model_state: PyTree


class Microbatch(NamedTuple):
    """What differs between microbatches. Several are stacked on a new first dimension."""

    batch: PyTree
    key: PyTree
    weight: Weight


# From the weights as plain arrays, a microbatch and the model's state, to the scalar to
# differentiate and what to report.
Loss = Callable[[list[Any], Microbatch, PyTree], tuple[Any, Returned]]


def scaled(loss: Callable[[list[Any], PyTree, Any, PyTree], Returned], scale: Any) -> Loss:
    """For the gradient of `scale * weight * loss(weights, batch, key, state)`."""

    def call(arrays: list[Any], microbatch: Microbatch, state: PyTree) -> tuple[Any, Returned]:
        batch, key, weight = microbatch
        result = loss(arrays, batch, key, state)
        return times(times(result.loss, scale), 1 if weight is None else weight), result

    return call


class Accumulation:
    """The gradient of a loss, summed over microbatches and devices.

    Building one takes a loss all the way to a program for shards: it is rewritten for a budget,
    traced and differentiated, and put through the passes. Calling it lowers that program.

    Args:
        wanted: Its shardings go on to those of any weights that are not parameters.
        weights: The parameters, and then the `Shard`s among the inputs.
        names: Theirs.
        example: One of the `count` microbatches.
        rows, deferred: As for `ModelProgram`.
        statistics: The operations across rows that see only a microbatch's.
        name: Tells it from the step's other programs.
    """

    def __init__(
        self,
        group: Group,
        wanted: Wanted,
        weights: Sequence[Any],
        names: Sequence[str],
        loss: Loss,
        example: Microbatch,
        model_state: PyTree,
        count: int,
        rows: Mapping[Shape, int] | None = None,
        deferred: Collection[int] = (),
        statistics: Sequence[Op] = (),
        name: str = MAIN,
    ) -> None:
        def differentiated(arrays: list[Any], own: Any) -> tuple[Leaves, Returned]:
            def of_needed(at: Leaves) -> tuple[jax.Array, Returned]:
                return loss([at.get(i, x) for i, x in enumerate(arrays)], *own)

            fn = for_a_budget(of_needed) if wanted.attempt else of_needed
            if not wanted.needed:
                return {}, fn({})[1]
            return gradients(fn, {i: arrays[i] for i in wanted.needed})

        # A fused group is reduced as one leaf, after the backward pass. So is all at stage 1.
        fused = wanted.fusion.members_among(dict.fromkeys(wanted.needed))
        shardable = (i for i in wanted.needed if wanted.shardings[i].zero and i not in fused)
        self._early = list(shardable) if group.stage.shards_grads else []
        self._totals = {i: _total_dtype(weights[i]) for i in self._early if count > 1}
        self._count = count
        self._group, self._fusion, self._example = group, wanted.fusion, (example, model_state)
        self.model = model = ModelProgram(
            group,
            differentiated,
            weights,
            wanted.shardings,
            names,
            self._example,
            self._early,
            rows=rows,
            deferred=deferred,
            totals=self._totals,
        )
        traced = Traced(model.program, wanted.parameters, wanted.needed, count, statistics)
        traced = traced if wanted.built is None else with_flops(traced)
        if wanted.attempt:
            model.program = wanted.attempt.fit(name, traced, wanted.lasting)
        else:
            model.program = run_passes(model.program)
        if wanted.built is not None:
            wanted.built[name] = traced._replace(program=model.program)
        self._late = model.order_of_arrival([i for i in wanted.needed if i not in self._early])

    def __call__(self, microbatches: Microbatch | None) -> tuple[Leaves, Returned]:
        """Fused shards of the gradient, the last state, and each microbatch's loss and `aux`.

        With no `microbatches`, the example is the only one. Replicas have yet to be `summed`.
        """
        if microbatches is None:
            (early, state), late, each = self._run(({}, self._example[1]), self._example[0])
            each = jax.tree.map(lambda x: x[None], each)
        else:
            ((early, state), late), each = self._in_turn(microbatches)
        grads = early | (late if self._group.stage.shards_grads else self._reduced(late))
        like = self.model.shapes[1]
        loss, aux = jax.tree.map(_finished, each, (like.loss, like.aux))
        return grads, Returned(loss, state, aux)

    def summed(self, grads: Leaves) -> Leaves:
        return self.model.sum_replicas(grads, self._fusion)

    def _run(self, carry: tuple[Leaves, PyTree], microbatch: Microbatch) -> tuple[Any, Leaves, Any]:
        """The next carry, the gradients still to add up, and the loss with its `aux`."""
        (totals, state), weight = carry, microbatch.weight
        gate = functools.partial(averages.unless_weightless, weight)
        grads, result = self.model((microbatch, state), totals, gate)
        late = {i: gate(grads.pop(i)) for i in self._late}
        late = self._reduced(late) if self._group.stage.shards_grads else late
        state = averages.next_state(weight, state, result.model_state)
        return (grads, state), late, (result.loss, result.aux)

    def _reduced(self, late: Leaves) -> Leaves:
        return self.model.reduce({i: late[i] for i in self._late}, self._fusion)

    def _in_turn(self, microbatches: Microbatch) -> Any:
        run = jax.jit(self._run, inline=True)  # So that it is traced once.

        def iteration(carry: Any, microbatch: Microbatch) -> tuple[Any, Any]:
            passed, late, results = run(carry[0], microbatch)
            sums = jax.tree.map(lambda a, b: a + b.astype(a.dtype), carry[1], late)
            return (passed, sums), results

        start = {i: self._zeros(i) for i in self._early}, self._example[1]
        shapes = jax.eval_shape(run, start, self._example[0])[1]
        zeros = jax.tree.map(lambda x: at_least_float32(jnp.zeros_like(x)), shapes)
        return lax.scan(iteration, (start, zeros), microbatches, self._count)

    def _zeros(self, i: int) -> jax.Array:
        zero = jnp.zeros((), self._totals[i])
        return operations.filled(self._group, zero, self.model.shardings[i])


def _total_dtype(weight: Any) -> DType:
    return weight.dtype if weight.dtype.kind == "c" else jnp.dtype(widest_float([weight]))


def _finished(each: jax.Array, like: Any) -> jax.Array:
    """The microbatches' results, summed over the devices if they were left partial."""
    return at_least_float32(each).sum(1).astype(each.dtype) if each.ndim > like.ndim + 1 else each
