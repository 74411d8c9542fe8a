"""`tx.value_and_grad` and `tx.gather_on_use`: the builder, for hand-written steps."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxzero._comm.fusion import Fusion
from jaxzero._sharding.batches import by_rows, data_splits, likely_dims
from jaxzero._sharding.compat import varying_axes
from jaxzero._sharding.context import DistContext
from jaxzero._sharding.dtypes import dtype_of, is_trainable
from jaxzero._sharding.group import Group, locate
from jaxzero._sharding.mapping import unsharded_along
from jaxzero._sharding.param_specs import model_shardings
from jaxzero._sharding.placement import is_concrete, is_traced
from jaxzero._sharding.shard import Shard, is_shard, shards_are_arrays
from jaxzero._sharding.sharding import Sharding, Splits, others
from jaxzero._sharding.trees import FlatParams, is_array, require_params
from jaxzero._sharding.types import Grads, Leaves, Params, PyTree, Shape
from jaxzero._step.arguments import shards_in
from jaxzero._step.build import Loss, Wanted, build, differentiate
from jaxzero._step.objective import split_result
from jaxzero._step.tracing import most_telling, try_tracing, warn_if_slow
from jaxzero._step.views import View, views_of
from jaxzero._step.weights import Weights

# Takes `(group, params, args, kwargs)`, with plain arrays for all shards. It returns the scalar to
# differentiate, if there is one, and the result for the user.
Function = Callable[[Group, Params, Any, Any], tuple[Any, PyTree]]


def gather_on_use(context: DistContext, fn: Callable[..., Any]) -> Callable[..., Any]:
    def forward(group: Group, params: Params, args: Any, kwargs: Any) -> tuple[None, PyTree]:
        return None, fn(*args, **kwargs)

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not any(map(is_shard, jax.tree.leaves((args, kwargs), is_leaf=is_shard))):
            return fn(*args, **kwargs)
        if shards_are_arrays():  # A loss has closed over them, and flattening makes them arrays.
            args, kwargs = jax.tree.map(lambda x: x, (args, kwargs))
            return fn(*args, **kwargs)
        return _staged(locate(context), forward, None, ((), (args, kwargs)))[0]

    return call


def value_and_grad(
    context: DistContext, loss_fn: Callable[..., Any], has_aux: bool
) -> Callable[..., tuple[Any, Grads]]:
    def loss(group: Group, params: Params, args: Any, kwargs: Any) -> tuple[jax.Array, PyTree]:
        result = loss_fn(params, *args, **kwargs)
        value = split_result(result, has_aux)[0]
        _require_local(group, value)
        return value, result

    @functools.wraps(loss_fn)
    def call(params: Params, *args: Any, **kwargs: Any) -> tuple[Any, Grads]:
        require_params(params)
        caller = locate(context)
        stored = master_shardings(caller, FlatParams.of(params))
        return _staged(caller, loss, stored, (params, (args, kwargs)))

    return call


def _staged(
    caller: Group, fn: Function, stored: list[Sharding] | None, tree: Any
) -> tuple[Any, Grads]:
    """`_run`, under `jit` if the call is eager. A view has no devices, so nothing runs in it."""
    leaves, treedef = jax.tree.flatten(tree)
    if caller.mapped or is_traced(leaves):
        return _run(caller, fn, stored, *tree)

    def run(arrays: Leaves) -> tuple[Any, Grads]:
        tree = jax.tree.unflatten(treedef, [arrays.get(i, x) for i, x in enumerate(leaves)])
        return _run(caller, fn, stored, *tree)

    return jax.jit(run)({i: x for i, x in enumerate(leaves) if is_concrete(x)})


def _run(
    caller: Group, fn: Function, stored: list[Sharding] | None, params: Params, arguments: Any
) -> tuple[Any, Grads]:
    """The result of `fn`, and its gradient as shards.

    `stored` has the shardings of the parameters' masters. It is None for `gather_on_use`, which
    differentiates nothing, and keeps the caller's axis types if it can.
    """
    flat = FlatParams.of(params)
    view, weights, loss = _in_first_view(caller, fn, stored, params, arguments)
    with view.entered():
        rows = None if stored is None else _rows(caller, arguments)
        built = build(loss, rows=rows, closes_over_local=True)
        grads, result, _ = built.run()
        grads = built.sum_replicas(grads | built.reduce_late(grads))
        grads = weights.as_stored(grads, Fusion())
        if view.group != caller:  # A result that has lost its Explicit type is replicated.
            result = jax.tree.map(lambda x: view.leave(x, P()), result)

    shards = (
        None if i not in grads else x.holding(grads[i]) if is_shard(x) else Shard.of(grads[i], s)
        for i, (x, s) in enumerate(zip(flat.leaves, stored or (), strict=True))
    )
    return result, flat.tree(shards)


def _in_first_view(
    caller: Group, fn: Function, stored: list[Sharding] | None, params: Params, arguments: Any
) -> tuple[View, Weights, Loss]:
    """`fn`, differentiated in the first view of the mesh that it accepts."""
    failures: dict[View, Exception] = {}
    for view in views_of(caller, prefer_types=stored is None):
        with view.entered():
            weights, loss = _loss_in(view, fn, stored or [], params, arguments)
            graph = try_tracing(differentiate, loss)
        if not isinstance(graph, Exception):
            warn_if_slow(view, failures)
            return view, weights, loss._replace(graph=graph)
        failures[view] = graph
    raise most_telling(failures)


def _loss_in(
    view: View, fn: Function, stored: list[Sharding], params: Params, arguments: Any
) -> tuple[Weights, Loss]:
    def entering(x: Any) -> Any:  # Any argument may be the batch.
        return view.enter(x) if view.splits_batch else unsharded_along(x) if is_traced(x) else x

    flat, count = FlatParams.of(params), len(stored)
    found = iter(shards_in(view.caller, "params", params)[0])
    inputs, names, rebuild = shards_in(view.caller, "arguments", arguments, entering)
    held = [next(found) if is_shard(x) else jnp.asarray(x) for x in flat.leaves] + inputs
    weights = Weights(view, held, [*stored, *(x.sharding for x in inputs)])

    def on_arrays(arrays: list[jax.Array], _: PyTree) -> tuple[Any, PyTree]:
        arrays = weights.typed(arrays)
        return fn(view.group, flat.tree(arrays[:count]), *rebuild(arrays[count:]))

    trainable = [i for i, x in enumerate(flat.leaves) if is_trainable(dtype_of(x))]
    wanted = Wanted(weights.shardings, trainable)
    return weights, Loss(view.group, wanted, weights.held, flat.names + names, on_arrays)


def _rows(caller: Group, arguments: PyTree) -> dict[Shape, Splits] | None:
    """The `rows` for `build`. The batch is taken to be the first argument that holds an array."""
    args, kwargs = arguments
    for argument in (*args, *kwargs.values()):
        leaves = jax.tree.leaves(argument, is_leaf=is_shard)
        if arrays := [x for x in leaves if is_array(x) and x.ndim and not is_shard(x)]:
            shapes, specs = [x.shape for x in arrays], [jax.typeof(x).sharding.spec for x in arrays]
            splits = [data_splits(caller, spec, specs) for spec in specs]
            if not any(splits):
                splits = [
                    () if dim is None else by_rows(caller, dim) for dim in likely_dims(shapes)
                ]
            return {shape: x for shape, x in zip(shapes, splits, strict=True) if x}
    return None


def _require_local(group: Group, loss: jax.Array) -> None:
    """Refuses a loss that is averaged already, since its gradient would be averaged twice."""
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
