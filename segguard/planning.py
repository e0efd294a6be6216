"""Planning: a policy's attacks for one model, the rounds in which they run, and the keys of their stored results."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from segguard.attacks.plan import PlannedAttack
from segguard.attacks.registry import ATTACKS, Access, Attack, find_attack
from segguard.attacks.settings import AttackSettings
from segguard.config.base import find_class_index
from segguard.config.options import Options
from segguard.data import SegmentationDataset
from segguard.errors import InputError
from segguard.models.base import Model
from segguard.policy import Policy, Scenario
from segguard.policy.rules import RULE_ATTACK_NAMES
from segguard.results.report import RoundEntry
from segguard.utils.files import hash_values

ENGINE_VERSION = 1  # increment it when every search changes, so that no stored result is reused
SUSPENSION_POINTS = (10, 50)  # the query counts at which a resumable attack is suspended, so that the gate can decide
MIN_QUERIES_RATIO = 4  # a suspension point applies if the attack's queries are at least this multiple of it
_HASHED_BUDGET_DEFAULTS = {"sparsity": None, "class_sparsity": None, "epsilon": (), "queries": None}


def plan_attacks(policy: Policy, model: Model) -> list[PlannedAttack]:
    return [
        planned
        for name, scenario in policy.scenarios.items()
        for settings in scenario.suite
        for planned in _plan_runs(name, scenario, settings, policy, model)
    ]


def plan_decision_based_attacks(policy: Policy, model: Model) -> list[PlannedAttack]:
    """Plan what can still run when the model's gradient is invalid, so that a breach is found all the same."""
    return [
        planned
        for name, scenario in policy.scenarios.items()
        for settings in scenario.suite
        if find_attack(settings.name, scenario.budget.kind, "labels", scenario.budget.universal)
        for planned in _plan_runs(name, scenario.model_copy(update={"access": "labels"}), settings, policy, model)
    ]


def _plan_runs(
    name: str, scenario: Scenario, settings: AttackSettings, policy: Policy, model: Model
) -> Iterator[PlannedAttack]:
    """Plan the runs of one attack. Each has all of `queries`, and the first has the attack's own key."""
    is_universal = scenario.budget.universal
    attack = find_attack(settings.name, scenario.budget.kind, _resolve_access(name, scenario, model), is_universal)
    if attack is None:
        hint = ""
        if is_universal and not scenario.rule_attacks:
            hint = " To score its fit here, list `attacks: [noise]` and pass that run as --transfer-from."
        raise InputError(
            f"{model.source}: '{settings.key}' in {'universal ' * is_universal}scenario '{name}' needs gradients, "
            "which this kind of model does not provide. "
            f"Remove the attack, or check the PyTorch form of the model.{hint}"
        )
    for run_index, classes in enumerate(_list_class_sets(attack, settings, scenario, policy, model.classes)):
        run_settings = settings
        if run_index:
            run_settings = settings.model_copy(update={"label": f"{settings.key}-{model.classes[classes[0]]}"})
            if run_settings.key.casefold() in (other.key.casefold() for other in scenario.suite):
                raise InputError(f"Scenario '{name}': the label '{run_settings.key}' is reserved for a class's run.")
        if is_universal and attack.targets_objects and not classes:
            raise InputError(f"Scenario '{name}': {settings.name} has no target class. List one in `critical_classes`.")
        target_classes = classes if attack.focuses else ()
        try:
            queries = settings.plan_queries(scenario.budget, len(target_classes))
        except ValueError as error:
            raise InputError(f"Scenario '{name}': {error}") from None
        yield PlannedAttack(
            name,
            attack,
            run_settings,
            scenario.budget,
            queries,
            score_at=tuple(sorted(set(scenario.score_at))),
            target_classes=target_classes,
            background=find_class_index(policy.data.background, model.classes) if policy.data.background else None,
            seed=policy.seed,
            object_classes=classes if attack.targets_objects else (),
            seed_key=settings.key,
            objective_classes=classes if is_universal and (run_index or attack.targets_objects) else (),
        )


def _list_class_sets(
    attack: Attack, settings: AttackSettings, scenario: Scenario, policy: Policy, class_names: Sequence[str]
) -> list[tuple[int, ...]]:
    """Return the classes that each run of an attack targets.

    A declared attack has one run that no rule influences. A rule can only add a run, for its own class, so that it
    never takes queries from a search that would have found a breach.
    """
    if not attack.focuses and not attack.targets_objects:
        return [()]

    def find_indices(names: Iterable[str]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(find_class_index(name, class_names) for name in names))

    required_names = [
        rule.class_name for rule in scenario.rules if rule.class_name and rule.kind.attack == settings.name
    ]
    if settings not in scenario.declared_attacks:
        return [(index,) for index in find_indices(required_names)]
    shared = find_indices(settings.select_target_classes(policy.critical_classes, ()))
    ruled = find_indices(settings.select_target_classes(scenario.attacked_classes, required_names))
    # A run divides its queries among objects, not classes, so a shared one could leave a ruled class with none.
    needs_own_run = find_indices(required_names) if attack.targets_objects and len(shared) > 1 else ()
    if scenario.budget.universal and not attack.targets_objects:  # its shared run has one pattern, for the mIoU
        needs_own_run = ruled
    class_sets: list[tuple[int, ...]] = [(index,) for index in ruled if index not in shared or index in needs_own_run]
    is_empty_run = not shared and (attack.targets_objects or settings.name in RULE_ATTACK_NAMES)
    return class_sets if is_empty_run and class_sets else [shared, *class_sets]


def _resolve_access(name: str, scenario: Scenario, model: Model) -> Access:
    """Return the access that the scenario declares, or else the most that the model supports."""
    if scenario.access == "gradients" and not model.differentiable:
        raise InputError(
            f"{model.source}: scenario '{name}' declares 'access: gradients', which this kind of model does not "
            "provide. Check its PyTorch form, then pass that run as --transfer-from and remove the line."
        )
    return scenario.access or ("gradients" if model.differentiable else "labels")


@dataclass(frozen=True)
class Round:
    """An attack continued from its previous round up to `stop` queries. The clean round has no attack."""

    key: str
    planned: PlannedAttack | None = None
    stop: int = 1
    previous: Round | None = None

    @property
    def last(self) -> bool:
        return self.planned is None or self.stop == self.planned.queries

    @property
    def is_universal(self) -> bool:
        return self.planned is not None and self.planned.budget.universal

    @property
    def queries(self) -> int:
        """The maximum number of model calls for one image in this round."""
        if self.is_universal:
            return 1
        return max(1, self.stop - (self.previous.stop if self.previous else 1))

    @property
    def entry(self) -> RoundEntry:
        scenario, attack = (self.planned.scenario, self.planned.settings.key) if self.planned else (None, None)
        return RoundEntry(key=self.key, scenario=scenario, attack=attack, last=self.last)

    def __str__(self) -> str:
        return f"{self.planned.scenario}: {self.planned.settings.key}" if self.planned else "clean"


def plan_rounds(
    attacks: Sequence[PlannedAttack], policy: Policy, model: Model, dataset: SegmentationDataset, options: Options
) -> list[Round]:
    """Return the clean round, then the others in ascending order of cost."""
    clean = Round(hash_values(ENGINE_VERSION, model.sha256, model.config_sha256, options.deterministic))
    keyed_rounds = []
    for planned in attacks:
        dataset_hash = (planned.cohort or planned.attack.shares_state) and dataset.sha256
        context = _get_hashed_context(planned, policy, model.classes, dataset)
        identity = hash_values(
            clean.key, _get_hashed_fields(planned), planned.attack.version, options.exact, dataset_hash, *context
        )
        stops = [stop for stop in SUSPENSION_POINTS if MIN_QUERIES_RATIO * stop <= planned.queries]
        previous = None
        for stop in (*(stops if planned.attack.is_resumable else ()), planned.queries):
            previous = Round(hash_values(identity, stop), planned, stop, previous)
            keyed_rounds.append((_get_sort_key(planned, stop), previous))
    return [clean, *(round_ for _, round_ in sorted(keyed_rounds, key=lambda entry: entry[0]))]


def _get_hashed_fields(planned: PlannedAttack) -> dict[str, Any]:
    """These names are hashed into stored keys."""
    budget = planned.budget.model_dump(mode="json", exclude_none=True, exclude={"class_area_source"})
    return {
        "scenario": planned.scenario,
        "queries": planned.queries,
        "score_at": planned.score_at,
        "focus": planned.target_classes,
        "background": planned.background,
        "seed": planned.seed,
        "settings": planned.settings.model_dump(mode="json"),
        "budget": _HASHED_BUDGET_DEFAULTS | budget,
    }


def _get_hashed_context(
    planned: PlannedAttack, policy: Policy, classes: Sequence[str], dataset: SegmentationDataset
) -> list[Any]:
    """Return the other inputs on which the attack's results depend."""
    context: list[Any] = []
    if planned.attack.access == "gradients":
        context.append(planned.attack.access)
    if planned.budget.has_ground_truth_caps and policy.data.ground_truth == "annotations":
        context.append("ground_truth_caps")
    if planned.budget.universal:
        context += [dataset.sha256, dataset.train_indices, dataset.sequences, planned.objective_classes]
    if planned.cohort:
        context.append("cohort_schedule")
    if planned.settings.is_persistent and any(dataset.sequences):
        context.append({"sequence_pattern": policy.data.sequence_pattern})
    reported, critical = sorted(policy.get_reported_classes(classes)), sorted(policy.get_critical_indices(classes))
    if planned.attack.targets_objects:
        context.append(reported)
        if sorted(planned.object_classes) != reported:
            context.append({"object_classes": planned.object_classes})
    if planned.budget.protects_critical_classes and critical not in context:
        context.append(critical)
    if planned.attack.targets_objects:
        context += [policy.objects.model_dump(), [sample.instances_key for sample in dataset.samples]]
    return context


def _get_sort_key(planned: PlannedAttack, stop: int) -> tuple[int, int]:
    """Attacks without a search come first, then the others by cost."""
    name = planned.settings.name
    return stop * planned.attack.query_cost * planned.attack.is_search, [*ATTACKS, name].index(name)
