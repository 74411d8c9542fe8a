"""The wrapped optimizer, traced at the true shapes and run on shares."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxzero import _partitioner as partitioner
from jaxzero._core.compat import varying_axes
from jaxzero._core.context import Axes
from jaxzero._core.group import Group
from jaxzero._core.shard import fill_padding, is_share
from jaxzero._core.sharding import Split, Splitter
from jaxzero._core.trees import Params, is_trainable
from jaxzero._optimizer.extras import as_abstract, as_given
from jaxzero._optimizer.fusion import Folded, Stacks
from jaxzero._optimizer.state import Layout, Slot, ZeroState, is_stacked

# What a function raises when it lacks a keyword argument that it reads, defaults or checks.
MISSING_ARGUMENT = (
    AssertionError,
    AttributeError,
    LookupError,
    NameError,
    RuntimeError,
    TypeError,
    ValueError,
)


def _abstract(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def seen_params(params: Params, slots: Sequence[Slot]) -> Any:
    """The parameters as the optimizer sees them, in the abstract."""
    return params.tree(_abstract(slot.split.shape, slot.seen_as) for slot in slots)


def seen_state(state: ZeroState) -> Any:
    """The wrapped optimizer's state at its true shapes, in the abstract."""
    layout, (_, inner) = state.layout, state.folded()
    leaves = layout.inner_stacks.unfold(inner, lambda stack: [stack] * len(stack))
    shapes = (_abstract(split.shape, leaves[i].dtype) for i, split in enumerate(layout.inner))
    return jax.tree.unflatten(jax.tree.structure(state.zero_inner, is_leaf=is_stacked), shapes)


class Traced:
    """A function of trees of whole arrays, to be run on shares."""

    def __init__(self, axes: Axes, fn: Callable[..., Any], *abstract: Any) -> None:
        self.block, self.shapes = partitioner.trace(fn, *abstract)
        for value in partitioner.varying(self.block, axes):
            value.varies = True
        if any(value.varies for value in self.block.results):
            raise ValueError(
                f"The optimizer's result depends on the device's place along {axes}, so devices "
                "would take different steps. Finish with lax.all_gather or lax.psum, or leave out "
                "the optimizer's own axis name: jaxzero does the sharding."
            )

    def reads(self, position: int) -> bool:
        """Whether the leaf at `position` among the arguments is used."""
        return self.block.arguments[position] in self.block.reads

    def schedule(
        self, splitter: Splitter, takes: Sequence[Split | None], gives: Sequence[Split]
    ) -> partitioner.Schedule:
        held = {
            x: split.axis for x, split in zip(self.block.arguments, takes, strict=True) if split
        }
        return partitioner.schedule(self.block, held, splitter, [split.axis for split in gives])

    def run(
        self, group: Group, plan: partitioner.Schedule, arguments: Sequence[Any]
    ) -> list[jax.Array]:
        """Shares of the results, with zeros for padding and with no weak types."""
        for value in self.block.captures:
            if varying_axes(value.constant) & set(group.context.data_axes):
                raise ValueError(
                    "The optimizer closes over a value that differs between devices, so they "
                    "would take different steps. Average it first with lax.pmean."
                )
        results = partitioner.evaluate(group, plan, arguments)
        return [
            fill_padding(
                group, _strongly_typed(x, value.dtype), Split(value.shape, axis, group.n), 0
            )
            for x, value, axis in zip(results, self.block.results, plan.gives, strict=True)
        ]


def _strongly_typed(x: Any, dtype: Any) -> jax.Array:
    if isinstance(x, jax.Array) and not jax.typeof(x).weak_type:
        return x
    return lax.convert_element_type(x, dtype)


class TracedUpdate(Traced):
    """`optimizer.update` for one tree of parameters, and an `inner_state` in the abstract.

    Attributes:
        wanted: For each parameter, whether the optimizer reads its gradient.
        moving: For each parameter, whether its update can be anything but zero.
        extra_read: For each leaf of the extra arguments, whether it is read.
        treedef: The new inner state's structure.
        new_layout: That of the new state, whose shapes may differ from the old one's.
    """

    def __init__(
        self,
        optimizer: optax.GradientTransformationExtraArgs,
        params: Params,
        layout: Layout,
        inner_state: Any,
        extra: dict[str, Any],
    ) -> None:
        def update(grads: Any, state: Any, weights: Any, extra: dict[str, Any]) -> Any:
            updates, state = optimizer.update(grads, state, weights, **as_given(extra))
            return params.match(updates, "the optimizer's updates"), state

        def seen(x: Any) -> Any:
            weak = not is_share(x) and jax.typeof(x).weak_type
            return jax.ShapeDtypeStruct(
                x.shape, (x.data if is_share(x) else x).dtype, weak_type=weak
            )

        like_params = seen_params(params, layout.slots)
        seen_extra = jax.tree.map(seen, extra, is_leaf=is_share)
        super().__init__(layout.axes, update, like_params, inner_state, like_params, seen_extra)

        trainable = [is_trainable(slot.dtype) for slot in layout.slots]
        updates = zip(trainable, self.block.results, strict=False)
        self.wanted = [can and self.reads(i) for i, can in enumerate(trainable)]
        self.moving = [can and not partitioner.is_zero(update) for can, update in updates]
        given = jax.tree.leaves(extra, is_leaf=is_share)
        self.extra_splits = [x.split if is_share(x) else None for x in given]
        self.extra_read = [self.reads(i - len(given)) for i in range(len(given))]
        self.treedef = jax.tree.structure(self.shapes[1])
        self.stack(layout)

    def stack(self, layout: Layout) -> bool:
        """Makes this work on the stacks of `layout`. Tells whether it keeps them in one piece."""
        splitter, count = layout.splitter(), len(layout.slots)
        inner = tuple(splitter(x.shape, x.dtype) for x in jax.tree.leaves(self.shapes[1]))
        self.layout = self.new_layout = layout
        if [split.shape for split in inner] != [split.shape for split in layout.inner]:
            self.new_layout = dataclasses.replace(layout, inner=inner, inner_stacks=Stacks())
        if not layout.stacks.members:
            return True
        stacks = layout.stacks
        takes = (
            stacks + layout.inner_stacks.shifted(count) + stacks.shifted(count + len(layout.inner))
        )
        gives = stacks + self.new_layout.inner_stacks.shifted(count)
        self.block, intact = partitioner.vectorize(self.block, takes.members, gives.members)
        return intact and self.new_layout is layout

    @functools.cached_property
    def plan(self) -> partitioner.Schedule:
        layout = self.layout
        takes = self._arguments(layout.splits, layout.inner_splits, layout.splits)
        gives = [*layout.splits.values(), *self.new_layout.inner_splits.values()]
        return self.schedule(layout.splitter(), takes + self.extra_splits, gives)

    def __call__(
        self, group: Group, grads: Folded, inner: Folded, weights: Folded, extra: Sequence[Any]
    ) -> tuple[Folded, Folded]:
        """Shares of the updates and of the new state. A gradient that is not wanted is absent."""
        layout = self.layout
        seen = {i: x.astype(layout.slots[i].seen_as) for i, x in weights.items()}
        # Only an integer leaf's gradient is read and yet not wanted.
        zeros = {i: jnp.zeros_like(x) for i, x in seen.items() if i not in grads and self.reads(i)}
        extra = [x.data if is_share(x) else x for x in extra]
        arguments = self._arguments(grads | zeros, inner, seen) + extra
        results = iter(self.run(group, self.plan, arguments))
        updates = {i: next(results) for i in layout.splits}
        return updates, dict(zip(self.new_layout.inner_splits, results, strict=True))

    def _arguments(self, grads: Folded, inner: Folded, weights: Folded) -> list[Any]:
        params, leaves = range(len(self.layout.slots)), range(len(self.layout.inner))
        return [*map(grads.get, params), *map(inner.get, leaves), *map(weights.get, params)]


def trace_with_loss(
    optimizer: optax.GradientTransformationExtraArgs,
    params: Params,
    layout: Layout,
    inner: Any,
    extra: dict[str, Any] | None = None,
) -> TracedUpdate:
    """The update with the `extra` arguments, and with the loss as `value` if it fails without."""
    extra = as_abstract(extra or {})
    try:
        return TracedUpdate(optimizer, params, layout, inner, extra)
    except MISSING_ARGUMENT as error:
        try:
            loss = {"value": _abstract((), jnp.float32)}
            return TracedUpdate(optimizer, params, layout, inner, loss | extra)
        except MISSING_ARGUMENT as second:
            error.add_note(f"Given the loss as `value`, it fails with {second!r}.")
        raise
