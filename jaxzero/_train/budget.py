"""`memory=`: a step whose compiled peak is within a device's budget.

The search goes by estimates, so its choice is compiled. If that peaks too high, the search runs
again, with smaller tiles or with the excess taken off. The last attempt is the smallest program.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxzero._core.context import is_count, require
from jaxzero._core.group import Group
from jaxzero._core.units import parse_bytes, size
from jaxzero._passes.program import Choice, Program
from jaxzero._plan.model import Traced
from jaxzero._plan.report import Held, Plan
from jaxzero._plan.search import Search

Memory = int | float | str | None
_COMPILATIONS = 4


@dataclasses.dataclass(eq=False)
class Attempt:
    """A step's static argument: the peak to aim for. Tracing fills in what it has found.

    Attributes:
        target: With 0, the smallest program is taken.
        tiles_below: The size of a tile that has proved too large, or 0.
        estimate: The peak of the chosen program.
        live: What is held at that peak.
        choice: How that program was made.
        choices: The same for each of the step's programs, of which that is the fullest.
        fits: Whether that is confirmed, so that a later trace need not search again.
    """

    target: int
    tiles_below: int = 0
    estimate: int = 0
    live: Sequence[Held] = ()
    choice: Choice = Choice()  # noqa: RUF009  It is a tuple.
    choices: dict[str, Choice] = dataclasses.field(default_factory=dict)
    fits: bool = False

    def fit(self, name: str, traced: Traced, lasting: int) -> Program:
        """For the program `name`. `lasting` are the bytes of the parameters and the state."""
        search = Search(traced, self.tiles_below)
        if self.fits:
            return search.trial(self.choices[name]).program
        trial = search.fastest(self.target - lasting) if self.target else search.smallest()
        self.choices[name] = trial.program.choice
        if lasting + trial.peak >= self.estimate:
            self.estimate, self.choice = lasting + trial.peak, trial.program.choice
            self.live = [Held("parameters and state", "", lasting)] * bool(lasting) + trial.live
        return trial.program


class Budget:
    """Remembers, for each kind of arguments, the attempt that fits."""

    def __init__(self, memory: Memory) -> None:
        if isinstance(memory, float) and memory.is_integer():
            memory = int(memory)  # As 80e9.
        wanted = 'a number of bytes, a size such as "80GB", "auto" or None'
        require(isinstance(memory, str) or is_count(memory, 1), "memory", memory, wanted)
        is_size = isinstance(memory, str) and memory != "auto"
        self._nbytes = parse_bytes(str(memory), "memory") if is_size else memory
        self._fitting: dict[Hashable, Attempt] = {}
        self._agreed: set[Hashable] = set()

    def attempt(self, group: Group, jitted: Any, arguments: Sequence[Any], runs: bool) -> Attempt:
        """For `jitted(*arguments, attempt)`. Before it `runs`, the processes agree on one."""
        leaves, treedef = jax.tree.flatten(arguments)
        key: Any = (
            treedef,
            *((x.shape, x.dtype) if hasattr(x, "dtype") else type(x) for x in leaves),
        )
        if key not in self._fitting:
            self._fitting[key] = _first_to_fit(group, self._of(group), jitted, arguments)
        if runs and jax.process_count() > 1 and key not in self._agreed:
            own = self._fitting[key].target, self._fitting[key].tiles_below
            # In halves, since JAX's integers have 32 bits.
            each = multihost_utils.process_allgather(np.array(np.divmod(own, 2**30), np.int32))
            found = [tuple(map(int, high.astype(int) * 2**30 + low)) for high, low in each]
            least = min(found, key=lambda x: (x[0], x[1] or np.inf))
            self._fitting[key] = self._fitting[key] if own == least else Attempt(least[0], least[1])
            self._agreed.add(key)
        return self._fitting[key]

    def confirm(self, group: Group, plan: Plan) -> None:
        """With nothing compiled, only a plan shows a peak in the optimizer's update."""
        if not group.has_devices and plan.peak.total > self._of(group):
            lasting = plan.peak.parameters_and_state
            live = [
                Held("parameters and state", "", lasting),
                Held(f"the phase {plan.peak.phase!r}", "", plan.peak.total - lasting),
            ]
            raise ValueError(_too_small(group, self._of(group), plan.peak.total, live))

    def _of(self, group: Group) -> int:
        if self._nbytes != "auto":
            return int(self._nbytes or 0)
        devices = group.mesh.local_devices if isinstance(group.mesh, jax.sharding.Mesh) else []
        limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in devices]
        if not (limits and all(limits)):
            raise ValueError(
                'memory="auto" needs devices that report their memory, which CPUs and an '
                'AbstractMesh do not. Give a size, as memory="16GB".'
            )
        return min(limits)


def compiler_options(memory: Memory) -> dict[str, Any] | None:
    """XLA's own rematerialization counts the host's arrays too, and would recompute needlessly."""
    return None if memory is None else {"xla_disable_hlo_passes": "rematerialization"}


def _first_to_fit(group: Group, budget: int, jitted: Any, arguments: Sequence[Any]) -> Attempt:
    target, tiles_below = budget, 0
    for left in reversed(range(_COMPILATIONS)):
        traced = jitted.trace(*arguments, attempt := Attempt(target, tiles_below))
        peak = _compiled_peak(traced) if group.has_devices else attempt.estimate
        if peak <= budget:
            attempt.fits = True
            return attempt
        if not target or attempt.estimate > target:  # It is the smallest already.
            break
        excess, is_first = peak - budget, left == _COMPILATIONS - 1
        is_near = is_first and excess < budget / 20
        # After a near miss, smaller tiles may do. Otherwise each attempt leaves a wider margin.
        if not (tiles_below := (is_near and attempt.choice.tile) or 0):
            margin = int(excess * (0.25 if is_near else 1.25 if is_first else 2)) + budget // 500
            target = max(0, attempt.estimate - margin) if left > 1 else 0
    raise ValueError(_too_small(group, budget, peak, attempt.live))


def _compiled_peak(traced: jax.stages.Traced) -> int:
    """JAX keeps the executable, so the step's first call does not compile it again."""
    m: Any = traced.lower().compile().memory_analysis()
    held = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes
    return held + m.temp_size_in_bytes


def _too_small(group: Group, budget: int, least: int, live: Sequence[Held]) -> str:
    largest = sorted(live, key=lambda x: -x.nbytes)[:6]
    rows = (
        f"\n  {size(x.nbytes):>8}  {': '.join(filter(None, (x.kind, x.source)))}" for x in largest
    )
    context = group.context
    settings = {
        "stage=3": not group.stage.shards_params and group.n > 1,
        'group_bucket_size="auto"': context.group_bucket_size != "auto",
        "offload=True": not context.offload,
    }
    remedies = [f"{name} in jaxzero.zero" for name, helps in settings.items() if helps]
    return (
        f"The step does not fit in memory={size(budget)}. The least that would do is {size(least)} "
        f"({least:,} bytes) on a device, where most is taken by:{''.join(rows)}\n"
        f"Raise the budget, or try {', '.join([*remedies, 'more microbatches'])} or more devices."
    )
