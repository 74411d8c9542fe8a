"""Totals that the backward pass adds to as it goes.

A scan over layers returns their gradients as one more array, as large as the total that it is then
added to. Given a `jax.Ref`, its backward pass adds each layer's gradient straight into the total.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from jaxzero._core.compat import open_jaxpr
from jaxzero._core.types import Leaves

_CALLS = ("jit", "remat2", "scan")


def totals_for(loss: Callable[[Leaves], Any], variables: Leaves) -> dict[int, jax.Ref]:
    """A zeroed total for each variable that goes to its gathers by a plain route.

    JAX loses gradients, silently, if one call is given the same `Ref` twice.
    """
    uses_in = functools.cache(_uses)

    def is_plain(jaxpr: Any, var: Any) -> bool:
        uses = uses_in(jaxpr)[var]
        if None in uses or len({id(eqn) for eqn, _ in uses}) < len(uses):
            return False
        return all(passes(eqn, position) for eqn, position in uses)

    def passes(eqn: Any, position: int) -> bool:
        name = eqn.primitive.name
        if name not in _CALLS:
            return name == "custom_vjp_call"
        body, _ = open_jaxpr(eqn.params["jaxpr"])
        inner = body.invars[position]
        is_sliced = inner.aval.ndim < eqn.invars[position].aval.ndim
        return (name != "scan" or is_sliced) and is_plain(body, inner)

    forward, _ = open_jaxpr(jax.make_jaxpr(loss)(variables))
    return {
        i: jax.new_ref(jnp.zeros_like(variables[i]))
        for i, var in zip(sorted(variables), forward.invars, strict=True)
        if is_plain(forward, var)
    }


def gradients(
    loss: Callable[[Leaves], Any], variables: Leaves, totals: dict[int, jax.Ref]
) -> tuple[Leaves, Any]:
    """As `jax.grad` with `has_aux`, but a gradient that has a total is added to it instead."""
    pull_back: Any
    value, pull_back, aux = jax.vjp(loss, variables, has_aux=True)
    if totals:
        by_value = jax.ad.GradValue()  # type: ignore[attr-defined]
        pull_back = pull_back.with_refs({i: totals.get(i, by_value) for i in variables})
    (grads,) = pull_back(jnp.ones_like(value))
    return {i: x for i, x in grads.items() if i not in totals}, aux


def _uses(jaxpr: Any) -> dict[Any, list[Any]]:
    """For each variable, the equation and position of each use, or `None` where it is returned."""
    uses: dict[Any, list[Any]] = collections.defaultdict(list)
    for eqn in jaxpr.eqns:
        for position, var in enumerate(eqn.invars):
            if not isinstance(var, Literal):
                uses[var].append((eqn, position))
    for var in jaxpr.outvars:
        if not isinstance(var, Literal):
            uses[var].append(None)
    return uses
