"""Gives each device a few whole arrays in exchange for its shards of many, and the reverse.

An optimizer such as Muon needs whole matrices. Gathering each on every device would repeat the work
N times. So each matrix has one *owner*, which fetches it, works on it and sends shards of the
result back. With 2 devices and the matrices A and B, each split in halves:

                                  device 0    device 1
    shards                        A0 B0       A1 B1
    after `fetch`, an all-to-all  A0 A1       B0 B1
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxzero._comm.collectives import Collective, Member
from jaxzero._comm.levels import CollectiveKind
from jaxzero._sharding.compat import vary
from jaxzero._sharding.dtypes import as_bits, from_bits
from jaxzero._sharding.group import Group
from jaxzero._sharding.shard import pad
from jaxzero._sharding.sharding import Sharding, Split, others
from jaxzero._sharding.types import Axes, DType


@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    """The exchange for a stack of arrays of one shape, each of which has one owner.

    Attributes:
        group: The devices.
        axes: The mesh axes along which the owners lie.
        table: A row for each device along `axes`, with the positions in the stack of the arrays
            that it owns. An empty slot holds -1.
        sharding: The sharding of one array. Its axes are called *cut*, and the rest of `axes`
            *uncut*. Along an uncut axis, nothing needs fetching and the results are all-gathered.
    """

    group: Group
    axes: Axes
    table: np.ndarray
    sharding: Sharding

    @property
    def _cut(self) -> Axes:
        return self.sharding.axes

    @property
    def _uncut(self) -> Axes:
        return others(self.axes, self._cut)

    def _by_uncut(self, table: np.ndarray) -> np.ndarray:
        """Regroups `table` into one row for each position along the uncut axes."""
        order = [*map(self.axes.index, self._uncut + self._cut), len(self.axes)]
        grid = table.reshape(*(self.group.size((axis,)) for axis in self.axes), -1)
        return grid.transpose(order).reshape(self.group.size(self._uncut), -1)

    def own_row(self, table: np.ndarray) -> Any:
        """The entries of `table` for the devices that this one exchanges with."""
        rows = self._by_uncut(table)
        return jnp.asarray(rows)[lax.axis_index(self._uncut)] if self._uncut else rows[0]

    def fetch(self, shards: jax.Array) -> jax.Array:
        """Returns the arrays that this device owns. An empty slot gets an arbitrary array."""
        x = self._exchanged(_rows(shards, self.own_row(np.maximum(self.table, 0))))
        splits, shape = self.sharding.splits, self.sharding.shard_shape
        x = x.reshape(*(split.n for split in splits), -1, *shape)
        for count in reversed(range(len(splits))):  # ZeRO's split is undone first.
            dim, outer = splits[count].dim, Sharding(self.sharding.shape, splits[:count])
            at = count + 1 + dim
            x = jnp.moveaxis(x, count, at)
            x = x.reshape(*x.shape[:at], -1, *x.shape[at + 2 :])
            x = lax.slice_in_dim(x, 0, outer.shard_shape[dim], axis=at)
        return x

    def send_back(self, x: jax.Array) -> jax.Array:
        """Takes the arrays that this device owns, and returns its shard of every array."""
        for count, split in enumerate(self.sharding.splits):
            at = count + 1 + split.dim
            x = pad(x, split.at(at))
            x = jnp.moveaxis(x.reshape(*x.shape[:at], split.n, -1, *x.shape[at + 1 :]), at, count)
        x = self._exchanged(x.reshape(-1, *self.sharding.shard_shape))
        if self._uncut:
            bits = vary(as_bits(x), self._uncut)
            x = from_bits(lax.all_gather(bits, self._uncut, tiled=True, to="invarying"), x.dtype)
        slots = self._by_uncut(self.table).ravel()
        return _rows(x, np.argsort(slots)[np.count_nonzero(slots < 0) :])

    def _exchanged(self, x: jax.Array) -> jax.Array:
        if not self._cut:
            return x
        # Unless the parts are flat, XLA:CPU may give them different layouts and then fail.
        flat = vary(as_bits(x), self._cut).reshape(self.group.size(self._cut), -1)
        return from_bits(lax.all_to_all(flat, self._cut, 0, 0), x.dtype).reshape(x.shape)

    def records(self, dtype: DType, is_result: bool) -> Iterator[Collective]:
        """The collectives of `send_back` if `is_result`, and otherwise those of `fetch`."""
        kinds: dict[CollectiveKind, Axes] = {
            "all-to-all": self._cut,
            "all-gather": self._uncut * is_result,
        }
        elements = self.table.shape[1] * self.sharding.shard_size
        for kind, axes in kinds.items():
            elements *= (n := self.group.size(axes))
            if axes:
                member = Member(None, (elements,), Split(True, axes, n, 0))
                yield Collective(kind, axes, n, (member,), dtype)


def _rows(x: jax.Array, indices: Any) -> jax.Array:
    if isinstance(indices, np.ndarray) and np.array_equal(indices, np.arange(len(indices))):
        return x[: len(indices)]
    return x.at[indices].get(mode="promise_in_bounds")
