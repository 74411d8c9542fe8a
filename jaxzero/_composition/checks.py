"""What the transformations around `zero` may do, in each calling place."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxzero._composition.caller import UPDATE, Caller, stand_in
from jaxzero._composition.effects import Effect, Effects, follow, union, updates_in
from jaxzero._core.compat import tracing_beside, varying_axes
from jaxzero._core.context import DynamicLossScale
from jaxzero._core.dtypes import is_trainable
from jaxzero._core.group import Group, locate
from jaxzero._core.shard import is_shard
from jaxzero._core.types import Grads, Params, Updates
from jaxzero._ir.graph import Block
from jaxzero._optimizer.layout import Layout
from jaxzero._optimizer.replicas import require_same
from jaxzero._optimizer.state import ZeroState
from jaxzero._optimizer.update import update as unchecked_update
from jaxzero._optimizer.wrapped import Wrapped

Result = tuple[Updates, ZeroState]

_INSIDE = "Move it inside, as in jaxzero.zero(optax.chain(...), axis_name)."
_SKIP = "To skip steps with inf or NaN, pass skip_nonfinite=True to jaxzero.zero instead."


def checked_update(
    wrapped: Wrapped, /, updates: Grads, state: ZeroState, params: Params = None, **extra: Any
) -> Result:
    """`(updates, state)` from the gradients, as in optax. `params` is required."""
    context, grads = wrapped.context, updates
    update = functools.partial(unchecked_update, wrapped, grads, state, params, extra)
    if ours := stand_in.get():
        return ours(grads, state, update)
    result = update()
    group, layout = locate(context), state.layout
    has_shards = any(map(is_shard, _leaves((grads, params))))
    is_exposed = group.mapped or has_shards or layout.master_shardings or context.loss_scale
    if not (is_exposed and (caller := Caller.outermost())):
        return result
    traced = caller.traced(_standing_for(grads, state, result), "as it is")
    if isinstance(traced, Exception):
        # A branch that skips our update returns zeros of the gradients' types.
        retyped = caller.traced(
            _standing_for(grads, state, (grads, result[1])), "typed as gradients"
        )
        if not isinstance(retyped, Exception):
            raise ValueError(
                "jaxzero.zero is inside a transformation that may skip it, such as "
                "optax.apply_if_finite, which needs updates of the gradients' own type. "
                f"{_INSIDE} {_SKIP}"
            )
        raise ValueError(
            f"A transformation around jaxzero.zero cannot be traced ({type(traced).__name__}), so "
            "it is not known whether it leaves the result as it is. Call its update and that of "
            "jaxzero.zero one after the other yourself, and not through optax."
        ) from traced
    block, count = traced[0], len(jax.tree.leaves(traced[1][0]))
    _check_masters(layout, block, count)
    _check_parts(group, layout, block, caller, result[0], count)
    passed = _check_earlier(group, block, caller, count)
    if passed is None:
        return result
    # Depending on the check makes it run before any branch that holds this call.
    return jax.tree.map(lambda x: jnp.where(passed, x, jnp.zeros_like(x)), result[0]), result[1]


def _standing_for(grads: Grads, state: ZeroState, result: Result) -> Callable[..., Result]:
    """A stand-in for this one call. Any other `zero`, as in a partition, is traced in full."""
    leaves, treedef = jax.tree.flatten(result)
    avals = tuple(map(jax.typeof, leaves))
    given: object = jax.tree.structure((grads, state))

    def ours(grads: Grads, state: ZeroState, update: Callable[[], Result]) -> Result:
        if given != jax.tree.structure((grads, state)):
            return update()
        return jax.tree.unflatten(treedef, UPDATE.bind(*jax.tree.leaves(grads), avals=avals))

    return ours


def _leaves(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=is_shard)


def _our_updates(block: Block, chosen: list[bool]) -> Effects:
    pairs = (zip(op.outputs, chosen, strict=False) for op, _ in updates_in(block))
    return {x: Effect.NONE for each in pairs for x, is_chosen in each if is_chosen}


def _check_masters(layout: Layout, block: Block, count: int) -> None:
    """The first `count` results of `block` are the updates that the user gets."""
    rounded = _our_updates(block, [leaf.has_master for leaf in layout.leaves])
    if Effect.SCALED in union(follow(block, rounded), block.results[:count]):
        raise ValueError(
            "A transformation after jaxzero.zero changes the updates of 16-bit weights. Those are "
            f"rounded already, so their float32 masters would be lost. {_INSIDE}"
        )


def _check_parts(
    group: Group, layout: Layout, block: Block, caller: Caller, updates: Updates, count: int
) -> None:
    """A gradient, a parameter or an update that is a shard is not the true array.

    In a mapped function it is one device's part. Elsewhere it is whole, but may be padded.
    """
    is_sliced = not set(layout.model_axes).isdisjoint(group.manual_axes)

    def is_untrue(x: Any) -> bool:
        if group.mapped:
            return is_sliced or (is_shard(x) and group.n > 1)
        return is_shard(x) and x.sharding.padded_shape != x.sharding.shape

    given = map(is_untrue, _leaves((caller.grads, caller.state, caller.weights)))
    sources = dict.fromkeys(itertools.compress(block.arguments, given), Effect.NONE)
    sources |= _our_updates(block, list(map(is_untrue, _leaves(updates))))
    used = [x for op, predicates in updates_in(block) for x in op.inputs + predicates]
    done = union(follow(block, sources), used + block.results[:count])
    if (Effect.MIXED if group.mapped else Effect.AVERAGED) in done:
        seen = "only one device's shards" if group.mapped else "shards with their padding"
        is_gated = any(predicates for _, predicates in updates_in(block))
        raise ValueError(
            "A transformation around jaxzero.zero combines an array's elements, as a norm or a "
            f"mean does, but sees {seen}. {_INSIDE}" + f" {_SKIP}" * is_gated
        )


def _check_earlier(group: Group, block: Block, caller: Caller, count: int) -> jax.Array | None:
    """Where only the running program can tell, it returns `True` once that has been checked."""
    context, grads = group.context, jax.tree.leaves(caller.grads)
    sources = dict.fromkeys(block.arguments[: len(grads)], Effect.NONE)
    effects = follow(block, dict(sources))
    # A state such as a momentum holds earlier gradients, so adding it is no shift.
    states = zip(block.arguments[len(grads) :], block.results[count:], strict=False)
    carried = {old: effects[new] for old, new in states if new in effects}
    sources |= {old: (effect & ~Effect.SHIFTED) | Effect.CARRIED for old, effect in carried.items()}
    effects = follow(block, sources)
    done = union(effects, (x for op, _ in updates_in(block) for x in op.inputs))
    gate = union(effects, (x for _, predicates in updates_in(block) for x in predicates))

    def refusal(sees: str) -> str:
        where = "around" if gate else "before"
        return f"A transformation {where} jaxzero.zero {sees}. {_INSIDE}" + f" {_SKIP}" * bool(gate)

    needs_true_scale = done & (Effect.CURVED | Effect.SHIFTED)
    if context.loss_scale is not None and needs_true_scale:
        raise ValueError(refusal("sees gradients that still have the loss scale"))
    if isinstance(context.loss_scale, DynamicLossScale) and (gate or Effect.CARRIED in done):
        raise ValueError(refusal("keeps or skips gradients, whose scale changes and may overflow"))
    if not group.mapped or group.workers == 1 or context.reduction == "none":
        return None
    if any(map(is_shard, _leaves(caller.grads))):
        if context.reduction == "mean" and needs_true_scale:
            raise ValueError(refusal("sees the sum of the devices' gradients, and not their mean"))
        return None
    # A linear function commutes with a sum, and an affine one with a mean.
    shifted = Effect.SHIFTED if context.reduction == "sum" else Effect.NONE
    if not (gate or done & (Effect.CURVED | Effect.SELECTED | shifted)):
        return None
    message = refusal("is not linear, as a clip is not, and sees each device's own gradient")
    if group.is_checked():
        if any(varying_axes(x) & set(context.data_axes) for x in grads):
            raise ValueError(
                f'{message} If you have averaged the gradients, pass reduction="none" and do not '
                "cast them to varying."
            )
        return None
    # Without types, gradients that the user has averaged look like any others.
    traced = (x for x in grads if isinstance(x, jax.core.Tracer) and is_trainable(x.dtype))
    if not (blocks := dict(enumerate(traced))):
        return None
    with tracing_beside(blocks[0]):
        return require_same(group, blocks, None, lambda _: message)
