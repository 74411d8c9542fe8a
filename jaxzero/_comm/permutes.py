"""A bucket's all-gather or all-to-all as N - 1 `ppermute`s, which a TPU overlaps with products.

In permute d, each device sends one packed row to the device d places after it. A TPU keeps five
permutes in flight, and runs any further ones with no overlap. So there is one for each device and
not for each leaf, and they go in waves. A row is a list of tiles, in the order in which the TPU
stores a matrix anyway, so that packing and unpacking copy each element once.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxzero._comm.backends import Overlap
from jaxzero._comm.collectives import Collective, Member
from jaxzero._core.compat import barrier, vary, varying_axes
from jaxzero._core.shard import pad
from jaxzero._core.types import DType, Shape

_TILE = (8, 128)
_IN_FLIGHT = 5


def all_gather(
    collective: Collective, shards: Sequence[jax.Array], overlap: Overlap
) -> list[jax.Array]:
    """The padded blocks, typed as varying."""
    row = jnp.concatenate([_as_tiles(vary(x, collective.axes)[None])[0] for x in shards])
    rows, waves = [row], _waves(collective)
    for distances in waves:
        wave = [_send(collective, row, distance) for distance in distances]
        if distances is not waves[-1]:
            row, *wave = barrier([row, *overlap.held(wave, is_last=False)])
        rows += wave
    rows = overlap.held(rows)

    def assembled(member: Member, span: slice) -> jax.Array:
        count = span.stop - span.start
        tiles = vary(lax.empty((collective.n * count, *_TILE), row.dtype), varying_axes(row))
        for distance, arrived in enumerate(rows):
            start = _device_at(collective, -distance) * count
            tiles = lax.dynamic_update_slice_in_dim(
                tiles, arrived[span], start, 0, allow_negative_indices=False
            )
        split: Any = member.split
        parts = _from_tiles(tiles.reshape(collective.n, count, *_TILE), member.sharding.shard_shape)
        return jnp.moveaxis(parts, 0, split.dim).reshape(member.sharding.padded_shape)

    return list(map(assembled, collective.members, _spans(collective)))


def sum_scatter(
    collective: Collective, blocks: Sequence[jax.Array], dtype: DType, overlap: Overlap
) -> list[jax.Array]:
    """This device's shards of the sums, which are taken in `dtype` on arrival."""

    def by_device(x: jax.Array, member: Member) -> jax.Array:
        split: Any = member.split
        shape = member.sharding.shard_shape
        parts = pad(x, split).reshape(*shape[: split.dim], split.n, *shape[split.dim :])
        return _as_tiles(jnp.moveaxis(parts, split.dim, 0))

    def row_for(distance: int) -> jax.Array:
        target = _device_at(collective, distance)
        own = (
            lax.dynamic_index_in_dim(x, target, 0, False, allow_negative_indices=False)
            for x in parts
        )
        return jnp.concatenate([x.astype(collective.dtype) for x in own])

    parts, waves = list(map(by_device, blocks, collective.members)), _waves(collective)
    total = row_for(0).astype(dtype)
    for distances in waves:
        wave = [_send(collective, row_for(distance), distance) for distance in distances]
        wave = overlap.held(wave, is_last=distances is waves[-1])
        total = functools.reduce(jnp.add, (x.astype(dtype) for x in wave), total)
        if distances is not waves[-1]:
            total, *parts = barrier([total, *parts])
    pairs = zip(collective.members, _spans(collective), strict=True)
    return [_from_tiles(total[None, span], m.sharding.shard_shape)[0] for m, span in pairs]


def _waves(collective: Collective) -> list[range]:
    """The distances of each wave. The last is full, as it alone is sure to have a product."""
    stops = reversed(range(collective.n, 1, -_IN_FLIGHT))
    return [range(max(1, stop - _IN_FLIGHT), stop) for stop in stops]


def _device_at(collective: Collective, distance: int) -> jax.Array:
    return (lax.axis_index(collective.axes) + distance % collective.n) % collective.n


def _send(collective: Collective, row: jax.Array, distance: int) -> jax.Array:
    pairs = [(i, (i + distance) % collective.n) for i in range(collective.n)]
    return lax.ppermute(row, collective.axes, pairs)


def _spans(collective: Collective) -> Iterator[slice]:
    """Each member's tiles in a row."""
    start = 0
    for member in collective.members:
        yield slice(start, start := start - (-member.sharding.shard_size // math.prod(_TILE)))


def _fills_tiles(shape: Shape) -> bool:
    return len(shape) > 1 and shape[-2] % _TILE[0] == shape[-1] % _TILE[1] == 0


def _as_tiles(shards: jax.Array) -> jax.Array:
    """From `(n, *shape)` to `(n, tiles, 8, 128)`."""
    n, shape = len(shards), shards.shape[1:]
    if _fills_tiles(shape):
        tiles = shards.reshape(n, -1, _TILE[0], shape[-1] // _TILE[1], _TILE[1]).swapaxes(2, 3)
    else:
        tiles = jnp.pad(shards.reshape(n, -1), [(0, 0), (0, -math.prod(shape) % math.prod(_TILE))])
    return tiles.reshape(n, -1, *_TILE)


def _from_tiles(tiles: jax.Array, shape: Shape) -> jax.Array:
    n = len(tiles)
    if _fills_tiles(shape):
        return tiles.reshape(n, -1, shape[-1] // _TILE[1], *_TILE).swapaxes(2, 3).reshape(n, *shape)
    return tiles.reshape(n, -1)[:, : math.prod(shape)].reshape(n, *shape)
