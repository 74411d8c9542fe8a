"""Describes how one array is divided among the devices of a mesh, by arithmetic on shapes.

An array is split in two steps. First come the model's own splits, from `param_specs`, which are
always even and leave each device with a *block*. Then ZeRO splits one dimension of that block over
the data axes that are still unused, padding it if need be, which leaves a *shard*.

On a mesh of 2 (data) x 4 (model):

    shape     the model's spec    block     shard     spec of the global array
    (6, 8)    P(None, "model")    (6, 2)    (3, 2)    P("data", "model")
    (8, 6)    P("model")          (2, 6)    (2, 3)    P("model", "data")
    (5,)      P()                 (5,)      (3,)      P("data"), padded to 6
    (8,)      P("model")          (2,)      (1,)      P(("data", "model")), interleaved

In the last row both steps split one dimension. The global array then lists the shards by data index
first, which is not the order of the true array's elements. In exchange, a `shard_map` over the data
axes and a second one inside it over the model axes hand each device its own shard.
"""

import dataclasses
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, NamedTuple

from jax.sharding import PartitionSpec as P

from jaxzero._sharding.types import Axes, Shape

MOST_LAYERS = 128  # A dimension that is longer than this is assumed not to count layers.


class Split(NamedTuple):
    """Dimension `dim` is cut into `n` parts, one for each device along the mesh `axes`.

    Splits sort in the order in which they are applied, so ZeRO's comes last.

    Attributes:
        by_zero: Whether this is ZeRO's split, and not one of the model's own.
        unsummed: The replica axes along which a gradient has yet to be summed. Each replica then
            has shards of its own, and the global array lists them one after another along `dim`.
        outer, inner: If either is more than 1, only some of the devices along `axes` share the
            array. The devices are read as a box of shape `(outer, n, inner)`, and the array is
            split along its middle. `Sharding.by_node` makes such splits.
    """

    by_zero: bool
    axes: Axes
    n: int
    dim: int
    unsummed: Axes = ()
    outer: int = 1
    inner: int = 1

    def at(self, dim: int) -> "Split":
        return Split(self.by_zero, self.axes, self.n, dim, self.unsummed, self.outer, self.inner)

    @property
    def is_one_level(self) -> bool:
        """Whether it covers only a part of its axes: the inside of a node, or the nodes."""
        return self.outer * self.inner > 1


Splits = tuple[Split, ...]


@dataclasses.dataclass(frozen=True, slots=True)
class Sharding:
    """An array's true `shape` and its sorted `splits`. With none, the array is replicated.

    A model may split a parameter over an Auto axis without saying so in `param_specs`. That split
    can be seen on a real array, but not under `jit` or `eval_shape`, and `init` must return the
    same types in all three cases. So it is kept out of `splits`. `refined` is the sharding that
    includes it. It describes the same global array, and is ignored when shardings are compared.

    A fused group stacks several `leaves` on its first dimension. That is ignored too.
    """

    shape: Shape
    splits: Splits = ()
    refined: "Sharding | None" = dataclasses.field(default=None, compare=False)
    leaves: int = dataclasses.field(default=1, compare=False)

    @property
    def zero(self) -> Split | None:
        """ZeRO's split. A scalar has none, and nor has an expert that uses every data axis."""
        return self.splits[-1] if self.splits and self.splits[-1].by_zero else None

    @property
    def model(self) -> "Sharding":
        """The sharding without ZeRO's split, under which a device holds its block."""
        return Sharding(self.shape, self.splits[:-1]) if self.zero else self

    @property
    def axes(self) -> Axes:
        return axes_of(self.splits)

    @property
    def spec(self) -> P:
        return spec_of(self.splits)

    @property
    def shard_shape(self) -> Shape:
        shape = list(self.shape)
        for split in self.splits:
            shape[split.dim] = -(-shape[split.dim] // (split.n * split.outer)) * split.outer
        return tuple(shape)

    @property
    def padded_shape(self) -> Shape:
        """The shape of the global array, which is all the shards side by side."""
        shape = list(self.shard_shape)
        for split in self.splits:
            shape[split.dim] *= split.n
        return tuple(shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def shard_size(self) -> int:
        return math.prod(self.shard_shape)

    @property
    def is_padded(self) -> bool:
        return self.padded_shape != self.shape

    @property
    def is_interleaved(self) -> bool:
        """Whether the global array has the elements in another order than the true array."""
        dims = [split.dim for split in self.splits if split.n > 1]
        return len(set(dims)) < len(dims) or any(split.outer > 1 for split in self.splits)

    @property
    def is_plain(self) -> bool:
        """Whether the global array is the true array."""
        return not (self.is_padded or self.is_interleaved)

    def is_same_array(self, other: "Sharding") -> bool:
        """Whether both have the same global array, which JAX can move from one to the other."""
        in_order = not (self.is_interleaved or other.is_interleaved)
        alike = (self.shape, self.padded_shape) == (other.shape, other.padded_shape)
        return self == other or (in_order and alike)

    def refined_to(self, refined: "Sharding") -> "Sharding":
        """Returns this sharding with `refined` attached, if that is the same global array."""
        is_hint = refined != self and self.is_same_array(refined)
        return Sharding(self.shape, self.splits, refined if is_hint else None)

    def without(self, split: Split) -> "Sharding":
        return Sharding(self.shape, tuple(other for other in self.splits if other != split))

    def only(self, split: Split) -> "Sharding":
        """The sharding by `split` alone of the array that a device would hold without it."""
        return Sharding(self.without(split).shard_shape, (split,))

    def unsummed_along(self, axes: Axes) -> "Sharding":
        """Marks ZeRO's split, if there is one, as yet to be summed along the replica `axes`."""
        if self.zero is None:
            return self
        return self._with_zero(self.zero._replace(unsummed=axes))

    def by_node(self, nodes: int) -> "Sharding":
        """Spreads the array over each of `nodes` nodes of consecutive devices, and not over all.

        A device then holds a *node shard*: its own shard and those of the devices that have its
        position in the other nodes, in the order of the nodes. It can be gathered, added to and
        stacked, but nothing may slice or compute by its sharding.
        """
        zero = self.zero
        if zero is None or zero.is_one_level or nodes < 2 or zero.n % nodes:
            raise ValueError(f"{self} cannot be divided into {nodes} nodes.")
        return self._with_zero(zero._replace(n=zero.n // nodes, outer=nodes))

    @property
    def is_by_node(self) -> bool:
        return self.zero is not None and self.zero.outer > 1

    @property
    def over_all_nodes(self) -> "Sharding":
        """Undoes `by_node`."""
        zero = self.zero
        return self._with_zero(zero._replace(n=zero.n * zero.outer, outer=1)) if zero else self

    @property
    def between_nodes(self) -> "Sharding":
        """Takes a node shard of this sharding as its block, and splits that between the nodes.

        A reduce-scatter by this sharding and then by the result gives the shards of
        `over_all_nodes`, and all-gathers in the reverse order undo that.
        """
        zero: Any = self.zero
        blocks = self.shape[zero.dim] // self.model.shard_shape[zero.dim]
        shape = replace_at(self.shape, zero.dim, blocks * self.shard_shape[zero.dim])
        split = zero._replace(n=zero.outer, outer=1, inner=zero.n)
        return Sharding(shape, (*self.model.splits, split), leaves=self.leaves)

    def _with_zero(self, zero: Split) -> "Sharding":
        return Sharding(self.shape, (*self.model.splits, zero), leaves=self.leaves)

    def stacked(self, count: int) -> "Sharding":
        """The sharding of a fused group of `count` such arrays, on a new first dimension."""
        return Sharding((count, *self.shape), shifted(self.splits, 1), leaves=count)

    def over(self, axes: Axes) -> "Sharding":
        """Renames the axes of ZeRO's split, for an optimizer that shards over `axes`."""
        if self.zero is None:
            return self
        zero = self.zero._replace(axes=others(axes, self.model.axes))
        refined = self.refined and self.refined.over(axes)
        return Sharding(self.shape, (*self.model.splits, zero), refined)

    def true_index(self, index: tuple[slice, ...]) -> tuple[slice, ...]:
        """Converts a shard's `index` in the global array to its index in the true array."""
        if self.zero is None or not self.is_interleaved:
            return index
        dim = self.zero.dim
        rows, block = self.shard_shape[dim], self.model.shard_shape[dim]
        shard, part = divmod(index[dim].start // rows, self.shape[dim] // block)
        real = slice(part * block + shard * rows, part * block + min((shard + 1) * rows, block))
        return replace_at(index, dim, real)


def with_zero_split(model: Sharding, axes: Axes, n: int, first_dim: int = 0) -> Sharding:
    """Adds ZeRO's split over `axes` to `model`, on the dimension that needs the least padding.

    In a tie, it avoids a dimension that seems to count layers, since a scan steps along that, and
    then one that the model splits. If padding is needed, the chosen dimension becomes the only one
    that `n` divides, so the choice can be read back from the padded shape.
    """
    block, taken = model.shard_shape, {split.dim for split in model.splits}
    dims = range(first_dim, len(block))
    if not axes or not dims or 0 in block:
        return model

    def cost(dim: int) -> tuple[Fraction, bool, bool]:
        length, longest = model.shape[dim], max(model.shape)
        is_short = length < longest if len(block) > 2 else 8 * length <= longest
        waste = Fraction(-block[dim] % n, block[dim])
        return waste, not waste and is_short and length <= MOST_LAYERS, dim in taken

    dim = min(dims, key=cost)
    return Sharding(model.shape, (*model.splits, Split(True, axes, n, dim)))


def shifted(splits: Splits, offset: int) -> Splits:
    """Adjusts `splits` for `offset` new leading dimensions, or for removed ones if it is negative.

    A split of a removed dimension is dropped.
    """
    return tuple(split.at(split.dim + offset) for split in splits if split.dim + offset >= 0)


def spec_of(splits: Splits) -> P:
    entries: list[Axes] = [()] * max((split.dim + 1 for split in splits), default=0)
    for split in splits:
        entries[split.dim] = split.unsummed + split.axes + entries[split.dim]
    return P(*(entry or None for entry in entries))


def axes_of(splits: Iterable[Split]) -> Axes:
    return tuple(axis for split in splits for axis in split.axes)


def others(axes: Iterable[str], excluded: Iterable[str]) -> Axes:
    """Returns `axes` in their order, without the `excluded` ones."""
    excluded = set(excluded)
    return tuple(axis for axis in axes if axis not in excluded)


def names_in(entry: Any) -> Axes:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def restricted(spec: P, axes: Iterable[str]) -> P:
    """Removes from `spec` every mesh axis that is not in `axes`."""
    axes = set(axes)
    entries = [tuple(a for a in names_in(entry) if a in axes) or None for entry in spec.partitions]
    while entries and entries[-1] is None:
        entries.pop()
    return P(*entries, unreduced=spec.unreduced & axes)


def replace_at(values: tuple[Any, ...], index: int, value: Any) -> tuple[Any, ...]:
    return (*values[:index], value, *values[index + 1 :])
