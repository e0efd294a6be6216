"""Top-k selection within groups, for a whole batch: one sort by (group, score), and a comparison of ranks."""

import numpy as np
import torch
from torch import Tensor

from segguard.attacks.regions import compute_top_positions, sort_values
from segguard.attacks.white_box.batch import ImageBatch
from segguard.attacks.white_box.losses import sum_by_group

SCORE_BITS = 22  # of a sort key: the leading bits of a non-negative fp32 score
_DROPPED_BITS = 31 - SCORE_BITS
_MAX_SCORE = (1 << SCORE_BITS) - 1


class GroupTopK:
    """Selects the highest scores in fixed groups. Each result has a fixed slot, so no shape depends on the scores."""

    def __init__(self, batch: ImageBatch, groups: Tensor, max_counts: np.ndarray) -> None:
        """`groups` is B×M, and `max_counts` has each row's k for each group. This synchronizes with the device."""
        sizes = sum_by_group(groups, torch.ones_like(groups), max_counts.shape[1]).cpu().numpy()
        counts = np.minimum(max_counts, sizes)
        self.slot_counts = counts.sum(1)
        positions = np.zeros((len(groups), max(self.slot_counts.max(), 1)), np.int64)
        for row, (row_sizes, row_counts) in enumerate(zip(sizes, counts, strict=True)):
            positions[row, : row_counts.sum()] = compute_top_positions(row_sizes, row_counts)
        self._positions = batch.to_device(positions)
        self.is_slot = batch.to_device(np.arange(positions.shape[1]) < self.slot_counts[:, None])  # not padding
        self._index_bits = groups.shape[1].bit_length()
        indices = torch.arange(groups.shape[1], device=groups.device)
        self._base_keys = _create_base_keys(groups, self._index_bits) + indices

    def select(self, scores: Tensor) -> Tensor:
        """Return the B×slots indices of the highest non-negative `scores`, group after group."""
        sorted_keys = sort_values(_create_keys(self._base_keys, scores, self._index_bits))
        return sorted_keys.gather(1, self._positions) & (1 << self._index_bits) - 1


def rank_within_groups(groups: Tensor, scores: Tensor, share_ties: bool = False) -> Tensor:
    """Return how many entries of its group precede each entry. On a tie, the lower index does, unless they share."""
    index_bits = 0 if share_ties else groups.shape[1].bit_length()
    base_keys = _create_base_keys(groups, index_bits)
    keys = _create_keys(base_keys, scores, index_bits)
    if not share_ties:
        keys += torch.arange(groups.shape[1], device=groups.device)
    sorted_keys = sort_values(keys)
    group_starts = torch.searchsorted(sorted_keys, base_keys - (_MAX_SCORE << index_bits))
    return torch.searchsorted(sorted_keys, keys) - group_starts


def _create_base_keys(groups: Tensor, index_bits: int) -> Tensor:
    """Return the sort keys for a score of zero, which is the last of its group."""
    return groups << SCORE_BITS + index_bits


def _create_keys(base_keys: Tensor, scores: Tensor, index_bits: int) -> Tensor:
    leading_bits = scores.abs().view(torch.int32) >> _DROPPED_BITS  # integers in the order of the scores
    return torch.sub(base_keys, leading_bits, alpha=1 << index_bits)
