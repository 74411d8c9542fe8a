"""Follows rows that a chunked loss has regrouped, so that chunks and microbatches do not line up.

    flat = pad(hidden.reshape(-1, width))      window (0, 9/8): an eighth is padding
    chunks = flat.reshape(n, size, width)      split
    total = scan(add_a_chunks_sum, chunks)

The microbatch's trace makes chunks of its own, and runs unchanged. That is right if it does not
matter which tokens share a chunk. So the rows are followed twice: along the chunks, and along the
tokens of a chunk. A result counts only if both find it a term, or rows. Padding must add zero.
"""

import dataclasses
import math
from collections.abc import Collection
from fractions import Fraction
from typing import Any

import numpy as np
from jax import lax

from jaxzero._ir.analysis import every_op, host_copy, is_known, known_integers
from jaxzero._ir.graph import Block, Op, Value, like
from jaxzero._ir.rewrite import Scan, rewrite
from jaxzero._ir.trace import emit
from jaxzero._passes.linear import RESHAPES, uncast
from jaxzero._passes.microbatches.kinds import SHARED, Kind, Window
from jaxzero._passes.microbatches.propagate import Propagation
from jaxzero._passes.microbatches.ways import Way, way_through

_ALL = Window(Fraction(0), Fraction(1))
_ON_PADDING: dict[str, Any] = {
    **dict.fromkeys([*RESHAPES, "convert_element_type"], lambda x: x),
    **{name: getattr(np, full) for name, full in [("eq", "equal"), ("ne", "not_equal")]},
    **{name: getattr(np, full) for name, full in [("gt", "greater"), ("ge", "greater_equal")]},
    "neg": np.negative,
    "not": np.logical_not,
}


def regrouping(found: Propagation, op: Op, by_token: bool) -> Way | None:
    """If `op` pads, cuts, joins or reshapes rows otherwise than its twin does, how they end up."""
    kind, twin = found.of(op.inputs[0]) if op.inputs else SHARED, found.twins.ops.get(op)
    rule = {"concatenate": _joined, "pad": _padded, "reshape": _reshaped, "slice": _sliced}
    if twin is None or kind.role != "rows" or kind.runs > 1 or op.name not in rule:
        return None
    way = way_through(op, 0, kind, found.count)
    if way and kind.window and op.name != "reshape":  # It works along another dimension.
        return None
    if way and not kind.window and way.result.role == "rows":
        shape = way.result.shape_of(op.outputs[0], found.count)
        if shape == twin.outputs[0].shape:
            return None
    new = rule[op.name](found, op, kind.but(window=kind.window or _ALL), by_token)
    if new and new.window == _ALL and found.twins.scaled_dim(op.outputs[0]) == new.dim:
        new = new.but(window=None)
    return Way([], new) if new else None


def _moved(op: Op, kind: Kind, start: int, stop: int) -> Kind | None:
    """With the window that these positions of the operand have."""
    assert kind.window
    first, last, is_split = kind.window
    at = [first + (last - first) * Fraction(i, op.inputs[0].shape[kind.dim]) for i in (start, stop)]
    return None if is_split else kind.but(window=Window(at[0], at[1]))


def _padded(found: Propagation, op: Op, kind: Kind, by_token: bool) -> Kind | None:
    low, high, interior = op.params["padding_config"][kind.dim]
    is_at_end = not (low or interior) and high >= 0 and found.of(op.inputs[1]) == SHARED
    length = op.outputs[0].shape[kind.dim]
    return _moved(op, kind, 0, length) if is_at_end and kind.window == _ALL else None


def _sliced(found: Propagation, op: Op, kind: Kind, by_token: bool) -> Kind | None:
    bounds = op.params["start_indices"][kind.dim], op.params["limit_indices"][kind.dim]
    return None if set(op.params["strides"] or ()) - {1} else _moved(op, kind, *bounds)


def _joined(found: Propagation, op: Op, kind: Kind, by_token: bool) -> Kind | None:
    """As the chunks' results are, with those of the remainder."""
    stop = Fraction(0)
    for other in map(found.of, op.inputs):
        if not other.window or other != kind.but(window=Window(stop, other.window.stop)):
            return None
        stop = other.window.stop
    return kind.but(window=Window(Fraction(0), stop))


def _reshaped(found: Propagation, op: Op, kind: Kind, by_token: bool) -> Kind | None:
    assert kind.window
    old, new, own = op.inputs[0].shape, op.outputs[0].shape, found.twins.values[op.outputs[0]].shape
    if op.params["dimensions"] is not None or len(own) != len(new):
        return None

    def starts(dim: int) -> list[int]:
        return [d for d in range(len(new)) if math.prod(new[:d]) == math.prod(old[:dim])]

    def differs_only_in(dim: int, count: int) -> bool:
        return own[:dim] == new[:dim] and own[dim + count :] == new[dim + count :]

    for dim in starts(kind.dim):
        if new[dim] == old[kind.dim] and differs_only_in(dim, 1 + kind.window.is_split):
            return kind.but(dim=dim)
    if kind.window.is_split:
        first = kind.dim - by_token
        for dim in starts(first) if first >= 0 else ():
            is_all = kind.window[:2] == _ALL[:2] and found.twins.scaled_dim(op.outputs[0]) == dim
            if is_all or (
                new[dim] == math.prod(old[first : first + 2]) and differs_only_in(dim, 1)
            ):
                return kind.but(dim=dim, window=kind.window._replace(is_split=False))
        return None
    for dim in starts(kind.dim):
        holds_rows = new[dim + 1 :] and new[dim] * new[dim + 1] % old[kind.dim] == 0
        if holds_rows and differs_only_in(dim, 2):
            return kind.but(dim=dim + by_token, window=kind.window._replace(is_split=True))
    return None


def zero_on_padding(block: Block) -> set[Value]:
    """The values that are zero wherever the arrays that they come from were padded."""
    known: dict[Value, Any] = {}

    def of(x: Value) -> Any:
        return host_copy(uncast(x)) if is_known(uncast(x)) and not uncast(x).shape else known.get(x)

    for op in every_op(block):
        given = list(map(of, op.inputs))
        zeros = [x is not None and not x for x in given]
        if op.name == "scan":
            n = op.params["carries"]
            known.update(zip(op.blocks[0].arguments[n:], given[n:], strict=True))
        elif op.name == "pad":
            known[op.outputs[0]] = given[1]
        elif (op.name in ("and", "mul") and any(zeros)) or (op.name == "div" and zeros[0]):
            known[op.outputs[0]] = 0
        elif op.name == "select_n" and given[0] is not None:
            known[op.outputs[0]] = given[1 + int(given[0])]
        elif op.name in _ON_PADDING and all(x is not None for x in given):
            known[op.outputs[0]] = _ON_PADDING[op.name](*given)
    return {x for x, value in known.items() if value is not None and not value}


def with_slices_scanned(block: Block, of_batch: Collection[Value]) -> Block:
    """A loop that takes consecutive slices of rows by its counter is made to scan over them."""

    def rule(op: Op) -> list[Op]:
        if op.name != "scan":
            return [op]
        scan, before, outside = Scan(op), list[Op](), set(op.captures) & set(of_batch)

        def of_slice(inner: Op) -> list[Op]:
            if inner.name != "dynamic_slice" or inner.inputs[0] not in outside:
                return [inner]
            (x, start, *_), (y,) = inner.inputs, inner.outputs
            if x.shape != (scan.length * y.shape[0], *y.shape[1:]) or op.params["reverse"]:
                return [inner]
            starts = (known_integers(start, _counters(scan, i)) for i in range(scan.length))
            if not all(at == i * y.shape[0] for i, at in enumerate(starts)):
                return [inner]
            with inner.origin.restored(on_its_mesh=True):
                stack = emit(lambda x: lax.reshape(x, (scan.length, *y.shape)), [x], before)
            new = scan.slice_of(stack, like(y))
            return [dataclasses.replace(inner, primitive=lax.copy_p, params={}, inputs=[new])]

        scan.ops = rewrite(Block([], scan.ops, []), of_slice).ops
        return [*before, scan.assembled()] if before else [op]

    return rewrite(block, rule)


def _counters(scan: Scan, iteration: int) -> dict[Value, np.ndarray]:
    """The arguments of the loop's body that are known integers, in that iteration."""
    stacks = {x: known_integers(y) for x, y in scan.slices.items() if len(y.shape) == 1}
    found = {x: stack[iteration] for x, stack in stacks.items() if stack is not None}
    for initial, argument, result, _ in scan.carries:
        op = result.source
        if op and op.name == "add" and op.inputs[0] is argument and not argument.shape:
            first, step = known_integers(initial), known_integers(op.inputs[1])
            if first is not None and step is not None:
                found[argument] = first + iteration * step
    return found
