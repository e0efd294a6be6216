"""The convex relaxation of an L0 budget, searched by Frank-Wolfe steps (Jaggi, 2013).

Replacing a whole pixel changes the network too much for the gradient to predict the effect. A relaxed region is
queried with the running average of its candidates, in which many pixels are changed in part. Each candidate is then
selected anew, and when the relaxation ends, the average is rounded to the pixels that contribute most.
"""

import numpy as np
import torch
from torch import Tensor

from segguard.attacks.white_box.loop import StageSchedule
from segguard.attacks.white_box.sparse import SparsePerturbation

CANDIDATE_WEIGHT = 0.4  # of the newest candidate, in the running average


class RelaxedPerturbation(SparsePerturbation):
    """A relaxed query can exceed the budget, so its score must never select a result."""

    def divide_into_regions(self, regions: Tensor, max_counts: np.ndarray) -> None:
        super().divide_into_regions(regions, max_counts)
        self.is_relaxed = torch.zeros_like(self.pixel_counts, dtype=torch.bool)  # B×regions, in the next query
        self._was_relaxed = self.is_relaxed.clone()  # in the last one
        self._average = self.batch.inputs.clone()

    def apply(self) -> Tensor:
        self._was_relaxed.copy_(self.is_relaxed)
        weights = torch.where(self.is_relaxed, CANDIDATE_WEIGHT, 1).gather(1, self._regions)
        return self._average.lerp_(super().apply(), weights[:, None]).clone()

    def _compute_priorities(self, gain: Tensor, is_current: Tensor, schedule: StageSchedule) -> Tensor:
        is_swapped = ~self.is_relaxed.gather(1, self.get_slot_regions())
        priorities = super()._compute_priorities(gain, is_current & is_swapped, schedule)
        contributions = ((self._average - self.batch.inputs) * self._direction).sum(1)
        is_rounded = self._was_relaxed & ~self.is_relaxed
        return torch.where(is_rounded.gather(1, self._regions), contributions, priorities)
