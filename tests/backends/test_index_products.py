"""No kernel computes an index in 32 bits that large inputs would overflow."""

import pytest

from gpuforest.backends.cuda.source import get_compiler_options, load_source
from tests import emulator
from tests.backends.test_kernels_compile import VARIANTS
from tests.emulator.narrow_products import find_narrow_products

# The functions that may widen a 32-bit product, each with the reason why it cannot overflow.
SHARED_MEMORY = "an offset into shared memory"
BOUNDED_FUNCTIONS = {
    "Histogram::at": "one histogram, whose bin count falls as its class count rises",
    "build_histograms": SHARED_MEMORY,
    "MediumNodeMemory::get_warp_codes": SHARED_MEMORY,
    "list_all_rows": "a row index",
    "add_leaf": SHARED_MEMORY,
    "traverse_tile": SHARED_MEMORY,
}


@pytest.fixture(autouse=True)
def require_compiler():
    emulator.skip_if_unavailable(emulator.get_unavailable_reason())


def find_unbounded_products(source, defines):
    products = find_narrow_products(source, get_compiler_options(defines))
    return {product for product in products if product.function not in BOUNDED_FUNCTIONS}


@pytest.mark.parametrize("stage", VARIANTS)
def test_kernel_widens_no_unbounded_32_bit_product(stage):
    variants = VARIANTS[stage]
    for index in {0, len(variants) // 4, len(variants) * 3 // 4, len(variants) - 1}:
        assert find_unbounded_products(load_source(stage), variants[index]) == set()


@pytest.mark.parametrize(
    ("stage", "product", "function"),
    [
        ("leaves", "regression_targets[(i64)row * n_outputs", "FitInputs::regression_target"),
        ("leaves", "weights[(i64)tree * n_weight_groups", "FitInputs::compute_real_weight"),
    ],
)
def test_narrowed_index_product_is_detected(stage, product, function):
    source = load_source(stage)
    assert source.count(product) == 1
    narrowed = source.replace(product, product.replace("(i64)", ""))
    products = find_unbounded_products(narrowed, VARIANTS[stage][-1])
    assert {product.function for product in products} == {function}
