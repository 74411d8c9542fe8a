"""A loss and its arguments, in one view of the mesh."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from jaxzero._core.batches import split_dim
from jaxzero._core.mapping import constrain, unsharded_along
from jaxzero._core.shard import shards_as_arrays
from jaxzero._core.sharding import restricted
from jaxzero._core.trees import FlatParams
from jaxzero._core.types import Batch, PyTree, Shape
from jaxzero._ir.graph import Block
from jaxzero._ir.trace import Keep, trace_model
from jaxzero._model.program import gathered_type, shards_in
from jaxzero._model.views import View
from jaxzero._model.weights import Weights
from jaxzero._passes.microbatches import Roles
from jaxzero._train.accumulate import Accumulation, Loss, Microbatch, Objective, Returned
from jaxzero._train.batch import Data
from jaxzero._train.build import Wanted


class Model:
    """What a step is given, with the types and shardings that `view` has for it.

    Attributes:
        weights: The parameters, and then the shards among the inputs, such as a teacher's.
        trainable: How many of those are parameters.
        batch: Its arrays, which are laid out as `specs`.
        roles: The positions of the arguments in a `trace`.
    """

    def __init__(
        self,
        view: View,
        objective: Objective,
        wanted: Wanted,
        params: FlatParams,
        data: Data,
        model_state: PyTree,
    ) -> None:
        self.group, self.objective, self._params = view.group, objective, params
        shards, names, self._with_shards = shards_in(view.caller, "inputs", data.inputs, view.enter)
        self.trainable = len(params.leaves)
        self._names = params.names + names
        stored = [*wanted.shardings, *(x.sharding for x in shards)]
        self.weights = Weights(view, params.leaves + shards, stored)
        self.wanted = wanted._replace(shardings=self.weights.shardings)
        self.key, state = view.enter((data.key, model_state))
        self.state = jax.tree.map(unsharded_along, state)
        arrays, self._treedef = jax.tree.flatten(view.enter(data.batch))
        axes = view.group.mesh.axis_names if view.splits_batch else view.group.model_axes
        self.specs = [restricted(spec, axes) for spec in data.specs]
        self.batch = list(map(functools.partial(constrain, view.group), arrays, self.specs))
        ranges, start = [], 0
        for part in (stored, arrays, jax.tree.leaves(self.key), jax.tree.leaves(self.state)):
            ranges.append(range(start, start := start + len(part)))
        self.roles = Roles(*ranges)._replace(trained=wanted.needed)

    def as_batch(self, arrays: Sequence[Any]) -> Batch:
        return jax.tree.unflatten(self._treedef, arrays)

    def loss(self, arrays: list[Any], batch: list[Any], key: Any, state: PyTree) -> Returned:
        arrays, count = self.weights.typed(arrays), self.trainable
        params, inputs = self._params.tree(arrays[:count]), self._with_shards(arrays[count:])
        result = self.objective(params, self.as_batch(batch), key, state, inputs)
        return result._replace(model_state=jax.tree.map(unsharded_along, result.model_state))

    def trace(self, batch: Sequence[Any]) -> tuple[Block, Returned]:
        """The loss's graph for a batch of these types, and the shapes that it returns."""
        pairs = zip(self.weights.held, self.weights.shardings, strict=True)
        weights = [gathered_type(self.group, x, sharding) for x, sharding in pairs]
        rest = jax.tree.map(jax.typeof, (self.key, self.state))
        with shards_as_arrays():
            return trace_model(self.loss, weights, list(batch), *rest, keep=Keep.REMATS)

    def program(
        self,
        loss: Loss,
        example: Microbatch,
        count: int,
        rows: dict[Shape, int],
        needed: Sequence[int] | None = None,
        **options: Any,
    ) -> Accumulation:
        """For the gradients at the positions `needed`, which by default are all that are wanted."""
        wanted = self.wanted if needed is None else self.wanted._replace(needed=needed)
        model = self.group, wanted, self.weights.held, self._names
        return Accumulation(*model, loss, example, self.state, count, rows=rows, **options)

    def rows(self, shapes: Sequence[Shape], specs: Sequence[P]) -> dict[Shape, int]:
        """For each of `shapes`, the dimension that its spec splits over the data axes."""
        dims = (split_dim(spec, self.group.context.data_axes) for spec in specs)
        return {shape: dim for shape, dim in zip(shapes, dims, strict=True) if dim is not None}
