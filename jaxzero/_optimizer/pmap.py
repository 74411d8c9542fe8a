"""Between the stacked trees of `jax.pmap` and global arrays, with no data leaving its device."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxzero._core.context import DistContext
from jaxzero._core.group import Group, locate
from jaxzero._core.shard import is_share
from jaxzero._core.sharding import Split
from jaxzero._core.trees import Params
from jaxzero._optimizer.state import ZeroState


def as_pmap_group(context: DistContext, n: int) -> Group:
    """The group of the devices that `jax.pmap` takes for an axis of size `n`."""
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    if n > len(devices):
        raise ValueError(f"These trees are stacked for {n} devices, and there are {len(devices)}.")
    axis = context.shard_axes[0]
    mesh = Mesh(np.array(devices[:n]), (axis,))
    return locate(dataclasses.replace(context, axis_name=axis, replica_axis=None, mesh=mesh))


def unstacked(context: DistContext, params: Any, state: ZeroState) -> tuple[Group, Any, ZeroState]:
    """The group, and global forms of `params` and `state` whether they came from `pmap` or not."""
    flat, layout = Params.of(params), state.layout
    leaves, treedef = jax.tree.flatten(state)
    shares = list(zip(leaves, state.splits(), strict=False))
    wholes = [
        (x.data, slot.split) if is_share(x) else (x, Split(slot.split.shape, None, layout.n))
        for x, slot in zip(flat.leaves, layout.slots, strict=False)
    ]

    def is_stack(pairs: list[tuple[Any, Split]]) -> bool:
        local = layout.n // jax.process_count()
        return bool(pairs) and all(np.shape(x) == (local, *s.share_shape) for x, s in pairs)

    if not is_stack(shares or wholes) or len(flat.leaves) != len(layout.slots):
        if any(np.shape(x) == split.share_shape != split.padded_shape for x, split in shares):
            raise ValueError(
                "This state is one device's lone share. Call this outside the mapped function, on "
                "all that it returned: the stacked trees of pmap, or the result of a shard_map "
                "whose out_specs are tx.partition_specs(state)."
            )
        return locate(context), params, state
    group = as_pmap_group(context, layout.n)
    if is_stack(wholes):
        params = jax.tree.unflatten(
            jax.tree.structure(params), [_join(group, *pair) for pair in wholes]
        )
    return group, params, jax.tree.unflatten(treedef, [_join(group, *pair) for pair in shares])


def _join(group: Group, stack: Any, split: Split) -> jax.Array:
    rows = stack
    if isinstance(stack, jax.Array) and stack.sharding.shard_shape(stack.shape)[0] == 1:
        rows = {shard.index[0].start or 0: shard.data[0] for shard in stack.addressable_shards}
    parts = [jax.device_put(rows[i], device) for i, device in enumerate(group.mesh.local_devices)]
    return jax.make_array_from_single_device_arrays(
        split.padded_shape, group.sharding(split.axis), parts
    )


def stacked(group: Group, tree: Any) -> Any:
    """Global arrays as `pmap` takes them: a new first axis over this process's devices."""
    devices = group.mesh.local_devices
    sharding = NamedSharding(Mesh(np.array(devices), group.axes), P(group.axes))

    def stack(x: jax.Array) -> jax.Array:
        held = {shard.device: shard.data[None] for shard in x.addressable_shards}
        parts = [held[device] for device in devices]
        shape = (len(parts), *parts[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)

    return jax.tree.map(stack, tree)
