"""Selecting the compiled variant of the split search, so that a fit compiles only its own paths."""

from typing import ClassVar

from gpuforest._runtime.jit import specialize
from gpuforest.backends.params import GrowerParams
from gpuforest.model.criteria import GINI, NO_TARGET, SQUARED_ERROR


class SearchParams(GrowerParams):
    """`GrowerParams` with compile-time constants, which `jit.specialize` describes."""

    __slots__ = ()
    has_options: ClassVar[bool]  # True in the variant that has every path
    uses_histograms: ClassVar[bool]  # False if no node reaches the search of histogram.py


def select_search_variant(params: GrowerParams, is_sparse: bool) -> SearchParams:
    """Return `params` for a default criterion's own variant, or for the one that has every path."""
    criterion, search_params = params.criterion, SearchParams(*params)
    has_options = params.n_outputs > 1 or params.monotonic or params.min_decrease > 0
    has_options |= params.features_per_tree < params.n_features
    if criterion == NO_TARGET:
        has_options |= params.min_rows_leaf > 1 or params.min_weight_fraction > 0
    if is_sparse or has_options or criterion not in (GINI, SQUARED_ERROR, NO_TARGET):
        return specialize(search_params, has_options=True, uses_histograms=True)
    # A random threshold on a feature with missing values needs a histogram too.
    has_only_pairs = params.value_count <= 2 and not params.random_thresholds
    return specialize(
        search_params,
        criterion=criterion,
        random_thresholds=params.random_thresholds,
        n_outputs=params.n_outputs,
        monotonic=False,
        min_decrease=0,
        has_options=False,
        uses_histograms=criterion != NO_TARGET and not has_only_pairs,
    )
