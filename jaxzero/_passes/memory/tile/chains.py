"""Finds the operations that can run together on the tiles of a large array.

The search starts from that array, *cut* into tiles along one of its dimensions. It follows the cut
to the operations that make and use large arrays, which form a *chain*. They cannot always run in
one loop. In attention's backward pass:

    p = softmax(q @ k)      level 0     p is large
    y = p @ v               level 0
    dy = mlp_backward(y)                outside the chain, and it needs all of y
    dp = dy @ v             level 1
    dq = (p * dp) @ k       level 1     needs p again

An operation's *level* counts how often, on the way to it, a result of the chain was needed whole.
Each level is one loop. Level 1 computes its tiles of `p` again, since keeping them would make `p`
whole after all.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jaxzero._ir.analysis import is_pure, meshes_of
from jaxzero._ir.cuts import even_factors, ways_to_tile
from jaxzero._ir.draws import is_counted
from jaxzero._ir.factors import Dim, Factor
from jaxzero._ir.graph import Block, Op, Value
from jaxzero._ir.primitives import ELEMENTWISE, IDENTITIES, REDUCTIONS, RESHAPES
from jaxzero._ir.rewrite import makers
from jaxzero._passes.costs import Costs, is_expensive
from jaxzero._passes.program import BACKWARD
from jaxzero._sharding.sharding import names_in

ArrayCut = tuple[Value, Dim]  # An array and the dimension along which it is tiled, or None.
_CHEAP = ELEMENTWISE | RESHAPES | {"iota"}
_THINNEST = 4  # XLA compiles slower kernels for a tile of fewer positions, such as a single head.


class Loop(NamedTuple):
    """One level of a chain, which becomes one scan.

    Attributes:
        ops: The operations that the loop replaces.
        steps: The operations that run on each tile, in order, each with the factor along which it
            is cut. Some may be repeated from earlier levels.
        inputs: The arrays that the loop reads. Every tile reads all of one that is not cut.
        outputs: The arrays that the loop makes. One that is not cut is reduced over the tiles.
    """

    ops: list[Op]
    steps: list[tuple[Op, Factor]]
    inputs: list[ArrayCut]
    outputs: list[ArrayCut]


class Chain(NamedTuple):
    """The operations that are tiled together.

    Attributes:
        ways: The factor along which each operation is cut.
        dims: The dimension along which each value is cut.
        length: The length of the cut dimension. A reshaped array may have a multiple of it.
        groups: If the dimension holds the batch's rows, the number of devices, each of which tiles
            its own rows. Otherwise it is 1.
        size: The length of a tile, in each group.
        cuts_tokens: Whether the dimension holds the tokens of a split sequence.
        rank: The sort key for chains, where lower is better: the bytes of the largest array that
            remains, then whether every iteration communicates, then whether a tile is very thin,
            then the bytes that the loops read and write repeatedly.
    """

    ways: dict[Op, Factor]
    dims: dict[Value, Dim]
    loops: list[Loop]
    length: int
    groups: int
    size: int
    cuts_tokens: bool
    rank: tuple[float, ...]


class ChainFinder:
    """Finds chains in `block`. An activation of more than `limit` bytes counts as large.

    A chain holds operations of both the forward and the backward pass only if `joins_passes`. The
    caller `splice`s each chain's loops into `ops`, so that a chain changes only the operations that
    it spans.
    """

    def __init__(self, block: Block, costs: Costs, limit: int, joins_passes: bool) -> None:
        self.ops, self.makers = list[Op](), dict[Value, Op]()
        self._costs, self._limit = costs, limit
        self._arguments, self._results = set(block.arguments), set(block.results)
        self._joins_passes, self._tried = joins_passes, set[Value]()
        self._backward = next((op for op in block.ops if op.primitive is BACKWARD), None)
        self._users: dict[Value, dict[Op, None]] = collections.defaultdict(dict)
        self.splice(slice(0, 0), block.ops)

    def splice(self, span: slice, new: list[Op]) -> None:
        """Puts the operations `new` in the place of `self.ops[span]`."""
        for op in self.ops[span]:
            for x in op.inputs + op.captures:
                self._users[x].pop(op, None)
            for x in op.outputs:
                del self.makers[x]
        for op in new:
            for x in op.inputs + op.captures:
                self._users[x][op] = None
        self.ops[span] = new
        self.makers |= makers(new)
        self._positions = dict(zip(self.ops, range(len(self.ops)), strict=True))

    def span(self, ops: Iterable[Op]) -> slice:
        """The positions from the first of `ops` to the last."""
        positions = [self._positions[op] for op in ops]
        return slice(min(positions), max(positions) + 1)

    def is_forward(self, op: Op) -> bool:
        return self._backward is None or self._positions[op] < self._positions[self._backward]

    def is_free_after(self, x: Value, span: slice) -> bool:
        """Whether the buffer of `x` belongs to this block, and nothing after `span` reads it."""
        is_own = (x in self.makers or x in self._arguments) and x not in self._results
        return is_own and all(self._positions[op] < span.stop for op in self._users[x])

    def latest_input(self, loop: Loop) -> Value | None:
        """The last activation that this block computes, of those that `loop` slices."""
        sliced = (x for x, dim in loop.inputs if dim is not None and x in self.makers)
        activations = (x for x in sliced if not self._costs.is_like_a_weight(x))
        return max(activations, key=lambda x: self._positions[self.makers[x]], default=None)

    def uncut_activations(self, loop: Loop) -> dict[Value, set[int]]:
        """The activations that every tile reads or adds to, with the dimensions of their tokens."""
        costs, uncut = self._costs, (x for x, dim in loop.inputs + loop.outputs if dim is None)
        return {x: {s.dim for s in costs.tokens(x)} for x in uncut if not costs.is_like_a_weight(x)}

    def is_large(self, x: Value) -> bool:
        return self._costs.nbytes(x) > self._limit and not self._costs.is_like_a_weight(x)

    def large_arrays(self) -> list[Value]:
        """The largest come first, and of equal ones the latest."""
        large = (x for x in reversed(self.makers) if self.is_large(x) and not is_expansion(x))
        return sorted(large, key=self._costs.nbytes, reverse=True)

    def is_new(self, x: Value) -> bool:
        """Whether `x` is still in the block, and was in no chain that `best_chain` has found."""
        return x in self.makers and x not in self._tried

    def best_chain(self, seed: Value) -> Chain | None:
        """Returns the chain that tiles `seed` along its best dimension, if that saves memory."""
        chains = [chain for dim in range(len(seed.shape)) if (chain := self.chain(seed, dim))]
        best = min(chains, key=lambda chain: chain.rank, default=None)
        self._tried.update(best.dims if best else ())
        return best if best and best.rank[0] < self._costs.nbytes(seed) else None

    def ends_in_the_loss(self, chain: Chain) -> bool:
        """Whether no matmul or loop lies between the forward half of `chain` and the loss."""
        waiting = [op for op in chain.ways if self.is_forward(op)]
        seen = set(waiting)
        while waiting:
            users = (op for x in waiting.pop().outputs for op in self._users[x])
            for op in (op for op in users if op not in seen and self.is_forward(op)):
                if is_expensive(op):
                    return False
                seen.add(op)
                waiting.append(op)
        return True

    def chain(self, seed: Value, dim: int) -> Chain | None:
        """Returns the chain that tiles `seed` along `dim`, or None if it cannot be tiled there."""
        costs, length = self._costs, seed.shape[dim]
        ways = self._trimmed(self._grown(seed, dim)) if length > costs.rows.parts(seed, dim) else {}
        splits = {split.at(0) for split in costs.rows.get(seed, ()) if split.dim == dim}
        # Attention's scores have the tokens twice, and are split along whichever is being tiled.
        operands = (
            cut for op, way in ways.items() for cut in zip(op.inputs, way.in_dims, strict=True)
        )
        tokens = {s.at(0) for x, at in operands for s in costs.tokens(x) if s.dim == at}
        groups = math.prod(split.n for split in splits | tokens)
        if self.makers[seed] not in ways or length <= groups or length % groups:
            return None
        dims = {x: way.out_dim for op, way in ways.items() for x in op.outputs}
        size = _tile_size(length // groups, -(-costs.nbytes(seed) // self._limit))
        loops, count = self._loops(ways, dims, length), length // groups / size
        inputs = [cut for loop in loops for cut in loop.inputs]
        outputs = [cut for loop in loops for cut in loop.outputs]
        # JAX slices a dimension that is typed as sharded only if each device slices its own part.
        if any(_typed_parts(*cut) not in (1, groups) for cut in [*inputs, *dims.items()]):
            return None
        whole = (costs.nbytes(x) for x, _ in outputs if self.is_large(x))
        largest = max(self._limit, costs.nbytes(seed) / count, *whole)
        # Cutting a weight, or a dimension that a model axis splits, would communicate in every
        # iteration. So may a sum over a split sequence, unless the tiles cut its tokens.
        cuts = (cut for cut in inputs + outputs if cut[1] is not None)
        sends = any(costs.is_like_a_weight(cut[0]) or cut in costs.model_dims for cut in cuts)
        sends |= bool(costs.tokens(seed)) and not tokens
        traffic = count * sum(costs.nbytes(x) for x, at in inputs + 4 * outputs if at is None)
        rank = largest, sends, size < _THINNEST, traffic
        return Chain(ways, dims, loops, length, groups, size, bool(tokens), rank)

    def _grown(self, seed: Value, dim: int) -> dict[Op, Factor]:
        """Returns the operations that the cut of `seed` along `dim` reaches, with their factors.

        The cut spreads into a matmul only from a large array.
        """
        ways, dims, waiting = dict[Op, Factor](), {seed: dim}, collections.deque([seed])
        is_forward = self.is_forward(self.makers[seed])
        while waiting:
            x = waiting.popleft()
            for op in [*([self.makers[x]] if x in self.makers else []), *self._users[x]]:
                if op in ways or not is_pure(op) or (is_expensive(op) and not self.is_large(x)):
                    continue
                if not self._joins_passes and self.is_forward(op) != is_forward:
                    continue
                if len(meshes_of([seed, *op.inputs, *op.outputs])) > 1:  # A loop is on one mesh.
                    continue
                for way in _ways(op, seed.shape[dim]):
                    if self._costs.exchanges_tokens(op, way):
                        continue
                    cuts = [*zip(op.inputs, way.in_dims, strict=True), *_results(op, way)]
                    if (x, dims[x]) in (_results(op, way) if x in op.outputs else cuts):
                        ways[op] = way
                        new = {y: at for y, at in cuts if at is not None and y not in dims}
                        dims |= new
                        waiting += (y for y in new if y in self.makers)
                        break
        return ways

    def _trimmed(self, ways: dict[Op, Factor]) -> dict[Op, Factor]:
        """Keeps the operations that read or make a large array, and those that lie between them."""
        ops = sorted(ways, key=self._positions.__getitem__)
        core = {op for op in ops if any(map(self.is_large, op.inputs + op.outputs))}
        after, before = set(core), set(core)
        for op in ops:
            after.update([op] if any(self.makers.get(x) in after for x in op.inputs) else ())
        for op in reversed(ops):
            before.update(
                [op] if any(y in before for x in op.outputs for y in self._users[x]) else ()
            )
        kept: dict[Op, Factor] = {}
        for op in (op for op in ops if op in after and op in before):
            # A view of an array that is whole anyway is free outside the loop, but a copy inside
            # it.
            is_view = op.name in IDENTITIES or op.name == "reshape"
            if not is_view or self.makers.get(op.inputs[0]) in kept:
                kept[op] = ways[op]
        return kept

    def _levels(self, ways: dict[Op, Factor], dims: dict[Value, Dim]) -> list[list[Op]]:
        """Groups the chain's operations by level, as the module's docstring defines it."""
        levels: dict[int, list[Op]] = collections.defaultdict(list)
        level_of: dict[Value, int] = {}
        floor = highest = 0  # No loop reaches across an effect.
        for op in self.ops[self.span(ways)]:
            # Maps each operand to whether `op` needs it whole, and not just one tile of it.
            read = dict.fromkeys(op.inputs + op.captures, True)
            if op in ways:
                cuts = list(zip(op.inputs, ways[op].in_dims, strict=True))
                read = {
                    x: any(y is x and (at is None or at != dims.get(x)) for y, at in cuts)
                    for x in read
                }
            after = (level_of.get(x, 0) + (whole and x in dims) for x, whole in read.items())
            level = max([floor, *after])
            highest = max(highest, level)
            if op.effectful:
                floor = highest = highest + 1
            level_of.update(dict.fromkeys(op.outputs, level))
            levels[level] += [op] * (op in ways)
        return [levels[level] for level in sorted(levels) if levels[level]]

    def _loops(self, ways: dict[Op, Factor], dims: dict[Value, Dim], length: int) -> list[Loop]:
        """Builds a loop for each level, last first, so that each knows what the later ones read."""
        costs = self._costs
        needed = {
            x for x in dims if x in self._results or any(y not in ways for y in self._users[x])
        }
        entering = (x for op in ways for x in op.inputs if x not in dims and not self._is_cheap(x))
        sizes = (costs.nbytes(x) for x in entering if not costs.is_like_a_weight(x))
        # A large array of more bytes than this is computed again in a later loop, and not passed to
        # it.
        kept = 1.5 * max(sizes, default=0)

        def step_for(cut: ArrayCut, own: set[Op]) -> tuple[Op, Factor] | None:
            """Returns the step that computes `cut` inside the loop, or None for an input."""
            x, dim = cut
            if x in dims:
                op, nbytes = self.makers[x], costs.nbytes(x)
                alike = {y for y in op.inputs if 4 * costs.nbytes(y) > nbytes}
                is_better_made = nbytes > kept or (op.name in _CHEAP and len(alike) <= 1)
                is_copied = dim is not None and self.is_large(x) and is_better_made
                is_made = dims[x] == dim and (op in own or is_copied)
                return (op, ways[op]) if is_made else None
            if dim is None or x.source is None:
                return None
            options = ways_to_tile(x.source, length) if self._is_cheap(x) else ()
            return next(((x.source, way) for way in options if way.out_dim == dim), None)

        loops = []
        for ops in reversed(self._levels(ways, dims)):
            outputs = [(x, dims[x]) for op in ops for x in op.outputs if x in needed]
            steps, inputs = _traced_back(outputs, functools.partial(step_for, own=set(ops)))
            steps.sort(key=lambda step: self._positions.get(step[0], -1))
            needed.update(x for x, _ in inputs)
            loops.append(Loop(ops, steps, inputs, outputs))
        return loops[::-1]

    def _is_cheap(self, x: Value) -> bool:
        """Whether `x` is an expansion, such as a mask, that JAX has hoisted out of this block."""
        return x not in self.makers and is_expansion(x)


def _ways(op: Op, n: int) -> list[Factor]:
    """Like `ways_to_tile`, with what only a loop of tiles can do: draw bits, and keep a maximum."""
    if op.name == "random_bits" and is_counted(op):
        return [Factor((None,), dim) for dim, k in enumerate(op.outputs[0].shape) if k % n == 0]
    return even_factors(op, n) if op.name in REDUCTIONS else ways_to_tile(op, n)


def _typed_parts(x: Value, dim: Dim) -> int:
    """The number of devices over which the type of `x` splits `dim`."""
    if dim is None:
        return 1
    sharding = x.aval.sharding
    return math.prod(sharding.mesh.shape[axis] for axis in names_in(sharding.spec.partitions[dim]))


def is_expansion(x: Value, depth: int = 12) -> bool:
    """Whether `x` is made from much smaller arrays, by work that XLA fuses into its uses."""
    if x.source is None or x.source.name not in _CHEAP or not depth:
        return False
    operands = (y for y in x.source.inputs if y.shape and 4 * y.size > x.size)
    return all(is_expansion(y, depth - 1) for y in operands)


def _traced_back(
    outputs: list[ArrayCut], step_for: Callable[[ArrayCut], tuple[Op, Factor] | None]
) -> tuple[list[tuple[Op, Factor]], list[ArrayCut]]:
    """Returns the steps that make `outputs`, in order, and what they read from outside the loop."""
    steps, inputs, seen = list[tuple[Op, Factor]](), list[ArrayCut](), set[ArrayCut]()
    waiting: list[ArrayCut | list[tuple[Op, Factor]]] = [*outputs]
    while waiting:
        if isinstance(cut := waiting.pop(), list):
            steps += cut
        elif cut not in seen and (step := step_for(cut)):
            seen.update(_results(*step))
            waiting += [[step], *zip(step[0].inputs, step[1].in_dims, strict=True)]
        elif cut not in seen:
            seen.add(cut)
            inputs.append(cut)
    return steps, inputs


def _results(op: Op, way: Factor) -> list[ArrayCut]:
    return [(x, way.out_dim) for x in op.outputs]


def _tile_size(length: int, count: int) -> int:
    """Returns a tile length of at most `length / count`, preferably one that divides `length`."""
    most = max(1, length // count)
    return next((size for size in range(most, most // 2, -1) if length % size == 0), most)
