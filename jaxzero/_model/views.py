"""The mesh as a loss sees it, when it is traced on the whole batch.

Auto axes take any model. On Explicit axes, a model with no annotations fails at `table[tokens]`,
while one with `out_sharding=` needs those very types. Nothing shows which kind a model is, so it is
traced under one *view* of the mesh after another until one works. Views differ in speed only.
"""

import dataclasses
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxzero._core.compat import tracing_on
from jaxzero._core.group import Group
from jaxzero._core.placement import is_concrete
from jaxzero._core.sharding import others, restricted
from jaxzero._core.types import Axes, PyTree
from jaxzero._ir.verify import MalformedGraphError
from jaxzero._passes.microbatches import InseparableError

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class View:
    """The mesh of `caller` with some Explicit axes made Auto, which is that of `group`.

    Attributes:
        types_weights: Whether a weight's type has the data axes that it is stored with.
        splits_batch: If not, every device computes with all the rows.
    """

    caller: Group
    group: Group
    types_weights: bool = False
    splits_batch: bool = True

    def enter(self, tree: PyTree) -> PyTree:
        """The caller's arrays, with the types that they have in this view. Nothing moves."""
        mesh = self.group.mesh.abstract_mesh

        def retyped(x: Any) -> Any:
            if not (isinstance(x, jax.core.Tracer) or is_concrete(x)):
                return x
            sharding = jax.typeof(x).sharding
            if sharding.mesh.empty or sharding.mesh == mesh:
                return x
            spec = restricted(sharding.spec, mesh.explicit_axes)
            return jax.reshard(x, NamedSharding(mesh, spec))

        return jax.tree.map(retyped, tree) if self.group != self.caller else tree

    def leave(self, x: jax.Array, spec: P) -> jax.Array:
        """`x`, which is laid out as `spec`, with the type that the caller expects of that."""
        mesh = self.caller.mesh.abstract_mesh
        if self.group == self.caller:
            return x
        with tracing_on(mesh):
            return jax.reshard(x, NamedSharding(mesh, restricted(spec, mesh.explicit_axes)))


def in_first_view(caller: Group, fn: Callable[[View], T], prefer_types: bool = False) -> T:
    """`fn(view)`, for the first view in which it does not fail.

    Auto axes come first, since the compiler then also splits what has no type to go by, such as a
    dropout mask. With `prefer_types`, the caller's own types do.
    """
    errors: list[Exception] = []
    for view in sorted(_views(caller), key=lambda view: prefer_types and view.group != caller):
        try:
            with tracing_on(view.group.mesh.abstract_mesh):
                result = fn(view)
        except (NameError, InseparableError, MalformedGraphError):  # The same in every view.
            raise
        except Exception as error:
            errors.insert(0 if view == View(caller, caller) else len(errors), error)
            continue
        if not view.splits_batch:
            logging.getLogger("jaxzero").warning(
                "Every device computes the loss of the whole batch, since it cannot be traced with "
                "the batch split over Explicit axes. Use a mesh of Auto axes, or mend this: %s",
                _most_telling(errors),
            )
        return result
    raise _most_telling(errors)


def _views(caller: Group) -> Iterator[View]:
    explicit = tuple(caller.mesh.abstract_mesh.explicit_axes)
    yield View(caller, _with_auto(caller, explicit))
    if explicit:
        yield View(caller, caller)
        yield View(caller, caller, types_weights=True)
        data = others(explicit, others(explicit, caller.context.data_axes))
        if 0 < len(data) < len(explicit):
            yield View(caller, _with_auto(caller, data))
        yield View(caller, caller, splits_batch=False)


def _with_auto(group: Group, axes: Axes) -> Group:
    if not axes:
        return group
    mesh = group.mesh.abstract_mesh.update_axis_types(dict.fromkeys(axes, AxisType.Auto))
    if isinstance(group.mesh, AbstractMesh):
        return Group(group.context, mesh)
    return Group(group.context, group.mesh.update(axis_types=mesh.axis_types), is_view=True)


def _most_telling(errors: Sequence[Exception]) -> Exception:
    """A mistake in the loss itself, if any view got that far. Else what plain `jit` would say."""
    about_types = re.compile(r"sharding|mesh|axis names", re.IGNORECASE)
    return min(errors, key=lambda error: bool(about_types.search(repr(error))))
