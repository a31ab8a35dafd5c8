"""LLVM IR for explicit vector types, which the intrinsics of the CPU backend are built from."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

LANES = 8  # also the rows in a tile of row_blocks.py
INT32, INT64 = ir.IntType(32), ir.IntType(64)


def load_vector(
    builder: Any, pointer: Any, element_type: Any, first: Any, lanes: int = LANES
) -> Any:
    vector_type = ir.VectorType(element_type, lanes)
    address = builder.bitcast(builder.gep(pointer, [first]), vector_type.as_pointer())
    return builder.load(address, align=1)


def store_vector(builder: Any, vector: Any, pointer: Any, first: Any) -> None:
    address = builder.bitcast(builder.gep(pointer, [first]), vector.type.as_pointer())
    builder.store(vector, address, align=1)


def shuffle_vectors(builder: Any, first: Any, second: Any, indices: list[int]) -> Any:
    """Return the elements at `indices` of the concatenation of two vectors."""
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(indices))(indices))


def broadcast(builder: Any, value: Any, lanes: int = LANES) -> Any:
    zeros = ir.VectorType(value.type, lanes)(None)
    first = builder.insert_element(zeros, value, INT64(0))
    return shuffle_vectors(builder, first, zeros, [0] * lanes)


def resize_integers(builder: Any, vector: Any, element_type: Any) -> Any:
    """Truncate or zero-extend the elements of `vector` to `element_type`."""
    convert = builder.trunc if vector.type.element.width > element_type.width else builder.zext
    return convert(vector, ir.VectorType(element_type, vector.type.count))


def reduce_vector(builder: Any, name: str, vector: Any) -> Any:
    element_type = vector.type.element
    full_name = f"llvm.vector.reduce.{name}.v{LANES}i{element_type.width}"
    function_type = ir.FunctionType(element_type, [vector.type])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, full_name), [vector]
    )


def loop_over_vectors(builder: Any, count: Any, lanes: int = LANES) -> Any:
    return cgutils.for_range_slice(builder, INT64(0), count, INT64(lanes))


def mask_lanes_in_range(builder: Any, first: Any, count: Any) -> Any:
    """Return which lanes of the vector at index `first` precede index `count`."""
    remaining = broadcast(builder, builder.trunc(builder.sub(count, first), INT32))
    return builder.icmp_signed("<", remaining.type(list(range(LANES))), remaining)


class RangeAccumulator:
    """The running minimum and maximum of signed vectors."""

    def __init__(self, builder: Any, element_type: Any) -> None:
        self.builder = builder
        limit = 2 ** (element_type.width - 1) - 1
        self.slots = [
            cgutils.alloca_once_value(builder, broadcast(builder, element_type(initial)))
            for initial in (limit, -limit)
        ]

    def update(self, for_minimum: Any, for_maximum: Any) -> None:
        builder = self.builder
        for slot, comparison, new in zip(self.slots, "<>", (for_minimum, for_maximum), strict=True):
            old = builder.load(slot)
            builder.store(builder.select(builder.icmp_signed(comparison, new, old), new, old), slot)

    def reduce(self) -> Any:
        """Return the minimum and the maximum, as a tuple of two int64."""
        builder = self.builder
        ends = [
            builder.sext(reduce_vector(builder, name, builder.load(slot)), INT64)
            for name, slot in zip(("smin", "smax"), self.slots, strict=True)
        ]
        return cgutils.pack_array(builder, ends)
