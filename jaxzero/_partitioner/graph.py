"""A traced function as a flat graph.

It differs from a jaxpr in two ways. Calls are inlined, so reductions from many of them can travel
together. And the body of a branch or loop refers directly to the values around it.
"""

import dataclasses
import functools
import math
from typing import Any

from jax.extend.core import Primitive

from jaxzero._split import Shape

ELEMENTWISE = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil
    clamp clz complex conj convert_element_type cos cosh digamma div eq erf erf_inv erfc exp exp2
    expm1 floor ge gt igamma igammac imag integer_pow is_finite le lgamma log log1p log2 logistic
    lt max min mul ne neg nextafter not or polygamma population_count pow real reduce_precision
    regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor zeta
    """.split()  # noqa: SIM905
)


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array at its true shape: the result of `source`, a `constant`, or else an argument."""

    shape: Shape
    dtype: Any
    source: "Op | None" = dataclasses.field(default=None, repr=False)
    constant: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    """One primitive. `cond`, `while` and `scan` have `blocks`."""

    primitive: Primitive
    params: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value]
    blocks: list["Block"] = dataclasses.field(default_factory=list)
    effectful: bool = False

    def __post_init__(self) -> None:
        for output in self.outputs:
            output.source = self

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def captures(self) -> list[Value]:
        return list(dict.fromkeys(value for block in self.blocks for value in block.captures))

    def bind(self, *operands: Any, **changed: Any) -> list[Any]:
        params = self.primitive.get_bind_params({**self.params, **changed})
        result = self.primitive.bind(*operands, **params)
        return list(result) if self.primitive.multiple_results else [result]


@dataclasses.dataclass(eq=False)
class Block:
    arguments: list[Value]
    ops: list[Op]
    results: list[Value]

    @functools.cached_property
    def reads(self) -> dict[Value, None]:
        """Every value that is used here, as an ordered set."""
        used = [value for op in self.ops for value in op.inputs + op.captures]
        return dict.fromkeys(used + self.results)

    @functools.cached_property
    def captures(self) -> list[Value]:
        """The values that come from outside this block."""
        own = {*self.arguments, *(value for op in self.ops for value in op.outputs)}
        return [value for value in self.reads if value not in own]
