"""Making a state that is sharded from the start."""

import dataclasses
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import keystr

from jaxzero import _loss_scale
from jaxzero._collectives import is_narrow
from jaxzero._context import DistContext
from jaxzero._group import Group, locate
from jaxzero._masters import cast, own_share, refreshed
from jaxzero._optimizer import Traced, seen_params, trace_with_loss
from jaxzero._params import Params, is_trainable
from jaxzero._placement import per_device
from jaxzero._share import is_share
from jaxzero._split import Splitter
from jaxzero._state import Layout, Slot, ZeroState

Optimizer: TypeAlias = optax.GradientTransformationExtraArgs


def init(
    optimizer: Optimizer, context: DistContext, params: Any, given: dict[str, Any]
) -> ZeroState:
    """A state for `params`, with any `masters`, `inner_state` and `loss_scale` that are `given`."""
    flat = Params.of(params)

    def on_device(group: Group, leaves: list[Any], given: dict[str, Any]) -> ZeroState:
        return _init(optimizer, group, flat.holding(leaves), **given)

    return per_device(locate(context), on_device, flat.leaves, given)


def lay_out(optimizer: Optimizer, group: Group, params: Params) -> tuple[Layout, Traced]:
    """Decides the splits and which parameters have a master. Also returns the traced `init`."""
    for name, leaf in zip(params.names, params.leaves, strict=True):
        if is_share(leaf) and leaf.n != group.n:
            raise ValueError(
                f"{name} is a share for N={leaf.n} devices, but there are {group.n}. Gather it "
                "with the optimizer that made it, and call shard_params on this one."
            )
    splitter = Splitter(group.n, (leaf.split for leaf in params.leaves if is_share(leaf)))
    slots = [
        Slot(
            split=leaf.split if is_share(leaf) else splitter(leaf.shape, leaf.dtype),
            dtype=leaf.dtype,
            seen_as=jnp.dtype(jnp.float32) if is_narrow(leaf.dtype) else leaf.dtype,
            has_master=is_narrow(leaf.dtype),
        )
        for leaf in params.leaves
    ]
    slots, traced = _with_integers_as_floats(optimizer, params, slots)
    inner = tuple(splitter(x.shape, x.dtype) for x in jax.tree.leaves(traced.shapes))
    layout = Layout(group.axes, group.n, tuple(slots), inner)
    return _without_idle_masters(optimizer, params, layout, traced.shapes), traced


def _with_integers_as_floats(
    optimizer: Optimizer, params: Params, slots: list[Slot]
) -> tuple[list[Slot], Traced]:
    """Optax would give an integer leaf integer moments, and make floats of them a step later."""

    def trace(slots: list[Slot]) -> Traced:
        return Traced(optimizer.init, seen_params(params, slots))

    floats = [
        slot
        if is_trainable(slot.dtype)
        else dataclasses.replace(slot, seen_as=jnp.dtype("float32"))
        for slot in slots
    ]
    traced = trace(floats)
    if floats != slots:
        as_they_are = trace(slots)
        if len(jax.tree.leaves(as_they_are.shapes)) != len(jax.tree.leaves(traced.shapes)):
            return slots, as_they_are  # A mask tells them apart by dtype, and must go on doing so.
    return floats, traced


def _without_idle_masters(
    optimizer: Optimizer, params: Params, layout: Layout, inner: Any
) -> Layout:
    if not any(slot.has_master for slot in layout.slots):
        return layout
    try:
        moving = trace_with_loss(optimizer, params, layout, inner).moving
    except Exception:  # It needs arguments that only `update` gets, which reports any true fault.
        return layout
    pairs = zip(layout.slots, moving, strict=True)
    slots = (
        dataclasses.replace(slot, has_master=slot.has_master and moves) for slot, moves in pairs
    )
    return dataclasses.replace(layout, slots=tuple(slots))


def _init(
    optimizer: Optimizer,
    group: Group,
    params: Params,
    masters: list[Any] | None = None,
    inner_state: Any = None,
    loss_scale: Any = None,
) -> ZeroState:
    layout, traced = lay_out(optimizer, group, params)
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
    return ZeroState(
        tuple(
            x if slot.has_master else None for x, slot in zip(weights, layout.slots, strict=True)
        ),
        jax.tree.unflatten(treedef, inner),
        _loss_scale.start(group.context, loss_scale),
        {layout: None},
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
