"""The devices that share an optimizer, as seen from where a call is made."""

import dataclasses
import math
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxzero._core.buckets import BucketLimits, bucket_limits
from jaxzero._core.compat import ambient_mesh, platform_of, vary, varying_axes
from jaxzero._core.context import Axes, DistContext, require_axes


@dataclasses.dataclass(frozen=True)
class Group:
    """Settings resolved against a mesh.

    Inside `pmap` or `shard_map` the group is `mapped`, and arrays are one device's own. Outside,
    they are global. `opened` names the axes that jaxzero mapped itself, for a caller outside.
    """

    context: DistContext
    mesh: Mesh | AbstractMesh
    mapped: bool
    opened: Axes = ()

    @property
    def axes(self) -> Axes:
        return self.context.shard_axes

    @property
    def uniform_axes(self) -> Axes:
        """The mapped axes along which all devices work on one and the same optimizer step."""
        return self.opened or self.context.data_axes

    @property
    def n(self) -> int:
        """The number of shares."""
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def workers(self) -> int:
        """The number of devices with a gradient of their own, replicas included."""
        return math.prod(self.mesh.shape[axis] for axis in self.context.data_axes)

    @property
    def model_axes(self) -> frozenset[str]:
        """The mesh's other axes, over which a model may be split."""
        split = {axis for axis, size in self.mesh.shape.items() if size > 1}
        return frozenset(split - set(self.context.data_axes))

    @property
    def platform(self) -> str:
        return platform_of(self.mesh)

    @property
    def limits(self) -> BucketLimits:
        networked = self.platform == "cpu" and jax.process_count() > 1
        return bucket_limits(self.context.group_bucket_size, "gloo" if networked else self.platform)

    def index(self) -> jax.Array:
        """Which share is this device's."""
        return lax.axis_index(self.axes)

    def is_checked(self) -> bool:
        """Whether the enclosing `shard_map` types its values as varying or invariant."""
        return self.mapped and bool(varying_axes(self.index()))

    def own(self, x: Any) -> Any:
        """Types `x` as a share."""
        return vary(x, self.axes)

    def sharding(self, axis: int | None) -> NamedSharding:
        return NamedSharding(self.mesh, spec_of(self.axes, axis))


def spec_of(axes: Axes, axis: int | None) -> P:
    """The spec of an array whose `axis` is split over the mesh's `axes`."""
    return P() if axis is None else P(*[None] * axis, axes)


def locate(context: DistContext) -> Group:
    """The group that a call made here addresses."""
    ambient = ambient_mesh()
    manual = ambient.abstract_mesh.manual_axes
    if manual:
        require_axes(context, ambient)
        unmapped = [axis for axis in context.data_axes if axis not in manual]
        if unmapped:
            raise ValueError(
                f"This shard_map is manual over {tuple(manual)}, but not over {unmapped[0]!r}. "
                "Add that axis to its axis_names, or call the optimizer outside it."
            )
        return Group(context, ambient.abstract_mesh, mapped=True)

    mesh = ambient if context.mesh is None else context.mesh
    if mesh.empty:
        raise ValueError(
            f"There is no mesh to find the axis {context.axis_name!r} in. Pass mesh= to "
            "jaxzero.zero, set one with jax.set_mesh, or make this call inside jax.pmap or "
            "jax.shard_map."
        )
    require_axes(context, mesh)
    if isinstance(mesh, AbstractMesh) and mesh.shape == ambient.shape:
        mesh = ambient
    return Group(context, mesh, mapped=False)
