"""Runs per-device code, whether the caller is under `jit`, `pmap` or `shard_map`."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxzero._sharding.compat import is_typed_as_sharded
from jaxzero._sharding.group import Group
from jaxzero._sharding.sharding import names_in, restricted
from jaxzero._sharding.types import Axes, PyTree, Specs


class _NotOnExplicitAxes(ValueError, NotImplementedError):
    """JAX cannot do something inside a `shard_map` over Explicit axes."""


def run_mapped(
    group: Group,
    fn: Callable[..., PyTree],
    args: tuple[PyTree, ...],
    in_specs: Specs,
    out_specs: Specs,
    axes: Axes | None = None,
) -> PyTree:
    """Runs `fn(*args)` under a `shard_map` over `axes`, by default all that are not yet manual.

    The specs describe the arrays on the whole mesh, and what they say of other axes is ignored. So
    the same call serves under plain `jit`, in a `shard_map` over the data axes alone, and in one
    over every axis, where nothing is left to do but call `fn`.
    """
    axes = group.global_axes if axes is None else axes
    if not axes:
        return fn(*args)
    within = functools.cache(lambda spec: restricted(spec, axes))
    in_specs, out_specs = jax.tree.map(within, (in_specs, out_specs))
    if set(axes) & set(group.mesh.abstract_mesh.explicit_axes):
        retype = functools.partial(_retyped, group, axes)
        args = jax.tree.map(retype, args, jax.tree.broadcast(in_specs, args))
    mapped = jax.shard_map(
        fn,
        mesh=group.mesh_in_program,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=set(axes),
        check_vma=group.is_checked(),
    )
    with explaining_closures(group):
        return mapped(*args)


@contextlib.contextmanager
def explaining_closures(group: Group) -> Iterator[None]:
    """Adds the likely remedy to a `NotImplementedError` from JAX on a mesh with Explicit axes."""
    try:
        yield
    except NotImplementedError as error:
        if isinstance(error, _NotOnExplicitAxes) or not group.mesh.abstract_mesh.explicit_axes:
            raise
        raise _NotOnExplicitAxes(
            f"{error}\nThe usual cause is a loss or an optimizer that closes over an array that "
            "was made on a mesh with Explicit axes, which JAX cannot use on each device. Make it "
            "with NumPy, or pass it to the step as a keyword argument."
        ) from error


def _retyped(group: Group, axes: Axes, x: Any, spec: P) -> Any:
    """Reshards `x` as `spec` over the Explicit axes among `axes`. Other axes stay as they are."""
    explicit = set(group.mesh.abstract_mesh.explicit_axes)
    current = jax.typeof(x).sharding.spec
    held = current.partitions
    wanted = (*spec.partitions, *[None] * (len(held) - len(spec.partitions)))
    entries = [
        (*(a for a in names_in(new) if a in explicit), *(a for a in names_in(old) if a not in axes))
        for new, old in zip(wanted, held, strict=True)
    ]
    same_sum = current.unreduced == spec.unreduced and not current.reduced & set(axes)
    if same_sum and entries == [names_in(old) for old in held]:
        return x
    spec = P(*(entry or None for entry in entries), unreduced=spec.unreduced)
    return jax.reshard(x, NamedSharding(group.mesh_in_program, spec))


def constrain(group: Group, x: jax.Array, spec: P) -> jax.Array:
    """Shards the global array `x` as `spec`, on a mesh of Auto axes, Explicit axes or both."""
    mesh = group.mesh.abstract_mesh
    if mesh.explicit_axes:
        x = _retyped(group, mesh.axis_names, x, spec)
    if not mesh.auto_axes and jax.sharding.get_abstract_mesh().empty:
        # A reshard does not tell `jit` which devices to run on, but a `shard_map` does.
        x = jax.shard_map(lambda x: x, mesh=group.mesh, in_specs=spec, out_specs=spec)(x)
    if mesh.auto_axes:
        spec = restricted(spec, mesh.auto_axes)
        x = lax.with_sharding_constraint(x, NamedSharding(group.mesh_in_program, spec))
    return x


def constrain_dims(
    group: Group, x: Any, dims: Collection[int], spec: Sequence[Any] = ()
) -> jax.Array:
    """Splits `x` as `spec`, and not along any other of `dims`. Auto axes may split the rest."""
    entries = enumerate([*spec, *[None] * (x.ndim - len(spec))])
    partial = P(*(entry or (None if dim in dims else P.UNCONSTRAINED) for dim, entry in entries))
    return lax.with_sharding_constraint(x, NamedSharding(group.mesh_in_program, partial))


def unsharded_along(x: Any, dim: int | None = None) -> Any:
    """Replicates `x` over the Explicit axes that split `dim`, or any dimension if that is `None`.

    JAX requires this before a dimension is padded or flattened.
    """
    if not is_typed_as_sharded(x):
        return x
    sharding = jax.typeof(x).sharding
    entries = (None if dim in (None, i) else e for i, e in enumerate(sharding.spec.partitions))
    return jax.reshard(x, sharding.update(spec=P(*entries)))


def placed_like(group: Group, new: jax.Array, old: jax.Array) -> jax.Array:
    """Gives the `new` value of a parameter the sharding of its `old` value."""
    sharding = jax.typeof(old).sharding
    if is_typed_as_sharded(old) or sharding.spec.reduced:
        return new if jax.typeof(new).sharding == sharding else jax.reshard(new, sharding)
    auto = set(group.model_axes) & set(group.mesh.abstract_mesh.auto_axes)
    if auto and new.ndim and group.context.param_specs is None:
        # Auto shardings are hidden while tracing. The compiler carries one across this select.
        new = lax.select(lax.optimization_barrier(True), new, old.astype(new.dtype))
    return new
