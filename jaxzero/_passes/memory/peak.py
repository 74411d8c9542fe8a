"""Estimates the most memory that a device holds while a model's program runs, without compiling.

`Liveness` finds the arrays that are live at the fullest point, and `Buffers` tells the size and the
kind of each. To these are added the arrays that are held throughout: the batch, a teacher's
weights, and the gradients that are accumulated over microbatches. The budget's search compares
programs by this estimate, and a plan reports it.
"""

import collections
import dataclasses
from collections.abc import Sequence

from jaxzero._ir.graph import Op
from jaxzero._ir.liveness import Liveness
from jaxzero._ir.primitives import MATMULS
from jaxzero._passes.memory.buffers import Buffers
from jaxzero._passes.program import REDUCE_SCATTER, backward_start
from jaxzero._passes.traced import Traced
from jaxzero._sharding.dtypes import FLOAT32
from jaxzero._sharding.group import Group
from jaxzero._sharding.sharding import Sharding
from jaxzero._sharding.types import DType


@dataclasses.dataclass(frozen=True)
class Peak:
    """The bytes on one device during the fullest phase of `train_step`.

    Attributes:
        phase: One of "forward", "head", "layers", "embedding", "update" and "gather". The three
            after "forward" are the parts of the backward pass.
        parameters_and_state: What is held from one step to the next.
        gradients: The gradients that have been reduced or accumulated by then.
        gathered_weights: At stage 3, the weights that are in use or have been prefetched.
        buffers: Unreduced gradients, the buffers of collectives, and the optimizer's temporaries.
        activations: The batch and all that is computed from it. Only `step.plan` knows these.
        unexplained: The compiler's peak less the estimates above, where the step was compiled. It
            is negative if they are too high.
    """

    phase: str = "update"
    parameters_and_state: int = 0
    gradients: int = 0
    gathered_weights: int = 0
    buffers: int = 0
    activations: int = 0
    unexplained: int = 0

    @property
    def total(self) -> int:
        return sum(dataclasses.astuple(self)[1:])


@dataclasses.dataclass(frozen=True)
class Held:
    """The bytes of one `kind` that are held for `source`: a parameter, or a line of the model."""

    kind: str
    source: str
    nbytes: int


def in_model(traced: Traced, grad_dtype: DType = FLOAT32) -> tuple[Peak, list[Held]]:
    """Returns the peak of the forward and backward pass, and what is live then, largest first.

    The optimizer's parameters and state are not counted.
    """
    program, count, buffers = traced.program, traced.program.microbatches, Buffers(traced)
    weights, arguments = len(program.weights), program.block.arguments
    # A compiler with no 16-bit kernels copies a whole weight to float32. Of a stack that a loop
    # reads, it copies only the current layer.
    stacks = {x for op in program.block.ops if op.blocks for x in op.inputs}
    copied = [x for x in arguments[:weights] if buffers.widens(x) and not (x.splits or x in stacks)]
    position, live = Liveness(program.block, buffers, copied).fullest()

    found = collections.Counter[tuple[str, str]]()
    for x in live:
        found[buffers.describe(x)] += buffers.nbytes(x)
    for x in arguments[traced.parameters : weights]:  # The optimizer does not hold a teacher.
        found["parameters_and_state", x.name] += buffers.nbytes(x)
    batch = arguments[weights : len(arguments) - len(program.totals)]
    found["activations", "the batch"] += count * sum(map(buffers.nbytes, batch))
    totals = zip(program.totals, arguments[weights + len(batch) :], strict=True)
    nodes_of_totals = {at: total.splits[-1].outer for at, total in totals}
    for at, i in enumerate(traced.needed if count > 1 else ()):  # The sums over microbatches.
        nodes = nodes_of_totals.get(at, 1)
        nbytes = nodes * gradient_size(program.group, program.weights[i]) * grad_dtype.itemsize
        copies = traced.copies[at] if traced.copies else 1
        found["gradients", program.names[at]] += round(nbytes * copies)

    kinds = collections.Counter[str]()
    for (kind, _), nbytes in found.items():
        # With `copies`, a stand-in was traced in place of the model, so its activations mean
        # nothing.
        kinds[kind] += 0 if traced.copies and kind == "activations" else nbytes
    held = [Held(kind.replace("_", " "), name, n) for (kind, name), n in found.most_common() if n]
    return Peak(_phase(program.block.ops, position), **kinds), held


def gradient_size(group: Group, sharding: Sharding) -> int:
    """Returns the elements that one device keeps of a parameter's reduced gradient."""
    return (sharding if group.stage.shards_grads else sharding.model).shard_size


def _phase(ops: Sequence[Op], position: int) -> str:
    """Names the part of the program that `position` is in.

    The backward pass is in the head until it has reduced a matrix or begun a loop. It is in the
    embedding once no matmul or loop is left.
    """
    start = backward_start(ops)
    if position < start:
        return "forward"
    if not any(op.blocks or op.name in MATMULS for op in ops[position:]):
        return "embedding"
    done = [op for op in ops[start:position] if op.primitive is REDUCE_SCATTER]
    is_past = any(op.blocks for op in ops[start : position + 1])
    return "layers" if is_past or any(len(op.outputs[0].shape) > 1 for op in done) else "head"
