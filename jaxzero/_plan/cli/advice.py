"""The settings that the command recommends for a run."""

import bisect
import dataclasses
from typing import NamedTuple

from jaxzero._plan.cli.optimizers import in_python
from jaxzero._plan.cli.training import NODES, Planner, Training
from jaxzero._plan.report import Plan
from jaxzero._sharding.capacity import PINNED_DEFAULT, pinned_setting

# The sequence lengths to try: from 128 to about 16 million, each at most an eighth above the last.
_LENGTHS = [digits << shift for shift in range(4, 21) for digits in range(8, 16)]


class Advice(NamedTuple):
    """What the command recommends.

    Attributes:
        run: The user's, with offload turned on if nothing fits without it.
        plan: The recommended plan, or the smallest if none fits.
        longest: With tokens and a budget, the most tokens that fit at stage 3, and their plan.
    """

    run: Training
    plan: Plan
    longest: tuple[int, Plan] | None = None


def lowest(plans: list[Plan], memory: int | None) -> Plan | None:
    return next((plan for plan in plans if memory is not None and plan.peak.total <= memory), None)


def advise(
    run: Training, plans: list[Plan], memory: int | None, best: Plan | None = None
) -> Advice:
    """Recommends the `best` stage, or else the one that fits and sends least, or else offload."""
    fitting = (plan for plan in plans if memory and plan.peak.total <= memory)
    best = best or min(fitting, key=lambda plan: plan.wire_bytes, default=None)
    offloading = dataclasses.replace(run, offload=True)
    if memory and (tokens := run.tokens):
        planner = Planner(run, 3)
        if not (best or run.offload) and planner.least(tokens, memory).peak.total > memory:
            run, planner = offloading, Planner(offloading, 3)
        chosen = Planner(run, best.stage) if best and best.stage < 3 else planner
        plan = chosen.fastest(tokens, memory)
        known = (tokens, plan) if plan.peak.total <= memory else None
        return Advice(run, plan, _longest(planner, memory, known))
    if memory and not (best or run.offload):
        return advise(offloading, offloading.plans(), memory)
    return Advice(run, best or smallest(plans))


def smallest(plans: list[Plan]) -> Plan:
    return min(reversed(plans), key=lambda plan: plan.peak.total)


def _longest(
    planner: Planner, memory: int, found: tuple[int, Plan] | None
) -> tuple[int, Plan] | None:
    """The longest sequence that fits, and its plan. `found` is one that is known to fit.

    It bisects the lengths. The first few guesses assume that the peak grows linearly with them.
    """
    low, high = bisect.bisect(_LENGTHS, found[0]) if found else 0, len(_LENGTHS)
    at, peaks = max(low, high // 2), list[tuple[int, int]]()
    while low < high:
        tokens, plan = _LENGTHS[at], planner.least(_LENGTHS[at], memory)
        if plan.peak.total <= memory:
            low, found = at + 1, (tokens, plan)
        else:
            high = at
        before, peak = peaks[-1] if peaks else (0, plan.peak.parameters_and_state)
        peaks.append((tokens, plan.peak.total))
        slope, at = (plan.peak.total - peak) / (tokens - before), (low + high) // 2
        if slope > 0 and len(peaks) <= 4:
            guess = bisect.bisect(_LENGTHS, before + (memory - peak) / slope) - 1
            at = max(low, min(guess, high - 1))
    return found


def host_bytes(plan: Plan) -> int:
    return plan.host.held + sum(x.nbytes for x in plan.offloaded)


def larger_pool(plan: Plan) -> str | None:
    """The setting that `plan` needs, if XLA's default pinned pool is too small for it."""
    nbytes = host_bytes(plan)
    return pinned_setting(nbytes) if nbytes > PINNED_DEFAULT * 2**30 else None


def as_python(advice: Advice, memory: str | None) -> list[str]:
    """The lines of Python that follow the advice. `memory` is the budget as the user wrote it."""
    run, shape = advice.run, advice.run.mesh_shape
    # `jax.make_mesh` refuses GPUs that are in several nodes.
    devices = (
        f"np.reshape(jax.devices(), {tuple(shape.values())})" if len(shape) > 1 else "jax.devices()"
    )
    lines = [f"mesh = jax.sharding.Mesh({devices}, {tuple(shape)})".replace("'", '"')]
    if setting := larger_pool(advice.plan):
        lines.insert(0, f"# First, in the shell: export {setting}")
    lines += in_python(run.optimizer, run.params)
    if run.adapters:
        lines += [
            'labels = {"base": False, "lora": True}  # For params = {"base": ..., "lora": ...}.',
            "optimizer = optax.partition({True: optimizer, False: optax.set_to_zero()}, labels)",
        ]
    if run.specs:
        lines.append('# `specs` has a PartitionSpec for each parameter, as P(None, "model").')
    settings = [f'"data", mesh=mesh, stage={advice.plan.stage}, group_bucket_size="auto"']
    settings += ["param_specs=specs"] * bool(run.specs) + ["offload=True"] * run.offload
    settings += [f'replica_axis="{NODES}"'] * run.has_replicas
    settings += [f"internode_gbps={run.gbps:g}"] * ((run.nodes or 1) > 1)
    settings += [f"reduce_dtype=jnp.{run.reduce_dtype}"] * (run.reduce_dtype != "float32")
    options = [f"microbatches={run.microbatches}"] * (run.microbatches > 1)
    options += [f'memory="{memory}"'] * bool(memory)
    return [
        *lines,
        f"tx = jaxzero.zero(optimizer, {', '.join(settings)})",
        f"step = jaxzero.train_step({', '.join(['loss_fn, tx', *options])})"
        if run.grad_dtype == "float32"
        else f"# Hold gradients in {run.grad_dtype} in your own step. train_step uses float32.",
    ]
