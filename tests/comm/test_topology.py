"""The transport of `"auto"` follows how the devices are linked."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AbstractMesh

import jaxzero
from tests.support.harness import use_backend


@dataclasses.dataclass(frozen=True)
class Gpu:
    process_index: int
    slice_index: int
    platform: str = "gpu"


@pytest.mark.parametrize(
    ("sizes", "domain", "inside", "between"),
    [
        ({"data": 8}, 8, "all-to-all", None),
        ({"data": 8}, 4, "all-to-all", "reduce-scatter"),
        ({"data": 72}, 72, "all-to-all", None),
        ({"hosts": 2, "data": 4}, 4, "all-to-all", None),
        ({"data": 2, "model": 4}, 4, None, "all-to-all"),
        ({"data": 5}, 3, None, "all-to-all"),  # Unequal nodes.
    ],
)
def test_a_node_is_an_nvlink_domain(monkeypatch, sizes, domain, inside, between):
    gpus = [Gpu(i, i // domain) for i in range(np.prod(list(sizes.values())))]
    use_backend(monkeypatch, "gpu")
    monkeypatch.setattr(jax, "devices", lambda: gpus)
    monkeypatch.setattr(jax, "device_count", lambda: len(gpus))
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes))
    tx = jaxzero.zero(optax.sgd(1), "data", mesh=mesh, transport="auto")
    plan = jaxzero.plan(tx, jax.ShapeDtypeStruct((720, 8), jnp.bfloat16))
    kinds = {x.purpose: x.kind for x in plan.collectives}
    assert (kinds.get("gradients"), kinds.get("gradients, between nodes")) == (inside, between)
    assert bool(plan.internode_bytes) == bool(between)
