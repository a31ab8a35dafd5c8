"""Benchmark datasets: synthetic, or read from CSV files."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.datasets import make_classification, make_friedman1
from sklearn.model_selection import train_test_split

TASKS = ("classification", "regression", "anomaly")
BLOCK_ROWS = 1_000_000  # a larger device test set tiles a block of this many rows


@dataclass(frozen=True)
class BenchmarkData:
    task: str
    X: Any
    y: np.ndarray
    X_test: Any
    y_test: np.ndarray
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None

    def head(self, n_rows: int) -> "BenchmarkData":
        field_names = ("X", "y", "X_test", "y_test", "weights", "groups")
        arrays = {name: array for name in field_names if (array := getattr(self, name)) is not None}
        return replace(self, **{name: array[:n_rows] for name, array in arrays.items()})

    @property
    def has_text(self) -> bool:
        return isinstance(self.X, pd.DataFrame) and len(find_text_columns(self.X)) > 0


def find_text_columns(frame: pd.DataFrame) -> list[str]:
    return frame.select_dtypes(exclude=["number", "bool"]).columns.tolist()


def _insert_missing_values(X: np.ndarray) -> np.ndarray:
    return np.where(np.random.default_rng(len(X)).random(X.shape) < 0.1, np.nan, X)


def _to_pandas(X: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(X).add_prefix("x")


def _to_pandas_with_categories(X: np.ndarray) -> pd.DataFrame:
    frame = _to_pandas(X)
    for name in frame.columns[::4]:  # about 15 categories, named in scrambled order
        frame[name] = "c" + (frame[name].round().astype(int) * 37 % 101).astype(str)
    return frame


def _to_polars(X: np.ndarray) -> Any:
    import polars

    return polars.DataFrame(X, orient="row")


def _to_device(X: np.ndarray) -> Any:
    import cupy

    return cupy.asarray(X)


INPUT_FORMATS = {
    "float32": lambda X: X.astype(np.float32),
    "float64": lambda X: X,
    "fortran32": lambda X: X.astype(np.float32, order="F"),
    "fortran64": np.asfortranarray,
    "integers": lambda X: (X * 10).astype(np.int64),
    "missing": lambda X: _insert_missing_values(X).astype(np.float32),
    "pandas": _to_pandas,
    "polars": _to_polars,
    "categories": _to_pandas_with_categories,
    "device": lambda X: _to_device(X.astype(np.float32)),
}


@dataclass(frozen=True)
class SyntheticSource:
    task: str = "classification"
    rows: int = 20_000
    columns: int = 28
    classes: int = 2
    input_format: str = "float32"  # a key of INPUT_FORMATS, or "sparse"
    test_rows: int = 20_000
    weighted: bool = False
    device_targets: bool = False  # the training targets and weights are on the GPU
    tied_targets: bool = False  # regression targets are rounded to about six values
    rare_fraction: float | None = None  # of the second of two classes
    rows_per_group: int | None = None

    def load(self, seed: int, scale: float = 1.0) -> BenchmarkData:
        rows, test_rows = (max(100, int(n_rows * scale)) for n_rows in (self.rows, self.test_rows))
        n_repeats = max(1, test_rows // BLOCK_ROWS) if self.input_format == "device" else 1
        rng = np.random.default_rng(seed)
        X, y = self._generate(rows + test_rows // n_repeats, seed, rng)
        y = np.round(y / 5) if self.tied_targets else y
        convert = INPUT_FORMATS[self.input_format] if self.input_format != "sparse" else lambda X: X
        X_test = convert(X[rows:])
        if n_repeats > 1:
            import cupy

            X_test = cupy.concatenate([X_test] * n_repeats)
        weights = rng.lognormal(size=rows) if self.weighted else None
        groups = np.arange(rows) // self.rows_per_group if self.rows_per_group else None
        X_train, y_train = convert(X[:rows]), y[:rows]
        if self.device_targets:
            y_train = _to_device(y_train)
            weights = None if weights is None else _to_device(weights)
        return BenchmarkData(self.task, X_train, y_train, X_test, y[rows:], weights, groups)

    def _generate(self, n_rows: int, seed: int, rng: np.random.Generator) -> tuple[Any, np.ndarray]:
        if self.input_format == "sparse":
            X = scipy.sparse.random(n_rows, self.columns, 0.001, "csr", np.float32, rng)
            signal = X @ rng.normal(size=self.columns) ** 3
            return X, (signal > np.median(signal)).astype(int)
        if self.task == "regression":
            return make_friedman1(n_rows, self.columns, noise=1.0, random_state=seed)
        if self.task == "anomaly":
            y = rng.random(n_rows) < 0.01
            return rng.normal(size=(n_rows, self.columns)) * np.where(y, 1.5, 1)[:, None], y
        n_informative = min(14, self.columns)
        return make_classification(
            n_rows,
            self.columns,
            n_informative=n_informative,
            n_redundant=min(4, self.columns - n_informative),
            n_classes=self.classes,
            n_clusters_per_class=4,
            weights=[1 - self.rare_fraction] if self.rare_fraction else None,
            flip_y=self.rare_fraction or 0.3,
            random_state=seed,
        )


@dataclass(frozen=True)
class CsvSource:
    """A CSV file with a header and a `target` column."""

    path: Path
    keep_strings: bool = False

    @property
    def name(self) -> str:
        return f"{self.task}-{self.path.name.split('.')[0]}"

    @property
    def task(self) -> str:
        if self.path.parent.name in TASKS:
            return self.path.parent.name
        target = pd.read_csv(self.path, usecols=["target"])["target"]
        is_numeric = target.dtype.kind in "fiu"
        is_continuous = is_numeric and (target.nunique() > 30 or (target % 1).any())
        return "regression" if is_continuous else "classification"

    def load(self, seed: int, scale: float = 1.0) -> BenchmarkData:
        X = pd.read_csv(self.path)
        X = X.sample(min(len(X), max(100, int(len(X) * scale))), random_state=seed)
        task, target = self.task, X.pop("target")
        y = target.to_numpy(float) if task == "regression" else pd.factorize(target, sort=True)[0]
        if not (self.keep_strings and find_text_columns(X)):
            for name in find_text_columns(X):
                X[name] = X[name].astype("category").cat.codes.replace(-1, np.nan)
            X = np.ascontiguousarray(X.to_numpy(np.float64))
        if task == "anomaly":  # by convention, scored on the training rows
            return BenchmarkData(task, X, y, X, y)
        X, X_test, y, y_test = train_test_split(X, y, random_state=seed)
        return BenchmarkData(task, X, y, X_test, y_test)


def find_csv_files(directory: Path, keep_strings: bool) -> list[CsvSource]:
    paths = sorted(directory.rglob("*.csv*"))
    return [
        CsvSource(path, keep_strings) for path in paths if "target" in pd.read_csv(path, nrows=0)
    ]
