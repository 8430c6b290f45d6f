"""The benchmarks and the study."""
