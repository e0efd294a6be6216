"""Uploading a check to MLflow as one run, with its metrics, parameters, tags and artifacts. Retries are idempotent."""

import os
import re
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from segguard.errors import RunError
from segguard.reporting.benchmark import ModelResults
from segguard.reporting.charts import render_scenario_charts
from segguard.reporting.formatting import compute_miss_rate_curves, format_headline, format_verdict, is_rule_measured
from segguard.reporting.markdown import render_summary
from segguard.results.output_directory import RENDERED_FILES
from segguard.results.report import REPORT_FILE, AttackResult, Report, ScenarioResult, WorstCase
from segguard.tracking.client import open_client, sanitize_key
from segguard.tracking.download import RESULT_MEMBER_PATTERN, RESULTS_ARCHIVE
from segguard.tracking.registry import record_verdict
from segguard.tracking.trend import SERIES_TAG, format_rule_key, hash_series, load_trend
from segguard.utils.logging import redact

_DEFAULT_EXPERIMENT = "segguard"
_ID_TAG = "segguard_id"
_COMPLETE_TAG = "segguard_complete"  # set last: a run without it is uploaded again
_IMAGE_TABLE = "images.json"
_HEADLINE_PREFIX = "_headline"  # MLflow groups metrics by their prefix, and the underscore sorts first
_MAX_RUN_NAME_LENGTH = 200
_MAX_PARAMETER_LENGTH = 500
_MAX_TAG_LENGTH = 5000  # the lowest limit among MLflow's stores


@dataclass(frozen=True)
class RunLink:
    """The location of a run in MLflow. `str` gives a line for the console."""

    run_id: str
    tracking_uri: str
    url: str | None  # the run's page, if the tracking URI is a server's

    def __str__(self) -> str:
        return f"MLflow: {self.url}" if self.url else f"MLflow: run {self.run_id} at {self.tracking_uri}"


def open_run(report: Report) -> RunLink:
    """Create the check's run, still without a verdict, so that the files can link to it, and set `report.trend`."""
    with open_client("opening the check's run", RunError) as client:
        run = _get_or_create_run(client, report)
        report.trend = load_trend(client, run, report)
        return build_run_link(client, run)


def upload_report(report: Report, output_directory: Path) -> RunLink:
    """Log a check, into the run that `open_run` or an earlier attempt created if there is one."""
    with open_client("logging the check", RunError) as client:
        run = _get_or_create_run(client, report)
        if _COMPLETE_TAG not in run.data.tags:
            _log_report(client, run.info.run_id, report, output_directory)
            record_verdict(client, report, run.info.run_id)
            client.set_tag(run.info.run_id, _COMPLETE_TAG, "true")
        return build_run_link(client, run)


def upload_benchmark(models: Mapping[str, ModelResults], files: Sequence[Path]) -> RunLink:
    """Log a benchmark's `files` and mean metrics as one run, and nest the runs of its checks under it."""
    from mlflow.entities import Metric, Param

    reports = [report for model in models.values() for report in model.reports]
    start_time, first_report = _get_start_milliseconds(reports[0]), reports[0]
    run_metrics = _collect_benchmark_metrics(models)
    metrics = [Metric(key, value, start_time, step) for key, value, step in run_metrics if value is not None]
    parameters = {
        "policy": first_report.name,
        "data_sha256": first_report.run.data_sha256,
        "images": len(first_report.images),
        "seeds": len(reports) // len(models),
    }
    with open_client("logging the benchmark", RunError) as client:
        experiment = get_or_create_experiment(client)
        run = client.create_run(
            experiment, start_time, run_name=f"benchmark {first_report.name}"[:_MAX_RUN_NAME_LENGTH]
        )
        run_id = run.info.run_id
        client.log_batch(
            run_id, metrics, [Param(key, str(value)) for key, value in parameters.items()], synchronous=True
        )
        for path in files:
            client.log_artifact(run_id, str(path))
        for report in reports:
            for check_run in client.search_runs([experiment], f"tags.{_ID_TAG} = '{report.run.id}'"):
                client.set_tag(check_run.info.run_id, "mlflow.parentRunId", run_id)
        client.set_terminated(run_id)
        return build_run_link(client, run)


def _collect_benchmark_metrics(models: Mapping[str, ModelResults]) -> Iterator[RunMetric]:
    for name, model in models.items():
        yield RunMetric(f"{sanitize_key(name)}/clean_miou", model.clean.miou)
        for runs in model.list_budgeted_attacks():
            prefix = f"{sanitize_key(name)}/{sanitize_key(runs.key)}"
            values = [result.robust_miou for result in runs.results]
            yield RunMetric(f"{prefix}/robust_miou", fmean(values))
            if len(values) > 1:
                yield RunMetric(f"{prefix}/robust_miou_sd", stdev(values))


def build_run_link(client: Any, run: Any) -> RunLink:
    tracking_uri, url = client.tracking_uri, None
    if tracking_uri.startswith("http"):
        server = re.sub(r"(?<=://).*@|\?.*", "", tracking_uri).rstrip("/")  # without credentials
        url = f"{server}/#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}"
    return RunLink(run.info.run_id, redact(tracking_uri), url)


def _get_start_milliseconds(report: Report) -> int:
    return int(datetime.fromisoformat(report.run.started).timestamp() * 1000)


def _get_or_create_run(client: Any, report: Report) -> Any:
    experiment = get_or_create_experiment(client)
    if runs := client.search_runs([experiment], f"tags.{_ID_TAG} = '{report.run.id}'"):
        return runs[0]
    return client.create_run(experiment, _get_start_milliseconds(report), {_ID_TAG: report.run.id}, "NOT UPLOADED")


def get_or_create_experiment(client: Any) -> str:
    from mlflow.exceptions import MlflowException

    if experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID"):
        if _is_deleted(client.get_experiment(experiment_id)):
            raise RunError(
                f"MLflow's experiment {experiment_id} is deleted. Restore it, or change MLFLOW_EXPERIMENT_ID."
            )
        return experiment_id
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _DEFAULT_EXPERIMENT
    if experiment := client.get_experiment_by_name(name):
        if not _is_deleted(experiment):
            return str(experiment.experiment_id)
        _rename_deleted_experiment(client, experiment)
    try:
        return str(client.create_experiment(name))
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
        return str(client.get_experiment_by_name(name).experiment_id)  # a concurrent check created it


def _is_deleted(experiment: Any) -> bool:
    return bool(experiment.lifecycle_stage == "deleted")


def _rename_deleted_experiment(client: Any, experiment: Any) -> None:
    """A deleted experiment still reserves its name, and only an active one can be renamed."""
    client.restore_experiment(experiment.experiment_id)
    try:
        client.rename_experiment(experiment.experiment_id, f"{experiment.name} (deleted, {experiment.experiment_id})")
    finally:
        client.delete_experiment(experiment.experiment_id)


def _log_report(client: Any, run_id: str, report: Report, output_directory: Path) -> None:
    """Log everything and end the run, as FAILED if the check has no verdict or the store rejects a request."""
    end_time = _get_start_milliseconds(report) + int(report.run.seconds * 1000)
    try:
        _log_run_data(client, run_id, report, end_time)
        _log_artifacts(client, run_id, report, output_directory)
    except Exception:
        with suppress(Exception):  # the first error is the cause
            client.set_terminated(run_id, "FAILED", end_time)
        raise
    client.set_terminated(run_id, "FAILED" if report.verdict == "error" else "FINISHED", end_time)


def _log_run_data(client: Any, run_id: str, report: Report, end_time: int) -> None:
    from mlflow.entities import Metric, Param, RunTag

    metrics = [Metric(key, value, end_time, step) for key, value, step in collect_metrics(report) if value is not None]
    parameters = [Param(key, str(value)) for key, value in collect_parameters(report).items()]
    tags = [RunTag(*tag) for tag in collect_tags(report).items()]
    client.log_batch(run_id, metrics, parameters, tags, synchronous=True)
    client.update_run(run_id, name=_format_run_name(report))


def _log_artifacts(client: Any, run_id: str, report: Report, output_directory: Path) -> None:
    for name in (REPORT_FILE, *RENDERED_FILES):
        if (output_directory / name).exists():
            client.log_artifact(run_id, str(output_directory / name))
    for name, scenario in report.scenarios.items():
        for axis, chart in render_scenario_charts(scenario).items():
            client.log_text(run_id, str(chart), f"plots/{sanitize_key(name)}-{axis}.svg")
    has_table = any(artifact.path == _IMAGE_TABLE for artifact in client.list_artifacts(run_id))
    if (images := build_image_table(report)) and not has_table:  # log_table appends to an existing table
        client.log_table(run_id, images, _IMAGE_TABLE)
    with tempfile.TemporaryDirectory() as temporary_directory:
        archive = Path(temporary_directory, RESULTS_ARCHIVE)
        _archive_results(output_directory, archive)
        client.log_artifact(run_id, str(archive))


def _archive_results(output_directory: Path, archive: Path) -> None:
    """The results are compressed already, so the archive stores them uncompressed."""
    names = (path.relative_to(output_directory).as_posix() for path in output_directory.glob("results/*/*"))
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as zip_file:
        for name in sorted(filter(RESULT_MEMBER_PATTERN.fullmatch, names)):
            zip_file.write(output_directory / name, name)


class RunMetric(NamedTuple):
    key: str
    value: float | None
    step: int = 0  # of a curve: queries, epsilon or pixels


def _format_run_name(report: Report) -> str:
    """The verdict comes first, because a failed gate and a passed one both have the status FINISHED."""
    qualifier = " (stopped early)" if report.upper_bounds else ""
    return f"{format_verdict(report)}{qualifier} {report.name}: {Path(report.run.model).name}"[:_MAX_RUN_NAME_LENGTH]


def collect_metrics(report: Report) -> Iterator[RunMetric]:
    """A scenario that never ran is omitted. The headline covers the scenarios with rules, if there are any."""
    if report.clean is None:
        return
    evaluated = {name: scenario for name, scenario in report.scenarios.items() if scenario.attacks}
    gated = [scenario for scenario in evaluated.values() if scenario.rules or not report.rules]
    yield from _add_prefix(_HEADLINE_PREFIX, _collect_headline_metrics(report, gated))
    for name, rule in report.rules:
        if is_rule_measured(report.scenarios[name], rule):
            yield RunMetric(format_rule_key(name, rule), rule.value)
    yield RunMetric("clean_miou", report.clean.miou)
    for name, value in report.clean.iou.items():
        yield RunMetric(f"clean_iou/{sanitize_key(name)}", value)
    for name, scenario in evaluated.items():
        yield from _add_prefix(sanitize_key(name), _collect_scenario_metrics(report, scenario))


def _add_prefix(prefix: str, metrics: Iterable[RunMetric]) -> Iterator[RunMetric]:
    return (metric._replace(key=f"{prefix}/{metric.key}") for metric in metrics)


def _collect_headline_metrics(report: Report, scenarios: list[ScenarioResult]) -> Iterator[RunMetric]:
    """Yield the metrics for comparing runs: the worst values over `scenarios`."""
    assert report.clean is not None
    worst_cases = [scenario.worst_case for scenario in scenarios]
    yield RunMetric("rules_breached", len(report.breaches))
    yield RunMetric("clean_miou", report.clean.miou)
    yield RunMetric("lowest_robust_miou", min((worst_case.robust_miou for worst_case in worst_cases), default=None))
    for name in report.critical_classes:
        ious = [iou for worst_case in worst_cases if (iou := worst_case.iou[name]) is not None]
        missed_counts = [worst_case.objects[name].lost for worst_case in worst_cases if name in worst_case.objects]
        yield RunMetric(f"lowest_robust_iou/{sanitize_key(name)}", min(ious, default=None))
        drops = [drop for scenario in scenarios if (drop := report.get_iou_drop(scenario, name)) is not None]
        yield RunMetric(f"largest_iou_drop/{sanitize_key(name)}", max(drops, default=None))
        yield RunMetric(f"most_objects_lost/{sanitize_key(name)}", max(missed_counts, default=None))


def _collect_scenario_metrics(report: Report, scenario: ScenarioResult) -> Iterator[RunMetric]:
    yield from _collect_worst_case_metrics(report, scenario.worst_case)
    yield RunMetric("miou_drop", report.get_clean_metrics(scenario).miou - scenario.worst_case.robust_miou)
    for name in report.critical_classes:
        yield RunMetric(f"iou_drop/{sanitize_key(name)}", report.get_iou_drop(scenario, name))
    for name, objects in scenario.worst_case.objects.items():
        for size, size_counts in objects.by_size.items():
            yield RunMetric(f"objects/{sanitize_key(name)}/found_{size}", size_counts.found)
            yield RunMetric(f"objects/{sanitize_key(name)}/lost_{size}", size_counts.lost)
    for name, curve in compute_miss_rate_curves(scenario).items():
        for pixels, miss_rate in curve.items():
            yield RunMetric(f"objects/{sanitize_key(name)}/lost_by_pixels", miss_rate, pixels)
    for point in scenario.severity_curve:
        yield RunMetric("robust_miou_by_severity", point.robust_miou, point.severity)
    for name, slice_result in scenario.slices.items():
        yield from _add_prefix(
            f"slice/{sanitize_key(name)}",
            [RunMetric("clean_miou", slice_result.clean_miou), *_collect_worst_case_metrics(report, slice_result)],
        )
    for key, attack in scenario.attacks.items():
        yield from _add_prefix(f"attack/{sanitize_key(key)}", _collect_attack_metrics(attack))
        if scenario.threat != "corruption":
            yield from _add_prefix(f"curve/{sanitize_key(key)}", _collect_curve_metrics(attack))


def _collect_worst_case_metrics(report: Report, worst_case: WorstCase) -> Iterator[RunMetric]:
    yield RunMetric("robust_miou", worst_case.robust_miou)
    for name in report.critical_classes:
        yield RunMetric(f"robust_iou/{sanitize_key(name)}", worst_case.iou[name])
    for name, objects in worst_case.objects.items():
        for field in ("found", "lost", "phantoms"):
            yield RunMetric(f"objects/{sanitize_key(name)}/{field}", getattr(objects, field))
        if objects.tracks:
            yield RunMetric(f"objects/{sanitize_key(name)}/clean_missed_frames", objects.tracks.clean.frames)
            yield RunMetric(f"objects/{sanitize_key(name)}/robust_missed_frames", objects.tracks.robust.frames)


def _collect_attack_metrics(attack: AttackResult) -> Iterator[RunMetric]:
    for field in ("robust_miou", "sparsity", "queries", "seconds"):
        yield RunMetric(field, getattr(attack, field))
    for row in attack.cloaking:
        yield RunMetric(f"cloaked/{sanitize_key(row.class_name)}", row.cloaked_mean, row.epsilon)
        yield RunMetric(f"preserved/{sanitize_key(row.class_name)}", row.preserved_mean, row.epsilon)


def _collect_curve_metrics(attack: AttackResult) -> Iterator[RunMetric]:
    for point in attack.curve:
        yield RunMetric("robust_miou", point.robust_miou, point.queries)
        yield RunMetric("sparsity", point.sparsity, point.queries)
        for name, value in point.iou.items():
            yield RunMetric(f"iou/{sanitize_key(name)}", value, point.queries)


def collect_parameters(report: Report) -> dict[str, Any]:
    run = report.run
    identifiers = {
        "policy": report.name,
        "model": run.model[-_MAX_PARAMETER_LENGTH:],
        "checkpoint_sha256": run.model_sha256,
        "data_sha256": run.data_sha256,
    }
    budgets = {
        f"{sanitize_key(name)}/{key}": value
        for name, scenario in report.scenarios.items()
        for key, value in scenario.budget.items()
    }
    return {
        **identifiers,
        "seed": run.seed,
        "images": len(report.images),
        "ground_truth": report.ground_truth,
        **budgets,
    }


def collect_tags(report: Report) -> dict[str, str]:
    tags = {
        "verdict": report.verdict,
        "verdict_line": format_headline(report),
        "upper_bounds": str(report.upper_bounds).lower(),
        SERIES_TAG: hash_series(report) if report.is_complete else None,
        "mlflow.note.content": render_summary(report, details=False),
        "mlflow.source.name": "segguard",
        "mlflow.source.git.commit": report.run.git_commit,
        "ci_url": report.run.ci_url,
    }
    return {key: value[:_MAX_TAG_LENGTH] for key, value in tags.items() if value}


def build_image_table(report: Report) -> dict[str, list[Any]]:
    rows = [
        {"scenario": name, "image": report.images[index].name, **_collect_image_metrics(scenario.worst_case, row)}
        for name, scenario in report.scenarios.items()
        if scenario.attacks
        for row, index in enumerate(scenario.image_indices)
    ]
    return {column: [row[column] for row in rows] for column in (rows[0] if rows else ())}


def _collect_image_metrics(worst_case: WorstCase, image_index: int) -> dict[str, Any]:
    metrics = worst_case.picks[image_index].model_dump(exclude={"round", "candidate"})
    for name, selections in worst_case.class_picks.items():
        metrics |= {
            f"clean_iou/{name}": selections[image_index].clean_iou,
            f"robust_iou/{name}": selections[image_index].robust_iou,
        }
    for name, objects in worst_case.objects.items():
        _, detected_count, missed_count = objects.counts[image_index]
        metrics |= {f"objects_found/{name}": detected_count, f"objects_lost/{name}": missed_count}
    return metrics
