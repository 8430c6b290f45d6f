"""The experiments in the three environments."""
