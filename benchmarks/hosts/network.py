"""Several hosts on this machine, as network namespaces on one switch that has no way out.

It needs root and iproute2. The kernel limits and counts what each host sends.
"""

import contextlib
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

SUBNET, PORT = "10.77.0", 7700
MEGABITS = [None, 1600, 400, 100]  # A second, that a host may send. The first is no limit.


@contextlib.contextmanager
def _namespace(*setup: str) -> Iterator[int]:
    """Yields the id of a process that holds new namespaces, until the block ends."""
    script = "; ".join([*setup, "echo", "exec cat"])
    command = ["unshare", "--net", "--uts", "sh", "-ec", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not (holder.stdout and holder.stdout.readline()):
            raise SystemExit("Cannot make a network namespace. Run as root, with iproute2.")
        yield holder.pid


def inside(namespace: int) -> list[str]:
    """The words that run a command on a host, or on the switch."""
    return ["nsenter", "--target", str(namespace), "--net", "--uts"]


@contextlib.contextmanager
def hosts(count: int) -> Iterator[list[int]]:
    """Yields each host's namespace. A host's name is its address, on which Gloo listens."""
    with contextlib.ExitStack() as stack:
        switch, found = stack.enter_context(_namespace("ip link add switch up type bridge")), []
        for i in range(1, count + 1):
            found.append(stack.enter_context(_namespace(f"hostname {SUBNET}.{i}")))
            for namespace, arguments in [
                (
                    switch,
                    f"link add port{i} up master switch type veth peer eth0 netns {found[-1]}",
                ),
                (found[-1], f"address add {SUBNET}.{i}/24 dev eth0"),
                (found[-1], "link set eth0 up"),
                (found[-1], "link set lo up"),
            ]:
                subprocess.run([*inside(namespace), "ip", *arguments.split()], check=True)
        yield found


def start(
    namespaces: Sequence[int], command: Sequence[str], each: int = 1, **options: Any
) -> list[subprocess.Popen[Any]]:
    """Starts `command` in `each` processes on every host, with what `launch.join` reads."""
    shared = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "LAUNCH_ADDRESS": f"{SUBNET}.1:{PORT}",
        "LAUNCH_SIZE": str(each * len(namespaces)),
    }
    places = enumerate(namespace for namespace in namespaces for _ in range(each))
    return [
        subprocess.Popen([*inside(x), *command], env=shared | {"LAUNCH_RANK": str(rank)}, **options)
        for rank, x in places
    ]


def timed(
    steps: dict[str, Callable[[], Any]], wait_for_all: Callable[[], Any], sets_link: bool = True
) -> dict[str, dict[str, Any]]:
    """On a host: each step's median seconds at each speed, and the bytes that leave the host.

    The steps take turns. Of a host's processes, one `sets_link`.
    """
    results: dict[str, dict[str, Any]] = {name: {"seconds": []} for name in steps}
    for megabits in MEGABITS:
        if sets_link and megabits:
            limit = f"replace dev eth0 root tbf rate {megabits}mbit burst 256kb limit 64mb"
            subprocess.run(["tc", "qdisc", *limit.split()], check=True)
        seconds: dict[str, list[float]] = {name: [] for name in steps}
        for name in [*steps] * {None: 15, 100: 2}.get(megabits, 3):
            wait_for_all()
            sent, started = _bytes_sent(), time.perf_counter()
            steps[name]()
            wait_for_all()
            seconds[name].append(time.perf_counter() - started)
            results[name]["bytes"] = _bytes_sent() - sent
        for name, each in seconds.items():
            results[name]["seconds"].append(statistics.median(each))
    return results


def _bytes_sent() -> int:
    counters = Path("/proc/self/net/dev").read_text().partition("eth0:")[2]
    return int(counters.split()[8])
