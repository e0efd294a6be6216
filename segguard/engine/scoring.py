"""Scoring images on the exact path. A check, a resumed check and a replay all score here."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import batched
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from segguard.attacks.sample import DevicePerturbation, Sample, compact_labels
from segguard.errors import RunError
from segguard.metrics.iou import count_transitions
from segguard.metrics.objects import count_false_positives
from segguard.models.base import Model
from segguard.policy import Policy
from segguard.results.store import Candidate, ImageResult, ScoredCandidate, StoredObject

MAX_CACHED_SCORES = 4  # for each sample; an attack often submits its last best image again


class Scorer:
    """Scores one sample's candidates on its device."""

    def __init__(self, sample: Sample, num_classes: int, prediction: Tensor | None = None) -> None:
        """`prediction` is a new one for the clean image, where `sample.prediction` is a stored one."""
        self.sample, self._num_classes = sample, num_classes
        self._prediction = sample.prediction if prediction is None else compact_labels(prediction, num_classes)
        self._cache: deque[ScoredCandidate] = deque(maxlen=MAX_CACHED_SCORES)

    def score_clean(self) -> ScoredCandidate:
        return self._score_labels(self._prediction)

    def score_perturbation(self, perturbation: DevicePerturbation, labels: Tensor) -> ScoredCandidate:
        """Measure a perturbation, given the model's labels for it."""
        scored = self._score_labels(compact_labels(labels, self._num_classes))
        scored.candidate.pixels = perturbation.pixel_count
        scored.candidate.sparsity = perturbation.pixel_count / labels.numel()
        scored.candidate.recipe = perturbation.parameters
        if not perturbation.parameters:
            mask, colors = perturbation.packed
            scored = replace(scored, mask=mask, colors=colors)
        self._cache.append(scored)
        return scored

    def find_score(self, perturbation: DevicePerturbation) -> ScoredCandidate | None:
        """Return the score of a perturbation that needs no prediction: a recent one, or one that changes nothing."""
        for scored in self._cache:
            if _is_score_of(scored, perturbation):
                return scored
        return None if perturbation.pixel_count else self.score_perturbation(perturbation, self._prediction)

    def describe_candidate(
        self, scored: ScoredCandidate, perturbation: DevicePerturbation, candidate: Candidate
    ) -> ScoredCandidate:
        """Combine an image's measurements with the fields of one candidate that has this image."""
        fields = candidate.model_dump(include={"queries", "extra", "target", "epsilon", "pattern_sha256"})
        if candidate.epsilon and candidate.target is not None:
            if perturbation.linf_norm > self.sample.frame.pixel_format.compute_max_change(candidate.epsilon):
                raise RunError(
                    f"The perturbation of {self.sample.name} has L∞ norm {perturbation.linf_norm}, which exceeds "
                    f"epsilon={candidate.epsilon}."
                )
            clean = self.sample.prediction
            is_target, is_unchanged = (
                clean == candidate.target,
                torch.from_numpy(scored.labels).to(clean.device) == clean,
            )
            inside, outside = (
                float((is_unchanged & area).sum().double() / area.sum()) for area in (is_target, ~is_target)
            )
            fields |= {"cloaked": 1 - inside, "preserved": outside}
        return replace(scored, candidate=scored.candidate.model_copy(update=fields))

    def add_false_positives(self, scored: ScoredCandidate) -> ScoredCandidate:
        """Count the false-positive objects. Connected components need the host, and any thread may call this."""
        objects, label_maps = self.sample.objects, (self.sample.frame.prediction, self.sample.host_ground_truth)
        gained = np.bincount(scored.flips[:, 1], scored.flips[:, 3], self._num_classes)
        counts = {
            index: count_false_positives(scored.labels, *label_maps, index, objects.min_area)
            for index in objects.classes
            if gained[index] >= objects.min_area
        }
        return replace(scored, candidate=scored.candidate.model_copy(update={"phantoms": counts}))

    def _score_labels(self, labels: Tensor) -> ScoredCandidate:
        confusion, flips = count_transitions(self.sample.ground_truth, self._prediction, labels, self._num_classes)
        candidate = Candidate(queries=1, right=self._count_true_positives(labels))
        return ScoredCandidate(candidate, labels.cpu().numpy(), confusion, flips)

    def _count_true_positives(self, labels: Tensor) -> list[int]:
        """Count each object's correctly labelled pixels."""
        if not self.sample.objects.members:
            return []
        pixels, expected, last_indices = self._object_pixels
        is_correct = labels.flatten().index_select(0, pixels) == expected
        return np.diff(is_correct.cumsum(0)[last_indices].tolist(), prepend=0).tolist()

    @cached_property
    def _object_pixels(self) -> tuple[Tensor, Tensor, Tensor]:
        """The pixels of all objects in turn, their classes, and the index of each object's last pixel."""
        members, device = self.sample.objects.members, self.sample.image.device
        pixels = torch.cat([torch.from_numpy(member.pixels) for member in members]).int().to(device)
        last_indices = torch.tensor([len(member.pixels) for member in members], device=device).cumsum(0) - 1
        return pixels, self.sample.ground_truth.flatten().index_select(0, pixels), last_indices


class Submission(NamedTuple):
    scorer: Scorer
    perturbation: DevicePerturbation
    candidate: Candidate


def score_submissions(model: Model, submissions: Iterable[Submission]) -> Iterator[tuple[Submission, ScoredCandidate]]:
    """Score candidates of any samples, reading ahead only up to the model's concurrency."""
    for group in batched(submissions, model.concurrency):  # noqa: B911
        cached_scores = [scorer.find_score(perturbation) for scorer, perturbation, _ in group]
        images = [
            submission.perturbation.tensor
            for submission, scored in zip(group, cached_scores, strict=True)
            if scored is None
        ]
        predictions = iter(model.predict_all([image.clone() for image in images]) if images else ())
        for submission, scored in zip(group, cached_scores, strict=True):
            scorer, perturbation, candidate = submission
            measured = scored or scorer.score_perturbation(perturbation, next(predictions))
            yield submission, scorer.describe_candidate(measured, perturbation, candidate)


def _is_score_of(scored: ScoredCandidate, perturbation: DevicePerturbation) -> bool:
    if (scored.candidate.pixels, scored.candidate.recipe) != (perturbation.pixel_count, perturbation.parameters):
        return False
    if scored.mask is None or scored.colors is None:
        return True
    mask, colors = perturbation.packed
    return np.array_equal(scored.mask, mask) and np.array_equal(scored.colors, colors)


def describe_clean_result(sample: Sample, scored: ScoredCandidate, policy: Policy) -> ImageResult:
    """Return what the gate needs of a clean image: class areas, objects, and which budgets allow a change."""
    areas = sample.frame.class_areas
    true_classes, predicted_classes, pixel_counts = scored.confusion.T
    false_areas = np.bincount(predicted_classes, pixel_counts * (true_classes != predicted_classes), len(areas))
    ground_truth, min_area = sample.host_ground_truth, sample.objects.min_area
    return ImageResult(
        areas=areas.tolist(),
        annotated=np.bincount(true_classes, pixel_counts, len(areas)).astype(int).tolist(),
        objects=[
            StoredObject(
                class_index=member.class_index, area=len(member.pixels), box=member.box, instance_id=member.instance_id
            )
            for member in sample.objects.members
        ],
        false_positives={
            index: count_false_positives(scored.labels, ground_truth, ground_truth, index, min_area)
            for index in sample.objects.classes
            if false_areas[index] >= min_area
        },
        room={name: scenario.budget.allows_changes(sample.frame) for name, scenario in policy.scenarios.items()},
    )
