"""A budget is held against the compiler, and against what real devices can give.

No accelerator is at hand, so CPU devices report their memory here as XLA's GPUs and TPUs do.
"""

import functools
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jaxzero
from benchmarks.workloads.compiled import memory_of
from jaxzero._sharding import capacity
from jaxzero._sharding.group import locate
from jaxzero._step import budget, compiling
from jaxzero._zero import wrapped_of
from tests.support.harness import assert_close, mesh_of, needs_cpu, random_tree

GB = 10**9
W, X = np.linspace(-1, 1, 256, dtype="f4"), np.ones((2, 256), "f4")


def wide(w, x):
    return jax.nn.logsumexp(x[..., None] @ w[None], -1).mean()


def sharded(optimizer=None, **settings):
    needs_cpu()
    optimizer = optimizer or optax.sgd(1)
    return jaxzero.zero(optimizer, "data", mesh=mesh_of(2), group_bucket_size="auto", **settings)


def peak_of(step, *arguments):
    return memory_of(step.lower(*arguments).compile())["peak_bytes"]


def least_of(error):
    return int(re.search(r"\(([\d,]+) bytes\)", str(error))[1].replace(",", ""))


def report(monkeypatch, **stats):
    monkeypatch.setattr(jax.Device, "memory_stats", lambda self: stats)


def as_gpus(monkeypatch):
    for module in (capacity, compiling):
        monkeypatch.setattr(module, "platform_of", lambda mesh: "gpu")


def test_the_step_as_written_always_fits_its_own_peak():
    @jax.checkpoint
    def layer(x, w):
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        return x + jax.nn.gelu(jax.nn.standardize(y, (1, 2)))

    def loss(params, x):
        for w in params:
            x = layer(x, w)
        return jnp.mean(x**2)

    tx = sharded(stage=3)
    params = tx.shard_params([jax.ShapeDtypeStruct((3, 3, 4, 4), "f4")] * 4)
    arguments = params, jax.eval_shape(tx.init, params), jax.ShapeDtypeStruct((2, 32, 32, 4), "f4")
    peak = peak_of(jaxzero.train_step(loss, tx), *arguments)
    assert peak_of(jaxzero.train_step(loss, tx, memory=peak), *arguments) <= peak


def test_a_missed_estimate_is_corrected_and_does_not_end_at_the_smallest_tiles(monkeypatch):
    def half_as_much_again(traced, options):
        return round(1.5 * traced.out_info[1][0].estimate.peak)

    monkeypatch.setattr(budget, "_compiled_peak", half_as_much_again)
    tx, x = sharded(), jax.ShapeDtypeStruct((2, 4096), "f4")
    state, tiles = jax.eval_shape(tx.init, W), []
    for memory in (200_000, 400_000, 800_000):
        step = jaxzero.train_step(wide, tx, memory=memory)
        (estimate,) = (report.estimate for report in step.trace(W, state, x).out_info[1])
        assert memory / 8 < 1.5 * estimate.peak <= memory
        tiles.append(estimate.chosen.choice.tile)
    assert tiles == sorted(set(tiles))


def test_a_program_that_the_compiler_refuses_as_too_large_counts_as_a_miss(monkeypatch):
    compiled = budget._compiled_peak

    def like_a_tpu(traced, options):
        if traced.out_info[1][0].estimate.chosen.choice.tile is None:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: XLA:TPU compile permanent error.")
        return compiled(traced, options)

    tx = sharded()
    estimate = jaxzero.train_step(wide, tx).plan(W, tx.init(W), X).peak.total
    monkeypatch.setattr(budget, "_compiled_peak", like_a_tpu)
    step = jaxzero.train_step(wide, tx, memory=int(1.1 * estimate))
    assert_close(W - step(W, tx.init(W), X)[0], jax.jit(jax.grad(wide))(W, X), 1e-4)


@pytest.mark.parametrize(
    ("stats", "least", "most"),
    [
        ({"bytes_limit": 85 * GB, "pool_bytes": 64 * GB}, 74, 78),  # It may grow to the whole card.
        ({"bytes_limit": 64 * GB, "pool_bytes": 64 * GB}, 62, 64),
        ({"bytes_limit": 64 * GB, "pool_bytes": 64 * GB, "bytes_in_use": 10 * GB}, 52, 54),
        ({"bytes_limit": 16 * GB, "bytes_reserved": 9 * GB}, 15, 16),  # A TPU after a step.
    ],
)
def test_a_device_keeps_room_for_its_runtime_and_its_other_arrays(stats, least, most, monkeypatch):
    report(monkeypatch, **stats)
    assert least * GB < capacity.device_room(locate(wrapped_of(sharded()).context), ()) < most * GB


def test_a_steps_own_arguments_are_not_counted_twice(monkeypatch):
    tx = sharded(stage=3)
    group, params = locate(wrapped_of(tx).context), tx.shard_params(np.zeros(2000, "f4"))
    report(monkeypatch, bytes_limit=10_000, bytes_in_use=5000)
    assert capacity.device_room(group, params) - capacity.device_room(group, ()) == 4000


def test_auto_needs_a_device_that_reports_its_memory():
    with pytest.raises(ValueError, match=r'memory="auto" needs'):
        jaxzero.eval_step(wide, sharded(), memory="auto")(W, X)


@pytest.mark.parametrize("memory", ["auto", "80GB"])
def test_a_budget_is_lowered_to_what_the_fullest_device_has_free(memory, monkeypatch):
    def stats(device):
        return {"bytes_limit": 10**6, "bytes_in_use": 880_000 * device.id}

    monkeypatch.setattr(jax.Device, "memory_stats", stats)
    assert peak_of(jaxzero.eval_step(wide, sharded(), memory=memory), W, X) < 120_000


def test_a_device_that_is_full_is_named_as_the_cause(monkeypatch):
    report(monkeypatch, bytes_limit=10**6, bytes_in_use=10**7)
    with pytest.raises(ValueError, match=r"(?s)that a device has free.*Free other arrays"):
        jaxzero.eval_step(lambda w, x: w[0] * x[0, 0], sharded(), memory="80GB")(W, X)


def test_an_evaluation_leaves_room_for_the_state_once_there_is_one():
    def least(step):
        with pytest.raises(ValueError, match="least") as info:
            step(W, X)
        return least_of(info.value)

    tx = sharded(optax.adam(1))
    within = functools.partial(jaxzero.eval_step, lambda w, x: w[0] * x[0, 0], tx)
    step = within(memory=(alone := least(within(memory=1))))
    step(W, X)
    tx.init(W)
    jax.eval_shape(tx.init, jax.ShapeDtypeStruct((1000,), "f4"))  # This one is never made.
    assert least(step) - alone == 2 * W.nbytes // 2 + 4  # Two moments on two devices, and a count.


def test_a_state_beyond_the_pinned_pool_is_refused_before_it_is_made(monkeypatch, tmp_path):
    params, tx = random_tree({"w": (8, 8)}), sharded(optax.adam(1), offload=True)
    jaxzero.checkpoint.save(tmp_path, 0, tx, params, state := tx.init(params))
    jaxzero.checkpoint.export(tmp_path / "w.safetensors", tx, params, state)
    as_gpus(monkeypatch)
    with pytest.raises(ValueError, match=r"400 GB.*68\.7 GB.*HOST_MEMORY_LIMIT_GB=410 before"):
        tx.init(jax.ShapeDtypeStruct((100_000, 10**6), "f4"))
    monkeypatch.setenv(capacity.PINNED_VARIABLE, "0")
    tx = sharded(optax.adam(1), offload=True)
    jax.eval_shape(tx.init, params)  # A plan may have any size.
    for make in (
        lambda: tx.init(params),
        lambda: tx.shard(params),
        lambda: jaxzero.checkpoint.restore(tmp_path, tx, params),
        lambda: jaxzero.checkpoint.load_weights(tmp_path / "w.safetensors", tx, params),
    ):
        with pytest.raises(ValueError, match="HOST_MEMORY_LIMIT_GB=1 before"):
            make()


def test_activations_beyond_the_pinned_pool_are_refused_before_the_step_runs(monkeypatch):
    def with_137_gb_on_the_host(self):
        found = analysis(self)
        fields = {name: getattr(found, name) for name in dir(found) if name.endswith("_in_bytes")}
        return SimpleNamespace(**fields | {"host_temp_size_in_bytes": 137 * GB})

    as_gpus(monkeypatch)
    analysis, tx = jax.stages.Compiled.memory_analysis, sharded()
    monkeypatch.setattr(jax.stages.Compiled, "memory_analysis", with_137_gb_on_the_host)
    step, params = jaxzero.train_step(wide, tx, memory="1GB"), tx.shard_params(W)
    with pytest.raises(ValueError, match="HOST_MEMORY_LIMIT_GB=141"):
        step(params, state := tx.init(params), X)
    monkeypatch.setenv(capacity.PINNED_VARIABLE, "141")
    assert step(params, state, X)[2].applied


def test_one_process_that_plans_alone_does_not_wait_for_the_others(monkeypatch):
    options, tx = [], sharded()
    state = tx.init(W)
    as_gpus(monkeypatch)
    monkeypatch.setattr(budget, "_compiled_peak", lambda traced, given: options.append(given) or 1)
    monkeypatch.setattr(budget, "_of_all_processes", lambda x: pytest.fail("It has waited."))
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    jaxzero.train_step(wide, tx, memory="1GB").trace(W, state, X)
    assert options == [{"xla_gpu_shard_autotuning": False}]


def test_the_passes_that_a_user_has_disabled_stay_disabled(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_disable_hlo_passes=algsimp,cse --xla_dump_to=x")
    passes = compiling.without_rematerialization()["xla_disable_hlo_passes"]
    assert passes == "algsimp,cse,rematerialization"


def test_a_budget_is_checked_again_for_another_sharding_or_mesh():
    needs_cpu()
    tx, table = jaxzero.zero(optax.sgd(1), "data"), np.ones((4, 2500), "f4")
    step = jaxzero.eval_step(lambda w, x, table: w[0] * table.sum(), tx, memory=30_000)

    def run(devices, spec):
        with jax.set_mesh(mesh_of(devices)):
            step(W, X, table=jax.device_put(table, spec))

    run(2, jax.P("data"))
    for devices, spec in [(2, jax.P()), (1, jax.P("data"))]:
        with pytest.raises(ValueError, match="does not fit"):
            run(devices, spec)


def test_a_step_on_gpus_gets_options_unless_the_user_or_an_outer_jit_decides(monkeypatch):
    as_gpus(monkeypatch)
    group = locate(wrapped_of(sharded(stage=3)).context)
    options = functools.partial(compiling.options_of_step, group, has_budget=False)
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 2))
    assert options()["xla_gpu_experimental_parallel_collective_overlap_limit"] == 2
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 1))
    assert options() == {"xla_gpu_dot_merger_threshold_mb": 0}
    assert jax.jit(options)() == {}
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_dot_merger_threshold_mb=64")
    assert options() == {}
