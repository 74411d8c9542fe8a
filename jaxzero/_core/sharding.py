"""How one array is divided among N devices. Arithmetic on shapes only."""

import dataclasses
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True, slots=True)
class Split:
    """An array of true `shape`, padded along `axis` and cut there into `n` equal shares.

    With `axis=None` every device holds the whole array.
    """

    shape: Shape
    axis: int | None
    n: int

    @property
    def rows(self) -> int:
        """The length of one share along the split axis."""
        assert self.axis is not None
        return -(-self.shape[self.axis] // self.n)

    @property
    def share_shape(self) -> Shape:
        return self.shape if self.axis is None else replace_at(self.shape, self.axis, self.rows)

    @property
    def padded_shape(self) -> Shape:
        """The shape of all the shares side by side."""
        if self.axis is None:
            return self.shape
        return replace_at(self.shape, self.axis, self.rows * self.n)

    @property
    def is_padded(self) -> bool:
        return self.axis is not None and self.shape[self.axis] % self.n != 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def share_size(self) -> int:
        return math.prod(self.share_shape)

    @property
    def padded_size(self) -> int:
        return math.prod(self.padded_shape)


def replace_at(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def best_split(shape: Shape, n: int, first_axis: int = 0) -> Split:
    """Splits the first axis that `n` divides, or failing that the one that wastes least.

    Padding makes the chosen axis the first that `n` divides, so the choice can be read back from
    a padded shape.
    """
    axes = range(first_axis, len(shape))
    if not axes or 0 in shape:
        return Split(shape, None, n)
    even = next((axis for axis in axes if shape[axis] % n == 0), None)
    if even is not None:
        return Split(shape, even, n)
    return Split(shape, min(axes, key=lambda axis: Fraction(-shape[axis] % n, shape[axis])), n)


class Splitter:
    """Chooses splits so that arrays shaped like a parameter are split like it."""

    def __init__(self, n: int, like: Iterable[Split] = ()) -> None:
        self.n = n
        self._chosen = {split.shape: split for split in like}

    def __call__(self, shape: Shape, dtype: Any) -> Split:
        # A random key is only ever used whole, whether it is typed or a few raw words.
        if is_key(dtype) or (dtype == jnp.uint32 and math.prod(shape) <= 4):
            return Split(shape, None, self.n)
        if shape not in self._chosen:
            self._chosen[shape] = best_split(shape, self.n)
        return self._chosen[shape]


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
