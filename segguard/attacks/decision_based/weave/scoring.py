"""Weave's queries, and what it maximizes: the IoU drop against the clean prediction, in total and tile by tile.

The drop is tracked for several objectives at once. Objective 0 is the mIoU, and each other one is the IoU of one
critical class.
"""

import math
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from segguard.attacks.base import MIOU, Edit, Extra, Task
from segguard.attacks.decision_based.weave.space import PerturbationSpace, PixelSet, create_tile_map
from segguard.attacks.regions import sum_by_class, to_device

MAX_LABELS = 1 << 15  # a larger prediction is subsampled to about this many labels
# IoU is pooled over images. This fraction of an image, added to every class, represents the other images, and
# rewards false positives of a class that is absent from this one.
PRIOR_AREA = 0.02
# The other images are attacked too. For the mIoU, their true positives fall with this power of the unchanged labels.
PRIOR_DECAY = 4
# The clean prediction is often wrong near borders and on thin objects, where a flip costs the model little. A label's
# confidence is the fraction of its neighbors, up to this many labels away, that equal it.
CONFIDENCE_RADIUS = 8

TILE_SIDE = 4  # in input pixels, on an input of up to SMALL_INPUT_AREA
SMALL_INPUT_AREA = 40_000  # above this, a tile's side grows with the fourth root of the area
BLUR_SIGMA = 3  # the assumed range of a pixel's effect, in tiles
BLUR_CUTOFF = 1e-3  # smaller weights are zero, since denormal floats are slow

# Keys of the attack state. Suspended searches store them, so they never change.
BEST_DROPS, BEST_PIXELS, BEST_LABELS = "weave_damage", "weave_points", "weave_labels"


class Trial(NamedTuple):
    """A query with its scored response."""

    pixels: PixelSet
    labels: Tensor
    flips: Tensor  # 1.0 where `labels` differ from the clean prediction
    unions: Tensor  # by class
    iou: Tensor  # by objective and class
    drops: Tensor  # by objective


class FlipWeights(NamedTuple):
    """The IoU drop of one flipped label, as a false negative of its clean class and a false positive of its new one."""

    false_negative: Tensor  # for each label of the clean prediction
    false_positive: Tensor  # by class


type TrialQuery = Generator[Edit, Any, Trial]


class TrialScorer:
    """Scores responses, and tracks each objective's best candidate in `task.best` and in the attack state."""

    def __init__(self, task: Task, space: PerturbationSpace) -> None:
        self._task, self._space = task, space
        self._stride = math.ceil(math.sqrt(math.prod(task.view.grid) / MAX_LABELS))
        self.clean = self._subsample_labels(task.view.sample_on_grid(task.regions.labels))
        classes = np.arange(len(space.areas))
        class_masks = np.array([classes >= 0, *(classes == target for target in task.focus)], np.float32)
        self._class_masks = to_device(class_masks, task.image)  # objective × class
        self._areas = self.sum_by_class(torch.ones_like(self.clean, dtype=torch.float32), self.clean)
        self.confidence = _compute_confidence(self.clean)
        self._clean_true_positives = self.sum_by_class(self.confidence, self.clean)
        self._prior_area = PRIOR_AREA * self.clean.numel()
        confidences = (self._clean_true_positives / self._areas).nan_to_num(1)
        # An absent class is assumed to be predicted as poorly as the worst that is present.
        self._prior_true_positives = self._prior_area * confidences.where(self._areas > 0, confidences.min())
        self._decays = to_device(np.array([PRIOR_DECAY] + [0] * len(task.focus), np.float32)[:, None], task.image)
        if self.has_responses:
            task.best = self._create_best_edit

    @property
    def has_responses(self) -> bool:
        return BEST_DROPS in self._task.state

    def query(self, pixels: PixelSet) -> TrialQuery:
        labels = yield self._space.create_edit(pixels)
        trial = self._score_response(pixels, self._subsample_labels(labels))
        self._update_best(trial)
        return trial

    def get_best_pixels(self, objective: int) -> PixelSet:
        return PixelSet.unpack(self._task.state[BEST_PIXELS][objective], self._space.color_count)

    def get_best_trial(self) -> Trial:
        """Return the trial with the largest mIoU drop."""
        return self._score_response(self.get_best_pixels(MIOU), self._task.state[BEST_LABELS].long())

    def get_class_candidates(self) -> list[Extra]:
        """Return each critical class's best perturbation, unless an earlier objective has the same one."""
        best = self._task.state[BEST_PIXELS]
        return [
            Extra(self._space.create_edit(self.get_best_pixels(objective)), target)
            for objective, target in enumerate(self._task.focus, start=1)
            if not (best[:objective] == best[objective]).all(1).any()
        ]

    def compute_flip_weights(self, objective: int, trial: Trial) -> FlipWeights:
        """Linearize the objective's IoU drop around `trial`."""
        by_class = self._class_masks[objective] / trial.unions
        return FlipWeights(by_class.take(self.clean) * self.confidence, by_class * trial.iou[objective])

    def compute_label_drops(self, weights: FlipWeights, trial: Trial) -> Tensor:
        """Return each label's contribution to the trial's IoU drop."""
        return weights.false_positive.take(trial.labels).add_(weights.false_negative).mul_(trial.flips)

    def sum_by_class(self, values: Tensor, labels: Tensor) -> Tensor:
        return sum_by_class(values, labels, num_classes=self._class_masks.shape[1])

    def _subsample_labels(self, labels: Tensor) -> Tensor:
        return labels[:: self._stride, :: self._stride].contiguous()

    def _score_response(self, pixels: PixelSet, labels: Tensor) -> Trial:
        flips = (labels != self.clean).float()
        true_positives = self._clean_true_positives - self.sum_by_class(flips * self.confidence, self.clean)
        unions = self._areas + self.sum_by_class(flips, labels) + self._prior_area
        prior_true_positives = self._prior_true_positives * (1 - flips.mean()) ** self._decays
        iou = (true_positives + prior_true_positives) / unions
        return Trial(pixels, labels, flips, unions, iou, drops=(self._class_masks * (1 - iou)).sum(1))

    def _update_best(self, trial: Trial) -> None:
        state = self._task.state
        best_drops = state.get(BEST_DROPS, trial.drops)
        is_better = trial.drops >= best_drops
        pixels, labels = trial.pixels.pack(self._space.color_count), trial.labels.short()
        state[BEST_PIXELS] = pixels.where(is_better[:, None], state.get(BEST_PIXELS, pixels))
        state[BEST_LABELS] = labels.where(is_better[MIOU], state.get(BEST_LABELS, labels))
        state[BEST_DROPS] = torch.maximum(trial.drops, best_drops)
        self._task.best = self._create_best_edit

    def _create_best_edit(self) -> Edit:
        return self._space.create_edit(self.get_best_pixels(MIOU))


def _compute_confidence(labels: Tensor) -> Tensor:
    """Return the fraction of each label's neighbors that equal it, over every second row and column of them."""
    padded = F.pad(labels[None].float(), [CONFIDENCE_RADIUS] * 4, mode="replicate")[0].short()
    height, width = labels.shape
    neighbors = padded.unfold(0, height, 2).unfold(1, width, 2)
    equal_counts = (neighbors == labels.short()).view(torch.uint8).sum((0, 1), dtype=torch.uint8)
    return equal_counts / math.prod(neighbors.shape[:2])


class TileGrid:
    """Square tiles over one image. A map has one value for each tile, in row-major order, on its last axis."""

    def __init__(self, space: PerturbationSpace, scorer: TrialScorer) -> None:
        self.space, self.scorer = space, scorer
        side = TILE_SIDE * max(1, space.height * space.width / SMALL_INPUT_AREA) ** 0.25
        self.shape = rows, columns = max(1, round(space.height / side)), max(1, round(space.width / side))
        self.size = rows * columns
        device = scorer.clean.device
        self.tile_map = create_tile_map((space.height, space.width), self.shape, device)
        label_rows, label_columns = scorer.clean.shape
        self._row_overlaps = _compute_overlaps(rows, label_rows, device)
        self._column_overlaps = _compute_overlaps(columns, label_columns, device).T
        self._row_blur, self._column_blur = _create_blur(rows, device), _create_blur(columns, device)

    def get_tiles(self, indices: Tensor) -> Tensor:
        """Return the tile that contains each input pixel."""
        return self.tile_map.tiles.take(indices)

    def compute_drop_map(self, weights: FlipWeights, trial: Trial) -> Tensor:
        return (self._row_overlaps @ self.scorer.compute_label_drops(weights, trial) @ self._column_overlaps).flatten()

    def sum_by_tile(self, tiles: Tensor, values: Tensor) -> Tensor:
        """Return the map of `values` summed over their `tiles`; for rows of both, one map for each row."""
        return values.new_zeros(*values.shape[:-1], self.size).scatter_add_(-1, tiles, values)

    def blur(self, maps: Tensor) -> Tensor:
        """Return the Gaussian-weighted sum around each tile."""
        return (self._row_blur @ maps.view(*maps.shape[:-1], *self.shape) @ self._column_blur).flatten(-2)


def _compute_overlaps(tile_count: int, label_count: int, device: torch.device) -> Tensor:
    """Return the tiles × labels matrix of the fraction of each label that each tile covers, along one axis."""
    tile_starts = torch.arange(tile_count, device=device)[:, None] * label_count / tile_count
    label_starts = torch.arange(label_count, device=device)
    ends = torch.minimum(tile_starts + label_count / tile_count, label_starts + 1)
    return (ends - torch.maximum(tile_starts, label_starts)).clamp_min(0)


def _create_blur(tile_count: int, device: torch.device) -> Tensor:
    positions = torch.arange(tile_count, device=device)
    distances = (positions[:, None] - positions) / BLUR_SIGMA
    return F.threshold((-distances.square() / 2).exp(), BLUR_CUTOFF, 0)
