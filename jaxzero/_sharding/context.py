"""The settings of a sharded optimizer, validated once."""

import dataclasses
import math
import numbers
from typing import Any, Literal

import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from jaxzero._sharding.memory import require_host_memory
from jaxzero._sharding.types import Axes, Specs

DEFAULT_BUCKET_SIZE = 5_000_000_000
_FLOAT32 = jnp.finfo(jnp.float32)


def require(valid: bool, setting: str, value: object, wanted: str) -> None:
    """Raises a `ValueError` unless `valid`. The message says that `wanted` should be passed."""
    if not valid:
        raise ValueError(f"{setting}={value!r} is not valid. Pass {wanted}.")


def is_count(value: object, least: int) -> bool:
    """Whether `value` is an integer of at least `least`. A bool does not count as one."""
    integral = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return integral and int(value) >= least  # type: ignore[call-overload]


def _is_scale(value: Any) -> bool:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return real and float(_FLOAT32.tiny) <= value <= float(_FLOAT32.max)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DynamicLossScale:
    """A loss scale that shrinks on overflow and grows while gradients stay finite.

    Attributes:
        initial_scale: The scale of the first step.
        growth_interval: The number of finite steps in a row after which the scale grows.
        factor: What the scale is multiplied by to grow, and divided by to shrink.
        min_scale: The scale never shrinks below this.
        max_scale: The scale never grows above this.
    """

    initial_scale: float = 2.0**15
    growth_interval: int = 2000
    factor: float = 2.0
    min_scale: float = 1.0
    max_scale: float = 2.0**24

    def __post_init__(self) -> None:
        for name in ("initial_scale", "factor", "min_scale", "max_scale"):
            value = getattr(self, name)
            require(_is_scale(value), name, value, "a positive number that float32 can hold")
        require(self.factor > 1, "factor", self.factor, "a number above 1")
        interval = self.growth_interval
        counts = is_count(interval, 1) and interval < 2**31
        require(counts, "growth_interval", interval, "a number of steps from 1 to 2**31 - 1")
        require(
            self.min_scale <= self.initial_scale <= self.max_scale,
            "initial_scale",
            self.initial_scale,
            f"a scale from min_scale={self.min_scale} to max_scale={self.max_scale}, or move those",
        )


@dataclasses.dataclass(frozen=True)
class DistContext:
    """The settings of one sharded optimizer, as `tx.context`. `zero` describes each of them."""

    axis_name: str | Axes
    _: dataclasses.KW_ONLY
    mesh: Mesh | AbstractMesh | None = None
    stage: int = 2
    group_bucket_size: int | Literal["auto"] = DEFAULT_BUCKET_SIZE
    reduction: Literal["mean", "sum", "none"] = "mean"
    reduce_dtype: DTypeLike = jnp.float32
    transport: Literal["auto", "psum_scatter", "all_to_all"] | None = None
    replica_axis: str | Axes | None = None
    loss_scale: float | Literal["dynamic"] | DynamicLossScale | None = None
    skip_nonfinite: bool | None = None
    param_specs: Specs = dataclasses.field(default=None, hash=False)
    offload: bool = False
    devices_per_node: int | None = None
    internode_gbps: float = 400
    internode_dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        self._check_nodes()
        self._check_axes()
        self._check_collectives()
        self._check_loss_scale()
        self._check_offload()

    @property
    def shard_axes(self) -> Axes:
        """The axes that the state is sharded over."""
        return _as_axes(self.axis_name)

    @property
    def replica_axes(self) -> Axes:
        """The data-parallel axes that the state is replicated over."""
        return _as_axes(self.replica_axis)

    @property
    def data_axes(self) -> Axes:
        """Every axis that the batch is split over."""
        return self.replica_axes + self.shard_axes

    @property
    def has_scaler(self) -> bool:
        """Whether the state holds a loss scale and counts skipped steps."""
        return self.loss_scale is not None or bool(self.skip_nonfinite)

    def _settle(self, setting: str, value: object) -> None:
        object.__setattr__(self, setting, value)

    def _check_nodes(self) -> None:
        count, speed, dtype = self.devices_per_node, self.internode_gbps, self.internode_dtype
        wanted = "a number of devices, 1 or more, or None to read it from the devices"
        require(count is None or is_count(count, 1), "devices_per_node", count, wanted)
        require(_is_scale(speed), "internode_gbps", speed, "a positive number of gigabits a second")
        if dtype is not None:
            self._settle("internode_dtype", name := _dtype_name(dtype))
            wanted = '"bfloat16", "int8", "int4", or None to send gradients exactly'
            require(name in ("bfloat16", "int8", "int4"), "internode_dtype", dtype, wanted)

    def _check_axes(self) -> None:
        for setting in ("axis_name", "replica_axis"):
            value = getattr(self, setting)
            if isinstance(value, list):
                self._settle(setting, value := tuple(value))
            names = value if isinstance(value, tuple) else (value,)
            named = bool(names) and all(isinstance(name, str) and name for name in names)
            absent = value is None and setting == "replica_axis"
            require(named or absent, setting, value, "a mesh axis's name, or a tuple of them")
        if len(set(self.data_axes)) < len(self.data_axes):
            raise ValueError(
                f"axis_name={self.axis_name!r} and replica_axis={self.replica_axis!r} name an "
                "axis twice. Give each mesh axis once."
            )
        if self.mesh is not None:
            is_mesh = isinstance(self.mesh, Mesh | AbstractMesh)
            require(is_mesh, "mesh", self.mesh, "a jax.sharding.Mesh, as from jax.make_mesh")
            require_axes(self, self.mesh)

    def _check_collectives(self) -> None:
        require(is_count(self.stage, 1) and self.stage <= 3, "stage", self.stage, "1, 2 or 3")
        size = self.group_bucket_size
        if isinstance(size, float) and math.isfinite(size) and size.is_integer():
            self._settle("group_bucket_size", size := int(size))  # As in 5e8.
        valid = is_count(size, 0) or (isinstance(size, str) and size == "auto")
        require(valid, "group_bucket_size", size, 'a number of elements, 0 or more, or "auto"')
        valid = self.reduction in ("mean", "sum", "none")
        require(valid, "reduction", self.reduction, '"mean", "sum" or "none"')
        if self.transport is None:
            self._settle("transport", "auto" if size == "auto" else "psum_scatter")
        valid = self.transport in ("auto", "psum_scatter", "all_to_all")
        require(valid, "transport", self.transport, '"auto", "psum_scatter" or "all_to_all"')

        offered = ["bfloat16", "float16", "float32"] + ["float64"] * (
            jnp.result_type(float) == jnp.float64
        )
        name = _dtype_name(self.reduce_dtype)
        require(name in offered, "reduce_dtype", self.reduce_dtype, " or ".join(offered))
        self._settle("reduce_dtype", jnp.dtype(self.reduce_dtype))

    def _check_loss_scale(self) -> None:
        scale, skip = self.loss_scale, self.skip_nonfinite
        if isinstance(scale, str) and scale == "dynamic":
            self._settle("loss_scale", scale := DynamicLossScale())
        dynamic = isinstance(scale, DynamicLossScale)
        wanted = 'a positive number, "dynamic", a jaxzero.DynamicLossScale or None'
        require(scale is None or dynamic or _is_scale(scale), "loss_scale", scale, wanted)
        require(skip is None or isinstance(skip, bool), "skip_nonfinite", skip, "True or False")
        if dynamic and skip is False:
            raise ValueError(
                "A dynamic loss_scale finds its level by overflowing, so it cannot go with "
                "skip_nonfinite=False. Leave skip_nonfinite out, or pass a fixed loss_scale."
            )
        if skip is None:
            self._settle("skip_nonfinite", scale is not None)

    def _check_offload(self) -> None:
        require(isinstance(self.offload, bool), "offload", self.offload, "True or False")
        if self.offload and isinstance(self.mesh, Mesh):
            require_host_memory(self.mesh)


def require_axes(context: DistContext, mesh: Mesh | AbstractMesh) -> None:
    """Refuses a mesh that lacks one of the context's axes, or that its nodes do not divide."""
    if (count := context.devices_per_node) and mesh.size > count and mesh.size % count:
        raise ValueError(
            f"devices_per_node={count} does not divide the mesh's {mesh.size} devices. Pass the "
            "number of the mesh's devices that each node has."
        )
    for axis in context.data_axes:
        if axis not in mesh.axis_names:
            setting = "axis_name" if axis in context.shard_axes else "replica_axis"
            raise ValueError(
                f"{setting} names the unknown axis {axis!r}; the axes here are {mesh.axis_names}. "
                "Pass the name that was given to jax.make_mesh, or to jax.pmap as axis_name."
            )


def _dtype_name(dtype: Any) -> str | None:
    try:
        return None if dtype is None else jnp.dtype(dtype).name
    except TypeError:
        return None


def _as_axes(names: str | Axes | None) -> Axes:
    return (names,) if isinstance(names, str) else names or ()
