"""`auto` against an L∞ budget: signed gradient ascent with momentum (Dong et al., 2018, arXiv 1710.06081).

It follows SEA (Croce, Singh and Hein, 2024, arXiv 2306.12941) in ignoring misclassified pixels and in balancing the
classes. One run takes the place of SEA's three.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from segguard.attacks.base import MIOU, Task
from segguard.attacks.decision_based import linf as decision_based_linf
from segguard.attacks.settings import AttackSettings
from segguard.attacks.white_box.batch import BatchSearch, ImageBatch
from segguard.attacks.white_box.fallback import FALLBACK_FRACTION, run_with_fallback
from segguard.attacks.white_box.loop import TINY, BatchPerturbation, GradientLoop, StageSchedule
from segguard.attacks.white_box.losses import IouLoss
from segguard.attacks.white_box.objectives import attack_target_classes, count_class_steps
from segguard.models.inference.fast_path import FastPath

MOMENTUM = 0.5
STEP_SIZES = 1.5, 0.05  # of a stage's first and last step, in epsilons
CLASS_FRACTION = 0.12  # of the queries, for the target classes


def search(tasks: Sequence[Task], path: FastPath, settings: AttackSettings) -> BatchSearch:
    batch = ImageBatch(tasks)
    perturbation, loss = LinfPerturbation(batch, max(batch.budget.epsilon)), IouLoss(batch, steepens_tail=True)
    loop = GradientLoop(batch, path, perturbation, loss)
    class_steps = count_class_steps(batch, tasks[0].queries, CLASS_FRACTION)
    step_count = tasks[0].queries - 1 - class_steps
    clean = yield from loop.initialize(1 + step_count, batch.target_classes)
    fallback = partial(decision_based_linf.search, _settings=settings)
    fallback_steps = int(FALLBACK_FRACTION * step_count)
    yield from loop.run(step_count - fallback_steps, step_count)
    yield from run_with_fallback(loop, fallback_steps, fallback, clean.scores[:, MIOU])
    yield from attack_target_classes(loop, loss, class_steps)
    loop.require_gradients()


def compute_signed_step(direction: Tensor, gradient: Tensor, sizes: tuple[float, float], progress: Tensor) -> Tensor:
    """Add `gradient` to the running sum `direction`. Return a step along its sign."""
    direction.mul_(MOMENTUM).addcdiv_(gradient, gradient.abs().mean((1, 2), keepdim=True).clamp_min(TINY))
    return direction.sign().mul_(anneal_step_size(sizes, progress[..., None]))


def anneal_step_size(sizes: tuple[float, float], progress: Tensor) -> Tensor:
    """Fall along a cosine from the first of `sizes` to the last."""
    first, last = sizes
    return last + (first - last) / 2 * (1 + (math.pi * progress).cos())


class LinfPerturbation(BatchPerturbation):
    """One offset for each of the network's input pixels, added to all the file's pixels that lie in it."""

    smooths_relu = False

    def __init__(self, batch: ImageBatch, epsilon: int) -> None:
        self._batch, self._view, self.epsilon = batch, batch.view, epsilon
        self.offsets = torch.zeros_like(batch.inputs, dtype=torch.float16)  # in levels
        self._direction = torch.zeros_like(batch.inputs)
        self.parameters, self.optimizer_state = (self.offsets,), (self._direction,)
        self._mixing = (
            [axis.compute_mixing_matrix() for axis in self._view.axes] if self._view.mixes_input_pixels else None
        )

    def initialize(self, gradient: Tensor) -> None:
        self.offsets.copy_(self.epsilon * self.backpropagate(gradient).sign())

    def apply(self) -> Tensor:
        offsets = self._batch.pixel_format.quantize_levels(self.offsets.float())
        if self._mixing:
            rows, columns = self._mixing
            offsets = (rows @ offsets.unflatten(2, self._view.input_size) @ columns.T).flatten(2)
        return self._batch.pixel_format.round_levels(offsets.add_(self._batch.inputs)).clamp_(0, 255)

    def backpropagate(self, gradient: Tensor) -> Tensor:
        """Turn the gradient at the inputs into that at the offsets."""
        if not self._mixing:
            return gradient
        rows, columns = self._mixing
        return (rows.T @ gradient.unflatten(2, self._view.input_size) @ columns).flatten(2)

    def update(self, gradient: Tensor, scores: Tensor, schedule: StageSchedule) -> None:
        step = compute_signed_step(self._direction, self.backpropagate(gradient), STEP_SIZES, schedule.progress)
        self.offsets.copy_(step.mul_(self.epsilon).add_(self.offsets).clamp_(-self.epsilon, self.epsilon))

    def create_proposal(self, row: int, *parameters: Tensor) -> Tensor:
        pixel_format = self._batch.pixel_format
        changes = pixel_format.to_changes(parameters[0], self.epsilon).T.unflatten(0, self._view.input_size)
        return pixel_format.apply_changes(self._batch.tasks[row].image, self._view.upsample_values(changes))
