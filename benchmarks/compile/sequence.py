"""Llama 8B on one sequence that is split over 8 H100s, compiled under a memory budget.

The model has no remat, and its loss shifts its own tokens. The attention kernel is split by heads.
The first two rows are separate sequences, one on each device, for comparison.
"""

import argparse
import functools
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from benchmarks import peers
from benchmarks.compile.budget import MODEL, result_of
from benchmarks.compile.estimate import ASSUMPTIONS
from benchmarks.compile.targets import mesh_for
from benchmarks.llama_steps import with_jaxzero
from benchmarks.tables import markdown
from benchmarks.workloads import long_context
from jaxzero._plan import hlo


class Case(NamedTuple):
    sequences: int
    tokens: int
    gigabytes: float


CASES = [
    Case(8, 8192, 25),
    Case(8, 8192, 45),
    Case(1, 65_536, 25 * 1.1),
    Case(1, 65_536, 45 * 1.1),
    Case(1, 2**20, 80),
    Case(1, 2**22, 80),
]


def row_for(mesh: Mesh, case: Case) -> list[str]:
    is_split = case.sequences < mesh.size
    loss = functools.partial(long_context.textbook, attend=long_context.kernel(mesh, is_split))
    training = with_jaxzero(mesh, *MODEL, loss, round(case.gigabytes * 1e9))
    sharding = peers.on(mesh, P(None, "data") if is_split else P("data"))
    shape = case.sequences, case.tokens + (not is_split)
    arguments = *training.abstract, jax.ShapeDtypeStruct(shape, jnp.int32, sharding=sharding)
    program = training.step.lower(*arguments).compile()
    result, module = result_of(program, mesh), hlo.Module(program.as_text(), mesh.size)
    repeats = max(count for _, _, count, _ in module.collectives())
    plan = training.step.plan(*arguments)
    again = sum(x.flops for x in plan.recomputed) / plan.flops
    label = f"{case.sequences} x {case.tokens:,}"
    return [label, f"{case.gigabytes:g} GB", str(result), f"{again:.0%}", str(repeats)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", type=int, default=range(len(CASES)), metavar="ROW")
    args, mesh = parser.parse_args(), mesh_for("h100-8")
    rows = [
        [
            "Sequences x tokens",
            "Budget",
            "jaxzero",
            "Matmuls recomputed",
            "Most runs of a collective",
        ]
    ]
    for i in args.only:
        rows.append(row_for(mesh, CASES[i]))
        print(rows[-1], file=sys.stderr)
    print(f"### sequence, h100-8, JAX {jax.__version__}\n\n{markdown(rows)}\n\n{ASSUMPTIONS}\n")


if __name__ == "__main__":
    main()
