"""Models from transformers and Keras. `make check-models` installs what these need."""

import re
import signal

import jax
import numpy as np
import optax
import pytest

from common import loop
from common.corpus import Corpus
from tests.support import ROOT
from tests.support.finetuning import WORDS, tiny_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
example = pytest.importorskip("finetune_transformers")
CausalLM = transformers.AutoModelForCausalLM


def saved(folder, model_type, **changes):
    """A random model, with a tokenizer and a text."""
    (tiny_model(folder) / "model.safetensors").unlink()
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 100}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **changes)
    torch.manual_seed(0)
    CausalLM.from_config(config).save_pretrained(folder)
    (folder / "text").write_text(" ".join(np.random.default_rng(0).choice(WORDS[6:], 300)))
    return folder


def run_the_page(heading, model=None):
    page, names = (ROOT / "docs" / "your-model.md").read_text("utf-8"), {}
    for text in (page, page.partition(f"## {heading}\n")[2]):
        block = re.search(r"(?ms)^```py\w*\n(.*?)^```", text)[1]
        exec(block.replace("distilbert/distilgpt2", str(model)), names)
    return names


def test_the_pages_export_gives_the_same_loss_in_pytorch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = run_the_page("transformers", saved(tmp_path / "m", "olmo2", attention_dropout=0.5))
    whole = page["tx"].unshard(page["params"], page["state"])
    weights, tokens = jax.device_put((whole.masters, page["tokens"]), jax.devices()[0])
    assert len({float(page["loss_fn"](weights, tokens, jax.random.key(i))) for i in (0, 1)}) == 2
    page["model"].eval()
    ours = float(page["loss_fn"](weights, tokens, jax.random.key(0)))
    rows = torch.tensor(page["tokens"])
    before, after = (
        CausalLM.from_pretrained(x)(rows, labels=rows).loss.item() for x in ("m", "tuned")
    )
    assert after == pytest.approx(ours, abs=1e-5)
    assert after < before - 1e-4


@pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")  # Keras's, under NumPy 2.
def test_the_pages_keras_model_is_trained_with_new_masks():
    page = run_the_page("Keras")
    first = np.asarray(page["rest"])
    loss, rest = page["loss_fn"](page["model"].get_weights(), page["tokens"], page["rest"])
    metrics = page["step"](page["params"], page["state"], page["tokens"], model_state=page["rest"])[
        2
    ]
    assert float(metrics.loss) == pytest.approx(float(loss), rel=1e-6)
    assert (np.asarray(rest) != first).any()


@pytest.mark.parametrize(
    ("model_type", "changes"), [("mixtral", {}), ("granite", {"tie_word_embeddings": True})]
)
def test_the_example_resumes_and_trains_as_pytorch_does(tmp_path, monkeypatch, model_type, changes):
    folder, out = saved(tmp_path / "model", model_type, **changes), tmp_path / "out"
    monkeypatch.setattr(loop, "adamw", lambda rate, steps: optax.sgd(rate))
    flags = "--steps 2 --context 8 --learning-rate 0.5 --dtype float32 --memory 1GB"
    paths = [folder, "--text", folder / "text", "--out", out]
    args, batches, batch = (
        example.arguments().parse_args([*map(str, paths), *flags.split()]),
        [],
        Corpus.batch,
    )

    def with_ctrl_c(corpus, step, rows):
        if step == 0:
            signal.raise_signal(signal.SIGINT)
        batches.append(batch(corpus, step, rows))
        return batches[-1]

    monkeypatch.setattr(Corpus, "batch", with_ctrl_c)
    with pytest.raises(SystemExit, match="130"):
        example.main(args)
    example.main(args)

    theirs = CausalLM.from_pretrained(folder)
    optimizer = torch.optim.SGD(theirs.parameters(), 0.5)
    for rows in torch.tensor(np.int64(batches)):
        optimizer.zero_grad()
        theirs(rows, labels=rows).loss.backward()
        optimizer.step()
    assert len(batches) == 2
    torch.testing.assert_close(CausalLM.from_pretrained(out)(rows).logits, theirs(rows).logits)
