"""When `auto` replaces its search of an L0 perturbation by an occlusion (`attacks/occlusion.py`)."""

import math
from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from segguard.attacks.base import MIOU
from segguard.attacks.occlusion import can_occlude, compute_occlusion_priorities
from segguard.attacks.white_box.batch import ImageBatch
from segguard.attacks.white_box.loop import GradientLoop
from segguard.attacks.white_box.losses import IouLoss
from segguard.attacks.white_box.sparse import SparsePerturbation

MAX_RELATIVE_DROP = 0.18  # of the mIoU: a search that has achieved more is not replaced
DROP_FACTOR = 4  # an occlusion misclassifies about this many times the pixels that it covers


def compute_iou_priorities(batch: ImageBatch, loss: IouLoss) -> Tensor:
    """Each priority is the IoU drop of misclassifying one input pixel, averaged over its neighborhood."""
    grid, input_size = batch.view.grid, batch.view.input_size
    drops = loss.compute_clean_cell_values() * math.prod(grid) / math.prod(input_size)
    return compute_occlusion_priorities(F.interpolate(drops.unflatten(1, (1, *grid)), input_size))


class Occluder:
    """Restarts a row of `auto` as an occlusion, if that is estimated to beat the IoU drop of its search."""

    def __init__(
        self, loop: GradientLoop, loss: IouLoss, perturbation: SparsePerturbation, clean_scores: Tensor
    ) -> None:
        """The mIoU drop so far decides which rows are eligible. `clean_scores` is B×objectives."""
        assert loop.tracker is not None
        self._loop, self._loss, self._perturbation = loop, loss, perturbation
        self._clean_scores, self._best_scores = clean_scores, loop.tracker.scores
        relative_drops = 1 - self._best_scores[:, MIOU] / clean_scores[:, MIOU]
        self._is_eligible = (relative_drops < MAX_RELATIVE_DROP).cpu().numpy() & can_occlude(loop.batch.tasks[0])

    def start_stages(self, objectives: Mapping[int, int]) -> None:
        """Decide for these rows, whose objectives the loss has selected. This synchronizes with the device."""
        if not self._is_eligible.any():
            return
        priorities = compute_iou_priorities(self._loop.batch, self._loss)
        input_pixels, _, is_selected = occlusion = self._perturbation.project_occlusion(priorities)
        covered_drops = (priorities.gather(1, input_pixels) * is_selected.any(1)).sum(1, keepdim=True)
        is_better = (DROP_FACTOR * covered_drops > self._clean_scores - self._best_scores).tolist()
        is_occluded = {row: self._is_eligible[row] and is_better[row][index] for row, index in objectives.items()}
        self._perturbation.occlude(is_occluded, occlusion)
