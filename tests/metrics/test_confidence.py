"""Confidence bounds, against closed forms and by simulation."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

from segguard.metrics.confidence import estimate_metric
from segguard.metrics.iou import compute_iou

FRAMES_PER_SEQUENCE = 8
TRIAL_COUNT = 400


def simulate_counts(rng, sequence_count, size_spread):
    """Return image × (intersection, union) counts in which the IoU and the class's area depend on the sequence."""
    shape = sequence_count, FRAMES_PER_SEQUENCE
    log_areas = size_spread * rng.normal(size=(sequence_count, 1)) + 0.3 * rng.normal(size=shape)
    logits = 0.3 + 0.4 * log_areas + 0.6 * rng.normal(size=(sequence_count, 1)) + 0.2 * rng.normal(size=shape)
    unions = 1000 * np.exp(log_areas)
    return np.stack([unions * special.expit(logits), unions], axis=-1).reshape(-1, 2)


def measure_coverage(sequence_count, size_spread, uses_sequences):
    """Return how often the 95% interval, and the 95% lower bound, are consistent with the population's IoU."""
    rng = np.random.default_rng(0)
    population_iou = compute_iou(simulate_counts(rng, 50_000, size_spread).sum(axis=0))
    image_indices = range(sequence_count * FRAMES_PER_SEQUENCE)
    sequences = [str(index // FRAMES_PER_SEQUENCE) if uses_sequences else None for index in image_indices]
    hits = []
    for _ in range(TRIAL_COUNT):
        estimate = estimate_metric(compute_iou, [simulate_counts(rng, sequence_count, size_spread)], sequences)
        lower, upper = estimate.compute_bounds()
        hits.append((lower <= population_iou <= upper, estimate.compute_bounds(0.95)[0] <= population_iou))
    return np.mean(hits, axis=0)


@pytest.mark.parametrize("size_spread", [0, 0.7])
@pytest.mark.parametrize("sequence_count", [2, 4, 8, 30])
def test_bounds_by_sequence_have_their_nominal_coverage(sequence_count, size_spread):
    interval_coverage, bound_coverage = measure_coverage(sequence_count, size_spread, uses_sequences=True)
    assert 0.92 <= interval_coverage <= 0.995 and bound_coverage >= 0.92


def test_correlated_frames_as_independent_images_have_low_coverage():
    assert measure_coverage(8, 0, uses_sequences=False)[0] < 0.6


def test_interval_of_a_mean_equals_the_t_interval():
    values = np.random.default_rng(0).random(7)
    counts = np.stack([values, 1 - values], axis=-1)
    estimate = estimate_metric(lambda sums: sums[..., 0] / sums.sum(axis=-1), [counts], [None] * 7)
    assert estimate.compute_bounds() == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))


def test_duplicated_frames_do_not_narrow_the_interval():
    counts = simulate_counts(np.random.default_rng(0), 1, 0)
    original = estimate_metric(compute_iou, [counts], [None] * len(counts))
    duplicated = estimate_metric(compute_iou, [counts.repeat(5, axis=0)], [str(index // 5) for index in range(40)])
    assert duplicated.compute_bounds() == pytest.approx(original.compute_bounds())


def test_difference_of_equal_counts_is_paired():
    counts = simulate_counts(np.random.default_rng(0), 1, 0)
    estimate = estimate_metric(lambda a, b: compute_iou(a) - compute_iou(b), [counts, counts], [None] * len(counts))
    assert estimate.compute_bounds() == (0, 0)


def test_one_contributing_cluster_gives_no_bound():
    estimate = estimate_metric(compute_iou, [np.array([[1, 2], [3, 4], [0, 0]])], ["a", "a", "b"])
    assert estimate.compute_bounds() == (-math.inf, math.inf) and estimate.estimate_sample_factor(0.5) is None
    assert replace(estimate, value_range=(0, 1)).compute_bounds() == (0, 1)


def test_recall_without_a_miss_has_the_exact_binomial_bound():
    estimate = replace(estimate_metric(compute_iou, [np.full((10, 2), 2)], [None] * 10), trial_count=20)
    assert estimate.compute_bounds(0.95) == pytest.approx((0.05 ** (1 / 20), 1))


def test_estimated_sample_size_excludes_the_threshold():
    counts = simulate_counts(np.random.default_rng(0), 4, 0)
    estimate = estimate_metric(compute_iou, [counts], [None] * len(counts))
    threshold = estimate.value - estimate.standard_error / 2
    factor = estimate.estimate_sample_factor(threshold)
    for repeats, is_excluded in ((math.ceil(factor), True), (math.floor(0.8 * factor), False)):
        larger = estimate_metric(compute_iou, [np.tile(counts, (repeats, 1))], [None] * repeats * len(counts))
        assert (larger.compute_bounds()[0] > threshold) == is_excluded
