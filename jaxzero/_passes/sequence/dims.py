"""Finds the dimensions of a program's arrays that hold a split batch's tokens or sequences.

Two dimensions are *linked* if they are one factor of an operation, or if a loop or a branch passes
one on as the other. All that are linked get one `Layout`. It comes from an argument, or from the
slice or the reshape that has made the dimension out of others.

Any choice of layouts gives the same numbers, because `held` converts wherever one does not fit.
"""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jaxzero._ir.analysis import every_op, is_pure
from jaxzero._ir.cuts import factors_of, site_of
from jaxzero._ir.dataflow import flows
from jaxzero._ir.factors import Factor
from jaxzero._ir.graph import Block, Op, Value
from jaxzero._ir.primitives import DECOMPOSITIONS, RULES
from jaxzero._passes.sequence.forms import Form, Layout

_Dimension = tuple[Value, int]


def linking_factors(op: Op) -> list[Factor]:
    """The factors along which `op` can run on padded or reordered operands."""
    # A decomposition might never converge on what the padding holds.
    if op.name in DECOMPOSITIONS or not (op.outputs and is_pure(op)):
        return []
    if not all(map(_is_numeric, op.inputs + op.outputs)):
        return []
    lengths = ((x, x.lengths(site_of(op))) for x in factors_of(op))
    return [x for x, each in lengths if len(each) == 1 and min(each) > 1]


def passes_on(op: Op) -> bool:
    """Whether `op` only passes its operands on, to its bodies or to its results."""
    return bool(op.blocks) or op.name == "optimization_barrier"


class Dimensions:
    def __init__(self, block: Block) -> None:
        self._parents: dict[_Dimension, _Dimension] = {}
        self._layouts: dict[_Dimension, Layout] = {}
        ops = list(every_op(block))
        for first, *others in (linked for op in ops for linked in _links(op)):
            for other in others:
                self._parents[self._root(other)] = self._root(first)
        for x in block.arguments:
            for split in x.rows:
                self._choose(x, split.dim, Layout((x.shape[split.dim],), (split.at(0),)))
        for op in ops:
            if op.name == "reshape" and op.params["dimensions"] is None:
                self._through_reshape(*op.inputs, *op.outputs)
            elif not passes_on(op):
                self._through_resizing(op)

    def form(self, x: Value) -> Form:
        return Form(
            self._layouts.get(self._root((x, dim))) or Layout((n,)) for dim, n in enumerate(x.shape)
        )

    def _root(self, dimension: _Dimension) -> _Dimension:
        parents = self._parents
        while (parent := parents.get(dimension, dimension)) != dimension:
            parents[dimension] = dimension = parents.get(parent, parent)
        return dimension

    def _choose(self, x: Value, dim: int, layout: Layout) -> None:
        """The first layout stands. A dimension that is shorter than its devices gets none."""
        fits = all(layout.lengths[split.dim] >= split.n for split in layout.splits)
        if layout.splits and fits and _is_numeric(x):
            self._layouts.setdefault(self._root((x, dim)), layout)

    def _through_resizing(self, op: Op) -> None:
        """A slice, a concatenation or a convolution of tokens is split as they are."""
        if op.name not in RULES:
            return
        linked = {(i, dim) for x in linking_factors(op) for i, dim in enumerate(x.in_dims)}
        for i, x in enumerate(op.inputs):
            for dim, layout in enumerate(self.form(x)):
                if len(layout.lengths) == 1 and (i, dim) not in linked:
                    for y in (y for y in op.outputs if len(y.shape) == len(x.shape)):
                        self._choose(y, dim, layout._replace(lengths=(y.shape[dim],)))

    def _through_reshape(self, x: Value, y: Value) -> None:
        """A dimension of `y` merges some of those in the form of `x`, or is the start of one."""
        parts, before = dict[int, Layout](), 1  # By the number of elements that lie in front.
        for layout in self.form(x):
            for at, n in enumerate(layout.lengths):
                parts[before] = Layout((n,), tuple(s.at(0) for s in layout.splits if s.dim == at))
                before *= n
        for dim, length in enumerate(y.shape):
            start = math.prod(y.shape[:dim])
            if start not in parts or length <= 1:
                continue
            own = [x for at, x in parts.items() if start <= at < start * length]
            splits = sorted(split.at(at) for at, x in enumerate(own) for split in x.splits)
            layout = Layout(tuple(x.lengths[0] for x in own), tuple(splits))
            in_order = layout._replace(lengths=(length,))
            uses_axes_once = len({split.axes for split in splits}) == len(splits)
            if not any(split.dim for split in splits) and own[0].is_plain and in_order.is_plain:
                self._choose(y, dim, in_order)
            elif math.prod(layout.lengths) == length and uses_axes_once:
                self._choose(y, dim, layout)


def _links(op: Op) -> Iterator[list[_Dimension]]:
    if passes_on(op):
        # A `cond`'s index and a `while`'s predicate are scalars, and so link nothing.
        for x, y in flows(op):
            pairs = zip(*(reversed(range(len(each.shape))) for each in (x, y)), strict=False)
            yield from ([(x, i), (y, j)] for i, j in pairs)
        return
    for factor in linking_factors(op):
        operands = zip(op.inputs, factor.in_dims, strict=True)
        places = [*operands, *((y, factor.out_dim) for y in op.outputs)]
        yield [(x, dim) for x, dim in places if dim is not None]


def _is_numeric(x: Value) -> bool:
    """Whether `x` is an array that can be padded, unlike random keys, a `Ref` or an empty one."""
    if not (isinstance(x.aval, jax.core.ShapedArray) and x.size):
        return False
    return x.dtype != jax.dtypes.float0 and not jnp.issubdtype(x.dtype, jax.dtypes.extended)
