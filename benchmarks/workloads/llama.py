"""Llama 3's shapes and loss, in plain JAX, with two optimizers for it.

The model knows nothing of jaxzero. The weights are bf16, the layers have a remat each and are
scanned or in a list, and the optimizer is clipped AdamW, or Muon for the scanned matrices.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

Optimizer = optax.GradientTransformation


def _stacks_only(params: Any) -> Any:
    numbers = optax.contrib.MuonDimensionNumbers(1, 2)
    return jax.tree.map(lambda x: numbers if x.ndim == 3 else None, params)


OPTIMIZERS = {
    "adamw": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3)),
    "muon": optax.contrib.muon(1e-2, muon_weight_dimension_numbers=_stacks_only),
}

TOKENS, HEAD_WIDTH = 2048, 128

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclasses.dataclass(frozen=True)
class Llama:
    layers: int = 32
    width: int = 4096
    hidden: int = 14336
    kv_width: int = 1024
    vocabulary: int = 128256
    scanned: bool = True

    def shapes(self) -> dict[str, Any]:
        width, hidden = self.width, self.hidden
        layer = {
            **dict.fromkeys(["norm1", "norm2"], (width,)),
            **dict.fromkeys(["q", "o"], (width, width)),
            **dict.fromkeys(["k", "v"], (width, self.kv_width)),
            **dict.fromkeys(["gate", "up"], (width, hidden)),
            "down": (hidden, width),
        }
        outer = {
            "embed": (self.vocabulary, width),
            "head": (width, self.vocabulary),
            "norm": (width,),
        }
        stacked = {name: (self.layers, *shape) for name, shape in layer.items()}
        layers = _bf16(stacked) if self.scanned else [_bf16(layer)] * self.layers
        return {**_bf16(outer), "layers": layers}


def _bf16(shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    return {name: jax.ShapeDtypeStruct(shape, jnp.bfloat16) for name, shape in shapes.items()}


def data_axes(mesh: Mesh) -> tuple[str, ...]:
    """The axes that split the batch: "data", and before it "nodes" if the mesh has replicas."""
    return tuple(axis for axis in mesh.axis_names if axis != "model")


def specs(shapes: Any, data: str | None, model: str | None) -> dict[str, Any]:
    """Megatron's tensor parallelism over `model`, and each matrix's other dimension over `data`."""
    layers: Any = {
        **dict.fromkeys(["norm1", "norm2"], P()),
        **dict.fromkeys(["q", "k", "v", "gate", "up"], P(None, data, model)),
        **dict.fromkeys(["o", "down"], P(None, model, data)),
    }
    if isinstance(shapes["layers"], list):
        layers = [{name: P(*spec[1:]) for name, spec in layers.items()}] * len(shapes["layers"])
    return {"embed": P(model, data), "head": P(data, model), "norm": P(), "layers": layers}


def normalized(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    inverse_rms = lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-5)
    return (wide * inverse_rms).astype(x.dtype) * scale


def attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def layer(p: Any, x: jax.Array, attend: Callable[..., jax.Array]) -> jax.Array:
    y = normalized(x, p["norm1"])
    heads = [(y @ p[name]).reshape(*x.shape[:2], -1, HEAD_WIDTH) for name in ("q", "k", "v")]
    x = x + attend(*heads).reshape(x.shape) @ p["o"]
    y = normalized(x, p["norm2"])
    return x + (jax.nn.silu(y @ p["gate"]) * (y @ p["up"])) @ p["down"]


def loss(
    params: Any,
    rows: jax.Array,
    wrap: Wrap = jax.checkpoint,
    attend: Callable[..., jax.Array] = attention,
) -> jax.Array:
    """The next token's cross entropy. `wrap` goes around the embedding, each layer and the head."""

    def head(p: Any, x: jax.Array) -> jax.Array:
        logits = (normalized(x, p["norm"]) @ p["head"]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    apply = wrap(functools.partial(layer, attend=attend))
    x = wrap(lambda table, tokens: table[tokens])(params["embed"], rows[:, :-1])
    if isinstance(params["layers"], list):
        for p in params["layers"]:
            x = apply(p, x)
    else:
        x, _ = lax.scan(lambda x, p: (apply(p, x), None), x, params["layers"])
    return wrap(head)({name: params[name] for name in ("norm", "head")}, x)
