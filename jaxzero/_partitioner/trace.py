"""From a Python function to a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jaxzero._compat import open_jaxpr, scan_operands
from jaxzero._partitioner.analysis import prune
from jaxzero._partitioner.graph import ELEMENTWISE, Block, Op, Value

# Calls, by the parameter that holds their body.
_CALLS = {
    "jit": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
# These say where a value should live, which is for the partitioner to decide.
_IDENTITIES = {"copy", "name", "reshard", "sharding_constraint"}
_REDUCTIONS = {"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"}


def trace(fn: Callable[..., Any], *args: Any) -> tuple[Block, Any]:
    """The graph of `fn` on the leaves of `args`, and the shapes of what it returns."""
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    return prune(_block(jaxpr, [])), shapes


def record(fn: Callable[..., Any], *args: Any) -> Block:
    """The graph of all that `fn` does, whether its results need that or not."""
    return _block(jax.make_jaxpr(fn)(*args), [])


def _value(var: Any, constant: Any = None) -> Value:
    aval = var.aval  # A token has neither shape nor dtype.
    return Value(tuple(getattr(aval, "shape", ())), getattr(aval, "dtype", None), None, constant)


def _block(closed: Any, captured: Sequence[Value]) -> Block:
    """A block whose first parameters are the `captured` values of the block around it."""
    arguments = [_value(var) for var in open_jaxpr(closed)[0].invars[len(captured) :]]
    ops: list[Op] = []
    results = inline(closed, [*captured, *arguments], ops)
    return Block(arguments, ops, results)


def inline(closed: Any, operands: Sequence[Value], ops: list[Op]) -> list[Value]:
    """Adds a jaxpr's operations to `ops`, and returns its results."""
    jaxpr, constants = open_jaxpr(closed)
    values = dict(zip(jaxpr.invars, operands, strict=True))
    values |= {var: _value(var, x) for var, x in zip(jaxpr.constvars, constants, strict=True)}

    def read(var: Any) -> Value:
        return _value(var, var.val) if isinstance(var, Literal) else values[var]

    for eqn in jaxpr.eqns:
        name, inputs = eqn.primitive.name, [read(var) for var in eqn.invars]
        if _CALLS.get(name) in eqn.params:
            outputs = inline(eqn.params[_CALLS[name]], inputs, ops)
        elif name in _IDENTITIES:
            outputs = inputs
        else:
            outputs = _append(_op(eqn, inputs), ops)
        values.update(zip(eqn.outvars, outputs, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _op(eqn: JaxprEqn, inputs: list[Value]) -> Op:
    name, params, blocks = eqn.primitive.name, dict(eqn.params), []
    if name == "cond" and params.get("branches_platforms") is None:
        blocks = [_block(branch, inputs[1:]) for branch in params["branches"]]
        inputs = inputs[:1]
    elif name == "while":
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        blocks = [
            _block(params["cond_jaxpr"], inputs[:first]),
            _block(params["body_jaxpr"], inputs[first:second]),
        ]
        inputs = inputs[second:]
    elif name == "scan":
        constants, params["carries"] = scan_operands(eqn)
        blocks, inputs = [_block(params["jaxpr"], inputs[:constants])], inputs[constants:]
    outputs = [_value(var) for var in eqn.outvars]
    return Op(eqn.primitive, params, inputs, outputs, blocks, bool(eqn.effects))


def _append(op: Op, ops: list[Op]) -> list[Value]:
    """Adds `op`, moved ahead of a `ravel` where it can be.

    A share does not survive flattening, and `vdot` and many hand-written norms begin with that.
    """
    originals = _before_ravel(op.inputs)
    if originals:
        shape = max((value.shape for value in originals), key=len)
        every_axis = tuple(range(len(shape)))
        if op.name in ELEMENTWISE and op.params.get("sharding") is None:
            inner = Value(shape, op.outputs[0].dtype)
            ops.append(Op(op.primitive, op.params, originals, [inner]))
            flat = {"new_sizes": op.outputs[0].shape, "dimensions": None, "sharding": None}
            op = Op(lax.reshape_p, flat, [inner], op.outputs)
        elif op.name in _REDUCTIONS and op.params["axes"] == (0,):
            op = Op(op.primitive, {**op.params, "axes": every_axis}, originals, op.outputs)
        elif op.name == "dot_general" and op.params["dimension_numbers"][0] == ((0,), (0,)):
            numbers = {"dimension_numbers": ((every_axis, every_axis), ((), ()))}
            op = Op(op.primitive, op.params | numbers, originals, op.outputs)
    ops.append(op)
    return op.outputs


def _before_ravel(inputs: list[Value]) -> list[Value]:
    """The inputs before flattening, if all but the scalars were flattened from one shape."""
    originals = []
    for value in inputs:
        op = value.source
        if not value.shape:
            originals.append(value)
        elif len(value.shape) == 1 and op and op.name == "reshape" and not op.params["dimensions"]:
            originals.append(op.inputs[0])
        else:
            return []
    shapes = {a.shape for a, b in zip(originals, inputs, strict=True) if b.shape}
    return originals if len(shapes) == 1 and () not in shapes else []
