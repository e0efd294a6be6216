"""`--baseline`: paired scoring, finding a run's model, partial overlap, and the export gate."""

import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import segguard
from segguard import InputError, Report, RunError
from segguard.commands.inputs import open_model
from segguard.config.options import Options
from segguard.policy import load_policy
from segguard.reporting.formatting import format_headline
from tests.support import toys

EXACT_RULES = {"max_regression": 0, "classes": {"person": {"max_regression": 0}}}
RULES = {"max_regression": 0.01, "min_clean_miou": 0.3}


class BiasedModel(toys.VulnerableModel):
    """Its weights decide whether it has the weakness of `VulnerableModel`, which does not show in clean images."""

    def __init__(self, is_vulnerable=False):
        super().__init__()
        self.register_buffer("max_value", torch.tensor(2.0 if is_vulnerable else 0.97))

    def forward(self, images):
        return super().forward(images * (images < self.max_value))


def make_policy(data, thresholds=RULES, attacks=("noise",), **settings):
    policy = toys.make_policy(data, attacks, **{"queries": 8, "thresholds": thresholds, **settings})
    policy["model"]["factory"] = f"{__name__}:BiasedModel"
    return policy


def save_weights(path, is_vulnerable):
    torch.save(BiasedModel(is_vulnerable).state_dict(), path)
    return path


def get_regression(report):
    return next(rule for _, rule in report.rules if rule.rule == "max_regression")


@pytest.mark.parametrize("seed", [1, 2])
def test_equal_weights_under_another_seed_have_no_regression(seed, data, check):
    model, policy = save_weights("old.pt", True), make_policy(data, EXACT_RULES, ["weave"])
    baseline = check(model, make_policy(data, EXACT_RULES | RULES, ["weave"]), first_baseline=True, output="base")
    report = check(model, policy | {"seed": seed}, baseline="base")
    assert report.scenarios["s"].attacks["weave"].iou != baseline.scenarios["s"].attacks["weave"].iou
    assert report.passed and report.baseline.paired and [rule.value for _, rule in report.rules] == [0, 0]


@pytest.mark.parametrize("is_file", [True, False])
def test_baseline_model_is_scored_on_both_models_perturbations(is_file, data, check):
    old = save_weights("old.pt", False) if is_file else BiasedModel()
    policy = make_policy(data, {"max_regression": 0.01}, ["weave"])
    report = check(save_weights("new.pt", True), policy, baseline=old, fail_fast=True)
    assert report.verdict == "fail" and report.baseline.paired and "transfer" in report.scenarios["s"].attacks
    expected = check(old, make_policy(data, None, ["weave"]), transfer_from="out", output="expected")
    robust_mious = [run.scenarios["s"].worst_case.robust_miou for run in (expected, report)]
    assert get_regression(report).change == pytest.approx(robust_mious, abs=1e-3)
    assert segguard.replay("out", device="cpu") == 0
    assert check(old, policy, baseline="new.pt").passed


def test_resume_reuses_the_baseline_models_search(data, check, monkeypatch):
    policy = toys.make_policy(data, queries=40, thresholds=RULES)
    check(toys.VulnerableModel(), policy, baseline=toys.CountingModel())
    first_count, toys.CountingModel.image_count = toys.CountingModel.image_count, 0
    assert check(toys.VulnerableModel(), policy, baseline=toys.CountingModel(), resume=True).passed
    assert toys.CountingModel.image_count <= first_count - 3 * 30


@pytest.mark.parametrize("location", ["latest.pt", "renamed.pt", "base/copy.pt", None])
def test_run_is_paired_only_if_its_model_is_found(location, data, check):
    policy = make_policy(data)
    check(save_weights("latest.pt", False), policy, first_baseline=True, output="base")
    Path("latest.pt").rename(location or "latest.deleted")
    report = check(save_weights("new.pt" if location == "latest.pt" else "latest.pt", True), policy, baseline="base")
    assert report.verdict == "fail" and report.baseline.paired == bool(location)
    assert ("one-sided" in format_headline(report)) == (location is None)


@pytest.mark.parametrize("change", ["settings", "hidden state", "results"])
def test_equal_weights_that_behave_differently_are_not_the_baseline(change, data, check, monkeypatch):
    policy = toys.make_policy(data, thresholds=RULES)
    check(BiasedModel(), policy, first_baseline=True, output="base")
    if change == "settings":
        policy["model"]["std"] = 0.999
    elif change == "results":
        shutil.rmtree("base/results")
    else:
        monkeypatch.setattr(BiasedModel, "forward", toys.VulnerableModel.forward)
    report = check(BiasedModel(), policy, baseline="base")
    assert not report.baseline.paired and report.passed == (change != "hidden state")


def test_report_cannot_name_the_code_that_builds_its_model(data, check):
    baseline = check(save_weights("old.pt", False), make_policy(data), first_baseline=True, output="base")
    Path("untrusted.py").write_text("open('marker', 'w').close()")
    baseline.run.policy["model"]["factory"] = "untrusted:build"
    baseline.save(Path("base"))
    assert not check(save_weights("new.pt", True), make_policy(data), baseline="base").baseline.paired
    assert not Path("marker").exists()


@pytest.mark.parametrize("is_paired", [True, False])
def test_images_that_only_one_run_has_are_left_out_and_named(is_paired, check):
    root = toys.write_scenes(Path("data").resolve(), [(40, 48)] * 4)
    for directory in ("images", "labels"):
        (root / directory / "0.png").rename(f"{directory}.png")
    policy = make_policy(root, critical_classes=["person"], thresholds=RULES | EXACT_RULES)
    check(save_weights("old.pt", False), policy, first_baseline=True, output="base")
    for directory in ("images", "labels"):
        Path(f"{directory}.png").rename(root / directory / "0.png")
        (root / directory / "3.png").unlink()
    if not is_paired:
        shutil.rmtree("base/results")
    report = check("old.pt", policy, baseline="base", transfer_from="base" if is_paired else ())
    assert report.passed and (report.baseline.added_images, report.baseline.removed_images) == (["0.png"], ["3.png"])
    assert "2 images left out" in format_headline(report) and "0.png" in " ".join(report.warnings)
    assert check(save_weights("new.pt", True), policy, baseline="base").verdict == "fail"
    Image.new("RGB", (48, 40)).save(root / "images/1.png")
    with pytest.raises(InputError, match=r"differ, starting with 1\.png"):
        check("old.pt", policy, baseline="base")


class ExtraClassModel(toys.VulnerableModel):
    """Inserts a class that it never predicts, which shifts the index of `person`."""

    def forward(self, images):
        scores = super().forward(images)
        return torch.cat([scores[:, :2], scores[:, :1] - 99, scores[:, 2:]], dim=1)


def test_added_class_is_left_out_and_removed_class_is_rejected(data, check):
    policy = make_policy(data, RULES | EXACT_RULES)
    check(save_weights("old.pt", True), policy, first_baseline=True, output="base")
    extended = policy | {"model": policy["model"] | {"classes": ["sky", "road", "sign", "person"]}}
    extended["data"] = policy["data"] | {"label_map": {2: 3}}
    report = check(ExtraClassModel(), extended, baseline="base")
    assert report.passed and report.baseline.paired and "the class 'sign'" in " ".join(report.warnings)
    assert get_regression(report).value == 0
    with pytest.raises(InputError, match="lacks 'sign'"):
        check("old.pt", policy, baseline="out", output="reverted")


@pytest.mark.parametrize("is_paired", [True, False])
def test_newly_gated_class_keeps_the_baseline(is_paired, data, check):
    check(save_weights("old.pt", True), make_policy(data), first_baseline=True, output="base")
    if not is_paired:
        shutil.rmtree("base/results")
    report = check("old.pt", make_policy(data, RULES | EXACT_RULES), baseline="base")
    (rule,) = (rule for _, rule in report.rules if rule.class_name)
    assert report.passed and rule.passed is (True if is_paired else None) and "'person'" in " ".join(report.warnings)


def test_looser_and_removed_thresholds_are_named_in_the_verdict(data, check):
    thresholds = {"min_clean_miou": 0.5, "min_robust_miou": 0.2, "max_miou_drop": 0.7, "max_regression": 0.01}
    check(BiasedModel(), make_policy(data, thresholds), first_baseline=True, output="base")
    thresholds = {"min_clean_miou": 0.6, "min_robust_miou": 0.1, "max_regression": 0.02}
    headline = format_headline(check(BiasedModel(), make_policy(data, thresholds), baseline="base"))
    for text in ("min_robust_miou from 0.2 to 0.1", "max_miou_drop removed", "max_regression from 0.01 to 0.02"):
        assert text in headline
    assert "min_clean_miou" not in headline


def test_error_while_scoring_the_baseline_is_no_pass(data, check, monkeypatch):
    policy = toys.make_policy(data, ["noise"], queries=2, thresholds=RULES)
    check(toys.VulnerableModel(), policy, baseline=toys.CountingModel())
    monkeypatch.setenv("TOY_AFTER", str(toys.CountingModel.image_count - 1))
    monkeypatch.setenv("TOY_FAULT", "raise")
    toys.CountingModel.image_count = 0
    with pytest.raises(RunError):
        check(toys.VulnerableModel(), policy, baseline=toys.FailingModel())
    assert get_regression(Report.load("out")).passed is None


def test_model_without_gradients_needs_a_baseline_that_is_its_surrogate(data, check):
    def predict_labels(image):
        return toys.VulnerableModel()(torch.from_numpy(image).permute(2, 0, 1)[None] / 255)[0].argmax(0)

    policy = toys.make_policy(data, ["auto"], queries=30, thresholds={"max_regression": 0.5})
    assert check(predict_labels, policy, baseline=toys.VulnerableModel()).passed
    with pytest.raises(RunError, match="not a surrogate"):
        check(predict_labels, policy, baseline=toys.RobustModel())
    with pytest.raises(RunError, match="half the mIoU drop of the decision-based search"):
        check(predict_labels, policy, baseline=toys.SaturationFilterModel())


def test_export_takes_classes_and_preprocessing_from_its_checkpoint(demo, command):
    checkpoint, root = demo[0], demo[0].parent / "scenes"
    values = (
        "data: {sample: 1}\nscenarios: {s: {budget: {sparsity: 0.01, queries: 3}, thresholds: {max_regression: 0}}}"
    )
    Path("policy.yaml").write_text(values)
    network = open_model(checkpoint, load_policy("policy.yaml", root).model, "folder", Options())[0].network
    width, height = Image.open(next(root.glob("images/*"))).size
    torch.export.save(torch.export.export(network, (torch.rand(1, 3, height, width),)), "export.pt2")
    command_line = ["check", "--model", "export.pt2", "--policy", "policy.yaml", "--data", root, "--no-mlflow"]
    assert command(*command_line, "--first-baseline")[0] == 2
    code, output = command(*command_line, "--baseline", checkpoint)
    assert code == 0, output
    assert Report.load("reports").run.preprocessing_from == str(checkpoint)
    assert command("replay", "reports")[0] == 0


def test_other_object_settings_cannot_hide_a_paired_regression(data, check):
    policy = make_policy(data, RULES | {"classes": {"person": {"max_objects_regression": 0.1}}})
    check(BiasedModel(), policy, first_baseline=True, output="base")
    with pytest.raises(InputError, match="counts objects differently"):
        check(BiasedModel(), policy | {"objects": {"found": 0.2}}, baseline="base")
