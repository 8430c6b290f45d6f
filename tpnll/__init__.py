"""Measure whether a language agent reads its task, and train it to."""

__version__ = "0.1.0"
