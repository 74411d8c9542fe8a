"""A dozen models under a memory budget, beside their rewrites by hand, run on 2 CPU devices.

Both run under jaxzero at stage 3, so only the activations differ. The plain model gets 1.1 times
the rewrite's peak as its budget, and must reach the same weights as it does with no budget.
"""

import argparse
import functools
import itertools
import statistics
import sys
import time
from typing import Any

import jax
import numpy as np
import optax

import jaxzero
from benchmarks.tables import markdown
from benchmarks.workloads.compiled import memory_of
from benchmarks.workloads.models import BY_HAND, MODELS, PLAIN, Model, Style

DEVICES, STEPS, BUDGETS = 2, 21, 10


class Run:
    """A step after its first call, with the seconds of that call and the weights that it gave."""

    def __init__(self, model: Model, style: Style, memory: int | None = None) -> None:
        mesh = jax.sharding.Mesh(jax.devices(), ("data",))
        tx = jaxzero.zero(optax.sgd(0.1), "data", mesh=mesh, stage=3, group_bucket_size="auto")
        params = tx.shard_params(model.params())
        self._held, self._data = (
            (params, tx.init(params)),
            (model.batch(DEVICES), jax.random.key(0)),
        )
        self._step = jaxzero.train_step(functools.partial(model.loss, style), tx, memory=memory)
        self.first_call = self.seconds()
        self.weights = jax.device_get(tx.gather(self._held[0]))
        compiled = self._step.lower(*self._held, *self._data).compile()
        self.peak = memory_of(compiled)["peak_bytes"]

    def estimate(self) -> float:
        """The time by which the budget's search has chosen this program."""
        reports = self._step.trace(*self._held, *self._data).out_info[1]
        return sum(report.estimate.chosen.time for report in reports)

    def seconds(self) -> float:
        started = time.perf_counter()
        self._held = jax.block_until_ready(self._step(*self._held, *self._data))[:2]
        return time.perf_counter() - started


def medians(runs: list[Run]) -> list[float]:
    """Each run's median seconds. The runs take turns, so that all meet the same machine."""
    rounds = [[run.seconds() for run in runs] for _ in range(STEPS)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def within(model: Model, memory: int, plain: Run) -> Run:
    run = Run(model, PLAIN, memory)
    moved: Any = jax.tree.map(lambda a, b: np.abs(a - b).max(), plain.weights, model.params())
    gaps = jax.tree.map(lambda a, b: np.abs(a - b).max(), plain.weights, run.weights)
    if max(jax.tree.leaves(gaps)) > 1e-3 * max(jax.tree.leaves(moved)) or run.peak > memory:
        sys.exit(f"With a budget of {memory:,} bytes, the step is wrong or too large.")
    return run


def worst_cliff(times: list[float]) -> str:
    """The largest ratio of a budget's time to that of any smaller budget."""
    pairs = zip(itertools.accumulate(times, min), times[1:], strict=False)
    return f"{max(later / best for best, later in pairs):.2f}x"


def compare(model: Model, sweeps: bool) -> list[str]:
    plain, rewrite = Run(model, PLAIN), Run(model, BY_HAND)
    cells, least = [f"{x.peak / 1e6:.1f}" for x in (plain, rewrite)], int(1.1 * rewrite.peak)
    ours = within(model, least, plain)
    theirs, own = medians([rewrite, ours])
    cells += [f"{ours.peak / 1e6:.1f}", f"{1e3 * theirs:.0f} / {1e3 * own:.0f}"]
    cells += [f"{theirs / own:.2f}x", f"{ours.first_call / plain.first_call:.1f}x"]
    if sweeps:
        budgets = np.geomspace(least, plain.peak, BUDGETS)[1:]
        runs = [ours, *(within(model, int(x) + 1, plain) for x in budgets)]
        cells += map(worst_cliff, ([run.estimate() for run in runs], medians(runs)))
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS), metavar="MODEL")
    parser.add_argument("--sweep", action="store_true", help=f"try {BUDGETS} budgets, for cliffs")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", DEVICES)
    peaks = ["Peak, MB: plain", "rewrite", "budget"]
    rows = [["", *peaks, "ms: rewrite / budget", "Speed", "First call, against no budget"]]
    rows[0] += ["Worst cliff: estimated", "measured"] * args.sweep
    for name in args.only:
        rows.append([name, *compare(MODELS[name], args.sweep)])
        print(rows[-1], file=sys.stderr)
    print(f"### models, JAX {jax.__version__}\n\n{markdown(rows)}")


if __name__ == "__main__":
    main()
