"""Carries out a schedule on one device, inside a mapped function."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxzero._comm.collectives import all_reduce, at_least_float32, gather
from jaxzero._core.compat import vary, varying_axes
from jaxzero._core.context import Axes
from jaxzero._core.group import Group
from jaxzero._core.shard import fill_padding, take_share
from jaxzero._core.sharding import Split
from jaxzero._partitioner.graph import Op, Value
from jaxzero._partitioner.rules import Axis, Local
from jaxzero._partitioner.schedule import Schedule, Task

Arrays = dict[tuple[Value, Axis], Any]


def evaluate(group: Group, plan: Schedule, arguments: Sequence[Any]) -> list[Any]:
    """The results of a scheduled block, from this device's shares of its arguments.

    Padding may hold anything on the way in, and holds anything on the way out.
    """
    return _Frame(group, group.is_checked(), plan, {}).run(arguments)


class _Frame:
    """One run of one block. A value may be held both whole and split."""

    def __init__(self, group: Group, checked: bool, plan: Schedule, captured: Arrays) -> None:
        self.group, self.checked, self.plan, self.arrays = group, checked, plan, dict(captured)
        self.n = group.n

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        plan = self.plan
        for value, x in zip(plan.block.arguments, arguments, strict=True):
            self.arrays[value, plan.axes[value]] = x
        for wave in plan.waves:
            partial: dict[str, list[Value]] = collections.defaultdict(list)
            for task in wave.tasks:
                operands = [self.read(value, axis) for value, axis in task.takes]
                with task.op.origin.restored():
                    if task.local is None:
                        results = self.control_flow(task, operands)
                    else:
                        results = self.primitive(task, task.local, operands)
                if task.local and task.local.combine:
                    partial[task.local.combine] += task.op.outputs
                keys = zip(task.op.outputs, task.gives, strict=True)
                self.arrays.update(zip(keys, results, strict=True))
            for combine, values in partial.items():
                parts = [self.arrays[value, None] for value in values]
                self.hold_whole(values, _combine(self.group, combine, parts, self.group.axes))
            splits = [self.split(value, plan.axes[value]) for value in wave.gathers]
            shares = [self.arrays[value, plan.axes[value]] for value in wave.gathers]
            self.hold_whole(wave.gathers, gather(self.group, shares, splits))
        return [self.read(*pair) for pair in zip(plan.block.results, plan.gives, strict=True)]

    def split(self, value: Value, axis: Axis) -> Split:
        return Split(value.shape, axis, self.n)

    def hold_whole(self, values: Iterable[Value], arrays: Sequence[Any]) -> None:
        self.arrays.update(((value, None), x) for value, x in zip(values, arrays, strict=True))

    def read(self, value: Value, axis: Axis) -> Any:
        if (value, axis) in self.arrays:
            return self.arrays[value, axis]
        if axis is None:
            return value.constant
        split, op = self.split(value, axis), value.source
        scalar = op.inputs[0] if op and op.name == "broadcast_in_dim" else None
        fill = self.read(scalar, None) if scalar and not scalar.shape else _sole_number(value)
        if fill is not None:
            share = self.group.own(lax.broadcast(fill, split.share_shape))  # Never full-size.
        else:
            share = take_share(self.group, jnp.asarray(self.read(value, None)), split)
        self.arrays[value, axis] = share
        return share

    def primitive(self, task: Task, local: Local, operands: list[Any]) -> list[Any]:
        if local.padding is not None:
            operands = [
                fill_padding(self.group, x, self.split(*taken), local.padding)
                for x, taken in zip(operands, task.takes, strict=True)
            ]
        if task.op.name == "pvary":
            return [vary(x, task.op.params["axes"]) for x in operands]
        if task.op.calls_host:
            return self.once(task.op, operands)
        if self.checked and len(operands) > 1:
            axes = _varying(operands)
            operands = [vary(x, axes) for x in operands]
        results = local.run(*operands)
        return (
            results if local.gives is None or not self.checked else [*map(self.group.own, results)]
        )

    def once(self, op: Op, operands: list[Any]) -> list[Any]:
        """Runs a callback on the first device only, and sends its results to the others."""
        axes = self.group.uniform_axes

        def call() -> list[Any]:
            return [vary(x, axes) for x in op.bind(*operands)]

        def skip() -> list[Any]:
            return [vary(jnp.zeros(x.shape, x.dtype), axes) for x in op.outputs]

        return _combine(self.group, "sum", lax.cond(lax.axis_index(axes) == 0, call, skip), axes)

    def control_flow(self, task: Task, operands: list[Any]) -> list[Any]:
        op, count = task.op, len(task.op.inputs)
        captured = dict(zip(task.takes[count:], operands[count:], strict=True))
        # Branches, and the turns of a loop, must agree on which axes each result varies over.
        whole = [x for x, (_, axis) in zip(operands, task.takes, strict=True) if axis is None]
        shared = _varying(whole) | (_varying(operands) - set(self.group.axes))

        def typed(arrays: Sequence[Any], axes: Sequence[Axis]) -> list[Any]:
            pairs = zip(arrays, axes, strict=False)
            return [vary(x if axis is None else self.group.own(x), shared) for x, axis in pairs]

        def call(body: Schedule, arguments: Sequence[Any] = ()) -> list[Any]:
            return typed(
                _Frame(self.group, self.checked, body, captured).run(arguments), body.gives
            )

        if op.name == "cond":
            return lax.switch(operands[0], [functools.partial(call, body) for body in task.bodies])
        carries = op.params.get("carries", count)
        start = typed(operands[:carries], task.gives)
        if op.name == "while":
            test, body = task.bodies
            return lax.while_loop(lambda x: call(test, x)[0], functools.partial(call, body), start)

        def turn(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            results = call(task.bodies[0], carry + slices)
            return results[:carries], results[carries:]

        options = {name: op.params[name] for name in ("length", "reverse", "unroll")}
        carry, stacked = lax.scan(turn, start, operands[carries:count], **options)
        return carry + stacked


def _sole_number(value: Value) -> Any:
    """The number of which `value` is a broadcast NumPy view, if it is one."""
    x = value.constant
    return x.flat[0] if isinstance(x, np.ndarray) and x.size and not any(x.strides) else None


def _varying(arrays: Iterable[Any]) -> frozenset[str]:
    return frozenset().union(*map(varying_axes, arrays))


def _combine(group: Group, combine: str, parts: list[jax.Array], axes: Axes) -> list[jax.Array]:
    """Finishes reductions of which each device has done its part."""
    reducers: dict[str, Callable[..., Any]] = {
        "sum": lax.psum,
        "max": functools.partial(_extreme, lax.pmax, 1),
        "min": functools.partial(_extreme, lax.pmin, -1),
    }
    wide = [x.astype(jnp.int32) if x.dtype == jnp.bool_ else at_least_float32(x) for x in parts]
    totals = all_reduce(group, wide, axes, reducers[combine])
    return [total.astype(x.dtype) for total, x in zip(totals, parts, strict=True)]


def _extreme(reduce: Callable[..., Any], winner: int, x: jax.Array, axes: Any) -> jax.Array:
    """`pmax` or `pmin` that passes NaN on, as `jnp.max` does and not every backend does."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return reduce(x, axes)
    extreme, any_nan = reduce(jnp.stack([x, winner * jnp.isnan(x).astype(x.dtype)]), axes)
    return jnp.where(any_nan != 0, jnp.nan, extreme)
