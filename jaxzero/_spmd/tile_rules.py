"""The ways in which an operation can run on one tile of its operands at a time.

A tile is a shard in time, so the partitioner's rules say where a cut dimension goes. A tile has no
padding, which allows a few more rules.
"""

import dataclasses
from collections.abc import Iterator

from jaxzero._core.sharding import replace_at
from jaxzero._core.types import Shape
from jaxzero._ir.graph import Op
from jaxzero._spmd.rules import RULES, Dim, Local, Rule, Site
from jaxzero._spmd.stack_rules import STACK_RULES


@dataclasses.dataclass(slots=True)
class _Tile(Site):
    """A dimension is cut into `n` equal parts, of which a tile has `size`."""

    size: int = 1

    def part(self, shape: Shape, dim: Dim) -> Shape:
        if dim is None or shape[dim] == 1:  # As in a gather's window, along a batch dimension.
            return shape
        return replace_at(shape, dim, shape[dim] // self.n * self.size)


def ways_to_tile(op: Op, n: int, size: int = 1) -> list[Local]:
    """Each gives a tile of the results, or else a term of their sum over the tiles."""
    if op.name not in TILE_RULES or op.blocks:
        return []
    shapes, out = [x.shape for x in op.inputs], op.outputs[0].shape
    site = _Tile(op, op.params, shapes, out, n, lambda: None, size)
    probes = (
        [dim if i == at else None for i in range(len(shapes))]
        for at, shape in enumerate(shapes)
        for dim in range(len(shape))
    )
    found = (*(TILE_RULES[op.name](site, dims) for dims in probes), *_new_dimensions(site))

    def divides(way: Local) -> bool:
        pairs = zip([*shapes, out], [*way.in_dims, way.out_dim], strict=True)
        return all(dim is None or (shape[dim] and shape[dim] % n == 0) for shape, dim in pairs)

    return [way for way in found if way and way.combine in (None, "sum") and divides(way)]


def way_to_tile(rule: Rule, op: Op, n: int, at: int, dim: int) -> Local | None:
    """The way in which operand `at` is cut into `n` parts along `dim`, if `rule` has one."""
    shapes = [x.shape for x in op.inputs]
    site = _Tile(op, op.params, shapes, op.outputs[0].shape, n, lambda: None)
    way = rule(site, [dim if i == at else None for i in range(len(shapes))])
    return way if way and way.in_dims[at] == dim else None


def _new_dimensions(site: Site) -> Iterator[Local]:
    """Along these a result can be cut with no operand being cut."""
    if site.op.name in ("broadcast_in_dim", "iota"):
        dims = zip(site.params.get("broadcast_dimensions", ()), *site.shapes[:1], strict=True)
        carried = {dim for dim, length in dims if length > 1}
        for dim in (dim for dim in range(len(site.out)) if dim not in carried):
            yield Local([None] * len(site.shapes), dim, {"shape": site.part(site.out, dim)})


def _dot_general(site: Site, dims: list[Dim]) -> Local | None:
    """A narrow sum over tiles is fine, since it is taken in float32."""
    pairs = zip(*site.params["dimension_numbers"][0], strict=True)
    summed = (pair for pair in pairs if dims[0] == pair[0] or dims[1] == pair[1])
    pair = next(summed, None)
    return Local(pair, None, combine="sum") if pair else RULES["dot_general"](site, dims)


def _convolution(site: Site, dims: list[Dim]) -> Local | None:
    lhs, rhs, out = site.params["dimension_numbers"]
    if dims[0] == lhs[0] and site.params["batch_group_count"] == 1:
        return Local([lhs[0], None], out[0])
    # To a kernel's gradient, the rows are the features.
    if dims[0] == lhs[1] and site.params["feature_group_count"] == 1:
        return Local([lhs[1], rhs[1]], None, combine="sum")
    return None


def _windows(site: Site, dims: list[Dim]) -> Local | None:
    dim = next(dim for dim in dims if dim is not None)
    names = ("window_dimensions", "window_strides", "base_dilation")
    is_single = all(site.params[name][dim] == 1 for name in names if name in site.params)
    return (
        Local([dim] * len(dims), dim)
        if is_single and not any(site.params["padding"][dim])
        else None
    )


TILE_RULES: dict[str, Rule] = {
    **{name: rule for name, rule in STACK_RULES.items() if name != "optimization_barrier"},
    **dict.fromkeys(["copy", "iota", "name", "reshard", "sharding_constraint"], RULES["neg"]),
    **dict.fromkeys(["reduce_window_max", "reduce_window_min", "reduce_window_sum"], _windows),
    "conv_general_dilated": _convolution,
    "dot_general": _dot_general,
    "select_and_scatter_add": _windows,
}
