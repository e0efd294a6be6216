"""Logging a training to MLflow as one run, beside those of its two checks."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import MLFlowLogger

from segguard.errors import RunError
from segguard.results.report import Report
from segguard.tracking.client import open_client, sanitize_key
from segguard.tracking.upload import RunLink, build_run_link, collect_parameters, get_or_create_experiment


class TrainingLogger(MLFlowLogger):
    """An outage of MLflow loses points of the curves, and never ends the training."""

    def __init__(self, policy_name: str, output: Path) -> None:
        with _connect() as client:
            run_name, tags = f"HARDEN {policy_name}: {output.name}", {"mlflow.source.name": "segguard harden"}
            run = client.create_run(get_or_create_experiment(client), tags=tags, run_name=run_name)
            super().__init__(tracking_uri=client.tracking_uri, run_id=run.info.run_id, synchronous=True)
            self.link: RunLink = build_run_link(self.experiment, run)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with suppress(RunError), _connect():
            super().log_metrics(metrics, step)

    def finalize(self, status: str = "success") -> None:
        with suppress(RunError), _connect():
            super().finalize(status)

    def log_checks(self, parameters: Mapping[str, Any], before: Report, after: Report) -> None:
        """Add the results of the checks of the original and the hardened model."""
        parameters = {**collect_parameters(after), "original_sha256": before.run.model_sha256, **parameters}
        with _connect() as client:
            self.log_hyperparams({key: value for key, value in parameters.items() if value is not None})
            for prefix, report in (("before", before), ("after", after)):
                super().log_metrics({f"{prefix}/{key}": value for key, value in _collect_metrics(report).items()})
                client.set_tag(self.run_id, f"{prefix}.verdict", report.verdict)


def _connect() -> AbstractContextManager[Any]:
    return open_client("logging the training", RunError)


def _collect_metrics(report: Report) -> dict[str, float]:
    robust = {
        f"{sanitize_key(name)}/robust_miou": scenario.worst_case.robust_miou
        for name, scenario in report.scenarios.items()
    }
    return ({"clean_miou": report.clean.miou} if report.clean else {}) | robust
