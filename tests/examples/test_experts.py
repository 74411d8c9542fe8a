"""The mixture of experts, against one that runs every expert on every token."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import mixture_of_experts as example
import numpy as np
import optax
import pytest

import jaxzero
from tests.support.harness import assert_close, mesh_of


def dense_loss(params, batch):
    x, y = batch
    scores = jax.nn.softmax(x @ params["router"])
    is_chosen = scores >= jnp.sort(scores)[:, -2:-1]
    every = jax.nn.gelu(x @ params["up"]) @ params["down"]
    error = jnp.einsum("te,etw->tw", is_chosen * scores, every) - y
    return jnp.mean(error**2) + 0.01 * len(every) * (is_chosen.mean(0) / 2) @ scores.mean(0)


def test_the_example_follows_one_device():
    assert example.main() < 1e-5


@pytest.mark.parametrize("crowding", [0, 3], ids=["spread", "all on one device"])
def test_no_token_is_dropped(crowding):
    params = example.init_params(16)
    params["router"][0, 2:4] += crowding
    x = np.random.default_rng(1).normal(size=(56, 5)).astype("f4")
    x[:, 0] = 1
    tx = jaxzero.zero(optax.sgd(1), "data", mesh=mesh_of(8), stage=3, param_specs=example.SPECS)
    step, shards = jaxzero.train_step(example.loss_fn, tx), tx.shard_params(params)
    shards, state, metrics = step(shards, tx.init(shards), (x, np.tanh(x)))
    loss, grads = jax.value_and_grad(dense_loss)(params, (x, np.tanh(x)))
    moved = jax.tree.map(np.subtract, params, tx.unshard(shards, state).masters)
    assert_close((metrics.loss, moved), (loss, grads))


PEAKS = """
import jax, numpy as np, optax, jaxzero, mixture_of_experts as example
jax.config.update("jax_num_cpu_devices", 32)
for n in (4, 32):
    mesh = jax.sharding.Mesh(jax.devices()[:n], ("data",))
    tx = jaxzero.zero(optax.sgd(1), "data", mesh=mesh, param_specs=example.SPECS)
    params, x = tx.shard_params(example.init_params(2 * n, 256, 512)), np.ones((256 * n, 256), "f4")
    print(jaxzero.train_step(example.loss_fn, tx).plan(params, tx.init(params), (x, x)).peak.total)
"""


@pytest.mark.exhaustive
def test_with_as_many_experts_and_tokens_on_each_the_peak_does_not_grow_with_the_devices():
    printed = subprocess.check_output(
        [sys.executable, "-c", PEAKS], cwd=Path(example.__file__).parent
    )
    few, many = map(int, printed.split())
    assert many < 1.05 * few  # Only the router is larger.
