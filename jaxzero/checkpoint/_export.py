"""A checkpoint's weights as one safetensors file."""

import os
import tempfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxzero.checkpoint import _draft, _folder, _manifest, _storage
from jaxzero.checkpoint._optional import optional


def export(
    directory: _folder.Directory, out: Path, step: int | None, dtype: Any
) -> tuple[int, int]:
    """Writes the masters under their dotted paths, and returns the step and their number.

    Floating-point weights are cast to `dtype`, if there is one. `out` appears whole or not at all.
    """
    safetensors = optional("safetensors.numpy")
    folder = _folder.find(directory, step)
    manifest, tensors = _manifest.read(folder), {}
    entries = manifest.arrays["masters"]
    arrays = _storage.read(folder, manifest, {("masters", name): None for name in entries})
    for stored, entry in entries.items():
        name, x = ".".join(entry.path) or "params", arrays.pop(("masters", stored))
        if name in tensors:
            raise ValueError(f"Two weights would both be named {name!r}. Rename one in the model.")
        if dtype is not None and jnp.issubdtype(x.dtype, jnp.floating):
            with np.errstate(over="ignore"):
                x, wide = x.astype(dtype), x
            if np.any(np.isinf(x) & np.isfinite(wide)):
                raise ValueError(
                    f"{name!r} has values too large for {dtype}. Export it as bfloat16."
                )
        tensors[name] = np.asarray(x, order="C")  # safetensors silently misreads a strided view.

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".jaxzero-") as scratch:
        draft = Path(scratch, "weights")
        draft.touch()
        mode = draft.stat().st_mode  # safetensors makes a file that only its owner can read.
        try:
            safetensors.save_file(
                tensors, draft, metadata={"format": "pt", "step": str(manifest.step)}
            )
        except optional("safetensors").SafetensorError as error:
            raise OSError(f"Could not write {out}: {error}") from error
        draft.chmod(mode)
        _draft.sync(draft)
        os.replace(draft, out)
    _draft.sync(out.parent)
    return manifest.step, len(tensors)
