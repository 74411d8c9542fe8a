"""Fine-tuning tiny models, against plain optax on one device and a model written in NumPy."""

import datetime
import json
import re
import signal
from types import SimpleNamespace
from unittest.mock import Mock

import finetune_llama
import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import jaxzero
from benchmarks.workloads.finetuning import plain_optax
from common import hub, loop
from finetuner import attention, llama_files, meter
from finetuner.packing import Rows
from tests.support import cudnn
from tests.support.finetuning import TEMPLATE, chat, numpy_loss, tiny_model


@pytest.fixture
def model(tmp_path):
    return tiny_model(tmp_path / "model")


def arguments(model, flags):
    paths = [model / "chats.jsonl", "--model", model, "--out", model.parent / "out"]
    return finetune_llama.arguments().parse_args([*map(str, paths), *flags.split()])


def read_rows(args, folder, saved=None):
    config = llama_files.read_config(folder, args.dtype, args.lora)
    return finetune_llama.read_rows(args, folder, config, saved)


def check_run(args, model, output, tolerance):
    """Checks the losses and the export. Returns the names of the tensors that changed."""
    rows, _ = read_rows(args, model)
    losses, masters = plain_optax(args, model, rows)
    shown = [float(x) for x in re.findall(r"loss (.*) at step \d+/", output)]
    np.testing.assert_allclose(shown, losses, atol=max(tolerance, 1e-3))
    expected = jax.jit(llama_files.to_tensors)(masters)
    before, after = (load_file(folder / "model.safetensors") for folder in (model, args.out))
    assert {name: x.dtype.name for name, x in after.items()} == dict.fromkeys(before, "float32")
    for name, x in after.items():
        error, update = (np.linalg.norm(y - expected[name]) for y in (x, before[name]))
        assert error <= 10 * tolerance * update, name
    config = json.loads((args.out / "config.json").read_text())
    assert config["dtype"] == config["torch_dtype"] == "float32"
    assert hub.read_json(args.out / "generation_config.json")["eos_token_id"] == [2]
    assert read_rows(args, args.out)[0].digest == rows.digest

    printed = [float(x) for x in re.findall(r"Held-out loss at step \d+: (.*)", output)]
    wanted = [numpy_loss(folder, rows.held) for folder in (model, args.out)]
    np.testing.assert_allclose([printed[0], printed[-1]], wanted, atol=tolerance)
    return {name for name in after if (after[name] != before[name]).any()}


needs_two_devices = pytest.mark.skipif(jax.device_count() % 2, reason="has a model axis of 2")


@needs_two_devices
def test_a_run_resumes_in_another_layout_and_follows_optax(tmp_path, monkeypatch, capsys):
    # Adam and clipping would hide a gradient of the wrong scale.
    monkeypatch.setitem(loop.OPTIMIZERS, "adamw", lambda rate, *_, **__: optax.sgd(rate, 0.9))
    model = tiny_model(tmp_path / "model", model_type="qwen2", tie_word_embeddings=False)
    flags = "--dtype float32 --steps 4 --batch 16 --learning-rate 0.03 --context 24"
    batch = Rows.batch

    def with_ctrl_c(data, step, rows):
        if step == 1:
            signal.raise_signal(signal.SIGINT)
        return batch(data, step, rows)

    with monkeypatch.context() as patch:
        patch.setattr(Rows, "batch", with_ctrl_c)
        with pytest.raises(SystemExit, match="130"):
            finetune_llama.main(arguments(model, f"{flags} --stage 1 --offload"))
    layout = f"--stage 3 --model-axis 2 --microbatches 2 --checkpoint-every 3 --model {model}/"
    finetune_llama.main(args := arguments(model, f"{flags} {layout}"))

    output = capsys.readouterr().out
    assert "Resumed from step 2." in output
    assert re.findall(r"Held-out loss at step (\d+)", output) == ["0", "2", "3", "4"]
    changed = check_run(args, model, output, tolerance=1e-4)
    assert changed == {*load_file(model / "model.safetensors")}

    with pytest.raises(SystemExit, match="has steps=4, and this one has steps=5"):
        finetune_llama.main(arguments(model, f"{flags} --steps 5"))
    with pytest.raises(SystemExit, match=r"(?s)The least that would do is .* are --memory"):
        finetune_llama.main(arguments(model, f"{flags} --memory 1kB"))
    (model / "chats.jsonl").write_text((model / "chats.jsonl").read_text().replace(" a ", " b ", 1))
    with pytest.raises(SystemExit, match="has chats="):
        finetune_llama.main(args)


@pytest.mark.parametrize("has_kernel", [False, True])
def test_a_split_row_of_packed_chats_follows_optax(model, monkeypatch, capsys, has_kernel):
    monkeypatch.setitem(loop.OPTIMIZERS, "adamw", lambda rate, *_, **__: optax.sgd(rate, 0.9))
    if has_kernel:
        cudnn.install(monkeypatch)
        monkeypatch.setattr(attention, "why_not_cudnn", lambda *_: None)
    flags = "--dtype float32 --steps 3 --batch 1 --learning-rate 0.03 --context 45 --stage 3"
    finetune_llama.main(args := arguments(model, f"{flags} --split-sequence"))
    assert max(map(len, read_rows(args, model)[0].train)) > 1
    assert check_run(args, model, capsys.readouterr().out, tolerance=1e-4)
    if has_kernel:
        assert {shape[2] for shape, _ in cudnn.SHAPES} == {1}  # Each device has one head.


@pytest.mark.any_jax
def test_bfloat16_adapters_follow_optax_under_a_budget(model, capsys, monkeypatch):
    monkeypatch.setitem(meter.PEAK_TFLOPS, jax.devices()[0].device_kind, 1e-6)
    flags = "--lora 2 --steps 4 --learning-rate 3e-4 --context 24"
    finetune_llama.main(args := arguments(model, f"{flags} --memory 1GB"))
    changed = check_run(args, model, output := capsys.readouterr().out, tolerance=0.02)
    before, after = (load_file(x / "model.safetensors") for x in (model, args.out))
    assert changed == {name for name in before if "_proj" in name}
    # Weights of about 0.2 are 1e-3 apart in bf16, which would round these updates away.
    assert all(1e-5 < np.median(np.abs(after[x] - before[x])) < 5e-4 for x in changed)

    assert (
        "With --memory 1GB, a step recomputes 0% of its FLOPs" in output
    )  # The model has a remat.
    speed, mfu = re.search(r"4/4, ([\d,]+) tokens/s, MFU ([\d.]+)%, peak memory", output).groups()
    flops = float(mfu) / 100 * 1e6 * jax.device_count() / float(speed.replace(",", ""))
    frozen = sum(x.size for x in before.values() if x.ndim == 2)
    adapters, attention = sum(2 * sum(before[x].shape) for x in changed), 2 * (2 * 24 * 24)
    assert flops == pytest.approx(4 * frozen + 6 * (adapters + attention), rel=0.02)

    flags += f" --adapter-only --checkpoint-dir {args.checkpoint_dir}"
    with pytest.raises(SystemExit, match="give another --out"):  # It would be applied twice.
        finetune_llama.main(arguments(model, flags))
    finetune_llama.main(args := arguments(model, f"{flags} --out {model.parent / 'adapter'}"))
    config, factors = (
        hub.read_json(args.out / hub.ADAPTER_CONFIG),
        load_file(args.out / "adapter_model.safetensors"),
    )
    assert (len(factors), {*config["target_modules"]}) == (
        2 * len(changed),
        {x.split(".")[-2] for x in changed},
    )
    for name in changed:
        a, b = (factors[f"base_model.model.{name[:-6]}lora_{x}.weight"] for x in "AB")
        merged = before[name] + config["lora_alpha"] / config["r"] * b @ a
        np.testing.assert_allclose(merged, after[name], atol=2e-7)


def test_a_run_that_diverges_says_so_and_exports_nothing(model, monkeypatch):
    """The steps are stand-ins, as real ones would only add their time to compile."""
    losses = iter([1.0, np.nan])
    metrics = lambda *_: SimpleNamespace(loss=next(losses), weight=1)  # noqa: E731
    step = lambda params, state, _: (params, state, SimpleNamespace(loss=1.0))  # noqa: E731
    monkeypatch.setattr(jaxzero, "eval_step", lambda *_, **__: metrics)
    monkeypatch.setattr(jaxzero, "train_step", lambda *_, **__: step)
    monkeypatch.setattr(jaxzero.checkpoint, "load_weights", lambda *_, **__: ({}, {}))
    monkeypatch.setattr(jaxzero.checkpoint, "save", save := Mock())
    with pytest.raises(SystemExit, match=r"diverged\. Lower --learning-rate"):
        finetune_llama.main(args := arguments(model, "--checkpoint-every 2"))
    assert save.call_args.args[:2] == (str(args.out / "checkpoints"), 2)
    save.return_value.wait.assert_called_once()
    assert list(args.out.iterdir()) == []


def test_a_resumed_run_keeps_the_date_of_its_prompts(model):
    dated = "{{ 'a ' * (strftime_now('%Y') | int - 2020) }}"
    (model / "chat_template.jinja").write_text(dated + TEMPLATE)
    args = arguments(model, "")
    today, settings = read_rows(args, model)
    assert np.all(today.train[0][0].tokens[: datetime.date.today().year - 2020] == 6)
    then, again = read_rows(args, model, settings | {"started": "2021-12-31T23:59:59"})
    assert (list(then.train[0][0].tokens[:2]), again["started"]) == ([6, 1], "2021-12-31T23:59:59")


def test_a_run_saved_without_packing_goes_on_with_the_same_batches(model):
    """Stored checkpoints depend on this digest and this order."""
    (model / "chats.jsonl").write_text("\n".join(chat("a", "b " * n) for n in range(1, 11)))
    _, saved = read_rows(arguments(model, "--context 14 --no-packing"), model)
    rows, settings = read_rows(arguments(model, "--context 14"), model, saved)
    assert settings == saved
    assert settings["chats"] == "649f93dbcafffac3"
    assert list(rows.batch(2, 4)["is_answer"].sum(1)) == [4, 9, 8, 4]


def test_a_run_that_did_not_record_its_packing_is_refused(model, monkeypatch):
    """Its other settings would all match, so it would go on with other batches unnoticed."""
    saved = {"steps": 100, "chats": read_rows(args := arguments(model, ""), model)[0].digest}
    monkeypatch.setattr(loop, "restore", lambda *_: SimpleNamespace(extra={"settings": saved}))
    with pytest.raises(SystemExit, match=r"checkpoints was saved by an older version.*Finish it"):
        finetune_llama.main(args)


def test_speed_leaves_out_padding_and_the_step_that_compiles():
    count, batch = meter.Meter(most=50), {"positions": np.array([[0, 1, 2, 0, 1, 0, 0, 0]])}
    [memory] = count(batch, 100.0)
    assert 0.1 < float(re.match(r"peak memory ([\d.]+) GB", memory)[1]) < 100
    assert [count(batch, x)[:2] for x in (0.25, 0.75)][-1] == ["10 tokens/s", "MFU 20.0%"]
    kinds = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA H100 MIG 1g.10gb", "cpu"]
    assert [meter.peak_flops(x, "bfloat16") for x in kinds] == [989e12, 756e12, None, None]
    assert meter.peak_flops(kinds[0], "float32") is None


def test_a_tpu_is_known_by_either_name():
    kinds = {"v4": 275, "v4 lite": 137, "v5e": 197, "v5 lite": 197, "v5p": 459, "v6e": 918}
    assert {x: meter.peak_flops(f"TPU {x}", "bfloat16") / 1e12 for x in kinds} == kinds


def test_a_tpus_temporaries_count_in_the_peak(monkeypatch):
    stats = {"peak_bytes_in_use": 2 * 10**9, "peak_bytes_reserved": 5 * 10**9}
    monkeypatch.setattr(jax.Device, "memory_stats", lambda self: stats)
    assert meter.peak_memory() == "7.0 GB on a device"


def test_muon_is_for_each_layers_own_matrices(model):
    optimizer = finetune_llama.make_optimizer(arguments(model, "--optimizer muon"))
    matrix = np.float32([[4, 2], [2, 4]])
    others = dict.fromkeys(["norm", "embed_tokens", "q_proj.bias"], matrix)
    grads = {"up_proj": np.stack([matrix, 9 * matrix])} | others
    params = jax.tree.map(np.zeros_like, grads)
    updates, _ = jax.jit(lambda: optimizer.update(grads, optimizer.init(params), params))()
    np.testing.assert_allclose(*updates["up_proj"], rtol=1e-3)
    ratios = {name: abs(x.ravel()[1] / x.ravel()[0]) for name, x in updates.items()}
    assert ratios == pytest.approx({"up_proj": 0} | dict.fromkeys(others, 1), abs=0.3)


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"vocab_size": 8}, "", "more tokens than"),
        ({}, "--context 4", "Of 30 chats, 0 have an answer in the first 4 tokens"),
        ({}, "--memory 80", "memory '80' is not a size"),
        ({}, "--microbatches 3", "--batch must be a multiple of"),
        ({}, "--model-axis 1000", "must divide the number of devices"),
    ],
)
def test_a_run_that_would_be_wrong_is_refused(tmp_path, changes, flags, message):
    with pytest.raises(SystemExit, match=message):
        finetune_llama.main(arguments(tiny_model(tmp_path / "model", **changes), flags))


def test_the_export_needs_a_folder_of_its_own(model, capsys):
    with pytest.raises(SystemExit, match="the model's own folder"):
        finetune_llama.main(arguments(model, f"--out {model}"))
    with pytest.raises(SystemExit, match=r"File exists.*config\.json"):
        finetune_llama.main(arguments(model, f"--out {model / 'config.json'}"))
    (project := model.parent / "project").mkdir()
    (project / "config.json").write_text("{}")
    with pytest.raises(SystemExit, match=r"config\.json is another model's"):
        finetune_llama.main(arguments(model, f"--out {project}"))
    assert [(path.name, path.read_text()) for path in project.iterdir()] == [("config.json", "{}")]
    with pytest.raises(SystemExit):
        arguments(model, "--out gs://bucket/model")
    assert "Give a local folder" in capsys.readouterr().err
    assert arguments(model, "--checkpoint-dir gs://bucket/run").checkpoint_dir == "gs://bucket/run"


def test_the_export_has_every_template_and_says_if_it_is_untied(model, tmp_path):
    (model / "additional_chat_templates").mkdir()
    (model / (name := "additional_chat_templates/tool_use.jinja")).write_text("tools")
    for _ in range(2):  # The second replaces the first.
        hub.copy_side_files(model, tmp_path, "float32", tied=False)
    assert (tmp_path / name).read_text() == "tools"
    assert hub.read_json(tmp_path / "config.json")["tie_word_embeddings"] is False


def test_the_export_also_stops_at_the_token_that_the_template_taught(model, tmp_path):
    (model / "chat_template.jinja").write_text(TEMPLATE.replace("eos_token", "bos_token"))
    (model / (name := "generation_config.json")).write_text('{"eos_token_id": 2, "top_k": 5}')
    for ends in ((), read_rows(arguments(model, ""), model)[0].ends):
        hub.copy_side_files(model, tmp_path, "float32", ends=ends)
    assert hub.read_json(tmp_path / name) == {"eos_token_id": [2, 1], "top_k": 5}
