"""Feature name validation. Messages contain the phrases that scikit-learn's checks match."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpuforest._runtime.arrays import to_host
from gpuforest._runtime.warning import warn_caller
from gpuforest.data.scalars import InputTypeError, normalize_scalar

_MAX_LISTED_NAMES = 5


def format_column(names: list[Any] | None, column: int) -> str:
    return repr(column if names is None else names[column])


@contextmanager
def name_column_in_errors(names: list[Any] | None, index: int) -> Iterator[None]:
    """Add the column's name or index to the message of a conversion error."""
    try:
        yield
    except (ValueError, OverflowError) as error:
        error_type = InputTypeError if isinstance(error, InputTypeError) else ValueError
        raise error_type(
            f"Cannot read column {format_column(names, index)} of X. {error}"
        ) from None


def get_feature_names(names: list[Any] | None) -> list[str] | None:
    """Return `names` if they are all strings, or None if none is. Raise for a mixture."""
    texts = [str(name) for name in names or () if isinstance(name, str)]
    if texts and len(texts) != len(names or ()):
        raise InputTypeError(
            "Feature names are only supported if all input features have string names. "
            "Convert them with X.columns = X.columns.astype(str)."
        )
    return texts or None


def get_non_string_labels(names: list[Any] | None) -> list[Any] | None:
    """Return labels that are not feature names: integers unchanged, other types as strings."""
    if not names or isinstance(names[0], str):
        return None
    return names if all(type(name) is int for name in names) else list(map(_format_label, names))


def check_delimiter(names: list[str] | None) -> None:
    """Raise if the only column's name is an unsplit CSV header. It would be read as IDs."""
    for delimiter in ";\t":
        if names and len(names) == 1 and names[0].count(delimiter) > 1:
            raise ValueError(
                f"X has one column, named {names[0]!r:.80}. If it comes from a CSV file, read the "
                f"file with the separator {delimiter!r}. Otherwise rename the column."
            )


def _format_label(name: Any) -> str:
    return str(tuple(map(normalize_scalar, name)) if isinstance(name, tuple) else name)


def check_labels(
    fitted_names: list[str] | None,
    fitted_labels: list[Any] | None,
    input_labels: list[Any] | None,
    estimator_name: str,
) -> None:
    """Raise if the labels differ from the fitted ones; warn if only one set is feature names."""
    names = get_feature_names(input_labels)
    expected, actual = fitted_names or fitted_labels, names or get_non_string_labels(input_labels)
    if expected and actual and expected != actual:
        # When compared with feature names, the default labels 0, 1, ... count as no labels.
        other = actual if fitted_names else expected if names else None
        if other != list(range(len(other or ()))):
            _check_names(list(map(str, expected)), list(map(str, actual)), estimator_name)
    _check_names(fitted_names, names, estimator_name)


def _check_names(
    fitted: list[str] | None, input_labels: list[str] | None, estimator_name: str
) -> None:
    if fitted == input_labels:
        return
    if fitted is None or input_labels is None:
        message = (
            f"X has feature names, but {estimator_name} was fitted without feature names"
            if fitted is None
            else f"X does not have valid feature names, but {estimator_name} was fitted with "
            "feature names"
        )
        warn_caller(message, UserWarning)
        return
    extra, absent = sorted(set(input_labels) - set(fitted)), sorted(set(fitted) - set(input_labels))
    details = _format_list("Feature names unseen at fit time:", extra)
    details += _format_list("Feature names seen at fit time, yet now missing:", absent)
    if not details:
        moved = [name for name, other in zip(input_labels, fitted, strict=False) if name != other]
        heading = "Feature names must be in the same order as they were in fit.\nOut of order:"
        details = _format_list(
            heading, moved or input_labels[len(fitted) :] or fitted[len(input_labels) :]
        )
    raise ValueError(
        f"The feature names should match those that were passed during fit.\n{details}"
    )


def _format_list(heading: str, names: list[str]) -> str:
    shown = names[:_MAX_LISTED_NAMES] + ["..."] * (len(names) > _MAX_LISTED_NAMES)
    return "".join([f"{heading}\n", *(f"- {name}\n" for name in shown)]) if names else ""


def group_indices_by_name(names: Iterable[str] | None) -> dict[str, list[int]]:
    """Return the columns that have each name. A pandas frame may repeat a name."""
    indices_by_name: dict[str, list[int]] = {}
    for index, name in enumerate(() if names is None else names):
        indices_by_name.setdefault(name, []).append(index)
    return indices_by_name


def resolve_categorical_columns(
    selection: Any, names: list[str] | None, n_columns: int
) -> set[int]:
    """Return the columns that `categorical_features` selects, by indices, names or a mask."""
    if selection is None:
        return set()
    return set(select_columns("categorical_features", selection, names, n_columns))


def resolve_features(selection: Any, names: np.ndarray | None, n_columns: int) -> np.ndarray:
    """Return the distinct columns that a `features` argument selects, in its order."""
    if selection is None:
        return np.arange(n_columns)
    name_list = None if names is None else names.tolist()
    columns = select_columns("features", selection, name_list, n_columns)
    if not columns or len(set(columns)) < len(columns):
        raise ValueError(
            f"features must select at least one column, and each only once; got {selection!r}."
        )
    return np.array(columns)


def select_columns(
    parameter: str, selection: Any, names: list[str] | None, n_columns: int
) -> list[int]:
    if isinstance(selection, str) or not isinstance(selection, Iterable):
        raise ValueError(
            f"{parameter} must be a list of indices, names or booleans, got {selection!r}."
        )
    selection = list(to_host(selection))
    if selection and all(isinstance(item, bool | np.bool_) for item in selection):
        if len(selection) != n_columns:
            raise ValueError(
                f"{parameter} is a mask of length {len(selection)}; expected {n_columns}."
            )
        return np.flatnonzero(selection).tolist()
    indices_by_name = group_indices_by_name(names)
    columns = []
    for item in selection:
        is_index = isinstance(item, int | np.integer) and not isinstance(item, bool)
        if is_index and -n_columns <= item < n_columns:
            columns.append(int(item) % n_columns)
        elif isinstance(item, str) and item in indices_by_name:
            columns.extend(indices_by_name[item])
        else:
            raise ValueError(f"{parameter} contains {item!r}, which is not a column of X.")
    return columns
