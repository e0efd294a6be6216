"""`segguard benchmark`: the papers' comparisons, made with one ordinary check for each model and seed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import torch

from segguard.attacks.registry import find_attack, parse_attack
from segguard.attacks.settings import AttackSettings
from segguard.commands.check import run_check
from segguard.commands.dry_run import estimate_costs, print_estimates
from segguard.commands.inputs import Inputs, load_all_inputs
from segguard.config.options import Options, derive_short_names
from segguard.engine.cluster import detect_cluster
from segguard.errors import InputError, SegguardError, format_suggestion
from segguard.policy import Policy, Scenario, dump_policy, load_policy
from segguard.reporting import console
from segguard.reporting.benchmark import (
    CLOAK_REGIONS,
    CLOAK_SCENARIO,
    GATE_SCENARIO,
    LEVEL_SCENARIOS,
    MARKDOWN_FILE,
    NUM_SPARSITY_LEVELS,
    REDUCTION_ATTACKS,
    REWARD_ATTACKS,
    REWARDS,
    SWEEP_SCENARIO,
    TABLES,
    ModelResults,
    build_benchmark_table,
    format_variant_key,
    list_benchmark_files,
    write_benchmark_files,
)
from segguard.results.output_directory import require_check_directory, require_writable_outputs
from segguard.threats.linf import LinfThreat
from segguard.threats.sparse import SparseThreat
from segguard.tracking.upload import upload_benchmark
from segguard.utils.files import escape_directory_name

SUCCESS_RATIOS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
EPSILONS = (1, 2, 4, 8, 10, 16)
ALL_TABLES = "all"
_FULL_SUITE_TABLES = {"attacks", "classes", "sparsity"}  # these compare every attack


def run_benchmark(
    sources: Sequence[str],
    policy_source: str,
    options: Options,
    tables: Sequence[str] | None = None,
    seed_count: int = 1,
    dry_run: bool = False,
) -> None:
    """Run the attacks that `tables` need on each model, with `seed_count` seeds from the policy's upwards."""
    policy, output = load_policy(policy_source, options.data, options.overrides), Path(options.output)
    table_names, model_names = _select_tables(tables), derive_short_names(sources)
    builder = _PolicyBuilder(policy, table_names)
    seeds = range(policy.seed, policy.seed + seed_count)
    directories = {name: _assign_directories(name, seeds) for name in model_names}
    require_writable_outputs(output, list_benchmark_files(len(sources)))
    for directories_by_seed in directories.values():
        for directory in directories_by_seed.values():
            require_check_directory(output, directory)

    all_inputs = load_all_inputs(sources, builder.build_policy(has_gradients=True), options)
    all_inputs = [replace(inputs, policy=builder.build_policy(inputs.model.differentiable)) for inputs in all_inputs]
    options = replace(options, class_mean="present", prints_tables=False)
    if dry_run:
        _print_costs(dict(zip(model_names, all_inputs, strict=True)), seed_count, options)
        return
    results = {}
    for name, source, inputs in zip(model_names, sources, all_inputs, strict=True):
        reports = []
        for seed, directory in directories[name].items():
            seed_inputs = replace(inputs, policy=inputs.policy.model_copy(update={"seed": seed}))
            reports.append(
                run_check(source, seed_inputs.policy, replace(options, output=output / directory), seed_inputs)
            )
        inputs.model.to(torch.device("cpu"))  # the next model needs the device's memory
        notes = [] if inputs.model.differentiable else builder.describe_omitted_attacks()
        results[name] = ModelResults(reports, builder.budget, notes)
    if detect_cluster(options).rank == 0:
        _publish_results(results, table_names, options)


def _select_tables(names: Sequence[str] | None) -> list[str]:
    if names is None:
        return [name for name, spec in TABLES.items() if spec.is_default]
    choices = [*TABLES, ALL_TABLES]
    for name in names:
        if name not in choices:
            raise InputError(f"--tables: unknown table '{name}'. {format_suggestion(name, choices)}")
    return [name for name in TABLES if name in names or ALL_TABLES in names]


def _assign_directories(model_name: str, seeds: Sequence[int]) -> dict[int, str]:
    """Return each seed's output subdirectory. That of the first seed contains the others."""
    directory = escape_directory_name(model_name)
    return {seed: directory if seed == seeds[0] else f"{directory}/seed-{seed}" for seed in seeds}


def _print_costs(inputs_by_model: Mapping[str, Inputs], seed_count: int, options: Options) -> None:
    estimates = []
    for name, inputs in inputs_by_model.items():
        for estimate in estimate_costs(inputs, options):
            totals: dict[str, Any] = {
                "queries": seed_count * estimate.queries,
                "seconds": seed_count * estimate.seconds,
            }
            estimates.append(replace(estimate, scenario=f"{name}: {estimate.scenario}", **totals))
        inputs.model.to(torch.device("cpu"))
    print_estimates(estimates)


def _publish_results(results: Mapping[str, ModelResults], table_names: Sequence[str], options: Options) -> None:
    """Send the tables to the output directory, the console and MLflow. An MLflow error is only a warning."""
    output = Path(options.output)
    paths = write_benchmark_files(results, table_names, output)
    if not options.quiet:
        console.print_table(build_benchmark_table(table_names[0], results), max_width=console.WIDE_TABLE_WIDTH)
    for name, model in results.items():
        for note in model.notes:
            console.print_warning(f"{name}: {note}")
    console.print_line(f"Tables and plots: {output / MARKDOWN_FILE}")
    if options.mlflow:
        try:
            console.print_line(str(upload_benchmark(results, paths)))
        except SegguardError as error:
            console.print_warning(f"{error} The results are complete in {output}.")


class _PolicyBuilder:
    """Derives the benchmark's scenarios from a policy, whose first sparse scenario gives the budget."""

    def __init__(self, policy: Policy, table_names: Sequence[str]) -> None:
        self._policy, self._tables = policy, set(table_names)
        self._scenario, self.budget, self._queries = _find_sparse_scenario(policy)
        self._listed_attacks = [attack for scenario in policy.scenarios.values() for attack in scenario.attacks or ()]

    def build_policy(self, has_gradients: bool) -> Policy:
        """Return the report-only policy, without the attacks that need gradients unless `has_gradients`."""
        scenarios = {}
        for name, scenario in self._build_scenarios().items():
            attacks = [
                attack for attack in scenario.attacks or () if has_gradients or not _needs_gradients(attack, scenario)
            ]
            if attacks:
                scenarios[name] = scenario.model_copy(update={"attacks": tuple(attacks)})
        if not scenarios:
            raise InputError("Every attack of these --tables needs gradients, which this kind of model does not give.")
        values = dump_policy(self._policy)
        values["data"].setdefault("sample_seed", self._policy.seed)  # every seed attacks the same images
        values.pop("waivers", None)
        return load_policy(values | {"report_only": True, "scenarios": scenarios})

    def describe_omitted_attacks(self) -> list[str]:
        """Return a note on the attacks that a model without gradients cannot get, if there are any."""
        keys = dict.fromkeys(
            attack.key
            for scenario in self._build_scenarios().values()
            for attack in scenario.attacks or ()
            if _needs_gradients(attack, scenario)
        )
        return [f"The model gives no gradients, so these attacks did not run: {', '.join(keys)}."] if keys else []

    def _build_scenarios(self) -> dict[str, Scenario]:
        scenarios = {}
        if self._tables & {"rewards", *_FULL_SUITE_TABLES}:
            scenarios[GATE_SCENARIO] = self._build_gate_scenario()
        if "sweep" in self._tables:
            scenarios[SWEEP_SCENARIO] = self._build_sweep_scenario()
        for level, name in enumerate(LEVEL_SCENARIOS, start=1):
            if "sparsity" in self._tables or (level == NUM_SPARSITY_LEVELS and self._tables & _FULL_SUITE_TABLES):
                scenarios[name] = self._build_white_box_scenario(level)
        if "cloaking" in self._tables:
            scenarios[CLOAK_SCENARIO] = self._build_cloak_scenario()
        for name, scenario in self._policy.scenarios.items():
            if "attacks" in self._tables and scenario.attacks and scenario is not self._scenario:
                fields = {key: value for key, value in scenario if key != "thresholds"}
                scenarios[f"policy scenario {name}"] = Scenario(**fields)
        return scenarios

    def _build_gate_scenario(self) -> Scenario:
        attacks = [self._build_attack(name, reward, reward=reward) for name in REWARD_ATTACKS for reward in REWARDS]
        if self._tables & _FULL_SUITE_TABLES:
            attacks = [
                *map(self._build_attack, ("noise", "weave")),
                *attacks,
                self._build_attack("sparse_rs", "classical", steps=1, alpha=0.12),
                *(self._build_attack(name, label=None) for name in REDUCTION_ATTACKS),
            ]
            attacks = self._add_policy_attacks(attacks)
        query_counts = (max(1, self._queries * level // NUM_SPARSITY_LEVELS) for level in range(1, NUM_SPARSITY_LEVELS))
        score_at = tuple(sorted({*self._scenario.score_at, *query_counts}))
        return Scenario(budget=self.budget, access=self._scenario.access, attacks=tuple(attacks), score_at=score_at)

    def _add_policy_attacks(self, standard_attacks: list[AttackSettings]) -> list[AttackSettings]:
        """Add the sparse scenario's own attacks. One without a label is skipped if it equals a standard attack."""
        covered_settings = [
            attack.model_dump() | {"label": None} for attack in (*standard_attacks, *self._list_white_box_attacks())
        ]
        policy_attacks = self._scenario.attacks or map(parse_attack, self.budget.suite)
        additions = [attack for attack in policy_attacks if attack.model_dump() not in covered_settings]
        return list({attack.key.casefold(): attack for attack in (*standard_attacks, *additions)}.values())

    def _build_sweep_scenario(self) -> Scenario:
        attacks = []
        for name in REDUCTION_ATTACKS:
            listed_settings = (_dump_settings(attack) for attack in self._listed_attacks if attack.name == name)
            for ratio in dict.fromkeys(next(listed_settings, {}).get("success_ratio", SUCCESS_RATIOS)):
                attacks.append(self._build_attack(name, f"{ratio:g}", success_ratio=ratio, adapt=False))
        return _create_scenario({"sparsity": 1, "queries": self._queries}, attacks, score_at=())

    def _build_white_box_scenario(self, level: int) -> Scenario:
        fraction, class_sparsity = Decimal(level) / NUM_SPARSITY_LEVELS, self.budget.class_sparsity
        budget = self.budget.model_dump(exclude_none=True) | {
            "sparsity": Decimal(str(self.budget.sparsity)) * fraction,
            "class_sparsity": 1 if class_sparsity == 1 else Decimal(str(class_sparsity)) * fraction,
            "queries": max(2, self._queries // NUM_SPARSITY_LEVELS),
        }
        return _create_scenario(budget, self._list_white_box_attacks(), score_at=())

    def _list_white_box_attacks(self) -> list[AttackSettings]:
        return [
            self._build_attack("pgd0"),
            self._build_attack("spgd", "projected", projected=True),
            self._build_attack("spgd", "unprojected", projected=False),
        ]

    def _build_cloak_scenario(self) -> Scenario:
        budgets = (scenario.budget for scenario in self._policy.scenarios.values())
        epsilons = next((budget.epsilon for budget in budgets if isinstance(budget, LinfThreat)), EPSILONS)
        attacks = [self._build_attack("cloak", region, region=region) for region in CLOAK_REGIONS]
        return _create_scenario({"epsilon": epsilons}, attacks)

    def _build_attack(self, name: str, variant: str = "", **settings: Any) -> AttackSettings:
        """Return a standard attack, with the settings of the policy's first unlabeled entry of that name."""
        entries = (_dump_settings(attack) for attack in self._listed_attacks if attack.key == attack.name == name)
        label = format_variant_key(name, variant) if variant else name
        return parse_attack({**next(entries, {}), "name": name, "label": label, **settings})


def _create_scenario(budget: dict[str, Any], attacks: Sequence[AttackSettings], **fields: Any) -> Scenario:
    return Scenario.model_validate({"budget": budget, "attacks": attacks, **fields})


def _dump_settings(attack: AttackSettings) -> dict[str, Any]:
    return attack.model_dump(mode="json", exclude_defaults=True)


def _needs_gradients(attack: AttackSettings, scenario: Scenario) -> bool:
    return find_attack(attack.name, scenario.budget.kind, "labels") is None


def _find_sparse_scenario(policy: Policy) -> tuple[Scenario, SparseThreat, int]:
    """Return the first sparse scenario, its budget and its query count."""
    for scenario in policy.scenarios.values():
        if isinstance(budget := scenario.budget, SparseThreat) and not budget.universal:
            if budget.sparsity and budget.queries:
                return scenario, budget, budget.queries
            break
    raise InputError("The benchmark takes its budget from a per-image scenario with a sparsity above zero. Add one.")
