"""Finds the dimension of each array of a batch that counts its rows, from shapes and specs."""

import collections
from collections.abc import Iterable, Sequence

from jax.sharding import PartitionSpec as P

from jaxzero._sharding.group import Group
from jaxzero._sharding.sharding import Split, Splits, axes_of, names_in, others
from jaxzero._sharding.types import Axes, Shape

Dims = tuple[int | None, ...]  # Each array's row dimension, or None if it has no rows.


def row_counts(shapes: Sequence[Shape]) -> dict[int, tuple[int, ...]]:
    """Maps each length that may be the batch's number of rows to a score, likeliest first.

    The best length is the one that most arrays start with. Two rules break a tie. A length that
    starts a matrix beats one that only starts a vector, so tokens of shape `(8, 64)` beside
    positions of shape `(64,)` give 8. Then the length that occurs in more arrays wins, so the same
    tokens beside positions of shape `(3, 8, 64)` give 8 too.
    """
    first = collections.Counter(shape[0] for shape in shapes if shape)

    def score(n: int) -> tuple[int, ...]:
        starts_a_matrix = any(shape[0] == n for shape in shapes if shape[1:])
        return first[n], starts_a_matrix, sum(n in shape for shape in shapes)

    return {n: score(n) for n in sorted(first, key=score, reverse=True)}


def dims_of(shapes: Sequence[Shape], rows: int | None) -> Dims:
    return tuple(shape.index(rows) if rows in shape else None for shape in shapes)


def likely_dims(shapes: Sequence[Shape]) -> Dims:
    return dims_of(shapes, next(iter(row_counts(shapes)), None))


def split_dim(spec: P, axes: Axes) -> int | None:
    """Returns the first dimension that `spec` splits over any of `axes`, if there is one."""
    dims = (d for d, entry in enumerate(spec.partitions) if set(names_in(entry)) & set(axes))
    return next(dims, None)


def by_rows(group: Group, dim: int = 0) -> Splits:
    """The splits of an array whose dimension `dim` is split over all data axes."""
    return (Split(False, group.context.data_axes, group.workers, dim),)


def data_splits(group: Group, spec: P, batch: Sequence[P]) -> Splits:
    """How the data axes split an array of this `spec`, if the batch's arrays have those specs.

    The axes act as one, unless an array of the batch has some on its sequences and others on their
    tokens.
    """
    axes = group.context.data_axes

    def apart(spec: P) -> list[Axes]:
        entries = (tuple(x for x in names_in(entry) if x in axes) for entry in spec.partitions)
        return [entry for entry in entries if entry]

    later = max(map(apart, batch), key=len, default=[])[1:]
    each = sorted([others(axes, sum(later, ())), *later])
    dims = ((x, split_dim(spec, x)) for x in each)
    return tuple(Split(False, x, group.size(x), dim) for x, dim in dims if dim is not None)


def token_axes(batch: Iterable[Splits]) -> set[str]:
    """The axes that split a sequence, as they cut later dimensions of the `batch` only."""
    splits = [split for each in batch for split in each]
    return set(axes_of(splits)) - set(axes_of(split for split in splits if split.dim == 0))
