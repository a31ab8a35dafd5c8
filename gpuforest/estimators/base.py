"""`BaseTreeEstimator`: the fit and the prediction context that all estimators share."""

from __future__ import annotations

import os
import traceback
from abc import ABCMeta, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, BinaryIO, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from gpuforest import data
from gpuforest._runtime.arrays import Array, is_on_device
from gpuforest._runtime.cuda_context import use_device
from gpuforest._runtime.threads import resolve_thread_count
from gpuforest.backends import Backend
from gpuforest.backends.config import TrainingConfig
from gpuforest.backends.device_selection import (
    DeviceSelector,
    convert_output,
    is_small_fit,
    is_small_traversal,
    move_to_backend,
    register_for_fork,
    select_training_backend,
)
from gpuforest.data.columns import ColumnStacker, to_same_device
from gpuforest.data.dataset import Dataset
from gpuforest.estimators.parameters import check_parameters, with_parameters
from gpuforest.model.forest import Forest
from gpuforest.model.sampling import SamplingSpec
from gpuforest.model.state import FittedState
from gpuforest.training.grow import ProgressCallback, grow_forest, ignore_progress

Grower = Callable[[Backend, Dataset, TrainingConfig, range, ProgressCallback], Forest]
Classes = tuple[np.ndarray, ...]  # the labels of each output; empty unless a classifier


@dataclass(frozen=True, eq=False)
class TrainingData:
    """The validated and encoded arguments of `fit`."""

    dataset: Dataset
    schema: data.Schema
    classes: Classes
    config: TrainingConfig


@with_parameters
class BaseTreeEstimator(BaseEstimator, metaclass=ABCMeta):
    """Base class of all estimators. A subclass maps its parameters to a `TrainingConfig`.

    An estimator consists of its parameters and one reference to a `FittedState`. Another thread
    may refit it at any time, so a method reads that reference once, through `_get_state` or
    `_prediction_context`, and never reads the public fitted attributes.
    """

    random_state: int | np.random.RandomState | None = None
    n_jobs: int | None = None
    device: str = "auto"
    categorical_features: Any = None

    _parameter_constraints: ClassVar[dict[str, list[Any]]]

    if TYPE_CHECKING:  # `_set_state` copies these from `FittedState.get_attributes`
        n_features_in_: ClassVar[int]
        n_outputs_: ClassVar[int]
        feature_names_in_: ClassVar[np.ndarray]

    @property
    def forest_(self) -> Forest:
        """The trees in the library's internal representation."""
        return self._get_state().forest

    @property
    def device_(self) -> str:
        """The device of the latest call, 'cpu' or 'cuda:N'."""
        selector = self._get_device_selector(self._get_state())
        return selector.last_used or selector.select(self.n_jobs).name

    @property
    def is_categorical_(self) -> np.ndarray | None:
        """The mask of the categorical features, or None if there are none."""
        category_counts = self._get_state().schema.category_counts
        return None if category_counts is None else category_counts > 0

    @property
    def column_types_(self) -> dict[str | int, str]:
        """'numeric', 'categorical', 'datetime' or 'duration', by column name or index."""
        return self._get_state().schema.get_column_types()

    @property
    def categories_(self) -> dict[str | int, list[Any]]:
        """The fitted categories of each categorical feature, by column name or index."""
        return self._get_state().schema.get_categories()

    def set_params(self, **params: Any) -> Self:
        """Set parameters by name. A new `device` frees a fitted model's memory on the old one.

        Parameters
        ----------
        **params : dict
            Parameter names and their values.

        Returns
        -------
        self : object
            The estimator.
        """
        # A fit that completes meanwhile replaces `__dict__`, so the old state cannot overwrite it.
        attributes = self.__dict__
        previous = attributes.copy()
        updated = object.__new__(type(self))
        updated.__dict__ = previous.copy()
        super(BaseTreeEstimator, updated).set_params(**params)
        if "_state" in previous and str(updated.device) != str(previous.get("device")):
            updated.__dict__["_state"] = updated._get_state().drop_device_arrays()
        changes = {
            name: value
            for name, value in vars(updated).items()
            if name not in previous or value is not previous[name]
        }
        attributes.update(changes)  # atomic
        return self

    def save(self, path: str | os.PathLike[str] | BinaryIO) -> None:
        """Write the fitted estimator to a file that `gpuforest.load` reads without running code.

        Parameters
        ----------
        path : str, path-like or binary file object
            The output file. An existing path is replaced atomically. A file object is written at
            its position, and stays open.
        """
        from gpuforest.estimators.persistence import save

        save(self, path)

    def to_sklearn(self) -> Any:
        """Convert the fitted estimator to the scikit-learn estimator of the same name.

        Returns
        -------
        estimator : fitted scikit-learn estimator
            It has the same predictions. A balanced or tuned forest becomes a random forest, which
            for a tuned classifier is inside a `CalibratedClassifierCV`.

        Raises
        ------
        ValueError
            If scikit-learn's trees cannot represent the model, as with a column of dates.
        """
        from gpuforest.estimators.conversion import to_sklearn

        return to_sklearn(self)

    # The fitted state

    def _get_state(self) -> FittedState:
        """Return the current state, or raise NotFittedError."""
        if "_state" not in self.__dict__:
            check_is_fitted(self)  # too slow to call unconditionally
        return self.__dict__["_state"]

    def _set_state(self, state: FittedState) -> None:
        """Replace the state and the public fitted attributes in one atomic assignment."""
        register_for_fork(state)
        fitted = self._get_fitted_attributes(state) | {"_state": state}
        self.__dict__ = self._get_unfitted_attributes() | fitted

    def _get_fitted_attributes(self, state: FittedState) -> dict[str, Any]:
        return state.get_attributes()

    def _get_unfitted_attributes(self) -> dict[str, Any]:
        attributes = self.__dict__.copy()
        attributes.pop("_state", None)
        return {name: value for name, value in attributes.items() if not name.endswith("_")}

    def _copy_unfitted(self) -> Self:
        """Return an unfitted copy that, unlike `clone`, shares the parameter objects."""
        result = object.__new__(type(self))
        result.__dict__ = self._get_unfitted_attributes()
        return result

    def _copy_shallow(self) -> Self:
        """Return a copy that a later refit does not affect. It is faster than `copy.copy`."""
        result = object.__new__(type(self))
        result.__dict__ = self.__dict__.copy()
        return result

    @contextmanager
    def _fit_on_copy(self) -> Iterator[Self]:
        """Yield a copy to fit and then use, which no other thread can refit. Adopt its fit."""
        copy = self._copy_shallow()
        parameters = copy._get_unfitted_attributes()
        yield copy
        changes = {
            name: value
            for name, value in vars(copy).items()
            if name not in parameters or value is not parameters[name]
        }
        self.__dict__ = self._get_unfitted_attributes() | changes

    # Fitting

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, grow: Grower | None = None, groups: Any = None
    ) -> Self:
        """Compute a new state and then set it, so that a failed fit changes nothing.

        If `grow` is given, it produces the trees, and the other steps run on this machine's CPU.
        """
        estimator = self._copy_unfitted()  # another thread may call `set_params`
        check_parameters(estimator)
        is_warm_start = getattr(estimator, "warm_start", False)
        previous = self.__dict__.get("_state") if is_warm_start else None
        selector = DeviceSelector("cpu" if grow else estimator.device)
        is_small = is_small_fit(X, getattr(estimator, "n_estimators", 1))
        with selector.select(estimator.n_jobs, X, is_small) as selected:
            criterion = getattr(estimator, "criterion", None)
            backend = select_training_backend(selected, estimator.device, criterion)
            try:
                state = estimator._compute_state(
                    backend, X, y, sample_weight, groups, previous, grow or estimator._grow_trees
                )
                if grow is None:
                    fitted_selector = estimator._get_device_selector(state)
                    fitted_selector.has_fallen_back = selector.has_fallen_back
                    fitted_selector.last_used = backend.name
                backend.synchronize()  # later calls may use another stream
                self._set_state(state)
            except (MemoryError, KeyboardInterrupt) as error:
                # A notebook retains the last traceback, whose frames reference scratch memory.
                traceback.clear_frames(error.__traceback__)
                raise
            finally:
                selected.release_scratch()
        return self

    def _compute_state(
        self,
        backend: Backend,
        X: Any,
        y: Any,
        sample_weight: Any,
        groups: Any,
        previous: FittedState | None,
        grow: Grower,
    ) -> FittedState:
        """Run the steps of a fit. `previous` is the state that a warm start extends."""
        reads_all_rows = self._reads_all_rows()
        if self._accepts_device_targets():
            y, sample_weight = backend.wrap_targets(y), backend.wrap_targets(sample_weight)
        training = self._read_training_data(
            X,
            y,
            sample_weight,
            groups=groups,
            schema=previous.schema if previous else None,
            classes=previous.classes if previous else (),
            previous_sampling=previous.sampling if previous else None,
            stack=backend.make_column_stacker() if reads_all_rows else None,
        )
        training = replace(training, dataset=move_to_backend(training.dataset, backend))
        if reads_all_rows:  # one upload serves both the growth and `_finalize_fit`
            training = self._upload_training_data(backend, training)

        def compute_state() -> FittedState:
            state = self._grow_state(backend, training, previous, grow)
            return self._finalize_fit(backend, state, training)

        if is_on_device(training.dataset.values) and not training.dataset.from_device:
            with suppress(MemoryError):  # the fit may succeed without the device copy of X
                return compute_state()
            training = replace(training, dataset=training.dataset.to_host())
        return compute_state()

    def _accepts_device_targets(self) -> bool:
        """Return whether the targets and weights may stay on the backend's GPU."""
        return True

    def _upload_training_data(self, backend: Backend, training: TrainingData) -> TrainingData:
        """Upload the arrays that both the growth and `_finalize_fit` read on the GPU."""
        return replace(training, dataset=backend.upload_dataset(training.dataset))

    def _reads_all_rows(self) -> bool:
        """Return whether the backend reads all of X during `fit`, and not only subsamples."""
        return True

    def _read_training_data(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        *,
        groups: Any = None,
        schema: data.Schema | None = None,
        classes: Classes = (),
        previous_sampling: SamplingSpec | None = None,
        stack: ColumnStacker | None = None,
    ) -> TrainingData:
        """Validate and encode the data. `schema` and `classes` are learned unless given."""
        if schema is None:
            columns = self.categorical_features
            columns = None if isinstance(columns, str) else columns  # "from_dtype"
            dataset, schema = data.read_training(X, columns, sample_weight, stack)
        else:
            dataset = _mask_unknown_categories(schema.read(X, type(self).__name__, stack))
        weights = data.read_weights(sample_weight, dataset.n_rows)
        seed = self._resolve_seed(previous_sampling)
        groups = data.read_groups(groups, dataset.n_rows)
        all_rows = SamplingSpec("all", seed, dataset.n_rows, weights=weights, groups=groups)
        config, classes = self._build_training_config(dataset, y, all_rows, classes)
        return TrainingData(dataset, schema, classes, config)

    def _resolve_seed(self, previous_sampling: SamplingSpec | None = None) -> int:
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        if previous_sampling is not None:
            return previous_sampling.seed
        return int(check_random_state(self.random_state).randint(2**63 - 1, dtype=np.int64))

    @abstractmethod
    def _build_training_config(
        self, dataset: Dataset, y: Any, all_rows: SamplingSpec, known_classes: Classes
    ) -> tuple[TrainingConfig, Classes]:
        """Resolve the parameters and encode y. `all_rows` has the seed, weights and groups."""

    def _grow_state(
        self, backend: Backend, training: TrainingData, previous: FittedState | None, grow: Grower
    ) -> FittedState:
        """Grow the trees. `BaseEnsemble` overrides this for several trees and warm starts."""
        forest = grow(backend, training.dataset, training.config, range(1), ignore_progress)
        return self._build_state(forest, training.schema, training.classes, training.config)

    @staticmethod
    def _grow_trees(
        backend: Backend,
        dataset: Dataset,
        config: TrainingConfig,
        trees: range,
        progress: ProgressCallback,
    ) -> Forest:
        """Grow the trees with the indices `trees`. It is static so that workers can call it."""
        return grow_forest(backend, dataset, config, trees, progress)

    def _build_state(
        self, forest: Forest, schema: data.Schema, classes: Classes, config: TrainingConfig
    ) -> FittedState:
        return FittedState(schema=schema, forest=forest, sampling=config.sampling, classes=classes)

    def _finalize_fit(
        self, backend: Backend, state: FittedState, training: TrainingData
    ) -> FittedState:
        """Add the results that depend on both the trees and the training data."""
        return state

    @contextmanager
    def _report_progress(self, total: int, unit: str = "tree") -> Iterator[ProgressCallback]:
        if not getattr(self, "verbose", 0):
            yield ignore_progress
            return
        from tqdm.auto import tqdm

        with tqdm(total=total, desc=type(self).__name__, unit=unit) as bar:
            yield bar.update

    # Prediction

    @contextmanager
    def _prediction_context(
        self, X: Any, *, is_traversal_only: bool = True, reads_leaf_values: bool = True
    ) -> Iterator[tuple[Backend, FittedState, Dataset]]:
        """Yield the activated backend, the state and the encoded X for one call.

        If the call `is_traversal_only`, X may be rounded in a way that changes no leaf, and under
        `device="auto"` a small call runs on the CPU. The state reflects the `voting` parameter if
        the call `reads_leaf_values`.
        """
        state = self._get_state()
        selector = self._get_device_selector(state)
        is_small = is_traversal_only and is_small_traversal(X, state.forest)
        if reads_leaf_values:
            state = self._apply_voting(state)
        with selector.select(self.n_jobs, X, is_small) as backend:
            stack = backend.make_column_stacker(state.forest) if is_traversal_only else None
            if not is_traversal_only and state.sampling is not None:
                state = replace(state, sampling=state.sampling.make_accessible(backend))
            yield backend, state, self._read_dataset(backend, state, X, stack)

    def _read_dataset(
        self, backend: Backend, state: FittedState, X: Any, stack: ColumnStacker | None = None
    ) -> Dataset:
        return move_to_backend(state.schema.read(X, type(self).__name__, stack), backend)

    def _apply_voting(self, state: FittedState) -> FittedState:
        """Return the state whose leaf values are averaged in predictions."""
        return state

    def _get_device_selector(self, state: FittedState) -> DeviceSelector:
        device = self.device
        return state.forest.cached(("device selector", device), lambda: DeviceSelector(device))

    def _compute_node_ids(self, X: Any) -> Array:
        with self._prediction_context(X, reads_leaf_values=False) as (backend, state, dataset):
            return convert_output(backend.apply(state.forest, dataset, node_ids=True), dataset)

    def _compute_decision_path(self, X: Any) -> tuple[Any, Array]:
        from gpuforest.backends.sparse_output import build_indicators

        with self._prediction_context(X, reads_leaf_values=False) as (backend, state, dataset):
            forest, stage = state.forest, backend.decision_path_stage
            columns, row_start = stage.compute_decision_path(backend, forest, dataset)
            node_start = forest.leaf_start + forest.split_start
            paths = build_indicators(columns, row_start, int(node_start[-1]), dataset)
            return paths, convert_output(node_start, dataset)

    def _compute_importances(self) -> np.ndarray:
        from gpuforest.inspection.importances import compute_feature_importances

        forest, n_threads = self.forest_, resolve_thread_count(self.n_jobs)
        importances = forest.cached(
            "importances", lambda: compute_feature_importances(forest, n_threads)
        )
        return importances.copy()

    def __sklearn_is_fitted__(self) -> bool:
        return "_state" in self.__dict__

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags


def _mask_unknown_categories(dataset: Dataset) -> Dataset:
    """Replace the categories that are not in the schema, which have negative codes, with NaN."""
    if dataset.category_counts is None:
        return dataset
    values = dataset.values
    with use_device(values.device.id) if is_on_device(values) else nullcontext():
        values = values.copy(order="K")
        values[(values < 0) & to_same_device(values, dataset.category_counts > 0)] = np.nan
    return replace(dataset, values=values)
