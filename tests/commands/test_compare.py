"""`segguard compare`."""

import json
from pathlib import Path

import pytest
import torch
import yaml

from segguard import Report
from segguard.reporting.comparison import compare_reports
from tests.support import toys


@pytest.fixture
def compare_arguments(tmp_path):
    """A vulnerable model, a copy of it and a robust one, on six images."""
    root = toys.write_scenes(tmp_path / "six", [(40, 48)] * 6)
    policy = toys.make_policy(root, queries=8, critical_classes=["person"], thresholds={"max_regression": 0.1})
    Path("policy.yaml").write_text(yaml.safe_dump(policy))
    for name, model in (
        ("old", toys.VulnerableModel()),
        ("<b>same", toys.VulnerableModel()),
        ("new", toys.RobustModel()),
    ):
        torch.export.save(torch.export.export(model.eval(), (torch.rand(1, 3, 40, 48),)), f"{name}.pt2")
    return ["compare", "--policy", "policy.yaml", "--output", "out", "--device", "cpu", "--no-mlflow"]


def test_only_significant_differences_are_marked(compare_arguments, command):
    code, output = command(*compare_arguments, "--model", "old.pt2", "--model", "new.pt2", "--model", "<b>same.pt2")
    assert code == 0, output
    rows = {(row["class_name"], row["figure"]): row for row in json.loads(Path("out/compare.json").read_text())["rows"]}
    reports = {name: Report.load(f"out/{name}") for name in ("old", "new")}
    robust = {name: report.scenarios["s"].worst_case.robust_miou for name, report in reports.items()}
    gain, same = (rows[None, "robust mIoU"]["differences"][name] for name in ("new", "<b>same"))
    assert gain["value"] == pytest.approx(robust["new"] - robust["old"]) and gain["real"] and not same["real"]
    assert rows[None, "clean mIoU"]["differences"]["new"]["interval"][1] < 0
    assert rows["person", "share of objects kept"]["values"]["old"] == 1
    assert all("transfer" in report.scenarios["s"].attacks for report in reports.values())
    assert all(report.verdict == "error" and report.is_complete for report in reports.values())  # no rule was tested
    page = Path("out/compare.html").read_text()
    assert "yes, better" in page and "<b>same" not in page
    assert f"{gain['value']:+.3f}" in output and max(map(len, output.splitlines())) <= 100
    for text in (" ".join(output.split()), page, Path("out/compare.md").read_text()):
        assert text.count("ERROR: no verdict") == 3 and "It has no verdict." in text and "Reused" not in text


def test_bad_input_is_rejected_before_any_attack(compare_arguments, command):
    assert command(*compare_arguments, "--model", "old.pt2")[0] == 2
    assert command(*compare_arguments, "--model", "old.pt2", "--model", "old.pt2")[0] == 2
    assert (
        command(*compare_arguments, "--model", "old.pt2", "--model", "missing.pt2")[0] == 2
        and not Path("out/old").exists()
    )
    Path("out").mkdir(exist_ok=True)
    Path("out/compare.md").write_text("mine")
    assert command(*compare_arguments, "--model", "old.pt2", "--model", "new.pt2")[0] == 2
    assert Path("out/compare.md").read_text() == "mine"


@pytest.mark.parametrize(("removed_count", "is_significant"), [(1, False), (100, True)])
def test_consistent_difference_is_significant_only_above_rounding(removed_count, is_significant, tmp_path, check):
    root = toys.write_scenes(tmp_path / "large", [(80, 96)] * 6)
    reference = check(toys.VulnerableModel(), toys.make_policy(root, ["noise"], queries=2))
    other = reference.model_copy(deep=True)
    for image_counts in other.clean_counts:
        image_counts[0][0] -= removed_count
    row = compare_reports({"a": reference, "b": other}, {"a": "a", "b": "b"}).rows[0]
    assert row.differences["b"].interval[1] < 0 and row.differences["b"].real is is_significant
