"""The fitted forest, and the quantities derived from its arrays."""
