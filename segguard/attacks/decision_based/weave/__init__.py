"""Weave: segguard's decision-based L0 attack. It spends the whole pixel budget at once, then relocates the pixels.

A response has a label for every pixel, so one query tests many changes, each scored by the IoU drop around it.
There are three stages:

1. Pattern search learns the shapes, phases and colors to which each class is vulnerable (`patterns.py`).
   A round queries a few patterns, and then the crossover of their best tiles.
2. Local search estimates each pixel's gain and replaces the least useful pixels (`local_search.py`).
3. Each critical class in the prediction is occluded in one color after another (`attacks/occlusion.py`). Then both
   searches run again for every critical class, with the whole budget concentrated around it.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from itertools import cycle, islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from segguard.attacks.base import MIOU, Search, Task
from segguard.attacks.colors import BASIC_COLOR_COUNT
from segguard.attacks.decision_based.weave.local_search import LocalSearch
from segguard.attacks.decision_based.weave.patterns import PatternModel, PatternSearch
from segguard.attacks.decision_based.weave.scoring import FlipWeights, TileGrid, Trial, TrialScorer
from segguard.attacks.decision_based.weave.space import LocationSampler, PerturbationSpace, PixelSet, concatenate
from segguard.attacks.occlusion import can_occlude, compute_occlusion_priorities
from segguard.attacks.settings import WeaveSettings

ROUND_LENGTH = 4  # queries of the pattern search, the last of which is the crossover
PATTERN_QUERY_FACTOR = 4  # times the square root of the queries: 40 of 100, and 126 of 1,000
CLASS_QUERY_FRACTION = 0.15  # for the critical classes
PRESENT_CLASS_WEIGHT = 3  # a class in the image can have false negatives as well as false positives
OCCLUSION_FRACTION = 0.35  # of a class's queries, up to one for each basic color and their crossover
CLASS_RADII = (1, 0, 3, 8)  # around a critical class, in tiles; local search uses the last
MAX_CROSSED_TRIALS = max(BASIC_COLOR_COUNT, 2 * len(CLASS_RADII))  # every color, or every radius twice
CROSSOVER_COST_WEIGHT = 0.25  # of the cost of a trial's pixels in a tile, against its IoU drop there
BASE_COST = 0.1  # of the mean IoU drop for one pixel; added so that no class's pixels are free
EPSILON = 1e-30


def search(task: Task, settings: WeaveSettings) -> Search:
    """Spend `task.queries`, resuming from the `weave_` entries of `task.state` if it has them."""
    if not task.queries:
        return
    stages = WeaveSearch(task, settings)
    class_queries = [] if "focus" in settings.without else _allocate_class_queries(task)
    yield from stages.attack_miou(task.queries - sum(class_queries))
    for objective, queries in enumerate(class_queries, start=1):
        if queries:
            yield from stages.attack_class(objective, queries)
    task.extras = stages.scorer.get_class_candidates()


def _allocate_class_queries(task: Task) -> list[int]:
    weights = np.array([PRESENT_CLASS_WEIGHT if task.regions.sizes[target] else 1 for target in task.focus])
    queries = min(CLASS_QUERY_FRACTION * (task.previous_queries + task.queries), task.queries - 1)
    return [int(queries * weight / weights.sum()) for weight in weights]


class WeaveSearch:
    """The stages of one image's search."""

    def __init__(
        self,
        task: Task,
        settings: WeaveSettings,
        create_scorer: Callable[[Task, PerturbationSpace], TrialScorer] = TrialScorer,
    ) -> None:
        space = PerturbationSpace(task)
        self.scorer = create_scorer(task, space)
        self._task, self._disabled = task, settings.without
        self._grid = TileGrid(space, self.scorer)
        self._model = PatternModel(task)
        self._sampler = LocationSampler.cover_image(task, space)
        self._patterns = PatternSearch(self._grid, self._model, self._sampler)
        self._has_local_search = "move" not in settings.without
        self._has_crossover = "splice" not in settings.without

    def attack_miou(self, queries: int) -> Search:
        pattern_queries = self._count_pattern_queries(queries)
        for start in range(0, pattern_queries, ROUND_LENGTH):
            yield from self._run_pattern_round(min(ROUND_LENGTH, pattern_queries - start))
        yield from self._search_locally(MIOU, self.scorer.get_best_trial(), self._sampler, queries - pattern_queries)

    def _count_pattern_queries(self, queries: int) -> int:
        """Return how many of `queries` go to the pattern search. Local search needs one response to start from."""
        if not self._has_local_search:
            return queries
        spent = self._task.previous_queries
        total = 0 if "pattern" in self._disabled else int(PATTERN_QUERY_FACTOR * math.sqrt(spent + queries))
        minimum = 0 if self.scorer.has_responses else 1
        return min(max(total - spent, minimum), queries)

    def _run_pattern_round(self, queries: int) -> Search:
        """Query new patterns, then their crossover with the best trial so far."""
        has_crossover = queries > 1 and self._has_crossover
        trials = [self.scorer.get_best_trial()] if self.scorer.has_responses else []
        for _ in range(queries - has_crossover):
            trials.append((yield from self._patterns.query_new_pattern()))
        if has_crossover:
            yield from self.scorer.query(cross_trials(self._grid, MIOU, self.scorer.get_best_trial(), trials))

    def attack_class(self, objective: int, queries: int) -> Search:
        """Concentrate every class's budget around one critical class, and lower that class's IoU alone."""
        target = self._task.focus[objective - 1]
        if can_occlude(self._task) and self._task.frame.class_areas[target]:
            occlusion_queries = min(round(OCCLUSION_FRACTION * queries), BASIC_COLOR_COUNT + 1)
            yield from self._query_and_cross(objective, self._generate_occlusions(objective), occlusion_queries)
            queries -= occlusion_queries
        samplers = self._sampler.restrict_to_class(target, self._grid.tile_map, CLASS_RADII)
        min_pattern_queries = len(CLASS_RADII) + 1
        has_local_search = self._has_local_search and queries > 2 * min_pattern_queries
        pattern_queries = max(min_pattern_queries, queries // 3) if has_local_search else queries
        best_pixels = self.scorer.get_best_pixels(objective)
        patterns = (self._patterns.sample_pixels(sampler, best_pixels) for sampler in cycle(samplers))
        yield from self._query_and_cross(objective, patterns, pattern_queries)
        if has_local_search:
            # Only the best prediction for the mIoU is stored, so this objective's best pixels are queried again.
            start = yield from self.scorer.query(self.scorer.get_best_pixels(objective))
            yield from self._search_locally(objective, start, samplers[-1], queries - pattern_queries - 1)

    def _generate_occlusions(self, objective: int) -> Iterator[PixelSet]:
        """Yield the same solid regions in each basic color, in a random order."""
        space = self._grid.space
        weights = self.scorer.compute_flip_weights(objective, self.scorer.get_best_trial()).false_negative
        (priorities,) = compute_occlusion_priorities(F.interpolate(weights[None, None], (space.height, space.width)))
        indices = space.project(torch.arange(len(priorities), device=priorities.device), priorities)
        for color_index in cycle(self._task.rng.permutation(BASIC_COLOR_COUNT).tolist()):
            yield PixelSet(indices, space.basic_colors[color_index].expand_as(indices))

    def _query_and_cross(self, objective: int, candidates: Iterator[PixelSet], queries: int) -> Search:
        """Query `candidates`, then cross the last of them with the best trial for the mIoU."""
        has_crossover = queries > 2 and self._has_crossover
        trials: deque[Trial] = deque(maxlen=MAX_CROSSED_TRIALS)
        for pixels in islice(candidates, queries - has_crossover):
            trials.append((yield from self.scorer.query(pixels)))
        if has_crossover:
            yield from self.scorer.query(cross_trials(self._grid, objective, self.scorer.get_best_trial(), [*trials]))

    def _search_locally(self, objective: int, start: Trial, sampler: LocationSampler, queries: int) -> Search:
        if queries:
            yield from LocalSearch(self._task, self._grid, self._model, sampler, objective, start).run(queries)


def cross_trials(grid: TileGrid, objective: int, best: Trial, others: list[Trial]) -> PixelSet:
    """Take each tile's pixels from the trial with the largest IoU drop there, net of the cost of its pixels.

    A class over its cap keeps its most effective pixels, and one under its cap keeps more of those of `best`.
    """
    trials = [best, *others]
    weights = grid.scorer.compute_flip_weights(objective, best)
    candidates = concatenate(*(trial.pixels for trial in trials))
    indices = candidates.indices.view(len(trials), -1)
    tiles = grid.get_tiles(indices)

    drops = grid.blur(torch.stack([grid.compute_drop_map(weights, trial) for trial in trials]))
    pixel_costs = _compute_class_costs(grid, weights, best).take(grid.space.classes.take(indices))
    costs = grid.blur(grid.sum_by_tile(tiles, pixel_costs))
    winners = (drops - CROSSOVER_COST_WEIGHT * costs).max(0).indices

    sources = torch.arange(len(trials), device=tiles.device)[:, None]
    is_winner = winners.take(tiles) == sources
    efficiency = (drops / (drops + costs + EPSILON)).gather(1, tiles)  # from 0 to 1, so it only breaks ties
    priority = 2 * is_winner + (sources == 0) + efficiency
    return candidates.select(grid.space.project(candidates.indices, priority.flatten()))


def _compute_class_costs(grid: TileGrid, weights: FlipWeights, trial: Trial) -> Tensor:
    """Return the cost of one pixel of each class: the IoU drop in that class for each of the trial's pixels in it."""
    scorer, classes = grid.scorer, grid.space.classes.take(trial.pixels.indices)
    drops = scorer.sum_by_class(scorer.compute_label_drops(weights, trial), scorer.clean)
    pixel_counts = scorer.sum_by_class(torch.ones_like(classes)[None], classes[None])
    return drops / pixel_counts.clamp_min(1) + BASE_COST * drops.sum() / len(classes)
