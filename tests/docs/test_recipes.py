"""The manual's own functions give what plain optax does on one device, and resume their data."""

import ast
import functools
import re
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest

import jaxzero
from tests.support import ROOT

SGD = optax.sgd(1.0)


@functools.cache
def definitions(name):
    """A page's imports, functions and constants. Its other statements are not run."""
    page, names = ROOT / "docs" / name, {}
    code = ast.parse("".join(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text("utf-8"))))
    code.body = [
        node
        for node in code.body
        if isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef)
        or (isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).isupper())
    ]
    exec(compile(code, str(page), "exec"), names)
    return SimpleNamespace(**names)


def model(seed, vocabulary=1000):
    rng = np.random.default_rng(seed)
    return {
        "embed": rng.normal(0, 0.3, (vocabulary, 8)).astype(np.float32),
        "layers": rng.normal(0, 0.02, (3, 8, 8)).astype(np.float32),
    }


@pytest.fixture(scope="module")
def tx():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    return jaxzero.zero(SGD, "data", mesh=mesh, stage=3, group_bucket_size=0)


def check_a_step(tx, loss_fn, batch, params, memory=None, **models):
    """Compares a step of two microbatches to optax's on the whole batch. Returns loss and plan."""
    (loss, aux), grads = jax.jit(jax.value_and_grad(loss_fn, has_aux=True))(params, batch, **models)
    expected = loss, aux, jax.jit(plain_update)(params, grads)

    step = jaxzero.train_step(loss_fn, tx, microbatches=2, has_aux=True, memory=memory)
    params, models = tx.shard_params(params), {k: tx.shard_params(x) for k, x in models.items()}
    params, state, metrics = step(params, tx.init(params), batch, **models)
    found = metrics.loss, metrics.aux, tx.gather(params)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, expected)
    return loss, step.plan(params, state, batch, **models)


def plain_update(params, grads):
    return optax.apply_updates(params, SGD.update(grads, SGD.init(params))[0])


@pytest.mark.parametrize("memory", [None, "600kB"])
def test_dpo_is_plain_optax_and_gathers_the_reference_by_layer(tx, memory):
    rng = np.random.default_rng(0)
    pairs = {"tokens": rng.integers(1000, size=(8, 2, 65)), "mask": rng.random((8, 2, 65)) < 0.2}
    loss_fn, policy, reference = definitions("post-training.md").dpo_loss, *map(model, (0, 1))
    _, plan = check_a_step(tx, loss_fn, pairs, policy, memory, reference=reference)
    assert bool(plan.tiled) == bool(memory)
    gathers = {entry.purpose: entry.count for entry in plan.by_parameter}
    assert gathers["inputs['reference']['layers']"] == 3 * 2  # Layers times microbatches.


@pytest.mark.parametrize("order", ["chosen first", "shuffled"])
def test_dpo_with_its_pairs_in_any_order(tx, order):
    rng, page = np.random.default_rng(0), definitions("post-training.md")
    rows = np.arange(16) if order == "chosen first" else rng.permutation(16)
    batch = {"tokens": rng.integers(1000, size=(16, 9)), "mask": rng.random((16, 9)) < 0.5}

    def loss_fn(params, batch, reference):
        ours, theirs = (
            page.log_probs(x, batch["tokens"], batch["mask"]) for x in (params, reference)
        )
        chosen, rejected = (ours - theirs).sum(-1)[batch["rows"]].reshape(2, -1)
        return -jax.nn.log_sigmoid(chosen - rejected).mean(), (chosen > rejected).mean()

    _, plan = check_a_step(tx, loss_fn, batch | {"rows": rows}, model(0), reference=model(1))
    gathers = {entry.purpose: entry.count for entry in plan.by_parameter}
    assert plan.forward_passes == 2
    assert gathers["inputs['reference']['layers']"] == 3 * 2  # The reference runs only once.


def test_dpo_prefers_the_chosen_completion():
    """With no layers and one-hot embeddings, the policy favours repeating a token."""
    layers = np.zeros((1, 2, 2), np.float32)
    policy, uniform = ({"embed": x * np.eye(2), "layers": layers} for x in (1.0, 0.0))
    pair = {"tokens": np.array([[[1, 0, 0], [0, 0, 1]]]), "mask": np.array([[[0, 0, 1]] * 2], bool)}
    loss, aux = jax.jit(definitions("post-training.md").dpo_loss)(policy, pair, uniform)
    assert np.isclose(loss, np.log1p(np.exp(-0.1)))
    assert aux["accuracy"] == 1


def test_grpo_is_plain_optax_with_a_group_split_between_microbatches(tx):
    page, key = definitions("post-training.md"), jax.random.key(0)
    prompts = np.array([[1, page.EOS, 2], [3, 4, 5], [6, 7, 8]])
    # They all differ, so that clipping and the KL count.
    policy, old, reference = (model(seed, vocabulary=10) for seed in range(3))
    collect = jax.jit(tx.gather_on_use(page.rollout))
    batch = jax.device_get(collect(tx.shard_params(old), tx.shard_params(reference), prompts, key))
    tokens, _ = jax.jit(page.sample)(old, prompts.repeat(page.GROUP, 0), key)
    np.testing.assert_array_equal(batch["tokens"], tokens)

    def log_probs(model):
        return np.asarray(jax.jit(page.log_probs)(model, batch["tokens"], batch["mask"]))

    rewards = []
    for tokens, mask in zip(batch["tokens"].tolist(), batch["mask"], strict=True):
        end = min([*tokens, page.EOS].index(page.EOS, 3) + 1, len(tokens))
        assert np.flatnonzero(mask).tolist() == [*range(3, end)]
        rewards.append(np.mean(np.array(tokens[3:end]) % 2 == 0))
    for prompt in prompts:
        rows = (batch["tokens"][:, :3] == prompt).all(1)
        group = np.array(rewards)[rows]
        expected = (group - group.mean()) / (group.std() + 1e-4)
        np.testing.assert_allclose(batch["advantages"][rows, 0], expected, atol=1e-5)

    assert batch["mask"][:6].sum() != batch["mask"][6:].sum()
    loss, _ = check_a_step(tx, page.grpo_loss, batch, policy)

    new, mask = log_probs(policy), batch["mask"][:, 1:]
    ratio, to_reference = np.exp(new - log_probs(old)), np.exp(log_probs(reference) - new)
    advantages = batch["advantages"]
    clipped = np.where(advantages > 0, np.minimum(ratio, 1.2), np.maximum(ratio, 0.8))
    assert 0 < (clipped != ratio)[mask].mean() < 1
    kl = to_reference - np.log(to_reference) - 1
    assert np.isclose(loss, (0.04 * kl - clipped * advantages)[mask].mean(), atol=1e-5)


@pytest.mark.any_jax
def test_grain_resumes_on_another_number_of_processes(tx, tmp_path, monkeypatch):
    """The processes are played in turn, with a step that only notes its rows."""
    train, seen, saves = definitions("hosts.md").train, [], []
    params, save = tx.shard_params(np.zeros(2, np.float32)), jaxzero.checkpoint.save

    def note(params, state, batch):
        seen.extend(batch)
        return params, state, None

    def run(processes, steps):
        for index in range(processes):
            place = SimpleNamespace(process_index=index.__int__, process_count=processes.__int__)
            monkeypatch.setitem(train.__globals__, "jax", place)
            train(None, tx, params, range(24), tmp_path, steps, global_batch_size=6)

    monkeypatch.setattr(jaxzero, "train_step", lambda *_: note)
    monkeypatch.setattr(jaxzero.checkpoint, "save", lambda *a, extra: saves.append((a, extra)))
    run(processes=3, steps=1)
    arguments, extra = saves[0]
    assert [extra for _, extra in saves] == [extra] * 3
    save(*arguments, extra=extra)
    run(processes=2, steps=4)
    assert sorted(seen) == [*range(24)]
