"""Llama at stage 3 across nodes of 8 H100s, beside a rewrite by hand under `jit`. Nothing is run.

jaxzero gets the model with no remat, and a budget. The peer is flat or hybrid, with any of seven
sets of flags, and counts at its best for each speed of the link. Each device has one sequence of
8,192 tokens in a microbatch, and attention is a kernel.
"""

import argparse
import functools
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from benchmarks import peers
from benchmarks.compile.budget import AS_ASKED
from benchmarks.compile.estimate import ASSUMPTIONS, NODE, between_nodes, estimate
from benchmarks.compile.llama import TUNINGS
from benchmarks.compile.targets import mesh_for
from benchmarks.llama_steps import Training, annotated, with_jaxzero
from benchmarks.tables import markdown
from benchmarks.workloads import llama, long_context
from benchmarks.workloads.compiled import memory_of
from jaxzero._plan import hlo

TOKENS, OPTIMIZER = 8192, llama.OPTIMIZERS["adamw"]
SMALL, LARGE = llama.Llama().shapes(), llama.Llama(layers=80, width=8192, hidden=28672).shapes()
# Collectives inside a node get a stream of their own, and several may be in flight at any peak.
NODE_FLAGS = {
    "xla_gpu_collective_domain_assignment": "scale_up_fabric",
    "xla_gpu_enable_analytical_sol_latency_estimator": True,
    "xla_gpu_experimental_enable_collective_multi_streaming": True,
    "xla_gpu_experimental_parallel_collective_overlap_limit": 4,
    "xla_gpu_memory_limit_slop_factor": 400,
}
# The gigabits a second of a node's link, whether the nodes are replicas, and the `internode_dtype`.
ROWS = [
    (3200, False, None),
    (400, False, None),
    (200, False, "bfloat16"),
    (100, True, "int8"),
    (100, True, "int4"),
]


class Compiled(NamedTuple):
    peak: int
    module: hlo.Module

    def seconds(self, gbps: float) -> float:
        return sum(estimate(self.module, gbps))

    def all_hidden(self, gbps: float) -> float:
        """The time if the link and the kernels never waited for each other."""
        kernels = sum(estimate(self.module)[:2])
        return max(kernels, between_nodes(self.module.leaving(NODE), gbps))

    def __str__(self) -> str:
        return f"{self.peak / 1e9:.1f} / {self.module.leaving(NODE) / 1e9:.1f}"


def mesh_of(nodes: int, is_hybrid: bool) -> Mesh:
    flat = mesh_for(f"h100-{nodes * NODE}")
    return Mesh(flat.devices.reshape(nodes, NODE), ("nodes", "data")) if is_hybrid else flat


def compiled(mesh: Mesh, training: Training, microbatches: int, flags: Any = None) -> Compiled:
    by_rows = peers.on(mesh, P(mesh.axis_names))
    rows = jax.ShapeDtypeStruct((microbatches * mesh.size, TOKENS + 1), jnp.int32, sharding=by_rows)
    program = training.step.lower(*training.abstract, rows).compile(flags)
    return Compiled(memory_of(program)["peak_bytes"], hlo.Module(program.as_text(), mesh.size))


def by_hand(mesh: Mesh, shapes: Any, keep: str, microbatches: int = 1) -> list[Compiled]:
    loss = functools.partial(long_context.rewritten, keep=keep, attend=long_context.kernel(mesh))
    training = annotated(mesh, shapes, 3, OPTIMIZER, loss, microbatches)
    options = {}, *TUNINGS, *(flags | NODE_FLAGS for flags in TUNINGS)
    return [compiled(mesh, training, microbatches, AS_ASKED | flags) for flags in options]


def ours(mesh: Mesh, shapes: Any, memory: int, microbatches: int = 1, **settings: Any) -> Compiled:
    loss = functools.partial(long_context.textbook, attend=long_context.kernel(mesh))
    model = shapes, 3, OPTIMIZER, loss, memory, microbatches
    return compiled(
        mesh, with_jaxzero(mesh, *model, devices_per_node=NODE, **settings), microbatches
    )


def compared(name: str, gbps: int, peer: list[Compiled], own: Compiled) -> list[str]:
    best = min(peer, key=lambda x: x.seconds(gbps))
    times = best.seconds(gbps), min(x.all_hidden(gbps) for x in peer), own.seconds(gbps)
    row = [name, f"{gbps:,}", str(best), str(own), *(f"{1e3 * x:,.0f}" for x in times)]
    print(row := [*row, f"{times[0] / times[2]:.2f}x"], file=sys.stderr)
    return row


def of_8b() -> list[list[str]]:
    """The budget is the hybrid peer's peak. Replicas get 2.5 GB more, for float32 gradients."""
    flat, hybrid = (by_hand(mesh_of(4, is_hybrid), SMALL, "matmuls") for is_hybrid in (False, True))
    rows = []
    for gbps, has_replicas, dtype in ROWS:
        memory = min(x.peak for x in hybrid) + 2_500_000_000 * has_replicas
        settings = {"internode_gbps": gbps, "internode_dtype": dtype}
        own = ours(mesh_of(4, has_replicas), SMALL, memory, **settings)
        name = f"8B, 4 nodes, {'replicas, ' * has_replicas}{dtype or 'exact'}"
        rows.append(compared(name, gbps, flat + hybrid, own))
    return rows


def of_70b(nodes: int) -> list[str]:
    """A node cannot hold its state, so the peer is flat."""
    mesh = mesh_of(nodes, is_hybrid=False)
    peer, own = by_hand(mesh, LARGE, "nothing", 4), ours(mesh, LARGE, 80 * 10**9, 4)
    return compared(f"70B, {nodes} nodes, 4 microbatches", 400, peer, own)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["8b", "70b"])
    only, sizes = parser.parse_args().only, "GB: peak / leaving a node"
    rows = [["", "Gb/s", f"jit, {sizes}", "jaxzero", "jit, ms", "all hidden", "jaxzero", "Speed"]]
    rows += of_8b() if only != "70b" else []
    rows += map(of_70b, [4, 16] * (only != "8b"))
    print(f"### nodes, JAX {jax.__version__}\n\n{markdown(rows)}\n\n{ASSUMPTIONS}")


if __name__ == "__main__":
    main()
