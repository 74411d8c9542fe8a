"""Splits the whole batch's loss in two, so that microbatches give its numbers by construction.

The *body* is what can be shown to treat each row by itself. It runs on each microbatch. The *tail*
is all the rest, whatever that does, and runs on the body's joined rows and summed terms. What the
batch alone gives, such as a count of tokens, is computed *ahead*.

    before                          after, for 4 microbatches
    (w, x, mask) {                  ahead: (x, mask) { return reduce_sum mask, x, mask }
      losses = model w x            body: (w, count, x[i], mask[i]) {
      total = reduce_sum losses       total = reduce_sum (model w x[i])
      count = reduce_sum mask         return div total count }
      mean = div total count        tail: (w, mean) { return sqrt mean }
      return sqrt mean }

`propagate` finds what a microbatch has of each value, with `calls` for kernels and `own` for the
two exceptions. `body` and `tail` then build the programs, `choice` says whether they will do,
and `sweeps` how often the body must run.
"""

from jaxzero._passes.microbatches.choice import REMEDIES, InseparableError, best_split
from jaxzero._passes.microbatches.kinds import Kind
from jaxzero._passes.microbatches.split import Cut, Roles, Split
from jaxzero._passes.microbatches.sweeps import Sweep, sweeps_of
from jaxzero._passes.microbatches.weighted import How, weighted

__all__ = [
    "REMEDIES",
    "Cut",
    "How",
    "InseparableError",
    "Kind",
    "Roles",
    "Split",
    "Sweep",
    "best_split",
    "sweeps_of",
    "weighted",
]
