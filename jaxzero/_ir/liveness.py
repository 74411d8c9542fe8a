"""Which arrays of a graph take memory at the same time.

An array's *span* is the range of positions from the operation that makes it to the last one that
reads it. `live_bytes` adds up the spans that cover each position. There are two ways to find spans.

`spans_as_written` gives every value a span. It serves to compare the places in one graph, such as
the possible ends of a segment, and for a rough bound.

`Liveness` predicts XLA's buffers. XLA fuses elementwise operations into those that read them, and a
reshape is only a view. So a value is *stored* only if it is made or read by an operation that
cannot be fused, such as a matmul:

    operation                 as written    stored
    a = dot_general x w       a             a         a matmul writes it
    b = tanh a                a b           a         b is fused into c
    c = mul b b               b c           c         a matmul reads it, and it overwrites a
    d = dot_general c v       c d           c d
"""

import collections
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

import numpy as np

from jaxzero._ir.analysis import use_counts
from jaxzero._ir.graph import Block, Op, Value
from jaxzero._ir.primitives import COSTLY, FUSIBLE, IN_PLACE, READS_FUSED, SIDE_BY_SIDE, VIEWS
from jaxzero._ir.trace import mapped_body

_BYTE = np.dtype(np.uint8)


def live_bytes(spans: Iterable[tuple[int, int, int]], length: int) -> list[int]:
    """Returns the bytes that are live at each of `length` positions.

    Each span is `(first, last, nbytes)`, and includes both ends. It may reach past either end of
    the positions.
    """
    changes = [0] * (length + 1)
    for first, last, nbytes in spans:
        if first <= last:
            changes[max(first, 0)] += nbytes
            changes[min(last + 1, length)] -= nbytes
    return list(itertools.accumulate(changes[:length]))


def spans_as_written(
    ops: Sequence[Op], results: Iterable[Value] = ()
) -> dict[Value, tuple[int, int]]:
    """Returns the first and the last position of each value that `ops` make or read.

    A value from outside starts at -1, and one of the `results` ends at `len(ops)`.
    """
    first = {x: i for i, op in enumerate(ops) for x in op.outputs}
    last = first | {x: i for i, op in enumerate(ops) for x in op.inputs + op.captures}
    last |= dict.fromkeys(results, len(ops))
    return {x: (first.get(x, -1), end) for x, end in last.items()}


class Storage(Protocol):
    """What `Liveness` needs to know about the devices and their compiler."""

    updates_in_place: bool  # Whether a kernel can write over an operand, such as a loop's carry.

    def nbytes(self, x: Value) -> int:
        """Returns the bytes that one device holds of `x`."""

    def scratch(self, op: Op) -> int:
        """Returns the bytes that `op` holds while it runs, besides its operands and results."""

    def is_put_off(self, x: Value) -> bool:
        """Whether `x` is computed only when it is first read, which keeps its operands live."""

    def starts_early(self, op: Op) -> bool:
        """Whether `op` is asynchronous, and starts as soon as the arrays that it sends exist."""


class Liveness:
    """The spans of the arrays that XLA stores while it runs `block`.

    The block's arguments are not counted. Scratch space appears as a value with no source.

    Args:
        block: The operations, in the order in which they run.
        storage: The sizes of the values, and the compiler's habits.
        copied: The arguments of which the compiler holds a copy from their first use to their last.
    """

    def __init__(self, block: Block, storage: Storage, copied: Collection[Value] = ()) -> None:
        self._block, self._storage, self._nbytes = block, storage, storage.nbytes
        self._spans: dict[Value, list[int]] = {}
        # The stored arrays that are read when a value is: itself, or what it is fused from.
        self._stored: dict[Value, Collection[Value]] = collections.defaultdict(tuple)
        self._stored.update((x, (x,)) for x in copied)
        # For a value that is put off and has not been read yet, the arrays that it is made from.
        self._waiting: dict[Value, Collection[Value]] = {}

        unfused, uses = _read_unfused(block), use_counts(block)
        accumulations = _accumulations(block, uses) if storage.updates_in_place else ()
        for position, op in enumerate(block.ops):
            read = dict.fromkeys(y for x in op.inputs + op.captures for y in self._stored[x])
            if op.name in VIEWS:
                for x, y in zip(op.inputs, op.outputs, strict=False):
                    self._stored[y] = self._stored[x]
                    uses[y] = max(uses[y], uses[x])
                self._read(read if op.name in SIDE_BY_SIDE else (), position)
            elif op in accumulations:
                self._read(read, position)
            elif op.name in FUSIBLE and not any(
                x in unfused or self._is_worth_storing(x, read, uses) for x in op.outputs
            ):
                self._stored.update(dict.fromkeys(op.outputs, read))
            else:
                self._read(read, position)
                self._store_outputs(op, position, read)
        self._read([y for x in block.results for y in self._stored[x]], len(block.ops))
        self._reuse_operands()

    def fullest(self) -> tuple[int, list[Value]]:
        """Returns the position at which the most bytes are live, and the arrays that are."""
        ops = self._block.ops
        if not ops:
            return 0, []
        spans = ((first, last, self._nbytes(x)) for x, (first, last) in self._spans.items())
        own, inside = live_bytes(spans, len(ops)), list(map(self._live_inside, ops))
        at = max(range(len(ops)), key=lambda i: own[i] + self._total(inside[i]))
        live = (x for x, (first, last) in self._spans.items() if first <= at <= last)
        return at, [*live, *inside[at]]

    def _total(self, arrays: Iterable[Value]) -> int:
        return sum(map(self._nbytes, arrays))

    def _is_worth_storing(self, x: Value, read: Collection[Value], uses: dict[Value, int]) -> bool:
        """Whether to store a fusible `x` once is cheaper than to compute it for each use."""
        is_costly = x.source is not None and x.source.name in COSTLY
        return uses[x] > 1 and (is_costly or self._total(read) > 1.5 * self._nbytes(x))

    def _read(self, arrays: Collection[Value], position: int) -> None:
        for x in arrays:
            self._spans.setdefault(x, [position, position])[1] = position
            self._read(self._waiting.pop(x, ()), position)

    def _store_outputs(self, op: Op, position: int, read: Collection[Value]) -> None:
        start = position
        if self._storage.starts_early(op):
            sent = (y for x in op.inputs[: len(op.outputs)] for y in self._stored[x])
            start = max((self._spans[x][0] + 1 for x in sent), default=position)
        self._spans[Value((self._storage.scratch(op),), _BYTE)] = [start, position]
        for i, x in enumerate(op.outputs):
            if not (_overwrites(op, i) and self._is_from_outside(op.inputs[i])):
                self._stored[x], self._spans[x] = (x,), [start, position]
            if self._storage.is_put_off(x):
                self._waiting[x] = read

    def _is_from_outside(self, x: Value) -> bool:
        """Whether the caller holds the buffer of `x`, as for a loop's carry or a running total."""
        return not self._stored[x] and bool(x.splits or behind_views(x).source is None)

    def _reuse_operands(self) -> None:
        """Lets a result overwrite an operand of its size that nothing reads afterwards."""
        ending: dict[tuple[int, int, int], list[Value]] = collections.defaultdict(list)
        for x, (first, last) in self._spans.items():
            if first < last:
                ending[last, x.size, x.dtype.itemsize].append(x)
        for position, op in enumerate(self._block.ops):
            for i, x in enumerate(op.outputs):
                if not (
                    (op.name in FUSIBLE and self._storage.updates_in_place) or _overwrites(op, i)
                ):
                    continue
                if x in self._spans and (free := ending[position, x.size, x.dtype.itemsize]):
                    self._spans[free.pop()][1] -= 1

    def _live_inside(self, op: Op) -> list[Value]:
        """Returns what is live at the fullest point of the fullest body of `op`."""
        if body := mapped_body(op):
            results = set(map(behind_views, body.results))  # They are counted as outputs of `op`.
            return [x for x in Liveness(body, self._storage).fullest()[1] if x not in results]
        bodies = [Liveness(x, self._storage).fullest()[1] for x in op.blocks]
        return max(bodies, key=self._total, default=[])


def behind_views(x: Value) -> Value:
    """Returns the value whose memory `x` uses, through reshapes, transposes and barriers."""
    while (op := x.source) and op.name in VIEWS:
        x = op.inputs[op.outputs.index(x)]
    return x


def _overwrites(op: Op, i: int) -> bool:
    """Whether output `i` is operand `i`, updated in place."""
    carries = len(op.outputs) if op.name == "while" else op.params.get("carries", 0)
    return op.name in IN_PLACE or i < carries


def _accumulations(block: Block, uses: dict[Value, int]) -> set[Op | None]:
    """Returns each `carry + matmul` of a loop's body and its matmul, which need no new buffer."""
    arguments, results = set(block.arguments), set(block.results)
    sums = (op for op in block.ops if op.name == "add" and op.outputs[0] in results)
    pairs = ((op, op.inputs[1]) for op in sums if op.inputs[0] in arguments)
    fused = (
        (op, x.source)
        for op, x in pairs
        if x.source and x.source.name == "dot_general" and uses[x] == 1
    )
    return {op for pair in fused for op in pair}


def _read_unfused(block: Block) -> set[Value]:
    """Returns the values that are results, or operands of something that XLA cannot fuse."""
    found = set(block.results)
    for op in reversed(block.ops):
        if op.name in VIEWS:
            is_barrier = op.name in SIDE_BY_SIDE
            pairs = zip(op.inputs, op.outputs, strict=False)
            found.update(x for x, y in pairs if is_barrier or y in found)
        elif op.name not in READS_FUSED:
            found.update(op.inputs, op.captures)
    return found
