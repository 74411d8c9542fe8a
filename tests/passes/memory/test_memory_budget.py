"""`memory=` changes no number, and the compiled step keeps within it."""

import functools
import os
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxzero
from benchmarks.workloads import llama, long_context
from benchmarks.workloads.compiled import abstract, memory_of
from jaxzero._passes.program import Choice
from jaxzero._plan.cli.training import mesh_of_gpus
from jaxzero._step import budget
from tests.support.harness import (
    assert_close,
    mesh_of,
    needs_cpu,
    no_compilation,
    random_tree,
    tmap,
    use_backend,
)
from tests.support.passes import choose

BUDGETS = int(os.environ.get("JAXZERO_BUDGETS", 2))
WIDTH, HIDDEN, VOCABULARY = 8, 48, 200


def mlp(p, x, key):
    return jax.nn.gelu(x @ p["up"]) @ p["down"]


def dropout(p, x, key):
    hidden = jnp.tanh(x @ p["up"])
    return (hidden * jax.random.bernoulli(key, 0.7, hidden.shape)) @ p["down"]


def attention(p, x, key):
    heads = jnp.split((x @ p["up"][:, : 3 * WIDTH]).reshape(*x.shape[:2], -1, 4), 3, axis=2)
    return jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)


def convolution(p, x, key):
    kernel, numbers = jnp.stack([p["up"], p["up"] / 2]), ("NWC", "WIO", "NWC")
    hidden = lax.conv_general_dilated(x, kernel, (1,), "SAME", dimension_numbers=numbers)
    return lax.reduce_window(hidden, -jnp.inf, lax.max, (1, 2, 1), (1, 1, 1), "SAME") @ p["down"]


def recurrence(p, x, key):
    def cell(state, x):
        state = jnp.tanh(jnp.tanh((state + x) @ p["up"]) @ p["down"])
        return state, state

    return lax.scan(cell, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1].swapaxes(0, 1)


@jax.custom_vjp
def rounded(x):
    return jnp.sin(x)


rounded.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g / (1 + x**2),))


def own_rule(p, x, key):
    return rounded(x @ p["up"]) @ p["down"]


def statistics(p, x, key):
    hidden = x @ p["up"]
    return jnp.tanh(hidden - hidden.mean((0, 1))) @ p["down"]


BLOCKS = [mlp, dropout, attention, convolution, recurrence, own_rule, statistics]


def cross_entropy(logits, tokens):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens)
    return losses.sum(where=tokens > 20) / (tokens > 20).sum()


LOSSES = [
    cross_entropy,
    lambda logits, tokens: jnp.sqrt(jnp.mean(logits**2)),  # Its gradient needs the whole loss.
    lambda logits, tokens: jnp.mean(jax.nn.logsumexp(logits, -1) * jnp.arange(tokens.shape[1])) / 9,
]


def model(blocks, last=cross_entropy, is_scanned=True, wrap=lambda fn: fn, depth=4):
    @wrap
    def layer(x, p_and_key):
        for block in blocks:
            x = x + block(p_and_key[0], jax.nn.standardize(x), p_and_key[1]) / 2
        return x, None

    def loss(params, tokens, key):
        x, keys = params["embed"][tokens], jax.random.split(key, depth)
        if is_scanned:
            x, _ = lax.scan(layer, x, (params["layers"], keys))
        for p_and_key in () if is_scanned else zip(params["layers"], keys, strict=True):
            x, _ = layer(x, p_and_key)
        return last(x @ params["head"], jnp.roll(tokens, 1, 1))

    shapes = {"up": (depth, WIDTH, HIDDEN), "down": (depth, HIDDEN, WIDTH)}
    layers = tmap(lambda x: x / 4, random_tree(shapes))
    layers = layers if is_scanned else [tmap(lambda x, i=i: x[i], layers) for i in range(depth)]
    outer = random_tree({"embed": (VOCABULARY, WIDTH), "head": (WIDTH, VOCABULARY)})
    return loss, {**tmap(lambda x: x / 4, outer), "layers": layers}


def tokens_of(rows, length):
    return np.random.default_rng(0).integers(VOCABULARY, size=(rows, length))


def stepped(tx, loss, params, tokens, **options):
    """The loss and the gradient that a step applied, its compiled peak, and the step."""
    shards, step = tx.shard_params(params), jaxzero.train_step(loss, tx, **options)
    arguments = shards, tx.init(shards), tokens, jax.random.key(1)
    peak = memory_of(step.lower(*arguments).compile())["peak_bytes"]
    plan = functools.partial(step.plan, *jax.eval_shape(lambda: arguments))
    new, _, metrics = step(*arguments)
    return (metrics.loss, tmap(np.subtract, params, tx.gather(new))), peak, plan


def sgd(stage=3, mesh=None, **settings):
    mesh = mesh or mesh_of()
    return jaxzero.zero(optax.sgd(1), "data", mesh=mesh, stage=stage, **settings)


def on_one_device(loss, params, tokens):
    return jax.jit(jax.value_and_grad(loss))(params, tokens, jax.random.key(1))


def least_of(error):
    return int(re.search(r"\(([\d,]+) bytes\)", str(error))[1].replace(",", ""))


@pytest.mark.parametrize("seed", range(BUDGETS))
def test_a_random_loss_at_a_random_budget(seed, monkeypatch):
    needs_cpu()
    draw = random.Random(seed)
    wrap = draw.choice([lambda fn: fn, lambda fn: fn, jax.checkpoint])
    blocks = [dropout, draw.choice(BLOCKS)] if seed % 2 else draw.sample(BLOCKS, 2)
    loss, params = model(blocks, draw.choice(LOSSES), draw.random() < 0.6, wrap, 2)
    sizes = draw.choice([{"data": 4}, {"data": 3}, {"data": 2, "model": 2}])
    specs = {"embed": P(), "head": P(None, "model"), "layers": P()} if "model" in sizes else None
    mesh = mesh_of(explicit=draw.random() < 0.25, **sizes)
    tx = sgd(draw.choice([1, 2, 3, 3]), mesh, param_specs=specs, offload=draw.random() < 0.2)
    options = {"microbatches": draw.choice([1, 1, 2]), "per_device": draw.random() < 0.25}
    tokens = tokens_of(24, draw.choice([32, 37, 64]))
    expected, most, _ = stepped(tx, loss, params, tokens, **options)

    compiled, count = budget._compiled_peak, []
    monkeypatch.setattr(budget, "_compiled_peak", lambda *x: count.append(1) or compiled(*x))
    memory = int(most * draw.uniform(0.3, 0.9))
    try:
        found, peak, _ = stepped(tx, loss, params, tokens, memory=memory, **options)
    except ValueError as error:  # What it asks for must then do.
        memory, count[:] = least_of(error), []
        found, peak, _ = stepped(tx, loss, params, tokens, memory=memory, **options)
    assert peak <= memory
    assert len(count) <= 6
    assert_close(found, expected, 2e-4)


@pytest.mark.parametrize(
    ("blocks", "is_scanned", "choice"),
    [
        ([attention, dropout], True, Choice(saved=0, tile=9000, offloads=True)),
        ([convolution], False, Choice(saved=0, tile=9000, offloads=True)),
        ([own_rule], True, Choice(keeps_weights=True)),
    ],
    ids=["scanned", "listed", "keeping weights"],
)
def test_each_means_on_a_gpus_schedule(blocks, is_scanned, choice, monkeypatch):
    use_backend(monkeypatch, "gpu")
    choose(monkeypatch, choice)
    loss, params = model(blocks, is_scanned=is_scanned, depth=4 if is_scanned else 3)
    tokens = tokens_of(16, 37)
    found, _, plan = stepped(sgd(), loss, params, tokens, memory="1GB")
    assert_close(found, on_one_device(loss, params, tokens), 2e-4)
    plan, shards = plan(), sgd().shard_params(params)
    arguments = shards, jax.eval_shape(sgd().init, shards), tokens, jax.random.key(1)
    stepped_flops = jaxzero.train_step(loss, sgd()).plan(*arguments).flops
    assert bool(plan.offloaded) == bool(plan.recomputed) == choice.offloads
    assert bool(plan.tiled) == bool(choice.tile)
    assert attention not in blocks or any(x.length % x.size for x in plan.tiled)
    assert plan.flops == stepped_flops
    purposes = {x.purpose for x in plan.collectives}
    assert ("parameters, backward" in purposes) != choice.keeps_weights


def test_a_tight_budget_runs_a_callback_once_and_compiles_no_more(monkeypatch):
    needs_cpu()
    calls = []

    def noting(p, x, key):
        jax.debug.callback(lambda _: calls.append("effect"), x[0, 0, 0])
        shape, seen = jax.ShapeDtypeStruct((), x.dtype), lax.stop_gradient(x[0, 0, 0])
        scale = jax.pure_callback(lambda _: calls.append("pure") or np.float32(0.5), shape, seen)
        return mlp(p, x * scale, key)

    (loss, params), tx, tokens = model([noting]), sgd(mesh=mesh_of(1)), tokens_of(4, 256)
    step, shards = jaxzero.train_step(loss, tx, memory=600_000), tx.shard_params(params)
    arguments = shards, tx.init(shards), jnp.asarray(tokens), jax.random.key(1)
    plan = step.plan(*arguments)
    assert plan.tiled
    assert plan.recomputed
    compiled = step.lower(*arguments).compile()
    assert memory_of(compiled)["peak_bytes"] <= 600_000
    with no_compilation():
        jax.block_until_ready(step(*arguments))
    jax.effects_barrier()
    assert sorted(calls) == ["effect"] * 4 + ["pure"] * 4


def test_a_roomy_budget_takes_one_compilation_and_drops_the_models_remats(monkeypatch):
    compiled, count = budget._compiled_peak, []
    monkeypatch.setattr(budget, "_compiled_peak", lambda *x: count.append(1) or compiled(*x))
    loss, params = model([mlp], wrap=jax.checkpoint)
    found, _, plan = stepped(sgd(), loss, params, tokens_of(4, 8), memory=80e9)
    assert_close(found, on_one_device(loss, params, tokens_of(4, 8)), 2e-4)
    assert (len(count), plan().recomputed, plan().tiled) == (1, (), ())


@pytest.mark.parametrize("then", [jnp.tanh, jax.nn.log_softmax], ids=["capped", "normalized"])
def test_logits_that_the_loss_shifts_and_flattens_are_tiled(then):
    def loss(p, tokens, key):
        logits = 3 * then(p["embed"][tokens] @ p["embed"].T + p["bias"])
        return cross_entropy(logits[:, 1::2].reshape(-1, VOCABULARY), tokens[:, ::2].reshape(-1))

    needs_cpu()
    params, tokens = (
        random_tree({"embed": (VOCABULARY, WIDTH), "bias": (VOCABULARY,)}),
        tokens_of(4, 512),
    )
    found, _, _ = stepped(sgd(), loss, params, tokens, memory=256 * VOCABULARY * 4)
    assert_close(found, on_one_device(loss, params, tokens), 2e-4)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_shift_is_not_moved_past_work_that_mixes_rows(axis):
    def loss(w, x, key):
        return jnp.mean(jax.nn.log_softmax(x @ w, axis)[:, :-1] ** 2)

    w, x = random_tree({"w": (2, 4), "x": (4, 4, 2)}).values()
    assert_close(stepped(sgd(), loss, w, x, memory="1GB")[0], on_one_device(loss, w, x), 2e-4)


def test_a_batch_that_is_a_scans_carry_and_its_target(monkeypatch):
    def loss(w, x, key):
        y, _ = lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)
        return jnp.mean((y @ w[0] - x) ** 2)

    use_backend(monkeypatch, "gpu")
    choose(monkeypatch, Choice(saved=0))
    w, x = random_tree({"w": (3, WIDTH, WIDTH), "x": (16, WIDTH)}).values()
    assert_close(stepped(sgd(), loss, w, x, memory="1GB")[0], on_one_device(loss, w, x), 2e-4)


def test_an_evaluation_is_tiled():
    needs_cpu()
    (loss, params), tx = model([attention], depth=1), sgd()
    arguments = tx.shard_params(params), tokens_of(4, 256), jax.random.key(1)
    step = jaxzero.eval_step(loss, tx, memory="200kB")
    assert memory_of(step.lower(*arguments).compile())["peak_bytes"] <= 200_000
    assert_close(step(*arguments).loss, jax.jit(loss)(params, *arguments[1:]))


def test_a_budget_that_is_too_small_says_what_would_do_and_donates_nothing():
    (loss, params), tx = model([mlp], depth=1), sgd(2)
    shards = tx.shard_params(params)
    arguments = shards, tx.init(shards), tokens_of(4, 256), jax.random.key(1)
    with pytest.raises(ValueError, match=r"(?s)least.*test_memory_budget\.py:\d+.*stage=3") as info:
        jaxzero.train_step(loss, tx, memory="1kB")(*arguments)
    assert least_of(info.value) > 1000
    assert not any(x.is_deleted() for x in jax.tree.leaves(arguments[:2]))


@pytest.mark.parametrize("memory", ["80", "a lot", "-1GB", 0, 0.5, True, [80]], ids=repr)
def test_what_is_no_size_is_refused_at_once(memory):
    with pytest.raises((TypeError, ValueError), match=r"memory.*80GB"):
        jaxzero.train_step(lambda w, x: w, sgd(), memory=memory)


def test_a_models_state_is_updated_once_in_a_tiled_step(monkeypatch):
    def loss(p, tokens, model_state):
        logits = jnp.tanh(p["embed"][tokens]) @ p["head"] - model_state
        return cross_entropy(logits, tokens), (model_state + logits.mean((0, 1))) / 2

    choose(monkeypatch, Choice(saved=0, tile=9000))
    params = random_tree({"embed": (VOCABULARY, WIDTH), "head": (WIDTH, VOCABULARY)})
    tx, tokens, mean = sgd(), tokens_of(4, 37), jnp.ones(VOCABULARY)
    step = jaxzero.train_step(loss, tx, has_state=True, memory="1GB")
    shards = tx.shard_params(params)
    arguments = shards, tx.init(shards), tokens
    assert step.plan(*arguments, model_state=mean).tiled
    expected = jax.jit(jax.value_and_grad(loss, has_aux=True))(params, tokens, mean)
    new, _, metrics = step(*arguments, model_state=mean)
    applied = tmap(np.subtract, params, tx.gather(new))
    assert_close(((metrics.loss, metrics.model_state), applied), expected, 2e-4)


def planned_for_gpus(loss, optimizer, stage, params, batch, memory):
    mesh = mesh_of_gpus({"data": 4})
    tx = jaxzero.zero(optimizer, "data", mesh=mesh, stage=stage, group_bucket_size="auto")
    step = jaxzero.train_step(loss, tx, memory=memory)
    return step.plan(params, jax.eval_shape(tx.init, params), batch)


@pytest.mark.any_jax
def test_the_least_budget_is_not_overstated_for_terabytes_of_scores():
    def loss(w, x):
        return (jax.nn.softmax(x @ w @ x.mT) @ x).mean()

    shapes = jax.ShapeDtypeStruct((8, 8), "f4"), jax.ShapeDtypeStruct((4, 2**20, 8), "f4")
    assert planned_for_gpus(loss, optax.sgd(1), 2, *shapes, "1GB").tiled
    with pytest.raises(ValueError, match="least") as info:
        planned_for_gpus(loss, optax.sgd(1), 2, *shapes, "1MB")
    assert least_of(info.value) < 1e9


@pytest.mark.any_jax
def test_no_collective_waits_for_an_array_on_the_host(monkeypatch):
    """XLA:GPU refuses a loop that stacks a host array which has been through a barrier."""

    def loss(stack, x):
        def once(y):
            jax.debug.callback(lambda: None)
            return jnp.sin(y)

        def layer(x, w):
            return x @ w, jax.lax.cond(x[0, 0] > 0, once, jnp.cos, x @ w @ w)

        return sum(y.sum() for y in jax.lax.scan(layer, x, stack))

    choose(monkeypatch, Choice(saved=0, offloads=True))
    mesh = mesh_of_gpus({"data": 4})
    tx = jaxzero.zero(optax.sgd(1), "data", mesh=mesh, stage=3, group_bucket_size="auto")
    stack = tx.shard_params(jax.ShapeDtypeStruct((8, 256, 256), "f4"))
    arguments = stack, jax.eval_shape(tx.init, stack), jax.ShapeDtypeStruct((4096, 256), "f4")
    jaxpr = jaxzero.train_step(loss, tx, memory="1GB").trace(*arguments).jaxpr
    loops = [x.params["jaxpr"] for x in jaxpr.eqns if x.primitive.name == "scan"]
    on_host = [x.primitive.name for x in loops[0].eqns for y in x.outvars if "host" in str(y.aval)]
    assert set(on_host) == {"device_put"}


@pytest.mark.any_jax
def test_a_plan_without_devices_counts_the_update_against_the_budget():
    shapes = (
        jax.ShapeDtypeStruct((4096, 4096), "bfloat16"),
        jax.ShapeDtypeStruct((4, 4096), "bfloat16"),
    )
    arguments = lambda w, x: (x @ w).mean(), optax.contrib.muon(1), 2, *shapes
    peak = planned_for_gpus(*arguments, None).peak
    assert peak.phase == "update"
    with pytest.raises(ValueError, match="update") as info:
        planned_for_gpus(*arguments, peak.total - 1)
    assert least_of(info.value) == peak.total


@pytest.mark.any_jax
def test_llama_8b_is_planned_for_h100s_that_are_not_here():
    tokens, gigabytes = 8192, 25
    mesh = mesh_of_gpus({"data": 8}).update_axis_types({"data": jax.sharding.AxisType.Auto})
    tx = jaxzero.zero(optax.adamw(1), "data", mesh=mesh, stage=3, group_bucket_size="auto")
    params = tx.shard_params(llama.Llama().shapes())
    held = params, jax.eval_shape(tx.init, params)
    loss = functools.partial(long_context.textbook, attend=long_context.kernel(mesh))
    step = jaxzero.train_step(loss, tx, memory=f"{gigabytes}GB")
    plan = step.plan(
        *abstract(held, tx.shardings(held)), jax.ShapeDtypeStruct((8, tokens + 1), "i4")
    )
    assert plan.peak.total <= gigabytes * 1e9
    assert not plan.offloaded
    # The head is tiled, but gathered and reduced once, and its logits are computed once.
    assert [x.count for x in plan.by_parameter if x.purpose == "params['head']"] == [1, 1]
    assert [x for x in plan.recomputed if "head" in x.source] == []


def logits_of(table, tokens):
    return table[tokens] @ table.T


def picked_by_arange(table, tokens, key):
    z, labels = logits_of(table, tokens)[:, :-1].reshape(-1, len(table)), tokens[:, 1:].ravel()
    return -jax.nn.log_softmax(z)[jnp.arange(len(z))[:, None], labels[:, None]].mean()


def picked_by_two_aranges(table, tokens, key):
    rows, positions = np.arange(len(tokens))[:, None], jnp.arange(tokens.shape[1])
    return -jax.nn.log_softmax(logits_of(table, tokens))[rows, positions, tokens].mean()


def extremes(table, tokens, key):
    z = logits_of(table, tokens)
    return jnp.exp(z - z.max()).mean() + z.min()


def dropped_scores(table, tokens, key):
    x = table[tokens]
    weights = jax.nn.softmax(x @ x.mT)
    return jnp.tanh((weights * jax.random.bernoulli(key, 0.8, weights.shape)) @ x).mean()


IDIOMS = [picked_by_arange, picked_by_two_aranges, extremes, dropped_scores]


@pytest.mark.sweep
@pytest.mark.parametrize("loss", IDIOMS)
def test_a_common_idiom_leaves_no_large_array_whole(loss, monkeypatch):
    needs_cpu()
    choose(monkeypatch, Choice(saved=0, tile=10_000))
    table, tokens = random_tree({"w": (VOCABULARY, 4)})["w"] / 2, tokens_of(2, 301)
    found, peak, _ = stepped(sgd(mesh=mesh_of(2)), loss, table, tokens, memory="1GB")
    assert peak < 300 * VOCABULARY * 4
    assert_close(found, on_one_device(loss, table, tokens), 2e-4)


def test_an_index_that_does_not_count_the_rows_is_left_alone():
    def loss(table, tokens, key):
        z = logits_of(table, tokens[0])
        rolled, repeated = np.roll(np.arange(len(z)), 1), jnp.arange(len(z)) * 0
        return (z[rolled, tokens[1]] * z[repeated, tokens[0]]).mean()

    table, tokens = random_tree({"w": (VOCABULARY, 4)})["w"], tokens_of(2, 6)
    found, _, _ = stepped(sgd(mesh=mesh_of(1)), loss, table, tokens, memory="1GB")
    assert_close(found, on_one_device(loss, table, tokens), 2e-4)


def test_a_custom_rule_of_jaxs_next_kind_is_tiled_through():
    if not hasattr(jax.config, "jax_custom_jvp3"):
        pytest.skip("This JAX has no jax_custom_jvp3")
    shapes = jax.ShapeDtypeStruct((8, 2**14), "f4"), jax.ShapeDtypeStruct((4, 2**14, 8), "f4")
    before = jax.config.jax_custom_jvp3
    jax.config.update("jax_custom_jvp3", True)
    try:
        arguments = lambda w, x: jax.nn.softplus(x @ w).mean(), optax.sgd(1), 2, *shapes
        assert planned_for_gpus(*arguments, "100MB").tiled
    finally:
        jax.config.update("jax_custom_jvp3", before)


@pytest.mark.any_jax
def test_a_gradient_that_is_also_the_only_activation_is_not_tied_to_itself():
    def loss(w, x):
        def layer(x, v):
            return x + jnp.tanh(x @ v) @ v.T / (1 + jnp.mean(v * v)), None

        x = lax.scan(layer, x, jax.vmap(lambda w: w.at[:, -1].add(w[:, 0]))(w))[0]
        return jnp.mean(jnp.sin(x)) + jnp.mean(jnp.cos(0.1 / (w.reshape(-1, 5) ** 2 + 0.2)))

    shapes = jax.ShapeDtypeStruct((3, 10, 5), "f4"), jax.ShapeDtypeStruct((12, 3, 10), "f4")
    with pytest.raises(ValueError, match="least"):
        planned_for_gpus(loss, optax.sgd(1), 2, *shapes, 1)


def test_a_loss_that_changes_the_types_of_explicit_axes(monkeypatch):
    def loss(w, tokens, key, out_sharding=None):
        z = jax.nn.log_softmax(jax.nn.one_hot(tokens, 4) @ w).reshape(-1, 50)
        return z.at[jnp.arange(len(z)), tokens.ravel()].get(out_sharding=out_sharding).mean()

    choose(monkeypatch, Choice(saved=0, tile=600))
    w, tokens = random_tree({"w": (4, 50)})["w"], tokens_of(8, 7) % 4
    typed = functools.partial(loss, out_sharding=P("data"))
    found, _, _ = stepped(sgd(mesh=mesh_of(explicit=True)), typed, w, tokens, memory="1GB")
    assert_close(found, on_one_device(loss, w, tokens), 2e-4)
