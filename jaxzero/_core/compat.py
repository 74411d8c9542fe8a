"""The parts of JAX that differ between releases, or are likely to."""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, set_current_trace
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

NO_MESH = AbstractMesh((), ())
# Where XLA splits the result of `x.at[i].set(y)` but not `x`, it also changes an element at the
# edge of another device's part. A barrier on `x` prevents that.
MISPLACES_ONE_UPDATE = jax.__version_info__ < (0, 12)


def varying_axes(x: Any) -> frozenset[str]:
    """The axes over which `shard_map` has typed `x` as varying. Empty when checking is off."""
    kind = getattr(jax.typeof(x), "manual_axis_type", None)
    return frozenset() if kind is None else kind.varying


def vary(x: Any, axes: Iterable[str]) -> Any:
    """Types `x` as varying over `axes`, where it is not already."""
    missing = frozenset(axes) - varying_axes(x)
    return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def barrier(arrays: Sequence[Any]) -> list[Any]:
    """`optimization_barrier`, which by itself would make every array vary like all the others."""
    out, by_type = list(arrays), collections.defaultdict(list)
    for i, x in enumerate(arrays):
        if isinstance(jax.typeof(x), jax.core.ShapedArray):
            by_type[varying_axes(x)].append(i)
    for members in by_type.values():
        for i, x in zip(members, lax.optimization_barrier([out[i] for i in members]), strict=True):
            out[i] = x
    return out


def unreduced_axes(x: Any) -> frozenset[str]:
    """The axes over which `x` is typed as a sum that has yet to be taken."""
    aval = jax.typeof(x)
    return frozenset(aval.sharding.spec.unreduced | aval.manual_axis_type.unreduced)


def reduced_axes(x: Any) -> frozenset[str]:
    """The axes over which `x` is replicated, and typed so that its gradient is unreduced."""
    aval = jax.typeof(x)
    return frozenset(aval.sharding.spec.reduced | aval.manual_axis_type.reduced)


def own_term(x: Any) -> Any:
    """This device's term of an unreduced sum, typed as varying. `lax.pcast` has no such cast."""
    return _own_term.bind(x) if jax.typeof(x).manual_axis_type.unreduced else x


def _own_term_type(aval: Any) -> Any:
    kind = aval.manual_axis_type
    return aval.update(manual_axis_type=type(kind)(varying=kind.varying | kind.unreduced))


_own_term = Primitive("own_term")
_own_term.def_abstract_eval(_own_term_type)
mlir.register_lowering(_own_term, lambda context, x: [x])
if jax.__version_info__ >= (0, 11):  # There an unreduced array wraps a varying one.
    vars(_own_term).update(
        is_high=lambda aval: aval.is_high, to_lojax=lambda x: jax.typeof(x).lower_val(x)[0]
    )


def is_typed_as_sharded(x: Any) -> bool:
    return any(jax.typeof(x).sharding.spec.partitions)


def on_current_mesh(x: Any) -> Any:
    """`x` with no Explicit axis in its type, on a mesh whose axes may have changed their types."""
    if not jax.typeof(x).sharding.mesh.explicit_axes:
        return x
    return jax.reshard(x, NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec()))


def ambient_mesh() -> Mesh | AbstractMesh:
    """The mesh of `jax.set_mesh`, or of the enclosing mapped function. It may be empty."""
    abstract = jax.sharding.get_abstract_mesh()
    try:
        concrete = jax.sharding.get_mesh()
    except ValueError:  # Devices are hidden while tracing.
        return abstract
    return concrete if not concrete.empty and concrete.abstract_mesh == abstract else abstract


def platform_of(mesh: Mesh | AbstractMesh) -> str:
    """ "cpu", "gpu" or "tpu". A mesh that names no device stands for the default backend."""
    device = mesh.abstract_mesh.abstract_device
    # JAX 0.10.0 gives no platform, only a kind such as "cpu" or "TPU v5 lite".
    kind = jax.default_backend() if device is None else device.device_kind.lower()
    return next((platform for platform in ("cpu", "tpu") if kind.startswith(platform)), "gpu")


def open_jaxpr(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr and its constants. `ClosedJaxpr` and `Jaxpr` are one class from JAX 0.11 on."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def remat_params(eqn: JaxprEqn) -> dict[str, Any] | None:
    """The body and settings of a remat that is yet to be differentiated, `jax_remat3`'s too."""
    if eqn.primitive.name in ("checkpoint", "remat2"):
        return None if eqn.params["differentiated"] else eqn.params
    held = eqn.params.values() if eqn.primitive.name == "call_hi_primitive" else ()
    remat = next((x for x in held if type(x).__name__ == "RematTraced"), None)
    prevent_cse = getattr(remat, "prevent_cse", True)
    return remat and {"jaxpr": remat.jaxpr, "policy": remat.policy, "prevent_cse": prevent_cse}


def manual_axes_of(params: Mapping[str, Any]) -> frozenset[str]:
    """The axes that a `shard_map` with these parameters maps over."""
    return params["newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"]


def scan_operands(eqn: JaxprEqn) -> tuple[int, int]:
    """A scan's numbers of constants and carries, told by rank as its parameters keep changing."""
    body, _ = open_jaxpr(eqn.params["jaxpr"])

    def unsliced(outer: Any, inner: Any) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carries = unsliced(eqn.outvars, body.outvars)
    return unsliced(eqn.invars, body.invars) - carries, carries


def tracing_beside(x: Any) -> contextlib.AbstractContextManager[Any]:
    """Adds operations to the program that the tracer `x` is of, outside any branch begun since."""
    return set_current_trace(x._trace)


@contextlib.contextmanager
def tracing_on(mesh: AbstractMesh) -> Iterator[None]:
    """`use_abstract_mesh`, which by itself refuses a mesh of another size than the current one."""
    with jax.sharding.use_abstract_mesh(NO_MESH), jax.sharding.use_abstract_mesh(mesh):
        yield
