"""Holds one program of a step, together with the facts that are needed to estimate its cost."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxzero._ir.graph import Op
from jaxzero._passes.program import Program

# The names of a step's programs. Only a step with microbatches may have more than the main one.
MAIN, FIRST_PASS = "main", "first pass"


class Traced(NamedTuple):
    """A model's program, and how the step uses it.

    Attributes:
        parameters: How many of the program's weights the optimizer holds. The others belong to
            another model, such as a teacher.
        needed: The positions of the weights whose gradients are the program's first results.
        statistics: The operations that mix rows, such as batch norm, and see only one microbatch.
        copies: If only a sample of the parameters was traced, how many parameters each weight in
            `needed` stands for.
        flops: The FLOPs of the model as it was traced, without recomputation. A plan fills it in.
    """

    program: Program
    parameters: int
    needed: Sequence[int]
    statistics: Sequence[Op] = ()
    copies: Sequence[float] = ()
    flops: float = 0
