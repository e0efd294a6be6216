"""`auto` and `hide` against a patch (Brown et al., 2017, arXiv 1712.09665), with its location searched too.

The locations at which the clean image is most sensitive compete by successive halving (Jamieson and Talwalkar, 2016,
arXiv 1502.07943): each gets a few steps, and the better half gets more.
"""

import math
from collections import defaultdict
from collections.abc import Generator, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from segguard.attacks.base import MIOU, Edit, Extra, TargetObject, Task
from segguard.attacks.decision_based import patch as decision_based_patch
from segguard.attacks.settings import AttackSettings
from segguard.attacks.white_box.batch import BatchSearch, ImageBatch, create_edit
from segguard.attacks.white_box.fallback import run_with_fallback
from segguard.attacks.white_box.linf import compute_signed_step
from segguard.attacks.white_box.loop import BatchPerturbation, BestCandidateTracker, GradientLoop, StageSchedule
from segguard.attacks.white_box.losses import IouLoss, ObjectLoss
from segguard.models.inference.fast_path import FastPath
from segguard.threats.patch import find_unprotected_squares

MAX_LOCATIONS = 4096  # a random sample of the free ones, so that a large image costs no more than a small one
MAX_COMPETING_LOCATIONS = 16
QUERIES_PER_LOCATION = 2  # over all rounds of halving
STEP_SIZES = 96, 13  # of a stage's first and last step, in levels
HALVING_FRACTION = 0.65  # of an objective's queries
CLASS_FRACTION = 0.2  # of the queries; one patch can seldom serve two classes
AREA_PRIOR = 0.005  # for the loss: a patch acts locally, so small classes are its best targets
MIN_CLASS_STEPS = 3
MIN_HALVING_STEPS = 10  # a target class with fewer stays at its best location so far
MIN_OBJECT_QUERIES = 8


def search(tasks: Sequence[Task], path: FastPath, settings: AttackSettings) -> BatchSearch:
    batch = ImageBatch(tasks)
    loss = IouLoss(batch, AREA_PRIOR)
    loop = GradientLoop(batch, path, PatchPerturbation(batch), loss)
    tracker = loop.track_results(batch.target_classes)
    class_steps = int(CLASS_FRACTION * tasks[0].queries)
    stage_count = min(len(batch.target_classes), class_steps // MIN_CLASS_STEPS)
    stage_length = class_steps // max(stage_count, 1)
    objectives = [MIOU] * len(batch)
    clean_scores, step_count = yield from _search_locations(
        loop, tracker, objectives, tasks[0].queries - stage_count * stage_length
    )
    loop.start_stage([step_count] * len(batch), tracker.gather_parameters(objectives))
    fallback = partial(decision_based_patch.search, _settings=settings)
    yield from run_with_fallback(loop, step_count, fallback, clean_scores[:, MIOU], batch.budget.patch)
    rankings = [_rank_target_classes(row) for row in loss.get_target_intersections().cpu().numpy()]
    for stage in range(stage_count):
        objectives = [ranking[stage % len(ranking)] for ranking in rankings]
        loss.select_objectives(objectives)
        step_count = stage_length
        if stage_length >= MIN_HALVING_STEPS:
            _, step_count = yield from _search_locations(loop, tracker, objectives, stage_length)
        yield from _refine_patch(loop, tracker, objectives, step_count)
    loop.require_gradients()


def _rank_target_classes(intersections: np.ndarray) -> list[int]:
    """Return the objectives of the classes that are still detected, or else of all."""
    order = np.argsort(-intersections, kind="stable")
    return (1 + order[: np.count_nonzero(intersections) or None]).tolist()


def hide_objects(tasks: Sequence[Task], path: FastPath, _settings: AttackSettings) -> BatchSearch:
    """Give each object a patch and an equal part of the queries. Images with equally many objects form a batch."""
    by_object_count: dict[int, list[tuple[Task, list[TargetObject]]]] = defaultdict(list)
    for task in tasks:
        if targets := _choose_targets(task):
            by_object_count[len(targets)].append((task, targets))
    for object_count, entries in by_object_count.items():
        batch = ImageBatch([task for task, _ in entries])
        perturbation = PatchPerturbation(batch)
        for row_targets in zip(*(targets for _, targets in entries), strict=True):
            loop = GradientLoop(batch, path, perturbation, ObjectLoss(batch, [[target] for target in row_targets]))
            earlier_extras = [task.extras for task in batch.tasks]
            yield from optimize_patch(loop, tasks[0].queries // object_count)
            for task, extras, target in zip(batch.tasks, earlier_extras, row_targets, strict=True):
                task.extras = [*extras, Extra(task.best, target.class_index)]


def _choose_targets(task: Task) -> list[TargetObject]:
    """Take the smallest objects first, and record those that get no query."""
    ordered = sorted(task.objects, key=lambda target: len(target.pixels))
    count = max(task.queries // MIN_OBJECT_QUERIES, 1)
    task.untried_objects = [target.object_index for target in ordered[count:]]
    return ordered[:count]


def optimize_patch(loop: GradientLoop, query_count: int) -> BatchSearch:
    """Search for each row's location and colors, for a loss with one objective."""
    tracker, objectives = loop.track_results(), [0] * len(loop.batch)
    _, step_count = yield from _search_locations(loop, tracker, objectives, query_count)
    yield from _refine_patch(loop, tracker, objectives, step_count)
    loop.require_gradients()


def _search_locations(
    loop: GradientLoop, tracker: BestCandidateTracker, objectives: list[int], query_count: int
) -> Generator[Sequence[Task], None, tuple[Tensor, int]]:
    """Spend a part of the queries on choosing a location. Return the clean scores, and the queries that are left."""
    perturbation = loop.perturbation
    assert isinstance(perturbation, PatchPerturbation)
    halving_steps = round(HALVING_FRACTION * (query_count - 1))
    location_count = min(max(halving_steps // QUERIES_PER_LOCATION, 1), MAX_COMPETING_LOCATIONS)
    clean = loop.query(loop.batch.inputs)
    candidates = perturbation.propose_candidates(clean.gradient, location_count)
    tracker.set_initial([values[0] for values in candidates])
    yield loop.batch.tasks
    yield from _run_successive_halving(loop, candidates, loop.batch.to_device(objectives), halving_steps)
    return clean.scores, query_count - 1 - halving_steps


def _refine_patch(
    loop: GradientLoop, tracker: BestCandidateTracker, objectives: list[int], step_count: int
) -> BatchSearch:
    loop.start_stage([step_count] * len(objectives), tracker.gather_parameters(objectives))
    yield from loop.run(step_count)


def _run_successive_halving(
    loop: GradientLoop, candidates: list[Tensor], objectives: Tensor, step_count: int
) -> BatchSearch:
    """`candidates` are the parameters, as locations×B×…. Each round takes half of the steps that are left."""
    parameters, constant_step_size = loop.perturbation.parameters, [math.inf] * len(objectives)
    rows = torch.arange(len(objectives), device=objectives.device)
    scores = candidates[1].new_full((len(candidates[0]), len(objectives)), torch.inf)
    while step_count:
        trial_length = math.ceil(step_count / 2 / len(scores)) if len(scores) > 1 else step_count
        for index in range(min(len(scores), step_count // trial_length)):
            loop.start_stage(constant_step_size, [values[index] for values in candidates])
            for tasks in loop.run(trial_length, step_count):
                torch.minimum(scores[index], loop.scores[rows, objectives], out=scores[index])
                yield tasks
            step_count -= trial_length
            for values, current in zip(candidates, parameters, strict=True):
                values[index] = current
        survivors = scores.argsort(dim=0, stable=True)[: max(len(scores) // 2, 1)]
        scores, candidates = scores[survivors, rows], [values[survivors, rows] for values in candidates]


class PatchPerturbation(BatchPerturbation):
    """One square in each image, with a color for each of the file's pixels in it."""

    def __init__(self, batch: ImageBatch) -> None:
        self._batch, self._view = batch, batch.view
        sides, locations = zip(*map(self._sample_locations, batch.tasks), strict=True)
        self._sides, self._locations = batch.to_device(sides)[:, None, None], batch.to_device(locations)
        steps = torch.arange(max(sides), device=batch.device)
        self._is_inside = (torch.maximum(steps[:, None], steps) < self._sides).flatten(1)  # sides may differ
        self._offsets = (steps[:, None] * self._view.size[1] + steps).flatten() * self._is_inside
        self._corners = torch.zeros_like(self._offsets[:, :1])
        self._colors = batch.inputs.new_zeros(len(batch), batch.pixel_format.channel_count, self._offsets.shape[1])
        self._direction = torch.zeros_like(self._colors)
        self.parameters, self.optimizer_state = (self._corners, self._colors), (self._direction,)

    def _sample_locations(self, task: Task) -> tuple[int, np.ndarray]:
        """Return the longest side that covers no protected pixel, and the row and column of some free corners."""
        side, is_free = find_unprotected_squares(
            task.frame.protected_mask, task.budget.compute_side_length(self._view.size)
        )
        indices = np.flatnonzero(is_free)
        indices = task.rng.choice(indices, min(len(indices), MAX_LOCATIONS), replace=False)
        return side, np.stack(np.unravel_index(np.resize(indices, MAX_LOCATIONS), is_free.shape), axis=1)

    def initialize(self, gradient: Tensor) -> None:
        for target, (values,) in zip(self.parameters, self.propose_candidates(gradient, 1), strict=True):
            target.copy_(values)

    def propose_candidates(self, gradient: Tensor, count: int) -> list[Tensor]:
        """Return `count`×B×… parameters: the most sensitive locations that do not overlap, colored by the gradient."""
        sensitivities, corners, colors = self._sum_over_patches(gradient.abs().sum(1)), [], []
        for _ in range(count):
            location = self._locations.gather(1, sensitivities.argmax(1)[:, None, None].expand(-1, 1, 2))
            overlaps = ((self._locations - location).abs() < self._sides).all(2)
            sensitivities = torch.where(
                overlaps, sensitivities - sensitivities.amax(1, keepdim=True) - 1, sensitivities
            )
            corners.append(location[..., 0] * self._view.size[1] + location[..., 1])
            colors.append(255.0 * (self._batch.gather_gradient(gradient, corners[-1] + self._offsets) > 0))
        if count > 2:  # a random start can reach a vulnerability that the clean gradient does not show
            corners[-1], colors[-1] = corners[0], self._draw_extreme_colors()
        return [torch.stack(corners), torch.stack(colors)]

    def _draw_extreme_colors(self) -> Tensor:
        """Draw for the budget's whole square, so that the padding of a batch does not change the random streams."""
        longest, side = self._batch.budget.compute_side_length(self._view.size), math.isqrt(self._colors.shape[2])
        squares = torch.stack([task.corners(longest**2).T.view(-1, longest, longest) for task in self._batch.tasks])
        return self._batch.pixel_format.to_levels(squares[..., :side, :side].flatten(2))

    def _sum_over_patches(self, values: Tensor) -> Tensor:
        """Sum B×N values over the patch at each location, with a summed-area table."""
        table = F.pad(values.unflatten(1, self._view.input_size).double().cumsum(1).cumsum(2), (1, 0, 1, 0))
        scale = self._batch.to_device(np.divide(self._view.input_size, self._view.size))
        top, left = (self._locations * scale).floor().long().unbind(2)
        bottom, right = ((self._locations + self._sides) * scale - 1e-6).ceil().long().unbind(2)
        rows = torch.arange(len(table), device=table.device)[:, None]
        return table[rows, bottom, right] - table[rows, top, right] - table[rows, bottom, left] + table[rows, top, left]

    def apply(self) -> Tensor:
        colors = self._batch.pixel_format.quantize_levels(self._colors)
        return self._batch.apply_edits(self._corners + self._offsets, colors, self._is_inside)

    def update(self, gradient: Tensor, scores: Tensor, schedule: StageSchedule) -> None:
        gradient = self._batch.gather_gradient(gradient, self._corners + self._offsets) * self._is_inside[:, None]
        self._colors.add_(compute_signed_step(self._direction, gradient, STEP_SIZES, schedule.progress)).clamp_(0, 255)

    def create_proposal(self, row: int, *parameters: Tensor) -> Edit:
        corner, colors = parameters
        return create_edit(corner + self._offsets[row], colors, self._is_inside[row], self._batch.pixel_format)
