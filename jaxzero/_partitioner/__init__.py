"""Runs a function that was written for unsharded arrays on shards of them. It knows no optax.

`trace` records the function at its true shapes, `schedule` decides how each value is sharded and
when devices communicate, and `evaluate` carries that out. An operation with no rule has its
operands gathered and runs on every device, which is always right and only slower.
"""

from jaxzero._partitioner.analysis import is_zero, varying
from jaxzero._partitioner.evaluate import evaluate
from jaxzero._partitioner.graph import Block, Value
from jaxzero._partitioner.schedule import Schedule, schedule
from jaxzero._partitioner.trace import trace, trace_model
from jaxzero._partitioner.vectorize import vectorize

__all__ = [
    "Block",
    "Schedule",
    "Value",
    "evaluate",
    "is_zero",
    "schedule",
    "trace",
    "trace_model",
    "varying",
    "vectorize",
]
