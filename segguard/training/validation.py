"""What hardening optimizes: a policy's rules, estimated under short attacks on the validation images."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from segguard.attacks.plan import PlannedAttack
from segguard.attacks.runner import AttackRunner
from segguard.attacks.sample import Sample
from segguard.attacks.white_box.validation import InvalidGradientError, select_backward_mode
from segguard.config.base import find_class_index
from segguard.config.options import Options
from segguard.data import SampleInfo, SegmentationDataset
from segguard.engine.precision import InferenceModeSelector
from segguard.engine.scoring import Scorer, Submission, score_submissions
from segguard.evaluation import create_sample_reader
from segguard.metrics.iou import compute_iou, compute_iou_counts, compute_miou
from segguard.metrics.worst_case import gather_selected, minimize_class_iou, minimize_miou
from segguard.models.base import Model
from segguard.planning import plan_attacks
from segguard.policy import Policy, rules
from segguard.reporting import console
from segguard.results.store import Candidate, ScoredCandidate
from segguard.training.datamodule import TrainingData
from segguard.training.perturbation import plan_training_attacks

VALIDATION_QUERIES = 10  # of `auto`, for each scenario and image
MAX_CONFIRMATION_QUERIES = 50  # of each of the policy's own attacks
REQUIRED_MARGIN = 0.05  # by which a rule should pass, since the gate has other images and more queries
CLASS_RULE_WEIGHT = 2  # of a rule on a class or its objects, relative to one on the mIoU
ROBUSTNESS_WEIGHT = 0.25  # of the mean robust IoU, which ranks models whose rules are equally satisfied

type Suites = Mapping[str, Sequence[PlannedAttack]]  # by scenario


class ImageCounts(NamedTuple):
    """The result of one scenario on one image."""

    pixels: np.ndarray  # candidate × class × (intersection, union); candidate 0 is the clean image
    objects: np.ndarray  # class × (annotated, detected, missed)


@dataclass(frozen=True)
class ValidationResult:
    """The metrics of one model on the validation images. They rank models; only a check measures robustness."""

    clean_miou: float
    robust_mious: dict[str, float]  # by scenario
    score: float  # higher is better
    min_margin: float  # by which the worst rule passes; -inf unless all rules can be estimated
    breached_scenarios: tuple[str, ...] = ()  # those with a rule that does not pass by REQUIRED_MARGIN
    breached_classes: tuple[int, ...] = ()
    step: int = 0

    @property
    def robust_miou(self) -> float:
        return fmean(self.robust_mious.values())

    def compute_regression(self, original: ValidationResult, clean_slack: float) -> float:
        """Return the sum of the clean mIoU lost beyond `clean_slack` and the robust mIoU lost in each scenario."""
        drops = [miou - self.robust_mious[name] for name, miou in original.robust_mious.items()]
        return sum(max(drop, 0) for drop in (original.clean_miou - self.clean_miou - clean_slack, *drops))

    def __str__(self) -> str:
        attacked = ", ".join(f"{miou:.3f} under {name}" for name, miou in self.robust_mious.items())
        return f"mIoU {self.clean_miou:.3f} clean, {attacked}"


def plan_validation_suites(policy: Policy, model: Model, queries: int | None = None) -> Suites:
    """Plan each scenario's training attacks: a short search and noise, or else its corruptions."""
    scenarios = plan_training_attacks(policy, model, queries or VALIDATION_QUERIES)
    return {name: scenario.attacks for name, scenario in scenarios.items()}


def plan_confirmation_suites(policy: Policy, model: Model) -> Suites:
    """Plan all of the policy's own attacks."""
    scenarios = {name: scenario.to_per_image() for name, scenario in policy.scenarios.items()}
    attacks = [
        replace(planned, queries=min(planned.queries, MAX_CONFIRMATION_QUERIES))
        for planned in plan_attacks(policy.model_copy(update={"scenarios": scenarios}), model)
    ]
    return {name: list(suite) for name, suite in groupby(attacks, key=lambda planned: planned.scenario)}


class Validator:
    """Attacks `model` on images of `dataset`. Without annotations, the target is its first prediction for each."""

    def __init__(self, policy: Policy, model: Model, dataset: SegmentationDataset, device: torch.device) -> None:
        self._model, self._device = model, device
        self._reader = replace(create_sample_reader(model, dataset, policy), max_cache_bytes=0)
        self._pseudo_labels: dict[str, np.ndarray] = {}

    def begin_validation(self, suites: Suites) -> None:
        """Call this whenever the weights or the input filter have changed, since the fast path copies the model."""
        self._suites, self._modes = suites, InferenceModeSelector(self._model, self._device, Options())

    def attack_sample(self, info: SampleInfo) -> dict[str, ImageCounts]:
        """Return one image's counts, by scenario."""
        scorer, counts = Scorer(self._load_sample(info), len(self._model.classes)), {}
        for name, suite in self._suites.items():
            attacked = (scored for planned in suite for scored in self._attack(planned, scorer))
            counts[name] = self._count_candidates(scorer.sample, [scorer.score_clean(), *attacked])
        return counts

    def _load_sample(self, info: SampleInfo) -> Sample:
        decoded = self._reader.decode(info).to(self._device)
        prediction = self._model.predict(decoded.image).short().cpu().numpy()
        if decoded.annotation is None:
            pseudo_labels = self._pseudo_labels.setdefault(info.key, prediction)
            objects = self._reader.attach_prediction(decoded, pseudo_labels).objects
            decoded = replace(decoded, annotation=pseudo_labels, objects=objects)
        return self._reader.attach_prediction(decoded, prediction).make_sample()

    def _attack(self, planned: PlannedAttack, scorer: Scorer) -> Iterator[ScoredCandidate]:
        """Yield the attack's best candidate, then those for single classes and objects."""
        samples = [scorer.sample]
        runner = AttackRunner(planned, samples, self._model, next(self._modes.iterate_paths(planned, samples)))
        for _ in runner.iterate_steps():
            pass
        (run,) = runner.runs
        perturbations = run.get_best_perturbation(), *(run.build_perturbation(extra.image) for extra in run.task.extras)
        submissions = (Submission(scorer, values, Candidate(queries=run.queries)) for values in perturbations)
        return (scored for _, scored in score_submissions(self._model, submissions))

    def _count_candidates(self, sample: Sample, candidates: Sequence[ScoredCandidate]) -> ImageCounts:
        objects, num_classes = sample.objects, len(self._model.classes)
        detection_flags = objects.compute_detection_flags(sample.frame.prediction)
        miss_flags = np.any([objects.compute_miss_flags(scored.candidate.right) for scored in candidates], axis=0)
        object_counts = np.zeros((num_classes, 3), int)
        for member, is_detected, is_missed in zip(objects.members, detection_flags, miss_flags, strict=True):
            object_counts[member.class_index] += (1, is_detected, is_detected and is_missed)
        pixel_counts = np.stack([compute_iou_counts(scored.confusion, num_classes) for scored in candidates])
        return ImageCounts(pixel_counts, object_counts)


class _ScenarioMetrics:
    """One scenario's metrics, pooled over the images. A class index of None stands for the mIoU."""

    def __init__(self, images: Sequence[ImageCounts]) -> None:
        # `np.resize` repeats the candidates of an image that has fewer than the others.
        candidate_count = max(len(image.pixels) for image in images)
        self._pixels = np.stack(
            [np.resize(image.pixels, (candidate_count, *image.pixels.shape[1:])) for image in images]
        )
        self._objects = np.sum([image.objects for image in images], axis=0)

    def compute_clean_iou(self, class_index: int | None = None) -> float:
        counts = self._pixels[:, 0].sum(axis=0)
        return float(np.nan_to_num(compute_miou(counts)) if class_index is None else compute_iou(counts[class_index]))

    def compute_robust_iou(self, class_index: int | None = None) -> float:
        if class_index is None:
            counts = gather_selected(self._pixels, minimize_miou(self._pixels))
            return float(np.nan_to_num(compute_miou(counts.sum(axis=0))))
        counts = self._pixels[:, :, class_index]
        return float(compute_iou(gather_selected(counts, minimize_class_iou(counts)).sum(axis=0)))

    def estimate_metric(self, kind: rules.RuleKind, class_index: int | None) -> float:
        """Return NaN for a rule that needs a baseline or an attack's own metric, or whose class does not occur."""
        annotated, detected, missed = self._objects[class_index or 0].tolist()
        match type(kind):
            case rules.MinCleanIou:
                return self.compute_clean_iou(class_index)
            case rules.MinRobustIou:
                return self.compute_robust_iou(class_index)
            case rules.MaxIouDrop:
                return self.compute_clean_iou(class_index) - self.compute_robust_iou(class_index)
            case rules.MinCleanObjectRecall if annotated:
                return detected / annotated
            case rules.MinRobustObjectRecall if annotated:
                return (detected - missed) / annotated
            case rules.MaxObjectsLost if annotated:
                return missed / detected if detected else 1.0  # detecting nothing must not satisfy the rule
        return math.nan


def summarize_counts(
    policy: Policy, classes: Sequence[str], images: Sequence[Mapping[str, ImageCounts]], gate_miou: float
) -> ValidationResult:
    """Estimate the policy's rules. `gate_miou` is the original's clean mIoU on the gate's data.

    The original was usually trained on the validation images, and scores higher on them than on the gate's. So a
    metric that has a minimum is scaled down by the ratio of the two clean mIoUs.
    """
    metrics = {name: _ScenarioMetrics([image[name] for image in images]) for name in images[0]}
    unattacked = _ScenarioMetrics([_select_clean(next(iter(image.values()))) for image in images])
    clean_miou = unattacked.compute_clean_iou()
    scale = gate_miou / clean_miou if clean_miou > gate_miou else 1
    weights, shortfalls, margins = [], [], []
    breached_scenarios: set[str] = set()
    breached_classes: set[int] = set()
    for name, scenario in policy.scenarios.items():
        for rule in scenario.rules:
            class_index = find_class_index(rule.class_name, classes) if rule.class_name else None
            value = metrics.get(name, unattacked).estimate_metric(rule.kind, class_index)
            margin = rule.compute_margin(scale * value if rule.kind.floor else value)
            margins.append(-math.inf if math.isnan(margin) or rule.slice else margin)
            if margin < REQUIRED_MARGIN:
                weights.append(1 if class_index is None else CLASS_RULE_WEIGHT)
                shortfalls.append(REQUIRED_MARGIN - margin)
                breached_scenarios.add(name)
                breached_classes.update(() if class_index is None else [class_index])
    robust_ious = [
        scenario_metrics.compute_robust_iou(class_index)
        for scenario_metrics in metrics.values()
        for class_index in (None, *policy.get_reported_classes(classes))
    ]
    return ValidationResult(
        clean_miou=clean_miou,
        robust_mious={name: scenario_metrics.compute_robust_iou() for name, scenario_metrics in metrics.items()},
        score=float(ROBUSTNESS_WEIGHT * np.nanmean(robust_ious) - np.dot(weights, shortfalls)),
        min_margin=min(margins, default=-math.inf),
        breached_scenarios=tuple(sorted(breached_scenarios)),
        breached_classes=tuple(sorted(breached_classes)),
    )


def _select_clean(counts: ImageCounts) -> ImageCounts:
    """Remove the attacked candidates, and the objects that they hide."""
    return ImageCounts(counts.pixels[:1], counts.objects * (1, 1, 0))


def validate_gradient(model: Model, data: TrainingData, device: torch.device, warns: bool = True) -> None:
    """Select the model's backward mode. Without a valid gradient, its attacks become decision-based."""
    if not model.differentiable:
        return
    image, _ = data.dataset.load_sample(data.validation_samples[0])
    try:
        model.backward_mode = select_backward_mode(model, [torch.tensor(image, device=device)])
    except InvalidGradientError as error:
        model.differentiable = False
        if warns:
            console.print_warning(f"Training uses decision-based attacks, as the input gradient is invalid: {error}.")
