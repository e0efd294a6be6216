"""The gate reads completed rounds from the result store and derives the verdict. It writes nothing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime

from segguard.attacks.plan import PlannedAttack
from segguard.errors import SegguardError
from segguard.gate import validation
from segguard.gate.aggregation import compute_clean_metrics
from segguard.gate.baseline import BaselineComparison
from segguard.gate.counts import RunCounts
from segguard.gate.scenario import AttackTraits, ScenarioEvaluator
from segguard.planning import Round
from segguard.policy import Policy
from segguard.results.report import SKIPPED_CODES, CleanMetrics, IouCounts, RoundEntry, ScenarioResult, Verdict


@dataclass(frozen=True)
class GateResult:
    """The metrics, rule results and diagnostics of the completed rounds."""

    clean: CleanMetrics | None = None
    clean_counts: IouCounts = field(default_factory=list)
    scenarios: dict[str, ScenarioResult] = field(default_factory=dict)
    unprotected_classes: list[str] = field(default_factory=list)
    rounds: list[RoundEntry] = field(default_factory=list)
    complete: bool = False  # every planned round has been read, and a paired baseline scored
    errors: list[SegguardError] = field(default_factory=list)  # each one prevents a pass
    warnings: list[str] = field(default_factory=list)
    search_paths: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        """A verified breach takes precedence. A pass requires every round and no error."""
        if any(rule.passed is False for result in self.scenarios.values() for rule in result.rules):
            return "fail"
        return "pass" if self.complete and not self.errors else "error"


@dataclass
class Gate:
    """Reads rounds in their planned order, so that the metrics do not depend on the order of completion."""

    policy: Policy
    plan: list[Round]
    run: RunCounts
    slices: Mapping[str, Sequence[int]]
    model_source: str
    baseline: BaselineComparison | None = None
    fail_fast: bool = False
    requires_verdict: bool = True
    # By scenario: why it has no valid gradient, or None where a surrogate's perturbations replace white-box attacks.
    missing_gradients: Mapping[str, str | None] = field(default_factory=dict)
    run_date: date = field(default_factory=lambda: datetime.now(UTC).date())
    _is_decided: bool = field(default=False, init=False)  # no further round could change the verdict
    _has_valid_metrics: bool = field(default=True, init=False)
    _fatal_error: SegguardError | None = field(default=None, init=False)  # it ends the run immediately

    @property
    def has_all_rounds(self) -> bool:
        return len(self.run.rounds) == len(self.plan)

    def read_rounds(self, round_count: int | None = None) -> bool:
        """Read the newly completed ones of the first `round_count` rounds. Return whether the verdict is decided."""
        for round_ in self.plan[len(self.run.rounds) : round_count]:
            if self._is_decided or not self.run.is_complete(round_.key):
                break
            if round_.planned is None:
                self._read_clean_round(round_)
            else:
                self._read_attack_round(round_, round_.planned)
        return self._is_decided

    def compute_result(self) -> GateResult:
        run, fatal_errors = self.run, [self._fatal_error] if self._fatal_error else []
        if not run.rounds or not self._has_valid_metrics:
            return GateResult(errors=fatal_errors)
        clean = compute_clean_metrics(run)
        scenarios = {name: self._evaluate_scenario(name) for name in self.policy.scenarios}
        search_paths = {result.search_path for round_ in run.rounds for result in round_.results}
        return GateResult(
            clean=clean,
            clean_counts=run.clean.tolist(),
            scenarios=scenarios,
            unprotected_classes=validation.list_unprotected_classes(self.policy, run.classes, scenarios),
            rounds=[round_.entry for round_ in run.rounds],
            complete=self.has_all_rounds and not (self.baseline and self.baseline.awaits_paired_counts),
            errors=[*fatal_errors, *self._find_errors(scenarios, clean.miou)],
            warnings=[text for name, result in scenarios.items() for text in self._collect_warnings(name, result)],
            search_paths=sorted(filter(None, search_paths)),
        )

    def _read_clean_round(self, round_: Round) -> None:
        policy, run = self.policy, self.run
        run.rounds.append(run.read_round(round_.entry))
        self._fatal_error = next(validation.find_invalid_clean_metrics(run, self.slices, self.model_source), None)
        self._fatal_error = self._fatal_error or next(validation.find_unsplit_rules(policy, run, self.slices), None)
        if self.baseline and (mismatch := next(self.baseline.find_object_mismatches(run), None)):
            self._fatal_error = mismatch  # a regression between different objects is no breach
        self._has_valid_metrics = self._fatal_error is None
        if self._has_valid_metrics:
            self._fatal_error = next(validation.find_untestable_scenarios(policy, run, self.slices), None)
        result = self.compute_result()
        rules = [rule for scenario in result.scenarios.values() for rule in scenario.rules]
        # After an error, the attacks run only if they could still find a breach.
        is_undecidable = bool(result.errors) and all(rule.untested or rule.passed for rule in rules)
        self._is_decided = bool(self._fatal_error) or (self.requires_verdict and is_undecidable)
        self._is_decided |= self.fail_fast and result.verdict == "fail"

    def _read_attack_round(self, round_: Round, planned: PlannedAttack) -> None:
        counts = self.run.read_round(round_.entry)
        self._fatal_error = validation.find_idle_attack(planned, counts)
        if self._fatal_error:
            self._is_decided = True
            return
        self.run.rounds.append(counts)
        if self.fail_fast:
            self._is_decided = any(rule.passed is False for rule in self._evaluate_scenario(planned.scenario).rules)

    def _get_planned_attacks(self, scenario: str) -> list[PlannedAttack]:
        """Return the scenario's attacks in the policy's order."""
        attacks = [round_.planned for round_ in self.plan if round_.planned and round_.last]
        keys = [settings.key for settings in self.policy.scenarios[scenario].suite]
        matches = [planned for planned in attacks if planned.scenario == scenario]
        return sorted(matches, key=lambda planned: [*keys, planned.settings.key].index(planned.settings.key))

    def _evaluate_scenario(self, name: str) -> ScenarioResult:
        traits = {
            planned.settings.key: AttackTraits(
                planned.settings.name, planned.attack.version, planned.attack.access, planned.attack.is_search
            )
            for planned in self._get_planned_attacks(name)
        }
        baseline = self.baseline.entry if self.baseline else None
        evaluator = ScenarioEvaluator(self.policy, self.run, self.slices, baseline, self.run_date)
        return evaluator.evaluate_scenario(name, traits)

    def _find_errors(self, scenarios: Mapping[str, ScenarioResult], clean_miou: float) -> Iterator[SegguardError]:
        scenario_mious = {name: result.clean.miou if result.clean else clean_miou for name, result in scenarios.items()}
        for name, result in scenarios.items():  # first, because it can be the cause of an untested rule
            if name in self.missing_gradients and self._requires_gradients(name, result):
                if cause := self.missing_gradients[name]:
                    yield validation.create_invalid_gradient_error(name, cause)
                elif result.rules:
                    yield from validation.find_refuted_surrogate(name, result, scenario_mious[name])
        yield from validation.find_untested_rules(scenarios)
        rules = (rule for result in scenarios.values() for rule in result.rules)
        has_baseline = any(rule.compares and rule.untested_code not in SKIPPED_CODES for rule in rules)
        yield from validation.find_missing_minimum(self.policy, clean_miou, has_baseline)
        for name, result in scenarios.items():
            if result.rules:
                planned = self._get_planned_attacks(name)
                yield from validation.find_unsearched_rules(name, self.policy.scenarios[name].rules, result, planned)
                yield from validation.find_failed_searches(name, result, planned, scenario_mious[name])

    def _requires_gradients(self, name: str, result: ScenarioResult) -> bool:
        """A scenario without attacked rules and without an `access` key can report a decision-based search instead."""
        has_search = any(planned.attack.is_search for planned in self._get_planned_attacks(name))
        is_declared = self.policy.scenarios[name].access == "gradients"
        return is_declared or not has_search or any(rule.attacked for rule in result.rules)

    def _collect_warnings(self, name: str, result: ScenarioResult) -> Iterator[str]:
        if (cause := self.missing_gradients.get(name)) and not self._requires_gradients(name, result):
            yield str(validation.create_invalid_gradient_error(name, cause))
        yield from validation.describe_occludable_classes(name, self.policy, self.run.classes)
        planned, rounds = self._get_planned_attacks(name), self.run.get_scenario_rounds(name)
        yield from validation.describe_attack_anomalies(name, result, planned, rounds)
