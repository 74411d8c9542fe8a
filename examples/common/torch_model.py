"""A `transformers` model as a JAX function of a dict of weights, by way of torchax."""

import collections
import copy
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import torchax
from safetensors import safe_open
from torchax.ops.mappings import t2j_dtype
from transformers import AutoConfig
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

Arrays = dict[str, jax.Array]


class TorchModel:
    """The model in `folder`, with no weights in memory. `kind` is an `AutoModelFor...` class.

    Attributes:
        shapes: The weights, by their names in PyTorch. A tied weight is there once.
        is_trained: Whether each is a parameter that PyTorch would train, and no buffer.
    """

    def __init__(self, folder: Path, kind: Any, dtype: str = "float32") -> None:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        # The other implementations read the values of masks and routes, which a trace lacks.
        how = {"attn_implementation": "eager", "experts_implementation": "batched_mm"}
        with torch.device("meta"):
            self.module = kind.from_config(config, dtype=dtype, **how)
        self.folder, self._env = folder, torchax.default_env()

        stored, first = self.module.state_dict(keep_vars=True), dict[int, str]()
        self._kept_as = {name: first.setdefault(id(x), name) for name, x in stored.items()}
        self.is_trained = {name: stored[name].requires_grad for name in first.values()}
        self.shapes = {
            name: jax.ShapeDtypeStruct(stored[name].shape, t2j_dtype(stored[name].dtype))
            for name in first.values()
        }
        # Buffers that no file holds, such as rotary frequencies, have to be computed.
        for name, x in [*self.module.named_non_persistent_buffers()]:
            owner, _, leaf = name.rpartition(".")
            setattr(self.module.get_submodule(owner), leaf, torch.zeros_like(x, device="cpu"))
        self.module.initialize_weights()
        constants = self._env.t2j_copy(dict(self.module.named_non_persistent_buffers()))
        self._constants = jax.device_get(constants)

    def loss(self, weights: Arrays, batch: Arrays, key: jax.Array | None = None) -> jax.Array:
        """The model's own loss. `batch` has its keyword arguments. With no `key`, it evaluates."""
        self.module.train(key is not None)
        arrays = jax.tree.map(jax.numpy.asarray, (weights | self._constants, batch))
        tensors, inputs = self._env.j2t_iso(arrays)
        with self._env, self._env.override_property(prng=key):
            return torch.func.functional_call(self.module, tensors, kwargs=inputs).loss.jax()

    def from_tensors(self, tensors: Arrays) -> Arrays:
        """Renames and fuses a file's tensors by the rules of `from_pretrained`."""
        rules = get_model_conversion_mapping(self.module)
        renamings = [x for x in rules if isinstance(x, loading.WeightRenaming)]
        fusions = [x for x in rules if isinstance(x, loading.WeightConverter)]
        by_pattern = {pattern: x for x in fusions for pattern in x.source_patterns}
        known = self.module.base_model_prefix, self._kept_as
        fused, copies = dict[str, Any](), collections.defaultdict[str, list[str]](list)
        for source in sorted(tensors, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(source, renamings, fusions, *known)
            if name not in self._kept_as and source in self._kept_as:
                name, pattern = source, None
            if name not in self._kept_as:
                print(f"{type(self.module).__name__} does not use {source}.", file=sys.stderr)
                tensors.pop(source)
            elif pattern is None:
                copies[self._kept_as[name]].append(source)
            else:
                rule = fused.setdefault(name, copy.deepcopy(by_pattern[pattern]))
                rule.add_tensor(name, source, pattern, self._env.j2t_iso(tensors[source]))
        weights = {}
        for name, sources in copies.items():
            self._require_equal(sources)
            weights[name], *_ = [tensors.pop(source) for source in sources]
        with self._env:
            for name, rule in fused.items():
                made = rule.convert(name, model=self.module, config=self.module.config)
                weights |= {k: (x[0] if isinstance(x, list) else x).jax() for k, x in made.items()}
        return weights

    def _require_equal(self, tied: list[str]) -> None:
        """`from_pretrained` would untie weights that differ in the files."""
        files = (safe_open(x, "numpy") for x in self.folder.glob("model*.safetensors") if tied[1:])
        copies = [file.get_tensor(name) for file in files for name in {*tied} & {*file.keys()}]
        if not all(np.array_equal(x, copies[0]) for x in copies):
            raise ValueError(
                f"{' and '.join(tied)} are tied, and differ in {self.folder}. Set "
                "tie_word_embeddings to false in a copy of its config.json."
            )
