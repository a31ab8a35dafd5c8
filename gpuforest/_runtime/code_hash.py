"""A hash of all the code and constants that a function can reach.

It is computed from the objects in memory. If the package is upgraded under a running process, a
hash of the source files would store the old machine code under the key of the new release.
"""

import hashlib
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from gpuforest._runtime import numba_hooks

# These are identified by name, since their versions are part of the cache key.
_VERSIONED_PACKAGES = sys.stdlib_module_names | {"numpy", "numba", "llvmlite"}
_SCALAR_TYPES = (int, float, complex, str, bytes, slice, range, type(None), type(...))


def compute_code_hash(*roots: Any) -> str:
    """Hash `roots` and what they refer to, without file paths or line numbers.

    Raises TypeError if they reach an object whose value cannot be hashed.
    """
    serializer = _Serializer()
    return hashlib.sha256(repr([serializer.serialize(root) for root in roots]).encode()).hexdigest()


def _is_versioned(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _VERSIONED_PACKAGES


def _iterate_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in `code` and in its nested functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


class _Serializer:
    """Converts objects to nested tuples whose repr is the same in every process."""

    def __init__(self) -> None:
        self._visit_order: dict[Any, int] = {}

    def serialize(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return repr(value.dtype), value.shape, value.tobytes()
        if isinstance(value, (*_SCALAR_TYPES, np.dtype)):
            return repr(value)
        if isinstance(value, tuple | list):
            return self.serialize(type(value)), *map(self.serialize, value)
        if isinstance(value, set | frozenset):
            return "set", self.serialize(sorted(value))
        if isinstance(value, dict):
            return "dict", self.serialize(list(value.items()))
        if isinstance(value, CodeType):
            return self._serialize_code(value)
        if (attributes := numba_hooks.get_defining_attributes(value)) is not None:
            return type(value).__name__, self.serialize(attributes)
        if isinstance(value, ModuleType) and _is_versioned(value.__name__):
            return value.__name__
        if callable(value) and hasattr(value, "__name__"):
            return self._serialize_callable(value)
        raise TypeError(f"Cannot hash the value of {value!r}, of type {type(value).__name__}.")

    def _serialize_code(self, code: CodeType) -> Any:
        arguments = code.co_argcount, code.co_kwonlyargcount, code.co_flags
        names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
        constants = self.serialize(code.co_consts)
        return code.co_code, code.co_exceptiontable, arguments, names, constants

    def _serialize_callable(self, value: Any) -> Any:
        name = getattr(value, "__module__", None), getattr(value, "__qualname__", value.__name__)
        if _is_versioned(name[0]):
            return name
        if value in self._visit_order:
            return self._visit_order[value]
        self._visit_order[value] = len(self._visit_order)
        if isinstance(value, FunctionType):
            return name, self._serialize_function(value)
        if isinstance(value, type) and hasattr(value, "_fields"):
            return name, self.serialize([value._fields, getattr(value, "_field_defaults", None)])
        if type(value) is type:
            members = [
                (key, member)
                for key, member in vars(value).items()
                if not key.startswith("__") or (callable(member) and "annotate" not in key)
            ]
            return name, self.serialize([*value.__bases__, *members])
        raise TypeError(f"Cannot hash {value!r}: it is neither a function nor a plain class.")

    def _serialize_function(self, function: FunctionType) -> Any:
        names = list(dict.fromkeys(_iterate_names(function.__code__)))
        closure_values = [cell.cell_contents for cell in function.__closure__ or ()]
        return (
            self.serialize([function.__code__, function.__defaults__, function.__kwdefaults__]),
            self.serialize(closure_values),
            self._serialize_namespace(function.__globals__, names, ()),
        )

    def _serialize_namespace(
        self, namespace: dict[str, Any], names: list[str], parents: tuple[ModuleType, ...]
    ) -> Any:
        """Serialize the entries of `namespace` in `names`, recursing into unversioned modules."""
        entries = []
        for name in filter(namespace.__contains__, names):
            value = namespace[name]
            if not isinstance(value, ModuleType) or _is_versioned(value.__name__):
                entries.append((name, self.serialize(value)))
            elif value not in parents:
                members = self._serialize_namespace(vars(value), names, (*parents, value))
                entries.append((name, members))
        return entries
