"""Trains with each `internode_dtype`, and compares the held-out loss with that of exact sums.

    gpt      the demo's GPT from five seeds, as 4 replicas, which round each gradient twice
    llama    the fine-tuning example, with its own arguments, on 2 nodes of one device

It needs `examples` on PYTHONPATH.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import launch
import numpy as np
import train_lm
from gpt import GPT
from jax.sharding import Mesh

import jaxzero
from benchmarks.tables import markdown
from common import loop
from common.corpus import Corpus, read_text

DTYPES = [None, "bfloat16", "int8", "int4"]
Curves = list[dict[int, float]]  # For each seed, the held-out loss by step.


def of_gpt(dtype: str | None, steps: int = 2000, seeds: int = 5) -> Curves:
    model, mesh = GPT(), Mesh(np.reshape(jax.devices(), (-1, 1)), ("nodes", "data"))
    corpus = Corpus(np.frombuffer(read_text(None).encode(), np.uint8), model.context)
    nodes: Any = {"replica_axis": "nodes", "devices_per_node": 1, "internode_dtype": dtype}
    tx = jaxzero.zero(loop.adamw(4e-3, steps), "data", mesh=mesh, group_bucket_size="auto", **nodes)
    step, evaluate = jaxzero.train_step(model.loss, tx), jaxzero.eval_step(model.loss, tx)
    curves, held_out = Curves(), corpus.held_out(512)
    for seed in range(seeds):
        params = tx.shard_params(model.init(jax.random.key(seed), jnp.bfloat16))
        state, curve = tx.init(params), {}
        for done in range(1, steps + 1):
            batch = corpus.batch(seed * steps + done, train_lm.ROWS)
            params, state, _ = jax.block_until_ready(step(params, state, batch))
            if done % (steps // 10) == 0:
                curve[done] = float(evaluate(params, held_out).loss)
        print(dtype, seed, curve, file=sys.stderr)
        curves.append(curve)
    return curves


def of_llama(dtype: str | None, arguments: list[str]) -> Curves:
    flags = ["--devices-per-node", "1", *(["--internode-dtype", dtype] if dtype else [])]
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "examples/finetune_llama.py", *arguments, *flags, "--out", out]
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    found = re.findall(r"Held-out loss at step (\d+): (\S+)", printed)
    print(dtype, found, file=sys.stderr)
    return [{int(step): float(loss) for step, loss in found}]


def table(results: dict[str, Curves]) -> str:
    last = {name: np.array([x[max(x)] for x in curves]) for name, curves in results.items()}
    rows = [["", "Held-out loss", "Against exact", "Standard error"]]
    for name, losses in last.items():
        gaps = losses / last["exact"] - 1
        error = f"{gaps.std(ddof=1) / len(gaps) ** 0.5:.2%}" if len(gaps) > 1 else ""
        rows.append([name, f"{losses.mean():.4f}", f"{gaps.mean():+.2%}", error])
    return markdown(rows)


def plot(results: dict[str, Curves], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.6, 3.4), layout="constrained")
    axes = figure.subplots()
    for (name, curves), style in zip(results.items(), ["-", "--", "-.", ":"], strict=True):
        axes.plot(list(curves[0]), np.mean([[*x.values()] for x in curves], 0), style, label=name)
    axes.set(xlabel="Step", ylabel="Held-out loss")
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model", choices=["gpt", "llama"])
    parser.add_argument("--plot", metavar="PNG")
    args, rest = parser.parse_known_args()
    launch.join()
    results = {
        dtype or "exact": of_gpt(dtype) if args.model == "gpt" else of_llama(dtype, rest)
        for dtype in DTYPES
    }
    print(f"### {args.model}, JAX {jax.__version__}\n\n{table(results)}")
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
