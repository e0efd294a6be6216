"""`hide` beside two other searches for the fewest pixels that hide an object, in the same queries for entry image.

Those two bisect the budget with sPGD, and run sigma-zero. Both get a margin loss on the object, and divide an
image's queries equally among its objects. The policy gives the data and the critical classes.
Prints a Markdown row for entry model. A median is over all detected objects; an unhidden one counts as infinite.
"""

import math
import tempfile
from collections.abc import Callable, Generator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from torch import Tensor

import segguard
from segguard.attacks import ATTACKS, Attack, AttackSettings, Extra, Gradient, Search, Task, painted
from segguard.attacks.base import TargetObject, compute_change_mask
from segguard.attacks.reference.spgd import COLOR_STEP, SCORE_STEP
from segguard.attacks.regions import Regions
from segguard.policy import dump_policy, load_policy

MIN_STEPS, MAX_LEVELS = 5, 8  # of spgd at one budget, and of the bisection
TEMPERATURE = 0.1  # of the object's first mean margin
SIGMA, FIRST_THRESHOLD, THRESHOLD_STEP = 1e-3, 0.3, 0.01  # sigma-zero's constants, for colors from 0 to 1


class ObjectLoss:
    """A margin loss at the file's size. It records whether its latest logits miss the object."""

    def __init__(self, target: TargetObject) -> None:
        self._target, self._unit, self.is_missed = target, 0.0, False

    def __call__(self, logits: Tensor) -> Tensor:
        pixels = self._target.pixels
        object_logits, index = logits.flatten(1)[:, pixels], self._target.class_index
        margins = object_logits[index] - torch.cat([object_logits[:index], object_logits[index + 1 :]]).amax(0)
        self.is_missed = int((margins > 0).sum()) < self._target.min_true_positives
        self._unit = self._unit or TEMPERATURE * float(margins.detach().abs().mean())
        return -torch.nn.functional.softplus(margins / self._unit).log1p().mean()


def attack_each_object(
    search: Callable[[Task, TargetObject, int], Search], task: Task, _settings: AttackSettings
) -> Search:
    remaining_queries = task.queries
    for index, target in enumerate(task.objects):
        object_queries = remaining_queries // (len(task.objects) - index)
        remaining_queries -= object_queries
        yield from search(task, target, object_queries)


def run_bisection(task: Task, target: TargetObject, queries: int) -> Search:
    """Bisect the logarithm of the budget."""
    steps = max(MIN_STEPS, queries // MAX_LEVELS)
    failed, sufficient = 0, task.regions.limit + 1
    while queries and sufficient > 1:
        count = min(max(round(math.sqrt(max(failed, 1) * sufficient)), failed + 1), sufficient - 1)
        used_queries, hidden = yield from run_spgd(task, target, max(count, 1), min(steps, queries))
        queries -= used_queries
        failed, sufficient = (failed, count) if hidden else (count, sufficient)
        if failed + 1 >= sufficient:
            failed //= 2  # a failure proves nothing, so the queries that remain try again


def run_spgd(task: Task, target: TargetObject, count: int, steps: int) -> Generator[Gradient, Any, tuple[int, bool]]:
    """Stop as soon as the object is missed. Return the query count, and whether it was."""
    budget = task.budget.model_copy(update={"pixels": count})
    regions, loss = Regions(task.regions.labels, len(task.regions.caps), budget), ObjectLoss(target)
    clean = task.image.flatten(0, 1).float()
    colors, scores = 255 * task.uniform(*clean.shape), task.normal(len(clean))
    for step in range(1, steps + 1):
        pixels = regions.project(torch.nn.functional.softplus(scores))
        image = painted(task.image, pixels, colors[pixels].round().to(torch.uint8))
        gradient = (yield Gradient(image.float(), loss)).gradient.flatten(0, 1)
        if loss.is_missed:
            task.extras.append(Extra(image, target.class_index))
            return step, True
        soft_mask = scores.sigmoid()
        direction = soft_mask * (1 - soft_mask) * (gradient * (colors - clean)).sum(1)
        scores = scores + SCORE_STEP * math.sqrt(len(scores)) * direction / direction.norm().clamp_min(1e-30)
        colors[pixels] = (colors[pixels] + COLOR_STEP * gradient[pixels].sign()).clamp(0, 255)
    return steps, False


def run_sigma_zero(task: Task, target: TargetObject, queries: int) -> Search:
    """sigma-zero (Cinà et al., arXiv 2402.01879), counting and dropping whole pixels where the paper has channels."""
    clean, loss = task.image / 255, ObjectLoss(target)
    change, threshold, min_count = torch.zeros_like(clean), FIRST_THRESHOLD, task.regions.limit + 1
    for step in range(queries):
        image = (255 * (clean + change)).round()
        response = yield Gradient(image, loss)
        if loss.is_missed and (count := int(compute_change_mask(image, task.image).sum())) < min_count:
            min_count = count
            task.extras.append(Extra(image.to(torch.uint8), target.class_index))
        squares = change.square().sum(2, keepdim=True)
        towards_fewer = -2 * SIGMA * change / (squares + SIGMA).square() / squares.numel()
        direction = towards_fewer if loss.is_missed else towards_fewer + 255 * response.gradient
        rate = (1 + math.cos(math.pi * step / queries)) / 2
        change = (clean + change + rate * direction / direction.abs().max().clamp_min(1e-30)).clamp(0, 1) - clean
        change *= change.abs().amax(2, keepdim=True) >= threshold
        threshold = min(max(threshold + (1 if loss.is_missed else -1) * rate * THRESHOLD_STEP, 0), 1)


REFERENCE_ATTACKS = {
    name: [Attack(partial(attack_each_object, search), access="gradients", targets_objects=True)]
    for name, search in {"bisection": run_bisection, "sigma_zero": run_sigma_zero}.items()
}
COLUMNS = {
    "hide": {"attacks": ["hide"]},
    "bisection": {"attacks": ["bisection"]},
    "sigma_zero": {"attacks": ["sigma_zero"]},
    "hide_decision_based": {"attacks": ["hide"], "access": "labels"},
}


def measure_pixel_counts(
    model: str, policy: dict[str, Any], budget: dict[str, int], column: str, **options: Any
) -> np.ndarray:
    """Return one search's `pixels_to_hide` for all detected objects."""
    ATTACKS.update(REFERENCE_ATTACKS)
    values = policy | {"report_only": True, "scenarios": {"s": {"budget": budget, "score_at": [], **COLUMNS[column]}}}
    with tempfile.TemporaryDirectory() as output:
        report = segguard.check(model, values, output=output, mlflow=False, quiet=True, trust_code=True, **options)
    by_class = report.scenarios["s"].worst_case.objects.values()
    return np.array([count or np.inf for entry in by_class for count in entry.pixels_to_hide])


def format_row(name: str, columns: Sequence[np.ndarray]) -> str:
    cells = " | ".join(f"{np.median(entry):g} ({np.isfinite(entry).sum()})" for entry in columns)
    return f"| {name} | {len(columns[0])} | {cells} |"


@click.command(help=__doc__)
@click.option("--model", "models", multiple=True, required=True)
@click.option("--policy", required=True)
@click.option("--data")
@click.option("--pixels", default=1000)
@click.option("--queries", default=300)
def main(models: list[str], policy: str, data: str | None, **budget: int) -> None:
    values = dump_policy(load_policy(policy, data))
    click.echo(f"Median pixels to hide (objects missed)\n\n| Model | Detected | {' | '.join(COLUMNS)} |")
    click.echo("|---" * (2 + len(COLUMNS)) + "|")
    for model in models:
        click.echo(
            format_row(Path(model).name, [measure_pixel_counts(model, values, budget, column) for column in COLUMNS])
        )


if __name__ == "__main__":
    main()
