"""An estimate of a step's time, from its traffic and the chips' published peak rates."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jax.sharding import Mesh

from benchmarks.hlo import Transfer

# Dense bf16 FLOP/s, and bytes/s one way on a link, from NVIDIA's and Google's data sheets.
# An H100's NVLinks all lead to one switch, and count as one link.
RATES = {"gpu": (989e12, 450e9), "TPU v5 lite": (197e12, 50e9), "TPU v5": (459e12, 100e9)}


@dataclasses.dataclass(frozen=True)
class Fabric:
    """`links` is the mean number that a chip has to others of the mesh."""

    flops: float
    link_rate: float
    links: float = 1.0
    coords: Sequence[Sequence[int]] = ()

    @classmethod
    def of(cls, mesh: Mesh) -> "Fabric":
        devices = list(mesh.devices.flat)
        if devices[0].platform != "tpu":
            return cls(*RATES["gpu"])
        coords = np.array([device.coords for device in devices])
        neighbours = abs(coords[:, None] - coords).sum(-1) == 1
        return cls(*RATES[devices[0].device_kind], neighbours.sum(1).mean(), coords.tolist())

    def seconds(self, flops: float, transfers: Sequence[Transfer]) -> float:
        def sending(is_exposed: bool) -> float:
            load = sum(x.nbytes * x.links for x in transfers if x.is_exposed == is_exposed)
            return load / (self.links * self.link_rate)

        return max(flops / self.flops, sending(False)) + sending(True)

    def assumptions(self) -> str:
        return (
            "Times are estimates, and nothing was run: the longer of the products and the "
            "overlapped transfers, plus the exposed ones. Products run at "
            f"{self.flops / 1e12:.0f} TFLOP/s. Traffic is spread evenly over {self.links:.2g} "
            f"links a chip, each of {self.link_rate / 1e9:.0f} GB/s. Latency, copies, elementwise "
            "work and the optimizer cost nothing."
        )
