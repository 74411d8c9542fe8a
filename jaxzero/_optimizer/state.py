"""The state of a sharded optimizer, and what it remembers of how it was made."""

import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import keystr

from jaxzero._core.compat import varying_axes
from jaxzero._core.context import Axes, DistContext
from jaxzero._core.group import Group, locate, spec_of
from jaxzero._core.shard import NotAnArray, is_share
from jaxzero._core.sharding import Split, Splitter
from jaxzero._core.trees import Params
from jaxzero._optimizer.fusion import Folded, Stacks


@dataclasses.dataclass(frozen=True, slots=True)
class Slot:
    """One parameter: its split, its own dtype, and the dtype in which the optimizer sees it."""

    split: Split
    dtype: Any
    seen_as: Any
    has_master: bool


@dataclasses.dataclass(frozen=True)
class Layout:
    """The true shapes behind a state. It goes by position, since Flax changes a tree's paths."""

    axes: Axes
    n: int
    slots: tuple[Slot, ...]
    inner: tuple[Split, ...]
    stacks: Stacks  # Of the parameters, and of their masters.
    inner_stacks: Stacks

    def __hash__(self) -> int:
        return hash((self.n, len(self.slots)))  # JAX asks for it at every call of a step.

    def __repr__(self) -> str:
        return f"Layout(n={self.n})"

    def splitter(self) -> Splitter:
        own = [slot.split for slot in self.slots]
        return Splitter(self.n, [*self.splits.values(), *own])

    @functools.cached_property
    def splits(self) -> dict[int, Split]:
        """Of the parameters, folded."""
        return self.stacks.splits([slot.split for slot in self.slots])

    @functools.cached_property
    def inner_splits(self) -> dict[int, Split]:
        return self.inner_stacks.splits(self.inner)

    def stack_positions(self) -> tuple[list[int], list[int]]:
        """Where the stacks of masters stand, and those of the inner state."""
        masters = [stack[0] for stack in self.stacks.members if self.slots[stack[0]].has_master]
        return masters, [stack[0] for stack in self.inner_stacks.members]


class Stacked(NamedTuple):
    """Stands in the inner state for a leaf that is held in a stack."""


def is_stacked(x: object) -> bool:
    return isinstance(x, Stacked)


class _Fields(NamedTuple):
    zero_hidden: dict[str, None]
    zero_masters: tuple[Any, ...]
    zero_inner: Any
    zero_stacks: tuple[Any, ...]
    zero_scaler: tuple[Any, ...]
    zero_layout: dict[Layout, None]


class ZeroState(_Fields):
    """Reads like the wrapped optimizer's state, as in `state.hyperparams` or `state[0].count`.

    Its own fields are private. None is named like one of optax's, which `optax.tree.get` needs.

    Attributes:
        zero_masters: For each parameter, a share of its float32 master, or `None`.
        zero_inner: The wrapped optimizer's state, with a share for each leaf.
        zero_stacks: Shares of stacks, whose members are left out of the two fields above.
        zero_scaler: The loss scale and its counters, if there are any.
        zero_layout: Has the layout as its key. JAX treats a key as static, and unlike a registered
            class it passes through the serializers of Flax and Orbax.
        zero_hidden: Repeats the name of each field of the inner state that is padded or stacked.
            So `optax.tree.get` and `map_params` fail on those, and their error shows the remedy.
    """

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        getattr(self.zero_inner, name)  # A name that is not there costs no more than this.
        return getattr(self._as_in_optax(), name)

    def __getitem__(self, index: Any) -> Any:
        return self._as_in_optax()[index]

    @property
    def count(self) -> Any:
        """The wrapped state's field, which `tuple.count` would hide."""
        return self.zero_inner.count

    def _replace(self, **fields: Any) -> "ZeroState":
        inner = {name: fields.pop(name) for name in list(fields) if name not in self._fields}
        if inner:
            fields["zero_inner"] = self.zero_inner._replace(**inner)
        return super()._replace(**fields)

    def _as_in_optax(self) -> Any:
        """The inner state, with a stand-in for each array that does not have its true shape."""
        layout, (_, held) = self.layout, self.folded()
        leaves = layout.inner_stacks.unfold(held, jnp.unstack)
        found = iter(
            leaves[i]
            if getattr(leaves[i], "shape", ()) == split.shape or split.axis is None
            else None
            for i, split in enumerate(layout.inner)
        )
        return _with_leaves(self.zero_inner, found)

    @classmethod
    def pattern(cls, inner: Any) -> "ZeroState":
        """What `optax.tree.map_params` matches against a state to find the parameters in it."""
        return cls({}, 0, inner, (), 0, 0)  # type: ignore[arg-type]

    @property
    def layout(self) -> Layout:
        (layout,) = self.zero_layout
        return layout

    @classmethod
    def of(
        cls, layout: Layout, masters: Folded, inner: Folded, treedef: Any, scaler: tuple[Any, ...]
    ) -> "ZeroState":
        """The inverse of `folded`. `treedef` is that of the wrapped optimizer's own state."""
        masters, inner = dict(masters), dict(inner)
        of_masters, of_inner = layout.stack_positions()
        stacks = (*map(masters.pop, of_masters), *map(inner.pop, of_inner))
        return cls(
            _hidden_fields(layout, treedef),
            tuple(masters.get(i) for i in range(len(layout.slots))),
            treedef.unflatten(inner.get(i, Stacked()) for i in range(len(layout.inner))),
            stacks,
            scaler,
            {layout: None},
        )

    def folded(self) -> tuple[Folded, Folded]:
        """The masters, and the leaves of the inner state."""
        masters = {i: x for i, x in enumerate(self.zero_masters) if x is not None}
        leaves = jax.tree.leaves(self.zero_inner, is_leaf=is_stacked)
        inner = {i: x for i, x in enumerate(leaves) if not is_stacked(x)}
        of_masters, of_inner = self.layout.stack_positions()
        masters.update(zip(of_masters, self.zero_stacks, strict=False))
        inner.update(zip(of_inner, self.zero_stacks[len(of_masters) :], strict=True))
        return masters, inner

    def splits(self) -> list[Split]:
        """The split of each leaf of this state."""
        layout = self.layout
        masters = {i: split for i, split in layout.splits.items() if layout.slots[i].has_master}
        inner = dict(layout.inner_splits)
        of_masters, of_inner = layout.stack_positions()
        stacks = [*map(masters.pop, of_masters), *map(inner.pop, of_inner)]
        scaler = [Split((), None, layout.n)] * len(self.zero_scaler)
        return [*masters.values(), *inner.values(), *stacks, *scaler]

    def split_axes(self) -> list[int | None]:
        return [split.axis for split in self.splits()]


def _hidden_fields(layout: Layout, treedef: Any) -> dict[str, Any]:
    """The names of the fields and named tuples that hold a padded or stacked leaf."""
    stacked = {i for members in layout.inner_stacks.members for i in members}
    hidden = {i for i, split in enumerate(layout.inner) if split.is_padded or i in stacked}
    names: dict[str, Any] = {}

    def visit(node: Any, is_state: bool) -> None:
        fields = node._asdict() if hasattr(node, "_fields") else {}
        if is_state and isinstance(node, dict):  # Deeper dicts have the parameters' names.
            fields = {key: x for key, x in node.items() if isinstance(key, str)}
        holding = [name for name, x in fields.items() if hidden & set(jax.tree.leaves(x))]
        if holding and isinstance(node, tuple):
            holding.append(type(node).__name__)
        names.update(dict.fromkeys(holding))
        if not jax.tree_util.all_leaves([node]):
            for child in jax.tree.leaves(node, is_leaf=lambda x: x is not node):
                visit(child, is_state and type(node) is tuple)

    if hidden:
        names["(padded or stacked: use tx.unshard)"] = None
        visit(treedef.unflatten(range(treedef.num_leaves)), True)
    return names


def _with_leaves(node: Any, leaves: Iterator[Any]) -> Any:
    """`node` with new leaves. A part that does not change stays the same object, to be edited."""
    if is_stacked(node) or jax.tree_util.all_leaves([node]):
        leaf = next(leaves)
        return _Unreadable() if leaf is None else leaf
    children, treedef = jax.tree.flatten(node, is_leaf=lambda x: x is not node)
    new = [_with_leaves(child, leaves) for child in children]
    return node if all(map(operator.is_, new, children)) else jax.tree.unflatten(treedef, new)


_USE_UNSHARD = (
    "This part of the state is padded, stacked or one device's share. Read it from "
    "tx.unshard(params, state).inner_state, and change it with tx.shard."
)


class _Unreadable(NotAnArray):
    def refuse(self) -> NoReturn:
        raise ValueError(_USE_UNSHARD)

    shape = dtype = property(refuse)

    def __repr__(self) -> str:
        return f"<{_USE_UNSHARD}>"


def _placeholder_type() -> type:
    seen: list[Any] = []
    optax.tree.map_params(seen.append, None, None)
    return type(seen[0])


# What `optax.tree.map_params` gives to `init` in place of the parameters.
ParamsPlaceholder = _placeholder_type()


def is_state(x: object) -> bool:
    return isinstance(x, ZeroState)


def require_state(state: Any) -> ZeroState:
    if not isinstance(state, ZeroState):
        raise ValueError(
            f"state is a {type(state).__name__}, not what this optimizer's init returned. Pass "
            "that, or convert a plain optax state with tx.shard(params, inner_state=state)."
        )
    return state


def check_state(group: Group, state: ZeroState, params: Params) -> None:
    """Refuses a state that was not made for these devices and parameters."""
    layout = require_state(state).layout
    if layout.n != group.n:
        raise ValueError(
            f"This state was made for N={layout.n} devices, but the axis "
            f"{group.context.axis_name!r} has {group.n}. Move it with unshard on the old optimizer "
            "and shard on the new one, or through jaxzero.checkpoint."
        )
    if group.mapped and _places(group, layout.axes) != _places(group, group.axes):
        raise ValueError(
            f"This state is split over the axes {layout.axes}, but this optimizer's are "
            f"{group.axes}, so devices would get each other's shares. Name the same axes in the "
            "same order, or move it with unshard on the old optimizer and shard on the new one."
        )
    _check_params(layout, params)
    leaves, splits = jax.tree.leaves_with_path(state), state.splits()
    if len(leaves) != len(splits):
        raise ValueError(
            f"This state has {len(leaves)} leaves, but was made with {len(splits)}. To change its "
            "structure, edit tx.unshard(params, state).inner_state and pass that to tx.shard."
        )
    must_vary = set(group.axes) if group.n > 1 and group.is_checked() else set()
    for (path, leaf), split in zip(leaves, splits, strict=True):
        wanted = split.share_shape if group.mapped else split.padded_shape
        if jnp.shape(leaf) != wanted:
            cause = f"has shape {jnp.shape(leaf)}, where {wanted} is expected"
        elif split.axis is not None and not must_vary <= varying_axes(leaf):
            cause = f"is not split over {group.context.axis_name!r}"
        else:
            continue
        raise ValueError(f"state{keystr(path)} {cause}. {_remedy(group)}")


def _places(group: Group, axes: Axes) -> Axes:
    """What decides which device holds which share. Axes of another mesh were renamed."""
    known = set(axes) <= set(group.mesh.axis_names)
    return tuple(axis for axis in (axes if known else group.axes) if group.mesh.shape[axis] > 1)


def _remedy(group: Group) -> str:
    edited = " To set an array, edit tx.unshard(params, state).inner_state and call tx.shard."
    if group.mapped:
        return (
            "Under shard_map, give tx.partition_specs(state) as the state's in_specs and "
            "out_specs. Under pmap, make the state with jax.pmap(tx.init, axis_name)." + edited
        )
    return (
        "Pass the state as init returned it; one made under pmap is for steps under pmap." + edited
    )


def _check_params(layout: Layout, params: Params) -> None:
    if len(params.leaves) != len(layout.slots):
        raise ValueError(
            f"params has {len(params.leaves)} leaves, but the state was made for "
            f"{len(layout.slots)}. Pass the tree that init was given, or call init again."
        )
    for name, leaf, slot in zip(params.names, params.leaves, layout.slots, strict=True):
        if leaf.shape != slot.split.shape:
            raise ValueError(
                f"{name} has shape {leaf.shape}, but the state was made for {slot.split.shape}. "
                "Pass parameters shaped like those that init was given, or call init again."
            )
        if (dtype := (leaf.data if is_share(leaf) else leaf).dtype) != slot.dtype:
            raise ValueError(
                f"{name} is {dtype}, but was {slot.dtype} at init. eqx.apply_updates and a "
                "plain sum widen 16-bit weights: use tx.step or optax.apply_updates. To change a "
                "dtype on purpose, rebuild the state with tx.unshard and tx.shard."
            )
        if is_share(leaf) and leaf.split != slot.split:
            raise ValueError(
                f"{name} is not split as it was at init. Call tx.init on the result of "
                "tx.shard_params, with the same devices and the same `stacked`."
            )


def partition_specs(context: DistContext, tree: Any) -> Any:
    """A `PartitionSpec` for every leaf of `tree`."""

    def specs(path: Any, node: Any) -> Any:
        if is_state(node) or is_share(node):
            axes = node.layout.axes if is_state(node) else context.shard_axes
            return jax.tree.unflatten(
                jax.tree.structure(node), [spec_of(axes, a) for a in node.split_axes()]
            )
        names = {_name(key) for key in path}
        if names.isdisjoint(["zero_masters", "zero_inner", "zero_stacks"]):
            return spec_of((), None)
        # `nnx.state` erases a state's type and layout, but a padded shape still tells its split.
        stacked = int("zero_stacks" in names)
        axis = Splitter(locate(context).n)(jnp.shape(node)[stacked:], jnp.result_type(node)).axis
        return spec_of(context.shard_axes, None if axis is None else axis + stacked)

    return jax.tree.map_with_path(specs, tree, is_leaf=lambda x: is_state(x) or is_share(x))


def _name(key: Any) -> Any:
    return getattr(key, "name", getattr(key, "key", None))
