"""The collectives of one step, counted from the same buckets and schedule that the step uses."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp

from jaxzero._comm.collectives import buckets_of, sum_dtype
from jaxzero._core.buckets import fill_buckets
from jaxzero._core.group import Group
from jaxzero._core.sharding import Split
from jaxzero._partitioner import Schedule

Arrays = list[tuple[Split, Any]]  # Each with its dtype.


@dataclasses.dataclass(frozen=True)
class Transfer:
    """One collective among `devices`, on a whole buffer of `nbytes`."""

    kind: str
    purpose: str
    nbytes: int
    devices: int

    @property
    def wire_bytes(self) -> int:
        passes = 2 if self.kind == "all-reduce" else 1
        return passes * self.nbytes * (self.devices - 1) // self.devices


def of_gradients(group: Group, grads: Arrays) -> Iterator[Transfer]:
    context = group.context
    if context.reduction == "none":
        return
    summed = [(split, sum_dtype(group, dtype)) for split, dtype in grads]
    if context.stage == 1:
        yield from (
            Transfer("all-reduce", "gradients", s.size * d.itemsize, group.n) for s, d in summed
        )
    else:
        narrow = context.transport == "all_to_all"
        for elements, dtype in _buckets(group, grads):
            nbytes = elements * (dtype if narrow else sum_dtype(group, dtype)).itemsize
            yield Transfer(
                "all-to-all" if narrow else "reduce-scatter", "gradients", nbytes, group.n
            )
        whole = [(split.size, dtype) for split, dtype in summed if split.axis is None]
        yield from _all_reduces(group, "gradients", whole, group.n)
    if context.replica_axes:
        shares = [(split.share_size, dtype) for split, dtype in summed]
        yield from _all_reduces(group, "shares across replicas", shares, group.workers // group.n)
    if context.skip_nonfinite:
        yield Transfer("all-reduce", "the finite check", 4, group.n)


def of_gather(group: Group, purpose: str, arrays: Arrays) -> Iterator[Transfer]:
    for elements, dtype in _buckets(group, arrays):
        yield Transfer("all-gather", purpose, elements * dtype.itemsize, group.n)


def of_optimizer(group: Group, plan: Schedule) -> Iterator[Transfer]:
    """Counts every branch, and one turn of every loop."""
    for wave in plan.waves:
        for combine in ("sum", "max", "min"):
            parts = [
                x
                for t in wave.tasks
                if t.local and t.local.combine == combine
                for x in t.op.outputs
            ]
            sizes = [
                (x.size, x.dtype if x.dtype.itemsize >= 4 else jnp.dtype("float32")) for x in parts
            ]
            yield from _all_reduces(group, "the optimizer's reductions", sizes, group.n)
        operands = [(Split(x.shape, plan.axes[x], group.n), x.dtype) for x in wave.gathers]
        yield from of_gather(group, "the optimizer's operands", operands)
        for task in wave.tasks:
            for body in task.bodies:
                yield from of_optimizer(group, body)


def _buckets(group: Group, arrays: Arrays) -> Iterator[tuple[int, Any]]:
    for bucket in buckets_of(group, [split for split, _ in arrays], [dtype for _, dtype in arrays]):
        yield sum(arrays[i][0].padded_size for i in bucket), arrays[bucket[0]][1]


def _all_reduces(
    group: Group, purpose: str, arrays: list[tuple[int, Any]], devices: int
) -> Iterable[Transfer]:
    for bucket in fill_buckets(
        ((i, dtype, size) for i, (size, dtype) in enumerate(arrays)), group.limits
    ):
        yield Transfer(
            "all-reduce",
            purpose,
            sum(arrays[i][0] * arrays[i][1].itemsize for i in bucket),
            devices,
        )
