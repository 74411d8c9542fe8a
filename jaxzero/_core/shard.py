"""An array that knows it is one part of a larger one."""

import dataclasses
from typing import Any, NoReturn, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import lax

from jaxzero._core.compat import varying_axes
from jaxzero._core.group import Group
from jaxzero._core.sharding import Shape, Split, replace_at

T = TypeVar("T")


@dataclass_transform(frozen_default=True, eq_default=False)
def share_node(cls: type[T]) -> type[T]:
    """Makes a `Share` class a pytree node, of which only the arrays are children."""
    node: Any = dataclasses.dataclass(frozen=True, eq=False)(cls)
    static = ["axis", "length", "n", "dtype"]
    children = [field.name for field in dataclasses.fields(node) if field.name not in static]
    return jax.tree_util.register_dataclass(node, children, static)


class NotAnArray:
    """Stands where an array is expected, and answers any use as one with `refuse`."""

    def refuse(self) -> NoReturn:
        raise NotImplementedError

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.refuse()

    __array__ = __jax_array__ = __getitem__ = __neg__ = __abs__ = __float__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __rmatmul__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse
    astype = reshape = transpose = ravel = sum = mean = dot = take = _refuse
    T = mT = at = property(_refuse)


@share_node
class Share(NotAnArray):
    """One device's share inside a mapped function, and all of them side by side outside.

    The split `axis` counts from the end, so a share stays valid when `lax.scan` slices its first
    axis or `pmap` adds one. `dtype` is that of the whole array, which a wider view keeps.
    """

    data: Any
    axis: int | None
    length: int
    n: int
    dtype: Any

    @classmethod
    def of(cls, data: Any, split: Split, dtype: Any = None) -> Self:
        dtype = data.dtype if dtype is None else dtype
        if split.axis is None:
            return cls(data, None, 0, split.n, dtype)
        return cls(data, split.axis - len(split.shape), split.shape[split.axis], split.n, dtype)

    @property
    def split(self) -> Split:
        shape = tuple(self.data.shape)
        if self.axis is None:
            return Split(shape, None, self.n)
        axis = len(shape) + self.axis
        if axis < 0:
            raise ValueError(
                "A share was indexed or scanned along the axis that it is split on. Mark the "
                "leaves that hold a stack of layers: tx.shard_params(params, stacked=mask). Only "
                "the first axis is a stack, so to nest scans, reshape a flat stack in the loss."
            )
        return Split(replace_at(shape, axis, self.length), axis, self.n)

    @property
    def shape(self) -> Shape:
        """The shape of the whole array."""
        return self.split.shape

    @property
    def ndim(self) -> int:
        return self.data.ndim

    def split_axes(self) -> list[int | None]:
        return [self.split.axis]

    def check_held_by(self, group: Group, name: str) -> None:
        """Refuses a share that was made for other devices, or passed in with the wrong spec."""
        wanted = self.split.share_shape if group.mapped else self.split.padded_shape
        if self.n != group.n or self.data.shape != wanted:
            raise ValueError(
                f"{name} is a share for N={self.n} devices and holds {self.data.shape}, but here "
                f"N={group.n} and {wanted} is expected. Make it with this optimizer's "
                "shard_params, and give shard_map tx.partition_specs(params) as its specs."
            )
        repeated = group.context.replica_axes + (group.axes if self.axis is None else ())
        if isinstance(self.data, jax.Array) and varying_axes(self.data) & set(repeated):
            raise ValueError(
                f"{name} is a share that was cast to varying, so its gradient would be summed "
                "twice. Leave out lax.pcast at stage 3: tx.gather does what is needed."
            )

    def refuse(self) -> NoReturn:
        raise TypeError(
            "This parameter is a stage-3 share, which cannot be computed with. Get it whole with "
            "tx.gather(params), or wrap the function that uses it in tx.layer."
        )


def is_share(x: object) -> bool:
    return isinstance(x, Share)


def pad(x: jax.Array, split: Split) -> jax.Array:
    if not split.is_padded:
        return x
    return jnp.pad(x, [(0, b - a) for a, b in zip(split.shape, split.padded_shape, strict=True)])


def unpad(x: jax.Array, split: Split) -> jax.Array:
    return lax.slice(x, (0,) * x.ndim, split.shape) if split.is_padded else x


def take_share(group: Group, x: jax.Array, split: Split) -> jax.Array:
    """This device's share of an array that it holds whole."""
    if split.axis is None:
        return x
    x, axis = pad(x, split), split.axis
    if x.shape[axis] < 2**31:
        start = group.index() * split.rows
        return lax.dynamic_slice_in_dim(x, start, split.rows, axis, allow_negative_indices=False)
    # The offset would overflow int32, so count in shares.
    x = x.reshape(*x.shape[:axis], split.n, split.rows, *x.shape[axis + 1 :])
    return lax.dynamic_index_in_dim(x, group.index(), axis, keepdims=False)


def fill_padding(group: Group, share: jax.Array, split: Split, value: Any) -> jax.Array:
    """Overwrites whatever part of this device's share lies beyond the array's end."""
    if split.axis is None or not split.is_padded:
        return share
    full_shares, rest = divmod(split.shape[split.axis], split.rows)
    index = group.index()
    real_rows = jnp.where(index < full_shares, split.rows, jnp.where(index == full_shares, rest, 0))
    row = lax.broadcasted_iota(real_rows.dtype, share.shape, split.axis)
    return jnp.where(row < real_rows, share, jnp.asarray(value, share.dtype))
