"""The study's games. Each file is an `--env` that wraps a built-in environment, and has these splits:

general   Every type of task, in training worlds. The generalist learns from these.
train     The tuned type, in other training worlds.
test      The tuned type, in new worlds.
named     The type that the swaps name, in the worlds of `test` and in their order.
unnamed   A type that no swap names, likewise.
swapped   The named type, in the worlds of `train`. Only its tasks are used, as the replacements.
"""
