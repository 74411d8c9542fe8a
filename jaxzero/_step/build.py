"""Turns a loss into a program that computes its gradients on shards.

`train_step`, `eval_step`, `tx.value_and_grad`, `tx.gather_on_use` and every plan call `build`.
It takes five steps, and this file has them in order:

1. Trace the loss on plain arrays, so that it never sees a shard.
2. Run the loss's passes, which must come before differentiation. Only a memory budget or a split
   sequence has any.
3. Differentiate. The result is one graph of the forward and the backward pass.
4. Run the passes, which add the all-gathers and reduce-scatters to that graph.
5. Lower the graph back to JAX. `Built.run` does that, where the program is to run.

The first three are `differentiate`. They run the user's code, and so may fail for the user's
reasons. A caller that has to find out whether they do can take them first, and pass the graph on.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxzero._comm import operations
from jaxzero._comm.backends import carried_fraction
from jaxzero._comm.fusion import Fusion
from jaxzero._comm.routes import by_node
from jaxzero._ir.analysis import every_op
from jaxzero._ir.evaluate import evaluate
from jaxzero._ir.graph import REMAT, Block, Op
from jaxzero._ir.rewrite import renamed
from jaxzero._ir.trace import Keep, trace_model
from jaxzero._passes import run_passes
from jaxzero._passes.loss.labels import with_rows_batched
from jaxzero._passes.loss.remats import without_remats
from jaxzero._passes.loss.views_first import with_views_first
from jaxzero._passes.program import BACKWARD, Program
from jaxzero._passes.records import sharding_of
from jaxzero._passes.search import Estimate, Goal, search
from jaxzero._passes.sequence import keep_sequence_split
from jaxzero._passes.traced import MAIN, Traced
from jaxzero._sharding.dtypes import at_least_float32, widest_float
from jaxzero._sharding.group import Group
from jaxzero._sharding.shard import shards_as_arrays
from jaxzero._sharding.sharding import Sharding, Splits
from jaxzero._sharding.types import DType, Leaves, PyTree, Shape
from jaxzero._step.arguments import as_operand, gathered_type, local_sharding, mark_arguments
from jaxzero._step.lowering import Lowering


class Wanted(NamedTuple):
    """Which gradients to compute, and in what form.

    Attributes:
        shardings: How each weight's master is sharded. Its gradient is sharded alike.
        needed: The positions of the weights that need a gradient. An evaluation has none.
        fusion: The groups of small parameters whose gradients are returned as one stacked array.
        parameters: How many of the weights the optimizer holds. They come first.
        goal: With a memory budget, the peak to aim for.
        resident: The bytes of the parameters and the state, which count towards that peak.
        for_a_plan: Whether a `Report` keeps the graphs. They refer to tracers, so a step must not.
    """

    shardings: Sequence[Sharding]
    needed: Sequence[int] = ()
    fusion: Fusion = Fusion()
    parameters: int = 0
    goal: Goal | None = None
    resident: int = 0
    for_a_plan: bool = False


class Graph(NamedTuple):
    """A `block` that returns `(gradients, other results)`, and the `shapes` of those.

    `has_remats` tells whether a budget has taken any out of the loss.
    """

    block: Block
    shapes: PyTree
    has_remats: bool


class Loss(NamedTuple):
    """A function to differentiate, with its arguments.

    Attributes:
        weights: Arrays and `Shard`s: the parameters, and then any `Shard`s among the inputs.
        names: The name of each weight, for plans and profiles.
        fn: `fn(weights, example)` returns a scalar and a tree of other results. It is given every
            weight as a plain array.
        example: The arguments that differ between devices, such as one microbatch.
        graph: The result of `differentiate`, if the caller has it already.
        splits_tokens: Whether the batch is split along a later dimension than its first.
    """

    group: Group
    wanted: Wanted
    weights: Sequence[Any]
    names: Sequence[str]
    fn: Callable[[list[Any], PyTree], tuple[Any, PyTree]]
    example: PyTree = ()
    graph: Graph | None = None
    splits_tokens: bool = False


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Report:
    """What `build` found out. It is a pytree with no leaves, so a `shard_map` can return it.

    Attributes:
        name: Tells this program from the step's others.
        estimate: With a budget, the program's peak and the choice that led to it.
        has_remats: As in a `Graph`.
        traced: For a plan, the program after the passes.
        original: For a plan, its graph before the passes.
    """

    name: str
    estimate: Estimate | None
    has_remats: bool
    traced: Traced | None
    original: Block | None


def differentiate(loss: Loss) -> Graph:
    group, wanted, remats = loss.group, loss.wanted, list[Op]()
    is_budgeted = bool(wanted.goal and not wanted.goal.as_written)

    def gradients(weights: list[Any], example: PyTree) -> tuple[Leaves, PyTree]:
        def forward(trained: Leaves) -> tuple[Any, PyTree]:
            # 1. Trace the loss.
            return loss.fn([trained.get(i, x) for i, x in enumerate(weights)], example)

        def rewritten(trained: Leaves) -> tuple[Any, PyTree]:
            # 2. The loss's passes.
            block, shapes = trace_model(
                forward, jax.tree.map(jax.typeof, trained), keep=Keep.REMATS
            )
            if is_budgeted:  # The budget, not the model, decides what is recomputed.
                remats.extend(op for op in every_op(block) if op.primitive is REMAT)
                block = without_remats(block)
            block = with_rows_batched(block)
            block = with_views_first(block) if is_budgeted else block
            results = evaluate(block, jax.tree.leaves(trained))
            return jax.tree.unflatten(jax.tree.structure(shapes), results)

        # 3. Differentiate. This is `jax.grad`, with a mark where the backward pass starts.
        fn = rewritten if is_budgeted or loss.splits_tokens else forward
        if not wanted.needed:
            return {}, fn({})[1]
        value, pull_back, rest = jax.vjp(fn, {i: weights[i] for i in wanted.needed}, has_aux=True)
        return pull_back(BACKWARD.bind(jnp.ones_like(value)))[0], rest

    pairs = zip(loss.weights, wanted.shardings, strict=True)
    types = [gathered_type(group, x, sharding) for x, sharding in pairs]
    with contextlib.nullcontext() if group.mapped else shards_as_arrays():
        block, shapes = trace_model(gradients, types, jax.tree.map(jax.typeof, loss.example))
    return Graph(block, shapes, bool(remats))


def build(
    loss: Loss,
    *,
    microbatches: int = 1,
    rows: Mapping[Shape, Splits] | None = None,
    closes_over_local: bool = False,
    deferred: Collection[int] = (),
    total_dtype: DType | None = None,
    statistics: Sequence[Op] = (),
    name: str = MAIN,
    is_final: bool = True,
) -> "Built":
    """The program that computes the wanted gradients of `loss`, and its other results.

    Args:
        microbatches: How often the program will run in a step.
        rows, closes_over_local: See `mark_arguments`.
        deferred: Which leaves of the other results may come back as each device's own term, for
            the caller to sum once after the last microbatch.
        total_dtype: The dtype in which the microbatches' gradients are added up. The default is
            at least float32.
        statistics: For a plan, the operations that mix rows and see only one microbatch.
        name: Tells this program from the step's others.
        is_final: Whether nothing is added to its gradients before they are summed over replicas.
    """
    group, wanted = loss.group, loss.wanted
    block, shapes, has_remats = loss.graph or differentiate(loss)  # Steps 1 to 3.

    # An early gradient is reduce-scattered inside the backward pass, as soon as it is made. A late
    # one is reduced afterwards: all of them at stage 1, and a fused group, as one array.
    fused = wanted.fusion.members_among(dict.fromkeys(wanted.needed))
    shardable = [i for i in wanted.needed if wanted.shardings[i].zero and i not in fused]
    early = shardable if group.stage.shards_grads else []
    totals = {i: total_dtype or _widened(loss.weights[i]) for i in early if microbatches > 1}
    position = {i: at for at, i in enumerate(sorted(wanted.needed))}  # Among the graph's results.
    made_at = {x: when for when, op in enumerate(block.ops) for x in op.outputs}
    late = [i for i in wanted.needed if i not in early]
    late.sort(key=lambda i: made_at.get(block.results[position[i]], -1))

    # Replicas add up their shards once: behind the last backward pass, or else after it.
    has_replicas = group.workers > group.n and bool(early)
    unsummed = group.context.replica_axes * (group.stage.shards_grads and not group.mapped)
    shardings = [local_sharding(group, x) for x in wanted.shardings]
    arguments = loss.weights, wanted.shardings, loss.names
    program = Program(
        block,
        group,
        shardings,
        reduced={position[i]: shardings[i].unsummed_along(unsummed).splits for i in early},
        names={at: loss.names[i] for i, at in position.items()},
        partial={*position.values(), *(len(position) + i for i in deferred)},
        totals={position[i]: dtype for i, dtype in totals.items()},
        local=mark_arguments(group, block, *arguments, rows, closes_over_local),
        microbatches=microbatches,
        sums_replicas=has_replicas and is_final and carried_fraction(group) > 0,
    )
    original = renamed(block) if wanted.for_a_plan else None

    # 4. The passes. A budget's search runs them once for each choice that it tries.
    program = keep_sequence_split(program)
    traced = Traced(program, wanted.parameters, wanted.needed, statistics)
    if wanted.goal:
        program, estimate = search(traced, name, wanted.goal, wanted.resident)
    else:
        program, estimate = run_passes(program), None

    kept = traced._replace(program=program) if wanted.for_a_plan else None
    reduced = [x.unsummed_along(unsummed) for x in wanted.shardings]
    report = Report(name, estimate, has_remats, kept, original)
    return Built(loss, program, shapes, early, late, totals, reduced, report)


class Built(NamedTuple):
    """A `loss` as a `program` for shards.

    Attributes:
        shapes: Those of `(gradients, other results)`, as they were traced.
        early: The positions of the gradients that the program reduce-scatters itself.
        late: The positions of the others, in the order in which the backward pass makes them.
        totals: With microbatches, the dtype in which each early gradient is added up.
        shardings: How each gradient is sharded once it is reduced, before `sum_replicas`.
    """

    loss: Loss
    program: Program
    shapes: PyTree
    early: list[int]
    late: list[int]
    totals: dict[int, DType]
    shardings: list[Sharding]
    report: Report

    def run(
        self,
        example: PyTree = (),
        totals: Mapping[int, jax.Array] = {},
        before_sum: Callable[[jax.Array], jax.Array] = lambda x: x,
        node_weights: Sequence[jax.Array] = (),
    ) -> tuple[Leaves, PyTree, list[jax.Array]]:
        """Step 5: runs the program, and returns the gradients and the loss's other results.

        Each early gradient comes back added to its entry in `totals`, if it has one. Each device's
        term of it passes through `before_sum` on its way to the reduce-scatter.

        The third result is the `node_weights` for the next microbatch. Only a first one makes any.
        """
        group, count = self.loss.group, len(jax.tree.leaves(self.shapes))
        weights = (as_operand(group, x) for x in self.loss.weights)
        given = [*jax.tree.leaves(example), *node_weights, *(totals[i] for i in self.totals)]
        results = Lowering(group, before_sum).run(self.program.block, [*weights, *given])
        structure, arrays = jax.tree.structure(self.shapes), map(jnp.asarray, results[:count])
        grads, others = jax.tree.unflatten(structure, arrays)
        return grads, others, [*node_weights, *results[count:]]

    def total_shardings(self) -> dict[int, Sharding]:
        """How each of the `totals` is sharded: by node, if the program adds it up so."""
        arguments = self.program.block.arguments[-len(self.totals) :]
        return {
            i: by_node(self.loss.group, self.shardings[i])
            if sharding_of(x).is_by_node
            else self.shardings[i]
            for i, x in zip(self.totals, arguments, strict=False)
        }

    def sum_between_nodes(self, totals: Leaves) -> Leaves:
        """Finishes the `totals` that the last microbatch has left by node."""
        shardings = {i: x for i, x in self.total_shardings().items() if x.is_by_node}
        if self.program.finishes_sums or not shardings:
            return totals
        sums, names = {i: totals[i] for i in shardings}, dict(enumerate(self.loss.names))
        sums = operations.sum_between_nodes(self.loss.group, sums, shardings, names=names)
        return totals | {i: x.astype(totals[i].dtype) for i, x in sums.items()}

    def reduce_late(self, grads: Leaves) -> Leaves:
        """Reduce-scatters the late ones among `grads`, and returns their fused shards."""
        group, fusion = self.loss.group, self.loss.wanted.fusion
        terms, names = {i: grads[i] for i in self.late}, fusion.names(self.loss.names)
        shardings = dict(enumerate(self.shardings))
        sums = operations.reduce_scatter(group, terms, shardings, None, fusion, names)
        return {i: at_least_float32(x) for i, x in sums.items()}

    def sum_replicas(self, shards: Leaves) -> Leaves:
        """Sums over the replica axes those `shards` that the program has not."""
        group, shardings = self.loss.group, self.loss.wanted.fusion.shardings(self.shardings)
        done = {i: shards[i] for i in self.early if self.program.sums_replicas}
        sums = operations.sum_replicas(
            group, {i: x for i, x in shards.items() if i not in done}, shardings
        )
        return shards | sums | (operations.as_summed(group, done, shardings) if done else {})


def _widened(weight: Any) -> DType:
    return weight.dtype if weight.dtype.kind == "c" else jnp.dtype(widest_float([weight]))
