"""Every use of Numba's private interfaces. tests/runtime/test_numba_hooks.py checks each."""

import pickle
import sys
from functools import partial
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import (
    codegen,
    compiler,
    compiler_machinery,
    dispatcher,
    extending,
    ir_utils,
    registry,
    serialize,
    typed_passes,
    untyped_passes,
)
from numba.core import ir as numba_ir
from numba.misc import appdirs

from gpuforest._runtime.cpu_targets import CpuTarget

# This module changes the generated code, but compiled functions do not refer to it.
_MODULE_CODE = sys._getframe().f_code
CODEGEN_SETTINGS = ("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "BOUNDSCHECK", "DEBUGINFO_DEFAULT")


class _Library(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """Only shrink the IR. Numba's full pipeline would run again after inlining."""
        module.data_layout = self._codegen._data_layout
        manager = binding.create_new_module_pass_manager()
        manager.add_sroa_pass()
        manager.add_simplify_cfg_pass()
        manager.run(module, self._codegen._pass_builder())


class _InnerLibrary(_Library):
    """LLVM IR that is left for its entry point to optimize and translate to machine code.

    Numba would do both for every function, each time together with all of its callees.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class _FoldConstantFields(compiler_machinery.FunctionPass):
    """Replaces reads of an argument's `constant_fields` (see `jit.specialize`) by their values."""

    _name = "gpuforest_fold_constant_fields"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        function = state.func_ir
        constants = {
            name: getattr(getattr(argument_type, "instance_class", None), "constant_fields", {})
            for name, argument_type in zip(function.arg_names, state.args, strict=True)
        }
        for block in function.blocks.values():
            for assignment in block.find_insts(numba_ir.Assign):
                read = assignment.value
                if isinstance(read, numba_ir.Expr) and read.op == "getattr":
                    fields = constants.get(read.value.name, {})
                    if read.attr in fields:
                        assignment.value = numba_ir.Const(fields[read.attr], read.loc)
        function._definitions = ir_utils.build_definitions(function.blocks)
        return True


class _Compiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        """Omit the rewriting of array expressions, which the loops do not contain."""
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes[:] = [
            entry for entry in pipeline.passes if entry[0] is not typed_passes.NopythonRewrites
        ]
        pipeline.add_pass_after(_FoldConstantFields, untyped_passes.IRProcessing)
        pipeline.finalize()
        return [pipeline]


class InnerCompiler(_Compiler):
    """Compiles a function that only compiled code calls."""

    def compile_extra(self, function: Any) -> Any:
        context = self.state.targetctx  # a copy for this compilation
        self.state.library = _InnerLibrary(context.codegen(), function.__qualname__)
        context.get_executable = partial(_get_executable, context)
        return super().compile_extra(function)


def _get_executable(context: Any, library: Any, *args: Any) -> Any:
    if isinstance(library, _InnerLibrary):
        return library.__sizeof__  # never called, but Numba needs a unique built-in as a key
    return type(context).get_executable(context, library, *args)


class EntryPointCompiler(_Compiler):
    """Compiles a function that Python calls."""

    def compile_extra(self, function: Any) -> Any:
        self.state.library = _Library(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


def disable_literal_specialization(function: Any) -> None:
    """Stop Numba from compiling `function` again for every constant that it is called with."""
    resolve = function.get_call_template
    function.get_call_template = lambda args, keywords: resolve(
        tuple(types.unliteral(arg) for arg in args), keywords
    )


def install_cache(function: Any, cache: Any) -> None:
    """Make `function` call `cache.load_overload` and `cache.save_overload` when it compiles."""
    function._cache = cache


def get_defining_attributes(value: Any) -> Any:
    """Return the attributes that define a Numba or llvmlite object, or None for other objects."""
    if isinstance(value, dispatcher.Dispatcher):
        pipeline = vars(value)["_compiler"].pipeline_class.__name__
        return value.py_func, value.targetoptions, value.locals, pipeline
    if isinstance(value, extending._Intrinsic):
        return value._defn, value._prefer_literal
    if isinstance(value, types.BaseTuple):  # the name of a named tuple's type omits its fields
        return getattr(value, "instance_class", None), tuple(value)
    if isinstance(value, types.Dispatcher):
        return (value.dispatcher,)
    if isinstance(value, types.Type | ir.Type | ir.Constant):
        return (str(value),)
    return None


def get_cpu_target() -> CpuTarget:
    """Return the CPU that this process compiles for."""
    return CpuTarget(*registry.cpu_target.target_context.codegen().magic_tuple()[1:])


def get_toolchain_key(context: Any) -> tuple[Any, ...]:
    """Return the platform, versions and settings that the machine code depends on."""
    return (
        context.codegen().magic_tuple()[0],
        (sys.version, numba.__version__, llvmlite.__version__, np.__version__),
        [repr(getattr(numba.config, name)) for name in CODEGEN_SETTINGS],
        _MODULE_CODE,
    )


def serialize_result(result: Any) -> bytes:
    """Return the machine code of a compilation result, with its metadata."""
    if result.library.has_dynamic_globals:
        raise ValueError("The machine code contains addresses that are valid only in this process.")
    return serialize.dumps(result._reduce())


def deserialize_result(payload: bytes, context: Any) -> Any:
    """Load the output of `serialize_result` into this process."""
    context.refresh()
    return compiler.CompileResult._rebuild(context, *pickle.loads(payload))


def get_user_cache_directory() -> Path:
    """Return the platform's per-user cache directory for this package."""
    return Path(appdirs.user_cache_dir("gpuforest", appauthor=False))
