"""Decides how every operation of a graph runs, and when devices talk.

Operations are sorted into waves. Within a wave no device waits for another, and all the
reductions and gathers that a wave asks for travel together at its end.
"""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from jaxzero._core.sharding import Splitter
from jaxzero._partitioner.graph import Block, Op, Value
from jaxzero._partitioner.rules import RULES, Axis, Local


@dataclasses.dataclass(slots=True)
class Task:
    """An operation, run as `local` says, or else by running `bodies` under JAX's control flow."""

    op: Op
    takes: Sequence[tuple[Value, Axis]]
    gives: Sequence[Axis]
    local: Local | None = None
    bodies: Sequence["Schedule"] = ()


@dataclasses.dataclass
class Wave:
    tasks: list[Task] = dataclasses.field(default_factory=list)
    # What is gathered at its end, and the name of the first operation to need that.
    gathers: dict[Value, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Schedule:
    block: Block
    axes: dict[Value, Axis]
    gives: Sequence[Axis]
    waves: list[Wave]

    def gathers(self) -> Iterator[tuple[Value, str]]:
        """Every gathered value, in branches and loops too, with the operation that needs it."""
        for wave in self.waves:
            yield from wave.gathers.items()
            for task in wave.tasks:
                for body in task.bodies:
                    yield from body.gathers()


def schedule(
    block: Block, held: Mapping[Value, Axis], splitter: Splitter, gives: Sequence[Axis] | None
) -> Schedule:
    """Plans `block`, given how its arguments and captures are split and how its results must be.

    Values that `held` does not list are whole. With `gives=None` the results stay as they fall.
    """
    axes = {value: held.get(value) for value in (*block.arguments, *block.captures)}
    ready = dict.fromkeys(axes, 0)
    waves: dict[int, Wave] = collections.defaultdict(Wave)

    def wave_with(value: Value, axis: Axis, user: str) -> int:
        if axes[value] in (None, axis):
            return ready[value]
        waves[ready[value]].gathers.setdefault(value, user)
        return ready[value] + 1

    last_effect = 0
    for op in block.ops:
        task = _control_flow(op, axes, splitter) if op.blocks else _primitive(op, axes, splitter)
        wave = max((wave_with(value, axis, op.name) for value, axis in task.takes), default=0)
        if op.effectful:
            wave = last_effect = max(wave, last_effect)
        waves[wave].tasks.append(task)
        axes.update(zip(op.outputs, task.gives, strict=True))
        ready.update(dict.fromkeys(op.outputs, wave + bool(task.local and task.local.combine)))

    gives = [axes[value] for value in block.results] if gives is None else gives
    for value, axis in zip(block.results, gives, strict=True):
        wave_with(value, axis, "result")
    return Schedule(block, axes, gives, [waves[i] for i in sorted(waves)])


def _varies(op: Op) -> bool:
    return any(value.varies for value in op.inputs + op.outputs)


def _primitive(op: Op, axes: Mapping[Value, Axis], splitter: Splitter) -> Task:
    held, local = [axes[value] for value in op.inputs], None
    if op.name in RULES and any(axis is not None for axis in held) and not _varies(op):
        local = RULES[op.name](op, held, splitter)
    if local is None:
        local = Local([None] * len(held), None, op.bind)
    takes = list(zip(op.inputs, local.takes, strict=True))
    return Task(op, takes, [local.gives] * len(op.outputs), local)


def _control_flow(op: Op, axes: Mapping[Value, Axis], splitter: Splitter) -> Task:
    whole = _varies(op)
    held = {value: None if whole else axes[value] for value in op.inputs + op.captures}
    if op.name == "cond":
        return _branches(op, held, splitter)
    task = _loop(op, held, splitter)
    if any(True for body in task.bodies for _ in body.gathers()):
        # One gather before the loop, grouped with others, is cheaper than one in every turn.
        return _loop(op, dict.fromkeys(held), splitter)
    return task


def _branches(op: Op, held: Mapping[Value, Axis], splitter: Splitter) -> Task:
    offered = zip(
        *(schedule(block, held, splitter, None).gives for block in op.blocks), strict=True
    )
    gives = [next((axis for axis in axes if axis is not None), None) for axes in offered]
    bodies = [schedule(block, held, splitter, gives) for block in op.blocks]
    return Task(op, [(x, held[x]) for x in op.inputs + op.captures], gives, bodies=bodies)


def _loop(op: Op, held: Mapping[Value, Axis], splitter: Splitter) -> Task:
    body, carries = op.blocks[-1], op.params.get("carries", len(op.inputs))
    carried = [held[value] for value in op.inputs[:carries]]
    scanned = [held[value] or None for value in op.inputs[carries:]]  # Axis 0 is stepped along.

    def plan(block: Block, gives: Sequence[Axis] | None) -> Schedule:
        arguments = carried + [None if axis is None else axis - 1 for axis in scanned]
        inside = {**held, **dict(zip(block.arguments, arguments, strict=True))}
        return schedule(block, inside, splitter, gives)

    while True:  # A carry that starts whole is split if any turn would split it.
        results = plan(body, None).gives
        settled = [b if a is None else a for a, b in zip(carried, results, strict=False)]
        if settled == carried:
            break
        carried = settled

    bodies = [plan(test, [None]) for test in op.blocks[:-1]]
    bodies.append(plan(body, [*carried, *results[carries:]]))
    takes = [*zip(op.inputs, carried + scanned, strict=True), *((x, held[x]) for x in op.captures)]
    stacked = [None if axis is None else axis + 1 for axis in results[carries:]]
    return Task(op, takes, carried + stacked, bodies=bodies)
