"""`tx.gather` and `tx.layer`: stage-3 parameters, gathered where the model uses them.

A gather is a `custom_vjp` whose backward pass is the bucketed reduce-scatter. `layer` puts the
gather and the call under one `jax.checkpoint`, so that the gathered weights are not kept for the
backward pass. For two layers, a device then does this:

    forward     gather w1, x1 = f(w1, x0), drop w1;  gather w2, x2 = f(w2, x1), drop w2
    backward    gather w2, dx1 and dw2, reduce-scatter dw2;  gather w1, dx0 and dw1, scatter dw1

Nothing in the data flow says so, however. The gather of w2 depends on w2's shard alone, and nothing
waits for the reduce-scatter of dw2, so XLA would gather every layer first and reduce them all last.
The gather therefore passes the layer's activations through a barrier: w2 is not gathered before x1
exists, and dx1 is not handed on before dw2 is reduced.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxzero import _comm as comm
from jaxzero._comm.backends import backend_of
from jaxzero._core.compat import vary
from jaxzero._core.context import DistContext
from jaxzero._core.dtypes import is_narrow
from jaxzero._core.group import Group, locate
from jaxzero._core.mapping import run_mapped
from jaxzero._core.placement import distribute
from jaxzero._core.shard import Shard, is_shard, shard_node
from jaxzero._core.sharding import Sharding
from jaxzero._core.trees import FlatParams
from jaxzero._core.types import DType, Leaves, Params
from jaxzero._optimizer.gradients import unless_weightless
from jaxzero._optimizer.state import specs_of


@shard_node
class _Tapped(Shard):
    """A shard whose gradient goes to `view`, a float32 copy that the forward pass never reads.

    Where there is a `gate` that is false, this device adds no NaN to that gradient.
    The gate has the dimensions in front of ZeRO's split, so it is sliced along with the data.
    """

    view: Any = None
    gate: Any = None


@shard_node
class Probe(Shard):
    """A shard whose gather makes zeros, so that any other use of it stands out."""


@jax.custom_jvp
def _touch(data: jax.Array) -> jax.Array:
    """Marks where a probe is gathered."""
    return lax.stop_gradient(data)


@_touch.defjvp
def _refuse_tangent(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "loss_fn itself differentiates with respect to a stage-3 shard, whose gradient is a sum "
        "over devices. Call tx.gather first, and differentiate at the gathered arrays."
    )


def viewed(shard: Shard, view: jax.Array, weight: jax.Array | None) -> Shard:
    """`shard` with its gradient sent to `view`, less this device's NaN if `weight` is zero."""
    zero = shard.sharding.zero
    gate = (
        None if weight is None else jnp.broadcast_to(weight != 0, view.shape[: zero and zero.dim])
    )
    return _Tapped(shard.data, shard.splits, shard.lengths, shard.dtype, shard.hint, view, gate)


def gather(context: DistContext, tree: Params, activations: list[Any]) -> tuple[Params, list[Any]]:
    """`tree` gathered no sooner than `activations` exist, and those, to be used from here on."""
    flat = FlatParams.of(tree)
    shards = {i: x for i, x in enumerate(flat.leaves) if is_shard(x)}
    if not shards:
        return tree, activations
    group = locate(context)
    for i, shard in shards.items():
        shard.check_held_by(group, flat.names[i])
    if any(isinstance(shard, Probe) for shard in shards.values()):
        jax.tree.map(_touch, shards)
        blocks = {i: _zeros_as_gathered(group, shard) for i, shard in shards.items()}
    else:
        arrays, activations = _gather(group, list(shards.values()), activations)
        blocks = dict(zip(shards, arrays, strict=True))
    return flat.tree(blocks.get(i, x) for i, x in enumerate(flat.leaves)), activations


def _zeros_as_gathered(group: Group, shard: Shard) -> jax.Array:
    model, data = shard.sharding.model, jax.typeof(shard.data)
    return jnp.zeros(group.local_shape(model), _gathered_dtype(shard), out_sharding=data.sharding)


def _gathered_dtype(shard: Shard) -> DType:
    """A float32 view of a narrow shard is cast back. Any other cast stands."""
    is_view = shard.data.dtype == jnp.float32 and is_narrow(shard.dtype)
    return shard.dtype if is_view else shard.data.dtype


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _gather(caller: Group, shards: list[Shard], activations: list[Any]) -> tuple[Any, Any]:
    shardings = {i: caller.resolve(x.sharding) for i, x in enumerate(shards)}
    dtypes = [_gathered_dtype(x) for x in shards]
    views = [getattr(x, "view", x.data) for x in shards]
    view_dtypes = [view.dtype for view in views]
    after = backend_of(caller).after

    @jax.custom_vjp
    def gathered(views: Any, datas: Any, gates: Any, activations: Any) -> tuple[Any, Any]:
        datas = [x.astype(dtype) for x, dtype in zip(datas, dtypes, strict=True)]
        if activations:  # Without this barrier, XLA gathers every layer at the start.
            datas, activations = after(datas, activations)
        return list(_all_gather(caller, dict(enumerate(datas)), shardings).values()), activations

    def forward(views: Any, datas: Any, gates: Any, activations: Any) -> tuple[Any, Any]:
        plain = jax.tree.map(lambda x: x.value, (views, datas, gates, activations))
        # JAX keeps one structure for the residuals of every trace, so only their shapes may differ.
        marks = [jnp.zeros((0, int(x.perturbed))) for x in views]
        return gathered(*plain), (plain[2], marks)

    def backward(residuals: Any, cotangents: Any) -> tuple[Any, None, None, Any]:
        gates, marks = residuals
        blocks, passed = jax.tree.map(
            lambda x: None if isinstance(x, SymbolicZero) else x, cotangents
        )
        live = (i for i in reversed(shardings) if marks[i].shape[1] and blocks[i] is not None)
        sums = _reduce_scatter(caller, {i: _gated(gates[i], blocks[i]) for i in live}, shardings)
        # Without this barrier, XLA defers every reduce-scatter to the end of the backward pass.
        # In a checked shard_map it would change the values' types.
        if jax.tree.leaves(passed) and not caller.is_checked():
            passed, sums = after(passed, sums)
        grads = [sums[i].astype(d) if i in sums else None for i, d in enumerate(view_dtypes)]
        return grads, None, None, passed

    gathered.defvjp(forward, backward, symbolic_zeros=True)
    if caller.mapped:
        activations = [vary(x, caller.context.data_axes) for x in activations]
    gates = [getattr(x, "gate", None) for x in shards]
    return gathered(views, [lax.stop_gradient(x.data) for x in shards], gates, activations)


def _gated(gate: jax.Array | None, x: jax.Array) -> jax.Array:
    return x if gate is None else unless_weightless(gate.any(), x)


def _all_gather(caller: Group, shards: Leaves, shardings: dict[int, Sharding]) -> Leaves:
    def on_device(shards: Leaves) -> Leaves:
        blocks = comm.gather(caller.per_device(), shards, shardings, for_model=True)
        return {i: vary(x, caller.context.data_axes) for i, x in blocks.items()}

    out_specs = {i: sharding.model.spec for i, sharding in shardings.items()}
    return run_mapped(caller, on_device, (shards,), (specs_of(shardings),), out_specs)


def _reduce_scatter(caller: Group, blocks: Leaves, shardings: dict[int, Sharding]) -> Leaves:
    if not caller.mapped:  # They are global, so the compiler does the sum.
        return {i: distribute(caller, x, shardings[i]) for i, x in blocks.items()}
    group, order = caller.per_device(), list(blocks)

    def on_device(blocks: Leaves) -> Leaves:
        shards = comm.scatter_grads(group, {i: blocks[i] for i in order}, shardings)
        return comm.sum_replicas(group, shards, shardings)

    in_specs = {i: shardings[i].model.spec for i in blocks}
    return run_mapped(
        caller, on_device, (blocks,), (in_specs,), {i: shardings[i].spec for i in blocks}
    )


def layer(context: DistContext, fn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fn)
    def call(params: Params, *args: Any, **kwargs: Any) -> Any:
        leaves, treedef = jax.tree.flatten((args, kwargs))
        # Anything that is not an array, such as `train=True`, stays the Python value that it is.
        arrays = [x for x in leaves if isinstance(x, jax.Array)]

        @jax.checkpoint
        def gather_and_call(params: Params, arrays: list[Any]) -> Any:
            params, arrays = gather(context, params, arrays)
            tied = iter(arrays)
            given = (next(tied) if isinstance(x, jax.Array) else x for x in leaves)
            args, kwargs = jax.tree.unflatten(treedef, given)
            return fn(params, *args, **kwargs)

        return gather_and_call(params, arrays)

    return call
