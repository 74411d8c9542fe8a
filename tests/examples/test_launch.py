"""When the examples let JAX look for other processes. Nothing here opens a connection."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import launch
import pytest

pytestmark = pytest.mark.any_jax

TPU_VM = {"TPU_ML_PLATFORM": "JAX"}


@pytest.mark.parametrize(
    ("env", "joins"),
    [
        ({}, False),
        ({"SLURM_NTASKS": "1", "SLURM_STEP_NUM_TASKS": "1"}, False),
        ({"SLURM_NTASKS": "8", "SLURM_JOB_ID": "7", "SLURM_PROCID": "0"}, False),  # With no srun.
        ({"SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "8", "JAX_PLATFORMS": "cuda"}, True),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, True),
        (TPU_VM, True),
        (TPU_VM | {"JAX_PLATFORMS": "tpu,cpu"}, True),
        (TPU_VM | {"JAX_PLATFORMS": "cpu"}, False),
        (TPU_VM | {"TPU_SKIP_MDS_QUERY": "1"}, False),
        (TPU_VM | {"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        (TPU_VM | {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_SKIP_MDS_QUERY": "1"}, True),
        (TPU_VM | {"TPU_PROCESS_ADDRESSES": "a:1,b:1"}, True),
        (TPU_VM | {"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, True),
    ],
)
def test_which_environments_are_clusters(env, joins):
    assert launch.in_cluster(env) is joins


@pytest.mark.parametrize(("hosts", "joins"), [("a:1,b:1\n", True), ("a:1\n", False)])
def test_a_pod_may_list_its_hosts_in_a_file(tmp_path, hosts, joins):
    (tmp_path / "hosts").write_text(hosts)
    env = {"TPU_PROCESS_ADDRESSES_PATH": str(tmp_path / "hosts"), "TPU_WORKER_HOSTNAMES": "a"}
    assert launch.in_cluster(TPU_VM | env) is joins


ON_A_POD_HOST = """
import os, jax, launch
del os.environ["TPU_SKIP_MDS_QUERY"]  # JAX sets this where it finds no chips.
jax.distributed.initialize = lambda: print("joined")  # The real one would ask the metadata server.
launch.join()
"""


@pytest.mark.skipif(importlib.util.find_spec("libtpu") is not None, reason="it would load libtpu")
def test_a_host_joins_when_jax_takes_it_for_a_tpu_vm():
    env = {"JAX_FORCE_TPU_INIT": "1", "TPU_SKIP_MDS_QUERY": "1", "PATH": os.environ["PATH"]}
    command, examples = [sys.executable, "-c", ON_A_POD_HOST], Path(launch.__file__).parent
    assert subprocess.check_output(command, cwd=examples, env=env, text=True) == "joined\n"
