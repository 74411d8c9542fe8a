"""The passes that turn a model's program for one device into a program for shards.

The loss is traced and differentiated on plain arrays, so it never sees a shard, and custom
derivative rules need no care. The passes in `PASSES` then rewrite that program, one after another.
A pass reuses the values of the program that it is given, so that program must not be used again.

    loss/       works on the loss before it is differentiated, and so is not in `PASSES`
    sequence/   keeps a split sequence split. It runs once, ahead of `PASSES`
    memory/     trades time for memory
    shard/      puts weights and gradients on shards, and adds the collectives
    overlap/    groups and moves those collectives

`program` defines what a pass takes and returns. `search` runs the passes for several choices, to
find the fastest program within a budget. The other modules are shared by the passes: `rows` guesses
where the batch's rows lie, `costs` and `records` price an operation, `timing` prices a program, and
`residuals` changes where the backward pass gets a value from.
"""

from collections.abc import Callable

from jaxzero._ir.verify import verified
from jaxzero._passes.memory import keep_weights, last_remat, one_hot, recompute, tile
from jaxzero._passes.overlap import bucket, crossings, order, pipeline, prefetch
from jaxzero._passes.program import Program
from jaxzero._passes.shard import (
    accumulate,
    embeddings,
    gather,
    node_sums,
    node_weights,
    operands,
    partial_sums,
    rederive,
    reduce,
    shards,
)

PASSES: list[Callable[[Program], Program]] = [
    last_remat.drop_last_remat,
    one_hot.one_hot,
    tile.tile_loss,
    recompute.recompute,
    tile.tile_rest,
    partial_sums.partial_sums,
    shards.keep_sharded,
    rederive.rederive,
    operands.fit_operands,
    reduce.reduce_where_produced,
    embeddings.look_up_on_shards,
    gather.gather_on_use,
    keep_weights.keep_weights,
    node_weights.gather_by_node,
    node_sums.sum_by_node,
    accumulate.accumulate,
    node_sums.finish_sums,
    crossings.pipeline_crossings,
    pipeline.pipeline,
    bucket.bucket,
    prefetch.prefetch,
    crossings.place_crossings,
    order.order,
]


def run_passes(program: Program) -> Program:
    if program.microbatches > 1 and (program.choice.keeps_node_weights or program.finishes_sums):
        program = program.with_ops(program.block.ops)._replace(original=program)
    for each in PASSES:
        program = verified(each)(program)
    return program


def runs_of(program: Program) -> list[tuple[Program, int]]:
    """The programs that a step runs in turn, each with its number of microbatches.

    There are up to three, since only the first microbatch may fetch weights from other nodes, and
    only the last may send gradients there.
    """
    if (original := program.original) is None:
        return [(program, program.microbatches)]
    first, last = int(program.choice.keeps_node_weights), int(program.finishes_sums)
    counts = {
        (True, False): first,
        (False, False): program.microbatches - first - last,
        (False, True): last,
    }
    return [
        (run_passes(original._replace(is_first=is_first, is_last=is_last)), count)
        for (is_first, is_last), count in counts.items()
        if count
    ]
