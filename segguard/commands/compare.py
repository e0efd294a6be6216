"""`segguard compare`: one policy on several models, each also scored on the others' perturbations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import torch

from segguard.commands.check import run_check
from segguard.commands.inputs import Inputs, load_all_inputs
from segguard.config.options import Options, derive_short_names
from segguard.errors import InputError
from segguard.policy import Policy, PolicySource, load_policy
from segguard.reporting import console
from segguard.reporting.comparison import OUTPUT_FILES, Comparison, compare_reports, print_comparison, write_comparison
from segguard.results.output_directory import require_check_directory, require_writable_outputs
from segguard.results.report import Report
from segguard.utils.files import escape_directory_name


@dataclass(frozen=True)
class PairedModel:
    """One of several models that are checked on the same images."""

    source: str  # as the user named it
    inputs: Inputs
    output: Path


def compare_models(sources: Sequence[str], policy_source: PolicySource, options: Options) -> Comparison:
    """Check each model into its own subdirectory of `options.output`, and write the comparison beside them."""
    if len(sources) < 2:
        raise InputError("A comparison needs two models or more. Give --model for each.")
    policy, output = load_policy(policy_source, options.data, options.overrides), Path(options.output)
    directories = {name: escape_directory_name(name) for name in derive_short_names(sources)}
    require_writable_outputs(output, OUTPUT_FILES)
    for directory in directories.values():
        require_check_directory(output, directory)
    models = {
        name: PairedModel(source, inputs, output / directories[name])
        for name, source, inputs in zip(directories, sources, load_all_inputs(sources, policy, options), strict=True)
    }
    _require_same_data(list(models.values()))

    check_options = replace(options, first_baseline=True, requires_verdict=False, prints_tables=False)
    comparison = compare_reports(check_paired_models(models, policy_source, check_options), directories)
    write_comparison(comparison, output)
    if not options.quiet:
        print_comparison(comparison, output)
    return comparison


def check_paired_models(
    models: Mapping[str, PairedModel], policy_source: PolicySource, options: Options
) -> dict[str, Report]:
    """Attack each model once, and score each on the perturbations that were found for all the others."""
    reports: dict[str, Report] = {}

    def check_model(name: str, activity: str, transfers: bool, options: Options) -> None:
        if not options.quiet:
            console.print_line(f"{name}: {activity}", stderr=True)
        model, policy = models[name], models[name].inputs.policy
        others = [other for other, report in reports.items() if other != name and _has_perturbations(report, policy)]
        transfer_from = [models[other].output for other in others] if transfers else []
        options = replace(options, output=model.output, transfer_from=transfer_from)
        reports[name] = run_check(model.source, policy_source, options, model.inputs)
        model.inputs.model.to(torch.device("cpu"))  # the next model needs the device's memory

    *earlier_names, last_name = models
    for name in earlier_names:
        check_model(name, "attacking it", False, replace(options, is_preliminary=True))
    check_model(last_name, "attacking it", True, options)
    for name in earlier_names:
        check_model(name, "trying the other models' perturbations", True, replace(options, trusts_store=True))
    return reports


def _has_perturbations(report: Report, policy: Policy) -> bool:
    """Return whether the run stored anything to transfer. Corruptions are the same for every model."""
    for name, result in report.scenarios.items():
        selections = chain(result.worst_case.picks, *result.worst_case.class_picks.values())
        has_search = any(attack.searches for attack in result.attacks.values())
        if policy.scenarios[name].budget.is_transferable and (has_search or any(pick.attack for pick in selections)):
            return True
    return False


def _require_same_data(models: Sequence[PairedModel]) -> None:
    first, *others = models
    for model in others:
        if model.inputs.model.classes != first.inputs.model.classes:
            difference = "classes"
        elif model.inputs.dataset.sha256 != first.inputs.dataset.sha256:
            difference = "images or annotations"
        else:
            continue
        raise InputError(
            f"{model.source}: its {difference} differ from those of {first.source}, so no metric can be paired. "
            "Describe both alike with model.classes and the policy's data section."
        )
