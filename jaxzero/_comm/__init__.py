"""Sends gradients and weights between devices, many arrays to a collective.

ZeRO needs two collectives. `reduce_scatter` sums the devices' gradients and leaves each device with
a shard of the sum, and `all_gather` makes whole weights from their shards. Starting a collective
has a fixed cost, so small arrays are packed into one buffer, a *bucket*, and sent together.

On 2 devices, with a gradient `w` of 4 elements and a gradient `b` of 3:

    shards = reduce_scatter(group, {"w": w, "b": b}, shardings)

    1. Each device packs a buffer with one row       row 0:  w0 w1  b0 b1
       for each device. `b` is padded with a zero.   row 1:  w2 w3  b2  0
    2. One `lax.psum_scatter` adds up the devices' buffers, and gives row r of the sum to device r.
    3. Each device cuts its row into shards.         device 0:  w = [W0 W1], b = [B0 B1]
                                                     device 1:  w = [W2 W3], b = [B2  0]

    weights = all_gather(group, shards, shardings)

This is the reverse. Each device packs its shards into one row, one `lax.all_gather` stacks the
rows, and the columns are cut apart and unpadded.

Every training step takes this path. `tx.step` calls the two functions directly. In `train_step`,
the model's program holds `REDUCE_SCATTER` and `ALL_GATHER` operations, and each is lowered like so:

    REDUCE_SCATTER -> operations.reduce_scatter -> reduce_scatter -> lax.psum_scatter, per bucket
    ALL_GATHER     -> operations.all_gather     -> all_gather     -> lax.all_gather, per bucket

The functions exported here run on one device, inside `pmap` or `shard_map`. `operations` adds the
`shard_map` for callers that hold global arrays.

    transports    packs, sends and unpacks. Start reading here.
    collectives   decides what is sent, as `Collective` records, which a plan reads too
    buckets       says when a bucket is full
    levels        divides a collective into steps, such as inside nodes and then between them
    routes        chooses those steps, and the kind and the dtype of each
    wire          sends one packed buffer through them
    rounding      turns gradients into 8 or 4 bits, for `internode_dtype`
    backends      holds what differs between CPUs, GPUs and TPUs
    topology      finds out how the devices are linked
    owners        moves whole matrices to the devices that work on them, and back
    reshapes      reshapes a sharded array without gathering it
"""

from jaxzero._comm.transports import (
    all_gather,
    all_reduce,
    reduce_scatter,
    send,
    sum_between_nodes,
    sum_replicas,
)

__all__ = [
    "all_gather",
    "all_reduce",
    "reduce_scatter",
    "send",
    "sum_between_nodes",
    "sum_replicas",
]
