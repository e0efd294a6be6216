"""The runs of a check: its own identity, its baseline and its transfer sources. This module does not import torch."""

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from segguard.config.options import Options, describe_model
from segguard.errors import InputError
from segguard.policy import Policy, PolicySource, load_policy
from segguard.results.output_directory import PREVIOUS_FILE, find_retained_runs
from segguard.results.report import REPORT_FILE, Report, RunInfo
from segguard.results.store import ResultStore
from segguard.results.transfer import TransferSource
from segguard.tracking.download import download_report, download_run, is_run_reference
from segguard.utils.files import require_local_path
from segguard.utils.provenance import get_ci_url, get_git_commit

_HEADER_BYTES = 64  # enough for the first key of a report
_MODEL_NAME_PATTERN = re.compile(
    r"models:/.*|runs:/[^/]+/.+(?<!\.json)(?<!/)|https?://.*/v2/models/.*|[\w.]+:[^\W\d][\w.]*"
    r"|.*\.(pth|pt|ckpt|safetensors|onnx|pt2)"
)


def create_run_info(model: Any, policy: PolicySource, options: Options) -> RunInfo:
    model_name = describe_model(model)
    arguments = ["--model", model_name, "--policy", describe_model(policy), *options.to_arguments()]
    return RunInfo.start(
        command=shlex.join(["segguard", "check", *arguments]),
        model=str(Path(model_name).resolve()) if Path(model_name).exists() else model_name,
        model_in_memory=not isinstance(model, str | os.PathLike),
        policy_source=os.fspath(policy) if isinstance(policy, str | os.PathLike) else None,
        options=options.to_values(),
        config=options.config and str(Path(options.config).resolve()),
        imports=list(options.imports),
        baseline=None if options.baseline is None else describe_model(options.baseline),
        first_baseline=options.first_baseline,
        transfer_from=[os.fspath(name) for name in options.transfer_from],
        output=os.fspath(options.output),
        deterministic=options.deterministic,
        git_commit=get_git_commit(),
        ci_url=get_ci_url(),
    )


def load_gating_policy(source: PolicySource, options: Options) -> Policy:
    """Load the policy, and require a baseline for its regression rules."""
    for path in (source, options.data, options.config):
        if isinstance(path, str | os.PathLike):
            require_local_path(path)
    policy = load_policy(source, options.data, options.overrides)
    if options.baseline is not None and options.first_baseline:
        raise InputError("--first-baseline is for when there is no baseline yet. Pass it or --baseline, not both.")
    for name, scenario in policy.scenarios.items():
        if scenario.regresses and options.baseline is None and not options.first_baseline:
            raise InputError(
                f"Scenario '{name}' has a regression rule, but there is no baseline. Pass --baseline, or make the "
                "first one with --first-baseline."
            )
    return policy


def reject_baseline_in_output(options: Options) -> None:
    """A failed run would become its own baseline, and pass when it is retried."""
    if not is_baseline_run(options.baseline):
        return
    report_path = get_report_path(Path(options.baseline)).resolve()
    if report_path in (Path(options.output, name).resolve() for name in (REPORT_FILE, PREVIOUS_FILE)):
        raise InputError(
            f"{options.baseline}: this run would replace its own baseline. Copy the baseline out of "
            f"{options.output}, or choose another --output."
        )


def is_baseline_run(baseline: Any) -> bool:
    """Return whether `--baseline` names a run, not a model. A mistyped path is a run, so it is never downloaded."""
    if not isinstance(baseline, str | os.PathLike):
        return False
    path = Path(baseline)
    if path.is_dir():
        return (path / REPORT_FILE).exists() or not (path / "config.json").exists()
    if path.is_file():
        with path.open("rb") as file:
            return path.suffix == ".json" or b'"schema_version"' in file.read(_HEADER_BYTES)
    return not _MODEL_NAME_PATTERN.fullmatch(os.fspath(baseline))


def load_baseline_report(options: Options) -> Report | None:
    """Return None unless the baseline is a run."""
    if not is_baseline_run(options.baseline):
        return None
    name = describe_model(options.baseline)
    return download_report(name) if is_run_reference(name) else Report.load(name)


def open_baseline_store(options: Options) -> ResultStore:
    """Return the results of the baseline run, which may be incomplete."""
    name = describe_model(options.baseline)
    if is_run_reference(name):
        with suppress(InputError):
            return ResultStore(download_run(name))
    return ResultStore(get_report_path(Path(name)).parent)


def load_sources(options: Options) -> list[TransferSource]:
    return [source for name in options.transfer_from for source in _load_runs(os.fspath(name))]


def _load_runs(name: str) -> list[TransferSource]:
    """Return the run that `name` refers to, and the earlier ones that its output directory retains."""
    report_path = get_report_path(download_run(name) if is_run_reference(name) else Path(name))
    directory = report_path.parent
    runs = [TransferSource(name, Report.load(path), ResultStore(path)) for path in find_retained_runs(directory)]
    was_rotated = runs and report_path.name == REPORT_FILE and not report_path.exists()
    if not was_rotated:
        report = Report.load(report_path)
        if all(run.report.run.id != report.run.id for run in runs):
            runs.append(TransferSource(name, report, ResultStore(directory)))
    return runs


def get_report_path(path: Path) -> Path:
    return path / REPORT_FILE if path.is_dir() else path
