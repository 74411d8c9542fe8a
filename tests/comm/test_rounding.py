"""`internode_dtype`: the mean is right, the error is bounded, and all devices agree."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxzero
from jaxzero._comm.rounding import CODES
from tests.support.harness import Run, assert_same_bits, mesh_of, random_tree, tmap, use_backend

DTYPES = ["bfloat16", "int8", "int4"]
LAYOUTS = {
    "flat": ({"data": 6}, {}),
    "two replicas": ({"pod": 2, "data": 2}, {"replica_axis": "pod"}),
    "three replicas": ({"pod": 3, "data": 2}, {"replica_axis": "pod"}),
    "two replicas in a node": ({"pod": 6, "data": 1}, {"replica_axis": "pod"}),
}
# The error of one rounding, as a root mean square, relative to that of normal numbers.
ERRORS = {"bfloat16": 0.002, "int8": 0.01, "int4": 0.18}


def there_and_back(dtype, x):
    code = CODES[dtype]
    return np.asarray(jax.jit(lambda x: code.rotated(code.decode(code.encode(x))))(x))


@pytest.mark.parametrize("dtype", CODES)
def test_the_mean_is_right_even_far_below_one_step(dtype):
    rng = np.random.default_rng(0)
    x = np.tile(np.float32(rng.normal(size=128) * 1e-3), (1, 20_000, 1))
    x[..., 0] = rng.uniform(1, 2, 20_000)
    errors = (there_and_back(dtype, x) - x)[0]
    assert np.all(abs(errors.mean(0)) <= 4.5 * errors.std(0) / 20_000**0.5 + 1e-7)


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_an_error_is_at_most_one_step(dtype, size):
    code, x = CODES[dtype], np.float32(np.random.default_rng(0).normal(size=(2, 50, 128)) * size)
    step = 1.01 * abs(x).max(-1, keepdims=True) / (2 ** (code.bits - 1) - 1)
    assert np.all(abs(code.decode(sent := code.encode(x, is_rotated=True)) - x) <= step)
    assert sent.nbytes == code.bytes_per_element * x.size


@pytest.mark.parametrize("dtype", CODES)
def test_zeros_stay_zero_and_what_is_not_finite_stays_so(dtype):
    x = np.ones((1, 5, 128), np.float32)
    x[0, 0], x[0, 1:4, 7] = 0, [np.inf, -np.inf, np.nan]
    y = there_and_back(dtype, x)[0]
    assert not y[0].any()
    assert not np.isfinite(y[1:4, 7]).any()
    assert np.isfinite(y[4]).all()


def run_of(layout, params, place="checked", optimizer=None, **settings):
    sizes, own = LAYOUTS[layout]
    settings = {"devices_per_node": 2} | own | settings
    return Run(optimizer or optax.sgd(1), params, place, mesh_of(**sizes), **settings)


def draws(params, n, seed=0):
    """Each device's gradients. A leaf's are as large as its weights, which differ a lot."""
    rng = np.random.default_rng(seed)
    return tmap(lambda p: np.float32(rng.normal(size=(n, *p.shape)) * abs(p).mean()), params)


# The biases are fused into one array.
SHAPES = {"w": (61, 70), "v": (3, 1000)} | {f"bias{i}": (600,) for i in range(8)}
PARAMS = {k: np.full(shape, 10.0**-i, np.float32) for i, (k, shape) in enumerate(SHAPES.items())}


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_leaf_has_an_error_of_its_own_size_whatever_the_buckets(layout, dtype):
    results = []
    for size in (10**7, 5000, 0):
        run = run_of(layout, PARAMS, internode_dtype=dtype, group_bucket_size=size)
        run.train([grads := draws(PARAMS, run.mesh.size)])
        results.append(run.params)
    for name, x in results[0].items():
        exact = grads[name].mean(0)
        error = np.std(PARAMS[name] - x - exact) / np.std(exact)
        assert ERRORS[dtype] / 4 < error < 1.6 * ERRORS[dtype]
        assert len({np.asarray(copy.data).tobytes() for copy in x.addressable_shards}) == 1
    for other in results[1:]:
        tmap(
            lambda a, b: np.testing.assert_allclose(a, b, 0, 1e-5 * abs(a).max()), results[0], other
        )


def test_it_works_under_pmap():
    run = run_of("flat", PARAMS, "pmap", internode_dtype="int8")
    run.train([grads := draws(PARAMS, 6)])
    error = np.std(PARAMS["w"] - run.params["w"][0] - (exact := grads["w"].mean(0))) / np.std(exact)
    assert 0.001 < error < ERRORS["int8"]


def loss(params, x):
    layer = lambda x, w: (jnp.tanh(x @ w), None)  # noqa: E731
    return jnp.mean(jax.lax.scan(layer, x, params["stack"])[0] ** 2)


def training(layout, dtype, **settings):
    sizes, own = LAYOUTS[layout]
    settings |= own | {"stage": 3, "group_bucket_size": "auto", "devices_per_node": 2}
    tx = jaxzero.zero(
        optax.adam(0.01), "data", mesh=mesh_of(**sizes), internode_dtype=dtype, **settings
    )
    params = tx.shard_params(tmap(lambda x: x / 4, random_tree({"stack": (4, 17, 17)})))
    return tx, jaxzero.train_step(loss, tx, microbatches=2), (params, tx.init(params))


X = random_tree({"x": (24, 17)})["x"]


@pytest.mark.parametrize(("layout", "dtype"), [("flat", "int4"), ("three replicas", "int8")])
def test_a_resumed_run_repeats_the_noise(layout, dtype, tmp_path, monkeypatch):
    use_backend(monkeypatch, "gpu")
    tx, step, held = training(layout, dtype)
    held = step(*held, X)[:2]
    jaxzero.checkpoint.save(tmp_path, 1, tx, *held)
    restored = jaxzero.checkpoint.restore(tmp_path, tx, held[0])
    assert_same_bits(step(restored.params, restored.state, X)[:2], step(*held, X)[:2])


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [("flat", "int8"), ("two replicas", "bfloat16"), ("three replicas", "int4")],
)
def test_an_overflow_on_one_device_skips_the_step_on_all(layout, dtype, monkeypatch):
    use_backend(monkeypatch, "gpu")
    _, step, held = training(layout, dtype, loss_scale="dynamic")
    before, x = jax.device_get(held[0]), np.array(X)
    x[-1, 0] = np.inf
    params, _, metrics = step(*held, x)
    assert not any(copy.data for copy in metrics.applied.addressable_shards)
    assert_same_bits(params, before)


def test_it_is_refused_where_it_would_round_inside_a_node():
    def planned(axes):
        nodes = {"devices_per_node": np.int64(2), "internode_dtype": "int8"}
        tx = jaxzero.zero(optax.sgd(1), axes, mesh=mesh_of(x=2, y=2), **nodes)
        return jaxzero.plan(tx, jnp.ones((16, 128)))

    assert planned(("x", "y")).internode_bytes
    with pytest.raises(ValueError, match=r"inside a node.*order \('x', 'y'\)"):
        planned(("y", "x"))
