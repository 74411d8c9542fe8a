"""Defines `Shard`, an array that knows its sharding, and the functions that slice and pad shards.

At stage 3 each parameter is a `Shard`. It is a pytree node with one array, so it passes through
`jit`, `grad` and `scan`, but computing with it is an error until it is gathered.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxzero._sharding.compat import on_current_mesh, varying_axes
from jaxzero._sharding.group import Group
from jaxzero._sharding.sharding import Sharding, Split, Splits, others, shifted
from jaxzero._sharding.types import DType, Shape

_AS_ARRAYS = contextvars.ContextVar("shards_as_arrays", default=False)


class NotAnArray:
    """A base for objects that take an array's place. Array operations go through `as_array`."""

    def as_array(self) -> Any:
        raise NotImplementedError

    def __jax_array__(self) -> Any:
        return self.as_array()


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.as_array(), name)(*args, **kwargs)


_OPERATORS = """array getitem neg abs float lt le gt ge
    add sub mul truediv pow matmul radd rsub rmul rtruediv rpow rmatmul"""
_METHODS = "astype reshape transpose ravel sum mean dot take"
for _name in [*(f"__{name}__" for name in _OPERATORS.split()), *_METHODS.split()]:
    setattr(NotAnArray, _name, _forwarded(_name))
for _name in ("T", "mT", "at"):
    setattr(NotAnArray, _name, property(lambda self, name=_name: getattr(self.as_array(), name)))  # type: ignore[misc]


@dataclasses.dataclass(frozen=True)
class _Hint:
    """The splits of `Sharding.refined`. All hints compare equal, so tree structures ignore them."""

    splits: Splits = dataclasses.field(compare=False)


def _from_the_end(sharding: Sharding) -> tuple[Splits, tuple[int, ...]]:
    splits = tuple(split.at(split.dim - len(sharding.shape)) for split in sharding.splits)
    return splits, tuple(sharding.shape[split.dim] for split in splits)


class _Form(NamedTuple):
    """All that a `Shard` knows besides its array. It is the static part of the pytree node.

    Attributes:
        splits: How the array is split. Dimensions count from the end, so that a shard stays valid
            when `lax.scan` slices its first dimension or `pmap` adds one.
        lengths: The true length of each split's dimension.
        dtype: The parameter's dtype. It stays the same when the array is a float32 view of the
            parameter.
        hint: See `Sharding.refined`.
    """

    splits: Splits
    lengths: tuple[int, ...]
    dtype: DType
    hint: _Hint


# It is not frozen, which would make it slower to build. Every step builds one for each parameter.
@dataclasses.dataclass(eq=False)
class Shard(NotAnArray):
    """A sharded array: one device's shard inside a mapped function, and the global array outside.

    `data` is the array, with its padding.
    """

    data: Any
    form: _Form

    @classmethod
    def of(cls, data: Any, sharding: Sharding, dtype: DType | None = None) -> Self:
        hint = _Hint(_from_the_end(sharding.refined)[0] if sharding.refined else ())
        dtype = data.dtype if dtype is None else dtype
        return cls(data, _Form(*_from_the_end(sharding), dtype, hint))

    @property
    def splits(self) -> Splits:
        return self.form.splits

    @property
    def dtype(self) -> DType:
        return self.form.dtype

    @property
    def sharding(self) -> Sharding:
        shape = list(self.data.shape)
        if any(-split.dim > len(shape) for split in self.splits):
            raise ValueError(
                "A shard was indexed or scanned along a dimension that it is split on. Mark the "
                "leaves that hold stacked layers: tx.shard_params(params, stacked=mask). That "
                "protects the first dimension only, so to nest scans, reshape a flat stack in the "
                "loss. Along a dimension that param_specs splits, call tx.gather first."
            )
        for split, length in zip(self.splits, self.form.lengths, strict=True):
            shape[split.dim] = length
        sharding = Sharding(tuple(shape), shifted(self.splits, len(shape)))
        hinted = shifted(self.form.hint.splits, len(shape))
        applies = hinted and len(hinted) == len(self.form.hint.splits)
        return sharding.refined_to(Sharding(sharding.shape, hinted)) if applies else sharding

    def resolved(self, group: Group) -> Self:
        """Returns this shard with the sharding that applies in `group`, for a mapped function."""
        return self.of(self.data, group.resolve(self.sharding), self.dtype)

    @property
    def shape(self) -> Shape:
        """The shape of the unsharded array."""
        return self.sharding.shape

    @property
    def ndim(self) -> int:
        return self.data.ndim

    def holding(self, data: Any) -> Self:
        return dataclasses.replace(self, data=data)

    def check_devices(self, group: Group, name: str) -> None:
        """Refuses a shard that was made for other devices."""
        sharding = self.sharding
        for split, here in zip(sharding.splits, sharding.over(group.axes).splits, strict=True):
            known = set(here.axes) <= set(group.mesh.axis_names)
            n = group.size(here.axes) if known else 0
            if n != split.n or not group.places_alike(split.axes, here.axes):
                raise ValueError(
                    f"{name} is a shard for N={split.n} devices along {split.axes}, but here there "
                    f"are {n} along {here.axes}. Gather it with the optimizer that made it, and "
                    "call shard_params on this one."
                )

    def check_held_by(self, group: Group, name: str) -> None:
        """Like `check_devices`, and also refuses a shard passed in with the wrong spec or type."""
        self.check_devices(group, name)
        sharding = self.sharding.over(group.axes)
        if self.data.shape != group.local_shape(sharding):
            raise ValueError(
                f"{name} is a shard of shape {self.data.shape}, but {group.local_shape(sharding)} "
                "is expected here. Give shard_map tx.partition_specs(params) as its specs, and "
                "declare any manual model axis in param_specs."
            )
        replicated = others(group.context.data_axes, sharding.axes)
        if isinstance(self.data, jax.Array) and varying_axes(self.data) & set(replicated):
            raise ValueError(
                f"{name} is a shard that was cast to varying, so its gradient would be summed "
                "twice. Leave out lax.pcast at stage 3: tx.gather does what is needed."
            )

    def as_array(self) -> jax.Array:
        if shards_are_arrays():
            return joined(on_current_mesh(self.data), self.sharding)
        raise TypeError(
            "This parameter is a stage-3 shard, which cannot be computed with. Get the array with "
            "tx.gather(params), or wrap the function that uses it in tx.layer."
        )


def _flatten(shard: Shard) -> tuple[tuple[Any], Any]:
    """Flattens a shard. Under `shards_as_arrays`, a tree map turns it into the true array."""
    if _AS_ARRAYS.get() and shards_are_arrays():  # The first test is only quicker.
        return (shard.as_array(),), None
    return (shard.data,), shard.form


def _flatten_with_keys(shard: Shard) -> tuple[list[tuple[Any, Any]], Any]:
    (data,), static = _flatten(shard)
    return [(jax.tree_util.GetAttrKey("data"), data)], static


def _unflatten(static: Any, children: Any) -> Any:
    return children[0] if static is None else Shard(children[0], static)


jax.tree_util.register_pytree_with_keys(Shard, _flatten_with_keys, _unflatten, _flatten)


@contextlib.contextmanager
def shards_as_arrays() -> Iterator[None]:
    """Lets a loss that sees the whole batch compute with the shards that it closes over."""
    token = _AS_ARRAYS.set(True)
    try:
        yield
    finally:
        _AS_ARRAYS.reset(token)


def shards_are_arrays() -> bool:
    return _AS_ARRAYS.get() and not jax.sharding.get_abstract_mesh().manual_axes


def joined(data: jax.Array, sharding: Sharding) -> jax.Array:
    """Converts the global array `data` to the true array, by undoing padding and interleaving.

    The compiler inserts whatever communication that needs.
    """
    if sharding.zero is None or sharding.is_plain:
        return data
    dim, n = sharding.zero.dim, sharding.zero.n
    length, before, after = sharding.model.shard_shape[dim], data.shape[:dim], data.shape[dim + 1 :]
    count = sharding.shape[dim] // length  # The number of the model's blocks along `dim`.
    blocks = data.reshape(*before, n, count, -1, *after).swapaxes(dim, dim + 1)
    blocks = lax.slice_in_dim(blocks.reshape(*before, count, -1, *after), 0, length, axis=dim + 1)
    return blocks.reshape(sharding.shape)


def is_shard(x: object) -> bool:
    return isinstance(x, Shard)


def data_of(x: Any) -> Any:
    """Returns the array of a `Shard`, and anything else unchanged."""
    return x.data if is_shard(x) else x


def pad(x: jax.Array, split: Split) -> jax.Array:
    """Appends zeros to `x`, so that `split` divides it evenly."""
    return pad_to_multiple(x, split.dim, split.n)


def pad_to_multiple(x: jax.Array, dim: int, n: int) -> jax.Array:
    missing = -x.shape[dim] % n
    return jnp.pad(x, [(0, missing * (at == dim)) for at in range(x.ndim)]) if missing else x


def take_shard(x: jax.Array, splits: Splits, part: Any = None) -> jax.Array:
    """Slices this device's part out of `x`, padding it and applying each of `splits` in order.

    If `part` is given, it is used in place of the device's index.
    """
    for split in splits:
        x, dim = pad(x, split), split.dim
        index = lax.axis_index(split.axes) if part is None else part
        rows = x.shape[dim] // split.n
        if x.shape[dim] < 2**31:
            x = lax.dynamic_slice_in_dim(x, index * rows, rows, dim, allow_negative_indices=False)
        else:  # The offset would overflow int32, so count in shards.
            x = x.reshape(*x.shape[:dim], split.n, rows, *x.shape[dim + 1 :])
            x = lax.dynamic_index_in_dim(x, index, dim, keepdims=False)
    return x


def zero_shard(block: jax.Array, sharding: Sharding) -> jax.Array:
    """Applies ZeRO's split to this device's `block`, and returns the device's shard."""
    return take_shard(block, (sharding.zero,)) if sharding.zero else block


def fill_padding(shard: jax.Array, sharding: Sharding, value: Any) -> jax.Array:
    """Sets the padding in this device's `shard` to `value`."""
    split = sharding.zero
    if split is None or not sharding.is_padded:
        return shard
    rows, index = shard.shape[split.dim], lax.axis_index(split.axes)
    full_shards, rest = divmod(sharding.model.shard_shape[split.dim], rows)
    real_rows = jnp.where(index < full_shards, rows, jnp.where(index == full_shards, rest, 0))
    row = lax.broadcasted_iota(real_rows.dtype, shard.shape, split.dim)
    return jnp.where(row < real_rows, shard, jnp.asarray(value, shard.dtype))
