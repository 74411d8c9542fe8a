"""Describes how an array is held so that every device has an equal, consecutive part of it.

A dimension is padded if its devices do not divide it. One that merges several is also reordered,
so that each device's elements are neighbours. On two devices, which split the tokens:

    the model's array                     as it is held
    3 tokens            a0 a1 a2          a0 a1 | a2 ..
    2 x 4, flattened    a0 ... a3 b0 ...  a0 a1 b0 b1 | a2 a3 b2 b3

Padding may hold any numbers, NaN included.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import jax
from jax import lax

from jaxzero._sharding.sharding import Sharding, Splits
from jaxzero._sharding.types import Shape


class Layout(NamedTuple):
    """One dimension. It merges others of these `lengths`, and its `splits` index those."""

    lengths: Shape
    splits: Splits = ()

    @property
    def padded(self) -> Shape:
        return Sharding(self.lengths, self.splits).padded_shape

    @property
    def length(self) -> int:
        return math.prod(self.padded)

    @property
    def is_padded(self) -> bool:
        return self.padded != self.lengths

    @property
    def is_plain(self) -> bool:
        """Whether the dimension is held just as the model has it."""
        return len(self.lengths) == 1 and not self.is_padded

    def _box(self) -> tuple[list[int], list[int]]:
        """The padded dimensions cut into devices and shards, and the order to hold those in."""
        box, shards, places = list[int](), list[int](), {}
        for dim, length in enumerate(Sharding(self.lengths, self.splits).shard_shape):
            for split in (split for split in reversed(self.splits) if split.dim == dim):
                places[split] = len(box)
                box.append(split.n)
            shards.append(len(box))
            box.append(length)
        return box, [*map(places.__getitem__, reversed(self.splits)), *shards]

    def merge(self, x: jax.Array, dim: int) -> jax.Array:
        """Makes this dimension at `dim`, from the padded dimensions that start there."""
        box, order = self._box()
        return _reordered(x, range(dim, dim + len(self.lengths)), box, order, (self.length,))

    def unmerge(self, x: jax.Array, dim: int) -> jax.Array:
        box, order = self._box()
        back = [order.index(i) for i in range(len(order))]
        return _reordered(x, range(dim, dim + 1), [box[i] for i in order], back, self.padded)


class Form(tuple[Layout, ...]):
    """The layout of each dimension of an array."""

    @property
    def shape(self) -> Shape:
        return tuple(x.length for x in self)

    @property
    def is_plain(self) -> bool:
        return all(x.is_plain for x in self)

    @property
    def splits(self) -> Splits:
        """How the held array is split. There is no guess for axes that two dimensions could use."""
        splits = [split.at(dim) for dim, x in enumerate(self) for split in x.splits]
        axes = [split.axes for split in splits]
        return tuple(sorted(split for split in splits if axes.count(split.axes) == 1))

    def only(self, dims: Collection[int]) -> "Form":
        """The form in which all other dimensions are as the model has them."""
        return Form(
            x if dim in dims or x.is_plain else Layout((math.prod(x.lengths),))
            for dim, x in enumerate(self)
        )


def moved(x: jax.Array, old: Form, new: Form) -> jax.Array:
    """Takes `x` from one form to another. If the model's shapes differ, it is reshaped too."""
    for dim in reversed(range(len(old))):
        x = old[dim].unmerge(x, dim) if len(old[dim].lengths) > 1 else x
    before, after = _unmerged(old), _unmerged(new)
    if [pair for pair in before if pair != (1, 1)] != [pair for pair in after if pair != (1, 1)]:
        x = lax.slice(x, [0] * x.ndim, [n for n, _ in before])
        ends = [(0, padded - n, 0) for n, padded in after]
        x = lax.pad(x.reshape([n for n, _ in after]), lax.full((), 0, x.dtype), ends)
    x = x.reshape([padded for _, padded in after])
    for dim, layout in enumerate(new):
        x = layout.merge(x, dim) if len(layout.lengths) > 1 else x
    return x


def _unmerged(form: Form) -> list[tuple[int, int]]:
    """The true and the padded length of every dimension that `form` has merged, or has not."""
    return [pair for x in form for pair in zip(x.lengths, x.padded, strict=True)]


def _reordered(
    x: jax.Array, dims: range, box: list[int], order: list[int], lengths: Shape
) -> jax.Array:
    """Reads the `dims` of `x` as a `box`, puts that in `order`, and reshapes it to `lengths`."""
    start, before, after = dims.start, x.shape[: dims.start], x.shape[dims.stop :]
    x = x.reshape(*before, *box, *after)
    x = x.transpose(*range(start), *(start + i for i in order), *range(start + len(box), x.ndim))
    return x.reshape(*before, *lengths, *after)
