"""`tx.value_and_grad` and `tx.gather_on_use`: the passes, for steps that users write."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxzero._core.compat import varying_axes
from jaxzero._core.context import DistContext
from jaxzero._core.dtypes import at_least_float32, dtype_of, is_trainable
from jaxzero._core.group import Group, locate
from jaxzero._core.param_specs import model_shardings
from jaxzero._core.shard import Shard, is_shard
from jaxzero._core.sharding import Sharding, others
from jaxzero._core.trees import FlatParams, require_params
from jaxzero._core.types import Grads, Leaves, Params, PyTree
from jaxzero._model import operations
from jaxzero._model.program import ModelProgram, gradients, shards_in


def gather_on_use(context: DistContext, fn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not any(map(is_shard, jax.tree.leaves((args, kwargs), is_leaf=is_shard))):
            return fn(*args, **kwargs)
        group = locate(context)
        shards, rebuild = shards_in(group, "arguments", (args, kwargs))

        def on_arrays(arrays: list[jax.Array], _: PyTree) -> tuple[Leaves, PyTree]:
            args, kwargs = rebuild(arrays)
            return {}, fn(*args, **kwargs)

        shardings = [x.sharding for x in shards]
        return ModelProgram(group, on_arrays, shards, shardings, closes_over_local=True)()[1]

    return call


def value_and_grad(
    context: DistContext, loss_fn: Callable[..., Any], has_aux: bool
) -> Callable[..., tuple[Any, Grads]]:
    @functools.wraps(loss_fn)
    def call(params: Params, *args: Any, **kwargs: Any) -> tuple[Any, Grads]:
        require_params(params)
        group, flat = locate(context), FlatParams.of(params)
        own, _ = shards_in(group, "params", params)
        found = iter(own)
        weights = [next(found) if is_shard(x) else jnp.asarray(x) for x in flat.leaves]
        stored = master_shardings(group, flat)
        shardings = list(map(group.resolve, stored))
        inputs, rebuild = shards_in(group, "arguments", (args, kwargs))
        trainable = [i for i, x in enumerate(flat.leaves) if is_trainable(dtype_of(x))]

        def on_arrays(arrays: list[jax.Array], _: PyTree) -> tuple[Leaves, PyTree]:
            args, kwargs = rebuild(arrays[len(weights) :])

            def loss(at: Leaves) -> tuple[jax.Array, PyTree]:
                params = flat.tree(at.get(i, x) for i, x in enumerate(arrays[: len(weights)]))
                result = loss_fn(params, *args, **kwargs)
                value = split_result(result, has_aux)[0]
                _require_local(group, value)
                return value, result

            return gradients(loss, {i: arrays[i] for i in trainable})

        early = [i for i in trainable if shardings[i].zero and group.stage.shards_grads]
        program = ModelProgram(
            group,
            on_arrays,
            weights + inputs,
            shardings + [x.sharding for x in inputs],
            reduced=early,
            closes_over_local=True,
        )
        grads, result = program()
        late = {i: grads[i] for i in program.order_of_arrival(trainable) if i not in early}
        by_position = dict(enumerate(shardings))
        grads |= operations.reduce_scatter(group, late, by_position) if late else {}
        grads = operations.sum_replicas(group, grads, by_position)

        def as_shard(i: int, x: Any) -> Shard | None:
            if i not in grads:
                return None
            grad = at_least_float32(grads[i])
            return x.holding(grad) if is_shard(x) else Shard.of(grad, stored[i])

        return result, flat.tree(as_shard(i, x) for i, x in enumerate(flat.leaves))

    return call


def _require_local(group: Group, loss: jax.Array) -> None:
    """Refuses a loss that `shard_map` has typed as averaged. Its gradient would be, again."""
    combined = others(group.context.data_axes, varying_axes(loss))
    if group.context.reduction != "none" and group.is_checked() and group.size(combined) > 1:
        raise ValueError(
            f"loss_fn returned a loss that is the same on every device along {combined}, as after "
            "a pmean. Return each device's own loss, and average it afterwards to report it."
        )


def master_shardings(group: Group, params: FlatParams) -> list[Sharding]:
    """How `init` would shard each parameter's master."""
    return [
        x.sharding if is_shard(x) else group.shard(model, dtype_of(x))
        for x, model in zip(params.leaves, model_shardings(group, params), strict=True)
    ]


def split_result(result: Any, has_aux: bool, has_state: bool = False) -> tuple[jax.Array, Any, Any]:
    """The loss, the model's state and `aux`, from what a loss function returned."""
    parts = ["loss", *["model_state"] * has_state, *["aux"] * has_aux]
    values = result if isinstance(result, tuple | list) else (result,)
    if len(values) != len(parts) or (len(parts) == 1 and values is result):
        state = f" and has_state={has_state}" * has_state
        wanted = f"({', '.join(parts)})" if parts[1:] else "the loss alone, or set has_aux=True"
        raise TypeError(
            f"loss_fn returned a {type(result).__name__} with has_aux={has_aux}{state}. "
            f"Return {wanted}."
        )
    found = dict(zip(parts, values, strict=True))
    if jnp.shape(found["loss"]) != ():
        shape = jnp.shape(found["loss"])
        raise TypeError(f"loss_fn returned a loss of shape {shape}. Return its mean.")
    return jnp.asarray(found["loss"]), found.get("model_state"), found.get("aux")
