"""Confusion matrices from label maps, and IoU from confusion matrices.

A confusion matrix is stored sparsely, as rows of (true class, predicted class, pixel count). IoU counts are each
class's (intersection, union) on the last axis; they are additive over images.
"""

import numpy as np
import torch
from torch import Tensor

UNCHANGED, WAS_WRONG, WAS_CORRECT = TRANSITIONS = range(3)  # of a pixel's clean prediction


def count_transitions(
    ground_truth: Tensor, clean: Tensor, attacked: Tensor, num_classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the confusion matrix of `attacked`, and its changed predictions, counted on the label maps' device.

    The latter are rows of (true class, new class, whether `clean` was correct, pixel count). Pixels whose
    `ground_truth` is -1 are ignored.
    """
    (ground_truth, clean, attacked), run_lengths = _encode_runs(ground_truth, clean, attacked)
    transitions = (attacked != clean) * (WAS_WRONG + (clean == ground_truth))
    run_codes = ((ground_truth + 1) * len(TRANSITIONS) + transitions) * num_classes + attacked
    distinct_codes, code_indices = run_codes.unique(return_inverse=True)
    totals = torch.zeros_like(distinct_codes).index_add_(0, code_indices, run_lengths)
    codes, pixel_counts = torch.stack([distinct_codes, totals]).cpu().numpy()

    true_class, transition, label = np.unravel_index(codes, (num_classes + 1, len(TRANSITIONS), num_classes))
    rows = np.stack([true_class - 1, label, transition, pixel_counts], axis=1)[true_class > 0]
    pairs, pair_indices = np.unique(rows[:, 0] * num_classes + rows[:, 1], return_inverse=True)
    pair_counts = np.bincount(pair_indices, rows[:, 3], len(pairs)).astype(np.int64)
    changes = rows[rows[:, 2] != UNCHANGED]
    changes[:, 2] = changes[:, 2] == WAS_CORRECT
    return np.column_stack([*np.divmod(pairs, num_classes), pair_counts]), changes


def _encode_runs(*label_maps: Tensor) -> tuple[list[Tensor], Tensor]:
    """Return each map's value in the runs of pixels over which no map changes, and the lengths of those runs."""
    flattened = [label_map.flatten() for label_map in label_maps]
    is_boundary = torch.ones(len(flattened[0]) + 1, dtype=torch.bool, device=flattened[0].device)
    differences = flattened[0][1:] ^ flattened[0][:-1]  # on a CPU, several times faster than comparisons
    for values in flattened[1:]:
        differences = differences | (values[1:] ^ values[:-1])
    is_boundary[1:-1] = differences
    boundaries = is_boundary.nonzero()[:, 0]
    return [values.index_select(0, boundaries[:-1]).long() for values in flattened], boundaries.diff()


def compute_iou_counts(confusion: np.ndarray, num_classes: int) -> np.ndarray:
    true_classes, predicted_classes, pixel_counts = confusion.T
    intersection = _sum_by_class(true_classes, pixel_counts * (true_classes == predicted_classes), num_classes)
    true_areas = _sum_by_class(true_classes, pixel_counts, num_classes)
    predicted_areas = _sum_by_class(predicted_classes, pixel_counts, num_classes)
    return np.stack([intersection, true_areas + predicted_areas - intersection], axis=-1)


def compute_iou_counts_from_masks(ground_truth: np.ndarray, prediction: np.ndarray, num_classes: int) -> np.ndarray:
    """Pixels whose `ground_truth` is negative are ignored."""
    pair_counts = np.bincount((ground_truth.astype(np.int64) * num_classes + prediction)[ground_truth >= 0])
    pairs = np.flatnonzero(pair_counts)
    return compute_iou_counts(np.column_stack([*np.divmod(pairs, num_classes), pair_counts[pairs]]), num_classes)


def _sum_by_class(class_indices: np.ndarray, pixel_counts: np.ndarray, num_classes: int) -> np.ndarray:
    return np.bincount(class_indices, pixel_counts, minlength=num_classes).astype(np.int64)


def compute_iou(counts: np.ndarray, always_included: np.ndarray | bool = False) -> np.ndarray:
    """A class with an empty union has an IoU of NaN, or of 0 where `always_included` is true."""
    with np.errstate(invalid="ignore"):
        return counts[..., 0] / np.maximum(counts[..., 1], always_included)


def compute_miou(counts: np.ndarray, always_included: np.ndarray | bool = False) -> np.ndarray:
    """Return the mean of `compute_iou` over the classes for which it is defined."""
    class_count = ((counts[..., 1] > 0) | always_included).sum(axis=-1)
    with np.errstate(invalid="ignore"):
        return (counts[..., 0] / np.maximum(counts[..., 1], 1)).sum(axis=-1) / class_count


def find_zero_iou_classes(counts: np.ndarray) -> np.ndarray:
    """Mask the classes whose IoU is 0. An attack that removed their false positives would drop them from the mean."""
    return (counts[..., 0] == 0) & (counts[..., 1] > 0)


def compute_chance_miou(confusion: np.ndarray, num_classes: int) -> float:
    """Return the best mIoU that ignores the image: a shuffled prediction, or the majority class everywhere."""
    true_areas, predicted_areas = (_sum_by_class(confusion[:, axis], confusion[:, 2], num_classes) for axis in (0, 1))
    majority_areas = np.where(np.arange(num_classes) == true_areas.argmax(), true_areas.sum(), 0)
    chance_areas = np.stack([predicted_areas, majority_areas])
    intersections = chance_areas * (true_areas / true_areas.sum())
    return float(compute_miou(np.stack([intersections, true_areas + chance_areas - intersections], axis=-1)).max())
