"""What the interpreter does to shards. Each call opens the mesh axes that are not manual yet.

Inside `train_step` those are the model axes. Left to the compiler, a collective over the data axis
costs gigabytes there.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxzero import _comm as comm
from jaxzero._comm.backends import BESIDE, Overlap
from jaxzero._core.compat import vary, varying_axes
from jaxzero._core.group import Group
from jaxzero._core.mapping import run_mapped
from jaxzero._core.placement import distribute
from jaxzero._core.shard import fill_padding, pad
from jaxzero._core.sharding import Sharding, axes_of
from jaxzero._core.types import Leaves
from jaxzero._partitioner.propagate import Task


def all_gather(
    caller: Group, shards: Leaves, shardings: Mapping[int, Sharding], overlap: Overlap | None = None
) -> Leaves:
    """Blocks for each device to use on its own batch, with one `all_gather` for each bucket."""
    group = caller.per_device()

    def on_device(shards: Leaves, overlap: Overlap | None) -> Leaves:
        gathers = comm.collectives.gather(group, shards, shardings, overlap=overlap)
        blocks = comm.run(group, gathers, shards, for_model=True, overlap=overlap or BESIDE)
        return {i: vary(x, caller.context.data_axes) for i, x in blocks.items()}

    arguments, in_specs = (shards, overlap), (_specs(shards, shardings), jax.P())
    out_specs = {i: shardings[i].model.spec for i in shards}
    return run_mapped(caller, on_device, arguments, in_specs, out_specs)


def reduce_scatter(
    caller: Group, blocks: Leaves, shardings: Mapping[int, Sharding], overlap: Overlap | None = None
) -> Leaves:
    """Shards of the sums over the shard axes, in the dtype of the sum. Buckets fill in order."""
    if not caller.mapped:  # They are global, so the compiler does the sum.
        return {i: distribute(caller, x, shardings[i]) for i, x in blocks.items()}
    group, order = caller.per_device(), list(blocks)

    def on_device(blocks: Leaves, overlap: Overlap | None) -> Leaves:
        blocks = {i: vary(blocks[i], group.context.data_axes) for i in order}
        scatters = comm.collectives.scatter_grads(group, blocks, shardings, overlap)
        return comm.run(group, scatters, blocks, overlap=overlap or BESIDE)

    arguments = blocks, overlap
    in_specs = {i: shardings[i].model.spec for i in blocks}, jax.P()
    return run_mapped(caller, on_device, arguments, in_specs, _specs(blocks, shardings))


def sum_replicas(caller: Group, shards: Leaves, shardings: Mapping[int, Sharding]) -> Leaves:
    if not (caller.mapped and caller.context.replica_axes):
        return shards
    on_device = functools.partial(comm.sum_replicas, caller.per_device(), shardings=shardings)
    specs = _specs(shards, shardings)
    return run_mapped(caller, on_device, (shards,), (specs,), specs)


def filled(caller: Group, scalar: Any, sharding: Sharding) -> jax.Array:
    """The shard of an array that is `scalar` everywhere."""

    def on_device(scalar: Any) -> jax.Array:
        return vary(lax.broadcast(scalar, sharding.shard_shape), sharding.axes)

    return run_mapped(caller, on_device, (jnp.asarray(scalar),), (jax.P(),), sharding.spec)


def resplit(caller: Group, shard: jax.Array, old: Sharding, new: Sharding) -> jax.Array:
    """Moves ZeRO's split to another dimension, by one all-to-all."""
    if old == new:
        return shard
    before: Any = old.zero
    after: Any = new.zero

    def on_device(x: jax.Array) -> jax.Array:
        x = lax.all_to_all(pad(x, after), after.axes, after.dim, before.dim, tiled=True)
        return lax.slice(x, (0,) * x.ndim, new.shard_shape)

    return run_mapped(caller, on_device, (shard,), (old.spec,), new.spec)


def run_task(caller: Group, task: Task, operands: Sequence[Any]) -> list[jax.Array]:
    """One operation on shards, and the all-reduce that finishes it if there is one."""
    op, group = task.op, caller.per_device()
    shardings = [Sharding(value.shape, splits) for value, splits in task.operands]
    # How the model wanted the result laid out is said by the specs now.
    params = task.params | dict.fromkeys(op.params.keys() & {"sharding", "out_sharding"})

    def on_device(*operands: Any) -> list[jax.Array]:
        if task.padding is not None:
            operands = tuple(
                fill_padding(x, s, task.padding) for x, s in zip(operands, shardings, strict=True)
            )
        axes = {axis for x in operands for axis in varying_axes(x)}
        with op.origin.restored():
            results = op.bind(*(vary(x, axes) for x in operands), **params)
        results = [vary(x, axes_of(task.results[0])) for x in results]
        if not task.combine_axes:
            return results
        partial = dict(enumerate(results))
        return list(comm.all_reduce(group, partial, task.combine_axes, task.combine).values())

    out_specs = [Sharding(x.shape, s).spec for x, s in zip(op.outputs, task.results, strict=True)]
    in_specs = tuple(sharding.spec for sharding in shardings)
    return run_mapped(caller, on_device, tuple(map(jnp.asarray, operands)), in_specs, out_specs)


def _specs(arrays: Leaves, shardings: Mapping[int, Sharding]) -> dict[int, Any]:
    return {i: shardings[i].spec for i in arrays}
