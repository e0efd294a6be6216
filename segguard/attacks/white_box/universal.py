"""Fitting one perturbation to many images (Metzen et al., 2017, arXiv 1704.05712).

Each step is one of `GradientLoop` on a few training images, whose gradients are summed. The parameters have the
file's size, with channels last.
"""

import math
from collections.abc import Generator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from segguard.attacks.base import Task
from segguard.attacks.plan import PlannedAttack
from segguard.attacks.settings import AttackSettings, NoiseSettings
from segguard.attacks.white_box.batch import ImageBatch
from segguard.attacks.white_box.linf import anneal_step_size
from segguard.attacks.white_box.loop import TINY, BatchPerturbation, GradientLoop, StageSchedule
from segguard.attacks.white_box.losses import MIN_WEIGHT, TARGET_CLASS_WEIGHT, compute_margins
from segguard.models.inference.fast_path import FastPath
from segguard.threats.universal import UniversalPattern
from segguard.utils.pixel_format import MAX_LEVEL

MIN_STEPS = 200  # a step takes more than one image only if this many steps remain
MAX_STEP_IMAGES = 8

TEMPERATURE = 0.25  # of the loss's softmax, in mean margins of the first step
SATURATED_TEMPERATURE = 0.8  # at first, for the mIoU under L0 and patches, which can overcome larger margins
MIOU_AREA_PRIOR = 0.05  # of an image, added to each union, since what is fitted on a rare class generalizes less
CLASS_AREA_PRIOR = 0.002
COUNT_MOMENTUM = 0.9

MOMENTUM = 0.7
STEP_SIZES = 0.3, 0.025  # of the first and last step, as fractions of a value's range

INITIAL_EXCESS = 1.0  # an L∞ fit starts this many epsilons over its budget,
EXCESS_FRACTION = 0.6  # and is within it after this fraction of the steps

TILE_SIDE = 16  # in input pixels; a multiple of a typical network's stride
TILE_BLUR_RADIUS = 0.15  # of the image's side, so that sky and road get different textures
TILE_WEIGHT = 2.0

INITIAL_PIXEL_FACTOR = 6  # an L0 fit starts with this multiple of its budget,
MAX_INITIAL_SPARSITY = 0.1  # up to this fraction of the image,
PRUNING_FRACTION = 0.7  # and is within its budget after this fraction of the steps
SWAP_FRACTIONS = 0.2, 0.02  # of the selected pixels, in the first and last step

LOCATION_FRACTION = 0.1  # of the steps, for choosing the patch's location


def search(tasks: Sequence[Task], path: FastPath, planned: PlannedAttack) -> Generator[int, None, UniversalPattern]:
    """Spend `planned.queries` gradients in all on `tasks`, in shuffled epochs. Yield the query count of each step."""
    batch_size = min(max(planned.queries // MIN_STEPS, 1), MAX_STEP_IMAGES, len(tasks))
    step_count = planned.queries // batch_size
    epochs = [tasks[0].rng.permutation(len(tasks)) for _ in range(math.ceil(planned.queries / len(tasks)))]
    batch = ImageBatch(tasks[:batch_size])
    perturbation, loss = _PERTURBATIONS[planned.budget.kind](batch, step_count), PooledIouLoss(batch, planned)
    loop = GradientLoop(batch, path, perturbation, loss)
    loop.schedule = StageSchedule(batch, step_count)
    for indices in np.concatenate(epochs)[: step_count * batch_size].reshape(step_count, batch_size).tolist():
        perturbation.batch = loss.batch = ImageBatch([tasks[index] for index in indices])
        loop.step()
        yield batch_size
    loop.require_gradients()
    return perturbation.create_pattern()


def sample_pattern(task: Task, settings: AttackSettings) -> UniversalPattern:
    """Spend the whole budget at random, as `noise` does on one image."""
    assert isinstance(settings, NoiseSettings)
    perturbation = _PERTURBATIONS[task.budget.kind](ImageBatch([task]), step_count=1)
    perturbation.select_pixels(task.uniform(*task.view.size))
    perturbation.saturate_values(task.uniform(*task.image.shape) < {"random": 0.5, "hot": 1, "dead": 0}[settings.kind])
    return perturbation.create_pattern()


class PooledIouLoss:
    """The soft IoU of all training images together, linearized at running intersections and unions.

    The objective is the mIoU, the IoU of `planned.objective_classes` or, in an attack on objects, their recall.
    """

    def __init__(self, batch: ImageBatch, planned: PlannedAttack) -> None:
        self.batch, self._counts_false_positives = batch, not planned.attack.targets_objects
        is_miou = not planned.objective_classes
        is_target = batch.to_device([index in batch.target_classes for index in range(batch.num_classes)]).float()
        self._class_weights = 1 + (TARGET_CLASS_WEIGHT - 1) * is_target if is_miou else is_target
        self._area_prior = MIOU_AREA_PRIOR if is_miou else CLASS_AREA_PRIOR
        self._initial_temperature = SATURATED_TEMPERATURE if is_miou and batch.budget.kind != "linf" else TEMPERATURE
        self._margin_scale: Tensor | None = None
        self._mean_counts: Tensor | None = None

    def __call__(self, logits: Tensor, progress: Tensor) -> tuple[Tensor, Tensor]:
        ground_truth = self.batch.sample_ground_truth(self.batch.target_classes)
        classes, is_labeled = ground_truth.clamp_min(0), ground_truth >= 0
        margins, _ = compute_margins(logits, classes)
        if self._margin_scale is None:
            self._margin_scale = margins.detach().abs().mean().clamp_min(TINY)
        temperature = self._initial_temperature + (TEMPERATURE - self._initial_temperature) * progress[0]
        probabilities = (logits / (temperature * self._margin_scale)).softmax(1) * is_labeled[:, None]
        is_class = ground_truth[:, None] == torch.arange(logits.shape[1], device=logits.device)[:, None]
        intersections = (probabilities * is_class).mean((0, 2))
        unions = torch.where(is_class, 1, probabilities * self._counts_false_positives).mean((0, 2))
        counts = torch.stack([intersections, unions + self._area_prior]).detach()
        self._mean_counts = counts if self._mean_counts is None else counts.lerp(self._mean_counts, COUNT_MOMENTUM)
        mean_intersections, mean_unions = self._mean_counts
        ious = (intersections - mean_intersections / mean_unions * unions) / mean_unions
        scale = self._area_prior * classes.numel()  # gives gradients near 1 at the logits, far above the residual's
        residual = MIN_WEIGHT * (self._class_weights[classes] * is_labeled * margins).sum()  # if the softmax saturates
        return -scale * (self._class_weights * ious).sum() - residual, logits.new_zeros(len(logits), 1)


class SharedPerturbation(BatchPerturbation):
    """Colors at the pixels of one mask, for all rows. `batch` is replaced before each step."""

    def __init__(self, batch: ImageBatch, step_count: int) -> None:
        self.batch, self._step_count, self._step_index = batch, step_count, 0
        self._view, self._pixel_format = batch.view, batch.pixel_format
        self._bounds = 0, MAX_LEVEL
        self._values = torch.zeros_like(batch.tasks[0].image, dtype=torch.float32)  # in levels
        self._direction = torch.zeros_like(self._values)
        self._mask = torch.zeros_like(self._values[..., :1], dtype=torch.bool)

    def select_pixels(self, scores: Tensor) -> None:
        """Set the mask to the pixels with the largest sum of the H×W `scores` that the budget allows."""

    def saturate_values(self, is_maximum: Tensor) -> None:
        self._values.copy_(torch.where(is_maximum, self._bounds[1], self._bounds[0]))

    def create_pattern(self) -> UniversalPattern:
        colors = self._pixel_format.to_values(self._values).int() * self._mask
        return UniversalPattern(colors.cpu().numpy(), self._mask[..., 0].cpu().numpy())

    def create_proposal(self, row: int, *parameters: Tensor) -> Tensor:
        raise NotImplementedError("the result is one pattern for all rows")

    def apply(self) -> Tensor:
        self._images = self._pixel_format.to_levels(torch.stack([task.image for task in self.batch.tasks]))
        with torch.enable_grad():
            self._perturbed = self._perturb_images(self._pixel_format.quantize_levels(self._values)).requires_grad_()
            self._inputs = torch.stack([self._view.resize_image(image).flatten(0, 1).T for image in self._perturbed])
        return self._pixel_format.round_levels(self._inputs.detach())

    def update(self, gradient: Tensor, scores: Tensor, schedule: StageSchedule) -> None:
        (gradients,) = torch.autograd.grad(self._inputs, self._perturbed, _normalize_rows(gradient))
        self._step_index += 1
        self._update_parameters(gradients, self._step_index / self._step_count)

    def _perturb_images(self, values: Tensor) -> Tensor:
        return torch.where(self._mask, values, self._images)

    def _update_parameters(self, gradients: Tensor, progress: float) -> None:
        """Take a signed step with momentum along the B×H×W×C `gradients`."""
        minimum, maximum = self._bounds
        step_size = (maximum - minimum) * anneal_step_size(
            STEP_SIZES, torch.tensor(progress, dtype=torch.float64)
        ).item()
        self._direction.mul_(MOMENTUM).add_(gradients.sum(0))
        self._values.add_(self._direction.sign(), alpha=step_size).clamp_(minimum, maximum)


class SharedOffsets(SharedPerturbation):
    """An L∞ perturbation, whose values are offsets to every pixel."""

    smooths_relu = False

    def __init__(self, batch: ImageBatch, step_count: int) -> None:
        super().__init__(batch, step_count)
        self._epsilon = max(batch.budget.epsilon)
        self._bounds = -self._epsilon, self._epsilon
        self._previous_gradient = torch.zeros_like(batch.inputs[0]).flatten()

    def create_pattern(self) -> UniversalPattern:
        return UniversalPattern(self._pixel_format.to_changes(self._values, self._epsilon).int().cpu().numpy())

    def update(self, gradient: Tensor, scores: Tensor, schedule: StageSchedule) -> None:
        """Add the gradient's locally periodic part, which generalizes best, as far as consecutive images disagree."""
        gradient = _normalize_rows(gradient)
        total = gradient.sum(0).flatten()
        disagreement = 1 - F.cosine_similarity(total, self._previous_gradient, dim=0).relu()
        self._previous_gradient = total
        periodic = _blur_across_tiles(gradient.unflatten(2, self._view.input_size)).flatten(2)
        super().update(gradient + TILE_WEIGHT * disagreement**2 * _normalize_rows(periodic), scores, schedule)

    def _perturb_images(self, values: Tensor) -> Tensor:
        return (self._images + values).clamp_(0, MAX_LEVEL)

    def _update_parameters(self, gradients: Tensor, progress: float) -> None:
        bound = self._epsilon * (1 + INITIAL_EXCESS * max(1 - progress / EXCESS_FRACTION, 0))
        self._bounds = -bound, bound
        super()._update_parameters(gradients, progress)


class SharedPixels(SharedPerturbation):
    """Stuck pixels, selected by their mean gain over all steps.

    The gradient at a clean pixel says little about the effect of saturating it. So the fit starts with many more
    pixels than its budget, and prunes them.
    """

    def __init__(self, batch: ImageBatch, step_count: int) -> None:
        super().__init__(batch, step_count)
        task, area = batch.tasks[0], self._mask.numel()
        self._max_count = batch.budget.compute_pixel_limits([area])[0]
        self._initial_factor = np.clip(MAX_INITIAL_SPARSITY * area / max(self._max_count, 1), 1, INITIAL_PIXEL_FACTOR)
        self._gradient_sum = torch.zeros_like(self._values)
        self._clean_sum = torch.zeros_like(self._values[..., 0])  # of gradient · clean color
        self._select_largest(task.uniform(area), self._count_pixels(progress=0))
        self.saturate_values(task.uniform(*self._values.shape) < 0.5)

    def select_pixels(self, scores: Tensor) -> None:
        self._select_largest(scores.flatten(), self._max_count)

    def _update_parameters(self, gradients: Tensor, progress: float) -> None:
        super()._update_parameters(gradients, progress)
        self.smooths_relu = not self.smooths_relu  # BPDA suits the new pixels, and the true derivative the selected
        gradients = gradients / gradients.square().mean((1, 2, 3), keepdim=True).sqrt().clamp_min(TINY)
        self._gradient_sum += gradients.sum(0)
        self._clean_sum += (gradients * self._images).sum((0, 3))
        self._values.copy_(torch.where(self._mask, self._values, MAX_LEVEL * (self._gradient_sum > 0)))
        gains = ((self._gradient_sum * self._values).sum(2) - self._clean_sum).flatten()
        (first, last), count = SWAP_FRACTIONS, self._count_pixels(progress)
        retained_count = int(count * (1 - first * (last / first) ** progress))
        retained = gains.masked_fill(~self._mask.flatten(), -torch.inf).topk(retained_count).indices
        self._select_largest(gains.index_fill_(0, retained, torch.inf), count)

    def _count_pixels(self, progress: float) -> int:
        return round(self._max_count * self._initial_factor ** max(1 - progress / PRUNING_FRACTION, 0))

    def _select_largest(self, scores: Tensor, count: int) -> None:
        self._mask.view(-1).zero_().index_fill_(0, scores.topk(count).indices, True)


class SharedPatch(SharedPerturbation):
    """One square, behind the critical classes. The first steps are on clean images, and choose its location."""

    def __init__(self, batch: ImageBatch, step_count: int) -> None:
        super().__init__(batch, step_count)
        self._sensitivities = torch.zeros_like(self._values[..., 0])

    def select_pixels(self, scores: Tensor) -> None:
        side = self.batch.budget.compute_side_length(self._view.size)
        table, window = F.pad(scores.double().cumsum(0).cumsum(1), (1, 0, 1, 0)), max(side, 1)
        row_sums = table[window:] - table[:-window]
        sums = row_sums[:, window:] - row_sums[:, :-window]
        top, left = divmod(int(sums.argmax()), sums.shape[1])
        self._mask[top : top + side, left : left + side] = True

    def _perturb_images(self, values: Tensor) -> Tensor:
        self._is_protected = torch.stack([task.protected for task in self.batch.tasks])[..., None]
        return torch.where(self._mask & ~self._is_protected, values, self._images)

    def _update_parameters(self, gradients: Tensor, progress: float) -> None:
        gradients = gradients * ~self._is_protected
        location_steps = math.ceil(LOCATION_FRACTION * self._step_count)
        if self._step_index > location_steps:
            super()._update_parameters(_normalize_rows(gradients * self._mask), progress)
            return
        self._sensitivities += gradients.abs().sum((0, 3))
        self._values += gradients.sum(0)
        if self._step_index == location_steps:
            self.select_pixels(self._sensitivities)
            self.saturate_values(self._values > 0)


def _normalize_rows(gradient: Tensor) -> Tensor:
    return gradient / gradient.abs().mean(tuple(range(1, gradient.dim())), keepdim=True).clamp_min(TINY)


def _blur_across_tiles(planes: Tensor) -> Tensor:
    """Replace each pixel of B×C×H×W `planes` by a weighted sum of those at the same offset in nearby tiles."""
    for _ in range(2):  # along the rows, and then along the columns
        length = planes.shape[-1]
        tiles = F.pad(planes, (0, -length % TILE_SIDE)).unflatten(-1, (-1, TILE_SIDE))
        positions = torch.arange(tiles.shape[-2], device=planes.device) / tiles.shape[-2]
        kernel = (-(positions[:, None] - positions).abs() / TILE_BLUR_RADIUS).exp()
        planes = (kernel @ tiles).flatten(-2)[..., :length].mT
    return planes


_PERTURBATIONS: dict[str, type[SharedPerturbation]] = {
    "linf": SharedOffsets,
    "sparse": SharedPixels,
    "patch": SharedPatch,
}
