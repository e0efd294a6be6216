"""A decision-based search for the images on which gradient ascent achieves almost no IoU drop.

A valid gradient can still miss a vulnerability that only a large step reveals, so apparent robustness is confirmed by
a search without gradients (Athalye, Carlini and Wagner, 2018, arXiv 1802.00420). Its queries replace the
perturbation in their rows of the batch, while the other rows go on as before.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from segguard.attacks.base import MIOU, Edit, Extra, InputImage, Query, Search, Task
from segguard.attacks.white_box.batch import BatchSearch, ImageBatch
from segguard.attacks.white_box.loop import GradientLoop
from segguard.models.inference.upsampling import argmax_classes

MIN_DROP = 0.01  # relative to the clean mIoU: a smaller drop means that the gradient has achieved nothing
FALLBACK_FRACTION = 0.4  # of the steps on the mIoU
MIN_FALLBACK_STEPS = 3


def run_with_fallback(
    loop: GradientLoop,
    step_count: int,
    search: Callable[[Task], Search],
    clean_scores: Tensor,
    trivial_drops: Tensor | float = 0,
) -> BatchSearch:
    """Take `step_count` steps on the mIoU. Rows without a sufficient drop so far spend them on `search`.

    `trivial_drops` is what the budget achieves against any model, by misclassifying only the pixels that it changes.
    """
    assert loop.tracker is not None
    best_scores, rows = loop.tracker.scores[:, MIOU], []
    if step_count >= MIN_FALLBACK_STEPS:
        drops = 1 - torch.minimum(best_scores, loop.scores[:, MIOU]) / clean_scores
        is_sufficient = drops >= MIN_DROP + trivial_drops
        rows = [row for row, flag in enumerate(is_sufficient.tolist()) if not flag]
    if not rows:
        yield from loop.run(step_count)
        return

    batch = loop.batch
    tasks = {
        row: replace(batch.tasks[row], queries=step_count, previous_queries=0, state={}, shared={}) for row in rows
    }
    searches = {row: search(task) for row, task in tasks.items()}
    queries: dict[int, Query | None] = {row: query for row in rows if (query := next(searches[row], None)) is not None}
    fallback_scores = torch.full_like(best_scores, torch.inf)
    for _ in range(step_count):
        response = loop.step({row: _render_query(batch, row, query) for row, query in queries.items()})
        fallback_scores = torch.minimum(fallback_scores, response.scores[:, MIOU])
        predictions = argmax_classes(response.logits).unflatten(1, batch.view.grid)
        for row in list(queries):
            try:
                queries[row] = searches[row].send(predictions[row])
            except StopIteration:
                del queries[row]
        yield batch.tasks
    for row, task in tasks.items():
        parent = batch.tasks[row]
        is_stronger = fallback_scores[row] < best_scores[row]
        parent.best, weaker = (task.best, parent.best) if is_stronger else (parent.best, task.best)
        parent.extras += [*task.extras, Extra(weaker)]


def _render_query(batch: ImageBatch, row: int, query: Query | None) -> Tensor:
    """Return the network's channels×N input for a decision-based query."""
    assert isinstance(query, Edit | InputImage)
    if isinstance(query, InputImage):
        return query.image.flatten(0, 1).T
    resized = batch.inputs[row].T.unflatten(0, batch.view.input_size)
    return batch.view.apply_pixel_changes(resized, batch.tasks[row].image, *query).flatten(0, 1).T
