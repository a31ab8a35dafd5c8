"""Workload definitions. Each workload produces one result row per call."""

from dataclasses import dataclass, field, replace
from typing import Any

from bench.data import INPUT_FORMATS, CsvSource, SyntheticSource

FOREST, EXTRA, TREE = "RandomForest", "ExtraTrees", "DecisionTree"
TUNED = "TunedForest"  # with its own tree count, against the other libraries' default forests
BALANCED = "BalancedRandomForestClassifier"
ISOLATION, EMBEDDING = "IsolationForest", "RandomTreesEmbedding"
FIT = ("fit",)
MAIN_CALLS = ("fit", "predict", "one_row")
DEPTH_16 = {"max_depth": 16}
QUICK_TREES = 20


@dataclass(frozen=True)
class Workload:
    name: str
    data: SyntheticSource | CsvSource
    algorithm: str = FOREST
    calls: tuple[str, ...] = MAIN_CALLS
    params: dict[str, Any] = field(default_factory=dict)

    def get_estimator_name(self, task: str) -> str:
        suffix = "Regressor" if task == "regression" else "Classifier"
        return self.algorithm + suffix * (self.algorithm in (FOREST, EXTRA, TREE, TUNED))

    def get_params(self, n_trees: int) -> dict[str, Any]:
        return (
            self.params
            if self.algorithm in (TREE, TUNED)
            else {"n_estimators": n_trees} | self.params
        )


SMALL = SyntheticSource()
SMALL_REGRESSION = SyntheticSource("regression", columns=20)
LARGE = SyntheticSource(rows=200_000, test_rows=200_000)
LARGE_REGRESSION = SyntheticSource("regression", 100_000, 20, test_rows=100_000)
OUTLIERS = SyntheticSource("anomaly", 100_000, 20, test_rows=1_000_000)
HUNDRED_TREES = {"n_estimators": 100}
INSPECTION = ("apply", "decision_path", "importances", "shap_values", "save", "load")
SHAP_CALLS = ("shap_values", "shap_interactions", "shap_background", "explain")
FOREST_INSPECTION = ("proximity", "nearest", "permutation_importance", "oob_permutation_importance")

QUICK = [
    Workload("forest-200k", LARGE, FOREST, (*MAIN_CALLS, "predict_proba", "save")),
    Workload("extra-200k", LARGE, EXTRA),
    Workload("tree-200k", LARGE, TREE),
    Workload("forest-7-classes", SyntheticSource(rows=100_000, columns=54, classes=7)),
    Workload("forest-regression", LARGE_REGRESSION),
    Workload("extra-regression", LARGE_REGRESSION, EXTRA),
    Workload("tree-regression", LARGE_REGRESSION, TREE),
    Workload(
        "isolation",
        OUTLIERS,
        ISOLATION,
        ("fit", "score_samples", "one_row"),
        HUNDRED_TREES,
    ),
    Workload(
        "isolation-calls",
        SyntheticSource("anomaly"),
        ISOLATION,
        ("predict", "decision_function", "anomaly_score", "path_length", "shap_values", "save"),
        HUNDRED_TREES,
    ),
    Workload(
        "embedding",
        SyntheticSource(rows=100_000),
        EMBEDDING,
        ("fit", "fit_transform", "transform"),
        HUNDRED_TREES,
    ),
    Workload(
        "calls",
        SMALL,
        FOREST,
        (
            "predict_log_proba",
            "score",
            "to_sklearn",
            "from_sklearn",
            *INSPECTION,
            *FOREST_INSPECTION,
        ),
    ),
    Workload("export", SMALL, FOREST, ("to_onnx", "to_treelite", "encode_features")),
    Workload("calls-regression", SMALL_REGRESSION, FOREST, ("predict_quantiles", *INSPECTION)),
    # Small forests, since shap takes minutes for the interactions of the others.
    *(
        Workload(name, replace(data, rows=5_000), FOREST, SHAP_CALLS, {"n_estimators": 4})
        for name, data in {"shap": SMALL, "shap-regression": SMALL_REGRESSION}.items()
    ),
    *(
        Workload(name, data, FOREST, ("dependence", "dependence_pair"), {"n_estimators": 20})
        for name, data in {"dependence": SMALL, "dependence-regression": SMALL_REGRESSION}.items()
    ),
    Workload("calls-tree", SMALL, TREE, ("pruning_path", *INSPECTION)),
    Workload("script", SMALL, FOREST, ("accel",)),
    Workload("search", SyntheticSource(rows=2_000), FOREST, ("grid_search",)),
    Workload("start", SyntheticSource(rows=1_000), FOREST, ("first_process", "later_process")),
    *(
        Workload(f"input-{input_format}", SyntheticSource(input_format=input_format))
        for input_format in INPUT_FORMATS
    ),
    Workload(
        "record",
        SyntheticSource(columns=15, input_format="categories"),
        FOREST,
        ("one_record",),
        HUNDRED_TREES,
    ),
    Workload("input-sparse", SyntheticSource(columns=10_000, input_format="sparse")),
    Workload("weights", SyntheticSource(weighted=True), FOREST, FIT),
    Workload("weights-extra", SyntheticSource(weighted=True), EXTRA, FIT),
    *(Workload(f"rows-{n}", SyntheticSource(rows=n, test_rows=n)) for n in (100, 2_000)),
    Workload("columns-3", SyntheticSource(columns=3)),
    Workload("columns-1000", SyntheticSource(rows=5_000, columns=1_000, test_rows=5_000)),
    Workload("columns-10000", SyntheticSource(rows=200, columns=10_000, test_rows=1_000)),
    Workload("classes-100", SyntheticSource(classes=100)),
    *(Workload(f"depth-{n}", SMALL, params={"max_depth": n}) for n in (4, 12)),
    *(
        Workload(f"trees-{n}", SyntheticSource(rows=5_000), params={"n_estimators": n})
        for n in (1, 300)
    ),
    *(
        Workload(name, SMALL, FOREST, FIT, params)
        for name, params in {
            "entropy": {"criterion": "entropy"},
            "out-of-bag": {"oob_score": True},
            "balanced": {"class_weight": "balanced_subsample"},
            "leaf-limit": {"max_leaf_nodes": 100},
            "pruned": {"ccp_alpha": 1e-4},
        }.items()
    ),
    Workload(
        "absolute-error",
        SyntheticSource("regression", 2_000, 20),
        FOREST,
        FIT,
        {"criterion": "absolute_error"},
    ),
    *(
        Workload(
            f"absolute-error-tied-{n}",
            SyntheticSource("regression", n, 5, tied_targets=True),
            TREE,
            FIT,
            {"criterion": "absolute_error"},
        )
        for n in (2_000, 20_000)
    ),
    Workload(
        "isolation-wide", SyntheticSource("anomaly", 1_000, 500), ISOLATION, FIT, HUNDRED_TREES
    ),
]

MILLION = SyntheticSource(rows=1_000_000, test_rows=500_000)
FULL = [
    *QUICK,
    Workload("balanced-forest", replace(LARGE, rare_fraction=0.02), BALANCED, ("fit", "predict")),
    Workload("groups", replace(SMALL, rows_per_group=5), FOREST, FIT, {"oob_score": True}),
    Workload(
        "intervals", SMALL_REGRESSION, FOREST, ("fit", "predict_interval"), {"oob_score": True}
    ),
    Workload("tuned-100k", SyntheticSource(rows=100_000), TUNED, ("fit", "predict_proba")),
    Workload("tuned-regression", LARGE_REGRESSION, TUNED, ("fit", "predict")),
    Workload("forest-1m", MILLION),
    Workload("extra-1m", MILLION, EXTRA),
    *(
        Workload(f"scale-{n}", SyntheticSource(rows=n), FOREST, FIT, DEPTH_16)
        for n in (200_000, 2_000_000)
    ),
    Workload("forest-4m", SyntheticSource(rows=4_000_000), FOREST, FIT, DEPTH_16),
    Workload("sparse-50000", SyntheticSource(rows=100_000, columns=50_000, input_format="sparse")),
    Workload("wide-10000", SyntheticSource(rows=10_000, columns=10_000, test_rows=2_000)),
    Workload("nearest-shallow", SyntheticSource(rows=100_000), EMBEDDING, ("nearest",)),
    Workload(
        "nearest-100k", SyntheticSource(rows=100_000, test_rows=100_000), FOREST, ("nearest",)
    ),
]

MILLION_REGRESSION = SyntheticSource("regression", 1_000_000, 28, test_rows=500_000)
# Ordered by priority, since a GPU run may time out.
H100 = [
    Workload("h100-depth-16", MILLION, FOREST, ("fit", "predict_proba"), DEPTH_16),
    Workload("h100-unlimited", MILLION, FOREST, ("fit", "predict", "importances")),
    Workload("h100-extra", MILLION, EXTRA, FIT, DEPTH_16),
    Workload("h100-shap", MILLION, FOREST, SHAP_CALLS[:3], {"max_depth": 12}),
    *(
        Workload(f"h100-option-{name}", MILLION, FOREST, FIT, DEPTH_16 | params)
        for name, params in {
            "entropy": {"criterion": "entropy"},
            "out-of-bag": {"oob_score": True},
            "balanced": {"class_weight": "balanced"},
            "balanced-subsample": {"class_weight": "balanced_subsample"},
            "leaf-rows": {"min_samples_leaf": 5},
            "leaf-limit": {"max_leaf_nodes": 1000},
            "pruned": {"ccp_alpha": 1e-5},
            "monotonic": {"monotonic_cst": [1] + [0] * 27},
        }.items()
    ),
    Workload("h100-regression", MILLION_REGRESSION, FOREST, ("fit", "predict")),
    Workload("h100-extra-regression", MILLION_REGRESSION, EXTRA, FIT),
    Workload(
        "h100-quantiles",
        replace(MILLION_REGRESSION, test_rows=100_000),
        FOREST,
        ("fit", "predict_quantiles"),
        DEPTH_16 | {"keep_targets": True},
    ),
    Workload(
        "h100-isolation",
        SyntheticSource("anomaly", 1_000_000, 100, input_format="device", test_rows=25_000_000),
        ISOLATION,
        ("fit", "score_samples"),
    ),
    *(
        Workload(
            f"h100-{input_format}",
            replace(MILLION, input_format=input_format),
            FOREST,
            ("fit", "predict"),
            DEPTH_16,
        )
        for input_format in ("categories", "float64", "missing")
    ),
    *(
        Workload(f"h100-classes-{n}", replace(MILLION, classes=n), FOREST, FIT, DEPTH_16)
        for n in (7, 100)
    ),
    *(
        Workload(f"h100-columns-{n}", SyntheticSource(rows=rows, columns=n), FOREST, FIT, DEPTH_16)
        for n, rows in ((220, 1_000_000), (784, 60_000), (2_000, 50_000))
    ),
    Workload("h100-balanced-forest", replace(MILLION, rare_fraction=0.02), BALANCED, FIT),
    Workload("h100-groups", replace(MILLION, rows_per_group=5), FOREST, FIT, DEPTH_16),
    Workload("h100-tuned", MILLION, TUNED, ("fit", "predict_proba")),
    Workload("h100-rows-10000", SyntheticSource(rows=10_000)),
    Workload("h100-search", SyntheticSource(rows=10_000), FOREST, ("grid_search",)),
    Workload(
        "h100-sparse",
        SyntheticSource(rows=20_000, columns=20_000, input_format="sparse"),
        FOREST,
        FIT,
    ),
    Workload(
        "h100-start", SyntheticSource(rows=100_000), FOREST, ("first_process", "later_process")
    ),
    Workload(
        "h100-device-weights",
        replace(MILLION, input_format="device", weighted=True, device_targets=True),
        FOREST,
        FIT,
        DEPTH_16,
    ),
    Workload("h100-10m", SyntheticSource(rows=10_000_000), FOREST, FIT, DEPTH_16),
]


def make_csv_workloads(files: list[CsvSource], calls: tuple[str, ...]) -> list[Workload]:
    workloads = []
    for file in files:
        if file.task == "anomaly":
            anomaly_calls = tuple(call.replace("predict", "score_samples") for call in calls)
            workloads.append(Workload(file.name, file, ISOLATION, anomaly_calls, HUNDRED_TREES))
        else:
            workloads.append(Workload(f"{file.name}-forest", file, FOREST, calls))
            workloads.append(Workload(f"{file.name}-extra", file, EXTRA, calls))
    return workloads
