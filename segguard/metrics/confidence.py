"""Confidence bounds of a pooled metric, from a jackknife over clusters of images.

A cluster is a video sequence, or one image that belongs to none. There are often only a few, for which a percentile
bootstrap is far too narrow. The jackknife's standard error with Student's t stays near the nominal coverage.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

INTERVAL_LEVEL = 0.975  # of each one-sided bound of a 95% interval
MIN_CLUSTERS = 2
MAX_SAMPLE_FACTOR = 10_000
SAMPLE_FACTOR_STEP = 1.05


@dataclass(frozen=True)
class Estimate:
    """A metric's value and its sampling error."""

    value: float
    standard_error: float  # infinite if fewer than `MIN_CLUSTERS` clusters contribute
    effective_clusters: float  # Kish's effective count, which is lower if a few clusters dominate
    value_range: tuple[float, float] = (-math.inf, math.inf)
    trial_count: float | None = None  # if the value is a fraction of that many objects

    def compute_bounds(self, level: float = INTERVAL_LEVEL) -> tuple[float, float]:
        """Return the lower and the upper one-sided bound at `level`. The default gives the 95% interval."""
        degrees_of_freedom = max(self.effective_clusters - 1, 1)
        margin = special.stdtrit(degrees_of_freedom, level) * self.standard_error
        lower, upper = self.value - margin, self.value + margin
        if self.trial_count:  # the jackknife sees no variance in 20 objects out of 20
            binomial_lower, binomial_upper = _compute_binomial_bounds(self.value, self.trial_count, level)
            lower, upper = min(lower, binomial_lower), max(upper, binomial_upper)
        return float(max(lower, self.value_range[0])), float(min(upper, self.value_range[1]))

    def estimate_sample_factor(self, threshold: float, level: float = INTERVAL_LEVEL) -> float | None:
        """Return how many times more clusters would move the bounds past `threshold`, if the value stays the same.

        Return None if that takes more than `MAX_SAMPLE_FACTOR`.
        """
        factor = 1.0
        while factor <= MAX_SAMPLE_FACTOR:
            lower, upper = self._scale_sample(factor).compute_bounds(level)
            if not lower <= threshold <= upper:
                return factor
            factor *= SAMPLE_FACTOR_STEP
        return None

    def _scale_sample(self, factor: float) -> Estimate:
        return replace(
            self,
            standard_error=self.standard_error / math.sqrt(factor),
            effective_clusters=self.effective_clusters * factor,
            trial_count=self.trial_count and self.trial_count * factor,
        )


def index_clusters(sequences: Sequence[str | None]) -> np.ndarray:
    """Return each image's cluster index, given its sequence. An image without one is a cluster of its own."""
    keys = [index if sequence is None else sequence for index, sequence in enumerate(sequences)]
    indices = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    return np.array([indices[key] for key in keys], int)


def estimate_metric(
    metric: Callable[..., np.ndarray], per_image: Sequence[np.ndarray], sequences: Sequence[str | None]
) -> Estimate:
    """Estimate `metric`, a function of the sums of the `per_image` arrays, by leaving out one cluster at a time.

    All arrays leave out the same cluster, so a difference between them is paired. A cluster whose counts are all
    zero, because the class is absent from it, is no evidence and is not counted.
    """
    clusters = index_clusters(sequences)
    per_cluster = [_sum_by_cluster(counts, clusters) for counts in per_image]
    totals = [counts.sum(axis=0) for counts in per_cluster]
    value = float(metric(*totals))
    weights = np.sum([counts.reshape(len(counts), -1).sum(axis=1) for counts in per_cluster], axis=0)
    contributes = weights > 0
    if (cluster_count := int(contributes.sum())) < MIN_CLUSTERS:
        return Estimate(value, math.inf, cluster_count)
    jackknife_values = metric(*(total - counts[contributes] for total, counts in zip(totals, per_cluster, strict=True)))
    variance = (cluster_count - 1) / cluster_count * np.sum((jackknife_values - value) ** 2)
    standard_error = math.inf if math.isnan(variance) else math.sqrt(variance)
    return Estimate(value, standard_error, float(weights.sum() ** 2 / np.sum(weights**2)))


def _sum_by_cluster(counts: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    sums = np.zeros((clusters.max() + 1, *counts.shape[1:]))
    np.add.at(sums, clusters, counts)
    return sums


def _compute_binomial_bounds(fraction: float, trial_count: float, level: float) -> tuple[float, float]:
    """Return the Clopper–Pearson bounds."""
    successes, failures = fraction * trial_count, (1 - fraction) * trial_count
    lower = special.betaincinv(successes, failures + 1, 1 - level) if successes > 0 else 0.0
    upper = special.betaincinv(successes + 1, failures, level) if failures > 0 else 1.0
    return lower, upper
