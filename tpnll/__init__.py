"""Measure whether a language agent reads its task, and train it to."""

from pkgutil import extend_path

__version__ = "0.1.0"
__path__ = extend_path(__path__, __name__)  # a copy of the core comes first, and finds the rest in an installed package
