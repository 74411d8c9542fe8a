"""All that jaxzero knows about each primitive: its traits, and the rule for its dimensions.

A *trait* is a set of primitives' names, so a pass asks `op.name in MATMULS`. A *rule* lists the
dimensions along which an operation can be cut into independent parts, as `factors.py` explains. The
parts may be shards on devices, tiles in a loop that saves memory, or microbatches.

To teach jaxzero a primitive, add its name to a row of the table below, or add a row. This one would
let an operation that works along its "axis" run in all three kinds of part:

    declare("running_median", ON_SHARDS, ALONG_AN_AXIS, rule=factors.along("axis"))

A primitive that has no row still works. It gets whole operands, which is right and only slower.
"""

import functools
from collections.abc import Sequence

from jaxzero._comm.collectives import Combine
from jaxzero._ir import factors

Trait = set[str]

# What an operation computes.
ELEMENTWISE = Trait()  # Each element of the result depends on the operands' elements at its place.
LABELS = Trait()  # It only names its operand or hints at its layout, so a shard stays a shard.
IDENTITIES = Trait()  # It returns its operand unchanged.
RESHAPES = Trait()  # It is an identity, or it adds, removes, merges or reorders dimensions.
CASTS = Trait()  # It changes its operand's type and nothing else.
KEEP_MAGNITUDES = Trait()  # Its elements are its operand's, but for their sign and dtype.
REGROUPINGS = Trait()  # It joins or cuts arrays, or moves the borders between their dimensions.
STACKINGS = Trait()  # It can put a layer into a stack of layers.
UNSTACKINGS = Trait()  # It can take a layer out of one.
INDEXING = Trait()  # It reads or writes the places that an array of indices names.
PREDICATES = Trait()  # It compares two arrays, or tests each element of one.
ADDITIONS = Trait()  # It adds two arrays.
ADD_OR_SUB = Trait()  # It adds or subtracts two arrays.
PRODUCTS = Trait()  # It is linear in either of two operands, while the other is held fixed.
MATMULS = Trait()  # It is a matrix product or a convolution.
REDUCTIONS = Trait()  # It reduces over "axes", and its partial results can be reduced again.
ALONG_AN_AXIS = Trait()  # It mixes the elements along an axis in any other way, as a sort does.
WINDOWS = Trait()  # XLA splits it as a sliding window, like a convolution or a pooling.
ON_KEYS = Trait()  # It works on random keys.
DRAWS = Trait()  # It draws numbers or keys from a key.
KEEP_SIGNS = Trait()  # Its result is positive if all operands are, and not negative if none is.
# To find the `mask.sum()` in `loss / max(mask.sum(), 1)`, `denominator` starts at the divisor. It
# passes through any of the GUARDS, and must end at one of the COUNTS.
GUARDS = Trait()
COUNTS = Trait()

# How it runs.
LOOPS = Trait()
CUSTOM_RULES = Trait()  # It is a call with a derivative rule of its own.
CUSTOM_VJPS = Trait()  # That rule may be for the backward pass only.
# It is one of JAX's own, but where it is left in a graph with no blocks, it takes only the shapes
# that it was traced with. A microbatch then treats it as a kernel.
OPAQUE = Trait()
KERNELS = Trait()  # It runs code that JAX cannot see.
CUDNN_ATTENTION = Trait()  # It is the forward or the backward pass of that kernel.
CALLBACKS = Trait()  # It calls the host for an effect.
UNREPEATABLE = Trait()  # It declares no effect, but a second run may give another result.
SIDE_BY_SIDE = Trait()  # Each of its outputs stands for the operand at the same position.
CONVERGING = Trait()  # It is a collective that gives every device the same result.
DIVERGING = Trait()  # It is a collective that gives each device its own result.
# The partitioner may run it on shards. It must be pure, and safe on their padding, which may hold
# NaN. So an SVD, which might never converge on that, has a rule but not this trait.
ON_SHARDS = Trait()
# A gradient may be reduce-scattered first, and this then applied to the shards. It must be linear,
# and unlike a slice must keep every element.
AFTER_THE_SUM = Trait()

# What XLA makes of it, for estimates.
VIEWS = Trait()  # Its result takes no memory of its own.
FUSIBLE = Trait()  # XLA computes it inside the operations that read it.
READS_FUSED = Trait()  # XLA can compute a fusible operand inside it.
COSTLY = Trait()  # It is fusible, but XLA would rather store its result than compute it twice.
IN_PLACE = Trait()  # It overwrites its first operand.
PRICED_AS_ATTENTION = Trait()  # Its FLOPs cannot be seen, and are guessed to be like attention's.

# Facts that have a value.
RULES: dict[str, factors.Rule] = {}  # The rule that lists its factors.
LINEAR_IN: dict[str, slice | Sequence[int]] = {}  # The operands in which it is jointly linear.
COMBINES: dict[str, Combine] = {}  # "sum" for `reduce_sum` and `add`, "max" for `max`, and so on.
POLES: dict[str, int] = {}  # The operand at whose zero it, or its derivative, may be infinite.
DECOMPOSITIONS: dict[str, float] = {}  # Its FLOPs on an n x n matrix, roughly, in units of n^3.
CALLS: dict[str, str] = {}  # For a call that can be inlined, the parameter that holds its body.
WRAPPERS: dict[str, str] = {}  # The same for a call that is never inlined.

ALL = slice(None)


def declare(
    names: str,
    *traits: Trait,
    rule: factors.Rule | None = None,
    linear_in: slice | Sequence[int] | None = None,
    combine: Combine | None = None,
    pole: int | None = None,
    flops: float | None = None,
    calls: str | None = None,
    wraps: str | None = None,
) -> None:
    """Records one row of the table, for primitives whose `names` are separated by spaces."""
    tables: list[dict] = [RULES, LINEAR_IN, COMBINES, POLES, DECOMPOSITIONS, CALLS, WRAPPERS]
    facts = rule, linear_in, combine, pole, flops, calls, wraps
    for name in names.split():
        for trait in traits:
            trait.add(name)
        for table, fact in zip(tables, facts, strict=True):
            if fact is not None:
                table[name] = fact


_FUSED = FUSIBLE, READS_FUSED
_RESHAPE = RESHAPES, KEEP_MAGNITUDES, KEEP_SIGNS, GUARDS
_elementwise = functools.partial(declare, rule=factors.elementwise)
_ARITHMETIC = ELEMENTWISE, ON_SHARDS, *_FUSED

# Elementwise operations.
_elementwise(
    """
    abs acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cbrt ceil clz cos cosh cospi digamma eq_to erf_inv erfc exp exp2 exp2m1 expm1 floor
    fma fmuladd igamma igamma_grad_a igammac le_to lgamma log1p log2p1 lt_to mulhi nextafter not
    one_minus_square or polygamma polynomial population_count reduce_precision
    regularized_incomplete_beta rem round shift_left shift_right_arithmetic shift_right_logical sign
    sin sinh sinpi square tan tanpi xor zeta
    """,
    *_ARITHMETIC,
)
_elementwise("eq ge gt is_finite le lt ne", *_ARITHMETIC, PREDICATES)
_elementwise("erf logistic tanh", *_ARITHMETIC, COSTLY)
_elementwise("pow", *_ARITHMETIC, COSTLY, pole=0)
_elementwise("integer_pow log log2", *_ARITHMETIC, pole=0)
_elementwise("rsqrt sqrt", *_ARITHMETIC, KEEP_SIGNS, pole=0)
_elementwise("complex conj imag real", *_ARITHMETIC, linear_in=ALL)
_elementwise("neg", *_ARITHMETIC, KEEP_MAGNITUDES, linear_in=ALL)
_ADDITION = *_ARITHMETIC, ADDITIONS, ADD_OR_SUB, AFTER_THE_SUM
_elementwise("add", *_ADDITION, COUNTS, GUARDS, KEEP_SIGNS, linear_in=ALL, combine="sum")
_elementwise("add_any", *_ADDITION, linear_in=ALL)
_elementwise("sub", *_ARITHMETIC, ADD_OR_SUB, COUNTS, linear_in=ALL)
_elementwise("mul", *_ARITHMETIC, PRODUCTS, GUARDS, KEEP_SIGNS)
_elementwise("div", *_ARITHMETIC, GUARDS, KEEP_SIGNS, linear_in=[0], pole=1)
_elementwise("max", *_ARITHMETIC, GUARDS, KEEP_SIGNS, combine="max")
_elementwise("min", *_ARITHMETIC, KEEP_SIGNS, combine="min")
_elementwise("clamp", *_ARITHMETIC, GUARDS, KEEP_SIGNS)
_elementwise("select_n", *_ARITHMETIC, GUARDS, linear_in=slice(1, None))

# Casts and identities.
_CAST = CASTS, KEEP_SIGNS, GUARDS
_IDENTITY = IDENTITIES, *_RESHAPE, VIEWS
_elementwise("convert_element_type", *_ARITHMETIC, *_CAST, KEEP_MAGNITUDES, linear_in=ALL)
_elementwise("pvary", *_CAST, VIEWS, linear_in=ALL)
_elementwise("copy name sharding_constraint", *_IDENTITY, LABELS, linear_in=ALL)
_elementwise("reshard", *_IDENTITY, linear_in=ALL)
_elementwise("stop_gradient", *_IDENTITY, ELEMENTWISE, ON_SHARDS, linear_in=ALL)
_elementwise("optimization_barrier", ELEMENTWISE, ON_SHARDS, SIDE_BY_SIDE, VIEWS)
_elementwise("stage")
declare("bitcast_convert_type", ON_SHARDS, rule=factors.bitcast)

# Operations that only move elements.
_move = functools.partial(declare, linear_in=ALL)
_KEEPS_ALL = ON_SHARDS, AFTER_THE_SUM
_TAKES_PART = ON_SHARDS, REGROUPINGS, UNSTACKINGS
_move("broadcast_in_dim", *_KEEPS_ALL, *_RESHAPE, *_FUSED, rule=factors.broadcast_in_dim)
_move("reshape", *_KEEPS_ALL, *_RESHAPE, REGROUPINGS, VIEWS, rule=factors.reshape)
_move("squeeze", *_KEEPS_ALL, *_RESHAPE, REGROUPINGS, VIEWS, rule=factors.dropping("dimensions"))
_move("transpose", *_KEEPS_ALL, *_RESHAPE, VIEWS, rule=factors.transpose)
_move("rev", *_KEEPS_ALL, ALONG_AN_AXIS, *_FUSED, rule=factors.along("dimensions"))
_move(
    "concatenate", *_KEEPS_ALL, REGROUPINGS, STACKINGS, READS_FUSED, rule=factors.along("dimension")
)
_move("stack", *_KEEPS_ALL, REGROUPINGS, STACKINGS, rule=factors.stack)
_move("pad", *_KEEPS_ALL, STACKINGS, WINDOWS, *_FUSED, rule=factors.pad)
_move("slice", *_TAKES_PART, WINDOWS, *_FUSED, rule=factors.slicing("limit_indices"))
_move("split", *_TAKES_PART, *_FUSED, rule=factors.along("axis"))
_move("unstack", *_TAKES_PART, rule=factors.dropping("axis"))
declare("tile", ON_SHARDS, rule=factors.tile)
declare("iota", *_FUSED, rule=factors.iota)

# Indexing.
declare("dynamic_slice", ON_SHARDS, *_FUSED, rule=factors.slicing("slice_sizes"), linear_in=[0])
declare(
    "dynamic_update_slice",
    *(*_KEEPS_ALL, STACKINGS, IN_PLACE),
    rule=factors.dynamic_update_slice,
    linear_in=[0, 1],
)
declare("gather", INDEXING, READS_FUSED, rule=factors.gather, linear_in=[0])
declare("scatter", INDEXING, IN_PLACE, rule=factors.scatter, linear_in=[0, 2])
declare("scatter-add", INDEXING, IN_PLACE, rule=factors.scatter_add, linear_in=[0, 2])
declare("scatter-mul", INDEXING, rule=factors.scatter, linear_in=[0])
declare("scatter-max scatter-min scatter-sub", INDEXING, rule=factors.scatter)

# Reductions, and other work along an axis.
_REDUCTION = REDUCTIONS, ON_SHARDS, READS_FUSED
_SUM, _MAX, _MIN = factors.reduction("sum"), factors.reduction("max"), factors.reduction("min")
_ALONG = ALONG_AN_AXIS, ON_SHARDS
declare("reduce_sum", *_REDUCTION, COUNTS, KEEP_SIGNS, rule=_SUM, combine="sum", linear_in=ALL)
declare("reduce_max", *_REDUCTION, rule=_MAX, combine="max")
declare("reduce_min", *_REDUCTION, rule=_MIN, combine="min")
declare("reduce_or", *_REDUCTION, rule=factors.reduction("max", booleans_only=True), combine="max")
declare("reduce_and", *_REDUCTION, rule=factors.reduction("min", booleans_only=True), combine="min")
declare("argmax argmin", *_ALONG, READS_FUSED, rule=factors.dropping("axes"))
declare("reduce_prod reduce_xor", *_ALONG, rule=factors.dropping("axes"))
declare("cumsum", *_ALONG, rule=factors.along("axis"), linear_in=ALL)
declare("cumlogsumexp cummax cummin cumprod top_k", *_ALONG, rule=factors.along("axis"))
declare("sort", *_ALONG, rule=factors.along("dimension"))
declare("fft", ALONG_AN_AXIS, rule=factors.fft)
declare("reduce_window_max reduce_window_min reduce_window_sum", WINDOWS, rule=factors.windows)
declare("select_and_scatter_add", WINDOWS, rule=factors.windows)
declare("reduce_window select_and_gather_add select_and_scatter", WINDOWS)

# Matrices.
declare("dot_general", MATMULS, PRODUCTS, ON_SHARDS, COUNTS, rule=factors.dot_general)
declare("conv_general_dilated", MATMULS, PRODUCTS, WINDOWS, rule=factors.convolution)
declare("ragged_dot_general", MATMULS)
_decomposition = functools.partial(declare, rule=factors.batched(2))
_decomposition("cholesky", flops=1 / 3)
_decomposition("lu", flops=2 / 3)
_decomposition("geqp3 geqrf householder_product tridiagonal", flops=4 / 3)
_decomposition("qr", flops=8 / 3)
_decomposition("hessenberg", flops=10 / 3)
_decomposition("eigh", flops=9)
_decomposition("svd", flops=21)
_decomposition("eig schur", flops=25)
declare("triangular_solve", rule=factors.triangular_solve, flops=1)
declare("lu_pivots_to_permutation", rule=factors.batched(1))

# Random numbers.
declare("random_bits random_split", ON_KEYS, DRAWS, rule=factors.key_by_key(factors.of_keys))
declare("random_seed random_unwrap random_wrap", ON_KEYS, rule=factors.of_keys)
declare("random_fold_in", ON_KEYS, rule=factors.key_by_key(factors.elementwise))
declare("random_gamma", OPAQUE)
declare("rng_uniform", UNREPEATABLE)

# Collectives. Over an axis of `vmap`, those with a rule are plain reductions.
declare("psum", CONVERGING, KEEP_SIGNS, rule=_SUM, combine="sum", linear_in=ALL)
declare("psum_invariant", CONVERGING, KEEP_SIGNS, linear_in=ALL)
declare("pmax", CONVERGING, rule=_MAX, combine="max")
declare("pmin", CONVERGING, rule=_MIN, combine="min")
declare("all_gather", CONVERGING, SIDE_BY_SIDE)
declare("all_gather_invariant", CONVERGING)
declare("reduce_scatter", DIVERGING, SIDE_BY_SIDE)
declare("all_to_all axis_index ppermute", DIVERGING)

# Calls and control flow.
declare("scan", LOOPS, COUNTS)
declare("while", LOOPS)
declare("cond custom_linear_solve device_put", OPAQUE)  # Only a platform's `cond` has no blocks.
declare("jit", OPAQUE, calls="jaxpr")
declare("checkpoint remat2", calls="jaxpr")
declare("closed_call eval_jaxpr", calls="call_jaxpr")
declare("custom_jvp_call", CUSTOM_RULES, OPAQUE, calls="call_jaxpr")
declare("custom_vjp_call", CUSTOM_RULES, CUSTOM_VJPS, OPAQUE, calls="call_jaxpr")
declare("call_hi_primitive", CUSTOM_RULES, CUSTOM_VJPS)
declare("composite", wraps="jaxpr")
declare("shard_map", COUNTS, wraps="jaxpr")
declare("custom_partitioning custom_vmap_call", wraps="call")
declare("custom_call ffi_call", KERNELS)
declare("debug_callback debug_print io_callback", CALLBACKS)
declare("pure_callback", UNREPEATABLE)
declare(
    """
    custom_call custom_fusion custom_jvp_call custom_linear_solve custom_partitioning
    custom_vjp_call custom_vmap_call ffi_call pallas_call
    dot_product_attention_fwd dot_product_attention_bwd
    dot_product_attention_fp8_fwd dot_product_attention_fp8_fwd_wrapper
    dot_product_attention_fp8_bwd dot_product_attention_fp8_bwd_wrapper
    """,
    PRICED_AS_ATTENTION,
)
declare(
    "dot_product_attention_fwd_wrapper dot_product_attention_bwd_wrapper",
    *(CUDNN_ATTENTION, PRICED_AS_ATTENTION),
)

# jaxzero's own operations, which `_passes/program.py` describes.
declare("after", SIDE_BY_SIDE, VIEWS)
declare("backward", VIEWS)
declare("to_partial", KEEP_MAGNITUDES, VIEWS)
declare("cast fill get_layer sum_equal", *_FUSED)
declare("add_to", IN_PLACE, READS_FUSED)
declare("add_layer set_layer", IN_PLACE)
