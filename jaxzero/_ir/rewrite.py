"""The edits from which passes are built: replacing, copying and reordering operations."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import PartitionSpec as P

from jaxzero._ir.graph import Block, Op, Value, constant, like
from jaxzero._sharding.sharding import shifted


def rewrite(block: Block, rule: Callable[[Op], list[Op]]) -> Block:
    """Returns `block` with each operation replaced by `rule(op)`. Bodies are rewritten first."""
    ops = []
    for op in block.ops:
        bodies = [rewrite(body, rule) for body in op.blocks]
        ops += rule(dataclasses.replace(op, blocks=bodies) if bodies else op)
    return Block(block.arguments, ops, block.results)


def substitute(op: Op, new: Mapping[Value, Value]) -> Op:
    """Returns `op` changed to read `new[x]` wherever it or one of its bodies reads `x`."""
    if not any(x in new for x in op.inputs + op.captures):
        return op
    bodies = [
        Block(body.arguments, [substitute(x, new) for x in body.ops], swapped(body.results, new))
        for body in op.blocks
    ]
    return dataclasses.replace(op, inputs=swapped(op.inputs, new), blocks=bodies)


def swapped(values: Iterable[Value], new: Mapping[Value, Value]) -> list[Value]:
    return [new.get(x, x) for x in values]


def copied(ops: Iterable[Op], new: dict[Value, Value]) -> list[Op]:
    """Returns copies of `ops` that read `new[x]` in place of `x`, and have fresh outputs.

    Each original output is added to `new`, mapped to its copy.
    """
    copies = []
    for op in ops:
        outputs = list(map(like, op.outputs))
        bodies = [renamed(x, {y: new[y] for y in x.captures if y in new}) for x in op.blocks]
        inputs = swapped(op.inputs, new)
        copies.append(dataclasses.replace(op, inputs=inputs, outputs=outputs, blocks=bodies))
        new.update(zip(op.outputs, outputs, strict=True))
    return copies


def renamed(block: Block, around: Mapping[Value, Value] = {}) -> Block:
    """Returns a copy of `block` in which every value is fresh, and is defined exactly once.

    `block` may assign a value several times, like a variable, and each use reads the latest
    assignment. `copy` operations are dropped. `around` maps captures to their replacements.
    """
    newest = dict(around)

    def assign(values: list[Value]) -> list[Value]:
        newest.update((x, like(x)) for x in values)
        return swapped(values, newest)

    arguments, ops = assign(block.arguments), []
    for op in block.ops:
        if op.name == "copy":
            newest[op.outputs[0]] = newest.get(op.inputs[0], op.inputs[0])
            continue
        read = {x: newest[x] for x in op.captures if x in newest}
        inputs, bodies = swapped(op.inputs, newest), [renamed(x, read) for x in op.blocks]
        outputs = assign(op.outputs)
        ops.append(dataclasses.replace(op, inputs=inputs, outputs=outputs, blocks=bodies))
    return Block(arguments, ops, swapped(block.results, newest))


def makers(ops: Iterable[Op]) -> dict[Value, Op]:
    """Maps each output of `ops` to the operation that computes it."""
    return {x: op for op in ops for x in op.outputs}


def take_needed(values: Sequence[Value], available: dict[Value, Op]) -> list[Op]:
    """Removes from `available` the operations that `values` depend on, and returns them.

    `available` is a result of `makers`. Each operation comes after those whose outputs it reads.
    """
    order: list[Op] = []
    waiting: list[Op | Value] = [*reversed(values)]  # A long chain would overflow recursion.
    while waiting:
        x = waiting.pop()
        if isinstance(x, Op):
            order.append(x)
        elif op := available.get(x):
            for output in op.outputs:
                del available[output]
            waiting += [op, *reversed(op.inputs + op.captures)]
    return order


class Carry(NamedTuple):
    """One carry of a scan: before the loop, before and after an iteration, and after the loop."""

    initial: Value
    argument: Value
    result: Value
    output: Value


class Scan:
    """A scan that is taken apart for editing. `assembled` turns it back into an operation.

    A *stack* is an input or an output with one slice for each iteration, like `lax.scan`'s `xs`.

    Attributes:
        ops: The operations of the body.
        slices: Maps each argument of the body that is a slice to the stack that it comes from.
        stacked: Maps each output that is a stack to the result of the body that goes into it.
    """

    def __init__(self, op: Op) -> None:
        (body,), n = op.blocks, op.params["carries"]
        self.ops, self.length, self._op = list(body.ops), op.params["length"], op
        self.carries = list(map(Carry, op.inputs[:n], body.arguments, body.results, op.outputs))
        self._indices: dict[int, Value] = {}
        self.slices = dict(zip(body.arguments[n:], op.inputs[n:], strict=True))
        self.stacked = dict(zip(op.outputs[n:], body.results[n:], strict=True))

    def slice_of(self, stack: Value, example: Value) -> Value:
        """Returns the body's slice of `stack`, and adds one of `example`'s type if it has none."""
        found = next((x for x, other in self.slices.items() if other is stack), like(example))
        self.slices[found] = stack
        return found

    def stack(self, x: Value) -> Value:
        """Adds an output that stacks the body's `x` of every iteration, and returns that output."""
        stack = like(x, shape=(self.length, *x.shape), splits=shifted(x.splits, 1))
        sharding = x.aval.sharding.update(spec=P(None, *x.aval.sharding.spec))
        stack.aval, self.stacked[stack] = x.aval.update(shape=stack.shape, sharding=sharding), x
        return stack

    def index(self, offset: int = 0) -> Value:
        """Returns a value of the body: the index into the stacks, `offset` iterations later.

        The index is clamped, so it never points past either end.
        """
        step = -offset if self._op.params["reverse"] else offset
        positions = np.clip(np.arange(self.length, dtype=np.int32) + step, 0, self.length - 1)
        if offset not in self._indices:
            self._indices[offset] = self.slice_of(constant(positions), constant(np.int32(0)))
        return self._indices[offset]

    @property
    def ends(self) -> list[Value]:
        """The indices into the stacks of the first iteration and of the last."""
        ends = [constant(np.int32(0)), constant(np.int32(self.length - 1))]
        return ends[::-1] if self._op.params["reverse"] else ends

    def assembled(self) -> Op:
        initial, arguments, results, outputs = ([x[i] for x in self.carries] for i in range(4))
        return dataclasses.replace(
            self._op,
            params=self._op.params | {"carries": len(self.carries)},
            inputs=[*initial, *self.slices.values()],
            outputs=[*outputs, *self.stacked],
            blocks=[
                Block([*arguments, *self.slices], self.ops, [*results, *self.stacked.values()])
            ],
        )
