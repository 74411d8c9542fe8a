"""Across nodes a step has one device's numbers, whatever it keeps, and crosses as planned."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxzero
from jaxzero._passes.program import Choice
from jaxzero._plan.hlo import Module
from tests.support.harness import (
    assert_close,
    assert_like_one_device,
    by_hand,
    mesh_of,
    needs_cpu,
    one_step,
    random_tree,
    tmap,
    use_backend,
)
from tests.support.passes import choose

LAYER = {"up": (6, 10), "bias": (10,), "down": (10, 6)}
SHAPES = {name: (4, *shape) for name, shape in LAYER.items()} | {"table": (7, 6)}
PARAMS = tmap(lambda x: x / 3, random_tree(SHAPES))
TOKENS = np.random.default_rng(0).integers(7, size=(96, 2))
KEEP_ALL = Choice(keeps_node_weights=True, keeps_node_sums=True)


def layer(x, p):
    return x + jnp.tanh(x @ p["up"] + p["bias"]) @ p["down"], None


def model(params, tokens, is_scanned):
    """The table is tied, and each `down` is used transposed as well as it is stored."""
    x, stack = params["table"][tokens[:, 0]], {name: params[name] for name in LAYER}
    if is_scanned:
        x = lax.scan(jax.checkpoint(layer), x, stack)[0]
    for i in range(0 if is_scanned else 4):
        x = layer(x, {name: w[i] for name, w in stack.items()})[0]
    logits = x @ params["table"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1]).mean()


scanned, listed = (functools.partial(model, is_scanned=x) for x in (True, False))


def penalized(params, tokens):
    return scanned(params, tokens) + optax.tree.norm(params, squared=True) / 10


SPECS = {"up": P(None, None, "model"), "bias": None, "down": P(None, "model"), "table": None}
LAYOUTS = {
    "2 nodes of 2": ({"data": 4}, {}),
    "3 nodes of 2": ({"data": 6}, {}),
    "a model axis in each node": ({"data": 3, "model": 2}, {"param_specs": SPECS}),
    "half a model axis": ({"data": 4, "model": 2}, {"param_specs": SPECS, "devices_per_node": 4}),
    "replicas": ({"pod": 3, "data": 2}, {"replica_axis": "pod"}),
    "two replicas in a node": (
        {"pod": 4, "data": 2},
        {"replica_axis": "pod", "devices_per_node": 4},
    ),
    "replicas of two nodes": ({"pod": 2, "data": 4}, {"replica_axis": "pod"}),
    "axes out of order": ({"x": 2, "y": 2}, {"axis_name": ("y", "x")}),
}


def sharded(layout, stage=3, optimizer=None, **more):
    sizes, settings = LAYOUTS[layout]
    settings = {"axis_name": "data", "devices_per_node": 2, "group_bucket_size": "auto"} | settings
    return jaxzero.zero(
        optimizer or optax.sgd(1), mesh=mesh_of(**sizes), stage=stage, **settings | more
    )


def cases():
    """Every layout on both kinds of backend, with the other options dealt out among them."""
    stages, losses = (
        itertools.cycle([3, 3, 2, 3, 3, 1, 3]),
        itertools.cycle([scanned, scanned, listed, penalized, scanned]),
    )
    ways = [(1, None), (1, KEEP_ALL._replace(keeps_node_sums=False)), (2, None), (4, KEEP_ALL)]
    for i, (layout, platform, (count, choice)) in enumerate(
        itertools.product(LAYOUTS, ["gpu", "cpu"], ways)
    ):
        name = f"{layout}-{platform}-{count}-{'kept' if choice else 'plain'}"
        options = {"microbatches": count, "per_device": i % 3 == 2}
        yield pytest.param(layout, platform, next(stages), next(losses), choice, options, id=name)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("layout", "platform", "stage", "loss", "choice", "options"), list(cases())
)
def test_a_step_equals_one_device(layout, platform, stage, loss, choice, options, monkeypatch):
    use_backend(monkeypatch, platform)
    if choice:
        choose(monkeypatch, choice)
    options = options | {"memory": choice and "1GB"}
    assert_like_one_device(sharded(layout, stage), loss, PARAMS, TOKENS, options=options)


@pytest.mark.parametrize("layout", ["3 nodes of 2", "replicas of two nodes"])
def test_a_checked_shard_map_equals_one_device(layout, monkeypatch):
    use_backend(monkeypatch, "gpu")
    tx = sharded(layout)
    shards = tx.shard_params(PARAMS)
    new, _, _ = by_hand(tx, scanned, shards, check=True)(shards, tx.init(shards), TOKENS)
    assert_close(tx.gather(new), tmap(np.subtract, PARAMS, jax.grad(scanned)(PARAMS, TOKENS)), 2e-4)


def wide(params, rows):
    x = jnp.outer(rows, jnp.ones(192, rows.dtype))
    layer = lambda x, w: (jnp.tanh(x @ w), None)  # noqa: E731
    return jnp.mean((lax.scan(layer, x, params["stack"])[0] @ params["head"]).astype("f4") ** 2)


@pytest.mark.parametrize(
    ("layout", "settings", "options", "needed"),
    [
        ("2 nodes of 2", {}, {"memory": "1GB"}, 3),
        ("2 nodes of 2", {}, {"memory": "1GB", "microbatches": 4}, 3),
        ("2 nodes of 2", {}, {"microbatches": 2}, 2 * 4),
        ("2 nodes of 2", {"stage": 2}, {"memory": "1GB", "microbatches": 4}, 3),
        ("2 nodes of 2", {"stage": 1}, {"microbatches": 4}, 3),
        ("2 nodes of 2", {"internode_dtype": "bfloat16"}, {"memory": "1GB"}, 2),
        ("3 nodes of 2", {}, {"memory": "1GB", "microbatches": 2}, 4),
        ("replicas", {}, {"microbatches": 2}, 4 * 4 / 3),
        ("replicas", {"internode_dtype": "int8"}, {}, 4 / 3),
        ("replicas", {"internode_dtype": "int4"}, {"microbatches": 2}, 2 / 3),
    ],
)
def test_the_bytes_of_a_parameter_that_leave_a_node(layout, settings, options, needed):
    needs_cpu()
    tx = sharded(layout, internode_gbps=0.1, **settings)
    shapes = {"stack": (4, 192, 192), "head": (192, 192)}
    params = tx.shard_params({k: jax.ShapeDtypeStruct(x, jnp.bfloat16) for k, x in shapes.items()})
    arguments = params, jax.eval_shape(tx.init, params), jnp.ones(48, jnp.bfloat16)
    step = jaxzero.train_step(wide, tx, **options)
    plan, text = step.plan(*arguments), step.lower(*arguments).compile().as_text()
    sent = Module(text, tx.context.mesh.size).leaving(devices_per_node=2)
    assert sent == pytest.approx(plan.internode_bytes, rel=0.001)
    assert 0.9 * needed <= sent / plan.parameter_count <= 1.04 * needed


def test_a_numeric_bucket_size_keeps_one_level_unless_gradients_are_rounded():
    def kinds(**settings):
        tx = sharded("2 nodes of 2", 2, group_bucket_size=10**6, **settings)
        plan = jaxzero.plan(tx, jax.ShapeDtypeStruct((64, 64), jnp.float32))
        return [(x.kind, x.purpose) for x in plan.collectives if "gradients" in x.purpose]

    flat = ("reduce-scatter", "gradients")
    assert kinds() == [flat]
    assert kinds(internode_dtype="int8") == [flat, ("all-to-all", "gradients, between nodes")]
    assert kinds(internode_dtype="int8", devices_per_node=4) == [flat]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices_per_node": 3}, "does not divide the mesh's 4 devices"),
        ({"devices_per_node": 0}, "devices_per_node=0"),
        ({"internode_gbps": 0}, "internode_gbps=0"),
        ({"internode_dtype": "float16"}, '"bfloat16", "int8", "int4"'),
        ({"internode_dtype": "int2.5"}, '"bfloat16", "int8", "int4"'),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        sharded("2 nodes of 2", **settings)


@pytest.mark.sweep
@pytest.mark.parametrize("platform", ["gpu", "cpu"])
@pytest.mark.parametrize("layout", ["3 nodes of 2", "replicas of two nodes", "half a model axis"])
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"optimizer": optax.contrib.muon(0.01)}, id="muon"),
        pytest.param({"optimizer": optax.sgd(1, momentum=0.9), "offload": True}, id="offload"),
        pytest.param({"loss_scale": "dynamic"}, id="loss scale"),
    ],
)
def test_other_settings_equal_one_device(settings, layout, platform, monkeypatch):
    use_backend(monkeypatch, platform)
    choose(monkeypatch, KEEP_ALL)
    options = {"microbatches": 2, "memory": "1GB"}
    _, masters = one_step(sharded(layout, **settings), scanned, PARAMS, TOKENS, options=options)
    plain, grads = settings.get("optimizer", optax.sgd(1)), jax.grad(scanned)(PARAMS, TOKENS)
    updates, _ = plain.update(grads, plain.init(PARAMS), PARAMS)
    assert_close(masters, optax.apply_updates(PARAMS, updates), 1e-4)


@pytest.mark.parametrize("sizes", [{"data": 6}, {"pod": 3, "data": 2}], ids=str)
def test_experts_that_are_split_over_nodes_equal_one_device(sizes, monkeypatch):
    def loss(params, x):
        gates = jax.nn.softmax(x @ params["router"])
        return jnp.mean(jnp.einsum("te,tf,efg->tg", gates, x, params["experts"]) ** 2)

    use_backend(monkeypatch, "gpu")
    params, x = random_tree({"router": (5, 6), "experts": (6, 5, 5)}), random_tree({"x": (24, 5)})
    settings = {"param_specs": {"router": None, "experts": P("data")}, "devices_per_node": 2}
    replicas = "pod" if "pod" in sizes else None
    tx = jaxzero.zero(
        optax.sgd(1), "data", mesh=mesh_of(**sizes), stage=3, replica_axis=replicas, **settings
    )
    options = {"microbatches": 2, "per_device": False}
    assert_like_one_device(tx, loss, params, x["x"], options=options)
