"""Thin wrappers over the parts of JAX's public API that differ between releases, or are likely to.

Most of them concern the types that `shard_map` gives to arrays. Along each mesh axis, an array is:

    invariant    the same on every device
    varying      possibly different on each device
    unreduced    one term of a sum over the devices, which has yet to be taken
    reduced      the same on every device, and its gradient is unreduced

What relies on JAX's private parts belongs in `internals`.
"""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, get_opaque_trace_state
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

NO_MESH = AbstractMesh((), ())
# This is a bug of older releases. If XLA shards the result of `x.at[i].set(y)` but not `x`, it also
# changes an element at the edge of another device's shard. A barrier on `x` prevents that.
MISPLACES_ONE_UPDATE = jax.__version_info__ < (0, 12)


def varying_axes(x: Any) -> frozenset[str]:
    """Returns the axes over which `x` is typed as varying. With `check_vma=False` it is empty."""
    kind = getattr(jax.typeof(x), "manual_axis_type", None)
    return frozenset() if kind is None else kind.varying


def vary(x: Any, axes: Iterable[str]) -> Any:
    """Types `x` as varying over `axes`, where it is not already."""
    missing = frozenset(axes) - varying_axes(x)
    return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def barrier(arrays: Sequence[Any]) -> list[Any]:
    """Applies `lax.optimization_barrier`, and keeps the type of every array.

    A single barrier would make each array vary over the axes of all the others. So there is one
    barrier for each set of varying axes.
    """
    out, by_type = list(arrays), collections.defaultdict(list)
    for i, x in enumerate(arrays):
        if isinstance(jax.typeof(x), jax.core.ShapedArray):
            by_type[varying_axes(x)].append(i)
    for members in by_type.values():
        for i, x in zip(members, lax.optimization_barrier([out[i] for i in members]), strict=True):
            out[i] = x
    return out


def unreduced_axes(x: Any) -> frozenset[str]:
    aval = jax.typeof(x)
    return frozenset(aval.sharding.spec.unreduced | aval.manual_axis_type.unreduced)


def reduced_axes(x: Any) -> frozenset[str]:
    aval = jax.typeof(x)
    return frozenset(aval.sharding.spec.reduced | aval.manual_axis_type.reduced)


def is_typed_as_sharded(x: Any) -> bool:
    return any(jax.typeof(x).sharding.spec.partitions)


def on_current_mesh(x: Any) -> Any:
    """Returns `x` replicated on the current mesh, if its type names a mesh with Explicit axes.

    JAX refuses to mix arrays of two meshes that differ only in the types of their axes.
    """
    if not jax.typeof(x).sharding.mesh.explicit_axes:
        return x
    return jax.reshard(x, NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec()))


def ambient_mesh() -> Mesh | AbstractMesh:
    """Returns the mesh of `jax.set_mesh` or of the enclosing `shard_map`. It may be empty."""
    abstract = jax.sharding.get_abstract_mesh()
    try:
        concrete = jax.sharding.get_mesh()
    except ValueError:  # Devices are hidden while tracing.
        return abstract
    return concrete if not concrete.empty and concrete.abstract_mesh == abstract else abstract


def is_tracing() -> bool:
    """Whether the caller runs under a transformation, such as `jit` or `scan`."""
    with jax.core.eval_context():
        top_level = get_opaque_trace_state()
    return get_opaque_trace_state() != top_level


def platform_of(mesh: Mesh | AbstractMesh) -> str:
    """Returns "cpu", "gpu" or "tpu". For a mesh that names no device, it is JAX's default."""
    device = mesh.abstract_mesh.abstract_device
    # JAX 0.10.0 gives no platform, only a kind such as "cpu" or "TPU v5 lite".
    kind = jax.default_backend() if device is None else device.device_kind.lower()
    return next((platform for platform in ("cpu", "tpu") if kind.startswith(platform)), "gpu")


def open_jaxpr(jaxpr: Any) -> tuple[Any, list[Any]]:
    """Returns a jaxpr and its constants. From JAX 0.11 on, a `ClosedJaxpr` is a `Jaxpr`."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def manual_axes_of(params: Mapping[str, Any]) -> frozenset[str]:
    """Returns the axes that a `shard_map` with these parameters maps over."""
    return params["newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"]


def scan_operands(eqn: JaxprEqn) -> tuple[int, int]:
    """Returns how many constants and how many carries a scan has.

    The parameters that say so differ between releases. But these are the only operands and results
    that have the same rank inside the body as outside it.
    """
    body, _ = open_jaxpr(eqn.params["jaxpr"])

    def unsliced(outer: Any, inner: Any) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carries = unsliced(eqn.outvars, body.outvars)
    return unsliced(eqn.invars, body.invars) - carries, carries


@contextlib.contextmanager
def tracing_on(mesh: AbstractMesh) -> Iterator[None]:
    """Works like `use_abstract_mesh`, but accepts a mesh of another size than the current one."""
    with jax.sharding.use_abstract_mesh(NO_MESH), jax.sharding.use_abstract_mesh(mesh):
        yield
