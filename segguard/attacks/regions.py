"""An image's classes, and the pixel budget that each one gets."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from segguard.threats import Threat
from segguard.utils import limits

PRIORITY_BITS = 32
INDEX_BITS = 63 - PRIORITY_BITS - limits.MAX_CLASSES.bit_length()  # unused in a sort key, when groups are classes

# `torch.sort` also sorts indices. For values alone, NumPy's kernel is ten times as fast on a CPU.
torch.library.define("segguard::sort_values", "(Tensor keys) -> Tensor")
torch.library.impl("segguard::sort_values", "default", lambda keys: keys.sort().values)
torch.library.impl("segguard::sort_values", "cpu", lambda keys: torch.from_numpy(np.sort(keys.numpy())))
sort_values = torch.ops.segguard.sort_values


def apportion(total: int, weights: np.ndarray, caps: np.ndarray) -> np.ndarray:
    """Divide `total` in proportion to `weights`, by largest remainder, without exceeding `caps`."""
    counts = np.zeros_like(caps)
    while (remaining := total - counts.sum()) > 0 and (open_weights := weights * (counts < caps)).any():
        exact = remaining * open_weights / open_weights.sum()
        added = np.floor(exact).astype(int)
        added[np.argsort(added - exact, kind="stable")[: remaining - added.sum()]] += 1
        counts = np.minimum(counts + added, caps)
    return counts


def to_device(values: np.ndarray, like: Tensor) -> Tensor:
    """Copy a small host array to the device without synchronizing."""
    return torch.from_numpy(values).to(like.device, non_blocking=True)


def sum_by_class(values: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Sum …×H×W values over each class of label maps of the same shape."""
    values = values if values.is_floating_point() else values.int()
    # A row of sums for each row of the map keeps a GPU's atomic additions apart.
    return values.new_zeros(*labels.shape[:-1], num_classes).scatter_add_(-1, labels, values).sum(-2)


def argsort_by_group(groups: Tensor, priority: Tensor) -> Tensor:
    """Return the indices of a stable sort by group, and within each group by descending priority."""
    bits = priority.float().view(torch.int32)
    ascending = bits ^ ((bits >> 31) & 0x7FFFFFFF)  # integers in the order of the floats
    keys = (groups << PRIORITY_BITS) - ascending
    if len(keys) > 1 << INDEX_BITS:
        return keys.argsort(stable=True)
    indexed_keys = torch.arange(len(keys), device=keys.device).add_(keys, alpha=1 << INDEX_BITS)
    return sort_values(indexed_keys) & ((1 << INDEX_BITS) - 1)


def compute_top_positions(sizes: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the positions of the first `counts[k]` elements of each group k, in a sort by groups of these `sizes`."""
    skipped = np.cumsum(sizes - counts) - (sizes - counts)
    return np.arange(counts.sum()) + np.repeat(skipped, counts)


class Groups:
    """Elements in groups of known sizes, with a top-k within each group that does not synchronize with the device."""

    def __init__(self, group: Tensor, sizes: np.ndarray) -> None:
        self.group = group
        self.sizes = sizes

    @cached_property
    def members(self) -> Tensor:
        """All elements, group after group."""
        return self.group.short().argsort(stable=True)

    @cached_property
    def member_indices(self) -> Tensor:
        """Each element's index in `members`."""
        in_order = torch.arange(len(self.group), dtype=torch.int32, device=self.group.device)
        return torch.empty_like(in_order).scatter_(0, self.members, in_order)

    def count_by_group(self, elements: Tensor) -> Tensor:
        """Return how many of these elements each group contains."""
        return elements.new_zeros(len(self.sizes)).index_add_(0, self.group[elements], torch.ones_like(elements))

    def select_top(self, priority: Tensor, counts: np.ndarray) -> Tensor:
        """Return the `counts[k]` elements of highest priority in each group k, group after group."""
        positions = to_device(compute_top_positions(self.sizes, counts), self.group)
        return argsort_by_group(self.group, priority)[positions]


class Regions(Groups):
    """The clean prediction `labels`, and the groups of pixels that share a cap. Pixels are in row-major order.

    Group k is class k in `labels` or, if the budget caps the ground truth, in `annotation`, whose ignored pixels
    then form group `num_classes`.
    """

    def __init__(self, labels: Tensor, num_classes: int, budget: Threat, annotation: Tensor | None = None) -> None:
        self.labels, self.num_classes = labels, num_classes
        groups, group_count = labels.flatten(), num_classes
        if budget.has_ground_truth_caps and annotation is not None:
            groups, group_count = annotation.flatten().long() % (num_classes + 1), num_classes + 1
        super().__init__(groups, torch.bincount(groups, minlength=group_count).cpu().numpy())
        self.limit, self.caps = budget.compute_pixel_limits(self.sizes)
        self.quotas = apportion(self.limit, self.sizes, self.caps)  # a split that spends the whole budget

    def project(self, priority: Tensor) -> Tensor:
        """Return the `limit` pixels of highest priority that respect every class's cap."""
        pixels = self.select_top(priority, np.minimum(np.minimum(self.caps, self.sizes), self.limit))
        return pixels if len(pixels) <= self.limit else pixels[priority[pixels].topk(self.limit).indices]
