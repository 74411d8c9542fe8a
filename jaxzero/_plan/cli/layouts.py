"""Compares the layouts of a run on several nodes, and what rounding the gradients would gain."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxzero._plan.cli.training import Planner, Training
from jaxzero._plan.report import Plan, table
from jaxzero._sharding.units import size

_ROUNDINGS = "bfloat16", "int8", "int4"
_NEGLIGIBLE = 0.02  # A gain of this fraction of the time is within the estimate's error.


class Layout(NamedTuple):
    run: Training
    plan: Plan

    def __str__(self) -> str:
        where = "hybrid" if self.run.has_replicas else "flat"
        return ", ".join(
            filter(None, [where, f"stage {self.plan.stage}", self.run.internode_dtype])
        )


class Layouts(NamedTuple):
    """The layouts with `exact` sums, and for each `internode_dtype` the fastest `rounded` one."""

    exact: list[Layout]
    rounded: list[Layout]
    memory: int

    @property
    def best(self) -> Layout | None:
        return _fastest(self.exact, self.memory)

    def as_text(self) -> str:
        rows = [["Layout", "Peak", "Leaves a node", "Estimated ms", ""]]
        for x in self.exact + self.rounded:
            sizes = size(x.plan.peak.total), size(x.plan.internode_bytes)
            note = "too large" * (x.plan.peak.total > self.memory) or "best" * (x is self.best)
            rows.append([str(x), *sizes, f"{1e3 * x.plan.seconds:,.0f}", note])
        return "\n\n".join([table(rows), "\n".join(self._sentences())])

    def _sentences(self) -> Iterator[str]:
        run, best = self.exact[0].run, self.best
        yield "Flat shards the state over all devices. Hybrid has a replica of it in each node."
        yield f"Times are rough, for H100s and {run.gbps:,g} Gb/s a node."
        if not run.tokens:
            yield "Without --tokens they count only one microbatch's collectives, with no budget."
        if not best:
            return
        yield f"The best exact layout is: {best}."
        gains = {x.run.internode_dtype: best.plan.seconds / x.plan.seconds for x in self.rounded}
        if max(gains.values(), default=0) < 1 + _NEGLIGIBLE:
            yield "Rounding the gradients between nodes would gain nothing."
            return
        each = ", ".join(f'{gain:.2f}x with "{dtype}"' for dtype, gain in gains.items())
        what = "step" if run.tokens else "collectives"
        yield f"internode_dtype rounds the gradients. It speeds up the {what} {each}."

    def as_json(self) -> list[dict[str, Any]]:
        return [
            {
                "replicas": x.run.has_replicas,
                "stage": x.plan.stage,
                "internode_dtype": x.run.internode_dtype,
                "peak": x.plan.peak.total,
                "internode_bytes": x.plan.internode_bytes,
                "seconds": x.plan.seconds,
                "fits": x.plan.peak.total <= self.memory,
                "is_best": x is self.best,
            }
            for x in self.exact + self.rounded
        ]


def compared(run: Training, memory: int) -> Layouts:
    """Plans each stage with the state sharded over all devices, and with a replica in each node."""
    runs = [dataclasses.replace(run, has_replicas=x) for x in (False, True)]
    by_mesh = [[_planned(each, stage, memory) for stage in (1, 2, 3)] for each in runs]
    best = [x for layouts in by_mesh if (x := _fastest(layouts, memory))]
    rounded: list[Layout] = []
    for dtype in _ROUNDINGS:
        changed = ((dataclasses.replace(x.run, internode_dtype=dtype), x.plan.stage) for x in best)
        rounded += filter(None, [_fastest([_planned(*x, memory) for x in changed], memory)])
    return Layouts(by_mesh[0] + by_mesh[1], rounded, memory)


def _planned(run: Training, stage: int, memory: int) -> Layout:
    planner = Planner(run, stage)
    if not run.tokens:
        return Layout(run, planner.plan())
    least = planner.least(run.tokens, memory)
    return Layout(run, least if least.peak.total > memory else planner.fastest(run.tokens, memory))


def _fastest(layouts: list[Layout], memory: int) -> Layout | None:
    """Of those that fit and are about the fastest, the one that holds the least between steps."""
    fitting = [x for x in layouts if x.plan.peak.total <= memory]
    limit = (1 + _NEGLIGIBLE) * min((x.plan.seconds for x in fitting), default=0)
    fast = (x for x in fitting if x.plan.seconds <= limit)
    return min(fast, key=lambda x: x.plan.bytes_per_device, default=None)
