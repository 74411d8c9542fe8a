"""Spares a warm call the walks over every leaf of the parameters and the state.

A training loop passes each step what the last one returned. Those arrays are on the mesh already,
and no two of them are the same array. Checking that in bulk is several times quicker than placing
and rebuilding the trees.
"""

from collections.abc import Callable
from typing import Any

import jax

from jaxzero._sharding.group import Group
from jaxzero._sharding.placement import is_concrete
from jaxzero._sharding.types import PyTree


class Placed:
    """Remembers the structure and the shardings of the last tree that `place` returned.

    It keeps no array, so it keeps no memory of a device.

    Attributes:
        kind: A number for that tree's structure, which is quicker to hash than the structure is.
    """

    def __init__(self) -> None:
        self.kind, self._kinds = 0, dict[Any, int]()
        self._structure: Any = None
        self._group: Group | None = None
        self._shardings: list[Any] | None = None

    def __call__(
        self, group: Group, tree: PyTree, place: Callable[[PyTree], PyTree]
    ) -> tuple[PyTree, list[Any]]:
        """Returns `place(tree)` and its leaves. A tree like the last result needs no placing."""
        leaves, structure = jax.tree.flatten(tree)
        shardings = [getattr(x, "sharding", None) for x in leaves]
        if (shardings, group) == (self._shardings, self._group) and structure == self._structure:
            self._shardings = shardings  # The next ones will be the same objects, and quick.
            return tree, leaves
        leaves, self._structure = jax.tree.flatten(tree := place(tree))
        self.kind = self._kinds.setdefault(self._structure, len(self._kinds))
        self._group = group
        self._shardings = [x.sharding for x in leaves] if all(map(is_concrete, leaves)) else None
        return tree, leaves


def donatable(tree: PyTree, leaves: list[Any], kept: PyTree) -> PyTree:
    """`tree` with a copy of each array that it repeats or that is also in `kept`.

    A teacher's weights may be both donated and kept. `leaves` are those of `tree`.
    """
    seen, own = set(map(id, jax.tree.leaves(kept))), set(map(id, leaves))
    if len(own) == len(leaves) and own.isdisjoint(seen):
        return tree

    def unshared(x: Any) -> Any:
        is_shared = id(x) in seen
        seen.add(id(x))
        return x.copy() if is_shared and is_concrete(x) else x

    return jax.tree.map(unshared, tree)
