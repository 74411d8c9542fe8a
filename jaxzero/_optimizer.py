"""The wrapped optimizer, traced at the true shapes and run on shares."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxzero import _partitioner as partitioner
from jaxzero._compat import varying_axes
from jaxzero._extras import as_given
from jaxzero._group import Group
from jaxzero._params import Params, is_trainable
from jaxzero._share import fill_padding, is_share
from jaxzero._split import Split, Splitter
from jaxzero._state import Layout, Slot


def _abstract(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def seen_params(params: Params, slots: Sequence[Slot]) -> Any:
    """The parameters as the optimizer sees them, in the abstract."""
    return params.tree(_abstract(slot.split.shape, slot.seen_as) for slot in slots)


def seen_state(inner: Any, layout: Layout) -> Any:
    leaves, treedef = jax.tree.flatten(inner)
    pairs = zip(leaves, layout.inner, strict=True)
    return jax.tree.unflatten(treedef, [_abstract(split.shape, x.dtype) for x, split in pairs])


class Traced:
    """A function of trees of whole arrays, to be run on shares."""

    def __init__(self, fn: Callable[..., Any], *abstract: Any) -> None:
        self.block, self.shapes = partitioner.trace(fn, *abstract)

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
    """`optimizer.update` for one tree of parameters.

    Attributes:
        wanted: For each parameter, whether the optimizer reads its gradient.
        moving: For each parameter, whether its update can be anything but zero.
        inner: The splits of the new state's leaves.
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

        slots, self.layout = layout.slots, layout
        like_params = seen_params(params, slots)
        seen_extra = jax.tree.map(seen, extra, is_leaf=is_share)
        state = seen_state(inner_state, layout)
        super().__init__(update, like_params, state, like_params, seen_extra)

        splitter, trainable = layout.splitter(), [is_trainable(slot.dtype) for slot in slots]
        updates = zip(trainable, self.block.results, strict=False)
        self.wanted = [can and self.reads(i) for i, can in enumerate(trainable)]
        self.moving = [can and not partitioner.is_zero(update) for can, update in updates]
        self.inner = tuple(splitter(x.shape, x.dtype) for x in jax.tree.leaves(self.shapes[1]))

        splits = [slot.split for slot in slots]
        given = [x.split if is_share(x) else None for x in jax.tree.leaves(extra, is_leaf=is_share)]
        takes = [*splits, *layout.inner, *splits]
        self.extra_read = [self.reads(len(takes) + i) for i in range(len(given))]
        self.plan = self.schedule(splitter, [*takes, *given], [*splits, *self.inner])

    def __call__(
        self,
        group: Group,
        grads: Sequence[Any],
        inner_state: Any,
        weights: Sequence[jax.Array],
        extra: Sequence[Any],
    ) -> tuple[list[jax.Array], Any]:
        """Shares of the updates and of the new state. A gradient that is not wanted is `None`."""
        slots = self.layout.slots
        grads = list(grads)
        for i, (slot, value) in enumerate(zip(slots, self.block.arguments, strict=False)):
            if grads[i] is None and self.reads(i):  # An integer leaf.
                grads[i] = jnp.zeros_like(weights[i], value.dtype, slot.split.share_shape)
        seen = [x.astype(slot.seen_as) for x, slot in zip(weights, slots, strict=True)]
        extra = [x.data if is_share(x) else x for x in extra]
        results = self.run(group, self.plan, [*grads, *jax.tree.leaves(inner_state), *seen, *extra])
        return results[: len(slots)], jax.tree.unflatten(
            jax.tree.structure(self.shapes[1]), results[len(slots) :]
        )


def trace_with_loss(
    optimizer: optax.GradientTransformationExtraArgs, params: Params, layout: Layout, inner: Any
) -> TracedUpdate:
    """The update with no extra arguments, or with the loss as `value` if it asks for that."""
    try:
        return TracedUpdate(optimizer, params, layout, inner, {})
    except (TypeError, ValueError) as error:
        if "value" not in str(error):
            raise
    return TracedUpdate(optimizer, params, layout, inner, {"value": _abstract((), jnp.float32)})
