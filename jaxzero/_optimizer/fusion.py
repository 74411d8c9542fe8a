"""Small leaves of one shape, held side by side in one array.

A deep model has hundreds of biases and scales. One by one, each costs more to compile and to
dispatch than to update.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxzero._comm.collectives import cut
from jaxzero._core.group import Group
from jaxzero._core.placement import per_device
from jaxzero._core.shard import is_share
from jaxzero._core.sharding import Split

# Leaves by position, where a stack stands at its first member's and the others are absent.
Folded = dict[int, Any]


@dataclasses.dataclass(frozen=True)
class Stacks:
    """Which positions of a list are stacked."""

    members: tuple[tuple[int, ...], ...] = ()

    def shifted(self, offset: int) -> "Stacks":
        return Stacks(tuple(tuple(i + offset for i in stack) for stack in self.members))

    def __add__(self, other: "Stacks") -> "Stacks":
        return Stacks(self.members + other.members)

    def fold(self, leaves: Mapping[int, Any], join: Callable[[list[Any]], Any]) -> Folded:
        """Joins each stack that `leaves` has a member of, taking the place of the last to come."""
        stack_of = {i: stack for stack in self.members for i in stack}
        folded: dict[int, Any] = {}
        for i in leaves:
            stack = stack_of.get(i, (i,))
            folded.pop(stack[0], None)
            folded[stack[0]] = stack
        return {
            i: join([leaves.get(j) for j in stack]) if i in stack_of else leaves[i]
            for i, stack in folded.items()
        }

    def unfold(self, folded: Folded, part: Callable[[Any], Any]) -> dict[int, Any]:
        leaves = dict(folded)
        for stack in self.members:
            if stack[0] in folded:
                leaves.update(zip(stack, part(folded[stack[0]]), strict=True))
        return leaves

    def splits(self, splits: Sequence[Split]) -> dict[int, Split]:
        """The split at each position that is left after folding."""

        def join(members: list[Split]) -> Split:
            first = members[0]
            axis = None if first.axis is None else first.axis + 1
            return Split((len(members), *first.shape), axis, first.n)

        return dict(sorted(self.fold(dict(enumerate(splits)), join).items()))


def stack(members: list[Any]) -> Any:
    """Arrays, or shares, on a new first axis. A member that is `None` counts as zeros."""
    some = next(x for x in members if x is not None)
    members = [jax.tree.map(jnp.zeros_like, some) if x is None else x for x in members]
    if is_share(some):
        return dataclasses.replace(some, data=jnp.stack([x.data for x in members]))
    return jnp.stack(members)


def unstack(group: Group, stacked: Any) -> list[Any]:
    if is_share(stacked):
        return [dataclasses.replace(stacked, data=x) for x in unstack(group, stacked.data)]
    return [row.squeeze(0) for row in cut(group, stacked, [1] * len(stacked), axis=0)]


@functools.partial(jax.jit, static_argnums=0)
def stack_on_mesh(group: Group, shares: list[Any]) -> Any:
    return per_device(group, lambda _, shares: stack(shares), shares)


@functools.partial(jax.jit, static_argnums=0)
def unstack_on_mesh(group: Group, share: Any) -> list[Any]:
    return per_device(group, unstack, share)
