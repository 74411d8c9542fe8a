"""The loop around the examples' steps: progress, checkpoints, signals and the comparison."""

import argparse
import contextlib
import dataclasses
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np
import optax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import jaxzero

Step = Callable[[Any, Any, Any], tuple[Any, Any, jax.Array]]
Mask = Callable[[Any], Any]


class Data(Protocol):
    def batch(self, step: int, rows: int) -> Any: ...


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def rate(text: str) -> float:
    if not 0 < float(text) < np.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def local_folder(text: str) -> Path:
    if "://" in text:  # `Path` would make a local folder of it.
        raise argparse.ArgumentTypeError(f"{text!r} is a URL. Give a local folder")
    return Path(text).expanduser()


def arguments(description: str, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--steps", type=positive, default=steps)
    parser.add_argument("--checkpoint-dir", metavar="DIR", help="save here, and resume from here")
    parser.add_argument("--checkpoint-every", type=positive, default=100, metavar="STEPS")
    parser.add_argument(
        "--internode-dtype",
        choices=["bfloat16", "int8", "int4"],
        help="round the gradients to this between nodes",
    )
    parser.add_argument(
        "--devices-per-node", type=positive, metavar="N", help="by default read from the devices"
    )
    return parser


def nodes(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the settings of `jaxzero.zero` that the flags about nodes give."""
    return {"internode_dtype": args.internode_dtype, "devices_per_node": args.devices_per_node}


def text_arguments(description: str, steps: int) -> argparse.ArgumentParser:
    parser = arguments(description, steps)
    parser.add_argument("--text", metavar="FILE", help="UTF-8; by default Python's help topics")
    parser.add_argument("--compare", action="store_true", help="train with replicated optax too")
    parser.add_argument("--plot", default="out/loss.png", metavar="FILE", help="for --compare")
    return parser


@contextlib.contextmanager
def errors_as_messages(remedy: str = "") -> Iterator[None]:
    """Exits with only the message if a file is missing, damaged or of another model."""
    try:
        yield
    except (ValueError, OSError) as error:
        sys.exit(f"{error}\n{remedy}".rstrip())


def say(text: str) -> None:
    if jax.process_index() == 0:
        # A sample may hold what the terminal cannot show. A progress bar hides the encoding.
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), flush=True)


def _schedule(peak: float, steps: int) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(peak / 20, peak, steps // 20, steps, peak / 10)


def _matrices(params: Any) -> Any:
    return jax.tree.map(lambda x: x.ndim > 1, params)


def adamw(peak: float, steps: int, matrices: Mask = _matrices) -> optax.GradientTransformation:
    """Returns AdamW with clipping, a warm-up, a cosine decay, and weight decay on matrices only."""
    inner = optax.adamw(_schedule(peak, steps), weight_decay=0.1, mask=matrices)
    return optax.chain(optax.clip_by_global_norm(1.0), inner)


def muon(peak: float, steps: int, matrices: Mask = _matrices) -> optax.GradientTransformation:
    """Is `adamw` with Muon for the matrices, scaled so that Adam's learning rate suits it."""
    last_two = optax.contrib.MuonDimensionNumbers(-2, -1)  # Any axis before them is a stack.
    inner = optax.contrib.muon(
        _schedule(peak, steps),
        weight_decay=0.1,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(
            lambda is_matrix: last_two if is_matrix else None, matrices(params)
        ),
    )
    return optax.chain(optax.clip_by_global_norm(1.0), inner)


OPTIMIZERS = {"adamw": adamw, "muon": muon}


def with_loss(train_step: Callable[..., Any]) -> Step:
    """Wraps a `jaxzero.train_step` to return the loss in place of all its metrics."""

    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any, jax.Array]:
        params, state, metrics = train_step(params, state, batch)
        return params, state, metrics.loss

    return step


def device_bytes(tree: Any) -> int:
    return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree))


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM are only noted in this list, so that the step can be saved first."""
    signals: list[int] = []

    def note(number: int, frame: object) -> None:
        signals.append(number)
        signal.signal(number, signal.SIG_DFL)  # A second one ends the process at once.

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def restore(folder: str | None, tx: Any, template: Any) -> jaxzero.checkpoint.Restored | None:
    """Restores the newest checkpoint, if there is one."""
    with errors_as_messages("To start a new run, give another --checkpoint-dir."):
        if not folder or jaxzero.checkpoint.latest_step(folder) is None:
            return None
        return jaxzero.checkpoint.restore(folder, tx, template)


@dataclasses.dataclass
class Loop:
    args: argparse.Namespace
    mesh: Mesh
    data: Data
    rows: int
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # A resume must keep them.
    losses: list[float] = dataclasses.field(default_factory=list)  # One for each step so far.
    # Given a step's batch and its seconds, it returns figures to show beside the loss.
    meter: Callable[[Any, float], list[str]] = lambda batch, seconds: []
    spec: P = dataclasses.field(default_factory=lambda: P("data"))  # Of each array of a batch.

    def on_mesh(self, batch: Any) -> Any:
        """Each process feeds its own devices' part of a batch."""
        sharding = NamedSharding(self.mesh, self.spec)
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, lambda index: x[index]), batch
        )

    def resume(self, tx: Any, template: Any) -> tuple[Any, Any] | None:
        """Returns the parameters and state of the newest checkpoint, if there is one."""
        restored = restore(self.args.checkpoint_dir, tx, template)
        return restored and self.continue_from(restored)

    def continue_from(self, restored: jaxzero.checkpoint.Restored) -> tuple[Any, Any]:
        """Returns a checkpoint's parameters and state, or exits if its settings differ."""
        folder = self.args.checkpoint_dir
        for name, then in restored.extra.get("settings", {}).items():
            if (now := self.settings.get(name)) != then:
                sys.exit(
                    f"The run in {folder} has {name}={then}, and this one has {name}={now}. "
                    "Resume it as it was, or start again with another --checkpoint-dir."
                )
        self.losses = restored.extra["losses"]
        say(f"Resumed from step {restored.step}.")
        return restored.params, restored.state

    def train(
        self,
        tx: Any,
        step: Step,
        params: Any,
        state: Any,
        evaluate: Callable[[Any], None] = lambda params: None,
    ) -> tuple[Any, Any]:
        """Takes the steps that remain. It saves and evaluates at intervals, and at the end."""
        folder, losses, saving, stop = self.args.checkpoint_dir, self.losses, None, 0
        extra = {"losses": losses, "settings": self.settings}
        steps = self._steps("jaxzero", step, params, state, losses)

        def finish() -> None:  # It also runs if `evaluate` exits while a save is under way.
            steps.close()
            if saving:
                with errors_as_messages():
                    saving.wait()

        with _deferred_signals() as signals, contextlib.ExitStack() as stack:
            stack.callback(finish)
            for params, state in steps:
                # A signal may reach one process only, and all must stop at the same step.
                stop = int(multihost_utils.process_allgather(max(signals, default=0)).max())
                done = len(losses)
                due = done % self.args.checkpoint_every == 0 or done == self.args.steps
                if folder and (stop or due):
                    with errors_as_messages():
                        saving = jaxzero.checkpoint.save(
                            folder, done, tx, params, state, extra=extra, background=True
                        )
                if due and not stop:
                    evaluate(params)
                if stop:
                    break
        if stop:
            saved = f", and saved it in {folder}" if folder else ""
            say(f"Stopped at step {len(losses)}{saved}.")
            sys.exit(128 + stop)
        return params, state

    def _steps(self, name: str, step: Step, params: Any, state: Any, losses: list[float]) -> Any:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(
            *columns,
            console=Console(stderr=True),
            redirect_stdout=sys.stdout.isatty(),  # What is piped stays in the pipe.
            disable=jax.process_index() > 0,
        ) as bar:
            task = bar.add_task(name, total=self.args.steps, completed=len(losses))
            every = -(-self.args.steps // 20)
            while len(losses) < self.args.steps:
                start, batch = time.perf_counter(), self.data.batch(len(losses), self.rows)
                params, state, loss = step(params, state, self.on_mesh(batch))
                losses.append(float(loss))
                figures = "".join(f", {x}" for x in self.meter(batch, time.perf_counter() - start))
                done, shown = len(losses), f"{name}: loss {losses[-1]:.3f}"
                bar.update(task, advance=1, description=shown)
                # The bar has no room for figures, and in a log it appears only at the end.
                if (figures or not bar.console.is_terminal) and done % every == 0:
                    say(f"{shown} at step {done}/{self.args.steps}{figures}")
                yield params, state

    def plain_state(self, optimizer: optax.GradientTransformation, params: Any) -> Any:
        """Returns float32 masters and plain optax's state, replicated on every device."""

        def init(params: Any) -> Any:
            masters = optax.tree.cast(params, np.float32)
            return masters, optimizer.init(masters)

        return jax.jit(init, out_shardings=NamedSharding(self.mesh, P()))(params)

    def compare(
        self,
        optimizer: optax.GradientTransformation,
        loss_fn: Any,
        params: Any,
        masters: Any = None,
    ) -> Any:
        """Trains with replicated optax, plots both curves, and returns its parameters.

        `masters` are float32 weights to start from, of which `params` are the cast.
        """

        @jax.jit(donate_argnums=1)
        @jax.shard_map(
            mesh=self.mesh, in_specs=(P(), P(), P("data")), out_specs=P(), check_vma=False
        )
        def step(params: Any, state: Any, batch: jax.Array) -> Any:
            loss, grads = jax.value_and_grad(loss_fn)(params, batch)
            loss, grads = jax.lax.pmean((loss, optax.tree.cast(grads, np.float32)), "data")
            updates, inner = optimizer.update(grads, state[1], state[0])
            masters = optax.apply_updates(state[0], updates)
            return optax.tree.cast_like(masters, params), (masters, inner), loss

        ours, theirs = self.losses, []
        for result in self._steps(
            "replicated optax",
            step,
            params,
            self.plain_state(optimizer, masters or params),
            theirs,
        ):
            params = result[0]
        gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=False))
        say(f"The two training curves differ by at most {gap:.4f}. They are in {self.args.plot}.")
        if jax.process_index() == 0:
            plot({"replicated optax": theirs, "jaxzero": ours}, Path(self.args.plot).expanduser())
        return params


def plot(curves: dict[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (name, losses), width in zip(curves.items(), (3, 1), strict=True):
        axes.plot(range(1, len(losses) + 1), losses, label=name, linewidth=width)
    axes.set(xlabel="step", ylabel="training loss")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
