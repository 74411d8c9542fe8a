"""Guesses the dimension along which each value holds the rows of the batch.

The guess starts at the batch, and follows each operation's factors (see `_ir.factors`). Where there
are none, as for a custom kernel, it goes by the lengths of the dimensions. A wrong guess costs a
reshard, and never changes a result.
"""

from collections.abc import Mapping, Sequence

from jaxzero._ir.cuts import factor_for, factors_of, site_of
from jaxzero._ir.dataflow import Forward
from jaxzero._ir.factors import Dim
from jaxzero._ir.graph import Block, Op, Value
from jaxzero._ir.primitives import ELEMENTWISE, RULES, SIDE_BY_SIDE
from jaxzero._sharding.group import Group
from jaxzero._sharding.sharding import names_in
from jaxzero._sharding.types import Axes

Rows = dict[Value, int]


def find_rows(block: Block, given: Mapping[Value, int], axes: Axes, n: int) -> Rows:
    """Returns the dimension that holds each value's rows, starting from the `given` values.

    A value is left out unless the `n` devices along the mesh `axes` can split its rows evenly.
    """
    rows = {x: dim for x, dim in given.items() if _divides(x, dim, n)}
    _RowFinder(rows, axes, n).visit(block)
    return rows


def batch_rows(block: Block, group: Group) -> Rows:
    """`find_rows` over the data axes, from the arrays that are marked as the batch."""
    given = {x: x.rows for x in (*block.arguments, *block.captures) if x.rows is not None}
    return find_rows(block, given, group.context.data_axes, group.workers)


def summed_rows(op: Op, rows: Rows) -> Sequence[Dim] | None:
    """If `op` sums over the rows, returns the dimension of each operand that the sum runs along."""
    dims = [rows.get(x) for x in op.inputs]
    if op.name in ELEMENTWISE or all(dim is None for dim in dims):
        return None
    sums = (x for x in factors_of(op) if x.combine == "sum" and x.keeps(dims))
    return next((x.in_dims for x in sums), None)


def _divides(value: Value, dim: int, n: int) -> bool:
    return dim in range(len(value.shape)) and value.size > 0 and value.shape[dim] % n == 0


class _RowFinder(Forward[int]):
    def __init__(self, rows: Rows, axes: Axes, n: int) -> None:
        super().__init__(rows)
        self._axes, self._n = axes, n

    def transfer(self, op: Op) -> Sequence[Dim]:
        rows = self.facts
        if op.name in SIDE_BY_SIDE:
            return list(map(self.of, op.inputs[: len(op.outputs)]))
        if op.name in ELEMENTWISE:  # Most operations are, and need no search among factors.
            dims = {rows[x] for x in op.inputs if x in rows and x.shape == op.outputs[0].shape}
            if len(dims) == 1:
                return [*dims] * len(op.outputs)
        if not any(x in rows for x in op.inputs) or summed_rows(op, rows):
            return [None] * len(op.outputs)
        guesses = (
            (x, _declared(op, x, self._axes) or _inferred(op, x, rows, self._n)) for x in op.outputs
        )
        return [dims[0] if dims and _divides(x, dims[0], self._n) else None for x, dims in guesses]

    def join(self, a: Dim, b: Dim) -> Dim:
        """A carry that starts as zeros gets its rows in the first iteration."""
        return b if a is None else a

    def shifted(self, fact: int, by: int) -> Dim:
        return fact + by if fact + by >= 0 else None


def _declared(op: Op, output: Value, axes: Axes) -> list[int]:
    """Returns the dimensions that a sharding constraint, or the type of `output`, has on `axes`."""
    is_constraint = op.name == "sharding_constraint"
    sharding = op.params["sharding"] if is_constraint else getattr(output.aval, "sharding", None)
    entries = enumerate(getattr(getattr(sharding, "spec", None), "partitions", ()))
    named = ((dim, entry) for dim, entry in entries if isinstance(entry, str | tuple))
    return [dim for dim, entry in named if set(names_in(entry)) & set(axes)]


def _inferred(op: Op, output: Value, rows: Rows, n: int) -> list[int]:
    """Returns the dimensions of `output` that may hold its rows, the likeliest first."""
    dims = [rows.get(x) for x in op.inputs]
    if op.name in RULES and (factor := factor_for(op.name, site_of(op), dims, n)):
        return [] if factor.out_dim is None else [int(factor.out_dim)]
    # A convolution changes its features and may move them, so a guess by shape would mislead.
    if op.name == "conv_general_dilated":
        return []
    source = max((x for x in op.inputs if x in rows), key=lambda x: x.size)
    dim, shape = rows[source], output.shape
    if len(shape) == len(source.shape):
        return [dim]
    even = (d for d, length in enumerate(shape) if length % n == 0)
    return sorted(even, key=lambda d: shape[d] != source.shape[dim])
