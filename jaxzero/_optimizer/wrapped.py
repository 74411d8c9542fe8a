"""Holds the optimizer and the settings that one call to `zero` was given."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxzero._sharding.context import DistContext
from jaxzero._sharding.types import ExtraArgs


@dataclasses.dataclass
class LastState:
    """The bytes on one device of the last state that was made, or 0 if there has been none.

    A traced state may be for a plan, or be made by the user's `jit`. It never displaces a real one.
    """

    nbytes: int = 0
    is_real: bool = False

    def note(self, nbytes: int, is_real: bool) -> None:
        if is_real or not self.is_real:
            self.nbytes, self.is_real = nbytes, is_real


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapped:
    """An optax optimizer, and the settings under which it is sharded.

    Attributes:
        examples: The keyword arguments that `init` was last given. `shard` and `restore` use them
            to choose the same layout as that call did.
        wide: The names of the integer tensors that `load_weights` has narrowed from 64 bits, as JAX
            requires by default. `export` widens them again.
        last_state: The budget of an `eval_step` leaves room for it.
    """

    optimizer: optax.GradientTransformationExtraArgs
    context: DistContext
    examples: ExtraArgs = dataclasses.field(default_factory=dict)
    wide: set[str] = dataclasses.field(default_factory=set)
    last_state: LastState = dataclasses.field(default_factory=LastState)
    _jitted: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def jit(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """Returns `fn(self, static, *arrays)` under `jit`, with `self` bound.

        Compiling makes an eager call use as little memory as one under the user's `jit`. The
        compiled function is cached here because, as a static argument of a global function, the
        optimizer would never be freed.
        """
        if fn not in self._jitted:
            self._jitted[fn] = jax.jit(functools.partial(fn, self), static_argnums=0, inline=True)
        return self._jitted[fn]
