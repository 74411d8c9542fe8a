"""Tells what each value of a model's program is for, and how many bytes of it one device holds.

`Costs` has sizes too, but those are for choices that are made before any value is sharded. The
sizes here are for a program that has been through all the passes, and include XLA's own copies.
"""

import jax

from jaxzero._comm.backends import backend_of
from jaxzero._comm.collectives import Collective
from jaxzero._ir.analysis import every_op
from jaxzero._ir.dataflow import dependents
from jaxzero._ir.graph import Op, Value
from jaxzero._ir.liveness import behind_views
from jaxzero._ir.source import source_line
from jaxzero._passes.costs import Costs, is_on_host
from jaxzero._passes.program import AFTER, REDUCE_SCATTER, SUM_ACROSS, SUM_EQUAL, SUM_ROWS
from jaxzero._passes.records import records_of
from jaxzero._passes.traced import Traced
from jaxzero._sharding.dtypes import is_narrow
from jaxzero._sharding.group import Group
from jaxzero._sharding.sharding import Sharding


class Buffers:
    """Describes a program's values as the compiler will hold them. It is `Liveness`'s `Storage`."""

    def __init__(self, traced: Traced) -> None:
        program = traced.program
        block, self._group = program.block, program.group
        self._weights = dependents(
            block, [x for x in block.arguments[: len(program.weights)] if x.splits], _keeps_a_weight
        )
        self._backend = backend_of(self._group)
        self.updates_in_place = self._backend.updates_in_place
        self._parts = Costs(program).parts
        # The result of `describe` for each value that is a gradient, or one device's term of one.
        self._gradients: dict[Value, tuple[str, str]] = {}
        self._copies: dict[Value, float] = {}
        for op in (op for op in every_op(block) if op.primitive is REDUCE_SCATTER):
            for term, total in zip(map(behind_views, op.inputs), op.outputs, strict=False):
                self._gradients[term] = "buffers", total.name
                model = Sharding(total.shape, total.splits).model
                self._parts[term] = model.size // max(1, model.shard_size)
        for at, name in program.names.items():
            x = behind_views(block.results[at])
            # With several microbatches, a result lasts only until it is added to the total.
            self._gradients[x] = "buffers" if traced.program.microbatches > 1 else "gradients", name
            self._copies[x] = traced.copies[at] if traced.copies else 1

    def describe(self, x: Value) -> tuple[str, str]:
        """Returns the field of `Peak` that counts `x`, and its parameter or line of the model."""
        if x in self._gradients:
            return self._gradients[x]
        if x in self._weights:
            return "gathered_weights", x.name
        if x.splits or x.is_partial:
            return "gradients" if x.splits else "buffers", x.name or "gradients on their way"
        return ("activations", source_line(x.source)) if x.source else ("buffers", "scratch space")

    def nbytes(self, x: Value) -> int:
        if not isinstance(x.aval, jax.core.ShapedArray | None) or is_on_host(x):
            return 0
        size = (
            Sharding(x.shape, x.splits).shard_size if x.splits else x.size // self._parts.get(x, 1)
        )
        is_stack = x.source is not None and x.source.name == "scan"
        is_widened = self.widens(x) and not (x.splits or is_stack)
        return round(size * (4 if is_widened else x.dtype.itemsize) * self._copies.get(x, 1))

    def widens(self, x: Value) -> bool:
        """Whether the compiler computes with a float32 copy of `x`."""
        return is_narrow(x.dtype) and not self._backend.has_16_bit_kernels

    def is_put_off(self, x: Value) -> bool:
        """Whether `x` is a gradient that the compiler makes only when it is about to be sent."""
        return x in self._gradients and self._backend.puts_off_gradients

    def starts_early(self, op: Op) -> bool:
        """Whether `op` is a sum with marks, which delay its end but not its start."""
        return op.primitive in (REDUCE_SCATTER, SUM_ACROSS) and len(op.inputs) > len(op.outputs)

    def scratch(self, op: Op) -> int:
        records = records_of(self._group, op)
        return max((buffer_bytes(self._group, one) for one in records), default=0)


def buffer_bytes(group: Group, collective: Collective) -> int:
    """Returns the bytes that a collective holds besides its operands and results."""
    if collective.n == 1:
        return 0
    nbytes, split = collective.nbytes // collective.chunks, collective.members[0].split
    is_alone = len(collective.members) == 1
    in_place = is_alone and split is not None and backend_of(group).sends_in_place(split)
    # An all-to-all receives as much as it sends, and a reduce-scatter takes a widened copy.
    return nbytes * (1 + (collective.kind == "all-to-all" and not in_place))


def _keeps_a_weight(op: Op) -> bool:
    """Whether the result of `op` is still a weight, as that of a gather or a cast is."""
    is_sum = op.primitive in (REDUCE_SCATTER, SUM_ACROSS, SUM_EQUAL, SUM_ROWS)
    return op.primitive is AFTER or (not is_sum and any(x.name for x in op.outputs))
