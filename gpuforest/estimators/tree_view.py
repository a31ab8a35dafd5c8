"""`FittedTreeView`: an estimator's `tree_`, which also routes samples."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuforest.backends import select_backend
from gpuforest.backends.sparse_output import build_indicators
from gpuforest.data import Schema
from gpuforest.data.dataset import Dataset
from gpuforest.data.frames import open_source
from gpuforest.model.tree_view import TreeView


@dataclass(frozen=True, eq=False, repr=False)
class FittedTreeView(TreeView):
    """A `TreeView` with scikit-learn's methods of X. They run on the CPU and return host arrays.

    X has the columns of the fit. As in scikit-learn, an array needs no feature names.
    """

    schema: Schema

    def __reduce__(self) -> tuple[Any, ...]:
        return FittedTreeView, (self.forest, self.schema)

    def apply(self, X: Any) -> np.ndarray:
        """Return the node index of each sample's leaf, of shape (n_samples,)."""
        leaves = select_backend("cpu").apply(self.forest, self._read_on_host(X), node_ids=True)
        return leaves[:, 0].astype(np.intp)

    def predict(self, X: Any) -> np.ndarray:
        """Return the `value` of each sample's leaf, without the output axis for one output."""
        values = self.value[self.apply(X)]
        return values[:, 0] if self.n_outputs == 1 else values

    def decision_path(self, X: Any) -> Any:
        """Return a CSR matrix of shape (n_samples, node_count), with a 1 at each node on a path."""
        backend, dataset = select_backend("cpu"), self._read_on_host(X)
        paths = backend.decision_path_stage.compute_decision_path(backend, self.forest, dataset)
        return build_indicators(*paths, self.node_count, dataset)

    def _read_on_host(self, X: Any) -> Dataset:
        schema = self.schema
        if open_source(X).names is None:
            schema = replace(schema, names=None, non_string_labels=None)
        return replace(schema.read(X).to_host(), from_device=False)
