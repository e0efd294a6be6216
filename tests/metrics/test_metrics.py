import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from segguard.attacks import Edit
from segguard.attacks.sample import DevicePerturbation, make_sample
from segguard.engine.scoring import Scorer
from segguard.metrics.agreement import count_changes
from segguard.metrics.iou import (
    compute_iou,
    compute_iou_counts,
    compute_iou_counts_from_masks,
    compute_miou,
    count_transitions,
)
from segguard.metrics.objects import ObjectSet, count_false_positives, find_objects
from segguard.metrics.worst_case import gather_selected, minimize_class_iou, minimize_miou
from segguard.models.formats.mmseg.registry import import_mmseg
from segguard.results.store import apply_changed_pixels
from segguard.threats import Perturbation
from tests.support import toys
from tests.support.fake_device import DEVICE, use_fake_device

seeds = st.integers(0, 10**6)


def compute_confusion(ground_truth, prediction, num_classes):
    ground_truth, prediction = torch.atleast_2d(ground_truth, prediction)
    sample = make_sample(
        "x", torch.zeros(*ground_truth.shape, 3, dtype=torch.uint8), prediction, ground_truth, num_classes
    )
    return Scorer(sample, num_classes).score_clean().confusion


def generate_candidate_counts(seed, image_count=4, candidate_count=3, num_classes=3):
    """Return IoU counts of random predictions on tiny images, so that classes are often absent."""
    rng = np.random.default_rng(seed)
    ground_truths = torch.from_numpy(rng.integers(num_classes - seed % 2, size=(image_count, 5)))
    predictions = torch.from_numpy(rng.integers(num_classes, size=(image_count, candidate_count, 5)))
    rows = zip(ground_truths, predictions, strict=True)
    return np.array(
        [
            [
                compute_iou_counts(compute_confusion(ground_truth, prediction, num_classes), num_classes)
                for prediction in row
            ]
            for ground_truth, row in rows
        ]
    )


def enumerate_totals(counts):
    choices = itertools.product(range(counts.shape[1]), repeat=len(counts))
    return np.array([gather_selected(counts, np.array(choice)).sum(axis=0) for choice in choices])


@given(seeds)
def test_iou_matches_mmseg(seed):
    import_mmseg()
    from mmseg.evaluation import IoUMetric

    rng = np.random.default_rng(seed)
    ground_truth, prediction = (
        torch.from_numpy(rng.integers(-1, 4, (9, 7))),
        torch.from_numpy(rng.integers(5, size=(9, 7))),
    )
    intersection, union, *_ = IoUMetric.intersect_and_union(prediction, ground_truth, 6, -1)
    counts = compute_iou_counts(compute_confusion(ground_truth, prediction, 6), 6)
    np.testing.assert_allclose(compute_iou(counts), intersection / union, rtol=1e-6)
    assert compute_miou(counts) == pytest.approx(float((intersection / union).nanmean()))
    assert (compute_iou_counts_from_masks(ground_truth.numpy(), prediction.numpy(), 6) == counts).all()


@given(seeds, st.integers(1, 5))
def test_run_length_counting_matches_per_pixel_counting(seed, run):
    rng = np.random.default_rng(seed)
    ground_truth, clean, labels = (rng.integers(low, 3, 60).repeat(run)[:60].reshape(6, 10) for low in (-1, 0, 0))
    labels = np.roll(labels, seed)
    pixels = [pixel for pixel in zip(ground_truth.flat, clean.flat, labels.flat, strict=True) if pixel[0] >= 0]
    pairs, changes = count_transitions(
        torch.tensor(ground_truth).short(), torch.tensor(clean).byte(), torch.tensor(labels).byte(), 3
    )
    assert {tuple(row[:2]): row[2] for row in pairs} == Counter((true, new) for true, _, new in pixels)
    expected_changes = Counter((true, new, old == true) for true, old, new in pixels if new != old)
    assert {tuple(row[:3]): row[3] for row in changes} == expected_changes


@given(seeds, st.sampled_from([1, 10**9]))
def test_class_worst_case_matches_brute_force(seed, scale):
    counts = generate_candidate_counts(seed) * scale
    for index in range(3):
        column = counts[:, :, index]
        actual = compute_iou(gather_selected(column, minimize_class_iou(column)).sum(axis=0))
        np.testing.assert_equal(actual, np.fmin.reduce(compute_iou(enumerate_totals(column))))


@given(seeds)
def test_pooled_worst_case_is_attainable_and_below_its_initial_selections(seed):
    counts = generate_candidate_counts(seed)
    initial_selection = minimize_miou(counts[:, :2])
    actual = compute_miou(gather_selected(counts, minimize_miou(counts, [initial_selection])).sum(axis=0))
    assert actual in compute_miou(enumerate_totals(counts))
    assert actual <= min(
        *compute_miou(counts.sum(axis=0)), compute_miou(gather_selected(counts, initial_selection).sum(axis=0))
    )


@given(seeds)
def test_false_positive_count_matches_region_by_region_counting(seed):
    rng = np.random.default_rng(seed)
    labels = (rng.random((12, 15)) < 0.3).astype(np.uint8)
    clean = (rng.random((12, 15)) < 0.05).astype(np.uint8)
    ground_truth = rng.choice([-1, 0, 1], (12, 15), p=[0.2, 0.75, 0.05])
    regions = [member.pixels for member in find_objects(labels, None, 1, min_area=1)]
    expected = sum(
        1 not in ground_truth.flat[pixels]
        and 1 not in clean.flat[pixels]
        and (ground_truth.flat[pixels] >= 0).sum() >= 2
        for pixels in regions
    )
    assert count_false_positives(labels, clean, ground_truth, 1, min_area=2) == expected


def test_scoring_on_a_device_matches_the_host_with_few_synchronizations():
    image, ground_truth = toys.generate_scene(0)
    objects = ObjectSet(tuple(find_objects(ground_truth, None, 2, min_area=1)), (2,))
    pixels = np.array([*objects.members[0].pixels[:5], 0, 0])
    colors = np.concatenate([255 - image.reshape(-1, 3)[pixels[:5]], image[0, [0, 0]]])  # pixel 0 keeps its color
    attacked = image.copy()
    attacked.reshape(-1, 3)[pixels] = colors
    labels = np.where((attacked != image).any(-1), 0, ground_truth)
    with use_fake_device() as device:
        image_tensor, ground_truth_tensor, labels_tensor, *edit = (
            torch.from_numpy(array).to(DEVICE) for array in (image, ground_truth, labels, pixels, colors)
        )
        sample = make_sample("x", image_tensor, ground_truth_tensor, ground_truth_tensor, 3, [2], objects)
        scorer, waits_before = Scorer(sample, 3), device.waits
        perturbation = DevicePerturbation(sample, Edit(*edit))
        scored = scorer.score_perturbation(perturbation, labels_tensor)
        assert device.waits - waits_before <= 8
        assert perturbation.linf_norm == Perturbation(image, attacked).linf_norm
        assert scorer.find_score(DevicePerturbation.from_array(sample, attacked)) is scored
        attacked.reshape(-1, 3)[pixels[0]] ^= 1
        assert scorer.find_score(DevicePerturbation.from_array(sample, attacked)) is None
        assert count_changes(ground_truth_tensor, labels_tensor, 3)[:2].tolist() == [[0, 0, 5], [5, 0, 0]]
        attacked.reshape(-1, 3)[pixels[0]] ^= 1
    assert (apply_changed_pixels(image, scored.mask, scored.colors) == attacked).all() and scored.candidate.pixels == 5
    assert scored.candidate.right == objects.count_true_positives(labels) and scored.flips.tolist() == [[2, 0, 1, 5]]
