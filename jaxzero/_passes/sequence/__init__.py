"""Keeps a sequence that is split along its tokens split through the whole model.

XLA can split a dimension only into consecutive parts, and the other passes need those to be equal.
A model leaves that form when it shifts its tokens or flattens them. And cuDNN's attention refuses
split tokens altogether.

    dims    finds the dimensions that hold tokens, and the `Form` in which each array is best held
    forms   moves an array from one form to another
    held    rewrites the program to work on arrays in those forms
    heads   runs cuDNN's attention on each device's share of the heads
"""

from jaxzero._ir.analysis import every_op, has_explicit_axes
from jaxzero._ir.primitives import CUDNN_ATTENTION
from jaxzero._ir.rewrite import rewrite
from jaxzero._ir.trace import with_calls_inlined
from jaxzero._passes.program import Program
from jaxzero._passes.rows import sequence_axes
from jaxzero._passes.sequence.dims import Dimensions
from jaxzero._passes.sequence.heads import by_heads
from jaxzero._passes.sequence.held import with_arrays_held


def keep_sequence_split(program: Program) -> Program:
    group, block = program.group, program.block
    if group.mapped or group.workers == 1 or not (axes := sequence_axes(block)):
        return program
    # On Explicit axes, the model's own types say how each array is split.
    if has_explicit_axes(group.mesh, (x for op in every_op(block) for x in op.outputs)):
        return program
    block = with_calls_inlined(block)
    dims = Dimensions(block)
    if any(op.name in CUDNN_ATTENTION for op in every_op(block)):
        block = rewrite(block, lambda op: by_heads(group, op, dims, axes))
        dims = Dimensions(block)
    return program._replace(block=with_arrays_held(group, block, dims))
