"""The kinds of rule, and a scenario's `thresholds` section, whose keys are exactly those that the kinds declare."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from pydantic import Field, NonNegativeFloat, create_model, model_validator

from segguard.config.base import Name, Section, UnitFraction, create_key_error

if TYPE_CHECKING:  # the metrics import torch, which loading a policy must not do
    from segguard.policy.rule_inputs import PooledMetric, RuleInputs
    from segguard.results.report import WorstCase


class RuleKind(ABC):
    """A subclass adds a rule. Its metric must never improve when a candidate is added."""

    key: ClassVar[str | None] = None  # under `thresholds`
    class_key: ClassVar[str | None] = None  # under `thresholds.classes.NAME`
    figure: ClassVar[str]  # the metric's name in reports, in which {iou} becomes mIoU or IoU
    floor: ClassVar[bool] = False  # the threshold is a minimum, not a maximum
    attacked: ClassVar[bool] = True  # false if the clean predictions determine the metric
    compares: ClassVar[bool] = False  # it requires a baseline
    counts_objects: ClassVar[bool] = False  # it counts annotated objects
    is_fraction: ClassVar[bool] = True  # false for a count
    is_integer: ClassVar[bool] = False
    has_sampling_error: ClassVar[bool] = True  # false for a maximum, which estimates no mean
    needs_class_pixels: ClassVar[bool] = True  # it measures how much of the annotated class is detected
    attack: ClassVar[str | None] = None  # added to the suite if the threat model supports it
    needs_attack: ClassVar[bool] = False  # the metric is undefined without that attack
    undefined: ClassVar[str] = "no pixel of the class is annotated or predicted there"  # why the metric can be NaN

    @abstractmethod
    def read(self, inputs: RuleInputs, class_name: str | None) -> PooledMetric:
        """Return the rule's metric for `class_name`, or over all classes if that is None."""

    def explain_unreachable_threshold(self, metric: PooledMetric, threshold: float) -> str:
        """Return why the worst possible value satisfies `threshold`, as a clause that follows "because"."""
        start = f", since it starts from {metric.change[0]:.3f}" if metric.change else ""
        return f"no attack could move the metric past {threshold:g}{start}"

    def list_decisive_attacks(self, worst_case: WorstCase, class_name: str | None) -> list[str]:
        """Return the keys of the attacks that determine the metric, the most frequently selected first."""
        if not self.attacked:
            return []
        return list(worst_case.wins if class_name is None else worst_case.class_wins[class_name])


class MinCleanIou(RuleKind):
    """The minimum IoU without an attack."""

    key, class_key, figure = "min_clean_miou", "min_clean_iou", "clean {iou}"
    floor, attacked = True, False

    def read(self, inputs: RuleInputs, class_name: str | None) -> PooledMetric:
        return inputs.get_clean_iou(class_name)


class MinRobustIou(RuleKind):
    """The minimum IoU in the scenario's worst case."""

    key, class_key, figure = "min_robust_miou", "min_robust_iou", "robust {iou}"
    floor = True

    def read(self, inputs: RuleInputs, class_name: str | None) -> PooledMetric:
        return inputs.current.get_robust_iou(class_name)


class MaxIouDrop(RuleKind):
    """The maximum of the clean IoU minus the robust IoU."""

    key, class_key, figure = "max_miou_drop", "max_iou_drop", "{iou} drop"

    def read(self, inputs: RuleInputs, class_name: str | None) -> PooledMetric:
        return inputs.get_clean_iou(class_name).subtract(inputs.current.get_robust_iou(class_name))


class MaxIouRegression(RuleKind):
    """The maximum of the baseline's robust IoU minus this run's."""

    key, class_key, figure = "max_regression", "max_regression", "regression from the baseline"
    compares = True
    undefined = "the baseline or this model has no IoU for the class"

    def read(self, inputs: RuleInputs, class_name: str | None) -> PooledMetric:
        assert inputs.comparison is not None
        baseline, current = inputs.comparison
        regression = baseline.get_robust_iou(class_name).subtract(current.get_robust_iou(class_name))
        return replace(regression, clean_change=(baseline.get_clean_iou(class_name), current.get_clean_iou(class_name)))


class MaxCloakedFraction(RuleKind):
    """The maximum of the mean fraction of the class's pixels that `cloak` hides."""

    class_key, figure = "max_cloaked", "cloaked fraction"
    attack, needs_attack = "cloak", True
    undefined = "the model never predicts the class, so there is nothing to cloak"

    def read(self, inputs: RuleInputs, class_name: str | None) -> PooledMetric:
        return inputs.get_cloaked_fraction(str(class_name))


class MinCleanObjectRecall(RuleKind):
    """The minimum fraction of the annotated objects that are detected without an attack."""

    class_key, figure = "min_clean_object_recall", "clean object recall"
    floor, attacked, counts_objects = True, False, True
    undefined = "no object of the class is annotated with at least objects.min_area pixels"

    def read(self, inputs: RuleInputs, class_name: str | None) -> PooledMetric:
        return inputs.current.get_clean_recall(class_name)


class MaxObjectsLost(RuleKind):
    """The maximum fraction of the objects detected in the clean images that are missed under attack."""

    class_key, figure = "max_objects_lost", "fraction of objects lost"
    attack, counts_objects = "hide", True
    undefined = "the model detects no object of the class in the clean images"

    def read(self, inputs: RuleInputs, class_name: str | None) -> PooledMetric:
        return inputs.current.get_missed_fraction(class_name)

    def list_decisive_attacks(self, worst_case: WorstCase, class_name: str | None) -> list[str]:
        objects = worst_case.objects[str(class_name)].each
        attack_keys = [str(entry.hidden_by.attack) for entry in objects if entry.hidden_by]
        return sorted(attack_keys, key=attack_keys.count, reverse=True)


class MinRobustObjectRecall(MaxObjectsLost):
    """The minimum fraction of the annotated objects that are detected, and missed under no attack."""

    class_key, figure = "min_robust_object_recall", "robust object recall"
    floor = True
    undefined = MinCleanObjectRecall.undefined

    def read(self, inputs: RuleInputs, class_name: str | None) -> PooledMetric:
        return inputs.current.get_robust_recall(class_name)


class MaxObjectsRegression(MaxObjectsLost):
    """The maximum of the baseline's robust object recall minus this run's."""

    class_key, figure = "max_objects_regression", "regression in robust object recall"
    compares = True
    undefined = "no object of the class is annotated"

    def read(self, inputs: RuleInputs, class_name: str | None) -> PooledMetric:
        assert inputs.comparison is not None
        baseline, current = inputs.comparison
        regression = baseline.get_robust_recall(class_name).subtract(current.get_robust_recall(class_name))
        clean_recalls = baseline.get_clean_recall(class_name), current.get_clean_recall(class_name)
        return replace(regression, clean_change=clean_recalls)


class MaxConsecutiveMissedFrames(RuleKind):
    """The maximum number of consecutive frames in which one object is not detected, or is missed under attack."""

    class_key, figure = "max_consecutive_missed_frames", "longest run of missed frames"
    attack, counts_objects = "hide", True
    is_fraction, is_integer, has_sampling_error = False, True, False
    undefined = "the sample has no consecutive frames. They need data.sequence_pattern, and data.sample separates them"

    def read(self, inputs: RuleInputs, class_name: str | None) -> PooledMetric:
        return inputs.get_longest_missed_run(str(class_name))

    def explain_unreachable_threshold(self, metric: PooledMetric, threshold: float) -> str:
        return (
            f"the longest track has {metric.worst_possible:g} consecutive frame(s), and a breach takes more than "
            f"{threshold:g}. Use longer clips, without data.sample"
        )

    def list_decisive_attacks(self, worst_case: WorstCase, class_name: str | None) -> list[str]:
        tracks = worst_case.objects[str(class_name)].tracks
        return list(tracks.robust.attacks) if tracks else []


class MaxFalsePositives(RuleKind):
    """The maximum mean number of false-positive objects in an image: the clean ones and those that an attack adds."""

    class_key, figure = "max_false_positives_per_image", "false positives per image"
    attack = "fabricate"
    is_fraction, needs_class_pixels = False, False

    def read(self, inputs: RuleInputs, class_name: str | None) -> PooledMetric:
        return inputs.get_false_positive_rate(str(class_name))

    def list_decisive_attacks(self, worst_case: WorstCase, class_name: str | None) -> list[str]:
        return list(worst_case.objects[str(class_name)].false_positive_attacks)


def list_rule_kinds(parent: Any = RuleKind) -> list[RuleKind]:
    """Return an instance of each direct or indirect subclass of `parent`."""
    return [kind for child in parent.__subclasses__() for kind in (child(), *list_rule_kinds(child))]


_POOLED_KINDS = {kind.key: kind for kind in list_rule_kinds() if kind.key}
_CLASS_KINDS = {kind.class_key: kind for kind in list_rule_kinds() if kind.class_key}
RULE_ATTACK_NAMES = frozenset(kind.attack for kind in list_rule_kinds() if kind.attack)  # they need a class to target


class Rule(NamedTuple):
    """One threshold that a policy declares."""

    kind: RuleKind
    key: str
    threshold: float
    class_name: str | None = None  # as the policy spells it
    slice: str | None = None

    def compute_margin(self, value: float) -> float:
        """Return by how much `value` satisfies the rule, which is negative for a breach."""
        return value - self.threshold if self.kind.floor else self.threshold - value

    def is_satisfied_by(self, value: float) -> bool:
        return self.compute_margin(value) >= 0


class ThresholdSection(Section):
    """A mapping of thresholds. A null value is an error, because it would disable its rule silently."""

    @model_validator(mode="before")
    @classmethod
    def _reject_null_values(cls, values: Any) -> Any:
        for key, value in values.items() if isinstance(values, dict) else ():
            if value is None:
                raise create_key_error(key, "this threshold has no value. Give it one or remove the line.")
        return values

    def iterate_rules(self, kinds: Mapping[str, RuleKind]) -> Iterator[Rule]:
        return (Rule(kinds[key], key, value) for key, value in self if isinstance(value, float))


def _create_threshold_section(name: str, kinds: Mapping[str, RuleKind]) -> type[ThresholdSection]:
    fields: dict[str, Any] = {
        key: ((UnitFraction if kind.is_fraction else NonNegativeFloat) | None, Field(None, description=kind.__doc__))
        for key, kind in kinds.items()
    }
    return create_model(name, __base__=ThresholdSection, __module__=__name__, **fields)


if TYPE_CHECKING:
    ClassThresholds = ThresholdSection
    PooledThresholds = ThresholdSection
else:
    ClassThresholds = _create_threshold_section("ClassThresholds", _CLASS_KINDS)
    PooledThresholds = _create_threshold_section("PooledThresholds", _POOLED_KINDS)


class SliceThresholds(PooledThresholds):
    classes: dict[Name, ClassThresholds] = Field(default_factory=dict)

    def list_rules(self) -> list[Rule]:
        class_rules = [
            rule._replace(class_name=class_name)
            for class_name, section in self.classes.items()
            for rule in section.iterate_rules(_CLASS_KINDS)
        ]
        return [*self.iterate_rules(_POOLED_KINDS), *class_rules]


class Thresholds(SliceThresholds):
    slices: dict[Name, SliceThresholds] = Field(default_factory=dict)
    """Thresholds that apply to the images of one entry of `data.slices`."""

    def list_rules(self) -> list[Rule]:
        slice_rules = [
            rule._replace(slice=slice_name)
            for slice_name, section in self.slices.items()
            for rule in section.list_rules()
        ]
        return [*super().list_rules(), *slice_rules]
