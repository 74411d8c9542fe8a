"""What `jaxzero plan` makes of experts, nested configs, adapters and names on the Hub."""

import http.server
import json
import sys
import threading

import pytest
from huggingface_hub import constants
from transformers import AutoConfig

from jaxzero._plan.cli import models
from jaxzero._plan.cli.decoder import STACKED
from tests.support.cli import cli, write_config, write_header

pytestmark = pytest.mark.any_jax

MIXTRAL = {"model_type": "mixtral", "vocab_size": 32000, "num_local_experts": 8}
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_hidden_layers": 48,
    "vocab_size": 151936,
}


@pytest.mark.parametrize(
    ("changes", "count"), [(MIXTRAL, 46_702_792_704), (QWEN3_30B, 30_532_122_624)]
)
def test_experts_are_counted(tmp_path, changes, count):
    shapes = models.read(str(write_config(tmp_path, **changes)), 8).shapes
    assert sum(x.size for x in shapes.values()) == count


def test_a_peak_has_all_experts_of_a_layer_even_beside_their_tensors(tmp_path, capsys):
    write_config(tmp_path, **MIXTRAL)
    write_header(tmp_path / "model.safetensors", {"layers.0.experts.0.w1": (8, 8)})
    peak = json.loads(cli(capsys, tmp_path, "--devices", 64, "--json")[1])["stages"][2]["peak"]
    assert peak["gathered_weights"] + peak["buffers"] > 8 * 3 * 4096 * 14336 * 2


def test_a_text_model_and_its_dtype_are_named(tmp_path, capsys):
    """As Gemma 3 4B's does, this config leaves the vocabulary and the heads to their defaults."""
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    config = {"torch_dtype": "float32", "text_config": text | {"model_type": "gemma3_text"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    title, hint, *_ = cli(capsys, tmp_path, "--devices", 2, "--optimizer", "sgd")[1].splitlines()
    assert title.startswith("3,880,263,168 parameters in float32 (the text model alone")
    assert "--dtype bf16" in hint


@pytest.mark.parametrize(
    ("changes", "count", "note"),
    [
        ({"quantization_config": {"bits": 4}}, 8_030_261_248, "planned as bfloat16"),
        ({"quantization_config": {"bits": 4}, "model_type": "new"}, 128, "Packed tensors"),
        ({"tie_word_embeddings": True}, 64, "lm_head.weight"),
        (QWEN3_30B | {"mlp_only_layers": [0]}, 128, ""),
    ],
)
def test_a_config_corrects_its_tensors(tmp_path, capsys, changes, count, note):
    write_config(tmp_path, **changes)
    write_header(tmp_path / "model.safetensors", {"embed": (8, 8), "lm_head.weight": (8, 8)})
    assert sum(x.size for x in models.read(str(tmp_path), 2).shapes.values()) == count
    assert note in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"])
@pytest.mark.parametrize(("outer", "inner"), [(None, None), (None, True), (True, False)])
def test_what_a_config_leaves_out_is_as_in_transformers(tmp_path, kind, outer, inner):
    def tying(value):
        return {} if value is None else {"tie_word_embeddings": value}

    text = {"model_type": f"{kind}_text", "vocab_size": 8, "num_hidden_layers": 1}
    text |= {"hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 32}
    text |= {"num_experts": 8, "moe_intermediate_size": 8} | tying(inner)
    config = {"model_type": kind, "text_config": text} | tying(outer)
    (tmp_path / "config.JSON").write_text(json.dumps(config))
    theirs, ours = AutoConfig.for_model(**config), models.read(str(tmp_path / "config.JSON"), 2)
    assert ("head" not in ours.shapes) == theirs.tie_word_embeddings
    keys = ours.shapes[STACKED + "k"].shape[-1] // ours.decoder.head_width
    assert keys == theirs.text_config.num_key_value_heads
    assert ours.decoder.experts == getattr(theirs.text_config, "num_experts_per_tok", 0)


def test_only_adapters_have_state(tmp_path, capsys):
    shapes = {"embed": (1000, 64), "layers.0.up": (256, 64), "layers.0.norm": (64,)}
    file = write_header(tmp_path / "m.safetensors", shapes)
    found = json.loads(cli(capsys, file, "--devices", 2, "--lora", 4, "--json")[1])
    assert (found["parameters"], found["adapter_parameters"]) == (80_448, 4 * (256 + 64))
    third = found["stages"][2]
    assert third["parameters"] == 2 * (80_448 + 1280) // 2
    assert third["masters"] == third["gradients"] == 4 * 1280 // 2


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder `org/model` as the Hub would, and lists the bytes that it has sent."""
    (folder := tmp_path / "org" / "model").mkdir(parents=True)
    sent = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = tmp_path / self.path[1:].replace("/resolve/main", "")
            first, _, last = self.headers.get("Range", "bytes=0-999999999")[6:].partition("-")
            body = file.read_bytes()[int(first) : int(last) + 1] if file.exists() else b""
            self.send_response(200 if file.exists() else 404)
            missing = "EntryNotFound" if file.parent.exists() else "RepoNotFound"
            headers = {"ETag": '"1"', "X-Repo-Commit": "0" * 40, "Content-Length": len(body)}
            for pair in (headers | ({} if file.exists() else {"X-Error-Code": missing})).items():
                self.send_header(*pair)
            self.end_headers()
            return body

        def do_GET(self):
            sent.append(self.wfile.write(self.do_HEAD()))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder, sent
        server.shutdown()


def test_any_model_on_the_hub_is_read_without_its_weights(hub):
    folder, sent = hub
    write_config(folder, model_type="vit")
    with write_header(folder / "model.safetensors", {"w": (2000, 1000)}).open("ab") as file:
        file.write(bytes(4_000_000))
    assert {k: x.shape for k, x in models.read("org/model", 2).shapes.items()} == {
        "w": (2000, 1000)
    }
    assert 0 < sum(sent) < 200_000
    with pytest.raises(ValueError, match="of org/model has the model_type 'vit'"):
        models.read("org/model", 2, needs_decoder=True)


def test_a_config_on_the_hub_serves_without_safetensors_and_then_offline(hub, monkeypatch):
    write_config(hub[0])
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert sum(x.size for x in models.read("org/model", 2).shapes.values()) == 8_030_261_248


def test_a_name_that_cannot_be_read_gets_one_line(hub, capsys, monkeypatch):
    status, _, error = cli(capsys, "org/absent", "--devices", 2)
    assert (status, error.count("\n"), "the Hub did not give it" in error) == (1, 1, True)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install 'huggingface_hub>=1'" in cli(capsys, "org/model", "--devices", 2)[2]
