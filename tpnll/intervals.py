"""A mean with its 95% interval. Steps of one episode are not independent, so whole episodes are resampled."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Z, RESAMPLES = 1.96, 2000


def estimate(episodes: Sequence[Sequence[float]], is_rate: bool = True) -> dict[str, Any]:
    """{value, low, high, n} of all the episodes' values. A rate on which they all agree gets Wilson's interval."""
    totals = np.array(sorted((sum(values), len(values)) for values in episodes if values), dtype=float)
    if not len(totals):
        return {"value": None, "low": None, "high": None, "n": 0}
    value, n = totals[:, 0].sum() / totals[:, 1].sum(), len(totals)
    if is_rate and np.ptp(totals[:, 0] / totals[:, 1]) < 1e-12:
        centre, spread = value + Z**2 / (2 * n), Z * np.sqrt(max(0, value * (1 - value)) / n + Z**2 / (4 * n**2))
        low, high = np.clip(np.array([centre - spread, centre + spread]) / (1 + Z**2 / n), [0, value], [value, 1])
    else:
        generator = np.random.default_rng(0)
        sums = np.array([totals[generator.integers(n, size=n)].sum(0) for _ in range(RESAMPLES)])
        low, high = np.quantile(sums[:, 0] / sums[:, 1], [0.025, 0.975])
    return {"value": float(value), "low": float(low), "high": float(high), "n": int(totals[:, 1].sum())}
