"""Running one attack on many images, for a check and for training alike.

A batched search is stepped as a whole. Per-image generators advance together, and their queries are batched here.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from segguard.attacks.base import Edit, Gradient, InputGradient, InputImage, InputSlope, Slope, painted
from segguard.attacks.plan import PlannedAttack
from segguard.attacks.run import AttackRun, ResumePoint
from segguard.attacks.sample import Sample
from segguard.models.base import Model
from segguard.models.inference.fast_path import FastPath

ProgressCallback = Callable[[int], None]  # is called with the query count of each step


class AttackRunner:
    """One attack on a batch of images, from each one's resume point until `stop` queries."""

    def __init__(
        self,
        planned: PlannedAttack,
        samples: Sequence[Sample],
        model: Model,
        path: FastPath,
        stop: int | None = None,
        resume_points: Sequence[ResumePoint] | None = None,
    ) -> None:
        self.path, self.stop = path, stop or planned.queries
        self._resized: dict[AttackRun, Tensor] = {}  # the clean images at the network's size
        cohort: dict[str, Any] = {}
        self.runs = [
            AttackRun(planned, sample, model, self.stop, resume_point, cohort if planned.cohort else {})
            for sample, resume_point in zip(samples, resume_points or [ResumePoint()] * len(samples), strict=True)
        ]
        self._steps = self._step_batched_searches() if planned.attack.batched else self._step_generators()

    def iterate_steps(self) -> Iterator[list[AttackRun]]:
        """Make one query for every running attack at a time, and yield the runs that were queried."""
        return self._steps

    def _step_batched_searches(self) -> Iterator[list[AttackRun]]:
        running = [run for run in self.runs if run.is_running]
        for size in dict.fromkeys(run.sample.size for run in running):
            runs = {id(run.task): run for run in running if run.sample.size == size}
            first = next(iter(runs.values()))
            for tasks in first.planned.attack.load_search()(
                [run.task for run in runs.values()], self.path, first.settings
            ):
                queried = [runs[id(task)] for task in tasks]
                for run in queried:
                    run.count_query()
                yield queried
            for run in runs.values():
                run.finish()

    def _step_generators(self) -> Iterator[list[AttackRun]]:
        while running := [run for run in self.runs if run.is_running]:
            batches: dict[tuple[Any, ...], list[AttackRun]] = defaultdict(list)
            for run in running:
                if run.query is not None:
                    batches[type(run.query), run.sample.size].append(run)
            responses: dict[AttackRun, Any] = {}
            for batch in batches.values():
                responses.update(zip(batch, self._query_model(batch), strict=True))
            for run in running:
                run.advance(responses.get(run))
            yield list(responses)

    def advance_to(self, counts: Container[int], on_queries: ProgressCallback) -> list[AttackRun]:
        """Step until running attacks reach one of the query `counts`, and return those: none once all have ended."""
        for queried in self.iterate_steps():
            on_queries(len(queried))
            if due_runs := [run for run in queried if run.is_running and run.queries in counts]:
                return due_runs
        return []

    def _query_model(self, runs: list[AttackRun]) -> Sequence[Any]:
        """Return the responses to queries of one kind and size."""
        path, view = self.path, runs[0].view
        queries: list[Any] = [run.query for run in runs]
        match queries[0]:
            case InputGradient():
                return _compute_gradients(queries, lambda inputs: path.compute_grid_logits(inputs, view))
            case Gradient():
                return [Slope(loss, gradient) for loss, gradient, _ in _compute_gradients(queries, path.compute_logits)]
            case InputImage():
                return path.predict_grid_labels(torch.stack([query.image for query in queries]), view).unbind()
            case Edit() if path.mode.exact:
                images = [painted(run.sample.image, *edit) for run, edit in zip(runs, queries, strict=True)]
                return [view.sample_on_grid(labels) for labels in path.predict_labels(torch.stack(images))]
            case Edit():
                inputs = [self._apply_edit(run, edit) for run, edit in zip(runs, queries, strict=True)]
                return path.predict_grid_labels(torch.stack(inputs), view).unbind()
            case _:
                return path.predict_labels(torch.stack(queries)).unbind()

    def _apply_edit(self, run: AttackRun, edit: Edit) -> Tensor:
        if run not in self._resized:
            self._resized[run] = run.view.resize_image(run.sample.image)
        return run.view.apply_pixel_changes(self._resized[run], run.sample.image, *edit)


@torch.enable_grad()
def _compute_gradients(
    queries: Sequence[Gradient | InputGradient], forward: Callable[[Tensor], Tensor]
) -> list[InputSlope]:
    images = torch.stack([query.image for query in queries]).float().requires_grad_()
    logits = forward(images)
    losses = torch.stack([query.loss(row) for query, row in zip(queries, logits, strict=True)])
    (gradients,) = torch.autograd.grad(losses.sum(), images, materialize_grads=True)
    return list(map(InputSlope, losses.detach(), gradients, logits.detach(), strict=True))


def attack_batch(planned: PlannedAttack, samples: Sequence[Sample], model: Model, path: FastPath) -> list[Tensor]:
    """Run an attack to its end, and return each sample's adversarial example, validated against the budget."""
    runner = AttackRunner(planned, samples, model, path)
    for _ in runner.iterate_steps():
        pass
    return [run.get_best_perturbation().tensor for run in runner.runs]
