"""A step's loss and its arguments, prepared for tracing on the whole batch."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from jaxzero._ir.graph import Block
from jaxzero._ir.trace import Keep, trace_model
from jaxzero._passes.loss.microbatches import Roles
from jaxzero._sharding.batches import data_splits, token_axes
from jaxzero._sharding.mapping import constrain, unsharded_along
from jaxzero._sharding.shard import shards_as_arrays
from jaxzero._sharding.sharding import Splits, restricted
from jaxzero._sharding.types import Batch, PyTree, Shape
from jaxzero._step.accumulate import LossFn, Microbatch
from jaxzero._step.arguments import gathered_type, shards_in
from jaxzero._step.build import Built, Loss, Report, build
from jaxzero._step.objective import Call, Returned
from jaxzero._step.views import View
from jaxzero._step.weights import Weights


class Model:
    """The arguments of a `call`, with the types and shardings that they have in one `view`.

    Attributes:
        weights: The parameters, and then the shards among the inputs, such as a teacher's.
        trainable: How many of the weights are parameters.
        batch: The arrays of the batch.
        specs: How each of those is laid out on the mesh.
        roles: Where the weights, the batch, the key and the state are among a graph's arguments.
        reports: One for each program that has been built.
    """

    def __init__(self, view: View, call: Call) -> None:
        params, data = call.params, call.data
        self.view, self.group, self.objective = view, view.group, call.objective
        shards, names, self._with_shards = shards_in(view.caller, "inputs", data.inputs, view.enter)
        self._params, self._names, self.trainable = params, params.names + names, len(params.leaves)
        stored = [*call.wanted.shardings, *(x.sharding for x in shards)]
        self.weights = Weights(view, params.leaves + shards, stored)
        self.wanted = call.wanted._replace(shardings=self.weights.shardings)
        self.key, state = view.enter((data.key, call.model_state))
        self.state = jax.tree.map(unsharded_along, state)
        arrays, self._treedef = jax.tree.flatten(view.enter(data.batch))
        axes = view.group.mesh.axis_names if view.splits_batch else view.group.model_axes
        self.specs = [restricted(spec, axes) for spec in data.specs]
        self.batch = list(map(functools.partial(constrain, view.group), arrays, self.specs))
        self.scale = view.enter(call.scale)
        ranges, start = [], 0
        for part in (stored, arrays, jax.tree.leaves(self.key), jax.tree.leaves(self.state)):
            ranges.append(range(start, start := start + len(part)))
        self.roles = Roles(*ranges)._replace(trained=self.wanted.needed)
        self.reports: list[Report] = []

    def as_batch(self, arrays: Sequence[Any]) -> Batch:
        return jax.tree.unflatten(self._treedef, arrays)

    def forward(self, arrays: list[Any], batch: list[Any], key: Any, state: PyTree) -> Returned:
        """Calls the user's loss. `arrays` are the gathered weights."""
        arrays, count = self.weights.typed(arrays), self.trainable
        params, inputs = self._params.tree(arrays[:count]), self._with_shards(arrays[count:])
        result = self.objective(params, self.as_batch(batch), key, state, inputs)
        return result._replace(model_state=jax.tree.map(unsharded_along, result.model_state))

    def trace(self, batch: Sequence[Any]) -> tuple[Block, Returned]:
        """The graph of the forward pass on a batch of these types, and the shapes it returns."""
        pairs = zip(self.weights.held, self.weights.shardings, strict=True)
        weights = [gathered_type(self.group, x, sharding) for x, sharding in pairs]
        rest = jax.tree.map(jax.typeof, (self.key, self.state))
        with shards_as_arrays():
            return trace_model(self.forward, weights, list(batch), *rest, keep=Keep.REMATS)

    def trace_whole(self) -> tuple[Block, Returned]:
        return self.trace(list(map(jax.typeof, self.batch)))

    def loss(self, fn: LossFn, example: Microbatch, needed: Sequence[int] | None = None) -> Loss:
        """`fn` with this model's weights. By default, all the wanted gradients are `needed`."""
        wanted = self.wanted if needed is None else self.wanted._replace(needed=needed)
        loss = Loss(self.group, wanted, self.weights.held, self._names, fn, (example, self.state))
        rows = self.rows([x.shape for x in self.batch], self.specs)
        return loss._replace(splits_tokens=bool(token_axes(rows.values())))

    def build(self, loss: Loss, **options: Any) -> Built:
        """Calls `build`, and keeps the report."""
        built = build(loss, **options)
        self.reports.append(built.report)
        return built

    def rows(self, shapes: Sequence[Shape], specs: Sequence[P]) -> dict[Shape, Splits]:
        """For each of `shapes`, how its spec splits it over the data axes."""
        splits = (data_splits(self.group, spec, self.specs) for spec in specs)
        return {shape: x for shape, x in zip(shapes, splits, strict=True) if x}
