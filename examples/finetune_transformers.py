"""Fine-tunes any causal language model of `transformers` on a text, with its own code and loss.

    pip install ".[frameworks]"
    python examples/finetune_transformers.py HuggingFaceTB/SmolLM2-135M-Instruct --memory 3GB

The same command resumes. docs/your-model.md explains it.
"""

import argparse
import hashlib
from typing import Any

import jax
import launch
import numpy as np
import optax
from jax.sharding import Mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

import jaxzero
from common import hub, loop
from common.corpus import Corpus, read_text
from common.torch_model import TorchModel


def arguments() -> argparse.ArgumentParser:
    parser = loop.arguments(__doc__, steps=30)
    add = parser.add_argument
    add("model", help="a Hub name, or a folder")
    add("--memory", metavar="SIZE", help="a device's budget, such as 80GB, or auto")
    add("--text", metavar="FILE", help="UTF-8; by default Python's help topics")
    add("--out", type=loop.local_folder, default="out/transformers", metavar="DIR")
    add("--context", type=loop.positive, default=128, help="tokens in a row")
    add("--batch", type=loop.positive, default=8, help="rows in a step, over all devices")
    add("--microbatches", type=loop.positive, default=1, help="gradient accumulation steps")
    add("--learning-rate", type=loop.rate, default=1e-4, help="the schedule's peak")
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    return parser


def main(args: argparse.Namespace) -> None:
    folder, text = hub.fetch(args.model), read_text(args.text)
    hub.require_replaceable(folder, args.out)
    args.out.mkdir(parents=True, exist_ok=True)
    args.checkpoint_dir = args.checkpoint_dir or str(args.out / "checkpoints")
    model = TorchModel(folder, AutoModelForCausalLM, args.dtype)
    if args.context > (most := getattr(model.module.config, "max_position_embeddings", np.inf)):
        raise ValueError(f"--context {args.context} is more than the model's {most} positions.")
    # A control token that the text quotes stays text.
    tokenizer = AutoTokenizer.from_pretrained(folder, split_special_tokens=True)
    corpus = Corpus(np.array(tokenizer.encode(text, verbose=False)), args.context - 1)
    if max(corpus.train) >= model.module.get_input_embeddings().num_embeddings:
        raise ValueError(f"The tokenizer has more tokens than {args.model} has embeddings.")

    mesh = Mesh(jax.devices(), ("data",))
    rules = {True: loop.adamw(args.learning_rate, args.steps), False: optax.set_to_zero()}
    optimizer = optax.partition(rules, model.is_trained)
    tx = jaxzero.zero(
        optimizer, "data", mesh=mesh, stage=3, group_bucket_size="auto", **loop.nodes(args)
    )
    settings = {
        name: getattr(args, name) for name in ("steps", "batch", "context", "learning_rate")
    }
    settings |= {"model": str(folder.resolve()), "text": hashlib.sha256(text.encode()).hexdigest()}
    run = loop.Loop(args, mesh, corpus, args.batch, settings)
    params, state = run.resume(tx, model.shapes) or jaxzero.checkpoint.load_weights(
        folder, tx, model.shapes, convert=model.from_tensors
    )
    train = jaxzero.train_step(model.loss, tx, memory=args.memory, microbatches=args.microbatches)

    def step(params: Any, state: Any, rows: jax.Array) -> tuple[Any, Any, jax.Array]:
        batch = {"input_ids": rows, "labels": rows}  # The model shifts the labels itself.
        params, state, metrics = train(params, state, batch, jax.random.key(len(run.losses)))
        return params, state, metrics.loss

    params, state = run.train(tx, step, params, state)
    jaxzero.checkpoint.export(args.out, tx, params, state, dtype=args.dtype)
    if jax.process_index() == 0:
        hub.copy_side_files(folder, args.out, args.dtype)
    loop.say(f"The model is in {args.out}.")


if __name__ == "__main__":
    launch.join(cpu_devices=2)
    with loop.errors_as_messages():
        main(arguments().parse_args())
