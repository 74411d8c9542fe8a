"""From a loss function and one device's batch to its share of the whole batch's gradient."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal
from jax.tree_util import keystr

from jaxzero._comm.collectives import all_reduce, at_least_float32
from jaxzero._core.compat import open_jaxpr
from jaxzero._core.group import Group
from jaxzero._core.placement import unsplit
from jaxzero._core.shard import is_share
from jaxzero._core.sharding import is_key
from jaxzero._core.trees import Params, is_trainable
from jaxzero._model import gather as _stage3
from jaxzero._model import in_place as _in_place
from jaxzero._model import probe as _probe
from jaxzero._optimizer import gradients as _gradients
from jaxzero._optimizer.fusion import stack
from jaxzero._optimizer.gradients import Grads
from jaxzero._optimizer.state import Layout


@dataclasses.dataclass(frozen=True)
class Objective:
    """`loss_fn(params, microbatch, key)` returns `(loss, aux)`. The key may be `None`."""

    loss_fn: Callable[..., tuple[jax.Array, Any]]
    weight_fn: Callable[[Any], Any] | None
    microbatches: int


def accumulate(
    group: Group,
    objective: Objective,
    params: Params,
    layout: Layout,
    wanted: list[int],
    scale: Any,
    batch: Any,
    key: jax.Array | None,
) -> tuple[Grads, jax.Array, Any]:
    """Shares of the gradient of `scale * loss` for the `wanted` parameters, the loss, and `aux`."""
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
    variables = functools.partial(_variables, params, wanted)
    totals = {}
    if group.context.stage == 3:
        _probe.check_loss(group, objective.loss_fn, params, first[0], first[2])
        totals = _in_place.totals_for(loss_on(*first), variables()) if count > 1 else {}
    backward = jax.jit(
        lambda *piece: _in_place.gradients(loss_on(*piece), variables(), totals), inline=True
    )
    traced = backward.trace(*first)
    order = _order_of_arrival(traced.jaxpr, sorted(traced.out_info[0]))

    def contribution(microbatch: Any, weight: Any, key: Any) -> Any:
        local, results = backward(microbatch, weight, key)
        grads = layout.stacks.fold({i: unsplit(local[i]) for i in order}, stack)
        if weight is not None and group.context.stage < 3:
            grads = {i: _gradients.unless_void(weight != 0, g) for i, g in grads.items()}
        if group.context.stage == 2:
            grads = _gradients.scattered(group, grads, layout.splits)
        return grads, jax.tree.map_with_path(lambda path, x: _term(path, x, weight), results)

    grads, results = _summed(contribution, inputs, first, count)
    grads |= {i: unsplit(jax.freeze(total)) for i, total in totals.items()}
    if group.context.stage == 1:
        grads = _gradients.scattered(
            group, {i: grads[i] for i in order if i in grads}, layout.splits
        )
    if group.context.stage < 3:  # At stage 3, the gather's transpose has done this too.
        grads = _gradients.across_replicas(group, grads)

    terms, treedef = jax.tree.flatten(results)
    sums = jax.tree.unflatten(treedef, all_reduce(group, terms, axes))
    loss, aux = jax.tree.map(
        lambda x, like: (x / pieces).astype(like.dtype) if is_trainable(x.dtype) else x,
        sums,
        traced.out_info[1],
    )
    if group.context.reduction == "sum":
        grads = {i: _times(g, total_weight / pieces) for i, g in grads.items()}
        return grads, _times(loss, total_weight), aux
    return {i: g / pieces for i, g in grads.items()}, loss, aux


def _weights(group: Group, objective: Objective, batch: Any) -> tuple[jax.Array | None, Any]:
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


def _variables(params: Params, wanted: list[int]) -> Grads:
    """What to differentiate at. Made outside the loop over microbatches, casts would be kept."""
    # A share's gradient is a sum over devices, which a 16-bit variable would round.
    chosen = ((i, params.leaves[i]) for i in wanted)
    return {i: at_least_float32(x.data) if is_share(x) else x for i, x in chosen}


def _scaled_loss(
    objective: Objective, params: Params, scale: Any, microbatch: Any, weight: Any, key: Any
) -> Callable[[Grads], Any]:
    """What is differentiated, as a function of the parameters that need a gradient."""

    def scaled_loss(variables: Grads) -> tuple[jax.Array, Any]:
        leaves = list(params.leaves)
        for i, x in variables.items():
            leaves[i] = _stage3.viewed(leaves[i], x, weight) if is_share(leaves[i]) else x
        loss, aux = objective.loss_fn(params.tree(leaves), microbatch, key)
        return _times(_times(loss, scale), 1 if weight is None else weight), (loss, aux)

    return scaled_loss


def _order_of_arrival(backward: Any, wanted: list[int]) -> list[int]:
    """`wanted`, in the order in which the backward pass finishes their gradients."""
    jaxpr, _ = open_jaxpr(backward)
    made_at = {var: when for when, eqn in enumerate(jaxpr.eqns) for var in eqn.outvars}
    times = [-1 if isinstance(var, Literal) else made_at.get(var, -1) for var in jaxpr.outvars]
    return [i for _, i in sorted(zip(times, wanted, strict=False))]


def _term(path: Any, x: jax.Array, weight: Any) -> jax.Array:
    """What one microbatch adds to the sum of its loss or of a leaf of its `aux`."""
    if is_key(x.dtype):
        raise TypeError(
            f"aux{keystr(path[1:])} is a random key, which can be neither averaged nor summed. "
            "Leave it out, and pass a new key to each step."
        )
    if not is_trainable(x.dtype):
        return x.astype(jnp.int32) if x.dtype.itemsize < 4 else x
    x = at_least_float32(unsplit(x))
    return x if weight is None else jnp.where(weight == 0, 0, _times(x, weight))


def _summed(fn: Callable[..., Any], inputs: Any, first: Any, count: int) -> Any:
    """The sum of `fn` over the microbatches, in at least float32."""
    if count == 1:
        return fn(*first)
    fn = jax.jit(fn, inline=True)  # So that it is traced once.

    def add(total: Any, piece: Any) -> tuple[Any, None]:
        return jax.tree.map(lambda a, b: a + b.astype(a.dtype), total, fn(*piece)), None

    shapes = jax.eval_shape(fn, *first)
    zeros = jax.tree.map(lambda x: at_least_float32(jnp.zeros(x.shape, x.dtype)), shapes)
    return lax.scan(add, zeros, inputs)[0]
