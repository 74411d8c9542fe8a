"""Float32 master weights for parameters that are narrower than that."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxzero._core.compat import varying_axes
from jaxzero._core.dtypes import as_bits
from jaxzero._core.group import Group
from jaxzero._core.shard import data_of, is_shard, zero_shard
from jaxzero._core.sharding import others
from jaxzero._core.trees import FlatParams
from jaxzero._core.types import Leaves
from jaxzero._optimizer.layout import Layout


class HeldParams(NamedTuple):
    """The parameters' arrays, their specs, and whether each is a shard already or still a block."""

    arrays: Leaves
    specs: dict[int, P]
    is_shard: list[bool]

    @classmethod
    def of(cls, params: FlatParams, layout: Layout) -> "HeldParams":
        flags = list(map(is_shard, params.leaves))
        pairs = enumerate(zip(layout.leaves, flags, strict=True))
        specs = {i: (x.sharding if flag else x.sharding.model).spec for i, (x, flag) in pairs}
        return cls(dict(enumerate(map(data_of, params.leaves))), specs, flags)


def refreshed(master: jax.Array, param: jax.Array) -> jax.Array:
    """The master, except where the parameter no longer is its cast: there the parameter wins."""
    # Bits, because XLA may drop a cast that is cast back. Adding an update can flip a zero's sign.
    ours, theirs = as_bits(master.astype(param.dtype)), as_bits(param)
    unchanged = (ours == theirs) | ((ours | theirs) << 1 == 0)
    return jnp.where(unchanged, master, param.astype(master.dtype))


def current_weights(
    group: Group, layout: Layout, params: Leaves, is_shard: Sequence[bool], masters: Leaves
) -> Leaves:
    """This device's shard of each parameter, fused, at the best precision that is known of it."""
    weights = {}
    for i, param in layout.fusion.fuse(params).items():
        sharding = layout.shardings[i]
        shard = param if is_shard[i] else zero_shard(param, sharding)
        # Parameters that were cast to varying for `grad` are still the same on every device.
        replicated = others(group.joint_axes, sharding.axes)
        cast_over = tuple(axis for axis in replicated if axis in varying_axes(shard))
        if cast_over and jnp.issubdtype(shard.dtype, jnp.floating):
            shard = lax.pmax(shard, cast_over)
        weights[i] = refreshed(masters[i], shard) if i in masters else shard
    return weights
