"""Trains a small GPT on text, with its optimizer sharded over every device."""

import functools

import jax
import jax.numpy as jnp
import launch
import numpy as np
from gpt import GPT
from jax.sharding import Mesh

import jaxzero
from common import loop
from common.corpus import Corpus, read_text

ROWS = 32


def main() -> None:
    parser = loop.text_arguments(__doc__, steps=240)
    parser.add_argument("--stage", type=int, choices=[1, 2, 3], default=2)
    parser.add_argument("--optimizer", choices=loop.OPTIMIZERS, default="adamw")
    parser.add_argument("--microbatches", type=loop.positive, default=1)
    parser.add_argument(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        default="bfloat16",
        type=lambda name: {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(
            name, name
        ),
    )
    args = parser.parse_args()
    model = GPT()
    corpus = Corpus(np.frombuffer(read_text(args.text).encode(), np.uint8), model.context)

    launch.join()
    mesh = Mesh(np.array(jax.devices()), ("data",))
    optimizer = loop.OPTIMIZERS[args.optimizer](4e-3, args.steps)
    tx = jaxzero.zero(
        optimizer,
        "data",
        mesh=mesh,
        stage=args.stage,
        group_bucket_size="auto",
        loss_scale="dynamic" if args.dtype == "float16" else None,
        **loop.nodes(args),
    )
    initial = jax.device_get(
        jax.jit(functools.partial(model.init, dtype=args.dtype))(jax.random.key(0))
    )
    params = tx.shard_params(initial)
    count = sum(x.size for x in jax.tree.leaves(initial))
    loop.say(
        f"{count:,} {args.dtype} parameters, stage {args.stage}, "
        f"{mesh.size} {jax.default_backend()} devices"
    )

    step = loop.with_loss(jaxzero.train_step(model.loss, tx, microbatches=args.microbatches))
    run = loop.Loop(args, mesh, corpus, rows=ROWS + -ROWS % (mesh.size * args.microbatches))
    params, state = run.resume(tx, params) or (params, tx.init(params))
    params, state = run.train(tx, step, params, state)

    held_out = run.on_mesh(corpus.held_out(4 * run.rows))
    loss = float(jaxzero.eval_step(model.loss, tx)(params, held_out).loss)
    loop.say(f"Held-out loss: {loss:.4f} nats a byte")
    sample = jax.jit(tx.gather_on_use(model.sample), static_argnames="length")
    prompt = jnp.asarray(corpus.train[: model.context])
    text = bytes(sample(params, prompt, jax.random.key(1), length=200).tolist())
    text = text.decode(errors="replace")
    loop.say(
        "\nSample:\n" + "".join(c if c.isprintable() or c == "\n" else " " for c in text) + "\n"
    )

    plain = run.plain_state(optimizer, initial)
    loop.say(f"{'Bytes on each device':22}{'parameters':>12}{'state':>12}")
    loop.say(f"{'jaxzero':22}{loop.device_bytes(params):12,}{loop.device_bytes(state):12,}")
    whole = sum(x.nbytes for x in jax.tree.leaves(initial))
    kept = plain[1] if args.dtype == "float32" else plain  # Float32 needs no masters.
    loop.say(f"{'plain optax':22}{whole:12,}{loop.device_bytes(kept):12,}")
    if args.compare:
        theirs = run.compare(optimizer, model.loss, initial)
        loss = float(jax.jit(model.loss)(theirs, held_out))
        loop.say(f"Held-out loss of replicated optax: {loss:.4f}")


if __name__ == "__main__":
    main()
