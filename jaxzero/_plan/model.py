"""Reads from a model's program what it sends, holds and computes, for the rows of a plan."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxzero._comm.collectives import Collective
from jaxzero._ir.analysis import every_op
from jaxzero._ir.costs import executions, flops
from jaxzero._ir.cuts import factors_of
from jaxzero._ir.dataflow import dependents
from jaxzero._ir.graph import Block
from jaxzero._ir.primitives import ALONG_AN_AXIS, INDEXING, MATMULS
from jaxzero._ir.source import source_line
from jaxzero._ir.trace import with_calls_inlined
from jaxzero._passes.costs import Costs, is_on_host
from jaxzero._passes.memory.peak import Held
from jaxzero._passes.memory.tile import Tiling
from jaxzero._passes.program import (
    ALL_GATHER,
    BACKWARD,
    FORWARD,
    GATHER_ACROSS,
    REPEATED,
    RESPLIT,
    SUM_ACROSS,
    TAKE_ROWS,
    Program,
)
from jaxzero._passes.records import records_after, records_of
from jaxzero._passes.rows import Rows
from jaxzero._passes.traced import Traced
from jaxzero._plan.report import Recomputed

REPLICAS = "shards across replicas"


class Sent(NamedTuple):
    """One collective of a step.

    Attributes:
        purpose: The row of the plan that counts it, such as "gradients".
        times: How often it runs in a step.
        names: For each array in its bucket, the name of the parameter.
    """

    purpose: str
    record: Collective
    times: float = 1
    names: Sequence[str] = ()


def sent_by(traced: Traced) -> Iterator[Sent]:
    """Yields the program's collectives, without any that the compiler adds for activations."""
    block, half = traced.program.block, "forward"
    for op, times in executions(block):
        half = "backward" if op.primitive is BACKWARD else half
        times *= 1 if op.params.get("is_once") else traced.program.microbatches
        is_gather = op.primitive in (ALL_GATHER, GATHER_ACROSS, TAKE_ROWS)
        is_gather |= op.primitive is RESPLIT and half == "forward"
        named = op.inputs if op.primitive is TAKE_ROWS else op.outputs
        for record in records_of(traced.program.group, op):
            names = [named[member.key].name for member in record.members]
            purpose = f"parameters, {half}" if is_gather else "gradients"
            is_of_replicas = op.primitive is SUM_ACROSS and record.kind == "all-reduce"
            yield Sent(REPLICAS if is_of_replicas else purpose, record, times, names)
    for record in records_after(traced.program):
        yield Sent("gradients", record, 1, [traced.program.names[key] for key in record.keys])


def held_whole(program: Program) -> list[str]:
    """The weights that are gathered before a loop or a branch, and kept through it."""
    ops = (op for op, _ in executions(program.block, 1) if op.blocks)
    operands = (x for op in ops for x in op.inputs[op.params.get("carries", 0) :] + op.captures)
    return list(dict.fromkeys(x.name for x in operands if x.name and not x.splits))


def gathered_batches(program: Program) -> dict[str, int]:
    """The operations that need all rows of an activation on each device, with the bytes of those.

    They are the ones that have no factor along the rows, such as a sort of all tokens.
    """
    block, group, found = program.block, program.group, dict[str, int]()
    rows = Rows(block, group.workers)
    for op in every_op(Block([], block.ops[: program.backward], [])):
        dims = [rows[x][0].dim if x in rows else None for x in op.inputs]
        can_mix = any(op.name in trait for trait in (ALONG_AN_AXIS, INDEXING, MATMULS))
        if can_mix and group.workers > 1 and not any(x.keeps(dims) for x in factors_of(op)):
            nbytes = sum(x.size * x.dtype.itemsize for x in op.inputs if x in rows)
            name = f"{op.name} at {source_line(op)}"
            found[name] = max(found.get(name, 0), nbytes)
    return {name: nbytes for name, nbytes in found.items() if nbytes}


def tilings(program: Program) -> list[Tiling]:
    found = (op.params.get("tiling") for op in every_op(program.block) if op.blocks)
    return list(dict.fromkeys(filter(None, found)))


def offloaded(program: Program) -> list[Held]:
    """The activations that the forward pass of one microbatch moves to the host, by source line."""
    costs, found = Costs(program), collections.Counter[str]()
    for op, times in executions(program.block, 1):
        if op.name == "device_put" and is_on_host(op.outputs[0]):
            found[source_line(op)] += times * costs.nbytes(op.inputs[0])
    return [Held("activations", *each) for each in found.most_common()]


def with_flops(traced: Traced) -> Traced:
    """Counts the model's own FLOPs. Call it before the passes, which add work of their own."""
    copy = traced.program.with_ops(traced.program.block.ops)
    copy = copy._replace(block=with_calls_inlined(copy.block))
    return traced._replace(flops=_work_of(traced._replace(program=copy))[0])


def recomputed(programs: Sequence[Traced]) -> list[Recomputed]:
    again = sum((_work_of(x)[1] for x in programs), collections.Counter[str]())
    return [Recomputed(*each) for each in again.most_common()]


def _work_of(traced: Traced) -> tuple[float, collections.Counter[str]]:
    """Counts the FLOPs of the matmuls on all devices: the necessary ones, and the repeated by line.

    A matmul of the backward pass that does not depend on the loss's cotangent is a recomputation.
    """
    block, group = traced.program.block, traced.program.group
    seeds = [op.outputs[0] for op in block.ops if op.primitive is BACKWARD]
    from_seed, is_backward = dependents(block, seeds), False
    once, again = 0.0, collections.Counter[str]()
    for op, times in executions(
        block, traced.program.microbatches * (group.workers if group.mapped else 1)
    ):
        is_backward |= op.primitive is BACKWARD
        if work := times * flops(op):
            scope = str(op.origin.scope)
            is_first = not is_backward or op.outputs[0] in from_seed or FORWARD in scope
            if REPEATED in scope or not is_first:
                again[source_line(op)] += round(work)
            else:
                once += work
    return once, again
