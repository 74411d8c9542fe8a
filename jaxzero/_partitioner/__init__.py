"""Runs a function that was written for unsharded arrays on shards of them. It knows no optax.

`trace` records the function at its true shapes, `schedule` decides how each value is sharded and
when devices communicate, and `evaluate` carries that out. An operation with no rule has its
operands gathered and runs on every device, which is always right and only slower.
"""

from jaxzero._partitioner.analysis import every_op, is_move, is_zero, origins, varying
from jaxzero._partitioner.evaluate import evaluate
from jaxzero._partitioner.graph import Block, Value
from jaxzero._partitioner.schedule import Schedule, schedule
from jaxzero._partitioner.trace import record, trace
from jaxzero._partitioner.vectorize import vectorize

__all__ = [
    "Block",
    "Schedule",
    "Value",
    "evaluate",
    "every_op",
    "is_move",
    "is_zero",
    "origins",
    "record",
    "schedule",
    "trace",
    "varying",
    "vectorize",
]
