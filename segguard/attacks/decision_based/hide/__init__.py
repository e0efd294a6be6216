"""Decision-based `hide` for an L0 budget: the fewest pixels for which the model misses each object.

Each object has a generator of trials (`strategies.py`). This module packs the trials of objects that lie far enough
apart into one query.
"""

from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from segguard.attacks.base import Edit, Extra, Query, Search, Task, painted
from segguard.attacks.decision_based.hide.objects import (
    ObjectSearch,
    PerturbationSpace,
    QueryBudget,
    Response,
    Trial,
    merge_perturbations,
)
from segguard.attacks.decision_based.hide.strategies import generate_trials
from segguard.attacks.settings import HideSettings

# The minimum gap between the boxes of objects in one query, in input pixels, and the minimum number of trials that it
# must leave each object. With a gap of 0, all objects share every query.
GAPS = ((32, 30), (16, 30), (8, 30), (1, 8), (0, 0))


def search(task: Task, _settings: HideSettings) -> Search:
    if not task.objects:
        return
    space, budget = PerturbationSpace(task), QueryBudget(task.queries, len(task.objects))
    searches = [ObjectSearch(task, target, space, budget) for target in task.objects]
    task.best = lambda: _combine_objects(space, searches)
    yield from _run_searches(task, searches, budget)
    task.untried_objects = [search.target.object_index for search in searches if not search.trial_count]
    task.extras = [
        Extra(space.create_edit(perturbation), search.target.class_index, hidden_object=search.target)
        for search in searches
        for perturbation in search.get_candidates()
    ]


def _combine_objects(space: PerturbationSpace, searches: Sequence[ObjectSearch]) -> Edit:
    """Hide as many objects as one image's budget covers, and spend the rest on the others."""
    ordered = sorted(searches, key=lambda search: (not search.is_hidden, len(search.best)))
    combined = merge_perturbations(*(search.best for search in ordered))
    return space.create_edit(space.project(combined, space.limit))


class QueryGrouper:
    """Decides which objects may share a query: those with the widest gap that leaves each enough trials."""

    def __init__(self, searches: Sequence[ObjectSearch], queries: int) -> None:
        starts = np.array([(search.rows.min(), search.columns.min()) for search in searches])
        ends = np.array([(search.rows.max(), search.columns.max()) for search in searches])
        gaps = (starts[:, None] - ends).max(2)
        gaps = np.maximum(gaps, gaps.T).clip(0)
        self._indices = {search: index for index, search in enumerate(searches)}
        for min_gap, min_trials in GAPS:
            self._is_apart = gaps >= min_gap
            self.trials_per_object = queries // self._count_groups()
            if self.trials_per_object >= min_trials:
                break

    def select_group(self, waiting: Iterable[ObjectSearch]) -> list[ObjectSearch]:
        """Select the first object, and each further one that lies apart from all that are selected."""
        group, is_free = [], np.ones(len(self._is_apart), bool)
        for search in waiting:
            if is_free[self._indices[search]]:
                group.append(search)
                is_free &= self._is_apart[self._indices[search]]
        return group

    def _count_groups(self) -> int:
        waiting, count = dict(self._indices), 0
        while waiting:
            for search in self.select_group(waiting):
                del waiting[search]
            count += 1
        return count


def _run_searches(task: Task, searches: Sequence[ObjectSearch], budget: QueryBudget) -> Search:
    """Query each object's trials, the longest waiting first, until they or the budget end."""
    grouper = QueryGrouper(searches, budget.queries)
    generators = {search: generate_trials(search, grouper.trials_per_object) for search in searches}
    waiting = {search: next(trials) for search, trials in generators.items()}
    while waiting and budget.spent < budget.queries:
        (first, first_trial), *others = waiting.items()
        compatible = [search for search, trial in others if not (trial.is_exclusive or first_trial.is_exclusive)]
        group = grouper.select_group([first, *compatible])
        responses = yield from _query_trials(task, {search: waiting.pop(search) for search in group})
        budget.spent += 1
        for search, response in zip(group, responses, strict=True):
            with suppress(StopIteration):
                waiting[search] = generators[search].send(response)


def _query_trials(task: Task, trials: dict[ObjectSearch, Trial]) -> Generator[Query, Any, list[Response]]:
    """Make one query of all `trials`, with one synchronization."""
    combined = merge_perturbations(*(trial.perturbation for trial in trials.values()))
    edit = next(iter(trials)).space.create_edit(combined)
    labels = yield painted(task.image, *edit) if any(trial.is_full_size for trial in trials.values()) else edit
    is_coarse = labels.shape != task.view.size
    grid_labels = labels if is_coarse else task.view.sample_on_grid(labels)
    scores = torch.stack([search.scorer.compute_scores(labels, grid_labels) for search in trials]).tolist()
    shared = combined if len(trials) > 1 else None
    return [Response(score, grid_score, is_coarse, shared) for score, grid_score in scores]
