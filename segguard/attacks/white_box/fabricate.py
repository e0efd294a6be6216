"""White-box `fabricate`: as many separate false-positive regions of a class as possible.

It is one loss, on the perturbation of each threat model.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from segguard.attacks.base import Extra, Task
from segguard.attacks.false_positives import ConnectedRegions, dilate_map
from segguard.attacks.settings import AttackSettings
from segguard.attacks.white_box.batch import BatchSearch, ImageBatch
from segguard.attacks.white_box.linf import LinfPerturbation
from segguard.attacks.white_box.loop import TINY, GradientLoop
from segguard.attacks.white_box.losses import MIN_WEIGHT, compute_margins
from segguard.attacks.white_box.patch import PatchPerturbation, optimize_patch
from segguard.attacks.white_box.sparse import SparsePerturbation
from segguard.attacks.white_box.styles import DETECTION_STEPS, StyleSelector, detect_input_filters
from segguard.models.inference.fast_path import FastPath

SEED_AREA = 8  # the minimum area of a region, in cells of the loss's map. A seed has 3×3 cells
SEED_SPACING = 4  # in cells: a seed is the highest margin within this radius
CLEARANCE = 3  # in cells, between a seed's center and any other region of the class
MIN_ANNOTATED_FRACTION = 0.9  # of a seed, since ignored pixels add nothing to an area
TEMPERATURE = 0.02  # of the class's clean mean margin: how soon a cell on the intended side stops counting
SEED_RANGE = 0.3  # in the same unit: a seed's weight falls by e for each such distance below the best incomplete one
SEPARATION_WEIGHT = 0.3  # of a cell outside the seeds, which would join two regions
RETENTION_WEIGHT = 0.05  # of a cell of a seed that is predicted as the class already
JITTER = 1e-4  # separates the seeds on a plateau


def search(tasks: Sequence[Task], path: FastPath, _settings: AttackSettings) -> BatchSearch:
    """Divide the queries evenly between the target classes. The last one's result is `task.best`."""
    batch = ImageBatch(tasks)
    extras: list[list[Extra]] = [[] for _ in tasks]
    for index, target_class in enumerate(batch.target_classes):
        if query_count := (tasks[0].queries + index) // len(batch.target_classes):
            yield from _OPTIMIZERS[batch.budget.kind](batch, path, FalsePositiveLoss(batch, target_class), query_count)
            for task, task_extras in zip(tasks, extras, strict=True):
                task.extras = task_extras.copy()
                task_extras.append(Extra(task.best, target_class))


class FalsePositiveLoss:
    """Raises the class's margin at seeds, which are its local maxima, and lowers it between them.

    Seeds that are nearest to the decision boundary have the most weight. The score is the negated region count. The
    first logits must be the clean ones.
    """

    def __init__(self, batch: ImageBatch, target_class: int) -> None:
        view, self._min_area = batch.view, batch.tasks[0].min_object_area
        scale = min(math.sqrt(SEED_AREA / self._min_area), view.input_size[0] / view.size[0])
        height, width = (max(round(scale * side), 1) for side in view.size)
        self._grid, self._size = view.grid, (height, width)
        self._classes = torch.full((len(batch), math.prod(view.grid)), target_class, device=batch.device)
        expected, annotated = [], []
        for row, task in enumerate(batch.tasks):
            ground_truth = batch.get_ground_truth(row)
            is_expected = (ground_truth == target_class) | (task.regions.labels == target_class)
            expected.append(F.adaptive_max_pool2d(is_expected[None].float(), self._size)[0] > 0)
            annotated.append(F.adaptive_avg_pool2d((ground_truth >= 0)[None].float(), self._size)[0])
        self._is_expected, annotated_fractions = torch.stack(expected), torch.stack(annotated)
        self._cell_areas = annotated_fractions * math.prod(view.size) / math.prod(self._size)
        is_annotated = F.avg_pool2d(annotated_fractions, 3, stride=1, padding=1) > MIN_ANNOTATED_FRACTION
        self._is_allowed = is_annotated & ~dilate_map(self._is_expected, CLEARANCE)
        self._jitter = JITTER * torch.stack([task.uniform(*self._size) for task in batch.tasks])
        self._clean_margin: Tensor | None = None
        self._clean_weights: Tensor | None = None

    def __call__(self, logits: Tensor, progress: Tensor) -> tuple[Tensor, Tensor]:
        margins = self._compute_relative_margins(logits)
        values = margins.detach()
        regions = ConnectedRegions(values > 0)
        areas = regions.compute_false_positive_areas(self._cell_areas, self._is_expected)
        is_complete = areas >= self._min_area
        is_seed, seed_weights, best_margin = self._select_seeds(values, is_complete)
        is_negative = (-values / TEMPERATURE).sigmoid()
        needs_split = regions.sum_over_regions(is_seed) > (areas > 0)  # with two seeds, or one and a real object
        is_between = needs_split & (seed_weights == 0) & ~self._is_expected
        weights = seed_weights * (is_negative + RETENTION_WEIGHT) - SEPARATION_WEIGHT * is_between
        if self._clean_weights is None:
            self._clean_weights = seed_weights
        region_counts = (is_complete & regions.is_root).sum((1, 2))
        loss = (weights * margins).sum() + MIN_WEIGHT * margins.mean((1, 2)).sum()
        return loss, -(region_counts + best_margin.sigmoid())[:, None]

    def compute_soft_scores(self, logits: Tensor) -> Tensor:
        """Return each row's weighted distance of the clean image's seeds from the decision boundary."""
        assert self._clean_weights is not None
        return (self._clean_weights * (-self._compute_relative_margins(logits)).relu()).sum((1, 2))

    def _select_seeds(self, margins: Tensor, is_complete: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the seeds' centers, each cell's weight as a part of a seed, and the best incomplete seed's margin."""
        smoothed = F.avg_pool2d(margins, 3, stride=1, padding=1, count_include_pad=False)
        is_candidate = self._is_allowed & (is_complete | ~dilate_map(is_complete, CLEARANCE))
        heights = (smoothed.sigmoid() + self._jitter) * is_candidate
        is_seed = is_candidate & (heights == dilate_map(heights, SEED_SPACING))
        best_margin = smoothed.masked_fill(~is_seed | is_complete, -math.inf).amax((1, 2))
        distances = (best_margin.clamp_max(0)[:, None, None] - smoothed).clamp_min(0)
        return is_seed, dilate_map(is_seed * (-distances / SEED_RANGE).exp().clamp_min(MIN_WEIGHT)), best_margin

    def _compute_relative_margins(self, logits: Tensor) -> Tensor:
        margins = compute_margins(logits, self._classes)[0].unflatten(1, self._grid)
        if self._clean_margin is None:
            self._clean_margin = margins.detach().abs().mean((1, 2), keepdim=True).clamp_min(TINY)
        return F.interpolate((margins / self._clean_margin)[:, None], self._size, mode="bilinear")[:, 0]


def _optimize_sparse(batch: ImageBatch, path: FastPath, loss: FalsePositiveLoss, query_count: int) -> BatchSearch:
    perturbation = SparsePerturbation(batch)
    loop = GradientLoop(batch, path, perturbation, loss)
    clean, step_count, baselines = (yield from loop.initialize(query_count)), query_count - 1, {}
    if step_count > DETECTION_STEPS:
        baselines = yield from detect_input_filters(loop, perturbation, clean, loss.compute_soft_scores)
        step_count -= DETECTION_STEPS
    yield from StyleSelector(perturbation, baselines, step_count // 2).run(loop, loss.compute_soft_scores, step_count)
    loop.require_gradients()


def _optimize_linf(batch: ImageBatch, path: FastPath, loss: FalsePositiveLoss, query_count: int) -> BatchSearch:
    loop = GradientLoop(batch, path, LinfPerturbation(batch, max(batch.budget.epsilon)), loss)
    yield from loop.initialize(query_count)
    yield from loop.run(query_count - 1)
    loop.require_gradients()


def _optimize_patch(batch: ImageBatch, path: FastPath, loss: FalsePositiveLoss, query_count: int) -> BatchSearch:
    return optimize_patch(GradientLoop(batch, path, PatchPerturbation(batch), loss), query_count)


_OPTIMIZERS: dict[str, Callable[[ImageBatch, FastPath, FalsePositiveLoss, int], BatchSearch]] = {
    "sparse": _optimize_sparse,
    "linf": _optimize_linf,
    "patch": _optimize_patch,
}
