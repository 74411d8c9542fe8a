"""The devices that a step is compiled for: 8 CPU devices, or H100s that need not exist."""

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

H100 = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "shared_memory_per_block": 49152,
    "shared_memory_per_block_optin": 232448,
    "shared_memory_per_core": 233472,
    "threads_per_core_limit": 2048,
    "core_count": 132,
    "fpus_per_core": 128,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "memory_bandwidth": 3352320000000,
    "l2_cache_size": 52428800,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84978434048,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
}


def mesh_for(target: str) -> Mesh:
    """`target` is "cpu-8", or a number of H100s in nodes of 8, as in "h100-32"."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    if target == "cpu-8":
        devices = jax.devices()
    else:
        info = " ".join(f"{name}: {value}" for name, value in H100.items())
        config = (
            f"gpu_device_info {{ {info} cuda_compute_capability {{ major: 9 }} }} "
            'platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 } '
            'device_description_str: "NVIDIA H100 80GB HBM3"'
        )
        devices = topologies.get_topology_desc(
            "h100",
            "cuda",
            target_config=config,
            topology=f"{int(target.partition('-')[2]) // 8}x1x8",
        ).devices
    return Mesh(np.array(devices), ("data",))
