"""`zero`, and the transformation that it returns."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from jaxzero._comm.collectives import at_least_float32
from jaxzero._core.context import DEFAULT_BUCKET_SIZE, DistContext, DynamicLossScale
from jaxzero._model import gather as _stage3
from jaxzero._optimizer import loss_scale as _loss_scale
from jaxzero._optimizer import state as _state
from jaxzero._optimizer import unshard as _unshard
from jaxzero._optimizer.loss_scale import LossScaleState
from jaxzero._optimizer.unshard import Unsharded
from jaxzero._optimizer.wrapped import Engine


class ZeroTransformation(optax.GradientTransformationExtraArgs):
    """What `zero` returns: `init` and `update` as in optax, and the methods below."""

    __slots__ = ()

    @property
    def context(self) -> DistContext:
        """The settings."""
        return engine_of(self).context

    def step(self, grads: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
        """`(params, state)` after one step: `update` and `optax.apply_updates` in one.

        The new weights are gathered straight into the result with no add, so a step that donates
        `params` and `state` reuses their buffers.
        """
        return engine_of(self).step(grads, state, params, extra)

    def partition_specs(self, tree: Any) -> Any:
        """The `in_specs` and `out_specs` for any pytree that holds a state or stage-3 shares.

        Those get their own specs, and every other leaf gets `PartitionSpec()`.
        """
        return _state.partition_specs(self.context, tree)

    def unshard(self, params: Any, state: Any) -> Unsharded:
        """The float32 weights and the plain optax state, at their true shapes.

        A leaf stays sharded where N divides it, and is replicated otherwise. Call this outside
        mapped functions. It takes the stacked trees of `jax.pmap` as they are.
        """
        return _unshard.unshard(self.context, params, state)

    def shard(
        self,
        params: Any,
        *,
        masters: Any = None,
        inner_state: Any = None,
        loss_scale: LossScaleState | float | None = None,
    ) -> Any:
        """The inverse of `unshard`, wherever `init` works. What is left out starts as in `init`.

        Args:
            params: The parameters that training goes on with.
            masters: Float32 weights of which `params` is the cast. Where they are not, `params`
                wins.
            inner_state: A state of the wrapped optimizer, as from a run with plain optax.
            loss_scale: From `unshard`, or a number.
        """
        return engine_of(self).shard(params, masters, inner_state, loss_scale)

    def shard_params(self, params: Any, *, stacked: Any = None) -> Any:
        """The parameters as this stage keeps them: shares at stage 3, and else whole on the mesh.

        Host arrays are sent a share at a time. Under `jit`, a model can be initialised straight
        into its shares.

        Args:
            params: Whole parameters.
            stacked: A mask, as for `optax.masked`, of the leaves whose first axis is scanned over
                and so must not be split.
        """
        return _stage3.shard_params(self.context, params, stacked)

    def gather(self, subtree: Any) -> Any:
        """`subtree` with every share made whole, by one `all_gather` for each bucket.

        Its transpose is the bucketed reduce-scatter. Whole parameters pass through, so one model
        serves every stage.
        """
        return _stage3.gather(self.context, subtree, [])[0]

    def layer(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn(params, *args)`, with `params` gathered just in time and dropped afterwards.

        The backward pass gathers them again and repeats `fn`, as under `jax.checkpoint`.
        """
        return _stage3.layer(self.context, fn)

    def scale_loss(self, loss: jax.Array, state: Any) -> jax.Array:
        """`loss` times the current loss scale, in float32. `update` and `step` undo that."""
        found = [x for x in jax.tree.leaves(state, is_leaf=_state.is_state) if _state.is_state(x)]
        scaler = _state.require_state(found[0] if len(found) == 1 else state).zero_scaler
        _loss_scale.check_scaler(self.context, scaler)
        loss = at_least_float32(jnp.asarray(loss))
        return loss * jnp.asarray(_loss_scale.scale_of(scaler), jnp.result_type(loss, 1.0))


def engine_of(tx: Any) -> Engine:
    """The engine is found through `init`, so it survives JAX taking the tuple apart."""
    engine = getattr(getattr(tx, "init", None), "__self__", None)
    if not isinstance(engine, Engine):
        raise TypeError(
            f"tx is a {type(tx).__name__}, not what jaxzero.zero returned. Wrap the whole "
            "optimizer: jaxzero.zero(optax.chain(...), axis_name)."
        )
    return engine


def zero(
    optimizer: optax.GradientTransformation,
    axis_name: str | tuple[str, ...],
    *,
    mesh: Mesh | AbstractMesh | None = None,
    stage: int = 2,
    group_bucket_size: int | Literal["auto"] = DEFAULT_BUCKET_SIZE,
    reduction: Literal["mean", "sum", "none"] = "mean",
    reduce_dtype: DTypeLike = jnp.float32,
    transport: Literal["psum_scatter", "all_to_all"] = "psum_scatter",
    replica_axis: str | tuple[str, ...] | None = None,
    loss_scale: float | Literal["dynamic"] | DynamicLossScale | None = None,
    skip_nonfinite: bool | None = None,
) -> ZeroTransformation:
    """Keeps one N-th of an optimizer's state on each of N devices.

    The result computes what `optimizer` computes on one device from float32 weights and the
    combined gradient. Inside `pmap` or `shard_map`, give it each device's own gradients. Under
    plain `jit`, give it the global ones.

    Wrap the whole optimizer, as in `zero(chain(clip, adamw), ...)`. It is a valid link of an outer
    chain, but cannot see its neighbours. Earlier links get unreduced gradients, so an outer clip is
    per device and an outer `apply_if_finite` can branch differently on each. Later links get
    rounded differences, so 16-bit weights lose the benefit of their masters.

    Example:
        >>> import jax, jax.numpy as jnp, jaxzero, optax
        >>> mesh = jax.make_mesh((jax.device_count(),), ("data",))
        >>> tx = jaxzero.zero(optax.sgd(0.5), "data", mesh=mesh)
        >>> params = jnp.ones(3, jnp.bfloat16)
        >>> params, state = tx.step(params, tx.init(params), params)
        >>> params.tolist()
        [0.5, 0.5, 0.5]

    Args:
        optimizer: Any optax transformation.
        axis_name: The data-parallel mesh axis, or a tuple of them.
        mesh: Needed only outside `pmap` and `shard_map`, and not under `jax.set_mesh`. An
            `AbstractMesh` serves for `jaxzero.plan`.
        stage: 1 all-reduces each gradient and keeps a slice. 2 reduces each bucket with one
            `psum_scatter`. 3 also keeps the parameters as shares; see `shard_params`.
        group_bucket_size: The most elements in one grouped collective, in both directions. 0 or 1
            groups nothing, and "auto" is the measured best for the backend. Results do not depend
            on it.
        reduction: How the devices' gradients combine: "mean", "sum", or "none" if they are final.
        reduce_dtype: The dtype in which gradients are summed. Float64 and complex ones keep theirs.
        transport: "all_to_all" sends gradients in their own dtype and sums them on arrival, which
            halves the bytes of 16-bit ones. Stage 1 does not use it.
        replica_axis: A second data-parallel axis, over which gradients are reduced and the state is
            repeated.
        loss_scale: For float16: a number, "dynamic" or a `DynamicLossScale`.
        skip_nonfinite: Whether every device skips a step whose gradients hold inf or NaN. It is on
            by default with a loss scale, and off without.
    """
    if not (callable(getattr(optimizer, "init", None)) and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer is {optimizer!r:.60}, not an optax transformation. Pass one such as "
            "optax.adamw(3e-4)."
        )
    if isinstance(optimizer, ZeroTransformation):
        raise ValueError("optimizer is sharded already. Wrap it in jaxzero.zero only once.")
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    context = DistContext(
        axis_name,
        mesh=mesh,
        stage=stage,
        group_bucket_size=group_bucket_size,
        reduction=reduction,
        reduce_dtype=reduce_dtype,
        transport=transport,
        replica_axis=replica_axis,
        loss_scale=loss_scale,
        skip_nonfinite=skip_nonfinite,
    )
    engine = Engine(optimizer, context)
    return ZeroTransformation(engine.init, engine.update)
