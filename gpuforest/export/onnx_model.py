"""Export of a fitted state as an ONNX model."""

from itertools import accumulate, pairwise

import numpy as np
import onnx

from gpuforest.export.flat_forest import flatten_forest
from gpuforest.export.onnx_graph import ML_DOMAIN, GraphBuilder, Value
from gpuforest.export.onnx_inputs import ROWS, declare_inputs, resolve_layout
from gpuforest.export.onnx_trees import add_forest
from gpuforest.model.state import FittedState, IsolationScoring
from gpuforest.model.tuning import ProbabilityCalibration

_OPSETS = {"": 21, ML_DOMAIN: 5}  # the first release with TreeEnsemble
_IR_VERSION = 10
# Pow rounds differently from `score_path_lengths`, and a score equal to the offset is an inlier.
_SCORE_TOLERANCE = 1e-15


def build_onnx_model(state: FittedState, name: str) -> onnx.ModelProto:
    """Return a checked model with the predictions of `state`. `name` names its graph."""
    model = onnx.ModelProto(ir_version=_IR_VERSION, producer_name="gpuforest")
    model.opset_import.extend(onnx.helper.make_opsetid(*opset) for opset in _OPSETS.items())
    model.graph.name = name
    layout = resolve_layout(state.schema)
    builder = GraphBuilder(model.graph, layout.input_names)
    declare_inputs(builder, layout)
    means = add_forest(builder, layout, flatten_forest(state))
    if state.isolation is not None:
        _add_isolation_outputs(builder, means, state.isolation)
    elif state.classes:
        _add_classifier_outputs(builder, means, state.classes, state.calibration)
    elif state.output_count == 1:
        builder.add_output(
            "prediction", builder.add_node("Squeeze", means, [1]), np.float64, [ROWS]
        )
    else:
        builder.add_output("prediction", means, np.float64, [ROWS, state.output_count])
    onnx.checker.check_model(model, full_check=True)
    return model


def _add_isolation_outputs(builder: GraphBuilder, means: Value, scoring: IsolationScoring) -> None:
    add = builder.add_node
    lengths = add("Squeeze", means, [1])
    if scoring.average_path_length:
        exponents = add("Div", lengths, -float(scoring.average_path_length))
    else:  # with one sample per tree, all lengths are 0 and all scores are 0.5
        exponents = add("Sub", lengths, 1.0)
    decisions = add("Sub", -float(scoring.offset), add("Pow", 2.0, exponents))
    labels = add("Where", add("Less", decisions, -_SCORE_TOLERANCE), -1, 1)
    builder.add_output("label", labels, np.int64, [ROWS])
    builder.add_output("decision_function", decisions, np.float64, [ROWS])


def _add_classifier_outputs(
    builder: GraphBuilder,
    means: Value,
    classes: tuple[np.ndarray, ...],
    calibration: ProbabilityCalibration | None,
) -> None:
    add = builder.add_node
    classes = tuple(map(_convert_labels, classes))
    ranges = pairwise(accumulate(map(len, classes), initial=0))
    probabilities = [add("Slice", means, [start], [stop], [1]) for start, stop in ranges]
    labels = [
        add("Gather", output_classes, add("ArgMax", fractions, axis=1, keepdims=0))
        for output_classes, fractions in zip(classes, probabilities, strict=True)
    ]
    if calibration is not None:
        parameters = zip(probabilities, calibration.offsets, calibration.exponents, strict=True)
        powers = [add("Pow", add("Add", p, offset), exponent) for p, offset, exponent in parameters]
        probabilities = [add("Div", terms, add("ReduceSum", terms, [1])) for terms in powers]
    suffixes = [f"_{output}" for output in range(len(classes))] if len(classes) > 1 else [""]
    if len(classes) > 1 and len({output_classes.dtype for output_classes in classes}) == 1:
        stacked = add("Concat", *(add("Unsqueeze", label, [1]) for label in labels), axis=1)
        builder.add_output("label", stacked, classes[0].dtype, [ROWS, len(classes)])
    else:
        for suffix, label, output_classes in zip(suffixes, labels, classes, strict=True):
            builder.add_output(f"label{suffix}", label, output_classes.dtype, [ROWS])
    for suffix, fractions, output_classes in zip(suffixes, probabilities, classes, strict=True):
        builder.add_output(
            f"probabilities{suffix}", fractions, np.float64, [ROWS, len(output_classes)]
        )


def _convert_labels(labels: np.ndarray) -> np.ndarray:
    """Return `labels` as strings, booleans, int64 or float64, with their values unchanged."""
    items = labels.tolist()
    if all(isinstance(item, str) for item in items):
        return labels.astype(object)
    converted = np.array(items)
    is_supported = converted.dtype in (bool, np.int64, np.float64) and labels.dtype.kind not in "Mm"
    if not is_supported or converted.tolist() != items:
        raise ValueError(
            f"ONNX labels must be all strings, booleans, int64 or float64, got {items[:10]!r}."
        )
    return converted
