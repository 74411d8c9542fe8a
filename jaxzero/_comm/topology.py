"""Finds out how the devices along mesh axes are linked: in nodes, and in a TPU's grid.

JAX hides the devices while it traces, so they can be seen only if `zero` was given the mesh.
Otherwise, as under `pmap`, they are taken to be in JAX's own order. The answers only choose between
ways to send the same data, and where `internode_dtype` applies.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxzero._sharding.compat import platform_of
from jaxzero._sharding.group import Group
from jaxzero._sharding.types import Axes, Shape


class Nodes(NamedTuple):
    """The devices along mesh axes lie in `count` nodes, with `size` consecutive in each."""

    count: int  # type: ignore[assignment]
    size: int


@dataclasses.dataclass(frozen=True)
class Grid:
    """TPU devices whose coordinates fill a box.

    Attributes:
        shape: The number of devices along each physical axis that has more than one.
        devices: The index along the mesh axes of the device at each place, in row-major order.
        mean_hops: The mean number of links between two of them, with no link that wraps around.
    """

    shape: Shape
    devices: tuple[int, ...]
    mean_hops: float


def nodes_along(group: Group, axes: Axes) -> Nodes:
    """If the nodes are not runs of equally many devices, each device counts as a node."""
    n, devices = group.size(axes), _devices(group)
    if devices is None or n == 1:
        return Nodes(1, n)
    size = _run_length(devices, group.mesh.axis_sizes, group.mesh.axis_names, axes)
    return Nodes(n // size, size) if size == n or is_in_mesh_order(group, axes) else Nodes(n, 1)


def require_whole_nodes(group: Group, axes: Axes) -> None:
    """Refuses to round if `nodes_along` cuts a node up, since its inside would be rounded too."""
    if (devices := _devices(group)) is None:
        return
    sizes, names = group.mesh.axis_sizes, group.mesh.axis_names
    if nodes_along(group, axes).count > _most_nodes(devices, sizes, names, axes):
        raise ValueError(
            f"internode_dtype would round inside a node, since the devices along {axes} do not "
            "come node by node, equally many of each. Name the axes in the mesh's order "
            f"{names}, and keep the devices in the order of jax.devices()."
        )


def devices_in_a_node(group: Group) -> int:
    devices = _devices(group)
    nodes = 1 if devices is None else len(set(_node_numbers(devices, group.mesh.size)))
    return group.mesh.size // nodes


def are_nodes_known(group: Group) -> bool:
    """They are not for an abstract mesh with no `devices_per_node`, which counts as one node."""
    return _devices(group) is not None


def is_in_mesh_order(group: Group, axes: Axes) -> bool:
    """Whether `axes` are in the mesh's order, so that groups of devices can go by `axis_index`."""
    return axes == tuple(axis for axis in group.mesh.axis_names if axis in axes)


def grid_of(group: Group, axes: Axes) -> Grid | None:
    """The grid that each node's devices along `axes` form, if they do and can be seen."""
    mesh = _real_mesh(group)
    return None if mesh is None else _grid_of_mesh(mesh, axes, nodes_along(group, axes).size)


def _devices(group: Group) -> int | Mesh | tuple[Any, ...] | None:
    """What tells the nodes: their size, or else the mesh's devices."""
    if known := group.context.devices_per_node or _real_mesh(group):
        return known
    if group.mesh.size > jax.device_count() or platform_of(group.mesh) != jax.default_backend():
        return None
    return tuple(jax.devices()[: group.mesh.size])


@functools.lru_cache(maxsize=16)
def _node_numbers(devices: int | Mesh | tuple[Any, ...], count: int) -> Sequence[int]:
    """XLA gives one `slice_index` to a TPU slice, to an NVLink domain, or else to a host's GPUs."""
    if isinstance(devices, int | np.integer):
        return [i // devices for i in range(count)]
    return [
        x.process_index if x.platform == "cpu" else getattr(x, "slice_index", x.process_index)
        for x in (devices.devices.flat if isinstance(devices, Mesh) else devices)
    ]


@functools.lru_cache(maxsize=64)
def _run_length(devices: Any, sizes: Shape, names: Axes, axes: Axes) -> int:
    """The most consecutive devices along `axes` that share a node, wherever they are cut so."""
    rows = _rows_of_nodes(devices, sizes, names, axes)
    borders = np.flatnonzero(np.diff(rows).any(axis=0)) + 1
    return math.gcd(rows.shape[1], *borders.tolist())


@functools.lru_cache(maxsize=64)
def _most_nodes(devices: Any, sizes: Shape, names: Axes, axes: Axes) -> int:
    return max(len(set(row)) for row in _rows_of_nodes(devices, sizes, names, axes))


def _rows_of_nodes(devices: Any, sizes: Shape, names: Axes, axes: Axes) -> np.ndarray:
    return _rows(np.reshape(_node_numbers(devices, math.prod(sizes)), sizes), names, axes)


def _real_mesh(group: Group) -> Mesh | None:
    meshes = (mesh for mesh in (group.context.mesh, group.mesh) if isinstance(mesh, Mesh))
    return next((mesh for mesh in meshes if mesh.shape_tuple == group.mesh.shape_tuple), None)


def _rows(devices: np.ndarray, names: Axes, axes: Axes) -> np.ndarray:
    """A matrix with a row for each set of devices that communicate along `axes`."""
    dims = [names.index(axis) for axis in axes]
    size = math.prod(devices.shape[dim] for dim in dims)
    return np.moveaxis(devices, dims, range(-len(dims), 0)).reshape(-1, size)


@functools.lru_cache(maxsize=16)
def _grid_of_mesh(mesh: Mesh, axes: Axes, size: int) -> Grid | None:
    if not hasattr(mesh.devices.flat[0], "core_on_chip"):
        return None
    rows = _rows(mesh.devices, mesh.axis_names, axes).reshape(-1, size)
    grids = {grid_at([(*d.coords, d.core_on_chip) for d in row]) for row in rows}
    return grids.pop() if len(grids) == 1 else None


def grid_at(coords: Sequence[Sequence[int]]) -> Grid | None:
    """The grid of devices that have these coordinates, if they fill one."""
    n, columns = len(coords), [column for column in np.transpose(coords) if np.ptp(column)]
    # Putting the slowest-changing coordinate first usually leaves the devices in their own order,
    # so that no buffer has to be permuted.
    columns.sort(key=lambda column: -np.flatnonzero(np.diff(column))[0])
    shape = tuple(len(set(column)) for column in columns)
    if n == 1 or math.prod(shape) != n or len(set(map(tuple, coords))) != n:
        return None
    hops = sum(abs(column[:, None] - column).sum() for column in columns) / (n * (n - 1))
    return Grid(shape, tuple(np.lexsort(columns[::-1]).tolist()), float(hops))
