"""How the time to plan and to trace a step grows with the number of leaves."""

import time

import jax
from jax.sharding import AbstractMesh

import jaxzero
from benchmarks import peers
from benchmarks.tables import markdown
from benchmarks.trees import gpt_shapes, llama_shapes


def seconds_to_plan(shapes: object, n: int) -> str:
    tx = jaxzero.zero(
        peers.OPTIMIZER, "data", mesh=AbstractMesh((n,), ("data",)), group_bucket_size="auto"
    )
    started = time.perf_counter()
    jaxzero.plan(tx, shapes)
    return f"{time.perf_counter() - started:.1f}"


def main() -> None:
    mesh, rows = AbstractMesh((8,), ("data",)), [["", "plan, s", "trace, s"]]
    for layers in (42, 417):
        shapes = gpt_shapes(layers, width=64, vocabulary=1024)
        peer = peers.PEERS["jaxzero auto"](mesh, shapes)
        arguments = (
            *peers.abstract_arguments(peer, mesh, shapes),
            peers.stacked_shapes(mesh, shapes),
        )
        started = time.perf_counter()
        peer.step.trace(*arguments)
        traced = f"{time.perf_counter() - started:.1f}"
        rows.append(
            [f"{len(jax.tree.leaves(shapes)):,} leaves", seconds_to_plan(shapes, 8), traced]
        )
    rows.append(
        ["70B parameters, N=1,024", seconds_to_plan(llama_shapes(80, 8192, 28672), 1024), ""]
    )
    print(markdown(rows))


if __name__ == "__main__":
    main()
