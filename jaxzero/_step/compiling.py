"""Chooses the options that a step is compiled with, and reads the memory of the result.

A step with a budget is compiled ahead of its first call. JAX keeps the executable, so the call does
not compile it again.
"""

import os
import re
from typing import Any

import jax

from jaxzero._comm.topology import nodes_along
from jaxzero._sharding.compat import is_tracing, platform_of
from jaxzero._sharding.group import Group

# XLA would join the weights of matmuls that share an operand, such as q, k and v, in every step.
# The joined matmul then waits for all their gathers, and its result is copied apart again.
_FOR_GATHERED_WEIGHTS = {"xla_gpu_dot_merger_threshold_mb": 0}
# With only one collective of a kind in flight, the next starts too late to hide behind a matmul.
_FOR_OVERLAP = {"xla_gpu_experimental_parallel_collective_overlap_limit": 2}
# These give the collectives inside a node a stream of their own, so that they do not wait behind
# one between nodes. They also start that one early, since XLA does not know how slow its link is.
_FOR_NODES = {
    "xla_gpu_collective_domain_assignment": "scale_up_fabric",
    "xla_gpu_experimental_collective_start_as_early_as_possible": True,
}
# XLA's scheduler stops overlapping collectives when a step nears three quarters of the card. Across
# nodes that can double the time, and a budget checks the compiled peak by itself.
_FOR_A_BUDGET_ON_NODES = {"xla_gpu_memory_limit_slop_factor": 400}


def options_of_step(group: Group, has_budget: bool) -> dict[str, Any]:
    """The `compiler_options` for `jax.jit`. What the user has set in `XLA_FLAGS` stays as it is."""
    options: dict[str, Any] = {}
    # JAX refuses options for a step that is called inside another jitted function.
    if platform_of(group.mesh) == "gpu" and group.context.transport == "auto" and not is_tracing():
        options |= _FOR_GATHERED_WEIGHTS if group.stage.shards_params and group.n > 1 else {}
        spans_nodes = nodes_along(group, group.context.data_axes).count > 1
        if jax.__version_info__ >= (0, 12, 2) and group.size(group.context.data_axes) > 1:
            options |= _FOR_OVERLAP | (_FOR_NODES if spans_nodes else {})
        options |= _FOR_A_BUDGET_ON_NODES if spans_nodes and has_budget else {}
    options = {name: x for name, x in options.items() if name not in os.getenv("XLA_FLAGS", "")}
    return options | (without_rematerialization() if has_budget else {})


def without_rematerialization() -> dict[str, Any]:
    """The options that turn off XLA's own, which counts host arrays and so recomputes too much."""
    # The option replaces the list in `XLA_FLAGS`, so it has to repeat that.
    lists = re.findall(r"""xla_disable_hlo_passes=["']?([^\s"']+)""", os.getenv("XLA_FLAGS", ""))
    return {"xla_disable_hlo_passes": ",".join([*lists, "rematerialization"])}


def options_for(group: Group, runs: bool) -> dict[str, Any] | None:
    """The options for a step that `runs` on all processes, or that one may be compiling alone.

    XLA:GPU shares autotuning out among the processes, and waits for all to compile the program.
    """
    is_alone = not runs and jax.process_count() > 1 and platform_of(group.mesh) == "gpu"
    return {"xla_gpu_shard_autotuning": False} if is_alone else None


def peak_bytes(compiled: jax.stages.Compiled, prefix: str = "") -> int:
    """One device's arguments, results and temporaries. With the `prefix` "host_", its host's."""
    analysis = compiled.memory_analysis()
    arguments, results, donated, temporaries = (
        getattr(analysis, f"{prefix}{kind}_size_in_bytes")
        for kind in ("argument", "output", "alias", "temp")
    )
    return arguments + results - donated + temporaries
