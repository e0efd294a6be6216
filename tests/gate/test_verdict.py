"""Rules, verdicts, baselines and --fail-fast."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from segguard import InputError, RunError, evaluation
from segguard.data.layouts import CITYSCAPES_CLASSES
from tests.support import toys
from tests.support.paths import ROOT


@pytest.mark.parametrize(
    "thresholds",
    [
        {"min_robust_miou": 0.75},
        {"max_miou_drop": 0.1, "min_clean_miou": 0.5},
        {"classes": {"Person": {"min_robust_iou": 0.5}}},
        {"classes": {"person": {"max_iou_drop": 0.2, "min_clean_iou": 0.5}}},
    ],
    ids=str,
)
def test_robust_rule_is_breached_only_by_the_vulnerable_model(thresholds, arguments, command):
    exit_code, output = command(*arguments("VulnerableModel", sparsity=0.03, thresholds=thresholds))
    report = json.loads(Path("out/report.json").read_text())
    rule = report["scenarios"]["s"]["rules"][-1]
    assert (exit_code, report["verdict"], rule["passed"], report["clean"]["miou"]) == (1, "fail", False, 1)
    (row,) = (line for line in output.splitlines() if line.startswith("BREACHED"))
    assert all(cell in row for cell in (rule["kind"], f"{rule['value']:.3f}", f" {rule['threshold']:g} "))
    assert rule["interval"][0] <= rule["value"] <= rule["interval"][1]
    assert command(*arguments("RobustModel", sparsity=0.007, thresholds=thresholds))[0] == 0


def test_worst_case_is_a_lower_bound_of_every_attack_and_counts_selections(data, check):
    report = check(
        toys.VulnerableModel(), toys.make_policy(data, ["noise", "segpar", "weave"], critical_classes=["road"])
    )
    result = report.scenarios["s"]
    for attack in result.attacks.values():
        for point in attack.curve:
            assert result.worst_case.robust_miou <= point.robust_miou
            assert all(result.worst_case.iou[name] <= value for name, value in point.iou.items())
    assert result.worst_case.wins == {"weave": 3}
    assert list(result.worst_case.turned_into["road"]) == ["person"]


def test_threshold_inside_the_confidence_interval_is_marked_close(data, check):
    value = check(toys.VulnerableModel(), toys.make_policy(data)).scenarios["s"].worst_case.robust_miou
    report = check(toys.VulnerableModel(), toys.make_policy(data, thresholds={"min_robust_miou": value}))
    flags = [(rule.passed, rule.close, rule.cannot_fail) for rule in report.scenarios["s"].rules]
    assert flags == [(True, True, False)]


class UnusedClassModel(toys.VulnerableModel):
    def forward(self, images):
        logits = super().forward(images)
        return torch.cat([logits, logits[:, :1] - 99], dim=1)


def test_absent_class_has_null_iou_and_its_rule_is_rejected(data, check):
    model = toys.MODEL | {"classes": [*toys.CLASSES, "train"]}
    report = check(UnusedClassModel(), toys.make_policy(data, model=model, critical_classes=["train"]))
    assert report.clean.miou == 1 and report.clean.iou["train"] is report.scenarios["s"].worst_case.iou["train"] is None
    with pytest.raises(InputError, match="no image in the sample"):
        check(
            UnusedClassModel(),
            toys.make_policy(data, model=model, thresholds={"classes": {"train": {"max_iou_drop": 0.1}}}),
        )


def test_class_with_zero_pixel_cap_is_reported_and_its_rule_is_rejected(data, check):
    report = check(toys.VulnerableModel(), toys.make_policy(data, sparsity=0.003, critical_classes=["person", "road"]))
    assert report.scenarios["s"].too_small == {"person": 1, "road": 0}
    with pytest.raises(InputError, match="largest region"):
        check(
            toys.VulnerableModel(),
            toys.make_policy(data, sparsity=0.003, thresholds={"classes": {"person": {"max_iou_drop": 0.1}}}),
        )


@pytest.mark.parametrize(
    ("model", "message"),
    [({"std": 1 / 255}, "no better than chance"), ({"classes": list("abcd")}, "3 channels but has 4 class names")],
)
def test_misconfigured_model_is_rejected_before_any_attack(model, message, data, check):
    with pytest.raises(InputError, match=message):
        check(toys.CountingModel(), toys.make_policy(data, model=toys.MODEL | model, thresholds={"max_miou_drop": 0.1}))
    assert toys.CountingModel.image_count <= 12


def test_every_output_format_states_missing_annotations(data, check):
    policy = toys.make_policy(data, thresholds={"min_robust_miou": 0.1})
    policy["data"] |= {"ground_truth": "prediction", "labels": "nowhere"}
    report = check(toys.RobustModel(), policy)
    assert report.clean.miou == 1 and report.ground_truth == "prediction"
    assert all("no annotations" in Path("out", name).read_text() for name in ("report.html", "summary.md", "junit.xml"))


@pytest.mark.parametrize("minimum", [0.1, 0.45, 0.55, 0.65, 0.99])
def test_fail_fast_agrees_with_the_full_run(minimum, data, check):
    policy = toys.make_policy(data, ["segpar", "noise", "weave"], queries=100, thresholds={"min_robust_miou": minimum})
    full, fast = check(toys.VulnerableModel(), policy), check(toys.VulnerableModel(), policy, fail_fast=True)
    assert fast.verdict == full.verdict and fast.rounds == full.rounds[: len(fast.rounds)]
    assert fast.scenarios["s"].worst_case.robust_miou >= full.scenarios["s"].worst_case.robust_miou
    if fast.passed:
        assert toys.extract_metrics(fast) == toys.extract_metrics(full) and not fast.upper_bounds


def test_fail_fast_rejects_a_clear_breach_with_few_queries(data, check):
    policy = toys.make_policy(data, ["segpar", "weave"], queries=1000, thresholds={"min_robust_miou": 0.75})
    report = check(toys.CountingModel(), policy, fail_fast=True)
    assert report.verdict == "fail" and report.upper_bounds and toys.CountingModel.image_count < 0.02 * 3 * 2000
    assert "upper bounds" in Path("out/summary.md").read_text()


def test_regression_is_the_baseline_metric_minus_the_current_one(data, check):
    rules = {"max_regression": 0.05, "classes": {"road": {"max_regression": 0.05}}}
    baseline = check(toys.RobustModel(), toys.make_policy(data, critical_classes=["road"]), output="base")
    with pytest.raises(InputError, match="no baseline"):
        check(toys.RobustModel(), toys.make_policy(data, thresholds=rules))
    same = check(toys.RobustModel(), toys.make_policy(data, thresholds=rules), baseline="base/report.json")
    assert same.passed and same.scenarios["s"].rules[0].interval == (0, 0)
    worse = check(toys.VulnerableModel(), toys.make_policy(data, thresholds=rules), baseline="base")
    regression = baseline.scenarios["s"].worst_case.robust_miou - worse.scenarios["s"].worst_case.robust_miou
    assert len(worse.breaches) == 2 and worse.breaches[0][1].value == pytest.approx(regression)
    for change in ({"queries": 20}, {"attacks": ["noise"]}, {"data": {"root": str(data), "sample": 2}}):
        with pytest.raises(InputError, match="not comparable"):
            check(toys.RobustModel(), toys.make_policy(data, thresholds=rules, **change), baseline="base")


class RoundingModel(toys.VulnerableModel):
    def forward(self, images):
        return super().forward((images * 255).round() / 255)


class DetachedModel(toys.VulnerableModel):
    def forward(self, images):
        return super().forward(images.detach())


class NegatedGradientModel(toys.VulnerableModel):
    def forward(self, images):
        return super().forward(2 * images.detach() - images)  # the same labels, the opposite gradient


def test_rounding_and_detaching_do_not_weaken_an_attack(data, check):
    reports = [
        check(toy(), toys.make_policy(data, ["pgd0"])) for toy in (toys.VulnerableModel, RoundingModel, DetachedModel)
    ]
    expected, *actual = (report.scenarios["s"].worst_case.robust_miou for report in reports)
    assert expected < 0.9 and actual == pytest.approx([expected] * 2, abs=0.02)


def test_zero_gradient_is_an_error_and_weak_attacks_are_warnings(data, check, monkeypatch):
    monkeypatch.setattr(evaluation, "validate_gradients", lambda *_: "exact")  # validation misses an invalid gradient
    with pytest.raises(RunError, match=r"zero"):
        check(RoundingModel(), toys.make_policy(data, ["pgd0"]))
    warnings = " ".join(
        check(
            NegatedGradientModel(), toys.make_policy(data, [{"name": "noise", "kind": "hot"}, "weave", "spgd"])
        ).warnings
    )
    assert (
        "decision-based weave is stronger than the white-box spgd" in warnings
        and "spgd is weaker than noise" in warnings
    )


class CityscapesModel(toys.CountingModel):
    def forward(self, images):
        super().forward(images)
        return -(images[:, :1] * 255 - 13 * torch.arange(19).view(1, -1, 1, 1)).abs()


def test_the_pull_request_policy_takes_at_most_2000_forward_passes(check):
    labels = np.arange(19, dtype=np.uint8).repeat(4)[None].repeat(64, axis=0)
    for directory, suffix, pixels in (("leftImg8bit", "", 13 * labels), ("gtFine", "_labelTrainIds", labels)):
        Path(directory, "val").mkdir(parents=True)
        for index in range(20):
            Image.fromarray(pixels).save(f"{directory}/val/{index}_{directory}{suffix}.png")
    policy = yaml.safe_load((ROOT / "policies/pull-request.yaml").read_text()) | {"model": {"mean": 0, "std": 1}}
    report = check(CityscapesModel(), policy, data=".")
    assert report.passed and tuple(report.clean.iou) == CITYSCAPES_CLASSES
    assert 1000 < toys.CountingModel.image_count <= 2000
