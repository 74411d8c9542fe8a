"""From a loss function and one device's batch to its shards of the whole batch's gradient."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal
from jax.tree_util import keystr

from jaxzero import _comm as comm
from jaxzero._core.compat import open_jaxpr
from jaxzero._core.dtypes import at_least_float32, is_key, is_trainable
from jaxzero._core.group import Group
from jaxzero._core.mapping import run_mapped, unsharded_along
from jaxzero._core.shard import is_shard
from jaxzero._core.trees import FlatParams
from jaxzero._core.types import Batch, KeyPath, Leaves, PyTree
from jaxzero._model import in_place, probe
from jaxzero._model.gather import viewed
from jaxzero._optimizer.gradients import unless_weightless
from jaxzero._optimizer.layout import Layout


@dataclasses.dataclass(frozen=True)
class Objective:
    """`loss_fn(params, microbatch, key)` returns `(loss, aux)`. The key may be `None`."""

    loss_fn: Callable[..., tuple[jax.Array, PyTree]]
    weight_fn: Callable[[Batch], Any] | None
    microbatches: int


def accumulate(
    group: Group,
    objective: Objective,
    params: FlatParams,
    layout: Layout,
    needed: list[int],
    scale: Any,
    batch: Batch,
    key: jax.Array | None,
) -> tuple[Leaves, jax.Array, PyTree]:
    """Fused shards of the `needed` gradients of `scale * loss`, the loss itself, and `aux`."""
    axes, count = group.context.data_axes, objective.microbatches
    pieces = count * group.workers
    batch = jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), batch)
    weights, total_weight = _weights(group, objective, batch)
    keys = None
    if key is not None:
        device_key = jax.random.fold_in(key, lax.axis_index(axes))
        keys = jax.vmap(lambda i: jax.random.fold_in(device_key, i))(jnp.arange(count))
    inputs = (batch, weights, keys)
    first = jax.tree.map(lambda x: x[0], inputs)

    loss_on = functools.partial(_scaled_loss, objective, params, scale)
    variables = functools.partial(_variables, params, needed)
    stage, totals = group.stage, {}
    if stage.shards_params:
        probe.check_loss(group, objective.loss_fn, params, first[0], first[2])
        totals = in_place.totals_for(loss_on(*first), variables()) if count > 1 else {}
    backward = jax.jit(
        lambda *piece: in_place.gradients(loss_on(*piece), variables(), totals), inline=True
    )
    traced = backward.trace(*first)
    order = _order_of_arrival(traced.jaxpr, sorted(traced.out_info[0]))

    def contribution(microbatch: Batch, weight: Any, key: Any) -> tuple[Leaves, PyTree]:
        grads, results = backward(microbatch, weight, key)
        if not stage.shards_params:  # Otherwise the gather's transpose has done all of this.
            if weight is not None:
                grads = {i: unless_weightless(weight != 0, x) for i, x in grads.items()}
            grads = _scatter(group, layout, grads, order) if stage.shards_grads else grads
        return grads, jax.tree.map_with_path(lambda path, x: _term(path, x, weight), results)

    grads, results = _summed(contribution, inputs, first, count)
    grads |= {i: jax.freeze(total) for i, total in totals.items()}
    if not stage.shards_params:
        grads = grads if stage.shards_grads else _scatter(group, layout, grads, order)
        grads = _sum_replicas(group, layout, grads)

    terms, treedef = jax.tree.flatten(results)
    sums = jax.tree.unflatten(
        treedef, comm.all_reduce(group, dict(enumerate(terms)), axes).values()
    )
    loss, aux = jax.tree.map(
        lambda x, like: (x / pieces).astype(like.dtype) if is_trainable(x.dtype) else x,
        sums,
        traced.out_info[1],
    )
    if group.context.reduction == "sum":
        grads = {i: _times(g, total_weight / pieces) for i, g in grads.items()}
        return grads, _times(loss, total_weight), aux
    return {i: g / pieces for i, g in grads.items()}, loss, aux


def _scatter(group: Group, layout: Layout, blocks: Leaves, order: list[int]) -> Leaves:
    """Fused shards of the sums over the shard axes. Buckets fill in the given `order`."""

    def on_device(blocks: Leaves) -> Leaves:
        fused = layout.fusion.fuse({i: blocks[i] for i in order})
        return comm.scatter_grads(group.per_device(), fused, layout.shardings)

    in_specs = {i: layout.model[i].spec for i in blocks}
    out_specs = {i: layout.shardings[i].spec for i in layout.fusion.fuse(blocks, len)}
    return run_mapped(group, on_device, (blocks,), (in_specs,), out_specs)


def _sum_replicas(group: Group, layout: Layout, shards: Leaves) -> Leaves:
    if not group.context.replica_axes:
        return shards
    on_device = functools.partial(comm.sum_replicas, group.per_device(), shardings=layout.shardings)
    specs = {i: layout.shardings[i].spec for i in shards}
    return run_mapped(group, on_device, (shards,), (specs,), specs)


def _weights(group: Group, objective: Objective, batch: Batch) -> tuple[jax.Array | None, Any]:
    """Each microbatch's weight over the mean, which leaves float16 its range; and their sum."""
    pieces = objective.microbatches * group.workers
    if objective.weight_fn is None:
        return None, pieces
    weights = lax.map(objective.weight_fn, batch)
    if getattr(weights, "ndim", None) != 1:
        raise ValueError(
            "weight_fn must return one number for a microbatch, such as mask.sum(), and not an "
            "array or a tree."
        )
    weights = weights.astype(jnp.result_type(float))  # Float64 where that is enabled.
    total = lax.psum(weights.sum(), group.context.data_axes)
    return jnp.where(total == 0, 0, weights * pieces / total), total


def _times(x: jax.Array, factor: Any) -> jax.Array:
    """The product in the dtype of `x`, whatever JAX's rules of promotion are set to."""
    return x * jnp.asarray(factor, x.dtype)


def _variables(params: FlatParams, needed: list[int]) -> Leaves:
    """What to differentiate at. Made outside the loop over microbatches, casts would be kept."""
    # A shard's gradient is a sum over devices, which a 16-bit variable would round.
    chosen = ((i, params.leaves[i]) for i in needed)
    return {i: at_least_float32(x.data) if is_shard(x) else x for i, x in chosen}


def _scaled_loss(
    objective: Objective, params: FlatParams, scale: Any, microbatch: Batch, weight: Any, key: Any
) -> Callable[[Leaves], Any]:
    """What is differentiated, as a function of the parameters that need a gradient."""

    def scaled_loss(variables: Leaves) -> tuple[jax.Array, Any]:
        leaves = list(params.leaves)
        for i, x in variables.items():
            leaves[i] = viewed(leaves[i], x, weight) if is_shard(leaves[i]) else x
        loss, aux = objective.loss_fn(params.tree(leaves), microbatch, key)
        return _times(_times(loss, scale), 1 if weight is None else weight), (loss, aux)

    return scaled_loss


def _order_of_arrival(backward: Any, needed: list[int]) -> list[int]:
    """`needed`, in the order in which the backward pass finishes their gradients."""
    jaxpr, _ = open_jaxpr(backward)
    made_at = {var: when for when, eqn in enumerate(jaxpr.eqns) for var in eqn.outvars}
    times = [-1 if isinstance(var, Literal) else made_at.get(var, -1) for var in jaxpr.outvars]
    return [i for _, i in sorted(zip(times, needed, strict=False))]


def _term(path: KeyPath, x: jax.Array, weight: Any) -> jax.Array:
    """What one microbatch adds to the sum of its loss or of a leaf of its `aux`."""
    if is_key(x.dtype):
        raise TypeError(
            f"aux{keystr(path[1:])} is a random key, which can be neither averaged nor summed. "
            "Leave it out, and pass a new key to each step."
        )
    if not is_trainable(x.dtype):
        return x.astype(jnp.int32) if x.dtype.itemsize < 4 else x
    x = at_least_float32(unsharded_along(x))
    return x if weight is None else jnp.where(weight == 0, 0, _times(x, weight))


def _summed(fn: Callable[..., Any], inputs: Any, first: Any, count: int) -> Any:
    """The sum of `fn` over the microbatches, in at least float32."""
    if count == 1:
        return fn(*first)
    fn = jax.jit(fn, inline=True)  # So that it is traced once.

    def add(total: Any, piece: Any) -> tuple[Any, None]:
        return jax.tree.map(lambda a, b: a + b.astype(a.dtype), total, fn(*piece)), None

    shapes = jax.eval_shape(fn, *first)
    zeros = jax.tree.map(lambda x: at_least_float32(jnp.zeros_like(x)), shapes)
    return lax.scan(add, zeros, inputs)[0]
