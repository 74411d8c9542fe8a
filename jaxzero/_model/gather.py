"""Stage 3: parameters that are kept as shares, and gathered where the model uses them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxzero._comm import collectives as _collectives
from jaxzero._core.compat import after, vary
from jaxzero._core.context import DistContext
from jaxzero._core.group import Group, locate
from jaxzero._core.placement import onto_mesh, run_mapped, to_share
from jaxzero._core.shard import Share, is_share, share_node
from jaxzero._core.sharding import Split, Splitter, best_split
from jaxzero._core.trees import Params, is_array, require_params
from jaxzero._optimizer.gradients import unless_void


@share_node
class _Tapped(Share):
    """A share whose gradient goes to `view`, a float32 copy that the forward pass never reads.

    Where there is a `gate` that is false, this device adds no NaN to that gradient.
    The gate has the axes that come before the split one, so it is sliced along with the data.
    """

    view: Any = None
    gate: Any = None


@share_node
class Probe(Share):
    """A share whose gather makes zeros, so that any other use of it stands out."""


@jax.custom_jvp
def _touch(data: jax.Array) -> jax.Array:
    """Marks where a probe is gathered."""
    return lax.stop_gradient(data)


@_touch.defjvp
def _refuse_tangent(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "loss_fn itself differentiates with respect to a stage-3 share, whose gradient is a sum "
        "over devices. Call tx.gather first, and differentiate at the whole arrays."
    )


def viewed(share: Share, view: jax.Array, weight: jax.Array | None) -> Share:
    """`share` with its gradient sent to `view`, less this device's NaN if `weight` is zero."""
    gate = None if weight is None else jnp.broadcast_to(weight != 0, view.shape[: share.axis])
    return _Tapped(share.data, share.axis, share.length, share.n, share.dtype, view, gate)


def splits_for(n: int, params: Params, stacked: Any) -> list[Split]:
    """The split of each parameter, where `stacked` marks those whose first axis must stay whole."""
    tree = params.tree(params.leaves)
    # An Equinox module is callable, and may yet be the mask itself.
    if callable(stacked) and not all(isinstance(x, bool) for x in jax.tree.leaves(stacked)):
        stacked = stacked(tree)
    try:
        marks = jax.tree.leaves(jax.tree.broadcast(False if stacked is None else stacked, tree))
    except ValueError as error:
        raise ValueError(
            "stacked does not match params. Pass a tree of booleans with the structure of params "
            "or of its upper levels, or a function from params to such a tree."
        ) from error
    pairs = list(zip(params.leaves, marks, strict=True))
    splitter = Splitter(n, (best_split(x.shape, n, first_axis=1) for x, mark in pairs if mark))
    return [splitter(x.shape, x.dtype) for x in params.leaves]


def shard_params(context: DistContext, params: Any, stacked: Any) -> Any:
    require_params(params)
    group, flat = locate(context), Params.of(params)
    if context.stage < 3:
        return onto_mesh(group, params)
    if any(map(is_share, flat.leaves)):
        raise ValueError("params already holds shares. Call tx.shard_params once, on whole arrays.")
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in flat.leaves):
        return jax.eval_shape(functools.partial(shard_params, context, stacked=stacked), params)
    flat = flat.holding(x if is_array(x) else jnp.asarray(x) for x in flat.leaves)
    splits = splits_for(group.n, flat, stacked)
    return flat.tree(
        to_share(group, x, split) for x, split in zip(flat.leaves, splits, strict=True)
    )


def abstract_shares(group: Group, params: Params) -> Params:
    """The shapes of `params` as this stage keeps them, whether they come whole or as shares."""

    def kept(x: Any) -> Any:
        if group.context.stage < 3:
            return jax.ShapeDtypeStruct(np.shape(x), _dtype(x))
        if is_share(x):
            return x
        split = Splitter(group.n)(np.shape(x), _dtype(x))
        return Share.of(jax.ShapeDtypeStruct(split.padded_shape, _dtype(x)), split)

    return params.holding(map(kept, params.leaves))


def _dtype(x: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(x.dtype) if is_array(x) else jnp.result_type(x)


def gather(context: DistContext, tree: Any, activations: list[Any]) -> tuple[Any, list[Any]]:
    """`tree` made whole no sooner than `activations` exist, and those, to be used from here on."""
    flat = Params.of(tree)
    shares = {name: x for name, x in zip(flat.names, flat.leaves, strict=True) if is_share(x)}
    if not shares:
        return tree, activations
    group = locate(context)
    for name, share in shares.items():
        share.check_held_by(group, name)
    if any(isinstance(share, Probe) for share in shares.values()):
        jax.tree.map(_touch, shares)
        wholes = [jnp.zeros(share.shape, _gathered_dtype(share)) for share in shares.values()]
    else:
        wholes, activations = _gather(group, list(shares.values()), activations)
    found = iter(wholes)
    return flat.tree(next(found) if is_share(x) else x for x in flat.leaves), activations


def _gathered_dtype(share: Share) -> Any:
    """A float32 view of a narrow share is cast back. Any other cast stands."""
    is_view = share.data.dtype == jnp.float32 and _collectives.is_narrow(share.dtype)
    return share.dtype if is_view else share.data.dtype


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _gather(caller: Group, shares: list[Share], activations: list[Any]) -> tuple[Any, Any]:
    splits, dtypes = [x.split for x in shares], [_gathered_dtype(x) for x in shares]
    views = [getattr(x, "view", x.data) for x in shares]
    view_dtypes = [view.dtype for view in views]

    def collect(group: Group, datas: list[Any]) -> list[jax.Array]:
        wholes = _collectives.gather(group, datas, splits, to="varying")
        return [vary(x, group.context.data_axes) for x in wholes]

    @jax.custom_vjp
    def gathered(views: Any, datas: Any, gates: Any, activations: Any) -> tuple[Any, Any]:
        datas = [x.astype(dtype) for x, dtype in zip(datas, dtypes, strict=True)]
        if activations:  # Or XLA would gather every layer at the start.
            datas, activations = after(datas, activations, caller.platform)
        if caller.mapped:
            return collect(caller, datas), activations
        specs = [caller.sharding(split.axis).spec for split in splits]
        return run_mapped(caller, collect, datas, specs), activations

    def forward(views: Any, datas: Any, gates: Any, activations: Any) -> tuple[Any, Any]:
        plain = jax.tree.map(lambda x: x.value, (views, datas, gates, activations))
        # JAX keeps one structure for the residuals of every trace, so only their shapes may differ.
        marks = [jnp.zeros((0, int(x.perturbed))) for x in views]
        return gathered(*plain), (plain[2], marks)

    def backward(residuals: Any, cotangents: Any) -> tuple[Any, None, None, Any]:
        gates, marks = residuals
        wholes, passed = jax.tree.map(
            lambda x: None if isinstance(x, SymbolicZero) else x, cotangents
        )
        live = [
            i for i in reversed(range(len(marks))) if marks[i].shape[1] and wholes[i] is not None
        ]
        terms = [_through(gates[i], wholes[i]) for i in live]
        scattered = _scatter(caller, terms, [splits[i] for i in live])
        sums = dict(zip(live, scattered, strict=True))
        # Or it would reduce every gradient at the end. With checking, this would change types.
        if jax.tree.leaves(passed) and not caller.is_checked():
            passed, sums = after(passed, sums, caller.platform)
        grads = [sums[i].astype(d) if i in sums else None for i, d in enumerate(view_dtypes)]
        return grads, None, None, passed

    gathered.defvjp(forward, backward, symbolic_zeros=True)
    if caller.mapped:
        activations = [vary(x, caller.context.data_axes) for x in activations]
    gates = [getattr(x, "gate", None) for x in shares]
    return gathered(views, [lax.stop_gradient(x.data) for x in shares], gates, activations)


def _through(gate: jax.Array | None, x: jax.Array) -> jax.Array:
    return x if gate is None else unless_void(gate.any(), x)


def _scatter(group: Group, cotangents: Sequence[jax.Array], splits: list[Split]) -> list[jax.Array]:
    if not group.mapped:  # They are global, so the compiler does the sum.
        return [to_share(group, x, split).data for x, split in zip(cotangents, splits, strict=True)]
    return _collectives.sum_over_replicas(
        group, _collectives.sum_to_shares(group, cotangents, splits)
    )


def layer(context: DistContext, fn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fn)
    def call(params: Any, *args: Any, **kwargs: Any) -> Any:
        leaves, treedef = jax.tree.flatten((args, kwargs))
        # Anything that is not an array, such as `train=True`, stays the Python value that it is.
        arrays = [x for x in leaves if isinstance(x, jax.Array)]

        @jax.checkpoint
        def gather_and_call(params: Any, arrays: list[Any]) -> Any:
            params, arrays = gather(context, params, arrays)
            tied = iter(arrays)
            given = (next(tied) if isinstance(x, jax.Array) else x for x in leaves)
            args, kwargs = jax.tree.unflatten(treedef, given)
            return fn(params, *args, **kwargs)

        return gather_and_call(params, arrays)

    return call
