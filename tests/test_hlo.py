"""The benchmarks' reader of compiled programs, on programs with known answers."""

import jax
import numpy as np
import pytest
from harness import mesh_of, needs_cpu
from jax import lax
from jax.sharding import PartitionSpec as P

from benchmarks.estimate import Fabric
from benchmarks.hlo import Transfer, host_traffic, transfers

ROW = [(x, 0) for x in range(4)]
RING = [(i, (i + 1) % 4) for i in range(4)]
PROGRAMS = {  # On 1,024 bytes: the kind, the bytes sent and the links that each crosses.
    "all-reduce": (lambda x: lax.psum(x, "data"), 1536, 1),
    "all-gather": (lambda x: lax.all_gather(x, "data"), 3072, 1),
    "reduce-scatter": (lambda x: lax.psum_scatter(x, "data", tiled=True), 768, 1),
    "all-to-all": (lambda x: lax.all_to_all(x, "data", 0, 0, tiled=True), 768, 20 / 12),
    "collective-permute": (lambda x: lax.ppermute(x, "data", RING), 1024, 6 / 4),
}


def compiled(fn, mesh):
    needs_cpu()
    spec = P(mesh.axis_names)
    mapped = jax.shard_map(fn, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.jit(mapped).lower(np.ones(256 * mesh.size, np.float32)).compile().as_text()


@pytest.mark.parametrize("kind", PROGRAMS)
def test_one_collective(kind):
    fn, nbytes, links = PROGRAMS[kind]
    assert transfers(compiled(fn, mesh_of()), ROW) == [Transfer(kind, "f32", nbytes, links, True)]


def test_nested_loops_and_a_group_of_distant_devices():
    def fn(x):
        inner = lambda _, x: lax.fori_loop(0, 5, lambda _, x: lax.psum(x, "far"), x)  # noqa: E731
        return lax.fori_loop(0, 3, inner, x)

    (found,) = transfers(compiled(fn, mesh_of(far=2, near=2)), ROW)
    assert (found.nbytes, found.links) == (15 * 1024, 2)


SCHEDULE = """
%product (a: bf16[8,8]) -> bf16[8,8] {
  %a = bf16[8,8]{1,0} parameter(0)
  ROOT %dot = bf16[8,8]{1,0} dot(%a, %a)
}

ENTRY %main (x: bf16[8,8]) -> bf16[8,8] {
  %x = bf16[8,8]{1,0} parameter(0)
  %start = (bf16[8,8]{1,0}, bf16[32,8]{1,0}) all-gather-start(%x), replica_groups=[1,4]<=[4]CONFIG
  DURING
  %done = bf16[32,8]{1,0} all-gather-done(%start)
  ROOT %after = bf16[8,8]{1,0} fusion(%x), kind=kOutput, calls=%product
}
"""


@pytest.mark.parametrize(
    ("during", "config", "is_exposed"),
    [
        ("fusion(%x), kind=kOutput, calls=%product", "", False),
        ('custom-call(%x, %x), custom_call_target="__cublas$gemm"', "", False),
        ("add(%x, %x)", "", True),
        ("dot(%x, %x)", ', backend_config={"is_sync":true}', True),
    ],
)
def test_only_a_product_between_start_and_done_hides_a_transfer(during, config, is_exposed):
    hlo = SCHEDULE.replace("DURING", f"%y = bf16[8,8]{{1,0}} {during}").replace("CONFIG", config)
    assert transfers(hlo, 4) == [Transfer("all-gather", "bf16", 3 * 128, 1, is_exposed)]


def test_an_estimate_adds_what_is_exposed_to_the_longer_of_the_rest():
    fabric = Fabric(flops=10, link_rate=2, links=2)
    sent = [
        Transfer("all-gather", "bf16", 20, 1, False),
        Transfer("all-to-all", "bf16", 4, 2, True),
    ]
    assert [fabric.seconds(flops, sent) for flops in (10, 100)] == [5 + 2, 10 + 2]


def test_copies_to_and_from_the_host():
    hlo = """
%fetch (a: f32[8,4]) -> f32[2,4] {
  %a = f32[8,4]{1,0:S(5)} parameter(0)
  ROOT %piece = f32[2,4]{1,0} dynamic-slice(%a, %i, %j)
}
%body (b: f32[8,4]) -> f32[8,4] {
  %b = f32[8,4]{1,0:S(5)} parameter(0)
  %got = f32[2,4]{1,0} fusion(%b), calls=%fetch
  %half = bf16[2,4]{1,0} convert(%got)
  %kept = bf16[2,4]{1,0} copy(%half)
  ROOT %new = f32[8,4]{1,0:S(5)} dynamic-update-slice(%b, %got, %i, %j)
}
ENTRY %main (c: f32[8,4]) -> f32[8,4] {
  %c = f32[8,4]{1,0:S(5)} parameter(0)
  %again = f32[8,4]{1,0:S(5)} copy(%c)
  %start = (f32[8,4]{1,0}, f32[8,4]{1,0:S(5)}, u32[]) copy-start(%c)
  ROOT %loop = f32[8,4]{1,0:S(5)} while(%again), body=%body, {"known_trip_count":{"n":"3"}}
}
"""
    assert host_traffic(hlo) == {(True, False): 96 + 128, (False, True): 96, (True, True): 128}
