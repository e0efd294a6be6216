"""Dividing a search's last steps between the mIoU and the target classes, separately for each row."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from segguard.attacks.base import MIOU
from segguard.attacks.white_box.batch import BatchSearch, ImageBatch
from segguard.attacks.white_box.loop import GradientLoop
from segguard.attacks.white_box.losses import IouLoss

# Fractions of the queries: for all target classes, for one that still has true positives, and for any other, which
# can only get false positives.
MAX_CLASS_FRACTION = 0.3
DETECTED_CLASS_FRACTION = 0.15
UNDETECTED_CLASS_FRACTION = 0.04
MIN_STAGE_STEPS = 3


def count_class_steps(batch: ImageBatch, query_count: int, max_fraction: float = MAX_CLASS_FRACTION) -> int:
    """Return the steps to reserve for the target classes."""
    step_count = int(min(max_fraction, DETECTED_CLASS_FRACTION * len(batch.target_classes)) * query_count)
    return step_count if step_count >= MIN_STAGE_STEPS else 0


def extend_miou_stage(loop: GradientLoop, loss: IouLoss, remaining_steps: int, class_steps: int) -> None:
    """End each row's mIoU stage after `remaining_steps`, plus the `class_steps` that its classes no longer need."""
    unused_steps = loop.batch.to_device([lengths[MIOU] for lengths in _plan_stages(loss, class_steps)])
    loop.schedule.lengths.copy_((loop.schedule.positions + unused_steps[:, None] + remaining_steps).clamp_min(1))


def attack_target_classes(
    loop: GradientLoop, loss: IouLoss, step_count: int, on_start: Callable[[dict[int, int]], None] | None = None
) -> BatchSearch:
    """Finish each row's mIoU stage, then run one stage for each class, from that class's best candidate.

    `on_start` gets the objective of each row that has just started a stage.
    """
    if not step_count:
        return
    assert loop.tracker is not None
    extend_miou_stage(loop, loss, 0, step_count)
    stages_by_start: dict[int, list[tuple[int, int, int]]] = defaultdict(list, {0: []})
    for row, (start, *class_lengths) in enumerate(_plan_stages(loss, step_count)):
        for objective, length in enumerate(class_lengths, start=1):
            if length:
                stages_by_start[start].append((row, objective, length))
            start += length

    objectives = [MIOU] * len(loop.batch)
    starts = sorted(stages_by_start)
    for start, end in zip(starts, [*starts[1:], step_count], strict=True):
        lengths = [0] * len(loop.batch)
        for row, objective, length in stages_by_start[start]:
            objectives[row], lengths[row] = objective, length
        loss.select_objectives(objectives)
        loop.start_stage(lengths, loop.tracker.gather_parameters(objectives))
        if on_start and stages_by_start[start]:
            on_start({row: objective for row, objective, _ in stages_by_start[start]})
        yield from loop.run(end - start)


def _plan_stages(loss: IouLoss, step_count: int) -> list[list[int]]:
    """Return each row's steps for each objective. This synchronizes with the device."""
    return [_divide_steps(step_count, row) for row in loss.get_target_intersections().cpu().numpy()]


def _divide_steps(step_count: int, intersections: np.ndarray) -> list[int]:
    """Return the steps for the mIoU, and then for each target class, given its true-positive cells."""
    lengths = np.zeros(len(intersections), int)
    if step_count:
        fractions = np.where(intersections > 0, DETECTED_CLASS_FRACTION, UNDETECTED_CLASS_FRACTION)
        reserved_fraction = min(MAX_CLASS_FRACTION, DETECTED_CLASS_FRACTION * len(fractions))
        quotas = step_count * fractions / max(fractions.sum(), reserved_fraction)
        for index in np.argsort(-intersections, kind="stable"):
            length = max(int(quotas[index]), MIN_STAGE_STEPS if intersections[index] > 0 else 0)
            lengths[index] = length if MIN_STAGE_STEPS <= length <= step_count - lengths.sum() else 0
    return [step_count - int(lengths.sum()), *lengths.tolist()]
