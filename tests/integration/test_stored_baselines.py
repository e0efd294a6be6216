"""Stored results, whether resumed, compared with or transferred from, are never taken on trust."""

import shutil
from pathlib import Path

import pytest
import torch

import segguard
from segguard import InputError, Report
from segguard.policy import load_policy
from tests.support import toys
from tests.support.paths import STORED

REGRESSION = {"max_regression": 0.05}
CLEAN_MINIMUM = {"min_clean_miou": 0.3}
WEAK = {"on": False}  # state that no fingerprint can see


class Switched(toys.VulnerableModel):
    def forward(self, images):
        return super().forward(images) if WEAK["on"] else self.colour(images)


class WeakOnlyUnderAttack(toys.VulnerableModel):
    def forward(self, images):
        return super().forward(images if WEAK["on"] else images * (images < 0.99))


@pytest.mark.parametrize("model", [Switched, WeakOnlyUnderAttack])
def test_resume_notices_a_change_that_no_hash_shows(model, data, check, monkeypatch):
    policy = toys.make_policy(data, sparsity=0.03, thresholds={"min_robust_miou": 0.7})
    assert check(model(), policy).passed
    assert check(model(), policy, resume=True).reused_results == 3
    monkeypatch.setitem(WEAK, "on", True)
    report = check(model(), policy, resume=True)
    assert (report.verdict, report.reused_results) == ("fail", 0) and "no longer gives" in report.warnings[0]


def test_a_released_folder_resumes(check):
    shutil.copytree(STORED / "check", "out")
    stored = Report.load("out")
    policy = load_policy(STORED / "policy.yaml", overrides=["scenarios.sparse.budget.class_area_source=prediction"])
    report = check(STORED / "toy.safetensors", policy, resume=True)
    assert report.clean == stored.clean
    assert report.scenarios["sparse"].attacks["noise"].iou == stored.scenarios["sparse"].attacks["noise"].iou


@pytest.mark.parametrize("baseline", ["out", "out/report.json", "out/../out/report.previous.json"])
def test_a_run_never_replaces_its_own_baseline(baseline, data, check):
    for _ in range(2):
        check(toys.RobustModel(), toys.make_policy(data))
    before = Path("out/report.json").read_bytes()
    with pytest.raises(InputError, match="its own baseline"):
        check(toys.VulnerableModel(), toys.make_policy(data, thresholds=REGRESSION), baseline=baseline)
    assert Path("out/report.json").read_bytes() == before


def test_a_first_baseline_needs_no_second_policy(data, check):
    policy = toys.make_policy(data, thresholds=REGRESSION | CLEAN_MINIMUM)
    first = check(toys.RobustModel(), policy, first_baseline=True, output="base")
    assert first.passed and first.scenarios["s"].rules[-1].passed is None
    report = check(toys.VulnerableModel(), policy, baseline="base")
    rule = report.scenarios["s"].rules[-1]
    robust = [each.scenarios["s"].worst_case.robust_miou for each in (first, report)]
    assert rule.passed is False and rule.change == pytest.approx(robust) and report.baseline.id == first.run.id
    assert rule.clean_change == (first.clean.miou, report.clean.miou)


def test_a_baseline_of_another_attack_version_is_refused(data, check):
    baseline = check(toys.RobustModel(), toys.make_policy(data), output="base")
    baseline.scenarios["s"].attacks["weave"].version += 1
    baseline.save(Path("base"))
    with pytest.raises(InputError, match="made with version"):
        check(toys.RobustModel(), toys.make_policy(data, thresholds=REGRESSION), baseline="base")


def test_a_deeply_nested_baseline_is_bad_input(data, check):
    Path("deep.json").write_text('{"schema_version": 1, "run": ' + "[" * 100_000 + "]" * 100_000 + "}")
    with pytest.raises(InputError, match="not a complete segguard report"):
        check(toys.RobustModel(), toys.make_policy(data, thresholds=REGRESSION), baseline="deep.json")


def function_model(image):
    return toys.VulnerableModel()(torch.from_numpy(image).permute(2, 0, 1)[None] / 255)[0].argmax(0)


def test_transfer_hands_a_checkpoints_failures_to_its_export(data, check):
    source = check(toys.VulnerableModel(), toys.make_policy(data, ["spgd"]), output="source").scenarios["s"].worst_case
    weak = toys.make_policy(data, [{"name": "noise", "kind": "dead"}], thresholds={"min_robust_miou": 0.8})
    assert check(function_model, weak).passed
    report = check(function_model, weak, transfer_from=["source"])
    transfer = report.scenarios["s"].attacks["transfer"]
    assert report.verdict == "fail" and report.scenarios["s"].worst_case.robust_miou <= source.robust_miou
    assert 2 <= transfer.queries <= 4 and report.run.total_queries == 3 * (1 + transfer.queries)
    assert segguard.replay("out", model=function_model, device="cpu") == 0

    again = check(function_model, weak, transfer_from="out")  # last night's folder is today's
    assert again.scenarios["s"].worst_case.robust_miou == report.scenarios["s"].worst_case.robust_miou


def test_transfer_is_fitted_to_a_smaller_budget(data, check):
    check(toys.VulnerableModel(), toys.make_policy(data, sparsity=0.05), output="source")
    report = check(toys.VulnerableModel(), toys.make_policy(data, ["noise"], sparsity=0.01), transfer_from=["source"])
    assert 0.005 < report.scenarios["s"].attacks["transfer"].sparsity <= 0.01


def test_a_regression_leaves_transfer_out_on_both_sides(data, check):
    check(toys.VulnerableModel(), toys.make_policy(data, ["spgd"]), output="source")
    policy = toys.make_policy(data, [{"name": "noise", "kind": "dead"}], thresholds=REGRESSION | CLEAN_MINIMUM)
    check(toys.VulnerableModel(), policy, first_baseline=True, output="plain")
    check(toys.VulnerableModel(), policy, first_baseline=True, output="helped", transfer_from=["source"])
    for baseline, sources in (("plain", ["source"]), ("helped", [])):
        report = check(toys.VulnerableModel(), policy, baseline=baseline, transfer_from=sources)
        assert report.scenarios["s"].rules[-1].value == 0


def test_a_source_with_nothing_to_transfer_is_refused(data, check, tmp_path):
    other = toys.write_scenes(tmp_path / "other", [(48, 48)])
    check(toys.VulnerableModel(), toys.make_policy(other), output="source")
    with pytest.raises(InputError, match="nothing to transfer"):
        check(toys.VulnerableModel(), toys.make_policy(data), transfer_from=["source"])
