"""The command line: `jaxzero plan` and `jaxzero export`."""

import argparse
import dataclasses
import gc
import math
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp

from jaxzero._plan.cli import compare, layouts, models
from jaxzero._plan.cli.advice import advise, as_python
from jaxzero._plan.cli.training import MODEL, Training
from jaxzero._sharding import units
from jaxzero.checkpoint._export_step import export_checkpoint
from jaxzero.checkpoint._paths import location

_DTYPES = {
    **dict.fromkeys(["bfloat16", "bf16"], jnp.dtype(jnp.bfloat16)),
    **dict.fromkeys(["float16", "fp16"], jnp.dtype(jnp.float16)),
    **dict.fromkeys(["float32", "fp32"], jnp.dtype(jnp.float32)),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxzero", description="ZeRO for any optax optimizer.")
    commands = parser.add_subparsers(required=True, metavar="{plan,export}")

    plan = commands.add_parser("plan", help="compare the stages' memory for a model")
    plan.set_defaults(run=_plan)
    plan.add_argument(
        "model",
        nargs="?",
        help="a name on the Hub, a config.json, safetensors, a checkpoint, or a count: 7.5B",
    )
    plan.add_argument("--devices", type=int, metavar="N", help="in all (8 in each of --nodes)")
    plan.add_argument("--nodes", type=int, metavar="H", help="compare the layouts across nodes")
    plan.add_argument("--gbps", type=float, metavar="G", help="Gb/s that one node can send (400)")
    plan.add_argument(
        "--model-axis",
        type=int,
        default=1,
        metavar="M",
        help="devices that split each matrix, which leaves N/M for ZeRO (1)",
    )
    plan.add_argument(
        "--tokens", type=int, metavar="T", help="on a device in a microbatch; counts activations"
    )
    plan.add_argument(
        "--attention",
        choices=["xla", "cudnn"],
        default="xla",
        help="as in jax.nn.dot_product_attention; cudnn stands for any flash kernel (xla)",
    )
    plan.add_argument("--lora", type=int, metavar="RANK", help="train adapters on a frozen base")
    plan.add_argument("--microbatches", type=int, default=1, metavar="K", help="in a step (1)")
    plan.add_argument(
        "--optimizer", default="adamw", metavar="NAME", help="of optax or optax.contrib (adamw)"
    )
    plan.add_argument(
        "--memory",
        nargs="+",
        metavar="SIZE",
        help="of one device, as 80GB or 80 GiB (80GB with --nodes)",
    )
    plan.add_argument(
        "--dtype",
        type=str.lower,
        choices=_DTYPES,
        help="of the parameters (the file's, or bfloat16)",
    )
    plan.add_argument(
        "--grad-dtype",
        type=str.lower,
        choices=_DTYPES,
        default="float32",
        help="of held gradients (float32)",
    )
    plan.add_argument(
        "--reduce-dtype",
        type=str.lower,
        choices=_DTYPES,
        default="float32",
        help="in which devices' gradients are summed (float32)",
    )
    plan.add_argument("--offload", action="store_true", help="keep the state in host memory")
    plan.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")

    out = commands.add_parser("export", help="write a checkpoint's weights as safetensors")
    out.set_defaults(run=_export)
    out.add_argument("directory")
    out.add_argument("out", metavar="OUT.safetensors")
    out.add_argument("--step", type=int, metavar="K", help="the default is the newest")
    out.add_argument(
        "--dtype", type=str.lower, choices=_DTYPES, help="the default is the masters' float32"
    )
    return parser


def _check_counts(args: argparse.Namespace) -> None:
    for name in ("nodes", "devices", "model_axis", "microbatches", "tokens", "lora"):
        if (count := getattr(args, name)) is None:
            continue
        given = f"--{name.replace('_', '-')} {count!s:.40}"
        if count < 1:
            raise ValueError(f"{given} is not valid. Pass 1 or more.")
        if count >= 2**31:
            raise ValueError(f"{given} is more than XLA can number. Pass fewer.")
    if args.devices % args.model_axis:
        raise ValueError(
            f"--model-axis {args.model_axis} does not divide --devices {args.devices}. Pass the "
            "number of all devices: a 2x4 mesh is --devices 8 --model-axis 4."
        )


def _check_nodes(args: argparse.Namespace) -> None:
    if args.gbps is not None and not args.nodes:
        raise ValueError("--gbps is the speed of the link between nodes. Pass --nodes too.")
    if args.gbps is not None and not 0 < args.gbps < math.inf:
        raise ValueError(f"--gbps {args.gbps:g} is not valid. Pass a number above 0, as 100.")
    if args.nodes and args.devices % (args.nodes * args.model_axis):
        raise ValueError(
            f"--devices {args.devices} is not a multiple of --nodes {args.nodes} times "
            f"--model-axis {args.model_axis}. Pass the number of devices in all nodes, and a model "
            "axis that divides those of one node."
        )


def _plan(args: argparse.Namespace) -> None:
    if args.devices is None:
        if args.nodes is None:
            raise ValueError("plan needs the devices. Pass --devices, as --devices 8, or --nodes.")
        args.devices = 8 * args.nodes
    _check_counts(args)
    _check_nodes(args)
    if args.model is None and args.memory and args.memory[1:]:
        args.model = args.memory.pop()  # --memory takes several words, as in 80 GiB.
    if args.model is None:
        raise ValueError(
            "plan needs a model: a Hub name, a config.json, safetensors, a checkpoint, or a count."
        )
    spans_nodes = (args.nodes or 1) > 1
    args.memory = args.memory or (["80GB"] if spans_nodes else None)
    memory = None if args.memory is None else units.parse_bytes(" ".join(args.memory))
    model = models.read(args.model, args.devices, _DTYPES.get(args.dtype), bool(args.tokens))
    if model.decoder and args.attention == "cudnn":
        model = model._replace(decoder=dataclasses.replace(model.decoder, has_kernel=True))
    run = Training(
        model=model,
        adapters=models.adapters(model.shapes, args.lora) if args.lora else {},
        specs=models.tensor_parallel(model.shapes, MODEL, args.model_axis)
        if args.model_axis > 1
        else None,
        devices=args.devices,
        model_axis=args.model_axis,
        optimizer=args.optimizer,
        grad_dtype=_DTYPES[args.grad_dtype],
        reduce_dtype=_DTYPES[args.reduce_dtype],
        microbatches=args.microbatches,
        offload=args.offload,
        tokens=args.tokens,
        nodes=args.nodes,
        gbps=args.gbps or 400,
    )
    across = layouts.compared(run, memory) if memory and spans_nodes else None
    run, best = (across and across.best) or (run, None)
    plans = run.plans()
    advice = advise(run, plans, memory, best)
    python = as_python(advice, args.memory and "".join(args.memory).strip())
    shown = compare.as_json if args.json else compare.as_text
    print(shown(run, plans, memory, advice, python, across))


def _export(args: argparse.Namespace) -> None:
    out = location(args.out)
    if out.is_dir() or args.out.endswith(("/", os.sep)):
        raise ValueError(f"{args.out!r} is a folder. Name a file, as {out / 'model.safetensors'}.")
    step, count = export_checkpoint(args.directory, out, args.step, _DTYPES.get(args.dtype))
    print(f"Wrote {count} weights of step {step} to {out}")


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    jax.config.update("jax_platforms", "cpu")  # Leave the accelerators to whoever is training.
    gc.set_threshold(50_000, 20, 100)  # Tracing makes millions of objects that stay alive.
    try:
        args.run(args)
    except (ValueError, OSError, ImportError) as error:
        print("jaxzero:", *str(error).split(), file=sys.stderr)
        return 1
    return 0
