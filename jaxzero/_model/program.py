"""A function of parameters, traced on plain arrays and run on shards."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jaxzero._core.compat import vary, varying_axes
from jaxzero._core.dtypes import at_least_float32, cast
from jaxzero._core.group import Group
from jaxzero._core.placement import is_traced
from jaxzero._core.shard import data_of, is_shard, shards_as_arrays
from jaxzero._core.sharding import Sharding, others, restricted
from jaxzero._core.types import DType, Leaves, PyTree, Shape
from jaxzero._ir.analysis import axes_named_by, every_op
from jaxzero._ir.evaluate import evaluate
from jaxzero._ir.trace import Keep, trace_model
from jaxzero._model import operations
from jaxzero._model.gather import gathered_dtype
from jaxzero._model.lowering import Lowering
from jaxzero._optimizer.fusion import Fusion
from jaxzero._passes.program import BACKWARD, Program
from jaxzero._passes.remats import without_remats
from jaxzero._passes.tile.prepare import with_views_first


class ModelProgram:
    """`fn(weights, own)`, which returns some gradients by position and then anything else.

    Args:
        group: The devices, as the caller sees them.
        fn: It is given each weight as a plain array.
        weights: Arrays and `Shard`s.
        shardings: That of each weight's master.
        names: That of each weight, for plans and profiles.
        own: An example of the arguments that differ between devices, such as a microbatch.
        reduced: The positions of the gradients to return as shards of sums over the shard axes.
            The others are returned as each device's own terms, for `reduce`.
        closes_over_local: Whether plain weights, and traced values that `fn` closes over, may
            differ between devices.
        rows: Outside a mapped function, the dimension that is split over the data axes, for each
            shape of an array of the batch. By default, the first of all that `fn` closes over.
        deferred: The leaves of the other results that may come back partial, as the gradients may.
        totals: The dtype of each `reduced` gradient's total, if it is to be added to one.

    Attributes:
        shardings: That of each gradient between `reduce` and `sum_replicas`.
        traced: The program of `fn`, before the passes.
    """

    def __init__(
        self,
        group: Group,
        fn: Callable[[list[Any], PyTree], tuple[Leaves, PyTree]],
        weights: Sequence[Any],
        shardings: Sequence[Sharding],
        names: Sequence[str],
        own: PyTree = (),
        reduced: Sequence[int] = (),
        closes_over_local: bool = False,
        rows: Mapping[Shape, int] | None = None,
        deferred: Collection[int] = (),
        totals: Mapping[int, DType] = {},
    ) -> None:
        self._group, self._weights = group, weights
        # Replicas add up their shards once, after the last microbatch.
        unsummed = group.context.replica_axes * (group.stage.shards_grads and not group.mapped)
        self.shardings = [sharding.unsummed_along(unsummed) for sharding in shardings]
        views = [_view(group, sharding) for sharding in shardings]
        avals = [gathered_type(group, x, s) for x, s in zip(weights, shardings, strict=True)]
        with contextlib.nullcontext() if group.mapped else shards_as_arrays():
            block, self.shapes = trace_model(fn, avals, jax.tree.map(jax.typeof, own))

        data_axes, local = set(group.context.data_axes), block.arguments[len(weights) :]
        for x in (*local, *block.captures):
            if rows is not None:
                x.rows = rows.get(x.shape)
            elif x.shape and is_traced(x.constant):
                x.rows = 0
        local += [x for x in block.captures if closes_over_local and self._may_be_local(x.constant)]
        for x, weight, sharding, view, name in zip(
            block.arguments, weights, shardings, views, names, strict=False
        ):
            if is_shard(weight) and view.zero:
                x.splits, x.name = view.splits, name
            is_expert = not data_axes.isdisjoint(sharding.model.axes)
            local += [x] * (is_expert or (closes_over_local and self._may_be_local(weight)))

        position = {i: at for at, i in enumerate(sorted(self.shapes[0]))}
        made_at = {x: when for when, op in enumerate(block.ops) for x in op.outputs}
        self._arrival = {i: made_at.get(block.results[at], -1) for i, at in position.items()}
        self.names_a_data_axis = any(axes_named_by(op) & data_axes for op in every_op(block))
        self._names, self._totals = names, list(totals)
        self.traced = Program(
            block,
            group,
            views,
            reduced={position[i]: views[i].unsummed_along(unsummed).splits for i in reduced},
            names={at: names[i] for i, at in position.items()},
            partial={*position.values(), *(len(position) + i for i in deferred)},
            totals={position[i]: dtype for i, dtype in totals.items()},
            local=local,
        )

    def run(
        self,
        program: Program,
        own: PyTree = (),
        totals: Mapping[int, jax.Array] = {},
        before_sum: Callable[[jax.Array], jax.Array] = lambda x: x,
    ) -> tuple[Leaves, PyTree]:
        """The results of `fn`, from what the passes have made of it.

        Each device's term of a gradient passes through `before_sum`.
        """
        weights = (_array(self._group, x) for x in self._weights)
        arguments = [*weights, *jax.tree.leaves(own), *(totals[i] for i in self._totals)]
        results = Lowering(self._group, before_sum).run(program.block, arguments)
        return jax.tree.unflatten(jax.tree.structure(self.shapes), map(jnp.asarray, results))

    def order_of_arrival(self, positions: Sequence[int]) -> list[int]:
        """`positions`, in the order in which the backward pass finishes their gradients."""
        return sorted(positions, key=self._arrival.__getitem__)

    def reduce(self, terms: Leaves, fusion: Fusion) -> Leaves:
        """Fused shards of the gradients that were not `reduced`. Buckets fill in their order."""
        sums = operations.reduce_scatter(
            self._group,
            terms,
            dict(enumerate(self.shardings)),
            None,
            fusion,
            fusion.names(self._names),
        )
        return {i: at_least_float32(x) for i, x in sums.items()}

    def sum_replicas(self, shards: Leaves, fusion: Fusion) -> Leaves:
        return operations.sum_replicas(self._group, shards, fusion.shardings(self.shardings))

    def _may_be_local(self, x: Any) -> bool:
        is_traced = isinstance(x, jax.core.Tracer)
        return is_traced and bool(varying_axes(x) or not self._group.is_checked())


def gathered_type(group: Group, weight: Any, sharding: Sharding) -> Any:
    """The type of a weight once it is gathered. Each device takes its own gradient at it."""
    aval, view = jax.typeof(_array(group, weight)), _view(group, sharding)
    if not is_shard(weight):
        return aval
    mesh = aval.sharding.mesh
    spec = restricted(view.model.spec, mesh.explicit_axes)
    return aval.update(shape=view.shape, sharding=NamedSharding(mesh, spec))


def _array(group: Group, weight: Any) -> jax.Array:
    x = cast(weight.data, gathered_dtype(weight)) if is_shard(weight) else weight
    return vary(x, group.context.data_axes) if group.mapped else x


def gradients(
    loss: Callable[[Leaves], tuple[jax.Array, PyTree]], at: Leaves
) -> tuple[Leaves, PyTree]:
    """As `jax.grad` with `has_aux`, and marks where the backward pass starts."""
    value, pull_back, aux = jax.vjp(loss, at, has_aux=True)
    (grads,) = pull_back(BACKWARD.bind(jnp.ones_like(value)))
    return grads, aux


def for_a_budget(fn: Callable[[Leaves], PyTree]) -> Callable[[Leaves], PyTree]:
    """A loss, rewritten so that a budget can choose what to recompute and to tile."""

    def call(at: Leaves) -> PyTree:
        block, shapes = trace_model(fn, jax.tree.map(jax.typeof, at), keep=Keep.REMATS)
        results = evaluate(with_views_first(without_remats(block)), jax.tree.leaves(at))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def shards_in(
    group: Group, name: str, tree: PyTree, convert: Callable[[Any], Any] = lambda x: x
) -> tuple[list[Any], list[str], Callable[..., PyTree]]:
    """The `Shard`s of `tree`, their names, and a function that puts plain arrays in their place.

    The other leaves of `tree` pass through `convert`.
    """
    pairs, treedef = jax.tree.flatten_with_path(tree, is_leaf=is_shard)
    shards = [x for _, x in pairs if is_shard(x)]
    names = [f"{name}{jax.tree_util.keystr(path)}" for path, x in pairs if is_shard(x)]
    for x, path in zip(shards, names, strict=True):
        x.check_held_by(group, path)
    leaves = [x if is_shard(x) else convert(x) for _, x in pairs]

    def rebuild(arrays: Sequence[jax.Array]) -> PyTree:
        found = iter(arrays)
        return jax.tree.unflatten(treedef, [next(found) if is_shard(x) else x for x in leaves])

    return [x.holding(_no_tangent(data_of(x))) for x in shards], names, rebuild


@jax.custom_jvp
def _no_tangent(x: jax.Array) -> jax.Array:
    """A gather of bits has a derivative of zero, which must not pass for the true one."""
    return x


@_no_tangent.defjvp
def _refuse_tangent(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "JAX cannot differentiate with respect to the shards that tx.gather_on_use or "
        "tx.value_and_grad is given. Use tx.value_and_grad itself, or tx.gather under jax.grad."
    )


def _view(group: Group, sharding: Sharding) -> Sharding:
    """`sharding` as a model sees it here, without the model's splits that are manual already."""
    splits = []
    for split in group.resolve(sharding).splits:
        axes = split.axes if split.by_zero else others(split.axes, group.manual_axes)
        splits += [split._replace(axes=axes, n=group.size(axes))] * bool(axes)
    return Sharding(group.local_shape(sharding.model), tuple(sorted(splits)))
