"""Agreement between two predictions of one image. Label maps are compared on their device."""

import numpy as np
import torch
from torch import Tensor

# GPU kernels may round a few pixels differently. Above this count, both maximum fractions apply.
TOLERATED_PIXEL_COUNT = 4
MAX_DIFFERING_IMAGE_FRACTION = 0.001
MAX_DIFFERING_CLASS_FRACTION = 0.02

# Two inference paths must measure about the same IoU drop for each class: 1 minus its IoU with the clean prediction.
RELATIVE_DROP_TOLERANCE = 0.3  # of the larger drop
ABSOLUTE_DROP_TOLERANCE = 0.01
TOLERATED_PIXELS_PER_IMAGE = 4
MAX_UNSTABLE_FRACTION = 0.001  # of all pixels: the maximum tolerance for class borders that rounding alone moves


def predictions_agree(first: Tensor | np.ndarray, second: Tensor | np.ndarray) -> bool:
    """Return whether two label maps differ by no more than rounding, overall and in every class."""
    first, second = torch.as_tensor(first), torch.as_tensor(second)
    difference_count = int((first != second).count_nonzero())
    if difference_count <= TOLERATED_PIXEL_COUNT:
        return True
    if difference_count > MAX_DIFFERING_IMAGE_FRACTION * first.numel():
        return False
    removed, added, areas = count_changes(first, second, int(max(first.max(), second.max())) + 1).cpu().numpy()
    return bool((removed + added <= np.maximum(TOLERATED_PIXEL_COUNT, MAX_DIFFERING_CLASS_FRACTION * areas)).all())


def count_changes(clean: Tensor, attacked: Tensor, num_classes: int) -> Tensor:
    """Return (pixels removed, pixels added, clean area) × class for …×H×W label maps, without a synchronization."""
    is_changed = (clean != attacked).flatten(0, -2).long()
    clean, attacked = clean.flatten(0, -2).long(), attacked.flatten(0, -2).long()
    counts = clean.new_zeros(3, len(clean), num_classes)  # one sum for each row reduces contention of atomic additions
    counts[0].scatter_add_(1, clean, is_changed)
    counts[1].scatter_add_(1, attacked, is_changed)
    counts[2].scatter_add_(1, clean, clean.new_ones(()).expand_as(clean))
    return counts.sum(1)


def find_inconsistent_class(
    exact_changes: np.ndarray, optimized_changes: np.ndarray, clean_changes: np.ndarray, image_count: int
) -> int | None:
    """Return a class whose IoU drop differs between two sums of `count_changes`, or None.

    `clean_changes` counts the differences between the two paths' clean predictions, which no attack caused.
    """
    max_unstable_count = MAX_UNSTABLE_FRACTION * exact_changes[2].sum()
    is_absent = exact_changes[2] == 0  # the clean prediction cannot show how stable such a class's borders are
    observed_unstable_counts = np.minimum(clean_changes[:2].sum(axis=0), max_unstable_count)
    unstable_counts = np.where(is_absent, max_unstable_count, observed_unstable_counts)
    tolerated_counts = TOLERATED_PIXELS_PER_IMAGE * image_count + unstable_counts
    tolerances = ABSOLUTE_DROP_TOLERANCE + tolerated_counts / _compute_union(exact_changes)
    drops = np.stack(
        [changes[:2].sum(axis=0) / _compute_union(changes) for changes in (exact_changes, optimized_changes)]
    )
    is_inconsistent = np.ptp(drops, axis=0) > RELATIVE_DROP_TOLERANCE * drops.max(axis=0) + tolerances
    return next(iter(np.flatnonzero(is_inconsistent).tolist()), None)


def _compute_union(changes: np.ndarray) -> np.ndarray:
    _, added, area = changes
    return np.maximum(area + added, 1)
