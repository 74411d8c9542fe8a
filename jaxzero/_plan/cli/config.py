"""The parameters of a model of the Llama family, from its Hugging Face `config.json`."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxzero._plan.cli.decoder import STACKED, Decoder
from jaxzero._sharding.context import is_count
from jaxzero._sharding.types import DType, Shape
from jaxzero.checkpoint._safetensors._headers import Shapes, read_at_most
from jaxzero.checkpoint._safetensors._tensors import Note

NAME = "config.json"
_INSTEAD = "Without --tokens, its safetensors, its name on the Hub or a count such as 7.5B will do."
_LONGEST = 2**20  # The limit on any one size. The largest vocabularies are a quarter of this.
_MOST_LAYERS = 2_000
_MOST_BYTES = 8_000_000


@dataclasses.dataclass(frozen=True)
class _Family:
    """How a `model_type` differs from Llama, in transformers.

    Attributes:
        biased: The projections that always have a bias.
        bias_keys: The keys of the config with which it can turn on more biases.
        norms: How many norms of the model's width a layer has.
        norms_heads: Whether queries and keys have a norm.
        experts: The keys that may give the number of experts, and then the one for their width.
        defaults: The values of keys that a file may leave out.
    """

    biased: tuple[str, ...] = ()
    bias_keys: tuple[str, ...] = ("attention_bias",)
    norms: int = 2
    norms_heads: bool = False
    experts: tuple[str, ...] = ()
    defaults: dict[str, Any] = dataclasses.field(default_factory=dict)


_BIASED_BY = {"attention_bias": ("q", "k", "v", "o"), "mlp_bias": ("gate", "up", "down")}
_TIED = "tie_word_embeddings"
_GEMMA = {"head_dim": 256, _TIED: True, "num_key_value_heads": 4}
_FAMILIES = {
    "gemma": _Family(defaults=_GEMMA | {"num_key_value_heads": 16}),
    "gemma2": _Family(norms=4, defaults=_GEMMA),
    "gemma3_text": _Family(norms=4, norms_heads=True, defaults=_GEMMA),
    "llama": _Family(bias_keys=("attention_bias", "mlp_bias")),
    "mistral": _Family(bias_keys=(), defaults={"num_key_value_heads": 8}),
    "mixtral": _Family(
        bias_keys=(),
        experts=("num_local_experts", "num_experts", "intermediate_size"),
        defaults={"num_key_value_heads": 8, "num_experts_per_tok": 2},
    ),
    "phi3": _Family(bias_keys=()),
    "qwen2": _Family(biased=("q", "k", "v"), bias_keys=(), defaults={"num_key_value_heads": 32}),
    "qwen3": _Family(norms_heads=True, defaults={"head_dim": 128, "num_key_value_heads": 32}),
    "qwen3_moe": _Family(
        norms_heads=True,
        experts=("num_experts", "num_local_experts", "moe_intermediate_size"),
        defaults={"num_key_value_heads": 4, "num_experts_per_tok": 8},
    ),
}
_FAMILIES |= dict.fromkeys(
    ["qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"],
    dataclasses.replace(_FAMILIES["qwen2"], defaults={"num_key_value_heads": 8}),
)
_FAMILIES["qwen3_vl_text"] = _FAMILIES["qwen3"]
_FAMILIES["qwen3_vl_moe_text"] = dataclasses.replace(
    _FAMILIES["qwen3_moe"],
    defaults={"num_key_value_heads": 16, "num_experts_per_tok": 4, _TIED: True},
)
# These text models are tied as the whole model's config says, or else as given here.
_TIED_FROM_OUTSIDE = {"gemma3_text": True, "qwen3_vl_text": False, "qwen3_vl_moe_text": False}
# A `text_config` may leave out even these sizes, if they have transformers' default values.
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
_DEFAULT_SIZES: dict[str, Shape] = {
    "gemma": (256_000, 3072, 24_576, 28, 16),
    "gemma2": (256_000, 2304, 9216, 26, 8),
    "gemma3_text": (262_208, 2304, 9216, 26, 8),
    "llama": (32_000, 4096, 11_008, 32, 32),
    "mistral": (32_000, 4096, 14_336, 32, 32),
}
_INHERITED = "dtype", "torch_dtype", _TIED, "quantization_config"


def is_stack(name: str) -> bool:
    """Whether this leaf is from a config, and its first dimension counts layers."""
    return name.startswith(STACKED)


class Config:
    """A JSON file, whose values are checked as they are asked for.

    Attributes:
        is_text_only: Whether the file has other parts too, and only its text model is read.
    """

    def __init__(self, path: Path, name: str = "") -> None:
        self._path = name or path
        text = read_at_most(path, _MOST_BYTES)
        try:
            self.values = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{self._path} is not valid JSON: {error}. Correct it, or download it again."
            ) from error
        if not isinstance(self.values, dict):
            raise ValueError(f"{self._path} is not a JSON object, as a {NAME} is. {_INSTEAD}")
        inner: Any = self.values.get("text_config")
        self.is_text_only = isinstance(inner, dict) or "vision_config" in self.values
        if isinstance(inner, dict):
            outer, kind = self.values, str(inner.get("model_type"))
            sizes = dict(zip(_SIZES, _DEFAULT_SIZES.get(kind, ()), strict=False))
            self.values = sizes | {k: outer[k] for k in _INHERITED if k in outer} | inner
            if outer.get(_TIED) or kind in _TIED_FROM_OUTSIDE:
                self.values[_TIED] = outer.get(_TIED, _TIED_FROM_OUTSIDE.get(kind))

    @property
    def is_known(self) -> bool:
        return str(self.values.get("model_type")) in _FAMILIES

    @property
    def has_experts(self) -> bool:
        return self.is_known and bool(self._family().experts)

    @property
    def is_quantized(self) -> bool:
        return bool(self.values.get("quantization_config"))

    @property
    def says_more_than_tensors(self) -> bool:
        """Whether to plan from this file even if there are safetensors.

        Tensors do not say which experts share a layer, and quantized ones may be packed.
        """
        is_wanted = self.has_experts or (self.is_known and self.is_quantized)
        return is_wanted and not self._mixes_layers()

    def _mixes_layers(self) -> bool:
        return bool(self.values.get("mlp_only_layers")) or self._size("decoder_sparse_step", 1) > 1

    def decoder(self) -> Decoder:
        """The decoder's settings. Call `shapes` first, which fills in the family's defaults."""
        chosen = self.has_experts and self._size("num_experts_per_tok", most=self._experts()[0])
        positions: Any = self.values.get("max_position_embeddings")
        return Decoder(self._heads()[0], int(chosen), positions if is_count(positions, 1) else 0)

    def shapes(self, dtype: DType | None, note: Note) -> Shapes:
        """The shapes of the causal language model's weights, with layers stacked for a scan."""
        family = self._family()
        self.values = family.defaults | self.values
        width, vocabulary = self._size("hidden_size"), self._size("vocab_size")
        shapes: dict[str, Shape] = {"embedding": (vocabulary, width), "norm": (width,)}
        if not self._flag(_TIED):
            shapes["head"] = (width, vocabulary)
        layers = self._size("num_hidden_layers", most=_MOST_LAYERS)
        shapes |= {STACKED + name: (layers, *x) for name, x in self._layer(family).items()}
        dtype = dtype or self._dtype()
        if self.is_quantized:
            note(f"{self._path} is of a quantized model. Its weights are planned as {dtype}.")
        return {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}

    def _layer(self, family: _Family) -> dict[str, Shape]:
        width, (head, queries, keys) = self._size("hidden_size"), self._heads()
        *each, hidden = self._experts() if family.experts else [self._size("intermediate_size")]
        shapes: dict[str, Shape] = {
            "q": (width, queries),
            "k": (width, keys),
            "v": (width, keys),
            "o": (queries, width),
            "gate": (*each, width, hidden),
            "up": (*each, width, hidden),
            "down": (*each, hidden, width),
        }
        shapes |= {"router": (width, *each)} if each else {}
        asked = [name for key in family.bias_keys if self._flag(key) for name in _BIASED_BY[key]]
        shapes |= {f"{name}_bias": shapes[name][1:] for name in (*family.biased, *asked)}
        shapes |= {f"norm{i}": (width,) for i in range(family.norms)}
        return shapes | ({"q_norm": (head,), "k_norm": (head,)} if family.norms_heads else {})

    def _heads(self) -> tuple[int, int, int]:
        """The width of a head, of all queries, and of all keys."""
        heads = self._size("num_attention_heads")
        head = self._size("head_dim", self._size("hidden_size") // heads)
        if heads % (shared := self._size("num_key_value_heads", heads)):
            raise self._wrong("num_key_value_heads", "a divisor of num_attention_heads")
        return head, heads * head, shared * head

    def _experts(self) -> tuple[int, int]:
        """The number of experts in a layer, and the hidden size of each."""
        if self._mixes_layers():
            raise ValueError(f"{self._path} has layers with experts and layers without. {_INSTEAD}")
        *counts, hidden = self._family().experts
        key = next((key for key in counts if key in self.values), counts[0])
        return self._size(key), self._size(hidden)

    def _family(self) -> _Family:
        kind = self.values.get("model_type")
        if kind is None:
            raise ValueError(
                f"{self._path} has neither the model_type of a {NAME} nor the weight_map of a "
                f"safetensors index. {_INSTEAD}"
            )
        if not self.is_known:
            raise ValueError(
                f"{self._path} has the model_type {kind!r:.40}, and shapes are known only for "
                f"{', '.join(_FAMILIES)}. {_INSTEAD}"
            )
        return _FAMILIES[kind]

    def _size(self, key: str, default: int | None = None, most: int = _LONGEST) -> int:
        value: Any = default if self.values.get(key) is None else self.values[key]
        if not (is_count(value, 1) and value <= most):
            raise self._wrong(key, f"a whole number from 1 to {most:,}")
        return value

    def _flag(self, key: str) -> bool:
        if self.values.get(key) not in (True, False, None):
            raise self._wrong(key, "true or false")
        return bool(self.values.get(key))

    def _dtype(self) -> DType:
        key = "dtype" if self.values.get("dtype") else "torch_dtype"
        name = str(self.values.get(key) or "bfloat16")
        if name not in ("bfloat16", "float16", "float32"):
            raise self._wrong(key, "bfloat16, float16 or float32, or pass --dtype")
        return jnp.dtype(name)

    def _wrong(self, key: str, wanted: str) -> ValueError:
        found = f"{key}: {json.dumps(self.values[key]):.40}" if key in self.values else f"no {key}"
        return ValueError(f"{self._path} has {found}. Set it to {wanted}.")
