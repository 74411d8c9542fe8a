"""Packs this device's arrays into buckets, sends them, and unpacks what arrives.

Everything here runs inside `pmap` or `shard_map`. A bucket is a buffer of N rows, of which row r
holds device r's shard of every array in it. So all offsets are static, and the same on each device.
An array that is alone in its bucket needs no packing, and is sent as it is.

In a profile, a collective is called by the `names` of its arrays.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxzero._comm import collectives, levels, rounding, wire
from jaxzero._comm.backends import NO_OVERLAP, Backend, Overlap, backend_of
from jaxzero._comm.collectives import (
    UNNAMED,
    Arrays,
    Collective,
    Combine,
    Member,
    Names,
    Shardings,
)
from jaxzero._comm.routes import sum_dtype
from jaxzero._sharding.compat import barrier, vary, varying_axes
from jaxzero._sharding.dtypes import as_bits, at_least_float32, from_bits
from jaxzero._sharding.group import Group
from jaxzero._sharding.shard import fill_padding, pad, zero_shard
from jaxzero._sharding.sharding import Sharding, Split
from jaxzero._sharding.trees import label
from jaxzero._sharding.types import Axes, DType

Results = dict[Any, jax.Array]


def reduce_scatter(
    group: Group,
    grads: Arrays,
    shardings: Shardings,
    names: Names = UNNAMED,
    overlap: Overlap = NO_OVERLAP,
) -> Results:
    """Sums `grads` over the shard axes, with one `psum_scatter` a bucket.

    Returns this device's shard of each sum, in the dtype in which the sum was taken.
    """
    backend = backend_of(group)
    buckets = collectives.reduce_scatter(group, grads, shardings, overlap)
    out = {key: levels.in_device_order(x, shardings[key]) for key, x in grads.items()}
    for bucket, following in zip(buckets, [*buckets[1:], None], strict=False):
        terms = [out[key] for key in bucket.keys]
        with _named(bucket, names):
            if bucket.kind == "all-reduce":
                shards = _reduce_bucket(backend, bucket, terms)
            else:
                dtype = sum_dtype(group, terms[0].dtype)
                row = _scatter_bucket(backend, bucket, terms, dtype, overlap)
                if following and following.kind == bucket.kind:
                    out, row = _before_next_bucket(backend, row, following, out)
                shards = _unpack_row(backend, bucket, row)
        out.update(zip(bucket.keys, shards, strict=True))
    return {key: _with_zero_padding(group, x, shardings[key]) for key, x in out.items()}


def sum_between_nodes(
    group: Group,
    sums: Arrays,
    shardings: Shardings,
    names: Names = UNNAMED,
    overlap: Overlap = NO_OVERLAP,
) -> Results:
    """Finishes a `reduce_scatter` by `shardings` that has left each node with its own sums."""
    between = {key: shardings[key].between_nodes for key in sums}
    shards = reduce_scatter(group, sums, between, names, overlap)
    return {k: _with_zero_padding(group, x, shardings[k].over_all_nodes) for k, x in shards.items()}


def _with_zero_padding(group: Group, shard: jax.Array, sharding: Sharding) -> jax.Array:
    """A rotation spreads the error of rounding over a whole block, and so into its padding."""
    is_rotated = group.context.internode_dtype == "int4" and not sharding.is_by_node
    return fill_padding(shard, sharding, 0) if is_rotated else shard


def _scatter_bucket(
    backend: Backend, bucket: Collective, terms: list[jax.Array], dtype: DType, overlap: Overlap
) -> jax.Array:
    """Packs one bucket and reduce-scatters it. Returns this device's row of the sum in `dtype`."""
    split: Any = bucket.members[0].split
    if bucket.chunks > 1:

        def scatter(chunk: jax.Array) -> jax.Array:
            return _scatter_bucket(backend, bucket.chunk, [chunk], dtype, NO_OVERLAP)

        return _in_chunks(backend, bucket, pad(terms[0], split), scatter)

    if len(terms) == 1 and backend.sends_in_place(split) and not bucket.is_in_blocks:
        buffer = pad(terms[0], split)
    else:
        pairs: Any = zip(terms, (member.split for member in bucket.members), strict=True)
        columns, split = [backend.as_rows(pad(x, own), own) for x, own in pairs], split.at(0)
        if bucket.is_in_blocks:
            buffer = rounding.in_blocks(columns, [member.leaves for member in bucket.members])
        else:
            buffer = backend.pack_as(columns, bucket.dtype)
    return wire.scatter(backend, buffer, split, bucket.levels, dtype, overlap)


def _unpack_row(backend: Backend, bucket: Collective, row: jax.Array) -> list[jax.Array]:
    members, shardings = bucket.members, [member.sharding for member in bucket.members]
    if bucket.is_in_blocks:
        padded = zip(backend.cut(row.reshape(-1), bucket.widths, 0), members, strict=True)
        parts = [rounding.without_padding(x, m.sharding.shard_size, m.leaves) for x, m in padded]
    else:
        parts = backend.unpack(row, bucket.widths) if members[1:] else [row]
    return [x.reshape(s.shard_shape) for x, s in zip(parts, shardings, strict=True)]


def _before_next_bucket(
    backend: Backend, row: jax.Array, following: Collective, arrays: Results
) -> tuple[Results, jax.Array]:
    """Makes the `following` bucket wait for `row`, where XLA would hold all buffers at once."""
    if not (backend.serializes_buckets or following.kind == "all-to-all"):
        return arrays, row
    waiting = {key: arrays[key] for key in following.keys}
    # A barrier would type a leaf that the model replicates like one that the model splits.
    if {varying_axes(x) for x in waiting.values()} != {varying_axes(row)}:
        return arrays, row
    waiting, row = backend.after(waiting, row)
    return arrays | waiting, row


def all_gather(
    group: Group,
    shards: Arrays,
    shardings: Shardings,
    names: Names = UNNAMED,
    overlap: Overlap = NO_OVERLAP,
    for_model: bool = False,
) -> Results:
    """Undoes ZeRO's split of `shards`, bit for bit, with one `all_gather` a bucket.

    `shard_map` types the results as the same on every device, as new parameters must be. Weights
    that are gathered `for_model` are typed as varying, so that each device's gradient is its own.
    """
    backend, out = backend_of(group), dict(shards)
    for bucket in collectives.all_gather(group, shards, shardings, overlap=overlap):
        with _named(bucket, names):
            arrays = [out[key] for key in bucket.keys]
            blocks = _gather_bucket(backend, bucket, arrays, overlap, for_model)
        out.update(zip(bucket.keys, blocks, strict=True))
    return {key: levels.in_true_order(x, shardings[key]) for key, x in out.items()}


def _gather_bucket(
    backend: Backend,
    bucket: Collective,
    shards: list[jax.Array],
    overlap: Overlap = NO_OVERLAP,
    for_model: bool = False,
) -> list[jax.Array]:
    """Packs one bucket, gathers it, and unpacks it."""
    members = bucket.members
    split: Any = members[0].split
    if bucket.chunks > 1:
        chunk = functools.partial(_gather_bucket, backend, bucket.chunk, for_model=for_model)
        return [_unpad(_in_chunks(backend, bucket, shards[0], lambda x: chunk([x])[0]), members[0])]

    def gather(x: jax.Array, dim: int) -> jax.Array:
        # After a gather between the nodes alone, the devices of a node still differ.
        return wire.gather(x, split.at(dim), bucket.levels, for_model or split.inner > 1, overlap)

    # The bit cast stops XLA from moving a rounding to after the gather. What a model gathers is
    # rounded already, so it does without the bit cast where that costs time.
    if backend.bit_casts_freely or not for_model:
        shards = list(map(as_bits, shards))
    if len(members) == 1 and backend.sends_in_place(split):
        padded = [gather(shards[0], split.dim)]
    else:
        buffer = gather(backend.pack([x.reshape(1, -1) for x in shards]), 0)
        pairs: Any = zip(backend.unpack(buffer, [x.size for x in shards]), members, strict=True)
        padded = [backend.from_rows(x, m.split, m.sharding.padded_shape) for x, m in pairs]
    return [from_bits(x, bucket.dtype) for x in map(_unpad, padded, members)]


def _unpad(x: jax.Array, member: Member) -> jax.Array:
    return x if x.shape == member.shape else lax.slice(x, (0,) * x.ndim, member.shape)


def sum_replicas(
    group: Group, shards: Arrays, shardings: Shardings, overlap: Overlap = NO_OVERLAP
) -> Results:
    """Sums shards of gradients over the replica axes. The results are at least float32."""
    out = send(group, collectives.sum_replicas(group, shards, shardings, overlap), shards, overlap)
    return {k: _with_zero_padding(group, at_least_float32(x), shardings[k]) for k, x in out.items()}


def all_reduce(group: Group, arrays: Arrays, axes: Axes, combine: Combine = "sum") -> Results:
    """Reduces each array over `axes`. The results keep the arrays' dtypes."""
    totals = send(group, collectives.all_reduce(group, arrays, axes, combine), arrays)
    return {key: x.astype(arrays[key].dtype) for key, x in totals.items()}


def send(
    group: Group, buckets: Sequence[Collective], arrays: Arrays, overlap: Overlap = NO_OVERLAP
) -> Results:
    """Runs the all-reduces or all-gathers of these records. Other arrays come back unchanged."""
    backend, out = backend_of(group), dict(arrays)
    for bucket in buckets:
        run: Any = {"all-gather": _gather_bucket, "all-reduce": _reduce_bucket}[bucket.kind]
        with _named(bucket, UNNAMED):
            results = run(backend, bucket, [out[key] for key in bucket.keys], overlap=overlap)
        out.update(zip(bucket.keys, results, strict=True))
    return out


def _reduce_bucket(
    backend: Backend, bucket: Collective, arrays: list[jax.Array], overlap: Overlap = NO_OVERLAP
) -> list[jax.Array]:
    """Packs one bucket, all-reduces it, and unpacks it."""
    terms = [vary(x.astype(bucket.dtype), bucket.axes) for x in arrays]
    if bucket.is_in_blocks:
        leaves = [member.leaves for member in bucket.members]
        blocks = rounding.in_blocks([x.reshape(1, -1) for x in terms], leaves)[0]
        rows = pad(blocks, Split(True, bucket.axes, bucket.n, 0))
        rows = rows.reshape(bucket.n, -1, rounding.BLOCK)
        total = wire.all_reduce(backend, rows, bucket.axes, bucket.levels, overlap)
        return _unpack_row(backend, bucket, total.reshape(-1)[: blocks.size])
    if len(terms) == 1:
        totals = [overlap.delay_use(_combine(bucket, terms[0]))]
    else:
        total = overlap.delay_use(_combine(bucket, jnp.concatenate([x.ravel() for x in terms])))
        parts = backend.cut(total, [x.size for x in terms], 0)
        totals = [part.reshape(x.shape) for part, x in zip(parts, terms, strict=True)]
    return [zero_shard(x, m.sharding) for x, m in zip(totals, bucket.members, strict=True)]


def _combine(bucket: Collective, x: jax.Array) -> jax.Array:
    reduce: Any = {"sum": lax.psum, "max": lax.pmax, "min": lax.pmin}[bucket.combine]
    if not bucket.flags_nan:
        return reduce(x, bucket.axes)
    flag = jnp.isnan(x).astype(x.dtype) * (1 if bucket.combine == "max" else -1)
    extreme, any_nan = reduce(jnp.stack([x, flag]), bucket.axes)
    return jnp.where(any_nan != 0, jnp.nan, extreme)


def _in_chunks(
    backend: Backend, bucket: Collective, x: jax.Array, send_chunk: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Scatters a padded block or gathers a shard in a loop, with one `send_chunk` an iteration."""
    whole, chunk = (each.members[0].sharding for each in (bucket, bucket.chunk))
    length, rows = whole.shard_shape[0], chunk.shard_shape[0]
    shape = whole.shard_shape
    if bucket.kind == "all-gather":  # Each chunk arrives unpadded along its later dimensions.
        shape = (whole.padded_shape[0], *whole.shape[1:])

    def by_device(x: jax.Array) -> jax.Array:
        """A block that is split along its first dimension has `length` rows for each device."""
        return x.reshape(-1, length, *x.shape[1:])

    # JAX clamps the start of the last slice and of the last update alike, so they stay in bounds.
    def sent(i: Any) -> jax.Array:
        part = lax.dynamic_slice_in_dim(
            by_device(x), i * rows, rows, 1, allow_negative_indices=False
        )
        return send_chunk(part.reshape(-1, *x.shape[1:])).reshape(-1, rows, *shape[1:])

    def iteration(i: Any, out: jax.Array) -> jax.Array:
        out = lax.dynamic_update_slice_in_dim(
            by_device(out), sent(i), i * rows, 1, allow_negative_indices=False
        )
        return out.reshape(shape)

    # One chunk can be in flight while the one before is copied only if the loop is unrolled.
    overlaps = backend.carried_fraction > 0
    # The barrier delays the result's allocation until `x` exists. The result can then reuse the
    # memory of the parameter that it replaces.
    zero, x = barrier([jnp.zeros_like(jax.eval_shape(sent, 0), shape=()), x])
    return lax.fori_loop(0, bucket.chunks, iteration, lax.broadcast(zero, shape), unroll=overlaps)


def _named(bucket: Collective, names: Names) -> contextlib.AbstractContextManager[Any]:
    return jax.named_scope(label([names.get(key, "") for key in bucket.keys]))
