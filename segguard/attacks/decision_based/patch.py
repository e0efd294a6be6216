"""Decision-based patch attacks, after Patch-RS (Croce et al., 2022, arXiv 2006.12834).

Random search moves a patch or replaces a part of it. `search` lowers the IoU, and `hide_objects` runs the same search
for one object at a time.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.ndimage import uniform_filter
from torch import Tensor

from segguard.attacks.base import MIOU, Edit, Extra, Search, TargetObject, Task
from segguard.attacks.decision_based.dense import BestCandidateTracker, Objectives, Wave
from segguard.attacks.decision_based.hide.objects import MIN_GRID_CELLS
from segguard.attacks.settings import AttackSettings
from segguard.threats.patch import find_unprotected_squares

MAX_LOCATIONS = 4096  # a random sample of the allowed ones, so that a large image costs no more than a small one
HALF_RANGE = 127.5

EXPLORATION_FRACTION = 0.65  # of the queries, for locations all over the image
NEIGHBORHOOD_SIDE = 2  # in patch widths: a location's weight is that of the labels within this square
REUSE_PROBABILITY = 0.35  # that a new location gets the best pattern so far, and not a new wave
GENERATION_SIZE = 3  # mutations of one parent that are queried before the tracker is read again
MOVE_PROBABILITY, REPLACE_PROBABILITY = 0.25, 0.15  # any other mutation replaces a smaller square
MOVE_DEVIATION = 0.3  # in patch widths
SQUARE_SIDE_RANGE = (0.15, 0.6)  # in patch widths

CLASS_QUERY_FRACTION = 0.3  # of the queries after the exploration, for the critical classes
PRESENT_CLASS_WEIGHT = 3  # a class in the image can have false negatives as well as false positives
MIN_CLASS_QUERIES = 3
MIN_OBJECT_QUERIES = 8  # where the budget cannot give each object as many, the largest ones are untried


class PatchSpace:
    """The top left `corners`, as n×2 rows and columns in random order, of the largest squares that are allowed."""

    def __init__(self, task: Task) -> None:
        self._task, self.pixel_format = task, task.pixel_format
        self.side, is_allowed = find_unprotected_squares(
            task.frame.protected_mask, task.budget.compute_side_length(task.view.size)
        )
        indices = np.flatnonzero(is_allowed)
        indices = task.rng.choice(indices, min(len(indices), MAX_LOCATIONS), replace=False)
        self.corners = np.stack(np.unravel_index(indices, is_allowed.shape), axis=1)
        offsets = torch.arange(self.side, device=task.image.device)
        self._square = (offsets[:, None] * task.view.size[1] + offsets).flatten()

    def get_pixels(self, location: int) -> Tensor:
        top, left = self.corners[location].tolist()
        return self._square + (top * self._task.view.size[1] + left)

    def average_around(self, values: Tensor) -> np.ndarray:
        """Average a map of any resolution over the neighborhood of each location."""
        scale = np.divide(values.shape, self._task.view.size)
        window = np.maximum(np.round(NEIGHBORHOOD_SIDE * self.side * scale), 1).astype(int)
        centers = ((self.corners + self.side / 2) * scale).astype(int)
        return uniform_filter(values.cpu().numpy(), window, mode="constant")[tuple(centers.T)].clip(0)

    def sample_location(self, weights: np.ndarray) -> int:
        """Draw a location in proportion to `weights`, or uniformly if they are all zero."""
        weights = weights.astype(float) if weights.any() else np.ones(len(weights))
        return int(self._task.rng.choice(len(weights), p=weights / weights.sum()))

    def sample_neighbor(self, location: int) -> int:
        distances = np.abs(self.corners - self.corners[location]).max(axis=1) / self.side
        return self.sample_location(np.exp(-0.5 * (distances / MOVE_DEVIATION) ** 2) * (distances > 0))


class Patch(NamedTuple):
    space: PatchSpace
    location: int
    pattern: Tensor  # side × side × C, at the file's resolution

    def create_proposal(self) -> Edit:
        colors = self.space.pixel_format.to_values(HALF_RANGE * (1 + self.pattern.flatten(0, 1)))
        return Edit(self.space.get_pixels(self.location), colors)


class PatchSearch:
    """With `stops_at_zero`, the search ends as soon as no label of the reference is predicted."""

    def __init__(self, task: Task, space: PatchSpace, objectives: Objectives, stops_at_zero: bool = False) -> None:
        self._task, self._space, self._rng, self._stops_at_zero = task, space, task.rng, stops_at_zero
        initial = Patch(space, 0, task.normal(space.side, space.side, task.pixel_format.channel_count).sign())
        self.tracker = BestCandidateTracker(task, objectives, initial)
        self._location_weights = space.average_around(objectives.label_weights)

    @property
    def is_finished(self) -> bool:
        return self._stops_at_zero and self.tracker.get_best_score(MIOU) == 0

    def run(self, queries: int) -> Search:
        """Explore locations, then mutate the best candidate of each objective in turn."""
        exploration_queries = min(max(round(EXPLORATION_FRACTION * queries), 2 * GENERATION_SIZE), queries)
        yield from self._evolve_patches(MIOU, exploration_queries, self._relocate_patch)
        for objective, count in enumerate(self._allocate_queries(queries - exploration_queries)):
            yield from self._evolve_patches(objective, count, self._mutate_patch)

    def _allocate_queries(self, queries: int) -> list[int]:
        """Divide `queries` among the objectives."""
        classes = self._task.regions.labels.new_tensor(self._task.focus)
        is_present = (self.tracker.objectives.reference.flatten() == classes[:, None]).any(1).cpu().numpy()
        weights = np.where(is_present, PRESENT_CLASS_WEIGHT, 1)
        counts = (CLASS_QUERY_FRACTION * queries * weights // max(weights.sum(), 1)).astype(int)
        counts[counts < MIN_CLASS_QUERIES] = 0
        return [queries - int(counts.sum()), *counts.tolist()]

    def _evolve_patches(self, objective: int, queries: int, create_child: Callable[[Patch], Patch]) -> Search:
        for index in range(queries):
            if index % GENERATION_SIZE == 0:
                if self.is_finished:
                    return
                parent = self.tracker.get_best(objective)
            child = create_child(parent)
            self.tracker.submit(child, (yield child.create_proposal()))

    def _relocate_patch(self, parent: Patch) -> Patch:
        reuses_pattern = self.tracker.query_count and self._rng.random() < REUSE_PROBABILITY
        pattern = parent.pattern if reuses_pattern else self._sample_wave(self._space.side)
        return Patch(self._space, self._space.sample_location(self._location_weights), pattern)

    def _mutate_patch(self, parent: Patch) -> Patch:
        choice = self._rng.random()
        if choice < MOVE_PROBABILITY:
            return parent._replace(location=self._space.sample_neighbor(parent.location))
        if choice < MOVE_PROBABILITY + REPLACE_PROBABILITY:
            return parent._replace(pattern=self._sample_wave(self._space.side))
        side = max(round(self._space.side * self._rng.uniform(*SQUARE_SIDE_RANGE)), 1)
        top, left = self._rng.integers(self._space.side - side + 1, size=2)
        pattern = parent.pattern.clone()
        pattern[top : top + side, left : left + side] = self._sample_wave(side)
        return parent._replace(pattern=pattern)

    def _sample_wave(self, side: int) -> Tensor:
        view = self._task.view
        scale = view.input_size[1] / view.size[1]
        return Wave.sample(self._rng, self._task.pixel_format.channel_count).render_pattern(
            (side, side), self._task.image.device, scale
        )


def search(task: Task, _settings: AttackSettings) -> Search:
    patch_search = PatchSearch(task, PatchSpace(task), Objectives(task))
    yield from patch_search.run(task.queries)
    task.extras += patch_search.tracker.get_class_candidates()


def hide_objects(task: Task, _settings: AttackSettings) -> Search:
    """Search for one patch for each object."""
    if not task.objects:
        return
    space, smallest_first = PatchSpace(task), sorted(task.objects, key=lambda target: len(target.pixels))
    searches = [ObjectPatchSearch(task, space, target) for target in smallest_first]
    yield from _distribute_queries(searches, task.queries, min(MIN_OBJECT_QUERIES, task.queries))
    task.untried_objects = [search.target.object_index for search in searches if not search.is_started]


def _distribute_queries(searches: Sequence[ObjectPatchSearch], remaining: int, min_queries: int) -> Search:
    """Divide `remaining` queries evenly among the unfinished searches."""

    def can_run(search: ObjectPatchSearch) -> bool:
        return remaining > 0 and (not search.is_finished if search.is_started else remaining >= min_queries)

    while pending := list(filter(can_run, searches)):
        for index, search in enumerate(pending):
            if can_run(search):
                search_count = min(remaining // min_queries, len(pending) - index) or 1
                remaining -= yield from search.run(remaining // search_count)


class ObjectPatchSearch:
    """A `PatchSearch` that ignores every label but those of one object."""

    def __init__(self, task: Task, space: PatchSpace, target: TargetObject) -> None:
        self._task, self._space, self.target = task, space, target
        self._object_task = replace(task, focus=())  # with results of its own
        self.is_started = False

    @cached_property
    def _search(self) -> PatchSearch:
        view = self._task.view
        reference = self.target.pixels.new_full(view.grid, -1)
        reference.view(-1).index_fill_(0, view.get_cell_indices(self.target.pixels), self.target.class_index)
        is_grid_reliable = view.grid == view.size or int((reference >= 0).sum()) >= MIN_GRID_CELLS
        return PatchSearch(self._object_task, self._space, Objectives(self._object_task, reference), is_grid_reliable)

    @property
    def is_finished(self) -> bool:
        return self._search.is_finished

    def run(self, queries: int) -> Generator[Any, Any, int]:
        """Spend at most `queries`, and return how many were spent."""
        earlier_count = self._search.tracker.query_count
        if not self.is_started:
            self.is_started = True
            self._task.extras.append(Extra(self._object_task.best, self.target.class_index))
        self._task.best = self._object_task.best
        yield from self._search.run(queries)
        return self._search.tracker.query_count - earlier_count
