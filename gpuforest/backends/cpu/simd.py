"""SIMD loops over eight elements at a time, for the small nodes that make up most of a tree.

LLVM vectorizes only long loops well, so these use explicit vector types. They are portable: LLVM
lowers them to the processor's instructions. Each reads up to seven elements of padding after
`count`, and states what the padding must contain.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpuforest._runtime.ordered_bits import INFINITY_32, INFINITY_64
from gpuforest.backends.cpu.vector_ir import (
    INT32,
    INT64,
    LANES,
    RangeAccumulator,
    broadcast,
    load_vector,
    loop_over_vectors,
    mask_lanes_in_range,
    reduce_vector,
    resize_integers,
    store_vector,
)

_INTEGER_PAIR = types.UniTuple(types.int64, 2)


@intrinsic
def unpack_row_samples(
    context: Any, row_samples: Any, count: Any, rows: Any, packed_weights: Any
) -> Any:
    """Write each sample's row index and packed weight, and return the sum of the latter.

    The padding of `row_samples` is arbitrary. That of `rows` repeats the first row.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros = ir.VectorType(INT64, LANES)(None)
        first_row = broadcast(builder, builder.trunc(builder.load(args[0]), INT32))
        total = cgutils.alloca_once_value(builder, zeros)
        with loop_over_vectors(builder, args[1]) as (first, _):
            samples = load_vector(builder, args[0], INT64, first)
            in_range = mask_lanes_in_range(builder, first, args[1])
            indices = builder.select(in_range, resize_integers(builder, samples, INT32), first_row)
            store_vector(builder, indices, args[2], first)
            packed = builder.or_(builder.lshr(samples, zeros.type(32)), zeros.type(1 << 32))
            packed = builder.select(in_range, packed, zeros)
            store_vector(builder, packed, args[3], first)
            builder.store(builder.add(builder.load(total), packed), total)
        return reduce_vector(builder, "add", builder.load(total))

    return types.int64(row_samples, types.int64, rows, packed_weights), build


def _gather_vector(
    builder: Any, column: Any, element_type: Any, rows: Any, first: Any, step: Any
) -> Any:
    group = ir.VectorType(element_type, LANES)(None)
    for lane in map(INT64, range(LANES)):
        row = builder.zext(builder.load(builder.gep(rows, [builder.add(first, lane)])), INT64)
        element = builder.load(builder.gep(column, [builder.mul(row, step)]))
        group = builder.insert_element(group, element, lane)
    return group


@intrinsic
def gather_with_min_max(context: Any, column: Any, rows: Any, count: Any, out: Any) -> Any:
    """Write `column[rows]` to `out`, and return its minimum and maximum.

    The padding of `rows` must repeat one of them.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source_type, element_type = (ir.IntType(each.dtype.bitwidth) for each in (column, out))
        accumulator = RangeAccumulator(builder, element_type)
        with loop_over_vectors(builder, args[2]) as (first, _):
            group = _gather_vector(builder, args[0], source_type, args[1], first, INT64(1))
            group = resize_integers(builder, group, element_type)
            store_vector(builder, group, args[3], first)
            accumulator.update(group, group)
        return accumulator.reduce()

    return _INTEGER_PAIR(column, rows, types.int64, out), build


@intrinsic
def gather_floats_with_min_max(
    context: Any, address: Any, step: Any, rows: Any, count: Any, out: Any
) -> Any:
    """Like `gather_with_min_max`, for the ordered bits of floats that are as wide as `out`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element_type = ir.IntType(out.dtype.bitwidth)
        column = builder.inttoptr(args[0], element_type.as_pointer())
        missing = broadcast(builder, element_type(2 ** (element_type.width - 1) - 1))
        infinity = missing.type(INFINITY_32 if element_type.width == 32 else INFINITY_64)
        accumulator = RangeAccumulator(builder, element_type)
        with loop_over_vectors(builder, args[3]) as (first, _):
            bits = _gather_vector(builder, column, element_type, args[2], first, args[1])
            magnitude = builder.and_(bits, missing)
            is_negative = builder.icmp_signed("<", bits, bits.type(None))
            group = builder.select(is_negative, builder.neg(magnitude), magnitude)
            group = builder.select(builder.icmp_signed(">", magnitude, infinity), missing, group)
            store_vector(builder, group, args[4], first)
            accumulator.update(group, group)
        return accumulator.reduce()

    return _INTEGER_PAIR(types.int64, types.int64, rows, types.int64, out), build


@intrinsic
def compute_min_max(context: Any, codes: Any, count: Any) -> Any:
    """Return the minimum and maximum of `codes`. The padding is arbitrary."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element_type = ir.IntType(codes.dtype.bitwidth)
        padding = broadcast(builder, builder.load(args[0]))
        accumulator = RangeAccumulator(builder, element_type)
        with loop_over_vectors(builder, args[1]) as (first, _):
            group = load_vector(builder, args[0], element_type, first)
            group = builder.select(mask_lanes_in_range(builder, first, args[1]), group, padding)
            accumulator.update(group, group)
        return accumulator.reduce()

    return _INTEGER_PAIR(codes, types.int64), build


@intrinsic
def find_boundary_codes(context: Any, codes: Any, bins: Any, count: Any, last_left_bin: Any) -> Any:
    """Return the smallest code of the right child and the largest of the left child.

    The padding is arbitrary.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element_type = ir.IntType(codes.dtype.bitwidth)
        limit = broadcast(builder, element_type(2 ** (element_type.width - 1) - 1))
        last_left = broadcast(builder, builder.trunc(args[3], INT32))
        accumulator = RangeAccumulator(builder, element_type)
        with loop_over_vectors(builder, args[2]) as (first, _):
            group = load_vector(builder, args[0], element_type, first)
            in_range = mask_lanes_in_range(builder, first, args[2])
            is_right = builder.icmp_signed(
                ">", load_vector(builder, args[1], INT32, first), last_left
            )
            is_left = builder.and_(builder.not_(is_right), in_range)
            accumulator.update(
                builder.select(builder.and_(is_right, in_range), group, limit),
                builder.select(is_left, group, builder.neg(limit)),
            )
        return accumulator.reduce()

    return _INTEGER_PAIR(codes, bins, types.int64, types.int64), build


@intrinsic
def match_lanes(context: Any, codes: Any, code: Any) -> Any:
    """Return a bit mask of the first eight `codes` that equal `code`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        group = load_vector(builder, args[0], args[1].type, INT64(0))
        matches = builder.icmp_signed("==", group, broadcast(builder, args[1]))
        return builder.zext(builder.bitcast(matches, ir.IntType(LANES)), INT64)

    return types.int64(codes, codes.dtype), build


@intrinsic
def assign_bins_by_threshold(
    context: Any, codes: Any, count: Any, max_left_code: Any, missing_code: Any, bins: Any
) -> Any:
    """Assign bin 0 to the left child, 1 to the right child, and 2 to missing values.

    The padding is arbitrary.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with loop_over_vectors(builder, args[1]) as (first, _):
            group = load_vector(builder, args[0], args[2].type, first)
            is_right, is_missing = (
                resize_integers(
                    builder, builder.icmp_signed(comparison, group, broadcast(builder, code)), INT32
                )
                for comparison, code in ((">", args[2]), ("==", args[3]))
            )
            store_vector(builder, builder.add(is_right, is_missing), args[4], first)
        return context.get_dummy_value()

    return types.none(codes, types.int64, codes.dtype, codes.dtype, bins), build


@intrinsic
def assign_bins_by_shift(
    context: Any, codes: Any, count: Any, min_code: Any, shift: Any, max_bin: Any, bins: Any
) -> Any:
    """Assign bin min((code - min_code) >> shift, max_bin). The padding is arbitrary."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        origin, shifts, limit = (broadcast(builder, value) for value in args[2:5])
        with loop_over_vectors(builder, args[1]) as (first, _):
            group = load_vector(builder, args[0], ir.IntType(codes.dtype.bitwidth), first)
            group = builder.lshr(
                builder.sub(resize_integers(builder, group, INT32), origin), shifts
            )
            group = builder.select(builder.icmp_unsigned("<", group, limit), group, limit)
            store_vector(builder, group, args[5], first)
        return context.get_dummy_value()

    return types.none(codes, types.int64, types.int32, types.int32, types.int32, bins), build


@intrinsic
def count_smaller(context: Any, codes: Any, count: Any, out: Any) -> Any:
    """Write to `out` how many codes are smaller than each code. The padding is arbitrary."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element_type, counts = (
            ir.IntType(codes.dtype.bitwidth),
            ir.VectorType(ir.IntType(32), LANES),
        )
        with loop_over_vectors(builder, args[1]) as (first, _):
            group = load_vector(builder, args[0], element_type, first)
            smaller = cgutils.alloca_once_value(builder, counts(None))
            with cgutils.for_range(builder, args[1]) as loop:
                other = broadcast(builder, builder.load(builder.gep(args[0], [loop.index])))
                step = builder.sext(builder.icmp_signed("<", other, group), counts)
                builder.store(builder.sub(builder.load(smaller), step), smaller)
            store_vector(builder, builder.load(smaller), args[2], first)
        return context.get_dummy_value()

    return types.none(codes, types.int64, out), build


@intrinsic
def sum_where_greater(
    context: Any, codes: Any, count: Any, threshold: Any, first_values: Any, second_values: Any
) -> Any:
    """Sum two int64 arrays where the code exceeds `threshold`. Their padding must be zero."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element_type, zeros = ir.IntType(codes.dtype.bitwidth), ir.VectorType(INT64, LANES)(None)
        limit = broadcast(builder, context.cast(builder, args[2], types.int64, codes.dtype))
        sums = [cgutils.alloca_once_value(builder, zeros) for _ in range(2)]
        with loop_over_vectors(builder, args[1]) as (first, _):
            above = builder.icmp_signed(
                ">", load_vector(builder, args[0], element_type, first), limit
            )
            for slot, addends in zip(sums, args[3:], strict=True):
                selected = builder.select(above, load_vector(builder, addends, INT64, first), zeros)
                builder.store(builder.add(builder.load(slot), selected), slot)
        totals = [reduce_vector(builder, "add", builder.load(slot)) for slot in sums]
        return context.make_tuple(builder, signature.return_type, totals)

    return _INTEGER_PAIR(codes, types.int64, types.int64, first_values, second_values), build


@intrinsic
def compare_lanes_greater(context: Any, ordered_bits: Any, threshold: Any) -> Any:
    """Return a bit mask of the eight unsigned `ordered_bits` that exceed `threshold`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        group = load_vector(builder, args[0], args[1].type, INT64(0))
        above = builder.icmp_unsigned(">", group, broadcast(builder, args[1]))
        return builder.zext(builder.bitcast(above, ir.IntType(LANES)), INT64)

    return types.int64(ordered_bits, ordered_bits.dtype), build


@intrinsic
def compare_lanes_at_most(context: Any, values: Any, threshold: Any, includes_missing: Any) -> Any:
    """Return a bit mask of the eight float64 `values` that are at most `threshold`, or NaN too."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = (
            load_vector(builder, args[0], args[1].type, INT64(0)),
            broadcast(builder, args[1]),
        )
        masks = [
            builder.bitcast(compare("<=", *operands), ir.IntType(LANES))
            for compare in (builder.fcmp_unordered, builder.fcmp_ordered)
        ]
        return builder.zext(builder.select(args[2], *masks), INT64)

    return types.int64(values, types.float64, types.boolean), build


@intrinsic
def store_ordered_lanes(
    context: Any, address: Any, stride: Any, last: Any, ordered_bits: Any
) -> Any:
    """Write the unsigned ordered bits of eight floats of the same width, read at `address`.

    Lanes after `last` repeat lane `last`.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element_type = ir.IntType(ordered_bits.dtype.bitwidth)
        first, bits = (
            builder.inttoptr(args[0], element_type.as_pointer()),
            broadcast(builder, element_type(0)),
        )
        for lane in map(INT64, range(LANES)):
            row = builder.select(builder.icmp_signed("<", lane, args[2]), lane, args[2])
            element = builder.load(builder.gep(first, [builder.mul(row, args[1])]))
            bits = builder.insert_element(bits, element, lane)
        sign = broadcast(builder, element_type(1 << element_type.width - 1))
        infinity = broadcast(
            builder, element_type(INFINITY_32 if element_type.width == 32 else INFINITY_64)
        )
        is_negative = builder.icmp_unsigned(">=", bits, sign)
        is_missing = builder.icmp_signed(">", builder.and_(bits, builder.not_(sign)), infinity)
        ordered = builder.select(is_negative, builder.neg(bits), builder.or_(bits, sign))
        ordered = builder.or_(ordered, builder.sext(is_missing, ordered.type))
        store_vector(builder, ordered, args[3], INT64(0))
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, types.int64, ordered_bits), build


@intrinsic
def add_to_range(context: Any, sums: Any, start: Any, stop: Any, value: Any) -> Any:
    """Add `value` to the float64 `sums[start:stop]`.

    The elements before `start` and the padding are arbitrary, and are rewritten unchanged.
    """

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        addend = broadcast(builder, args[3])
        with loop_over_vectors(builder, args[2]) as (first, _):
            is_before = mask_lanes_in_range(builder, first, args[1])
            in_range = builder.xor(mask_lanes_in_range(builder, first, args[2]), is_before)
            old = load_vector(builder, args[0], ir.DoubleType(), first)
            new = builder.select(in_range, builder.fadd(old, addend), old)
            store_vector(builder, new, args[0], first)
        return context.get_dummy_value()

    return types.none(sums, types.int64, types.int64, types.float64), build
