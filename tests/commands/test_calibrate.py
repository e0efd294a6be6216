"""`calibrate`: its budget, its thresholds, its cost, and the policy file that it writes."""

from pathlib import Path

import pytest
import torch

from segguard import Report
from segguard.config.options import Options
from segguard.policy import load_policy
from tests.support import toys

CALIBRATE = ["calibrate", "--model", "toy.pt", "--policy", "policy.yaml"]


def test_thresholds_pass_for_new_seeds_and_fail_at_a_larger_budget(arguments, command):
    check_arguments = [*arguments(critical_classes=["person"]), "--policy", "calibrated.yaml"]
    assert command(*CALIBRATE)[0] == 0
    scenario = load_policy("calibrated.yaml").scenarios["s"]
    person = scenario.thresholds.classes["person"]
    assert scenario.budget.sparsity == 0.005 and person.min_robust_iou > 0.3 and person.min_robust_object_recall >= 0.5
    for seed in (10, 11):
        assert command(*check_arguments, "--set", f"seed={seed}")[0] == 0
    larger_budget = "scenarios.s.budget={sparsity: 0.05, class_sparsity: 0.05}"
    assert command(*check_arguments, "--set", larger_budget)[0] == 1


@pytest.mark.parametrize("budget", [{"pixels": 1, "queries": 60}, {"epsilon": 1, "queries": 20}], ids=str)
def test_calibration_costs_at_most_three_checks(budget, arguments, command):
    scenarios = {"s": {"budget": budget, "attacks": ["auto"]}}
    check_arguments = arguments("CountingModel", critical_classes=["person"], scenarios=scenarios)
    assert command(*CALIBRATE)[0] == 0
    calibration_count, toys.CountingModel.image_count = toys.CountingModel.image_count, 0
    assert command(*check_arguments, "--policy", "calibrated.yaml")[0] == 0
    validation_count = 60  # of the two evaluations without a search
    assert calibration_count <= 3 * toys.CountingModel.image_count + validation_count


def test_no_policy_is_written_without_a_meaningful_budget(arguments, command):
    scenarios = {"s": {"budget": {"sparsity": 0.05, "class_sparsity": 1, "queries": 20}, "attacks": ["auto"]}}
    arguments(critical_classes=["person"], scenarios=scenarios)
    exit_code, printed = command(*CALIBRATE, "--set", f"model.factory={__name__}:SinglePixelModel")
    assert exit_code == 2 and "no budget" in printed and "person" in printed and not Path("calibrated.yaml").exists()


class SinglePixelModel(toys.VulnerableModel):
    """One pixel that is much brighter than the person makes it predict the person everywhere."""

    def forward(self, images):
        logits = super().forward(images)
        trigger = (images.mean(1, keepdim=True).amax((2, 3), keepdim=True) - 0.96).relu()
        return torch.cat([logits[:, :2], logits[:, 2:] + 1000 * trigger], dim=1)


@pytest.mark.parametrize(("minutes", "expected_exit_code"), [(100, 3), (450, 0)])
def test_calibration_keeps_to_its_time_limit(minutes, expected_exit_code, arguments, command, monkeypatch):
    """Each image that the model sees takes one minute."""
    monkeypatch.setattr(
        Options, "remaining_seconds", property(lambda _: 60 * (minutes - toys.CountingModel.image_count))
    )
    scenarios = {"s": {"budget": {"epsilon": 1, "queries": 60}, "attacks": ["auto"]}}
    arguments("CountingModel", critical_classes=["person"], scenarios=scenarios)
    exit_code, printed = command(*CALIBRATE, "--max-minutes", minutes)
    assert exit_code == expected_exit_code and toys.CountingModel.image_count < minutes + 60, printed
    assert Path("calibrated.yaml").exists() == (exit_code == 0)
    assert ("may pass too" if exit_code == 0 else "--max-minutes 100") in printed


def test_comments_inheritance_and_regression_rules_are_kept(arguments, command):
    thresholds = {"max_miou_drop": 0.01, "max_regression": 0.02}
    waiver = {"threshold": 0.5, "reason": "retraining", "owner": "perception", "expires": "2999-01-01"}
    waivers = [waiver | {"rule": f"s/{key}"} for key in thresholds]
    check_arguments = arguments(critical_classes=["person"], attacks=["noise"], thresholds=thresholds, waivers=waivers)
    Path("policy.yaml").rename("base.yaml")
    lines = [
        "# Owned by perception.",
        "extends: base.yaml",
        "scenarios:",
        "  s:",
        "    budget:",
        "      queries: 5  # quick",
    ]
    Path("policy.yaml").write_text("\n".join(lines))
    exit_code, printed = command(*CALIBRATE, "--output", "gates/p.yaml", "--set", "seed=3")
    assert exit_code == 0 and "removed max_miou_drop: 0.01" in printed

    text, policy = Path("gates/p.yaml").read_text(), load_policy("gates/p.yaml")
    assert "# Owned by perception.\n" in text and "      queries: 5  # quick\n" in text and "factory" not in text
    thresholds = policy.scenarios["s"].thresholds
    assert (thresholds.max_miou_drop, thresholds.max_regression, policy.seed) == (None, 0.02, 3)
    assert [waiver.rule for waiver in policy.waivers] == ["s/max_regression"]
    assert command(*check_arguments, "--policy", "gates/p.yaml", "--first-baseline")[0] == 0
    assert Report.load("out").run.policy["data"]["root"] == load_policy("policy.yaml").data.root
