"""Turns a program that has been through the passes back into JAX operations.

`rules` says what each operation becomes, and is where a reduce-scatter or an all-gather reaches
`_comm`. `partials` runs the operations on each device's own rows, `lockstep` the branches and loops
in which devices must keep together, and `windows` the convolutions that XLA must not split freely.
"""

from jaxzero._step.lowering.rules import Lowering

__all__ = ["Lowering"]
