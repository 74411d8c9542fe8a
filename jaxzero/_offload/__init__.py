"""Runs per-device code on arrays that live in host memory, a piece at a time.

The code is traced as if they were on the device. What it does to them element by element becomes a
*sweep*: a loop that fetches the next piece while it works on this one, and writes results in place.

    AdamW    clipping's norm   ▶  sweep: moments, master and the new parameter
    LAMB     sweep: two norms  ▶  all-reduce  ▶  sweep: moments, master and the new parameter
    Muon     sweep: momentum   ▶  Newton-Schulz on the device  ▶  sweep: master and parameter

`branches` opens the `cond`s that hide such work, `sweeps` finds it, `pieces` runs one sweep, and
`stream` runs them all. No optimizer is known by name.
"""

from jaxzero._offload.stream import ON_DEVICE, piece_size, streamed
from jaxzero._offload.sweeps import Sweeps

__all__ = ["ON_DEVICE", "Sweeps", "piece_size", "streamed"]
