"""Runs the operations whose results are partial, each in a `shard_map` over the data axes.

A *partial* value is a sum over the devices that has yet to be taken, such as a weight's gradient
before its reduce-scatter. On 8 devices, a partial value of shape `(4, 2)` is stored as an array of
shape `(8, 4, 2)`, of which each device holds its own term. Model axes are left to the compiler.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxzero._ir.graph import Op, Value
from jaxzero._ir.primitives import IDENTITIES
from jaxzero._passes.shard.partial_sums import TO_PARTIAL
from jaxzero._sharding.batches import by_rows
from jaxzero._sharding.group import Group
from jaxzero._sharding.mapping import run_mapped
from jaxzero._sharding.sharding import Splits, restricted, spec_of


def run(group: Group, op: Op, operands: Sequence[Any]) -> list[jax.Array]:
    """Runs `op` on each device's own terms and rows, and returns the results as partial values."""
    if op.primitive is TO_PARTIAL:
        return [of(group, op.outputs[0], operands[0])]

    def on_device(*operands: jax.Array) -> list[jax.Array]:
        own = [
            x[0] if value.is_partial else x for value, x in zip(op.inputs, operands, strict=True)
        ]
        if op.name in IDENTITIES:
            return own
        typed = dict.fromkeys(op.params.keys() & {"sharding", "out_sharding"}, _type(op.outputs[0]))
        with op.origin.restored():
            return op.bind(*own, **typed)

    pairs = zip(op.inputs, op.rows, strict=True)
    splits = [by_rows(group) if x.is_partial else rows for x, rows in pairs]
    return _terms(group, on_device, operands, splits, op.outputs)


def of(group: Group, value: Value, x: Any) -> jax.Array:
    """Makes `x` partial: the first device's term is `x`, and the others' terms are zero."""

    def on_device(is_first: jax.Array, x: jax.Array) -> list[jax.Array]:
        return [jnp.where(is_first[0], x, jnp.zeros((), x.dtype))]

    # Older XLA cannot always partition an `axis_index` over the model axes that are left to it.
    operands = [np.arange(group.workers) == 0, x]
    return _terms(group, on_device, operands, [by_rows(group), ()], [value])[0]


def _terms(
    group: Group,
    fn: Callable[..., list[jax.Array]],
    operands: Sequence[Any],
    splits: Sequence[Splits],
    results: Sequence[Value],
) -> list[jax.Array]:
    """Runs `fn` on each device, on its parts of the operands, and stacks the results."""

    def on_device(*operands: jax.Array) -> list[jax.Array]:
        pairs = zip(fn(*operands), map(_type, results), strict=True)
        return [(x if typed is None else jax.reshard(x, typed))[None] for x, typed in pairs]

    in_specs, out_specs = tuple(map(spec_of, splits)), [spec_of(by_rows(group))] * len(results)
    arguments = tuple(map(jnp.asarray, operands))
    return run_mapped(group, on_device, arguments, in_specs, out_specs, group.context.data_axes)


def _type(value: Value) -> NamedSharding | None:
    """The value's sharding over the axes that are still Explicit here, or None if none is."""
    mesh = jax.sharding.get_abstract_mesh()
    spec = restricted(value.aval.sharding.spec, mesh.explicit_axes)
    return NamedSharding(mesh, spec) if mesh.explicit_axes else None
