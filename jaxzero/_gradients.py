"""From each device's own gradients to its share of the combined ones."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxzero._collectives import at_least_float32, sum_over_replicas, sum_to_shares
from jaxzero._compat import varying_axes
from jaxzero._group import Group
from jaxzero._masters import own_share
from jaxzero._params import Params
from jaxzero._share import fill_padding, is_share
from jaxzero._split import Split

# Gradients by the position of their parameter. Those that the optimizer never reads are absent.
Grads = dict[int, Any]


def check_types(group: Group, params: Params, grads: Grads) -> None:
    """Refuses what `shard_map` has typed as reduced when it must not be, and the reverse."""
    if group.is_checked():
        for i, x in grads.items():
            if not is_share(x):
                _check_type(group, params.names[i].replace("params", "grads", 1), x)


def combined(group: Group, grads: Grads, splits: Mapping[int, Split]) -> Grads:
    """Shares of the gradients, combined across devices as `reduction` says."""
    whole = {i: x for i, x in grads.items() if not is_share(x)}
    if group.context.reduction == "none":
        return taken(group, grads, splits)
    # The gradient of a stage-3 share was summed on its way back through the gather.
    sums = {i: at_least_float32(x.data) for i, x in grads.items() if is_share(x)}
    sums |= across_replicas(group, scattered(group, whole, splits))
    if group.context.reduction == "sum":
        return sums
    return {i: x / group.workers for i, x in sums.items()}


def taken(group: Group, grads: Grads, splits: Mapping[int, Split]) -> Grads:
    """Shares of gradients that are final already."""
    return {i: at_least_float32(own_share(group, x, splits[i])) for i, x in grads.items()}


def scattered(group: Group, grads: Grads, splits: Mapping[int, Split]) -> Grads:
    sums = sum_to_shares(group, list(grads.values()), [splits[i] for i in grads])
    return dict(zip(grads, sums, strict=True))


def across_replicas(group: Group, shares: Grads) -> Grads:
    return dict(zip(shares, sum_over_replicas(group, list(shares.values())), strict=True))


def unless_void(has_weight: jax.Array, grad: jax.Array) -> jax.Array:
    """`grad` without the NaN of a mean over no tokens, which a weight of zero does not cancel.

    The rest stays: a collective in the loss sends other devices' gradients through this one.
    """
    return jnp.where(has_weight | ~jnp.isnan(grad), grad, 0)


def global_norm(group: Group, shares: Grads, splits: Mapping[int, Split]) -> jax.Array:
    split = whole = jnp.zeros(())
    for i, x in shares.items():
        squares = (abs(fill_padding(group, x, splits[i], 0)) ** 2).sum()
        if splits[i].axis is None:
            whole += squares
        else:
            split += squares
    return lax.sqrt(lax.psum(split, group.axes) + whole)


def _check_type(group: Group, name: str, grad: jax.Array) -> None:
    axes = group.context.data_axes
    varying = varying_axes(grad) & set(axes)
    axis = axes[0] if len(axes) == 1 else axes
    if group.context.reduction == "none" and varying:
        raise ValueError(
            f'{name} differs between devices, but reduction="none" says that gradients are final. '
            'Pass reduction="mean" or "sum" to have them combined.'
        )
    if group.context.reduction != "none" and varying != set(axes):
        raise ValueError(
            f"{name} was already reduced over {axis!r}, and nothing tells whether by a sum or a "
            "mean: under shard_map, jax.grad sums the gradient of a replicated input by itself. "
            "To pass each device's own gradient, do both of these:\n"
            f'  1. Differentiate at jax.lax.pcast(params, {axis!r}, to="varying").\n'
            "  2. Leave any pmean or psum out of the differentiated loss, and off the gradients. "
            "Average the loss afterwards to report it.\n"
            "One without the other is wrong by a factor of the number of devices. Only if the "
            "differentiated loss is already the global one (it ends in a pmean) may you instead "
            'change nothing and pass reduction="none" to jaxzero.zero.'
        )
