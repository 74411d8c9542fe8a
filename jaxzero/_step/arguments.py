"""The arguments of a model's program: weights are traced as plain arrays, and run as shards."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax
from jax.sharding import NamedSharding

from jaxzero._ir.graph import Block, Value
from jaxzero._sharding.batches import by_rows
from jaxzero._sharding.compat import vary, varying_axes
from jaxzero._sharding.dtypes import cast
from jaxzero._sharding.group import Group
from jaxzero._sharding.placement import is_traced
from jaxzero._sharding.shard import data_of, is_shard
from jaxzero._sharding.sharding import Sharding, Splits, others, restricted
from jaxzero._sharding.types import PyTree, Shape
from jaxzero._step.gather import gathered_dtype


def as_operand(group: Group, weight: Any) -> jax.Array:
    """The array that the program is given for a weight, which may be a `Shard`.

    In a mapped function it is typed as varying, so that JAX leaves each device its own gradient.
    """
    x = cast(weight.data, gathered_dtype(weight)) if is_shard(weight) else weight
    return vary(x, group.context.data_axes) if group.mapped else x


def gathered_type(group: Group, weight: Any, sharding: Sharding) -> Any:
    """The type that a weight has once it is gathered, which is the one that the loss sees."""
    aval = jax.typeof(as_operand(group, weight))
    if not is_shard(weight):
        return aval
    mesh, sharding = aval.sharding.mesh, local_sharding(group, sharding)
    spec = restricted(sharding.model.spec, mesh.explicit_axes)
    return aval.update(shape=sharding.shape, sharding=NamedSharding(mesh, spec))


def local_sharding(group: Group, sharding: Sharding) -> Sharding:
    """`sharding` without the model's own splits that an enclosing `shard_map` has made already."""
    splits = []
    for split in group.resolve(sharding).splits:
        axes = split.axes if split.by_zero else others(split.axes, group.manual_axes)
        splits += [split._replace(axes=axes, n=group.size(axes))] * bool(axes)
    return Sharding(group.local_shape(sharding.model), tuple(sorted(splits)))


def mark_arguments(
    group: Group,
    block: Block,
    weights: Sequence[Any],
    shardings: Sequence[Sharding],
    names: Sequence[str],
    rows: Mapping[Shape, Splits] | None,
    closes_over_local: bool,
) -> list[Value]:
    """Tells the passes which arguments of `block` are shards, and which hold the batch's rows.

    It returns the arguments and constants that may differ between devices.

    Args:
        weights: The first arguments of `block`, which has seen them as plain arrays.
        shardings: How each one's master is sharded.
        names: The name of each, for plans and profiles.
        rows: For the shape of each array of the batch, how the data axes split it. By default
            they split the first dimension of every traced array but the weights.
        closes_over_local: Whether plain weights, and traced values that the loss closes over, may
            differ between devices. They may in a `shard_map` that the user has written.
    """

    def may_be_local(x: Any) -> bool:
        is_tracer = closes_over_local and isinstance(x, jax.core.Tracer)
        return is_tracer and bool(varying_axes(x) or not group.is_checked())

    local = block.arguments[len(weights) :]
    for x in (*local, *block.captures):
        if rows is not None:
            x.rows = rows.get(x.shape, ())
        elif x.shape and is_traced(x.constant):
            x.rows = by_rows(group)
    local += [x for x in block.captures if may_be_local(x.constant)]
    for x, weight, sharding, name in zip(block.arguments, weights, shardings, names, strict=False):
        if is_shard(weight) and (here := local_sharding(group, sharding)).zero:
            x.splits, x.name = here.splits, name
        is_expert = not set(group.context.data_axes).isdisjoint(sharding.model.axes)
        local += [x] * (is_expert or may_be_local(weight))
    return local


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
    """The identity, which raises if it is differentiated.

    A 16-bit shard is gathered as integer bits, so JAX would silently find a derivative of zero.
    """
    return x


@_no_tangent.defjvp
def _refuse_tangent(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "JAX cannot differentiate with respect to the shards that tx.gather_on_use or "
        "tx.value_and_grad is given. Use tx.value_and_grad itself, or tx.gather under jax.grad."
    )
