"""`per_device=False`: the loss sees the whole batch, and the compiler splits its activations."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxzero._core.batches import row_counts
from jaxzero._core.group import Group
from jaxzero._core.mapping import constrain, unsharded_along
from jaxzero._core.trees import FlatParams
from jaxzero._core.types import PyTree
from jaxzero._ir.evaluate import evaluate
from jaxzero._ir.graph import Block
from jaxzero._ir.rewrite import renamed
from jaxzero._ir.source import failing_line
from jaxzero._model.views import View, in_first_view
from jaxzero._optimizer.extras import as_given
from jaxzero._passes.denominator import denominator
from jaxzero._passes.microbatches import REMEDIES, Cut, InseparableError, Kind, best_split, weighted
from jaxzero._train import averages
from jaxzero._train.accumulate import Microbatch, Objective, Results, Returned, scaled
from jaxzero._train.batch import Data
from jaxzero._train.build import Wanted
from jaxzero._train.microbatches import run_once, run_split
from jaxzero._train.model import Model
from jaxzero._train.slices import cuts_of, dealt


def on_whole_batch(
    caller: Group,
    objective: Objective,
    wanted: Wanted,
    params: FlatParams,
    data: Data,
    scale: Any,
    model_state: PyTree,
) -> Results:
    def run(view: View) -> Results:
        model = Model(view, objective, wanted, params, data, model_state)
        results = _results(model, view.enter(scale))
        grads = model.weights.as_stored(results.grads, wanted.fusion)
        rest = jax.tree.map(lambda x: constrain(view.group, x, P()), results._replace(grads={}))
        rest = jax.tree.map(lambda x: view.leave(x, P()), rest)
        return rest._replace(grads=grads)

    return in_first_view(caller, run)


def _results(model: Model, scale: Any) -> Results:
    """The way into a step: trace the loss, split it for microbatches, and build and run it."""
    objective, count = model.objective, model.objective.microbatches
    if count == 1:
        return _at_once(model, scale)
    try:
        whole, shapes = model.trace(list(map(jax.typeof, model.batch)))
    except NameError:  # An unbound axis.
        raise
    except Exception as error:  # A loss may fail in any way on shapes that it does not expect.
        cut = next(cuts_of(model, None))
        if objective.weight_fn is None:
            raise _only_a_microbatch(error) from error
        return _weighted(model, None, cut, scale)
    cuts = cuts_of(model, whole)
    if objective.weight_fn is not None:
        cut = next(cuts)
        is_alike = len({*map(jax.tree.structure, (shapes, cut.shapes))}) == 1
        return _weighted(model, whole if is_alike else None, cut, scale)
    split = best_split(whole, cuts, model.roles, count)
    grads, (loss, *aux), state = run_split(model, split, scale)
    aux = jax.tree.unflatten(jax.tree.structure(shapes.aux), aux)
    rows = next(x.shape[d] for x, d in zip(model.batch, split.dims, strict=True) if d is not None)
    return Results(grads, loss, _weight(model, rows, loss, whole), aux, state)


def _only_a_microbatch(error: Exception) -> InseparableError:
    return InseparableError(
        "The loss can be traced on a microbatch, but not on the whole batch, whose numbers are "
        f"therefore not known. At {failing_line(error)}, it raises {error!r}. If it takes the "
        f"number of rows from the batch's shape, microbatches work as they are. {REMEDIES}"
    )


def _at_once(model: Model, scale: Any) -> Results:
    weights, total = _weights_of(model, [x[None] for x in model.batch])
    only = Microbatch(model.batch, model.key, None if weights is None else weights[0])
    shapes = [x.shape for x in model.batch]
    program = model.program(scaled(model.loss, scale), only, 1, model.rows(shapes, model.specs))
    grads, each = program(None)
    loss, aux = jax.tree.map(lambda x: x[0], (each.loss, each.aux))
    if weights is None:
        total = _weight(model, next(iter(row_counts(shapes)), 0), loss)
    else:
        loss = averages.combined(each.loss, "mean", weights)
    return Results(program.summed(grads), loss, total, aux, each.model_state)


def _weighted(model: Model, whole: Block | None, cut: Cut, scale: Any) -> Results:
    """With `weight_fn`, each microbatch is a batch of its own."""
    count, n = model.objective.microbatches, len(model.roles.state)
    body, hows, tail = weighted(whole, cut, model.roles, count)
    pairs = [
        (None, spec) if dim is None else dealt(model.group, x, Kind("rows", dim), spec, count)
        for x, dim, spec in zip(model.batch, cut.dims, model.specs, strict=True)
    ]
    stacks, specs = [x for x, _ in pairs], [spec for _, spec in pairs]

    def loss(arrays: list[Any], sliced: list[Any], key: Any, state: PyTree) -> Returned:
        arguments = [*arrays, *_filled_in(model, sliced), *jax.tree.leaves((key, state))]
        value, *rest = evaluate(body, arguments)
        return Returned(value, jax.tree.unflatten(jax.tree.structure(state), rest[:n]), rest[n:])

    weights, total = _weights_of(model, stacks)
    microbatches = Microbatch(stacks, averages.keys_of(model.key, count), weights)
    first = jax.tree.map(lambda x: x[0], microbatches)
    rows = model.rows([x.shape for x in _filled_in(model, first.batch)], specs)
    # What is summed anyway is all-reduced once, after the last microbatch.
    summed = [0, *(1 + n + i for i, how in enumerate(hows) if how in ("mean", "sum"))]
    program = model.program(scaled(loss, scale / count), first, count, rows, deferred=summed)
    grads, each = program(microbatches)
    value = averages.combined(each.loss, "mean", weights)
    paths = dict(zip(tail.results, jax.tree.leaves_with_path((None, cut.shapes.aux)), strict=True))
    parts = [
        averages.combined(unsharded_along(x), how, weights, paths.get(argument, [()])[0])
        for x, how, argument in zip(each.aux, hows, tail.arguments, strict=True)
    ]
    aux = jax.tree.unflatten(jax.tree.structure(cut.shapes.aux), evaluate(tail, parts))
    return Results(program.summed(grads), value, total, aux, each.model_state)


def _filled_in(model: Model, sliced: Sequence[Any]) -> list[Any]:
    """A microbatch's arrays. It gets those that have no rows whole."""
    return [x if part is None else part for x, part in zip(model.batch, sliced, strict=True)]


def _weights_of(model: Model, stacks: Sequence[Any]) -> tuple[averages.Weight, Any]:
    weight_fn = model.objective.weight_fn
    if weight_fn is None:
        return None, None

    def weight(sliced: Sequence[Any]) -> Any:
        return weight_fn(as_given(model.as_batch(_filled_in(model, sliced))))

    return averages.weights_of(model.group, weight, stacks, model.objective.microbatches)


def _weight(model: Model, rows: int, loss: jax.Array, whole: Block | None = None) -> Any:
    """What an evaluation's loss is a mean over. Training has no use for it."""
    if model.wanted.needed:
        return None
    block = renamed(whole) if whole else model.trace(list(map(jax.typeof, model.batch)))[0]
    parameters = block.arguments[: model.trainable]
    count = denominator(block, range(len(parameters), model.roles.batch.stop))
    if count is None:
        return jnp.asarray(rows, loss.dtype)
    count = Block([*parameters, *count.arguments], count.ops, count.results)
    return jnp.asarray(run_once(model, count, model.batch, model.specs, "weight")[0], loss.dtype)
