"""Dask collections as lists of row blocks, and the workers' operations on such blocks."""

from collections.abc import Sequence
from typing import Any

import dask.array
import numpy as np
from dask import is_dask_collection
from dask.array.core import concatenate_lookup

Rows = tuple[Any, Any, Any]  # X, y and the weights; the last two may be None


def get_row_blocks(collection: Any) -> list[Any]:
    """Return one delayed block per partition, each with all columns."""
    if not isinstance(collection, dask.array.Array):
        return collection.to_delayed()
    rechunked = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
    return rechunked.to_delayed().ravel().tolist()


def align_blocks(column: Any, lengths: Sequence[int], name: str) -> list[Any]:
    """Return targets or weights as delayed blocks whose row counts are X's `lengths`."""
    if column is None:
        return [None] * len(lengths)
    if not is_dask_collection(column):
        column = dask.array.from_array(np.asarray(column), chunks=-1)
    if isinstance(column, dask.array.Array) and not np.isnan(column.shape[0]):
        if column.shape[0] != sum(lengths):
            raise ValueError(f"X has {sum(lengths)} rows, but {name} has {column.shape[0]}.")
        column = column.rechunk({0: tuple(lengths)})
    blocks = get_row_blocks(column)
    if len(blocks) != len(lengths):
        raise ValueError(f"X has {len(lengths)} partitions, but {name} has {len(blocks)}.")
    return blocks


def take_rows(block: Any, rows: np.ndarray | slice) -> Any:
    return None if block is None else getattr(block, "iloc", block)[rows]


def concatenate_chunks(chunks: Sequence[Rows]) -> Rows:
    X, y, weights = (_concatenate_blocks(blocks) for blocks in zip(*chunks, strict=True))
    return X, y, weights


def _concatenate_blocks(blocks: Sequence[Any]) -> Any:
    if blocks[0] is None:
        return None
    if hasattr(blocks[0], "iloc"):
        from dask.dataframe.dispatch import concat  # unlike pandas.concat, unions categories

        return concat(list(blocks), ignore_index=True)
    return concatenate_lookup.dispatch(type(blocks[0]))(list(blocks), axis=0)
