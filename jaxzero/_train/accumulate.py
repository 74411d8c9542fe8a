"""Runs the microbatches in turn, and reduces their gradients as the stage says."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxzero._core.dtypes import at_least_float32
from jaxzero._core.group import Group
from jaxzero._core.types import Batch, ExtraArgs, Leaves, Params, PyTree
from jaxzero._model import operations
from jaxzero._optimizer.extras import as_given
from jaxzero._train import averages
from jaxzero._train.averages import Weight, times
from jaxzero._train.build import Wanted, build
from jaxzero._train.transforms import split_result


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

    `example` is one of the `count` microbatches. The other arguments are those of `build`.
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
        **options: Any,
    ) -> None:
        self._group, self._fusion, self._count = group, wanted.fusion, count
        self._example = example, model_state
        model = group, wanted, weights, names, lambda arrays, own: loss(arrays, *own)
        built = build(*model, self._example, microbatches=count, **options)
        self.model, self._program, self._early, self._late, self._totals = built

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
        grads, result = self.model.run(self._program, (microbatch, state), totals, gate)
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


def _finished(each: jax.Array, like: Any) -> jax.Array:
    """The microbatches' results, summed over the devices if they were left partial."""
    return at_least_float32(each).sum(1).astype(each.dtype) if each.ndim > like.ndim + 1 else each
