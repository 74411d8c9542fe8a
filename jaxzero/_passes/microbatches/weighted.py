"""With `weight_fn`, each microbatch runs the loss as it is. This says how their `aux` combine.

Rows are joined, and sums, maxima and minima are the whole batch's. So is what follows from those
alone, unless it is a float that may be a mean. Everything else is averaged like the loss.
"""

from typing import Literal, NamedTuple

from jaxzero._comm.collectives import Combine
from jaxzero._core.dtypes import is_trainable
from jaxzero._ir.analysis import prune
from jaxzero._ir.graph import Block, Op, Value
from jaxzero._ir.rewrite import renamed
from jaxzero._passes.microbatches.sealed import sealed
from jaxzero._passes.microbatches.split import Cut, Roles, analysed
from jaxzero._passes.microbatches.twins import scaled_dim

# A number is the dimension along which the microbatches' values are joined.
How = Combine | Literal["mean", "last"] | int


class Weighted(NamedTuple):
    """A loss whose microbatches are batches of their own.

    Attributes:
        body: From a microbatch's arguments to its loss, its new state, and some further values.
        hows: How each of those combines.
        tail: From them, once combined, to `aux`.
    """

    body: Block
    hows: list[How]
    tail: Block


def weighted(whole: Block | None, cut: Cut, roles: Roles, count: int) -> Weighted:
    """With no trace of the `whole` batch, all of `aux` is averaged."""
    start, micro = 1 + len(roles.state), cut.micro
    if whole is None or len(micro.results) == start:
        aux = renamed(Block(micro.results[start:], [], [])).arguments
        return Weighted(micro, ["mean"] * len(aux), Block(aux, [], aux))
    outer, whole, micro = analysed(whole, cut, roles, count, excepts=False)
    found = sealed(outer, None, whole, list(map(outer.of, whole.arguments)))[-1]
    differing, twins = found.differing(), found.twins.values
    totals = {
        x
        for op in whole.ops
        for x in op.outputs
        if found.of(x).role == "term" and x in twins and not (found.of(x).factors or x in differing)
    }
    others = [op for op in whole.ops if totals.isdisjoint(op.outputs)]
    of_key = found.facts.after(whole.arguments[i] for i in roles.key)
    parts, ops, results = dict[Value, tuple[Value, How]](), dict[Op, None](), []
    for x, own in zip(whole.results[start:], micro.results[start:], strict=True):
        needed = prune(Block([], others, [x]), keep_effects=False)
        read = [y for y in needed.captures if y.constant is None]
        has_sums = any(found.of(y).combine == "sum" for y in read)
        may_be_a_mean = x not in totals and is_trainable(x.dtype) and has_sums
        if read and totals.issuperset(read) and x.shape == own.shape and not may_be_a_mean:
            parts |= {y: (twins[y], found.of(y).combine) for y in read}
            ops |= dict.fromkeys(needed.ops)
        else:
            dim, varies = scaled_dim(x, own, count), x in found.facts.of_batch or x in of_key
            (x,) = renamed(Block([x], [], [])).arguments
            parts[x] = own, dim if dim is not None else "mean" if varies else "last"
        results.append(x)
    body = Block(micro.arguments, micro.ops, micro.results[:start] + [x for x, _ in parts.values()])
    if any(op.effectful for op in ops):
        return weighted(None, cut, roles, count)
    tail = Block(list(parts), list(ops), results)
    return Weighted(prune(body), [how for _, how in parts.values()], renamed(tail))
