"""Estimates the time of a model's program, with the link between nodes.

The link works beside the device. So the forward and the backward pass each take about as long as
the slower of the two, on a backend that can overlap them. `Costs` has the time of the device.
"""

from collections.abc import Iterable

from jaxzero._comm.backends import backend_of, carried_fraction
from jaxzero._comm.collectives import Collective
from jaxzero._ir.costs import executions
from jaxzero._ir.graph import Block
from jaxzero._passes.costs import Costs, time_in_a_node
from jaxzero._passes.program import Program
from jaxzero._passes.records import records_after, records_of
from jaxzero._sharding.group import Group

_LINK_EFFICIENCY = 0.9  # The fraction of a link's nominal rate that collectives reach.
_EXPOSED = 0.1  # This much of the quicker of the two is not hidden, as at the ends of a pass.


def time_of(program: Program) -> float:
    """Returns the mean time of a microbatch, in the unit of `Costs`."""
    group, count, costs = program.group, program.microbatches, Costs(program)
    ops, start = program.block.ops, program.backward

    def beside(device: float, link: float) -> float:
        exposed = _EXPOSED if carried_fraction(group) else 1
        return max(device, link) + exposed * min(device, link)

    total = link_time(group, records_after(program))
    for half in (ops[:start], ops[start:]):
        device, each, once = sum(map(costs.time, half)), 0.0, 0.0
        for op, times in executions(Block([], half, [])):
            link = times * link_time(group, records_of(group, op))
            each, once = (each, once + link) if op.params.get("is_once") else (each + link, once)
        total += (count - 1) * beside(device, each) + beside(device, each + once)
    return total / count


def exposed_time(group: Group, collective: Collective) -> float:
    """Returns the time of a collective that nothing hides, in the unit of `Costs`."""
    return time_in_a_node(group, [collective]) + link_time(group, [collective])


def link_time(group: Group, collectives: Iterable[Collective]) -> float:
    """Returns the time that `collectives` take between nodes, in the unit of `Costs`."""
    bits = 8 * sum(x.internode_bytes(group) for x in collectives)
    seconds = bits / (1e9 * group.context.internode_gbps * _LINK_EFFICIENCY)
    return seconds * backend_of(group).bytes_per_second
