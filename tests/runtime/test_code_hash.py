import ast
import importlib
import pkgutil
import sys
from pathlib import Path

import pytest
from numba import typeof
from numba.extending import is_jitted

import gpuforest
from gpuforest._runtime.code_hash import compute_code_hash

HELPER_SOURCE = """
from collections import namedtuple
import numpy as np
from numba.extending import intrinsic
from gpuforest._runtime.jit import jit_inline, jit_inner

OFFSET = 11
SCALE = np.int64(12)
TABLE = np.array([13, 0])
UNUSED = 99
Pair = namedtuple("Pair", "left right")

def get_width():
    return 14

@intrinsic
def add_width(context, value):
    return value(value), lambda c, builder, s, args: builder.add(args[0], args[0].type(get_width()))

def make_adder(increment):
    return jit_inline(lambda value: value + increment)

add_increment = make_adder(15)

@jit_inner
def transform(value, step=16):
    return add_increment(add_width(value)) * SCALE + TABLE[0] + step + Pair(17, 0).left
"""
MAIN_SOURCE = """
import hashed_helper
from gpuforest._runtime.jit import jit_entry_point

@jit_entry_point
def run(value):
    return hashed_helper.transform(value) + hashed_helper.OFFSET
"""


@pytest.fixture
def hash_with_helper(monkeypatch):
    def compute_hash(helper_source, path="helper.py"):
        helper = type(sys)("hashed_helper")
        exec(compile(helper_source, path, "exec"), vars(helper))
        monkeypatch.setitem(sys.modules, "hashed_helper", helper)
        namespace = {"__name__": "hashed_main"}
        exec(MAIN_SOURCE, namespace)
        return compute_code_hash(namespace["run"]), compute_code_hash(typeof(helper.Pair(1, 2.0)))

    return compute_hash


@pytest.mark.parametrize(
    ("old", "new"),
    [(str(constant), "50") for constant in range(11, 18)]
    + [("* SCALE", "- SCALE"), ("@jit_inner", "@jit_inline"), ("left right", "right left")],
)
def test_code_hash_after_reachable_change_differs(hash_with_helper, old, new):
    assert (
        hash_with_helper(HELPER_SOURCE.replace(old, new))[0] != hash_with_helper(HELPER_SOURCE)[0]
    )


def test_code_hash_of_signature_after_field_reordering_differs(hash_with_helper):
    reordered = HELPER_SOURCE.replace("left right", "right left")
    assert hash_with_helper(reordered)[1] != hash_with_helper(HELPER_SOURCE)[1]


def test_code_hash_after_move_or_unreachable_change_is_equal(hash_with_helper):
    edited = "# A comment\n" + HELPER_SOURCE.replace("99", "98")
    assert hash_with_helper(edited, "moved/helper.py") == hash_with_helper(HELPER_SOURCE)


def test_code_hash_of_class_depends_on_its_methods():
    def hash_class(method):
        return compute_code_hash(type("Builder", (), {"build": method}))

    assert hash_class(lambda self: 1) == hash_class(lambda self: 1) != hash_class(lambda self: 2)


def test_code_hash_of_unknown_object_raises():
    with pytest.raises(TypeError, match="Cannot hash"):
        compute_code_hash(object())


def test_code_hash_of_every_compiled_function_is_distinct():
    functions = {
        value
        for module in pkgutil.walk_packages(gpuforest.__path__, "gpuforest.")
        if not module.name.startswith(("gpuforest.dask", "gpuforest.plot", "gpuforest.__main__"))
        for value in vars(importlib.import_module(module.name)).values()
        if is_jitted(value)
    }
    assert len({compute_code_hash(function) for function in functions}) == len(functions) > 100


def test_package_imports_only_intrinsic_from_numba_extending():
    imported_names = {
        alias.name
        for path in Path(gpuforest.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module == "numba.extending"
        for alias in node.names
    }
    assert imported_names == {"intrinsic"}
