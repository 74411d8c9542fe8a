"""Llama 8B under a memory budget, beside rewrites by hand under `jit`, compiled for 8 H100s.

jaxzero gets the model with no remat, and the rewrite's peak plus 2.5 GB. Float32 gradients take 2.0
of those. Each device has one sequence. `--plot` also sweeps the budget at 8,192 tokens.
"""

import argparse
import functools
import sys
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from benchmarks import peers
from benchmarks.compile.estimate import ASSUMPTIONS, Seconds, estimate
from benchmarks.compile.llama import TUNINGS
from benchmarks.compile.targets import mesh_for
from benchmarks.llama_steps import Training, annotated, with_jaxzero
from benchmarks.tables import markdown
from benchmarks.workloads import llama, long_context
from benchmarks.workloads.compiled import memory_of
from jaxzero._plan import hlo

# Near the card's size, XLA would recompute by itself, and hide what the program asks for.
AS_ASKED = {"xla_disable_hlo_passes": "rematerialization"}
MODEL = llama.Llama().shapes(), 3, llama.OPTIMIZERS["adamw"]


class Case(NamedTuple):
    has_kernel: bool
    tokens: int
    keep: str


CASES = [
    Case(True, 8192, "matmuls"),
    Case(True, 8192, "attention"),
    Case(False, 8192, "nothing"),
    Case(True, 131_072, "nothing"),
    Case(True, 524_288, "input on the host"),
]


class Result(NamedTuple):
    peak: int
    to_host: float
    time: Seconds

    def __str__(self) -> str:
        parts = " + ".join(f"{1e3 * x:,.0f}" for x in self.time)
        host = f", and {self.to_host / 1e9:.0f} to the host" * bool(self.to_host)
        return f"{self.peak / 1e9:.1f} GB{host}; {1e3 * sum(self.time):,.0f} ms: {parts}"


def compiled(
    mesh: Mesh, training: Training, tokens: int, flags: dict[str, Any] | None, sequences: int = 1
) -> Result:
    shape = (sequences * mesh.size, tokens + 1)
    rows = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=peers.on(mesh, P("data")))
    return result_of(training.step.lower(*training.abstract, rows).compile(flags), mesh)


def result_of(program: Any, mesh: Mesh) -> Result:
    module = hlo.Module(program.as_text(), mesh.size)
    to_host = module.host_traffic()[False, True]
    return Result(memory_of(program)["peak_bytes"], to_host, estimate(module))


def by_hand(mesh: Mesh, case: Case) -> Result:
    """Compiles the rewrite with default and tuned flags, and takes the best time and peak."""
    attend = long_context.kernel(mesh) if case.has_kernel else None
    loss = functools.partial(long_context.rewritten, keep=case.keep, attend=attend)
    training = annotated(mesh, *MODEL, loss)
    results = [compiled(mesh, training, case.tokens, AS_ASKED | x) for x in ({}, *TUNINGS)]
    return min(results, key=lambda x: sum(x.time))._replace(peak=min(x.peak for x in results))


def by_budget(mesh: Mesh, case: Case, memory: int) -> Result:
    attend = long_context.kernel(mesh) if case.has_kernel else llama.attention
    loss = functools.partial(long_context.textbook, attend=attend)
    return compiled(mesh, with_jaxzero(mesh, *MODEL, loss, memory), case.tokens, None)


def plot(mesh: Mesh, path: str) -> None:
    from matplotlib.figure import Figure

    ours = {gb: by_budget(mesh, CASES[0], gb * 10**9) for gb in (22, 25, 28, 32, 36, 40, 45, 60)}
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(
        [*ours], [1e3 * sum(x.time) for x in ours.values()], "o-", label="jaxzero, by its budget"
    )
    rewrites = {x: by_hand(mesh, Case(True, 8192, x)) for x in ("nothing", "attention", "matmuls")}
    points = [(x.peak / 1e9, 1e3 * sum(x.time)) for x in rewrites.values()]
    axes.plot(*zip(*points, strict=True), "s", label="rewritten by hand, by its peak")
    for keep, point in zip(rewrites, points, strict=True):
        axes.annotate(f"keeps {keep}", point, xytext=(7, -2), textcoords="offset points")
    axes.set(
        xlabel="GB on a device", ylabel="Estimated ms a step", title="Llama 8B at 8,192 tokens"
    )
    axes.legend()
    figure.savefig(path, dpi=110)
    print(*(f"{gb} GB: {result}" for gb, result in ours.items()), sep="\n", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", type=int, default=range(len(CASES)), metavar="ROW")
    parser.add_argument("--plot", metavar="PNG")
    args, mesh = parser.parse_args(), mesh_for("h100-8")
    rows = [["Attention, tokens", "rewritten", "jaxzero", "speed", "seconds to choose and compile"]]
    for case in (CASES[i] for i in args.only):
        peer, started = by_hand(mesh, case), time.perf_counter()
        ours = by_budget(mesh, case, peer.peak + 2_500_000_000)
        label = f"{'Kernel' if case.has_kernel else 'Textbook'}, {case.tokens:,}"
        speed, seconds = sum(peer.time) / sum(ours.time), time.perf_counter() - started
        rows.append([label, str(peer), str(ours), f"{speed:.3f}x", f"{seconds:.0f}"])
        print(rows[-1], file=sys.stderr)
    print(f"### budget, h100-8, JAX {jax.__version__}\n\n{markdown(rows)}\n\n{ASSUMPTIONS}\n")
    if args.plot:
        plot(mesh, args.plot)


if __name__ == "__main__":
    main()
