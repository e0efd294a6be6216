"""The scope of a verdict: what a check tested, and what it did not."""

from collections.abc import Iterator

from segguard.reporting import formatting
from segguard.reporting.formatting import format_count, format_list
from segguard.results.report import Report, ScenarioResult

THREAT_MODELS = {
    "sparse": "L0 perturbations",
    "linf": "L∞ perturbations",
    "patch": "patches",
    "corruption": "corruptions",
}
ATTACK_DESCRIPTIONS = {
    "auto": "The strongest search for the threat model: white-box if gradients are allowed, else decision-based.",
    "weave": "A decision-based search that evolves pixel patterns, and refines them with local moves.",
    "hide": "Attacks each detected object, to make the model miss it with as few changed pixels as possible.",
    "fabricate": "Makes the model predict objects of a critical class where there are none.",
    "cloak": "A white-box L∞ attack that relabels one class as its surroundings, and preserves the other predictions.",
    "segpar": "SegPAR, a decision-based attack whose reinforcement-learning agent adds pixels to each class.",
    "rfpar": "RFPAR, a decision-based attack whose reinforcement-learning agent adds pixels anywhere in the image.",
    "pixle": "Pixle, a decision-based attack that copies the image's own pixels to other positions.",
    "sparse_rs": "Sparse-RS, a decision-based random search over pixel positions and colors.",
    "sparse_evo": "SparseEvo, a decision-based attack that reverts dense noise by an evolutionary search.",
    "pointwise": "Pointwise, a decision-based attack that reverts dense noise in groups of pixels.",
    "pgd0": "PGD0, white-box gradient ascent that is projected onto the pixel budget.",
    "spgd": "Sparse-PGD, white-box gradient ascent on the colors and on a mask of changed pixels.",
    "noise": "A random perturbation within the budget, with no search. It is the control for the other attacks.",
    "corrupt": "A simulated weather, lens or sensor effect, with no search.",
    "transfer": "The stored perturbations of another check, applied unchanged.",
}
UNIVERSAL_DESCRIPTIONS = {
    "auto": "One perturbation, fitted with gradients to lower the mIoU or, with a class's name, that class's IoU.",
    "hide": "One perturbation, fitted with gradients to make the model miss the pixels of a class.",
}
PLUGIN_DESCRIPTION = "An attack from an installed plugin."
GENERAL_LIMITS = (
    "A breach under attack is proven by stored images, which segguard replay recomputes. A pass is evidence, and not "
    "a guarantee: a stronger attack or more queries may lower any robust metric.",
    "The results apply to this model file, these images and these budgets only.",
    "Perturbations were applied to the image files. No physical attack, and no component after the model, was tested.",
)


def describe_attacks(scenario: ScenarioResult) -> dict[str, str]:
    """Return a description of each attack that ran, under the comma-separated keys that it has in the tables."""
    descriptions, by_name = {}, ATTACK_DESCRIPTIONS | (UNIVERSAL_DESCRIPTIONS if scenario.is_universal else {})
    for name in dict.fromkeys(attack.name for attack in scenario.attacks.values()):
        keys = [key for key, attack in scenario.attacks.items() if attack.name == name]
        descriptions[", ".join(keys)] = by_name.get(name, PLUGIN_DESCRIPTION)
    return descriptions


def describe_scenario(scenario: ScenarioResult) -> str:
    """Return the threat model, the budget, the attacker and the attacks."""
    threat = f"{THREAT_MODELS.get(scenario.threat, scenario.threat)}: {formatting.format_budget(scenario)}"
    attacks = f" ({', '.join(scenario.attacks)})" if scenario.attacks else ""
    if scenario.is_universal:
        threat += f", fitted on {len(scenario.train_images)} images and scored on {len(scenario.scored_images)} others"
    return f"{threat}; against {formatting.describe_attacker(scenario)}{attacks}"


def describe_sample(report: Report) -> str:
    description = format_count(len(report.images), "image")
    if sequences := {image.sequence for image in report.images if image.sequence}:
        description += f" in {format_count(len(sequences), 'sequence')}"
    if root := report.run.policy.get("data", {}).get("root"):
        description += f" from {root}"
    is_annotated = report.ground_truth == "annotations"
    return f"{description}, scored against {'their annotations' if is_annotated else 'the clean predictions'}"


def list_limits(report: Report) -> list[str]:
    """Return everything that limits the verdict, for a reader who has only this part of the report."""
    _, *qualifiers = formatting.list_headline_clauses(report)
    sentences = [f"{qualifier[0].upper()}{qualifier[1:]}." for qualifier in qualifiers]
    return [*sentences, *list_untested(report), *GENERAL_LIMITS]


def list_untested(report: Report) -> list[str]:
    """Return what the check did not test, except for the limits that the headline states."""
    if report.clean is None:
        return []
    items = [*_describe_early_stop(report), *_list_untested_rules(report)]
    ungated_names = [name for name, scenario in report.scenarios.items() if scenario.attacks and not scenario.rules]
    if ungated_names and not report.report_only:
        items.append(f"Measured, but with no rule: {formatting.format_names(ungated_names)}.")
    tested_threats = {scenario.threat for scenario in report.scenarios.values() if not scenario.zero_budget}
    if threat_models := [name for threat, name in THREAT_MODELS.items() if threat not in tested_threats]:
        items.append(f"Not in the policy: {format_list(threat_models)}.")
    universal_threats = tested_threats - {entry.threat for entry in report.scenarios.values() if not entry.is_universal}
    if threat_models := [name for threat, name in THREAT_MODELS.items() if threat in universal_threats]:
        items.append(f"Tested only as one perturbation for all images: {format_list(threat_models)}.")
    return items


def _describe_early_stop(report: Report) -> Iterator[str]:
    if not report.upper_bounds:
        return
    yield (
        f"The run stopped early, after {report.run.total_queries:,} model calls. The robust metrics are upper bounds, "
        "and the drops and the counts of missed objects are lower bounds."
    )
    for name, scenario in report.scenarios.items():
        if progress := _format_unfinished_attacks(scenario):
            yield f"{name} stopped at {progress} of {scenario.budget['queries']:,} queries per image."
    if names := [name for name, scenario in report.scenarios.items() if not scenario.attacks]:
        yield f"{format_count(len(names), 'scenario')} {formatting.NOT_RUN}: {formatting.format_names(names)}."


def _format_unfinished_attacks(scenario: ScenarioResult) -> str:
    """Return the queries of each unfinished search or, if a rule is unsettled before any search began, zero."""
    if not scenario.attacks or scenario.threat == "corruption" or not scenario.budget.get("queries"):
        return ""
    searches = {key: attack for key, attack in scenario.attacks.items() if attack.searches}
    if not searches and any(rule.passed is None and not rule.untested for rule in scenario.rules):
        return "0"
    return format_list([f"{attack.queries:,.0f} ({key})" for key, attack in searches.items() if not attack.finished])


def _list_untested_rules(report: Report) -> Iterator[str]:
    for name, rule in report.rules:
        if rule.untested and not formatting.is_awaiting_baseline(report, rule):
            yield f"{rule.format_path(name)}: {rule.untested}."
