"""Chooses what to keep for the backward pass, so that it takes the least time within a byte limit.

The choice is a small integer program. A value is *available* if it is kept, is offloaded, or comes
from an operation that is repeated.

    minimize    the time of the repeated operations, and of writing and reading what is kept
    such that   whatever the backward pass reads is available,
                so are the operands of every repeated operation,
                and the kept values fit within the limit

Offloading is priced so high that it is a last resort, and exceeding the limit is priced higher.
"""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxzero._ir.analysis import is_pure
from jaxzero._ir.graph import Op, Value
from jaxzero._ir.rewrite import makers, take_needed
from jaxzero._passes.costs import Costs
from jaxzero._passes.program import Choice

# The solver stops by these two limits, since a time limit would let processes choose differently.
_SOLVER = {"mip_rel_gap": 0.01, "node_limit": 200}
_MOST_VARIABLES = 800  # A scanned transformer has fewer, and a list of its layers has more.


@dataclasses.dataclass
class Problem:
    """The forward pass as the solver sees it, with the bodies of its scans included.

    Attributes:
        counts: How many instances of each value there are: one, or in a scan one for each layer.
        repeatable: The operation that makes each value, if that operation may run again.
        slices: Maps each slice that a scan reads to its stack, which is what has to be available.
    """

    costs: Costs
    counts: dict[Value, int] = dataclasses.field(default_factory=dict)
    repeatable: dict[Value, Op] = dataclasses.field(default_factory=dict)
    slices: dict[Value, Value] = dataclasses.field(default_factory=dict)

    def add(
        self,
        ops: Sequence[Op],
        count: int,
        once: Collection[Op] = (),
        carried: Iterable[Value] = (),
    ) -> None:
        """Adds `ops`, which run `count` times, and the carries `carried` of the scan around them.

        The operations in `once` may not be repeated.
        """
        self.counts |= dict.fromkeys([*carried, *makers(ops)], count)
        pure = (op for op in ops if is_pure(op))
        arrays = (
            op for op in pure if all(isinstance(x.aval, jax.core.ShapedArray) for x in op.outputs)
        )
        self.repeatable |= makers(op for op in arrays if op not in once)


class Decision(NamedTuple):
    """What to repeat and to offload, the bytes that stay on a device, and the time of repeating."""

    repeated: set[Op]
    offloaded: set[Value]
    nbytes: int
    time: float


def decide(problem: Problem, read: Sequence[Value], choice: Choice) -> Decision:
    """Solves the integer program. `read` holds the values that the backward pass needs."""
    costs, counts = problem.costs, problem.counts

    def made(values: Iterable[Value]) -> list[Value]:
        return [x for x in dict.fromkeys(problem.slices.get(x, x) for x in values) if x in counts]

    ops = take_needed(made([*read, *problem.slices.values()]), dict(problem.repeatable))
    needs = [(None, x) for x in made(read)] + [
        (op, x) for op in ops for x in made(op.inputs + op.captures)
    ]
    values = list(dict.fromkeys(x for _, x in needs))
    if not values:
        return Decision(set(), set(), 0, 0)
    nbytes = np.array([counts[x] * costs.nbytes(x) for x in values], float)
    times = np.array([counts[op.outputs[0]] * costs.time(op) for op in ops])

    # The variables say, in this order, whether each operation is repeated, whether each value is
    # kept, whether each value is offloaded, and by how much the kept values exceed the limit.
    first, at = len(ops), {x: i for i, x in enumerate([*ops, *values])}
    rows: dict[tuple[int, int], float] = {}
    for row, (op, x) in enumerate(needs):
        rows[row, at[x]] = rows[row, at[x] + len(values)] = 1
        if x in problem.repeatable:
            rows[row, at[problem.repeatable[x]]] = 1
        if op:
            rows[row, at[op]] = -1
    unit = max(choice.saved or 0, nbytes.sum() / 1000, 1)
    for i, size in enumerate(nbytes):
        rows[len(needs), first + i] = -size / unit
    rows[len(needs), first + 2 * len(values)] = 1
    least = [*(op is None for op, _ in needs), -(choice.saved or 0) / unit]

    # Keeping a value in a scan costs a write to its stack and a read. Outside a loop it costs only
    # the read, since a matmul's result is written anyway.
    traffic = nbytes * [2 if counts[x] > 1 else 1 for x in values]
    total = times.sum() + 1
    resort = 100 * total / unit
    prices = np.concatenate([times, traffic, resort * nbytes + traffic, [4 * resort * unit]])
    may_offload = [choice.offloads and costs.nbytes(x) > 1024 for x in values]
    solution = _solved(prices / total, rows, least, [*[1] * len(at), *may_offload, np.inf])
    if solution is None:  # The solver has given up, so everything is kept.
        return Decision(set(), set(), int(nbytes.sum()), 0)
    chosen = solution > 0.5
    offloaded = {x for x in values if chosen[at[x] + len(values)]}
    kept, time = nbytes[chosen[first : len(at)]].sum(), times[chosen[:first]].sum()
    return Decision({op for op in ops if chosen[at[op]]}, offloaded, int(kept), float(time))


def _solved(
    prices: np.ndarray,
    rows: dict[tuple[int, int], float],
    least: Sequence[float],
    most: Sequence[float],
) -> np.ndarray | None:
    """Minimizes `prices @ x`, with `rows @ x >= least` and `0 <= x <= most`.

    Every variable but the last is an integer. A large program is first solved in fractions. Only
    the limit on bytes makes any variable a fraction, so few are, and only those are searched.
    """
    import scipy.optimize  # Slow to import, and only a tight budget needs it.
    import scipy.sparse

    matrix = scipy.sparse.csr_array((list(rows.values()), tuple(np.transpose(list(rows)))))
    constraints = scipy.optimize.LinearConstraint(matrix, least)
    is_integer, bounds = (
        np.arange(len(prices)) < len(prices) - 1,
        (np.zeros(len(most)), np.array(most, float)),
    )
    if len(prices) > _MOST_VARIABLES:
        x = scipy.optimize.milp(prices, constraints=constraints, bounds=bounds).x
        is_settled = is_integer & (abs(x - x.round()) < 1e-6)
        bounds = np.where(is_settled, x.round(), 0), np.where(is_settled, x.round(), most)
    return scipy.optimize.milp(
        prices, constraints=constraints, integrality=is_integer, bounds=bounds, options={**_SOLVER}
    ).x
