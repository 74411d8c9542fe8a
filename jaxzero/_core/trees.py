"""The caller's parameters as a flat list, and the checks on trees that must match them."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import keystr

from jaxzero._core.shard import is_share


@dataclasses.dataclass(frozen=True)
class Params:
    """Leaves in order: arrays, or at stage 3 shares. `names` are for messages."""

    treedef: Any
    names: list[str]
    leaves: list[Any]

    @classmethod
    def of(cls, tree: Any) -> "Params":
        pairs, treedef = jax.tree.flatten_with_path(tree, is_leaf=is_share)
        return cls(treedef, [f"params{keystr(path)}" for path, _ in pairs], [x for _, x in pairs])

    def tree(self, leaves: Iterable[Any]) -> Any:
        return self.treedef.unflatten(list(leaves))

    def holding(self, leaves: Iterable[Any]) -> "Params":
        return dataclasses.replace(self, leaves=list(leaves))

    def line_up(self, tree: Any, what: str) -> list[Any]:
        """The entry of `tree` at each parameter, refusing another structure."""
        try:
            entries = self.treedef.flatten_up_to(tree)
        except (ValueError, TypeError) as error:
            ours = {name.removeprefix("params") for name in self.names}
            theirs = {name.removeprefix("params") for name in Params.of(tree).names}
            cause = "their containers differ"
            if ours - theirs:
                cause = f"{what}{min(ours - theirs)} is missing"
            elif theirs - ours:
                cause = f"{what}{min(theirs - ours)} has no parameter"
            raise ValueError(
                f"{what} and params do not match: {cause}. Pass two trees of the same structure."
            ) from error
        return entries

    def match(self, tree: Any, what: str) -> list[Any]:
        """Like `line_up`, also refusing other shapes. An integer leaf's entry may be `None`."""
        entries = self.line_up(tree, what)
        for name, param, entry in zip(self.names, self.leaves, entries, strict=True):
            shape = getattr(entry, "shape", () if isinstance(entry, int | float) else None)
            if shape == param.shape or not (is_trainable(param.dtype) or jax.tree.leaves(entry)):
                continue
            found = f"is {entry!r:.40}" if shape is None else f"has shape {shape}"
            remedy = "Pass an array of the parameter's shape."
            if (
                what != "masters"
                and shape is not None
                and (shape[1:] == param.shape or shape == param.shape[1:])
            ):
                remedy = (
                    "Pass one gradient for the whole local batch, to an optimizer that expects "
                    "that. Devices add up their gradients first, so per-example gradients, as for "
                    "DP-SGD, must be clipped and summed before they reach jaxzero."
                )
            raise ValueError(
                f"{what}{name.removeprefix('params')} {found}, but {name} has shape "
                f"{param.shape}. {remedy}"
            )
        return entries


def is_trainable(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype")


def require_params(params: Any) -> None:
    """Refuses what cannot be a tree of parameters."""
    if params is None:
        raise ValueError(
            "params is None, but a sharded optimizer needs the parameters to keep its master "
            "weights in step with them. Call tx.update(grads, state, params)."
        )
    if isinstance(params, optax.LookaheadParams):
        raise ValueError(
            "params is a LookaheadParams: two sets of weights with one gradient between them, "
            "which cannot be sharded leaf by leaf. Keep an average of the weights in the "
            "optimizer's state instead, as optax.contrib.schedule_free does."
        )
    for path, leaf in jax.tree.leaves_with_path(params, is_leaf=is_share):
        if not (is_share(leaf) or is_array(leaf) or isinstance(leaf, int | float | complex)):
            raise ValueError(
                f"params{keystr(path)} is {leaf!r:.60}, which is not an array. Replace such "
                "leaves with None, as eqx.filter(model, eqx.is_inexact_array) does."
            )


def without_settings(params: Any, grads: Any) -> Any:
    """`params` with `None` for each leaf that is no array and has no gradient.

    An Equinox model keeps functions and plain numbers among its leaves.
    """
    flat = Params.of(params)
    if all(is_share(leaf) or is_array(leaf) for leaf in flat.leaves):
        return params
    pairs = zip(flat.leaves, flat.line_up(grads, "grads"), strict=True)
    return flat.tree(p if g is not None or is_array(p) else None for p, g in pairs)
