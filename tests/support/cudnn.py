"""Runs cuDNN's attention on CPU: JAX's own primitives and checks, around kernels in plain JAX."""

import functools

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

SHAPES = []  # Of the queries and the keys that each kernel is given.


def _attention(q, k, v, bias, lengths, *, scale, variadic_args, mask_type, layout, **_):
    is_heads_first = layout == cudnn.AttentionLayout.BNTH.value
    q, k, v = (jnp.float32(x.swapaxes(1, 2) if is_heads_first else x) for x in (q, k, v))
    out, sums = jax.nn.dot_product_attention(
        *(q, k, v, jnp.float32(bias) if variadic_args[0] else None),
        scale=scale,
        is_causal="CAUSAL" in mask_type.name,
        key_value_seq_lengths=lengths if lengths.size else None,
        return_residual=True,
    )
    return out.swapaxes(1, 2) if is_heads_first else out, sums.swapaxes(1, 2)


def _forward(q, k, v, bias, _, lengths, *unused, is_training, **params):
    SHAPES.append((q.shape, k.shape))
    out, sums = _attention(q, k, v, bias, lengths, **params)
    return [out.astype(q.dtype), sums][: 1 + is_training]


def _backward(q, k, v, bias, _, lengths, *rest, **params):
    """Like the real one, it goes wrong unless the saved log-sum-exp belongs to these heads."""
    SHAPES.append((q.shape, k.shape))
    attend = functools.partial(_attention, lengths=lengths, **params)
    _, pull_back, sums = jax.vjp(attend, q, k, v, bias, has_aux=True)
    scale = jnp.exp(sums - rest[-3])[..., None]
    scale = scale if params["layout"] == cudnn.AttentionLayout.BNTH.value else scale.swapaxes(1, 2)
    return pull_back(rest[-1] * scale)[: 3 + params["variadic_args"][1]]


def install(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91200)
    for check in ("check_is_flash_attention", "check_layout"):  # They ask for a GPU, and for bf16.
        monkeypatch.setattr(cudnn, check, lambda *args, **kwargs: None)
    monkeypatch.setattr(cudnn, "get_large_negative_number", lambda dtype: jnp.asarray(-1e9, dtype))
    kernels = {
        cudnn._dot_product_attention_fwd_p: _forward,
        cudnn._dot_product_attention_bwd_p: _backward,
    }
    for primitive, kernel in kernels.items():
        mlir.register_lowering(primitive, mlir.lower_fun(kernel), platform="cpu")
    SHAPES.clear()
