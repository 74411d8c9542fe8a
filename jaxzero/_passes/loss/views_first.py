"""Moves a slice or a flattening of a matmul's result in front of the matmul.

Language models often shift or flatten their logits or log-probabilities. Tiling cannot pass through
either operation, so they would be held whole. The pass runs before the loss is differentiated.

    before                                  after
    z: f32[8,64,1000] = dot_general h w     g: f32[8,63,16] = slice h
    y: f32[8,63,1000] = slice z             y: f32[8,63,1000] = dot_general g w
"""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

from jax import lax

from jaxzero._ir.analysis import prune, use_counts
from jaxzero._ir.graph import Block, Op, Value
from jaxzero._ir.primitives import ELEMENTWISE, REDUCTIONS
from jaxzero._ir.rewrite import makers, renamed
from jaxzero._ir.trace import emit


def with_views_first(block: Block) -> Block:
    block = renamed(block)
    ops, uses = list[Op](), use_counts(block)
    made: dict[Value, Op] = {}
    for op in block.ops:
        chain = _is_view_of_rows(op) and _from_a_matmul(op.inputs[0], made, uses)
        new = _moved(op, chain) if chain else [op]
        made |= (fresh := makers(new))
        uses.update(x for each in new for x in each.inputs if x in fresh)
        ops += new
    return prune(Block(block.arguments, ops, block.results))


def _is_view_of_rows(op: Op) -> bool:
    """Whether `op` slices or reshapes an array, and leaves its last dimension alone."""
    if (
        op.name not in ("reshape", "slice")
        or op.params.get("dimensions")
        or op.params.get("sharding")
    ):
        return False
    old, new = op.inputs[0].shape, op.outputs[0].shape
    return len(old) > 1 and len(new) > 1 and old[-1] == new[-1]


def _from_a_matmul(
    x: Value, made: Mapping[Value, Op], uses: collections.Counter[Value]
) -> list[Op]:
    """Returns the chain that computes `x`: a widening matmul, then work on each row by itself.

    The list is empty if there is no such chain, or if a value in it has a use outside it.
    """
    rows, chain, waiting = x.shape[:-1], list[Op](), collections.Counter([x])
    while y := next((y for y, count in waiting.items() if count == uses[y]), None):
        del waiting[y]
        if not (op := made.get(y)) or len(op.outputs) != 1:
            break
        chain.insert(0, op)
        if op.name == "dot_general":
            (left, right), (summed, batch) = op.inputs, op.params["dimension_numbers"]
            is_plain = summed[0] == (len(rows),) and len(right.shape) == 2 and not batch[0]
            widens = left.shape[:-1] == rows and left.size < y.size
            return chain * (is_plain and widens and not waiting and not _has_sharding(op))
        # Any other operand must be the same for every row, as a bias is.
        with_rows = [z for z in op.inputs if any(n > 1 for n in z.shape[: len(rows)])]
        is_by_rows = all(rows in (z.shape, z.shape[:-1]) for z in with_rows)
        if not (with_rows and is_by_rows and _keeps_rows_apart(op, len(rows))):
            break
        waiting.update(with_rows)
    return []


def _has_sharding(op: Op) -> bool:
    return bool(op.params.get("sharding") or op.params.get("out_sharding"))


def _keeps_rows_apart(op: Op, rank: int) -> bool:
    """Whether `op` treats all places in its first `rank` dimensions alike, as a softmax's do."""
    return not _has_sharding(op) and (
        op.name in ELEMENTWISE
        or (op.name in REDUCTIONS and op.params["axes"] == (rank,))
        or (op.name == "broadcast_in_dim" and op.params["broadcast_dimensions"] == (*range(rank),))
    )


def _moved(view: Op, chain: list[Op]) -> list[Op]:
    """Returns operations that apply `view` to the matmul's left operand, and then run `chain`."""
    matmul, rows, rank = chain[0], view.outputs[0].shape[:-1], len(view.inputs[0].shape) - 1
    inside = makers(chain)
    operands = list(dict.fromkeys(x for op in chain for x in op.inputs if x not in inside))

    def changed(op: Op) -> dict[str, Any]:
        if op.name == "broadcast_in_dim":
            shape = rows + op.outputs[0].shape[rank:]
            return {"shape": shape, "broadcast_dimensions": (*range(len(rows)),)}
        return {"axes": (len(rows),)} if op.name in REDUCTIONS else {}

    def run(*arrays: Any) -> Any:
        given, new = dict(zip(operands, arrays, strict=True)), dict[Value, Any]()
        left, right = (given[x] for x in matmul.inputs)
        if view.name == "slice":
            limits = (*view.params["limit_indices"][:-1], left.shape[-1])
            strides = view.params["strides"] and (*view.params["strides"][:-1], 1)
            left = lax.slice(left, view.params["start_indices"], limits, strides)
        numbers = ((len(rows),), matmul.params["dimension_numbers"][0][1]), ((), ())
        with matmul.origin.restored(on_its_mesh=True):
            (new[matmul.outputs[0]],) = matmul.bind(
                left.reshape(*rows, left.shape[-1]), right, dimension_numbers=numbers
            )
        for op in chain[1:]:
            alike = (
                new[x]
                if x in inside
                else lax.reshape(given[x], (1,) * len(rows) + x.shape[rank:])
                if x.shape
                else given[x]
                for x in op.inputs
            )
            with op.origin.restored(on_its_mesh=True):
                (new[op.outputs[0]],) = op.bind(*alike, **changed(op))
        return new[view.inputs[0]]

    ops: list[Op] = []
    emit(run, operands, ops)
    return [*ops[:-1], dataclasses.replace(ops[-1], outputs=view.outputs)]
