"""A parser for the kernel signatures and struct layouts in a CUDA source.

It supports the C++ that the kernels use: one variable per declaration, with a struct's fields
before its methods, and unnested `#if NAME`, `#if NAME == 1` or `#if NAME >= 1` with `#else`.
"""

import re

import numpy as np

from gpuforest.backends.cuda.argument_types import (
    SCALAR_TYPES,
    ArgumentType,
    PointerType,
    StructType,
)
from gpuforest.backends.cuda.source import Defines, format_define

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_DIRECTIVE = re.compile(r"\s*#\s*(\w+)\s*(.*?)\s*")
_CONDITION = re.compile(r"(\w+)(?:\s*(==|>=)\s*(\d+))?")
_KERNEL = re.compile(
    r'extern\s+"C"\s+__global__\s+void\s+(?:__launch_bounds__\s*\([^{;]*?\)\s*)?'
    r"(\w+)\s*\(([^()]*)\)\s*\{"
)
_STRUCT = re.compile(r"\bstruct\s+(?:__align__\s*\(\s*(\d+)\s*\)\s*)?(\w+)\s*\{")
_END_OF_FIELDS = re.compile(r"\}|\btemplate\b|\bstatic\b|__device__|__forceinline__")
_TYPEDEF = re.compile(r"^typedef\s+(\w+)\s+(\w+)\s*;", re.MULTILINE)
_USING = re.compile(r"^using\s+(\w+)\s*=\s*(\w+)\s*;", re.MULTILINE)
_QUALIFIER = re.compile(r"\b(?:const|__restrict__)\b")
_DECLARATION = re.compile(r"\s*(\w+)\b\s*(\*?)\s*(\w+)\s*")


class Declarations:
    """The kernels and structs of one source, for one set of defines."""

    def __init__(self, source: str, defines: Defines) -> None:
        self._text = _preprocess(_COMMENT.sub(" ", source), defines)
        self._aliases = {name: format_define(value) for name, value in defines.items()}
        self._aliases.update((new, old) for old, new in _TYPEDEF.findall(self._text))
        self._aliases.update(_USING.findall(self._text))
        self._struct_headers = {match[2]: match for match in _STRUCT.finditer(self._text)}
        self._struct_types: dict[str, StructType] = {}
        self.kernels: dict[str, str] = dict(_KERNEL.findall(self._text))

    def parse_parameters(self, kernel: str) -> dict[str, ArgumentType]:
        """Return the type of each parameter of `kernel`, in order."""
        if kernel not in self.kernels:
            raise ValueError(f"no kernel {kernel!r} among {', '.join(self.kernels)}")
        return self._parse_variables(self.kernels[kernel].split(","), kernel)

    def get_struct_type(self, name: str) -> StructType:
        if name not in self._struct_types:
            self._struct_types[name] = self._compute_layout(name)
        return self._struct_types[name]

    def _compute_layout(self, name: str) -> StructType:
        if name not in self._struct_headers:
            raise ValueError(f"{name!r} is neither a struct nor one of {', '.join(SCALAR_TYPES)}")
        header = self._struct_headers[name]
        body = _END_OF_FIELDS.split(self._text[header.end() :], maxsplit=1)[0]
        fields = self._parse_variables(body.split(";"), f"struct {name}")
        alignment = int(header[1] or 1)
        offsets, size = [], 0
        for field in fields.values():
            field_alignment = (
                field.alignment if isinstance(field, StructType) else field.dtype.itemsize
            )
            size += -size % field_alignment
            offsets.append(size)
            size += field.dtype.itemsize
            alignment = max(alignment, field_alignment)
        dtype = np.dtype(
            {
                "names": list(fields),
                "formats": [field.dtype for field in fields.values()],
                "offsets": offsets,
                "itemsize": size + -size % alignment,
            }
        )
        return StructType(name, fields, dtype, alignment)

    def _parse_variables(self, declarations: list[str], owner: str) -> dict[str, ArgumentType]:
        variables: dict[str, ArgumentType] = {}
        for declaration in filter(str.strip, declarations):
            match = _DECLARATION.fullmatch(_QUALIFIER.sub(" ", declaration))
            if match is None:
                raise ValueError(f"{owner}: cannot parse the declaration {declaration.strip()!r}")
            type_name = self._resolve_alias(match[1])
            base_type = SCALAR_TYPES.get(type_name) or self.get_struct_type(type_name)
            variables[match[3]] = PointerType(base_type.dtype) if match[2] else base_type
        return variables

    def _resolve_alias(self, name: str) -> str:
        while name not in SCALAR_TYPES and self._aliases.get(name, name) != name:
            name = self._aliases[name]
        return name


def _preprocess(source: str, defines: Defines) -> str:
    """Remove the directives and inactive branches. Raise ValueError for unsupported directives."""
    lines: list[str] = []
    is_active, is_in_conditional = True, False
    for line in source.splitlines():
        match = _DIRECTIVE.fullmatch(line)
        if match is None:
            if is_active:
                lines.append(line)
        elif match[1] == "if" and not is_in_conditional:
            is_active, is_in_conditional = _evaluate_condition(match[2], defines), True
        elif match[1] == "else":
            is_active = not is_active
        elif match[1] == "endif":
            is_active, is_in_conditional = True, False
        elif match[1] not in ("line", "pragma"):
            raise ValueError(f"unsupported directive {line.strip()!r}; use `if constexpr`")
    return "\n".join(lines)


def _evaluate_condition(condition: str, defines: Defines) -> bool:
    match = _CONDITION.fullmatch(condition)
    if match is None:
        raise ValueError(f"unsupported condition {condition!r}; use `if constexpr`")
    name, comparison, literal = match.groups()
    value = int(defines.get(name, 0))  # as in C, an undefined macro is 0
    if comparison is None:
        return value != 0
    return value == int(literal) if comparison == "==" else value >= int(literal)
