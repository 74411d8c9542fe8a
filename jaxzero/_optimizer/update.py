"""One optimizer step: reduce the gradients, update the shares, gather the parameters."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxzero._comm.collectives import gather, is_narrow
from jaxzero._core.compat import reduced_axes, vary
from jaxzero._core.context import DistContext
from jaxzero._core.group import Group, locate
from jaxzero._core.placement import per_device, placed_like
from jaxzero._core.shard import Share, is_share
from jaxzero._core.trees import Params
from jaxzero._optimizer import gradients as _gradients
from jaxzero._optimizer import loss_scale as _loss_scale
from jaxzero._optimizer.extras import agreed
from jaxzero._optimizer.fusion import Folded, stack, unstack
from jaxzero._optimizer.gradients import Grads
from jaxzero._optimizer.masters import weights
from jaxzero._optimizer.programs import TracedUpdate, seen_state
from jaxzero._optimizer.state import ZeroState, check_state


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One device's part of a step. The dicts are folded, and leave out frozen parameters."""

    grads: Grads
    updates: Folded
    weights: Folded
    state: ZeroState
    applied: jax.Array


def step(
    optimizer: optax.GradientTransformationExtraArgs,
    context: DistContext,
    as_updates: bool,
    grads: Any,
    state: ZeroState,
    params: Any,
    extra: dict[str, Any],
) -> tuple[Any, ZeroState]:
    """The new parameters, or the updates that lead to them, and the new state."""
    caller, flat = locate(context), Params.of(params)
    if caller.mapped:  # Like those that were cast to varying, these are the same everywhere.
        flat = flat.holding(jax.tree.map(lambda x: vary(x, reduced_axes(x)), flat.leaves))
    check_step(caller, state, flat)
    layout = state.layout
    given = [g if jax.tree.leaves(g) else None for g in flat.match(grads, "grads")]
    for name, grad, param in zip(flat.names, given, flat.leaves, strict=True):
        if grad is not None and grad.dtype.kind == "c" and param.dtype.kind != "c":
            raise ValueError(
                f"grads{name.removeprefix('params')} is complex, but {name} is {param.dtype}. "
                "Pass its real part."
            )
    if not caller.mapped:
        given = _gradients.as_shares(caller, given, [slot.split for slot in layout.slots])

    def on_device(
        group: Group, given: list[Any], state: ZeroState, leaves: list[Any], extra: dict[str, Any]
    ) -> tuple[dict[int, Any], ZeroState]:
        local = flat.holding(leaves)
        traced = TracedUpdate(optimizer, local, layout, seen_state(state), extra)
        grads = {i: g for i, g in enumerate(given) if traced.wanted[i]}
        if caller.mapped:
            grads = _gradients.checked(group, local, grads)
        grads = layout.stacks.fold(grads, stack)
        if caller.mapped:
            grads = _gradients.combined(group, local, grads, layout.splits)
            arguments = agreed(group, extra, traced.extra_read)
        else:
            grads = _gradients.taken(group, grads, layout.splits)
            arguments = jax.tree.leaves(extra, is_leaf=is_share)
        outcome = apply(group, traced, local, grads, state, arguments)
        return gathered(group, local, outcome, as_updates), outcome.state

    moved, state = per_device(caller, on_device, given, state, flat.leaves, extra)
    new = new_params(caller, flat, moved)
    if not as_updates:
        return new, state
    placed = [x if i in moved else None for i, x in enumerate(Params.of(new).leaves)]
    return flat.tree(map(_update, placed, flat.leaves)), state


def new_params(caller: Group, params: Params, moved: dict[int, Any]) -> Any:
    """The caller's tree, with each leaf that `moved` laid out like the one that it replaces."""
    leaves = list(params.leaves)
    for i, x in moved.items():
        leaves[i] = x if is_share(x) else placed_like(caller, x, leaves[i])
    return params.tree(leaves)


def check_step(group: Group, state: ZeroState, params: Params) -> None:
    check_state(group, state, params)
    _loss_scale.check_scaler(group.context, state.zero_scaler)
    for name, leaf in zip(params.names, params.leaves, strict=True):
        if group.context.stage == 3 and not is_share(leaf):
            raise ValueError(
                f"{name} is whole, but at stage 3 parameters are kept as shares. Start with "
                "params = tx.shard_params(params)."
            )
        if is_share(leaf):
            leaf.check_held_by(group, name)


def apply(
    group: Group,
    traced: TracedUpdate,
    params: Params,
    grads: Grads,
    state: ZeroState,
    extra: Sequence[Any],
) -> Outcome:
    """Runs the optimizer on this device's shares of the combined gradients."""
    context, layout, scaler = group.context, state.layout, state.zero_scaler
    if context.loss_scale is not None:
        scale = _loss_scale.scale_of(scaler)
        grads = {
            i: g if _gradients.is_statistic(params.names[i]) else g / scale.astype(g.dtype)
            for i, g in grads.items()
        }
    grads = {i: g.astype(layout.slots[i].seen_as) for i, g in grads.items()}
    old = weights(group, params, state)
    masters, old_inner = state.folded()
    shares, inner = traced(group, grads, old_inner, old, extra)

    moving = layout.stacks.fold(dict(enumerate(traced.moving)), any)
    updates = {i: update for i, update in shares.items() if moving[i]}
    for i in updates:
        if is_narrow(layout.slots[i].dtype) and not layout.slots[i].has_master:
            raise ValueError(
                f"{params.names[i]} was frozen when this state was made, so it has no master, but "
                "now it is updated. Rebuild the state for this optimizer with tx.shard."
            )
    new = {i: (old[i] + update).astype(old[i].dtype) for i, update in updates.items()}

    applied = jnp.array(True)
    if context.skip_nonfinite:
        applied = _loss_scale.all_finite(group, list(grads.values()))
        before = ({i: jnp.zeros_like(x) for i, x in updates.items()}, {i: old[i] for i in new})
        updates, new, inner = jax.tree.map(
            lambda a, b: jnp.where(applied, a, b),
            (updates, new, inner),
            (*before, old_inner),
        )
        scaler = _loss_scale.advance(context, scaler, applied)

    masters = {i: new.get(i, x) for i, x in masters.items()}
    state = ZeroState.of(traced.new_layout, masters, inner, traced.treedef, scaler)
    return Outcome(grads, updates, new, state, applied)


def gathered(
    group: Group, params: Params, outcome: Outcome, as_updates: bool = False
) -> dict[int, Any]:
    """Each parameter that moved, in its own dtype: whole, or a share if it came as one.

    With `as_updates`, a parameter that is its own master gets the optimizer's update instead.
    """
    layout, shares = outcome.state.layout, {}
    for i, weight in outcome.weights.items():
        slot = layout.slots[i]
        exact = as_updates and not slot.has_master
        shares[i] = outcome.updates[i] if exact else weight.astype(slot.dtype)
    whole = [i for i in shares if not is_share(params.leaves[i])]
    arrays = gather(group, [shares[i] for i in whole], [layout.splits[i] for i in whole])
    moved: Folded = {
        i: Share.of(x, layout.splits[i], layout.slots[i].dtype) for i, x in shares.items()
    }
    moved.update(zip(whole, arrays, strict=True))
    return layout.stacks.unfold(moved, functools.partial(unstack, group))


def _update(moved: Any, old: Any) -> Any:
    if moved is None:
        return jax.tree.map(jnp.zeros_like, old)
    if not is_narrow(old.dtype):
        return moved
    return jax.tree.map(_difference, moved, old)


def _difference(new: jax.Array, old: jax.Array) -> jax.Array:
    # A 16-bit difference would land beside the new value, and not on it.
    new, old = new.astype(jnp.float32), old.astype(jnp.float32)
    return jnp.where(new == old, 0, new - old)  # An infinite weight, as in a mask, stays so.
