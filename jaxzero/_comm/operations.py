"""Runs the collectives of `_comm` from anywhere, by opening the `shard_map` that they need.

`caller` describes the place of the call. Each function maps over the mesh axes that are not manual
there: all of them under plain `jit`, the model axes in a `shard_map` over the data axes, and none
under `pmap`. It does so even where only the data axes communicate, because a collective whose
model axes are left to the compiler costs gigabytes of extra memory.

Outside a mapped function, a sharded array is a global array that holds all the shards side by side.
A *partial* gradient is one that has yet to be summed over the devices. It has an extra first
dimension, which holds one term of the sum for each device.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxzero import _comm as comm
from jaxzero._comm import collectives
from jaxzero._comm.backends import NO_OVERLAP, Overlap
from jaxzero._comm.collectives import UNNAMED, Collective, Member, Names
from jaxzero._comm.fusion import Fusion
from jaxzero._comm.routes import leaves_model_to_compiler
from jaxzero._sharding.compat import vary
from jaxzero._sharding.group import Group
from jaxzero._sharding.internals import as_invariant
from jaxzero._sharding.mapping import constrain, run_mapped, unsharded_along
from jaxzero._sharding.placement import distribute
from jaxzero._sharding.shard import joined, pad
from jaxzero._sharding.sharding import Sharding, others
from jaxzero._sharding.types import Axes, DType, Leaves

_NOT_FUSED = Fusion()


def all_gather(
    caller: Group,
    shards: Leaves,
    shardings: Mapping[int, Sharding],
    overlap: Overlap | None = None,
    names: Names = UNNAMED,
) -> Leaves:
    """Gathers weights for a model, in which each device uses them on its own rows of the batch."""
    if not caller.mapped and leaves_model_to_compiler(caller):
        return {i: relaid(caller, x, shardings[i], shardings[i].model) for i, x in shards.items()}
    group = caller.per_device()

    def on_device(shards: Leaves, overlap: Overlap) -> Leaves:
        blocks = comm.all_gather(group, shards, shardings, names, overlap, for_model=True)
        return {i: vary(x, caller.context.data_axes) for i, x in blocks.items()}

    arguments, in_specs = (shards, overlap or NO_OVERLAP), (_specs(shards, shardings), P())
    out_specs = {i: shardings[i].model.spec for i in shards}
    return run_mapped(caller, on_device, arguments, in_specs, out_specs)


def gather_between_nodes(
    caller: Group,
    shards: Leaves,
    shardings: Mapping[int, Sharding],
    overlap: Overlap,
    names: Names,
) -> Leaves:
    """Turns shards into the node shards that `shardings` describe."""
    between = {i: x.between_nodes for i, x in shardings.items()}

    def on_device(shards: Leaves, overlap: Overlap) -> Leaves:
        return comm.all_gather(caller.per_device(), shards, between, names, overlap, for_model=True)

    specs = _specs(shards, shardings)
    return run_mapped(caller, on_device, (shards, overlap), (specs, P()), specs)


def sum_between_nodes(
    caller: Group,
    sums: Leaves,
    shardings: Mapping[int, Sharding],
    with_replicas: bool = False,
    overlap: Overlap = NO_OVERLAP,
    names: Names = UNNAMED,
) -> Leaves:
    """Turns each of `sums` that is a node shard into a shard of the sum over all nodes.

    `with_replicas` also sums them over the replica axes, but leaves them typed as they were, so
    that they can be written over their terms. `as_summed` then gives them their type.
    """
    group = caller.per_device()

    def on_device(sums: Leaves, overlap: Overlap) -> Leaves:
        by_node = {i: x for i, x in sums.items() if shardings[i].is_by_node}
        first = overlap.first_half() if with_replicas else overlap
        sums = sums | comm.sum_between_nodes(group, by_node, shardings, names, first)
        if not with_replicas:
            return sums
        whole = {i: shardings[i].over_all_nodes for i in sums}
        totals = comm.sum_replicas(group, sums, whole, overlap)
        return {i: vary(x, group.context.replica_axes) for i, x in totals.items()}

    specs = _specs(sums, shardings)
    return run_mapped(caller, on_device, (sums, overlap), (specs, P()), specs)


def sum_between_nodes_records(
    caller: Group,
    sums: Leaves,
    shardings: Mapping[int, Sharding],
    with_replicas: bool = False,
    overlap: Overlap = NO_OVERLAP,
) -> list[Collective]:
    group, whole = caller.per_device(), {i: shardings[i].over_all_nodes for i in sums}
    between = {i: shardings[i].between_nodes for i in sums if shardings[i].is_by_node}
    records = collectives.reduce_scatter(group, {i: sums[i] for i in between}, between, overlap)
    return records + (
        collectives.sum_replicas(group, sums, whole, overlap) if with_replicas else []
    )


def as_summed(caller: Group, sums: Leaves, shardings: Mapping[int, Sharding]) -> Leaves:
    """Types `sums` as the same on all replicas, which `sum_between_nodes` has made them."""

    def on_device(sums: Leaves) -> Leaves:
        axes = {i: others(caller.context.replica_axes, shardings[i].axes) for i in sums}
        return {i: as_invariant(x, axes[i]) for i, x in sums.items()}

    summed = {i: shardings[i].unsummed_along(()) for i in sums}
    return run_mapped(caller, on_device, (sums,), (_specs(sums, shardings),), _specs(sums, summed))


def reduce_scatter(
    caller: Group,
    grads: Leaves,
    shardings: Mapping[int, Sharding],
    overlap: Overlap | None = None,
    fusion: Fusion = _NOT_FUSED,
    names: Names = UNNAMED,
) -> Leaves:
    """Sums `grads` over the shard axes, and returns shards of the sums, fused by `fusion`.

    Inside a mapped function, each of `grads` is this device's term, and the caller finishes with
    `sum_replicas`. Outside, a gradient is either partial or has been summed by the compiler, and is
    then only sliced. There the replicas are summed too, unless the sharding says `unsummed`.

    Buckets fill in the order of `grads`. A sum keeps the dtype in which it was taken.
    """
    group, axes = caller.per_device(), caller.context.data_axes
    order = [i for i, x in grads.items() if caller.mapped or x.ndim > len(shardings[i].shape)]
    fused = fusion.fuse(dict(shardings), lambda members: members[0].stacked(len(members)))

    def on_device(terms: Leaves, overlap: Overlap) -> Leaves:
        blocks = {i: vary(terms[i], axes) if caller.mapped else terms[i][0] for i in order}
        sums = comm.reduce_scatter(group, fusion.fuse(blocks), fused, names, overlap)
        due = {i: x for i, x in sums.items() if not (caller.mapped or _is_unsummed(fused[i]))}
        return sums | (comm.sum_replicas(group, due, fused) if group.context.replica_axes else {})

    terms, sums = {i: grads[i] for i in order}, {}
    if terms:
        specs = {i: P(*[axes] * (not caller.mapped), *shardings[i].model.spec) for i in order}
        arguments, out_specs = (
            (terms, overlap or NO_OVERLAP),
            _specs(fusion.fuse(terms, len), fused),
        )
        sums = run_mapped(caller, on_device, arguments, (specs, P()), out_specs)
    sliced = {
        i: distribute(caller, x, shardings[i].unsummed_along(()))
        for i, x in grads.items()
        if i not in terms
    }
    for i, x in fusion.fuse(sliced).items():  # A fused group may have members of both kinds.
        x = as_unsummed(caller, x, fused[i])
        sums[i] = sums[i] + x.astype(sums[i].dtype) if i in sums else x
    return sums


def sum_replicas(caller: Group, shards: Leaves, shardings: Mapping[int, Sharding]) -> Leaves:
    """Sums over the replica axes those shards that `reduce_scatter` has not summed over them."""
    due = {i: x for i, x in shards.items() if caller.mapped or _is_unsummed(shardings[i])}
    if not (due and caller.context.replica_axes):
        return shards
    summed = {i: shardings[i].unsummed_along(()) for i in due}
    on_device = functools.partial(comm.sum_replicas, caller.per_device(), shardings=summed)
    in_specs, out_specs = _specs(due, shardings), _specs(due, summed)
    return shards | run_mapped(caller, on_device, (due,), (in_specs,), out_specs)


def resplit(caller: Group, shard: jax.Array, old: Sharding, new: Sharding) -> jax.Array:
    """Moves ZeRO's split to another dimension, with one all-to-all."""
    if old == new:
        return shard
    before: Any = old.zero
    after: Any = new.zero

    def on_device(x: jax.Array) -> jax.Array:
        x = lax.all_to_all(pad(x, after), after.axes, after.dim, before.dim, tiled=True)
        return lax.slice(x, (0,) * x.ndim, new.shard_shape)

    return run_mapped(caller, on_device, (shard,), (old.spec,), new.spec)


def resplit_records(old: Sharding, new: Sharding, dtype: DType) -> list[Collective]:
    """What `resplit` sends: the old shard, cut along the new dimension."""
    after: Any = new.zero
    member = Member(0, old.shard_shape, after)
    return [] if old == new else [Collective("all-to-all", after.axes, after.n, (member,), dtype)]


def relaid(caller: Group, x: jax.Array, old: Sharding, new: Sharding) -> jax.Array:
    """Converts a global array to another sharding. The compiler chooses the collectives."""
    if old.is_same_array(new):
        return constrain(caller, x, new.spec)
    return distribute(caller, joined(unsharded_along(x), old), new)


def as_unsummed(caller: Group, shard: jax.Array, sharding: Sharding) -> jax.Array:
    """Lets a finished sum pass for an `unsummed` one, by zeroing it on all replicas but one."""
    if not _is_unsummed(sharding):
        return shard
    first = functools.partial(only_on_first, axes=caller.context.replica_axes)
    return run_mapped(caller, first, (shard,), (sharding.unsummed_along(()).spec,), sharding.spec)


def only_on_first(x: jax.Array, axes: Axes) -> jax.Array:
    """Returns `x` on the first device along `axes` and zeros on the others, so their sum is `x`."""
    return jnp.where(lax.axis_index(axes) == 0, x, jnp.zeros((), x.dtype))


def filled(caller: Group, scalar: Any, sharding: Sharding) -> jax.Array:
    """Makes the shards of an array that is `scalar` everywhere, and never the whole array."""

    def on_device(scalar: Any) -> jax.Array:
        return vary(lax.broadcast(scalar, sharding.shard_shape), sharding.axes)

    return run_mapped(caller, on_device, (jnp.asarray(scalar),), (P(),), sharding.spec)


def _is_unsummed(sharding: Sharding) -> bool:
    return bool(sharding.zero and sharding.zero.unsummed)


def _specs(arrays: Leaves, shardings: Mapping[int, Sharding]) -> dict[int, Any]:
    return {i: shardings[i].spec for i in arrays}
