"""The schema of a policy and of its scenarios. A scenario is a threat model, its attacks and its thresholds."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainValidator,
    PositiveInt,
    SerializeAsAny,
    model_validator,
)

from segguard.attacks.registry import ATTACKS, UNIVERSAL_ATTACKS, Access, find_attack, get_searches, parse_attack
from segguard.attacks.settings import TRANSFER_KEY, AttackSettings
from segguard.config.base import (
    ANY_CASE,
    Name,
    Queries,
    Section,
    UnitFraction,
    create_key_error,
    find_class_index,
    one_or_more,
)
from segguard.config.data import DataSettings
from segguard.config.model import ModelSettings
from segguard.errors import format_suggestion
from segguard.policy.rules import Rule, Thresholds
from segguard.policy.waivers import Waiver, format_rule_path
from segguard.threats import THREATS, Threat, parse_budget

ADAPTIVE_ATTACK_NAMES = ("auto", "weave")  # the sparse attacks that try blocks of pixels, which pass an input filter
UNIVERSAL_SUITE = ("noise", "auto")
_ANY_ATTACK: Any = reduce(operator.or_, (searches[0].settings for searches in ATTACKS.values()), str)
_ANY_THREAT: Any = reduce(operator.or_, THREATS.values())
AttackEntry = Annotated[
    SerializeAsAny[AttackSettings], PlainValidator(parse_attack, json_schema_input_type=_ANY_ATTACK)
]
Budget = Annotated[SerializeAsAny[Threat], PlainValidator(parse_budget, json_schema_input_type=_ANY_THREAT)]


class Scenario(Section):
    """A budget, the attacks that search within it, and the thresholds on their worst case."""

    budget: Budget
    access: Annotated[Access | None, ANY_CASE] = None
    """`labels` is a decision-based attacker, who sees only predictions. Defaults to gradients, if available."""
    attacks: Annotated[tuple[AttackEntry, ...], Field(min_length=1), one_or_more(AttackEntry)] | None = None
    """Defaults to the suite that fits the threat and the rules."""
    thresholds: Thresholds = Field(default_factory=Thresholds)
    score_at: tuple[Queries, ...] = (2, 10, 25, 100, 250, 500)
    """The query counts at which each attack's best candidate is scored, in addition to its final one."""

    @property
    def rules(self) -> list[Rule]:
        return self.thresholds.list_rules()

    @property
    def attacked_classes(self) -> list[str]:
        """The names of the classes that have a rule on a robust metric."""
        return [rule.class_name for rule in self.rules if rule.class_name and rule.kind.attacked]

    @property
    def regresses(self) -> bool:
        """Whether a rule needs a baseline."""
        return any(rule.kind.compares for rule in self.rules)

    @property
    def declared_attacks(self) -> list[AttackSettings]:
        """The attacks that are listed, or else the threat model's default suite."""
        attacks = self.attacks or map(parse_attack, UNIVERSAL_SUITE if self.budget.universal else self.budget.suite)
        return [expanded for attack in attacks for expanded in self._expand_attack(attack)]

    @property
    def suite(self) -> list[AttackSettings]:
        """The attacks that run: the declared ones, and any other that a rule requires."""
        attacks = self.declared_attacks
        names = {attack.name for attack in attacks}
        return [*attacks, *(attack for attack in self.rule_attacks if attack.name not in names)]

    @property
    def rule_attacks(self) -> list[AttackSettings]:
        """The attacks that the rules require, where the threat and the access have them."""
        names = dict.fromkeys(rule.kind.attack for rule in self.rules if rule.kind.attack in ATTACKS)
        return [parse_attack(name) for name in names if find_attack(name, self.budget.kind, self.access or "gradients")]

    def to_per_image(self) -> Scenario:
        """Return the scenario without `universal`. Its threat contains the universal one."""
        return self.model_copy(update={"budget": self.budget.model_copy(update={"universal": False})})

    def _expand_attack(self, attack: AttackSettings) -> list[AttackSettings]:
        entries = self.budget.expand_attack(attack.name)
        return [attack] if entries is None else [parse_attack(entry) for entry in entries]

    @model_validator(mode="after")
    def _validate_attacks(self) -> Scenario:
        if self.budget.universal:
            self._validate_universal()
        suite = self.suite
        keys = [attack.key.casefold() for attack in suite]
        for attack in suite:
            if keys.count(attack.key.casefold()) > 1:
                raise create_key_error("attacks", f"'{attack.key}' is listed twice. Give each its own label.")
            if attack.key == TRANSFER_KEY:
                raise create_key_error(
                    "attacks", f"'{TRANSFER_KEY}' is the key of --transfer-from. Choose another label."
                )
            self._require_compatible_attack(attack.name)
        for rule in self.rules:
            if rule.kind.needs_attack and rule.kind.attack not in [attack.name for attack in suite]:
                raise create_key_error("thresholds", f"{rule.key} needs a scenario that runs {rule.kind.attack}.")
        return self

    def _validate_universal(self) -> None:
        for rule in self.rules:
            if rule.kind.attack not in (None, *UNIVERSAL_ATTACKS):
                message = (
                    f"{rule.key} needs {rule.kind.attack}, which has no universal form. Move it to another scenario."
                )
                raise create_key_error("thresholds", message)
        for attack in self.suite:
            if attack.name not in UNIVERSAL_ATTACKS:
                message = f"{attack.name} has no universal form. Choose from {', '.join(UNIVERSAL_ATTACKS)}."
                raise create_key_error("attacks", message)
            if not find_attack(attack.name, self.budget.kind, self.access or "gradients", universal=True):
                message = (
                    "a universal perturbation is fitted with gradients, which 'access: labels' excludes. Remove one."
                )
                raise create_key_error("access", message)

    def _require_compatible_attack(self, name: str) -> None:
        attack = find_attack(name, self.budget.kind, self.access or "gradients")
        if attack is None and find_attack(name, self.budget.kind):
            raise create_key_error("access", f"{name} needs gradients, which 'access: labels' excludes. Remove one.")
        if attack is None:
            kinds = {search.threat for search in get_searches(name)}
            keys = " or ".join(key for key, threat in THREATS.items() if threat.kind in kinds) or "its own threat"
            raise create_key_error("attacks", f"{name} needs a scenario with a budget of {keys}.")
        if attack.is_search and self.budget.queries == 1:
            raise create_key_error(
                "budget", f"queries is 1, which the clean prediction uses, so {name} has none. Raise it."
            )


class ObjectSettings(Section):
    """The definition of an object, and of when it is detected or missed."""

    min_area: PositiveInt = 20
    """The minimum pixel count of an instance, or of a connected component where there are no instances."""
    found: Annotated[UnitFraction, Field(gt=0)] = 0.5
    """An object is detected if at least this fraction of its pixels are true positives in the clean image."""
    lost: Annotated[UnitFraction, Field(gt=0)] = 0.1
    """A detected object is missed if less than this fraction are true positives in some attacked image."""

    @model_validator(mode="after")
    def _validate_order(self) -> ObjectSettings:
        if self.lost > self.found:
            raise create_key_error(
                "lost",
                f"lost={self.lost:g} exceeds found={self.found:g}, so an object could be missed without an attack.",
            )
        return self


class Policy(Section):
    """A segguard policy: the data, the budgets, the attacks and the thresholds of one gate."""

    version: Annotated[Literal[1], BeforeValidator(lambda value: 1 if value == "1" else value)] = 1
    """The version of the policy format."""
    name: Name = "policy"
    seed: NonNegativeInt = 0
    report_only: bool = False
    """Must be true for a policy without thresholds."""
    confidence_level: Annotated[UnitFraction, Field(gt=0.5, lt=1)] | None = None
    """With a level such as 0.95, a rule passes only if its one-sided confidence bound does."""
    model: ModelSettings = Field(default_factory=ModelSettings)
    data: DataSettings = Field(default_factory=DataSettings)
    critical_classes: Annotated[tuple[Name, ...], one_or_more(Name)] = ()
    """Classes that every report lists first and that attacks also target one at a time. No patch covers them."""
    objects: ObjectSettings = Field(default_factory=ObjectSettings)
    scenarios: dict[Name, Scenario] = Field(min_length=1)
    waivers: tuple[Waiver, ...] = Field(default=(), exclude_if=lambda waivers: not waivers)
    """Temporary exceptions to single rules."""

    def find_waiver(self, scenario: str, rule: Rule) -> Waiver | None:
        return next((waiver for waiver in self.waivers if waiver.refers_to(scenario, rule)), None)

    def get_critical_indices(self, classes: Sequence[str]) -> list[int]:
        """Return the classes that a patch must not cover. No threshold changes them, so none changes a budget."""
        return list(dict.fromkeys(find_class_index(name, classes) for name in self.critical_classes))

    def get_reported_classes(self, classes: Sequence[str]) -> list[int]:
        """Return the classes that are reported in detail: the critical ones, then any that a threshold names."""
        gated_names = [
            name
            for scenario in self.scenarios.values()
            for section in (scenario.thresholds, *scenario.thresholds.slices.values())
            for name in section.classes
        ]
        return list(dict.fromkeys(find_class_index(name, classes) for name in (*self.critical_classes, *gated_names)))

    @model_validator(mode="after")
    def _require_adaptive_attack(self) -> Policy:
        """The input filter removes the isolated extreme pixels on which the other sparse attacks rely."""
        for name, scenario in self.scenarios.items() if self.model.input_filter else ():
            attack_names = {attack.name for attack in scenario.suite}
            has_search = any(search.is_search for attack in attack_names for search in get_searches(attack))
            if scenario.budget.kind == "sparse" and has_search and attack_names.isdisjoint(ADAPTIVE_ATTACK_NAMES):
                message = f"no attack of '{name}' adapts to model.input_filter, so it could pass falsely. Add auto."
                raise create_key_error("scenarios", message)
            if scenario.budget.kind == "sparse" and scenario.budget.universal:
                message = f"the fit of '{name}' does not adapt to model.input_filter, so it could pass falsely."
                raise create_key_error("scenarios", f"{message} Remove universal: the per-image threat contains it.")
        return self

    @model_validator(mode="after")
    def _validate_slice_names(self) -> Policy:
        for name, scenario in self.scenarios.items():
            for slice_name in scenario.thresholds.slices.keys() - self.data.slices.keys():
                hint = format_suggestion(slice_name, self.data.slices) if self.data.slices else "Declare it there."
                raise create_key_error(
                    "scenarios", f"'{name}' has thresholds for '{slice_name}', which data.slices lacks. {hint}"
                )
        return self

    @model_validator(mode="after")
    def _validate_waivers(self) -> Policy:
        rules = [(name, rule) for name, scenario in self.scenarios.items() for rule in scenario.rules]
        for waiver in self.waivers:
            matches = [(name, rule) for name, rule in rules if waiver.refers_to(name, rule)]
            if not matches:
                paths = [format_rule_path(name, rule) for name, rule in rules]
                hint = format_suggestion(waiver.rule, paths) if paths else "Remove the waiver."
                raise create_key_error("waivers", f"the policy has no rule '{waiver.rule}'. {hint}")
            if len(matches) > 1:
                raise create_key_error("waivers", f"'{waiver.rule}' is ambiguous: it matches {len(matches)} rules.")
            name, rule = matches[0]
            if self.find_waiver(name, rule) is not waiver:
                raise create_key_error("waivers", f"'{waiver.rule}' has two waivers. Keep one.")
            if rule.kind.is_fraction and waiver.threshold > 1:
                message = f"the threshold {waiver.threshold:g} for '{waiver.rule}' is not a fraction between 0 and 1."
                raise create_key_error("waivers", message)
            if rule.is_satisfied_by(waiver.threshold):
                raise create_key_error(
                    "waivers",
                    f"the threshold {waiver.threshold:g} for '{waiver.rule}' is not looser than the rule's own, "
                    f"{rule.threshold:g}. Correct it, or remove the waiver.",
                )
        return self

    @model_validator(mode="after")
    def _validate_report_only(self) -> Policy:
        has_rules = any(scenario.rules for scenario in self.scenarios.values())
        if has_rules and self.report_only:
            raise create_key_error("report_only", "the policy has thresholds. Remove them or this line.")
        if not has_rules and not self.report_only:
            message = "no threshold is set, so any model would pass. Add one, or set 'report_only: true'."
            raise create_key_error("scenarios", message)
        return self
