"""Runs cuDNN's attention on a split sequence, with each device taking some of the heads.

The kernel refuses operands that are split by tokens. A `shard_map` by heads makes XLA trade the one
split for the other with an all-to-all, and trade it back with a second, as in DeepSpeed Ulysses.

    query heads that the devices do not divide     are padded with heads of zeros
    key and value heads that are too few           are repeated, and their gradients summed

A ring is no alternative: the kernel's backward pass ignores the cotangent of its log-sum-exp.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxzero._ir.graph import Op
from jaxzero._ir.primitives import CUDNN_ATTENTION
from jaxzero._ir.trace import emit_all
from jaxzero._passes.sequence.dims import Dimensions
from jaxzero._sharding.dtypes import at_least_float32
from jaxzero._sharding.group import Group
from jaxzero._sharding.shard import pad_to_multiple
from jaxzero._sharding.sharding import axes_of, others

_HEADS_FIRST = 1  # The kernel's "layout" for (row, head, token, feature).
_BACKWARD_OPERANDS = 13


class _Array(NamedTuple):
    """An operand or a result: the dimension of its heads, and how often each is to be repeated."""

    heads: int | None = None
    repeats: int = 1


def by_heads(group: Group, op: Op, dims: Dimensions, sequence: Collection[str]) -> list[Op]:
    """`sequence` holds the axes that split the tokens."""
    if op.name not in CUDNN_ATTENTION:
        return [op]
    heads = 1 if op.params["layout"] == _HEADS_FIRST else 2
    (query, key, _, bias, *_), form = op.inputs, dims.form(op.inputs[0])
    row_axes = axes_of(form[0].splits) if form[0].is_plain else ()
    token_axes = [x for x in others(group.context.data_axes, row_axes) if x in sequence]
    if not token_axes:
        return [op]
    _require_independent_heads(op)
    head_axes = (*group.model_axes, *token_axes)
    n, queries, keys = group.size(head_axes), query.shape[heads], key.shape[heads]
    padding = -queries % n

    like_query = _Array(heads)
    like_key = _Array(heads, (queries if padding else math.lcm(keys, n)) // keys)
    like_bias, like_sums = _Array(1 if bias.size and bias.shape[1] > 1 else None), _Array(1)
    # Between the bias and the residuals lie the lengths, the offsets and two unused page tables.
    operands = [like_query, like_key, like_key, like_bias, *[_Array()] * 6]
    operands += [like_sums, like_query, like_query]
    is_backward = len(op.inputs) == _BACKWARD_OPERANDS
    results = operands[:4] if is_backward else [like_query, like_sums]

    def spec(x: Any, array: _Array) -> P:
        entries: list[Any] = [None] * len(x.shape)
        entries[0] = row_axes or None if x.size and x.shape[0] >= query.shape[0] else None
        if array.heads is not None:
            entries[array.heads] = head_axes
        return P(*entries)

    def on_device(*own: jax.Array) -> list[jax.Array]:
        found = op.bind(*own)
        if found[3:]:  # A bias that several devices share gets a gradient from each of them.
            shared = row_axes * (bias.shape[0] == 1) + head_axes * (like_bias.heads is None)
            found[3] = lax.psum(at_least_float32(found[3]), shared).astype(bias.dtype)
        return found

    def attend(*arrays: jax.Array) -> list[jax.Array]:
        mapped = jax.shard_map(
            on_device,
            mesh=group.mesh_in_program,
            in_specs=tuple(map(spec, op.inputs, operands)),
            out_specs=list(map(spec, op.outputs, results)),
            check_vma=False,
        )
        found = mapped(*(_widened(x, a, n) for x, a in zip(arrays, operands, strict=False)))
        return [_narrowed(x, a, padding) for x, a in zip(found, results, strict=False)]

    ops: list[Op] = []
    with op.origin.restored():
        pairs = zip(emit_all(attend, op.inputs, ops), op.outputs, strict=True)
    return ops + [Op(lax.copy_p, {}, [new], [old], op.origin) for new, old in pairs]


def _require_independent_heads(op: Op) -> None:
    if op.params["dropout_rate"] or op.params.get("score_mod") or op.inputs[8].size:
        raise ValueError(
            "The batch is split along its tokens, so each device would run cuDNN's attention on "
            "some of the heads. With its dropout, a score_mod or page tables, that may give other "
            "numbers than one device. Leave those out, or split the batch by rows."
        )


def _widened(x: jax.Array, array: _Array, devices: int) -> jax.Array:
    if array.heads is None:
        return x
    x = jnp.repeat(x, array.repeats, array.heads) if array.repeats > 1 else x
    return pad_to_multiple(x, array.heads, devices)


def _narrowed(x: jax.Array, array: _Array, padding: int) -> jax.Array:
    """The transpose of `_widened`."""
    if (dim := array.heads) is None:
        return x
    x = lax.slice_in_dim(x, 0, x.shape[dim] - padding, axis=dim) if padding else x
    if array.repeats == 1:
        return x
    copies = x.reshape(*x.shape[:dim], -1, array.repeats, *x.shape[dim + 1 :])
    return at_least_float32(copies).sum(dim + 1).astype(x.dtype)
