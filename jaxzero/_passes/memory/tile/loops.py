"""Builds the `scan` that runs some operations of a chain on one tile at a time.

`chains` has chosen the operations, and the dimension on which each array is cut. An iteration
slices a tile from each input and runs the operations on those tiles. It writes each result into its
place in the whole array, or into a running total if it is a reduction over the cut dimension.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from jaxzero._ir import draws
from jaxzero._ir.evaluate import evaluate
from jaxzero._ir.factors import Factor
from jaxzero._ir.graph import Block, Op, Value, like
from jaxzero._ir.source import source_line
from jaxzero._ir.spmd.propagate import neutral
from jaxzero._ir.trace import emit_all
from jaxzero._passes.memory.tile.chains import ArrayCut, Chain, Loop
from jaxzero._passes.program import FORWARD, REPEATED, in_scope
from jaxzero._sharding.compat import barrier
from jaxzero._sharding.dtypes import at_least_float32, is_narrow
from jaxzero._sharding.group import Group
from jaxzero._sharding.mapping import constrain_dims

# These make a tile of an array whose elements depend on where they lie along the cut dimension.
_POSITIONS = Primitive("positions")  # For an `iota`.
_DRAW = Primitive("draw")  # For `random_bits`.
_BY_DEVICE = Primitive("by_device")  # Stacks the result of each device's own part of a reduction.
_COMBINE = {"sum": jnp.add, "max": jnp.maximum, "min": jnp.minimum}


class Tiling(NamedTuple):
    """Tells a plan that the model's line `source` computes `length` positions, `size` at a time."""

    source: str
    length: int
    size: int


def loop_ops(
    group: Group,
    loop: Loop,
    chain: Chain,
    forward: Collection[Op],
    spent: Collection[Value],
    latest: Value | None,
    whole: Mapping[Value, Collection[int]],
) -> list[Op]:
    """Returns the operations that replace those of `loop`: a scan, and one tile for any remainder.

    `forward` are the operations of the forward pass, and `spent` are the values that nothing
    needs after the loop. A result is written over a spent input of its type, to save memory.
    `latest` is the last activation to be computed of those that the loop slices.

    No tile of a split sequence may communicate. So an input among `whole`, such as attention's
    keys, is gathered before the loop, and each device keeps its own total of an output among them.
    """
    if not loop.outputs:
        return []
    sources = list(dict.fromkeys(x for x, _ in loop.inputs))
    count, rest = divmod(chain.length // chain.groups, chain.size)
    earlier = {op for x in chain.loops[: chain.loops.index(loop)] for op, _ in x.steps}
    scopes = dict.fromkeys(forward, FORWARD) | dict.fromkeys(earlier, REPEATED)
    combines = {x: way.combine or "sum" for op, way in loop.steps for x in op.outputs}
    by_device = {x for x, dim in loop.outputs if dim is None and x in whole}
    free = [cut for cut in loop.inputs if cut[0] in spent and cut[1] is not None]
    free = [cut for cut in free if sum(x is cut[0] for x, _ in loop.inputs) == 1]
    overwritten: dict[int, ArrayCut] = {}
    for i, (x, dim) in enumerate(loop.outputs):
        if old := next((cut for cut in free if (cut[0].aval, cut[1]) == (x.aval, dim)), None):
            overwritten[i] = free.pop(free.index(old))

    def run(*arrays: Any) -> list[jax.Array]:
        given = dict(zip(sources, arrays, strict=True))
        gathered: dict[ArrayCut, Any] = {
            (x, dim): constrain_dims(group, given[x], whole[x])
            for x, dim in loop.inputs
            if dim is None and whole.get(x)
        }

        def advance(totals: list[jax.Array], start: Any, size: int) -> list[jax.Array]:
            tile = _Tile(chain, start, size, by_device)
            totals, tiles = list(totals), gathered.copy()
            for i, cut in overwritten.items():
                # Unless an array is written only after it has been read, XLA copies all of it.
                tiles[cut], totals[i] = barrier([tile.of(totals[i], cut[1]), totals[i]])
            tiles |= {
                cut: tile.of(given[cut[0]], cut[1]) for cut in loop.inputs if cut not in tiles
            }
            pairs = zip(totals, tile.run(loop, tiles, scopes), loop.outputs, strict=True)
            return [
                _COMBINE[combines[value]](total, x.astype(total.dtype))
                if dim is None
                else tile.store(total, x, dim)
                for total, x, (value, dim) in pairs
            ]

        def iteration(totals: list[jax.Array], start: jax.Array) -> tuple[Any, None]:
            return advance(totals, start, chain.size), None

        def initial(x: Value, dim: int | None) -> jax.Array:
            start = lax.full((), neutral(combines[x], x.dtype), x.dtype)
            if latest and dim is not None:
                # Otherwise XLA would fill the results of all loops at the start of the step.
                start, given[latest] = barrier([start, given[latest]])
            filled = (
                lax.full((chain.groups, *x.shape), start) if x in by_device else _filled(x, start)
            )
            return at_least_float32(filled) if dim is None and combines[x] == "sum" else filled

        new = {i: initial(*cut) for i, cut in enumerate(loop.outputs) if i not in overwritten}
        totals = [
            new[i] if i in new else given[overwritten[i][0]] for i in range(len(loop.outputs))
        ]
        totals, _ = lax.scan(iteration, totals, jnp.arange(count, dtype=jnp.int32) * chain.size)
        totals = advance(totals, count * chain.size, rest) if rest else totals
        totals = [
            _COMBINE[combines[x]].reduce(total) if x in by_device else total
            for total, (x, _) in zip(totals, loop.outputs, strict=True)
        ]
        # Sums were taken in float32. The barrier keeps XLA from dropping the cast back, so that a
        # gradient is sent in the same dtype as it would be without tiles.
        pairs = zip(totals, (x.dtype for x, _ in loop.outputs), strict=True)
        return [x if x.dtype == dtype else barrier([x.astype(dtype)])[0] for x, dtype in pairs]

    ops: list[Op] = []
    largest = max(loop.ops, key=lambda op: op.outputs[0].size)
    with largest.origin.restored(on_its_mesh=True):
        results = emit_all(run, sources, ops)
    (scan,) = (op for op in ops if op.name == "scan")
    scan.params["tiling"] = Tiling(source_line(largest), count * chain.size + rest, chain.size)
    pairs = zip(results, loop.outputs, strict=True)
    return ops + [Op(lax.copy_p, {}, [new], [old], largest.origin) for new, (old, _) in pairs]


class _Tile(NamedTuple):
    """The `size` positions from `start` on. If devices split the dimension, each has its own."""

    chain: Chain
    start: Any
    size: int
    by_device: Collection[Value]

    def run(self, loop: Loop, tiles: dict[ArrayCut, Any], scopes: dict[Op, str]) -> list[jax.Array]:
        """Computes this tile of the loop's outputs from the `tiles` of its inputs."""
        # One array may be cut in two ways, so each cut is a value of its own in the tile's block.
        values = {cut: like(cut[0]) for cut in tiles}
        arguments, ops = list(values.values()), []
        for op, way in loop.steps:
            inputs = [values[cut] for cut in zip(op.inputs, way.in_dims, strict=True)]
            outputs = list(map(like, op.outputs))
            values.update(((x, way.out_dim), y) for x, y in zip(op.outputs, outputs, strict=True))
            changes = self._changes(op, way)
            tiled = dataclasses.replace(op, inputs=inputs, outputs=outputs, **changes)
            if op.outputs[0] in self.by_device:
                params = {"op": tiled, "dims": way.in_dims}
                tiled = dataclasses.replace(tiled, primitive=_BY_DEVICE, params=params)
            ops.append(in_scope(tiled, scopes[op]) if op in scopes else tiled)
        block = Block(arguments, ops, [values[cut] for cut in loop.outputs])
        rules = {_POSITIONS: self._positions, _DRAW: self._draw, _BY_DEVICE: self._by_device}
        return evaluate(block, list(tiles.values()), rules=rules)

    def store(self, total: jax.Array, x: jax.Array, dim: int) -> jax.Array:
        """Writes the tile `x` into `total` along `dim`."""
        start, grouped = self.start * (total.shape[dim] // self.chain.length), self.chain.groups > 1
        new = lax.dynamic_update_slice_in_dim(
            self._grouped(total, dim),
            self._grouped(x, dim),
            start,
            dim + grouped,
            allow_negative_indices=False,
        )
        return new.reshape(total.shape)

    def of(self, x: jax.Array, dim: int | None) -> jax.Array:
        """Slices this tile from `x` along `dim`. With no `dim`, every tile uses all of `x`."""
        if dim is None:
            return x
        scale, grouped = x.shape[dim] // self.chain.length, self.chain.groups > 1
        start, size = self.start * scale, self.size * scale
        tile = lax.dynamic_slice_in_dim(
            self._grouped(x, dim), start, size, dim + grouped, allow_negative_indices=False
        )
        return tile.reshape(*x.shape[:dim], size * self.chain.groups, *x.shape[dim + 1 :])

    def _grouped(self, x: jax.Array, dim: int) -> jax.Array:
        """Reshapes `dim` to (devices, rows), so that a tile takes as many rows from each device."""
        groups = self.chain.groups
        parts = (groups, x.shape[dim] // groups) if groups > 1 else (x.shape[dim],)
        return jnp.reshape(x, (*x.shape[:dim], *parts, *x.shape[dim + 1 :]))

    def _changes(self, op: Op, way: Factor) -> dict[str, Any]:
        """Returns the fields of `op` that differ when it runs on this tile."""
        params = way.params(op.params, self.chain.length, self.size * self.chain.groups)
        (x, *_), dim = op.outputs, way.out_dim
        if op.name == "iota" and dim is not None and dim == op.params["dimension"]:
            return {"primitive": _POSITIONS, "params": op.params | params}
        if op.name == "random_bits":
            return {"primitive": _DRAW, "params": {"dim": dim}}
        if way.combine and op.name == "dot_general" and is_narrow(x.dtype):
            params = params | {"preferred_element_type": jnp.dtype(jnp.float32)}
        return {"params": op.params | params}

    def _by_device(self, op: Op, operands: list[Any]) -> list[jax.Array]:
        pairs = zip(operands, dims := op.params["dims"], strict=True)
        grouped = (x if dim is None else self._grouped(x, dim) for x, dim in pairs)
        in_axes = [None if dim is None else int(dim) for dim in dims]
        return jax.vmap(op.params["op"].bind, in_axes)(*grouped)

    def _positions(self, op: Op, operands: list[Any]) -> list[jax.Array]:
        (whole,), dim = op.outputs, op.params["dimension"]
        positions = self.of(lax.iota(whole.dtype, whole.shape[dim]), 0)
        return [lax.broadcast_in_dim(positions, op.params["shape"], [dim])]

    def _draw(self, op: Op, operands: list[Any]) -> list[jax.Array]:
        (whole,), cut = op.outputs, op.params["dim"]
        every = (jnp.asarray(draws.offsets(whole.shape, dim)) for dim in range(len(whole.shape)))
        chosen = [self.of(x, 0) if dim == cut else x for dim, x in enumerate(every)]
        return [draws.bits_at(operands[0], chosen, whole.dtype)]


def _filled(x: Value, scalar: jax.Array) -> jax.Array:
    sharding = x.aval.sharding if any(x.aval.sharding.spec) else None
    return lax.full(x.shape, scalar, x.dtype, sharding=sharding)
