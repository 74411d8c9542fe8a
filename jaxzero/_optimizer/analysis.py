"""Decides how a state is laid out: the splits, the masters and the stacks."""

import collections
import dataclasses
import re
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import keystr

from jaxzero._comm.collectives import is_narrow
from jaxzero._core.group import Group
from jaxzero._core.shard import is_share
from jaxzero._core.sharding import Splitter, is_key
from jaxzero._core.trees import Params, is_trainable
from jaxzero._optimizer.fusion import Stacks
from jaxzero._optimizer.programs import (
    MISSING_ARGUMENT,
    Traced,
    TracedUpdate,
    seen_params,
    trace_with_loss,
)
from jaxzero._optimizer.state import Layout, Slot

Optimizer: TypeAlias = optax.GradientTransformationExtraArgs

# Copying a leaf into a stack and out again pays only if it is small and has many like it.
_LARGEST_MEMBER, _FEWEST_MEMBERS, _LARGEST_STACK = 2**16, 8, 2**20


def lay_out(
    optimizer: Optimizer,
    group: Group,
    params: Params,
    extra: dict[str, Any] | None = None,
    master_dtypes: Sequence[Any] | None = None,
) -> tuple[Layout, Traced]:
    """The layout for `params`, and the traced `init`.

    Args:
        extra: Examples of the keyword arguments that `update` will get.
        master_dtypes: Those of an earlier state's weights. If `update` cannot be traced, they
            tell which leaves are frozen.
    """
    for name, leaf in zip(params.names, params.leaves, strict=True):
        if is_share(leaf) and leaf.n != group.n:
            raise ValueError(
                f"{name} is a share for N={leaf.n} devices, but there are {group.n}. Gather it "
                "with the optimizer that made it, and call shard_params on this one."
            )
        if is_share(leaf) and leaf.data.dtype != leaf.dtype:
            raise ValueError(
                f"{name} is a {leaf.dtype} share that was cast to {leaf.data.dtype}. Cast the "
                "parameters before tx.shard_params."
            )
    splitter = Splitter(group.n, (leaf.split for leaf in params.leaves if is_share(leaf)))
    slots = [
        Slot(
            split=leaf.split if is_share(leaf) else splitter(leaf.shape, leaf.dtype),
            dtype=leaf.dtype,
            seen_as=jnp.dtype(jnp.float32) if is_narrow(leaf.dtype) else leaf.dtype,
            has_master=is_narrow(leaf.dtype),
        )
        for leaf in params.leaves
    ]
    slots, init = _with_integers_as_floats(optimizer, group, params, slots)
    inner = tuple(splitter(x.shape, x.dtype) for x in jax.tree.leaves(init.shapes))
    layout = Layout(group.axes, group.n, tuple(slots), inner, Stacks(), Stacks())

    may_stack = _may_stack(group, params)
    if not may_stack and not any(slot.has_master for slot in slots):
        return layout, init
    try:
        update = trace_with_loss(optimizer, params, layout, init.shapes, extra)
    except MISSING_ARGUMENT as error:
        if extra:
            raise
        if master_dtypes is not None:
            return _with_masters(layout, [not is_narrow(dtype) for dtype in master_dtypes]), init
        warnings.warn(
            f"The optimizer's update cannot be traced from gradients and a loss alone ({error!r}), "
            "so frozen 16-bit weights get float32 masters and small leaves are not fused. Pass "
            "examples of its keyword arguments, as in tx.init(params, lr=0.1).",
            stacklevel=2,
        )
        return layout, init
    layout = _with_masters(layout, update.moving)
    return _with_stacks(layout, params, init.shapes, update) if may_stack else layout, init


def _with_masters(layout: Layout, is_updated: Sequence[bool]) -> Layout:
    slots = (
        dataclasses.replace(slot, has_master=slot.has_master and updated)
        for slot, updated in zip(layout.slots, is_updated, strict=True)
    )
    return dataclasses.replace(layout, slots=tuple(slots))


def _with_integers_as_floats(
    optimizer: Optimizer, group: Group, params: Params, slots: list[Slot]
) -> tuple[list[Slot], Traced]:
    """Optax would give an integer leaf integer moments, and make floats of them a step later."""

    def trace(slots: list[Slot]) -> Traced:
        return Traced(group.axes, optimizer.init, seen_params(params, slots))

    floats = [
        slot
        if is_trainable(slot.dtype)
        else dataclasses.replace(slot, seen_as=jnp.dtype("float32"))
        for slot in slots
    ]
    traced = trace(floats)
    if floats != slots:
        as_they_are = trace(slots)
        if len(jax.tree.leaves(as_they_are.shapes)) != len(jax.tree.leaves(traced.shapes)):
            return slots, as_they_are  # A mask tells them apart by dtype, and must go on doing so.
    return floats, traced


def _may_stack(group: Group, params: Params) -> bool:
    """A stack travels as one leaf, so the settings must allow that much to be grouped."""
    grouping = group.context.stage == 2 and group.limits.bucket >= _LARGEST_STACK
    many = len(params.leaves) >= _FEWEST_MEMBERS
    return grouping and many and not any(map(is_share, params.leaves))


def _with_stacks(layout: Layout, params: Params, inner: Any, update: TracedUpdate) -> Layout:
    """Stacks the leaves that look alike, if the optimizer turns out to treat them alike."""
    paths = [path for path, _ in jax.tree.leaves_with_path(params.tree(params.leaves))]
    owned = _state_by_parameter(paths, inner)
    alike: dict[Hashable, list[int]] = collections.defaultdict(list)
    for i, (path, slot) in enumerate(zip(paths, layout.slots, strict=True)):
        if update.moving[i] and update.wanted[i] and 0 < slot.split.padded_size <= _LARGEST_MEMBER:
            role = re.sub(r"\d+", "", keystr(path))
            alike[role, slot, frozenset(owned[i])].append(i)

    members = []
    for leaves in alike.values():
        most = _LARGEST_STACK // layout.slots[leaves[0]].split.padded_size
        runs = (tuple(leaves[start : start + most]) for start in range(0, len(leaves), most))
        members += [run for run in runs if len(run) >= _FEWEST_MEMBERS]
    of_state = [tuple(owned[i][kind] for i in run) for run in members for kind in owned[run[0]]]
    stacked = dataclasses.replace(
        layout, stacks=Stacks(tuple(members)), inner_stacks=Stacks(tuple(of_state))
    )
    return stacked if members and update.stack(stacked) else layout


def _state_by_parameter(paths: list[Any], inner: Any) -> list[dict[Any, int]]:
    """For each parameter, the positions of the state's leaves whose paths end in its path."""
    position = {path: i for i, path in enumerate(paths)}
    owned: list[dict[Any, int]] = [{} for _ in paths]
    for j, (path, x) in enumerate(jax.tree.leaves_with_path(inner)):
        cut = next((cut for cut in range(len(path)) if path[cut:] in position), None)
        if cut is not None and not is_key(x.dtype):
            owned[position[path[cut:]]][path[:cut], x.shape, x.dtype] = j
    return owned
