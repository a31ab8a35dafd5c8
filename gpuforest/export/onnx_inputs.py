"""The inputs of an ONNX model, and the nodes that encode them as the schema does."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from gpuforest.data.encoders import (
    DEFAULT_NUMERIC_ENCODER,
    MAX_EXACT_INTEGER,
    CategoricalEncoder,
    ColumnEncoder,
    NumericEncoder,
)
from gpuforest.data.scalars import NANOSECONDS
from gpuforest.data.schema import Schema
from gpuforest.export import category_codes
from gpuforest.export.onnx_graph import GraphBuilder, Value, make_tensor_info
from gpuforest.model.forest import ALL_PRESENT_LEFT

ROWS = "n_samples"  # the symbolic first dimension
MATRIX_NAME = "X"
_INT64 = np.iinfo(np.int64)
_NO_MATCH = -1
# What `str.strip` removes, in RE2's syntax. ONNX can remove only ASCII spaces.
_WHITESPACE = r"[\t-\r\x1c-\x1f\x{85}\p{Z}]"
_OUTER_WHITESPACE = rf"(?s){_WHITESPACE}.*|.*{_WHITESPACE}"


@dataclass(frozen=True)
class InputLayout:
    """The name, dtype and encoder of each column. With `is_matrix`, one tensor holds them all."""

    names: list[str]
    dtypes: list[type]
    encoders: tuple[ColumnEncoder, ...]
    is_matrix: bool

    @property
    def input_names(self) -> list[str]:
        return [MATRIX_NAME] if self.is_matrix else self.names


def resolve_layout(schema: Schema) -> InputLayout:
    encoders = schema.column_encoders or (DEFAULT_NUMERIC_ENCODER,) * schema.n_features
    labels = schema.non_string_labels if schema.names is None else schema.names.tolist()
    names = [str(label) for label in labels or (f"x{column}" for column in range(len(encoders)))]
    if invalid := [name for name, count in Counter(names).items() if count > 1 or not name]:
        raise ValueError(
            f"ONNX inputs need distinct, non-empty names, but X had the columns {invalid[:10]}. "
            "Rename them before fitting."
        )
    has_strings = labels is not None or not all(map(_accepts_floats, encoders))
    dtypes = [_select_dtype(encoder, has_strings) for encoder in encoders]
    return InputLayout(names, dtypes, encoders, labels is None and len(set(dtypes)) == 1)


def _accepts_floats(encoder: ColumnEncoder) -> bool:
    return isinstance(encoder, NumericEncoder) or all(
        isinstance(category, float)
        or (isinstance(category, int) and abs(category) <= MAX_EXACT_INTEGER)
        for category in encoder.common + encoder.rare
    )


def _select_dtype(encoder: ColumnEncoder, has_strings: bool) -> type:
    if isinstance(encoder, CategoricalEncoder):
        return object if has_strings else np.float64
    return np.int64 if encoder.origin else np.float64


def declare_inputs(builder: GraphBuilder, layout: InputLayout) -> None:
    shape: list[Any] = [ROWS, len(layout.names)] if layout.is_matrix else [ROWS]
    for name, dtype in zip(layout.input_names, layout.dtypes, strict=False):
        builder.graph.input.append(make_tensor_info(name, dtype, shape))


def encode_column(builder: GraphBuilder, layout: InputLayout, column: int) -> Value:
    """Return a column of shape (rows,): float64 values, or the int64 indices of categories."""
    encoder, name = layout.encoders[column], layout.names[column]
    values = builder.add_node("Gather", MATRIX_NAME, column, axis=1) if layout.is_matrix else name
    if isinstance(encoder, NumericEncoder):
        return _subtract_origin(builder, values, encoder) if encoder.origin else values
    if layout.dtypes[column] is object:
        return _match_strings(builder, values, encoder, name)
    indices: dict[Any, int] = {
        float(category): int(encoder.encode_scalar(category))
        for category in encoder.common + encoder.rare
    }
    indices[np.nan] = category_codes.get_missing_index(encoder)
    return _look_up(builder, values, indices, category_codes.get_unmatched_index(encoder), float)


def check_integer_range(layout: InputLayout, column: int, thresholds: np.ndarray) -> None:
    """Raise ValueError if a column with an origin has `thresholds` beyond its int64 input."""
    encoder = layout.encoders[column]
    assert isinstance(encoder, NumericEncoder)
    scale = 1 if encoder.unit == "number" else NANOSECONDS
    thresholds = thresholds[np.abs(thresholds) < ALL_PRESENT_LEFT]
    bounds = thresholds.min(initial=0), thresholds.max(initial=0)
    if any(abs(encoder.origin + int(bound)) * scale > _INT64.max for bound in bounds):
        raise ValueError(
            f"Cannot export column {layout.names[column]!r} to ONNX: its values fit neither "
            "float64 nor int64. Convert it to one of those before fitting."
        )


def _subtract_origin(builder: GraphBuilder, values: Value, encoder: NumericEncoder) -> Value:
    """Repeat the operations of `NumericEncoder.encode` on int64 numbers or nanoseconds."""
    add = builder.add_node
    base = 2**32 if encoder.unit == "number" else NANOSECONDS
    remainder = add("Mod", values, base)
    high = add("Cast", add("Div", add("Sub", values, remainder), base), to=TensorProto.DOUBLE)
    low = add("Cast", remainder, to=TensorProto.DOUBLE)
    if encoder.unit == "number":
        high_origin, low_origin = map(float, divmod(encoder.origin, base))
        high, low = (
            add("Mul", add("Sub", high, high_origin), float(base)),
            add("Sub", low, low_origin),
        )
    else:
        high, low = add("Sub", high, float(encoder.origin)), add("Div", low, float(base))
    return add("Where", add("Equal", values, _INT64.min), np.nan, add("Add", high, low))


def _match_strings(
    builder: GraphBuilder, texts: Value, encoder: CategoricalEncoder, name: str
) -> Value:
    """Look `texts` up as given, then without outer spaces, then also in ASCII lower case."""
    add = builder.add_node
    spellings = category_codes.index_spellings(encoder, name)
    # The extra string keeps the split's second dimension at 1 if all others are blank.
    padded = add("Concat", texts, ["x"], axis=0)
    split = add("StringSplit", padded, maxsplit=0, output_count=2)
    stripped = add("Slice", add("Reshape", split, [-1]), [0], [-1])
    indices = _look_up(builder, stripped, spellings, _NO_MATCH)
    if padded_names := {
        text: index for text, index in spellings.items() if text != text.strip(" ")
    }:
        indices = _fill_unmatched(
            builder, _look_up(builder, texts, padded_names, _NO_MATCH), indices
        )

    # An out-of-range index makes the runtime fail with this node's name.
    is_invalid = add(
        "And",
        add("Equal", indices, _NO_MATCH),
        add("RegexFullMatch", stripped, pattern=_OUTER_WHITESPACE),
    )
    message = f"Input {name!r} has outer whitespace other than spaces, which must be stripped"
    zeros = add("Gather", [0], add("Cast", is_invalid, to=TensorProto.INT64), name=message)

    lowered = add("StringNormalizer", stripped, case_change_action="LOWER", locale="C")
    default = category_codes.get_unmatched_index(encoder)
    folded = {"": category_codes.get_missing_index(encoder)}
    if encoder.common:
        folded |= {
            text.encode().lower().decode(): category_codes.to_index(
                encoder, encoder.match_normalized(text)
            )
            for text in spellings
        }
    indices = _fill_unmatched(builder, indices, _look_up(builder, lowered, folded, default))
    return add("Add", indices, zeros)


def _fill_unmatched(builder: GraphBuilder, indices: Value, fallback: Value) -> Value:
    return builder.add_node(
        "Where", builder.add_node("Equal", indices, _NO_MATCH), fallback, indices
    )


def _look_up(
    builder: GraphBuilder,
    values: Value,
    indices: dict[Any, int],
    default: int,
    dtype: type = object,
) -> Value:
    return builder.add_node(
        "LabelEncoder",
        values,
        keys_tensor=np.array(list(indices), dtype),
        values_tensor=np.array(list(indices.values()), np.int64),
        default_tensor=np.array([default], np.int64),
    )
