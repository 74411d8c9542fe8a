"""jaxzero and `jit`, as one host's process. The first one prints JSON."""

import functools
import json
from collections.abc import Callable
from typing import Any

import jax
import launch
import numpy as np
import optax
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxzero
from benchmarks import llama_steps, peers
from benchmarks.hosts import network, workload
from benchmarks.workloads import llama, long_context, models

SHAPES, OPTIMIZER = llama.Llama(**workload.SIZES).shapes(), llama.OPTIMIZERS["adamw"]
ROOMY = {"memory": "4GB", "internode_gbps": 0.1}
ONE_LEVEL = {"devices_per_node": 1024}
# For each row: whether the hosts are replicas, the microbatches, and jaxzero's settings.
ROWS: dict[str, tuple[bool, int, dict[str, Any] | None]] = {
    "jit, flat": (False, 1, None),
    "jit, hybrid": (True, 1, None),
    "jaxzero, one level": (False, 1, ROOMY | ONE_LEVEL),
    "jaxzero, flat": (False, 1, ROOMY),
    "jaxzero, flat, 4 microbatches": (False, 4, ROOMY),
    "jaxzero, flat, bfloat16": (False, 1, ROOMY | {"internode_dtype": "bfloat16"}),
    "jaxzero, replicas": (True, 1, ROOMY),
    "jaxzero, replicas, int8": (True, 1, ROOMY | {"internode_dtype": "int8"}),
    "jaxzero, replicas, int4": (True, 1, ROOMY | {"internode_dtype": "int4"}),
    "jaxzero, replicas, int4, 4 microbatches": (True, 4, ROOMY | {"internode_dtype": "int4"}),
}
Prepared = tuple[Callable[[], Any], dict[str, Any]]  # A warm step, and facts about it.


def warmed(step: Any, held: list[Any], *data: Any) -> Callable[[], None]:
    def run() -> None:
        held[:] = jax.block_until_ready(step(*held, *data))[:2]

    for _ in range(workload.WARM_STEPS):
        run()
    return run


def of_llama(is_hybrid: bool, microbatches: int, settings: dict[str, Any] | None) -> Prepared:
    devices = np.reshape(jax.devices(), (jax.process_count(), -1))
    mesh = Mesh(devices, ("nodes", "data")) if is_hybrid else Mesh(devices.ravel(), ("data",))
    model = mesh, SHAPES, 3, OPTIMIZER
    if settings:
        options = settings | {"microbatches": microbatches}
        training = llama_steps.with_jaxzero(*model, long_context.textbook, **options)
    else:
        training = llama_steps.annotated(
            *model,
            lambda p, rows, pin: llama.loss(p, rows, lambda fn: lambda w, x: pin(fn(w, pin(x)))),
        )
    params = jax.tree.map_with_path(
        lambda path, x: workload.initial(path[-1].key, x.shape).astype(x.dtype), SHAPES
    )
    rows = np.int32(workload.rows(microbatches * mesh.size))
    rows = jax.device_put(rows, peers.on(mesh, P(mesh.axis_names)))
    run = warmed(training.step, held := list(training.start(params)), rows)
    head = multihost_utils.process_allgather(training.plain(held[0])["head"], tiled=True)
    facts = {"moved": workload.moved(head), "microbatches": microbatches}
    if settings:
        moment = multihost_utils.process_allgather(
            optax.tree.get(held[1], "mu")["head"], tiled=True
        )
        facts["moment"] = moment.ravel()[::101].tolist()
        facts["planned"] = training.step.plan(*held, rows).internode_bytes
    return run, facts


def of_another_model(settings: dict[str, Any]) -> Prepared:
    """A float32 encoder and decoder of half a million parameters, with no budget."""
    model, mesh = models.MODELS["encoder and decoder"], Mesh(jax.devices(), ("data",))
    tx = jaxzero.zero(OPTIMIZER, "data", mesh=mesh, stage=3, group_bucket_size="auto", **settings)
    step = jaxzero.train_step(functools.partial(model.loss, models.PLAIN), tx)
    params = tx.shard_params(model.params())
    held, data = [params, tx.init(params)], (model.batch(2), jax.random.key(0))
    plan = step.plan(*held, *data)
    return warmed(step, held, *data), {
        "planned": plan.internode_bytes,
        "size": plan.parameter_count,
    }


def main() -> None:
    launch.join()
    prepared = {name: of_llama(*row) for name, row in ROWS.items()}
    prepared["another model, one level"] = of_another_model(ONE_LEVEL)
    prepared["another model, flat"] = of_another_model({})
    steps = {name: run for name, (run, _) in prepared.items()}
    results = network.timed(steps, functools.partial(multihost_utils.sync_global_devices, "step"))
    size = {"size": sum(x.size for x in jax.tree.leaves(SHAPES))}
    if jax.process_index() == 0:
        print(
            json.dumps(
                {name: size | facts | results[name] for name, (_, facts) in prepared.items()}
            )
        )


if __name__ == "__main__":
    main()
