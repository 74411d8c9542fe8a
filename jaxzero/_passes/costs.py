"""Estimates the size of each value and the time of each operation, as one device sees them.

A memory budget uses these to choose what to recompute and what to tile, and to compare programs.

A program has the shapes of the whole batch and of whole weights. The compiler will split most of
its values between devices, so `Costs` predicts those splits, and divides by them.

Only the ratios of times matter. Their unit is the time to read or write one byte of the device's
memory. The backend converts everything else to that unit:

    a matmul       its FLOPs / `flops_per_byte`
    a collective   the bytes that it sends * `device_link_cost`
    an offload     its bytes * `host_link_cost`

A matmul or a collective takes at least as long as the memory traffic of its operands and results.
"""

import math
from collections.abc import Iterable

import jax
from jax.sharding import PartitionSpec as P

from jaxzero._comm.backends import backend_of
from jaxzero._comm.collectives import Collective
from jaxzero._ir.analysis import every_op
from jaxzero._ir.costs import flops, iterations
from jaxzero._ir.cuts import factors_of
from jaxzero._ir.factors import Factor
from jaxzero._ir.graph import Op, Value
from jaxzero._ir.primitives import ELEMENTWISE, MATMULS, PRICED_AS_ATTENTION, RESHAPES
from jaxzero._passes.program import ADD_LAYER, GET_LAYER, SET_LAYER, Program
from jaxzero._passes.records import records_of
from jaxzero._passes.rows import Rows, sequence_axes, spread
from jaxzero._sharding.group import Group
from jaxzero._sharding.sharding import Split, names_in

_CACHED = 0.7  # The time of a byte that is in a cache, as a kernel sees it on a CPU.


class Costs:
    """The sizes and times of the values and operations of `program`.

    Attributes:
        rows: How the data axes split each value.
        model_dims: The pairs of a value and a dimension that a model axis is likely to split.
        parts: For a value that is likely to be split, the number of its parts over all axes.
    """

    def __init__(self, program: Program) -> None:
        block, group = program.block, program.group
        self._group, self._backend = group, backend_of(group)
        self._have_flops = MATMULS | PRICED_AS_ATTENTION
        shapes = [x.shape for x in program.weights]
        self._weight_shapes = {tuple(sorted(x)) for shape in shapes for x in (shape, shape[1:])}

        self.rows, self._sequence = Rows(block, group.workers, unevenly=True), sequence_axes(block)
        # An array that is not from the batch, such as zeros, is split like others of its shape.
        by_shape = {x.shape: rows for x, rows in self.rows.items() if x.shape not in shapes}
        values = (x for op in every_op(block) for x in op.outputs if not (x.is_partial or x.name))
        self.rows |= {x: by_shape[x.shape] for x in values if x.shape in by_shape} | self.rows

        self.parts = {x: self.rows.parts(x) for x in self.rows}
        self.model_dims: set[tuple[Value, int]] = set()
        pairs = zip(block.arguments, program.weights, strict=False)
        # A weight's split spreads as the rows' does.
        for x, splits in spread(block, {x: each.model.splits for x, each in pairs}).items():
            self.parts[x] = self.parts.get(x, 1) * math.prod(split.n for split in splits)
            self.model_dims.update((x, split.dim) for split in splits)

    def tokens(self, x: Value) -> list[Split]:
        """The splits of `x` along the tokens of a sequence."""
        return [split for split in self.rows.get(x, ()) if self._sequence & set(split.axes)]

    def exchanges_tokens(self, op: Op, way: Factor) -> bool:
        """Whether each part of `op` along the factor `way` would send tokens to other devices."""
        dims = [next((split.dim for split in self.tokens(x)), None) for x in op.inputs]
        if all(dim is None for dim in dims):
            return False
        if op.name == "sharding_constraint":  # It may gather them, or trade their split for heads'.
            entry = [*op.params["sharding"].spec, *[None] * len(op.inputs[0].shape)][dims[0] or 0]
            return entry is not P.UNCONSTRAINED and self._sequence.isdisjoint(names_in(entry))
        if any(dim is not None and dim == own for dim, own in zip(dims, way.in_dims, strict=True)):
            return False  # Each part has some tokens of each device, and the loop sees to the rest.
        is_total = way.out_dim is None or self.is_like_a_weight(op.outputs[0])
        return not any(x.keeps(dims) and (is_total or not x.combine) for x in factors_of(op))

    def nbytes(self, x: Value) -> int:
        """Returns the bytes of `x` in one device's memory."""
        if not isinstance(x.aval, jax.core.ShapedArray) or is_on_host(x):
            return 0
        return x.size * x.dtype.itemsize // self.parts.get(x, 1)

    def is_like_a_weight(self, x: Value) -> bool:
        """Whether `x` has the shape of a weight or of one layer of it, as a gradient does too."""
        return x not in self.rows and tuple(sorted(x.shape)) in self._weight_shapes

    def time(self, op: Op) -> float:
        """Returns the time of `op` with its loop bodies, in bytes of memory traffic."""
        arrays = op.inputs + op.outputs
        if op.blocks:  # What a scan stacks is written once, and read again later.
            stacks = op.outputs[op.params["carries"] :] if op.name == "scan" else ()
            inside = max(sum(map(self.time, body.ops)) for body in op.blocks)
            return iterations(op) * inside + 2 * sum(map(self.nbytes, stacks))
        if op.name == "device_put":
            return self._backend.host_link_cost * max(map(self.nbytes, arrays))
        if op.name in RESHAPES or op.name in ("after", "optimization_barrier"):
            return 0
        if op.primitive in (GET_LAYER, SET_LAYER, ADD_LAYER):
            layer = op.outputs[0] if op.primitive is GET_LAYER else op.inputs[1]
            return 2 * self.nbytes(layer) / math.prod(x.n for x in layer.splits if x.by_zero)
        if op.name in ELEMENTWISE or op.name == "iota":  # Most are fused into their neighbours.
            return sum(map(self._traffic, op.outputs)) / 4
        if op.name.startswith("dynamic_"):  # Only the slice is read and written.
            return 2 * min(self.nbytes(x) for x in arrays if x.shape or x in op.outputs)
        parts = max((self.parts.get(x, 1) for x in arrays), default=1)
        computing = flops(op, counted=self._have_flops) / self._backend.flops_per_byte / parts
        traffic = sum(map(self._traffic, arrays))
        sending = time_in_a_node(self._group, records_of(self._group, op))
        return max(computing, sending, traffic) + self._backend.launch_bytes

    def _traffic(self, x: Value) -> float:
        nbytes = self.nbytes(x)
        return nbytes * _CACHED if nbytes <= self._backend.cached_bytes else nbytes


def time_in_a_node(group: Group, collectives: Iterable[Collective]) -> float:
    """Returns the time that `collectives` spend on the links inside a node."""
    sent = sum(n for each in collectives for level, n in each.sent if not level.crosses)
    return sent * backend_of(group).device_link_cost


def is_on_host(x: Value) -> bool:
    return getattr(x.aval, "memory_space", None) == jax.memory.Space.Host


def is_expensive(op: Op) -> bool:
    """Whether `op` is a matmul, or has a body that may hold one."""
    return bool(op.blocks) or op.name in MATMULS
