"""The trend of each rule over earlier MLflow runs, and the metrics that decide a gate."""

from pathlib import Path

import pytest

from segguard import Report
from segguard.tracking.upload import collect_metrics
from tests.support import toys


def make_policy(data, threshold=0.1, queries=4):
    thresholds = {"classes": {"person": {"min_robust_iou": threshold}}}
    scenarios = {
        "gated": {"budget": {"sparsity": 0.02, "queries": queries}, "attacks": ["noise"], "thresholds": thresholds},
        "ungated": {"budget": {"sparsity": 0.5, "queries": 1}, "attacks": ["noise"]},
    }
    return toys.make_policy(data, report_only=False, scenarios=scenarios, critical_classes=["person"])


def test_trend_has_the_earlier_complete_runs_with_the_same_budgets(data, check, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    models = toys.RobustModel(), toys.VulnerableModel()
    earlier_reports = [check(model, make_policy(data), mlflow=True) for model in models]
    assert check(models[1], make_policy(data, queries=5), mlflow=True).trend == []
    assert check(models[0], make_policy(data, threshold=0.999), mlflow=True, fail_fast=True).upper_bounds

    check(models[1], make_policy(data, threshold=0.2), mlflow=True)
    report, values = Report.load("out"), [earlier.rules[0][1].value for earlier in earlier_reports]
    assert report.get_earlier_values(*report.rules[0]) == values and values[0] != values[1]
    assert "{:.3f} → {:.3f}".format(*values) in Path("out/summary.md").read_text()
    assert "{:.3f}, {:.3f}, <b>".format(*values) in Path("out/report.html").read_text()


def test_headline_metrics_ignore_a_scenario_without_rules(data, check):
    report = check(toys.VulnerableModel(), make_policy(data))
    gated, ungated = (scenario.worst_case for scenario in report.scenarios.values())
    metrics = {metric.key: metric.value for metric in collect_metrics(report)}
    assert metrics["_headline/lowest_robust_miou"] == gated.robust_miou > ungated.robust_miou
    assert metrics["_rules/gated/person/min_robust_iou"] == gated.iou["person"]
    assert metrics["_headline/largest_iou_drop/person"] == pytest.approx(
        report.clean.iou["person"] - gated.iou["person"]
    )
