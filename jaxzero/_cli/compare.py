"""The three stages side by side."""

import dataclasses
import difflib
import inspect
import json
from typing import Any

import optax
from jax.sharding import AbstractMesh

from jaxzero._plan.plan import plan
from jaxzero._plan.report import Plan, host_rows, memory_rows, size, table
from jaxzero._zero import zero


def stages(params: Any, n: int, optimizer_name: str, grad_dtype: Any, offload: bool) -> list[Plan]:
    optimizer, mesh = _optimizer(optimizer_name), AbstractMesh((n,), ("data",))
    txs = (
        zero(optimizer, "data", mesh=mesh, stage=s, group_bucket_size="auto", offload=offload)
        for s in (1, 2, 3)
    )
    try:
        return [plan(tx, params, grad_dtype=grad_dtype) for tx in txs]
    except (IndexError, TypeError) as error:
        raise ValueError(
            f"optax's {optimizer_name} fails on these tensors: {error}. Choose another --optimizer."
        ) from error


def _optimizer(name: str) -> Any:
    factories = {
        found: function
        for module in (optax.contrib, optax)
        for found, function in inspect.getmembers(module, inspect.isfunction)
        if _needs_only_a_learning_rate(function)
    }
    key = name.lower().removeprefix("optax.").removeprefix("contrib.").replace("-", "_")
    if key not in factories:
        similar = difflib.get_close_matches(key, factories) or [
            "adamw",
            "lion",
            "adafactor",
            "muon",
        ]
        raise ValueError(
            f"--optimizer {name!r} is not an optax optimizer that needs only a learning rate. "
            f"Try {', '.join(similar)}."
        )
    return factories[key](learning_rate=1e-3)


def _needs_only_a_learning_rate(function: Any) -> bool:
    parameters = inspect.signature(function).parameters
    required = {name for name, p in parameters.items() if p.default is p.empty}
    return "learning_rate" in parameters and required <= {"learning_rate"}


def _needed(plan: Plan) -> int:
    return plan.bytes_per_device + plan.largest_temporary


def lowest(plans: list[Plan], memory: int | None) -> Plan | None:
    return next((plan for plan in plans if memory is not None and _needed(plan) <= memory), None)


def as_text(plans: list[Plan], optimizer: str, memory: int | None, offloaded: Plan | None) -> str:
    """`offloaded` is the lowest stage that fits with offload, if none of `plans` fits."""
    first = plans[0]
    rows = memory_rows(
        {"Replicated": first.replicated, **{f"Stage {p.stage}": p.memory for p in plans}}
    )
    rows.append(["largest temporary", "", *(size(p.largest_temporary) for p in plans)])
    rows.append(["sent in a step", "", *(size(p.wire_bytes) for p in plans)])
    rows += [[label, "", *sizes] for label, *sizes in host_rows(plans)]
    lines = [
        f"{first.parameter_count:,} parameters, {optimizer}, {first.n:,} devices",
        "",
        table(rows),
        "",
    ]
    if (best := lowest(plans, memory)) and memory:
        lines.append(
            f"Stage {best.stage} is the lowest that fits in {size(memory)}, "
            f"with {size(memory - _needed(best))} to spare."
        )
    elif memory:
        lines.append(
            f"No stage fits in {size(memory)}: stage 3 needs {size(_needed(plans[-1]))}. "
            "Add devices."
        )
        if offloaded:
            lines.append(
                f"Or pass offload=True: stage {offloaded.stage} then needs "
                f"{size(_needed(offloaded))}, and {size(offloaded.host.held)} of host memory for "
                "each device. --offload shows more."
            )
    lines.append('Activations are not counted. Buckets are those of group_bucket_size="auto".')
    return "\n".join(lines)


def as_json(plans: list[Plan], optimizer: str, memory: int | None, offloaded: Plan | None) -> str:
    first, best = plans[0], lowest(plans, memory)
    document = {
        "parameters": first.parameter_count,
        "devices": first.n,
        "optimizer": optimizer,
        "memory": memory,
        "replicated": {
            **dataclasses.asdict(first.replicated),
            "bytes_per_device": first.replicated.total,
        },
        "stages": [
            {
                "stage": plan.stage,
                **dataclasses.asdict(plan.memory),
                "bytes_per_device": plan.bytes_per_device,
                "largest_temporary": plan.largest_temporary,
                "wire_bytes": plan.wire_bytes,
                "host": dataclasses.asdict(plan.host),
                "fits": None if memory is None else _needed(plan) <= memory,
            }
            for plan in plans
        ],
        "lowest_stage_that_fits": best and best.stage,
        "lowest_stage_that_fits_only_with_offload": offloaded and offloaded.stage,
    }
    return json.dumps(document, indent=2)
