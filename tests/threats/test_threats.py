"""The L∞, patch and corruption threats end to end: rules, replay, resume, transfer and the output formats."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import segguard
from segguard.attacks import ATTACKS, Attack
from segguard.policy import load_policy
from segguard.tracking.upload import collect_metrics
from tests.support import toys

BUDGETS = {
    "linf": {"epsilon": 35, "queries": 12},
    "patch": {"patch": 0.1, "queries": 12},
    "corruption": {"corruptions": ["low_light", "dead_pixels"], "severity": 5},
}
STRICT_THRESHOLDS = {"min_robust_miou": 0.95, "max_miou_drop": 0.02, "classes": {"person": {"min_robust_iou": 0.95}}}


def make_threat_policy(data, threat, thresholds, **scenario):
    scenarios = {"s": {"budget": BUDGETS[threat], "thresholds": thresholds, **scenario}}
    return toys.make_policy(data, critical_classes=["person"], report_only=False, scenarios=scenarios)


def replay_images(data):
    """Replay the check in `out`, and return each attack's images with their clean image and labels."""
    segguard.replay("out", model=toys.CountingModel(), device="cpu", save_images="images")
    paths = sorted(Path("images").rglob("*.png"))
    assert len(paths) == 2 * 3
    for path in paths:
        yield np.asarray(Image.open(path)).astype(int), *toys.generate_scene(int(path.stem))


@pytest.mark.parametrize("threat", BUDGETS)
def test_threat_causes_breaches_and_resumes_from_stored_results(threat, data, check):
    first = check(toys.CountingModel(), make_threat_policy(data, threat, STRICT_THRESHOLDS), deterministic=True)
    assert len(first.breaches) == 3 and first.scenarios["s"].threat == threat
    lenient = {"min_robust_miou": 0.001}
    resumed = check(toys.CountingModel(), make_threat_policy(data, threat, lenient), deterministic=True, resume=True)
    assert resumed.passed and resumed.reused_results == 3 * 2
    assert resumed.scenarios["s"].worst_case == first.scenarios["s"].worst_case
    assert all((image != clean).any() for image, clean, _ in replay_images(data))


@pytest.mark.parametrize("threat", BUDGETS)
def test_fail_fast_stops_at_the_first_breaching_attack(threat, data, check):
    report = check(toys.VulnerableModel(), make_threat_policy(data, threat, {"min_robust_miou": 0.99}), fail_fast=True)
    assert report.verdict == "fail" and report.upper_bounds and len(report.scenarios["s"].attacks) == 1


@pytest.mark.parametrize("access", ["gradients", "labels"])
def test_replayed_linf_perturbation_is_within_epsilon(access, data, check):
    assert (
        check(toys.CountingModel(), make_threat_policy(data, "linf", STRICT_THRESHOLDS, access=access))
        .scenarios["s"]
        .access
        == access
    )
    assert [abs(image - clean).max() for image, clean, _ in replay_images(data)] == [35] * 6


@pytest.mark.parametrize("access", ["gradients", "labels"])
def test_replayed_patch_is_one_square_outside_the_critical_class(access, data, check):
    assert (
        check(toys.CountingModel(), make_threat_policy(data, "patch", STRICT_THRESHOLDS, access=access))
        .scenarios["s"]
        .access
        == access
    )
    for image, clean, labels in replay_images(data):
        rows, columns = np.nonzero((image != clean).any(-1))
        box = labels[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
        assert box.shape == (13, 13) and not (box == 2).any()  # 13² is the most within a tenth of 40×48


def test_each_corruption_has_a_separate_metric(data, check):
    scenario = check(toys.VulnerableModel(), make_threat_policy(data, "corruption", STRICT_THRESHOLDS)).scenarios["s"]
    mious = {name: attack.robust_miou for name, attack in scenario.attacks.items()}
    assert list(mious) == ["low_light", "dead_pixels"] and len(set(mious.values())) == 2
    assert scenario.worst_case.robust_miou <= min(mious.values())
    page = Path("out/report.html").read_text()
    logged = {metric.key: metric.value for metric in collect_metrics(segguard.Report.load("out"))}
    for name, miou in mious.items():
        assert re.search(rf"<tr>\s*<t[dh][^>]*>{name}</t[dh]>\s*<td[^>]*>{miou:.3f}<", page)
        assert logged[f"s/attack/{name}/robust_miou"] == miou
    assert "(worst case)" in page and logged["s/robust_miou"] == scenario.worst_case.robust_miou


class NoiseSensitiveModel(toys.RobustModel):
    """Detects the person only while the mean distance of the pixels from the class colors is small."""

    def forward(self, images):
        logits = self.colour(images)
        colors = images.new_tensor(toys.COLORS / 255)[None, :, :, None, None]
        color_distance = (images[:, None] - colors).abs().sum(2, keepdim=True).amin(1).mean((2, 3), keepdim=True)
        return torch.cat([logits[:, :2], logits[:, 2:] - 100 * (color_distance - 0.07).relu()], dim=1)


@pytest.mark.parametrize("threat", BUDGETS)
def test_object_slice_and_regression_rules_detect_a_weaker_model(threat, data, check):
    rules = {"max_objects_lost": 0.5, "max_objects_regression": 0.5, "max_regression": 0.2, "max_iou_drop": 0.3}
    person_thresholds = {"classes": {"person": rules}}
    policy = make_threat_policy(
        data, threat, person_thresholds | {"min_clean_miou": 0.3, "slices": {"first": person_thresholds}}
    )
    policy["data"]["slices"] = {"first": "0*"}
    if threat == "corruption":
        policy["scenarios"]["s"]["budget"] = {"corruptions": ["sensor_noise"]}
    assert check(toys.RobustModel(), policy, first_baseline=True, output="base").passed
    report = check(NoiseSensitiveModel(), policy, baseline="base")
    assert len(report.breaches) == 2 * len(rules)
    assert report.scenarios["s"].worst_case.objects["person"].lost == 3


@pytest.mark.parametrize(("threat", "smaller"), [("linf", {"epsilon": 30}), ("patch", {"patch": 0.05})])
def test_onnx_model_accepts_decision_based_and_transferred_attacks(threat, smaller, data, check):
    pytest.importorskip("onnxruntime")
    torch.onnx.export(toys.VulnerableModel().eval(), (torch.rand(1, 3, 40, 48),), "toy.onnx", verbose=False)
    policy = make_threat_policy(data, threat, STRICT_THRESHOLDS)
    source = check(toys.VulnerableModel(), policy, output="source").scenarios["s"]
    policy["scenarios"]["s"]["access"] = "labels"
    transferred = check("toy.onnx", policy, transfer_from="source").scenarios["s"]
    assert (
        transferred.access == "labels"
        and transferred.attacks["auto"].robust_miou < transferred.attacks["noise"].robust_miou
    )
    assert transferred.worst_case.robust_miou <= source.worst_case.robust_miou
    policy["scenarios"]["s"]["budget"] = BUDGETS[threat] | smaller
    projected = check("toy.onnx", policy, transfer_from="source")
    assert transferred.attacks["transfer"].robust_miou < projected.scenarios["s"].attacks["transfer"].robust_miou < 0.99
    assert segguard.replay("out", device="cpu") == 0


@pytest.mark.parametrize(("threat", "key"), [("linf", "epsilon"), ("patch", "patch"), ("corruption", "severity")])
def test_calibrate_lowers_the_budget_until_the_model_passes(threat, key, data, arguments, command):
    budget = BUDGETS[threat]
    check_arguments = arguments(critical_classes=["person"], scenarios={"s": {"budget": budget, "score_at": []}})
    assert command("calibrate", "--model", "toy.pt", "--policy", "policy.yaml")[0] == 0
    calibrated = yaml.safe_load(Path("calibrated.yaml").read_text())["scenarios"]["s"]
    assert np.max(calibrated["budget"][key]) < budget[key]
    assert load_policy("calibrated.yaml").scenarios["s"].thresholds.classes["person"].min_robust_iou > 0.25
    assert command(*check_arguments, "--policy", "calibrated.yaml")[0] == 0


def create_shift_attack(levels):
    """Return a plugin that moves `levels` from green to blue, so that road is predicted as sky."""

    def search(task, settings):
        task.best = (task.image + torch.tensor([0, -levels, levels])).clamp(0, 255).byte()
        yield task.best

    return [Attack(search, threat="linf")]


def test_linf_plugin_is_limited_to_epsilon(data, check, monkeypatch):
    policy = make_threat_policy(data, "linf", STRICT_THRESHOLDS, attacks=["shift"])
    monkeypatch.setitem(ATTACKS, "shift", create_shift_attack(35))
    assert check(toys.VulnerableModel(), policy).scenarios["s"].attacks["shift"].iou["road"] < 0.6
    monkeypatch.setitem(ATTACKS, "shift", create_shift_attack(36))
    with pytest.raises(segguard.RunError, match="norm is 36, but epsilon=35 allows 35"):
        check(toys.VulnerableModel(), policy)


def test_patch_on_a_critical_class_raises_run_error(data, check, monkeypatch):
    def search(task, settings):
        row, column = task.protected.nonzero()[0]
        task.best = task.image.clone()
        task.best[row, column] = 0
        yield task.best

    monkeypatch.setitem(ATTACKS, "cover", [Attack(search, threat="patch")])
    with pytest.raises(segguard.RunError, match="covers 1 pixels of a critical class"):
        check(toys.VulnerableModel(), make_threat_policy(data, "patch", STRICT_THRESHOLDS, attacks=["cover"]))
