"""Random programs give the same on shares as on whole arrays, with NaN in the padding."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import mesh_of
from jax import lax

from jaxzero import DistContext, _partitioner
from jaxzero._group import locate, spec_of
from jaxzero._split import Split, Splitter


def axis_of(rng, x):
    return rng.randrange(x.ndim)


def alike(x, y):
    """`y` as far as it can be combined with `x`."""
    fits = y.ndim <= x.ndim and all(
        b in (1, a) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False)
    )
    return y if fits else y.mean()


def reduction(rng, x, y):
    reduce = rng.choice([jnp.sum, jnp.max, jnp.min, jnp.mean, jnp.var, jax.nn.logsumexp, jnp.prod])
    axes = tuple(axis for axis in range(x.ndim) if rng.random() < 0.6)
    return reduce(jnp.tanh(x), axis=axes, keepdims=rng.random() < 0.5)


def product(rng, x, y):
    pairs = [(i, j) for i, a in enumerate(x.shape) for j, b in enumerate(y.shape) if a == b]
    if not pairs or x.ndim + y.ndim > 5:
        y, pairs = jnp.cos(x), [(i, i) for i in range(x.ndim)]
    i, j = rng.choice(pairs)
    batch = [(a, b) for a, b in pairs if a != i and b != j][: rng.randrange(2) + (x.ndim > 2)]
    batch = batch if len({a for a, _ in batch}) == len({b for _, b in batch}) == len(batch) else []
    numbers = (((i,), (j,)), (tuple(a for a, _ in batch), tuple(b for _, b in batch)))
    return jnp.tanh(lax.dot_general(x, y, numbers) / 4)


def loop(rng, x, y):
    body = rng.choice(
        [lambda c: c / (1 + jnp.abs(c).max()) + x, lambda c: jnp.flip(c) + alike(x, y)]
    )
    turns = 1 + (y.sum() > 0).astype(int)
    return lax.fori_loop(
        0, rng.choice([2, turns]), lambda _, c: body(c), rng.choice([x, jnp.ones_like(x)])
    )


def scan(rng, x, y):
    def turn(carry, row):
        return carry / 2 + row, carry * row.mean() + alike(row, y)

    return lax.scan(turn, jnp.zeros(x.shape[1:]), x, reverse=rng.random() < 0.5)[rng.randrange(2)]


def reshape(rng, x, y):
    shapes = [(-1,), (1, *x.shape), x.shape[::-1], (x.shape[0], -1), (-1, x.shape[-1])]
    return x.reshape(rng.choice(shapes))


OPERATIONS = [
    lambda rng, x, y: rng.choice([jnp.add, jnp.multiply, jnp.maximum])(x, alike(x, y)),
    lambda rng, x, y: rng.choice([jnp.sin, jax.nn.relu, jax.nn.softmax, jax.checkpoint(jnp.cos)])(
        x
    ),
    lambda rng, x, y: jnp.where(x > 0.1, x, alike(x, y)),
    lambda rng, x, y: x * rng.choice([jnp.any, jnp.all])(x > -1, axis_of(rng, x), keepdims=True),
    lambda rng, x, y: x + (x > 0).astype(int).max(axis_of(rng, x), keepdims=True),
    lambda rng, x, y: jnp.transpose(x, rng.sample(range(x.ndim), x.ndim)),
    lambda rng, x, y: jnp.broadcast_to(x[..., None], (*x.shape, 3)) if x.ndim < 3 else x[..., -1],
    lambda rng, x, y: x.ravel()[:7, None] * y.ravel()[:5],
    lambda rng, x, y: lax.slice_in_dim(x, 0, None, 2, axis_of(rng, x)),
    lambda rng, x, y: lax.dynamic_index_in_dim(x, (y.sum() > 0).astype(int), axis_of(rng, x)),
    lambda rng, x, y: jnp.take(x, jnp.array([-1, 0]), axis_of(rng, x)),
    lambda rng, x, y: x.at[0].add(y.mean()),
    lambda rng, x, y: jnp.concatenate([x, jnp.ones_like(x)], axis_of(rng, x)),
    lambda rng, x, y: rng.choice([jnp.cumsum, jnp.sort, jnp.flip])(x, axis_of(rng, x)),
    lambda rng, x, y: x * jnp.vdot(x, jnp.sin(x)) / x.size + jnp.linalg.norm(y.ravel()) / y.size,
    lambda rng, x, y: x + jax.random.normal(jax.random.key(0), x.shape),
    lambda rng, x, y: lax.cond(y.sum() > 0, lambda: x - x.mean(0), lambda: jnp.ones_like(x)),
    lambda rng, x, y: lax.cond(y.sum() > 0, lambda: jnp.flip(x), lambda: x * alike(x, y)),
    *[reduction, reduction, product, product, loop, scan, reshape, reshape],
]


def random_program(seed):
    def program(*arguments):
        rng, values = random.Random(seed), list(arguments)
        for _ in range(12):
            x = rng.choice([value for value in values if value.ndim])
            values.append(rng.choice(OPERATIONS)(rng, x, rng.choice(values)))
        return values[len(arguments) :]

    return program


def partitioned(fn, arrays, axes, n, check):
    mesh, splitter = mesh_of(n), Splitter(n)
    block, shapes = _partitioner.trace(fn, *arrays)
    outputs = [splitter(x.shape, x.dtype) for x in shapes]
    held = dict(zip(block.arguments, axes, strict=True))
    plan = _partitioner.schedule(block, held, splitter, [split.axis for split in outputs])

    def padded(x, axis):
        out = np.full(Split(x.shape, axis, n).padded_shape, np.nan, x.dtype)
        out[tuple(map(slice, x.shape))] = x
        return out

    run = jax.shard_map(
        lambda *shares: _partitioner.evaluate(locate(DistContext("data")), plan, shares),
        mesh=mesh,
        in_specs=tuple(spec_of(("data",), axis) for axis in axes),
        out_specs=[spec_of(("data",), split.axis) for split in outputs],
        check_vma=check,
    )
    results = jax.jit(run)(*map(padded, arrays, axes))
    return [
        np.asarray(x)[tuple(map(slice, s.shape))] for x, s in zip(results, outputs, strict=True)
    ]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.choice([1, 2, 3, 4, 5, 6, 8], 3)
    shapes = [tuple(rng.choice(lengths, rank)) for rank in (2, 2, 1, 3)]
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    axes = [int(rng.integers(x.ndim)) for x in arrays]
    program = random_program(seed)
    results = partitioned(program, arrays, axes, n=int(rng.integers(2, 5)), check=seed % 4 > 0)
    for actual, expected in zip(results, jax.jit(program)(*arrays), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("position", range(4))
def test_a_real_nan_reaches_every_reduction(position):
    x = np.arange(7, dtype=np.float32)
    x[2 * position] = np.nan
    results = partitioned(lambda x: [x.max(), x.min(), x.sum()], [x], [0], n=4, check=True)
    assert np.isnan(results).all()
