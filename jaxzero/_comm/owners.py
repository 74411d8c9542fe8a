"""From shards of many arrays to a few of those arrays whole, and back."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxzero._comm.collectives import Collective, Kind, Member
from jaxzero._core.compat import vary
from jaxzero._core.dtypes import as_bits, from_bits
from jaxzero._core.group import Group
from jaxzero._core.shard import pad
from jaxzero._core.sharding import Sharding, Split, others
from jaxzero._core.types import Axes, DType


@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    """Like arrays, each of which has one owner among the devices along `axes`.

    Attributes:
        group: The devices.
        axes: Those of the mesh that the owners lie along.
        table: For each device along them, the numbers of its arrays, and -1 for an empty slot.
        sharding: That of one array. Along an axis that does not split it, nothing is fetched, and
            results are gathered.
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
        """A row for each place along the uncut axes, with the slots of the devices there."""
        order = [*map(self.axes.index, self._uncut + self._cut), len(self.axes)]
        grid = table.reshape(*(self.group.size((axis,)) for axis in self.axes), -1)
        return grid.transpose(order).reshape(self.group.size(self._uncut), -1)

    def own_row(self, table: np.ndarray) -> Any:
        """The entries of the devices that this one exchanges with."""
        rows = self._by_uncut(table)
        return jnp.asarray(rows)[lax.axis_index(self._uncut)] if self._uncut else rows[0]

    def fetch(self, shards: jax.Array) -> jax.Array:
        """This device's arrays, from its shard of each. An empty slot gets some other array."""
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
        """This device's shard of each array, from its own arrays."""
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
        # Unless it is flat, XLA:CPU may give parts different layouts, and fail.
        flat = vary(as_bits(x), self._cut).reshape(self.group.size(self._cut), -1)
        return from_bits(lax.all_to_all(flat, self._cut, 0, 0), x.dtype).reshape(x.shape)

    def records(self, dtype: DType, is_result: bool) -> Iterator[Collective]:
        """What `send_back` sends if it `is_result`, and else what `fetch` does."""
        kinds: dict[Kind, Axes] = {"all-to-all": self._cut, "all-gather": self._uncut * is_result}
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
