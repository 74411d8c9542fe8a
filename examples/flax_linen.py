"""Flax's `TrainState` under plain `jit`. `train` runs unchanged with plain or sharded optax."""

import flax.linen as nn
import jax
import optax
import toy
from flax.training.train_state import TrainState


def train(tx: optax.GradientTransformation) -> list[float]:
    model, (x, y) = nn.Sequential([nn.Dense(33), nn.gelu, nn.Dense(5)]), toy.data()
    state = TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), x), tx=tx)

    @jax.jit
    def step(state: TrainState, x: jax.Array, y: jax.Array) -> tuple[TrainState, jax.Array]:
        loss, grads = jax.value_and_grad(lambda p: ((model.apply(p, x) - y) ** 2).mean())(
            state.params
        )
        return state.apply_gradients(grads=grads), loss

    losses = []
    for _ in range(toy.STEPS):
        state, loss = step(state, x, y)
        losses.append(float(loss))
    return losses


if __name__ == "__main__":
    toy.run(train)
