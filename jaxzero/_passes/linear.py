"""In which operands an operation is linear, so that a sum may be taken after it or before it."""

import math
from collections.abc import Sequence

import jax.numpy as jnp

from jaxzero._ir.graph import Op, Value

# These leave a value as it is.
IDENTITIES = {"copy", "name", "reshard", "sharding_constraint", "stop_gradient"}
RESHAPES = IDENTITIES | {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
MATMULS = {"conv_general_dilated", "dot_general", "ragged_dot_general"}
# These are linear in either operand, while the other is held fixed.
PRODUCTS = {"conv_general_dilated", "dot_general", "mul"}

_CASTS = {"broadcast_in_dim", "convert_element_type", "pvary"}
_IN_ALL = RESHAPES | {
    *("add", "add_any", "sub", "neg", "cumsum", "reduce_sum", "complex", "conj", "imag", "real"),
    *("psum", "psum_invariant", "pvary"),  # Under `vmap`, or in the shadow of a `shard_map`.
    *("concatenate", "pad", "rev", "slice", "split", "stack", "unstack"),
}
_IN_SOME = {
    "div": [0],
    "dynamic_slice": [0],
    "dynamic_update_slice": [0, 1],
    "scatter": [0, 2],
    "scatter-mul": [0],
    "scatter-add": [0, 2],
}


def addends(op: Op) -> Sequence[int]:
    """The positions of the operands in which `op` is linear, all of them together.

    `select_n(p, x1 + x2, y1 + y2)` is `select_n(p, x1, y1) + select_n(p, x2, y2)`, so its addends
    are 1 and 2. A cast counts unless it rounds to an integer or to fewer than 16 bits.
    """
    if op.name == "select_n":
        return range(1, len(op.inputs))
    if op.name == "convert_element_type":
        old, new = op.inputs[0].dtype, op.outputs[0].dtype
        stays_whole = jnp.issubdtype(old, jnp.integer) and jnp.issubdtype(new, jnp.integer)
        return [0] if new.itemsize > 1 and (stays_whole or jnp.issubdtype(new, jnp.inexact)) else []
    if op.name == "gather":  # What it fills in for an index out of bounds must not add up.
        fill = op.params["fill_value"]
        return [0] if not fill or math.isnan(fill) else []
    if op.name == "div" and not jnp.issubdtype(op.outputs[0].dtype, jnp.inexact):
        return []
    return range(len(op.inputs)) if op.name in _IN_ALL else _IN_SOME.get(op.name, [])


def uncast(value: Value) -> Value:
    """`value` before any casts and broadcasts, which JAX puts around Python's numbers."""
    while value.source and value.source.name in _CASTS:
        value = value.source.inputs[0]
    return value
