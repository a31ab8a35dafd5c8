"""Export of a fitted state as a Treelite model."""

from collections.abc import Iterator

import numpy as np
import treelite
from treelite.model_builder import Metadata, ModelBuilder, PostProcessorFunc, TreeAnnotation

from gpuforest.export.flat_forest import (
    FlatForest,
    find_category_ranges,
    flatten_forest,
    inline_new_category_scales,
)
from gpuforest.model.state import FittedState

# The enumerations of Treelite's model format, version 4.
_LEAF_NODE, _NUMERICAL_NODE, _CATEGORICAL_NODE = range(3)
_NO_OPERATOR, _LESS_OR_EQUAL = 0, 3
MAX_LIST_ENTRIES = 2**30  # of 4 bytes each


def build_treelite_model(state: FittedState) -> treelite.Model:
    """Return a float64 model that takes the result of `encode_features`."""
    if state.calibration is not None:
        raise ValueError(
            "Treelite has no postprocessor for the calibration of a tuned classifier. Use to_onnx "
            "or to_sklearn."
        )
    flat = inline_new_category_scales(flatten_forest(state))
    class_counts = list(state.forest.n_classes or [1] * state.output_count)
    model = _build_empty_model(state, class_counts)
    for tree, fields in enumerate(_iterate_tree_fields(flat, class_counts)):
        accessor = model.get_tree_accessor(tree)
        for name, array in fields.items():
            accessor.set_field(name, array)
    return model


def _build_empty_model(state: FittedState, class_counts: list[int]) -> treelite.Model:
    """Return the header, with trees of one leaf: the builder would need calls for every node."""
    tree_count, leaf_shape = state.forest.n_trees, (len(class_counts), max(class_counts))
    value_count = leaf_shape[0] * leaf_shape[1]
    task, postprocessor, base_score, attributes = (
        "kRegressor",
        PostProcessorFunc("identity"),
        0.0,
        {},
    )
    if state.isolation is not None:
        # With one sample per tree, all lengths are 0 and all scores are 0.5.
        average = float(state.isolation.average_path_length)
        task, base_score = "kIsolationForest", 0.0 if average else 1.0
        postprocessor = PostProcessorFunc("exponential_standard_ratio", ratio_c=average or 1.0)
        attributes = {"sklearn_iforest_offset": float(state.isolation.offset)}
    elif leaf_shape[1] > 1:
        task, postprocessor = "kMultiClf", PostProcessorFunc("identity_multiclass")
    target_id, class_id = (-1 if size > 1 else 0 for size in leaf_shape)
    builder = ModelBuilder(
        threshold_type="float64",
        leaf_output_type="float64",
        metadata=Metadata(
            state.schema.n_features, task, True, leaf_shape[0], class_counts, leaf_shape
        ),
        tree_annotation=TreeAnnotation(
            tree_count, [target_id] * tree_count, [class_id] * tree_count
        ),
        postprocessor=postprocessor,
        base_scores=[base_score] * value_count,
        attributes=attributes,
    )
    for _ in range(tree_count):
        builder.start_tree()
        builder.start_node(0)
        builder.leaf([0.0] * value_count if value_count > 1 else 0.0)
        builder.end_node()
        builder.end_tree()
    return builder.commit()


def _iterate_tree_fields(
    flat: FlatForest, class_counts: list[int]
) -> Iterator[dict[str, np.ndarray]]:
    """Yield each tree's arrays. Its nodes are its splits, the root first, and then its leaves."""
    split_count, trees = len(flat.splits), np.arange(len(flat.roots) + 1)
    split_keys = 2 * flat.splits["tree"] + 1
    split_keys[flat.roots] -= 1
    split_order = np.argsort(split_keys, kind="stable")
    leaf_order = np.argsort(flat.leaves["tree"], kind="stable")
    split_start = np.searchsorted(flat.splits["tree"][split_order], trees)
    leaf_start = np.searchsorted(flat.leaves["tree"][leaf_order], trees)
    codes, ranges = find_category_ranges(flat)
    if (entry_count := np.diff(ranges).sum()) > MAX_LIST_ENTRIES:
        raise ValueError(
            f"Treelite lists the categories of each split, which would take {entry_count:,} "
            f"entries; the limit is {MAX_LIST_ENTRIES:,}. Reduce n_estimators or max_depth, or use "
            "to_onnx."
        )
    node_index = np.empty(split_count + len(flat.leaves), np.int32)  # ~leaf indexes from the end
    for tree in trees[:-1]:
        first, stop = split_start[tree : tree + 2]
        splits, leaves = (
            split_order[first:stop],
            leaf_order[leaf_start[tree] : leaf_start[tree + 1]],
        )
        node_index[np.concatenate([splits, ~leaves])] = np.arange(len(splits) + len(leaves))
        lists = _build_category_lists(codes, ranges[splits])
        fields = _build_split_fields(flat.splits[splits], node_index, *lists)
        yield fields | _build_leaf_fields(flat.expand_leaf_values(leaves), class_counts)


def _build_category_lists(codes: np.ndarray, ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets of the `ranges` of `codes`, and those ranges, each sorted, as uint32."""
    lengths = ranges[:, 1] - ranges[:, 0]
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    positions = np.arange(offsets[-1]) + (ranges[:, 0] - offsets[:-1]).repeat(lengths)
    keys = (np.arange(len(ranges)) << 32).repeat(lengths) + codes[positions]
    return offsets, np.sort(keys).astype(np.uint32)


def _build_split_fields(
    splits: np.ndarray, node_index: np.ndarray, list_start: np.ndarray, codes: np.ndarray
) -> dict[str, np.ndarray]:
    def append_leaves(values: np.ndarray, leaf_value: int, dtype: type) -> np.ndarray:
        return np.concatenate([values, np.full(len(splits) + 1, leaf_value)]).astype(dtype)

    is_categorical, children = splits["is_categorical"], node_index[splits["children"]]
    node_types = np.where(is_categorical, _CATEGORICAL_NODE, _NUMERICAL_NODE)
    return {
        "num_nodes": np.array([2 * len(splits) + 1], np.int32),
        "has_categorical_split": np.array([is_categorical.any()], np.uint8),
        "node_type": append_leaves(node_types, _LEAF_NODE, np.int8),
        "cleft": append_leaves(children[:, 0], -1, np.int32),
        "cright": append_leaves(children[:, 1], -1, np.int32),
        "split_index": append_leaves(splits["feature"], -1, np.int32),
        "default_left": append_leaves(splits["missing_left"], 0, np.uint8),
        "threshold": append_leaves(np.where(is_categorical, 0, splits["threshold"]), 0, np.float64),
        "cmp": append_leaves(
            np.where(is_categorical, _NO_OPERATOR, _LESS_OR_EQUAL), _NO_OPERATOR, np.int8
        ),
        "category_list_right_child": append_leaves(
            is_categorical & splits["unseen_left"], 0, np.uint8
        ),
        "category_list": codes,
        "category_list_begin": append_leaves(list_start[:-1], len(codes), np.uint64),
        "category_list_end": append_leaves(list_start[1:], len(codes), np.uint64),
    }


def _build_leaf_fields(values: np.ndarray, class_counts: list[int]) -> dict[str, np.ndarray]:
    """Return scalar leaves, or vectors in which every output has the largest class count."""
    is_class = (np.arange(max(class_counts)) < np.array(class_counts)[:, None]).ravel()
    split_count = len(values) - 1
    scalars, vectors = np.zeros(split_count + len(values)), np.zeros((len(values), 0))
    if len(is_class) == 1:
        scalars[split_count:] = values[:, 0]
    else:
        vectors = np.zeros((len(values), len(is_class)))
        vectors[:, is_class] = values
    starts = np.maximum(np.arange(-split_count, len(values) + 1), 0) * vectors.shape[1]
    return {
        "leaf_value": scalars,
        "leaf_vector": vectors.ravel(),
        "leaf_vector_begin": starts[:-1].astype(np.uint64),
        "leaf_vector_end": starts[1:].astype(np.uint64),
    }
