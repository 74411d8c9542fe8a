"""One sharded optimizer's entry points, which check their arguments and compile the rest."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.dtypes import float0
from jax.sharding import Mesh

from jaxzero._core.context import DistContext
from jaxzero._core.group import Group, locate
from jaxzero._core.placement import is_concrete, onto_mesh, to_share
from jaxzero._core.shard import is_share
from jaxzero._core.sharding import Splitter
from jaxzero._core.trees import Params, is_array, require_params, without_settings
from jaxzero._optimizer import init as _init
from jaxzero._optimizer import update as _update
from jaxzero._optimizer.analysis import lay_out
from jaxzero._optimizer.extras import as_examples, as_tree_of_arrays
from jaxzero._optimizer.loss_scale import LossScaleState
from jaxzero._optimizer.state import ParamsPlaceholder, ZeroState, require_state


class Engine:
    """Each call goes through `jit`, so that an eager one is as fast and as small as any."""

    def __init__(self, optimizer: optax.GradientTransformation, context: DistContext) -> None:
        self.optimizer, self.context = optax.with_extra_args_support(optimizer), context
        self._init = jax.jit(functools.partial(_init.init, self.optimizer, context), inline=True)
        step = functools.partial(_update.step, self.optimizer, context)
        self._step = jax.jit(step, static_argnums=0, inline=True)

    def init(self, params: Any, **extra: Any) -> ZeroState:
        """The state: this device's share inside `pmap` or `shard_map`, else global arrays.

        `extra` are examples of the keyword arguments that `update` will get. Only their shapes
        and dtypes matter. An optimizer that needs some cannot be analysed without them.
        """
        if isinstance(params, ParamsPlaceholder):
            return ZeroState.pattern(self.optimizer.init(params))
        require_params(params)
        group = locate(self.context)
        given = {"extra": as_examples(extra)}
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(params)):
            return self._init_from_shapes(group, params, given)
        return self._init(_placed(group, params), given)

    def update(
        self, updates: Any, state: ZeroState, params: Any = None, **extra: Any
    ) -> tuple[Any, ZeroState]:
        """`(updates, state)` from the gradients, as in optax. `params` is required."""
        return self._call(True, updates, state, without_settings(params, updates), extra)

    def step(self, grads: Any, state: ZeroState, params: Any, extra: dict[str, Any]) -> Any:
        arrays = without_settings(params, grads)
        new, state = self._call(False, grads, state, arrays, extra)
        if arrays is not params:
            flat = Params.of(params)
            pairs = zip(flat.line_up(new, "params"), flat.leaves, strict=True)
            new = flat.tree(setting if x is None else x for x, setting in pairs)
        return new, state

    def shard(self, params: Any, masters: Any, inner_state: Any, loss_scale: Any) -> ZeroState:
        require_params(params)
        group = locate(self.context)
        if not (loss_scale is None or isinstance(loss_scale, LossScaleState) or loss_scale > 0):
            raise ValueError(f"loss_scale={loss_scale!r} is not valid. Pass a positive number.")
        params, loss_scale = _placed(group, (params, loss_scale))
        flat = Params.of(params)
        splitter = Splitter(group.n, (x.split for x in flat.leaves if is_share(x)))

        def share(x: Any) -> Any:
            x = x if is_array(x) else jnp.asarray(x)
            return x if is_share(x) else to_share(group, x, splitter(x.shape, x.dtype))

        given = {
            "masters": None if masters is None else flat.match(masters, "masters"),
            "inner_state": inner_state,
        }
        given = jax.tree.map(share, given, is_leaf=is_share)
        return self._init(params, given | {"loss_scale": loss_scale})

    def _call(
        self, as_updates: bool, grads: Any, state: ZeroState, params: Any, extra: dict[str, Any]
    ) -> tuple[Any, ZeroState]:
        require_params(params)
        group = locate(self.context)
        require_state(state)
        if not all(map(_is_number, jax.tree.leaves(grads))):
            Params.of(params).match(grads, "grads")
        grads = jax.tree.map(lambda g: None if getattr(g, "dtype", None) == float0 else g, grads)
        extra = as_tree_of_arrays(extra, group.mapped)
        return self._step(as_updates, *_placed(group, (grads, state, params, extra)))

    def _init_from_shapes(self, group: Group, shapes: Any, given: dict[str, Any]) -> ZeroState:
        """Masters start at zero, and take the weights' values at the first step."""

        def from_zeros() -> ZeroState:
            return self._init(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes), given)

        if not group.mapped and not isinstance(group.mesh, Mesh):
            return jax.eval_shape(from_zeros)
        flat = Params.of(shapes)
        _, traced = lay_out(self.optimizer, group, flat, given["extra"])
        for i, name in enumerate(flat.names):
            if traced.reads(i):
                raise ValueError(
                    f"This optimizer's state starts from the values of {name}, and a shape has "
                    "none. Pass real parameters, or use jax.eval_shape(tx.init, params)."
                )
        return jax.jit(from_zeros)()


def _is_number(x: Any) -> bool:
    return is_array(x) or isinstance(x, int | float | complex)


def _placed(group: Group, tree: Any) -> Any:
    leaves = jax.tree.leaves(tree)
    if any(isinstance(x, jax.core.Tracer) for x in leaves):
        return tree
    has_devices = isinstance(group.mesh, Mesh) or not jax.sharding.get_abstract_mesh().empty
    if not has_devices and any(map(is_concrete, leaves)):
        raise ValueError(
            "This optimizer's mesh is an AbstractMesh, which has no devices to run on. It serves "
            "jaxzero.plan and jax.eval_shape; pass a mesh from jax.make_mesh to train."
        )
    return onto_mesh(group, tree)
