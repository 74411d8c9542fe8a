"""The loop around the examples' steps: progress, checkpoints, signals and the comparison."""

import argparse
import dataclasses
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from corpus import Corpus
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import jaxzero

Step = Callable[[Any, Any, jax.Array], tuple[Any, Any, jax.Array]]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def arguments(description: str, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--text", metavar="FILE", help="the default is Python's own help topics")
    parser.add_argument("--steps", type=positive, default=steps)
    parser.add_argument("--checkpoint-dir", metavar="DIR", help="save here, and resume from here")
    parser.add_argument("--checkpoint-every", type=positive, default=100, metavar="STEPS")
    parser.add_argument("--compare", action="store_true", help="train with replicated optax too")
    parser.add_argument("--plot", default="out/loss.png", metavar="FILE", help="for --compare")
    return parser


def say(text: str) -> None:
    if jax.process_index() == 0:
        encoding = sys.stdout.encoding  # A sample may hold what the terminal cannot show.
        print(text.encode(encoding, "replace").decode(encoding), flush=True)


def _schedule(peak: float, steps: int) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(peak / 20, peak, steps // 20, steps, peak / 10)


def _matrices(params: Any) -> Any:
    return jax.tree.map(lambda x: x.ndim > 1, params)


def adamw(peak: float, steps: int) -> optax.GradientTransformation:
    """Clipping, a warm-up and decay, and weight decay on matrices only."""
    inner = optax.adamw(_schedule(peak, steps), weight_decay=0.1, mask=_matrices)
    return optax.chain(optax.clip_by_global_norm(1.0), inner)


def muon(peak: float, steps: int) -> optax.GradientTransformation:
    """The same with Muon for the matrices, scaled so that Adam's learning rate suits it."""
    inner = optax.contrib.muon(_schedule(peak, steps), weight_decay=0.1, consistent_rms=0.2)
    return optax.chain(optax.clip_by_global_norm(1.0), inner)


def device_bytes(tree: Any) -> int:
    return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree))


@dataclasses.dataclass
class Loop:
    args: argparse.Namespace
    mesh: Mesh
    corpus: Corpus
    rows: int
    masters: Any = None  # Float32 weights to start from, of which the parameters are the cast.

    def on_mesh(self, rows: np.ndarray) -> jax.Array:
        """Each process feeds its own devices' part of a batch."""
        sharding = NamedSharding(self.mesh, P("data"))
        return jax.make_array_from_callback(rows.shape, sharding, lambda index: rows[index])

    def train(self, tx: Any, step: Step, params: Any) -> tuple[Any, Any, list[float]]:
        """Trains with jaxzero, from the newest checkpoint if there is one."""
        folder, losses, saving = self.args.checkpoint_dir, [], None
        try:
            resumes = folder and jaxzero.checkpoint.latest_step(folder) is not None
            restored = jaxzero.checkpoint.restore(folder, tx, params) if resumes else None
        except ValueError as error:  # A URL, or a checkpoint that is damaged or of another model.
            sys.exit(str(error))
        if restored:
            params, state, losses = restored.params, restored.state, restored.extra["losses"]
            say(f"Resumed from step {restored.step}.")
        else:
            state = tx.shard(params, masters=self.masters)

        signals: list[int] = []

        def note(number: int, frame: object) -> None:
            signals.append(number)
            signal.signal(number, signal.SIG_DFL)  # A second one ends the process at once.

        before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
        for params, state in self._steps("jaxzero", step, params, state, losses):  # noqa: B020
            # A signal may reach one process only, and all must stop at the same step.
            stop = int(multihost_utils.process_allgather(max(signals, default=0)).max())
            done = len(losses)
            if folder and (
                stop or done % self.args.checkpoint_every == 0 or done == self.args.steps
            ):
                saving = jaxzero.checkpoint.save(
                    folder, done, tx, params, state, extra={"losses": losses}, background=True
                )
            if saving and (stop or done == self.args.steps):
                saving.wait()
            if stop:
                say(f"Stopped at step {done}" + (f", and saved it in {folder}." if folder else "."))
                sys.exit(128 + stop)
        for number, handler in before.items():
            signal.signal(number, handler)
        return params, state, losses

    def _steps(self, name: str, step: Step, params: Any, state: Any, losses: list[float]) -> Any:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(
            *columns, console=Console(stderr=True), disable=jax.process_index() > 0
        ) as bar:
            task = bar.add_task(name, total=self.args.steps, completed=len(losses))
            while len(losses) < self.args.steps:
                batch = self.on_mesh(self.corpus.batch(len(losses), self.rows))
                params, state, loss = step(params, state, batch)
                losses.append(float(loss))
                bar.update(task, advance=1, description=f"{name}: loss {losses[-1]:.3f}")
                yield params, state

    def plain_state(self, optimizer: optax.GradientTransformation, params: Any) -> Any:
        """Float32 masters and plain optax's state, whole on every device."""

        def init(params: Any) -> Any:
            masters = optax.tree.cast(params, np.float32)
            return masters, optimizer.init(masters)

        return jax.jit(init, out_shardings=NamedSharding(self.mesh, P()))(params)

    def compare(
        self, optimizer: optax.GradientTransformation, loss_fn: Any, params: Any, ours: list[float]
    ) -> Any:
        """Trains with replicated optax, plots both curves, and returns its parameters."""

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

        theirs: list[float] = []
        for result in self._steps(
            "replicated optax",
            step,
            params,
            self.plain_state(optimizer, self.masters or params),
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
