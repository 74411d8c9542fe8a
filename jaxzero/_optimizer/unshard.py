"""The state as plain optax would hold it."""

import dataclasses
import functools
from typing import Any

import jax

from jaxzero._comm.collectives import gather
from jaxzero._core.context import DistContext
from jaxzero._core.group import Group
from jaxzero._core.placement import onto_mesh, per_device
from jaxzero._core.shard import Share, is_share
from jaxzero._core.trees import Params, require_params
from jaxzero._optimizer.fusion import unstack, unstack_on_mesh
from jaxzero._optimizer.loss_scale import LossScaleState
from jaxzero._optimizer.masters import weights
from jaxzero._optimizer.pmap import unstacked
from jaxzero._optimizer.state import ZeroState, check_state, is_stacked, require_state


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Unsharded:
    """A sharded optimizer's state at its true shapes, free of N, the stage and the buckets.

    Attributes:
        masters: The weights, in float32 where the parameters are narrower. Frozen and integer
            leaves keep their dtype.
        inner_state: What the wrapped optimizer's own `init` and `update` would have returned.
        loss_scale: The loss scale and its counters, or `None` if no step can be skipped or scaled.
    """

    masters: Any
    inner_state: Any
    loss_scale: LossScaleState | None


def as_shares(context: DistContext, params: Any, state: ZeroState) -> tuple[Group, Unsharded]:
    """The unsharded form, with each weight and each leaf of the inner state still a `Share`."""
    require_params(params)
    group, params, state = unstacked(context, params, require_state(state))
    if group.mapped:
        raise ValueError(
            "Inside pmap or shard_map the state is one device's lone share. Return it, and call "
            "this outside on the result."
        )
    params, state = onto_mesh(group, (params, state))
    check_state(group, state, Params.of(params))
    layout, (_, held) = state.layout, state.folded()
    held = {i: Share.of(x, layout.inner_splits[i]) for i, x in held.items()}
    held = layout.inner_stacks.unfold(held, functools.partial(unstack_on_mesh, group))
    treedef = jax.tree.structure(state.zero_inner, is_leaf=is_stacked)
    inner = jax.tree.unflatten(treedef, [held[i] for i in range(len(held))])
    scaler = LossScaleState(*state.zero_scaler) if state.zero_scaler else None
    return group, Unsharded(_weights(group, params, state), inner, scaler)


@functools.partial(jax.jit, static_argnums=0)
def _weights(group: Group, params: Any, state: ZeroState) -> Any:
    flat = Params.of(params)

    def on_device(group: Group, leaves: list[Any], state: ZeroState) -> list[Share]:
        shares = weights(group, flat.holding(leaves), state)
        shares = state.layout.stacks.unfold(shares, functools.partial(unstack, group))
        return [Share.of(shares[i], slot.split) for i, slot in enumerate(state.layout.slots)]

    return flat.tree(per_device(group, on_device, flat.leaves, state))


def unshard(context: DistContext, params: Any, state: ZeroState) -> Unsharded:
    return _at_true_shapes(*as_shares(context, params, state))


@functools.partial(jax.jit, static_argnums=0)
def _at_true_shapes(group: Group, tree: Any) -> Any:
    """Replicates the padded leaves, since an array is split evenly or not at all."""

    def on_device(group: Group, shares: list[Share]) -> list[jax.Array]:
        return gather(group, [x.data for x in shares], [x.split for x in shares])

    leaves, treedef = jax.tree.flatten(tree, is_leaf=is_share)
    padded = [x for x in leaves if is_share(x) and x.split.is_padded]
    whole = dict(zip(padded, per_device(group, on_device, padded) if padded else [], strict=True))
    return jax.tree.unflatten(treedef, [whole.get(x, x.data) if is_share(x) else x for x in leaves])
