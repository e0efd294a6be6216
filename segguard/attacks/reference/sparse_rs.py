"""Sparse-RS (Croce et al., arXiv 2006.12834).

Random search that redraws a shrinking fraction of its best candidate's pixels.
"""

from bisect import bisect_left
from collections.abc import Generator

import torch
from torch import Tensor

from segguard.attacks.base import Search, Task
from segguard.attacks.reference.accumulation import CommittedState, Step, accumulate
from segguard.attacks.settings import SparseRsSettings

# The published schedule, over 10,000 iterations: up to each bound, alpha is divided by its divisor.
_BOUNDS = (50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_DIVISORS = (2, 4, 5, 6, 8, 10, 12, 15, 20)


class SparseRsStep(Step):
    def __init__(self, state: CommittedState, alpha: float) -> None:
        super().__init__(state, state.divide_budget_evenly())
        self._alpha = alpha
        self._best = self._last = state.sample_pixels(self.counts), self.task.corners(self.count)

    def propose_pixels(self, progress: float) -> tuple[Tensor, Tensor]:
        if progress:
            fraction = self._alpha / _DIVISORS[bisect_left(_BOUNDS, int(10_000 * progress))]
            redrawn = self.task.uniform(self.count).topk(max(1, int(fraction * self.count))).indices
            pixels, colors = self._best
            moved = self.state.sample_pixels(self.counts)[redrawn]
            is_duplicate = torch.isin(moved, pixels, assume_unique=True)
            self._last = (
                pixels.index_copy(0, redrawn, torch.where(is_duplicate, pixels[redrawn], moved)),
                colors.index_copy(0, redrawn, self.task.corners(len(redrawn))),
            )
        return self._last

    def observe_rewards(self, rewards: Tensor, improved: Tensor, best: Tensor) -> Generator[None]:
        pixels, colors = (torch.where(improved, new, old) for new, old in zip(self._last, self._best, strict=True))
        self._best = pixels, colors
        yield from ()


def search(task: Task, settings: SparseRsSettings) -> Search:
    return accumulate(task, settings, lambda state: SparseRsStep(state, settings.alpha))
