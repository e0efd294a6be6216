"""What a white-box search maximizes. Each loss also scores its candidates for the best-candidate tracker."""

from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from segguard.attacks.base import MIOU, TargetObject
from segguard.attacks.regions import sum_by_class
from segguard.attacks.white_box.batch import ImageBatch, stack_padded
from segguard.attacks.white_box.loop import TINY
from segguard.models.inference.upsampling import argmax_classes

MIN_WEIGHT = 1e-6  # keeps the gradient from vanishing once every pixel is misclassified

TARGET_CLASS_WEIGHT = 2.0  # of a target class in the mIoU objective
TEMPERATURE = 0.035  # of the clean mean margin: how soon a misclassified pixel stops counting
FINAL_TEMPERATURE = 0.085  # when the last margins are gone, and the task is to keep pixels misclassified
MARGIN_RANGE = 0.45  # of the margin that a class has lost so far: pixels this near to the boundary count in full
# The weights fall with a power of the margin, which grows by this much over a stage. That is for small changes, under
# L∞ or behind an input filter, which would otherwise be spent on margins that they never overcome.
TAIL_EXPONENT_GROWTH = 3
LOSS_AREA_PRIOR = 0.03  # of the image, added to each union to stand for the images that it is pooled with
SCORE_AREA_PRIOR = 0.005
BALANCED_AREA_PRIOR = 0.002
PRIOR_IOU = 0.01  # of a target class on those images: so low that hiding it ranks above false positives
TIE_BREAKER = 0.5  # cells that a class's mean margin counts for, so that equal counts are ranked too
COUNT_MOMENTUM = 0.7  # of the earlier intersections and unions, so that the weights do not oscillate
FORCED_RUNNER_UP = 1e4  # added to the logit of the class under attack when the runner-up is chosen

MAX_OBJECT_SAMPLES = 1024  # of an object's pixels, at which logits are read
OBJECT_TEMPERATURE = 0.1  # of the object's clean mean margin


def compute_margins(logits: Tensor, classes: Tensor, bias: Tensor | float = 0) -> tuple[Tensor, Tensor]:
    """Return the B×M logit margins of `classes` over the runner-up classes, and those classes."""
    others = (logits.detach() + bias).scatter_(1, classes[:, None], -torch.inf)
    runners_up = argmax_classes(others)
    class_logits, runner_up_logits = logits.gather(1, torch.stack([classes, runners_up], dim=1)).unbind(1)
    return class_logits - runner_up_logits, runners_up


class IouLoss:
    """Weights each pixel's margin by what its misclassification would take off the mIoU, or off one class's IoU.

    The weights follow the search, so only the gradient is meaningful. The first logits must be the clean ones.
    """

    def __init__(self, batch: ImageBatch, area_prior: float = LOSS_AREA_PRIOR, steepens_tail: bool = False) -> None:
        self._batch, self._area_prior, self._steepens_tail = batch, area_prior, steepens_tail
        ground_truth = batch.sample_ground_truth(batch.target_classes)
        self._ground_truth, self._is_labeled = ground_truth.clamp_min(0), (ground_truth >= 0).float()
        self._target_classes = batch.to_device(batch.target_classes).long()
        self._areas = self._sum_by_class(self._ground_truth, self._is_labeled)
        self._nonzero_areas = self._areas.clamp_min(1)
        self._cell_count = ground_truth.shape[1]
        self._miou_weights = torch.ones_like(self._areas[0]).index_fill(0, self._target_classes, TARGET_CLASS_WEIGHT)
        self._class_weights = self._miou_weights.repeat(len(batch), 1)
        self._bias = torch.zeros_like(self._areas)[..., None]
        self._mean_counts = torch.stack([self._areas, self._areas])
        self.min_intersections = self._areas.clone()
        self.clean_statistics: tuple[Tensor, ...] = ()  # each class's mean positive margin, and the mean margin

    def select_objectives(self, objectives: Sequence[int]) -> None:
        for row, objective in enumerate(objectives):
            self._bias[row].zero_()
            self._class_weights[row].copy_(self._miou_weights)
            if objective != MIOU:
                target = self._batch.target_classes[objective - 1]
                self._bias[row, target].fill_(FORCED_RUNNER_UP)
                self._class_weights[row].zero_()[target].fill_(1)

    def get_target_intersections(self) -> Tensor:
        """Return the fewest true-positive cells that each target class has had, as B×targets."""
        return self.min_intersections.index_select(1, self._target_classes)

    def __call__(self, logits: Tensor, progress: Tensor) -> tuple[Tensor, Tensor]:
        margins, runners_up = compute_margins(logits, self._ground_truth, self._bias)
        values = margins.detach()
        counts = self._count_overlaps(argmax_classes(logits.detach()))
        torch.minimum(self.min_intersections, counts[0], out=self.min_intersections)
        self._mean_counts.lerp_(counts, 1 - COUNT_MOMENTUM if self.clean_statistics else 1)
        class_margins = self._sum_by_class(self._ground_truth, values.relu() * self._is_labeled) / self._nonzero_areas
        if not self.clean_statistics:
            self.clean_statistics = class_margins, values.abs().mean(1, keepdim=True).clamp_min(TINY)
        weights = self._estimate_iou_drops(runners_up) * self._compute_proximity_weights(
            values, class_margins, progress
        )
        return -(weights * margins).sum(), self._compute_scores(counts, class_margins)

    def compute_soft_scores(self, logits: Tensor) -> Tensor:
        """Return each row's sum of class recalls, with soft decisions so that a small IoU drop shows too."""
        margins, _ = compute_margins(logits, self._ground_truth)
        is_correct = (margins / (OBJECT_TEMPERATURE * self.clean_statistics[1])).sigmoid() * self._is_labeled
        intersections = self._sum_by_class(self._ground_truth, is_correct)
        return (intersections / (self._areas + SCORE_AREA_PRIOR * self._cell_count)).sum(1)

    def compute_clean_cell_values(self) -> Tensor:
        """Return what each of the B×cells adds to its row's objective in the clean prediction."""
        return self._class_weights.gather(1, self._ground_truth) * self._clean_iou_terms

    @cached_property
    def _clean_iou_terms(self) -> Tensor:
        """What each of the B×cells adds to its class's IoU in the clean prediction."""
        batch = self._batch
        predictions = torch.stack([batch.view.sample_on_grid(task.regions.labels) for task in batch.tasks]).flatten(1)
        _, unions = self._count_overlaps(predictions.long())
        is_correct = (predictions == self._ground_truth) * self._is_labeled
        return is_correct / (unions + SCORE_AREA_PRIOR * self._cell_count).gather(1, self._ground_truth)

    def _count_overlaps(self, predictions: Tensor) -> Tensor:
        """Return the 2×B×C intersections and unions."""
        intersections = self._sum_by_class(self._ground_truth, (predictions == self._ground_truth) * self._is_labeled)
        unions = self._areas + self._sum_by_class(predictions, self._is_labeled) - intersections
        return torch.stack([intersections, unions])

    def _compute_scores(self, counts: Tensor, class_margins: Tensor) -> Tensor:
        prior = SCORE_AREA_PRIOR * self._cell_count
        intersections, unions = counts[0].addcdiv(class_margins, self.clean_statistics[1], value=TIE_BREAKER), counts[1]
        unions = unions + prior
        iou_sum = (intersections / unions).sum(1, keepdim=True)  # in proportion to the mIoU
        pooled_ious = (intersections + PRIOR_IOU * prior) / unions
        return torch.cat([iou_sum, pooled_ious.index_select(1, self._target_classes)], dim=1)

    def _estimate_iou_drops(self, runners_up: Tensor) -> Tensor:
        """A misclassified pixel leaves its own class's intersection, and joins the runner-up's union."""
        intersections, unions = self._mean_counts
        unions = unions + self._area_prior * self._cell_count
        per_false_negative = self._class_weights / unions
        per_false_positive = per_false_negative * intersections / unions
        drops = per_false_negative.gather(1, self._ground_truth) + per_false_positive.gather(1, runners_up)
        return (drops + MIN_WEIGHT / self._cell_count) * self._is_labeled

    def _compute_proximity_weights(self, margins: Tensor, class_margins: Tensor, progress: Tensor) -> Tensor:
        """Favor correct pixels whose margin is not much more than the attack has already taken from their class."""
        clean_class_margins, clean_margin = self.clean_statistics
        losses = (clean_class_margins - class_margins).relu()
        lost_fraction = losses.sum(1, keepdim=True) / clean_class_margins.sum(1, keepdim=True).clamp_min(TINY)
        temperature = clean_margin * (TEMPERATURE + (FINAL_TEMPERATURE - TEMPERATURE) * lost_fraction**4)
        margin_range = temperature.addcmul((1 - progress) * lost_fraction, losses, value=MARGIN_RANGE)
        distances = 1 + margins.relu() / margin_range.gather(1, self._ground_truth)
        if self._steepens_tail:
            distances.pow_(1 + TAIL_EXPONENT_GROWTH * progress * (1 - lost_fraction))
        return ((margins / temperature).sigmoid() + MIN_WEIGHT) / distances

    def _sum_by_class(self, classes: Tensor, values: Tensor) -> Tensor:
        shape = -1, *self._batch.view.grid
        return sum_by_class(values.view(shape), classes.view(shape), self._batch.num_classes)


class ObjectLoss:
    """Lowers the margins of several objects in each image. An object is missed once its score is negative."""

    def __init__(self, batch: ImageBatch, objects: Sequence[Sequence[TargetObject]]) -> None:
        """`objects` has each row's objects. Rows with fewer are padded, and the padding scores infinity."""
        object_count = max(map(len, objects))
        padded = [[*row, *[row[0]] * (object_count - len(row))] for row in objects]
        self._shape = len(batch), object_count
        targets = [target for row in padded for target in row]
        samples = [target.pixels[:: -(-len(target.pixels) // MAX_OBJECT_SAMPLES)] for target in targets]
        sample_counts = batch.to_device([len(pixels) for pixels in samples]).view(*self._shape, 1)
        pixels = stack_padded(samples, max(map(len, samples))).unflatten(0, self._shape)
        height, width = batch.view.size
        self._coordinates = torch.stack([(pixels % width + 0.5) / width, (pixels // width + 0.5) / height], -1) * 2 - 1
        self._classes = (
            batch.to_device([target.class_index for target in targets]).view(*self._shape, 1).expand_as(pixels)
        )
        self._is_padding = torch.arange(pixels.shape[2], device=batch.device) >= sample_counts
        self._is_object = batch.to_device([[index < len(row) for index in range(object_count)] for row in objects])
        self._sample_weights = ~self._is_padding * self._is_object[..., None] / sample_counts
        allowed_counts = [
            max(target.min_true_positives - 1, 0) * len(sampled) // len(target.pixels)
            for target, sampled in zip(targets, samples, strict=True)
        ]
        self._deciding_ranks = batch.to_device(allowed_counts).view(*self._shape, 1)
        self._grid = batch.view.grid
        self.clean_margins: Tensor | None = None  # B×objects×1, from the first logits unless they are given

    def __call__(self, logits: Tensor, progress: Tensor) -> tuple[Tensor, Tensor]:
        margins = self._compute_relative_margins(logits)
        ordered = margins.detach().masked_fill(self._is_padding, -torch.inf).sort(2, descending=True).values
        is_needed = margins <= ordered.gather(2, self._deciding_ranks // 2)  # the highest margins may stay positive
        losses = F.softplus(margins / OBJECT_TEMPERATURE) * is_needed + MIN_WEIGHT * margins
        scores = ordered.gather(2, self._deciding_ranks)[..., 0].masked_fill(~self._is_object, torch.inf)
        return -(losses * self._sample_weights).sum(), scores

    def compute_soft_scores(self, logits: Tensor) -> Tensor:
        return (self._compute_relative_margins(logits).relu() * self._sample_weights).sum((1, 2))

    def _compute_relative_margins(self, logits: Tensor) -> Tensor:
        """Interpolate at the objects' own pixels, so that no object falls between the grid's cells."""
        sampled = F.grid_sample(
            logits.unflatten(2, self._grid), self._coordinates, padding_mode="border", align_corners=False
        )
        margins = compute_margins(sampled.flatten(2), self._classes.flatten(1))[0].view_as(self._classes)
        if self.clean_margins is None:
            self.clean_margins = (margins.detach().abs() * self._sample_weights).sum(2, keepdim=True)
        return margins / self.clean_margins.clamp_min(TINY).masked_fill(~self._is_object[..., None], 1)


class CrossEntropyLoss:
    """The published attacks' loss, for B×cells `targets` that are negative where ignored."""

    def __init__(self, targets: Tensor, sign: int = 1) -> None:
        """With a `sign` of -1, the prediction is drawn towards the targets."""
        self._targets, self._sign = targets, sign

    def __call__(self, logits: Tensor, progress: Tensor) -> tuple[Tensor, Tensor]:
        losses = self._sign * F.cross_entropy(logits, self._targets, ignore_index=-1, reduction="none").mean(1)
        return losses.sum(), -losses[:, None]


class BalancedMarginLoss:
    """Weights every class equally. Unlike cross-entropy, it levels off on pixels that are already misclassified."""

    def __init__(self, ground_truth: Tensor, num_classes: int) -> None:
        self._ground_truth, is_labeled = ground_truth.clamp_min(0), (ground_truth >= 0).float()
        areas = sum_by_group(self._ground_truth, is_labeled, num_classes)
        self._weights = is_labeled / (areas.gather(1, self._ground_truth) + BALANCED_AREA_PRIOR * ground_truth.shape[1])

    def __call__(self, logits: Tensor, progress: Tensor) -> tuple[Tensor, Tensor]:
        margins, _ = compute_margins(logits, self._ground_truth)
        scores = (self._weights * F.softplus(2 * margins).log1p()).sum(1, keepdim=True)
        return -scores.sum(), scores


def sum_by_group(groups: Tensor, values: Tensor, group_count: int) -> Tensor:
    """Sum B×M values into B×`group_count` totals."""
    return values.new_zeros(len(values), group_count).scatter_add_(1, groups, values)
