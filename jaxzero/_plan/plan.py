"""`jaxzero.plan` and `step.plan`: a step's memory and traffic, worked out from shapes alone."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.tree_util import keystr
from jax.typing import DTypeLike

from jaxzero._comm.backends import backend_of
from jaxzero._ir.graph import Block
from jaxzero._ir.printer import show
from jaxzero._ir.source import source_line
from jaxzero._ir.trace import with_calls_inlined
from jaxzero._optimizer import matrices
from jaxzero._optimizer.analysis import lay_out
from jaxzero._optimizer.extras import as_examples
from jaxzero._optimizer.footprint import footprint
from jaxzero._optimizer.layout import Layout
from jaxzero._optimizer.programs import UpdateProgram, trace_update
from jaxzero._passes.memory.peak import in_model
from jaxzero._passes.timing import exposed_time, time_of
from jaxzero._passes.traced import FIRST_PASS, MAIN, Traced
from jaxzero._plan.host import on_host
from jaxzero._plan.model import (
    gathered_batches,
    held_whole,
    offloaded,
    recomputed,
    sent_by,
    tilings,
    with_flops,
)
from jaxzero._plan.peak import after_model
from jaxzero._plan.report import Bucket, Fallback, Memory, Plan
from jaxzero._plan.sample import Copies
from jaxzero._plan.stand_in import stand_in
from jaxzero._plan.traffic import buckets_of, by_parameter, sent_outside, totals
from jaxzero._sharding.context import is_count, require
from jaxzero._sharding.dtypes import FLOAT32, dtype_of, is_trainable
from jaxzero._sharding.group import Group, locate
from jaxzero._sharding.param_specs import as_template, model_shardings
from jaxzero._sharding.trees import FlatParams, require_params
from jaxzero._sharding.types import DType, OptState, Params
from jaxzero._sharding.units import size
from jaxzero._step.build import Report
from jaxzero._zero import ZeroTransformation, wrapped_of


def plan(
    tx: ZeroTransformation,
    params: Params,
    *,
    grad_dtype: DTypeLike = jnp.float32,
    extra: Mapping[str, Any] | None = None,
    microbatches: int = 1,
) -> Plan:
    """The memory, buckets and traffic of training `params` with `tx`. Nothing is allocated.

    Example:
        >>> import jax, jax.numpy as jnp, jaxzero, optax
        >>> mesh = jax.sharding.AbstractMesh((64,), ("data",))
        >>> tx = jaxzero.zero(optax.adam(1e-3), "data", mesh=mesh)
        >>> params = jax.ShapeDtypeStruct((64_000, 1000), jnp.bfloat16)
        >>> jaxzero.plan(tx, params).memory.masters
        4000000

    Args:
        tx: From `jaxzero.zero`. Its mesh may be an `AbstractMesh` of any size.
        params: Arrays or `jax.ShapeDtypeStruct`s, or stage-3 shards of them.
        grad_dtype: The dtype of the gradients held between microbatches. `train_step` uses float32.
        extra: Examples of the keyword arguments that `update` will get, as for `tx.init`.
        microbatches: As for `train_step`. With several, all gradients are held from the start.
    """
    require(jnp.issubdtype(grad_dtype, jnp.floating), "grad_dtype", grad_dtype, "a floating dtype")
    require(is_count(microbatches, 1), "microbatches", microbatches, "a whole number, 1 or more")
    group, update, state = traced_optimizer(tx, params, extra)
    counts, grad_dtype = [1] * len(update.layout.leaves), jnp.dtype(grad_dtype)
    report = stand_in(group, update, counts, grad_dtype, microbatches)
    return plan_of(group, update, state, [report], counts, grad_dtype)


def traced_optimizer(
    tx: ZeroTransformation, params: Params, extra: Mapping[str, Any] | None = None
) -> tuple[Group, UpdateProgram, OptState]:
    """The optimizer's devices, its traced update, and the shapes of its state."""
    wrapped = wrapped_of(tx)
    require_params(params)
    group = locate(wrapped.context)
    flat = as_template(group, params)
    model, examples = model_shardings(group, flat), as_examples(dict(extra or {}))
    # Without dtypes, `lay_out` would warn of an update that it cannot trace. That raises below.
    dtypes = list(map(dtype_of, flat.leaves))
    layout, init = lay_out(wrapped.optimizer, group, flat, model, examples, dtypes)
    try:
        update = trace_update(wrapped.optimizer, group, flat, layout.leaves, init.shapes, examples)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The optimizer's update cannot be traced: {error!r}. If it needs keyword arguments, "
            "pass examples of them, as in plan(tx, params, extra={'lr': 0.1})."
        ) from error
    update.use(layout)
    return group, update, init.shapes


def plan_of(
    group: Group,
    update: UpdateProgram,
    state: OptState,
    reports: Sequence[Report],
    counts: Sequence[int] = (),
    grad_dtype: DType = FLOAT32,
) -> Plan:
    """The plan of a step, from its optimizer and the `reports` of its model's programs.

    `state` is the shapes of the optimizer's state. With `counts`, the model is only a stand-in, and
    each parameter stands for that many. The plan then says nothing about the model itself.
    """
    layout = update.layout
    by_name = {x.name: _traced(x) for x in reports}
    main = by_name.pop(MAIN)
    texts = [f"# {name}\n{show(x.program.block)}" for name, x in by_name.items()]
    text = "" if counts else "\n".join([show(main.program.block), *texts])
    traced, *_ = programs = [
        x._replace(program=x.program._replace(block=with_calls_inlined(x.program.block)))
        for x in (main, *by_name.values())
    ]
    copies = Copies(counts or [1] * len(layout.leaves), update, state)
    memory, replicated = _memory(group, update, copies, state, grad_dtype)
    own = [] if counts else programs
    outside = list(sent_outside(group, update, copies, None if counts else traced))
    sent = [*(x for each in own for x in sent_by(each)), *outside]
    time = sum(x.program.microbatches * time_of(x.program) for x in own)
    time += sum(x.times * exposed_time(group, x.record) for x in outside)
    buckets = tuple(buckets_of(group, update))
    buffer = max((x.record.nbytes // x.record.chunks for x in sent), default=0)
    host, pieces = on_host(update, copies)
    for_matrices = matrices.temporary_bytes(update.schedule, copies.shard_bytes)
    gathers = [x.record for x in sent if x.purpose == "parameters"]
    in_the_model, live = max((in_model(x, grad_dtype) for x in programs), key=lambda x: x[0].total)
    later = after_model(
        group, update, copies, grad_dtype, traced.program.microbatches, gathers, pieces
    )
    peak = max([in_the_model, *later], key=lambda peak: peak.total)
    resident = memory.total - memory.gradients + in_the_model.parameters_and_state
    sizes = (leaf.sharding.size * n for leaf, n in zip(layout.leaves, copies.leaves, strict=True))
    plan = Plan(
        n=group.n,
        stage=group.context.stage,
        parameter_count=sum(sizes),
        memory=memory,
        replicated=replicated,
        buckets=buckets,
        largest_temporary=max(buffer, pieces, for_matrices),
        collectives=tuple(totals(sent)),
        fallbacks=tuple(_fallbacks(update, update.params, state)),
        advice=tuple(_advice(group, layout, memory, buckets, buffer)),
        matrix_flops=tuple(matrices.flops_by_device(update.group, update.schedule)),
        host=host,
        internode_bytes=round(sum(x.times * x.record.internode_bytes(group) for x in sent)),
        seconds=time / backend_of(group).bytes_per_second,
        peak=dataclasses.replace(peak, parameters_and_state=resident),
    )
    if counts:
        return plan
    return dataclasses.replace(
        plan,
        live=tuple(live if peak is in_the_model else ()),
        advice=(*_advice_on_the_model(traced, in_the_model.activations), *plan.advice),
        by_parameter=tuple(by_parameter(sent)),
        flops=sum(x.flops for x in programs),
        forward_passes=1 + (FIRST_PASS in by_name),
        recomputed=tuple(recomputed(programs)),
        held_whole=tuple(held_whole(traced.program)),
        statistics=tuple(
            dict.fromkeys(f"{op.name} at {source_line(op)}" for op in traced.statistics)
        ),
        tiled=tuple(dict.fromkeys(x for each in programs for x in tilings(each.program))),
        offloaded=tuple(offloaded(traced.program)),
        program=text,
    )


def _traced(report: Report) -> Traced:
    """A report's program. Its FLOPs are counted before the passes have added any recomputation."""
    traced, original = cast(Traced, report.traced), cast(Block, report.original)
    before = traced._replace(program=traced.program._replace(block=original))
    return traced._replace(flops=with_flops(before).flops)


def _memory(
    group: Group, update: UpdateProgram, copies: Copies, inner: OptState, grad_dtype: DType
) -> tuple[Memory, Memory]:
    """What a device holds, and what it would under plain optax with the model's own sharding."""
    layout = update.layout
    leaves = zip(layout.leaves, copies.leaves, strict=True)
    trained = [(x.sharding, n) for x, n in itertools.compress(leaves, update.needs_grad)]

    def memory(replicated: bool) -> Memory:
        held = footprint(group, layout, inner, copies.leaves, copies.state, replicated)
        is_sharded = group.stage.shards_grads and not replicated
        grads = sum((x if is_sharded else x.model).shard_size * n for x, n in trained)
        return Memory(held.parameters, grads * grad_dtype.itemsize, held.masters, held.state)

    return memory(replicated=False), memory(replicated=True)


def _fallbacks(update: UpdateProgram, params: FlatParams, state: OptState) -> Iterator[Fallback]:
    """The values that the optimizer has to gather, each named after the argument it comes from.

    That is the nearest parameter if there is one, and otherwise the nearest leaf of the state.
    """
    inner = [f"state{keystr(path)}" for path, _ in jax.tree.leaves_with_path(state)]
    names = dict(zip(update.block.arguments, [*params.names, *inner, *params.names], strict=False))
    for value, _, operation in update.schedule.gathered():
        queue, seen = collections.deque([value]), {value}
        found: list[str] = []
        while queue and not (found and found[-1].startswith("params")):
            x = queue.popleft()
            found += [names[x]] if x in names else []
            sources = x.source.inputs + x.source.captures if x.source else []
            fresh = [source for source in sources if source.shape and source not in seen]
            seen.update(fresh)
            queue.extend(fresh)
        leaf = next(
            (name for name in found if name.startswith("params")),
            found[0] if found else "a loop's value",
        )
        yield Fallback(operation, leaf, value.size)


def _advice(
    group: Group, layout: Layout, memory: Memory, buckets: tuple[Bucket, ...], temporary: int
) -> Iterator[str]:
    context, state = group.context, memory.masters + memory.optimizer_state
    if (group.stage.shards_params or group.n == 1) and state > 2**35:
        yield f"Masters and state take {size(state)}. If that does not fit, pass offload=True."
    if group.n == 1:
        yield "With one device along the axis, nothing is sharded."
        return
    largest = max(buckets, key=lambda bucket: bucket.elements, default=None)
    grouped = (
        largest is not None and len(largest.leaves) > 1 and context.group_bucket_size != "auto"
    )
    if grouped and temporary > max(memory.total / 4, 2**28):
        yield f'One bucket needs a buffer of {size(temporary)}. Pass group_bucket_size="auto".'
    if not group.stage.shards_grads and memory.gradients > memory.total / 4:
        yield f"Gradients take {size(memory.gradients)}. Stage 2 holds 1/{group.n} of that."
    is_stage_2 = group.stage.shards_grads and not group.stage.shards_params
    if is_stage_2 and memory.parameters > max(memory.total / 2, 2**30):
        yield f"Parameters take {size(memory.parameters)}. Stage 3 holds 1/{group.n} of that."
    trained = [leaf.sharding for leaf in layout.leaves if is_trainable(leaf.dtype)]
    waste = (
        sum(math.prod(s.padded_shape) for s in trained) / max(1, sum(s.size for s in trained)) - 1
    )
    if waste > 0.02:
        yield (
            f"Padding adds {waste:.0%} to the state. Choose an N that divides the model's widths, "
            "and put the other devices on a replica_axis."
        )


def _advice_on_the_model(traced: Traced, activations: int) -> Iterator[str]:
    gathered = gathered_batches(traced.program)
    if (most := max(gathered.values(), default=0)) > activations / 20:
        yield (
            f"Every device gathers up to {size(most)} of the whole batch for "
            f"{', '.join(list(gathered)[:4])}, and more devices make that worse. Work on each row "
            "by itself, as with vmap, or pass per_device=True."
        )
