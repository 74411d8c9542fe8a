"""Divides a reduce-scatter or an all-gather into several steps, each among a few of the devices.

A *level* is one such step. It sorts the devices into groups, and each group runs a collective of
its own. A reduce-scatter goes through the levels in order, and an all-gather in reverse. The
result and the total of bytes are those of one flat collective, but each level sends less than the
one before, so the slowest links should come last.

On 2 nodes of 2 devices, the array has the parts A, B, C and D, and device 0 is to end with A:

                                               device 0   1      2      3      parts sent
    at the start                               ABCD       ABCD   ABCD   ABCD
    inside the nodes, groups (0, 1), (2, 3)    AC         BD     AC     BD     2
    across them, groups (0, 2), (1, 3)         A          B      C      D      1

The levels of a TPU are the axes of its grid of chips. A program may also stop between two levels
and keep the middle row, which is a *node shard*. `routes` chooses the levels, and `wire` runs them.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxzero._comm.rounding import Code
from jaxzero._sharding.shard import pad
from jaxzero._sharding.sharding import Sharding
from jaxzero._sharding.types import DType, Shape

CollectiveKind = Literal[
    "all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter"
]
# Sets of devices, all of one size. A device is named by its index along the mesh axes.
Groups = tuple[tuple[int, ...], ...]


class Level(NamedTuple):
    """One step, in which each group of `size` devices runs a collective of this `kind`.

    Attributes:
        groups: It is None if all the devices along the axes are one group.
        dtype: What is sent, unless there is a `code` that rounds it to blocks of integers.
        crosses: Whether each device of a group is in another node.
    """

    kind: CollectiveKind
    size: int
    groups: Groups | None
    dtype: DType
    crosses: bool = False
    code: Code | None = None


Levels = tuple[Level, ...]


def along(shape: Shape, devices: Sequence[int], axis: int) -> Groups:
    """The groups that lie along one `axis` of a box that `devices` fill, row by row."""
    lines = np.moveaxis(np.reshape(devices, shape), axis, -1).reshape(-1, shape[axis])
    return tuple(map(tuple, lines.tolist()))


def for_receivers(x: jax.Array, dim: int, levels: Levels) -> jax.Array:
    """Reorders the parts of `x`, so that scattering by `levels` leaves part i on device i."""
    return _permuted(x, dim, _receivers(levels)) if levels[0].groups else x


def from_receivers(x: jax.Array, dim: int, levels: Levels) -> jax.Array:
    """The inverse of `for_receivers`, for an array that was gathered by `levels`."""
    return _permuted(x, dim, np.argsort(_receivers(levels)))


def in_device_order(block: jax.Array, sharding: Sharding) -> jax.Array:
    """Pads and reorders `block` so that what each device of a node keeps is contiguous.

    That turns ABCD above into ACBD. For a sharding over whole mesh axes, it does nothing.
    """
    split = sharding.zero
    if split is None or split.outer == 1:
        return block
    padded = pad(block, split._replace(n=split.n * split.outer))
    return _transposed(padded, split.dim, split.outer, split.n)


def in_true_order(x: jax.Array, sharding: Sharding) -> jax.Array:
    """The inverse of `in_device_order`."""
    split = sharding.zero
    if split is None or split.outer == 1:
        return x
    padded = _transposed(x, split.dim, split.n, split.outer)
    return lax.slice(padded, (0,) * x.ndim, sharding.model.shard_shape)


def _receivers(levels: Levels) -> np.ndarray:
    """For each consecutive part of an array, the device that scatters by `levels` leave it on."""
    groups = [np.array(level.groups) for level in levels]
    part = np.zeros(groups[0].size, int)
    for level, each in zip(levels, groups, strict=True):
        part *= level.size
        part[each] += np.arange(level.size)
    # If the levels cover only some of the devices, those that share device 0's array stand for all.
    count = math.prod(level.size for level in levels)
    return np.argsort(part[:count] if levels[1:] else part[np.sort(groups[0][0])])


def _permuted(x: jax.Array, dim: int, order: np.ndarray) -> jax.Array:
    """Cuts `x` into equal parts along `dim`, and puts part `order[i]` in place i."""
    n = len(order)
    if np.array_equal(order, np.arange(n)):
        return x
    # Nodes need only a transposition, which compiles much faster than a slice for each device.
    step = int(order[1])
    if step and n % step == 0 and np.array_equal(order, np.arange(n).reshape(-1, step).T.ravel()):
        return _transposed(x, dim, n // step, step)
    parts = jnp.split(x, n, dim)
    return jnp.concatenate([parts[i] for i in order], dim)


def _transposed(x: jax.Array, dim: int, rows: int, columns: int) -> jax.Array:
    """Reads dimension `dim` as a matrix of `rows` x `columns` equal parts, and transposes that."""
    parts = x.reshape(*x.shape[:dim], rows, columns, -1, *x.shape[dim + 1 :])
    return parts.swapaxes(dim, dim + 1).reshape(x.shape)
