"""Uses a sharded embedding table by sending the rows that a batch needs, in place of the table.

For a lookup, the devices gather each other's tokens. Each looks all of them up in its own shard,
and one collective delivers the rows to the devices that asked for them. For the gradient, the
devices gather the tokens and the gradients of their rows, and each adds up what falls in its shard.

As in `operations`, each function opens the `shard_map` that it needs. The records count the rows
only. They leave out the tokens, which are one integer for each row.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxzero._comm.collectives import Collective, Member
from jaxzero._comm.levels import CollectiveKind
from jaxzero._comm.routes import sum_dtype
from jaxzero._sharding.compat import vary
from jaxzero._sharding.dtypes import as_bits, at_least_float32, from_bits
from jaxzero._sharding.group import Group
from jaxzero._sharding.mapping import run_mapped
from jaxzero._sharding.shard import take_shard
from jaxzero._sharding.sharding import Sharding, Splits, spec_of


def take_rows(
    caller: Group,
    table: Sharding,
    shard: jax.Array,
    tokens: jax.Array,
    mode: lax.GatherScatterMode,
    fill_value: Any,
    own: Splits,
) -> jax.Array:
    """Looks up each device's `own` part of `tokens`. `mode` and `fill_value` are `lax.gather`'s."""
    *by_model, zero = table.splits

    def on_device(shard: jax.Array, tokens: jax.Array) -> jax.Array:
        clipped = tokens.reshape(-1).clip(0, table.shape[0] - 1)
        held = _in_shard(table, _gathered(caller, table, clipped))
        rows = shard.at[held].get(mode="fill", fill_value=0)
        if zero.dim == 0:  # One device has each row, and the others add zeros.
            rows = lax.psum_scatter(rows, zero.axes, tiled=True)
        else:  # Each device has some columns of every row.
            rows = lax.all_to_all(rows, zero.axes, 0, 1, tiled=True)[:, : table.shape[1]]
        for split in by_model:
            rows = rows if split.dim else lax.psum(rows, split.axes)
        rows = rows.reshape(*tokens.shape[:-1], -1)
        if mode != lax.GatherScatterMode.FILL_OR_DROP:
            return rows
        fill = jnp.asarray(fill_value, rows.dtype)
        return jnp.where((tokens >= 0) & (tokens < table.shape[0]), rows, fill)

    columns = tuple(axis for split in by_model if split.dim for axis in split.axes)
    spec = spec_of(own)
    out_spec = P(*spec, *[None] * (tokens.ndim - 1 - len(spec)), columns or None)
    arguments = jnp.asarray(shard), _signed(tokens)
    return run_mapped(caller, on_device, arguments, (table.spec, spec), out_spec)


def take_rows_records(caller: Group, table: Sharding, rows: Any) -> list[Collective]:
    """What `take_rows` sends over ZeRO's axes, for a result of the size and dtype of `rows`."""
    zero, count = table.splits[-1], _gathered_rows(caller, table, rows)
    kind: CollectiveKind = "all-to-all" if zero.dim else "reduce-scatter"
    member = Member(0, (count, table.shard_shape[1]), zero.at(0))
    return [Collective(kind, zero.axes, zero.n, (member,), rows.dtype)]


def sum_rows(
    caller: Group,
    table: Sharding,
    tokens: jax.Array,
    rows: jax.Array,
    mode: lax.GatherScatterMode,
    own: Sequence[Splits],
) -> jax.Array:
    """Returns shards of a table of zeros to which all devices have added `rows` at `tokens`.

    `own` says how the data axes split `tokens` and `rows`, unless the caller is a mapped function.
    `mode` is that of `lax.scatter_add`.
    """
    length, width = table.shape

    def on_device(tokens: Any, rows: Any) -> jax.Array:
        tokens = _gathered(caller, table, tokens.reshape(-1))
        if mode == lax.GatherScatterMode.CLIP:
            tokens = tokens.clip(0, length - 1)
        rows = at_least_float32(_gathered(caller, table, rows.reshape(-1, width)))
        rows = take_shard(rows, tuple(split for split in table.splits if split.dim))
        total = jnp.zeros(table.shard_shape, rows.dtype)
        total = total.at[_in_shard(table, tokens)].add(rows, mode="drop")
        return total.astype(sum_dtype(caller, rows.dtype))

    arguments = _signed(tokens), jnp.asarray(rows)
    return run_mapped(caller, on_device, arguments, tuple(map(spec_of, own)), table.spec)


def sum_rows_records(caller: Group, table: Sharding, rows: Any) -> list[Collective]:
    """What `sum_rows` sends, for an operand of the size and dtype of `rows`."""
    zero, count = table.splits[-1], _gathered_rows(caller, table, rows)
    member = Member(0, (count, table.shape[1]), zero.at(0))
    return [Collective("all-gather", zero.axes, zero.n, (member,), rows.dtype)]


def _gathered_rows(caller: Group, table: Sharding, rows: Any) -> int:
    """The number of rows that the devices which share a table have between them."""
    own = rows.size // table.shape[1] // (1 if caller.mapped else caller.workers)
    return own * table.splits[-1].n


def _signed(tokens: jax.Array) -> jax.Array:
    """Widens tokens, because an offset from the start of a shard may be negative or large."""
    tokens = jnp.asarray(tokens)
    if tokens.dtype in (jnp.uint32, jnp.uint64):
        tokens = jnp.minimum(tokens, 2**31 - 1)
    return tokens if tokens.dtype == jnp.int64 else tokens.astype(jnp.int32)


def _gathered(caller: Group, table: Sharding, x: jax.Array) -> jax.Array:
    bits = as_bits(vary(x, caller.context.data_axes))
    return from_bits(lax.all_gather(bits, table.splits[-1].axes, tiled=True), x.dtype)


def _in_shard(table: Sharding, tokens: jax.Array) -> jax.Array:
    """Each token's row in this device's shard. A row that is elsewhere gets an index past it."""
    count, own = table.shard_shape[0], tokens
    for split in (split for split in table.splits if split.dim == 0):
        own -= (lax.axis_index(split.axes) * count).astype(tokens.dtype)
    return jnp.where((own >= 0) & (tokens < table.shape[0]), own, count)
