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

from jaxzero._compat import open_jaxpr
from jaxzero._gradients import Grads

_CALLS = ("jit", "remat2", "scan")


def totals_for(loss: Callable[[Grads], Any], variables: Grads) -> dict[int, jax.Ref]:
    """A zeroed total for each variable that is scanned over, and goes one way to one gather.

    No other gains from it, and JAX can lose gradients, silently, if a `Ref` goes two ways.
    """
    uses_in = functools.cache(_uses)

    def qualifies(jaxpr: Any, var: Any, scanned: bool) -> bool:
        uses = uses_in(jaxpr)[var]
        if len(uses) != 1 or uses[0] is None:
            return False
        eqn, position = uses[0]
        name = eqn.primitive.name
        if name not in _CALLS:
            return scanned and name == "custom_vjp_call"
        body, _ = open_jaxpr(eqn.params["jaxpr"])
        inner = body.invars[position]
        if name == "scan" and inner.aval.ndim == var.aval.ndim:  # A constant or a carry.
            return False
        return qualifies(body, inner, scanned or name == "scan")

    forward, _ = open_jaxpr(jax.make_jaxpr(loss)(variables))
    return {
        i: jax.new_ref(jnp.zeros_like(variables[i]))
        for i, var in zip(sorted(variables), forward.invars, strict=True)
        if qualifies(forward, var, scanned=False)
    }


def gradients(
    loss: Callable[[Grads], Any], variables: Grads, totals: dict[int, jax.Ref]
) -> tuple[Grads, Any]:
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
