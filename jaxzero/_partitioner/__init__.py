"""Runs a function that was written for whole arrays on shares of them.

`trace` records the function at its true shapes, `schedule` decides on which axis each value is
split and when devices talk, and `evaluate` carries that out. An operation with no rule has its
operands gathered and runs whole, which is always right and only slower.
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
