"""Conversion of a `Forest` to and from a record, with every check that compiled loops rely on.

`children` and `leaf_value` are rebuilt instead of saved, so a file cannot describe a cycle.
"""

from typing import Any

import numpy as np

from gpuforest._runtime.jit import jit_entry_point
from gpuforest.data import Schema
from gpuforest.model.criteria import CRITERION_NAMES, get_criterion
from gpuforest.model.forest import LARGER_LEFT, MISSING_LEFT, UNSEEN_RANK, Forest

LEFT_IS_LEAF = 64  # saved in `flags`
RIGHT_IS_LEAF = 128
_FOREST_FLAGS = MISSING_LEFT | LARGER_LEFT
# File key to `Forest` attribute, for what is saved unchanged. The keys are part of the format.
_FOREST_KEYS = {
    "criterion": "criterion",
    "n_classes": "n_classes",
    "isolating": "is_isolation_forest",
    "leaf_start": "leaf_start",
    "feature": "feature",
    "threshold": "threshold",
    "leaf_rows": "leaf_rows",
    "leaf_weight": "leaf_weight",
    "leaf_impurity": "leaf_impurity",
    "values": "values",
    "level_rank": "category_rank",
    "split_value": "split_value",
    "split_impurity": "split_impurity",
    "new_category_code": "new_category_code",
    "new_category_scale": "new_category_scale",
}


def require(condition: object, subject: str) -> None:
    """Raise a ValueError that names `subject` unless `condition` is true."""
    if not condition:
        raise ValueError(f"Invalid model file: {subject} is invalid.")


def read_checked_array(
    record: dict[str, Any],
    name: str,
    dtype: type,
    shape: tuple[int, ...],
    min_value: float = -np.finfo(np.float64).max,
    max_value: float = np.finfo(np.float64).max,
) -> np.ndarray:
    """Return `record[name]` after checking its dtype, its shape and the range of its values."""
    array = record[name]
    if not (isinstance(array, np.ndarray) and array.dtype == dtype and array.shape == shape):
        actual = f"{array.dtype} {array.shape}" if isinstance(array, np.ndarray) else type(array)
        raise ValueError(
            f"Invalid model file: {name} is {actual}; expected {np.dtype(dtype)} {shape}."
        )
    for value in (array.min().item(), array.max().item()) if array.size else ():
        if not min_value <= value <= max_value:
            raise ValueError(
                f"Invalid model file: {name} contains {value}; "
                f"expected values in [{min_value}, {max_value}]."
            )
    return array


def to_record(forest: Forest) -> dict[str, Any]:
    host = forest.to_host()
    record = {key: getattr(host, name) for key, name in _FOREST_KEYS.items()}
    is_leaf = (host.children < 0).view(np.uint8)
    record["flags"] = host.flags | is_leaf[:, 0] * LEFT_IS_LEAF | is_leaf[:, 1] * RIGHT_IS_LEAF
    record["leaf_class"] = np.maximum(-host.leaf_value, 0)
    return record


def from_record(record: dict[str, Any], schema: Schema) -> Forest:
    """Validate a record from `to_record` against `schema`, and return it as a host `Forest`."""
    criterion, n_classes = record["criterion"], record["n_classes"]
    is_isolation_forest = record["isolating"]
    require(criterion in CRITERION_NAMES, "criterion")
    require(type(n_classes) is tuple and all(type(n) is int for n in n_classes), "n_classes")
    require(min(n_classes, default=1) > 0, "n_classes")
    require(bool(n_classes) == get_criterion(criterion).is_classification, "criterion")
    require(
        is_isolation_forest is False or (is_isolation_forest is True and criterion is None),
        "isolating",
    )
    value_count = sum(n_classes) or (1 if criterion is None else record["values"].shape[1])
    require(0 < value_count < 2**31, "the width of values")

    n_trees = len(record["leaf_start"]) - 1
    leaf_start = read_checked_array(record, "leaf_start", np.int64, (n_trees + 1,), 0, 2**31 - 1)
    require(n_trees > 0 and leaf_start[0] == 0 < np.diff(leaf_start).min(), "leaf_start")
    leaf_shape, split_shape = (int(leaf_start[-1]),), (int(leaf_start[-1]) - n_trees,)

    flags = read_checked_array(record, "flags", np.uint8, split_shape)
    require(not (flags & (255 - _FOREST_FLAGS - LEFT_IS_LEAF - RIGHT_IS_LEAF)).any(), "flags")
    children = np.empty((*split_shape, 2), np.int32)
    stack = np.empty(np.diff(leaf_start).max(), np.int64)
    require(_link_children(leaf_start, flags, stack, children), "the shape of a tree")

    max_leaf_class = value_count if len(n_classes) == 1 else 0
    leaf_value = -read_checked_array(record, "leaf_class", np.int32, leaf_shape, 0, max_leaf_class)
    has_value_row = leaf_value == 0
    n_value_rows = int(has_value_row.sum())
    leaf_value[has_value_row] = np.arange(n_value_rows, dtype=np.int32)

    optional: dict[str, Any] = {}
    if schema.category_counts is not None:
        shape = (n_trees, int(schema.category_counts.sum(dtype=np.int64)))
        ranks = optional["level_rank"] = read_checked_array(record, "level_rank", np.uint16, shape)
        in_range = ranks < np.repeat(schema.category_counts, schema.category_counts)
        require((in_range | (ranks == UNSEEN_RANK)).all(), "a value in level_rank")
        # Format version 1 has no new_category_code.
        if is_isolation_forest and record.get("new_category_code") is not None:
            features = (schema.n_features,)
            codes = read_checked_array(record, "new_category_code", np.int32, features, 0)
            require((codes < schema.category_counts.clip(1)).all(), "a value in new_category_code")
            scales = read_checked_array(record, "new_category_scale", np.float64, features, 0, 1)
            optional |= {"new_category_code": codes, "new_category_scale": scales}
    if get_criterion(criterion).uses_medians or record["split_value"] is not None:
        optional["split_value"] = read_checked_array(
            record, "split_value", np.float64, (*split_shape, value_count)
        )
        optional["split_impurity"] = read_checked_array(
            record, "split_impurity", np.float64, split_shape
        )
    return Forest(
        n_features=schema.n_features,
        criterion=criterion,
        n_classes=n_classes,
        leaf_start=leaf_start,
        feature=read_checked_array(
            record, "feature", np.int32, split_shape, 0, schema.n_features - 1
        ),
        threshold=read_checked_array(record, "threshold", np.float64, split_shape),
        flags=flags & _FOREST_FLAGS,
        children=children,
        leaf_rows=read_checked_array(record, "leaf_rows", np.int32, leaf_shape, 1),
        leaf_weight=read_checked_array(record, "leaf_weight", np.float64, leaf_shape, 0, np.inf),
        leaf_impurity=read_checked_array(
            record, "leaf_impurity", np.float64, leaf_shape, max_value=np.inf
        ),
        leaf_value=leaf_value,
        values=read_checked_array(record, "values", np.float64, (n_value_rows, value_count)),
        category_counts=schema.category_counts,
        is_isolation_forest=is_isolation_forest,
        **{_FOREST_KEYS[key]: array for key, array in optional.items()},
    )


@jit_entry_point
def _link_children(
    leaf_start: np.ndarray, flags: np.ndarray, stack: np.ndarray, children: np.ndarray
) -> bool:
    """Fill `children` with preorder indices. Return False unless each tree's flags form a tree."""
    for tree in range(len(leaf_start) - 1):
        first_split = leaf_start[tree] - tree
        n_splits = leaf_start[tree + 1] - leaf_start[tree] - 1
        next_split, next_leaf, stack_size = 1, 0, 0
        split, child_index = first_split, 0
        while n_splits:
            if flags[split] & (RIGHT_IS_LEAF if child_index else LEFT_IS_LEAF):
                children[split, child_index] = ~next_leaf
                next_leaf += 1
                if child_index == 1:
                    if stack_size == 0:
                        break
                    stack_size -= 1
                    split = stack[stack_size]
                child_index = 1
                continue
            if next_split == n_splits:
                return False
            if child_index == 0:
                stack[stack_size] = split
                stack_size += 1
            children[split, child_index] = next_split
            split, child_index = first_split + next_split, 0
            next_split += 1
        if next_split < n_splits:
            return False
    return True
