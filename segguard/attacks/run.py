"""One attack on one image: its task, its query count, and the validation of its adversarial examples."""

from collections.abc import Mapping
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from segguard.attacks.base import Edit, Gradient, InputGradient, InputImage, Proposal, Query, Search, TargetObject, Task
from segguard.attacks.plan import PlannedAttack
from segguard.attacks.regions import Regions
from segguard.attacks.sample import DevicePerturbation, Sample
from segguard.errors import RunError
from segguard.metrics.objects import compute_min_pixel_count
from segguard.models.base import Model
from segguard.utils.files import hash_values


class ResumePoint(NamedTuple):
    """The state of an attack at a suspension point."""

    queries: int = 1  # the clean one included
    state: Mapping[str, np.ndarray] = {}
    peer_states: tuple[Mapping[str, np.ndarray], ...] = ()


class AttackRun:
    """Drives the attack's generator. `query` is its next query while `is_running` is true."""

    def __init__(
        self,
        planned: PlannedAttack,
        sample: Sample,
        model: Model,
        stop: int,
        resume_point: ResumePoint,
        shared: dict[str, Any],
    ) -> None:
        self.planned, self.sample, self._stop = planned, sample, stop
        self.queries = resume_point.queries
        self.view = model.get_view(sample.size, sample.image.device)
        assert self.view.pixel_format == sample.frame.pixel_format
        self.task = self._create_task(len(model.classes), resume_point, shared)
        self.query: Query | None = None
        self.gradient_norms: list[Tensor] = []
        self.last_prediction: Tensor | None = None
        self._best: DevicePerturbation | None = None
        self._rendering: Future[np.ndarray] | None = None  # of `task.best`
        self.is_running = planned.budget.allows_changes(sample.frame)
        # `auto` may delegate to another attack's search, which then has its default settings.
        settings_type = planned.attack.settings
        has_settings = isinstance(planned.settings, settings_type)
        self.settings = planned.settings if has_settings else settings_type.model_validate({})
        if self.is_running and not planned.attack.batched:
            self._search: Search = planned.attack.load_search()(self.task, self.settings)
            self.advance(None)

    @property
    def untried_objects(self) -> list[int]:
        """The indices of the objects that an attack on objects made no query for, those of other classes included."""
        if not self.planned.attack.targets_objects:
            return []
        members, classes = self.sample.objects.members, self.planned.object_classes
        excluded = [index for index, member in enumerate(members) if member.class_index not in classes]
        return [*self.task.untried_objects, *excluded]

    def count_query(self) -> None:
        """Count one query of a batched search."""
        if self.queries >= self._stop:
            raise RunError(f"{self.planned} exceeded its budget of {self.queries} queries on {self.sample.name}.")
        self.queries += 1
        self._best = None

    def finish(self) -> None:
        """Mark a batched search as ended, which may have changed its result since its last query."""
        self.is_running, self._best = False, None

    def _create_task(self, num_classes: int, resume_point: ResumePoint, shared: dict[str, Any]) -> Task:
        planned, sample, device = self.planned, self.sample, self.sample.image.device
        previous_queries = resume_point.queries - 1
        seed_values = (
            planned.seed,
            (planned.settings.is_persistent and sample.frame.sequence) or sample.name,
            planned.scenario,
            planned.seed_key or planned.settings.key,
            *([previous_queries] if previous_queries else []),
        )
        seed = int(hash_values(*seed_values)[:15], 16)
        annotation = None if sample.frame.annotation is None else sample.ground_truth
        return Task(
            image=sample.image.clone(),
            regions=Regions(sample.long_prediction, num_classes, planned.budget, annotation),
            view=self.view,
            budget=planned.budget,
            frame=sample.frame,
            queries=planned.queries - resume_point.queries,
            generator=torch.Generator(device).manual_seed(seed),
            rng=np.random.default_rng(seed),
            focus=planned.target_classes,
            objects=_get_detected_objects(sample, planned.object_classes) if planned.object_classes else (),
            min_object_area=sample.objects.min_area,
            round_queries=self._stop - resume_point.queries,
            background=planned.background,
            truth=sample.long_ground_truth if planned.attack.access == "gradients" else None,
            shared=shared,
            previous_queries=previous_queries,
            state=_copy_state_to_device(resume_point.state, device),
            peer_states=tuple(_copy_state_to_device(state, device) for state in resume_point.peer_states),
        )

    def advance(self, response: Any) -> None:
        """Count `response`, send it to the generator, and take the next query."""
        self.queries += response is not None
        self._best = None
        if isinstance(response, Tensor):
            self.last_prediction = response
        elif response is not None:
            self.gradient_norms.append(response.gradient.abs().max())
        try:
            self.query = self._search.send(response)
        except StopIteration:
            self.is_running = False
            return
        if self.query is None:
            return
        if self.queries == self.planned.queries:
            raise RunError(f"{self.planned} exceeded its budget of {self.queries} queries on {self.sample.name}.")
        is_white_box = self.planned.attack.access == "gradients" and isinstance(self.query, Gradient | InputGradient)
        if not (is_white_box or isinstance(self.query, Edit | InputImage)):
            self._require_image(self.query)
        self.is_running = self.queries < self._stop

    def start_rendering(self, executor: Executor) -> None:
        """Render `task.best` in the background, if it is a threat's parameters. Get it before the next query."""
        budget, proposal = self.planned.budget, self.task.best
        if self._best is None and isinstance(proposal, dict) and budget.is_thread_safe:
            frame = self.sample.frame
            self._rendering = executor.submit(budget.render, proposal, frame.image, frame.pixel_format)

    def get_best_perturbation(self) -> DevicePerturbation:
        """Return the attack's best perturbation so far. It is built at most once between two queries."""
        if self._best is None:
            rendering, self._rendering = self._rendering, None
            self._best = self.build_perturbation(self.task.best, rendering.result() if rendering else None)
        return self._best

    def build_perturbation(self, proposal: Proposal, rendered: np.ndarray | None = None) -> DevicePerturbation:
        """Return the perturbation that a proposal describes, or raise if it exceeds the budget."""
        budget, frame = self.planned.budget, self.sample.frame
        value = proposal() if callable(proposal) else proposal
        if isinstance(value, dict):
            image = budget.render(value, frame.image, frame.pixel_format) if rendered is None else rendered
            perturbation = DevicePerturbation.from_array(self.sample, image, value)
        else:
            adversarial = value if isinstance(value, Edit) else self._require_image(value)
            perturbation = DevicePerturbation(self.sample, adversarial)
        if excess := perturbation.describe_range_error() or budget.excess(perturbation, frame):
            raise RunError(f"{self.planned} went over budget on {frame.name}: {excess}.")
        return perturbation

    def _require_image(self, image: object) -> Tensor:
        clean = self.sample.image
        if not (isinstance(image, Tensor) and image.dtype == clean.dtype and image.shape == clean.shape):
            raise RunError(
                f"{self.planned} returned something other than a {self.task.pixel_format} image of type {clean.dtype} "
                f"and shape {list(clean.shape)} for {self.sample.name}."
            )
        return image


def create_task(planned: PlannedAttack, sample: Sample, model: Model) -> Task:
    """Return a sample's task, for a batched search that no `AttackRunner` drives."""
    return AttackRun(planned, sample, model, planned.queries, ResumePoint(), {}).task


def _copy_state_to_device(state: Mapping[str, np.ndarray], device: torch.device) -> dict[str, Tensor]:
    return {name: torch.tensor(values, device=device) for name, values in state.items()}


def _get_detected_objects(sample: Sample, classes: tuple[int, ...]) -> tuple[TargetObject, ...]:
    objects, device = sample.objects, sample.image.device
    is_detected = objects.compute_detection_flags(sample.frame.prediction)
    return tuple(
        TargetObject(
            class_index,
            torch.tensor(pixels, device=device),
            compute_min_pixel_count(objects.missed_fraction, len(pixels)),
            object_index,
        )
        for object_index, (class_index, pixels, *_) in enumerate(objects.members)
        if is_detected[object_index] and class_index in classes
    )
