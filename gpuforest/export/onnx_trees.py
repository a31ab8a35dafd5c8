"""The nodes of an ONNX model that compute the mean leaf values from its inputs.

A categorical split compares the tree's rank of the category, gathered from a table. TreeEnsemble's
set splits are not used: they grow with categories times splits, and in deep forests they gave wrong
predictions in ONNX Runtime 1.32.
"""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto

from gpuforest.export.flat_forest import FlatForest
from gpuforest.export.onnx_graph import GraphBuilder, Value, make_tensor_info
from gpuforest.export.onnx_inputs import (
    MATRIX_NAME,
    InputLayout,
    check_integer_range,
    encode_column,
)
from gpuforest.model.forest import UNSEEN_RANK

_BRANCH_LEQ = 0
_MIN_BYTES_PER_SPLIT = 31
_VALUES_PER_BATCH = 2**20  # bounds the intermediate tensors that grow with rows times trees


def add_forest(builder: GraphBuilder, layout: InputLayout, flat: FlatForest) -> Value:
    """Return the mean leaf values, float64 (rows, value_count)."""
    builder.check_capacity(len(flat.splits) * _MIN_BYTES_PER_SPLIT)
    add = builder.add_node
    used = np.unique(flat.splits["feature"]).tolist()
    codes = {
        column: encode_column(builder, layout, column)
        for column in sorted(flat.ranks.keys() & {*used, *flat.new_category_scales})
    }
    numbers, numeric_columns = _stack_numbers(builder, layout, flat, used)
    features, rank_tables = _assign_features(builder, flat, numeric_columns)
    sources = [numbers] * bool(numeric_columns) + [codes[column] for column in rank_tables]
    tree_count, value_count = len(flat.roots), flat.values.shape[1]
    has_vector_leaves = value_count > 1 and len(flat.values) > 0

    def sum_leaves(blocks: list[Value]) -> Value:
        for index, table in enumerate(rank_tables.values(), len(blocks) - len(rank_tables)):
            blocks[index] = add("Cast", add("Gather", table, blocks[index]), to=TensorProto.DOUBLE)
        matrix = blocks[0] if len(blocks) == 1 else add("Concat", *blocks, axis=1)
        add_trees = _sum_vector_leaves if has_vector_leaves else _sum_scalar_leaves
        return add_trees(builder, flat, matrix, _get_split_attributes(flat, features))

    if rank_tables or has_vector_leaves:
        values_per_row = int(features.max()) + 1 + has_vector_leaves * tree_count * value_count
        batch_size = max(1, _VALUES_PER_BATCH // values_per_row)
        sums = _map_row_batches(builder, sum_leaves, sources, batch_size, value_count)
    else:
        sums = sum_leaves(sources)
    means = add("Div", sums, float(tree_count))
    if not flat.new_category_scales:
        return means
    scales = [
        add("Where", add("Equal", codes[column], flat.ranks[column].shape[1] - 1), scale, 1.0)
        for column, scale in flat.new_category_scales.items()
    ]
    return add("Mul", means, add("Unsqueeze", add("Min", *scales), [1]))


def _stack_numbers(
    builder: GraphBuilder, layout: InputLayout, flat: FlatForest, used: list[int]
) -> tuple[Value, list[int]]:
    """Return a float64 matrix with all `used` numeric columns, and the indices of its columns."""
    columns = [column for column in used if column not in flat.ranks]
    if not columns:
        return "", []
    if layout.is_matrix and layout.dtypes[0] is np.float64:
        return MATRIX_NAME, list(range(len(layout.names)))
    blocks = []
    for column in columns:
        if layout.dtypes[column] is np.int64:
            thresholds = flat.splits["threshold"][flat.splits["feature"] == column]
            check_integer_range(layout, column, thresholds)
        blocks.append(builder.add_node("Unsqueeze", encode_column(builder, layout, column), [1]))
    return builder.add_node("Concat", *blocks, axis=1), columns


def _assign_features(
    builder: GraphBuilder, flat: FlatForest, numeric_columns: list[int]
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Return each split's index into the numeric columns followed by those of the rank tables.

    A rank table has a row per code and one for missing values, and a column per tree and direction
    of unseen codes.
    """
    features = np.searchsorted(numeric_columns, flat.splits["feature"]).astype(np.int64)
    tables, feature_count, byte_count = {}, len(numeric_columns), 0
    for column, ranks in flat.ranks.items():
        selected = np.flatnonzero(flat.splits["feature"] == column)
        if not len(selected):
            continue
        split_keys = 2 * flat.splits["tree"][selected] + flat.splits["unseen_left"][selected]
        keys, offsets = np.unique(split_keys, return_inverse=True)
        byte_count += len(keys) * ranks.shape[1] * np.dtype(np.float32).itemsize
        builder.check_capacity(byte_count)
        table = np.vstack([ranks[keys >> 1].T, np.full(len(keys), np.nan)], dtype=np.float32)
        unseen_ranks = np.where(keys & 1, -np.inf, np.inf).astype(np.float32)
        tables[column] = np.where(table == UNSEEN_RANK, unseen_ranks, table)
        features[selected], feature_count = feature_count + offsets, feature_count + len(keys)
    return features, tables


def _get_split_attributes(flat: FlatForest, features: np.ndarray) -> dict[str, np.ndarray]:
    attributes = {
        "tree_roots": flat.roots.astype(np.int64),
        "nodes_featureids": features,
        "nodes_splits": flat.splits["threshold"],
        "nodes_modes": np.full(len(features), _BRANCH_LEQ, np.uint8),
        "nodes_missing_value_tracks_true": flat.splits["missing_left"].astype(np.int64),
    }
    for branch, children in zip(("true", "false"), flat.splits["children"].T, strict=True):
        attributes[f"nodes_{branch}leafs"] = (children < 0).astype(np.int64)
        attributes[f"nodes_{branch}nodeids"] = np.maximum(children, ~children)
    return attributes


def _sum_scalar_leaves(
    builder: GraphBuilder, flat: FlatForest, matrix: Value, attributes: dict
) -> Value:
    """Sum leaves of one value or one vote each. Votes are integers, so any order is exact."""
    rows = flat.leaves["value_row"]
    weights = np.ones(len(rows))
    weights[rows >= 0] = flat.values[rows[rows >= 0], 0]
    return builder.add_node(
        "TreeEnsemble",
        matrix,
        n_targets=flat.values.shape[1],
        leaf_targetids=np.maximum(~rows, 0),
        leaf_weights=weights,
        **attributes,
    )


def _sum_vector_leaves(
    builder: GraphBuilder, flat: FlatForest, matrix: Value, attributes: dict
) -> Value:
    """Sum leaves of several values. A TreeEnsemble leaf has one, so it is an index into a table.

    CumSum adds in tree order, as `predict` does. Another rounding would change tied labels.
    """
    add = builder.add_node
    _, leaves, rows = np.unique(flat.leaves["value_row"], return_index=True, return_inverse=True)
    builder.check_capacity(len(leaves) * flat.values.shape[1] * flat.values.itemsize)
    tree_rows = add(
        "TreeEnsemble",
        matrix,
        n_targets=len(flat.roots),
        leaf_targetids=flat.leaves["tree"],
        leaf_weights=rows.astype(np.float64),
        **attributes,
    )
    tree_rows = add("Transpose", add("Cast", tree_rows, to=TensorProto.INT64), perm=[1, 0])
    values = add("Gather", flat.expand_leaf_values(leaves), tree_rows)
    return add("Gather", add("CumSum", values, 0), -1)


def _map_row_batches(
    builder: GraphBuilder,
    function: Callable[[list[Value]], Value],
    sources: list[Value],
    max_batch_size: int,
    value_count: int,
) -> Value:
    """Apply `function` to equal batches of the rows of `sources`, padded with the last row."""
    add = builder.add_node

    def divide_rounding_up(dividend: Value, divisor: Value | int) -> Value:
        return add("Add", add("Div", add("Sub", dividend, 1), divisor), 1)

    row_count = add("Shape", sources[0], end=1)
    batch_count = divide_rounding_up(row_count, max_batch_size)
    batch_size = divide_rounding_up(row_count, batch_count)
    rows = add("Range", 0, add("Squeeze", add("Mul", batch_count, batch_size), [0]), 1)
    rows = add("Min", rows, add("Sub", row_count, 1))
    batches = add("Reshape", rows, add("Concat", batch_count, batch_size, axis=0))

    body, batch = onnx.GraphProto(name="predict_batch"), builder.create_name("batch")
    with builder.use_subgraph(body):
        result = function([add("Gather", source, batch) for source in sources])
    body.input.append(make_tensor_info(batch, np.int64, ["batch_size"]))
    body.output.append(make_tensor_info(result, np.float64, ["batch_size", value_count]))
    results = add("Reshape", add("Scan", batches, body=body, num_scan_inputs=1), [-1, value_count])
    return add("Slice", results, [0], row_count, [0])
