"""Runs a script as several local processes that talk over loopback.

    python examples/launch.py --processes 2 --devices 2 examples/train_lm.py --steps 100

The script calls `join()` before it uses JAX. The same call serves under Slurm and on a TPU pod.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

GRACE_SECONDS = 30


def join(cpu_devices: int = 4) -> None:
    """Joins the other processes, if there are any. With no accelerator, makes CPU devices."""
    import jax

    jax.config.update(
        "jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", cpu_devices))
    )
    if int(os.environ.get("LAUNCH_SIZE", 1)) > 1:  # One process has no need of gloo.
        address = os.environ["LAUNCH_ADDRESS"]
        size, rank = int(os.environ["LAUNCH_SIZE"]), int(os.environ["LAUNCH_RANK"])
        jax.distributed.initialize(
            address, size, rank, coordinator_bind_address=address, heartbeat_timeout_seconds=20
        )
    elif in_cluster(os.environ):
        jax.distributed.initialize()


def in_cluster(env: Mapping[str, str]) -> bool:
    """Decides if JAX may look for other processes. `env` is the environment after `import jax`."""
    # SLURM_NTASKS is set in any allocation. Only `srun` starts the tasks and sets the step's count.
    counts = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "MEGASCALE_NUM_SLICES")
    if any(int(env.get(name) or 1) > 1 for name in counts):
        return True
    if "tpu" not in (env.get("JAX_PLATFORMS") or "tpu"):
        return False
    if path := env.get("TPU_PROCESS_ADDRESSES_PATH"):
        return "," in Path(path).read_text()
    if (hosts := env.get("TPU_PROCESS_ADDRESSES", env.get("TPU_WORKER_HOSTNAMES"))) is not None:
        return "," in hosts  # GKE lists the hosts.
    # Elsewhere only the metadata server knows them, and JAX asks it on any TPU VM, even a lone one.
    # Importing JAX sets the first variable on a TPU VM, and the second where there is no TPU.
    return "TPU_ML_PLATFORM" in env and "TPU_SKIP_MDS_QUERY" not in env


def start(
    command: Sequence[str], processes: int, devices: int, **options: object
) -> list[subprocess.Popen]:
    """Starts `python *command` once for each rank. `options` go to `subprocess.Popen`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "LAUNCH_ADDRESS": address,
        "LAUNCH_SIZE": str(processes),
    }
    return [
        subprocess.Popen(
            [sys.executable, *command], env=shared | {"LAUNCH_RANK": str(rank)}, **options
        )
        for rank in range(processes)
    ]


def wait(workers: list[subprocess.Popen]) -> int:
    """Returns the worst exit status. Once a worker fails, the rest have `GRACE_SECONDS` to exit."""
    deadline = float("inf")
    while None in (statuses := [worker.poll() for worker in workers]):
        if any(statuses):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        if time.monotonic() > deadline:
            for worker in workers:
                worker.kill()
        time.sleep(0.1)
    return max(status if status >= 0 else 128 - status for status in statuses)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", "-n", type=int, default=2)
    parser.add_argument("--devices", type=int, default=2, help="CPU devices in each process")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a script and its arguments")
    args = parser.parse_args()
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or min(args.processes, args.devices) < 1:
        parser.error("give a script to run, and at least one process and one device")
    # Detached from the terminal, the workers hear Ctrl-C only once, from here.
    workers = start(command, args.processes, args.devices, start_new_session=True)

    def forward(number: int, frame: object) -> None:
        for worker in workers:
            worker.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, forward)
    return wait(workers)


if __name__ == "__main__":
    sys.exit(main())
