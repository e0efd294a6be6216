"""Counting one class's false-positive regions on the device, as the objective of `fabricate`.

This estimates `metrics.objects.count_false_positives` at a lower resolution, and without a synchronization.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

LABELING_ITERATIONS = 6  # each merges adjacent partial regions; only a long and winding region needs more


class ConnectedRegions:
    """The 8-connected regions of B×h×w masks, labeled by hooking and pointer jumping (Shiloach and Vishkin, 1982)."""

    def __init__(self, is_inside: Tensor) -> None:
        self._is_inside = is_inside
        cell_ids = torch.arange(1, is_inside[0].numel() + 1, device=is_inside.device)
        self._ids = cell_ids * is_inside.flatten(1)  # that of the region's last cell, and 0 for the background
        for _ in range(LABELING_ITERATIONS):
            neighbor_ids = (dilate_map(self._ids.view_as(is_inside)) * is_inside).flatten(1)
            parents = F.pad(neighbor_ids, (1, 0)).scatter_reduce_(1, self._ids, neighbor_ids, "amax")
            parents = parents.gather(1, parents)
            self._ids = parents.gather(1, parents[:, 1:])
        self.is_root = (self._ids == cell_ids).view_as(is_inside)  # true for one cell of each region

    def sum_over_regions(self, values: Tensor | float) -> Tensor:
        """Give each cell the sum of `values` over its region, and the background 0."""
        values = (values * self._is_inside).flatten(1).float()
        totals = values.new_zeros(len(values), 1 + values.shape[1]).scatter_add_(1, self._ids, values)
        return totals.gather(1, self._ids).view_as(self._is_inside)

    def compute_false_positive_areas(self, cell_areas: Tensor | float, is_expected: Tensor) -> Tensor:
        """Give each cell its region's area, or 0 if the region overlaps `is_expected`."""
        return self.sum_over_regions(cell_areas) * (self.sum_over_regions(is_expected) == 0)


def dilate_map(values: Tensor, radius: int = 1) -> Tensor:
    """Return the maximum within `radius` of each cell of non-negative …×h×w `values`."""
    for _ in range(radius):
        padded = F.pad(values, (1, 1, 1, 1))
        rows = padded[..., :-2, :].maximum(padded[..., 1:-1, :]).maximum(padded[..., 2:, :])
        values = rows[..., :-2].maximum(rows[..., 1:-1]).maximum(rows[..., 2:])
    return values
