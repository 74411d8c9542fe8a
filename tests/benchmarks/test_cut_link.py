"""The demo on two hosts, which are network namespaces, with the link cut in the middle of a run."""

import contextlib
import subprocess
import sys
import time

import pytest

from benchmarks.hosts import network
from jaxzero.checkpoint import latest_step
from tests.support import ROOT

pytestmark = [pytest.mark.any_jax, pytest.mark.exhaustive]


@contextlib.contextmanager
def running(hosts, command):
    workers = network.start(hosts, command, stdout=subprocess.PIPE, text=True)
    try:
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()


def set_link(host, state):
    subprocess.run([*network.inside(host), "ip", "link", "set", "eth0", state], check=True)


def test_every_host_exits_with_an_error_and_the_same_command_resumes(tmp_path):
    if subprocess.run("unshare --net ip link add x type veth", shell=True).returncode:
        pytest.skip("network namespaces need root and iproute2")
    flags = ["--steps", "60", "--checkpoint-every", "5", "--internode-dtype", "int8"]
    command = [sys.executable, ROOT / "examples/train_lm.py", "--checkpoint-dir", tmp_path, *flags]
    with network.hosts(2) as hosts:
        with running(hosts, command) as workers:
            deadline = time.monotonic() + 200
            while latest_step(tmp_path) is None:
                assert workers[0].poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.05)
            set_link(hosts[1], "down")
            assert all(worker.wait(timeout=120) for worker in workers)
        assert 5 <= (saved := latest_step(tmp_path)) < 60
        set_link(hosts[1], "up")
        with running(hosts, command) as workers:
            printed = workers[0].communicate(timeout=200)[0]
            assert [worker.wait(timeout=60) for worker in workers] == [0, 0]
    assert f"Resumed from step {saved}." in printed
    assert latest_step(tmp_path) == 60
