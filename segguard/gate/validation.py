"""Validation of an evaluation, from the clean predictions and from the attacks' results.

A condition under which a vulnerable model could pass is an error. Any other is a warning.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from segguard.attacks.plan import PlannedAttack
from segguard.attacks.settings import TRANSFER_KEY
from segguard.config.base import find_class_index
from segguard.data import SegmentationDataset
from segguard.data.sampling import MIN_TRAIN_IMAGES
from segguard.errors import InputError, MissingThresholdError, RunError, ZeroBudgetError
from segguard.gate.aggregation import compute_zero_budget_fractions
from segguard.gate.counts import RoundCounts, RunCounts
from segguard.metrics.iou import compute_chance_miou, compute_miou
from segguard.policy import Policy, Scenario
from segguard.policy.rules import Rule
from segguard.results.report import SKIPPED_CODES, ScenarioResult

MIN_GAIN_OVER_CHANCE = 0.02  # as a fraction of the distance from the chance mIoU to 1
MIOU_TOLERANCE = 0.01  # a smaller mIoU difference between two attacks is search variance
SIGNIFICANT_MIOU_DIFFERENCE = 0.03  # search variance does not explain a larger one
SUGGESTED_MIN_CLEAN_FRACTION = 0.95  # of the clean mIoU


def find_unannotated_rules(
    policy: Policy, classes: tuple[str, ...], annotated_areas: Mapping[str | None, np.ndarray]
) -> Iterator[InputError]:
    """`annotated_areas` has each class's pixel count by slice name, and under None for the whole sample."""
    for name, scenario in policy.scenarios.items():
        for rule in scenario.rules:
            areas = annotated_areas.get(rule.slice, annotated_areas[None])
            if (
                rule.class_name
                and rule.kind.needs_class_pixels
                and not areas[find_class_index(rule.class_name, classes)]
            ):
                scope = f"the slice '{rule.slice}'" if rule.slice else "the sample"
                yield InputError(
                    f"Scenario '{name}': {rule.key} on '{rule.class_name}' cannot be tested, because no image in "
                    f"{scope} has a pixel of that class. Add such images, raise data.sample, or remove the rule."
                )


def find_invalid_clean_metrics(
    run: RunCounts, slices: Mapping[str, Sequence[int]], model_source: str
) -> Iterator[InputError]:
    """Yield an error for a clean mIoU at chance level, and for each slice whose mIoU is undefined."""
    clean_miou = float(compute_miou(run.clean.sum(axis=0)))
    chance_miou = compute_chance_miou(run.read_clean_confusion(), len(run.classes))
    if not clean_miou - chance_miou > MIN_GAIN_OVER_CHANCE * (1 - chance_miou):  # also true for NaN
        yield InputError(
            f"{model_source}: the clean mIoU is {clean_miou:.3f}, no better than chance ({chance_miou:.3f}), so the "
            "model is misconfigured. Likely causes: model.mean, model.std, model.channels or model.outputs; a class "
            "order that differs from the masks' (data.label_map, data.reduce_zero_label); untrained weights; "
            "a different data set."
        )
    for name, image_indices in slices.items():
        if not run.clean[image_indices].any():
            yield InputError(
                f"Every pixel of the slice '{name}' is ignored, so its mIoU is undefined. Correct data.slices."
            )


def find_untestable_scenarios(
    policy: Policy, run: RunCounts, slices: Mapping[str, Sequence[int]]
) -> Iterator[InputError]:
    """Yield an error for each rule whose class is not annotated, and for each budget that rounds down to zero."""
    clean_results = run.rounds[0].results
    subsets: dict[str | None, Sequence[int]] = {None: range(len(clean_results))}
    subsets.update(slices.items())
    areas = np.array([result.annotated for result in clean_results])
    annotated_areas = {slice_name: areas[image_indices].sum(axis=0) for slice_name, image_indices in subsets.items()}
    yield from find_unannotated_rules(policy, run.classes, annotated_areas)
    for name, scenario in policy.scenarios.items():
        threat, rules = scenario.budget, [rule for rule in scenario.rules if rule.kind.attacked]
        if threat.is_zero:
            continue
        for slice_name in dict.fromkeys([None, *(rule.slice for rule in rules)]):
            if not any(clean_results[index].room[name] for index in subsets[slice_name]):
                scope = f"every image of the slice '{slice_name}'" if slice_name else "every image"
                yield ZeroBudgetError(
                    f"Scenario '{name}': the budget ({threat.describe()}) rounds down to no pixel in {scope}, so "
                    "nothing would be attacked. Raise the budget."
                )
        for rule in (rule for rule in rules if rule.class_name and rule.kind.needs_class_pixels):
            class_index, image_indices = find_class_index(str(rule.class_name), run.classes), subsets[rule.slice]
            if compute_zero_budget_fractions(run, threat, image_indices)[run.classes[class_index]] == 1:
                largest_area = run.get_cap_areas(threat)[image_indices, class_index].max()
                yield InputError(
                    f"Scenario '{name}': {rule.key} on '{rule.class_name}' cannot be tested, because the class's cap "
                    f"on its largest region ({largest_area} pixels) rounds down to no "
                    "pixel. Raise class_sparsity or remove the rule."
                )


def find_unsplit_rules(policy: Policy, run: RunCounts, slices: Mapping[str, Sequence[int]]) -> Iterator[InputError]:
    """A universal scenario's rule needs its class among the scored images and, to be attacked, the training images."""
    areas = np.array([result.annotated for result in run.rounds[0].results])
    for name, scenario in policy.scenarios.items():
        for rule in scenario.rules if scenario.budget.universal else ():
            columns = [find_class_index(rule.class_name, run.classes)] if rule.class_name else slice(None)
            members = slices[rule.slice] if rule.slice else None
            parts = {"scored": run.restrict_to_budget(scenario.budget).list_scored_images(members)}
            if rule.kind.attacked:
                parts["training"] = list(run.train_images)
            for part, image_indices in parts.items():
                if not areas[image_indices][:, columns].any():
                    pixel = f"a pixel of '{rule.class_name}'" if rule.class_name else "an annotated pixel"
                    yield InputError(
                        f"Scenario '{name}': {rule.key} cannot be tested with a universal perturbation, because no "
                        f"{part} image has {pixel}. Add such images or sequences, or remove the rule."
                    )


def validate_universal_split(name: str, scenario: Scenario, dataset: SegmentationDataset) -> None:
    """Raise unless one perturbation can be fitted on some images and scored on the others."""
    prefix, first, train_images = f"Scenario '{name}' is universal, but", dataset.samples[0], dataset.train_images
    if other := next((info for info in dataset.samples if info.size != first.size), None):
        first_size, other_size = (f"{info.name} is {info.size[1]}×{info.size[0]}" for info in (first, other))
        raise InputError(
            f"{prefix} the images differ in size: {first_size}, and {other_size}. Use one camera's images."
        )
    if len(train_images) < MIN_TRAIN_IMAGES:
        sequence_count = len(set(filter(None, dataset.sequences)))
        sample = f"{len(dataset)} image(s)" + (f" in {sequence_count} sequence(s)" if sequence_count else "")
        raise InputError(
            f"{prefix} its {sample} are too few to split: it needs {MIN_TRAIN_IMAGES} training images, and others to "
            "score that share no sequence with them. Add images or sequences, or raise data.sample."
        )
    for slice_name in filter(None, (rule.slice for rule in scenario.rules)):
        if train_images.keys() >= set(dataset.slices[slice_name]):
            raise InputError(
                f"{prefix} every image of the slice '{slice_name}' is a training image, so its rules cannot be tested. "
                "Add images or sequences to the slice, or remove its rules."
            )


def find_idle_attack(planned: PlannedAttack, round_: RoundCounts) -> RunError | None:
    """Return an error if a search ended without any perturbed image, because its metrics are then the clean ones."""
    if planned.budget.is_zero or not planned.attack.is_search or not round_.entry.last:
        return None
    if any(candidate.sparsity for result in round_.results for candidate in result.candidates):
        return None
    if planned.attack.targets_objects:  # it submits only successful candidates, and there may be none
        return None
    if all(result.queries == 1 for result in round_.results):
        return RunError(f"{planned} made no query and changed no pixel in any image, so its result is invalid.")
    return RunError(f"{planned} changed no pixel in any image, so its result is invalid. Does it set task.best?")


def find_untested_rules(scenarios: Mapping[str, ScenarioResult]) -> Iterator[InputError]:
    for name, result in scenarios.items():
        for rule in result.rules:
            if rule.untested_code not in (None, *SKIPPED_CODES):
                problem = "cannot fail" if rule.cannot_fail else "cannot be tested"
                yield InputError(
                    f"Scenario '{name}': {rule.rule} {problem}, because {rule.untested}. Fix the model, change the "
                    "threshold, or remove the rule."
                )


def find_unsearched_rules(
    name: str, rules: Sequence[Rule], result: ScenarioResult, planned: Sequence[PlannedAttack]
) -> Iterator[InputError]:
    """A search for missed objects or for false positives tests only the rules that require it."""
    attacks = [attack for attack in planned if attack.settings.key != TRANSFER_KEY]
    if result.zero_budget or not attacks or not all(map(_has_object_objective, attacks)):
        return
    attack_names = dict.fromkeys(attack.settings.name for attack in attacks)
    has_object_search = any(attack.attack.targets_objects for attack in attacks)
    for rule, rule_result in zip(rules, result.rules, strict=True):
        is_searched = rule.kind.attack in attack_names or (rule.kind.counts_objects and has_object_search)
        if rule.kind.attacked and not is_searched and rule_result.passed is not False and not rule_result.untested:
            yield InputError(
                f"Scenario '{name}': {rule_result.rule} cannot be tested, because its metric is not the objective of "
                f"{' or '.join(attack_names)}. Add `auto` to the scenario's attacks."
            )


def _has_object_objective(planned: PlannedAttack) -> bool:
    """Return whether the attack optimizes a count of objects instead of an IoU."""
    return planned.attack.targets_objects or planned.attack.targets_false_positives


def find_missing_minimum(policy: Policy, clean_miou: float, has_baseline: bool) -> Iterator[InputError]:
    """A model with a low clean mIoU has the smallest drop, so a pass needs a minimum or a tested regression rule."""
    rules = [rule for scenario in policy.scenarios.values() for rule in scenario.rules]
    if not rules or any(rule.kind.floor or (rule.kind.compares and has_baseline) for rule in rules):
        return
    if policy.data.ground_truth == "prediction":
        suggestion = "min_robust_miou: 0.5"
    else:
        minimum = math.floor(100 * SUGGESTED_MIN_CLEAN_FRACTION * clean_miou) / 100
        suggestion = f"min_clean_miou: {minimum:g}  # the clean mIoU here is {clean_miou:.3f}; compare it with your own"
    yield MissingThresholdError(
        "The policy has neither a minimum threshold nor a baseline, so a model with a low clean mIoU would pass. "
        f"Add this under scenarios.{next(iter(policy.scenarios))}.thresholds: {suggestion}"
    )


def create_invalid_gradient_error(scenario: str, cause: str) -> RunError:
    return RunError(
        f"Scenario '{scenario}' expects an attacker with gradients, but the model has no valid gradient: {cause}. "
        "Only decision-based attacks ran, which are much weaker. Either set `access: labels` in the scenario, or "
        "check a differentiable surrogate with this policy and pass that run as --transfer-from."
    )


def find_failed_searches(
    name: str, result: ScenarioResult, planned: Sequence[PlannedAttack], clean_miou: float
) -> Iterator[RunError]:
    """Yield an error if every search of the scenario is much weaker than random noise."""
    keys = [attack.settings.key for attack in planned if attack.attack.is_search and not _has_object_objective(attack)]
    if not keys or not all(key in result.attacks for key in keys):
        return
    search_miou = min(result.attacks[key].robust_miou for key in keys)
    noise_miou = min((attack.robust_miou for attack in result.attacks.values() if attack.name == "noise"), default=1.0)
    is_noise_strongest = result.worst_case.robust_miou > noise_miou - MIOU_TOLERANCE
    if is_noise_strongest and _is_much_weaker(search_miou, noise_miou, clean_miou):
        yield RunError(
            f"Scenario '{name}': no search caused half the mIoU drop of random noise (robust mIoU {search_miou:.3f} "
            f"against {noise_miou:.3f}), so none is effective on this model. Raise queries, or add `auto` to attacks."
        )


def find_refuted_surrogate(name: str, result: ScenarioResult, clean_miou: float) -> Iterator[RunError]:
    """Yield an error if the decision-based attacks found a vulnerability that the surrogate does not have.

    A search with an object objective counts too, since any verified drop is evidence against the surrogate.
    """
    transfer = result.attacks.get(TRANSFER_KEY)
    search_miou = min((attack.robust_miou for attack in result.attacks.values() if attack.searches), default=1.0)
    if transfer and _is_much_weaker(transfer.robust_miou, search_miou, clean_miou):
        yield RunError(
            f"Scenario '{name}': the surrogate's perturbations cause less than half the mIoU drop of the "
            f"decision-based search (robust mIoU {transfer.robust_miou:.3f} against {search_miou:.3f}), so they "
            "miss a vulnerability of the model. Raise queries, use a closer surrogate, or use none and set "
            "`access: labels`."
        )


def _is_much_weaker(robust_miou: float, reference_miou: float, clean_miou: float) -> bool:
    """Return whether an attack causes less than half of the reference's drop, by more than search variance."""
    is_significant = robust_miou > reference_miou + SIGNIFICANT_MIOU_DIFFERENCE
    return is_significant and clean_miou - robust_miou < (clean_miou - reference_miou) / 2


def list_unprotected_classes(
    policy: Policy, classes: Sequence[str], scenarios: Mapping[str, ScenarioResult]
) -> list[str]:
    """Return the critical classes that an attack could remove without breaching a rule on that class."""
    protected = {rule.class_name for result in scenarios.values() for rule in result.rules if rule.protects_class}
    return [classes[index] for index in policy.get_critical_indices(classes) if classes[index] not in protected]


def describe_occludable_classes(name: str, policy: Policy, classes: Sequence[str]) -> Iterator[str]:
    """Warn of each class with a rule that a patch can breach by occlusion alone."""
    scenario, critical_classes = policy.scenarios[name], policy.get_critical_indices(classes)
    if scenario.budget.protects_critical_classes:
        for index in dict.fromkeys(find_class_index(class_name, classes) for class_name in scenario.attacked_classes):
            if index not in critical_classes:
                yield f"{name}: the patch may cover '{classes[index]}'. Add it to critical_classes to prevent that."


def describe_attack_anomalies(
    name: str, result: ScenarioResult, planned: Sequence[PlannedAttack], rounds: Sequence[RoundCounts]
) -> Iterator[str]:
    """Warn of anomalies on which the worst case does not depend."""
    if result.zero_budget:
        yield f"{name}: the budget is zero pixels, so the robust metrics equal the clean ones."
        return
    if result.threat == "sparse":
        yield from (f"{name}: {warning}" for warning in _describe_weak_attacks(result, planned))
    for key in result.attacks:
        image_results = [entry for round_ in rounds if round_.entry.attack == key for entry in round_.results]
        if zero_count := sum(entry.zero_gradients for entry in image_results):
            yield f"{name}: {key} received {zero_count} gradients that were all zero."
        if discarded_count := sum(entry.discarded_queries for entry in image_results):
            yield f"{name}: {key} was repeated at a higher precision, which discarded {discarded_count} queries."


def _describe_weak_attacks(result: ScenarioResult, planned: Sequence[PlannedAttack]) -> Iterator[str]:
    keys = [attack.settings.key for attack in planned if not _has_object_objective(attack)]
    completed = {key: attack for key, attack in result.attacks.items() if attack.finished and key in keys}
    for key, attack in completed.items():
        max_miou = attack.robust_miou - MIOU_TOLERANCE
        stronger = {other_key: other for other_key, other in completed.items() if other.robust_miou < max_miou}
        if attack.searches and any(other.name == "noise" for other in stronger.values()):
            yield f"{key} is weaker than noise, which does not search at all."
        decision_based = [name for name, other in stronger.items() if other.access == "labels" and other.searches]
        if attack.access == "gradients" and decision_based:
            yield (
                f"the decision-based {decision_based[0]} is stronger than the white-box {key}. The model's gradients "
                "may be masked."
            )
