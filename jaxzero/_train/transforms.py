"""`tx.value_and_grad` and `tx.gather_on_use`: the passes, for steps that users write."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxzero._core.batches import likely_dims, split_dim
from jaxzero._core.compat import varying_axes
from jaxzero._core.context import DistContext
from jaxzero._core.dtypes import at_least_float32, dtype_of, is_trainable
from jaxzero._core.group import Group, locate
from jaxzero._core.mapping import unsharded_along
from jaxzero._core.param_specs import model_shardings
from jaxzero._core.placement import is_concrete, is_traced
from jaxzero._core.shard import Shard, is_shard, shards_are_arrays
from jaxzero._core.sharding import Sharding, others
from jaxzero._core.trees import FlatParams, is_array, require_params
from jaxzero._core.types import Grads, Leaves, Params, PyTree, Shape
from jaxzero._model.program import shards_in
from jaxzero._model.views import View, in_first_view
from jaxzero._model.weights import Weights
from jaxzero._optimizer.fusion import Fusion
from jaxzero._train.build import Wanted, build

T = TypeVar("T")


def gather_on_use(context: DistContext, fn: Callable[..., Any]) -> Callable[..., Any]:
    def on_shards(caller: Group, view: View | None, arguments: Any) -> Any:
        shards, names, rebuild = shards_in(caller, "arguments", arguments, _entering(view))
        shardings = [x.sharding for x in shards]
        weights = view and Weights(view, shards, shardings)

        def on_arrays(arrays: list[jax.Array], _: PyTree) -> tuple[None, PyTree]:
            args, kwargs = rebuild(weights.typed(arrays) if weights else arrays)
            return None, fn(*args, **kwargs)

        held, views = (weights.held, weights.shardings) if weights else (shards, shardings)
        group = view.group if view else caller
        built = build(group, Wanted(views), held, names, on_arrays, closes_over_local=True)
        return _leaving(view, built.model.run(built.program)[1])

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not any(map(is_shard, jax.tree.leaves((args, kwargs), is_leaf=is_shard))):
            return fn(*args, **kwargs)
        if shards_are_arrays():  # A loss has closed over them.
            args, kwargs = jax.tree.map(lambda x: x, (args, kwargs))
            return fn(*args, **kwargs)
        return _wherever(locate(context), on_shards, (args, kwargs), prefer_types=True)

    return call


def value_and_grad(
    context: DistContext, loss_fn: Callable[..., Any], has_aux: bool
) -> Callable[..., tuple[Any, Grads]]:
    @functools.wraps(loss_fn)
    def call(params: Params, *args: Any, **kwargs: Any) -> tuple[Any, Grads]:
        require_params(params)
        caller = locate(context)
        stored = master_shardings(caller, FlatParams.of(params))
        run = functools.partial(_value_and_grad, loss_fn, has_aux, stored)
        return _wherever(caller, run, (params, (args, kwargs)))

    return call


def _value_and_grad(
    loss_fn: Callable[..., Any],
    has_aux: bool,
    stored: list[Sharding],
    caller: Group,
    view: View | None,
    arguments: Any,
) -> tuple[Any, Grads]:
    group, flat = view.group if view else caller, FlatParams.of(arguments[0])
    found, count = iter(shards_in(caller, "params", arguments[0])[0]), len(flat.leaves)
    inputs, names, rebuild = shards_in(caller, "arguments", arguments[1], _entering(view))
    held = [next(found) if is_shard(x) else jnp.asarray(x) for x in flat.leaves] + inputs
    shardings = [*map(caller.resolve, stored), *(x.sharding for x in inputs)]
    if weights := view and Weights(view, held, shardings):
        held, shardings = weights.held, weights.shardings
    trainable = [i for i, x in enumerate(flat.leaves) if is_trainable(dtype_of(x))]

    def loss(arrays: list[jax.Array], _: PyTree) -> tuple[jax.Array, PyTree]:
        plain = weights.typed(arrays) if weights else arrays
        args, kwargs = rebuild(plain[count:])
        result = loss_fn(flat.tree(plain[:count]), *args, **kwargs)
        value = split_result(result, has_aux)[0]
        _require_local(group, value)
        return value, result

    wanted, rows = Wanted(shardings, trainable), _rows(caller, arguments[1])
    model, program, _, late, _ = build(
        group, wanted, held, flat.names + names, loss, closes_over_local=True, rows=rows
    )
    grads, result = model.run(program)
    grads |= model.reduce({i: grads[i] for i in late}, Fusion())
    grads = model.sum_replicas(grads, Fusion())
    grads = weights.as_stored(grads, Fusion()) if weights else grads

    def as_shard(i: int, x: Any) -> Shard | None:
        if i not in grads:
            return None
        grad = at_least_float32(grads[i])
        return x.holding(grad) if is_shard(x) else Shard.of(grad, stored[i])

    return _leaving(view, result), flat.tree(as_shard(i, x) for i, x in enumerate(flat.leaves))


def _wherever(
    caller: Group,
    fn: Callable[[Group, View | None, Any], T],
    arguments: Any,
    prefer_types: bool = False,
) -> T:
    """`fn(caller, view, arguments)`. Inside a mapped function there is no view to choose."""
    if caller.mapped:
        return fn(caller, None, arguments)
    leaves, treedef = jax.tree.flatten(arguments)

    def run(placed: Leaves) -> T:
        arguments = jax.tree.unflatten(treedef, [placed.get(i, x) for i, x in enumerate(leaves)])
        return in_first_view(caller, lambda view: fn(caller, view, arguments), prefer_types)

    # A view is a mesh with no devices, on which nothing runs eagerly.
    if is_traced(leaves):
        return run({})
    return jax.jit(run)({i: x for i, x in enumerate(leaves) if is_concrete(x)})


def _entering(view: View | None) -> Callable[[Any], Any]:
    """For an argument that may be a batch."""
    if view is None:
        return lambda x: x
    return view.enter if view.splits_batch else lambda x: unsharded_along(x) if is_traced(x) else x


def _leaving(view: View | None, results: PyTree) -> PyTree:
    """Results that have lost their Explicit types in the view are replicated."""
    if view is None or view.group == view.caller:
        return results
    return jax.tree.map(lambda x: view.leave(x, P()), results)


def _rows(caller: Group, arguments: PyTree) -> dict[Shape, int] | None:
    """Where the batch has its rows. It is taken to be the first argument that holds an array."""
    args, kwargs = arguments
    for argument in (*args, *kwargs.values()):
        leaves = jax.tree.leaves(argument, is_leaf=is_shard)
        if arrays := [x for x in leaves if is_array(x) and x.ndim and not is_shard(x)]:
            shapes, axes = [x.shape for x in arrays], caller.context.data_axes
            typed = [split_dim(jax.typeof(x).sharding.spec, axes) for x in arrays]
            dims = typed if any(dim is not None for dim in typed) else likely_dims(shapes)
            return {x: dim for x, dim in zip(shapes, dims, strict=True) if dim is not None}
    return None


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
