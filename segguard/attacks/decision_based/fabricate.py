"""Decision-based `fabricate`: each threat model's search, with a class's false-positive regions as its objective."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from segguard.attacks.base import Edit, Extra, Search, Task
from segguard.attacks.decision_based.dense import Objectives
from segguard.attacks.decision_based.linf import LinfSearch
from segguard.attacks.decision_based.patch import PatchSearch, PatchSpace
from segguard.attacks.decision_based.weave import WeaveSearch
from segguard.attacks.decision_based.weave.scoring import FlipWeights, Trial, TrialScorer
from segguard.attacks.decision_based.weave.space import PerturbationSpace, PixelSet
from segguard.attacks.false_positives import ConnectedRegions, dilate_map
from segguard.attacks.settings import AttackSettings, WeaveSettings

REGION_REWARD = 0.01  # on the scale of an IoU drop, for which the searches are tuned
# Relative to that. Until a first region appears, these are all that guides a search.
SMALL_REGION_REWARD = 0.2  # for a region just below the minimum area, and in proportion for a smaller one
LABEL_CHANGE_REWARD = 0.1  # for changing every label of the image, to any class


def search(task: Task, _settings: AttackSettings) -> Search:
    """Divide the queries evenly between the target classes. The last one's result is `task.best`."""
    for index, target_class in enumerate(task.focus):
        if query_count := (task.queries + index) // len(task.focus):
            class_task = replace(task, focus=(), queries=query_count, state={})
            task.best = partial(_resolve_best, class_task)
            yield from _SEARCHES[task.budget.kind](class_task, target_class)
            if index < len(task.focus) - 1:
                task.extras.append(Extra(class_task.best, target_class))


def _resolve_best(task: Task) -> Tensor | Edit:
    return task.best() if callable(task.best) else task.best


class FalsePositiveReward:
    """Divides each region's reward between its labels, so that a search can attribute it to the pixels nearby."""

    def __init__(self, task: Task, clean: Tensor, target_class: int) -> None:
        """`clean` is the clean prediction, at the resolution of the labels that are rewarded."""
        self._clean, self._target_class, self._min_area = clean, target_class, task.min_object_area
        self._cell_area = math.prod(task.view.size) / clean.numel()
        self.is_expected = clean == target_class

    def compute_label_rewards(self, labels: Tensor) -> Tensor:
        regions = ConnectedRegions(labels[None] == self._target_class)
        areas = regions.compute_false_positive_areas(self._cell_area, self.is_expected)[0]
        rewards = torch.where(areas >= self._min_area, 1 / areas, (areas > 0) * SMALL_REGION_REWARD / self._min_area)
        changes = (labels != self._clean) * LABEL_CHANGE_REWARD / labels.numel()
        return REGION_REWARD * (self._cell_area * rewards + changes)


class FalsePositiveObjectives(Objectives):
    """For the L∞ and patch searches."""

    def __init__(self, task: Task, target_class: int) -> None:
        super().__init__(task)
        self._reward = FalsePositiveReward(task, self.reference, target_class)
        self.label_weights *= ~dilate_map(self._reward.is_expected)

    def compute_scores(self, labels: Tensor) -> Tensor:
        return -self.compute_label_drops(labels).sum()[None]

    def compute_label_drops(self, labels: Tensor) -> Tensor:
        return self._reward.compute_label_rewards(labels)


class FalsePositiveScorer(TrialScorer):
    """For weave. A trial's `flips` are its labels' rewards, and they all have the weight 1."""

    def __init__(self, task: Task, space: PerturbationSpace, target_class: int) -> None:
        super().__init__(task, space)
        self._reward = FalsePositiveReward(task, self.clean, target_class)

    def compute_flip_weights(self, objective: int, trial: Trial) -> FlipWeights:
        return FlipWeights(torch.ones_like(trial.flips), torch.zeros_like(trial.unions))

    def _score_response(self, pixels: PixelSet, labels: Tensor) -> Trial:
        rewards = self._reward.compute_label_rewards(labels)
        return super()._score_response(pixels, labels)._replace(flips=rewards, drops=rewards.sum()[None])


def _search_sparse(task: Task, target_class: int) -> Search:
    create_scorer = partial(FalsePositiveScorer, target_class=target_class)
    return WeaveSearch(task, WeaveSettings(), create_scorer).attack_miou(task.queries)


def _search_linf(task: Task, target_class: int) -> Search:
    return LinfSearch(task, FalsePositiveObjectives(task, target_class)).run()


def _search_patch(task: Task, target_class: int) -> Search:
    return PatchSearch(task, PatchSpace(task), FalsePositiveObjectives(task, target_class)).run(task.queries)


_SEARCHES: dict[str, Callable[[Task, int], Search]] = {
    "sparse": _search_sparse,
    "linf": _search_linf,
    "patch": _search_patch,
}
