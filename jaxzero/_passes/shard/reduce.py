"""Adds a reduce-scatter for each gradient, as near to where the gradient is made as is useful.

A gradient is made as a *partial* value, of which each device holds one unsummed term. It starts
with a *request*: every device wants its shard of the sum. That sum commutes with every linear
operation that all devices do alike, so the request can move back through casts, transposes, padding
and additions. It does so where that saves memory, above all into the loop that stacks the gradient.
The reduce-scatter goes where the request stops, and the operations it has passed run on shards.

    before                                      after
    dW: partial bf16[32,8,4] = scan             dW: shard f32[32,8,4] = scan
      dw: partial bf16[8,4] = dot_general         dw: partial bf16[8,4] = dot_general
      return dw                                   s: shard f32[8,4] = reduce_scatter dw
    g: partial f32[32,8,4] = convert dW           return s

No device ever holds the whole stack. The cast is gone, since sums are taken in `reduce_dtype`.
"""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from jaxzero._comm.routes import sum_dtype
from jaxzero._ir.analysis import use_counts
from jaxzero._ir.constants import is_zero
from jaxzero._ir.dataflow import flows, walk
from jaxzero._ir.graph import Block, Op, Value, constant, like
from jaxzero._ir.linear import addends
from jaxzero._ir.primitives import ADDITIONS, AFTER_THE_SUM, LABELS, STACKINGS
from jaxzero._ir.spmd.propagate import Task, propagate
from jaxzero._passes.program import (
    CAST,
    FILL,
    REDUCE_SCATTER,
    RESPLIT,
    SUM_EQUAL,
    SUM_ROWS,
    Program,
    added,
    arranged,
    is_filled,
)
from jaxzero._passes.shard.embeddings import adds_few_rows
from jaxzero._passes.shard.shards import NO_PREFERENCES, scannable
from jaxzero._sharding.group import Group
from jaxzero._sharding.sharding import Sharding, Splits, shifted
from jaxzero._sharding.types import DType


def reduce_where_produced(program: Program) -> Program:
    block = _Reduction(program, program.varying(), program.block, program.reduced).run()
    for i in program.reduced:
        block.results[i].name = program.names[i]
    _name_sums(block)
    return program._replace(block=block)


class _Reduction:
    """Runs the pass on one block.

    `wanted` maps the position of each result that must be summed to its `Splits`, which say how the
    sum is to be sharded. `varying` are the values that may differ between devices. The constructor
    moves the requests back, and `run` then builds the new block from front to back.
    """

    def __init__(
        self,
        program: Program,
        varying: Collection[Value],
        block: Block,
        wanted: Mapping[int, Splits],
    ) -> None:
        self._program, self._group = program, program.group
        self._varying, self._block, self._wanted = varying, block, wanted
        # The requests for each value: one entry for each use that needs only a shard of its sum.
        self._requests: dict[Value, list[Splits]] = collections.defaultdict(list)
        # The operations that the requests move past, with the splits of each output's sum.
        self._passed: dict[Op, dict[int, Splits]] = {}
        self._tasks: dict[Op, Task] = {}
        self._uses = use_counts(block)
        self._sums: dict[tuple[Value, Splits], Value] = {}
        self._ops: list[Op] = []
        self._move_requests_back()

    def run(self, totals: Mapping[int, Value] = {}, dtypes: Mapping[int, DType] = {}) -> Block:
        """Returns the new block.

        In a loop's body, `totals` has a sharded accumulator for each carry that it replaces.
        `dtypes` has the dtypes that results must have. Both go by position.
        """
        arguments = list(self._block.arguments)
        for i, total in totals.items():
            self._sums[arguments[i], total.splits], arguments[i] = total, total
        for op in self._block.ops:
            if op not in self._passed:
                self._ops.append(op)
            elif op.blocks:
                self._control_flow(op, self._passed[op])
            else:
                self._sums[op.outputs[0], self._passed[op][0]] = self._on_sums(op)
            for x in op.outputs:
                for splits in self._requests.get(x, ()):
                    self._sum(x, splits)
        results = list(self._block.results)
        for i, splits in self._wanted.items():
            results[i] = self._cast(self._sum(results[i], splits), dtypes.get(i))
        return arranged(arguments, self._ops, results)

    def _move_requests_back(self) -> None:
        requests = self._requests
        for i, splits in self._wanted.items():
            requests[self._block.results[i]].append(splits)
        for op in reversed(self._block.ops):
            asked = {i: s for i, x in enumerate(op.outputs) if (s := self._only_request(x))}
            if op.blocks and (inside := self._taken_inside(op, asked)):
                self._passed[op] = inside
                for i in (i for i in inside if i < op.params.get("carries", 0)):
                    requests[op.inputs[i]].append(inside[i])
            elif asked and len(op.outputs) == 1 and not op.blocks:
                operands = self._operand_requests(op, asked[0])
                for x, splits in operands or ():
                    requests[x].append(splits)
                if operands is not None:
                    self._passed[op] = asked

    def _only_request(self, x: Value) -> Splits | None:
        """Returns the splits that every use of `x` requests, if its request can move further back.

        Returns None if the uses disagree, or if one needs `x` itself. It is None too for a constant
        or a shard, such as a weight penalty's gradient: all devices' terms of those are equal, so
        their sum needs no collective.
        """
        requests = self._requests.get(x, [])
        alike = len(requests) == self._uses[x] and len(set(requests)) == 1
        return requests[0] if alike and not (x.splits or is_filled(x, self._varying)) else None

    def _taken_inside(self, op: Op, asked: dict[int, Splits]) -> dict[int, Splits]:
        """Returns the requests in `asked` that move into the branch or loop `op`."""
        if op.name == "while" or op.params["diverges"]:  # Not all devices would join in.
            return {}
        if op.name == "cond":
            return asked
        (body,), inside = op.blocks, dict[int, Splits | None]()
        for i, splits in asked.items():
            if i >= op.params["carries"]:
                inside[i] = scannable(Sharding(op.outputs[i].shape, splits))
            elif any(map(_makes_one_layer, _linear_sources(body.results[i]))):
                # A total can be carried as a shard if the body only adds to it.
                trial = _Reduction(self._program, self._varying, body, {i: splits})
                inside[i] = splits if trial._only_request(body.arguments[i]) == splits else None
        return {i: taken for i, taken in inside.items() if taken}

    def _operand_requests(self, op: Op, splits: Splits) -> Sequence[tuple[Value, Splits]] | None:
        """Returns the requests for the operands of `op` that replace the request for its result.

        Returns None if the request cannot move past `op`, or would gain nothing by it.
        """
        if _is_skipped(op):
            return [(op.inputs[0], splits)]
        times = self._program.microbatches if self._program.choice.keeps_node_sums else 1
        if not any(x.splits for x in op.inputs) and adds_few_rows(self._group, op, splits, times):
            return []  # It becomes a `SUM_ROWS`, which sends its operands as they are.
        if not (task := _task(op, splits, self._varying) if _pays(self._group, op) else None):
            return None
        self._tasks[op] = task
        return task.operands[: len(_terms(op))]

    def _on_sums(self, op: Op) -> Value:
        """Adds `op` as it runs on the reduced shards of its operands, and returns its result."""
        (output,), splits = op.outputs, self._passed[op][0]
        if _is_skipped(op):
            return self._sum(op.inputs[0], splits)
        if op.name == "scatter-add":
            dtype = sum_dtype(self._group, op.inputs[2].dtype)
            how = {"mode": op.params["mode"], "rows": op.rows[1:] or ((), ())}
            return self._add(SUM_ROWS, op.inputs[1:], _as_sum(output, splits, dtype), op, **how)
        count = len(_terms(op))
        terms = [self._sum(*request) for request in self._tasks[op].operands[:count]]
        dtype = max((x.dtype for x in terms), key=lambda dtype: dtype.itemsize)
        rest = [constant(np.zeros((), dtype))] if op.name == "pad" else op.inputs[count:]
        inputs, total = (
            [*(self._cast(x, dtype) for x in terms), *rest],
            _as_sum(output, splits, dtype),
        )
        self._ops.append(
            dataclasses.replace(op, inputs=inputs, outputs=[total], rows=(), task=self._tasks[op])
        )
        return total

    def _control_flow(self, op: Op, asked: dict[int, Splits]) -> None:
        """Adds the branch or loop `op`, with the outputs in `asked` reduced inside its bodies."""
        carries = op.params.get("carries", len(op.outputs))
        # Inside a scan, a stacked output lacks its first dimension.
        inside = {i: shifted(splits, -(i >= carries)) for i, splits in asked.items()}
        # All branches must return the same dtype, and a carry must keep its dtype. A stacked output
        # takes the dtype that the body gives it.
        dtypes = {i: sum_dtype(self._group, op.outputs[i].dtype) for i in asked if i < carries}
        inputs, outputs, totals = list(op.inputs), list(op.outputs), {}
        for i in dtypes if op.name == "scan" else ():
            dtypes[i] = jnp.promote_types(dtypes[i], op.outputs[i].dtype)
            inputs[i] = self._cast(self._sum(inputs[i], asked[i]), dtypes[i])
            totals[i] = like(inputs[i])
        reductions = (_Reduction(self._program, self._varying, body, inside) for body in op.blocks)
        bodies = [reduction.run(totals, dtypes) for reduction in reductions]
        for i, splits in asked.items():
            outputs[i] = _as_sum(op.outputs[i], splits, bodies[0].results[i].dtype)
        self._ops.append(dataclasses.replace(op, inputs=inputs, outputs=outputs, blocks=bodies))
        for i in asked:
            x, (splits, *_) = outputs[i], self._requests[op.outputs[i]]
            moved = x if splits == x.splits else self._add(RESPLIT, [x], like(x, splits=splits), op)
            self._sums[op.outputs[i], splits] = moved

    def _sum(self, x: Value, splits: Splits) -> Value:
        """Returns the shard of the sum of `x` over devices, which is computed on first use."""
        if (x, splits) not in self._sums:
            # A shard that is split as `equal` is the same term for every device.
            group, equal = self._group, Sharding(x.shape, splits).unsummed_along(()).splits
            primitive, operand, dtype = SUM_EQUAL, x, sum_dtype(group, x.dtype)
            if not x.splits and is_filled(x, self._varying):
                operand = self._add(FILL, [x], like(x, splits=equal), x.source)
            elif x.splits != equal:
                # Outside `pmap` and `shard_map`, XLA has all-reduced a value that is not partial.
                # Such a value is only sliced, so it keeps its dtype.
                primitive, dtype = (
                    REDUCE_SCATTER,
                    dtype if group.mapped or x.is_partial else x.dtype,
                )
            total = _as_sum(x, splits, dtype)
            self._sums[x, splits] = self._add(primitive, [operand], total, x.source)
        return self._sums[x, splits]

    def _cast(self, x: Value, dtype: DType | None) -> Value:
        is_done = dtype is None or x.dtype == dtype
        return x if is_done else self._add(CAST, [x], like(x, dtype=dtype), x.source)

    def _add(
        self,
        primitive: Primitive,
        inputs: list[Value],
        output: Value,
        near: Op | None,
        **how: object,
    ) -> Value:
        self._ops.append(added(primitive, inputs, [output], near, **how))
        return output


def _as_sum(value: Value, splits: Splits, dtype: DType) -> Value:
    return like(value, splits=splits, dtype=dtype, is_partial=False, rows=(), name="")


def _terms(op: Op) -> list[Value]:
    """Returns the operands in which `op` is linear. The others are indices or a padding value."""
    return op.inputs[:1] if op.name == "pad" else [op.inputs[i] for i in addends(op)]


def _is_skipped(op: Op) -> bool:
    """Whether `op` can be dropped once its operand is reduced.

    That holds for a label such as `checkpoint_name`, and for `to_partial`, which only rewrites a
    sum as terms. It also holds for a cast between floats of 16 bits or more, because sums are taken
    in `reduce_dtype` anyway.
    """
    dtypes = [x.dtype for x in op.inputs + op.outputs]
    floats = all(jnp.issubdtype(x, jnp.floating) and x.itemsize > 1 for x in dtypes)
    return op.name in (*LABELS, "to_partial") or (op.name == "convert_element_type" and floats)


def _pays(group: Group, op: Op) -> bool:
    """Whether moving a request past `op` is useful.

    It is if the linear operations that lead to `op` start in a loop, meet a shard, or stack single
    layers. Reducing before those spares an unsharded stack or a gather. Elsewhere it would only
    send the same bytes a few operations sooner.
    """
    if not (group.mapped or op.outputs[0].is_partial):
        return True  # The compiler has summed it, so a shard of it is only a slice.
    additions = 0
    for source in _linear_sources(op.outputs[0]):
        is_loop = source.blocks and source.name != "while"
        meets_shard = _is_linear(source) and any(x.splits for x in source.inputs)
        if is_loop or meets_shard or source.name in STACKINGS:
            return True
        additions += source.name in ADDITIONS
    # The two gradients of a tied weight are reduced separately. That sends more bytes, but the
    # first is not held unreduced through the whole backward pass.
    return group.stage.shards_params and additions == 1


def _is_linear(op: Op) -> bool:
    return op.name in AFTER_THE_SUM or _is_skipped(op)


def _linear_sources(value: Value) -> Iterator[Op]:
    """Yields the linear operations that lead to `value`, and the operations that feed them."""

    def earlier(op: Op) -> list[Op]:
        return [x.source for x in op.inputs if x.source] if _is_linear(op) else []

    return walk([value.source] if value.source else [], earlier)


def _makes_one_layer(op: Op) -> bool:
    """Whether `op` writes a stack's gradient layer by layer, as for a scanned or indexed stack."""
    scans = op.name == "scan" and len(op.outputs) > op.params["carries"]
    return scans or op.name == "dynamic_update_slice"


def _task(op: Op, wanted: Splits, varying: Collection[Value]) -> Task | None:
    """Returns how `op` can run on shards and give the `wanted` splits with no communication."""
    if op.name not in AFTER_THE_SUM:
        return None
    terms, (out,) = _terms(op), op.outputs
    rest = op.inputs[len(terms) :]
    is_linear = all(is_zero(x) if op.name == "pad" else x not in varying for x in rest)
    repeats = op.name not in STACKINGS and any(x.size != out.size for x in terms)
    if repeats or not is_linear:
        return None
    for dims in itertools.product(range(len(terms[0].shape)), repeat=len(wanted)):
        splits = tuple(split.at(dim) for split, dim in zip(wanted, dims, strict=True))
        if any(terms[0].shape[split.dim] % split.n for split in splits if not split.by_zero):
            continue
        held = dict.fromkeys(rest, ()) | dict.fromkeys(terms, splits)
        task = propagate(op, held, NO_PREFERENCES)
        if task.results[0] == wanted and all(held[x] == each for x, each in task.operands):
            return task
    return None


def _name_sums(block: Block) -> None:
    """Gives each sum the name of the gradient that it goes into."""
    for op in reversed(block.ops):
        for x, y in flows(op):
            x.name = x.name or (y.name if x.splits else "")
        for body in op.blocks:
            _name_sums(body)
