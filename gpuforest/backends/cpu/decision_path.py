"""Decision paths on the CPU."""

import numpy as np

from gpuforest.backends.base import Backend
from gpuforest.data.dataset import Dataset
from gpuforest.model import decision_path
from gpuforest.model.forest import Forest


def compute_decision_path(
    backend: Backend, forest: Forest, dataset: Dataset
) -> tuple[np.ndarray, np.ndarray]:
    return decision_path.list_path_nodes(forest.to_host(), backend.apply(forest, dataset))
