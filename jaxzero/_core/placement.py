"""Between global arrays on a mesh and the per-device code that works on their shares."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxzero._core.compat import is_typed_as_split
from jaxzero._core.group import Group, locate, spec_of
from jaxzero._core.shard import Share, pad, take_share
from jaxzero._core.sharding import Split, is_key

_MOST_DIMENSIONS = 64  # NumPy's limit.


class _NotOnExplicitAxes(ValueError, NotImplementedError):
    """JAX cannot do something inside a `shard_map` over Explicit axes."""


def split_axes(tree: Any) -> list[int | None]:
    """The axis on which each leaf is split. Shares and states know theirs; all else is whole."""

    def knows(node: Any) -> bool:
        return hasattr(type(node), "split_axes")

    nodes = jax.tree.leaves(tree, is_leaf=knows)
    return [axis for node in nodes for axis in (node.split_axes() if knows(node) else [None])]


def per_device(group: Group, fn: Callable[..., Any], *args: Any) -> Any:
    """Calls `fn(mapped_group, *args)` on each device, opening a `shard_map` if there is none."""
    if group.mapped:
        return fn(group, *jax.tree.map(unsplit, args))
    leaves, treedef = jax.tree.flatten(args)
    specs = [spec_of(group.axes, axis) for axis in split_axes(args)]
    return run_mapped(group, lambda g, xs: fn(g, *jax.tree.unflatten(treedef, xs)), leaves, specs)


def run_mapped(
    group: Group,
    fn: Callable[[Group, list[Any]], Any],
    leaves: list[Any],
    specs: list[P],
    axis_names: frozenset[str] = frozenset(),
) -> Any:
    """`shard_map`, unchecked, with output specs that follow from what `fn` turns out to return."""
    traced: list[Any] = []

    def body(leaves: list[Any]) -> list[list[Any]]:
        opened = tuple(axis for axis in group.mesh.axis_names if axis in manual)
        result = fn(dataclasses.replace(locate(group.context), opened=opened), leaves)
        axes = [-1 if axis is None else axis for axis in split_axes(result)]
        traced[:] = jax.tree.structure(result), axes
        by_axis: list[list[Any]] = [[] for _ in out_specs]
        for axis, leaf in zip(axes, jax.tree.leaves(result), strict=True):
            by_axis[axis].append(leaf)
        return by_axis

    # Results are sorted by split axis, whole ones last, so the specs need not wait for the trace.
    out_specs = [spec_of(group.axes, axis) for axis in [*range(_MOST_DIMENSIONS), None]]
    manual = axis_names or frozenset(group.mesh.axis_names)
    if manual & set(group.mesh.abstract_mesh.explicit_axes):
        leaves = [_retyped(group, x, spec, manual) for x, spec in zip(leaves, specs, strict=True)]
    mapped = jax.shard_map(
        body,
        mesh=group.mesh,
        in_specs=(specs,),
        out_specs=out_specs,
        axis_names=manual,
        check_vma=False,
    )
    try:
        by_axis = mapped(leaves)
    except NotImplementedError as error:
        if not group.mesh.abstract_mesh.explicit_axes:
            raise
        raise _NotOnExplicitAxes(
            f"{error}\nThe usual cause is a loss or an optimizer that closes over an array that "
            "was made on a mesh with Explicit axes, which JAX cannot use on each device. Make it "
            "with NumPy, or pass it to the step as a keyword argument."
        ) from error
    treedef, axes = traced
    queues = [collections.deque(leaves) for leaves in by_axis]
    return jax.tree.unflatten(treedef, [queues[axis].popleft() for axis in axes])


def _retyped(group: Group, x: Any, spec: P, manual: frozenset[str]) -> Any:
    """`x` split as `spec` over the Explicit axes in `manual`, and as before over the others."""
    explicit = set(group.mesh.abstract_mesh.explicit_axes)
    current = jax.typeof(x).sharding.spec
    held = current.partitions
    wanted = (*spec.partitions, *[None] * (len(held) - len(spec.partitions)))
    entries = [
        (*(a for a in _names(new) if a in explicit), *(a for a in _names(old) if a not in manual))
        for new, old in zip(wanted, held, strict=True)
    ]
    same_sum = current.unreduced == spec.unreduced and not current.reduced & manual
    if same_sum and entries == [_names(old) for old in held]:
        return x
    spec = P(*(entry or None for entry in entries), unreduced=spec.unreduced)
    return jax.reshard(x, NamedSharding(group.mesh, spec))


def _names(entry: Any) -> tuple[str, ...]:
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def unsplit(x: Any) -> Any:
    """Buckets flatten their leaves, which an array that is typed as split does not allow."""
    if not is_typed_as_split(x):
        return x
    return jax.reshard(x, jax.typeof(x).sharding.update(spec=P()))


def placed_like(group: Group, new: jax.Array, old: jax.Array) -> jax.Array:
    """`new` with the sharding that `old` has over a model's own mesh axes."""
    if is_typed_as_split(old) or jax.typeof(old).sharding.spec.reduced:
        return jax.reshard(new, jax.typeof(old).sharding)
    if group.model_axes & set(group.mesh.abstract_mesh.auto_axes) and new.ndim:
        # Auto shardings are hidden while tracing. The compiler carries one across this select.
        new = lax.select(lax.optimization_barrier(True), new, old.astype(new.dtype))
    return new


def is_concrete(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)


def onto_mesh(group: Group, tree: Any) -> Any:
    """Replicates on the mesh any array from elsewhere, for which `jit` would fail or retrace."""
    if group.mapped or not isinstance(group.mesh, Mesh):
        return tree
    mesh, whole = group.mesh, group.sharding(None)

    def place(x: Any) -> Any:
        if isinstance(x, np.ndarray | np.generic):
            return _from_host(x, whole, Split(x.shape, None, 1))
        if not is_concrete(x) or getattr(x.sharding, "mesh", None) == mesh:
            return x
        if whole.is_fully_addressable or not x.is_fully_addressable:
            # A buffer that only one device shares would fail to donate there, and hang the rest.
            return jax.device_put(x, whole).copy()
        return _from_host(x, whole, Split(x.shape, None, 1))

    return jax.tree.map(place, tree)


def to_share(group: Group, x: Any, split: Split) -> Share:
    """A whole array as a `Share`, wherever the call is made. A host array is never sent whole."""
    if group.mapped:
        return Share.of(take_share(group, jax.numpy.asarray(x), split), split)
    sharding = group.sharding(split.axis)
    if isinstance(x, jax.core.Tracer) or not isinstance(group.mesh, Mesh):
        return Share.of(constrain(group, pad(unsplit(x), split), sharding.spec), split)
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return jax.jit(lambda x: to_share(group, x, split))(x)
    with jax.ensure_compile_time_eval():
        return Share.of(_from_host(x, sharding, split), split)


def constrain(group: Group, x: jax.Array, spec: P) -> jax.Array:
    """`x` laid out as `spec`, on a mesh of Auto axes, Explicit axes or both."""
    mesh = group.mesh.abstract_mesh
    if mesh.explicit_axes:
        x = _retyped(group, x, spec, frozenset(mesh.axis_names))
    if not mesh.auto_axes and jax.sharding.get_abstract_mesh().empty:
        # A reshard does not tell `jit` which devices to run on, and this does.
        x = jax.shard_map(lambda x: x, mesh=group.mesh, in_specs=spec, out_specs=spec)(x)
    if mesh.auto_axes:
        entries = (tuple(a for a in _names(entry) if a in mesh.auto_axes) or None for entry in spec)
        x = lax.with_sharding_constraint(x, NamedSharding(group.mesh, P(*entries)))
    return x


@jax.transfer_guard("allow")  # The caller asked for this transfer.
def _from_host(x: Any, sharding: NamedSharding, split: Split) -> jax.Array:
    if isinstance(x, jax.Array) and is_key(x.dtype):
        words = np.asarray(jax.random.key_data(x))
        data = _from_host(words, sharding, Split(words.shape, None, 1))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    host = np.asarray(x)

    def share(index: Any) -> np.ndarray:
        part = host[index]
        out = np.zeros(split.share_shape, jax.dtypes.canonicalize_dtype(host.dtype))
        out[tuple(map(slice, part.shape))] = part
        return out

    return jax.make_array_from_callback(split.padded_shape, sharding, share)
