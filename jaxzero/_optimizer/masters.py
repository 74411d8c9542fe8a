"""Float32 master weights for parameters that are narrower than that."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxzero._comm.collectives import as_bits
from jaxzero._core.compat import varying_axes
from jaxzero._core.group import Group
from jaxzero._core.shard import is_share, take_share
from jaxzero._core.sharding import Split
from jaxzero._core.trees import Params
from jaxzero._optimizer.fusion import Folded, stack
from jaxzero._optimizer.state import ZeroState


def own_share(group: Group, x: Any, split: Split) -> jax.Array:
    """This device's share of `x`, which is a share already or else whole."""
    return x.data if is_share(x) else take_share(group, x, split)


def cast(x: jax.Array, dtype: Any) -> jax.Array:
    """`astype`, which a random key lacks even for its own dtype."""
    return x if x.dtype == dtype else x.astype(dtype)


def refreshed(master: jax.Array, param: jax.Array) -> jax.Array:
    """The master, except where the parameter no longer is its cast: there the parameter wins."""
    # Bits, because XLA may drop a cast that is cast back. Adding an update can flip a zero's sign.
    ours, theirs = as_bits(master.astype(param.dtype)), as_bits(param)
    unchanged = (ours == theirs) | ((ours | theirs) << 1 == 0)
    return jnp.where(unchanged, master, param.astype(master.dtype))


def weights(group: Group, params: Params, state: ZeroState) -> Folded:
    """This device's share of each parameter, at the best precision that is known of it."""
    layout, (masters, _) = state.layout, state.folded()
    shares = {}
    for i, param in layout.stacks.fold(dict(enumerate(params.leaves)), stack).items():
        share = own_share(group, param, layout.splits[i])
        # Parameters that were cast to varying for `grad` are still the same on every device.
        is_whole = layout.splits[i].axis is None
        repeated = group.context.data_axes if is_whole else group.context.replica_axes
        cast_over = tuple(axis for axis in repeated if axis in varying_axes(share))
        if cast_over and jnp.issubdtype(share.dtype, jnp.floating):
            share = lax.pmax(share, cast_over)
        shares[i] = refreshed(masters[i], share) if i in masters else share
    return shares
