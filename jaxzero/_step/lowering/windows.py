"""Keeps XLA from splitting an operation along its window, where that may go wrong.

XLA splits a window by exchanging its halo. With strides, dilation or much padding, or in a
maximum's gradient, that can give wrong numbers or abort, under plain `jit` too.
Such a split may come from a split sequence, or from the shards of a kernel's gradient.

To XLA, `x[::2]` is a window too, and so is its gradient, which pads between elements. Those two
need no gather, as a reshape can stand for the stride.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jaxzero._ir import factors
from jaxzero._ir.analysis import has_explicit_axes
from jaxzero._ir.cuts import site_of
from jaxzero._ir.graph import Op
from jaxzero._ir.primitives import WINDOWS
from jaxzero._sharding.group import Group
from jaxzero._sharding.mapping import constrain_dims
from jaxzero._sharding.shard import pad_to_multiple


def is_doubtful(group: Group, op: Op) -> bool:
    if op.name not in WINDOWS or group.mapped or group.mesh.size == 1:
        return False
    if has_explicit_axes(group.mesh, op.outputs):
        return False  # Its types say how it is split.
    if op.name == "pad":
        return op.inputs[0].size > 0 and any(x for _, _, x in op.params["padding_config"])
    if op.name == "slice":
        is_strided = max(op.params["strides"] or (), default=1) > 1 and op.outputs[0].size > 0
        return is_strided and not jax.dtypes.issubdtype(op.inputs[0].dtype, jax.dtypes.extended)
    return True


def run(group: Group, op: Op, operands: Sequence[Any]) -> list[jax.Array]:
    with op.origin.restored(on_its_mesh=True):
        if op.name == "pad":
            return [_padded(operands[0], operands[1], op.params["padding_config"])]
        if op.name == "slice":
            (x,) = op.bind(*operands, strides=None)
            return [_strided(x, op.params["strides"])]
        return _with_whole_windows(group, op, operands)


def _strided(x: jax.Array, strides: Sequence[int]) -> jax.Array:
    for dim, stride in enumerate(strides):
        if stride > 1:
            x = pad_to_multiple(x, dim, stride)
            x = x.reshape(*x.shape[:dim], -1, stride, *x.shape[dim + 1 :])
            x = lax.index_in_dim(x, 0, dim + 1, keepdims=False)
    return x


def _padded(x: Any, fill: Any, config: Sequence[tuple[int, int, int]]) -> jax.Array:
    """`lax.pad`, by padding at the ends only. What lies between elements gets a dimension."""
    for dim, (_, _, between) in enumerate(config):
        if between:
            x = lax.expand_dims(x, [dim + 1])
            ends = [(0, between * (at == dim + 1), 0) for at in range(x.ndim)]
            x = lax.collapse(lax.pad(x, fill, ends), dim, dim + 2)
    return lax.pad(x, fill, [(low, high - between, 0) for low, high, between in config])


def _with_whole_windows(group: Group, op: Op, operands: Sequence[Any]) -> list[jax.Array]:
    """Runs `op` with no window split. XLA may still split the other dimensions."""
    whole = functools.partial(constrain_dims, group)
    *of_operands, of_results = _window_dims(op)
    given = zip(operands, op.inputs, of_operands, strict=True)
    results = op.bind(*(whole(x, dims) if value.shape else x for x, value, dims in given))
    return [whole(x, of_results) for x in results]


def _window_dims(op: Op) -> list[set[int]]:
    """For each operand and then the results, the dimensions along which the window moves."""
    if op.name == "conv_general_dilated":
        return [set(spec[2:]) for spec in op.params["dimension_numbers"]]
    site = site_of(op)
    dims = set(range(len(site.out))) - {x.out_dim for x in factors.windows(site)}
    return [dims] * (len(op.inputs) + 1)
