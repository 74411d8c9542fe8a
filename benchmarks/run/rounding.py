"""Trains with each `internode_dtype`, and compares the held-out loss with that of exact sums.

    gpt      the demo's GPT from five seeds, as 4 replicas, which round each gradient twice
    llama    SmolLM2 learns to continue paragraphs of the same text, on 2 nodes of one device

It needs `examples` on PYTHONPATH.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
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


def of_llama(dtype: str | None) -> Curves:
    """The example's own chats would be learned by heart, to a loss too small to compare."""
    paragraphs = [x for x in dict.fromkeys(read_text(None).split("\n\n")) if 200 < len(x) < 600]
    pairs = zip(paragraphs[::2], paragraphs[1::2], strict=False)
    flags = ["--steps", "24", "--batch", "2", "--checkpoint-every", "8", "--devices-per-node", "1"]
    flags += ["--internode-dtype", dtype] if dtype else []
    with tempfile.TemporaryDirectory() as out:
        chats = Path(out, "chats.json")
        chats.write_text(json.dumps([{"prompt": x, "completion": y} for x, y in pairs]))
        command = [sys.executable, "examples/finetune_llama.py", str(chats), *flags, "--out", out]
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
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=["gpt", "llama"])
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()
    launch.join()
    train = of_gpt if args.model == "gpt" else of_llama
    results = {dtype or "exact": train(dtype) for dtype in DTYPES}
    print(f"### {args.model}, JAX {jax.__version__}\n\n{table(results)}")
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
