"""Puts a step's batch on the mesh, with its rows split over the data axes."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.tree_util import keystr

from jaxzero._optimizer.extras import as_tree_of_arrays
from jaxzero._sharding.batches import likely_dims, split_dim
from jaxzero._sharding.group import Group
from jaxzero._sharding.placement import is_concrete, onto_mesh
from jaxzero._sharding.sharding import names_in, others, replace_at
from jaxzero._sharding.types import Batch, ExtraArgs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Data:
    """The arguments for the loss. `specs` says how each array of the batch is laid out."""

    batch: Batch
    key: jax.Array | None
    inputs: ExtraArgs
    specs: tuple[P, ...] = dataclasses.field(metadata={"static": True})


def place_data(group: Group, batch: Batch, key: jax.Array | None, inputs: ExtraArgs) -> Data:
    """Places the loss's arguments. Under `jax.distributed`, a host array is this process's rows."""
    key, inputs = onto_mesh(group, (key, as_tree_of_arrays(inputs, mapped=False, pure=True)))
    # An integer in a batch changes from step to step, so it must not be static.
    batch = jax.tree.map(lambda x: np.asarray(x)[()] if isinstance(x, int) else x, batch)
    pairs, treedef = jax.tree.flatten_with_path(as_tree_of_arrays(batch, mapped=False, pure=True))
    leaves = [x for _, x in pairs]
    if group.has_devices and not NamedSharding(group.mesh, P()).is_fully_addressable:
        own = {i: x for i, x in enumerate(leaves) if _is_local(x) and np.ndim(x)}
        require_same_rows(
            {f"batch{keystr(pairs[i][0])}": x for i, x in own.items()},
            "Each process gives its own rows, along the first axis. Pass any other array as a "
            "keyword input, or as a global jax.Array.",
        )
        leaves = [_from_processes(group, x) if i in own else x for i, x in enumerate(leaves)]
    dims = likely_dims(list(map(np.shape, leaves)))
    specs = tuple(map(functools.partial(_spec, group), leaves, dims))
    leaves = list(map(functools.partial(_placed, group), leaves, specs))
    return Data(jax.tree.unflatten(treedef, leaves), key, inputs, specs)


def require_same_rows(arrays: dict[str, Any], remedy: str) -> None:
    sizes = {len(x): name for name, x in reversed(arrays.items())}
    if len(sizes) > 1:
        found = " and ".join(f"{name} has {size} rows" for size, name in sorted(sizes.items()))
        raise ValueError(f"{found}. {remedy}")


def _is_local(x: Any) -> bool:
    return isinstance(x, np.ndarray) or (is_concrete(x) and x.is_fully_addressable)


def _spec(group: Group, x: Any, dim: int | None) -> P:
    """The array's own spec, plus the data axes that it leaves out.

    Those go on `dim`, or else on the dimension that the others split, if they divide it.
    """
    sharding = getattr(jax.typeof(x) if isinstance(x, jax.core.Tracer) else x, "sharding", None)
    is_placed = isinstance(sharding, NamedSharding) and sharding.mesh.shape == group.mesh.shape
    spec, axes = sharding.spec if sharding and is_placed else P(), group.context.data_axes
    entries = tuple(map(names_in, (*spec.partitions, *[None] * (np.ndim(x) - len(spec)))))
    unused = others(axes, sum(entries, ()))
    for at in () if dim is None else (dim, split_dim(spec, axes)):
        if at is not None and x.shape[at] % group.size(more := (*unused, *entries[at])) == 0:
            entries = replace_at(entries, at, more)
            break
    while entries and not entries[-1]:
        entries = entries[:-1]
    return P(*(entry or None for entry in entries))


def _placed(group: Group, x: Any, spec: P) -> Any:
    if not (group.has_devices and (_is_local(x) or is_concrete(x) or isinstance(x, np.generic))):
        return x
    sharding = NamedSharding(group.mesh, spec)
    if not (np.ndim(x) or sharding.is_fully_addressable):
        return onto_mesh(group, x)
    return x if getattr(x, "sharding", None) == sharding else jax.device_put(x, sharding)


def _from_processes(group: Group, x: Any) -> jax.Array:
    """Joins the rows of all processes into one global array, in the order of their devices."""
    sharding = NamedSharding(group.mesh, P(group.context.data_axes))
    places = sharding.addressable_devices_indices_map((group.workers,)).values()
    devices = len(set(map(str, places)))
    if len(x) % devices == 0:
        return jax.make_array_from_process_local_data(sharding, np.asarray(x))
    # The rows do not divide over this process's devices, so each of them contributes a full copy.
    copies = jax.make_array_from_process_local_data(sharding, np.stack([np.asarray(x)] * devices))
    return _one_of_each(jax.device_put(copies, NamedSharding(group.mesh, P())), devices)


@functools.partial(jax.jit, static_argnums=1)
def _one_of_each(copies: jax.Array, count: int) -> jax.Array:
    return jnp.concatenate(copies[::count])
