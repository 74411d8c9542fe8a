"""Estimates the memory of the phases of `train_step` that follow the backward pass.

    phase     what a device holds besides the parameters and the state
    layers    at stage 1, the whole gradients while they are widened and summed
    update    all the gradients, and the optimizer's temporaries
    gather    below stage 3, the buckets of the new parameters

A plan reports the fullest of these, or the model's own peak from `_passes.peak` if that is higher.
"""

from collections.abc import Sequence

from jaxzero._comm.backends import backend_of
from jaxzero._comm.collectives import Collective
from jaxzero._comm.routes import sum_dtype
from jaxzero._optimizer import matrices
from jaxzero._optimizer.programs import UpdateProgram
from jaxzero._passes.memory.buffers import buffer_bytes
from jaxzero._passes.memory.peak import Peak, gradient_size
from jaxzero._plan.sample import Copies
from jaxzero._sharding.group import Group
from jaxzero._sharding.types import DType


def after_model(
    group: Group,
    update: UpdateProgram,
    copies: Copies,
    grad_dtype: DType,
    microbatches: int,
    gathers: Sequence[Collective],
    offloaded: int,
) -> list[Peak]:
    """Returns the peak of each phase.

    Args:
        gathers: The all-gathers of the updated parameters.
        offloaded: The most bytes of an offloaded state that are on the device at a time.
    """
    facts = zip(update.layout.leaves, update.needs_grad, copies.leaves, strict=True)
    trained = [(leaf, n) for leaf, needs_grad, n in facts if needs_grad]

    def gradients(is_widened: bool) -> int:
        """A gradient that is summed in 16 bits stays in them until it is needed in float32."""
        return sum(
            gradient_size(group, x.sharding)
            * min(grad_dtype.itemsize, 16 if is_widened else sum_dtype(group, x.dtype).itemsize)
            * n
            for x, n in trained
        )

    # XLA widens a gradient as it reads it, unless that is in a loop or a matmul.
    is_written = group.context.offload or matrices.temporary_bytes(update.schedule) > 0
    held = gradients(is_written or microbatches > 1)
    # One leaf's gather may start while the others still have their gradients.
    buffers = (buffer_bytes(group, one) for one in gathers)
    for_matrices = matrices.bytes_beside_gradients(update.schedule, held, copies.shard_bytes)
    working = max(offloaded, for_matrices, *buffers)
    phases = [
        Peak("update", gradients=held, buffers=working),
        Peak("gather", buffers=_after_the_update(group, copies, gathers)),
    ]
    if not group.stage.shards_grads:  # Each gradient is dropped once it has been widened.
        last = max((x.sharding.model.shard_size * x.dtype.itemsize for x, _ in trained), default=0)
        phases.append(Peak("layers", gradients=gradients(microbatches > 1), buffers=last))
    return phases


def _after_the_update(group: Group, copies: Copies, gathers: Sequence[Collective]) -> int:
    """Returns the bytes of the buffers in which the new parameters are gathered.

    Unless the backend makes each bucket wait for the one before, XLA may gather all the buckets
    before it cuts any of them into leaves.
    """
    # The shards that are sent are copied into a buffer too.
    held = [(one, buffer_bytes(group, one) * (one.n + 1) // one.n) for one in gathers]
    may_wait = not backend_of(group).serializes_buckets
    waiting = [
        nbytes * copies.of_bucket(one) for one, nbytes in held if may_wait and one.members[1:]
    ]
    one_at_a_time = [nbytes for one, nbytes in held if not (may_wait and one.members[1:])]
    return round(sum(waiting)) + max(one_at_a_time, default=0)
