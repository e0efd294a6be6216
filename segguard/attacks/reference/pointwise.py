"""Pointwise (Schott et al., arXiv 1805.09190).

Undo the noise in random groups, which halve in size after every pass.
"""

import torch

from segguard.attacks.base import Search, Task
from segguard.attacks.reference.reduction import Reduction, sweep_success_ratios
from segguard.attacks.settings import PointwiseSettings


def _reduce_noise(run: Reduction) -> Search:
    # Smaller groups than these could not reach the budget before the queries run out.
    max_groups = max(2, run.queries // 10) if run.adapt else run.task.regions.labels.numel()
    groups = min(16, max_groups)
    while run.remaining_queries:
        run.drop_restored_pixels()
        group = (run.task.uniform(len(run.pixels)) * groups).int()
        for index in range(min(groups, run.remaining_queries)):
            candidate = run.mask & ~(run.get_removable_mask() & (group == index))
            success = yield from run.query_success(candidate)
            run.mask = torch.where(success, candidate, run.mask)
        groups = min(2 * groups, max_groups)


def search(task: Task, settings: PointwiseSettings) -> Search:
    return sweep_success_ratios(task, settings, _reduce_noise)
