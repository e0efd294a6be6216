"""sPGD (Zhong et al., arXiv 2405.05075): one gradient moves a dense perturbation and the scores that mask it."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from segguard.attacks.base import Task
from segguard.attacks.reference.sparse_gradient import PixelSelection
from segguard.attacks.settings import SpgdSettings
from segguard.attacks.white_box.batch import BatchSearch, ImageBatch
from segguard.attacks.white_box.loop import TINY, GradientLoop, StageSchedule, assign_where
from segguard.attacks.white_box.losses import BalancedMarginLoss, CrossEntropyLoss
from segguard.models.inference.fast_path import FastPath

COLOR_STEP = 63.75
SCORE_STEP = 0.25
PATIENCE = 3  # iterations with the same mask, after which the scores are drawn again
RESTART_OFFSET = 7919  # a prime: each restart takes the initial scores, rotated by a further multiple of it


def search(tasks: Sequence[Task], path: FastPath, settings: SpgdSettings) -> BatchSearch:
    batch = ImageBatch(tasks)
    ground_truth = batch.sample_ground_truth()
    loss = (
        BalancedMarginLoss(ground_truth, batch.num_classes)
        if settings.loss == "balanced"
        else CrossEntropyLoss(ground_truth)
    )
    loop = GradientLoop(batch, path, SpgdPerturbation(batch, settings.projected), loss)
    loop.track_results()
    yield from loop.run(tasks[0].queries)
    loop.require_gradients()


class SpgdPerturbation(PixelSelection):
    def __init__(self, batch: ImageBatch, is_projected: bool) -> None:
        super().__init__(batch)
        self._is_projected, self._pixel_count = is_projected, self.clean.shape[2]
        noise = self.draw_samples(lambda task: task.uniform(*self.clean.shape[1:]))
        self._colors = (self.clean + 255 * (2 * noise - 1)).clamp(0, 255)
        self._initial_scores = self.draw_samples(lambda task: task.normal(self._pixel_count))
        self._scores = self._initial_scores.clone()
        self._mask = self.project(F.softplus(self._scores), self._colors)
        self._stall_counts = torch.zeros_like(self._mask[:, 0])

    def update(self, gradient: Tensor, scores: Tensor, schedule: StageSchedule) -> None:
        gradient, soft_mask = self.backpropagate(gradient), self._scores.sigmoid()
        direction = soft_mask * (1 - soft_mask) * (gradient * (self._colors - self.clean)).sum(1)
        color_mask = self._mask if self._is_projected else soft_mask
        self._colors.add_((gradient * color_mask[:, None]).sign(), alpha=COLOR_STEP).clamp_(0, 255)
        self._scores.add_(F.normalize(direction, eps=TINY), alpha=SCORE_STEP * math.sqrt(self._pixel_count))

        rotation = (
            torch.arange(self._pixel_count, device=gradient.device) + RESTART_OFFSET * schedule.positions[:1].long()
        )
        fresh_scores = self._initial_scores.index_select(1, rotation[0] % self._pixel_count)
        assign_where(self._scores, self._stall_counts == PATIENCE, fresh_scores)
        mask = self.project(F.softplus(self._scores), self._colors)
        self._stall_counts.remainder_(PATIENCE).add_(1).mul_((mask == self._mask).all(1))
        self._mask.copy_(mask)
