"""Sends the rows of an embedding table that a batch has touched, in place of the table.

If all devices together have clearly fewer tokens than the table has rows, it is cheaper to gather
the tokens than the table. For a lookup, each device then sends the parts of those tokens' rows that
its shard holds. For the gradient, each device receives the cotangents of all those rows, and adds
up the parts that fall in its shard. Neither the table nor its gradient is ever whole.

    before                                      after
    x = gather table tokens                     x = take_rows table tokens
    dtable = scatter-add zeros tokens dx        dtable: shard = sum_rows tokens dx

This pass rewrites the lookup. `reduce` rewrites the gradient, where `adds_few_rows` says so.
"""

import math

import jax.numpy as jnp
from jax import lax

from jaxzero._comm.routes import leaves_model_to_compiler
from jaxzero._ir.constants import is_zero
from jaxzero._ir.graph import Block, Op, Value
from jaxzero._passes.program import TAKE_ROWS, Program, added
from jaxzero._sharding.group import Group
from jaxzero._sharding.sharding import Sharding, Splits


def look_up_on_shards(program: Program) -> Program:
    times = program.microbatches if program.choice.keeps_node_weights else 1

    def changed(op: Op) -> Op:
        if not _takes_few_rows(program.group, op, times):
            return op
        how = {name: op.params[name] for name in ("mode", "fill_value")}
        return added(TAKE_ROWS, op.inputs, op.outputs, op, rows=op.inputs[1].rows, **how)

    # Lookups inside loops and branches stay as they are, since not every device may reach them.
    block = program.block
    return program._replace(block=Block(block.arguments, [*map(changed, block.ops)], block.results))


def _takes_few_rows(group: Group, op: Op, times: int) -> bool:
    if op.name != "gather" or op.task or not op.inputs[0].splits or op.inputs[1].splits:
        return False
    (table, tokens), (rows,) = op.inputs, op.outputs
    is_dealt = math.prod(split.n for split in tokens.rows) == group.workers > 1
    if not group.mapped and (not is_dealt or leaves_model_to_compiler(group)):
        return False
    return (
        op.params["dimension_numbers"]
        == lax.GatherDimensionNumbers((len(rows.shape) - 1,), (0,), (0,))
        and jnp.issubdtype(table.dtype, jnp.floating)
        and table.dtype.itemsize > 1
        and len(rows.shape) > 1
        and not (rows.is_partial or _has_explicit_axes(group))
        and _are_few(group, Sharding(table.shape, table.splits), rows, times)
    )


def adds_few_rows(group: Group, op: Op, splits: Splits, times: int) -> bool:
    """Whether `op` makes a table's gradient, whose sum with these `splits` is best sent as rows."""
    if op.name != "scatter-add" or (splits[1:] and _has_explicit_axes(group)):
        return False
    if not group.mapped and not (op.rows and op.rows[2]):
        return False
    table, _, rows = op.inputs
    return (
        op.params["dimension_numbers"]
        == lax.ScatterDimensionNumbers((len(rows.shape) - 1,), (0,), (0,))
        and _are_few(group, Sharding(table.shape, splits), rows, times)
        and is_zero(table)
    )


def _are_few(group: Group, table: Sharding, rows: Value, times: int) -> bool:
    """Whether `rows` are full rows of `table`, and sending them saves a third of the bytes.

    They would be sent this many `times` for each time that the table would cross between nodes.
    """
    own = times * rows.size // (1 if group.mapped else group.workers)
    return (
        group.context.transport == "auto"
        and len(table.shape) == 2
        and rows.shape[-1] == table.shape[1]
        and not table.is_interleaved
        and table.splits[-1].axes == group.axes  # Experts are sharded over fewer axes.
        and 0 < 3 * table.splits[-1].n * own <= 2 * table.model.shard_size
    )


def _has_explicit_axes(group: Group) -> bool:
    return not set(group.global_axes).isdisjoint(group.mesh.abstract_mesh.explicit_axes)
