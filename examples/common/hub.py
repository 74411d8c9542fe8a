"""Model folders as Hugging Face lays them out: weights, a config and a tokenizer."""

import json
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

# On import, `transformers` would warn that it has no PyTorch, which the examples do not need.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")

# The files of a model's folder other than its weights.
SIDE_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "vocab.json",
    "merges.txt",
]
ADAPTER_CONFIG = "adapter_config.json"


def fetch(name: str, *needed: str) -> Path:
    """Returns the local folder of that name, or else downloads that model from the Hub."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        try:
            folder = Path(
                snapshot_download(name, allow_patterns=["model*.safetensors*", *SIDE_FILES])
            )
        except Exception as error:  # The Hub's client raises many kinds.
            sys.exit(f"{name} is not a folder, and could not be downloaded: {error}")
    for file in ("config.json", "tokenizer.json", *needed):
        if not (folder / file).is_file():
            sys.exit(f"{name} has no {file}. Name a model that has.")
    return folder


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        sys.exit(f"{path} is not valid JSON: {error}. Mend it, or download it again.")


def require(config: dict[str, Any], implemented: dict[str, Any]) -> None:
    """Refuses a model that would be computed wrongly. A setting left out has the right value."""
    for setting, value in implemented.items():
        require_one_of(setting, config.get(setting, value), [value])


def require_one_of(setting: str, value: Any, implemented: list[Any]) -> None:
    if value not in implemented:
        sys.exit(
            f"The model has {setting}={value!r}, and only {' or '.join(map(repr, implemented))} is "
            "implemented. Choose another model."
        )


def _contents(folder: Path, patterns: list[str]) -> dict[str, bytes]:
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _as_json(value: dict[str, Any]) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def _for_export(
    source: Path,
    dtype: str,
    tied: bool = True,
    ends: Collection[int] = (),
    adapter: dict[str, Any] | None = None,
) -> dict[str, bytes]:
    """The config must describe the exported weights: `transformers` loads them in its dtype.

    Generation must also stop at the tokens in `ends`. An `adapter` has only that config of its own.
    """
    if adapter:
        return {ADAPTER_CONFIG: _as_json(adapter)}
    config = read_json(source / "config.json") | {"dtype": dtype, "torch_dtype": dtype}
    if config.get("tie_word_embeddings") and not tied:
        config["tie_word_embeddings"] = False
    files = _contents(source, SIDE_FILES) | {"config.json": _as_json(config)}
    generation = {name: x for name, x in config.items() if name.endswith("_token_id")}
    if (name := "generation_config.json") in files:
        generation = read_json(source / name)
    stops = [] if (eos := generation.get("eos_token_id")) is None else np.ravel(eos).tolist()
    if missing := sorted({*ends} - {*stops}):
        files[name] = _as_json(generation | {"eos_token_id": stops + missing})
    return files


def require_replaceable(source: Path, out: Path, **how: Any) -> None:
    """Refuses an `out` that holds other side files than `copy_side_files` would have put there."""
    if out.resolve() == source.resolve():
        sys.exit("--out is the model's own folder, whose weights would be lost. Choose another.")
    ours = [_for_export(source, "bfloat16", **how), _for_export(source, "float32", **how)]
    ours += [] if how.get("adapter") else [_contents(source, ["generation_config.json"])]
    # Beside a merged model, `transformers` would apply an adapter a second time.
    for name, content in _contents(out, [*SIDE_FILES, ADAPTER_CONFIG]).items():
        if all(content != files.get(name) for files in ours):
            sys.exit(
                f"{out / name} is another model's, or was edited. Remove it, or give another --out."
            )


def copy_side_files(source: Path, out: Path, dtype: str, **how: Any) -> None:
    """Copies the config and the tokenizer's files into a folder of exported weights."""
    require_replaceable(source, out, **how)
    for name, content in _for_export(source, dtype, **how).items():
        (path := out / name).parent.mkdir(exist_ok=True)
        draft = path.with_name(f".{path.name}.draft")  # A kill must not leave half the real file.
        draft.write_bytes(content)
        draft.replace(path)
