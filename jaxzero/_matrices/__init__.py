"""Shares out an optimizer's work on whole matrices, so that each is worked on by one device.

    shards of every matrix ─ all_to_all ─▶ some matrices, whole ─▶ work ─ all_to_all ─▶ shards

`regions` finds the parts of a graph that hold products and decompositions, and `jobs` cuts a region
that works on a stack down to one matrix. `batches` groups like regions, `pieces` gives each item
an owner, and `work` runs them. No optimizer is known by name.
"""

from jaxzero._matrices.batches import Sharer
from jaxzero._matrices.costs import is_heavy
from jaxzero._matrices.estimates import flops_by_device, temporary_bytes

__all__ = ["Sharer", "flops_by_device", "is_heavy", "temporary_bytes"]
