"""What the searches for L∞ perturbations and for patches share: objectives, a best-candidate tracker, and waves.

Both search for a pattern of values from -1 to 1 that sets every pixel of a region.
"""

import math
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from segguard.attacks.base import MIOU, Edit, Extra, Task
from segguard.models.inference.pipeline import Size

PRIOR_AREA = 0.005  # of the image, added to each class's area so that a tiny class does not outweigh the rest
PRIOR_IOU = 0.2  # a critical class's assumed IoU on the other images, with which this one is pooled
MAX_PENDING_SCORES = 8  # compared at once, so that the host seldom synchronizes with the device

MIN_PERIOD, MAX_PERIOD = 2, 32  # of a wave, in input pixels
CONSTANT_PROBABILITY = 0.08  # that a new wave is one color
ALIGNED_PROBABILITY = 0.4  # that any other follows the pixel grid with an integer period, as a network's strides do
ALIGNED_DIRECTIONS = np.array([(0, 1), (1, 0), (1, 1), (1, -1)])
RECOLOR_PROBABILITY = 0.3  # that a mutation changes the color and not the frequency
FREQUENCY_DEVIATION = 0.2  # of a mutated frequency, relative to it


class Objectives:
    """Scores a prediction on `task.view.grid` against `reference`, which is negative where it is ignored."""

    def __init__(self, task: Task, reference: Tensor | None = None) -> None:
        self.reference = task.view.sample_on_grid(task.regions.labels) if reference is None else reference
        self._num_classes = len(task.regions.sizes)
        self._critical_classes = self.reference.new_tensor(task.focus)
        self._is_labeled = (self.reference >= 0).flatten().float()
        self._classes = self.reference.clamp_min(0).flatten()
        self._prior_area = PRIOR_AREA * self.reference.numel()
        self._areas = self._sum_by_class(self._classes, self._is_labeled)
        self._present_count = (self._areas > 0).sum().clamp_min(1)

    def compute_scores(self, labels: Tensor) -> Tensor:
        """Return the estimated mIoU, and then the estimated IoU of each critical class."""
        true_positives = self._sum_by_class(self._classes, (labels == self.reference).flatten().float())
        predicted_areas = self._sum_by_class(labels.flatten(), self._is_labeled)
        unions = self._areas + predicted_areas - true_positives + self._prior_area
        miou = (true_positives / unions).sum() / self._present_count
        pooled_iou = (true_positives + PRIOR_IOU * self._prior_area) / unions
        return torch.cat([miou[None], pooled_iou[self._critical_classes]])

    def compute_label_drops(self, labels: Tensor) -> Tensor:
        """Return each label's contribution to the mIoU drop."""
        return self.label_weights * (labels != self.reference)

    @cached_property
    def label_weights(self) -> Tensor:
        """The mIoU drop of flipping each label: every class has the same total weight."""
        class_weights = 1 / (self._areas + self._prior_area)
        return (self._is_labeled * class_weights[self._classes]).view_as(self.reference)

    def _sum_by_class(self, classes: Tensor, values: Tensor) -> Tensor:
        return values.new_zeros(self._num_classes).scatter_add_(0, classes, values)


class Candidate(Protocol):
    def create_proposal(self) -> Tensor | Edit:
        """Return the adversarial example at the file's size."""


class BestCandidateTracker[C: Candidate]:
    """Tracks the candidate with the lowest score for each objective. That of the mIoU is `task.best`."""

    def __init__(self, task: Task, objectives: Objectives, initial: C) -> None:
        self._task, self.objectives = task, objectives
        self._best = [initial] * (1 + len(task.focus))
        self._best_scores = np.full(len(self._best), np.inf)
        self._pending: list[tuple[C, Tensor]] = []
        self.query_count = 0
        task.best = partial(self._create_proposal, MIOU)

    def submit(self, candidate: C, labels: Tensor) -> None:
        self.query_count += 1
        self._pending.append((candidate, self.objectives.compute_scores(labels)))
        if len(self._pending) == MAX_PENDING_SCORES:
            self._compare_pending()

    def get_best(self, objective: int) -> C:
        self._compare_pending()
        return self._best[objective]

    def get_best_score(self, objective: int) -> float:
        self._compare_pending()
        return float(self._best_scores[objective])

    def get_class_candidates(self) -> list[Extra]:
        """Return each critical class's best candidate, unless an earlier objective has the same one."""
        self._compare_pending()
        return [
            Extra(self._best[objective].create_proposal, target)
            for objective, target in enumerate(self._task.focus, start=1)
            if not any(self._best[objective] is earlier for earlier in self._best[:objective])
        ]

    def _compare_pending(self) -> None:
        if not self._pending:
            return
        candidates, all_scores = zip(*self._pending, strict=True)
        self._pending = []
        for candidate, scores in zip(candidates, torch.stack(all_scores).cpu().numpy(), strict=True):
            for objective in np.flatnonzero(scores <= self._best_scores):  # a tie moves the search along a plateau
                self._best[objective], self._best_scores[objective] = candidate, scores[objective]

    def _create_proposal(self, objective: int) -> Tensor | Edit:
        return self.get_best(objective).create_proposal()


class Wave(NamedTuple):
    """A square wave, which has few enough parameters for a decision-based search.

    Networks are far more sensitive to some frequencies than to white noise (Tsuzuku and Sato, arXiv 1809.04098).
    """

    frequency: np.ndarray  # cycles for each row and for each column
    color: np.ndarray  # the sign of each channel in the first half of a period
    phase: float

    @classmethod
    def sample(cls, rng: np.random.Generator, channel_count: int) -> Wave:
        """Short periods are the most likely."""
        period = MIN_PERIOD * (MAX_PERIOD / MIN_PERIOD) ** (rng.random() ** 2)
        if rng.random() < CONSTANT_PROBABILITY:
            frequency = np.zeros(2)
        elif rng.random() < ALIGNED_PROBABILITY:
            frequency = rng.choice(ALIGNED_DIRECTIONS) / round(period)
        else:
            angle = rng.uniform(0, math.pi)
            frequency = np.array([math.sin(angle), math.cos(angle)]) / period
        return cls(frequency, rng.choice([-1.0, 1.0], channel_count), rng.random())

    def mutate(self, rng: np.random.Generator) -> Wave:
        if rng.random() < RECOLOR_PROBABILITY or not self.frequency.any():
            is_flipped = np.arange(len(self.color)) == rng.integers(len(self.color))
            return Wave(self.frequency, np.where(is_flipped, -self.color, self.color), rng.random())
        change = rng.normal(0, FREQUENCY_DEVIATION * np.hypot(*self.frequency), 2)
        return Wave(self.frequency + change, self.color, rng.random())

    def render_pattern(self, size: Size, device: torch.device, scale: float = 1) -> Tensor:
        """Return h×w×C values of -1 and 1, for pixels that are `scale` times the size of an input pixel."""
        row_phases, column_phases = (
            torch.arange(length, device=device) * (cycles * scale)
            for length, cycles in zip(size, self.frequency.tolist(), strict=True)
        )
        signs = torch.where((row_phases[:, None] + column_phases + self.phase) % 1 < 0.5, 1.0, -1.0)
        return torch.stack([signs * sign for sign in self.color.tolist()], dim=-1)
