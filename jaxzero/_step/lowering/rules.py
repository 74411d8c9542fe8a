"""Turns a model's program, as the passes have left it, into JAX operations.

This is `_ir`'s evaluator with one rule for each primitive that the passes add. The rules for
`ALL_GATHER` and `REDUCE_SCATTER` are where a training step sends its weights and its gradients.
The model's own operations run as they were traced, unless a pass has marked them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxzero import _comm as comm
from jaxzero._comm import embeddings, operations
from jaxzero._comm.backends import backend_of
from jaxzero._ir.analysis import meshes_of
from jaxzero._ir.evaluate import Body, Rules, as_traced, evaluate
from jaxzero._ir.graph import Block, Op, Value
from jaxzero._ir.primitives import LABELS
from jaxzero._ir.spmd.evaluate import run_task
from jaxzero._ir.spmd.propagate import Task
from jaxzero._passes import program as ops
from jaxzero._passes.records import overlap_of, sharding_of
from jaxzero._sharding.batches import by_rows
from jaxzero._sharding.compat import MISPLACES_ONE_UPDATE, barrier, vary, varying_axes
from jaxzero._sharding.dtypes import cast
from jaxzero._sharding.group import Group
from jaxzero._sharding.mapping import run_mapped, unsharded_along
from jaxzero._sharding.shard import fill_padding
from jaxzero._sharding.sharding import Sharding, others, spec_of
from jaxzero._step.lowering import lockstep, partials, windows


class Lowering:
    """Runs programs on `group`. `before_sum` is applied to each device's term of a gradient."""

    def __init__(self, group: Group, before_sum: Callable[[jax.Array], jax.Array]) -> None:
        self._group, self._before_sum = group, before_sum
        self._rules: Rules = {
            ops.BACKWARD: lambda op, x: x,
            ops.ALL_GATHER: self._all_gather,
            ops.REDUCE_SCATTER: self._reduce_scatter,
            ops.GATHER_ACROSS: self._gather_across,
            ops.SUM_ACROSS: self._sum_across,
            ops.RESPLIT: self._resplit,
            ops.TAKE_ROWS: self._take_rows,
            ops.SUM_ROWS: self._sum_rows,
            ops.FILL: self._fill,
            ops.SUM_EQUAL: self._sum_equal,
            ops.CAST: lambda op, x: [cast(x[0], op.outputs[0].dtype)],
            ops.ADD_TO: lambda op, x: [x[0] + x[1].astype(x[0].dtype)],
            ops.GET_LAYER: lambda op, x: [lax.dynamic_index_in_dim(x[0], x[1], keepdims=False)],
            ops.SET_LAYER: _write_layer,
            ops.ADD_LAYER: _write_layer,
            ops.AFTER: self._after,
            lax.optimization_barrier_p: lambda op, x: barrier(x),
        }

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        return evaluate(block, arguments, rules=self._rules, fallback=self._model_op)

    def _model_op(self, op: Op, operands: list[Any], bodies: list[Body], _: bool) -> list[Any]:
        """Runs an operation of the model: on shards, on each device's rows, or as traced."""
        group = self._group
        if op.name == "dynamic_update_slice" and not op.task:
            operands = operands[:2] + _in_bounds(operands[2:], op.inputs[0], op.inputs[1])
        if op.name == "dynamic_slice" and not op.task and _may_split_a_slice(group, op):
            operands = operands[:1] + _in_bounds(operands[1:], op.inputs[0], op.outputs[0])
        if op.name.startswith("scatter") and MISPLACES_ONE_UPDATE and not (op.task or group.mapped):
            is_one_update = op.inputs[1].size == op.inputs[1].shape[-1]
            operands = [*barrier(operands[:1]), *operands[1:]] if is_one_update else operands
        if op.task:
            results = zip(op.outputs, self._on_shards(op, operands), strict=True)
            return [x if value.splits else _typed_as(value, x) for value, x in results]
        if op.name in LABELS and op.outputs[0].splits:
            return operands
        if not bodies and any(x.is_partial for x in op.outputs):
            return partials.run(group, op, operands)
        if windows.is_doubtful(group, op):
            return windows.run(group, op, operands)
        if bodies and op.params["diverges"] and lockstep.is_needed(group, op):
            with op.origin.restored(on_its_mesh=True):
                return lockstep.control_flow(group, op, operands, bodies)
        carries = op.params.get("carries", len(op.outputs))
        return [
            # A scan stacks its results on a new first dimension, where the devices' terms belong.
            x.swapaxes(0, 1) if i >= carries and op.outputs[i].is_partial else x
            for i, x in enumerate(as_traced(op, operands, bodies))
        ]

    def _on_shards(self, op: Op, operands: list[Any]) -> list[jax.Array]:
        """Runs `op` on each device's shards, and all-reduces the results if they are partial."""
        group = self._group.per_device()
        # The specs below say how the result is sharded, in place of the model's own annotation.
        params = op.task.params | dict.fromkeys(op.params.keys() & {"sharding", "out_sharding"})
        # Passes have copied the operation and replaced its operands since the task was made.
        inputs = [(x, x.splits) for x in op.inputs]
        task = dataclasses.replace(op.task, op=op, operands=inputs, params=params)

        def on_device(*operands: Any) -> list[jax.Array]:
            with op.origin.restored():
                is_by_node = sharding_of(op.outputs[0]).is_by_node
                results = (_for_each_node if is_by_node else run_task)(task, operands)
            if not task.combine_axes:
                return results
            partial = dict(enumerate(results))
            return list(comm.all_reduce(group, partial, task.combine_axes, task.combine).values())

        in_specs = tuple(sharding_of(x).spec for x in op.inputs)
        pairs = zip(op.outputs, task.results, strict=True)
        out_specs = [Sharding(x.shape, splits).spec for x, splits in pairs]
        arguments = tuple(map(jnp.asarray, operands))
        return run_mapped(self._group, on_device, arguments, in_specs, out_specs)

    def _all_gather(self, op: Op, operands: list[Any]) -> list[jax.Array]:
        shards = dict(enumerate(operands[: len(op.outputs)]))
        shardings = {i: sharding_of(op.inputs[i]) for i in shards}
        overlap = overlap_of(op, operands)
        blocks = operations.all_gather(self._group, shards, shardings, overlap, _names(op))
        return [_typed_as(value, blocks[i]) for i, value in enumerate(op.outputs)]

    def _reduce_scatter(self, op: Op, operands: list[Any]) -> list[jax.Array]:
        terms = dict(enumerate(map(self._before_sum, operands[: len(op.outputs)])))
        shardings = {i: sharding_of(op.outputs[i]) for i in terms}
        overlap = overlap_of(op, operands)
        sums = operations.reduce_scatter(self._group, terms, shardings, overlap, names=_names(op))
        return [
            cast(sums[i], x.dtype) if x.splits[-1].n == 1 else sums[i]
            for i, x in enumerate(op.outputs)
        ]

    def _gather_across(self, op: Op, operands: list[Any]) -> list[jax.Array]:
        shards = dict(enumerate(operands[: len(op.outputs)]))
        how = dict(enumerate(map(sharding_of, op.outputs))), overlap_of(op, operands), _names(op)
        gathered = operations.gather_between_nodes(self._group, shards, *how)
        return [gathered[i] for i in shards]

    def _sum_across(self, op: Op, operands: list[Any]) -> list[jax.Array]:
        sums = dict(enumerate(operands[: len(op.outputs)]))
        shardings = {i: sharding_of(op.inputs[i]) for i in sums}
        how = op.params["with_replicas"], overlap_of(op, operands), _names(op)
        sums = operations.sum_between_nodes(self._group, sums, shardings, *how)
        return [cast(sums[i], x.dtype) for i, x in enumerate(op.outputs)]

    def _resplit(self, op: Op, operands: list[Any]) -> list[jax.Array]:
        with jax.named_scope(op.outputs[0].name):
            old, new = sharding_of(op.inputs[0]), sharding_of(op.outputs[0])
            return [operations.resplit(self._group, operands[0], old, new)]

    def _take_rows(self, op: Op, operands: list[Any]) -> list[jax.Array]:
        (shard, tokens), table = operands, sharding_of(op.inputs[0])
        how = op.params["mode"], op.params["fill_value"], op.params["rows"]
        with jax.named_scope(op.inputs[0].name):
            rows = embeddings.take_rows(self._group, table, shard, tokens, *how)
            return [_typed_as(op.outputs[0], rows)]

    def _sum_rows(self, op: Op, operands: list[Any]) -> list[jax.Array]:
        (tokens, rows), table = operands, sharding_of(op.outputs[0])
        mode, own = op.params["mode"], op.params["rows"]
        with jax.named_scope(op.outputs[0].name):
            rows = self._before_sum(rows)
            return [embeddings.sum_rows(self._group, table, tokens, rows, mode, own)]

    def _fill(self, op: Op, operands: list[Any]) -> list[jax.Array]:
        """Makes a shard, a partial value or a plain array that is one number throughout."""
        group, (value,) = self._group, op.outputs
        x = unsharded_along(jnp.asarray(operands[0]))  # It is a broadcast, which XLA never stores.
        if not value.splits:
            x = jnp.broadcast_to(x, value.shape)
            return [partials.of(group, value, x) if value.is_partial else _typed_as(value, x)]
        shard = operations.filled(group, x[(0,) * x.ndim], sharding_of(value))
        # The first value of a loop's carry must be typed like the values that later replace it.
        is_carried = op.params.get("is_carried") and group.mapped
        axes = {*group.context.data_axes, *value.aval.manual_axis_type.varying}
        return [vary(shard, axes) if is_carried else shard]

    def _sum_equal(self, op: Op, operands: list[Any]) -> list[jax.Array]:
        """Sums a gradient whose term is the same on every device, which needs no collective."""
        group, (x,), (value,) = self._group, operands, op.outputs
        sharding = sharding_of(op.inputs[0])
        if sharding.is_padded:
            cleared = functools.partial(fill_padding, sharding=sharding, value=0)
            x = run_mapped(group, cleared, (x,), sharding.spec, sharding.spec)
        x = x.astype(value.dtype)
        if group.mapped:
            return [vary(x * value.splits[-1].n, group.context.data_axes)]
        return [operations.as_unsummed(group, self._before_sum(x), sharding_of(value))]

    def _after(self, op: Op, operands: list[Any]) -> list[Any]:
        """Returns the operands, of which the first few cannot be used until the others exist."""
        group, backend, n = self._group, backend_of(self._group), op.params["later"]
        if backend.drops_barriers and meshes_of(op.inputs) - {jax.sharding.get_abstract_mesh()}:
            return operands  # Its `after` computes with them, which JAX refuses across meshes.
        later, earlier = operands[:n], operands[n:]
        for i in range(len(earlier) - op.params.get("marks", 0), len(earlier)):
            earlier[i] = vary(earlier[i], varying_axes(later[0]))
        spec = self._spec(op.inputs[n])
        if backend.drops_barriers and spec and not group.mapped:
            # Here `after` reads one element. Each device reads one of its own, because reading an
            # element of the global array would take a collective.
            axes = others(group.mesh.axis_names, group.model_axes)
            own = run_mapped(group, _first_element, (earlier[0],), (spec,), P(), axes)
            return backend.after(later, [own])[0] + earlier
        if group.is_checked():
            return barrier(later + earlier)
        later, earlier = backend.after(later, earlier)
        return later + earlier

    def _spec(self, value: Value) -> P:
        """The spec of a value over the data axes, as far as the passes know it."""
        if value.splits:
            return sharding_of(value).spec
        return spec_of(by_rows(self._group) if value.is_partial else value.rows)


def _for_each_node(task: Task, operands: Sequence[Any]) -> list[jax.Array]:
    """Runs `task` on node shards, each of which holds one shard for every node."""
    splits = [sharding_of(x).zero for x in task.op.inputs]
    apart = [
        x.reshape(*x.shape[: s.dim], s.outer, -1, *x.shape[s.dim + 1 :]) if s else x
        for x, s in zip(operands, splits, strict=True)
    ]
    dim, dims = task.op.outputs[0].splits[-1].dim, [s and s.dim for s in splits]
    (result,) = jax.vmap(functools.partial(run_task, task), (dims,), dim)(apart)
    return [lax.collapse(result, dim, dim + 2)]


def _names(collective: Op) -> dict[int, str]:
    return {i: x.name for i, x in enumerate(collective.outputs)}


def _in_bounds(starts: list[Any], whole: Value, part: Value) -> list[Any]:
    """Clamps the start of a part, which XLA fails to do along a dimension that it has split."""
    each = zip(starts, whole.shape, part.shape, strict=True)
    return [jnp.clip(x, 0, min(a - b, jnp.iinfo(x.dtype).max)) if a > b else x for x, a, b in each]


def _may_split_a_slice(group: Group, op: Op) -> bool:
    """Whether a data axis could split the result of `op` along a dimension that it slices."""
    (part,), whole = op.outputs, op.inputs[0]
    sliced = {dim for dim, n in enumerate(part.shape) if 1 < n < whole.shape[dim]}
    elsewhere = math.prod(split.n for split in part.rows if split.dim not in sliced)
    return bool(sliced) and not group.mapped and elsewhere < group.workers


def _first_element(x: jax.Array) -> jax.Array:
    return unsharded_along(x)[(0,) * x.ndim]


def _write_layer(op: Op, operands: list[Any]) -> list[jax.Array]:
    stack, layer, index = operands
    layer = layer[None].astype(stack.dtype)
    if op.primitive is ops.ADD_LAYER:
        layer += lax.dynamic_index_in_dim(stack, index)
    return [lax.dynamic_update_index_in_dim(stack, layer, index, 0)]


def _typed_as(value: Value, x: jax.Array) -> jax.Array:
    """Gives `x` the type that `value` was traced with, which the operations after it expect."""
    spec = value.aval.sharding.spec
    if any(spec) and jax.typeof(x).sharding.spec != spec:
        x = jax.reshard(x, value.aval.sharding)
    return vary(x, value.aval.manual_axis_type.varying)
