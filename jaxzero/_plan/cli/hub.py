"""Reads a model's shapes from the Hugging Face Hub. Only its config and headers are fetched."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxzero._plan.cli import config
from jaxzero.checkpoint._optional import optional
from jaxzero.checkpoint._safetensors import _headers


def is_name(text: str) -> bool:
    """Whether `text` looks like "gpt2" or "01-ai/Yi-6B", and not like a mistyped path."""
    is_file = text.lower().endswith((".json", ".safetensors", ".bin"))
    is_valid = re.fullmatch(r"(\w[\w.-]*/\w|[a-z])[\w.-]*", text, re.ASCII | re.IGNORECASE)
    return bool(is_valid) and not is_file and len(text) < 200


def config_of(name: str) -> Path | None:
    with _asking(name) as hub:
        try:
            return Path(hub.HfApi().hf_hub_download(name, config.NAME))
        except hub.errors.RemoteEntryNotFoundError:
            return None


def is_offline(name: str) -> bool:
    with _asking(name) as hub:
        return bool(hub.constants.HF_HUB_OFFLINE)


def tensors_of(name: str) -> _headers.Shapes:
    """The shapes of the model's safetensors. The result is empty if it has none."""
    with _asking(name) as hub:
        try:
            files = hub.HfApi().get_safetensors_metadata(name).files_metadata.values()
        except hub.errors.NotASafetensorsRepoError:
            return {}
    shapes = {}
    for tensor, x in (pair for file in files for pair in file.tensors.items()):
        try:
            shapes[tensor] = _headers.like(x.dtype, *x.shape)
        except KeyError:
            raise _headers.unknown_dtype(name, tensor, x.dtype) from None
    return shapes


@contextlib.contextmanager
def _asking(name: str) -> Iterator[Any]:
    hub = optional("huggingface_hub", "hub")
    try:
        yield hub
    except Exception as error:  # The Hub's client raises many kinds.
        raise ValueError(
            f"{name!r} is not a file or a folder, and the Hub did not give it: {error} "
            "Check the name. For a gated model, accept its terms and run `hf auth login`."
        ) from error
