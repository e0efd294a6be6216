"""`--transfer-from` loses no perturbation, and more sources never turn a breach into a pass."""

import random
import shutil
from pathlib import Path

import pytest
import torch

from segguard import InputError, Report, RunError
from segguard.results.output_directory import find_retained_runs
from tests.support import toys

BUDGETS = {"sparsity": (0.002, 0.01, 0.05), "epsilon": (60, 90, 120), "patch": (0.01, 0.03, 0.1)}


def build_policy(data, budget, attack="noise", **fields):
    scenario = {"budget": budget, "attacks": [attack], "access": "labels", **fields}
    return toys.make_policy(data, scenarios={"s": scenario}, report_only="thresholds" not in fields)


def get_robust_miou(report):
    return report.scenarios["s"].worst_case.robust_miou


@pytest.fixture
def transfer_policy(data, check):
    """A policy that the model passes alone, and fails with the perturbations in `out`."""
    budget = {"sparsity": 0.02, "queries": 2}
    weak_miou = get_robust_miou(check(toys.VulnerableModel(), build_policy(data, budget)))
    strong_miou = get_robust_miou(check(toys.VulnerableModel(), build_policy(data, budget | {"queries": 30}, "weave")))
    assert strong_miou < weak_miou
    return build_policy(data, budget, thresholds={"min_robust_miou": (weak_miou + strong_miou) / 2})


@pytest.mark.parametrize("budget_key", BUDGETS)
def test_additional_sources_never_raise_robust_miou(budget_key, data, check):
    generator, sources = random.Random(budget_key), []
    for size in BUDGETS[budget_key]:
        sources.append(f"source-{size}")
        check(toys.VulnerableModel(), build_policy(data, {budget_key: size, "queries": 2}), output=sources[-1])
    policy = build_policy(data, {budget_key: BUDGETS[budget_key][-1], "queries": 2}) | {"seed": generator.randrange(99)}

    def measure_robust_miou(names):
        return get_robust_miou(check(toys.VulnerableModel(), policy, transfer_from=names))

    single_source_mious = [measure_robust_miou([source]) for source in sources]
    generator.shuffle(sources)
    pooled_miou = measure_robust_miou(sources)
    assert pooled_miou == pytest.approx(measure_robust_miou(sources[::-1]), abs=1e-12)
    assert pooled_miou <= min(single_source_mious) + 1e-12 and pooled_miou < max(single_source_mious)


def test_perturbations_survive_until_another_run_is_complete(transfer_policy, check, monkeypatch):
    expected_miou = get_robust_miou(Report.load("out"))
    with pytest.raises(InputError):
        check("mistyped.pth", transfer_policy, transfer_from="out")
    for image_count in ("0", "9", "12"):
        toys.CountingModel.image_count = 0
        monkeypatch.setenv("TOY_AFTER", image_count)
        monkeypatch.setenv("TOY_FAULT", "raise")
        with pytest.raises((InputError, RunError)):
            check(toys.FailingModel(), transfer_policy | {"seed": 1}, transfer_from="out")
    report = check(toys.VulnerableModel(), transfer_policy, transfer_from="out")
    assert report.verdict == "fail" and get_robust_miou(report) == pytest.approx(expected_miou)
    assert not find_retained_runs(Path("out"))


def test_incomplete_source_shows_a_breach_but_supports_no_pass(transfer_policy, data, check):
    shutil.copytree("out", "stopped")
    Report.load("out").model_copy(update={"upper_bounds": True}).save(Path("stopped"))
    subset = toys.write_scenes(Path("subset").resolve(), [(40, 48)])
    check(toys.VulnerableModel(), toys.make_policy(subset, ["noise"]), output="partial")
    assert check(toys.VulnerableModel(), transfer_policy, transfer_from="stopped").verdict == "fail"
    lenient_policy = toys.make_policy(data, ["noise"], thresholds={"min_robust_miou": 0.01})
    for source, cause in {"stopped": "stopped early", "partial": "covers 1 of 3 images"}.items():
        with pytest.raises(InputError, match=cause):
            check(toys.VulnerableModel(), lenient_policy, transfer_from=source)
        assert Report.load("out").verdict == "error"


class NumpyModel(toys.VulnerableModel):
    """Has no gradient."""

    def forward(self, images):
        return torch.from_numpy(super().forward(images).numpy(force=True))


@pytest.mark.parametrize(
    ("surrogate", "queries", "cause"),
    [
        (toys.VulnerableModel, 4, "half the mIoU drop.*Raise queries"),  # too few for `auto` to find the weakness
        (toys.VulnerableModel, 30, None),
        (toys.RobustModel, 2, "surrogate is not a surrogate of this model.*clean predictions"),
        (toys.SaturationFilterModel, 2, "surrogate is not a surrogate of this model.*pixels"),
        (toys.SaturationFilterModel, 4, "half the mIoU drop of the decision-based search"),
        (toys.SaturationFilterModel, 30, "half the mIoU drop of the decision-based search"),
    ],
)
def test_only_a_model_that_responds_like_the_target_is_a_surrogate(surrogate, queries, cause, data, check):
    """With more queries, `auto` finds weak perturbations of `SaturationFilterModel` that affect both models alike."""
    policy = toys.make_policy(data, ["auto"], queries=queries, thresholds={"min_robust_miou": 0.1})
    check(surrogate(), policy, output="surrogate")
    if cause is None:
        assert check(NumpyModel(), policy, transfer_from="surrogate").passed
    else:
        with pytest.raises(RunError, match=cause):
            check(NumpyModel(), policy, transfer_from="surrogate")
