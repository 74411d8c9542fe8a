"""An estimate of a step's time on an H100, from the order of the kernels in its scheduled HLO.

One stream runs the kernels, each for as long as its matmuls or its memory traffic take, whichever
is more. Another runs the collectives, one at a time, and the first stream waits wherever it needs a
result that has not arrived. Across nodes of 8, a collective takes at least as long as its bytes on
the node's link, and those that XLA has marked as inside a node have a third stream. Nothing is
fitted to a run, so the estimate serves to compare two programs, and is no measurement.
"""

import collections
import functools
import math
from typing import NamedTuple

from benchmarks.workloads.long_context import KERNEL
from jaxzero._plan.hlo import Computation, Instruction, Module, numbers

# NVIDIA's data sheet for an H100 SXM, times the fraction of each rate that kernels commonly reach.
FLOPS_PER_SECOND = 989e12 * 0.7
MEMORY_BYTES_PER_SECOND = 3.35e12 * 0.85
LINK_BYTES_PER_SECOND = 450e9 * 0.8
NODE, NODE_LINK_EFFICIENCY = 8, 0.9
KERNEL_LAUNCH, COLLECTIVE_LAUNCH = 3e-6, 15e-6
ASSUMPTIONS = (
    f"Times are estimates, and nothing was run. Matmuls go at {FLOPS_PER_SECOND / 1e12:.0f} "
    f"TFLOP/s, memory at {MEMORY_BYTES_PER_SECOND / 1e9:.0f} GB/s and links at "
    f"{LINK_BYTES_PER_SECOND / 1e9:.0f} GB/s. Transfers to and from the host are left out."
)

_NO_KERNEL = {"after-all", "async-start", "bitcast", "constant", "opt-barrier", "parameter"}
_NO_KERNEL |= {"get-tuple-element", "tuple"}
_READ_A_PART = {"dynamic-slice", "gather", "slice"}


class Seconds(NamedTuple):
    """A step's time, in three parts that add up to it."""

    matmuls: float = 0
    other_kernels: float = 0
    waiting: float = 0

    def plus(self, other: "Seconds", count: int = 1) -> "Seconds":
        return Seconds(*(a + count * b for a, b in zip(self, other, strict=True)))


def between_nodes(nbytes: float, gbps: float) -> float:
    """The seconds for `nbytes` to leave a node that sends `gbps` gigabits a second."""
    return 8 * nbytes / (1e9 * gbps * NODE_LINK_EFFICIENCY)


def estimate(module: Module, gbps: float = 3200) -> Seconds:
    @functools.cache
    def run(name: str) -> Seconds:
        computation, clock = module.computations[name], Seconds()
        busy_until, arrivals = collections.defaultdict[bool, float](float), dict[str, float]()
        for op in computation.values():
            needed_at = 0.0
            if op.opcode in ("call", "while"):
                clock = clock.plus(run(op.callees[0]), op.repeats)
            elif nbytes := module.sent_by(op, computation):
                leaving = module.leaving_by(op, computation, NODE)
                duration = max(nbytes / LINK_BYTES_PER_SECOND, between_nodes(leaving, gbps))
                stream = "SCALE_UP_FABRIC" in op.text and not leaving
                started = max(busy_until[stream], sum(clock)) + COLLECTIVE_LAUNCH
                busy_until[stream] = arrivals[op.name] = started + duration
                needed_at = 0 if op.opcode.endswith("-start") else arrivals[op.name]
            elif op.opcode.endswith("-done"):
                needed_at = arrivals.get(op.operands[0], 0)
            elif op.opcode not in _NO_KERNEL:
                clock = clock.plus(_kernel(module, op, computation))
            clock = clock.plus(Seconds(waiting=max(0, needed_at - sum(clock))))
        return clock

    return run("ENTRY")


def _kernel(module: Module, op: Instruction, computation: Computation) -> Seconds:
    if op.opcode.startswith("fusion"):
        body = module.computations[op.callees[0]]
        inputs = [x for x in body.values() if x.opcode == "parameter"]
        steps = [x for x in body.values() if x.opcode != "parameter"]
    else:
        body, inputs, steps = (
            computation,
            [computation[x] for x in dict.fromkeys(op.operands)],
            [op],
        )
    matmuls = sum(_flops(module, x, body) for x in steps) / FLOPS_PER_SECOND
    nbytes = sum(_read(x, steps) for x in inputs) + _written((steps or inputs)[-1], body)
    return Seconds(matmuls, max(0, nbytes / MEMORY_BYTES_PER_SECOND - matmuls) + KERNEL_LAUNCH)


def _flops(module: Module, op: Instruction, computation: Computation) -> int:
    if op.opcode == "fusion":
        body = module.computations[op.callees[0]]
        return sum(_flops(module, x, body) for x in body.values())
    if op.opcode == "custom-call" and KERNEL in op.text:
        # Causal attention does half of two matmuls, and its backward pass half of five.
        rows, tokens, heads, width = op.shape
        return (2 if len(op.operands) == 3 else 5) * rows * tokens**2 * heads * width
    if op.opcode == "custom-call" and "__cudnn$fmha" in op.text:  # Its longest side is the tokens.
        return (5 if "Backward" in op.text else 2) * math.prod(op.shape) * max(op.shape)
    if not (op.opcode == "dot" or (op.opcode == "custom-call" and "__cublas" in op.text)):
        return 0
    contracted = numbers(op.attribute(r"lhs_contracting_dim\w*\W+?([\d,\"]*)[\]}]"))
    left = computation[op.operands[0]].shape
    return 2 * math.prod(op.shape) * math.prod(left[dim] for dim in contracted)


def _read(array: Instruction, steps: list[Instruction]) -> float:
    """The bytes of `array` that a kernel reads. An update in place reads none of its target."""

    def by(op: Instruction) -> float:
        if op.opcode == "bitcast":
            return _read(op, steps)
        if op.operands[0] == array.name and op.opcode in (*_READ_A_PART, "dynamic-update-slice"):
            return op.nbytes * (op.opcode in _READ_A_PART)
        return array.nbytes

    return min(array.nbytes, sum(by(op) for op in steps if array.name in op.operands))


def _written(root: Instruction, computation: Computation) -> float:
    if root.opcode in ("bitcast", "tuple"):
        return sum(_written(computation[x], computation) for x in root.operands)
    return (computation[root.operands[1]] if root.opcode == "dynamic-update-slice" else root).nbytes
