"""Detects when a Numba release removes a private interface, which would only cause cache misses."""

import pickle
from operator import attrgetter
from typing import NamedTuple

import numba
import pytest
from numba import njit
from numba.core import serialize

from gpuforest._runtime import jit, numba_hooks


@pytest.fixture(scope="module")
def function():
    dispatcher = njit(lambda value: value + 1)
    dispatcher(1)
    return dispatcher


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("function", "_cache.load_overload"),
        ("function", "_cache.save_overload"),
        ("function", "_compiler.pipeline_class.compile_extra"),
        ("function", "get_call_template"),
        ("result", "_reduce"),
        ("result", "_rebuild"),
        ("result", "library._optimize_functions"),
        ("result", "library._optimize_final_module"),
        ("result", "library._finalize_final_module"),
        ("result", "library._finalized"),
        ("result", "library._codegen._data_layout"),
        ("result", "library._codegen._pass_builder"),
        ("result", "target_context.get_executable"),
        ("result", "library.has_dynamic_globals"),
        ("intrinsic", "_defn"),
        ("intrinsic", "_prefer_literal"),
        *(("config", name) for name in numba_hooks.CODEGEN_SETTINGS),
    ],
)
def test_private_attribute_in_installed_numba_exists(function, owner, name):
    (result,) = function.overloads.values()
    owners = {
        "function": function,
        "result": result,
        "intrinsic": jit.get_pointer,
        "config": numba.config,
    }
    try:
        attrgetter(name)(owners[owner])
    except AttributeError:
        pytest.fail(f"Numba {numba.__version__} has no {name} on {owner}. Update numba_hooks.py.")


def test_serialized_result_after_loading_runs(function):
    (result,) = function.overloads.values()
    assert numba_hooks.get_toolchain_key(result.target_context)
    payload = numba_hooks.serialize_result(result)
    assert numba_hooks.deserialize_result(payload, result.target_context).entry_point(4) == 5


def test_inner_function_called_with_two_constants_compiles_once():
    increment = jit.jit_inline(lambda value: value + 1)
    assert njit(lambda: increment(1) + increment(2))() == 5
    assert len(increment.overloads) == 1


def test_inner_function_has_no_machine_code_of_its_own():
    increment = jit.jit_inner(lambda value: value + 1)
    double = jit.jit_inner(lambda value: 2 * increment(value))
    assert njit(lambda value: double(value))(3) == 8
    (result,) = double.overloads.values()
    assert result.library.get_pointer_to_function(result.fndesc.mangled_name) == 0


class Options(NamedTuple):
    is_enabled: bool
    value: int


def test_specialized_record_omits_disabled_branch():
    negate = jit.jit_inner(lambda value: -value)
    function = jit.jit_inner(lambda each: negate(each.value) if each.is_enabled else each.offset)
    caller = njit(lambda options: function(options))
    assert caller(jit.specialize(Options(False, 3), is_enabled=False, offset=7)) == 7
    assert not negate.overloads
    assert caller(jit.specialize(Options(True, 3), is_enabled=True, offset=7)) == -3


def test_specialized_signature_after_pickling_is_equal():
    """Otherwise every call would load the function from the disk cache again."""
    signature = numba.typeof(jit.specialize(Options(True, 3), is_enabled=True, offset=-1))
    assert pickle.loads(serialize.dumps(signature)) == signature
