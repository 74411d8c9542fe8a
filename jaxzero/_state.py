"""The state of a sharded optimizer, and what it remembers of how it was made."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import keystr

from jaxzero._compat import varying_axes
from jaxzero._context import Axes, DistContext
from jaxzero._group import Group, locate, spec_of
from jaxzero._params import Params
from jaxzero._share import is_share
from jaxzero._split import Split, Splitter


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

    def __repr__(self) -> str:
        return f"Layout(n={self.n})"

    def splitter(self) -> Splitter:
        return Splitter(self.n, (slot.split for slot in self.slots))


class ZeroState(NamedTuple):
    """Private. No field is named like one of optax's, which `optax.tree_utils.tree_get` needs.

    Attributes:
        zero_masters: For each parameter, a share of its float32 master, or `None`.
        zero_inner: The wrapped optimizer's state, with a share for each leaf.
        zero_scaler: The loss scale and its counters, if there are any.
        zero_layout: `{layout: None}`. JAX treats a key as static, and unlike a registered class
            it passes through the serializers of Flax and Orbax.
    """

    zero_masters: tuple[Any, ...]
    zero_inner: Any
    zero_scaler: tuple[Any, ...]
    zero_layout: dict[Layout, None]

    @property
    def layout(self) -> Layout:
        (layout,) = self.zero_layout
        return layout

    def splits(self) -> list[Split]:
        """The split of each leaf of this state."""
        layout = self.layout
        masters = [slot.split for slot in layout.slots if slot.has_master]
        return [*masters, *layout.inner, *[Split((), None, layout.n)] * len(self.zero_scaler)]

    def split_axes(self) -> list[int | None]:
        return [split.axis for split in self.splits()]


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


def _remedy(group: Group) -> str:
    if group.mapped:
        return (
            "Under shard_map, give tx.partition_specs(state) as the state's in_specs and "
            "out_specs. Under pmap, make the state with jax.pmap(tx.init, axis_name)."
        )
    return "Pass the state as init returned it; one made under pmap is for steps under pmap."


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
        if leaf.dtype != slot.dtype:
            raise ValueError(
                f"{name} is {leaf.dtype}, but was {slot.dtype} at init. eqx.apply_updates and a "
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
        if not any(_name(key) in ("zero_masters", "zero_inner") for key in path):
            return spec_of((), None)
        # `nnx.state` erases a state's type and layout, but a padded shape still tells its split.
        split = Splitter(locate(context).n)(jnp.shape(node), jnp.result_type(node))
        return spec_of(context.shard_axes, split.axis)

    return jax.tree.map_with_path(specs, tree, is_leaf=lambda x: is_state(x) or is_share(x))


def _name(key: Any) -> Any:
    return getattr(key, "name", getattr(key, "key", None))
