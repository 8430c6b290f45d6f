"""A mean with its 95% interval. Steps of one episode are not independent, so whole episodes are resampled."""

import math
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
    if n == 1 and not is_rate:  # one episode shows no spread
        return {"value": float(value), "low": None, "high": None, "n": int(totals[0, 1])}
    if is_rate and np.ptp(totals[:, 0] / totals[:, 1]) < 1e-12:
        centre, spread = value + Z**2 / (2 * n), Z * np.sqrt(max(0, value * (1 - value)) / n + Z**2 / (4 * n**2))
        low, high = np.clip(np.array([centre - spread, centre + spread]) / (1 + Z**2 / n), [0, value], [value, 1])
    else:
        sums = _resampled(totals)
        low, high = np.quantile(sums[:, 0] / sums[:, 1], [0.025, 0.975])
    return {"value": float(value), "low": float(low), "high": float(high), "n": int(totals[:, 1].sum())}


def difference(first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]) -> dict[str, Any]:
    """The second mean less the first, over the same episodes, which are resampled in pairs. `n` counts episodes."""
    totals = np.array([(sum(a), len(a), sum(b), len(b)) for a, b in zip(first, second, strict=True) if a or b])
    fewest = min(sum(1 for values in side if values) for side in (first, second))
    if not fewest:
        return estimate([])
    sums = np.vstack([totals.sum(0), _resampled(totals)])
    sums = sums[sums[:, 1::2].all(1)]
    gaps = sums[:, 2] / sums[:, 3] - sums[:, 0] / sums[:, 1]
    low, high = np.quantile(gaps, [0.025, 0.975])
    if low == high and all(value in (0, 1) for values in (*first, *second) for value in values):
        unseen = Z**2 / (fewest + Z**2)  # Wilson's bound on the share of episodes that would have gone otherwise
        low, high = low - unseen * (1 + low), high + unseen * (1 - high)
    return {"value": float(gaps[0]), "low": float(low), "high": float(high), "n": len(totals)}


def chance_of(hits: int, tries: int, rate: float) -> float:
    """The probability of this many hits or more, if each try hits at this rate."""
    if not hits or rate >= 1:
        return 1.0
    total = 0.0
    for k in range(hits, tries + 1):
        ways = math.lgamma(tries + 1) - math.lgamma(k + 1) - math.lgamma(tries - k + 1)
        total += math.exp(ways + k * math.log(rate) + (tries - k) * math.log(1 - rate))
    return total


def _resampled(totals: np.ndarray) -> np.ndarray:
    """[episodes, columns] → each resample's sums, [resamples, columns]."""
    n = len(totals)
    return np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), RESAMPLES) @ totals
