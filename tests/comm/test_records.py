"""The records that a plan reads agree with what the compiled program sends."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxzero._comm import embeddings, operations
from jaxzero._sharding.batches import by_rows
from jaxzero._sharding.context import DistContext
from jaxzero._sharding.group import Group
from jaxzero._sharding.sharding import Sharding, Split
from tests.support.harness import bytes_sent, mesh_of

CLIP = lax.GatherScatterMode.CLIP
TOKENS, ROWS = jax.ShapeDtypeStruct((8, 3, 1), jnp.int32), jax.ShapeDtypeStruct((8, 3, 10), "f4")
TOKEN_BYTES = 8 * 3 * 4 * 3 / 4  # Their gather is in no record.
COLUMNS = Split(False, ("model",), 2, 1)


def by_zero(dim):
    return Split(True, ("data",), 4, dim)


def assert_recorded(fn, arguments, records, tokens=0):
    hlo = jax.jit(fn).lower(*arguments).compile().as_text()
    for kind in ("all-gather", "all-reduce", "all-to-all", "reduce-scatter"):
        recorded = sum(x.wire_bytes for x in records if x.kind == kind)
        assert bytes_sent(hlo, kind) == recorded + tokens * (kind == "all-gather"), kind


def shards(group, sharding):
    return jax.ShapeDtypeStruct(sharding.padded_shape, jnp.float32, sharding=group.named(sharding))


@pytest.fixture
def group():
    return Group(DistContext("data"), mesh_of(data=4, model=2))


@pytest.mark.parametrize("splits", [(by_zero(0),), (by_zero(1),), (COLUMNS, by_zero(0))])
def test_the_rows_of_an_embedding(group, splits):
    table, own = Sharding((67, 10), splits), by_rows(group)
    assert_recorded(
        lambda shard, tokens: embeddings.take_rows(group, table, shard, tokens, CLIP, None, own),
        (shards(group, table), TOKENS),
        embeddings.take_rows_records(group, table, ROWS),
        TOKEN_BYTES,
    )
    assert_recorded(
        lambda tokens, rows: embeddings.sum_rows(group, table, tokens, rows, CLIP, (own, own)),
        (TOKENS, ROWS),
        embeddings.sum_rows_records(group, table, ROWS),
        TOKEN_BYTES,
    )


@pytest.mark.parametrize(("shape", "dim"), [((16, 32), 1), ((6, 7), 1), ((6, 7), 0)])
def test_moving_a_split(group, shape, dim):
    old, new = Sharding(shape, (by_zero(0),)), Sharding(shape, (by_zero(dim),))
    assert_recorded(
        lambda shard: operations.resplit(group, shard, old, new),
        (shards(group, old),),
        operations.resplit_records(old, new, jnp.dtype("float32")),
    )
