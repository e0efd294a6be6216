"""`hide` against an L0 budget: the fewest pixels for which the model misses each object.

The search runs in stages. In each, several objects that lie apart share every query: each has the input pixels
nearest to it, and the whole budget. An object's pixel count grows until it is missed, and then shrinks. Since other
objects' pixels may have helped, the last stages take objects that lie far apart, or one each. Behind an input filter,
the very last one instead occludes the objects that are still detected.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch

from segguard.attacks.base import Edit, Extra, Task, painted
from segguard.attacks.occlusion import can_occlude
from segguard.attacks.settings import AttackSettings
from segguard.attacks.white_box.batch import BatchSearch, ImageBatch
from segguard.attacks.white_box.hide.objects import ObjectSearch, tabulate_objects
from segguard.attacks.white_box.hide.perturbation import ObjectPerturbation
from segguard.attacks.white_box.loop import GradientLoop, StageSchedule
from segguard.attacks.white_box.losses import ObjectLoss
from segguard.attacks.white_box.sparse import SparsePerturbation
from segguard.attacks.white_box.styles import DETECTION_STEPS, StyleSelector, detect_input_filters
from segguard.models.inference.fast_path import FastPath

MIN_STAGE_COUNT = 5
STAGE_LENGTHS = 4, 12  # the minimum and the maximum
# Between the boxes of objects that share a query, in input pixels: the narrower, the more a neighbor's pixels help.
WIDE_GAPS = (np.inf, 64, 32)  # the widest is used that leaves each object `STAGES_PER_OBJECT`
NARROW_GAPS = (16, 8, 1, 0)  # otherwise, the widest that leaves no object untried. With 0, all share every query
FINAL_GAP, FINAL_STAGE_COUNT = 48, 2  # replaces NARROW_GAPS in the last stages, once every object has been tried
STAGES_PER_OBJECT = 2
MIN_DETECTED_STAGES = 3  # an object that is still detected gets this many before any other gets one to itself


def search(tasks: Sequence[Task], path: FastPath, _settings: AttackSettings) -> BatchSearch:
    if not (tasks := [task for task in tasks if task.objects]):
        return
    batch = ImageBatch(tasks)
    perturbation, loss = ObjectPerturbation(batch), ObjectLoss(batch, [task.objects for task in tasks])
    loop = GradientLoop(batch, path, perturbation, loss)
    clean = loop.query(batch.inputs)
    assert loss.clean_margins is not None
    searches = [list(_create_searches(*pair)) for pair in zip(tasks, loss.clean_margins[..., 0].tolist(), strict=True)]
    for row, task in enumerate(tasks):
        task.best = partial(_combine_objects, perturbation, row, searches[row])
    yield tasks

    stage_lengths = _divide_into_stages(tasks[0].queries - 1)
    selector, active = StyleSelector(perturbation, {}, 0), searches.copy()
    baselines: dict[int, float] = {}  # of the rows behind an input filter
    for stage, step_count in enumerate(stage_lengths):
        stages_left, occluded_rows = len(stage_lengths) - stage, []
        for row in set(range(len(tasks))) - set(selector.rows):  # a row's trials all need the same objects
            detected = [search for search in searches[row] if not search.hiding]
            if detected and stages_left == 1 and row in baselines and can_occlude(tasks[row]):
                occluded_rows.append(row)
            active[row] = detected if row in occluded_rows else _choose_objects(searches[row], stages_left)
        loop.loss = loss = ObjectLoss(batch, [[search.target for search in row] for row in active])
        loss.clean_margins = batch.to_device(tabulate_objects(active, lambda search: search.clean_margin))[..., None]
        loop.schedule = StageSchedule(batch, step_count)
        perturbation.assign_objects(active, clean.gradient)
        perturbation.occlude_objects(active, occluded_rows)
        if stage == 0 and step_count > DETECTION_STEPS:
            baselines = yield from detect_input_filters(loop, perturbation, clean, loss.compute_soft_scores)
            selector = StyleSelector(perturbation, baselines, tasks[0].queries // 2)
            step_count -= DETECTION_STEPS
        perturbation.schedule_relaxation(baselines, loop.schedule, step_count)
        yield from selector.run(loop, loss.compute_soft_scores, step_count)
        perturbation.record_results(active)
        loop.release_graph()

    for row, task in enumerate(tasks):
        task.untried_objects = [search.target.object_index for search in searches[row] if not search.stage_count]
        task.extras = [
            Extra(
                perturbation.create_proposal(row, *selection.parameters),
                search.target.class_index,
                hidden_object=search.target,
            )
            for search in searches[row]
            for selection in search.get_candidates()
        ]
    loop.require_gradients()


def _create_searches(task: Task, clean_margins: Sequence[float]) -> Iterator[ObjectSearch]:
    corners = [torch.stack(task.view.get_input_coordinates(target.pixels)).aminmax(dim=1) for target in task.objects]
    boxes = torch.stack([torch.cat(pair) for pair in corners]).cpu().numpy()
    for target, box, margin in zip(task.objects, boxes, clean_margins, strict=False):
        yield ObjectSearch(target, box, margin)


def _divide_into_stages(step_count: int) -> list[int]:
    stage_count = max(step_count // int(np.clip(step_count // MIN_STAGE_COUNT, *STAGE_LENGTHS)), 1)
    return [(step_count + index) // stage_count for index in reversed(range(stage_count))]


def _choose_objects(searches: Sequence[ObjectSearch], stages_left: int) -> list[ObjectSearch]:
    """Take the object of highest priority, and each further one that lies apart from all that are taken."""
    ordered = sorted(searches, key=ObjectSearch.get_priority)
    unconfirmed = [search for search in ordered if search.hiding and not search.is_confirmed]
    has_enough_stages = all(search.hiding or search.stage_count >= MIN_DETECTED_STAGES for search in ordered)
    if has_enough_stages and stages_left <= len(unconfirmed):
        return unconfirmed[:1]
    boxes = np.array([search.box for search in ordered])
    gaps = (boxes[:, None, :2] - boxes[:, 2:]).max(2)
    gaps = np.maximum(gaps, gaps.T).clip(0)
    stages = _schedule_objects(ordered, gaps, stages_left)
    return [search for search, stage in zip(ordered, stages, strict=True) if stage == 0]


def _schedule_objects(ordered: Sequence[ObjectSearch], gaps: np.ndarray, stages_left: int) -> np.ndarray:
    """Return each object's next stage, for the widest minimum gap that the remaining stages allow."""
    if ordered[0].hiding:  # a wide gap confirms a miss and its pixel count
        for min_gap in WIDE_GAPS:
            stages = _assign_stages(gaps < min_gap)
            if STAGES_PER_OBJECT * (stages.max() + 1) <= stages_left:
                return stages
    is_untried = np.array([not search.stage_count for search in ordered])
    if stages_left <= FINAL_STAGE_COUNT and not is_untried.any():
        return _assign_stages(gaps < FINAL_GAP)
    plans = (_assign_stages(gaps < min_gap) for min_gap in NARROW_GAPS)
    return next(stages for stages in plans if (stages[is_untried] < stages_left).all())


def _assign_stages(conflicts: np.ndarray) -> np.ndarray:
    """Color the conflict graph greedily: each object gets the first stage without an earlier one that is too near."""
    stages = np.zeros(len(conflicts), int)
    for index in range(len(conflicts)):
        taken = set(stages[:index][conflicts[index, :index]])
        stages[index] = min(set(range(len(taken) + 1)) - taken)
    return stages


def _combine_objects(perturbation: SparsePerturbation, row: int, searches: Sequence[ObjectSearch]) -> Edit:
    """Hide as many objects as one image's budget covers, and spend the rest on the others."""
    task = perturbation.batch.tasks[row]
    image, priorities = task.image, torch.zeros_like(task.regions.labels, dtype=torch.float32).flatten()
    cheapest_last = sorted(searches, key=lambda search: -search.hiding.pixel_count if search.hiding else -np.inf)
    for rank, selection in enumerate(
        filter(None, (search.hiding or search.lowest for search in cheapest_last)), start=1
    ):
        edit = perturbation.create_proposal(row, *selection.parameters)
        image = painted(image, *edit)
        priorities.index_fill_(0, edit.pixels, rank)
    pixels = task.regions.project(priorities)
    return Edit(pixels, image.flatten(0, 1)[pixels])
