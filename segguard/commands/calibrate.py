"""`segguard calibrate`: the largest budget at which robust rules are meaningful, and thresholds that pass there."""

import math
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

from segguard.attacks.settings import TRANSFER_KEY
from segguard.commands.inputs import Inputs, load_inputs
from segguard.config.base import find_class_index
from segguard.config.options import Options
from segguard.errors import InputError, TimeLimitError, ZeroBudgetError
from segguard.evaluation import Evaluation
from segguard.planning import plan_attacks
from segguard.policy import Policy, Scenario, dump_policy, load_policy
from segguard.policy.editing import PolicyEditor
from segguard.reporting import console
from segguard.results.report import ObjectMetrics, Report, RuleResult
from segguard.results.store import ResultStore
from segguard.results.transfer import TransferSource
from segguard.threats import Threat
from segguard.utils.files import require_new_path, write_file
from segguard.utils.logging import escape_control_characters

MAX_COST = 3  # of one scenario's trials, in checks of that scenario
MIN_RETAINED_FRACTION = 0.5  # of each critical class's clean IoU and clean object recall
MIN_MEANINGFUL_IOU = 0.1
MARGIN = 0.03  # below the lower bound of a metric's 95% interval
RESOLUTION = 1000  # thresholds have three decimals
NOMINAL_THRESHOLD = 1 / RESOLUTION  # of a trial's rule that only measures its metric
HEADER_PREFIX = "# calibrate: "
HEADER = (
    "Each budget is the largest tried at which every critical class retained half its clean IoU and object recall.",
    f"Each minimum is {MARGIN} below the 95% interval of its metric, but at least half of that metric.",
)

RulePath = tuple[str, ...]  # the keys that lead to a threshold within a scenario's `thresholds`


class NoBudgetError(InputError):
    """A scenario has no budget at which its rules would be meaningful."""


def calibrate_policy(model: str, source: str, output: Path, options: Options) -> None:
    """Write a copy of the policy, with its comments, in which the scenarios' budgets and thresholds are replaced."""
    require_new_path(output)
    policy = load_policy(source, options.data, options.overrides)
    names = [name for name, scenario in policy.scenarios.items() if _can_calibrate(scenario)]
    if not names:
        raise InputError(f"{source}: no scenario has an attack on IoU, so there is nothing to calibrate.")
    if not all(_list_critical_classes(policy, name) for name in names):
        raise InputError("Calibration needs critical_classes in the policy. List the classes that must be protected.")
    editor = PolicyEditor(source, options.overrides)
    inputs = load_inputs(model, policy, options)

    notes = [f"{name}: left unchanged, because it runs cloak." for name in policy.scenarios if name not in names]
    errors: dict[str, list[str]] = {}  # the scenarios that each message applies to
    for index, name in enumerate(names):
        try:
            with tempfile.TemporaryDirectory(prefix="segguard-") as directory:
                search = _BudgetSearch(inputs, name, options, Path(directory))
                trial = search.find_largest_budget(options.remaining_seconds / (len(names) - index))
                thresholds, omissions = search.propose_thresholds(trial)
        except NoBudgetError as error:
            errors.setdefault(str(error), []).append(name)
        else:
            changes = _update_scenario(editor.values, policy, name, trial.budget, thresholds)
            notes += [f"{name}: {note}" for note in (*omissions, *changes)]
    causes = [f"{', '.join(scenarios)}: {message}" for message, scenarios in errors.items()]
    if sum(map(len, errors.values())) == len(names):
        raise InputError(" ".join([*causes, f"{output} was not written."]))
    notes += [f"{cause} The scenario is left unchanged." for cause in causes]

    editor.values.pop("report_only", None)
    body = editor.render_text(policy, output.parent, moves_data=options.data is not None)
    header = "".join(f"{HEADER_PREFIX}{escape_control_characters(line)}\n" for line in (*HEADER, *notes))
    text = header + "".join(line for line in body.splitlines(keepends=True) if not line.startswith(HEADER_PREFIX))
    try:
        write_file(output, text.encode())
    except InputError, OSError:
        print(text)  # so that the calibration need not be repeated
        raise
    for line in (*notes, f"Wrote {output}."):
        console.print_line(line)


@dataclass(frozen=True)
class _Trial:
    """A fail-fast evaluation at one budget, whose thresholds are the criteria for a meaningful rule."""

    budget: Threat
    report: Report
    directory: Path


class _BudgetSearch:
    """Bisects one scenario's budgets for at most `MAX_COST` checks.

    A trial at too large a budget stops at its first breach and costs only part of a check. Its perturbations are
    transferred to the next smaller trial, which they can end before it searches.
    """

    def __init__(self, inputs: Inputs, name: str, options: Options, directory: Path) -> None:
        self._inputs, self._name, self._directory = inputs, name, directory
        self._options = replace(options, quiet=True, requires_verdict=False)
        self._scenario = inputs.policy.scenarios[name]
        classes = inputs.model.classes
        indices = (find_class_index(class_name, classes) for class_name in _list_critical_classes(inputs.policy, name))
        self._critical_classes = [classes[index] for index in dict.fromkeys(indices)]
        self._trials: list[_Trial] = []
        self._notes: list[str] = []
        self._budgets, self._criteria = self._analyze_clean_predictions()
        self._check_query_count = self._count_check_queries()

    def find_largest_budget(self, max_seconds: float) -> _Trial:
        """Raise `NoBudgetError` if even the smallest budget fails. After `max_seconds`, no optional trial starts."""
        start_time, low, high = time.monotonic(), 0, len(self._budgets)
        passed = failed = None
        while low < high:
            cost = sum(self._compute_cost(trial.report) for trial in self._trials)
            elapsed = time.monotonic() - start_time
            remaining_cost = min(MAX_COST - cost, (max_seconds - elapsed) * cost / elapsed if cost else math.inf)
            if passed and remaining_cost < 1:
                break
            # Without a passing trial, the last affordable one must show whether any budget passes.
            index = (low + high) // 2 if passed or remaining_cost >= 2 else low
            try:
                trial = self._run_trial(self._budgets[index], self._select_sources(failed, max(remaining_cost, 0) % 1))
            except TimeLimitError:
                if passed:
                    break
                raise TimeLimitError(
                    f"Scenario '{self._name}': --max-minutes {self._options.max_minutes:g} ended before any budget "
                    "had passed a whole check. Raise it, or lower data.sample or the scenario's queries."
                ) from None
            if trial.report.breaches:
                high, failed = index, trial
            else:
                low, passed = index + 1, trial
        if passed is None:
            assert failed is not None
            raise NoBudgetError(
                "there is no budget at which robust rules are meaningful. At the smallest that can change every "
                f"critical class ({failed.budget.describe()}), {_describe_breaches(failed.report)}. Harden the model, "
                "or remove that class from critical_classes."
            )
        if low < high:
            self._notes.append(f"the search ended at its limit; {self._budgets[low].describe()} may pass too.")
        return passed

    def propose_thresholds(self, trial: _Trial) -> tuple[dict[RulePath, float], list[str]]:
        """Return thresholds that the gate passes on the trial's results, and notes for the user."""
        objects = trial.report.scenarios[self._name].worst_case.objects
        thresholds, notes = {}, list(self._notes)
        for _, rule in trial.report.rules:
            if rule.passed:
                step = 1 / objects[str(rule.class_name)].annotated if rule.counts_objects else 0
                thresholds[_get_rule_path(rule)] = _compute_minimum(rule, step)
            else:
                notes.append(f"no {rule.rule}, because {rule.untested}.")
        # A stricter threshold can depend on objects that got no query. The stored results show that without a search.
        report = self._evaluate_scenario(trial.budget, thresholds, trial.directory, trusts_store=True, devices=1)
        for path in (_get_rule_path(rule) for _, rule in report.rules if not rule.passed):
            thresholds[path] = self._criteria[path]
        return thresholds, notes

    def _analyze_clean_predictions(self) -> tuple[list[Threat], dict[RulePath, float]]:
        """Return the budgets that can change every critical class, and the thresholds that a trial must pass."""
        inputs, budgets = self._inputs, self._scenario.budget.ladder()
        access = None if self._scenario.budget.universal else "labels"  # a universal fit needs gradients
        scenarios = {str(index): {"budget": budget, "access": access} for index, budget in enumerate(budgets)}
        policy = _derive_policy(inputs.policy, scenarios, report_only=True, critical_classes=self._critical_classes)
        store, options = ResultStore(self._directory), replace(self._options, devices=1, standalone=True)
        evaluation = Evaluation(inputs.model, inputs.dataset, policy, store, options, self._directory)
        evaluation.run_rounds(round_count=1)
        result = evaluation.gate.compute_result()
        for error in result.errors:
            if not isinstance(error, ZeroBudgetError):
                raise error
        assert result.clean is not None
        clean_results = evaluation.gate.run.rounds[0].results
        usable_budgets = [
            budget
            for key, budget in zip(scenarios, budgets, strict=True)
            if any(image.room[key] for image in clean_results) and 1 not in result.scenarios[key].too_small.values()
        ]
        first = result.scenarios["0"]
        criteria = dict(self._list_criteria((first.clean or result.clean).iou, first.worst_case.objects))
        if not usable_budgets:
            raise NoBudgetError(
                "even at the largest budget, a critical class's cap rounds down to no pixel. Raise class_sparsity, or "
                "remove the smallest class from critical_classes."
            )
        return usable_budgets, criteria

    def _list_criteria(
        self, clean_iou: Mapping[str, float | None], objects: Mapping[str, ObjectMetrics]
    ) -> Iterator[tuple[RulePath, float]]:
        data = self._inputs.policy.data
        is_annotated = data.ground_truth == "annotations"  # otherwise, every clean metric is 1
        if is_annotated:
            yield ("min_clean_miou",), NOMINAL_THRESHOLD
        yield ("min_robust_miou",), NOMINAL_THRESHOLD
        critical_iou = {name: clean_iou[name] or 0 for name in self._critical_classes}
        if causes := [f"of '{name}' is {iou:.3f}" for name, iou in critical_iou.items() if iou < MIN_MEANINGFUL_IOU]:
            raise NoBudgetError(
                f"there is no budget at which robust rules are meaningful: the clean IoU {', and '.join(causes)}, "
                f"below {MIN_MEANINGFUL_IOU}. Add images of each, fix the model, or remove it from critical_classes."
            )
        for name, iou in critical_iou.items():
            detected_count = objects[name].found
            if is_annotated:
                yield ("classes", name, "min_clean_iou"), NOMINAL_THRESHOLD
            yield ("classes", name, "min_robust_iou"), _round_down(max(MIN_RETAINED_FRACTION * iou, MIN_MEANINGFUL_IOU))
            if not detected_count:
                self._notes.append(f"no object recall rule for {name}, because the model detects none of its objects.")
                continue
            if is_annotated:
                yield ("classes", name, "min_clean_object_recall"), NOMINAL_THRESHOLD
            min_recall = _round_down(MIN_RETAINED_FRACTION * detected_count / objects[name].annotated)
            yield ("classes", name, "min_robust_object_recall"), min_recall
        for name in data.slices:
            yield ("slices", name, "min_robust_miou"), NOMINAL_THRESHOLD

    def _run_trial(self, budget: Threat, sources: Sequence[TransferSource]) -> _Trial:
        directory = self._directory / f"trial-{len(self._trials)}"
        report = self._evaluate_scenario(budget, self._criteria, directory, sources, fail_fast=True)
        self._trials.append(_Trial(budget, report, directory))
        outcome = _describe_breaches(report) or "every critical class retains half its clean metrics"
        console.print_line(f"{self._name}: at {budget.describe()}, {outcome}.")
        return self._trials[-1]

    def _evaluate_scenario(
        self,
        budget: Threat,
        thresholds: Mapping[RulePath, float],
        directory: Path,
        sources: Sequence[TransferSource] = (),
        **option_changes: Any,
    ) -> Report:
        inputs = replace(self._inputs, policy=self._build_policy(budget, thresholds))
        return inputs.evaluate_model(directory, replace(self._options, **option_changes), sources=sources)

    def _build_policy(self, budget: Threat, thresholds: Mapping[RulePath, float]) -> Policy:
        scenario = dump_policy(self._inputs.policy)["scenarios"][self._name]
        scenario |= {"budget": budget, "thresholds": _nest_thresholds(thresholds)}
        return _derive_policy(self._inputs.policy, {self._name: scenario})

    def _select_sources(self, failed: _Trial | None, spare_cost: float) -> list[TransferSource]:
        """Return the failed trial as a source, if its perturbations cost no more than `spare_cost` to try."""
        if failed is None or not failed.budget.is_transferable:
            return []
        source = TransferSource(failed.budget.describe(), failed.report, ResultStore(failed.directory))
        count = sum(1 for image in failed.report.images for _ in source.read_perturbations(self._name, image))
        return [source] if 0 < count <= spare_cost * self._check_query_count else []

    def _compute_cost(self, report: Report) -> float:
        """Return a trial's cost in checks: the fraction of the searches that it ran, plus its transfers."""
        transfer = report.scenarios[self._name].attacks.get(TRANSFER_KEY)
        transfer_count = transfer.queries * len(report.images) if transfer else 0
        search_fraction = min((report.run.total_queries - transfer_count) / self._check_query_count, 1)
        return (1 if report.is_complete else search_fraction) + transfer_count / self._check_query_count

    def _count_check_queries(self) -> int:
        """Return a lower bound of one check's queries. An object search may use few of its own, so it is omitted."""
        attacks = plan_attacks(self._build_policy(self._budgets[0], self._criteria), self._inputs.model)
        query_count = sum(planned.queries for planned in attacks if not planned.attack.targets_objects)
        return max(query_count, 1) * (1 if self._budgets[0].universal else len(self._inputs.dataset))


def _can_calibrate(scenario: Scenario) -> bool:
    return not any(attack.name == "cloak" for attack in scenario.suite)


def _list_critical_classes(policy: Policy, scenario: str) -> list[str]:
    return [*policy.critical_classes, *policy.scenarios[scenario].thresholds.classes]


def _derive_policy(policy: Policy, scenarios: Mapping[str, Any], **changes: Any) -> Policy:
    values = {key: value for key, value in dump_policy(policy).items() if key not in ("report_only", "waivers")}
    return load_policy({**values, "scenarios": scenarios, **changes})


def _describe_breaches(report: Report) -> str:
    return ", and ".join(
        f"the {rule.figure}{f' of {rule.class_name}' if rule.class_name else ''} is at most {rule.value:.3f}, below "
        f"{rule.threshold:g}"
        for _, rule in report.breaches
    )


def _compute_minimum(rule: RuleResult, step: float) -> float:
    """`step` is the change that one object causes. The threshold tolerates at least that."""
    assert rule.value is not None and rule.interval is not None
    minimum = min(rule.interval[0] - MARGIN, rule.value - step)
    return max(_round_down(max(minimum, rule.value / 2)), NOMINAL_THRESHOLD)


def _round_down(value: float) -> float:
    return math.floor(RESOLUTION * value) / RESOLUTION


def _get_rule_path(rule: RuleResult) -> RulePath:
    return _build_rule_path(rule.slice, rule.class_name, rule.kind)


def _build_rule_path(slice_name: str | None, class_name: str | None, key: str) -> RulePath:
    return (*(("slices", slice_name) if slice_name else ()), *(("classes", class_name) if class_name else ()), key)


def _nest_thresholds(thresholds: Mapping[RulePath, float]) -> dict[str, Any]:
    """Return the value of a scenario's `thresholds` key."""
    nested: dict[str, Any] = {}
    for (*parents, key), threshold in thresholds.items():
        reduce(lambda section, parent: section.setdefault(parent, {}), parents, nested)[key] = threshold
    return nested


def _update_scenario(
    values: dict[str, Any], policy: Policy, name: str, budget: Threat, thresholds: Mapping[RulePath, float]
) -> list[str]:
    """Set a scenario's budget and thresholds in the policy's `values`. Return a note for each thing removed."""
    scenario, thresholds, notes = policy.scenarios[name], dict(thresholds), []
    for rule in scenario.rules:
        path = _build_rule_path(rule.slice, rule.class_name, rule.key)
        if rule.kind.compares:  # a tolerance against a baseline does not depend on the model
            thresholds[path] = rule.threshold
        elif path not in thresholds:
            notes.append(f"removed {'.'.join(path)}: {rule.threshold:g}, which was set for the previous budget.")
    old_budget, new_budget = (threat.model_dump(mode="json", exclude_none=True) for threat in (scenario.budget, budget))
    values["scenarios"][name]["budget"] |= {
        key: value for key, value in new_budget.items() if value != old_budget.get(key)
    }
    values["scenarios"][name]["thresholds"] = _nest_thresholds(thresholds)
    for waiver in policy.waivers:
        if any(waiver.refers_to(name, rule) and not rule.kind.compares for rule in scenario.rules):
            notes.append(f"removed the waiver of {waiver.rule}, whose threshold is replaced.")
            values["waivers"] = [entry for entry in values["waivers"] if entry["rule"].strip() != waiver.rule]
    return notes
