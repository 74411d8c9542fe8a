"""Splitting a batch over the devices of the data axes."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.tree_util import keystr

from jaxzero._core.group import Group
from jaxzero._core.placement import is_concrete
from jaxzero._core.types import Batch, KeyPath


def split_batch(group: Group, batch: Batch, microbatches: int) -> Batch:
    """Under `jax.distributed`, a host array is this process's own rows."""
    sharding = NamedSharding(group.mesh, P(group.context.data_axes))
    on_devices = group.has_devices
    spans_processes = on_devices and not sharding.is_fully_addressable
    sizes: dict[int, str] = {}

    def place(path: KeyPath, x: Any) -> Any:
        name, shape = f"batch{keystr(path)}", np.shape(x)
        if not shape:
            raise ValueError(
                f"{name} is a scalar, with no first axis to split over devices. Pass it to the "
                "step as a keyword input."
            )
        is_local = isinstance(x, np.ndarray) or (is_concrete(x) and x.is_fully_addressable)
        devices = group.workers
        if spans_processes and is_local:
            devices = len(
                {str(i) for i in sharding.addressable_devices_indices_map((devices,)).values()}
            )
        if not shape[0] or shape[0] % (devices * microbatches):
            raise ValueError(
                f"{name} has {shape[0]} rows, which do not divide into {devices} devices x "
                f"{microbatches} microbatches. Pass a multiple of {devices * microbatches}; to pad "
                "a last batch, give the padding no weight with weight_fn."
            )
        if spans_processes and is_local:
            x = jax.make_array_from_process_local_data(sharding, np.asarray(x))
        elif on_devices and (is_local or is_concrete(x)):
            x = jax.device_put(x, sharding)
        sizes.setdefault(x.shape[0], name)
        return x

    batch = jax.tree.map_with_path(place, batch)
    if len(sizes) > 1:
        found = " and ".join(f"{name} has {size} rows" for size, name in sizes.items())
        raise ValueError(f"{found}. Pass what is not one row an example as a keyword input.")
    return batch
