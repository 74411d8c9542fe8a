"""Converts between `llama.Llama` and the config and tensors of a Llama or a Qwen on the Hub."""

import dataclasses
import functools
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig

from common import hub
from finetuner.llama import Config, Llama

Arrays = dict[str, jax.Array]

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FAMILIES = {"llama": {}, "qwen2": {"qkv_bias": True}, "qwen3": {"qk_norm": True}}
# Settings that would change the computation, with the values that `Llama` implements.
IMPLEMENTED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "attention_dropout": 0,
    "mlp_bias": False,
    "is_causal": True,
    "partial_rotary_factor": 1,
    "per_layer_config": None,
    "quantization_config": None,
    "auto_map": None,  # The model has code of its own.
}
SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def read_config(folder: Path, dtype: str, lora_rank: int) -> Config:
    """Reads the config through `transformers`, which fills in defaults and knows older names."""
    written = hub.read_json(folder / "config.json")
    hub.require_one_of("model_type", written.get("model_type"), [*FAMILIES])
    hub.require({name: x for name, x in written.items() if x is not None}, IMPLEMENTED)
    try:
        given = AutoConfig.from_pretrained(folder).to_dict()
    except Exception as error:  # Its checks raise many kinds.
        sys.exit(f"transformers cannot read {folder / 'config.json'}: {error}. Mend it.")

    rope = given["rope_parameters"]
    hub.require(rope, IMPLEMENTED)
    hub.require_one_of("rope_type", rope.get("rope_type"), ["default", "llama3"])
    if set(given.get("layer_types") or ()) - {"full_attention"}:  # A window may be set, and unused.
        sys.exit(
            "The model has layers with a sliding window (use_sliding_window, layer_types), and "
            "only full attention is implemented. Choose another model."
        )
    sizes = {
        field.name for field in dataclasses.fields(Config) if field.default is dataclasses.MISSING
    }
    given |= {
        "rope_theta": rope["rope_theta"],
        "head_dim": given.get("head_dim") or given["hidden_size"] // given["num_attention_heads"],
        "tie_word_embeddings": given["tie_word_embeddings"] and not _has_own_head(folder),
    }
    return Config(
        **{name: given[name] for name in sizes},
        **{name: rope[name] for name in SCALING if rope["rope_type"] == "llama3"},
        **FAMILIES[written["model_type"]],
        dtype=dtype,
        lora_rank=lora_rank,
    )


def _has_own_head(folder: Path) -> bool:
    """`transformers` unties a model whose files hold a head that differs from the embedding."""
    files = {}
    for path in folder.glob("model*.safetensors"):
        try:
            file = safe_open(path, "numpy")
        except (SafetensorError, OSError) as error:
            sys.exit(f"Cannot read {path}: {error}. Download it again.")
        files |= dict.fromkeys({EMBEDDING, HEAD} & {*file.keys()}, file)
    return len(files) == 2 and not np.array_equal(*(x.get_tensor(k) for k, x in files.items()))


@functools.cache
def split(config: Config) -> tuple[nnx.GraphDef, nnx.State]:
    """Returns the model's graph, and the shapes of its parameters."""
    return nnx.split(nnx.eval_shape(lambda: Llama(config, nnx.Rngs(0))))


def tensor_name(path: str, layer: int = 0) -> str:
    """`layers.mlp.up_proj.kernel` is a stack of `model.layers.{layer}.mlp.up_proj.weight`."""
    module, _, leaf = path.replace("layers.", f"layers.{layer}.").rpartition(".")
    name = f"{module}.{'bias' if leaf == 'bias' else 'weight'}"
    return name if name == HEAD else f"model.{name}"


def flip(path: str, x: jax.Array) -> jax.Array:
    """Flax's kernels are the transposes of PyTorch's weights."""
    return x.mT if path.endswith(".kernel") else x


def from_tensors(config: Config, tensors: Arrays) -> Arrays:
    """Converts a file's tensors to leaves by dotted path. Adapters are initialized as in Flax."""
    leaves, layers, rng = {}, range(config.num_hidden_layers), np.random.default_rng(0)
    if config.tie_word_embeddings and HEAD in tensors:  # The file may hold either, or both.
        tensors.setdefault(EMBEDDING, tensors.pop(HEAD))
    for keys, x in nnx.to_flat_state(split(config)[1]):
        path = ".".join(keys)
        if "lora" in keys:  # The first factor is He-uniform, and the second 0.
            limit = np.sqrt(6 / x.shape[-2]) * (keys[-1] == "lora_a")
            leaves[path] = jnp.asarray(rng.uniform(-limit, limit, x.shape), x.dtype)
        elif "layers" in keys:
            leaves[path] = flip(path, jnp.stack([tensors[tensor_name(path, i)] for i in layers]))
        else:
            leaves[path] = flip(path, tensors[tensor_name(path)])
    for i in layers:  # Older files store these constants.
        tensors.pop(f"model.layers.{i}.self_attn.rotary_emb.inv_freq", None)
    return leaves


def to_tensors(leaves: Arrays) -> Arrays:
    """Inverts `from_tensors`, and merges each adapter into its kernel."""
    tensors = {}
    for path, x in leaves.items():
        if ".lora." in path:
            continue
        if (lora := path.replace(".kernel", ".lora.lora")) + "_a" in leaves:
            x += jnp.matmul(leaves[f"{lora}_a"], leaves[f"{lora}_b"], precision="highest")
        for i, layer in enumerate(jnp.unstack(x) if path.startswith("layers.") else [x]):
            tensors[tensor_name(path, i)] = flip(path, layer)
    return tensors


def to_adapters(leaves: Arrays) -> Arrays:
    """Converts the adapters alone, to the tensors that PEFT reads."""
    tensors = {}
    for path, x in leaves.items():
        module, _, factor = path.partition(".lora.lora_")
        for i, layer in enumerate(jnp.unstack(x) if factor else []):
            name = tensor_name(f"{module}.lora_{factor.upper()}.kernel", i)
            tensors[f"base_model.model.{name}"] = layer.mT
    return tensors


def adapter_config(config: Config, base: str) -> dict[str, Any]:
    """PEFT scales an adapter by `lora_alpha / r`, which is 1 here."""
    paths = (keys for keys, _ in nnx.to_flat_state(split(config)[1]))
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": config.lora_rank,
        "lora_alpha": config.lora_rank,
        "target_modules": [keys[-3] for keys in paths if keys[-1] == "lora_a"],
    }
