"""The two parts of a universal round: rank zero creates its patterns, and then every rank scores them."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from segguard.attacks.plan import PlannedAttack
from segguard.attacks.run import create_task
from segguard.attacks.runner import ProgressCallback
from segguard.attacks.sample import DevicePerturbation, Sample
from segguard.attacks.settings import TransferSettings
from segguard.data import SampleInfo
from segguard.engine.datamodule import EvaluationContext
from segguard.engine.precision import AttackedSample, ConsistencyChecker, InferenceModeSelector
from segguard.engine.scoring import Scorer, Submission
from segguard.errors import InputError, RunError
from segguard.models.base import Model
from segguard.models.inference.fast_path import FastPath
from segguard.results.store import Candidate, list_pattern_paths, read_pattern
from segguard.threats.universal import UniversalPattern

MAX_FITTED_IMAGES = 64  # they stay on the device
CHECKED_IMAGES = 2  # on which a fit's inference mode is compared with the exact path


class PatternFitter:
    """Creates the patterns of a universal attack from the training images alone."""

    def __init__(
        self, model: Model, context: EvaluationContext, device: torch.device, mode_selector: InferenceModeSelector
    ) -> None:
        self._model, self._context, self._device, self._mode_selector = model, context, device, mode_selector

    def create_patterns(self, planned: PlannedAttack, on_queries: ProgressCallback) -> list[UniversalPattern]:
        dataset = self._context.reader.dataset
        if isinstance(planned.settings, TransferSettings):
            paths = list_pattern_paths(Path(planned.settings.directory))
            return [read_pattern(path).project(planned.budget, dataset.pixel_format) for path in paths]
        if not planned.attack.is_search:
            task = create_task(planned, self._load_sample(dataset.samples[dataset.train_indices[0]]), self._model)
            return [planned.attack.load_search()(task, planned.settings)]
        samples = [self._load_sample(info) for info in self._select_samples(planned)]
        for path in self._mode_selector.iterate_paths(planned, samples):
            try:
                pattern = self._fit_pattern(planned, samples, path, on_queries)
                self._require_consistency(planned, pattern, samples[:CHECKED_IMAGES], path)
            except Exception as error:
                self._mode_selector.reject_path(path, error)
                continue
            train_samples = [dataset.samples[index] for index in dataset.train_indices]
            groups = dict.fromkeys(group for info in train_samples for group in (info.group, info.name))
            return [replace(pattern, train_groups=tuple(groups))]
        raise AssertionError("the exact path is never rejected")

    def _select_samples(self, planned: PlannedAttack) -> list[SampleInfo]:
        """Return evenly spaced training images that have an annotated pixel of a class in the objective."""
        context, dataset = self._context, self._context.reader.dataset
        classes = list(planned.objective_classes) or slice(None)

        def has_objective(info: SampleInfo) -> bool:
            areas = context.store.get_entry(context.rounds[0].key, info.key).read_result().annotated
            return bool(np.array(areas)[classes].any())

        samples = list(filter(has_objective, (dataset.samples[index] for index in dataset.train_indices)))
        if not samples:
            raise InputError(
                f"{planned} cannot be fitted, because no training image has an annotated pixel of its target classes. "
                "Add such images, or raise data.sample."
            )
        count = min(len(samples), MAX_FITTED_IMAGES, planned.queries)
        return [samples[index * len(samples) // count] for index in range(count)]

    def _load_sample(self, info: SampleInfo) -> Sample:
        return self._context.load_prediction(self._context.reader.decode(info)).to(self._device).make_sample()

    def _fit_pattern(
        self, planned: PlannedAttack, samples: Sequence[Sample], path: FastPath, on_queries: ProgressCallback
    ) -> UniversalPattern:
        start_time = time.perf_counter()
        tasks = [create_task(planned, sample, self._model) for sample in samples]
        search = planned.attack.load_search()(tasks, path, planned)
        while True:
            try:
                on_queries(next(search))
            except StopIteration as stop:
                return replace(stop.value, fit_seconds=time.perf_counter() - start_time, search_path=path.mode.name)

    def _require_consistency(
        self, planned: PlannedAttack, pattern: UniversalPattern, samples: Sequence[Sample], path: FastPath
    ) -> None:
        images = [_apply_pattern(planned, pattern, sample).tensor for sample in samples]
        predictions = self._model.predict_all([image.clone() for image in images])
        attacked = list(map(AttackedSample, samples, images, predictions, strict=True))
        ConsistencyChecker(self._model, path).require_agreement(attacked)


def submit_pattern(planned: PlannedAttack, pattern: UniversalPattern, scorer: Scorer, info: SampleInfo) -> Submission:
    """Another run's pattern leaves an image unchanged if it was fitted on that image or on its sequence."""
    is_excluded = info.group in pattern.train_groups or info.name in pattern.train_groups
    perturbation = _apply_pattern(planned, pattern, scorer.sample, is_excluded)
    return Submission(scorer, perturbation, Candidate(queries=planned.queries, pattern_sha256=pattern.sha256))


def _apply_pattern(
    planned: PlannedAttack, pattern: UniversalPattern, sample: Sample, is_excluded: bool = False
) -> DevicePerturbation:
    budget, frame = planned.budget, sample.frame
    excluded_mask = frame.protected_mask | is_excluded if budget.protects_critical_classes else is_excluded
    perturbation = DevicePerturbation.from_array(sample, pattern.apply(frame.image, frame.pixel_format, excluded_mask))
    if excess := perturbation.describe_range_error() or budget.excess(perturbation, frame):
        raise RunError(f"{planned} went over budget on {frame.name}: {excess}.")
    return perturbation
