"""Fine-tunes a pretrained GPT-2 in bf16, and exports a folder that `transformers` loads."""

import sys

import jax
import jax.numpy as jnp
import launch
import numpy as np
from gpt2 import GPT2
from jax.sharding import Mesh

import jaxzero
from common import hub, loop
from common.corpus import Corpus, read_text

SENTENCE = (
    "The optimizer state is split across the devices, so each one keeps only a small part of it."
)


def main() -> None:
    parser = loop.text_arguments(__doc__, steps=30)
    parser.add_argument(
        "--model", default="distilbert/distilgpt2", help="a GPT-2 name, or a folder"
    )
    parser.add_argument("--out", type=loop.local_folder, default="out/gpt2", metavar="DIR")
    parser.add_argument("--context", type=loop.positive, default=64, help="tokens in a row")
    parser.add_argument("--rows", type=loop.positive, default=2, help="rows on each device")
    args = parser.parse_args()
    out, text = args.out, read_text(args.text)
    args.checkpoint_dir = args.checkpoint_dir or str(out / "checkpoints")

    launch.join(cpu_devices=2)
    model, weights = GPT2.load(args.model)
    hub.require_replaceable(model.folder, out)
    if args.context > (most := len(weights["transformer.wpe.weight"])):
        sys.exit(f"--context {args.context} is more than the model's {most} positions.")
    corpus = Corpus(np.array(model.tokenizer.encode(text).ids), args.context)
    evaluate, sentence = jax.jit(model.loss), np.array([model.tokenizer.encode(SENTENCE).ids])
    loop.say(
        f"Float32 loss on a sentence of {sentence.size} tokens: {evaluate(weights, sentence):.4f}"
    )

    mesh = Mesh(np.array(jax.devices()), ("data",))
    optimizer = loop.adamw(1e-4, args.steps)
    tx = jaxzero.zero(optimizer, "data", mesh=mesh, group_bucket_size="auto", **loop.nodes(args))
    initial = {name: x.astype(jnp.bfloat16) for name, x in weights.items()}
    run = loop.Loop(args, mesh, corpus, args.rows * mesh.size)
    held_out, params = run.on_mesh(corpus.held_out(8 * mesh.size)), tx.shard_params(initial)
    loop.say(f"Held-out loss before: {float(evaluate(params, held_out)):.4f}")
    params, state = run.resume(tx, params) or (params, tx.shard(params, masters=weights))
    params, state = run.train(tx, loop.with_loss(jaxzero.train_step(model.loss, tx)), params, state)
    loop.say(f"Held-out loss after: {float(evaluate(params, held_out)):.4f}")

    with loop.errors_as_messages():
        jaxzero.checkpoint.export(out, tx, params, state)
    if jax.process_index() == 0:
        hub.copy_side_files(model.folder, out, "float32")
    if args.compare:
        theirs = run.compare(optimizer, model.loss, initial, masters=weights)
        loop.say(f"Held-out loss of replicated optax: {float(evaluate(theirs, held_out)):.4f}")


if __name__ == "__main__":
    main()
