"""The schedules and transports that "auto" chooses for accelerators, run on the devices at hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxzero
from jaxzero._comm.buckets import BucketLimits
from jaxzero._comm.topology import grid_at
from tests.support.harness import (
    Run,
    assert_close,
    assert_like_optax,
    by_hand,
    collectives,
    mesh_of,
    needs_cpu,
    over_microbatches,
    random_grads,
    random_tree,
    tmap,
    use_backend,
)

bf16 = jnp.bfloat16
X = random_tree({"x": (16, 6)}, seed=3)["x"]
LAYER = {"up": (6, 10), "bias": (10,), "down": (10, 6)}
STACK = tmap(lambda x: x / 3, random_tree({name: (5, *shape) for name, shape in LAYER.items()}))


def layer(x, p):
    return x + jnp.tanh(x @ p["up"] + p["bias"]) @ p["down"], None


def scanned(params, x, wrap=jax.checkpoint, **options):
    return jnp.mean(lax.scan(wrap(layer), x, params, **options)[0] ** 2)


def auto(mesh, stage, axis_name="data", **settings):
    return jaxzero.zero(
        optax.sgd(1), axis_name, mesh=mesh, stage=stage, group_bucket_size="auto", **settings
    )


def stepped(tx, loss, params, batch=X, **options):
    """The gradient that one step applied, and its program."""
    shards = tx.shard_params(params)
    step, state = jaxzero.train_step(loss, tx, **options), tx.init(shards)
    hlo = step.lower(shards, state, batch).compile().as_text()
    masters = tx.unshard(*step(shards, state, batch)[:2]).masters
    return tmap(lambda old, new: np.float32(old) - new, params, masters), hlo


def expected(loss, params, batch=X, pieces=4):
    return over_microbatches(loss, params, batch, pieces)[1]


def carries(hlo, shape):
    return any(
        shape in line.partition(" while(")[0] for line in hlo.splitlines() if " while(" in line
    )


SCANS = {
    "eight devices": ("gpu", 3, {"data": 8}, {}, {}, 1),
    "reversed, with microbatches": ("gpu", 2, {"data": 4}, {}, {"reverse": True}, 2),
    "unrolled, with no remat": ("gpu", 3, {"data": 4}, {}, {"unroll": 2, "wrap": lambda f: f}, 2),
    "replicas": ("gpu", 3, {"pod": 2, "data": 2}, {"replica_axis": "pod"}, {"reverse": True}, 1),
    "two shard axes": ("gpu", 3, {"x": 2, "y": 2}, {"axis_name": ("x", "y")}, {}, 1),
    "axes out of order": ("gpu", 3, {"x": 2, "y": 2}, {"axis_name": ("y", "x")}, {}, 1),
    "a model axis": (
        "gpu",
        3,
        {"data": 4, "model": 2},
        {"param_specs": {"up": P(None, None, "model"), "bias": None, "down": P(None, "model")}},
        {},
        2,
    ),
}


@pytest.mark.parametrize("case", SCANS)
def test_a_pipelined_scan(case, monkeypatch):
    platform, stage, sizes, settings, options, microbatches = SCANS[case]
    use_backend(monkeypatch, platform)
    mesh, loss = mesh_of(**sizes), functools.partial(scanned, **options)
    grads, hlo = stepped(auto(mesh, stage, **settings), loss, STACK, microbatches=microbatches)
    pieces = microbatches * mesh.size // sizes.get("model", 1)
    assert_close(grads, expected(loss, STACK, pieces=pieces), 2e-4)
    if case != "a model axis":
        assert any(
            carries(hlo, f"f32[{term}{shape}]") for shape in ("6,10", "10,6") for term in ("", "1,")
        )


@pytest.mark.parametrize(("platform", "explicit"), [("gpu", True), ("tpu", False)])
@pytest.mark.usefixtures("either_remat")
def test_a_pipelined_scan_in_a_checked_shard_map(platform, explicit, monkeypatch):
    use_backend(monkeypatch, platform)
    mesh = mesh_of(explicit=explicit)
    tx, x = auto(mesh, 3), jax.device_put(X, jax.NamedSharding(mesh, P("data")))
    shards = tx.shard_params(STACK)
    new, _, _ = by_hand(tx, scanned, shards, check=True)(shards, tx.init(shards), x)
    assert_close(tx.gather(new), tmap(np.subtract, STACK, expected(scanned, STACK)), 2e-4)


@pytest.mark.usefixtures("either_remat")
def test_a_list_is_prefetched_and_its_last_layer_gathered_once(monkeypatch):
    use_backend(monkeypatch, "gpu")
    params = [
        tmap(lambda x: x / 12, random_tree({"w": (128, 256), "v": (256, 128)}, seed=i))
        for i in range(3)
    ]
    x = random_tree({"x": (8, 128)})["x"]

    def loss(params, x):
        apply = jax.checkpoint(lambda x, p: jnp.tanh(x @ p["w"]) @ p["v"])
        return jnp.mean(functools.reduce(apply, params, x) ** 2)

    grads, hlo = stepped(auto(mesh_of(2), 3), loss, params, x)
    assert_close(grads, expected(loss, params, x, 2), 2e-4)
    kinds = ("all-gather", "collective-permute", "reduce-scatter")
    assert sum(len(collectives(hlo, kind)) for kind in kinds) == 3 + 2 + 3


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_16_bit_gradients_are_summed_in_float32(platform, monkeypatch):
    use_backend(monkeypatch, platform)

    def loss(w, x):
        return lax.scan(lambda total, w: (total + (x @ w).sum(), None), bf16(0), w)[0]

    x = np.zeros((4, 4), bf16) + np.array([256, 1, 1, 1], bf16)[:, None]
    grads, hlo = stepped(auto(mesh_of(), 3), loss, np.zeros((4, 4, 4), bf16), x)
    assert np.unique(grads).tolist() == [259]
    assert bool(collectives(hlo, "reduce-scatter")) == (platform == "cpu")


def test_a_number_as_bucket_size_keeps_psum_scatter(monkeypatch):
    use_backend(monkeypatch, "gpu")
    tx = jaxzero.zero(optax.sgd(1), "data", mesh=mesh_of(), stage=3)
    params = tx.shard_params(tmap(lambda x: x.astype(bf16), STACK))
    text = jaxzero.train_step(scanned, tx).lower(params, tx.init(params), X.astype(bf16)).as_text()
    kinds = ("all_gather", "reduce_scatter", "all_to_all", "collective_permute")
    assert [bool(text.count(f"stablehlo.{kind}")) for kind in kinds] == [True, True, False, False]


def test_the_grid_of_a_slice():
    def box(*shape):
        return list(np.ndindex(*shape))

    grids = [grid_at(box(*shape)) for shape in [(8, 8, 1), (2, 4, 1), (2, 2, 2)]]
    assert [grid.shape for grid in grids] == [(8, 8), (2, 4), (2, 2, 2)]
    # With a chip's distance to itself among them, the means would be 5.25, 1.75 and 1.5.
    assert [grid.mean_hops for grid in grids] == pytest.approx([16 / 3, 2, 12 / 7])
    assert grid_at(box(2, 2)[:3]) is None


@pytest.mark.parametrize(
    ("order", "place"),
    [
        (range(8), "unchecked"),
        ([0, 1, 2, 3, 7, 6, 5, 4], "checked"),
        ([5, 0, 3, 6, 1, 7, 2, 4], "unchecked"),
    ],
)
def test_a_reduce_scatter_along_each_physical_axis(order, place, monkeypatch):
    use_backend(monkeypatch, "tpu")
    grid = grid_at([divmod(i, 4) for i in order])
    monkeypatch.setattr("jaxzero._comm.routes.grid_of", lambda group, axes: grid)
    params = random_tree({"a": (5, 7), "b": (3, 40), "c": (24,), "alone": (3, 200)})
    optimizer, steps = optax.sgd(0.1), random_grads(params, 8, 1)
    run = Run(optimizer, params, place, mesh_of(8), transport="auto", group_bucket_size=500)
    assert len(collectives(run.hlo(steps[0]), "reduce-scatter")) == 2 * 2
    assert_like_optax(run, optimizer, params, steps)


@pytest.mark.parametrize(
    ("shape", "mode", "stage", "spec", "dtype"),
    [
        ((67, 3), "clip", 2, None, "int16"),
        ((67, 3), "fill", 3, None, "uint32"),
        ((67, 4), "wrap", 3, None, "int32"),
        ((70, 8), "clip", 3, P("model"), "uint16"),
        ((67, 2), "fill", 3, P(None, "model"), "int32"),
    ],
)
@pytest.mark.parametrize("per_device", [False, True])
def test_an_embedding_and_its_gradient_are_sent_by_rows(
    shape, mode, stage, spec, dtype, per_device
):
    needs_cpu()
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (4, 2)), ("data", "model"))
    tx = auto(mesh, stage, param_specs=spec) if spec else auto(mesh_of(), stage)
    table = random_tree({"table": shape})["table"]
    tokens = np.array([3, 66, 3, -1, 67, 200, -80, 0, 17, 3, 65, 16, 34, 51, 5, 5]).astype(dtype)

    def loss(table, batch):
        fill = {"fill_value": 0} if mode == "fill" else {}
        return (jnp.sin(jnp.take(table, batch[0], 0, mode=mode, **fill)).sum(1) * batch[1]).mean()

    options = {
        "microbatches": 2,
        "weight_fn": lambda batch: jnp.isfinite(batch[1]).sum(),
        "per_device": per_device,
    }
    real = 14 if per_device else 8  # The last microbatch is padding.
    scales = np.where(np.arange(16) < real, np.arange(16.0), np.nan).astype(np.float32)
    grads, hlo = stepped(tx, loss, table, (tokens, scales), **options)
    assert_close(grads, jax.grad(loss)(table, (tokens[:real], scales[:real])), 2e-4)
    kinds = ["reduce-scatter", "all-to-all", *["all-gather"] * (stage == 3)]
    sizes = [size for kind in kinds for each in collectives(hlo, kind) for _, size in each]
    assert max(sizes, default=0) <= 8 * shape[1]  # A microbatch's rows.


@pytest.mark.parametrize(
    ("place", "transport", "dtype"),
    [("checked", "auto", jnp.float32), ("unchecked", "all_to_all", bf16), ("pmap", "auto", bf16)],
)
def test_a_large_leaf_is_sent_in_pieces(place, transport, dtype, monkeypatch):
    needs_cpu()
    monkeypatch.setattr("jaxzero._comm.backends._Cpu.auto_limits", BucketLimits(64, 16))
    shapes = {
        "rows": (92, 5),
        "padded rows": (91, 5),
        "columns": (23, 24),
        "padded columns": (7, 51),
        "stack": (6, 3, 8),
        "flat": (301,),
    }
    params = random_tree(shapes, dtype)
    optimizer, steps = optax.sgd(0.1), random_grads(params, 4, 2)
    run = Run(optimizer, params, place, group_bucket_size="auto", transport=transport)
    assert_like_optax(run, optimizer, params, steps)
    if place != "pmap":
        # The stack is small enough to be reduced whole.
        assert run.hlo(steps[0]).count(" while(") == 2 * len(shapes) - 1
        assert jaxzero.plan(run.tx, params).largest_temporary <= 4 * 6 * 3 * 8


def test_large_leaves_that_are_split_on_a_later_dimension_share_a_bucket():
    params = random_tree({"a": (3, 11001), "b": (3, 5, 2400)})
    optimizer, steps = optax.sgd(0.1), random_grads(params, 4, 1)
    assert_like_optax(Run(optimizer, params), optimizer, params, steps)
