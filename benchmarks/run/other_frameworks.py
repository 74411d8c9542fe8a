"""Holds a step of models from transformers and Keras against one device.

Each takes a step of SGD at stage 3 on 2 devices: plainly, in 2 microbatches, and within half of its
plain peak. A transformers model is loaded from its files, and its export is read by PyTorch.
It needs `examples` on PYTHONPATH.
"""

import argparse
import functools
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import torch
import transformers

import jaxzero
from benchmarks.tables import markdown
from common import hub
from common.torch_model import TorchModel

ROWS, TOKENS, VOCABULARY, TOLERANCE = 4, 256, 512, 1e-3
Batch = dict[str, np.ndarray]
_BERT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_BERT |= {"intermediate_size": 64, "vocab_size": VOCABULARY}
_LLAMA = _BERT | {"num_key_value_heads": 2, "head_dim": 8, "attention_dropout": 0.1}
_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
_WHISPER = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": TOKENS, "dropout": 0.1}
_WHISPER |= {f"{x}_token_id": 1 for x in ("pad", "bos", "eos")}
for _half in ("encoder", "decoder"):
    _WHISPER |= {f"{_half}_layers": 2, f"{_half}_attention_heads": 4, f"{_half}_ffn_dim": 64}
_DECODER = {"vocab_size": VOCABULARY, "decoder_start_token_id": 0}


def padded_text(tokens: int = TOKENS) -> Batch:
    ids = np.random.default_rng(0).integers(2, VOCABULARY, (ROWS, tokens))
    mask = np.arange(tokens) < tokens - 10 * np.arange(ROWS)[:, None]
    return {"input_ids": ids, "attention_mask": np.int64(mask), "labels": np.where(mask, ids, -100)}


def signal(name: str, shape: tuple[int, ...], labels: np.ndarray) -> Batch:
    return {
        name: np.random.default_rng(0).normal(size=(ROWS, *shape)).astype("f4"),
        "labels": labels,
    }


# Each model's kind, its `model_type` and sizes or else its name on the Hub, and a batch.
MODELS: dict[str, tuple[str, str, dict[str, Any] | None, Batch]] = {
    "Gemma 3": ("CausalLM", "gemma3_text", _LLAMA | {"sliding_window": 64}, padded_text()),
    "Qwen3-MoE": ("CausalLM", "qwen3_moe", _LLAMA | _EXPERTS, padded_text()),
    "BERT": ("MaskedLM", "bert", _BERT, padded_text()),
    "T5": ("Seq2SeqLM", "t5", _T5 | _DECODER, padded_text()),
    "ViT": (
        "ImageClassification",
        "vit",
        _BERT | {"image_size": 64, "patch_size": 4, "num_labels": ROWS, "hidden_dropout_prob": 0.1},
        signal("pixel_values", (3, 64, 64), np.arange(ROWS)),
    ),
    "Whisper": (
        "SpeechSeq2Seq",
        "whisper",
        _WHISPER | _DECODER,
        signal("input_features", (8, 2 * TOKENS), padded_text()["labels"]),
    ),
    "SmolLM2-135M": ("CausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", None, padded_text()),
}


class Subject(NamedTuple):
    """`load(tx)` gives the parameters and the state. `check(tx, params, state)` gives an error."""

    loss: Callable[..., jax.Array]
    load: Callable[[Any], Any]
    batch: Batch
    check: Callable[[Any, Any, Any], float] | None = None


def of_transformers(name: str, scratch: Path) -> Subject:
    task, source, sizes, batch = MODELS[name]
    kind = getattr(transformers, f"AutoModelFor{task}")
    if sizes:
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(source, **sizes)
        kind.from_config(config).save_pretrained(folder := scratch / "model")
    else:
        folder = hub.fetch(source)
    model = TorchModel(folder, kind)

    def load(tx: Any) -> Any:
        return jaxzero.checkpoint.load_weights(folder, tx, model.shapes, convert=model.from_tensors)

    def against_pytorch(tx: Any, params: Any, state: Any) -> float:
        jaxzero.checkpoint.export(out := scratch / "export", tx, params, state)
        hub.copy_side_files(folder, out, "float32")
        ours = float(jaxzero.eval_step(model.loss, tx)(params, batch).loss)
        inputs = {name: torch.tensor(x) for name, x in batch.items()}
        with torch.no_grad():
            original, exported = (
                kind.from_pretrained(x, dtype="float32", attn_implementation="eager")(**inputs)
                for x in (folder, out)
            )
        gap = (exported.logits - original.logits).abs().max() / original.logits.abs().max()
        return max(float(gap), abs(ours / float(original.loss) - 1))

    return Subject(model.loss, load, batch, against_pytorch)


def of_keras() -> Subject:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    layers, ids = keras.layers, keras.Input((None,), dtype="int32")
    x = layers.Embedding(VOCABULARY, 32)(ids)
    for _ in range(2):
        x += layers.MultiHeadAttention(4, 8, dropout=0.1)(x, x, use_causal_mask=True)
        x += layers.Dense(32)(layers.Dense(64, "gelu")(layers.LayerNormalization()(x)))
    model = keras.Model(ids, layers.Dense(VOCABULARY)(x))
    rest = [x.numpy() for x in model.non_trainable_variables]

    def loss(params: Any, batch: Batch, key: jax.Array | None = None) -> jax.Array:
        logits, _ = model.stateless_call(params, rest, batch["input_ids"], training=key is not None)
        losses = optax.losses.softmax_cross_entropy_with_integer_labels
        return losses(logits[:, :-1], batch["input_ids"][:, 1:]).mean()

    def load(tx: Any) -> Any:
        params = tx.shard_params([x.numpy() for x in model.trainable_variables])
        return params, tx.init(params)

    return Subject(loss, load, padded_text())


def compared(name: str, subject: Subject) -> list[str]:
    mesh, key = jax.sharding.Mesh(jax.devices(), ("data",)), jax.random.key(1)
    tx = jaxzero.zero(optax.sgd(1), "data", mesh=mesh, stage=3, group_bucket_size="auto")
    held = subject.load(tx)
    errors = [subject.check(tx, *held) if subject.check else None]
    before = jax.device_get(tx.unshard(*held).masters)
    gradient = jax.jit(jax.grad(subject.loss))

    def stepped(key: jax.Array | None, **options: Any) -> tuple[int, float]:
        expected = jax.block_until_ready(gradient(before, subject.batch, key))
        step, held = jaxzero.train_step(subject.loss, tx, **options), subject.load(tx)
        started = time.perf_counter()
        held = jax.block_until_ready(step(*held, subject.batch, key))[:2]
        seconds, after = time.perf_counter() - started, jax.device_get(tx.unshard(*held).masters)
        gaps = jax.tree.map(lambda x, y, g: x - y - np.asarray(g), before, after, expected)
        errors.append(float(optax.tree.norm(gaps) / optax.tree.norm(expected)))
        return step.plan(*held, subject.batch, key).peak.total, seconds

    peak, seconds = stepped(key)
    stepped(None, microbatches=2)  # Microbatches would draw other dropout masks.
    least, budgeted = stepped(key, memory=peak // 2)
    row = [name, *("" if x is None else f"{x:.0e}" for x in errors)]
    row += [f"{peak / 1e6:,.1f} / {least / 1e6:,.1f}", f"{seconds:.0f} / {budgeted:.0f}"]
    print(row, file=sys.stderr)
    if not all(x is None or x < TOLERANCE for x in errors):
        sys.exit(f"{name} differs from one device, or from PyTorch.")
    return row


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 2)
    transformers.logging.disable_progress_bar()
    subjects = {name: functools.partial(of_transformers, name) for name in MODELS}
    makers = subjects | {"Keras decoder": lambda _: of_keras()}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=makers, default=makers)
    errors = ["Error: against PyTorch", "plain", "microbatches", "budget"]
    rows = [["", *errors, "Peak, MB: plain / budget", "First call, s"]]
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(compared(name, makers[name](Path(scratch))))
    print(f"### other frameworks, JAX {jax.__version__}\n\n{markdown(rows)}")


if __name__ == "__main__":
    main()
