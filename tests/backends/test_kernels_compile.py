"""Every kernel compiles under the real NVRTC, rounds as the CPU does, and spills no register.

Set GPUFOREST_ALL_VARIANTS to compile every variant, and not only a few with each define's values.
"""

import ast
import itertools
import os
import re
from importlib import import_module, resources

import numpy as np
import pytest
import scipy.sparse

import gpuforest
from gpuforest.backends.cuda import launch_config
from gpuforest.backends.cuda.declarations import Declarations
from gpuforest.backends.cuda.source import get_compiler_options, load_source
from gpuforest.backends.cuda.split import _Counts
from gpuforest.estimators.inspection import compute_oob_error_curve
from gpuforest.model.criteria import CRITERIA, NO_TARGET
from tests.emulator import nvrtc, skip_if_unavailable

PACKAGE = resources.files("gpuforest")
GPU_CRITERIA = [criterion.id for criterion in CRITERIA if criterion.has_gpu_kernel]


def make_defines(names, rows):
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


GROW_VARIANTS = [("i32", 0, 0), ("i32", 0, 1), ("i32", 1, 1), ("i64", 0, 1), ("i64", 1, 1)]
TRAVERSAL_VARIANTS = make_defines(
    "VALUE_BITS WIDE CATEGORIES",
    [(*nodes, categories) for nodes in [(32, 0), (32, 1), (64, 1)] for categories in (0, 1)],
)
GROW_STAGES = ("small_nodes", "medium_nodes", "large_nodes")


def make_grow_defines(stage, rows):
    variants = make_defines("CRITERION CODE SPARSE GENERAL_VARIANT", rows)
    if stage != "medium_nodes":
        return variants
    # Without a target, a histogram always fits in shared memory.
    supervised = [defines for defines in variants if defines["CRITERION"] != NO_TARGET]
    return [defines | {"WIDE_MEDIUM": 0} for defines in variants] + [
        defines | {"WIDE_MEDIUM": 1} for defines in supervised
    ]


ALL_GROW_VARIANTS = [(criterion, *rest) for criterion in GPU_CRITERIA for rest in GROW_VARIANTS]
VARIANTS = {
    **{stage: make_grow_defines(stage, ALL_GROW_VARIANTS) for stage in GROW_STAGES},
    "leaves": [{"CRITERION": criterion} for criterion in GPU_CRITERIA],
    "encode": make_defines("VALUE ORDERED", [("f32", "i32"), ("f64", "i64")]),
    "traverse": TRAVERSAL_VARIANTS,
    "permutation": TRAVERSAL_VARIANTS,
    "dependence": TRAVERSAL_VARIANTS,
    "row_sums": [{}],
    "rounding": [{}],
    "arithmetic": [{}],
    "categories": [{}],
    **{stage: [{}] for stage in ("node_passes", "pruning", "decision_path", "shap_links")},
    "shap": [{"VALUE": "f32"}, {"VALUE": "f64"}],
    **{stage: [{}] for stage in ("leaf_samples", "running_means", "tuning")},
    **{stage: [{}] for stage in ("sampling", "losses", "proximity", "quantiles", "scores")},
}
DYNAMIC_SHARED_KERNELS = {"build_histograms", "split_medium_nodes", "split_wide_medium_nodes"}
# One environment has one NVRTC, so `make test-nvrtc13` covers the second case.
IS_NVRTC_13 = nvrtc.get_unavailable_reason() is None and nvrtc.get_version() >= (13, 0)
ARCHITECTURES = (120,) if IS_NVRTC_13 else (75, 90)
# A grow variant takes seconds to compile, so the criteria are divided between the architectures.
DEFAULT_GROW_VARIANTS = {
    90: [(1, "i32", 0, 0), (4, "i32", 0, 0), (3, "i64", 1, 1)],
    75: [(0, "i32", 0, 0), (2, "i32", 0, 1), (5, "i64", 1, 1)],
}
DEFAULT_GROW_VARIANTS[120] = DEFAULT_GROW_VARIANTS[75] + DEFAULT_GROW_VARIANTS[90]


def list_builds():
    for stage, arch in itertools.product(VARIANTS, ARCHITECTURES):
        selected = VARIANTS[stage]
        if not os.environ.get("GPUFOREST_ALL_VARIANTS"):
            if stage in GROW_STAGES:
                selected = make_grow_defines(stage, DEFAULT_GROW_VARIANTS[arch])
            elif selected is TRAVERSAL_VARIANTS:
                selected = [TRAVERSAL_VARIANTS[0], TRAVERSAL_VARIANTS[-1]]
        for defines in selected:
            label = "-".join(map(str, [stage, *defines.values(), f"sm_{arch}"]))
            yield pytest.param(stage, defines, arch, id=label)


@pytest.mark.parametrize(("stage", "defines", "arch"), list(list_builds()))
def test_kernel_variant_compiles_without_spills_or_inexact_math(stage, defines, arch):
    skip_if_unavailable(nvrtc.get_unavailable_reason())
    source, options = load_source(stage), get_compiler_options(defines)
    reports = nvrtc.compile_report(source, options, arch)
    assert reports.keys() == Declarations(source, defines).kernels.keys()
    assert nvrtc.find_inexact_instructions(source, options, arch) == []
    if arch >= 90:
        assert {name: report for name, report in reports.items() if report.spill_bytes} == {}
    for name in reports.keys() & DYNAMIC_SHARED_KERNELS:
        assert reports[name].shared_bytes <= launch_config._STATIC_SHARED_BYTES


@pytest.mark.parametrize(
    ("c_type", "options"), [("float", get_compiler_options({})), ("double", ("--std=c++17",))]
)
def test_inexact_instructions_detects_flush_and_fma(c_type, options):
    skip_if_unavailable(nvrtc.get_unavailable_reason())
    source = f'extern "C" __global__ void run({c_type}* x) {{ x[0] = x[1] * x[2] + x[3]; }}'
    assert nvrtc.find_inexact_instructions(source, options, 90)


@pytest.mark.parametrize(
    "criterion_id",
    [criterion.id for criterion in CRITERIA if not criterion.has_gpu_kernel] + [len(CRITERIA)],
)
def test_criterion_without_struct_fails_to_compile(criterion_id):
    skip_if_unavailable(nvrtc.get_unavailable_reason())
    options = get_compiler_options({"CRITERION": criterion_id})
    with pytest.raises(nvrtc.NvrtcError, match="incomplete type"):
        nvrtc.compile_report(load_source("leaves"), options, 90)


def test_default_builds_cover_every_define_value():
    def collect_values(pairs):
        return {(stage, *item) for stage, defines in pairs for item in defines.items()}

    all_variants = [(stage, defines) for stage in VARIANTS for defines in VARIANTS[stage]]
    selected = [build.values[:2] for build in list_builds()]
    assert all(pair in all_variants for pair in selected)
    assert collect_values(selected) == collect_values(all_variants)


def test_variants_list_every_kernel_file():
    files = {path.name for path in (PACKAGE / "kernels").iterdir() if path.name.endswith(".cu")}
    assert files == {f"{stage}.cu" for stage in VARIANTS}


def test_backend_requests_only_listed_variants(emulated):
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, 5, (40, 3)).astype(np.float32), rng.integers(0, 2, 40)
    params = {"n_estimators": 2, "device": "cuda"}
    forest = gpuforest.RandomForestClassifier(**params).fit(X, y)
    forest.shap_values(X)
    forest.proximity(X)
    gpuforest.partial_dependence(forest, X, [0], grid_resolution=3)
    forest.decision_path(X)
    gpuforest.RandomForestClassifier(max_leaf_nodes=3, **params).fit(X, y)
    gpuforest.permutation_importance(forest, X, y, n_repeats=1)
    forest.set_params(categorical_features=[0], min_impurity_decrease=1e-9).fit(X, y).predict(X)
    regressor = gpuforest.RandomForestRegressor(max_depth=2, keep_targets=True, **params)
    regressor.fit(X, y).predict_quantiles(X, [0.5])
    compute_oob_error_curve(regressor, X, y)
    gpuforest.TunedForestClassifier(search_effort=0.1, **params).fit(X, y)
    regressor.fit(X, y, import_module("cupy").asarray(y + 1))
    gpuforest.RandomForestRegressor(**params).fit(scipy.sparse.csr_array(X), y)
    gpuforest.IsolationForest(**params).fit(X.astype(float)).score_samples(X.astype(float))
    gpuforest.IsolationForest(max_samples=1.0, **params).fit(np.tile(X, (30, 1)))
    stage_of = {load_source(stage): stage for stage in VARIANTS}
    requested = {(stage_of[source], options) for source, options in emulated.compiled}
    listed = {
        (stage, get_compiler_options(defines)) for stage in VARIANTS for defines in VARIANTS[stage]
    }
    assert requested <= listed
    assert {stage for stage, _ in requested} == VARIANTS.keys()


# A kernel file, a Python module, and the constants that both must define with equal values.
MIRRORS = [
    (
        "params.cuh",
        "backends.params",
        [
            "NODE_WEIGHT_BITS",
            "HIGH_PRECISION_WEIGHT_BITS",
            "TARGET_BITS",
            "ENTROPY_BITS",
            "EXACT_ROWS",
            "MIN_BINS",
            "MAX_BINS",
            "ROWS_PER_COUNTER",
        ],
    ),
    (
        "criteria.cuh",
        "model.criteria",
        [
            "NO_TARGET",
            "GINI",
            "ENTROPY",
            "GAIN_RATIO",
            "SQUARED_ERROR",
            "POISSON",
        ],
    ),
    ("params.cuh", "model.forest", ["MISSING_LEFT", "LARGER_LEFT", "ALL_PRESENT_LEFT"]),
    (
        "ordered_bits.cuh",
        "_runtime.ordered_bits",
        ["MISSING_32", "MISSING_64", "INFINITY_32", "INFINITY_64"],
    ),
    (
        "rng.cuh",
        "_runtime.rng",
        [
            "ROOT",
            "ROW_SAMPLING",
            "TREE_FEATURES",
            "LEFT_CHILD",
            "RIGHT_CHILD",
            "NODE_FEATURES",
            "FIRST_THRESHOLD",
        ],
    ),
    ("logarithm.cuh", "_runtime.logarithm", ["LN_2", "SQRT_HALF_BITS"]),
    ("types.cuh", "backends.cuda.launch_config", ["WARP"]),
    ("types.cuh", "backends.cuda.traverse", ["WARP"]),
    ("types.cuh", "backends.cuda.shap", ["WARP"]),
    ("types.cuh", "backends.cuda.quantiles", ["WARP"]),
    ("binning.cuh", "backends.encoded", ["NARROW_MISSING"]),
    ("binning.cuh", "backends.cuda.launch_config", ["SPREAD_COUNTERS"]),
    ("nodes.cuh", "backends.cuda.launch_config", ["MAX_WARPS"]),
    ("large_nodes.cu", "backends.cuda.launch_config", ["TILE_THREADS", "FEATURES_PER_PASS"]),
    ("small_nodes.cu", "backends.cuda.launch_config", ["SMALL_WARPS"]),
    ("leaves.cu", "backends.cuda.launch_config", ["LEAF_THREADS"]),
    (
        "criteria.cuh",
        "backends.cpu.criteria",
        ["DEVIANCE_BITS", "NO_TARGET", "GINI", "ENTROPY", "GAIN_RATIO", "SQUARED_ERROR", "POISSON"],
    ),
    ("traversal_loops.cuh", "model.forest", ["MISSING_LEFT", "LARGER_LEFT", "UNSEEN_RANK"]),
    ("traversal_loops.cuh", "backends.cuda.packing", ["FLAG_BITS"]),
    ("packing.cuh", "backends.constants", ["LEAF_VALUE", "NODE_ID"]),
    (
        "categories.cu",
        "backends.categories",
        [
            *("CATEGORY_TARGET_BITS", "WEIGHT", "SQUARED_WEIGHT", "WEIGHTED_TARGET", "SUM_COUNT"),
            *("MODE_WEIGHT_SHIFT", "MODE_POSITION_MASK", "MODE_STRIDE"),
        ],
    ),
    ("categories.cu", "model.forest", ["UNSEEN_RANK"]),
    ("sampling.cu", "backends.cuda.sampling", ["ALIAS_THREADS", "HASH_THREADS"]),
    ("levels.cuh", "backends.cuda.levels", ["LEVEL_THREADS"]),
    ("node_passes.cu", "model.nodes", ["SQUARED_DISTANCE", "LOG_RATIO"]),
    ("leaf_samples.cu", "model.leaf_targets", ["WEIGHT_SCALE"]),
    ("quantiles.cu", "model.leaf_targets", ["WEIGHT_SCALE"]),
    ("shap_routing.cuh", "model.forest", ["MISSING_LEFT", "LARGER_LEFT", "UNSEEN_RANK"]),
    ("shap_routing.cuh", "model.shap_forest", ["POINTS"]),
    ("shap_routing.cuh", "backends.cuda.shap", ["POINTS", "SLOT"]),
    ("shap_background.cuh", "backends.shap_request", ["NEGLIGIBLE_COUNT"]),
]


def parse_constants(file_name):
    """Return the constants that are arithmetic on literals and on previous constants."""
    text, constants = (PACKAGE / "kernels" / file_name).read_text(encoding="utf-8"), {}
    for declaration in re.findall(r"^\s*constexpr \w+ (\w+ = [^;]*);", text, re.MULTILINE):
        for name, expression in re.findall(r"(\w+) = ([^,]*)", declaration):
            expression = re.sub(r"(?<=[\da-f])(LL|u)\b", "", expression)
            known = {"WARP": launch_config.WARP} | constants
            if re.fullmatch(r"[\w.+*< ]+", expression):
                nodes = ast.walk(ast.parse(expression))
                if all(node.id in known for node in nodes if isinstance(node, ast.Name)):
                    constants[name] = eval(expression, known)
    return constants


@pytest.mark.parametrize(("file_name", "module", "expected_names"), MIRRORS)
def test_mirrored_constants_agree(file_name, module, expected_names):
    names = vars(import_module(f"gpuforest.{module}"))
    in_python = {name.lstrip("_"): value for name, value in names.items()}
    in_kernel = parse_constants(file_name)
    assert in_kernel.keys() & in_python.keys() == set(expected_names)
    for name in expected_names:
        assert in_kernel[name] == in_python[name], name


def test_queue_counts_order_matches_kernel():
    indices = parse_constants("nodes.cuh")
    assert [indices[name.upper()] for name in _Counts._fields] == list(range(6))
