"""How one primitive runs on a microbatch's rows.

A microbatch is a tile of the batch, so the rules for tiles say where its rows go. This module adds
the operations that move rows about but keep each within its microbatch.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive, primitives

from jaxzero._core.sharding import replace_at
from jaxzero._ir.analysis import known_integers
from jaxzero._ir.graph import Op, Value
from jaxzero._passes.microbatches.kinds import SHARED, Kind, rows
from jaxzero._spmd.rules import Dim, Local, Rule, Site
from jaxzero._spmd.tile_rules import TILE_RULES, way_to_tile

_OF_JAX = {
    x.name
    for module in (primitives, jax.lax, jax.lax.linalg)
    for x in vars(module).values()
    if isinstance(x, Primitive)
} | {"all_gather_invariant", "psum_invariant", "ragged_dot_general", "reduce_scatter"}
_CALLS = {
    "cond",
    "custom_jvp_call",
    "custom_linear_solve",
    "custom_vjp_call",
    "device_put",
    "jit",
    "random_gamma",
}


class Way(NamedTuple):
    """An operation as a microbatch runs it.

    Attributes:
        operands: What it takes of each operand.
        result: The kind of its results.
        params: The parameters that change.
        ignores: Operands that may differ from their twins, since the way makes up for that.
        column: For a lookup by row, the column of the indices that holds the rows' positions.
        sees: The statistics and routings for whose sake it is the microbatch's own operation.
        is_twin: Whether its results are those of its twin, whatever that reads.
    """

    operands: Sequence[Kind]
    result: Kind
    params: dict[str, Any] = {}  # noqa: RUF012  It is never changed.
    ignores: Sequence[Value] = ()
    column: int | None = None
    sees: Sequence[Op] = ()
    is_twin: bool = False


def is_kernel(op: Op) -> bool:
    """Whether `op` is a call or a foreign primitive, which only its twin can run on fewer rows."""
    return not (op.blocks or op.name in _RULES) and (op.name in _CALLS or op.name not in _OF_JAX)


def way_through(op: Op, at: int, kind: Kind, count: int) -> Way | None:
    """How `op` runs if operand `at` has these rows, unless it needs other microbatches' too."""
    if op.name == "reshape":
        return None if kind.window else _reshape(op, kind, count)
    if op.name in _RULES and (local := way_to_tile(_RULES[op.name], op, count, at, kind.dim)):
        return as_way(local, kind)
    if op.name == "gather" or op.name.startswith("scatter"):
        # Regrouped rows may be in any microbatch, so each must look up itself.
        parts = op.inputs[0].shape[kind.dim] if kind.window and at == 0 else count
        return _by_position(op, kind, parts) if at == 0 else None
    if kind.window:
        return None
    if op.name == "concatenate":
        return _concatenate(op, run_length(op.inputs[at], kind, count), kind, count)
    if op.name in ("slice", "split") and at == 0:
        return (_slice if op.name == "slice" else _split)(op, kind, count)
    return None


def as_way(local: Local, kind: Kind) -> Way:
    """For rows that are laid out as those of `kind`, but for their dimension."""
    kind = kind.but(factors=())
    operands = [SHARED if dim is None else kind.but(dim=dim) for dim in local.in_dims]
    if local.out_dim is None:
        return Way(operands, Kind("term", combine=local.combine or "sum"), local.params)
    return Way(operands, kind.but(dim=local.out_dim), local.params)


def run_length(x: Value, kind: Kind, count: int) -> int:
    """How many consecutive positions belong to one microbatch."""
    return x.shape[kind.dim] // (kind.runs * count)


def _reshape(op: Op, kind: Kind, count: int) -> Way | None:
    """A reshape keeps the order of the elements, and so the number of runs before each."""
    (x,), (y,) = op.inputs, op.outputs
    if op.params["dimensions"] is not None or not y.size:
        return None
    before = math.prod(x.shape[: kind.dim]) * kind.runs
    for dim, length in enumerate(y.shape):
        runs, rest = divmod(before, math.prod(y.shape[:dim]))
        if not rest and length % (runs * count) == 0:
            result = rows(dim, runs)
            return Way([kind], result, {"new_sizes": result.shape_of(y, count)})
    return None


def _concatenate(op: Op, run: int, kind: Kind, count: int) -> Way | None:
    lengths = [x.shape[kind.dim] for x in op.inputs]
    if any(not length or length % (run * count) for length in lengths):
        return None
    operands = [rows(kind.dim, length // (run * count)) for length in lengths]
    return Way(operands, rows(kind.dim, sum(x.runs for x in operands)))


def _split(op: Op, kind: Kind, count: int) -> Way | None:
    """Into equal parts that each have rows of every microbatch."""
    sizes = op.params["sizes"]
    if len(set(sizes)) > 1 or kind.runs % len(sizes):
        return None
    smaller = tuple(size // count for size in sizes)
    return Way([kind], rows(kind.dim, kind.runs // len(sizes)), {"sizes": smaller})


def _slice(op: Op, kind: Kind, count: int) -> Way | None:
    """Of whole runs through the microbatches, or of every n-th row, as `x[1::2]` is."""
    (x,), (y,), dim, run = op.inputs, op.outputs, kind.dim, run_length(op.inputs[0], kind, count)
    starts, limits = op.params["start_indices"], op.params["limit_indices"]
    stride = op.params["strides"][dim] if op.params["strides"] else 1
    skipped, first = divmod(starts[dim], run * count)
    runs, rest = divmod(y.shape[dim] * stride, run * count)
    if rest or not runs or first >= stride or run % stride or not x.size:
        return None
    params = {
        "start_indices": replace_at(starts, dim, skipped * run + first),
        "limit_indices": replace_at(limits, dim, (skipped + runs) * run),
    }
    return Way([kind], rows(dim, runs), params)


def _by_position(op: Op, kind: Kind, count: int) -> Way | None:
    """For `x[arange(len(x)), labels]`: constant indices that each stay within a microbatch."""
    (x, indices, *updates), numbers = op.inputs, op.params["dimension_numbers"]
    if op.name == "gather":
        indexed, dropped = numbers.start_index_map, numbers.collapsed_slice_dims
        windows, window_dims = op.outputs[0], numbers.offset_dims
    else:
        indexed, dropped = numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims
        windows, window_dims = updates[0], numbers.update_window_dims
    if kind.dim not in indexed or kind.dim not in dropped or numbers.operand_batching_dims:
        return None
    source, positions = _column(indices, column := indexed.index(kind.dim))
    if positions is None or positions.min() < 0 or positions.max() >= x.shape[kind.dim]:
        return None
    owners = positions // run_length(x, kind, count) % count
    points = [dim for dim in range(len(windows.shape)) if dim not in window_dims]
    for dim, length in enumerate(owners.shape):
        run, rest = divmod(length, kind.runs * count)
        if not rest and np.all(np.moveaxis(owners, dim, -1) == np.arange(length) // run % count):
            of_indices, of_windows = kind.but(dim=dim), kind.but(dim=points[dim])
            operands = [kind, of_indices, *[of_windows] * len(updates)]
            return Way(operands, kind if updates else of_windows, ignores=[source], column=column)
    return None


def _column(indices: Value, column: int) -> tuple[Value, np.ndarray | None]:
    """The array that holds a column of `indices`, and that column if it is constant."""
    op = indices.source
    is_joined = op and op.name == "concatenate" and op.params["dimension"] == len(indices.shape) - 1
    if op and is_joined and len(op.inputs) == indices.shape[-1]:
        indices, column = op.inputs[column], 0
    known = known_integers(indices) if indices.size else None
    return indices, None if known is None else known[..., column]


def local_positions(indices: jax.Array, column: int, x: Value, kind: Kind, count: int) -> jax.Array:
    """`indices` into all of `x`, as indices into a microbatch's rows of it."""
    run = run_length(x, kind, count)
    local = indices // (run * count) * run + indices % run
    is_column = np.arange(indices.shape[-1]) == column
    return jax.numpy.where(is_column.reshape(*[1] * (indices.ndim - 1), -1), local, indices)


def _scatter_add(site: Site, dims: list[Dim]) -> Local | None:
    """Each microbatch's updates give a term, which also holds the first operand."""
    numbers, (_, of_indices, of_updates) = site.params["dimension_numbers"], dims
    points = [dim for dim in range(len(site.shapes[2])) if dim not in numbers.update_window_dims]
    for at, dim in enumerate(points):
        is_cut = at == of_indices or dim == of_updates
        if is_cut and at not in numbers.scatter_indices_batching_dims:
            return Local([None, at, dim], None, combine="sum")
    return TILE_RULES["scatter-add"](site, dims)


def _of_keys(site: Site, dims: list[Any]) -> Local | None:
    """For an operation on random keys, which adds or removes last dimensions only."""
    (dim,) = dims
    return Local(dims, dim) if site.shapes[0][: dim + 1] == site.out[: dim + 1] else None


def _fft(site: Site, dims: list[Any]) -> Local | None:
    is_batch = dims[0] < len(site.out) - len(site.params["fft_lengths"])
    return Local(dims, dims[0]) if is_batch else None


def _over_vmap(name: str) -> Rule:
    """A collective over an axis of `vmap` is a reduction. One over the mesh has no rule."""

    def rule(site: Site, dims: list[Dim]) -> Local | None:
        is_positional = all(isinstance(axis, int) for axis in site.params["axes"])
        return TILE_RULES[name](site, dims) if is_positional and len(dims) == 1 else None

    return rule


def _triangular_solve(site: Site, dims: list[Dim]) -> Local | None:
    """Each right-hand side is solved by itself."""
    sides = len(site.out) - (1 if site.params["left_side"] else 2)
    is_by_side = dims == [None, sides]
    return Local(dims, sides) if is_by_side else TILE_RULES["triangular_solve"](site, dims)


_ON_KEYS = ["random_bits", "random_seed", "random_split", "random_unwrap", "random_wrap"]
_RULES: dict[str, Rule] = {
    **TILE_RULES,
    **dict.fromkeys(_ON_KEYS, _of_keys),
    **dict.fromkeys(
        ["optimization_barrier", "pvary", "random_fold_in", "stage"], TILE_RULES["neg"]
    ),
    **dict.fromkeys(["scatter-max", "scatter-min"], TILE_RULES["scatter"]),
    "fft": _fft,
    "pmax": _over_vmap("reduce_max"),
    "pmin": _over_vmap("reduce_min"),
    "psum": _over_vmap("reduce_sum"),
    "scatter-add": _scatter_add,
    "triangular_solve": _triangular_solve,
}
