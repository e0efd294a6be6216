"""The perturbation space of `hide`, and one object's state: what hides it, and how far each result is confirmed.

Perturbations are small and change size at every step, so they are NumPy arrays on the host.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from segguard.attacks.base import Edit, TargetObject, Task
from segguard.attacks.colors import list_extreme_colors
from segguard.attacks.regions import to_device

MIN_GRID_CELLS = 16  # the grid's labels are unreliable for an object that lies in fewer cells
MAX_GRID_SCORE = 0.7  # for an object to count as hidden by the grid's labels, with a margin for the exact path
NEAR_MISS_SCORE = 2  # a perturbation with a lower score is scored on the exact path
EXCLUSIVE_QUERIES = 12  # an object can use about this many alone, to confirm and repair the results of shared ones
MAX_CONFIRMATION_FRACTION = 0.3  # of the queries, reserved for that at the end
CONFIRMATION_RATIO = 3  # a solution is confirmed at once if it is this many times smaller than the last confirmed one
INVALIDATION_RATIO = 2  # when one fails by far, those up to this many times its size are dropped with it
EXTENSION_STEPS = 3  # from an object's own perturbation to the combined one of its query
FALLBACK_RATIOS = (1.05, 1.25, 2)  # the minimum sizes of the fallback candidates, relative to the best


@dataclass(frozen=True)
class SparsePerturbation:
    """n of the file's pixels with their n×C colors, and the input pixel that reads each."""

    pixels: np.ndarray
    colors: np.ndarray
    input_pixels: np.ndarray

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: Any) -> SparsePerturbation:
        return SparsePerturbation(self.pixels[index], self.colors[index], self.input_pixels[index])


def merge_perturbations(*perturbations: SparsePerturbation) -> SparsePerturbation:
    """Concatenate in order. Where several contain a pixel, the first one sets its color."""
    if len(perturbations) == 1:
        return perturbations[0]
    pixels = np.concatenate([perturbation.pixels for perturbation in perturbations])
    colors = np.concatenate([perturbation.colors for perturbation in perturbations])
    input_pixels = np.concatenate([perturbation.input_pixels for perturbation in perturbations])
    _, first_indices = np.unique(pixels, return_index=True)
    return SparsePerturbation(pixels, colors, input_pixels)[np.sort(first_indices)]


class PerturbationSpace:
    """One image's input pixels in row-major order, and its budget in the file's pixels."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.size, self.pixel_format = task.view.input_size, task.pixel_format
        no_pixels = np.empty(0, np.int64)
        self.empty = SparsePerturbation(no_pixels, list_extreme_colors(task.pixel_format)[:0], no_pixels)
        self.limit, self._caps = task.regions.limit, task.regions.caps
        self.has_caps = bool((self._caps < np.minimum(task.regions.sizes, self.limit)).any())
        sources, weights = task.view.get_source_pixels(
            torch.arange(self.size[0] * self.size[1], device=task.image.device)
        )
        self._sources, self._is_source = sources.cpu().numpy(), (weights != 0).cpu().numpy()
        self.input_pixel_cost = task.view.min_source_pixel_count  # in the file's pixels
        self._classes = task.regions.group.short().cpu().numpy()

    def locate_object(self, target: TargetObject) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows and the columns of the distinct input pixels in which `target` lies."""
        rows, columns = self._task.view.get_input_coordinates(target.pixels)
        indices = (rows * self.size[1] + columns).cpu().numpy()
        return np.divmod(indices.min() + np.flatnonzero(np.bincount(indices - indices.min())), self.size[1])

    def create_perturbation(self, input_pixels: np.ndarray, colors: np.ndarray) -> SparsePerturbation:
        """Set all the file's pixels that each of `input_pixels` reads, in that order."""
        owners, taps = np.nonzero(self._is_source[input_pixels])
        input_pixels = input_pixels[owners]
        return SparsePerturbation(self._sources[input_pixels, taps], colors[owners], input_pixels)

    def project(self, perturbation: SparsePerturbation, count: int) -> SparsePerturbation:
        """Return the first `count` pixels that stay within each class's cap and the total."""
        if self.has_caps:
            classes, is_allowed = self._classes[perturbation.pixels], np.ones(len(perturbation), bool)
            for index in np.flatnonzero(np.bincount(classes, minlength=len(self._caps)) > self._caps):
                is_allowed[np.flatnonzero(classes == index)[self._caps[index] :]] = False
            perturbation = perturbation[is_allowed]
        return perturbation[: min(count, self.limit)]

    def is_within_budget(self, perturbation: SparsePerturbation) -> bool:
        return len(perturbation) <= self.limit and len(self.project(perturbation, self.limit)) == len(perturbation)

    def create_edit(self, perturbation: SparsePerturbation) -> Edit:
        return Edit(to_device(perturbation.pixels, self._task.image), to_device(perturbation.colors, self._task.image))


class Window:
    """The input pixels within `margin` of the box of an object, which lies in these `rows` and `columns`."""

    def __init__(self, space: PerturbationSpace, rows: np.ndarray, columns: np.ndarray, margin: int) -> None:
        height, width = space.size
        top, bottom = max(rows.min() - margin, 0), min(rows.max() + margin + 1, height)
        left, right = max(columns.min() - margin, 0), min(columns.max() + margin + 1, width)
        self.shape = int(bottom - top), int(right - left)
        self.input_pixels = np.add.outer(np.arange(top, bottom) * width, np.arange(left, right)).ravel()
        is_outside = np.ones(self.shape, np.uint8)
        is_outside[rows - top, columns - left] = 0
        self.distances = cv2.distanceTransform(is_outside, cv2.DIST_C, 3).ravel()  # from the object, and 0 on it

    def get_blocks(self, side: int) -> np.ndarray:
        """Divide the window into square blocks, and return the index of each input pixel's block."""
        rows, columns = (np.arange(length) // side for length in self.shape)
        return np.add.outer(rows * (columns[-1] + 1), columns).ravel()


class ObjectScorer:
    """An object's score is its true-positive pixels divided by its `min_true_positives`: under 1, it is missed."""

    def __init__(self, task: Task, target: TargetObject) -> None:
        self._target, self._size = target, task.view.size
        self._cells, self._cell_pixel_counts = task.view.get_cell_indices(target.pixels).unique(return_counts=True)
        self.needs_full_size = task.view.grid != task.view.size and len(self._cells) < MIN_GRID_CELLS

    def compute_scores(self, labels: Tensor, grid_labels: Tensor) -> Tensor:
        """Return the score by `labels`, which have the file's size or the grid's, and the score by `grid_labels`."""
        target = self._target
        count = grid_count = ((grid_labels.take(self._cells) == target.class_index) * self._cell_pixel_counts).sum()
        if labels.shape == self._size:
            count = (labels.take(target.pixels) == target.class_index).sum()
        return torch.stack([count, grid_count]) / target.min_true_positives


class Trial(NamedTuple):
    """One object's part of a query. Its perturbation may exceed the budget."""

    perturbation: SparsePerturbation
    is_exclusive: bool = False  # no other object may share the query
    is_full_size: bool = False  # it needs labels at the file's size


class Response(NamedTuple):
    score: float
    grid_score: float
    is_coarse: bool  # `score` is from the grid's labels too
    combined: SparsePerturbation | None  # the whole perturbation, if the query was shared

    @property
    def is_missed(self) -> bool:
        return self.score < 1

    @property
    def is_hidden(self) -> bool:
        """Whether the object is missed, with a margin if only the grid's labels show it."""
        return self.score < (MAX_GRID_SCORE if self.is_coarse else 1)

    @property
    def is_grid_wrong(self) -> bool:
        return self.grid_score < MAX_GRID_SCORE and not self.is_missed


type Trials = Generator[Trial, Response]


@dataclass
class Solution:
    """A sparse perturbation within the L0 budget for which the object is missed."""

    perturbation: SparsePerturbation
    is_confirmed: bool  # without other objects' perturbations, and not by the grid's labels alone
    combined: SparsePerturbation | None  # the whole perturbation, if the query was shared


@dataclass
class QueryBudget:
    """The queries that a group of objects shares."""

    queries: int
    object_count: int
    spent: int = 0

    @property
    def allows_exclusive_queries(self) -> bool:
        return self.queries >= EXCLUSIVE_QUERIES * self.object_count

    @property
    def is_nearly_spent(self) -> bool:
        reserved = min(MAX_CONFIRMATION_FRACTION * self.queries, EXCLUSIVE_QUERIES * self.object_count)
        return self.queries - self.spent <= reserved


class ObjectSearch:
    """One object's best-candidate tracker. Every one of its trials passes through `query`."""

    def __init__(self, task: Task, target: TargetObject, space: PerturbationSpace, budget: QueryBudget) -> None:
        self.target, self.space, self.budget, self.rng = target, space, budget, task.rng
        self.scorer = ObjectScorer(task, target)
        self.rows, self.columns = space.locate_object(target)
        self.trial_count = 0
        self.min_score = np.inf  # of any perturbation within the budget
        self.closest = space.empty  # the perturbation with that score
        self._solutions: list[Solution] = []  # by falling size
        self._marginal = space.empty  # the smallest perturbation for which the object was missed without a margin
        self._is_exclusive, self._is_full_size = False, self.scorer.needs_full_size

    def create_window(self, margin: int) -> Window:
        return Window(self.space, self.rows, self.columns, margin)

    @property
    def is_hidden(self) -> bool:
        return bool(self._solutions)

    @property
    def is_resistant(self) -> bool:
        """Whether the object is still detected, or is hidden only by enough pixels to cover half of it."""
        return not self.is_hidden or len(self.best) > self.space.input_pixel_cost * len(self.rows) / 2

    @property
    def is_finished(self) -> bool:
        return self.max_pixels == 0 and self._solutions[-1].is_confirmed

    @property
    def max_pixels(self) -> int:
        """The size of the largest perturbation that would be an improvement."""
        return len(self.best) - 1 if self.is_hidden else self.space.limit

    @property
    def min_recall(self) -> float:
        """`min_score` as a fraction of the object's pixels."""
        return self.min_score * self.target.min_true_positives / len(self.target.pixels)

    @property
    def best(self) -> SparsePerturbation:
        """The smallest perturbation that hides the object, or else the one with the lowest score."""
        return self._solutions[-1].perturbation if self.is_hidden else self.closest

    def get_candidates(self) -> Iterator[SparsePerturbation]:
        """Yield perturbations for the exact path to score, smallest first, since it may reject the best one."""
        candidates = [self._marginal] if len(self._marginal) <= self.max_pixels else []
        if self.is_hidden or self.min_score < NEAR_MISS_SCORE or np.isinf(self.min_score):
            candidates.append(self.best)
        if self.is_hidden:
            candidates += sorted(self._get_fallbacks(), key=len)
        yield from filter(None, candidates)

    def query(self, trial: Trial) -> Generator[Trial, Response, Response]:
        """Query `trial`, record its response, and confirm the best solution if that is due."""
        response = yield Trial(trial.perturbation, trial.is_exclusive or self._is_exclusive, self._is_full_size)
        self.trial_count += 1
        if trial.perturbation and self.space.is_within_budget(trial.perturbation):
            self._record_response(trial.perturbation, response)
        while self._is_confirmation_due():
            solution = self._solutions[-1]
            confirmation = yield from self._confirm_solution(solution)
            if solution.perturbation is trial.perturbation:
                response = confirmation
        return response

    def _record_response(self, perturbation: SparsePerturbation, response: Response) -> None:
        if response.score <= self.min_score:
            self.min_score, self.closest = response.score, perturbation
        if len(perturbation) > self.max_pixels:
            return
        if response.is_hidden:
            is_confirmed = not (response.combined or response.is_coarse)
            self._solutions.append(Solution(perturbation, is_confirmed, response.combined))
        elif response.is_missed and (not self._marginal or len(perturbation) <= len(self._marginal)):
            self._marginal = perturbation

    def _is_confirmation_due(self) -> bool:
        if not self.is_hidden or self._solutions[-1].is_confirmed:
            return False
        confirmed_sizes = (len(solution.perturbation) for solution in self._solutions if solution.is_confirmed)
        is_much_smaller = CONFIRMATION_RATIO * len(self.best) <= min(confirmed_sizes, default=np.inf)
        is_urgent = self.budget.is_nearly_spent or self.max_pixels == 0
        return is_urgent or (is_much_smaller and self.budget.allows_exclusive_queries)

    def _confirm_solution(self, solution: Solution) -> Generator[Trial, Response, Response]:
        """Query `solution` alone and at the file's size. If it fails, later trials avoid the cause."""
        response = yield Trial(solution.perturbation, is_exclusive=True, is_full_size=True)
        if response.is_missed:
            solution.is_confirmed = True
            return response
        self._solutions.pop()
        self.min_score, self.closest = response.score, solution.perturbation
        if response.is_grid_wrong and not self._is_full_size:
            self._is_full_size = True
            return response
        self._is_exclusive = True
        if solution.combined and response.score >= NEAR_MISS_SCORE:  # other objects' pixels hid it, maybe earlier too
            max_size = INVALIDATION_RATIO * len(solution.perturbation)
            self._solutions = [
                other for other in self._solutions if other.is_confirmed or len(other.perturbation) > max_size
            ]
            for extended in self._extend_solution(solution):
                if len(extended) > self.max_pixels:
                    break
                self._record_response(extended, (yield Trial(extended, True, self._is_full_size)))
        return response

    def _extend_solution(self, solution: Solution) -> Iterator[SparsePerturbation]:
        """Yield `solution` with ever more of the other pixels of its query, the nearest first."""
        if not solution.combined:
            return
        rows, columns = np.divmod(solution.combined.input_pixels, self.space.size[1])
        order = np.argsort(np.hypot(rows - self.rows.mean(), columns - self.columns.mean()), kind="stable")
        extended = merge_perturbations(solution.perturbation, solution.combined[order])
        extended, size = self.space.project(extended, self.space.limit), len(solution.perturbation)
        for step in range(1, EXTENSION_STEPS + 1):
            yield extended[: round(size * (len(extended) / size) ** (step / EXTENSION_STEPS))]

    def _get_fallbacks(self) -> Iterator[SparsePerturbation]:
        """Yield some larger solutions, and extensions of the best one if it is unconfirmed."""
        perturbations = [solution.perturbation for solution in self._solutions]
        for ratio in FALLBACK_RATIOS:
            yield from [larger for larger in perturbations if len(larger) > ratio * len(self.best)][-1:]
        yield perturbations[0]
        if not self._solutions[-1].is_confirmed:
            yield from self._extend_solution(self._solutions[-1])
