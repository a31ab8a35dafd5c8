"""Numba decorators, and intrinsics that give the inner loops raw pointers.

An array argument costs a reference count and seven words per call, and a sign test per index. Inner
loops convert arrays to pointers once, at their entry point, which also shortens compilation.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from llvmlite import ir
from numba import config, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from gpuforest._runtime import numba_hooks
from gpuforest._runtime.compile_cache import CompileCache

type Pointer = Any  # p[i] reads and writes without a bounds check

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}


def jit_entry_point[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    if config.DISABLE_JIT:
        return _reject_calls(function)
    decorate = njit(nogil=True, pipeline_class=numba_hooks.EntryPointCompiler, **_OPTIONS)
    dispatcher = decorate(function)
    numba_hooks.install_cache(dispatcher, CompileCache(dispatcher))
    return dispatcher


def jit_inner[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only compiled code may call."""
    return _compile_inner(function)


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only compiled code may call, and always inline it."""
    return _compile_inner(function, forceinline=True)


def _compile_inner(function: Any, **options: Any) -> Any:
    if config.DISABLE_JIT:
        return function
    decorate = njit(
        no_cpython_wrapper=True, pipeline_class=numba_hooks.InnerCompiler, **_OPTIONS, **options
    )
    dispatcher = decorate(function)
    numba_hooks.disable_literal_specialization(dispatcher)
    return dispatcher


def _reject_calls(function: Any) -> Any:
    """Return a stub that raises: pointers and wrapping arithmetic cannot be interpreted."""

    @wraps(function)
    def raise_error(*args: Any, **kwargs: Any) -> None:
        raise RuntimeError("gpuforest needs Numba's compiler. Unset NUMBA_DISABLE_JIT to use it.")

    return raise_error


def specialize[Record: tuple[Any, ...]](record: Record, **constants: int) -> Record:
    """Return the named tuple `record` with attributes that are compile-time constants.

    A function that reads them from an argument is compiled once per combination of their values,
    without the branches that they disable. A constant that is also a field must equal that field.
    """
    return _get_specialized_class(type(record), tuple(constants.items()))(*record)


@cache
def _get_specialized_class(base: Any, constants: tuple[tuple[str, int], ...]) -> Any:
    # Numba's dispatcher and the disk cache identify a named tuple by its class name.
    name = base.__name__ + "".join(f"_{key}_{int(value)}" for key, value in constants)
    members = {"__slots__": (), "__module__": __name__, "constant_fields": dict(constants)}
    # A cached signature is pickled, and must resolve to the same class.
    return globals().setdefault(name, type(name, (base,), members | dict(constants)))


@intrinsic
def get_pointer(context: Any, array: Any) -> Any:
    """Return a pointer to `array`'s first element. The Python caller must keep `array` alive."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), build


@intrinsic
def advance(context: Any, pointer: Any, count: Any) -> Any:
    """Return `pointer + count`, as in C."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]])

    return pointer(pointer, types.intp), build


@intrinsic
def select_branchless(context: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true if condition else if_false`, compiled to a select instruction."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        choice = builder.select(*args)
        choice.set_metadata("unpredictable", builder.module.add_metadata([]))
        return choice

    return if_true(types.boolean, if_true, if_true), build


@intrinsic
def get_item_size(context: Any, pointer: Any) -> Any:
    """Return the size in bytes of `pointer`'s element type, as a compile-time constant."""
    size = pointer.dtype.bitwidth // 8
    return types.int64(pointer), lambda context, builder, signature, args: ir.IntType(64)(size)


@intrinsic
def get_record(context: Any, pointer: Any, index: Any) -> Any:
    """Return the record `pointer[index]` as a writable view."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]])

    return pointer.dtype(pointer, types.intp), build


@intrinsic
def to_pointers(context: Any, named_tuple: Any) -> Any:
    """Return `named_tuple` with each array replaced by a pointer, or None if it is None."""
    if named_tuple == types.none:
        return named_tuple(named_tuple), lambda context, builder, signature, args: args[0]
    members = [
        types.CPointer(member.dtype) if isinstance(member, types.Array) else member
        for member in named_tuple
    ]
    result = types.BaseTuple.from_types(members, named_tuple.instance_class)

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = [builder.extract_value(args[0], index) for index in range(len(named_tuple))]
        for index, member in enumerate(named_tuple):
            if isinstance(member, types.Array):
                values[index] = context.make_array(member)(context, builder, values[index]).data
        return context.make_tuple(builder, result, values)

    return result(named_tuple), build


@intrinsic
def float_to_bits(context: Any, value: Any) -> Any:
    """Reinterpret a float as the signed integer of the same width."""
    result = types.int32 if value.bitwidth == 32 else types.int64
    return result(value), _bitcast


@intrinsic
def bits_to_float(context: Any, bits: Any) -> Any:
    """Reinterpret a 32-bit or 64-bit integer as the float of the same width."""
    result = types.float32 if bits.bitwidth == 32 else types.float64
    return result(bits), _bitcast


def _bitcast(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], context.get_value_type(signature.return_type))


@intrinsic
def bit_length(context: Any, value: Any) -> Any:
    """Return `int.bit_length(value)` for a non-negative `value`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zeros = builder.ctlz(args[0], ir.Constant(ir.IntType(1), 0))
        return builder.sub(ir.Constant(ir.IntType(64), 64), zeros)

    return types.int64(types.int64), build


@intrinsic
def count_trailing_zeros(context: Any, value: Any) -> Any:
    """Return the index of the lowest set bit of a nonzero `value`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.Constant(ir.IntType(1), 1))

    return types.int64(types.int64), build


@intrinsic
def prefetch(context: Any, pointer: Any, index: Any) -> Any:
    """Prefetch `pointer[index]` into the cache. An invalid address has no effect."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        byte, option = ir.IntType(8).as_pointer(), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [byte, option, option, option])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        address = builder.bitcast(builder.gep(args[0], [args[1]]), byte)
        # The options select a read, maximum temporal locality and the data cache.
        builder.call(function, [address, option(0), option(3), option(1)])
        return context.get_dummy_value()

    return types.none(pointer, types.intp), build


@intrinsic
def is_set(context: Any, flag: Any) -> Any:
    """Atomically read a byte that another thread may set, so that the load is not hoisted."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        byte = builder.load_atomic(args[0], "monotonic", 1)
        return builder.icmp_unsigned("!=", byte, ir.Constant(byte.type, 0))

    return types.boolean(flag), build
