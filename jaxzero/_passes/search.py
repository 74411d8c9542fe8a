"""Finds the fastest program whose estimated peak fits a memory budget.

The search runs the passes with one `Choice` after another, and estimates each result's peak and
time. It tries the cheapest options first:

1. Keep the gathered weights for the backward pass, which saves their second all-gather.
2. Change nothing.
3. Recompute activations, and compute the large ones a tile at a time.
4. Also offload activations to the host.

For each tile size it starts with the program that saves no activations. That shows how much room
is left, and `recompute` may then save that many bytes. Tile sizes are powers of two, so that a
larger budget tries the same programs as a smaller one, and more.

Across nodes, all that is done for each of the things that a node may keep: the weights that it has
fetched, and its sums of the gradients. They take room from the activations, and spare the slow
link.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxzero._comm.backends import backend_of
from jaxzero._comm.routes import routed_nodes
from jaxzero._ir.analysis import every_op
from jaxzero._ir.trace import with_calls_inlined
from jaxzero._passes import run_passes
from jaxzero._passes.costs import Costs
from jaxzero._passes.memory.peak import Held, in_model
from jaxzero._passes.program import Choice, Program
from jaxzero._passes.timing import time_of
from jaxzero._passes.traced import Traced

_ROUNDS = 3  # The most times that `Choice.saved` is corrected by the resulting estimate.
_NEGLIGIBLE = 0.01  # A gain of this fraction of the time or the memory is not worth another trial.
# In a program of more operations, such as one with its layers in a list, a trial takes seconds. Its
# layers are also saved one by one, so its time changes smoothly, and a few trials come close.
_MOST_FOR_A_FULL_SEARCH = 1000


class Trial(NamedTuple):
    """The estimates for the program that a `choice` gives.

    Attributes:
        peak: Its peak, without the parameters and the state.
        time: Its time, in the unit of `Costs`.
        saved, repeated: As in `Program`.
        live: What is live at its peak.
    """

    choice: Choice
    peak: int
    time: float
    saved: int
    repeated: float
    live: list[Held]


class Estimate(NamedTuple):
    """The trial that a search has chosen, and all that it has `tried`.

    `resident` is the bytes of the parameters and the state.
    """

    chosen: Trial
    tried: Mapping[Choice, Trial]
    resident: int

    @property
    def peak(self) -> int:
        return self.resident + self.chosen.peak


@dataclasses.dataclass(frozen=True)
class Goal:
    """What the search aims for. It is a static argument of a jitted step.

    Attributes:
        peak: The most bytes that a device may hold. With 0, the smallest program is taken.
        tiles_below: If tiles of this many bytes have proved too large, only smaller ones are tried.
        as_written: Whether to skip the search, and take the program that no budget would give.
        keeps_nothing: Whether to skip the search, and take a program that saves no activations.
        tried: The trials of earlier searches for the same step, by the name of each program. They
            only save time, so `jit` does not compare them, and does not trace again for them.
    """

    peak: int
    tiles_below: int = 0
    as_written: bool = False
    keeps_nothing: bool = False
    tried: Mapping[str, Mapping[Choice, Trial]] = dataclasses.field(
        default_factory=dict, compare=False
    )


def search(traced: Traced, name: str, goal: Goal, resident: int) -> tuple[Program, Estimate]:
    """Runs the passes on `traced` so that it meets `goal`, or comes as close as it can.

    `name` is the program's key in `goal.tried`. `resident` is the bytes of the parameters and the
    state, which count towards the peak.
    """
    if goal.as_written:
        program = run_passes(traced.program)
        inlined = program._replace(block=with_calls_inlined(program.block))
        return program, Estimate(_estimated(traced._replace(program=inlined)), {}, resident)
    programs = Search(traced, goal.tiles_below, goal.tried.get(name, {}))
    room = goal.peak - resident
    if goal.keeps_nothing:
        trial = programs.keeping_nothing(max(room, goal.peak // 8))
    else:
        trial = programs.fastest(room) if goal.peak else programs.smallest()
    return programs.program(trial.choice), Estimate(trial, programs.tried, resident)


class Search:
    """Tries choices on `traced`, a program that has not been through the passes yet.

    `tiles_below` and `tried` are as in a `Goal`. In the methods, `room` is the bytes that the
    budget leaves after the parameters and the state.
    """

    def __init__(self, traced: Traced, tiles_below: int, tried: Mapping[Choice, Trial]) -> None:
        self._tiles_below = tiles_below
        self.tried, self._programs = dict(tried), dict[Choice, Program]()
        program = traced.program._replace(block=with_calls_inlined(traced.program.block))
        self._traced, self._program, costs = traced, program, Costs(program)
        values = (x for op in every_op(program.block) if not op.blocks for x in op.outputs)
        sizes = (costs.nbytes(x) for x in values if not costs.is_like_a_weight(x))
        self._largest = max(sizes, default=0)
        self._is_brief = sum(1 for _ in every_op(program.block)) > _MOST_FOR_A_FULL_SEARCH
        self._can_offload = backend_of(program.group).has_own_memory and bool(traced.needed)

    def fastest(self, room: int) -> Trial:
        """Returns the fastest program that fits in `room`, or that comes about the closest."""
        found = list[Trial]()
        for base in self._kept_by_nodes():
            # Saving memory only adds to the time of a program that saves none.
            if not found or self.trial(base).time < (1 - _NEGLIGIBLE) * min(map(_time, found)):
                found += filter(None, [self._fitting(room, base)])
        return min(found or self._lowest(), key=_time)

    def _kept_by_nodes(self) -> list[Choice]:
        """The choices of what a node keeps, with the one that sends least first."""
        program, group = self._program, self._program.group
        spans_nodes = routed_nodes(group, group.axes).count > 1
        has_reuse = program.microbatches > 1 or bool(self._traced.needed)
        weights = spans_nodes and has_reuse and any(x.splits for x in program.block.arguments)
        sums = spans_nodes and program.microbatches > 1 and bool(program.reduced)
        pairs = itertools.product(*([True] * can + [False] for can in (sums, weights)))
        return [Choice(keeps_node_sums=a, keeps_node_weights=b) for a, b in pairs]

    def _fitting(self, room: int, base: Choice) -> Trial | None:
        if not self._tiles_below and (plain := self.trial(base)).peak <= room:
            has_shards = any(x.splits for x in self._program.block.arguments)
            keeping = self.trial(
                base._replace(keeps_weights=has_shards and bool(self._traced.needed))
            )
            return keeping if keeping.peak <= room else plain
        # The host's link is slower than a node's, so offload makes no room for what nodes keep.
        for offloads in [False] + [True] * (self._can_offload and base == Choice()):
            if room > 0 and (found := self._over_tiles(room, base._replace(offloads=offloads))):
                return found
        return None

    def smallest(self) -> Trial:
        """Returns the program with the lowest peak, and of several that with the smallest tiles."""
        return self._lowest()[-1]

    def _lowest(self) -> list[Trial]:
        """Returns the programs whose peak is about the lowest, with the largest tiles first.

        They save no activations, and the tiles shrink until they are a negligible part of the peak.
        """
        tile = _power_of_two(self._tiles_below or self._largest)
        trials = [self._bare(tile // 2 or 1 if self._tiles_below else None, self._can_offload)]
        while tile > max(1, min(*(x.peak >> 7 for x in trials), self._largest >> 3)):
            tile = max(1, tile >> 3)
            trials.append(self._bare(tile, self._can_offload))
        return [x for x in trials if x.peak <= (1 + _NEGLIGIBLE) * min(x.peak for x in trials)]

    def keeping_nothing(self, room: int) -> Trial:
        """Returns a nearly smallest program in one trial. If it fits, `fastest` finds a fit too."""
        tile = _power_of_two(room >> 6)
        return self._bare(tile if tile < self._largest else None, self._can_offload)

    def _over_tiles(self, room: int, base: Choice) -> Trial | None:
        """Returns the fastest program that fits at any tile size. Large tiles are tried first.

        Smaller tiles leave more room for saved activations, until their overhead outweighs that.
        """
        sizes = (_power_of_two(room) >> halvings for halvings in range(1, 9))
        tiles = [size for size in sizes if 0 < size < (self._tiles_below or self._largest)]
        best, misses, least = None, 0, math.inf
        for tile in tiles if self._tiles_below else [None, *tiles]:
            bare = self.trial(base._replace(saved=0, tile=tile))
            if best and bare.time - bare.repeated > (1 - _NEGLIGIBLE) * best.time:
                break  # Even with nothing recomputed, these tiles would be too slow.
            if bare.peak <= room:
                fitting = (x for x in self._filling(room, bare) if x.peak <= room)
                trial = min([bare, *fitting], key=_time)
                best, misses = (
                    (best, misses + 1) if best and best.time <= trial.time else (trial, 0)
                )
            if misses == 3 or (misses == 2 and bare.peak >= least) or bare.peak > 4 * least:
                break
            is_filled = best and best.choice.saved
            if self._is_brief and is_filled and (misses or bare.peak - bare.saved <= room / 2):
                break
            least = min(least, bare.peak)
        return best

    def _filling(self, room: int, bare: Trial) -> Iterator[Trial]:
        """Yields trials that fill the room that `bare` leaves with saved activations."""
        best, trial, asked = bare, bare, -room
        if not (bare.choice.offloads or bare.repeated > _NEGLIGIBLE * bare.time):
            return
        for _ in range(_ROUNDS):
            last, saved = trial, max(0, trial.saved + room - trial.peak)
            # The last trial fits, and this one would ask for hardly more than it did.
            if trial.peak <= room and saved < asked + room // 24:
                break
            yield (trial := self.trial(bare.choice._replace(saved=(asked := saved))))
            best = trial if trial.peak <= room else best
            if self._is_brief and best is trial:
                return
            if trial.saved == last.saved:
                break
        # A scan saves an array for all its layers or for none, and so may leave much room unused.
        # One more may cost less than its size: its recomputed copy goes away, or it may be freed
        # before the peak. So the last trial asks for a little more than there is.
        if bare.choice.offloads or room - best.peak > room // 24:
            more = room // (6 if bare.choice.offloads else 24)
            yield self.trial(bare.choice._replace(saved=best.saved + room - best.peak + more))

    def _bare(self, tile: int | None, offloads: bool) -> Trial:
        return self.trial(Choice(False, 0, tile, offloads))

    def trial(self, choice: Choice) -> Trial:
        if choice not in self.tried:
            self.tried[choice] = _estimated(self._traced._replace(program=self.program(choice)))
        return self.tried[choice]

    def program(self, choice: Choice) -> Program:
        if choice not in self._programs:
            copy = self._program.with_ops(self._program.block.ops)
            self._programs[choice] = run_passes(copy._replace(choice=choice))
        return self._programs[choice]


def _estimated(traced: Traced) -> Trial:
    program, (peak, live) = traced.program, in_model(traced)
    return Trial(
        program.choice, peak.total, time_of(program), program.saved, program.repeated, live
    )


def _time(trial: Trial) -> float:
    return trial.time


def _power_of_two(most: int) -> int:
    return 1 << max(0, most.bit_length() - 1)
