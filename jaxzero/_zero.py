"""`zero`, and the transformation that it returns."""

from collections.abc import Callable
from types import MethodType
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from jaxzero._optimizer import init, specs, update
from jaxzero._optimizer.guard import checked_update
from jaxzero._optimizer.loss_scale import LossScaleState, check_scaler, scale_of
from jaxzero._optimizer.params import shard_params
from jaxzero._optimizer.state import is_state, require_state
from jaxzero._optimizer.unshard import Unsharded, unshard
from jaxzero._optimizer.wrapped import Wrapped
from jaxzero._sharding.context import DEFAULT_BUCKET_SIZE, DistContext, DynamicLossScale
from jaxzero._sharding.dtypes import at_least_float32
from jaxzero._sharding.types import Grads, Masters, OptState, Params, PyTree, Specs
from jaxzero._step import gather, transforms


class ZeroTransformation(optax.GradientTransformationExtraArgs):
    """What `zero` returns: `init` and `update` as in optax, and the methods below."""

    __slots__ = ()

    @property
    def context(self) -> DistContext:
        """The settings that `zero` was given."""
        return wrapped_of(self).context

    def step(
        self, grads: Grads, state: OptState, params: Params, **extra: Any
    ) -> tuple[Params, OptState]:
        """`(params, state)` after one step: `update` and `optax.apply_updates` in one.

        The new weights are gathered straight into the result with no add, so a step that donates
        `params` and `state` reuses their buffers.
        """
        return update.step(wrapped_of(self), grads, state, params, extra)

    def partition_specs(self, tree: PyTree) -> Specs:
        """The `in_specs` and `out_specs` for any pytree that holds a state or parameters.

        A state and stage-3 shards get their own specs. With `param_specs`, so does any part of
        `tree` that looks like the parameters. Every other leaf gets `PartitionSpec()`. Model axes
        that `param_specs` does not declare are left out, as `shard_map` leaves them to the
        compiler.
        """
        return specs.partition_specs(self.context, tree)

    def shardings(self, tree: PyTree) -> PyTree:
        """`partition_specs` as `NamedSharding`s, with every model axis, declared or not.

        Example:
            >>> import jax, jax.numpy as jnp, jaxzero, optax
            >>> mesh = jax.sharding.Mesh(jax.devices(), ("data",))
            >>> tx = jaxzero.zero(optax.adam(0.1), "data", mesh=mesh)
            >>> params = tx.shard_params(jnp.ones(8 * mesh.size))
            >>> state = tx.init(params)
            >>> step = jax.jit(tx.step, out_shardings=tx.shardings((params, state)))
            >>> step(params, state, params)[1][0].mu.sharding.spec == jax.P("data")
            True
        """
        return specs.shardings(self.context, tree)

    def unshard(self, params: Params, state: OptState) -> Unsharded:
        """The float32 weights and the plain optax state, at their true shapes.

        A leaf stays sharded where N divides it, and else keeps only the model's own sharding. Call
        this outside mapped functions. It takes the stacked trees of `jax.pmap` as they are.
        """
        return unshard(self.context, params, state)

    def shard(
        self,
        params: Params,
        *,
        masters: Masters = None,
        inner_state: OptState = None,
        loss_scale: LossScaleState | float | None = None,
    ) -> OptState:
        """The inverse of `unshard`, wherever `init` works. What is left out starts as in `init`.

        Args:
            params: The parameters that training goes on with.
            masters: Float32 weights of which `params` is the cast. Where they are not, `params`
                wins, with a warning.
            inner_state: A state of the wrapped optimizer, as from a run with plain optax.
            loss_scale: From `unshard`, or a number.
        """
        return init.shard(wrapped_of(self), params, masters, inner_state, loss_scale)

    def shard_params(self, params: Params, *, stacked: PyTree = None) -> Params:
        """The parameters as this stage keeps them: shards at stage 3, and else arrays on the mesh.

        Both follow `param_specs`. Host arrays are sent a shard at a time. Under `jit`, a model can
        be initialised straight into its shards.

        Args:
            params: Plain arrays, or their shapes.
            stacked: A mask, as for `optax.masked`, of the leaves whose first dimension is scanned
                over and so must not be split.
        """
        return shard_params(self.context, params, stacked)

    def value_and_grad(
        self, loss_fn: Callable[..., Any], has_aux: bool = False
    ) -> Callable[..., tuple[Any, Grads]]:
        """`jax.value_and_grad` for an unedited `loss_fn`, at any stage, as `train_step` runs it.

        Shards among the arguments are gathered where they are used, and each gradient is reduced
        where it is produced. The gradients are shards, for `update` and `step`. Under plain `jit`,
        `loss_fn` sees the whole batch, which is taken to be its first array argument after the
        parameters. Inside `pmap` or `shard_map`, it is the device's own loss, and the parameters
        need no `pcast`.

        Example:
            >>> import jax, jax.numpy as jnp, jaxzero, optax
            >>> mesh = jax.sharding.Mesh(jax.devices(), ("data",))
            >>> tx = jaxzero.zero(optax.sgd(0.25), "data", mesh=mesh, stage=3)
            >>> params = tx.shard_params(jnp.ones(3))
            >>> loss, grads = jax.jit(tx.value_and_grad(lambda w: w @ w))(params)
            >>> tx.gather(tx.step(grads, tx.init(params), params)[0]).tolist()
            [0.5, 0.5, 0.5]
        """
        return transforms.value_and_grad(self.context, loss_fn, has_aux)

    def gather_on_use(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """An unedited `fn` that takes stage-3 shards, for evaluation, sampling or a teacher.

        Each is gathered just before it is used. Call the result under `jit`.
        """
        return transforms.gather_on_use(self.context, fn)

    def gather(self, subtree: Params) -> Params:
        """`subtree` with every shard gathered, by one `all_gather` for each bucket.

        Its transpose is the bucketed reduce-scatter. The model's own sharding stays. Plain arrays
        pass through, so one model serves every stage.
        """
        return gather.gather(self.context, subtree, [])[0]

    def layer(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn(params, *args)`, with `params` gathered just in time and dropped afterwards.

        The backward pass gathers them again and repeats `fn`, as under `jax.checkpoint`.
        """
        return gather.layer(self.context, fn)

    def scale_loss(self, loss: jax.Array, state: Any) -> jax.Array:
        """`loss` times the current loss scale, in float32. `update` and `step` undo that."""
        found = [x for x in jax.tree.leaves(state, is_leaf=is_state) if is_state(x)]
        scaler = require_state(found[0] if len(found) == 1 else state).zero_scaler
        check_scaler(self.context, scaler)
        loss = at_least_float32(jnp.asarray(loss))
        return loss * jnp.asarray(scale_of(scaler), jnp.result_type(loss, 1.0))


def wrapped_of(tx: Any) -> Wrapped:
    """The optimizer and settings of `tx`.

    They are reached through `init`, because JAX may rebuild the tuple and drop any attribute.
    """
    wrapped = getattr(getattr(tx, "init", None), "__self__", None)
    if not isinstance(wrapped, Wrapped):
        raise TypeError(
            f"tx is a {type(tx).__name__}, not what jaxzero.zero returned. Wrap the whole "
            "optimizer: jaxzero.zero(optax.chain(...), axis_name)."
        )
    return wrapped


def zero(
    optimizer: optax.GradientTransformation,
    axis_name: str | tuple[str, ...],
    *,
    mesh: Mesh | AbstractMesh | None = None,
    stage: int = 2,
    group_bucket_size: int | Literal["auto"] = DEFAULT_BUCKET_SIZE,
    reduction: Literal["mean", "sum", "none"] = "mean",
    reduce_dtype: DTypeLike = jnp.float32,
    transport: Literal["auto", "psum_scatter", "all_to_all"] | None = None,
    replica_axis: str | tuple[str, ...] | None = None,
    loss_scale: float | Literal["dynamic"] | DynamicLossScale | None = None,
    skip_nonfinite: bool | None = None,
    param_specs: Specs | Callable[[Params], Specs] = None,
    offload: bool = False,
    devices_per_node: int | None = None,
    internode_gbps: float = 400,
    internode_dtype: DTypeLike | None = None,
) -> ZeroTransformation:
    """Keeps one N-th of an optimizer's state on each of N devices.

    The result computes what `optimizer` computes on one device from float32 weights and the
    combined gradient. Inside `pmap` or `shard_map`, give it each device's own gradients. Under
    plain `jit`, give it the global ones.

    Wrap the whole optimizer, as in `zero(chain(clip, adamw), ...)`. It is also valid inside other
    optax transformations, and `update` refuses those that would change the result: a clip of one
    device's gradient before it, or a scaling of 16-bit weights' rounded updates after it.

    Example:
        >>> import jax, jax.numpy as jnp, jaxzero, optax
        >>> mesh = jax.sharding.Mesh(jax.devices(), ("data",))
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
            `psum_scatter`. 3 also keeps the parameters as shards; see `shard_params`.
        group_bucket_size: The most elements in one grouped collective, in both directions. 0 or 1
            groups nothing, and "auto" is the measured best for the backend. Results do not depend
            on it.
        reduction: How the devices' gradients combine: "mean", "sum", or "none" if they are final.
        reduce_dtype: The dtype in which gradients are summed. Float64 and complex ones keep theirs.
        transport: "psum_scatter" is one reduce-scatter for each bucket. "all_to_all" sends
            gradients in their own dtype and sums them on arrival, which halves the bytes of 16-bit
            ones. "auto" chooses by the backend and its topology, and is the default with "auto"
            buckets. Across nodes it sends in two levels: inside each node, and between them. Every
            one sums in `reduce_dtype`. Within one node, stage 1 always all-reduces.
        replica_axis: A second data-parallel axis, over which gradients are reduced and the state is
            replicated.
        loss_scale: For float16: a number, "dynamic" or a `DynamicLossScale`.
        skip_nonfinite: Whether every device skips a step whose gradients hold inf or NaN. It is on
            by default with a loss scale, and off without.
        param_specs: How the model itself shards its parameters: a tree of `PartitionSpec`s, a
            prefix of one, or a function from the parameters to one. A model axis is tensor
            parallelism, and a data axis experts or FSDP, as `train_step`'s `per_device` says. By
            default, model axes are read from the arrays that `init` or `shard_params` is given.
        offload: Keep the masters and the optimizer's state in pinned host memory, and stream them
            through the device in each step. Not under `pmap`.
        devices_per_node: How many consecutive devices of the mesh have fast links between them. By
            default it is read from the devices: an NVLink domain, a TPU slice, or a CPU process.
            Give it for a plan, and for devices that are only compiled for.
        internode_gbps: The gigabits a second that one node can send. It guides the choices of a
            memory budget.
        internode_dtype: What gradients are rounded to while they cross between nodes: "bfloat16",
            "int8" or "int4". Sums are still taken in `reduce_dtype`, and no weight is rounded.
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
        param_specs=param_specs,
        offload=offload,
        devices_per_node=devices_per_node,
        internode_gbps=internode_gbps,
        internode_dtype=internode_dtype,
    )
    wrapped = Wrapped(optax.with_extra_args_support(optimizer), context)
    return ZeroTransformation(MethodType(init.init, wrapped), MethodType(checked_update, wrapped))
