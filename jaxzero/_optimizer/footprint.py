"""Counts the bytes that stay on a device between steps: parameters, masters and state."""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxzero._optimizer.layout import Layout
from jaxzero._optimizer.offload.placement import is_offloaded
from jaxzero._optimizer.state import needs_token
from jaxzero._optimizer.wrapped import Wrapped
from jaxzero._sharding.capacity import require_pinned
from jaxzero._sharding.dtypes import FLOAT32
from jaxzero._sharding.group import Group
from jaxzero._sharding.sharding import Sharding
from jaxzero._sharding.types import DType, OptState


class Footprint(NamedTuple):
    parameters: int
    masters: int
    state: int


def footprint(
    group: Group,
    layout: Layout,
    inner: OptState,
    counts: Sequence[int] = (),
    state_counts: Sequence[int] = (),
    replicated: bool = False,
) -> Footprint:
    """Returns the bytes that one device holds. Arrays offloaded to the host are left out.

    Args:
        inner: The wrapped optimizer's state, as shapes.
        counts: How many times to count each parameter. The default is once.
        state_counts: How many times to count each leaf of `inner`.
        replicated: Whether to count what plain optax would hold, with only the model's own
            sharding.
    """

    def nbytes(sharding: Sharding, dtype: DType, is_sharded: bool) -> int:
        return (sharding if is_sharded else sharding.model).shard_size * dtype.itemsize

    def of_state(sharding: Sharding, dtype: DType) -> int:
        is_on_host = not replicated and is_offloaded(group, sharding, dtype)
        return 0 if is_on_host else nbytes(sharding, dtype, not replicated)

    leaves = list(zip(layout.leaves, counts or [1] * len(layout.leaves), strict=True))
    dtypes = [x.dtype for x in jax.tree.leaves(inner)]
    state = list(zip(layout.inner, dtypes, state_counts or [1] * len(dtypes), strict=True))
    state += [(Sharding((3,)), FLOAT32, 1)] * group.context.has_scaler
    shards_params = group.stage.shards_params and not replicated
    token = 0 if replicated else needs_token(group, layout)
    return Footprint(
        sum(n * nbytes(x.sharding, x.dtype, shards_params) for x, n in leaves),
        sum(n * of_state(x.sharding, x.optimizer_dtype) for x, n in leaves if x.has_master),
        sum(n * of_state(sharding, dtype) for sharding, dtype, n in state) + token,
    )


def make_room(
    wrapped: Wrapped, group: Group, layout: Layout, inner: OptState, is_real: bool
) -> None:
    """Notes the size of a state that is about to be made. Refuses one that the host cannot hold.

    Unless it `is_real`, it is only traced, as for a plan, and may have any size.
    """
    wrapped.last_state.note(sum(footprint(group, layout, inner)[1:]), is_real)
    if is_real and group.context.offload:
        arrays = [(x.sharding, x.optimizer_dtype) for x in layout.leaves if x.has_master]
        arrays += zip(layout.inner, (x.dtype for x in jax.tree.leaves(inner)), strict=True)
        sizes = (
            x.shard_size * dtype.itemsize for x, dtype in arrays if is_offloaded(group, x, dtype)
        )
        require_pinned(group, sum(sizes), "the optimizer's state")
