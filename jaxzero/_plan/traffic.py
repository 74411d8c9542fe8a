"""Adds up what a step sends, from the `Collective` records that the step itself sends by."""

import collections
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp

from jaxzero._comm import collectives
from jaxzero._comm.collectives import Collective
from jaxzero._optimizer.layout import Layout
from jaxzero._optimizer.programs import UpdateProgram
from jaxzero._optimizer.step import loss_scale_axes
from jaxzero._passes.traced import Traced
from jaxzero._plan.model import REPLICAS, Sent
from jaxzero._plan.report import Bucket, Traffic
from jaxzero._plan.sample import Copies
from jaxzero._sharding.group import Group
from jaxzero._sharding.types import Leaves


def sent_outside(
    group: Group, update: UpdateProgram, copies: Copies, traced: Traced | None
) -> Iterator[Sent]:
    """Yields the collectives of a step that are outside the `traced` model's program.

    With no `traced` model, it assumes one microbatch. At stage 3 it then also assumes that each
    weight is gathered once for the forward pass and once for the backward pass.
    """
    layout, context = update.layout, group.context
    names = layout.fusion.names(update.params.names)

    def of_parameters(purpose: str, records: list[Collective], times: int = 1) -> Iterator[Sent]:
        for x in records:
            members = [names[member.key] for member in x.members]
            yield Sent(purpose, x, times * float(copies.of_bucket(x)), members)

    if traced or context.reduction != "none":
        grads = _abstract(layout, update.fused_positions(update.needs_grad))
        early = {traced.needed[at] for at in traced.program.reduced} if traced else ()
        times = traced.program.microbatches if traced and group.stage.shards_grads else 1
        late = {i: x for i, x in grads.items() if i not in early}
        scatters = collectives.reduce_scatter(group, late, layout.shardings)
        yield from of_parameters("gradients", scatters, times)
        due = late if traced and traced.program.sums_replicas else grads
        sums = {i: x.update(dtype=layout.leaves[i].optimizer_dtype) for i, x in due.items()}
        across = collectives.sum_replicas(group, sums, layout.shardings)
        yield from of_parameters(REPLICAS, across)
    if context.skip_nonfinite:
        flag = {0: jax.ShapeDtypeStruct((), jnp.bool_)}
        for x in collectives.all_reduce(group, flag, loss_scale_axes(update)):
            yield Sent("the finite check", x)
    for x in sorted(update.schedule.collectives(group), key=lambda x: x.kind != "all-reduce"):
        if x.kind == "all-reduce":
            yield Sent("the optimizer's reductions", x)
        else:
            yield Sent("the optimizer's operands", x, float(copies.of_operands()))
    if not group.stage.shards_params:
        yield from of_parameters("parameters", _parameter_gathers(group, update))
    elif not traced:
        gathers = collectives.all_gather(
            group, _abstract(layout, layout.shardings), layout.shardings
        )
        yield from of_parameters("parameters, forward", gathers)
        yield from of_parameters("parameters, backward", gathers)


def totals(sent: Sequence[Sent]) -> Iterator[Traffic]:
    """Sums the counts and bytes for each kind of collective and each purpose."""

    def rows(x: Sent) -> Iterator[tuple[str, str, float, float]]:
        for level, nbytes in x.record.sent:
            kind = "all-reduce" if x.record.kind == "all-reduce" else level.kind
            yield kind, x.purpose + ", between nodes" * level.crosses, x.times, nbytes

    return summed(row for x in sent for row in rows(x))


def by_parameter(sent: Sequence[Sent]) -> list[Traffic]:
    """Divides each bucket's bytes among its parameters by size. The largest comes first."""

    def portions(x: Sent) -> Iterator[tuple[str, str, float, float]]:
        size = sum(member.size for member in x.record.members) or 1
        for member, name in zip(x.record.members, x.names, strict=False):
            yield x.record.kind, name, x.times, x.record.wire_bytes * member.size / size

    return sorted(summed(each for x in sent for each in portions(x)), key=lambda x: -x.wire_bytes)


def buckets_of(group: Group, update: UpdateProgram) -> Iterator[Bucket]:
    """Yields the buckets in which the updated parameters are gathered."""
    names = {i: [name] for i, name in enumerate(update.params.names)}
    names = update.layout.fusion.fuse(names, lambda members: [name for (name,) in members])
    for gather in _parameter_gathers(group, update):
        leaves = tuple(name for member in gather.members for name in names[member.key])
        padding = gather.elements - sum(member.size for member in gather.members)
        yield Bucket(leaves, gather.dtype.name, gather.elements, padding)


def summed(rows: Iterable[tuple[str, str, float, float]]) -> Iterator[Traffic]:
    sums: dict[tuple[str, str], list[float]] = collections.defaultdict(lambda: [0, 0])
    for kind, purpose, times, nbytes in rows:
        sums[kind, purpose][0] += times
        sums[kind, purpose][1] += times * nbytes
    return (Traffic(*key, round(count), round(nbytes)) for key, (count, nbytes) in sums.items())


def _abstract(layout: Layout, positions: Iterable[int]) -> Leaves:
    return {
        i: jax.ShapeDtypeStruct(layout.shardings[i].shard_shape, layout.leaves[i].dtype)
        for i in positions
    }


def _parameter_gathers(group: Group, update: UpdateProgram) -> list[Collective]:
    updated = _abstract(update.layout, update.fused_positions(update.is_updated))
    return collectives.all_gather(group, updated, update.layout.shardings)
