"""Runs a loss in microbatches, and gives exactly the gradient of the whole batch.

The loss arrives split in three. The *body* works on each row by itself, so it can run on one
microbatch at a time. The *tail* combines the body's results into the loss. What is computed *ahead*
needs no weights. For `(error * mask).sum() / mask.sum()`, the body sums one microbatch's masked
errors, and the tail adds those sums and divides. A *sweep* runs the body on every microbatch.

    ahead        once             computes counts, and deals the rows out to the microbatches
    first sweep  each microbatch  runs forward, only if the cotangents need the body's results
    cotangents   once             differentiates the tail with respect to the body's results
    main sweep   each microbatch  runs forward, and backward from its part of those cotangents
    tail         once             gives the loss, `aux`, and the gradient of weights that it reads
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxzero._ir.analysis import every_op
from jaxzero._ir.evaluate import evaluate
from jaxzero._ir.graph import Block, Value
from jaxzero._passes.loss.microbatches import Kind, SplitLoss, Sweep, parts, sweeps_of
from jaxzero._passes.traced import FIRST_PASS, MAIN
from jaxzero._sharding.batches import split_dim
from jaxzero._sharding.dtypes import at_least_float32
from jaxzero._sharding.sharding import Splits
from jaxzero._sharding.types import Leaves, PyTree, Shape
from jaxzero._step import averages
from jaxzero._step.accumulate import Microbatch, accumulate, scaled
from jaxzero._step.averages import times
from jaxzero._step.build import Built
from jaxzero._step.model import Model
from jaxzero._step.objective import Returned
from jaxzero._step.slices import dealt


def run_split(model: Model, split: SplitLoss) -> tuple[Leaves, list[Any], PyTree]:
    """The gradient's shards, a list of the loss and the leaves of `aux`, and the new state."""
    needed = [i for i in model.wanted.needed if split.tail.arguments[i] in split.tail.reads]
    sweeps, body = sweeps_of(split, model.roles), _Body(model, split, is_final=not needed)
    found: Leaves = {}
    grads: Leaves = {}
    state, scale = model.state, model.scale
    if sweeps.first:
        name = FIRST_PASS if sweeps.is_repeated and sweeps.main else "forward only"
        _, found, state = body.run(sweeps.first, name if model.wanted.needed else MAIN)
    if sweeps.main:
        scale = jnp.asarray(scale, jnp.float32)
        cotangents = [scale]
        if sweeps.cotangents:
            arrays, specs = body.for_tail(found)
            cotangents = run_once(
                model, sweeps.cotangents, [*arrays, scale], [*specs, P()], "cotangents"
            )
        seeds = dict(zip(sweeps.trained, cotangents, strict=True))
        replayed = [found[i] for i in sweeps.replayed]
        grads, results, last = body.run(sweeps.main, MAIN, seeds, replayed, not sweeps.is_repeated)
        found, state = (found, state) if sweeps.is_repeated else (results, last)
    arrays, specs = body.for_tail(found)
    if sweeps.slope:
        (slope,) = run_once(
            model, sweeps.slope, [*arrays, jnp.float32(1)], [*specs, P()], "cotangents"
        )
        grads = {i: times(x, slope) for i, x in grads.items()}

    needed = needed if sweeps.main else list(model.wanted.needed)
    if needed:
        name = "tail" if sweeps.main else MAIN
        body.last = _once(model, split.tail, arrays, specs, name, needed, scale)
        more, each = accumulate(body.last)
        outputs = [x[0] for x in (each.loss, *each.aux)]
        grads |= {
            i: grads[i] + x.astype(grads[i].dtype) if i in grads else x for i, x in more.items()
        }
    else:
        outputs = run_once(model, split.tail, arrays, specs, "tail")
    return body.last.sum_replicas(grads) if body.last else grads, outputs, state


def run_once(
    model: Model, block: Block, arrays: Sequence[Any], specs: Sequence[P], name: str
) -> list[Any]:
    """The results of `block`, which takes the weights and then `arrays`, laid out as `specs`."""
    weights = block.arguments[: model.roles.batch.start]
    is_small = all(x.size <= 1 for op in every_op(block) for x in op.outputs)
    if is_small and block.reads.keys().isdisjoint(weights):
        return list(map(jnp.asarray, evaluate(block, [*[None] * len(weights), *arrays])))
    each = accumulate(_once(model, block, arrays, specs, name))[1]
    return [x[0] for x in (each.loss, *each.aux)]


def _once(
    model: Model,
    block: Block,
    arrays: Sequence[Any],
    specs: Sequence[P],
    name: str,
    needed: Sequence[int] = (),
    scale: Any = 1,
) -> Built:
    """Builds `block`, with the gradients of its first result for the weights that are `needed`."""
    is_read = [x in block.reads for x in block.arguments[model.roles.batch.start :]]
    given = [x if read else None for x, read in zip(arrays, is_read, strict=True)]

    def loss(weights: list[Any], given: list[Any], _: Any, state: PyTree) -> Returned:
        first, *rest = map(jnp.asarray, evaluate(block, [*weights, *given]))
        return Returned(first, state, rest)

    def forward(weights: list[Any], example: Any) -> tuple[None, Returned]:
        only, state = example
        return None, loss(weights, only.batch, None, state)

    rows = model.rows([jnp.shape(x) if x is not None else () for x in arrays], specs)
    fn = scaled(loss, scale) if needed else forward
    once = model.loss(fn, Microbatch(given, None, None), needed)
    return model.build(once, rows=rows, name=name, is_final=name == MAIN)


class _Body:
    """Runs sweeps over the body of `split`. It first computes what comes ahead of them.

    Its gradients are `is_final` if the tail adds none to them.

    Attributes:
        last: The last program that has given gradients. It knows how to sum them over replicas.
    """

    def __init__(self, model: Model, split: SplitLoss, is_final: bool) -> None:
        self._is_final = is_final
        self._model, self._split, self._count = model, split, model.objective.microbatches
        self._arguments = [*model.batch, *jax.tree.leaves((model.key, model.state))]
        self.last: Built | None = None
        # Rows that are computed are laid out like the rows of the batch.
        axes = model.group.context.data_axes
        pairs = zip(model.specs, split.dims, strict=True)
        self._axes = next(
            (s[dim] for s, dim in pairs if dim is not None and split_dim(s, axes) == dim), None
        )
        of_batch = dict(zip(split.ahead.arguments, model.specs, strict=False))
        self._shared: Leaves = {}
        self._stacks: Leaves = {}
        self._rows: dict[Shape, Splits] = {}
        results = zip(
            split.ahead.results, evaluate(split.ahead, self._arguments), split.given, strict=True
        )
        for i, (value, x, kind) in enumerate(results):
            spec = of_batch.get(value, self._spec(value, kind))
            if kind.role == "rows":
                self._stacks[i], spec = dealt(model.group, x, kind, spec, self._count)
            else:
                self._shared[i] = x
            self._rows |= model.rows([kind.shape_of(value, self._count)], [spec])

    def run(
        self,
        sweep: Sweep,
        name: str,
        cotangents: Mapping[int, jax.Array] = {},
        replayed: Sequence[jax.Array] = (),
        reports: bool = True,
    ) -> tuple[Leaves, Leaves, PyTree]:
        """Returns the gradient for these `cotangents`, each result stacked, and the last state."""
        model, kinds, count, n = self._model, self._split.kinds, self._count, len(sweep.positions)
        of_terms = {i: x for i, x in cotangents.items() if kinds[i].role == "term"}
        stacks = {i: self._dealt(i, x) for i, x in cotangents.items() if i not in of_terms}

        def loss(weights: list[Any], example: Any) -> tuple[Any, Returned]:
            microbatch, state = example
            index, given, seeds, effects = microbatch.batch
            given = [x for _, x in sorted((self._shared | given).items())]
            own = jax.tree.leaves((microbatch.key, state))
            results = evaluate(sweep.block, [*weights, *given, *own, index, *effects])
            found = dict(zip(sweep.positions, map(jnp.asarray, results), strict=False))
            # The gradient of this sum pulls the cotangents back. Its value is never used.
            products = (times(found[i], x).real for i, x in (of_terms | seeds).items())
            total = sum(at_least_float32(x).sum() for x in products)
            new = jax.tree.unflatten(jax.tree.structure(state), results[n:])
            return total, Returned(None, new, found if reports else {})

        index = sweep.block.arguments[-1 - len(replayed)]
        numbers = jnp.arange(count, dtype=jnp.int32) if index in sweep.block.reads else None
        each = numbers, self._stacks, stacks, list(replayed)
        microbatches = Microbatch(each, averages.keys_of(model.key, count), None)
        first = jax.tree.map(lambda x: x[0], microbatches)
        # A result that is summed over microbatches is all-reduced only once, after the last.
        reported = enumerate(sorted(sweep.positions) if reports else (), len(model.roles.state))
        summed = [at for at, i in reported if kinds[i : i + 1] == [Kind("term")]]
        rows = self._rows.copy()
        for i, x in stacks.items():
            rows |= model.rows([x.shape[1:]], [self._spec(self._split.body.results[i], kinds[i])])
        options = {"deferred": summed, "statistics": self._split.statistics, "name": name}
        of_each = model.loss(loss, first, None if cotangents else ())
        built = model.build(
            of_each, microbatches=count, rows=rows, is_final=self._is_final, **options
        )
        grads, results = accumulate(built, microbatches)
        self.last = built if cotangents else self.last
        return grads, results.aux, results.model_state

    def for_tail(self, stacks: Leaves) -> tuple[list[Any], list[P]]:
        """The tail's arguments after the weights, and their specs. A missing result is None."""
        split, model = self._split, self._model
        arrays = list(self._arguments)
        specs = [*model.specs, *[P()] * (len(arrays) - len(model.specs))]
        values = split.tail.arguments[model.roles.state.stop :]
        for i, (x, kind) in enumerate(zip(values, split.kinds, strict=True)):
            arrays.append(parts.combined(stacks[i], kind) if i in stacks else None)
            specs.append(self._spec(x, kind))
        return arrays, specs

    def _dealt(self, i: int, cotangent: jax.Array) -> jax.Array:
        kind = self._split.kinds[i]
        if kind.role == "exclusive":
            zeros = jnp.zeros_like(cotangent)
            return jnp.stack(
                [cotangent if at == kind.index else zeros for at in range(self._count)]
            )
        spec = self._spec(self._split.body.results[i], kind)
        return dealt(self._model.group, cotangent, kind, spec, self._count)[0]

    def _spec(self, x: Value, kind: Kind) -> P:
        if self._model.group.mesh.abstract_mesh.explicit_axes:
            return x.aval.sharding.spec
        return P(*[None] * kind.dim, self._axes) if kind.role == "rows" else P()
