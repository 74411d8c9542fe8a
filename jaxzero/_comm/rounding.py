"""Rounds gradients to 8 or 4 bits for the link between nodes.

Each leaf is cut into *blocks* of 128 elements. A block is sent as its largest magnitude, in
bfloat16, and as one small integer for each element:

    elements    0.5    -1.0    0.26    0
    int8        63|64  -127    33|34   0       times 1.0 / 127

An element between two integers goes to either, with the odds that make its mean right. The noise is
a hash of the block's own bits, so there is no state, and a run that is resumed repeats it. A block
of zeros stays zero. A block with an inf or a NaN has that as its scale, and arrives not finite.

With 4 bits, one large element would leave no precision for the others. So `"int4"` rounds in the
basis of a Hadamard matrix, which spreads each element over 32. Sums are taken in that basis too.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxzero._sharding.types import DType

BLOCK = 128
_SIGNS = [[(-1) ** (i & j).bit_count() for i in range(32)] for j in range(32)]
_HADAMARD = np.divide(_SIGNS, 32**0.5, dtype=np.float32)
_NAN_BITS = 0x7FC00000


class Code(NamedTuple):
    """A way to send blocks, with `bits` for each element."""

    bits: int

    @property
    def bytes_per_element(self) -> float:
        return self.bits / 8 + 2 / BLOCK

    @property
    def _top(self) -> int:
        return 2 ** (self.bits - 1) - 1

    def rotated(self, blocks: jax.Array) -> jax.Array:
        """Changes to the basis in which `blocks` are rounded. A second call changes back."""
        if self.bits == 8:
            return blocks
        rows = blocks.astype(jnp.float32).reshape(-1, len(_HADAMARD))
        return jnp.dot(rows, _HADAMARD, precision="highest").reshape(blocks.shape)

    def encode(self, blocks: jax.Array, sender: Any = 0, is_rotated: bool = False) -> jax.Array:
        """Turns floats of shape (rows, blocks, 128) into bytes of shape (rows, length).

        Equal blocks of different `sender`s get different noise, so that their errors cancel.
        """
        x = blocks.astype(jnp.float32)
        # The last bits of a rotation vary with the size of the bucket, so they are not hashed.
        noise = _noise(lax.bitcast_convert_type(x, jnp.uint32), sender)
        x = x if is_rotated else self.rotated(x)
        bits = lax.bitcast_convert_type(x, jnp.uint32)
        # Magnitudes are ordered as their bits are, and a maximum of integers never drops a NaN.
        largest = jnp.minimum((bits & 0x7FFFFFFF).max(-1), _NAN_BITS)
        scale = ((largest + 0xFFFF) >> 16).astype(jnp.uint16)  # Rounded up to bfloat16.
        divisor = _widened(scale)[..., None]
        exact = jnp.where(divisor > 0, x / divisor, 0) * self._top
        below = jnp.floor(exact)
        rounded = below + (noise < exact - below)
        codes = (jnp.clip(rounded, -self._top, self._top) + self._top).astype(jnp.uint8)
        if self.bits == 4:
            codes = codes[..., : BLOCK // 2] | codes[..., BLOCK // 2 :] << 4
        parts = codes, lax.bitcast_convert_type(scale, jnp.uint8)
        return jnp.concatenate([part.reshape(len(x), -1) for part in parts], axis=1)

    def decode(self, sent: jax.Array) -> jax.Array:
        """Undoes `encode`, up to its rounding. The result is still rotated."""
        rows, width = len(sent), BLOCK * self.bits // 8
        count = sent.shape[1] // (width + 2)
        codes = sent[:, : count * width].reshape(rows, count, width)
        scale = lax.bitcast_convert_type(sent[:, count * width :].reshape(rows, count, 2), "uint16")
        if self.bits == 4:
            codes = jnp.concatenate([codes & 15, codes >> 4], axis=-1)
        return (codes.astype(jnp.float32) - self._top) / self._top * _widened(scale)[..., None]

    def total(self, sent: jax.Array, dtype: DType) -> jax.Array:
        """Decodes the rows of `sent`, and adds them up in `dtype` into a single row."""
        terms = self.decode(sent).astype(dtype)
        # On a CPU, a few additions are several times as fast as a reduction over the rows.
        if len(sent) > 8:
            return terms.sum(0, keepdims=True)
        return functools.reduce(jnp.add, jnp.split(terms, len(sent)))


CODES = {"int8": Code(8), "int4": Code(4)}


def padded_size(size: int, leaves: int) -> int:
    """The elements of the blocks for `size` elements, which belong to `leaves` equal leaves."""
    return leaves * -(-size // (leaves * BLOCK)) * BLOCK


def in_blocks(columns: Sequence[jax.Array], leaves: Sequence[int]) -> jax.Array:
    """Joins matrices into an array of shape (rows, blocks, 128). No block spans two leaves."""
    by_leaf = [x.reshape(len(x), n, x.shape[1] // n) for x, n in zip(columns, leaves, strict=True)]
    padded = (jnp.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % BLOCK)]) for x in by_leaf)
    return jnp.concatenate([x.reshape(len(x), x[0].size // BLOCK, BLOCK) for x in padded], axis=1)


def without_padding(part: jax.Array, size: int, leaves: int) -> jax.Array:
    """Returns the `size` elements of one matrix's `part` of a row of blocks."""
    return part.reshape(leaves, part.size // leaves)[:, : size // leaves]


def _widened(scale: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(scale.astype(jnp.uint32) << 16, jnp.float32)


def _noise(bits: jax.Array, sender: Any) -> jax.Array:
    """Numbers in [0, 1), each a hash of an element, its position, its block and the `sender`."""
    seed = bits.sum(-1, jnp.uint32, keepdims=True) ^ jnp.uint32(sender) * np.uint32(0x632BE5AB)
    words = (bits ^ _mixed(seed)) + np.arange(BLOCK, dtype=np.uint32) * np.uint32(0x9E3779B9)
    return (_mixed(words) >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def _mixed(words: jax.Array) -> jax.Array:
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):  # These are MurmurHash3's constants.
        words = (words ^ (words >> 16)) * np.uint32(multiplier)
    return words ^ (words >> 16)
