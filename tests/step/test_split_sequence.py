"""A batch that is split along its tokens gives one device's numbers, and stays split."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxzero
from jaxzero._plan import hlo
from tests.support import cudnn
from tests.support.harness import (
    assert_close,
    assert_like_one_device,
    mesh_of,
    needs_cpu,
    one_step,
    random_tree,
    sgd,
    tmap,
)

VOCABULARY, WIDTH, HEAD = 200, 24, 8
cross_entropy = optax.softmax_cross_entropy_with_integer_labels
textbook = functools.partial(jax.nn.dot_product_attention, is_causal=True)
kernel = functools.partial(textbook, implementation="cudnn")


def weights(heads=4, key_heads=2):
    widths = {"q": heads * HEAD, "k": key_heads * HEAD, "v": key_heads * HEAD}
    layers = {name: (2, WIDTH, n) for name, n in widths.items()} | {"o": (2, heads * HEAD, WIDTH)}
    outer = {"embed": (VOCABULARY, WIDTH), "head": (WIDTH, VOCABULARY)}
    return tmap(lambda x: x / 4, random_tree(outer) | {"layers": random_tree(layers, seed=1)})


def hidden(p, tokens, attend=textbook):
    def layer(x, w):
        y = x / jnp.linalg.norm(x, axis=-1, keepdims=True) * 4  # On a row of zeros, this is NaN.
        q, k, v = ((y @ w[name]).reshape(*x.shape[:2], -1, HEAD) for name in "qkv")
        return x + attend(q, k, v).reshape(*x.shape[:2], -1) @ w["o"], None

    return lax.scan(layer, p["embed"][tokens], p["layers"])[0]


def shifts_tokens(p, tokens, attend=textbook):
    return cross_entropy(hidden(p, tokens[:, :-1], attend) @ p["head"], tokens[:, 1:]).mean()


def rolls_labels(p, tokens, attend=textbook):
    return cross_entropy(hidden(p, tokens, attend) @ p["head"], jnp.roll(tokens, -1, 1)).mean()


def flattens(p, tokens):
    logits = (hidden(p, tokens) @ p["head"]).reshape(-1, VOCABULARY)
    return cross_entropy(logits, tokens.reshape(-1)).mean()


def shifts_and_flattens_logits(p, tokens):
    logits, labels = (hidden(p, tokens) @ p["head"])[:, :-1], tokens[:, 1:].reshape(-1)
    losses = cross_entropy(logits.reshape(-1, VOCABULARY), labels)
    return losses.sum(where=labels > 20) / (labels > 20).sum()


def like_pytorch(p, tokens):
    """Attention merges rows and heads, and the labels are picked with an index for each row."""

    def attend(q, *_):
        flat = q.swapaxes(1, 2).reshape(-1, q.shape[1], HEAD)
        scores = (flat @ flat.mT).reshape(len(q), -1, *[q.shape[1]] * 2) + jnp.tri(q.shape[1])
        mixed = jax.nn.softmax(scores).reshape(len(flat), *scores.shape[2:]) @ flat
        return mixed.reshape(len(q), -1, *flat.shape[1:]).swapaxes(1, 2)

    logits = (hidden(p, tokens, attend) @ p["head"]).reshape(-1, VOCABULARY)
    return -jax.nn.log_softmax(logits)[jnp.arange(tokens.size), tokens.reshape(-1)].mean()


LOSSES = [shifts_tokens, rolls_labels, flattens, shifts_and_flattens_logits, like_pytorch]
SPLITS = {
    "one sequence": ({"data": 4}, 1, P(None, "data")),
    "three sequences": ({"data": 4}, 3, P(None, "data")),
    "two data axes": ({"rows": 2, "tokens": 4}, 4, P("rows", "tokens")),
}


def split(name, length=32, **settings):
    sizes, rows, spec = SPLITS[name]
    mesh = mesh_of(**sizes)
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(rows, length), dtype=np.int32)
    return sgd(mesh, tuple(sizes), **settings), jax.device_put(tokens, NamedSharding(mesh, spec))


def compiled(tx, loss, tokens, **options):
    params = tx.shard_params(weights())
    step, arguments = jaxzero.train_step(loss, tx, **options), (params, tx.init(params), tokens)
    return step.lower(*arguments).compile(), step.plan(*arguments)


@pytest.mark.sweep
@pytest.mark.parametrize("name", SPLITS)
@pytest.mark.parametrize("loss", LOSSES)
def test_it_matches_one_device_and_gathers_no_logits_or_scores(loss, name):
    tx, tokens = split(name, 128, stage=3)
    assert_like_one_device(tx, loss, weights(), tokens)
    needs_cpu()
    module = hlo.Module(compiled(tx, loss, tokens)[0].as_text(), tx.context.mesh.size)
    arrays = [
        op.shape
        for each in module.computations.values()
        for op in each.values()
        if op.type[0] != "("
    ]
    rows = {int(np.prod(x[:-1])) for x in arrays if x[-1:] == [VOCABULARY]} - {WIDTH}
    assert max(rows) == tokens.size // tx.context.mesh.size
    assert not [
        x for x in arrays if len(x) > 2 and min(x[-2:]) >= 127 and max(x[:-2]) > 1
    ]  # Scores.


def kernel_of(x, length):
    return x[0, :length, :, None] * x[0, :length, None]


MIXERS = {
    "cumsum": lambda x: jnp.cumsum(x, 1) / 8,
    "max": lambda x: x - (-jnp.abs(x) - 1).max(1, keepdims=True),
    "argmax": lambda x: x * (-jnp.abs(x) - 1).argmax(1)[:, None] / 8,
    "all": lambda x: x * (x != 0).all(1, keepdims=True),
    "sort": lambda x: jnp.sort(x, 1),
    "reverse": lambda x: x[:, ::-1],
    "prefix": lambda x: jnp.concatenate([x[:, :3] * 2, x], 1),
    "stride": lambda x: x[:, ::2],
    "scan over tokens": lambda x: lax.scan(
        lambda h, y: (h := jnp.tanh(h + y), h), x[:, 0], x.swapaxes(0, 1)
    )[1].swapaxes(0, 1),
    "cond": lambda x: lax.cond(x.sum() > 0, jnp.sin, lambda x: x * x.mean(1, keepdims=True), x),
    "while": lambda x: x * lax.while_loop(
        lambda y: y.min() < 3, lambda y: y + 1, lax.stop_gradient(x * x + 1)
    ),
    "dropout": lambda x: x * jax.random.bernoulli(jax.random.key(0), 0.7, x.shape),
    "key for each token": lambda x: x * jax.vmap(jax.random.normal)(
        jax.random.split(jax.random.key(0), x.shape[1])
    )[:, None],
    "convolution": lambda x: lax.conv(
        x.swapaxes(1, 2), jnp.ones((WIDTH, WIDTH, 3)) / 50, (1,), "VALID"
    ).swapaxes(1, 2),
    "transposed convolution": lambda x: lax.conv_transpose(x, kernel_of(x, 4), (3,), "VALID") / 9,
    "upsampling": lambda x: lax.conv_transpose(x, kernel_of(x, 4), (2,), "SAME") / 9,
    "padded convolution": lambda x: lax.conv_transpose(x, kernel_of(x, 1), (1,), [(3, 2)]) / 9,
    "max pooling": lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 2, 1), (1, 1, 1), "VALID"),
    "average pooling": lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2, 1), (1, 3, 1), "VALID"),
    "strided slice": lambda x: lax.slice_in_dim(x, 1, None, 4, 1),
    "slice out of bounds": lambda x: lax.dynamic_slice_in_dim(x, 5 * (x.max() > 0), 12, 1),
    "flat twice": lambda x: jnp.repeat(x.reshape(-1, WIDTH), 2, 0).reshape(len(x), -1, WIDTH),
    "flat positions": lambda x: (
        (flat := x.reshape(-1, WIDTH)) * jnp.cos(lax.broadcasted_iota(float, flat.shape, 0))
    ).reshape(x.shape),
    "flat routing": lambda x: (y := x.reshape(-1, WIDTH))[jnp.argsort(y[:, 0])].reshape(x.shape),
    "flat segments": lambda x: x + jax.ops.segment_sum(
        x.reshape(-1, WIDTH) ** 2 + 1, jnp.arange(x.size // WIDTH) // 40, 4, indices_are_sorted=True
    ).std(0) / 50,
    "flat with features": lambda x: jnp.cumsum(x.reshape(len(x), -1), 1).reshape(x.shape) / 20,
    "flat by time": lambda x: x + x.swapaxes(0, 1).reshape(-1, WIDTH).reshape(x.shape),
    "cholesky": lambda x: x * jnp.linalg.cholesky(x[..., :1, None] ** 2 + 1)[..., 0],
    "custom rule": lambda x: jax.nn.relu(x) + lax.stop_gradient(jax.nn.softplus(x).mean()),
}  # fmt: skip


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["three sequences", "two data axes"])
@pytest.mark.parametrize("mixer", MIXERS)
def test_padding_and_order_never_show(mixer, name):
    def loss(p, tokens):
        x = MIXERS[mixer](jnp.tanh(p["embed"][tokens[:, 1:]] + p["positions"][:15]))
        return jnp.mean(jnp.sin(x @ p["head"]) * jnp.arange(x.shape[1])[:, None]) / 8

    params = {
        "embed": weights()["embed"],
        **random_tree({"positions": (16, WIDTH), "head": (WIDTH, 5)}),
    }
    tx, tokens = split(name, 16, stage=3)
    assert_like_one_device(tx, loss, params, tokens)


@pytest.mark.parametrize("loss", [shifts_tokens, shifts_and_flattens_logits])
def test_microbatches_and_evaluation(loss):
    tx, tokens = split("two data axes")
    assert_like_one_device(tx, loss, weights(), tokens, options={"microbatches": 2})
    result = jaxzero.eval_step(loss, tx)(tx.shard_params(weights()), tokens)
    assert_close(result.loss, loss(weights(), np.asarray(tokens)))


@pytest.mark.sweep
@pytest.mark.parametrize("name", SPLITS)
@pytest.mark.parametrize("loss", LOSSES)
def test_with_a_budget_no_tile_communicates(loss, name):
    needs_cpu()
    tx, tokens = split(name, 512)
    memory = compiled(tx, loss, tokens)[1].peak.total // 4
    program, plan = compiled(tx, loss, tokens, memory=memory)
    assert plan.tiled
    module = hlo.Module(program.as_text(), tx.context.mesh.size)
    assert max(count for _, _, count, _ in module.collectives()) <= 2  # There are two layers.
    assert_like_one_device(tx, loss, weights(), tokens, options={"memory": memory})


@pytest.mark.parametrize(
    ("name", "loss", "heads", "own"),
    [
        ("one sequence", rolls_labels, (8, 4), (2, 1)),
        ("one sequence", shifts_tokens, (12, 2), (3, 1)),
        ("three sequences", shifts_tokens, (6, 3), (2, 2)),
        ("two data axes", shifts_tokens, (8, 1), (2, 1)),
    ],
)
def test_cudnn_gets_all_tokens_of_some_heads(monkeypatch, name, loss, heads, own):
    cudnn.install(monkeypatch)
    tx, tokens = split(name, stage=3)
    with_kernel = functools.partial(loss, attend=kernel)
    assert_like_one_device(tx, with_kernel, weights(*heads), tokens, reference=loss)
    rows, length = len(tokens) // SPLITS[name][0].get("rows", 1), 32 - (loss is shifts_tokens)
    assert set(cudnn.SHAPES) == {tuple((rows, length, n, HEAD) for n in own)}


@pytest.mark.parametrize("shape", [(1, 1), (1, 6), (4, 1), (4, 6)])
def test_cudnn_with_a_trained_bias_and_lengths(monkeypatch, shape):
    def loss(p, tokens, attend=textbook):
        lengths = 20 + tokens[:, 0] % 10
        return rolls_labels(
            p, tokens, functools.partial(attend, bias=p["bias"], key_value_seq_lengths=lengths)
        )

    cudnn.install(monkeypatch)
    tx, tokens = split("two data axes")
    params = weights(6, 2) | random_tree({"bias": (*shape, 32, 32)})
    assert_like_one_device(
        tx, functools.partial(loss, attend=kernel), params, tokens, reference=loss
    )


@pytest.mark.parametrize("explicit", [False, True])
def test_cudnn_beside_a_model_axis(monkeypatch, explicit):
    cudnn.install(monkeypatch)
    mesh = mesh_of(data=2, model=2, explicit=explicit)
    layers = dict.fromkeys("qkv", P(None, None, "model")) | {"o": P(None, "model")}
    tx = sgd(mesh, param_specs={"embed": None, "head": None, "layers": layers})
    tokens = jax.device_put(np.arange(32)[None], NamedSharding(mesh, P(None, "data")))
    loss = functools.partial(shifts_tokens, attend=kernel)
    assert_like_one_device(tx, loss, weights(), tokens, reference=shifts_tokens)
    assert set(cudnn.SHAPES) == {((1, 31, 1, HEAD),) * 2}
    result = jaxzero.eval_step(loss, tx)(tx.shard_params(weights()), tokens)
    assert_close(result.loss, shifts_tokens(weights(), np.asarray(tokens)))


def test_the_kernels_own_dropout_is_refused(monkeypatch):
    cudnn.install(monkeypatch)
    tx, tokens = split("one sequence")
    attend = functools.partial(cudnn.cudnn.dot_product_attention, dropout_rate=0.1)
    with pytest.raises(ValueError, match="split the batch by rows"):
        compiled(tx, functools.partial(rolls_labels, attend=attend), tokens)


@pytest.mark.parametrize("loss", [rolls_labels, shifts_tokens])
def test_a_kernel_by_heads_costs_all_to_alls_and_no_gather(loss):
    needs_cpu()
    tx, tokens = split("one sequence", 64)
    heads = dict.fromkeys(["in_specs", "out_specs"], P(None, None, "data"))
    attend = jax.shard_map(textbook, mesh=tx.context.mesh, **heads)
    by_heads, params = functools.partial(loss, attend=attend), weights(4, 4)
    assert_like_one_device(tx, by_heads, params, tokens, reference=loss)
    text = (
        jaxzero.train_step(by_heads, tx).lower(params, tx.init(params), tokens).compile().as_text()
    )
    in_layers = {kind for kind, _, count, _ in hlo.Module(text, 4).collectives() if count > 1}
    assert in_layers == {"all-to-all", "reduce-scatter"}


@pytest.mark.parametrize("name", SPLITS)
def test_the_estimate_counts_each_devices_own_tokens(name):
    """Attention is left out, so that a device has the same work as with sequences of its own."""
    tx, tokens = split(name, 4096)
    mesh, axes = tx.context.mesh.abstract_mesh, tx.context.data_axes
    tx, params = sgd(mesh, axes), jax.eval_shape(weights)
    loss = functools.partial(shifts_tokens, attend=lambda q, k, v: q)

    def activations(shape, spec):
        batch = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=NamedSharding(mesh, spec))
        plan = jaxzero.train_step(loss, tx).plan(params, jax.eval_shape(tx.init, params), batch)
        return plan.peak.activations

    separate = activations((mesh.size, tokens.size // mesh.size + 1), P(axes))
    assert 0.9 < activations(tokens.shape, SPLITS[name][2]) / separate < 1.25


@pytest.mark.parametrize("rows", [1, 4])
def test_a_kernels_gradient_is_not_split_along_its_window(rows):
    """With one row, the compiler takes the sum, and the kernel's shards lie along its window."""

    def loss(p, x):
        return jnp.sin(lax.conv_transpose(x, p["w"], (3,), "VALID")).mean()

    batch = random_tree({"x": (rows, 32, 3)})["x"]
    assert_like_one_device(sgd(), loss, random_tree({"w": (4, 3, 3)}), batch)


def test_an_uneven_result_is_returned_whole():
    def loss(p, tokens):
        picked = jnp.take(p["embed"][tokens], tokens[0, 1:], 1, mode="wrap")
        return picked.mean(), picked.swapaxes(0, 1)

    tx, tokens = split("two data axes", 12)
    metrics, _ = one_step(tx, loss, weights(), tokens, options={"has_aux": True})
    assert_close(metrics.aux, loss(weights(), np.asarray(tokens))[1])


def test_cudnn_with_learned_queries(monkeypatch):
    def loss(p, tokens, attend=textbook):
        def pooled(q, k, v):
            return q + attend(jnp.ones((len(q), 2, *q.shape[2:])), k, v, is_causal=False)[:, :1]

        return shifts_tokens(p, tokens, pooled)

    cudnn.install(monkeypatch)
    tx, tokens = split("one sequence")
    with_kernel = functools.partial(loss, attend=kernel)
    assert_like_one_device(tx, with_kernel, weights(), tokens, reference=loss)


def test_a_strided_slice_of_a_strided_slice_of_the_rows():
    def loss(w, x):
        return jnp.sin(lax.slice_in_dim(lax.slice_in_dim(x * w, 2, 13, 3), 2, 3, 4)).sum()

    arrays = random_tree({"w": (2,), "x": (16, 2)})
    assert_like_one_device(sgd(mesh_of(8)), loss, arrays["w"], arrays["x"])
