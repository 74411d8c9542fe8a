"""Guesses how the data axes split each value, which is usually along the rows of the batch.

A long sequence is split along its tokens, and those then count as its *rows*. Some data axes may
also split the sequences and others their tokens, so a value can have two splits.

The guess starts at the batch, and follows each operation's factors (see `_ir.factors`). Where there
are none, as for a custom kernel, it goes by the lengths of the dimensions. A wrong guess costs a
reshard, and never changes a result.
"""

import math
from collections.abc import Collection, Mapping, Sequence

from jaxzero._ir.analysis import every_op
from jaxzero._ir.cuts import factor_for, factors_of, site_of
from jaxzero._ir.dataflow import Forward
from jaxzero._ir.factors import Dim
from jaxzero._ir.graph import Block, Op, Value
from jaxzero._ir.primitives import ELEMENTWISE, RULES, SIDE_BY_SIDE
from jaxzero._sharding.batches import token_axes
from jaxzero._sharding.sharding import Sharding, Splits, names_in
from jaxzero._sharding.types import Axes


class Rows(dict[Value, Splits]):
    """The splits of each value of `block` that has any, over data axes of `n` devices in all.

    They start from the `rows` of its arguments, and of the constraints that `sequence` has added.
    XLA splits tokens even where the devices do not divide them. Those count only if `unevenly`.
    """

    def __init__(self, block: Block, n: int, unevenly: bool = False) -> None:
        pinned = (op.outputs[0] for op in every_op(block) if op.name == "sharding_constraint")
        given = {x: x.rows for x in (*block.arguments, *block.captures, *pinned) if x.rows}
        super().__init__(spread(block, given, sequence_axes(block) if unevenly else ()))
        self._n = n

    def parts(self, x: Value, dim: Dim = None) -> int:
        """The number of devices that share `x`, or only its dimension `dim`."""
        return math.prod(split.n for split in self.get(x, ()) if dim in (None, split.dim))

    def summed_by(self, op: Op) -> list[Splits] | None:
        """If `op` sums over all of the rows, returns how each operand is split along the sum."""
        if op.name in ELEMENTWISE:
            return None
        held = [{split.at(0): split.dim for split in self.get(x, ())} for x in op.inputs]
        splits = sorted({split for each in held for split in each})
        if not splits or math.prod(split.n for split in splits) != self._n:
            return None
        found: list[Splits] = [()] * len(held)
        for split in splits:
            if (dims := summed_dims(op, [each.get(split) for each in held])) is None:
                return None
            pairs = zip(found, dims, strict=True)
            found = [old if dim is None else (*old, split.at(dim)) for old, dim in pairs]
        shardings = map(Sharding, (x.shape for x in op.inputs), found)
        return None if any(x.is_padded for x in shardings) else found


def spread(
    block: Block, given: Mapping[Value, Splits], uneven: Collection[str] = ()
) -> dict[Value, Splits]:
    """Returns the splits of the values of `block`, if those that are `given` have these."""
    found: dict[Value, Splits] = {}
    for split in sorted({split.at(0) for splits in given.values() for split in splits}):
        dims = {x: own.dim for x, splits in given.items() for own in splits if own.at(0) == split}
        for x, dim in find_rows(block, dims, split.axes, split.n, split.axes[0] in uneven).items():
            found[x] = (*found.get(x, ()), split.at(dim))
    return found


def find_rows(
    block: Block, given: Mapping[Value, int], axes: Axes, n: int, unevenly: bool = False
) -> dict[Value, int]:
    """Follows one split, over the `n` devices along `axes`. Returns the dimension that it cuts.

    A value is left out unless the devices can split its rows evenly, or may do so `unevenly`.
    """
    finder = _RowFinder(given, axes, n, unevenly)
    finder.visit(block)
    return finder.facts


def summed_dims(op: Op, dims: Sequence[Dim]) -> Sequence[Dim] | None:
    """If `op` sums along these `dims` of its operands, returns where every operand has that sum."""
    if all(dim is None for dim in dims):
        return None
    sums = (x for x in factors_of(op) if x.combine == "sum" and x.keeps(dims))
    return next((x.in_dims for x in sums), None)


class _RowFinder(Forward[int]):
    def __init__(self, given: Mapping[Value, int], axes: Axes, n: int, unevenly: bool) -> None:
        self._axes, self._n, self._unevenly = axes, n, unevenly
        self._given = {x: dim for x, dim in given.items() if self._divides(x, dim)}
        super().__init__(self._given.copy())

    def _divides(self, x: Value, dim: int) -> bool:
        if dim not in range(len(x.shape)) or not x.size:
            return False
        return x.shape[dim] % self._n == 0 or (self._unevenly and x.shape[dim] > self._n)

    def transfer(self, op: Op) -> Sequence[Dim]:
        rows = self.facts
        if op.name == "sharding_constraint" and op.outputs[0] in self._given:
            return [self._given[op.outputs[0]]]
        if op.name in SIDE_BY_SIDE:
            return list(map(self.of, op.inputs[: len(op.outputs)]))
        if op.name in ELEMENTWISE:  # Most operations are, and need no search among factors.
            dims = {rows[x] for x in op.inputs if x in rows and x.shape == op.outputs[0].shape}
            if len(dims) == 1:
                return [*dims] * len(op.outputs)
        if not any(x in rows for x in op.inputs) or summed_dims(op, [*map(self.of, op.inputs)]):
            return [None] * len(op.outputs)
        guesses = (
            (x, _declared(op, x, self._axes) or _inferred(op, x, rows, self._n)) for x in op.outputs
        )
        return [dims[0] if dims and self._divides(x, dims[0]) else None for x, dims in guesses]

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


def _inferred(op: Op, output: Value, rows: Mapping[Value, int], n: int) -> list[int]:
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


def sequence_axes(block: Block) -> set[str]:
    return token_axes(x.rows for x in block.arguments)
