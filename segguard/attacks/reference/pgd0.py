"""PGD0 (Croce and Hein, arXiv 1909.05040): gradient ascent, projected after each step onto the L0 budget."""

from collections.abc import Sequence

import torch
from torch import Tensor

from segguard.attacks.base import Task
from segguard.attacks.reference.sparse_gradient import PixelSelection
from segguard.attacks.settings import Pgd0Settings
from segguard.attacks.white_box.batch import BatchSearch, ImageBatch
from segguard.attacks.white_box.loop import TINY, GradientLoop, StageSchedule
from segguard.attacks.white_box.losses import CrossEntropyLoss
from segguard.models.inference.fast_path import FastPath


def search(tasks: Sequence[Task], path: FastPath, settings: Pgd0Settings) -> BatchSearch:
    batch = ImageBatch(tasks)
    perturbation = Pgd0Perturbation(batch, settings.step)
    loop = GradientLoop(batch, path, perturbation, CrossEntropyLoss(batch.sample_ground_truth()))
    loop.track_results()
    for first in range(0, tasks[0].queries, settings.iterations):
        perturbation.draw_random_start()
        yield from loop.run(min(settings.iterations, tasks[0].queries - first))
    loop.require_gradients()


class Pgd0Perturbation(PixelSelection):
    def __init__(self, batch: ImageBatch, step_size: float) -> None:
        super().__init__(batch)
        self._colors = torch.empty_like(self.clean)
        self._step_norm = step_size * batch.images[0].numel()  # `step_size` is the mean over all of the file's values

    def draw_random_start(self) -> None:
        self._project_colors(255 * self.draw_samples(lambda task: task.uniform(*self.clean.shape[1:])))

    def update(self, gradient: Tensor, scores: Tensor, schedule: StageSchedule) -> None:
        gradient = self.backpropagate(gradient)
        self._project_colors(
            self._colors + self._step_norm * gradient / gradient.abs().sum((1, 2), keepdim=True).clamp_min(TINY)
        )

    def _project_colors(self, colors: Tensor) -> None:
        clipped = colors.clamp(0, 255)
        # z² − (z − clip z)², factored so that a large step does not cancel in floating point.
        mask = self.project(((clipped - self.clean) * (2 * colors - self.clean - clipped)).sum(1), clipped)
        torch.lerp(self.clean, clipped, mask[:, None], out=self._colors)
