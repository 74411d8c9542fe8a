"""The memory, traffic and estimated time of a compiled training step of Llama 3.

Each device along the data axis gets one sequence of 2,048 tokens.
"""

import collections
import itertools
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from benchmarks import peers
from benchmarks.compile.estimate import ASSUMPTIONS, estimate
from benchmarks.llama_steps import STEPS, Training
from benchmarks.tables import markdown
from benchmarks.workloads.compiled import memory_of
from benchmarks.workloads.llama import OPTIMIZERS, TOKENS, Llama
from jaxzero._plan import hlo

# What MaxText and NVIDIA advise for FSDP on GPUs: overlap collectives, and merge smaller ones.
TUNED_FLAGS = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_enable_while_loop_double_buffering": True,
    "xla_gpu_pipeline_all_gather": "COLLECTIVE_PIPELINING_MODE_ON",
    "xla_gpu_pipeline_all_reduce": "COLLECTIVE_PIPELINING_MODE_ON",
    "xla_gpu_pipeline_reduce_scatter": "COLLECTIVE_PIPELINING_MODE_ON",
    "xla_gpu_all_gather_combine_threshold_bytes": 2**27,
    "xla_gpu_all_reduce_combine_threshold_bytes": 2**27,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**26,
    "xla_gpu_enable_all_gather_combine_by_dim": False,
    "xla_gpu_enable_reduce_scatter_combine_by_dim": False,
}
# jaxzero passes these to the compiler, so the peer may too. They do not always help it.
OWN_FLAGS = {
    "xla_gpu_dot_merger_threshold_mb": 0,
    "xla_gpu_experimental_parallel_collective_overlap_limit": 2,
}
TUNINGS = [TUNED_FLAGS, OWN_FLAGS, TUNED_FLAGS | OWN_FLAGS]


def compiled(mesh: Mesh, training: Training, flags: dict[str, Any] | None = None) -> Any:
    shape = (mesh.shape["data"], TOKENS + 1)
    rows = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=peers.on(mesh, P("data")))
    return training.step.lower(*training.abstract, rows).compile(flags)


def compare(devices: Mesh, only: list[str]) -> str:
    """Tabulates one device's memory, traffic and time, for `jit` and for jaxzero.

    `only` selects rows. With `stage=2 stage=3 mesh=8`, a row needs either stage, and that mesh.
    Muon, offload and the 70B model are left out unless they are named.
    """
    meshes = {str(devices.size): devices}
    if devices.size == 8:
        meshes["2x4"] = Mesh(np.reshape(devices.devices, (2, 4)), ("data", "model"))
    forms = {
        "scanned": Llama(),
        "list": Llama(scanned=False),
        "list-of-8": Llama(layers=8, scanned=False),
        "70b": Llama(layers=80, width=8192, hidden=28672),
    }
    chosen = collections.defaultdict(list)
    for word in only:
        kind, _, value = word.partition("=")
        chosen[kind].append(value)
    chosen.setdefault("optimizer", ["adamw"])
    chosen.setdefault("step", ["jit", "jit-tuned", "float32", "bfloat16"])
    chosen.setdefault("layers", ["scanned", "list", "list-of-8"])
    sizes = ["parameters and state", "peak", "sent", "from host", "to host"]
    times = ["estimated ms", "matmuls", "other kernels", "waiting", "seconds to trace and compile"]
    rows = [["GB on a device", *sizes, *times]]
    kinds = {"optimizer": OPTIMIZERS, "layers": forms, "mesh": meshes, "stage": "23", "step": STEPS}
    for words in itertools.product(*kinds.values()):
        label, (optimizer, form, layout, stage, name) = dict(zip(kinds, words, strict=True)), words
        if all(label[kind] in values for kind, values in chosen.items()):
            started, mesh, model = time.perf_counter(), meshes[layout], forms[form]
            training = STEPS[name](mesh, model.shapes(), int(stage), OPTIMIZERS[optimizer])
            programs = [
                compiled(mesh, training, x) for x in (TUNINGS if name == "jit-tuned" else [{}])
            ]
            seconds = (time.perf_counter() - started) / len(programs)
            modules = {x: hlo.Module(x.as_text(), mesh.size) for x in programs}
            program, module = min(modules.items(), key=lambda x: sum(estimate(x[1])))
            copied, parts = module.host_traffic(), estimate(module)
            nbytes = [
                program.memory_analysis().argument_size_in_bytes,
                memory_of(program)["peak_bytes"],
                module.sent().total(),
                copied[True, False] + copied[True, True],
                copied[False, True] + copied[True, True],
            ]
            spent = [*(1e3 * x for x in (sum(parts), *parts)), seconds]
            text = " ".join(map("=".join, label.items()))
            rows.append([text, *(f"{x / 1e9:.2f}" for x in nbytes), *(f"{x:.0f}" for x in spent)])
            print(rows[-1], file=sys.stderr)
    return f"{markdown(rows)}\n\n{ASSUMPTIONS}"
