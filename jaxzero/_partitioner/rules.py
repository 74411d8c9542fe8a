"""How each primitive runs on shares.

A rule is given an operation and the axis on which each operand is split, at least one of them
being so. It returns `None` where it does not apply.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxzero._core.sharding import Shape, Split, Splitter, replace_at
from jaxzero._partitioner.graph import ELEMENTWISE, Op, Value

Axis = int | None


@dataclasses.dataclass(slots=True)
class Local:
    """An operation as one device performs it.

    Attributes:
        takes: The axis on which each operand must be split.
        gives: The axis on which the results are.
        run: Computes the results.
        padding: What the operands' padding must hold, if that matters.
        combine: "sum", "max" or "min" if the result has yet to be reduced across devices.
    """

    takes: Sequence[Axis]
    gives: Axis
    run: Callable[..., list[Any]]
    padding: Any = None
    combine: str | None = None


Rule = Callable[[Op, list[Axis], Splitter], Local | None]


def _share_shape(value: Value, axis: Axis, splitter: Splitter) -> Shape:
    return Split(value.shape, axis, splitter.n).share_shape


def _without(axis: int, removed: Sequence[int]) -> int:
    return axis - sum(other < axis for other in removed)


def _elementwise(op: Op, axes: list[Axis], splitter: Splitter) -> Local | None:
    (out,) = op.outputs
    held = [
        a for x, a in zip(op.inputs, axes, strict=True) if x.shape == out.shape and a is not None
    ]
    usual = splitter(out.shape, out.dtype).axis
    axis = held[0] if held and usual not in held else usual
    if axis is None:
        return None
    takes = [axis if x.shape and x.shape[axis] == out.shape[axis] else None for x in op.inputs]
    return Local(takes, axis, op.bind)


def _bitcast(op: Op, axes: list[Axis], splitter: Splitter) -> Local | None:
    return _elementwise(op, axes, splitter) if op.inputs[0].shape == op.outputs[0].shape else None


def _broadcast(op: Op, axes: list[Axis], splitter: Splitter) -> Local | None:
    (x,), (out,), (held,) = op.inputs, op.outputs, axes
    dims = op.params["broadcast_dimensions"]
    # A result that grows will meet others of its shape, so moving it is cheapest now.
    axis = dims[held] if out.size == x.size else splitter(out.shape, out.dtype).axis
    if axis is None:
        return None
    carried = axis in dims and x.shape[dims.index(axis)] == out.shape[axis]
    shape = _share_shape(out, axis, splitter)
    takes = [dims.index(axis) if carried else None]
    return Local(takes, axis, lambda x: [lax.broadcast_in_dim(x, shape, dims)])


def _reshape(op: Op, axes: list[Any], splitter: Splitter) -> Local | None:
    (x,), (out,), (held,) = op.inputs, op.outputs, axes
    if op.params.get("dimensions") is not None:
        return None
    for axis, length in enumerate(out.shape):
        starts_alike = math.prod(out.shape[:axis]) == math.prod(x.shape[:held])
        even = length % splitter.n == 0 and x.shape[held] % splitter.n == 0
        if starts_alike and (even or length == x.shape[held]):
            shape = _share_shape(out, axis, splitter)
            return Local(axes, axis, lambda x, shape=shape: [lax.reshape(x, shape)])
    return None


def _transpose(op: Op, axes: list[Axis], splitter: Splitter) -> Local:
    return Local(axes, op.params["permutation"].index(axes[0]), op.bind)


def _axes_in(op: Op, param: str) -> tuple[int, ...]:
    axes = op.params[param]
    return axes if isinstance(axes, tuple) else (axes,)


def _dropping(param: str) -> Rule:
    """For an operation that removes the axes in `param`, when the split axis is not among them."""

    def rule(op: Op, axes: list[Any], splitter: Splitter) -> Local | None:
        removed = _axes_in(op, param)
        return None if axes[0] in removed else Local(axes, _without(axes[0], removed), op.bind)

    return rule


def _along(param: str) -> Rule:
    """For an operation that mixes elements along the axes in `param` and no others."""

    def rule(op: Op, axes: list[Axis], splitter: Splitter) -> Local | None:
        axis = next(axis for axis in axes if axis is not None)
        if axis in _axes_in(op, param):
            return None
        return Local([axis] * len(axes), axis, op.bind)

    return rule


def _stack(op: Op, axes: list[Axis], splitter: Splitter) -> Local:
    axis = next(axis for axis in axes if axis is not None)
    return Local([axis] * len(axes), axis + (axis >= op.params["axis"]), op.bind)


def _tile(op: Op, axes: list[Any], splitter: Splitter) -> Local | None:
    return Local(axes, axes[0], op.bind) if op.params["reps"][axes[0]] == 1 else None


def _pad(op: Op, axes: list[Any], splitter: Splitter) -> Local | None:
    return None if any(op.params["padding_config"][axes[0]]) else Local(axes, axes[0], op.bind)


def _slice(op: Op, axes: list[Any], splitter: Splitter) -> Local | None:
    (x,), (out,), (axis,) = op.inputs, op.outputs, axes
    if out.shape[axis] != x.shape[axis] or x.shape[axis] == 1 or not out.size:
        return None
    limits = replace_at(op.params["limit_indices"], axis, _share_shape(x, axis, splitter)[axis])
    return Local(axes, axis, functools.partial(op.bind, limit_indices=limits))


def _dynamic_slice(op: Op, axes: list[Any], splitter: Splitter) -> Local | None:
    x, (out,), axis = op.inputs[0], op.outputs, axes[0]
    if out.shape[axis] != x.shape[axis] or not out.size:
        return None
    # The start on the split axis is clamped to 0, in a share as in the whole array.
    sizes = _share_shape(out, axis, splitter)
    return Local(axes, axis, functools.partial(op.bind, slice_sizes=sizes))


def _dynamic_update_slice(op: Op, axes: list[Axis], splitter: Splitter) -> Local | None:
    x, update, *starts = op.inputs
    axis = next(axis for axis in axes if axis is not None)
    if update.shape[axis] != x.shape[axis]:
        return None
    return Local([axis, axis, *[None] * len(starts)], axis, op.bind)


def _identity_of(combine: str, dtype: Any) -> Any:
    if combine == "sum":
        return 0
    if dtype == jnp.bool_:
        return combine == "min"
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).max if combine == "min" else jnp.iinfo(dtype).min
    return math.inf if combine == "min" else -math.inf


def _reduction(combine: str, booleans_only: bool = False) -> Rule:
    def rule(op: Op, axes: list[Axis], splitter: Splitter) -> Local | None:
        dtype = op.inputs[0].dtype
        if axes[0] not in op.params["axes"]:
            return _dropping("axes")(op, axes, splitter)
        # Complex numbers have no order, and most 8-bit floats no infinity to pad with.
        unordered = jnp.issubdtype(dtype, jnp.complexfloating) or dtype.name.startswith("float8")
        if (booleans_only and dtype != jnp.bool_) or (unordered and combine != "sum"):
            return None
        return Local(axes, None, op.bind, _identity_of(combine, dtype), combine)

    return rule


def _dot_general(op: Op, axes: list[Axis], splitter: Splitter) -> Local | None:
    contracted, batch = op.params["dimension_numbers"]

    def agree(pair: tuple[int, int]) -> bool:
        return all(held in (None, axis) for held, axis in zip(axes, pair, strict=True))

    for pair in filter(agree, zip(*contracted, strict=True)):
        # Rounding each device's part of a narrow sum would differ from rounding the sum.
        return Local(pair, None, op.bind, 0, "sum") if op.outputs[0].dtype.itemsize >= 4 else None
    for position, pair in enumerate(zip(*batch, strict=True)):
        if agree(pair):
            return Local(pair, position, op.bind)
    left, right = axes
    if left is not None and right is None:
        return Local(axes, len(batch[0]) + _without(left, (*contracted[0], *batch[0])), op.bind)
    if left is None and right is not None:
        before = len(op.inputs[0].shape) - len(contracted[0])
        return Local(axes, before + _without(right, (*contracted[1], *batch[1])), op.bind)
    return None


RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"], _along("axis")),
    **dict.fromkeys(["argmax", "argmin", "reduce_prod", "reduce_xor"], _dropping("axes")),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "concatenate": _along("dimension"),
    "dot_general": _dot_general,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "pad": _pad,
    "reduce_and": _reduction("min", booleans_only=True),
    "reduce_max": _reduction("max"),
    "reduce_min": _reduction("min"),
    "reduce_or": _reduction("max", booleans_only=True),
    "reduce_sum": _reduction("sum"),
    "reshape": _reshape,
    "rev": _along("dimensions"),
    "slice": _slice,
    "sort": _along("dimension"),
    "split": _along("axis"),
    "squeeze": _dropping("dimensions"),
    "stack": _stack,
    "tile": _tile,
    "top_k": _along("axis"),
    "transpose": _transpose,
    "unstack": _dropping("axis"),
}
