"""`nnx.Optimizer` with batch statistics, dropout and a tied weight. Only `tx` knows of jaxzero."""

import jax
import optax
import toy
from flax import nnx


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.encode = nnx.Linear(5, 33, rngs=rngs)
        self.norm = nnx.BatchNorm(33, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.tied = self.encode.kernel
        self.out = nnx.Linear(5, 5, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.out(self.dropout(nnx.gelu(self.norm(self.encode(x)))) @ self.tied[...].T)


def train(tx: optax.GradientTransformation) -> list[float]:
    model, (x, y) = Model(nnx.Rngs(0)), toy.data()
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model: Model, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> jax.Array:
        loss, grads = nnx.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    return [float(step(model, optimizer, x, y)) for _ in range(toy.STEPS)]


if __name__ == "__main__":
    toy.run(train)
