"""Will it fit? Memory and traffic from shapes alone."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import keystr
from jax.typing import DTypeLike

from jaxzero._comm.collectives import buckets_of
from jaxzero._core.context import require
from jaxzero._core.group import Group, locate
from jaxzero._core.sharding import Split
from jaxzero._core.trees import Params, is_trainable, require_params
from jaxzero._model.gather import abstract_shares
from jaxzero._optimizer.analysis import lay_out
from jaxzero._optimizer.extras import as_examples
from jaxzero._optimizer.programs import MISSING_ARGUMENT, TracedUpdate, trace_with_loss
from jaxzero._optimizer.state import Layout
from jaxzero._plan import traffic as _traffic
from jaxzero._plan.report import Bucket, Fallback, Memory, Plan, Traffic, size
from jaxzero._zero import ZeroTransformation, engine_of


def plan(
    tx: ZeroTransformation,
    params: Any,
    *,
    grad_dtype: DTypeLike = jnp.float32,
    extra: Mapping[str, Any] | None = None,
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
        params: Arrays or `jax.ShapeDtypeStruct`s, whole or shares.
        grad_dtype: The dtype of the gradients held between microbatches. `train_step` uses float32.
        extra: Examples of the keyword arguments that `update` will get, as for `tx.init`.
    """
    engine = engine_of(tx)
    require_params(params)
    require(jnp.issubdtype(grad_dtype, jnp.floating), "grad_dtype", grad_dtype, "a floating dtype")
    group = locate(engine.context)
    flat = abstract_shares(group, Params.of(params))
    examples = as_examples(dict(extra or {}))
    # With the masters' dtypes it does not warn of what is an error here.
    layout, init = lay_out(engine.optimizer, group, flat, examples, [x.dtype for x in flat.leaves])
    try:
        update = trace_with_loss(engine.optimizer, flat, layout, init.shapes, examples)
    except MISSING_ARGUMENT as error:
        raise ValueError(
            f"The optimizer's update cannot be traced: {error!r}. If it needs keyword arguments, "
            "pass examples of them, as in plan(tx, params, extra={'lr': 0.1})."
        ) from error

    arrays = [(slot.split, slot.dtype) for slot in layout.slots]
    folded = {i: (split, layout.slots[i].dtype) for i, split in layout.splits.items()}
    wanted = [x for i, x in folded.items() if update.wanted[i]]
    gathered = [x for i, x in folded.items() if update.moving[i]]
    members = layout.stacks.fold({i: [name] for i, name in enumerate(flat.names)}, _joined)
    names = [members[i] for i in folded if update.moving[i]]
    transfers = [*_traffic.of_gradients(group, wanted), *_traffic.of_optimizer(group, update.plan)]
    if group.context.stage < 3:
        transfers += _traffic.of_gather(group, "parameters", gathered)
    else:
        transfers += _traffic.of_gather(group, "parameters, forward", arrays)
        transfers += _traffic.of_gather(group, "parameters, backward", arrays)

    state = [
        (split, x.dtype)
        for split, x in zip(layout.inner, jax.tree.leaves(init.shapes), strict=True)
    ]
    state += [(Split((3,), None, group.n), jnp.dtype("float32"))] * group.context.has_scaler
    grads = [(split, jnp.dtype(grad_dtype)) for split, _ in wanted]
    masters = [(slot.split, slot.seen_as) for slot in layout.slots if slot.has_master]
    stage = group.context.stage
    memory = Memory(
        _bytes(arrays, stage >= 3),
        _bytes(grads, stage >= 2),
        _bytes(masters, True),
        _bytes(state, True),
    )
    buckets = tuple(_buckets(group, names, gathered))
    temporary = max((transfer.nbytes for transfer in transfers), default=0)
    return Plan(
        n=group.n,
        stage=stage,
        parameter_count=sum(split.size for split, _ in arrays),
        memory=memory,
        replicated=Memory(*(_bytes(part, False) for part in (arrays, grads, masters, state))),
        buckets=buckets,
        largest_temporary=temporary,
        collectives=tuple(_totals(transfers)),
        fallbacks=tuple(_fallbacks(update, flat, init.shapes)),
        advice=tuple(_advice(group, layout, memory, buckets, temporary)),
    )


def _bytes(arrays: _traffic.Arrays, sharded: bool) -> int:
    return sum((s.share_size if sharded else s.size) * dtype.itemsize for s, dtype in arrays)


def _joined(lists: Iterable[list[str]]) -> list[str]:
    return [name for names in lists for name in names]


def _buckets(group: Group, names: list[list[str]], arrays: _traffic.Arrays) -> Iterator[Bucket]:
    splits, dtypes = [split for split, _ in arrays], [dtype for _, dtype in arrays]
    for bucket in buckets_of(group, splits, dtypes):
        elements = sum(splits[i].padded_size for i in bucket)
        padding = elements - sum(splits[i].size for i in bucket)
        yield Bucket(
            tuple(_joined(names[i] for i in bucket)), dtypes[bucket[0]].name, elements, padding
        )


def _totals(transfers: list[_traffic.Transfer]) -> Iterator[Traffic]:
    sent = collections.defaultdict(list)
    for transfer in transfers:
        sent[transfer.kind, transfer.purpose].append(transfer.wire_bytes)
    return (Traffic(kind, purpose, len(each), sum(each)) for (kind, purpose), each in sent.items())


def _fallbacks(update: TracedUpdate, params: Params, state: Any) -> Iterator[Fallback]:
    """Traces each gathered value back to the nearest argument, a parameter's if there is one."""
    inner = [f"state{keystr(path)}" for path, _ in jax.tree.leaves_with_path(state)]
    names = dict(zip(update.block.arguments, [*params.names, *inner, *params.names], strict=False))
    for value, operation in update.plan.gathers():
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
    context = group.context
    if group.n == 1:
        yield "With one device along the axis, nothing is sharded."
        return
    largest = max(buckets, key=lambda bucket: bucket.elements, default=None)
    grouped = (
        largest is not None and len(largest.leaves) > 1 and context.group_bucket_size != "auto"
    )
    if grouped and temporary > max(memory.total / 4, 2**28):
        yield f'One bucket needs a buffer of {size(temporary)}. Pass group_bucket_size="auto".'
    if context.stage == 1 and memory.gradients > memory.total / 4:
        yield f"Whole gradients take {size(memory.gradients)}. Stage 2 holds 1/{group.n} of that."
    if context.stage == 2 and memory.parameters > max(memory.total / 2, 2**30):
        yield f"Whole parameters take {size(memory.parameters)}. Stage 3 holds 1/{group.n} of that."
    trained = [slot.split for slot in layout.slots if is_trainable(slot.dtype)]
    waste = sum(s.padded_size for s in trained) / max(1, sum(s.size for s in trained)) - 1
    if waste > 0.02:
        yield (
            f"Padding adds {waste:.0%} to the state. Choose an N that divides the model's widths, "
            "and put the other devices on a replica_axis."
        )
