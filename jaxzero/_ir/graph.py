"""Defines the graph of a traced function: a `Block` of `Op`s, which read and define `Value`s.

A graph differs from a jaxpr in two ways. Calls are inlined, so that reductions from many calls can
be sent together. And the body of a branch or a loop reads the values around it directly, where a
jaxpr would pass them as arguments. Such values are the body's *captures*.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Primitive

from jaxzero._sharding.internals import under_settings
from jaxzero._sharding.sharding import Splits
from jaxzero._sharding.types import Shape

REMAT = Primitive("remat")  # A `jax.checkpoint` that a graph keeps, with its body as a block.


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array at its unsharded shape. It is an operation's result, a constant or an argument.

    Attributes:
        source: The operation that computes it, if it is a result.
        constant: Its numbers, if it is a constant.
        varies: In an optimizer, whether it differs between devices, as `lax.axis_index` does.
        aval: Its JAX type.
        is_partial: Whether it is a sum that has yet to be taken. Each device along the data axes
            holds one term. The terms are stacked on an extra dimension, which `shape` leaves out.
        splits: In a model, how it is sharded if each device holds only a shard.
        rows: How the data axes are thought to split it, which is along the rows of the batch.
        name: The parameter's name, if it is a shard, a gathered copy or a reduced gradient of one.
    """

    shape: Shape
    dtype: Any
    source: "Op | None" = dataclasses.field(default=None, repr=False)
    constant: Any = None
    varies: bool = False
    aval: Any = dataclasses.field(default=None, repr=False)
    is_partial: bool = False
    splits: Splits = ()
    rows: Splits = ()
    name: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True, slots=True)
class Origin:
    """Where an operation was traced: its JAX settings, its `named_scope`s and its source line."""

    settings: Any
    scope: source_info_util.NameStack
    traceback: Any

    @classmethod
    def nowhere(cls) -> "Origin":
        return cls(None, source_info_util.new_name_stack(), None)

    @contextlib.contextmanager
    def restored(self, on_its_mesh: bool = False) -> Iterator[None]:
        """Traces the code inside with this origin's settings, scopes and source line.

        The current mesh stays in force, unless `on_its_mesh` asks for the origin's own.
        """
        mesh, scope = jax.sharding.get_abstract_mesh(), source_info_util.current_name_stack()
        with (
            source_info_util.user_context(self.traceback, name_stack=scope + self.scope),
            under_settings(self.settings),
            contextlib.nullcontext() if on_its_mesh else jax.sharding.use_abstract_mesh(mesh),
        ):
            yield


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    """One application of a JAX primitive.

    Attributes:
        blocks: The bodies of a `cond`, a `while`, a `scan` or a `REMAT`.
        effectful: Whether JAX lists an effect for it, so that it must run even if it is unused.
        calls_host: Whether it is a callback to Python, or holds one.
        rows: If set, each device runs the operation on its own rows of the batch, and this says how
            each operand is split.
        task: If set, the operation runs on shards, as this `Task` of the partitioner describes.
    """

    primitive: Primitive
    params: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    origin: Origin
    blocks: list["Block"] = dataclasses.field(default_factory=list)
    effectful: bool = False
    calls_host: bool = False
    rows: Sequence[Splits] = ()
    task: Any = None

    def __post_init__(self) -> None:
        for output in self.outputs:
            output.source = self

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def varies(self) -> bool:
        return any(value.varies for value in self.inputs + self.outputs)

    @property
    def captures(self) -> list[Value]:
        if not self.blocks:
            return []
        return list(dict.fromkeys(value for block in self.blocks for value in block.captures))

    def bind(self, *operands: Any, **changed: Any) -> list[Any]:
        params = self.primitive.get_bind_params({**self.params, **changed})
        result = self.primitive.bind(*operands, **params)
        return list(result) if self.primitive.multiple_results else [result]


@dataclasses.dataclass(eq=False)
class Block:
    """A function, or the body of a branch or a loop. Its `ops` are listed in the order they run."""

    arguments: list[Value]
    ops: list[Op]
    results: list[Value]

    @functools.cached_property
    def reads(self) -> dict[Value, None]:
        """Every value that this block or one of its bodies reads or returns, as an ordered set."""
        used = [value for op in self.ops for value in op.inputs + op.captures]
        return dict.fromkeys(used + self.results)

    @functools.cached_property
    def captures(self) -> list[Value]:
        """The values that this block reads and does not define, which include its constants."""
        own = {*self.arguments, *(value for op in self.ops for value in op.outputs)}
        return [value for value in self.reads if value not in own]


def like(value: Value, **changed: Any) -> Value:
    """Returns a new value of `value`'s type, to serve as an operation's output or an argument."""
    fields = value.varies, value.aval, value.is_partial, value.splits, value.rows, value.name
    new = Value(value.shape, value.dtype, None, None, *fields)  # `replace` takes 5 times as long.
    for name, field in changed.items():
        setattr(new, name, field)
    if new.dtype != value.dtype:
        new.aval = value.aval.update(dtype=new.dtype)
    return new


def constant(x: Any) -> Value:
    return Value(x.shape, x.dtype, constant=x, aval=jax.core.ShapedArray(x.shape, x.dtype))
