"""Pixle (Pomponi et al., arXiv 2202.02236).

The colors of a small square of the clean image, copied to random pixels.
"""

import math

from torch import Tensor

from segguard.attacks.base import Search, Task
from segguard.attacks.reference.accumulation import Step, accumulate
from segguard.attacks.settings import PixleSettings


class PixleStep(Step):
    def propose_pixels(self, progress: float) -> tuple[Tensor, Tensor]:
        image, rng = self.task.image, self.task.rng
        height, width = image.shape[:2]
        rows = min(max(math.ceil(math.sqrt(self.count)), math.ceil(self.count / width)), height)
        columns = math.ceil(self.count / rows)
        top, left = rng.integers(height - rows + 1), rng.integers(width - columns + 1)
        square = image[top : top + rows, left : left + columns]
        return self.state.sample_pixels(self.counts), square.flatten(0, 1)[: self.count]


def search(task: Task, settings: PixleSettings) -> Search:
    return accumulate(task, settings, lambda state: PixleStep(state, state.divide_budget_evenly()))
