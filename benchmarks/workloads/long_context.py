"""Llama for long sequences, twice: with no thought for memory, and rewritten by hand to fit.

Both compute `llama.loss`. Attention is either the textbook's or a kernel.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from benchmarks.workloads import llama

KERNEL = "cu_threefry2x32_ffi"
Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

_policies = jax.checkpoint_policies
# What a rewritten layer keeps for its backward pass, besides its input.
KEEP = {
    "nothing": None,
    "attention": _policies.save_only_these_names("attention"),
    "matmuls": _policies.save_only_these_names("attention", "matmul"),
    "input on the host": _policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["input"],
        offload_src="device",
        offload_dst="pinned_host",
    ),
}


def kernel(mesh: Mesh, by_heads: bool = False) -> Attend:
    """Returns a stand-in for flash attention. It compiles for a GPU, but must not be run.

    cuDNN's own cannot be compiled without a driver, so this borrows the name of another handler.
    Each device takes some of the rows, or for a split sequence some of the heads.
    """
    spec = P(*[None] * 2 * by_heads, llama.data_axes(mesh))

    def call(results: Callable[..., Any], *operands: jax.Array) -> Any:
        def on_device(*own: jax.Array) -> Any:
            return jax.ffi.ffi_call(KERNEL, results(*own))(*own)

        specs = dict.fromkeys(["in_specs", "out_specs"], spec)
        return jax.shard_map(on_device, mesh=mesh, check_vma=False, **specs)(*operands)

    def with_residuals(*qkv: jax.Array) -> tuple[jax.Array, Any]:
        made = call(lambda q, k, v: (q, jax.ShapeDtypeStruct(q.shape[:-1], jnp.float32)), *qkv)
        mixed, normalizers = (checkpoint_name(x, "attention") for x in made)
        return mixed, (*qkv, mixed, normalizers)

    attend = jax.custom_vjp(lambda q, k, v: with_residuals(q, k, v)[0])
    attend.defvjp(with_residuals, lambda kept, g: call(lambda *x: x[:3], *kept, g))
    return attend


def textbook(params: Any, rows: jax.Array, attend: Attend = llama.attention) -> jax.Array:
    return llama.loss(params, rows, lambda fn: fn, attend)


def _by_tiles(fn: Callable[..., jax.Array], length: int, *arrays: jax.Array) -> jax.Array:
    """Applies `fn` to `length` tokens at a time. The backward pass computes each tile again."""
    length = min(length, arrays[0].shape[1])
    stacks = [jnp.moveaxis(x.reshape(len(x), -1, length, *x.shape[2:]), 1, 0) for x in arrays]
    results = jnp.moveaxis(lax.map(lambda tile: jax.checkpoint(fn)(*tile), stacks), 0, 1)
    return lax.collapse(results, 1, 3)


def rewritten(
    params: Any,
    rows: jax.Array,
    keep: str = "nothing",
    attend: Attend | None = None,
    pin: Callable[[jax.Array], jax.Array] = lambda x: x,
    head_tile: int = 1024,
    scores: int = 2**23,
) -> jax.Array:
    """Computes `llama.loss` with the tiling and remat that an expert would write by hand.

    It tiles the head, attention unless `attend` is given, and from 65,536 tokens the MLP. `pin`
    keeps an activation split by rows. `scores` is the size of an attention tile for each head.
    """
    positions = jnp.arange(rows.shape[1] - 1)[None]

    def tiled_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        def some_queries(q: jax.Array, at: jax.Array) -> jax.Array:
            is_visible = (at[..., None] >= positions)[:, None]
            return jax.nn.dot_product_attention(pin(q), k, v, mask=is_visible)

        mixed = _by_tiles(some_queries, scores // positions.size, q, positions)
        return checkpoint_name(mixed, "attention")

    def mlp(p: Any, x: jax.Array) -> jax.Array:
        y = llama.normalized(pin(x), p["norm2"])
        gate, up = (checkpoint_name(y @ p[name], "matmul") for name in ("gate", "up"))
        return x + (jax.nn.silu(gate) * up) @ p["down"]

    def layer(x: jax.Array, p: Any) -> tuple[jax.Array, None]:
        x = pin(checkpoint_name(x, "input"))
        y, heads = llama.normalized(x, p["norm1"]), (*x.shape[:2], -1, llama.HEAD_WIDTH)
        qkv = (checkpoint_name(y @ p[name], "matmul").reshape(heads) for name in "qkv")
        mixed = (attend or tiled_attention)(*qkv).reshape(x.shape)
        x = checkpoint_name(x + mixed @ p["o"], "matmul")
        is_long = positions.size >= 65536
        return pin(_by_tiles(functools.partial(mlp, p), 8192, x) if is_long else mlp(p, x)), None

    def losses(x: jax.Array, labels: jax.Array) -> jax.Array:
        logits = llama.normalized(pin(x), params["norm"]) @ params["head"]
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)

    x = pin(params["embed"][rows[:, :-1]])
    x, _ = lax.scan(jax.checkpoint(layer, policy=KEEP[keep]), x, params["layers"])
    return _by_tiles(losses, head_tile, x, rows[:, 1:]).mean()
