"""Chooses the levels of a collective, and how each one is sent.

For bfloat16 gradients on 4 nodes of 8 GPUs, which are summed in float32:

    level           groups      kind              sends
    inside          4 of 8      all-to-all        bfloat16, and sums in float32 on arrival
    between nodes   8 of 4      reduce-scatter    float32, or an all-to-all of `internode_dtype`

On a TPU, a reduce-scatter inside a slice has a level for each axis of the grid of chips. Over the
whole grid at once, the compiler would make an all-reduce of it, at twice the bytes.
"""

import jax.numpy as jnp

from jaxzero._comm.backends import backend_of
from jaxzero._comm.levels import Groups, Level, Levels, along
from jaxzero._comm.rounding import CODES
from jaxzero._comm.topology import (
    Nodes,
    grid_of,
    is_in_mesh_order,
    nodes_along,
    require_whole_nodes,
)
from jaxzero._sharding.dtypes import is_narrow
from jaxzero._sharding.group import Group
from jaxzero._sharding.sharding import Sharding, Split
from jaxzero._sharding.types import Axes, DType


def sum_dtype(group: Group, dtype: DType) -> DType:
    """The dtype in which gradients of `dtype` are added up."""
    return dtype if _keeps_its_dtype(dtype) else group.context.reduce_dtype


def routed_nodes(group: Group, axes: Axes) -> Nodes:
    """The nodes along `axes`, or a single one if the settings ask for flat collectives."""
    is_routed = group.context.transport == "auto" or group.context.internode_dtype
    return nodes_along(group, axes) if is_routed else Nodes(1, group.size(axes))


def by_node(group: Group, sharding: Sharding) -> Sharding:
    """The sharding that an array has between the two levels. With one level, it is `sharding`."""
    zero = sharding.zero
    count = routed_nodes(group, zero.axes).count if zero and not zero.is_one_level else 1
    return sharding.by_node(count) if count > 1 else sharding


def leaves_model_to_compiler(group: Group) -> bool:
    """The backend says so for one node. Its compiler knows neither two levels nor rounding."""
    axes = group.context.data_axes if group.context.internode_dtype else group.axes
    return backend_of(group).leaves_model_to_compiler and routed_nodes(group, axes).count == 1


def for_gather(group: Group, split: Split, dtype: DType) -> Levels:
    """The levels of an all-gather, which runs them last to first."""
    nodes = _nodes_of(group, split)
    inside = [Level("all-gather", nodes.size, _inside(nodes), dtype)]
    across = [Level("all-gather", nodes.count, _across(nodes), dtype, crosses=True)]
    return _of_split(split, nodes, inside, across)


def for_scatter(group: Group, split: Split, dtype: DType) -> Levels:
    """The levels that sum terms of `dtype`, and leave each device with its shard of the sum."""
    nodes, total = _nodes_of(group, split), sum_dtype(group, dtype)
    widening, transport = total.itemsize / dtype.itemsize, group.context.transport
    if transport == "auto":
        on_arrival = nodes.size > 1 and backend_of(group).sums_on_arrival(
            group, split.axes, widening
        )
    else:
        on_arrival = transport == "all_to_all"
    if on_arrival:
        inside = [
            Level("all-to-all", nodes.size, _inside(nodes), dtype if widening >= 1 else total)
        ]
    else:
        lines = _lines(group, split.axes, nodes) or [_inside(nodes)]
        inside = [Level("reduce-scatter", len(x[0]) if x else nodes.size, x, total) for x in lines]
    terms = total if nodes.size > 1 and split.inner == 1 else dtype
    across = _crossing(group, split.axes, nodes, terms, _keeps_its_dtype(dtype))
    return _of_split(split, nodes, inside, [across])


def for_replicas(group: Group, axes: Axes, dtype: DType) -> Levels:
    """The levels of the replicas' all-reduce, or none if it is one `psum`.

    The sum is scattered by these levels, and then gathered by them in reverse.
    """
    nodes, total = routed_nodes(group, axes), sum_dtype(group, dtype)
    across = _crossing(group, axes, nodes, total, _keeps_its_dtype(dtype))
    if nodes.count == 1 or (nodes.size == 1 and across.dtype == total and not across.code):
        return ()
    return (Level("reduce-scatter", nodes.size, _inside(nodes), total),) * (nodes.size > 1) + (
        across,
    )


def _crossing(group: Group, axes: Axes, nodes: Nodes, dtype: DType, is_exact: bool) -> Level:
    """The level that sums terms of `dtype` between nodes."""
    total, wanted = sum_dtype(group, dtype), None if is_exact else group.context.internode_dtype
    if wanted:
        require_whole_nodes(group, axes)
    level = Level("all-to-all", nodes.count, _across(nodes), total, crosses=True)
    if wanted in CODES:
        return level._replace(code=CODES[str(wanted)])
    if is_narrow(total) or (dtype.itemsize >= total.itemsize and not wanted):
        is_summed_on_the_way = backend_of(group).scatters_between_nodes
        return level._replace(kind="reduce-scatter") if is_summed_on_the_way else level
    return level._replace(dtype=jnp.dtype(wanted) if wanted and not is_narrow(dtype) else dtype)


def _keeps_its_dtype(dtype: DType) -> bool:
    return dtype == jnp.float64 or jnp.issubdtype(dtype, jnp.complexfloating)


def _nodes_of(group: Group, split: Split) -> Nodes:
    if not split.is_one_level:
        return routed_nodes(group, split.axes)
    return Nodes(split.outer, split.n) if split.outer > 1 else Nodes(split.n, split.inner)


def _of_split(split: Split, nodes: Nodes, inside: list[Level], across: list[Level]) -> Levels:
    """Leaves out a level that `split` does not cover, or that has a single device."""
    has_inside = nodes.count == 1 or (nodes.size > 1 and split.inner == 1)
    return (*inside * has_inside, *across * (nodes.count > 1 and split.outer == 1))


def _inside(nodes: Nodes) -> Groups | None:
    return along(nodes, range(nodes.count * nodes.size), 1) if nodes.count > 1 else None


def _across(nodes: Nodes) -> Groups | None:
    return along(nodes, range(nodes.count * nodes.size), 0) if min(nodes) > 1 else None


def _lines(group: Group, axes: Axes, nodes: Nodes) -> list[Groups | None]:
    """For each axis of a TPU's grid, the lines of chips along it, in all the nodes."""
    is_routed = group.context.transport == "auto" and is_in_mesh_order(group, axes)
    if not (is_routed and (grid := grid_of(group, axes))):
        return []
    devices = [node * nodes.size + i for node in range(nodes.count) for i in grid.devices]
    return [along((nodes.count, *grid.shape), devices, 1 + i) for i in range(len(grid.shape))]
