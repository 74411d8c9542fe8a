"""A mixture of experts that drops no token, with the experts split over the devices.

The experts live on the data axis, so `param_specs` declares them. jaxzero then leaves each where it
is, and shards only the router's state. Tokens go to the experts and back by `all_to_all`, in
rounds. A round has room for twice a device's tokens, however many devices there are. So balanced
routing takes one round, and a crowded expert takes more time but no more memory.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import toy
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxzero

SPECS = {"router": P(), "up": P("data"), "down": P("data")}
CHOICES, BALANCE = 2, 0.01  # The experts of a token, and the weight of the balance loss.


def init_params(experts: int, width: int = 5, hidden: int = 16) -> dict[str, np.ndarray]:
    shapes = {
        "router": (width, experts),
        "up": (experts, width, hidden),
        "down": (experts, hidden, width),
    }
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}


def run_experts(params: Any, rows: jax.Array, experts: jax.Array) -> jax.Array:
    """Applies to each row the expert that `experts` names for it."""
    order, sizes = jnp.argsort(experts), jnp.bincount(experts, length=len(params["up"]))
    hidden = jax.nn.gelu(lax.ragged_dot(rows[order], params["up"], sizes))
    return lax.ragged_dot(hidden, params["down"], sizes)[jnp.argsort(order)]


def dispatch(params: Any, rows: jax.Array, experts: jax.Array, axis: str) -> jax.Array:
    """Like `run_experts`, where `params` has only this device's experts."""
    n = lax.axis_size(axis)
    room = -(-2 * len(rows) // n)  # The rows that one device sends to another in a round.
    owners, experts = jnp.divmod(experts, len(params["up"]))
    counts = jnp.bincount(owners, length=n)
    # A row's place among those that wait for the same device.
    places = jnp.argsort(jnp.argsort(owners)) - (counts.cumsum() - counts)[owners]
    longest = lax.pmax(counts.max(), axis)

    def exchange(turn: jax.Array) -> jax.Array:
        slots = jnp.where(places // room == turn, owners * room + places % room, n * room)

        def send(x: jax.Array) -> jax.Array:
            packed = jnp.zeros((n * room, *x.shape[1:]), x.dtype).at[slots].set(x, mode="drop")
            return lax.all_to_all(packed, axis, 0, 0, tiled=True)

        results = run_experts(params, send(rows), send(experts))
        return (
            lax.all_to_all(results, axis, 0, 0, tiled=True).at[slots].get(mode="fill", fill_value=0)
        )

    @jax.checkpoint  # Otherwise every round would keep its buffers for the backward pass.
    def add_round(total: jax.Array, turn: jax.Array) -> tuple[jax.Array, None]:
        return lax.cond(turn * room < longest, lambda: total + exchange(turn), lambda: total), None

    return lax.scan(add_round, jnp.zeros_like(rows), jnp.arange(-(-len(rows) // room)))[0]


def loss_fn(params: Any, batch: Any, axis: str | None = "data") -> jax.Array:
    """On a device, `params` holds that device's experts only. With no `axis`, it holds them all."""
    x, y = batch
    scores = jax.nn.softmax(x @ params["router"])
    gates, chosen = lax.top_k(scores, CHOICES)
    routed = params, jnp.repeat(x, CHOICES, axis=0), chosen.ravel()
    results = dispatch(*routed, axis) if axis else run_experts(*routed)
    mixed = jnp.einsum("tc,tcw->tw", gates, results.reshape(*gates.shape, -1))
    # The load must be the whole batch's. The loss is linear in the scores, which need no pmean.
    load = jnp.bincount(chosen.ravel(), length=scores.shape[1]) / chosen.size
    load = lax.pmean(load, axis) if axis else load
    return jnp.mean((mixed - y) ** 2) + BALANCE * len(load) * load @ scores.mean(0)


def train() -> tuple[Any, float]:
    tx = jaxzero.zero(toy.OPTIMIZER, "data", mesh=toy.mesh(), param_specs=SPECS)
    step = jaxzero.train_step(loss_fn, tx)
    params = tx.shard_params(init_params(4 * jax.device_count()))
    state, batch = tx.init(params), toy.data()
    for _ in range(toy.STEPS):
        params, state, metrics = jax.block_until_ready(step(params, state, batch))
    return params, float(metrics.loss)


def train_on_one_device() -> Any:
    @jax.jit
    def step(params: Any, state: Any, batch: Any) -> Any:
        updates, state = toy.OPTIMIZER.update(jax.grad(loss_fn)(params, batch, None), state)
        return optax.apply_updates(params, updates), state

    params, batch = init_params(4 * jax.device_count()), jax.device_get(toy.data())
    state = toy.OPTIMIZER.init(params)
    for _ in range(toy.STEPS):
        params, state = step(params, state, batch)
    return params


def main() -> float:
    params, loss = train()
    pairs = jax.device_get((params, train_on_one_device()))
    gap = max(float(np.abs(pairs[0][name] - pairs[1][name]).max()) for name in SPECS)
    print(f"loss {loss:.3f}; the weights differ from one device's by at most {gap:.1e}")
    return gap


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    main()
