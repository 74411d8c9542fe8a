"""A whole training step of Llama 3, under jaxzero and under `jit` with sharding annotations."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxzero
from benchmarks import peers
from benchmarks.workloads.compiled import abstract
from benchmarks.workloads.llama import Optimizer, data_axes, loss, specs


class Training(NamedTuple):
    """`start(params)` gives the first two arguments of `step`, which `abstract` describes."""

    step: Any
    start: Callable[[Any], tuple[Any, Any]]
    abstract: tuple[Any, Any]
    plain: Callable[[Any], Any] = lambda params: params


def annotated(
    mesh: Mesh,
    shapes: Any,
    stage: int,
    optimizer: Optimizer,
    own_loss: Any = None,
    microbatches: int = 1,
) -> Training:
    """Builds the step under `jit` with annotations, where the compiler sums gradients in bf16.

    An `own_loss` replaces Llama's. It is given `pin`, which keeps an activation split by rows.
    The state is replicated over an axis "nodes", which is hybrid sharding.
    """
    model = "model" if "model" in mesh.shape else None
    sharded, replicated = peers.on(mesh, specs(shapes, "data", model)), peers.on(mesh, P())

    def start(params: Any) -> tuple[Any, Any]:
        masters = optax.tree.cast(params, jnp.float32)
        return params, (masters, optimizer.init(masters))

    arguments = jax.eval_shape(start, shapes)
    by_path = dict(jax.tree.leaves_with_path(sharded))

    def like_its_parameter(path: tuple[Any, ...], _: Any) -> Any:
        return next(
            (by_path[path[i:]] for i in range(len(path)) if path[i:] in by_path), replicated
        )

    of_inner = jax.tree.map_with_path(like_its_parameter, arguments[1][1])
    shardings = (
        sharded if stage == 3 else peers.on(mesh, specs(shapes, None, model)),
        (sharded, of_inner),
    )

    def pin(x: jax.Array) -> jax.Array:
        return lax.with_sharding_constraint(x, peers.on(mesh, P(data_axes(mesh)))) if x.ndim else x

    def wrap(fn: Callable[..., Any]) -> Callable[..., Any]:
        return jax.checkpoint(lambda p, x: pin(fn(p, pin(x))))

    def gradient(params: Any, rows: jax.Array) -> Any:
        fn = (
            functools.partial(own_loss, pin=pin) if own_loss else functools.partial(loss, wrap=wrap)
        )
        return lax.with_sharding_constraint(jax.grad(fn)(params, rows), sharded)

    def accumulated(params: Any, rows: jax.Array) -> Any:
        def add(total: Any, rows: jax.Array) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, gradient(params, pin(rows))), None

        zeros = lax.with_sharding_constraint(optax.tree.zeros_like(params), sharded)
        parts = rows.reshape(-1, microbatches, rows.shape[1]).swapaxes(0, 1)
        return optax.tree.scale(1 / microbatches, lax.scan(add, zeros, parts)[0])

    def step(params: Any, state: Any, rows: jax.Array) -> Any:
        grads = (accumulated if microbatches > 1 else gradient)(params, rows)
        updates, inner = optimizer.update(optax.tree.cast(grads, jnp.float32), state[1], state[0])
        masters = optax.apply_updates(state[0], updates)
        params = lax.with_sharding_constraint(optax.tree.cast(masters, jnp.bfloat16), sharded)
        return params, (masters, inner)

    return Training(
        peers.donating(step, out_shardings=shardings),
        jax.jit(start, out_shardings=shardings),
        abstract(arguments, shardings),
    )


def with_jaxzero(
    mesh: Mesh,
    shapes: Any,
    stage: int,
    optimizer: Optimizer,
    own_loss: Any = loss,
    memory: int | str | None = None,
    microbatches: int = 1,
    **settings: Any,
) -> Training:
    model = specs(shapes, None, "model") if "model" in mesh.shape else None
    settings |= {"stage": stage, "group_bucket_size": "auto", "param_specs": model}
    settings |= {"replica_axis": "nodes"} if "nodes" in mesh.shape else {}
    tx = jaxzero.zero(optimizer, "data", mesh=mesh, **settings)
    # Devices that are only compiled for drop a sharding's memory kind. An abstract mesh keeps it.
    placing = jaxzero.zero(optimizer, "data", mesh=mesh.abstract_mesh, **settings)

    def start(params: Any) -> tuple[Any, Any]:
        params = tx.shard_params(params)
        return params, tx.init(params)

    params = tx.shard_params(shapes)
    arguments = params, jax.eval_shape(tx.init, params)
    placed = abstract(arguments, (placing if tx.context.offload else tx).shardings(arguments))
    step = jaxzero.train_step(own_loss, tx, memory=memory, microbatches=microbatches)
    return Training(step, start, placed, tx.gather)


STEPS = {
    "jit": annotated,
    "jit-tuned": annotated,
    "float32": with_jaxzero,
    "bfloat16": functools.partial(with_jaxzero, reduce_dtype=jnp.bfloat16),
    "offload": functools.partial(with_jaxzero, offload=True),
}
