"""Where the chips along a mesh axis sit on a TPU's grid of links."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
from jax.sharding import Mesh

from jaxzero._core.group import Group
from jaxzero._core.types import Axes, Shape


@dataclasses.dataclass(frozen=True)
class Grid:
    """Devices that fill a box of chips. Results never depend on whether it is the true one.

    Attributes:
        shape: The number of devices along each physical axis that has more than one.
        devices: The index along the mesh axes of the device at each place, in row-major order.
        mean_hops: The mean number of links between two of them, with no link that wraps around.
    """

    shape: Shape
    devices: tuple[int, ...]
    mean_hops: float

    def lines(self, axis: int) -> list[list[int]]:
        """The groups of devices that lie along one physical axis."""
        box = np.moveaxis(np.reshape(self.devices, self.shape), axis, -1)
        return box.reshape(-1, self.shape[axis]).tolist()


def grid_of(group: Group, axes: Axes) -> Grid | None:
    """None if devices are hidden, as they are while tracing unless `zero` was given the mesh."""
    mesh = group.context.mesh
    if not isinstance(mesh, Mesh) or mesh.shape_tuple != group.mesh.shape_tuple:
        return None
    return _grid_of_mesh(mesh, axes)


@functools.lru_cache(maxsize=16)
def _grid_of_mesh(mesh: Mesh, axes: Axes) -> Grid | None:
    if not hasattr(mesh.devices.flat[0], "core_on_chip"):
        return None
    dims = [mesh.axis_names.index(axis) for axis in axes]
    devices = np.moveaxis(mesh.devices, dims, range(-len(dims), 0))
    rows = devices.reshape(-1, math.prod(mesh.shape[axis] for axis in axes))
    grids = {grid_at([(*d.coords, d.core_on_chip) for d in row]) for row in rows}
    return grids.pop() if len(grids) == 1 else None


def grid_at(coords: Sequence[Sequence[int]]) -> Grid | None:
    """The grid of devices that have these coordinates, if they fill one."""
    n, columns = len(coords), [column for column in np.transpose(coords) if np.ptp(column)]
    # With the axis that changes last in front, the devices are most often in order already.
    columns.sort(key=lambda column: -np.flatnonzero(np.diff(column))[0])
    shape = tuple(len(set(column)) for column in columns)
    if n == 1 or math.prod(shape) != n or len(set(map(tuple, coords))) != n:
        return None
    hops = sum(abs(column[:, None] - column).sum() for column in columns) / (n * (n - 1))
    return Grid(shape, tuple(np.lexsort(columns[::-1]).tolist()), float(hops))
