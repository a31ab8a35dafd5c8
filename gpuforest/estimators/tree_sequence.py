"""An ensemble's `estimators_`: its forest as a sequence of decision trees, and back."""

from collections.abc import Iterable, Sequence
from typing import Any

from gpuforest.estimators.tree import BaseDecisionTree
from gpuforest.model.forest import concatenate_forests
from gpuforest.model.state import FittedState


class TreeSequence(Sequence[BaseDecisionTree]):
    """The trees of one fitted state. They share its arrays and are unaffected by a refit."""

    def __init__(self, state: FittedState, template: BaseDecisionTree) -> None:
        self._state = state
        self._template = template

    def __len__(self) -> int:
        return self._state.forest.n_trees

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        if isinstance(index, range):
            return [self[tree_index] for tree_index in index]
        state = self._state
        forest = state.forest.cached(
            ("tree", index), lambda: state.forest.slice_trees(index, index + 1)
        )
        tree = self._template._copy_unfitted()
        tree._set_state(FittedState(schema=state.schema, forest=forest, classes=state.classes))
        return tree

    def __add__(self, other: Iterable[BaseDecisionTree]) -> list[BaseDecisionTree]:
        return [*self, *other]

    def __radd__(self, other: Iterable[BaseDecisionTree]) -> list[BaseDecisionTree]:
        return [*other, *self]

    # Every access creates a new estimator, so trees are compared by the identity of `forest_`.
    def __contains__(self, tree: object) -> bool:
        return any(member.forest_ is getattr(tree, "forest_", None) for member in self)

    def index(self, tree: Any, *bounds: int) -> int:
        return [member.forest_ for member in self].index(tree.forest_, *bounds)

    def __repr__(self) -> str:
        return f"<{len(self)} x {self._template!r}>"


def concatenate_trees(trees: list[BaseDecisionTree], current: FittedState) -> FittedState:
    """Return the state of an ensemble whose `estimators_` is set to `trees`."""
    if current.forest.is_isolation_forest:
        raise ValueError(
            "estimators_ of an isolation forest is read-only, because offset_ depends on its "
            "trees. Use warm_start to add trees."
        )
    if not trees or not all(isinstance(tree, BaseDecisionTree) for tree in trees):
        raise ValueError("estimators_ must be one or more fitted gpuforest trees.")
    states = [tree._get_state() for tree in trees]
    for index, state in enumerate(states):
        _check_compatible(index, state, current)
    forest = concatenate_forests([state.forest.to_host() for state in states])
    return FittedState(schema=current.schema, forest=forest, classes=current.classes)


def _check_compatible(index: int, tree: FittedState, ensemble: FittedState) -> None:
    actual = _get_properties(tree)
    for name, expected in _get_properties(ensemble).items():
        if actual[name] != expected:
            raise ValueError(
                f"estimators_[{index}] has {name}={actual[name]!r}; expected {expected!r}."
            )
    if (
        tree.schema is not ensemble.schema
        and tree.schema.to_record() != ensemble.schema.to_record()
    ):
        raise ValueError(
            f"estimators_[{index}] was fitted on other columns or categories than the ensemble."
        )


def _get_properties(state: FittedState) -> dict[str, Any]:
    """Return the properties that all trees of a forest must share."""
    forest = state.forest
    return {
        "criterion": "isolation" if forest.is_isolation_forest else forest.criterion,
        "n_outputs_": state.output_count,
        "classes_": [labels.tolist() for labels in state.classes],
        "uses_monotonic_cst": forest.split_value is not None,
    }
