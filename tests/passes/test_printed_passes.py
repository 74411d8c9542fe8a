"""Each pass over a whole batch's program, printed after it has run."""

import jax
import jax.numpy as jnp

from jaxzero._passes.loss.denominator import denominator
from jaxzero._passes.loss.microbatches import Cut, Roles, best_split
from jaxzero._passes.rows import Rows
from jaxzero._passes.shard.partial_sums import keep_sums_partial, widen_sums
from jaxzero._sharding.sharding import Split
from tests.support.printed import assert_prints, traced


def gradient(w, x, g):
    """That of a weight with a penalty, and a statistic that the rows use too."""
    total = x.sum(0)
    return jax.lax.dot_general(x - total, g, (((0,), (0,)), ((), ()))) + w, total


def with_rows(block):
    for x in block.arguments[1:]:
        x.rows = (Split(False, ("data",), 4, 0),)
    return block, Rows(block, 4)


def test_a_gradients_sum_over_rows_stays_partial():
    block = keep_sums_partial(*with_rows(traced(gradient, (3, 2), (8, 3), (8, 2))), [0, 1])
    assert_prints(
        block,
        """
        (a: f32[3,2], b: f32[8,3], c: f32[8,2]) {
          d: f32[3] = reduce_sum b
          e: f32[1,3] = broadcast_in_dim d
          f: f32[8,3] = sub b e
          g: partial f32[3,2] = dot_general f@0 c@0
          h: partial f32[3,2] = to_partial a
          i: partial f32[3,2] = add g h
          return i d
        }
        """,
    )


def test_a_gradients_sum_over_rows_is_widened():
    block = traced(gradient, (3, 2), (8, 3), (8, 2), dtype=jnp.bfloat16)
    assert_prints(
        widen_sums(*with_rows(block), [0]),
        """
        (a: bf16[3,2], b: bf16[8,3], c: bf16[8,2]) {
          d: f32[8,3] = convert_element_type b
          e: f32[3] = reduce_sum d
          f: bf16[3] = convert_element_type e
          g: bf16[1,3] = broadcast_in_dim f
          h: bf16[8,3] = sub b g
          i: f32[3,2] = dot_general h c
          j: bf16[3,2] = convert_element_type i
          k: bf16[3,2] = add j a
          return k f
        }
        """,
    )


def masked_mean(w, x, mask):
    return (w * x * mask).sum() / jnp.maximum(mask.sum(), 1.0) + w


def test_a_microbatch_gets_the_whole_batchs_denominator():
    micro, whole = (traced(masked_mean, (), (rows,), (rows,)) for rows in (2, 8))
    roles = Roles(range(1), range(1, 3), range(3, 3), range(3, 3))
    split = best_split(whole, iter([Cut((0, 0), micro, None)]), roles, 4)
    assert [kind.role for kind in split.given + split.kinds] == ["shared", "rows", "rows", "term"]
    assert_prints(
        split.ahead,
        """
        (a: f32[8], b: f32[8]) {
          c: f32[] = reduce_sum b
          d: f32[] = max c 1.0
          return d a b
        }
        """,
    )
    assert_prints(
        split.body,
        """
        (a: f32[], b: f32[], c: f32[2], d: f32[2], e: i32[]) {
          f: f32[2] = mul a c
          g: f32[2] = mul f d
          h: f32[] = reduce_sum g
          i: f32[] = div h b
          return i
        }
        """,
    )
    assert_prints(
        split.tail,
        """
        (a: f32[], b: f32[8], c: f32[8], d: f32[]) {
          e: f32[] = add d a
          return e
        }
        """,
    )


def test_the_denominator_is_a_program_of_the_batch():
    assert_prints(
        denominator(traced(masked_mean, (), (8,), (8,)), [1, 2]),
        """
        (a: f32[8], b: f32[8]) {
          c: f32[] = reduce_sum b
          d: f32[] = max c 1.0
          e: bool[] = eq c 0.0
          f: f32[] = convert_element_type 0
          g: f32[] = select_n e d f
          h: f32[] = reshape g
          return h
        }
        """,
    )
