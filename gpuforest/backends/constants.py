"""Constants of the prediction stages that both backends use."""

LEAF_VALUE, LEAF_INDEX, NODE_ID = 0, 1, 2  # the kinds of leaf payload
PARTIAL_SUMS = 256  # sum p covers rows p, p + 256, ..., which coalesces reads on a GPU
