"""The program that `_runtime/compile_worker.py` starts during a first fit on the CPU.

It compiles the traversal, while the parent process compiles the growth of the trees.
"""

import gc

import numpy as np

from gpuforest._runtime import compile_worker
from gpuforest.backends import select_backend
from gpuforest.data.dataset import Dataset
from gpuforest.model.forest import Forest, allocate_leaf_arrays, allocate_split_arrays


def predict_with_one_leaf() -> None:
    """Traverse a minimal forest. Most forests and rows of either dtype use the same variant."""
    leaves = {name: np.zeros_like(array) for name, array in allocate_leaf_arrays(1).items()}
    forest = Forest(
        n_features=1,
        criterion="squared_error",
        n_classes=(),
        leaf_start=np.arange(2),
        values=np.zeros((1, 1)),
        **allocate_split_arrays(0),
        **leaves,
    )
    select_backend("cpu", 1).predict(forest, Dataset(np.zeros((2, 1), np.float32)))


if __name__ == "__main__":
    gc.disable()  # the process is short-lived
    compile_worker.reports_misses = True
    predict_with_one_leaf()
