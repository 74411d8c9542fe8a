"""Prints a graph as text, for plans and tests.

    (a: f32[8,4], b: f32[8,2]) {
      c: partial f32[4,2] = dot_general a@0 b@0
      return c
    }

`a@0` means that each device works on its own rows of `a`, which lie along dimension 0. A `partial`
value is a sum of which each device holds one term, and a `shard` is a value of which each device
holds one part. A scalar constant is printed as its number. Operations' parameters are left out.
"""

import string
from collections.abc import Iterable

from jaxzero._ir.constants import host_copy, is_known
from jaxzero._ir.graph import Block, Value


def show(block: Block, names: dict[Value, str] | None = None) -> str:
    """Returns `block` as text. Calls that are given one `names` dict name each value alike."""
    return "\n".join(_lines(block, {} if names is None else names))


def _type(value: Value) -> str:
    form = "shard " if value.splits else "partial " if value.is_partial else ""
    return form + value.aval.str_short(short_dtypes=True)


def _lines(block: Block, names: dict[Value, str]) -> list[str]:
    def name(value: Value) -> str:
        if is_known(value) and not value.shape:
            return str(host_copy(value))
        lap, letter = divmod(len(names), len(string.ascii_lowercase))
        return names.setdefault(value, f"{string.ascii_lowercase[letter]}{lap or ''}")

    def defined(values: Iterable[Value]) -> str:
        return ", ".join(f"{name(x)}: {_type(x)}" for x in values)

    header, lines = f"({defined(block.arguments)}) {{", []
    for op in block.ops:
        pairs = zip(op.inputs, op.rows or [()] * len(op.inputs), strict=True)
        operands = [name(x) + "".join(f"@{split.dim}" for split in rows) for x, rows in pairs]
        lines.append(" ".join([defined(op.outputs), "=", op.name, *operands]))
        if op.name in ("all_gather", "reduce_scatter") and any(x.name for x in op.outputs):
            lines[-1] += f"  # {', '.join(x.name for x in op.outputs)}"
        lines += [f"  {line}" for body in op.blocks for line in _lines(body, names)]
    lines.append(" ".join(["return", *map(name, block.results)]))
    return [header, *(f"  {line}" for line in lines), "}"]
