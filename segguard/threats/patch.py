"""The patch threat: one square of any content, which covers no pixel of a critical class."""

import math
from bisect import bisect_left

import numpy as np
from pydantic import Field

from segguard.config.base import Queries, UnitFraction
from segguard.threats.base import CleanSample, Perturbation, Threat
from segguard.threats.sparse import compute_max_pixel_count

PATCH_FRACTIONS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05)


class PatchThreat(Threat):
    kind = "patch"
    is_thread_safe = True
    supports_universal = True
    protects_critical_classes = True

    patch: UnitFraction = Field(gt=0)
    """The maximum fraction of an image that the square may cover."""
    queries: Queries
    """Model calls per image and attack, the clean one included."""

    def compute_side_length(self, size: tuple[int, ...]) -> int:
        """Return the maximum side length of the square on an image of `size` (height, width)."""
        height, width = size[:2]
        return min(math.isqrt(compute_max_pixel_count(self.patch, height * width)), height, width)

    def describe(self) -> str:
        return f"one patch on {100 * self.patch:.3g}% of the image"

    def ladder(self) -> list[Threat]:
        return [self.model_copy(update={"patch": fraction}) for fraction in PATCH_FRACTIONS]

    def allows_changes(self, sample: CleanSample) -> bool:
        return self.compute_side_length(sample.image.shape) > 0 and not sample.protected_mask.all()

    def excess(self, perturbation: Perturbation, sample: CleanSample) -> str | None:
        if not len(perturbation.pixels):
            return None
        rows, columns = np.divmod(perturbation.pixels, sample.image.shape[1])
        side_length = 1 + int(max(np.ptp(rows), np.ptp(columns)))
        max_side_length = self.compute_side_length(sample.image.shape)
        if side_length > max_side_length:
            return f"its patch is {side_length} pixels across, of {max_side_length} allowed"
        # A universal patch cannot move, so it lies behind the critical classes.
        covered = (
            (rows, columns) if self.universal else np.s_[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
        )
        covered_count = int(sample.protected_mask[covered].sum())
        return f"its patch covers {covered_count} pixels of a critical class" if covered_count else None

    def project(self, image: np.ndarray, sample: CleanSample) -> np.ndarray:
        """Keep the square that contains the most changed pixels, among the largest that cover no critical class."""
        perturbation = Perturbation(sample.image, image)
        if not self.excess(perturbation, sample):
            return image
        projected = sample.image.copy()
        if self.allows_changes(sample):
            side, is_allowed = find_unprotected_squares(sample.protected_mask, self.compute_side_length(image.shape))
            changed_counts = np.where(is_allowed, compute_window_sums(perturbation.mask, side), -1)
            top, left = np.unravel_index(changed_counts.argmax(), changed_counts.shape)
            projected[top : top + side, left : left + side] = image[top : top + side, left : left + side]
        return projected


def find_unprotected_squares(protected_mask: np.ndarray, max_side_length: int) -> tuple[int, np.ndarray]:
    """Return the largest side length of a square with no protected pixel, and a mask of such squares' top left corners.

    At least one pixel of `protected_mask` must be false.
    """

    def find_corners(side_length: int) -> np.ndarray:
        return compute_window_sums(protected_mask, side_length) == 0

    if (corners := find_corners(max_side_length)).any():
        return max_side_length, corners
    side_length = bisect_left(range(1, max_side_length), True, key=lambda length: not find_corners(length).any())
    return side_length, find_corners(side_length)


def compute_window_sums(values: np.ndarray, side: int) -> np.ndarray:
    """Count the true `values` in every square of `side` pixels, indexed by its top left corner."""
    import cv2  # not at the top, since loading a policy imports this module

    integral = cv2.integral(values.astype(np.uint8))
    return integral[side:, side:] - integral[:-side, side:] - integral[side:, :-side] + integral[:-side, :-side]
