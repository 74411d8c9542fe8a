"""From each device's own gradients to its share of the combined ones."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxzero._comm.collectives import at_least_float32, sum_over_replicas, sum_to_shares
from jaxzero._core.compat import own_term, unreduced_axes, varying_axes
from jaxzero._core.group import Group
from jaxzero._core.placement import run_mapped
from jaxzero._core.shard import Share, fill_padding, is_share
from jaxzero._core.sharding import Split
from jaxzero._core.trees import Params
from jaxzero._optimizer.masters import own_share

# Gradients by the position of their parameter. Those that the optimizer never reads are absent.
Grads = dict[int, Any]


def is_statistic(name: str) -> bool:
    """Whether this is a scale or an amax history of Flax's fp8 layers.

    Their "gradient" is their next value, and of several devices' values the largest is right.
    """
    return "_overwrite_with_gradient" in name


def checked(group: Group, params: Params, grads: Grads) -> Grads:
    """Refuses what `shard_map` has typed as reduced when it must not be, and the reverse.

    A gradient that is typed as unreduced becomes this device's own, or else is summed.
    """
    own = dict(grads)
    for i, x in grads.items():
        name = params.names[i].replace("params", "grads", 1)
        if is_share(x) and is_statistic(name):
            raise ValueError(fp8_refusal(name))
        summed_later = group.context.reduction == "none" and not is_share(x) and unreduced_axes(x)
        if not (is_share(x) or summed_later) and group.is_checked():
            own[i] = own_term(x)
            _check_type(group, name, own[i])
    return own


def fp8_refusal(name: str) -> str:
    return (
        f"{name} is a statistic of a Flax fp8 layer, which is overwritten with its gradient and "
        "must not be summed or averaged. Write the step under plain jit at stage 1 or 2, with "
        "jax.grad and then tx.update or TrainState.apply_gradients."
    )


def combined(group: Group, params: Params, grads: Grads, splits: Mapping[int, Split]) -> Grads:
    """Shares of the gradients, combined across devices as `reduction` says."""
    axes, whole = group.context.data_axes, {i: x for i, x in grads.items() if not is_share(x)}
    if group.context.reduction == "none":
        pending = {i: x for i, x in whole.items() if unreduced_axes(x)}
        terms = {i: own_term(x) for i, x in pending.items() if unreduced_axes(x) == set(axes)}
        partly = {
            i: lax.psum(x, tuple(sorted(unreduced_axes(x))))
            for i, x in pending.items()
            if i not in terms
        }
        final = {i: x for i, x in grads.items() if i not in terms} | partly
        return taken(group, final, splits) | summed(group, terms, splits)
    largest = {i: lax.pmax(x, axes) for i, x in whole.items() if is_statistic(params.names[i])}
    # The gradient of a stage-3 share was summed on its way back through the gather.
    sums = {i: at_least_float32(x.data) for i, x in grads.items() if is_share(x)}
    sums |= summed(group, {i: x for i, x in whole.items() if i not in largest}, splits)
    if group.context.reduction == "mean":
        sums = {i: x / group.workers for i, x in sums.items()}
    return sums | taken(group, largest, splits)


def as_shares(group: Group, grads: list[Any], splits: list[Split]) -> list[Any]:
    """Global gradients, with a share in place of each one that can be had for less than the whole.

    Asking for no more than a share lets the compiler reduce no more than that. What is typed as
    unreduced over the data axes is reduced here, in buckets.
    """
    axes, grads = frozenset(group.context.data_axes), list(grads)
    whole = [i for i, x in enumerate(grads) if x is not None and not is_share(x)]
    pending = [i for i in whole if unreduced_axes(grads[i]) == axes]

    def reduce(group: Group, terms: list[Any]) -> list[Share]:
        sums = summed(group, dict(zip(pending, terms, strict=True)), dict(enumerate(splits)))
        return [Share.of(sums[i], splits[i]) for i in pending]

    if pending:
        specs = [P(unreduced=axes)] * len(pending)
        shares = run_mapped(group, reduce, [grads[i] for i in pending], specs)
        for i, share in zip(pending, shares, strict=True):
            grads[i] = share
    for i in whole:
        if not is_share(grads[i]) and not splits[i].is_padded:
            grads[i] = Share.of(grads[i], splits[i])
    return grads


def summed(group: Group, grads: Grads, splits: Mapping[int, Split]) -> Grads:
    return across_replicas(group, scattered(group, grads, splits))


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
    dtype = widest_float(shares.values())
    split = whole = jnp.zeros((), dtype)
    for i, x in shares.items():
        squares = (abs(fill_padding(group, x, splits[i], 0)) ** 2).sum().astype(dtype)
        if splits[i].axis is None:
            whole += squares
        else:
            split += squares
    return lax.sqrt(lax.psum(split, group.axes) + whole)


def widest_float(arrays: Iterable[Any]) -> Any:
    """Float32, or float64 if any of `arrays` has that precision."""
    wide = any(x.dtype in (jnp.float64, jnp.complex128) for x in arrays)
    return jnp.float64 if wide else jnp.float32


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
