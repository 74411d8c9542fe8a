"""Tensor and expert parallelism: parameters that the model itself shards."""

import functools
import re

import jax
import jax.numpy as jnp
import mixture_of_experts
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P
from orbax.checkpoint import v1 as ocp

import jaxzero
from jaxzero import checkpoint
from jaxzero._sharding.compat import vary
from tests.support.harness import (
    Run,
    assert_close,
    assert_like_optax,
    assert_same_bits,
    collectives,
    device_bytes,
    mesh_of,
    needs_cpu,
    no_compilation,
    random_grads,
    random_tree,
    tmap,
)

bf16 = jnp.bfloat16
CLIPPED = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.5, momentum=0.9))
# A column-parallel layer and a row-parallel one. Both data and model split `bias`, with padding.
MLP = tmap(
    lambda x: x / 2, random_tree({"up": (5, 12), "bias": (12,), "down": (12, 5), "gain": (5,)})
)
SPECS = {"up": P(None, "model"), "bias": P("model"), "down": P("model"), "gain": P()}
X = random_tree({"x": (16, 5)}, seed=3)["x"]


def mlp(params, x, finish=lambda hidden, down: hidden @ down):
    y = finish(jnp.tanh(x @ params["up"] + params["bias"]), params["down"])
    return jnp.mean((y * params["gain"] - x) ** 2)


def typed_product(hidden, down):
    """Explicit axes want to be told what to do with a sum over a sharded dimension."""
    spec = P(jax.typeof(hidden).sharding.spec[0])
    return jnp.dot(hidden, down, out_sharding=jax.typeof(hidden).sharding.update(spec=spec))


def one_device(optimizer, params, loss, batch, steps=2):
    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    return params, state


def on(mesh, tree, specs):
    return jax.device_put(tree, tmap(lambda spec: NamedSharding(mesh, spec), specs))


def step_for(place, tx, loss, params, state):
    """`step(params, state, batch)` for one way of writing it."""
    mesh, axes = tx.context.mesh, tx.context.data_axes
    if place == "train_step":
        return jaxzero.train_step(lambda p, x: loss(tx.gather(p), x), tx, microbatches=2)

    def step(params, state, x):
        is_checked = place.startswith("checked")
        at = (
            tmap(lambda p: vary(p, axes), params) if is_checked and tx.context.stage < 3 else params
        )
        updates, state = tx.update(jax.grad(lambda p: loss(tx.gather(p), x))(at), state, params)
        return optax.apply_updates(params, updates), state

    if place == "jit":
        return jax.jit(step, out_shardings=tx.shardings((params, state)))
    specs = tx.partition_specs((params, state))
    options = {"check_vma": "unchecked" not in place, "in_specs": (*specs, P(axes))}
    manual = set(axes if "data only" in place else mesh.axis_names)
    return jax.jit(jax.shard_map(step, mesh=mesh, out_specs=specs, axis_names=manual, **options))


def assert_trains_like_one_device(place, tx, params, loss, reference_loss=None, batch=X):
    expected = one_device(CLIPPED, tmap(np.array, params), reference_loss or loss, batch)
    mesh, shards = tx.context.mesh, tx.shard_params(params)
    state, placed = tx.init(shards), on(mesh, batch, P(tx.context.data_axes))
    step = step_for(place, tx, loss, shards, state)
    with jax.set_mesh(mesh):
        shards, state = jax.block_until_ready(step(shards, state, placed)[:2])
        with no_compilation():
            shards, state = jax.block_until_ready(step(shards, state, placed)[:2])
    whole = tx.unshard(shards, state)
    assert_close((whole.masters, whole.inner_state), expected)
    return shards, state


def loss_for(place, explicit):
    if place == "checked":
        return functools.partial(mlp, finish=lambda h, down: lax.psum(h @ down, "model"))
    return functools.partial(mlp, finish=typed_product) if explicit else mlp


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("place", ["train_step", "jit", "checked"])
def test_tensor_parallelism_with_declared_specs(place, explicit, stage):
    # Half of the cases have replicas, so that each stage, place and kind of mesh is seen with both.
    replicas = (stage + explicit) % 2 == 0
    sizes = {"pod": 2, "data": 2, "model": 2} if replicas else {"data": 2, "model": 4}
    settings = {"stage": stage, "replica_axis": "pod" if replicas else None, "param_specs": SPECS}
    tx = jaxzero.zero(CLIPPED, "data", mesh=mesh_of(explicit=explicit, **sizes), **settings)
    params, state = assert_trains_like_one_device(place, tx, MLP, loss_for(place, explicit), mlp)
    plan = jaxzero.plan(tx, MLP)
    assert device_bytes(params) == plan.memory.parameters
    assert device_bytes(state) == plan.memory.optimizer_state


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("place", ["train_step", "checked, data only", "unchecked, data only"])
def test_model_axes_are_read_from_the_arrays(place, explicit, stage):
    mesh = mesh_of(explicit=explicit, data=2, model=4)
    tx, params = jaxzero.zero(CLIPPED, "data", mesh=mesh, stage=stage), on(mesh, MLP, SPECS)
    _, state = assert_trains_like_one_device(place, tx, params, loss_for(place, explicit), mlp)
    # On Auto axes a state keeps the global arrays that it would have with no model axis.
    if explicit:
        assert device_bytes(state) == 4 * (2 * 9 + 2 + 3)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_state_is_the_same_whether_or_not_init_can_see_an_auto_axis(stage):
    mesh, specs = mesh_of(data=2, model=4), {**SQUARE_SPECS, "bias": P("model")}
    tx = jaxzero.zero(CLIPPED, "data", mesh=mesh, stage=stage)
    arrays = {**optax.tree.cast(SQUARES, jnp.float32), "bias": np.arange(8, dtype=np.float32)}

    def start(arrays):
        params = tx.shard_params(arrays)
        return params, tx.init(params)

    def loss(params, x):
        return sum((p**2).sum() for p in tx.gather(params).values())

    seen, hidden = start(on(mesh, arrays, specs)), jax.jit(start)(on(mesh, arrays, specs))
    abstract = jax.eval_shape(start, arrays)
    assert jax.tree.flatten(tx.partition_specs(seen)) == jax.tree.flatten(
        tx.partition_specs(abstract)
    )
    seen, hidden = (jaxzero.train_step(loss, tx)(*each, X)[:2] for each in (seen, hidden))
    assert_close(seen, hidden)
    assert (
        device_bytes(seen[1])
        == 4 * (512 / 8 + 8 / 2)
        == jaxzero.plan(tx, seen[0]).memory.optimizer_state
    )
    everywhere = {"in_specs": tx.partition_specs(seen), "out_specs": tx.partition_specs(seen)}
    step = jax.shard_map(lambda p, s: tx.step(p, s, p), mesh=mesh, check_vma=False, **everywhere)
    assert_close(jax.jit(step)(*seen), jax.jit(step)(*hidden))


def test_an_optimizer_may_constrain_a_sharding():
    mesh = mesh_of(data=2, model=2)
    pin = optax.stateless(lambda u, _: lax.with_sharding_constraint(u, P("model")))
    tx, w = jaxzero.zero(optax.chain(optax.sgd(1), pin), "data", mesh=mesh), np.zeros(4, bf16)
    step = jaxzero.train_step(lambda w, x: w.sum(), tx)
    assert step(w, tx.init(w), X)[0].tolist() == [-1] * 4


def test_a_mapped_init_under_vmap_accepts_equal_parameters():
    mesh_of()
    tx = jaxzero.zero(optax.sgd(1), "data")
    step = jax.pmap(jax.vmap(lambda w: tx.step(w, tx.init(w), w)[0]), "data")
    assert not step(np.ones((4, 2, 3))).any()


def test_experts_are_not_taken_for_replicas():
    def update(updates, state, params, *, load):
        return updates * load[:, None], state

    optimizer = optax.GradientTransformationExtraArgs(optax.init_empty_state, update)
    tx = jaxzero.zero(optimizer, "data", mesh=mesh_of(), stage=3, param_specs=P("data"))
    w = tx.shard_params(EXPERTS)
    with pytest.raises(ValueError, match=r"call tx\.gather first"):
        jax.vmap(tx.gather)(w)
    mapped = jax.shard_map(
        lambda w, load: tx.step(w, tx.init(w), w, load=load)[0],
        mesh=mesh_of(),
        in_specs=P("data"),
        out_specs=P("data"),
    )
    with pytest.raises(ValueError, match=r"load looks like one device's slice.*all_gather"):
        jax.eval_shape(mapped, w, np.ones(4, np.float32))


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize(("specs", "expected"), [(P("model"), [-0.6, -0.8]), (None, [-1, -1])])
def test_a_manual_model_axis_counts_in_a_norm_if_it_is_declared(specs, expected, check):
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.sgd(1))
    tx = jaxzero.zero(optimizer, "data", param_specs=specs)

    @jax.shard_map(
        mesh=mesh_of(data=2, model=2),
        in_specs=(P("model"), P("data", "model")),
        out_specs=P("model"),
        check_vma=check,
    )
    def step(w, grads):
        return tx.step(grads[0], tx.init(w), w)[0]

    result = jax.jit(step)(np.zeros(2, np.float32), np.float32([[3, 4], [3, 4]]))
    assert_close(result, np.float32(expected))


SQUARES = random_tree({"row": (16, 16), "column": (16, 16)}, bf16)
SQUARE_SPECS = {"row": P("model"), "column": P(None, "model")}


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_each_device_holds_an_eighth_of_two_square_weights(stage):
    def flat_momentum(params):  # Only the traced program tells whose these are.
        return [jnp.zeros_like(x) for x in jax.tree.leaves(params)]

    def update(updates, state, params):
        return updates, [m + u for m, u in zip(state, jax.tree.leaves(updates), strict=True)]

    optimizer = optax.chain(optax.adam(0.1), optax.GradientTransformation(flat_momentum, update))
    mesh = mesh_of(data=2, model=4)
    tx = jaxzero.zero(optimizer, "data", mesh=mesh, stage=stage, param_specs=SQUARE_SPECS)
    params = tx.shard_params(SQUARES)
    assert device_bytes(params) == 2 * 512 / (8 if stage == 3 else 4)
    assert device_bytes(tx.init(params)) == 4 * 4 * 512 / 8 + 4
    assert jaxzero.plan(tx, params).fallbacks == ()


def test_the_plan_counts_a_quarter_under_four_way_model_sharding():
    mesh = AbstractMesh((2, 4), ("data", "model"))
    params = jax.ShapeDtypeStruct((64, 32), jnp.float32)
    declared = jaxzero.zero(optax.adam(1), "data", mesh=mesh, param_specs=P("model"))
    typed = params.update(sharding=NamedSharding(mesh, P("model")))
    plan = jaxzero.plan(declared, params)
    assert (plan.memory.parameters, plan.memory.optimizer_state) == (2048, 2048 + 4)
    assert plan == jaxzero.plan(jaxzero.zero(optax.adam(1), "data", mesh=mesh), typed)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lamb(0.1),
        optax.adafactor(0.1, min_dim_size_to_factor=2, momentum=0.5),
        optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1), optax.sm3(0.1)), 2),
    ],
    ids=["lamb", "adafactor", "sm3"],
)
def test_fused_groups_of_model_sharded_leaves(optimizer):
    params = [random_tree({"w": (4, 6), "b": (6,)}, bf16, seed=i) for i in range(8)]
    specs = lambda params: [{"w": P(None, "model"), "b": P("model")}] * len(params)  # noqa: E731
    run = Run(optimizer, params, mesh=mesh_of(data=4, model=2), param_specs=specs)
    assert_like_optax(run, optimizer, params, random_grads(params, 4), tolerance=2e-4)
    assert bool(run.state.zero_fused) != isinstance(optimizer, optax.MultiSteps)


def deep_step(stage, explicit=False, **settings):
    """Scanned tensor-parallel layers, whose matrices alone have 96 x 80 elements."""
    shapes = {"up": (3, 80, 96), "bias": (3, 96), "down": (3, 96, 80)}
    params = {name: jax.ShapeDtypeStruct(shape, bf16) for name, shape in shapes.items()}
    specs = {"up": P(None, None, "model"), "bias": P(None, "model"), "down": P(None, "model")}
    mesh = mesh_of(explicit=explicit, data=2, model=4)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1))
    tx = jaxzero.zero(optimizer, "data", mesh=mesh, stage=stage, param_specs=specs, **settings)
    product = typed_product if explicit else jnp.dot
    layer = tx.layer(lambda p, x: x + product(jnp.tanh(x @ p["up"] + p["bias"]), p["down"]))

    def loss(params, x):
        return lax.scan(lambda x, p: (layer(p, x), None), x, params)[0].mean()

    params = tx.shard_params(params, stacked=True)
    state = jax.eval_shape(tx.init, params)
    state = tmap(lambda x, s: x.update(sharding=s), state, tx.shardings(state))
    return jaxzero.train_step(loss, tx).lower(params, state, np.ones((134, 80), bf16)).compile()


@pytest.mark.parametrize("explicit", [False, True])
def test_no_matrix_is_ever_whole_and_stage_3_does_the_work_of_stage_2(explicit):
    needs_cpu()
    steps = [deep_step(stage, explicit, group_bucket_size=0) for stage in (1, 2, 3)]
    products = []
    for compiled in steps:
        hlo = compiled.as_text()
        shapes = {tuple(map(int, dims.split(","))) for dims in re.findall(r"\w\[([\d,]+)\]", hlo)}
        assert any(shape[-2:] == (80, 24) for shape in shapes)
        assert not [shape for shape in shapes if all(shape) and np.prod(shape) % (96 * 80) == 0]
        products.append(sorted(re.findall(r"= (\w+\[[\d,]*\])\S* dot\(", hlo)))
    flops = [compiled.cost_analysis()["flops"] for compiled in steps]
    assert products[2] == products[1]
    assert flops[2] == pytest.approx(flops[1], rel=0.05)


def test_leaves_that_are_sharded_alike_share_a_bucket():
    params = {**SQUARES, **random_tree({"a": (6,), "b": (4,)}, bf16)}
    specs = {**SQUARE_SPECS, "a": None, "b": P()}
    run = Run(optax.adam(1), params, mesh=mesh_of(data=2, model=4), param_specs=specs)
    hlo = run.hlo(random_grads(params, 2, steps=1)[0])
    assert sorted(collectives(hlo, "reduce-scatter")) == [[("f32", 5)], [("f32", 64)]]
    assert sorted(collectives(hlo, "all-gather")) == [[("u16", 10)], [("u16", 128)]]


def test_one_model_ranks_inf_skips_the_step_on_all():
    run = Run(
        optax.sgd(1),
        np.ones(4, np.float32),
        mesh=mesh_of(data=2, model=2),
        param_specs=P("model"),
        skip_nonfinite=True,
    )
    assert run.train([np.float32([[1, 1, 1, np.inf], [1, 1, 1, 1]])]).weights.tolist() == [1] * 4


EXPERTS = np.arange(4, dtype=np.float32)[:, None] * np.ones((4, 8), np.float32)


def expert_step(place, tx):
    def step(w):
        own = w if tx.context.stage < 3 else tx.shard_params(w)
        new, state = tx.step(tmap(lambda x: x * 0 + 1, own), tx.init(own), own)
        return tx.gather(new), state

    if place == "pmap":
        return jax.pmap(lambda w: step(w[None])[0][0], "data")
    specs = {"in_specs": P("data"), "out_specs": P("data"), "check_vma": place == "checked"}
    return jax.jit(jax.shard_map(lambda w: step(w)[0], mesh=mesh_of(), **specs))


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("place", ["pmap", "checked", "unchecked"])
def test_declared_experts_stay_where_they_are(place, stage):
    mesh_of()
    tx = jaxzero.zero(optax.sgd(0.5), "data", stage=stage, param_specs=P("data"))
    assert_same_bits(expert_step(place, tx)(EXPERTS), EXPERTS - 0.5 / 4)


@pytest.mark.parametrize(
    ("place", "stage"), [("pmap", 2), ("checked", 2), ("unchecked", 1), ("checked", 3)]
)
def test_undeclared_experts_are_refused(place, stage):
    mesh_of()
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"differs between devices.*param_specs"):
        expert_step(place, jaxzero.zero(optax.sgd(0), "data", stage=stage))(EXPERTS).tolist()
    forget_failed_effects()


def test_a_refused_init_with_no_state_stops_the_next_step():
    mesh_of()
    tx = jaxzero.zero(optax.sgd(0), "data")
    signs = EXPERTS * 0 + np.float32([1, 1, -1, 1])[:, None]
    with pytest.raises(jax.errors.JaxRuntimeError, match="param_specs"):
        jax.pmap(tx.step, "data")(signs, jax.pmap(tx.init, "data")(signs), signs)[0].tolist()
    forget_failed_effects()


def forget_failed_effects():
    """JAX would raise the error again at the next barrier, or as the process ends."""
    jax.pmap(lambda x: [jax.debug.callback(lambda x: None, x), x])(np.ones(4))
    jax.effects_barrier()


@pytest.mark.parametrize(
    ("place", "stage", "sizes", "settings"),
    [
        ("train_step", 1, {"pod": 2, "data": 4}, {"replica_axis": "pod"}),
        ("train_step", 3, {"data": 4, "model": 2}, {}),
        ("train_step", 2, {"data": 4, "more": 2}, {"axis_name": ("more", "data")}),
        ("checked", 3, {"data": 4, "more": 2}, {"axis_name": ("data", "more")}),
        ("checked", 2, {"data": 4, "more": 2}, {"axis_name": "more", "replica_axis": "data"}),
        ("jit", 3, {"data": 4}, {}),
    ],
    ids=str,
)
def test_experts_beside_other_axes(place, stage, sizes, settings, monkeypatch):
    if place != "jit":  # Its load is that of one microbatch, along "data" alone.
        monkeypatch.setattr(mixture_of_experts, "BALANCE", 0)
    specs = dict(mixture_of_experts.SPECS)
    if "model" in sizes:
        specs |= {"up": P("data", None, "model"), "down": P("data", "model")}
    settings = {"axis_name": "data", "stage": stage, "param_specs": specs, **settings}
    tx, params = (
        jaxzero.zero(CLIPPED, mesh=mesh_of(**sizes), **settings),
        mixture_of_experts.init_params(4),
    )
    dense = functools.partial(mixture_of_experts.loss_fn, axis=None)
    loss = dense if place == "jit" else mixture_of_experts.loss_fn
    assert_trains_like_one_device(place, tx, params, loss, dense, (X, np.tanh(X)))


def test_an_expert_is_not_sent_and_counts_once_in_the_norm():
    tx = jaxzero.zero(
        optax.adafactor(1, min_dim_size_to_factor=2), "data", mesh=mesh_of(), param_specs=P("data")
    )
    w, step = (
        np.ones((4, 5, 5), bf16),
        jaxzero.train_step(lambda w, x: 8 * w.sum(), tx, per_device=True),
    )
    hlo = step.lower(w, tx.init(w), np.ones(4)).compile().as_text()
    assert not collectives(hlo, "all-gather") + collectives(hlo, "reduce-scatter")
    assert step(w, tx.init(w), np.ones(4))[2].grad_norm == 2 * 10


def test_a_run_on_2_by_4_resumes_on_4_by_2_and_on_3_devices(tmp_path):
    optimizer = optax.chain(optax.scale_by_factored_rms(min_dim_size_to_factor=2), CLIPPED)
    params = optax.tree.cast(MLP, bf16)
    run = Run(optimizer, params, mesh=mesh_of(data=2, model=4), param_specs=SPECS)
    tx, now, expected = run.tx, (run.train(random_grads(params, 2)).params, run.state), run.whole
    others = [
        ({"data": 4, "model": 2}, 3, SPECS),
        ({"data": 3}, 2, None),
        ({"data": 2, "model": 4}, 2, SPECS),
    ]
    for step, (sizes, stage, specs) in enumerate(others):
        checkpoint.save(tmp_path, step, tx, *now)
        assert_same_bits(ocp.load(tmp_path / str(step))["masters"], expected.masters)
        tx = jaxzero.zero(optimizer, "data", mesh=mesh_of(**sizes), stage=stage, param_specs=specs)
        restored = checkpoint.restore(tmp_path, tx, jax.eval_shape(lambda: params))
        now = restored.params, restored.state
        assert_same_bits(tx.unshard(*now), expected)
        assert_same_bits(tx.shard(now[0], **vars(expected)), now[1])
    assert_same_bits(now, (run.params, run.state))
    run.params, run.state = now
    with no_compilation():
        run.train(random_grads(params, 2, steps=1))


def test_experts_under_pmap_go_through_a_checkpoint(tmp_path):
    mesh_of()
    tx, stacked = (
        jaxzero.zero(optax.adam(1), "data", param_specs=P("data")),
        EXPERTS[:, None].astype(bf16),
    )
    state = jax.pmap(tx.init, "data")(stacked)
    assert_same_bits(tx.unshard(stacked, state).masters, EXPERTS)
    checkpoint.save(tmp_path, 1, tx, stacked, state)
    restored = checkpoint.restore(tmp_path, tx, stacked, pmap=True)
    assert_same_bits((restored.params, restored.state), (stacked, state))


def test_specs_and_shardings_of_any_tree():
    mesh = mesh_of(data=2, model=4)
    declared = jaxzero.zero(optax.adam(1), "data", mesh=mesh, param_specs=SQUARE_SPECS)
    params = declared.shard_params(SQUARES)
    assert declared.partition_specs({"p": SQUARES, "n": 0}) == {"p": SQUARE_SPECS, "n": P()}
    for tx in (declared, jaxzero.zero(optax.adam(1), "data", mesh=mesh)):
        tree = {"params": params, "state": tx.init(params), "step": on(mesh, 0, P())}
        for x, sharding in zip(*map(jax.tree.leaves, (tree, tx.shardings(tree))), strict=True):
            assert x.sharding.is_equivalent_to(sharding, x.ndim)
            assert x.sharding.memory_kind == sharding.memory_kind
    assert tx.partition_specs(tree)["state"].zero_masters == (P("data"), P("data"))


def test_an_nnx_model_with_annotations_under_shard_map():
    mesh, x = mesh_of(data=2, model=2), X[:, :4]

    def made(tx):
        model = nnx.Linear(4, 6, rngs=nnx.Rngs(0))
        return nnx.split((model, nnx.Optimizer(model, tx, wrt=nnx.Param)))

    def step(graph, state, x):
        model, optimizer = nnx.merge(graph, state)
        optimizer.update(model, nnx.grad(lambda model: jnp.sin(model(x)).mean(0).sum())(model))
        return nnx.state((model, optimizer))

    last = lambda params: tmap(lambda x: P(*[None] * (x.ndim - 1), "model"), params)  # noqa: E731
    tx = jaxzero.zero(CLIPPED, "data", mesh=mesh, param_specs=last)
    graph, state = made(tx)
    state[0] = tx.shard_params(state[0])
    specs = tx.partition_specs(state)
    mapped = jax.shard_map(
        functools.partial(step, graph),
        mesh=mesh,
        in_specs=(specs, P("data")),
        out_specs=specs,
        check_vma=False,
    )
    assert_close(jax.jit(mapped)(state, x)[0], jax.jit(step)(*made(CLIPPED), x)[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gain": ...}, r"param_specs\['gain'\] is missing"),
        ({"more": P()}, r"param_specs\['more'\] has no parameter"),
        ({"up": P(None, "tensor")}, r"params\['up'\].*no axis 'tensor'"),
        ({"up": P("model")}, r"params\['up'\].*4 devices do not divide dimension 0"),
        ({"bias": P(None, "model")}, r"params\['bias'\].*its shape is \(12,\)"),
        ({"down": P(("model", "data"))}, r"params\['down'\].*data axes first"),
        ({"down": "model"}, r"params\['down'\] 'model', which is not a PartitionSpec"),
    ],
)
def test_specs_that_do_not_fit_are_refused(change, message):
    specs = {name: spec for name, spec in (SPECS | change).items() if spec is not ...}
    tx = jaxzero.zero(CLIPPED, "data", mesh=mesh_of(data=2, model=4), param_specs=specs)
    for call in (tx.init, tx.shard_params, functools.partial(jaxzero.plan, tx)):
        with pytest.raises(ValueError, match=message):
            call(MLP)


def test_a_state_or_a_gradient_that_does_not_fit_the_model_axes():
    run = Run(CLIPPED, MLP, mesh=mesh_of(data=2, model=4), param_specs=SPECS)
    other = jaxzero.zero(CLIPPED, "data", mesh=mesh_of(data=2, model=2), param_specs=SPECS)
    with pytest.raises(ValueError, match=r"split 4 ways over \('model',\)"):
        other.step(MLP, run.state, MLP)

    specs = run.tx.partition_specs((run.params, run.state))

    @jax.shard_map(mesh=run.mesh, in_specs=specs, out_specs=specs)
    def step(params, state):
        everywhere = lax.axis_index(("data", "model"))
        return run.tx.step(tmap(lambda p: p * everywhere, params), state, params)

    with pytest.raises(ValueError, match=r"grads\['gain'\] differs along 'model'"):
        jax.eval_shape(step, run.params, run.state)


def test_shards_made_for_another_order_of_axes():
    mesh = mesh_of(a=2, b=2)
    first, second = (
        jaxzero.zero(CLIPPED, axes, mesh=mesh, stage=3) for axes in [("a", "b"), ("b", "a")]
    )
    shards = first.shard_params(np.arange(8.0))
    assert second.gather(shards).tolist() == list(range(8))
    specs = {"in_specs": (first.partition_specs(shards),), "out_specs": P(), "check_vma": False}
    with pytest.raises(ValueError, match=r"\('a', 'b'\).*\('b', 'a'\)"):
        jax.shard_map(second.gather, mesh=mesh, **specs)(shards)


def test_a_leaf_that_the_model_replicates_may_be_reduced_after_one_that_it_splits():
    params, specs = random_tree({"a": (6, 6), "b": (4, 6)}), {"a": P(None, "model"), "b": None}
    run = Run(CLIPPED, params, mesh=mesh_of(data=2, model=2), param_specs=specs)
    assert_like_optax(run, CLIPPED, params, random_grads(params, 2, 1))
