"""A collective in two levels equals a flat one, and a value can stay between the levels."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxzero import _comm as comm
from jaxzero._comm import collectives as records
from jaxzero._comm.buckets import BucketLimits
from jaxzero._comm.topology import grid_at
from jaxzero._sharding.context import DistContext
from jaxzero._sharding.group import Group, locate
from jaxzero._sharding.sharding import Sharding, Split
from tests.support.harness import (
    Run,
    assert_like_optax,
    assert_same_bits,
    bytes_sent,
    collectives,
    mesh_of,
    random_grads,
    random_tree,
    use_backend,
)

# Each shape has the dimension that it is split on. All but one need padding, and the last two are
# too large to share a bucket.
LEAVES = {"a": ((5, 7), 1), "b": ((3,), 0), "c": ((24, 2), 0), "d": ((50, 9), 0), "e": ((5, 97), 1)}
NODES = [(2, 4), (3, 2)]  # Nodes, and devices in each.


def shardings_on(n):
    return {k: Sharding(s, (Split(True, ("data",), n, dim),)) for k, (s, dim) in LEAVES.items()}


def by_node(shardings, nodes):
    inside = {key: sharding.by_node(nodes) for key, sharding in shardings.items()}
    return inside, {key: sharding.between_nodes for key, sharding in inside.items()}


def context_for(per_node, bucket_size=400):
    settings = {"transport": "auto", "devices_per_node": per_node}
    return DistContext("data", group_bucket_size=bucket_size, **settings)


def gradients(n):
    """Each device's own, as small integers, so that the order of a sum does not matter."""
    rng = np.random.default_rng(0)
    return {k: rng.integers(-9, 9, (n, *s)).astype(np.float32) for k, (s, _) in LEAVES.items()}


def on_devices(fn, grads, context):
    """Runs `fn(group, own gradients)`, which returns arrays that differ and arrays that do not."""
    mesh = mesh_of(len(grads["a"]))

    def on_device(grads):
        own, same = fn(locate(context).per_device(), {k: x[0] for k, x in grads.items()})
        return jax.tree.map(lambda x: x[None], own), same

    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=P("data"), out_specs=(P("data"), P()))
    compiled = jax.jit(mapped).lower(grads).compile()
    return *compiled(grads), compiled.as_text()


def there_and_back(group, grads):
    shards = comm.reduce_scatter(group, grads, shardings_on(group.n))
    return shards, comm.all_gather(group, shards, shardings_on(group.n))


def planned(n, shardings, context):
    """The records of both directions."""
    group = Group(context, AbstractMesh((n,), ("data",)))
    arrays = dict.fromkeys(shardings, jax.ShapeDtypeStruct((), jnp.float32))
    return {
        "reduce-scatter": records.reduce_scatter(group, arrays, shardings),
        "all-gather": records.all_gather(group, arrays, shardings),
    }


def test_the_levels_of_nodes():
    inside, across = planned(6, shardings_on(6), context_for(2))["all-gather"][0].levels
    assert (inside.groups, across.groups) == (((0, 1), (2, 3), (4, 5)), ((0, 2, 4), (1, 3, 5)))


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(("nodes", "per_node"), NODES)
def test_two_levels_equal_one(nodes, per_node, platform, monkeypatch):
    use_backend(monkeypatch, platform)
    n = nodes * per_node
    *flat, flat_hlo = on_devices(there_and_back, gradients(n), context_for(n))
    *results, hlo = on_devices(there_and_back, gradients(n), context_for(per_node))
    assert_same_bits(results, flat)
    assert_same_bits(results[1], {key: x.sum(0) for key, x in gradients(n).items()})

    for kind, buckets in planned(n, shardings_on(n), context_for(per_node)).items():
        assert len(collectives(hlo, kind)) == 2 * len(collectives(flat_hlo, kind)) == 2 * 3
        assert bytes_sent(hlo, kind) == bytes_sent(flat_hlo, kind)
        for level, size in enumerate((per_node, nodes)):
            group = ",".join(map(str, buckets[0].levels[level].groups[0]))
            lines = [x for x in hlo.splitlines() if f"replica_groups={{{{{group}}}" in x]
            sent = sum(bucket.sent[level][1] for bucket in buckets)
            assert sent == bytes_sent("\n".join(lines), kind)
            held = sum(bucket.nbytes for bucket in buckets) // (per_node if level else 1)
            assert sent == held * (size - 1) // size


@pytest.mark.parametrize(("nodes", "per_node"), NODES)
@pytest.mark.parametrize("bucket_size", [400, "auto"])
def test_a_value_can_stay_sharded_inside_the_nodes(nodes, per_node, bucket_size, monkeypatch):
    monkeypatch.setattr("jaxzero._comm.backends._Cpu.auto_limits", BucketLimits(32, 32))  # Chunks.
    n = nodes * per_node
    grads, (inside, across) = gradients(n), by_node(shardings_on(n), nodes)

    def level_by_level(group, grads):
        node_sums = comm.reduce_scatter(group, grads, inside)
        shards = comm.reduce_scatter(group, node_sums, across)
        node_shards = comm.all_gather(group, shards, across)
        assert all(jax.typeof(x).manual_axis_type.varying for x in node_shards.values())
        return (node_sums, shards, node_shards), comm.all_gather(group, node_shards, inside)

    context = context_for(per_node, bucket_size)
    (node_sums, shards, node_shards), whole, hlo = on_devices(level_by_level, grads, context)
    assert_same_bits((shards, whole), on_devices(there_and_back, grads, context_for(n))[:2])
    for key, (_, dim) in LEAVES.items():
        assert node_sums[key].shape[1:] == inside[key].shard_shape == across[key].shape
        assert across[key].shard_shape == shardings_on(n)[key].shard_shape
        of_nodes = np.asarray(node_sums[key]).reshape(nodes, per_node, *inside[key].shard_shape)
        for device in range(n):
            peers = np.concatenate(np.asarray(shards[key])[device % per_node :: per_node], dim)
            np.testing.assert_array_equal(np.asarray(node_shards[key])[device], peers)
            np.testing.assert_array_equal(of_nodes[:, device % per_node].sum(0), peers)

    for kind, flat in planned(n, shardings_on(n), context).items() if bucket_size != "auto" else ():
        buckets = planned(n, inside, context)[kind] + planned(n, across, context)[kind]
        assert len(collectives(hlo, kind)) == len(buckets)
        sent = sum(bucket.wire_bytes for bucket in buckets)
        assert bytes_sent(hlo, kind) == sent == sum(bucket.wire_bytes for bucket in flat)


@pytest.mark.any_jax
@pytest.mark.parametrize(
    ("place", "n", "per_node", "chips"),
    [("checked", 6, 2, None), ("pmap", 8, 4, None), ("unchecked", 8, 4, [3, 0, 2, 1])],
)
def test_an_optimizer_steps_in_levels(place, n, per_node, chips, monkeypatch):
    if chips:  # Two slices of a TPU, each a grid of 2 x 2.
        use_backend(monkeypatch, "tpu")
        grid = grid_at([divmod(i, 2) for i in chips])
        monkeypatch.setattr("jaxzero._comm.routes.grid_of", lambda group, axes: grid)
    optimizer = optax.sgd(0.1, momentum=0.9)
    params = random_tree({key: shape for key, (shape, _) in LEAVES.items()})
    settings = {"group_bucket_size": 400, "transport": "auto", "devices_per_node": per_node}
    run = Run(optimizer, params, place, mesh_of(n), **settings)
    if place != "pmap":
        hlo = run.hlo(random_grads(params, n, 1)[0])
        assert len(collectives(hlo, "reduce-scatter")) == 3 * (3 if chips else 2)
    assert_like_optax(run, optimizer, params, random_grads(params, n, 2))


def test_the_models_splits_stay_in_both_levels():
    sharding = Sharding((30, 4), (Split(False, ("model",), 3, 0), Split(True, ("data",), 4, 0)))
    inside = sharding.by_node(2)
    across = inside.between_nodes
    assert inside.over_all_nodes == sharding
    assert (inside.model, inside.shard_shape) == (sharding.model, (6, 4))
    assert (across.model.shard_shape, across.shard_shape) == ((6, 4), sharding.shard_shape)


@pytest.mark.parametrize("nodes", [1, 3])
def test_nodes_that_do_not_divide_the_devices_are_refused(nodes):
    with pytest.raises(ValueError, match=f"into {nodes} nodes"):
        shardings_on(8)["a"].by_node(nodes)
