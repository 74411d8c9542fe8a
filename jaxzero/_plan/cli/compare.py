"""Prints the three stages side by side, with the advice, as text or JSON."""

import collections
import dataclasses
import json
import re
from collections.abc import Iterator

from jaxzero._plan.cli.advice import Advice, host_bytes, larger_pool, lowest, smallest
from jaxzero._plan.cli.layouts import Layouts
from jaxzero._plan.cli.training import Training
from jaxzero._plan.report import Plan, host_rows, memory_rows, peak_rows, table
from jaxzero._sharding.units import size
from jaxzero.checkpoint._safetensors._headers import Shapes


def as_text(
    run: Training,
    plans: list[Plan],
    memory: int | None,
    advice: Advice,
    python: list[str],
    layouts: Layouts | None,
) -> str:
    first = plans[0]
    rows = memory_rows(
        {"Replicated": first.replicated, **{f"Stage {p.stage}": p.memory for p in plans}}
    )
    rows.append(["sent in a step", "", *(size(p.wire_bytes) for p in plans)])
    rows += [[label, "", *sizes] for label, *sizes in host_rows(plans)]
    verdict = _with_activations if run.tokens else _before_activations
    sentences = "\n".join(verdict(run, plans, memory, advice))
    parts = [table(rows), table(peak_rows(plans)), sentences, "\n".join(python)]
    return "\n\n".join([_title(run), *([layouts.as_text()] if layouts else []), *parts])


def _title(run: Training) -> str:
    model, dtype = run.model, _dtype(run.model.shapes)
    parts = [f"{_count(model.shapes):,} parameters in {dtype}"]
    parts[0] += " (the text model alone)" * model.is_text_only
    parts += [f"frozen, with {_count(run.adapters):,} in adapters"] * bool(run.adapters)
    mesh = " x ".join(f"{n:,} {axis}" for axis, n in run.mesh_shape.items())
    parts += [
        run.optimizer,
        f"{run.devices:,} device{'s' * (run.devices > 1)}"
        + f" ({mesh})" * (len(run.mesh_shape) > 1),
    ]
    parts[-1] += f" in {run.nodes:,} nodes" if run.nodes and run.nodes > 1 else ""
    parts += [f"{run.tokens:,} tokens on each"] if run.tokens else []
    hint = "\nTo train in bfloat16 with float32 masters, pass --dtype bf16." * (dtype == "float32")
    return ", ".join(parts) + hint


def _count(shapes: Shapes) -> int:
    return sum(x.size for x in shapes.values())


def _dtype(shapes: Shapes) -> str:
    """Names the dtypes that make up at least 1% of the elements."""
    counts = collections.Counter[str]()
    for x in shapes.values():
        counts[x.dtype.name] += x.size
    return " and ".join(name for name, n in counts.most_common() if 100 * n >= counts.total())


def _before_activations(
    run: Training, plans: list[Plan], memory: int | None, advice: Advice
) -> Iterator[str]:
    plan, least = advice.plan, smallest(plans)
    if memory and (first := lowest(plans, memory)):
        reason = "is the best layout's" if run.nodes else "sends less"
        yield (
            f"Stage {first.stage} is the lowest that fits in {size(memory)} before activations, "
            f"with {size(memory - first.peak.total)} to spare."
            + f" Stage {plan.stage} {reason}."
            * (plan is not first)
        )
    elif memory:
        yield (
            f"No stage fits in {size(memory)}, even before activations: stage {least.stage} needs "
            f"{size(least.peak.total)}. Add devices."
        )
        if plan.peak.total <= memory:
            yield (
                f"Or pass offload=True: stage {plan.stage} then needs {size(plan.peak.total)}, and "
                f"{size(plan.host.held)} of host memory for each device. --offload shows more."
            )
    yield "Activations are not counted. Pass --tokens to count them."


def _with_activations(
    run: Training, plans: list[Plan], memory: int | None, advice: Advice
) -> Iterator[str]:
    kernel = run.model.decoder and run.model.decoder.has_kernel
    yield "The table is for GPUs, a remat on each layer, " + (
        "and flash attention." if kernel else "and plain attention. See --attention."
    )
    plan = advice.plan
    if not memory:
        return
    setting = f"Stage {plan.stage}" + " with offload=True" * advice.run.offload
    if plan.peak.total > memory:
        yield (
            f"Nothing fits in {size(memory)}. {setting} needs at least {size(plan.peak.total)}. "
            "Add devices, or use fewer tokens."
        )
    else:
        yield f"{setting} fits in a budget of {size(memory)}, at a peak of {size(plan.peak.total)}."
        yield from (
            f"  {name + ':':12}{text or 'nothing'}" for name, text in _savings(plan).items()
        )
    if advice.longest:
        tokens, plan = advice.longest
        host = f", with {size(host_bytes(plan))} on the host for each device" * bool(
            host_bytes(plan)
        )
        how = "with" if advice.run.offload else "without"
        yield f"At stage 3 {how} offload=True, the longest sequence has {tokens:,} tokens{host}."
        if pool := larger_pool(plan):
            yield f"That needs {pool}."
        if (most := run.model.decoder and run.model.decoder.positions) and most < tokens:
            yield f"The model itself was made for {most:,}."


def _savings(plan: Plan) -> dict[str, str]:
    again = ", ".join(dict.fromkeys(_part(x.source) for x in plan.recomputed))
    more = sum(x.flops for x in plan.recomputed) / plan.flops
    tiles = {_part(x.source): -(-x.length // x.size) for x in plan.tiled}
    hosted = {
        "activations": sum(x.nbytes for x in plan.offloaded),
        "optimizer state": plan.host.held,
    }
    return {
        "Recomputed": f"matmuls of {again}, for {more:.0%} more FLOPs" if again else "no matmul",
        "Tiled": ", ".join(f"{part} in {n:,} tiles" for part, n in tiles.items()),
        "Offloaded": ", ".join(f"{size(n)} of {kind}" for kind, n in hosted.items() if n),
    }


def _part(source: str) -> str:
    """The name of the decoder's function, from a source line such as "decoder.py:12 (mlp)"."""
    return re.sub(r".*\((\w+).*", r"\1", source)


def as_json(
    run: Training,
    plans: list[Plan],
    memory: int | None,
    advice: Advice,
    python: list[str],
    layouts: Layouts | None,
) -> str:
    first, best, plan = plans[0], lowest(plans, memory), advice.plan
    fits = None if memory is None else plan.peak.total <= memory
    document = {
        "parameters": _count(run.model.shapes),
        "adapter_parameters": _count(run.adapters),
        "dtype": _dtype(run.model.shapes),
        "text_model_only": run.model.is_text_only,
        "tokens": run.tokens,
        "devices": run.devices,
        "model_axis": run.model_axis,
        "microbatches": run.microbatches,
        "optimizer": run.optimizer,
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
                "peak": {**dataclasses.asdict(plan.peak), "total": plan.peak.total},
                "fits": None if memory is None else plan.peak.total <= memory,
            }
            for plan in plans
        ],
        "lowest_stage_that_fits": best and best.stage,
        "lowest_stage_that_fits_only_with_offload": plan.stage
        if fits and advice.run is not run
        else None,
        "recommended": {
            "stage": plan.stage,
            "offload": advice.run.offload,
            "peak": plan.peak.total,
            "fits": fits,
            "recomputed": [{"part": _part(x.source), "flops": x.flops} for x in plan.recomputed],
            "tiled": [
                {"part": _part(x.source), "length": x.length, "tile": x.size} for x in plan.tiled
            ],
            "offloaded_activations": sum(x.nbytes for x in plan.offloaded),
            "python": python,
        },
        "layouts": layouts and layouts.as_json(),
        "longest_sequence": advice.longest and advice.longest[0],
    }
    return json.dumps(document, indent=2)
