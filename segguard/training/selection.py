"""Selecting a result that is no worse: the clean limit, the filter's threshold, interpolation, and the two checks."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from segguard.config.base import find_class_index
from segguard.data import SampleInfo
from segguard.engine.scoring import Scorer
from segguard.evaluation import Evaluation
from segguard.metrics.confidence import estimate_metric
from segguard.metrics.iou import compute_iou, compute_iou_counts, compute_miou
from segguard.models.base import Model
from segguard.policy import Policy
from segguard.policy.rules import MinCleanIou, Rule
from segguard.results.report import Report
from segguard.training.datamodule import TrainingData
from segguard.training.validation import (
    ValidationResult,
    Validator,
    plan_validation_suites,
    summarize_counts,
    validate_gradient,
)

Weights = Mapping[str, Tensor]
# Tried in turn, since the clean mIoU can be lower between two sets of weights than at both, which misleads a bisection.
INTERPOLATION_FRACTIONS = 1.0, 0.9, 0.8, 0.7, 0.6, 0.45, 0.3, 0.15
CONFIDENCE_LEVEL = 0.95  # of the upper bound of the clean drop
# Of --max-clean-drop. The minimum covers rounding to the checkpoint's type, such as fp16.
MIN_MARGIN_FRACTION, MAX_MARGIN_FRACTION = 0.1, 0.75
ROBUST_MIOU_TOLERANCE = 0.01  # a scenario's robust mIoU may fall by this much, which is the attacks' variation
FILTER_THRESHOLDS = 0, 4, 8, 12, 18, 27  # in levels, for images that span the whole range
MAX_RECOVERABLE_DROP = 0.04  # of the clean mIoU: a filter may cost this much more if the network is trained behind it
TUNING_QUERIES = 25
TUNING_SAMPLE_COUNT = 4


class CleanLimit:
    """--max-clean-drop on the gate's images, and each minimum clean IoU that the original passes there.

    The validation images cannot measure the drop, since the original was usually trained on them.
    """

    def __init__(self, evaluation: Evaluation, max_drop: float) -> None:
        """`evaluation` has run the original's clean round, and its result store must outlive this object."""
        self._model, self._context, self._max_drop = evaluation.model, evaluation.context, max_drop
        self._device = torch.device(evaluation.device)
        self._original_counts = evaluation.gate.run.clean
        self.original_miou = float(compute_miou(self._original_counts.sum(axis=0)))
        self._rules = [
            rule
            for scenario in self._context.policy.scenarios.values()
            for rule in scenario.rules
            if isinstance(rule.kind, MinCleanIou) and not rule.slice
            if rule.is_satisfied_by(self._compute_iou(rule, self._original_counts))
        ]

    def is_satisfied(self) -> bool:
        return self.measure_slack() >= 0

    def measure_slack(self) -> float:
        """Return the clean IoU that the model may still lose, with its current weights and input filter.

        It is negative beyond the limit, and where a rule is breached.
        """
        counts = self._count_all_pixels()
        slack = self._max_drop - compute_drop_bound(self._original_counts, counts, self._max_drop)
        margins = (rule.compute_margin(self._compute_iou(rule, counts)) for rule in self._rules)
        return min([slack, *(margin for margin in margins if margin < 0)])

    def _count_all_pixels(self) -> np.ndarray:
        self._model.to(self._device)
        return np.stack([self._count_pixels(info) for info in self._context.reader.dataset.samples])

    def _count_pixels(self, info: SampleInfo) -> np.ndarray:
        sample = self._context.load_prediction(self._context.reader.decode(info)).to(self._device).make_sample()
        num_classes = len(self._model.classes)
        scored = Scorer(sample, num_classes, self._model.predict(sample.image)).score_clean()
        return compute_iou_counts(scored.confusion, num_classes)

    def _compute_iou(self, rule: Rule, counts: np.ndarray) -> float:
        totals = counts.sum(axis=0)
        if rule.class_name is None:
            return float(compute_miou(totals))
        return float(compute_iou(totals[find_class_index(rule.class_name, self._model.classes)]))


def compute_drop_bound(original_counts: np.ndarray, counts: np.ndarray, max_drop: float) -> float:
    """Return the mIoU drop between two image × class × 2 counts, plus a margin for its sampling error."""
    drop = estimate_metric(
        lambda before, after: compute_miou(before) - compute_miou(after),
        [original_counts, counts],
        [None] * len(counts),
    )
    margin = drop.compute_bounds(CONFIDENCE_LEVEL)[1] - drop.value
    return drop.value + min(max(margin, MIN_MARGIN_FRACTION * max_drop), MAX_MARGIN_FRACTION * max_drop)


class FilterTrial(NamedTuple):
    """A threshold of the input filter that improves the original."""

    threshold: float
    clean_slack: float  # of `CleanLimit`
    result: ValidationResult


def tune_input_filter(
    policy: Policy, model: Model, data: TrainingData, device: torch.device, limit: CleanLimit, recoverable_drop: float
) -> list[FilterTrial]:
    """Return the lowest threshold within `recoverable_drop` of `limit` and, if that exceeds it, the lowest within it.

    A higher threshold passes more of a perturbation, which a search as short as the validation's does not show.
    """
    validate_gradient(model, data, device)
    validator, samples = Validator(policy, model, data.dataset, device), data.validation_samples[:TUNING_SAMPLE_COUNT]

    def validate_model() -> ValidationResult:
        validator.begin_validation(plan_validation_suites(policy, model, TUNING_QUERIES))
        images = [validator.attack_sample(info) for info in samples]
        return summarize_counts(policy, model.classes, images, limit.original_miou)

    original = validate_model()
    image, _ = data.dataset.load_sample(samples[0])
    contrast = model.pixel_format.measure_contrast(model.pixel_format.to_levels(torch.tensor(image)))
    trials: list[FilterTrial] = []
    for threshold in (contrast * levels for levels in FILTER_THRESHOLDS):
        model.set_input_filter(threshold)
        if (slack := limit.measure_slack()) < (0 if trials else -recoverable_drop):
            continue
        result = validate_model()
        if result.score > original.score and result.compute_regression(original, math.inf) <= ROBUST_MIOU_TOLERANCE:
            trials.append(FilterTrial(threshold, slack, result))
            if slack >= 0:
                break
    return trials


def copy_weights(network: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in network.state_dict().items()}


def interpolate_weights(original: Weights, trained: Weights, fraction: float) -> dict[str, Tensor]:
    """Return the weights at `fraction` of the way from `original` to `trained` (WiSE-FT, arXiv 2109.01903)."""
    return {
        name: tensor.lerp(trained[name].to(tensor), fraction) if tensor.is_floating_point() else tensor
        for name, tensor in original.items()
    }


def find_max_interpolation(
    network: nn.Module, original: Weights, trained: Weights, is_within_limit: Callable[[], bool]
) -> float:
    """Return the largest fraction at which `is_within_limit`, or else 0. Each one tried is loaded into `network`."""
    for fraction in INTERPOLATION_FRACTIONS:
        network.load_state_dict(interpolate_weights(original, trained, fraction))
        if is_within_limit():
            return fraction
    return 0.0


def list_rejection_causes(before: Report, after: Report, max_clean_drop: float) -> Iterator[str]:
    """Yield each way in which the check `after` is worse than `before`, or that it is no better."""
    if before.clean and after.clean and (drop := before.clean.miou - after.clean.miou) > max_clean_drop:
        yield f"it loses {drop:.3f} clean mIoU, more than --max-clean-drop {max_clean_drop:g}"
    has_gain = len(after.breaches) < len(before.breaches)
    for name, scenario in after.scenarios.items():
        old, new = before.scenarios[name].worst_case.robust_miou, scenario.worst_case.robust_miou
        has_gain |= new > old
        if new < old - ROBUST_MIOU_TOLERANCE:
            yield f"its robust mIoU in scenario '{name}' falls from {old:.3f} to {new:.3f}"
    if len(after.breaches) > len(before.breaches):
        yield f"the number of breached rules rises from {len(before.breaches)} to {len(after.breaches)}"
    if not has_gain:
        yield "it is no more robust in any scenario"
