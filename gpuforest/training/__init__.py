"""The training loop, with row sampling, category order and pruning."""
