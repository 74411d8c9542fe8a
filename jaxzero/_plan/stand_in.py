"""A made-up loss for parameters whose model is not known, as in `jaxzero.plan(tx, params)`.

The passes need a program to work on, so the model's structure is guessed from the shapes. A leaf
with a short first dimension is a stack of scanned layers. The largest other leaf is the head, and
a second one of that size is the embedding. Each device has one row, so activations are negligible.

    x = embedding[tokens]
    for layer in stacks: x = use(x, layer)       a scan with a remat
    for w in others: x = use(x, w)
    loss = use(x, head)

`jaxzero plan --tokens` has a second made-up model, the decoder, and neither can do the other's job.
This one takes any tree of shapes but has no real activations. The decoder has real activations, but
needs a config that says what each weight is. Both become programs through `build_for_shapes`.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxzero._optimizer.programs import UpdateProgram
from jaxzero._passes.search import Goal
from jaxzero._passes.traced import Traced
from jaxzero._plan.sample import sample
from jaxzero._sharding.batches import by_rows
from jaxzero._sharding.dtypes import is_trainable
from jaxzero._sharding.group import Group
from jaxzero._sharding.shard import Shard
from jaxzero._sharding.sharding import MOST_LAYERS, Sharding
from jaxzero._sharding.types import DType
from jaxzero._step.build import Loss, Report, Wanted, build


def stand_in(
    group: Group, update: UpdateProgram, counts: Sequence[int], grad_dtype: DType, microbatches: int
) -> Report:
    """Builds the made-up loss for a model that has `counts[i]` parameters like the i-th.

    Only a few parameters of each kind are traced, and each stands for its part of the others.
    """
    leaves = update.layout.leaves
    kinds = {
        i: (x.sharding, x.dtype, update.needs_grad[i])
        for i, x in enumerate(leaves)
        if x.sharding.size
    }
    chosen, totals = list(sample(kinds)), collections.Counter[Any]()
    for i, kind in kinds.items():
        totals[kind] += counts[i]
    taken = collections.Counter(kinds[i] for i in chosen)
    shardings = [leaves[i].sharding for i in chosen]
    tokens = jax.ShapeDtypeStruct((group.workers,), jnp.int32)
    loss = functools.partial(_loss, shardings)
    report = build_for_shapes(group, update, chosen, loss, tokens, grad_dtype, microbatches)
    traced = cast(Traced, report.traced)
    copies = [totals[kinds[chosen[i]]] / taken[kinds[chosen[i]]] for i in traced.needed]
    return dataclasses.replace(report, traced=traced._replace(copies=copies))


def build_for_shapes(
    group: Group,
    update: UpdateProgram,
    chosen: Sequence[int],
    loss: Callable[[list[jax.Array], jax.Array], jax.Array],
    tokens: jax.ShapeDtypeStruct,
    grad_dtype: DType,
    microbatches: int,
    goal: Goal | None = None,
    resident: int = 0,
) -> Report:
    """Calls `build` on `loss(weights, tokens)`, for the `chosen` parameters, with no arrays."""
    leaves = [update.layout.leaves[i] for i in chosen]
    weights = [
        Shard.of(jax.ShapeDtypeStruct(x.sharding.padded_shape, x.dtype), x.sharding)
        if group.stage.shards_params and x.sharding.zero
        else jax.ShapeDtypeStruct(x.sharding.shape, x.dtype)
        for x in leaves
    ]
    wanted = Wanted(
        [x.sharding for x in leaves],
        needed=[at for at, i in enumerate(chosen) if update.needs_grad[i]],
        parameters=len(chosen),
        goal=goal,
        resident=resident,
        for_a_plan=True,
    )
    names = [update.params.names[i] for i in chosen]
    made_up = Loss(group, wanted, weights, names, lambda *args: (loss(*args), None), tokens)
    rows = {tokens.shape: by_rows(group)}
    return build(made_up, microbatches=microbatches, rows=rows, total_dtype=grad_dtype).report


def _loss(shardings: Sequence[Sharding], weights: list[jax.Array], tokens: jax.Array) -> jax.Array:
    stacks: dict[int, list[jax.Array]] = collections.defaultdict(list)
    others: list[jax.Array] = []
    for w, sharding in zip(weights, shardings, strict=True):
        is_stack = w.ndim > 2 and len(w) <= MOST_LAYERS and all(s.dim for s in sharding.splits)
        (stacks[len(w)] if is_stack else others).append(w)
    largest = max((w.size for w in others), default=0)
    tables = [w for w in others if w.size == largest][:2]
    x = tokens.astype(jnp.float32)
    if tables and tables[0].ndim == 2:
        x = tables[0][tokens].astype(jnp.float32).sum(1)
    elif tables[1:]:
        x = _layer(x, tables[:1])
    for stack in stacks.values():
        x = lax.scan(lambda x, layer: (_layer(x, layer), None), x, stack)[0]
    for w in others:
        x = x if any(w is table for table in tables) else _layer(x, [w])
    return _layer(x, tables[-1:]).sum()


@jax.checkpoint
def _layer(x: jax.Array, weights: list[jax.Array]) -> jax.Array:
    for w in weights:
        w = jnp.atleast_1d(w if is_trainable(w.dtype) else w.astype(jnp.bfloat16))
        rows = jnp.broadcast_to(x[:, None], (len(x), len(w))).astype(w.dtype)
        y = jnp.sin(jnp.tensordot(rows, w, 1)).real.astype(x.dtype)
        x = y.sum(range(1, y.ndim))
    return x
