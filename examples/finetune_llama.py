"""Fine-tunes a Llama or a Qwen on a file of chats, and exports a folder for `transformers`.

    python examples/finetune_llama.py examples/bookings.jsonl --stage 3 --lora 8

The same command resumes. docs/fine-tuning.md has the layouts of the chats.
"""

import argparse
import contextlib
import dataclasses
import datetime
import functools
import json
import math
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import launch
import numpy as np
import optax
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.tree_util import keystr

import jaxzero
from common import hub, loop
from finetuner import attention, budget, layouts, llama_files, meter
from finetuner.llama import Config
from finetuner.packing import Batch, Rows
from finetuner.rendering import Renderer

# A resumed run must have the same values for these flags, and the same config and chats.
SETTINGS = ("model", "steps", "batch", "optimizer", "learning_rate")


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


def arguments() -> argparse.ArgumentParser:
    parser = loop.arguments(__doc__, steps=100)
    add = parser.add_argument
    add("chats", help="JSONL or a JSON array: messages, ShareGPT, Alpaca or completions")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name, or a folder")
    add("--out", type=loop.local_folder, default="out/llama", metavar="DIR", help="export here")
    add("--context", type=loop.positive, default=512, help="tokens in a row")
    add("--batch", type=loop.positive, default=8, help="rows in a step, over all devices")
    add("--no-packing", action="store_true", help="give each chat a row of its own")
    add("--ignore-fields", default="", metavar="A,B", help="fields of the chats to train without")
    add("--chat-template-kwargs", type=json_object, metavar="JSON", help="the template's settings")
    add("--microbatches", type=loop.positive, default=1, help="gradient accumulation steps")
    add("--optimizer", choices=loop.OPTIMIZERS, default="adamw")
    add("--learning-rate", type=loop.rate, default=1e-4, help="the schedule's peak")
    add("--lora", type=loop.positive, default=0, metavar="RANK", help="train only adapters")
    add("--adapter-only", action="store_true", help="with --lora, export them for PEFT, unmerged")
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    add("--stage", type=int, choices=[1, 2, 3], default=2)
    add("--model-axis", type=loop.positive, default=1, metavar="N", help="tensor parallelism")
    add("--split-sequence", action="store_true", help="give each device a part of every row")
    add("--offload", action="store_true", help="keep the optimizer's state on the host")
    add("--memory", metavar="SIZE", help="a device's budget, such as 80GB, or auto")
    return parser


def answer_loss(
    graph: nnx.GraphDef,
    params: nnx.State,
    batch: Batch,
    attend: attention.Attend = attention.attend,
) -> jax.Array:
    logits = nnx.merge(graph, params)(batch["tokens"], batch["positions"], attend)
    # The roll wraps a row's first token to the end. It is never an answer, so the mask drops it.
    targets, is_answer = (jnp.roll(batch[name], -1, axis=1) for name in ("tokens", "is_answer"))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return losses.sum(where=is_answer) / is_answer.sum().clip(1)


def named(params: nnx.State, part: str) -> Any:
    """Returns a mask of the leaves whose path contains `part`, biases excepted."""
    return jax.tree.map_with_path(
        lambda path, _: part in keystr(path) and "bias" not in keystr(path), params
    )


def make_optimizer(args: argparse.Namespace) -> optax.GradientTransformation:
    """Applies weight decay and Muon to the layers' matrices, not to norms, biases or embeddings."""
    make = loop.OPTIMIZERS[args.optimizer]
    optimizer = make(args.learning_rate, args.steps, matrices=lambda p: named(p, "_proj"))
    if not args.lora:
        return optimizer
    return optax.partition(
        {True: optimizer, False: optax.set_to_zero()}, lambda p: named(p, "lora")
    )


def tensor_parallel(params: nnx.State) -> Any:
    """Splits the heads, the MLP's hidden features and the vocabulary. Replicates the rest."""

    def spec(path: Any, _: Any) -> P:
        match keystr(path, simple=True, separator=".").split("."):
            case ["layers", _, "o_proj" | "down_proj", "kernel", *_]:
                return P(None, "model", None)
            case ["layers", _, _, "kernel", *_]:
                return P(None, None, "model")
            case ["embed_tokens", *_]:
                return P("model", None)
            case ["lm_head", *_]:
                return P(None, "model")
        return P()

    return jax.tree.map_with_path(spec, params)


def read_rows(
    args: argparse.Namespace, folder: Path, config: Config, saved: dict[str, Any] | None = None
) -> tuple[Rows, dict[str, Any]]:
    """Returns the chats packed into rows, and the settings that a resumed run must match.

    `saved` holds the settings of the run that is being resumed, if there is one. That run decides
    whether to pack, and gives the start time that a chat template may print.
    """
    if saved is None:
        now = multihost_utils.broadcast_one_to_all(
            np.int32(datetime.datetime.now().timetuple()[:6])
        )
        saved = {"started": datetime.datetime(*now).isoformat(), "packs": True}
    elif "packs" not in saved:
        sys.exit(
            f"The run in {args.checkpoint_dir} was saved by an older version of this example, "
            "which put the chats into other batches. Finish it with that version, or start again "
            "with another --checkpoint-dir."
        )
    started, packs = saved["started"], saved["packs"] and not args.no_packing
    chats = layouts.read(args.chats, args.ignore_fields.split(","))
    render = Renderer(folder, datetime.datetime.fromisoformat(started), args.chat_template_kwargs)
    rendered, context = [*map(render, chats)], min(args.context, config.max_position_embeddings)
    rows = Rows(rendered, context, packs, render.ends(rendered))
    if rows.largest_token >= config.vocab_size:
        sys.exit(f"The tokenizer has more tokens than {args.model} has embeddings. Use its own.")
    settings = {"started": started, "packs": packs, "context": rows.width, "chats": rows.digest}
    return rows, settings


def choose_attention(mesh: Mesh, config: Config, width: int, is_split: bool) -> attention.Attend:
    device = jax.local_devices()[0]
    lacks = attention.why_not_cudnn(device, config.dtype, config.head_dim, width)
    if device.platform == "gpu":
        loop.say(f"Attention is XLA's: cuDNN needs {lacks}." if lacks else "Attention is cuDNN's.")
    if lacks or is_split:  # For a split sequence, jaxzero gives each device some of the heads.
        return functools.partial(attention.attend, implementation="xla" if lacks else "cudnn")
    return attention.on_each_device(mesh, config.num_key_value_heads)


def main(args: argparse.Namespace) -> None:
    if jax.device_count() % args.model_axis:
        sys.exit(f"--model-axis must divide the number of devices, {jax.device_count()}.")
    mesh = Mesh(np.reshape(jax.devices(), (-1, args.model_axis)), ("data", "model"))
    if args.split_sequence and args.batch % args.microbatches:
        sys.exit(f"--batch must be a multiple of --microbatches, {args.microbatches}.")
    multiple = mesh.shape["data"] * args.microbatches
    if args.batch % multiple and not args.split_sequence:
        sys.exit(
            f"--batch must be a multiple of {multiple}: data-parallel devices x microbatches. "
            "For fewer rows, pass --split-sequence."
        )

    if args.adapter_only and not args.lora:
        sys.exit("--adapter-only exports adapters, and there are none. Pass --lora RANK too.")

    folder = hub.fetch(args.model, "tokenizer_config.json")
    config = llama_files.read_config(folder, args.dtype, args.lora)
    with loop.errors_as_messages():  # A bad --out should fail before the training, not after.
        args.out.mkdir(parents=True, exist_ok=True)

    graph, template = llama_files.split(config)
    tx = jaxzero.zero(
        make_optimizer(args),
        "data",
        mesh=mesh,
        stage=args.stage,
        group_bucket_size="auto",
        param_specs=tensor_parallel if args.model_axis > 1 else None,
        offload=args.offload,
        **loop.nodes(args),
    )
    args.checkpoint_dir = args.checkpoint_dir or str(args.out / "checkpoints")
    restored = loop.restore(args.checkpoint_dir, tx, template)
    saved = restored and restored.extra.get("settings", {})
    rows, settings = read_rows(args, folder, config, saved)
    if saved and Path(saved["model"]).expanduser().resolve() == folder.resolve():
        args.model = saved["model"]  # It is the same folder, however it is spelled.
    adapter = llama_files.adapter_config(config, args.model) if args.adapter_only else None
    side_files = {"tied": config.tie_word_embeddings, "ends": rows.ends, "adapter": adapter}
    hub.require_replaceable(folder, args.out, **side_files)
    loop.say(f"{rows.summary} The run is {args.steps * args.batch / len(rows.train):.3g} epochs.")
    settings = {name: getattr(args, name) for name in SETTINGS} | settings
    run = loop.Loop(args, mesh, rows, args.batch, settings | dataclasses.asdict(config))
    if args.split_sequence:  # Padding gives each device as many tokens, and cuDNN an even number.
        run.spec = P(None, "data")
        rows.width += -rows.width % math.lcm(mesh.shape["data"], 2)
    attend, memory = choose_attention(mesh, config, rows.width, args.split_sequence), args.memory
    loss_fn = functools.partial(answer_loss, graph, attend=attend)
    with loop.errors_as_messages():
        train_step = jaxzero.train_step(loss_fn, tx, microbatches=args.microbatches, memory=memory)
    eval_step = jaxzero.eval_step(loss_fn, tx, microbatches=args.microbatches, memory=memory)
    if restored:
        params, state = run.continue_from(restored)
    else:
        convert = functools.partial(llama_files.from_tensors, config)
        with loop.errors_as_messages():
            params, state = jaxzero.checkpoint.load_weights(folder, tx, template, convert=convert)

    run.meter, peak = meter.Meter(), meter.peak_flops(jax.devices()[0].device_kind, args.dtype)
    if memory or peak:
        with loop.errors_as_messages(budget.FLAGS):
            plan = train_step.plan(params, state, run.on_mesh(rows.batch(0, args.batch)))
    if peak:
        run.meter = meter.Meter(most=peak * mesh.size / (plan.flops / (args.batch * rows.width)))
    if memory:
        loop.say(budget.describe(plan, memory))

    def evaluate(params: nnx.State) -> None:
        with loop.errors_as_messages(budget.FLAGS) if memory else contextlib.nullcontext():
            results = [eval_step(params, run.on_mesh(x)) for x in rows.held_out(args.batch)]
        loss = np.average([r.loss for r in results], weights=[r.weight for r in results])
        loop.say(f"Held-out loss at step {len(run.losses)}: {loss:.4f}")
        if not np.isfinite(loss):
            sys.exit("Training diverged. Lower --learning-rate, and give another --checkpoint-dir.")

    evaluate(params)
    params, state = run.train(tx, loop.with_loss(train_step), params, state, evaluate)

    # Rounded to bf16, a merged kernel would lose every change under 1/512 of its own size.
    dtype = "float32" if args.lora else args.dtype
    path, convert = args.out, llama_files.to_tensors
    if adapter:
        path, convert = args.out / "adapter_model.safetensors", llama_files.to_adapters
    with loop.errors_as_messages():
        jaxzero.checkpoint.export(path, tx, params, state, convert=convert, dtype=dtype)
        if jax.process_index() == 0:
            hub.copy_side_files(folder, args.out, dtype, **side_files)
    loop.say(f"The {'adapter' if adapter else 'model'} is in {args.out}.")


if __name__ == "__main__":
    launch.join(cpu_devices=2)
    main(arguments().parse_args())
