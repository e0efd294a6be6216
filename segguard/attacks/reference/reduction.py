"""What Pointwise and SparseEvo share: start from noise that succeeds, then undo as much of it as they can."""

import math
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch import Tensor

from segguard.attacks.base import Edit, Search, Task, gather_colors
from segguard.attacks.regions import sum_by_class, to_device
from segguard.attacks.settings import ReductionSettings

RatioQuery = Generator[Edit, Any, Tensor]
BISECTION_STEPS = 7
INITIAL_DENSITY_RANGE = (4, 16)  # the start's density, in budgets


class Reduction:
    """One run at one success ratio. `mask` marks those of `pixels` that still have salt-and-pepper noise."""

    def __init__(self, task: Task, ratio: float, queries: int, adapt: bool, is_reported: bool) -> None:
        self.task, self.adapt = task, adapt
        self._is_reported = is_reported  # its progress is the attack's result so far
        self.remaining_queries = self.queries = queries - 1  # the last query scores the result
        self._order = task.uniform(task.regions.labels.numel())
        self._salt = task.create_extreme_colors(task.uniform(len(self._order)) < 0.5)
        self._clean_labels = task.view.sample_on_grid(task.regions.labels)
        self._ratio = torch.full((), ratio, device=task.image.device)
        self._caps = to_device(task.regions.quotas, task.image)

    def query_flip_ratio(self, edit: Edit) -> RatioQuery:
        labels = yield edit
        return (labels != self._clean_labels).float().mean()

    def _spend_query(self, edit: Edit) -> RatioQuery:
        self.remaining_queries -= 1
        return (yield from self.query_flip_ratio(edit))

    def _create_noise(self, pixels: Tensor) -> Edit:
        return Edit(pixels, self._salt[pixels, None].expand(-1, self.task.pixel_format.channel_count))

    def _select_by_density(self, logarithm: Tensor) -> Tensor:
        return (self._order < logarithm.exp()).nonzero()[:, 0]

    def initialize_noise(self) -> Search:
        """Bisect the logarithm of the noise's density, keeping the end that succeeds, else the densest."""
        budget = self.task.regions.limit / len(self._order)
        bounds = [min(1, factor * budget) for factor in INITIAL_DENSITY_RANGE] if self.adapt else [0.001, 1]
        low, high = (torch.full_like(self._ratio, math.log(bound)) for bound in bounds)
        for _ in range(min(BISECTION_STEPS, self.remaining_queries // 4)):
            middle = (low + high) / 2
            success = (yield from self._spend_query(self._create_noise(self._select_by_density(middle)))) >= self._ratio
            low, high = torch.where(success, low, middle), torch.where(success, middle, high)
        self._set_pixels(self._select_by_density(high))
        self._excess = high - math.log(budget)
        if self.adapt and self.remaining_queries:
            self._ratio = yield from self._spend_query(self._create_noise(self.pixels))

    def _set_pixels(self, pixels: Tensor) -> None:
        self.pixels = pixels
        self.mask = torch.ones_like(pixels, dtype=torch.bool)
        self._classes = self.task.regions.group[pixels]
        self._clean = gather_colors(self.task.image, pixels)
        self._noisy = self._create_noise(pixels).colours.contiguous()
        self.distance = (self._noisy.float() - self._clean).square().sum(1)

    def drop_restored_pixels(self) -> None:
        """Forget the pixels that are undone, so that queries cost less. This synchronizes with the device."""
        self._set_pixels(self.pixels[self.mask])

    def get_removable_mask(self) -> Tensor:
        """Return the noisy pixels that may be restored: when adapting, those of classes above their cap."""
        if not self.adapt:
            return self.mask
        totals = sum_by_class(self.mask[None], self._classes[None], len(self._caps))
        return self.mask & (totals > self._caps).index_select(0, self._classes)

    def query_success(self, mask: Tensor) -> RatioQuery:
        """Query a candidate. A failure lowers the ratio while the pixels fall too slowly for the budget."""
        if self._is_reported:
            self.task.best = self.project_to_budget
        flipped = yield from self._spend_query(Edit(self.pixels, torch.where(mask[:, None], self._noisy, self._clean)))
        success = flipped >= self._ratio
        if self.adapt:
            allowed = self.task.regions.limit * (self._excess * self.remaining_queries / self.queries).exp()
            lowered = torch.minimum(self._ratio, torch.lerp(self._ratio, flipped, 0.3))
            self._ratio = torch.where(self.mask.sum() > allowed, lowered, torch.maximum(self._ratio, flipped))
        return success

    def project_to_budget(self) -> Edit:
        """Drop any pixels over the caps, the smallest changes first. When adapting, new noise fills the budget."""
        priority = torch.zeros_like(self._order).index_copy_(0, self.pixels, self.mask * (1 + self.distance))
        pixels, noisy = self._create_noise(self.task.regions.project(priority + self._order))
        is_noisy = (priority[pixels, None] > 0) | self.adapt
        return Edit(pixels, torch.where(is_noisy, noisy, gather_colors(self.task.image, pixels)))


def sweep_success_ratios(task: Task, settings: ReductionSettings, reduce: Callable[[Reduction], Search]) -> Search:
    """Divide the queries among the success ratios, and keep the result that flips the most labels."""
    ratios = settings.success_ratio[: task.queries]
    max_ratio = -1.0
    for index, ratio in enumerate(ratios):
        run = Reduction(task, ratio, (task.queries + index) // len(ratios), settings.adapt, is_reported=not index)
        yield from run.initialize_noise()
        yield from reduce(run)
        result = run.project_to_budget()
        flipped = float((yield from run.query_flip_ratio(result)))
        if flipped > max_ratio:
            task.best, max_ratio = result, flipped
