"""What to do after a check, with commands that are ready to paste."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segguard.config.options import Options
from segguard.results.report import Report, RunInfo

HARDEN_MINUTES = 30
TRAINING_PLACEHOLDER, POLICY_PLACEHOLDER, OUTPUT_PLACEHOLDER = "TRAINING_DIR", "POLICY.yaml", "OUTPUT_DIR"
_LOADING_OPTIONS = ("config", "data", "imports", "trust_code")
_CONTINUATION = " \\"


@dataclass(frozen=True)
class NextStep:
    title: str
    description: str
    command: str = ""  # ready to paste; empty if it would need a model that was a Python object
    is_python: bool = False  # `command` is a Python expression, not a shell command


def suggest_next_steps(report: Report) -> list[NextStep]:
    """Return the steps that apply to `report`, the most urgent first."""
    run, steps = report.run, []
    if report.verdict == "error":
        description = "Fix the error above, then resume the check. Stored results are reused where they are valid."
        steps.append(NextStep("Get a verdict", description, _format_resume_command(run)))
    if report.verdict == "fail":
        steps += _suggest_fixes(report)
    if report.passed and report.report_only:
        command = _format_command("calibrate", run, [run.model], "--output", "calibrated.yaml")
        steps.append(NextStep("Turn the policy into a gate", "This derives thresholds from the model.", command))
    if any(scenario.attacks for scenario in report.scenarios.values()):
        steps.append(_suggest_replay(report))
    has_fixed_threshold_breach = any(
        rule.is_beyond(rule.threshold) and not rule.compares for _, rule in report.breaches
    )
    if report.verdict == "fail" and has_fixed_threshold_breach:
        steps.append(_suggest_calibration(run))
    return steps


def wrap_command(step: NextStep, width: int) -> list[str]:
    """Split a shell command between its options, into lines of `width` columns with continuation backslashes."""
    if step.is_python or not step.command:
        return step.command.splitlines()
    groups: list[str] = []  # each is an option with its value, or the program with its positional arguments
    for argument in map(shlex.quote, shlex.split(step.command)):
        if argument.startswith("--") or not groups:
            groups.append(argument)
        else:
            groups[-1] += f" {argument}"
    lines = groups[:1]
    for group in groups[1:]:
        if len(f"{lines[-1]} {group}{_CONTINUATION}") > width:
            lines[-1] += _CONTINUATION
            lines.append(" ")
        lines[-1] += f" {group}"
    return lines


def _suggest_replay(report: Report) -> NextStep:
    run, output_directory = report.run, _get_output_directory(report.run)
    export_kinds = ["worst", "images"]
    description = "This recomputes every metric, and saves each image's worst case and each attack's images as PNG"
    if any(objects.lost for scenario in report.scenarios.values() for objects in scenario.worst_case.objects.values()):
        export_kinds.append("objects")
        description += ", with the adversarial example for each missed object"
    directories = {kind: str(Path(output_directory, kind)) for kind in export_kinds}
    if run.model_in_memory:
        keywords = ", ".join(f"save_{kind}={directory!r}" for kind, directory in directories.items())
        command = f"segguard.replay({output_directory!r}, model=model, {keywords})"
    else:
        arguments = [_format_path(output_directory), "--model", run.model, *_list_loading_arguments(run)]
        for kind, directory in directories.items():
            arguments += [f"--save-{kind}", _format_path(directory)]
        command = shlex.join(["segguard", "replay", *arguments])
    return NextStep("Get the attacked images", f"{description}.", command, run.model_in_memory)


def _suggest_fixes(report: Report) -> Iterator[NextStep]:
    run, breached_rules = report.run, [rule for _, rule in report.breaches]
    if any(rule.bound and rule.bound.is_cause_of_breach for rule in breached_rules):
        description = (
            "A rule's value satisfies its threshold, but its confidence bound does not. Raise data.sample, or add "
            "data, to the size that would settle the rule."
        )
        yield NextStep("Enlarge the sample", description)
    if any(rule.waiver and rule.waiver.expired for rule in breached_rules):
        description = (
            "Remove it from the policy if the model now satisfies the rule. Otherwise its owner must renew it."
        )
        yield NextStep("Resolve the expired waiver", description)
    exceeded_rules = [rule for rule in breached_rules if rule.is_beyond(rule.threshold)]
    if not all(rule.attacked for rule in exceeded_rules):
        description = (
            "A rule failed on the clean images, which hardening will not fix. Compare the clean mIoU with your own "
            "evaluation's: if it is lower, check the policy's mean, std, channels, class order and labels."
        )
        yield NextStep("Fix the clean model first", description)
    if report.upper_bounds:
        description = "The run stopped early, so more rules may be breached than this report shows."
        yield NextStep("Finish the run", description, _format_resume_command(run, fail_fast=False))
    if report.baseline and report.baseline.model != run.model and any(rule.compares for rule in exceeded_rules):
        description = (
            "The model is worse than the baseline. This transfers each model's perturbations to the other, and shows "
            "which differences are significant. If the regression is accepted, make this run the baseline."
        )
        command = _format_command("compare", run, [report.baseline.model, run.model], "--output", "reports/compare")
        yield NextStep("Compare with the baseline", description, "" if report.baseline.model_in_memory else command)
    if any(rule.attacked for rule in exceeded_rules):
        yield _suggest_hardening(run)


def _suggest_calibration(run: RunInfo) -> NextStep:
    description = (
        "That is appropriate if the budget and thresholds were never measured for this model and data, as with a "
        "shipped policy or new images. It is not if this gate passed before, or states a requirement: "
        "calibration changes the policy, not the model."
    )
    command = _format_command("calibrate", run, [run.model], "--output", "calibrated.yaml")
    return NextStep("Recalibrate, only if the policy is wrong", description, command)


def _suggest_hardening(run: RunInfo) -> NextStep:
    if not run.trainable:
        description = (
            "segguard cannot train the model in this format. Run segguard harden on the source checkpoint, then "
            "export or deploy the result, and check it again. Against a sparse budget, segguard harden --input-filter "
            "needs no training."
        )
        return NextStep("Harden the model", description)
    description = (
        f"This fine-tunes a copy against the policy's threats. Replace {TRAINING_PLACEHOLDER} with a directory of "
        "training images and masks that contains none of the gate's images."
    )
    model_path = Path(run.model)
    arguments = ["--train", TRAINING_PLACEHOLDER, "--minutes", str(HARDEN_MINUTES)]
    arguments += ["--output", _format_path(f"{model_path.stem}-hardened{model_path.suffix}")]
    return NextStep("Harden the model", description, _format_command("harden", run, [run.model], *arguments))


def _format_command(subcommand: str, run: RunInfo, models: Sequence[str], *arguments: str) -> str:
    """Return a command line for `models` with the policy and the loading options of `run`."""
    if run.model_in_memory:
        return ""
    model_arguments = [argument for model in models for argument in ("--model", model)]
    input_arguments = [*model_arguments, "--policy", run.policy_source or POLICY_PLACEHOLDER]
    return shlex.join(["segguard", subcommand, *input_arguments, *_list_loading_arguments(run), *arguments])


def _format_resume_command(run: RunInfo, **overrides: Any) -> str:
    if run.model_in_memory or run.policy_source is None:
        return ""
    arguments = [
        "--model",
        run.model,
        "--policy",
        run.policy_source,
        *Options(**run.options | overrides).to_arguments(),
    ]
    output_directory = _format_path(_get_output_directory(run))
    return shlex.join(["segguard", "check", *arguments, "--output", output_directory, "--resume"])


def _list_loading_arguments(run: RunInfo) -> list[str]:
    return Options(**{name: value for name, value in run.options.items() if name in _LOADING_OPTIONS}).to_arguments()


def _get_output_directory(run: RunInfo) -> str:
    return run.output or OUTPUT_PLACEHOLDER  # reports of 0.1.0 do not store it


def _format_path(path: str) -> str:
    """Keep a command-line parser from reading `path` as an option."""
    return f"./{path}" if path.startswith("-") else path
