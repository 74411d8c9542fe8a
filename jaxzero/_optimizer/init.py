"""Making a state that is sharded from the start."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import keystr

from jaxzero._core.context import DistContext
from jaxzero._core.group import Group, locate
from jaxzero._core.placement import per_device
from jaxzero._core.shard import is_share
from jaxzero._core.trees import Params
from jaxzero._optimizer import loss_scale as _loss_scale
from jaxzero._optimizer.analysis import Optimizer, lay_out
from jaxzero._optimizer.fusion import stack
from jaxzero._optimizer.masters import cast, own_share, refreshed
from jaxzero._optimizer.state import ZeroState


def init(
    optimizer: Optimizer, context: DistContext, params: Any, given: dict[str, Any]
) -> ZeroState:
    """A state for `params`. What is `given` are keyword arguments of `_init`."""
    flat = Params.of(params)

    def on_device(group: Group, leaves: list[Any], given: dict[str, Any]) -> ZeroState:
        return _init(optimizer, group, flat.holding(leaves), **given)

    return per_device(locate(context), on_device, flat.leaves, given)


def _init(
    optimizer: Optimizer,
    group: Group,
    params: Params,
    masters: list[Any] | None = None,
    inner_state: Any = None,
    loss_scale: Any = None,
    extra: dict[str, Any] | None = None,
) -> ZeroState:
    dtypes = masters and [jnp.float32 if x is None else x.dtype for x in masters]
    layout, traced = lay_out(optimizer, group, params, extra, dtypes)
    weights = []
    for i, (param, slot) in enumerate(zip(params.leaves, layout.slots, strict=True)):
        share = own_share(group, param, slot.split)
        if masters is not None and slot.has_master:
            share = refreshed(own_share(group, masters[i], slot.split).astype(slot.seen_as), share)
        weights.append(share.astype(slot.seen_as))

    expected, treedef = jax.tree.flatten(traced.shapes)
    if inner_state is None:
        plan = traced.schedule(layout.splitter(), [s.split for s in layout.slots], layout.inner)
        inner = traced.run(group, plan, weights)
    else:
        given = zip(_matching(inner_state, traced.shapes), layout.inner, expected, strict=True)
        inner = [cast(own_share(group, x, split), like.dtype) for x, split, like in given]
    kept = {i: x for i, x in enumerate(weights) if layout.slots[i].has_master}
    return ZeroState.of(
        layout,
        layout.stacks.fold(kept, stack),
        layout.inner_stacks.fold(dict(enumerate(inner)), stack),
        treedef,
        _loss_scale.start(group.context, loss_scale),
    )


def leaf_name(path: Any) -> str:
    """A path as text that is the same with and without the boxes that Flax puts around arrays."""
    return keystr(path).removesuffix(".value")


def _matching(given: Any, expected: Any) -> list[Any]:
    theirs = {leaf_name(path): x for path, x in jax.tree.leaves_with_path(given, is_leaf=is_share)}
    ours = {leaf_name(path): x for path, x in jax.tree.leaves_with_path(expected)}
    for name in {**ours, **theirs}:
        if name not in theirs or name not in ours:
            cause = "is missing" if name in ours else "is not part of this optimizer's state"
        elif theirs[name].shape != ours[name].shape:
            cause = f"has shape {theirs[name].shape}, where {ours[name].shape} is expected"
        else:
            continue
        raise ValueError(
            f"inner_state{name} {cause}. Pass a state of the same optax optimizer, made for "
            "parameters of the same shapes."
        )
    return [theirs[name] for name in ours]
