"""From a loss to a program for shards. Steps, their plans and `tx.value_and_grad` all come here."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxzero._core.dtypes import widest_float
from jaxzero._core.group import Group
from jaxzero._core.sharding import Sharding
from jaxzero._core.types import DType, Leaves, PyTree, Shape
from jaxzero._ir.graph import Op
from jaxzero._model.program import ModelProgram, for_a_budget, gradients
from jaxzero._optimizer.fusion import Fusion
from jaxzero._passes import run_passes
from jaxzero._passes.program import Program
from jaxzero._plan.model import MAIN, Traced, with_flops
from jaxzero._train.budget import Attempt


class Wanted(NamedTuple):
    """The gradients to compute.

    Attributes:
        shardings: That of each parameter's master.
        needed: The positions of the parameters that need a gradient. An evaluation has none.
        fusion: The groups in which gradients are returned.
        parameters: How many weights an optimizer holds.
        attempt: With a budget, the peak to aim for.
        lasting: The bytes of the parameters and the state, which count towards that peak.
        built: For a plan, each program is added to this under its name.
    """

    shardings: Sequence[Sharding]
    needed: Sequence[int] = ()
    fusion: Fusion = Fusion()
    parameters: int = 0
    attempt: Attempt | None = None
    lasting: int = 0
    built: dict[str, Traced] | None = None


class Built(NamedTuple):
    """A `model` with its `program` after the passes. `model.run(program, ...)` lowers that.

    Attributes:
        early: The positions of the gradients that the program reduces itself, as it makes them.
        late: Those of the others, in the order in which they are made. `model.reduce` takes them.
        totals: With microbatches, the dtype in which each early gradient is added up.
    """

    model: ModelProgram
    program: Program
    early: list[int]
    late: list[int]
    totals: dict[int, DType]


def build(
    group: Group,
    wanted: Wanted,
    weights: Sequence[Any],
    names: Sequence[str],
    loss: Callable[[list[Any], PyTree], tuple[Any, PyTree]],
    own: PyTree = (),
    *,
    microbatches: int = 1,
    closes_over_local: bool = False,
    rows: Mapping[Shape, int] | None = None,
    deferred: Collection[int] = (),
    statistics: Sequence[Op] = (),
    name: str = MAIN,
) -> Built:
    """The program that gives the `wanted` gradients of `loss`, and whatever else that returns.

    Args:
        wanted: Its shardings go on to those of any weights that are not parameters.
        weights: The parameters, and then the `Shard`s among the inputs.
        names: Theirs.
        loss: From the weights as plain arrays and `own`, to a scalar and any other results.
        own, closes_over_local, rows, deferred: As for `ModelProgram`.
        microbatches: How often the program will run in a step.
        statistics: For a plan, the operations across rows that see only a microbatch's.
        name: Tells it from the step's other programs.
    """

    def differentiated(arrays: list[Any], own: PyTree) -> tuple[Leaves, PyTree]:
        def of_needed(at: Leaves) -> tuple[Any, PyTree]:
            return loss([at.get(i, x) for i, x in enumerate(arrays)], own)

        fn = for_a_budget(of_needed) if wanted.attempt else of_needed
        if not wanted.needed:
            return {}, fn({})[1]
        return gradients(fn, {i: arrays[i] for i in wanted.needed})

    # A fused group is reduced as one leaf, after the backward pass. So is all at stage 1.
    fused = wanted.fusion.members_among(dict.fromkeys(wanted.needed))
    shardable = [i for i in wanted.needed if wanted.shardings[i].zero and i not in fused]
    early = shardable if group.stage.shards_grads else []
    totals = {i: _total_dtype(weights[i]) for i in early if microbatches > 1}

    # Trace the loss, with its own passes if there is a budget, and differentiate it.
    arguments = group, differentiated, weights, wanted.shardings, names, own, early
    model = ModelProgram(*arguments, closes_over_local, rows, deferred, totals)
    traced = Traced(model.traced, wanted.parameters, wanted.needed, microbatches, statistics)
    traced = traced if wanted.built is None else with_flops(traced)

    # Run the passes: once, or for each choice that the budget's search tries.
    if wanted.attempt:
        program = wanted.attempt.fit(name, traced, wanted.lasting)
    else:
        program = run_passes(traced.program)
    if wanted.built is not None:
        wanted.built[name] = traced._replace(program=program)
    late = model.order_of_arrival([i for i in wanted.needed if i not in early])
    return Built(model, program, early, late, totals)


def _total_dtype(weight: Any) -> DType:
    return weight.dtype if weight.dtype.kind == "c" else jnp.dtype(widest_float([weight]))
