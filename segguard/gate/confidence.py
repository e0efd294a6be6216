"""The two reasons why a rule's value may be too optimistic: the sample of images, and a search that ended too soon."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from segguard.metrics.confidence import INTERVAL_LEVEL, Estimate
from segguard.policy.rules import Rule
from segguard.results.report import (
    AttackResult,
    ConfidenceBound,
    CurvePoint,
    SampleSize,
    ScenarioResult,
    SearchProgress,
)

CONVERGENCE_TOLERANCE = 0.01  # the IoU decrease, for twice the queries, up to which a search counts as converged
MAX_CHECKPOINT_FRACTION = 0.75  # of the queries; a later checkpoint is too near the end to show a trend


def compute_sampling_fields(
    estimate: Estimate, rule: Rule, sequences: Sequence[str | None], confidence_level: float | None
) -> dict[str, Any]:
    """Return the fields of `RuleResult` that describe the sampling error. `sequences` has an entry for each image."""
    lower, upper = estimate.compute_bounds()
    is_close = lower <= rule.threshold <= upper
    bound = _compute_bound(estimate, rule, confidence_level) if confidence_level else None
    sample_factor = None
    if bound and bound.is_cause_of_breach:
        sample_factor = estimate.estimate_sample_factor(rule.threshold, bound.level)
    elif is_close:
        sample_factor = estimate.estimate_sample_factor(rule.threshold, INTERVAL_LEVEL)
    return {
        "interval": (lower, upper) if math.isfinite(upper - lower) else None,
        "close": is_close,
        "bound": bound,
        "required_sample": _scale_sample_size(sequences, sample_factor) if sample_factor else None,
    }


def _compute_bound(estimate: Estimate, rule: Rule, level: float) -> ConfidenceBound | None:
    """Return None if too few sequences or images contribute to the metric."""
    if math.isinf(estimate.standard_error):
        return None
    lower, upper = estimate.compute_bounds(level)
    value = lower if rule.kind.floor else upper
    is_cause_of_breach = rule.is_satisfied_by(estimate.value) and not rule.is_satisfied_by(value)
    return ConfidenceBound(level=level, value=value, is_cause_of_breach=is_cause_of_breach)


def _scale_sample_size(sequences: Sequence[str | None], factor: float) -> SampleSize:
    if not (sequence_count := len(set(filter(None, sequences)))):
        return SampleSize(images=_round_up_count(factor * len(sequences)), sequences=None)
    required_count = _round_up_count(factor * sequence_count)
    return SampleSize(
        images=_round_up_count(required_count * len(sequences) / sequence_count), sequences=required_count
    )


def _round_up_count(count: float) -> int:
    """Round up to two significant digits."""
    step: int = 10 ** max(int(math.log10(count)) - 1, 0)
    return step * math.ceil(count / step)


def find_unconverged_search(scenario: ScenarioResult) -> SearchProgress | None:
    """Return the search that would lower a gated IoU most with twice the queries, if by more than the tolerance.

    Each search's last decrease is extrapolated over the logarithm of the queries. One that is still improving, but
    far behind another, does not count.
    """
    class_names = dict.fromkeys(rule.class_name for rule in scenario.rules if rule.attacked)
    projections = [projection for name in class_names for projection in _project_searches(scenario, name)]
    decrease, progress = max(projections, key=lambda projection: projection[0], default=(0, None))
    return progress if decrease > CONVERGENCE_TOLERANCE else None


def _project_searches(scenario: ScenarioResult, class_name: str | None) -> Iterator[tuple[float, SearchProgress]]:
    """Yield for each search how far below the strongest attack's IoU it would end with twice the queries."""
    if not (query_budget := scenario.budget.get("queries")):
        return
    lowest_iou = min(_get_iou(attack, class_name) for attack in scenario.attacks.values())
    for key, attack in scenario.attacks.items():
        checkpoints = [point for point in attack.curve if point.queries <= MAX_CHECKPOINT_FRACTION * query_budget]
        if attack.searches and checkpoints and not attack.cloaking:  # cloaking has no curve over queries
            queries = checkpoints[-1].queries, query_budget
            before, after = _get_iou(checkpoints[-1], class_name), _get_iou(attack, class_name)
            decrease_per_doubling = (before - after) / math.log2(queries[1] / queries[0])
            progress = SearchProgress(attack=key, class_name=class_name, queries=queries, iou=(before, after))
            yield lowest_iou - max(after - decrease_per_doubling, 0), progress


def _get_iou(metrics: AttackResult | CurvePoint, class_name: str | None) -> float:
    return metrics.robust_miou if class_name is None else metrics.iou[class_name] or 0.0
