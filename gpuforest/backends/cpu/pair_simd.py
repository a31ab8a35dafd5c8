"""The SIMD loops of pair_histogram.py. A bin's two counters are one 128-bit vector."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpuforest.backends.cpu.vector_ir import (
    INT32,
    INT64,
    broadcast,
    load_vector,
    loop_over_vectors,
    shuffle_vectors,
    store_vector,
)

_BINS_PER_STEP = 4
_PAIR = ir.VectorType(INT64, 2)
_INTEGERS = ir.VectorType(INT64, _BINS_PER_STEP)
_DOUBLES = ir.VectorType(ir.DoubleType(), _BINS_PER_STEP)
_LOWER_HALF = _INTEGERS(2**32 - 1)
_BITS_OF_2_POWER_52 = _INTEGERS(0x433 << 52)


def _make_pair(builder: Any, first: Any, second: Any) -> Any:
    pair = builder.insert_element(_PAIR(None), first, INT64(0))
    return builder.insert_element(pair, second, INT64(1))


@intrinsic
def add_pair(context: Any, counters: Any, index: Any, first: Any, second: Any) -> Any:
    """Add `first` to `counters[2 * index]`, and `second` to the counter after it."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        offset = builder.add(args[1], args[1])
        total = builder.add(
            load_vector(builder, args[0], INT64, offset, 2), _make_pair(builder, *args[2:])
        )
        store_vector(builder, total, args[0], offset)
        return context.get_dummy_value()

    return types.none(counters, types.int64, types.int64, types.int64), build


def _take_prefix_sums(builder: Any, histogram: Any, first_bin: Any, running_sum: Any) -> list[Any]:
    """Clear four bins, and return the inclusive prefix sums of each of their two counters."""
    sums = [builder.load(running_sum)]
    for step in range(_BINS_PER_STEP):
        offset = builder.add(builder.add(first_bin, first_bin), INT64(2 * step))
        sums.append(builder.add(sums[-1], load_vector(builder, histogram, INT64, offset, 2)))
        store_vector(builder, _PAIR(None), histogram, offset)
    builder.store(sums[-1], running_sum)
    even, odd = (
        shuffle_vectors(builder, sums[step], sums[step + 2], [0, 1, 2, 3]) for step in (1, 2)
    )
    return [
        shuffle_vectors(builder, even, odd, indices) for indices in ([0, 4, 2, 6], [1, 5, 3, 7])
    ]


def _compute_proxy_and_weight(
    builder: Any, is_classification: bool, packed: Any, second: Any
) -> Any:
    weight = builder.and_(packed, _LOWER_HALF)
    if is_classification:
        positive = builder.and_(second, _LOWER_HALF)
        negative = builder.and_(builder.sub(packed, second), _LOWER_HALF)
        squares = builder.add(builder.mul(negative, negative), builder.mul(positive, positive))
        proxy = builder.uitofp(squares, _DOUBLES)
    else:
        target_sum = builder.uitofp(second, _DOUBLES)
        proxy = builder.fmul(target_sum, target_sum)
    # An exact conversion of 32 bits, in two instructions where the general one takes five.
    shifted = builder.bitcast(builder.or_(weight, _BITS_OF_2_POWER_52), _DOUBLES)
    return proxy, builder.fsub(shifted, _DOUBLES(2.0**52))


def _satisfy_leaf_limits(builder: Any, left: Any, right: Any, limits: Any) -> Any:
    """Return where both fields of both children's packed weights reach those of `limits`."""
    fields = ir.VectorType(INT32, 2 * _BINS_PER_STEP)
    minimum = builder.bitcast(limits, fields)
    for child in (builder.bitcast(left, fields), builder.bitcast(right, fields)):
        minimum = builder.select(builder.icmp_unsigned("<", child, minimum), child, minimum)
    return builder.icmp_unsigned("==", builder.bitcast(minimum, _INTEGERS), limits)


def _select_greater(builder: Any, candidate: Any, best: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", candidate, best), candidate, best)


def _build_scan(builder: Any, is_classification: bool, args: Any) -> Any:
    histogram, n_bins, scores = args[0], args[1], args[5]
    running_sum = cgutils.alloca_once_value(
        builder, _make_pair(builder, *cgutils.unpack_tuple(builder, args[2]))
    )
    totals = [
        broadcast(builder, total, _BINS_PER_STEP)
        for total in cgutils.unpack_tuple(builder, args[3])
    ]
    limits = broadcast(builder, args[4], _BINS_PER_STEP)
    invalid = _DOUBLES(float("-inf"))
    best = cgutils.alloca_once_value(builder, invalid)
    with loop_over_vectors(builder, n_bins, _BINS_PER_STEP) as (first_bin, _):
        left = _take_prefix_sums(builder, histogram, first_bin, running_sum)
        right = list(map(builder.sub, totals, left))
        left_proxy, left_weight = _compute_proxy_and_weight(builder, is_classification, *left)
        right_proxy, right_weight = _compute_proxy_and_weight(builder, is_classification, *right)
        numerator = builder.fadd(
            builder.fmul(left_proxy, right_weight), builder.fmul(right_proxy, left_weight)
        )
        score = builder.fdiv(numerator, builder.fmul(left_weight, right_weight))
        score = builder.select(
            _satisfy_leaf_limits(builder, left[0], right[0], limits), score, invalid
        )
        store_vector(builder, score, scores, first_bin)
        builder.store(_select_greater(builder, score, builder.load(best)), best)
    maximum = builder.load(best)
    for indices in ([2, 3, 0, 1], [1, 0, 3, 2]):
        maximum = _select_greater(
            builder, shuffle_vectors(builder, maximum, maximum, indices), maximum
        )
    return builder.extract_element(maximum, INT64(0))


@intrinsic
def score_bins(
    context: Any,
    is_classification: Any,
    histogram: Any,
    n_bins: Any,
    initial: Any,
    totals: Any,
    packed_limits: Any,
    scores: Any,
) -> Any:
    """Write `criteria.compute_squares_score` after each bin to `scores`, and return the maximum.

    The left child starts with the pair `initial`. A score is -inf if a child has less weight or
    fewer rows than `packed_limits`. The three bins after `n_bins` must be zero; all are afterwards.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = cgutils.alloca_once(builder, ir.DoubleType())
        with builder.if_else(args[0]) as branches:
            for branch, is_classification in zip(branches, (True, False), strict=True):
                with branch:
                    builder.store(_build_scan(builder, is_classification, args[1:]), result)
        return builder.load(result)

    pair = types.UniTuple(types.int64, 2)
    return types.float64(
        types.boolean, histogram, types.int64, pair, pair, types.int64, scores
    ), build
