"""The optax transformation from whose `update` ours was called, as a graph.

An optax transformation is a pair of closures that know nothing of their neighbours, so the call
stack is the only place where the whole can be found.
"""

import contextvars
import dataclasses
import inspect
import types
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive

from jaxzero._core.shard import is_shard
from jaxzero._core.trees import is_array
from jaxzero._core.types import Leaves
from jaxzero._ir.graph import Block
from jaxzero._ir.trace import trace

# Stands for our own `update`. It takes the gradients, and gives the updates and the new state.
UPDATE = Primitive("jaxzero_update")
UPDATE.multiple_results = True
UPDATE.def_abstract_eval(lambda *grads, avals: avals)

# While a caller is being traced, this is called in place of every `update`.
stand_in: contextvars.ContextVar[Callable[..., Any] | None]
stand_in = contextvars.ContextVar("stand_in", default=None)
# It is part of the key of JAX's caches, so that no trace with a stand-in is ever run.
_attempt = jax.make_user_context()


@dataclasses.dataclass(frozen=True)
class Caller:
    """A call of `update(grads, state, weights)`, whose other arguments are bound.

    `weights` are those leaves of `params` that are arrays or shards, by position.
    """

    update: Callable[[Any, Any, Leaves], Any]
    grads: Any
    state: Any
    weights: Leaves

    @classmethod
    def outermost(cls) -> "Caller | None":
        frame, found = inspect.currentframe(), None
        while frame := frame and frame.f_back:
            names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
            is_optax = str(frame.f_globals.get("__name__")).startswith("optax.")
            if is_optax and names[-2:] == ("state", "params") and len(names) > 2:
                found = frame
        return found and cls._of(found)

    @classmethod
    def _of(cls, frame: types.FrameType) -> "Caller":
        code, (names, _, keywords, values) = frame.f_code, inspect.getargvalues(frame)
        cells = tuple(types.CellType(values.get(name)) for name in code.co_freevars)
        function = types.FunctionType(code, frame.f_globals, closure=cells)
        given = {name: values.get(name) for name in names} | values.get(str(keywords), {})
        first = names[code.co_argcount - 3]

        leaves, treedef = jax.tree.flatten(given["params"], is_leaf=is_shard)

        def update(grads: Any, state: Any, weights: Leaves) -> Any:
            params = jax.tree.unflatten(treedef, [weights.get(i, x) for i, x in enumerate(leaves)])
            return function(**given | {first: grads, "state": state, "params": params})

        weights = {i: x for i, x in enumerate(leaves) if is_shard(x) or is_array(x)}
        return cls(update, given[first], given["state"], weights)

    def traced(self, ours: Callable[..., Any], attempt: str) -> tuple[Block, Any] | Exception:
        """The graph and the shapes of its results, with `ours` for our `update`.

        It is the error if the call cannot be traced. `attempt` must differ where `ours` does.
        """
        token = stand_in.set(ours)
        try:
            with _attempt(attempt):
                return trace(self.update, self.grads, self.state, self.weights)
        except Exception as error:  # One that must run eagerly may raise anything.
            return error
        finally:
            stand_in.reset(token)
