"""Tells which collectives an operation of a model's program sends, for plans and estimates.

No record is made here. Each comes from the function that the lowered operation itself calls to
fill its buckets, or from a function beside the code that sends.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxzero._comm import collectives, embeddings, operations
from jaxzero._comm.backends import Overlap
from jaxzero._comm.collectives import Collective
from jaxzero._ir.graph import Op, Value
from jaxzero._passes.program import (
    ALL_GATHER,
    GATHER_ACROSS,
    REDUCE_SCATTER,
    RESPLIT,
    SUM_ACROSS,
    SUM_ROWS,
    TAKE_ROWS,
    Program,
)
from jaxzero._sharding.group import Group
from jaxzero._sharding.sharding import Sharding


def records_of(group: Group, op: Op) -> list[Collective]:
    """The collectives that `op` sends, if any. A member's key is the position of its output."""
    if op.primitive in (ALL_GATHER, GATHER_ACROSS):
        shardings = dict(enumerate(map(sharding_of, op.inputs[: len(op.outputs)])))
        if op.primitive is GATHER_ACROSS:
            shardings = {i: sharding_of(x).between_nodes for i, x in enumerate(op.outputs)}
        return collectives.all_gather(
            group.per_device(), _dtypes(op), shardings, None, overlap_of(op)
        )
    if op.primitive is REDUCE_SCATTER:
        shardings = dict(enumerate(map(sharding_of, op.outputs)))
        return collectives.reduce_scatter(
            group.per_device(), _dtypes(op), shardings, overlap_of(op)
        )
    if op.primitive is SUM_ACROSS:
        shardings = dict(enumerate(map(sharding_of, op.inputs[: len(op.outputs)])))
        how = op.params["with_replicas"], overlap_of(op)
        return operations.sum_between_nodes_records(group, _dtypes(op), shardings, *how)
    if op.primitive is RESPLIT:
        (old,), (new,) = op.inputs, op.outputs
        return operations.resplit_records(sharding_of(old), sharding_of(new), old.dtype)
    if op.primitive is TAKE_ROWS:
        return embeddings.take_rows_records(group, sharding_of(op.inputs[0]), op.outputs[0])
    if op.primitive is SUM_ROWS:
        return embeddings.sum_rows_records(group, sharding_of(op.outputs[0]), op.inputs[1])
    return []


def records_after(program: Program) -> list[Collective]:
    """What the step sends after `program`, for the sums that it has left by node."""
    sums = {i: program.block.results[i] for i in program.reduced}
    dtypes = {i: jax.ShapeDtypeStruct((), x.dtype) for i, x in sums.items()}
    shardings = {i: sharding_of(x) for i, x in sums.items()}
    return operations.sum_between_nodes_records(program.group, dtypes, shardings)


def sharding_of(value: Value) -> Sharding:
    return Sharding(value.shape, value.splits)


def overlap_of(op: Op, operands: Sequence[Any] = ()) -> Overlap:
    """How a gather or a reduce-scatter overlaps. Any `operands` after its bucket are the marks."""
    marks = tuple(map(jnp.asarray, operands[len(op.outputs) :]))
    return Overlap(op.params.get("is_packed", False), marks)


def _dtypes(op: Op) -> dict[int, jax.ShapeDtypeStruct]:
    """Stands in for the arrays of a bucket, of which only the dtypes are read."""
    return {i: jax.ShapeDtypeStruct((), op.inputs[i].dtype) for i in range(len(op.outputs))}
