"""Random losses have one device's gradient at every stage, with no edits."""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxzero
from jaxzero._passes.program import Choice
from tests.support.harness import (
    assert_close,
    by_hand,
    mesh_of,
    over_microbatches,
    random_tree,
    tmap,
    use_backend,
)
from tests.support.passes import choose

LOSSES = int(os.environ.get("JAXZERO_LOSSES", 16))
MESHES = [
    ({"data": 4}, {}),
    ({"data": 2, "model": 2}, {}),
    ({"data": 3}, {}),
    ({"pod": 2, "data": 2}, {"replica_axis": "pod", "group_bucket_size": 0}),
    ({"data": 4}, {"transport": "all_to_all", "group_bucket_size": 30}),
    ({"data": 1}, {}),
    ({"data": 6}, {"devices_per_node": 2, "group_bucket_size": "auto"}),
    ({"data": 4, "model": 2}, {"devices_per_node": 4, "group_bucket_size": "auto"}),
]


def shapes_for(width, layers):
    return {
        "square": (width, width),
        "stack": (layers, width, width),
        "middle": (width, layers, width),
        "biases": (layers, width),
        "table": (7, width),
        "gain": (),
    }


@jax.custom_vjp
def doubled_gradient(x, w):
    return x @ w


doubled_gradient.defvjp(lambda x, w: (x @ w, (x, w)), lambda s, g: (g @ s[1].T, 2 * s[0].T @ g))


def matrix(rng, p, tokens):
    """One square weight, by some route."""
    return rng.choice(
        [
            lambda: p["square"],
            lambda: p["square"].T,
            lambda: p["stack"][-1],
            lambda: p["middle"][:, 0],
            lambda: p["stack"][tokens[0] % len(p["stack"])],
            lambda: p["square"] * p["gain"] + p["stack"].mean(0),
            lambda: p["square"] / jnp.linalg.norm(p["square"]),
            lambda: lax.stop_gradient(p["square"]),
            lambda: p["square"].astype(jnp.float64).astype(jnp.float32),
            lambda: p["table"].T @ p["table"],
        ]
    )()


def scanned(rng, p, x, tokens, depth):
    inner, stack = rng.random(), rng.choice([p["stack"], jnp.moveaxis(p["middle"], 1, 0)])
    shared = rng.random() < 0.5

    def layer(x, weights):
        w, b = weights
        x = jnp.tanh(x @ w + b)
        return block(
            random.Random(inner), {**p, "square": p["square"] if shared else w}, x, tokens, depth
        ), x.mean()

    layer = rng.choice([layer, jax.checkpoint(layer)])
    options = {"reverse": rng.random() < 0.3, "unroll": rng.choice([1, 1, 2])}
    x, means = lax.scan(layer, x, (stack, p["biases"]), **options)
    return x + means.sum()


def branched(rng, p, x, tokens, depth):
    chooser, seeds = rng.choice([jnp.sin(x).sum(), p["gain"]]), (rng.random(), rng.random())
    branches = [lambda s=s: block(random.Random(s), p, x, tokens, depth) for s in seeds]
    return lax.cond(chooser > 0, *branches)


def wrapped(rng, p, x, tokens, depth):
    saves_products = lambda fn: jax.checkpoint(fn, policy=jax.checkpoint_policies.dots_saveable)  # noqa: E731
    wrap, seed = rng.choice([jax.jit, jax.checkpoint, saves_products]), rng.random()
    return wrap(lambda p, x: block(random.Random(seed), p, x, tokens, depth))(p, x)


def unrolled(rng, p, x, tokens, depth):
    for i, b in enumerate(p["biases"]):
        x = jnp.tanh(x @ p["stack"][i] + b)
    return x


def block(rng, p, x, tokens, depth):
    simple = [
        lambda: jnp.tanh(x @ matrix(rng, p, tokens)),
        lambda: x + doubled_gradient(x, matrix(rng, p, tokens)),
        lambda: x + p["table"][tokens],
        lambda: jax.vmap(lambda w: jnp.sin(x @ w))(p["stack"]).mean(0),
        lambda: x * (1 + (p["stack"] ** 2).mean()),
        lambda: lax.fori_loop(0, 2, lambda i, x: jnp.tanh(x @ p["stack"][i]), x),
    ]
    if depth and rng.random() < 0.7:
        return rng.choice([scanned, scanned, branched, wrapped, unrolled])(
            rng, p, x, tokens, depth - 1
        )
    return rng.choice(simple)()


def across_rows(rng, x, key, per_device):
    """What a loss may do between its layers, once it sees the whole batch."""
    options = [
        lambda: x - x.mean(0),
        lambda: x / jnp.sqrt(1 + jnp.var(x, 0)),
        lambda: jax.nn.softmax(x @ x.T) @ x,
        lambda: x + jnp.roll(x, 1, 0) - x[::-1] / 2,
        lambda: jnp.cumsum(x, 0) / 4,
        lambda: x * jax.random.bernoulli(key, 0.7, x.shape),
        lambda: (
            lax.with_sharding_constraint(x, P("data"))
            if jax.sharding.get_abstract_mesh().axis_names
            else x
        ),
        lambda: x,
    ]
    chosen = rng.choice(options)
    return x if per_device else chosen()


def random_loss(seed, per_device):
    def loss(params, batch, key=None):
        rng, (x, tokens) = random.Random(seed), batch
        for _ in range(3):
            x = across_rows(rng, block(rng, params, x, tokens, depth=2), key, per_device)
        each, mask = jnp.mean(jnp.sin(x) ** 2, 1), tokens > 2
        endings = [each.sum(where=mask) / mask.sum(), each.sum() / 8, each.mean()]
        total = sum(rng.sample(endings, rng.choice([1, 2])))
        total = each.mean() if per_device else total
        return total + rng.choice([0, 0.1]) * optax.tree.norm(params, squared=True)

    return loss


def accumulated(loss, params, batch, key, microbatches):
    """One device's gradient accumulation, in which each microbatch is a batch of its own."""

    def total(params):
        def part(xs):
            own = jax.random.fold_in(key, xs[0]) if microbatches > 1 else key
            return loss(params, xs[1], own)

        parts = tmap(lambda x: x.reshape(microbatches, -1, *x.shape[1:]), batch)
        return lax.map(part, (jnp.arange(microbatches), parts)).mean()

    return jax.jit(jax.value_and_grad(total))(params)


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
@pytest.mark.parametrize("seed", range(LOSSES))
@pytest.mark.sweep
def test_a_random_loss(seed, monkeypatch):
    rng = random.Random(-seed)
    width, layers = rng.choice([(4, 4), (6, 2), (5, 3), (2, 4)])
    params = tmap(lambda x: x / 2, random_tree(shapes_for(width, layers), seed=seed))
    batch = random_tree({"x": (24, width)})["x"], np.random.default_rng(seed).integers(7, size=24)
    sizes, settings = MESHES[seed % len(MESHES)]
    if platform := rng.choice([None, None, "gpu", "gpu", "tpu"]):
        use_backend(monkeypatch, platform)
        settings = settings | {"transport": "auto", "group_bucket_size": rng.choice(["auto", 30])}
        settings = {"devices_per_node": 2 if "pod" in sizes else None} | settings
    keeps = "devices_per_node" in settings and rng.random() < 0.7
    if "model" in sizes and width % 2 == 0:
        split = {"square": P("model"), "stack": P(None, None, "model"), "biases": P(None, "model")}
        settings = settings | {"param_specs": dict.fromkeys(params) | split}
    place = ["whole", "whole", "per_device", "whole", "shard_map"][seed % 5]
    is_manual = place == "shard_map" and "model" not in sizes
    loss, key = random_loss(seed, place != "whole"), jax.random.key(seed)
    mesh = mesh_of(explicit=place == "whole" and rng.random() < 0.3, **sizes)
    microbatches = 1 if is_manual else rng.choice([1, 2])
    if place == "whole":
        value, grads = accumulated(loss, params, batch, key, microbatches)
    else:
        pieces = microbatches * mesh.size // sizes.get("model", 1)
        value, grads = over_microbatches(loss, params, batch, pieces)
    for stage in rng.choice([(1, 3), (2, 3)]):
        tx = jaxzero.zero(optax.sgd(1), "data", mesh=mesh, stage=stage, **settings)
        shards = tx.shard_params(params)
        if is_manual:
            placed = jax.device_put(batch, NamedSharding(mesh, P(tx.context.data_axes)))
            new, _, ours = by_hand(tx, loss, shards, check=False)(shards, tx.init(shards), placed)
        else:
            options = {
                "weight_fn": len if microbatches > 1 else None,
                "per_device": place != "whole",
            }
            if keeps:
                choose(
                    monkeypatch, Choice(keeps_node_weights=True, keeps_node_sums=microbatches > 1)
                )
                options["memory"] = "1GB"
            step = jaxzero.train_step(loss, tx, microbatches=microbatches, **options)
            new, _, metrics = step(shards, tx.init(shards), batch, key)
            ours = metrics.loss
        assert_close((ours, tx.gather(new)), (value, tmap(jnp.subtract, params, grads)), 2e-4)
