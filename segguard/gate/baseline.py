"""Comparing a check with its baseline.

The comparison is paired if the baseline's model is available: both models are then scored on the same perturbations,
so that the randomness of the attacks cancels. Otherwise it is one-sided, and each side has only its own attacks.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from segguard.attacks.plan import PlannedAttack
from segguard.attacks.registry import find_attack
from segguard.attacks.settings import TRANSFER_KEY
from segguard.config.base import find_class_index
from segguard.data import SegmentationDataset
from segguard.errors import InputError
from segguard.gate.aggregation import compute_worst_case
from segguard.gate.counts import RunCounts, ScenarioCounts
from segguard.models.base import Model
from segguard.policy import Policy, Scenario, dump_policy
from segguard.policy.schema import ObjectSettings
from segguard.results.report import BaselineEntry, ComparedCounts, ImageEntry, ObjectMetrics, ScenarioResult, WorstCase
from segguard.results.transfer import TransferSource
from segguard.threats import parse_budget

MAX_REMOVED_IMAGE_FRACTION = 0.25  # of the baseline's images, because removing images can hide a regression
MAX_NAMED_IMAGES = 5
_HINT = "Check the baseline model with this policy and this release of segguard, passing --first-baseline."


@dataclass(frozen=True)
class Baseline:
    """A complete run, with its model if that is available."""

    run: TransferSource
    classes: tuple[str, ...]  # of the baseline's own model
    model: Model | None = None  # with the class indices of the checked model
    unpaired_reason: str | None = None  # why there is no `model`


def create_incomparable_error(name: str, reason: str) -> InputError:
    return InputError(f"{name}: the baseline is not comparable: {reason}. {_HINT}")


def require_baseline_classes(name: str, baseline_classes: Sequence[str], classes: Sequence[str]) -> None:
    """Reject the baseline `name` unless all its classes are among the checked model's `classes`."""
    if missing := [class_name for class_name in baseline_classes if class_name not in classes]:
        raise create_incomparable_error(name, f"its classes differ: this model lacks '{missing[0]}'")


def match_images(run: TransferSource, dataset: SegmentationDataset, allows_new_labels: bool) -> dict[int, int]:
    """Map the index of each sample that `run` has too to its index there.

    An added class changes the annotations, so `allows_new_labels` accepts an image whose hash differs.
    """
    stored_images = run.report.images
    stored_indices = {image.name: index for index, image in enumerate(stored_images)}
    matches = {}
    for index, info in enumerate(dataset.samples):
        if (stored_index := stored_indices.get(info.name)) is None:
            continue
        stored = stored_images[stored_index]
        if stored.key != info.key and not (allows_new_labels and (stored.height, stored.width) == info.size):
            raise create_incomparable_error(run.name, f"its images or annotations differ, starting with {info.name}")
        matches[index] = stored_index
    displaced_count = min(1, len(dataset.samples) - len(matches))  # an added image can displace one from data.sample
    max_removed_count = max(MAX_REMOVED_IMAGE_FRACTION * len(stored_images), displaced_count)
    if not matches or len(stored_images) - len(matches) > max_removed_count:
        reason = f"its images or annotations differ: this run has {len(matches)} of its {len(stored_images)} images"
        raise create_incomparable_error(run.name, reason)
    return matches


def summarize_counts(counts: ScenarioCounts, classes: Sequence[str], settings: ObjectSettings) -> ComparedCounts:
    """Return the worst case of `counts`, restricted to `classes`."""
    columns = [counts.classes.index(name) for name in classes]
    rows = range(len(counts.image_indices))
    return _select_counts(compute_worst_case(counts, settings), counts.clean, rows, columns, counts.image_indices)


class BaselineComparison:
    """Constructing it rejects a baseline whose data, budgets or attacks make the comparison meaningless."""

    def __init__(
        self,
        baseline: Baseline,
        policy: Policy,
        attacks: Sequence[PlannedAttack],
        dataset: SegmentationDataset,
        classes: tuple[str, ...],
    ) -> None:
        self._baseline, self._report = baseline, baseline.run.report
        self._policy, self._attacks, self._dataset, self._classes = policy, attacks, dataset, classes
        self._is_paired = baseline.model is not None
        require_baseline_classes(baseline.run.name, baseline.classes, classes)
        self._stored_indices = match_images(baseline.run, dataset, self._is_paired and baseline.classes != classes)
        for reason in self._find_differences():
            raise self._create_error(reason)
        self.entry = self._build_entry()

    @property
    def awaits_paired_counts(self) -> bool:
        return bool(self._list_compared_subsets()) and not self.entry.counts

    def read_paired_counts(self, run: RunCounts) -> None:
        """Complete `entry` with the baseline model's scores on the checked model's candidates."""
        summaries: dict[str, dict[str, ComparedCounts]] = {}
        for scenario, slice_name in self._list_compared_subsets():
            scored = run.restrict_to_budget(self._policy.scenarios[scenario].budget)
            images = self._get_compared_images(scenario, slice_name)
            counts = scored.select_counts(run.get_scenario_rounds(scenario), images)
            summary = summarize_counts(counts, self.entry.classes, self._policy.objects)
            summaries.setdefault(scenario, {})[slice_name or ""] = summary
        self.entry.counts = summaries

    def find_object_mismatches(self, run: RunCounts) -> Iterator[InputError]:
        """Compare the annotated objects themselves, since an image's hash does not cover its instance mask."""
        if self._policy.data.ground_truth == "prediction" or not self._has_same_object_settings():
            return
        for name, scenario in self._policy.scenarios.items():
            if not scenario.regresses or not any(rule.kind.counts_objects for rule in scenario.rules):
                continue
            for class_name, stored in self._report.scenarios[name].worst_case.objects.items():
                class_index = run.classes.index(class_name)
                if class_index not in run.reported_classes:
                    continue
                for image in self._find_images_with_other_objects(name, stored, run, class_index):
                    yield self._create_error(
                        f"its '{class_name}' objects in {image.name} differ, so the instance masks were changed, "
                        "added or removed. Restore data.instances, or make the baseline again"
                    )

    def record_looser_rules(self, scenarios: Mapping[str, ScenarioResult]) -> None:
        """List the baseline's rules that this policy relaxes or lacks in `entry`."""
        if not scenarios:  # the run ended before the clean round
            return
        thresholds = {(name, rule.rule): rule.threshold for name, result in scenarios.items() for rule in result.rules}
        for name, stored in self._report.rules:
            threshold = thresholds.get((name, stored.rule))
            if threshold is None:
                self.entry.looser_rules.append(f"{name}: {stored.rule} removed")
            elif threshold < stored.threshold if stored.floor else threshold > stored.threshold:
                self.entry.looser_rules.append(f"{name}: {stored.rule} from {stored.threshold:g} to {threshold:g}")
        stored_level, level = self._report.run.policy.get("confidence_level"), self._policy.confidence_level
        if stored_level and stored_level > (level or 0):
            change = f"from {stored_level:g} to {level:g}" if level else "removed"
            self.entry.looser_rules.append(f"confidence_level {change}")

    def collect_warnings(self) -> Iterator[str]:
        entry = self.entry
        if entry.looser_rules:
            yield f"The policy is looser than the baseline's: {'; '.join(entry.looser_rules)}."
        if not any(scenario.regresses for scenario in self._policy.scenarios.values()):
            yield "The policy has no max_regression rule, so no metric is compared with the baseline's."
            return
        if entry.unpaired_reason:
            yield (
                f"The comparison with the baseline is one-sided, because {entry.unpaired_reason}. Each model is scored "
                "only on its own attacks, so a regression includes their randomness. Pass the model as --baseline, "
                "or the whole output directory with the model's file in it."
            )
        for names, owner in ((entry.added_images, "this run"), (entry.removed_images, "the baseline")):
            if names:
                listed = ", ".join(names[:MAX_NAMED_IMAGES]) + (", ..." if len(names) > MAX_NAMED_IMAGES else "")
                yield f"Regression rules leave out {len(names)} image(s) that only {owner} has: {listed}."
        for name in self._classes:
            if name not in entry.classes:
                yield f"Regression rules leave out the class '{name}', which the baseline does not have."
            elif name in self._list_unsearched_classes():
                effect = "may be overstated" if self._is_paired else "is left out"
                yield f"The baseline's attacks did not target the class '{name}', so its own regression {effect}."
        yield from self._describe_other_class_caps()
        yield from self._describe_weaker_attacks()

    def _build_entry(self) -> BaselineEntry:
        entry = BaselineEntry.model_validate(self._report.run, from_attributes=True)
        entry.paired = self._is_paired
        entry.classes = [name for name in self._classes if name in self._baseline.classes]
        entry.unpaired_reason = self._baseline.unpaired_reason if self._list_compared_subsets() else None
        samples, matches = self._dataset.samples, self._stored_indices
        entry.added_images = [info.name for index, info in enumerate(samples) if index not in matches]
        retained = set(matches.values())
        entry.removed_images = [image.name for index, image in enumerate(self._report.images) if index not in retained]
        entry.excluded_classes = [name for name in self._classes if name not in entry.classes]
        if not self._is_paired:
            entry.excluded_classes += [name for name in self._list_unsearched_classes() if name in entry.classes]
            for scenario, slice_name in self._list_compared_subsets():
                counts = self._read_stored_counts(scenario, slice_name, entry.classes)
                entry.counts.setdefault(scenario, {})[slice_name or ""] = counts
        return entry

    def _read_stored_counts(self, scenario: str, slice_name: str | None, classes: Sequence[str]) -> ComparedCounts:
        """Transferred perturbations are excluded, so that it does not matter which run had them."""
        result = self._report.scenarios[scenario]
        worst_cases = result.without_transfer or result
        worst_case, members = worst_cases.worst_case, result.image_indices
        if slice_name:
            worst_case, members = worst_cases.slices[slice_name], worst_cases.slices[slice_name].members
        images = self._get_compared_images(scenario, slice_name)
        rows = [members.index(self._stored_indices[index]) for index in images]
        columns = [self._baseline.classes.index(name) for name in classes]
        return _select_counts(worst_case, np.array(self._report.clean_counts)[members], rows, columns, images)

    def _list_compared_subsets(self) -> list[tuple[str, str | None]]:
        """Return each scenario and slice that has a regression rule. A slice of None stands for all images."""
        scenarios = self._policy.scenarios.items()
        subsets = ((name, rule.slice) for name, scenario in scenarios for rule in scenario.rules if rule.kind.compares)
        return list(dict.fromkeys(subsets))

    def _get_compared_images(self, scenario: str, slice_name: str | None) -> list[int]:
        """Return the images that both runs score."""
        indices = self._dataset.slices[slice_name] if slice_name else range(len(self._dataset.samples))
        stored = self._report.scenarios.get(scenario)
        scored_indices = set(stored.image_indices if stored else ())
        train_images = self._dataset.train_images if self._policy.scenarios[scenario].budget.universal else {}
        return [
            index
            for index in indices
            if self._stored_indices.get(index) in scored_indices and index not in train_images
        ]

    def _list_unsearched_classes(self) -> list[str]:
        names = (self._classes[index] for index in self._policy.get_reported_classes(self._classes))
        return [name for name in names if name not in self._report.critical_classes]

    def _find_differences(self) -> Iterator[str]:
        stored_scenarios = self._report.run.policy.get("scenarios", {})
        for name, current in self._policy.scenarios.items():
            if name not in stored_scenarios:
                if current.regresses:
                    yield f"it has no scenario '{name}'"
                continue
            stored = Scenario.model_validate(stored_scenarios[name])
            # A run from before `class_area_source` existed must still serve as a baseline.
            budgets = [scenario.budget.model_dump(exclude={"class_area_source"}) for scenario in (current, stored)]
            if budgets[0] != budgets[1]:
                yield f"its budget for '{name}' differs"
            if not current.regresses:
                continue
            removed, added = set(stored.suite) - set(current.suite), set(current.suite) - set(stored.suite)
            if removed or added.difference(current.rule_attacks):
                yield f"its attacks for '{name}' differ"
            yield from self._find_stronger_attacks(name)
            yield from self._find_scoring_differences(name)
            if current.budget.universal:
                stored_count = len(self._report.scenarios[name].image_indices)
                removed_count = stored_count - len(self._get_compared_images(name, None))
                if removed_count > MAX_REMOVED_IMAGE_FRACTION * stored_count:
                    yield f"this run does not score {removed_count} of the {stored_count} images that '{name}' scored"
        for name, slice_name in self._list_compared_subsets():
            if not self._get_compared_images(name, slice_name):
                yield f"it has no image of the slice '{slice_name}'"

    def _find_stronger_attacks(self, scenario: str) -> Iterator[str]:
        for current in (attack for attack in self._attacks if attack.scenario == scenario):
            key = current.settings.key
            if (stored := self._report.scenarios[scenario].attacks.get(key)) is None:
                continue
            if stored.access == "gradients" and current.attack.access == "labels":
                # A paired baseline can be the surrogate of a model without gradients.
                if not self._is_paired or self._policy.scenarios[scenario].access == "labels":
                    yield f"its '{key}' had access 'gradients', and this run has only 'labels'"
                continue
            # Each access has its own sequence of versions.
            is_decision_based = stored.access == "labels"
            attack = (
                find_attack(stored.name, current.budget.kind, "labels", current.budget.universal)
                if is_decision_based
                else None
            )
            if stored.version > (version := (attack or current.attack).version):
                yield f"it was made with version {stored.version} of '{key}', and this is version {version}"

    def _find_scoring_differences(self, name: str) -> Iterator[str]:
        """A paired baseline is scored again, which covers a new slice and newly protected classes."""
        scenario, stored, classes = self._policy.scenarios[name], self._report.scenarios[name], self._classes
        stored_critical = {
            find_class_index(entry, classes) for entry in self._report.run.policy.get("critical_classes", ())
        }
        has_other_classes = stored_critical != set(self._policy.get_critical_indices(classes))
        if scenario.budget.protects_critical_classes and has_other_classes and not self._is_paired:
            yield f"its critical_classes differ, so the budget of '{name}' protected other pixels"
        for rule in (rule for rule in scenario.rules if rule.kind.compares):
            if rule.slice and (rule.slice in stored.slices or not self._is_paired):
                members = {self._stored_indices[index] for index in self._get_compared_images(name, rule.slice)}
                stored_members = stored.slices[rule.slice].members if rule.slice in stored.slices else ()
                if members != {
                    self._stored_indices[index] for index in self._get_compared_images(name, None)
                }.intersection(stored_members):
                    yield f"its slice '{rule.slice}' is missing or has other images"
            if rule.kind.counts_objects and not self._has_same_object_settings():
                yield "it counts objects differently, or not at all"

    def _describe_other_class_caps(self) -> Iterator[str]:
        for name, scenario in self._policy.scenarios.items():
            if scenario.regresses:
                stored_budget = parse_budget(self._report.scenarios[name].budget)
                if stored_budget.has_ground_truth_caps != scenario.budget.has_ground_truth_caps:
                    yield f"{name}: the baseline had another class_area_source, so its class caps differed. {_HINT}"

    def _describe_weaker_attacks(self) -> Iterator[str]:
        """An attack that was weaker in the baseline, or absent, can only overstate a regression."""
        for current in self._attacks:
            key, attack = current.settings.key, current.attack
            if key == TRANSFER_KEY or not self._policy.scenarios[current.scenario].regresses:
                continue
            stored = self._report.scenarios[current.scenario].attacks.get(key)
            if stored is None:
                difference = f"did not run '{key}'"
            elif stored.access == "labels" and attack.access == "gradients":
                difference = f"ran '{key}' with access '{stored.access}', not '{attack.access}'"
            elif stored.access == attack.access and stored.version < attack.version:
                difference = f"ran version {stored.version} of '{key}', not version {attack.version}"
            else:
                continue
            yield (
                f"{current.scenario}: the baseline {difference}, so a regression may be overstated. Make the "
                f"baseline again. {_HINT}"
            )

    def _find_images_with_other_objects(
        self, scenario: str, stored: ObjectMetrics, run: RunCounts, class_index: int
    ) -> Iterator[ImageEntry]:
        """A report has each image's object count, and the box and area of each detected object."""
        counts = dict(zip(self._report.scenarios[scenario].image_indices, stored.counts, strict=True))
        for index in self._get_compared_images(scenario, None):
            stored_index = self._stored_indices[index]
            image = self._report.images[stored_index]
            if image.key != run.image_keys[index]:  # relabeled for an added class
                continue
            objects = run.rounds[0].results[index].objects
            shapes = [(entry.box, entry.area) for entry in objects if entry.class_index == class_index]
            stored_shapes = {(entry.box, entry.area) for entry in stored.each if entry.image == stored_index}
            if len(shapes) != counts[stored_index][0] or not stored_shapes.issubset(shapes):
                yield image

    def _has_same_object_settings(self) -> bool:
        return self._report.run.policy.get("objects") == dump_policy(self._policy)["objects"]

    def _create_error(self, reason: str) -> InputError:
        return create_incomparable_error(self._baseline.run.name, reason)


def _select_counts(
    worst_case: WorstCase, clean_counts: np.ndarray, rows: Sequence[int], columns: Sequence[int], images: Sequence[int]
) -> ComparedCounts:
    """Take the image `rows` and the class `columns`. `images` are the rows' indices in the checked run."""
    cells = np.ix_(rows, columns)
    return ComparedCounts(
        images=list(images),
        clean_counts=clean_counts[cells].tolist(),
        pooled_counts=np.array(worst_case.pooled_counts)[cells].tolist(),
        class_counts=np.array(worst_case.class_counts)[cells].tolist(),
        object_counts={name: [metrics.counts[row] for row in rows] for name, metrics in worst_case.objects.items()},
    )
