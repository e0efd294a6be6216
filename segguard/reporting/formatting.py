"""Numbers, rule results and verdicts as text, shared by every output format."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from segguard.errors import GateFailed
from segguard.results.report import BaselineEntry, ObjectMetrics, Report, RuleResult, ScenarioResult, SearchProgress
from segguard.utils.logging import escape_ci_commands

MAX_NAMED_SCENARIOS, MAX_NAMED_CLASSES = 3, 30  # in the headline
MIN_DECIMALS, MAX_DECIMALS = 3, 11  # of a rule's value

PASSED, BREACHED, UNSETTLED, NOT_RUN, NOT_TESTED = "passed", "BREACHED", "unsettled", "not run", "not tested"
WAIVED, CLOSE = "WAIVED", "close"
REPORT_ONLY = "REPORT ONLY"
GLOSSARY = {
    CLOSE: "The threshold is inside the 95% interval, so another sample of images could change the result.",
    WAIVED: "The rule is breached, but a waiver permits its value until it expires.",
    UNSETTLED: "The rule has passed so far, but the run stopped before its attacks finished.",
    NOT_RUN: "The run stopped before the attack that the rule requires had started.",
    NOT_TESTED: "The rule gives no evidence about this model, for the reason in its row.",
    "IoU": "A class's true-positive pixels, divided by those annotated or predicted as it. mIoU is the class mean.",
    "Robust IoU": "The IoU in the worst case, which selects the most effective perturbation for each image.",
    "95% interval": "The metric's confidence interval, from resampling the video sequences or else the images.",
    "Bound": "The one-sided confidence bound, which must satisfy the threshold too.",
    "To settle": "About how large a sample would separate the value from the threshold, if the value stays the same.",
    "Worst attack": "The attack that the worst case selected most often.",
    "Worst on": "The number of images on which this attack was the most effective.",
    "Queries": "Model calls per image or, in a universal scenario, for the whole fit.",
    "Misclassified as": "True-positive pixels that the attack moved to another class, relative to this class's area.",
    "False positives from": "Pixels of other classes that the attack moved to this class, relative to its area.",
    "Zero budget in": "The images in which the class is so small that its pixel cap is below one pixel.",
    "Detected, clean": "Annotated objects of which the model predicts at least half of the pixels (by default).",
    "Detected, attacked": "Those of which every attack leaves at least a tenth (by default) predicted correctly.",
    "Small": "Detected when clean → under attack. Small objects cover under 0.1% of the image, medium ones under 1%.",
    "Detected objects": "The number detected on the clean images → under attack, of those annotated.",
    "Pixels to hide": "The fewest changed pixels, in the whole image, of any perturbation that hid the object.",
    "False positives, clean": "Objects that the model predicts on the clean images where none is annotated.",
    "False positives, added": "Further such objects that an attack causes.",
    "Longest track": "The most consecutive frames in which one object is annotated. No missed run can be longer.",
    "Missed run, clean": "The most consecutive frames in which one object is not detected on the clean images.",
    "Missed run, attacked": "The same, with the frames in which some attack hides it.",
    "Severity": "A corruption's column is its mIoU at this severity. The worst case includes the milder severities.",
    "First breach": "The lowest of the budget's severities at which the value is beyond the threshold.",
    "Epsilon": "The L∞ budget: the maximum change of any channel value, on a scale of 0 to 255.",
    "Cloaked": "The fraction of the class's predicted pixels that the attack removed. Higher is worse.",
    "Preserved": "The fraction of all other predictions that did not change. Higher makes the attack harder to notice.",
}
_ATTACKERS = {"gradients": "an attacker with gradients", "labels": "a decision-based attacker with labels only"}


# Numbers and lists


def format_number(value: float | None, decimals: int = 3) -> str:
    if value is None:
        return "n/a"
    return f"{round(value, decimals) + 0.0:.{decimals}f}"  # adding zero turns -0.000 into 0.000


def format_percent(fraction: float | None) -> str:
    if fraction is None:
        return "n/a"
    return f"{fraction:.0%}" if fraction >= 1 else f"{100 * fraction:.3g}%"


def format_change(before: float | None, after: float | None) -> str:
    return f"{format_number(before)} → {format_number(after)}"


def format_interval(bounds: tuple[float, float] | None) -> str:
    return " to ".join(map(format_number, bounds or ()))


def format_count(count: int, noun: str) -> str:
    """Pluralize `noun` with "s". It must not be a user's class name, whose plural is unknown."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_list(items: Sequence[str]) -> str:
    """Join `items` as "a, b and c"."""
    return " and ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


# Scenarios


def format_budget(scenario: ScenarioResult) -> str:
    queries = scenario.budget.get("queries")
    if not queries or scenario.threat == "corruption":
        return scenario.description
    return f"{scenario.description}, {queries:,} {'query' if queries == 1 else 'queries'}"


def format_scenario_heading(scenario: ScenarioResult) -> str:
    return format_budget(scenario) if scenario.attacks else f"{NOT_RUN} ({format_budget(scenario)})"


def describe_attacker(scenario: ScenarioResult) -> str:
    """Return the threat model that the scenario's attacks implemented."""
    if scenario.zero_budget:
        return "no attacker, with a zero budget"
    if not scenario.attacks:
        return "no attacker, before any attack ran"
    if _has_search(scenario):
        return _ATTACKERS[scenario.access]
    attack_names = dict.fromkeys(attack.name for attack in scenario.attacks.values())
    subject = "corruptions" if scenario.threat == "corruption" else format_list(list(attack_names))
    return f"{subject} only, with no search"


def _has_search(scenario: ScenarioResult) -> bool:
    return not scenario.zero_budget and any(attack.searches for attack in scenario.attacks.values())


# Missed objects


def compute_miss_rate_curves(scenario: ScenarioResult) -> dict[str, dict[int, float]]:
    """Return, by class and pixel count, the fraction of detected objects that at most so many pixels hide."""
    return {
        class_name: {
            pixel_count: missed_count / objects.found
            for missed_count, pixel_count in enumerate(_get_sorted_pixel_counts(objects), start=1)
        }
        for class_name, objects in _get_classes_with_missed_objects(scenario).items()
    }


def compute_median_pixels_to_hide(objects: ObjectMetrics) -> int | None:
    """Return the pixel count that hides half of the detected objects, or None if fewer are missed."""
    median_rank = math.ceil(objects.found / 2)
    return _get_sorted_pixel_counts(objects)[median_rank - 1] if 0 < median_rank <= objects.lost else None


def describe_missed_objects(scenario: ScenarioResult) -> list[str]:
    """Return one sentence for each class with missed objects."""
    return [_describe_missed_class(*entry) for entry in _get_classes_with_missed_objects(scenario).items()]


def _describe_missed_class(class_name: str, objects: ObjectMetrics) -> str:
    max_pixels = format_count(_get_sorted_pixel_counts(objects)[-1], "changed pixel")
    detected = f"the {objects.found} detected {class_name} objects"
    if objects.found == 1:
        return f"The one detected {class_name} object is missed with {max_pixels}."
    if (median := compute_median_pixels_to_hide(objects)) is not None:
        return f"At least half of {detected} are missed with {format_count(median, 'changed pixel')} or fewer."
    return f"{objects.lost} of {detected} {'is' if objects.lost == 1 else 'are'} missed with {max_pixels} or fewer."


def _get_classes_with_missed_objects(scenario: ScenarioResult) -> dict[str, ObjectMetrics]:
    """Return no class unless the threat is sparse, since only there a pixel count measures an attack."""
    objects_by_class = scenario.worst_case.objects if scenario.threat == "sparse" else {}
    return {class_name: objects for class_name, objects in objects_by_class.items() if objects.lost}


def _get_sorted_pixel_counts(objects: ObjectMetrics) -> list[int]:
    return sorted(pixel_count for pixel_count in objects.pixels_to_hide if pixel_count is not None)


# Rules


def is_awaiting_baseline(report: Report, rule: RuleResult) -> bool:
    is_first = report.run.first_baseline and rule.compares and rule.value is None
    return is_first or rule.untested_code == "not_in_baseline"


def is_rule_measured(scenario: ScenarioResult, rule: RuleResult) -> bool:
    """Before any attack the robust metrics equal the clean ones, which count only if they already breach `rule`."""
    return rule.value is not None and bool(scenario.attacks or not rule.attacked or rule.passed is False)


def get_rule_status(scenario: ScenarioResult, rule: RuleResult) -> str:
    if rule.untested:
        return NOT_TESTED
    if not is_rule_measured(scenario, rule):
        return NOT_RUN
    if rule.waived:
        return WAIVED
    return {True: PASSED, False: BREACHED, None: UNSETTLED}[rule.passed]


def is_rule_close(scenario: ScenarioResult, rule: RuleResult) -> bool:
    return rule.close and get_rule_status(scenario, rule) not in (NOT_TESTED, NOT_RUN)


def format_rule_status(scenario: ScenarioResult, rule: RuleResult) -> str:
    status = get_rule_status(scenario, rule)
    if rule.cannot_fail and rule.passed:  # only in reports of 0.1.0
        return f"{status} (cannot fail)"
    return f"{status} ({CLOSE})" if is_rule_close(scenario, rule) else status


def format_rule_value(rule: RuleResult) -> str:
    """Format the value with enough decimals to distinguish it from the threshold."""
    if rule.is_integer:
        return format_number(rule.value, 0)
    for decimals in range(MIN_DECIMALS, MAX_DECIMALS + 1):
        if round(rule.value or 0, decimals) != round(rule.threshold, decimals):
            return format_number(rule.value, decimals)
    return format_number(rule.value, MIN_DECIMALS)


def format_threshold(rule: RuleResult) -> str:
    return f"{'≥' if rule.floor else '≤'} {rule.threshold:g}"


def format_rule_change(rule: RuleResult) -> str:
    """Format the two operands of a difference and, for a regression, the clean metrics too."""
    clean_change = f", clean {format_change(*rule.clean_change)}" if rule.clean_change else ""
    return format_change(*rule.change) + clean_change if rule.change else ""


def format_required_sample(rule: RuleResult) -> str:
    """Return the sample size that would settle a close rule."""
    if (sample := rule.required_sample) is None:
        return "no estimate" if rule.close else ""
    sequences = f" in {format_count(sample.sequences, 'sequence')}" if sample.sequences else ""
    return f"about {format_count(sample.images, 'image')}{sequences}"


def describe_waiver(rule: RuleResult) -> str:
    if (waiver := rule.waiver) is None:
        return ""
    validity = "expired after" if waiver.expired else "valid until"
    return f"Waiver to {waiver.threshold:g} by {waiver.owner}, {validity} {waiver.expires}: {waiver.reason}"


def describe_breach(scenario_name: str, rule: RuleResult) -> str:
    """Describe a breached or waived rule, followed by its waiver if it has one."""
    metric = " ".join(filter(None, (rule.class_name, rule.figure, rule.slice and f"on the slice {rule.slice}")))
    value = format_rule_value(rule) + (f" ({format_rule_change(rule)})" if rule.change else "")
    limit = f"the {'minimum' if rule.floor else 'maximum'} of {rule.threshold:g} ({rule.kind})"
    direction = "below" if rule.floor else "above"
    if rule.is_beyond(rule.threshold):
        finding = f"{direction} {limit}" + (f", mostly under {rule.attack}" if rule.attack else "")
        finding += f", first at severity {rule.first_breached_severity}" if rule.first_breached_severity else ""
    elif rule.bound and rule.bound.is_cause_of_breach:
        bound = f"its {format_percent(rule.bound.level)} confidence bound of {format_number(rule.bound.value)}"
        finding = f"but {bound} is {direction} {limit}"
        finding += f"; {format_required_sample(rule)} would settle it" if rule.required_sample else ""
    else:
        finding = f"with {limit}, and fails because its waiver has expired"
    return f"{scenario_name}: {metric} is {value}, {finding}. {describe_waiver(rule)}".rstrip()


# The verdict


def format_verdict(report: Report) -> str:
    """Return the verdict in capitals. A completed run of a report-only policy is not a pass."""
    return REPORT_ONLY if report.passed and report.report_only else report.verdict.upper()


def format_headline(report: Report) -> str:
    """Return the verdict in one line, with the threat models that it applies to and what it does not cover."""
    return "; ".join(list_headline_clauses(report))


def list_headline_clauses(report: Report) -> list[str]:
    """Return the verdict with its rule counts, and then each qualifier."""
    if report.verdict == "error":
        return ["ERROR: no verdict"]
    return [f"{format_verdict(report)}: {_format_rule_totals(report)}", *_list_qualifiers(report)]


def _format_rule_totals(report: Report) -> str:
    tested_count = sum(not is_awaiting_baseline(report, rule) for _, rule in report.rules)
    rules, attackers = format_count(tested_count, "rule"), describe_attackers(report)
    if report.verdict == "fail":
        return f"{len(report.breaches)} of {rules} breached against {attackers}"
    if not tested_count:
        return "no rule tested" if report.rules else "the policy has no rule to test"
    passed_count = tested_count - len(report.waived_breaches)
    return f"{passed_count} of {rules} {'holds' if passed_count == 1 else 'hold'} against {attackers}"


def _list_qualifiers(report: Report) -> Iterator[str]:
    if report.waived_breaches:
        yield f"{format_count(len(report.waived_breaches), 'breached rule')} waived"
    if scenario_names := _find_unnamed_decision_based_scenarios(report):
        yield f"decision-based attacks only in {format_names(scenario_names)}"
    if searches := _find_unconverged_searches(report):
        yield f"the search had not converged in {format_names(list(searches))}"
    if report.unprotected_classes and not report.report_only:
        yield f"no robust rule protects {format_names(report.unprotected_classes, MAX_NAMED_CLASSES)}"
    if awaiting_count := sum(is_awaiting_baseline(report, rule) for _, rule in report.rules):
        cause = "no baseline" if report.run.first_baseline else "a class is new since the baseline"
        yield f"{cause}, so {format_count(awaiting_count, 'regression rule')} not tested"
    if report.baseline:
        yield from _list_baseline_qualifiers(report.baseline)


def _list_baseline_qualifiers(baseline: BaselineEntry) -> Iterator[str]:
    if baseline.unpaired_reason:
        yield "one-sided comparison with the baseline"
    if excluded_count := len(baseline.added_images) + len(baseline.removed_images):
        yield f"{format_count(excluded_count, 'image')} left out of the comparison"
    if baseline.looser_rules:
        yield f"looser than the baseline: {format_names(baseline.looser_rules)}"


def _find_unconverged_searches(report: Report) -> dict[str, SearchProgress]:
    """Return them by scenario, and only for a pass: more queries could not undo a breach."""
    scenarios = report.scenarios.items() if report.passed else ()
    return {name: scenario.unconverged_search for name, scenario in scenarios if scenario.unconverged_search}


def _describe_unconverged_search(scenario_name: str, progress: SearchProgress) -> str:
    metric = f"{progress.class_name} IoU" if progress.class_name else "mIoU"
    return (
        f"Scenario '{scenario_name}': {progress.attack} had not converged. From query {progress.queries[0]} to "
        f"{progress.queries[1]} it still lowered the {metric}, {format_change(*progress.iou)}, so more queries could "
        "breach a rule."
    )


def describe_attackers(report: Report) -> str:
    """Return the threat models of the breached rules or, in a pass, of the rules that passed."""
    scenarios_by_attacker = defaultdict(list)
    for scenario_name in _find_deciding_scenarios(report):
        scenarios_by_attacker[describe_attacker(report.scenarios[scenario_name])].append(scenario_name)
    if len(scenarios_by_attacker) < 2:
        return next(iter(scenarios_by_attacker), "no attacker, on the clean images")
    return format_list([f"{attacker} ({format_names(names)})" for attacker, names in scenarios_by_attacker.items()])


def _find_deciding_scenarios(report: Report) -> list[str]:
    rules = report.breaches or [(name, rule) for name, rule in report.rules if rule.passed]
    return list(dict.fromkeys(name for name, rule in rules if rule.attacked))


def _find_unnamed_decision_based_scenarios(report: Report) -> list[str]:
    """Return the scenarios that were searched without gradients, except those that `describe_attackers` names."""
    deciding_scenarios = _find_deciding_scenarios(report)
    return [
        name
        for name, scenario in report.scenarios.items()
        if _has_search(scenario) and scenario.access == "labels" and name not in deciding_scenarios
    ]


def format_names(names: list[str], max_count: int = MAX_NAMED_SCENARIOS) -> str:
    omitted_count = len(names[max_count:])
    return ", ".join(names[:max_count]) + (f" and {omitted_count} more" if omitted_count else "")


def collect_notes(report: Report) -> list[str]:
    """Return the error and the warnings that qualify the metrics."""
    notes = [report.error] if report.error else []
    if report.ground_truth == "prediction":
        notes.append("There are no annotations: every IoU is measured against the model's own clean prediction.")
    notes += [_describe_unconverged_search(*entry) for entry in _find_unconverged_searches(report).items()]
    return notes + report.warnings


def describe_baseline(report: Report) -> str | None:
    """Identify the run that the regression rules compare with."""
    if (baseline := report.baseline) is None:
        return None
    commit = f", commit {baseline.git_commit[:12]}" if baseline.git_commit else ""
    model = f"{baseline.model} (SHA-256 {baseline.model_sha256[:12]})"
    is_scored = baseline.paired and baseline.counts
    pairing = " Both models were scored on the perturbations found for either." if is_scored else ""
    return (
        f"Baseline: {report.run.baseline or baseline.id}, the check of {model} at {baseline.started}{commit}.{pairing}"
    )


def require_pass(report: Report) -> Report:
    """Return `report` if it passed, else raise `GateFailed` with the headline and every breach."""
    if not report.passed:
        lines = [format_headline(report), *(describe_breach(*breach) for breach in report.breaches)]
        raise GateFailed(escape_ci_commands("\n".join(lines)))
    return report
