"""Computes tokens a second, model FLOPs utilization (MFU) and peak memory, for the log."""

import dataclasses
import resource
import sys

import jax

from finetuner.packing import Batch, real_tokens

# The makers' figures for dense bf16 matmuls, by the start of `device_kind`. The first match counts.
PEAK_TFLOPS = {
    "NVIDIA A100": 312,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H100": 989,
    "NVIDIA H200 NVL": 835,
    "NVIDIA H200": 989,
    "NVIDIA B200": 2250,
    "TPU v4 lite": 137,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v5": 459,
    "TPU v6 lite": 918,
    "TPU v6e": 918,
}


def peak_flops(device_kind: str, dtype: str) -> float | None:
    """Returns one device's peak FLOPs a second, or `None` if unknown, as for a MIG slice."""
    if dtype != "bfloat16" or "MIG" in device_kind:
        return None
    return next((x * 1e12 for kind, x in PEAK_TFLOPS.items() if device_kind.startswith(kind)), None)


def peak_memory() -> str:
    """Describes the fullest local device's peak, or the process's on CPUs, which report none."""
    # A TPU counts a step's temporaries as reserved, and not as in use.
    every = (x.memory_stats() or {} for x in jax.local_devices())
    peaks = [x.get("peak_bytes_in_use", 0) + x.get("peak_bytes_reserved", 0) for x in every]
    if any(peaks):
        return f"{max(peaks) / 1e9:.1f} GB on a device"
    unit = 1 if sys.platform == "darwin" else 1024
    return (
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9:.1f} GB in the process"
    )


@dataclasses.dataclass
class Meter:
    """Averages over the steps so far, apart from the first, which compiles.

    Attributes:
        most: The tokens a second at which the devices would be at their peak FLOPs, if known.
    """

    most: float | None = None
    tokens: int = 0
    seconds: float = 0
    is_warm: bool = False

    def __call__(self, batch: Batch, seconds: float) -> list[str]:
        """Counts a step, and returns the figures to show."""
        figures = []
        if self.is_warm:
            self.tokens, self.seconds = self.tokens + real_tokens(batch), self.seconds + seconds
            figures.append(f"{self.tokens / self.seconds:,.0f} tokens/s")
            if self.most:
                figures.append(f"MFU {self.tokens / self.seconds / self.most:.1%}")
        self.is_warm = True
        return [*figures, f"peak memory {peak_memory()}"]
