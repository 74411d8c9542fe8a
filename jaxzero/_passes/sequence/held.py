"""Rewrites a program to work on its arrays in the forms that `dims` has chosen.

An operation runs unchanged along a factor, since its parts there are independent. Only a reduction
must first clear the padding. Along any other dimension, it gets operands as the model has them.
Below, 63 tokens are held as 64:

    before                                  after
    a: f32[63,8] = tanh x                   a: f32[64,8] = tanh x
    b: f32[8] = reduce_sum a                m: f32[64,8] = select_n is_token 0 a
                                            b: f32[8] = reduce_sum m
    c: f32[63,8] = cumsum a                 s: f32[63,8] = slice a
                                            t: f32[63,8] = cumsum s
                                            c: f32[64,8] = pad t

The program has been differentiated, so no gradient flows through the padding.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxzero._comm.collectives import Combine
from jaxzero._ir.analysis import every_op, prune
from jaxzero._ir.factors import Factor
from jaxzero._ir.graph import Block, Op, Origin, Value, like
from jaxzero._ir.spmd.propagate import neutral
from jaxzero._ir.trace import emit
from jaxzero._ir.verify import verified
from jaxzero._passes.sequence.dims import Dimensions, linking_factors, passes_on
from jaxzero._passes.sequence.forms import Form, Layout, moved
from jaxzero._sharding.group import Group
from jaxzero._sharding.mapping import constrain_dims
from jaxzero._sharding.sharding import replace_at, spec_of

# Padded or reordered indices break these promises of a gather or a scatter.
_PROMISES = {"indices_are_sorted", "unique_indices"}


@verified
def with_arrays_held(group: Group, block: Block, dims: Dimensions) -> Block:
    """The block's arguments and results stay as the model has them."""
    writer = _Writer(group, block, dims)
    for x in (*block.arguments, *block.captures):
        writer.define(x, x, dims.form(x).only(()))
    for op in block.ops:
        writer.rewrite(op)
    # XLA may fail to gather an array that is split unevenly, so a result is gathered when padded.
    forms = zip(block.results, map(dims.form, block.results), strict=True)
    results = [writer.read(x, y.only(()), P() if y.shape != x.shape else None) for x, y in forms]
    return prune(Block(block.arguments, writer.ops, results))


class _Writer:
    """Appends the new operations to `ops`."""

    def __init__(self, group: Group, block: Block, dims: Dimensions) -> None:
        self.ops, self._origin = list[Op](), Origin.nowhere()
        self._group, self._form = group, functools.cache(dims.form)
        self._versions: dict[tuple[Value, Form], Value] = {}
        # What is summed is cleared where it is made. XLA fuses that, and stores one array, not two.
        self._summed: dict[Value, set[int]] = collections.defaultdict(set)
        for op in every_op(block):
            for factor in (x for x in self._factors(op) if x.combine == "sum"):
                for x, dim in zip(op.inputs, factor.in_dims, strict=True):
                    if dim is not None and self._form(x)[dim].is_padded:
                        self._summed[x].add(dim)

    def define(
        self, x: Value, new: Value, form: Form, spec: P | None = None, pins: bool = False
    ) -> None:
        """Records that `new` is the model's `x` in this `form`, and makes its held version.

        `spec` is given for a result of a `shard_map`, and says how that has split it. With `pins`,
        `new` is split as `x` is held even if it needs no other change.
        """
        held = self._form(x)
        if x not in self._summed:
            self._versions[x, form] = new
        if form != held:
            new = self._emit(lambda x: moved(x, form, held), new)
        if spec is not None and held.splits:
            new = self._constrained(new, held, spec)
        if pins or form != held or spec is not None:
            new = self._pinned(new, held)
        for dim in sorted(self._summed.get(x, ())):
            new = self._cleared(new, dim, held[dim], "sum")
        self._versions[x, held] = new

    def read(self, x: Value, form: Form, spec: P | None = None) -> Value:
        """Returns `x` in this `form`. `spec` is given if its reader splits it anew."""
        held = self._form(x)
        if spec is None and (x, form) in self._versions:
            return self._versions[x, form]
        new = self._versions[x, held]
        if spec is not None and held.splits:
            # Otherwise the split of a kernel by heads spreads into the matmuls around it.
            new = self._constrained(self._pinned(new, held), held, spec)
        return new if form == held else self._emit(lambda x: moved(x, held, form), new)

    def rewrite(self, op: Op) -> None:
        self._origin, arrays = op.origin, op.inputs + op.outputs
        forms, params = list(map(self._form, arrays)), op.params
        if op.name == "reshape" and params["dimensions"] is None and self._reshape(op, *forms):
            return
        factors = self._factors(op)
        kept = zip(forms, self._kept_dims(op, factors), strict=True)
        forms, count = [form.only(dims) for form, dims in kept], len(op.inputs)
        is_mapped = op.name == "shard_map"
        specs = [*params["in_specs"], *params["out_specs"]] if is_mapped else [None] * len(arrays)
        inputs = list(map(self.read, op.inputs, forms, specs))
        for factor in factors:
            layout = self._layout(op, factor)
            if factor.length_param:
                name, at = factor.length_param
                params = params | {name: replace_at(tuple(params[name]), at, layout.length)}
            if factor.combine in ("max", "min") and layout.is_padded:
                inputs = [self._cleared(inputs[0], factor.in_dims[0], layout, factor.combine)]
            params = params | dict.fromkeys(params.keys() & _PROMISES, False)
        outputs = list(map(_shaped, op.outputs, forms[count:]))
        bodies = list(map(self._body, op.blocks))
        new = dataclasses.replace(op, params=params, inputs=inputs, outputs=outputs, blocks=bodies)
        self.ops.append(new)
        self._origin = op.origin
        for each in zip(op.outputs, outputs, forms[count:], specs[count:], strict=True):
            self.define(*each, pins=self._mixes_tokens(op, each[0]))

    def _mixes_tokens(self, op: Op, result: Value) -> bool:
        """Whether a split of `result` is in no factor of `op`, so that XLA might give it up."""
        if passes_on(op) or op.name == "reshape" or not (splits := self._form(result).splits):
            return False
        return not {x.dim for x in splits} <= {x.out_dim for x in linking_factors(op)}

    def _reshape(self, op: Op, old: Form, new: Form) -> bool:
        """Merges or unmerges tokens in one move, as no flat array in the model's order is split."""
        if [x for x in old if len(x.lengths) > 1] == [x for x in new if len(x.lengths) > 1]:
            return False
        result = self._emit(lambda x: moved(x, old, new), self.read(op.inputs[0], old))
        self.define(op.outputs[0], result, new, pins=True)
        return True

    def _factors(self, op: Op) -> list[Factor]:
        """The factors along which `op` is to run on arrays that are not as the model has them."""
        if passes_on(op) or all(self._form(x).is_plain for x in op.inputs + op.outputs):
            return []
        layouts = ((x, self._layout(op, x)) for x in linking_factors(op))
        counted = op.params["dimension"] if op.name == "iota" else -1  # It counts in the old order.
        return [
            x
            for x, layout in layouts
            if not (layout.is_plain or (x.out_dim == counted and len(layout.lengths) > 1))
        ]

    def _layout(self, op: Op, factor: Factor) -> Layout:
        places = zip([*op.inputs, op.outputs[0]], [*factor.in_dims, factor.out_dim], strict=True)
        return next(self._form(x)[dim] for x, dim in places if dim is not None)

    def _kept_dims(self, op: Op, factors: Sequence[Factor]) -> list[Any]:
        """For each operand and then each result, the dimensions that stay as they are held."""
        if passes_on(op):  # A scan goes through its stacks in the model's order.
            carries = op.params.get("carries", len(op.inputs) + len(op.outputs))
            arrays = [*enumerate(op.inputs), *enumerate(op.outputs)]
            return [range(i >= carries, len(x.shape)) for i, x in arrays]
        of_results = [{x.out_dim for x in factors}] * len(op.outputs)
        return [{x.in_dims[i] for x in factors} for i in range(len(op.inputs))] + of_results

    def _body(self, block: Block) -> Block:
        outer, self.ops = self.ops, []
        arguments = [_shaped(x, self._form(x)) for x in block.arguments]
        for x, new in zip(block.arguments, arguments, strict=True):
            self.define(x, new, self._form(x))
        for op in block.ops:
            self.rewrite(op)
        results = [self.read(x, self._form(x)) for x in block.results]
        ops, self.ops = self.ops, outer
        return Block(arguments, ops, results)

    def _cleared(self, x: Value, dim: Any, layout: Layout, combine: Combine) -> Value:
        """Fills the padding along `dim` with what a reduction by `combine` ignores."""
        held, plain = Form([layout]), Form([layout]).only(())

        def clear(x: jax.Array) -> jax.Array:
            is_token = moved(jnp.ones(plain.shape, bool), plain, held)
            fill = lax.full_like(x, neutral(combine, x.dtype))
            return lax.select(lax.broadcast_in_dim(is_token, x.shape, [dim]), x, fill)

        return self._emit(clear, x)

    def _pinned(self, x: Value, form: Form) -> Value:
        """Tells XLA and the later passes that `x` is split as its `form` says."""
        if form.splits:
            x = self._constrained(x, form, spec_of(form.splits))
            x.rows = form.splits
        return x

    def _constrained(self, x: Value, form: Form, spec: P) -> Value:
        """Splits `x` as `spec`. A dimension that neither it nor `form` splits is left to XLA."""
        known = {split.dim for split in form.splits}
        return self._emit(lambda x: constrain_dims(self._group, x, known, tuple(spec)), x)

    def _emit(self, fn: Callable[[jax.Array], jax.Array], x: Value) -> Value:
        with self._origin.restored():
            return emit(fn, [x], self.ops)


def _shaped(x: Value, form: Form) -> Value:
    if form.shape == x.shape:
        return like(x)
    return like(x, shape=form.shape, aval=x.aval.update(shape=form.shape))
