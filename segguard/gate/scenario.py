"""Evaluation of one scenario: its metrics, and each of its rules against them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial

from segguard.attacks.settings import TRANSFER_KEY
from segguard.config.base import find_class_index
from segguard.gate import aggregation, confidence
from segguard.gate.baseline import summarize_counts
from segguard.gate.counts import RoundCounts, RunCounts, ScenarioCounts
from segguard.metrics.iou import compute_miou
from segguard.policy import Policy
from segguard.policy.rule_inputs import ComparedMetrics, ModelMetrics, PooledMetric, RuleInputs
from segguard.policy.rules import Rule
from segguard.results.report import (
    AttackResult,
    BaselineEntry,
    RuleResult,
    ScenarioResult,
    SeverityPoint,
    UntestedCode,
    WaiverEntry,
    WorstCaseSet,
)
from segguard.results.store import get_pattern_path
from segguard.threats.corruption import CorruptionThreat

UntestedReason = tuple[UntestedCode, str]  # a code, and a clause that follows "because"
MIN_PROTECTED_FRACTION = 0.01  # a rule that lets its class's IoU or recall fall below this protects nothing


@dataclass(frozen=True)
class AttackTraits:
    """The fields of `AttackResult` that are known before the attack runs."""

    name: str
    version: int
    access: str
    searches: bool


@dataclass(frozen=True)
class ScenarioEvaluator:
    """Computes a scenario's metrics and rule results from the rounds in `run`."""

    policy: Policy
    run: RunCounts
    slices: Mapping[str, Sequence[int]]
    baseline: BaselineEntry | None
    run_date: date  # in UTC; it determines which waivers have expired

    def evaluate_scenario(self, name: str, planned: Mapping[str, AttackTraits]) -> ScenarioResult:
        """`planned` has every attack of the scenario by its key, whether or not it has run."""
        run = self.run.restrict_to_budget(self.policy.scenarios[name].budget)
        slices = {key: members for key, indices in self.slices.items() if (members := run.list_scored_images(indices))}
        return replace(self, run=run, slices=slices)._evaluate_scored_images(name, planned)

    def _evaluate_scored_images(self, name: str, planned: Mapping[str, AttackTraits]) -> ScenarioResult:
        threat, rounds = self.policy.scenarios[name].budget, self.run.get_scenario_rounds(name)
        direct_rounds = _exclude_transfer(rounds)
        result = ScenarioResult(
            threat=threat.kind,
            description=threat.describe(),
            budget=threat.model_dump(mode="json", exclude_none=True),
            zero_budget=threat.is_zero,
            access="gradients" if any(traits.access == "gradients" for traits in planned.values()) else "labels",
            attacks=self._compute_attack_results(rounds, planned),
            **dict(self._compute_worst_cases(rounds)),
            without_transfer=self._compute_worst_cases(direct_rounds) if len(direct_rounds) < len(rounds) else None,
            rules=[],
            too_small=aggregation.compute_zero_budget_fractions(self.run, threat),
        )
        if threat.universal:
            self._add_universal_fields(result)
        is_complete = sum(attack.finished for attack in result.attacks.values()) == len(planned)
        result.rules = [
            self._evaluate_waivable_rule(name, result, rule, is_complete) for rule in self.policy.scenarios[name].rules
        ]
        if is_complete and result.attacks:
            result.unconverged_search = confidence.find_unconverged_search(result)
        if isinstance(threat, CorruptionThreat) and len(threat.severity) > 1 and rounds:
            self._add_severity_curve(name, result, threat.severity)
        return result

    def _add_universal_fields(self, result: ScenarioResult) -> None:
        result.description = f"universal: {result.description}"
        result.train_images = list(self.run.train_images.values())
        result.scored_images = self.run.list_scored_images()
        result.clean = aggregation.compute_clean_metrics(self.run)
        if (selection := result.worst_case.picks[0]).attack:
            directory = self.run.store.get_round_directory(self.run.rounds[selection.round].entry.key)
            path = get_pattern_path(directory, selection.candidate)
            result.perturbation_file = path.relative_to(self.run.store.directory.parent).as_posix()

    def _add_severity_curve(self, name: str, result: ScenarioResult, severities: Sequence[int]) -> None:
        """Complete `result` with its metrics at each severity, and with the first at which each rule is breached."""
        rules = list(zip(self.policy.scenarios[name].rules, result.rules, strict=True))
        for severity in severities:
            evaluator = replace(self, run=self.run.limit_severity(name, severity))
            rounds = evaluator.run.get_scenario_rounds(name)
            limited = result.model_copy(update=dict(evaluator._compute_worst_cases(rounds)))
            always_included = self.run.select_counts([]).always_included
            point = SeverityPoint(
                severity=severity,
                robust_miou=limited.worst_case.robust_miou,
                iou=limited.worst_case.iou,
                attack_miou={
                    str(round_.entry.attack): compute_miou(round_.counts[:, -1].sum(axis=0), always_included)
                    for round_ in rounds
                },
                rule_values={},
            )
            for rule, rule_result in rules:
                if not rule.kind.attacked or rule.kind.compares:  # a baseline has only the counts of all severities
                    continue
                if (value := evaluator._evaluate_rule(name, limited, rule, is_complete=False).value) is None:
                    continue
                point.rule_values[rule_result.rule] = value
                if not rule.is_satisfied_by(value) and rule_result.first_breached_severity is None:
                    rule_result.first_breached_severity = severity
            result.severity_curve.append(point)

    def _compute_attack_results(
        self, rounds: list[RoundCounts], planned: Mapping[str, AttackTraits]
    ) -> dict[str, AttackResult]:
        results = {}
        for key, traits in planned.items():
            if attack_rounds := [round_ for round_ in rounds if round_.entry.attack == key]:
                metrics = aggregation.compute_attack_metrics(self.run.select_counts(attack_rounds))
                results[key] = AttackResult(**vars(traits), finished=attack_rounds[-1].entry.last, **metrics)
        return results

    def _compute_worst_cases(self, rounds: list[RoundCounts]) -> WorstCaseSet:
        slices = {
            name: aggregation.compute_slice_result(self.run.select_counts(rounds, image_indices), self.policy.objects)
            for name, image_indices in self.slices.items()
        }
        return WorstCaseSet(
            worst_case=aggregation.compute_worst_case(self.run.select_counts(rounds), self.policy.objects),
            slices=dict(sorted(slices.items(), key=lambda entry: entry[1].robust_miou)),
        )

    def _evaluate_waivable_rule(self, name: str, result: ScenarioResult, rule: Rule, is_complete: bool) -> RuleResult:
        """Evaluate `rule` and, if it does not pass, the threshold of its waiver."""
        strict = self._evaluate_rule(name, result, rule, is_complete)
        if (waiver := self.policy.find_waiver(name, rule)) is None:
            return strict
        is_expired = self.run_date > waiver.expires
        strict.waiver = WaiverEntry(**waiver.model_dump(mode="json", exclude={"rule"}), expired=is_expired)
        if is_expired:
            return strict if strict.untested or strict.value is None else strict.model_copy(update={"passed": False})
        lenient = self._evaluate_rule(name, result, rule._replace(threshold=waiver.threshold), is_complete)
        strict.protects_class = lenient.protects_class
        if strict.passed is not False and strict.untested_code != "untried_objects":
            return strict
        if lenient.cannot_fail:  # unlike a rule, a waiver may do that: it is on record, and it expires
            lenient = lenient.model_copy(update={"passed": True, "untested": None, "untested_code": None})
        fields = lenient.model_dump(include={"passed", "untested", "untested_code"})
        return strict.model_copy(update=fields | {"waived": lenient.passed is not False and not lenient.untested})

    def _evaluate_rule(self, name: str, result: ScenarioResult, rule: Rule, is_complete: bool) -> RuleResult:
        """No metric improves when a candidate is added, so a breach is final even if the scenario is incomplete."""
        kind, classes = rule.kind, self.run.classes
        class_name = classes[find_class_index(rule.class_name, classes)] if rule.class_name else None
        pending = _create_pending_result(rule, class_name)
        pending.protects_class = _can_protect_class(rule) and not result.zero_budget
        if kind.compares:
            if self.baseline is None:
                return _mark_untested(pending, ("no_baseline", "this run makes the first baseline"))
            if class_name in self.baseline.excluded_classes:
                return _mark_untested(pending, ("not_in_baseline", "the baseline was not checked for this class"))
            if self.baseline.get_counts(name, rule.slice) is None:
                return pending
        inputs = self._build_rule_inputs(name, result, rule)
        metric = kind.read(inputs, class_name)
        if math.isnan(metric.value):
            awaits_attack = kind.needs_attack and not is_complete
            return pending if awaits_attack else _mark_untested(pending, ("undefined", kind.undefined))

        sequences = self._get_sequences(name, rule)
        confidence_level = self.policy.confidence_level if kind.has_sampling_error else None
        fields = {
            "value": metric.value,
            "attack": next(iter(kind.list_decisive_attacks(inputs.current.worst_case, class_name)), None),
            "change": metric.change,
            "clean_change": metric.clean_change,
            "protects_class": pending.protects_class and _limits_metric(rule, metric),
        }
        if kind.has_sampling_error:
            estimate = metric.estimate_error(sequences)
            fields |= confidence.compute_sampling_fields(estimate, rule, sequences, confidence_level)
        measured = pending.model_copy(update=fields)
        if not rule.is_satisfied_by(metric.value):
            return measured.model_copy(update={"passed": False})
        if cause := self._explain_vacuous_rule(name, rule, metric):
            return _mark_untested(measured, ("cannot_fail", cause))
        if confidence_level and measured.bound is None:
            unit = "sequences" if any(sequences) else "images"
            return _mark_untested(measured, ("no_bound", f"confidence_level needs its class in two {unit} or more"))
        if kind.attacked and not is_complete:
            return measured
        if measured.bound and measured.bound.is_cause_of_breach:  # unlike the value, it can improve until the end
            return measured.model_copy(update={"passed": False})
        if kind.attacked and (reason := self._explain_missing_queries(name, result, rule, inputs, class_name)):
            return _mark_untested(measured, reason)
        return measured.model_copy(update={"passed": True})

    def _get_sequences(self, name: str, rule: Rule) -> Sequence[str | None]:
        """Return the sequence of each image that `rule` applies to."""
        return [self.run.sequences[index] for index in self._select_rule_counts(name, rule).image_indices]

    def _select_rule_counts(self, name: str, rule: Rule) -> ScenarioCounts:
        rounds = self.run.get_scenario_rounds(name)
        if rule.kind.compares and self.baseline and (compared := self.baseline.get_counts(name, rule.slice)):
            rounds = rounds if self.baseline.paired else _exclude_transfer(rounds)
            return self.run.select_counts(rounds, compared.images)
        return self.run.select_counts(rounds, self.slices[rule.slice] if rule.slice else None)

    def _build_rule_inputs(self, name: str, result: ScenarioResult, rule: Rule) -> RuleInputs:
        counts, clean = self._select_rule_counts(name, rule), aggregation.compute_clean_metrics(self.run)
        class_mean, baseline, comparison = self.run.class_mean, self.baseline, None
        if rule.kind.compares and baseline and (baseline_counts := baseline.get_counts(name, rule.slice)):
            current_counts = summarize_counts(counts, baseline.classes, self.policy.objects)
            comparison = (
                ComparedMetrics(baseline_counts, baseline.classes, class_mean),
                ComparedMetrics(current_counts, baseline.classes, class_mean),
            )
        search_keys = _list_search_keys(result, rule)
        return RuleInputs(
            current=ModelMetrics.from_result(result, rule.slice, clean, class_mean),
            clean_counts=counts.clean,
            comparison=comparison,
            get_cloaked_fraction=partial(aggregation.compute_cloaked_fraction, counts),
            get_false_positive_rate=partial(aggregation.compute_false_positive_rate, counts),
            get_pessimistic_tracks=lambda class_name: aggregation.compute_track_metrics(
                counts, counts.classes.index(class_name), self.policy.objects, search_keys
            ),
        )

    def _explain_vacuous_rule(self, name: str, rule: Rule, metric: PooledMetric) -> str | None:
        """Return the cause if no attack could breach the threshold."""
        kind = rule.kind
        is_annotated = self.policy.data.ground_truth == "annotations"
        if not kind.attacked and not is_annotated:
            return "without annotations the clean metric is always 1"
        if self.policy.scenarios[name].budget.is_zero and kind.attacked and not (kind.floor and is_annotated):
            return "the budget allows no change"
        if rule.is_satisfied_by(metric.worst_possible):
            return kind.explain_unreachable_threshold(metric, rule.threshold)
        return None

    def _explain_missing_queries(
        self, name: str, result: ScenarioResult, rule: Rule, inputs: RuleInputs, class_name: str | None
    ) -> UntestedReason | None:
        """Return the cause if the threshold is satisfied only by images or objects that were not attacked."""
        kind, budget, counts = rule.kind, self.policy.scenarios[name].budget, self._select_rule_counts(name, rule)
        if kind.counts_objects:
            class_index, settings = self.run.classes.index(str(class_name)), self.policy.objects
            keys = _list_search_keys(result, rule)
            untried_counts = aggregation.count_untried_objects(counts, keys, class_index, settings)
            if not rule.is_satisfied_by(kind.read(inputs.assume_missed(untried_counts), class_name).value):
                required = aggregation.estimate_required_queries(
                    counts, keys, class_index, settings, budget.queries or 1
                )
                return "untried_objects", (
                    f"{kind.attack} had no query for {untried_counts.sum()} of its objects, whose loss would breach "
                    f"it. That takes about queries: {required}, not {budget.queries}"
                )
        image_results = [entry for round_ in counts.rounds[1:] for entry in round_.results]
        has_queries = any(entry.queries > 1 for entry in image_results)
        has_changes = any(candidate.sparsity for entry in image_results for candidate in entry.candidates)
        if has_queries or has_changes or budget.is_zero:
            return None
        return "no_queries", "no attack made a query on its images"


def _exclude_transfer(rounds: Sequence[RoundCounts]) -> list[RoundCounts]:
    return [round_ for round_ in rounds if round_.entry.attack != TRANSFER_KEY]


def _list_search_keys(result: ScenarioResult, rule: Rule) -> list[str]:
    """Return the keys of the runs of the attack that `rule` requires."""
    return [key for key, attack in result.attacks.items() if attack.name == rule.kind.attack]


def _can_protect_class(rule: Rule) -> bool:
    return bool(rule.class_name) and not rule.slice and rule.kind.attacked and rule.kind.needs_class_pixels


def _limits_metric(rule: Rule, metric: PooledMetric) -> bool:
    """Return whether the threshold is far enough from the worst possible value to exclude a relevant failure."""
    distance = abs(rule.threshold - metric.worst_possible)
    return not rule.is_satisfied_by(metric.worst_possible) and round(distance, 9) >= MIN_PROTECTED_FRACTION


def _mark_untested(result: RuleResult, reason: UntestedReason) -> RuleResult:
    code, cause = reason
    fields = {"untested_code": code, "untested": cause, "cannot_fail": code == "cannot_fail", "protects_class": False}
    return result.model_copy(update=fields)


def _create_pending_result(rule: Rule, class_name: str | None) -> RuleResult:
    path = [*(("slices", rule.slice) if rule.slice else ()), *(("classes", class_name) if class_name else ())]
    return RuleResult(
        rule=".".join([*path, rule.key]),
        kind=rule.key,
        figure=rule.kind.figure.format(iou="IoU" if class_name else "mIoU"),
        floor=rule.kind.floor,
        attacked=rule.kind.attacked,
        compares=rule.kind.compares,
        counts_objects=rule.kind.counts_objects,
        is_integer=rule.kind.is_integer,
        class_name=class_name,
        slice=rule.slice,
        value=None,
        threshold=rule.threshold,
        passed=None,
        interval=None,
        close=False,
        cannot_fail=False,
        attack=None,
    )
