"""Query counting, budget validation, the fast path and resuming."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import segguard
from segguard import InputError, Report, RunError
from segguard.attacks import ATTACKS, Attack, Extra, Gradient, painted
from segguard.attacks.sample import make_sample
from segguard.engine.precision import ATTACKED_REPEATS
from segguard.threats import Perturbation, parse_budget
from tests.support import toys
from tests.support.paths import ROOT


def exceed_pixel_budget(task, _):
    task.best = painted(task.image, torch.arange(task.regions.limit + 3), task.corners(task.regions.limit + 3))
    yield task.best


def exceed_class_cap(task, _):
    pixels = (task.regions.group == 2).nonzero()[: task.regions.caps[2] + 1, 0]
    task.extras.append(Extra(painted(task.image, pixels, task.corners(len(pixels))), 2))
    yield task.image


def exceed_query_budget(task, _):
    for _ in range(task.queries + 1):
        yield task.image


def modify_clean_image(task, _):
    task.image.zero_()
    yield task.image


def request_gradient(task, _):
    assert task.truth is None
    yield Gradient(task.image.float(), torch.sum)


def submit_float_image(task, _):
    task.best = task.image + 0.4
    yield task.image


def make_no_query(task, _):
    yield from ()


@pytest.mark.parametrize(
    ("search", "message"),
    [
        (exceed_pixel_budget, "over budget"),
        (exceed_class_cap, "6 pixels of class 2, of 5 allowed"),
        (exceed_query_budget, "budget of 30 queries"),
        (modify_clean_image, "over budget"),
        (request_gradient, "other than a 3-channel 8-bit"),
        (submit_float_image, "other than a 3-channel 8-bit"),
        (make_no_query, "no query and changed no pixel"),
    ],
)
def test_attack_that_violates_its_contract_is_rejected(search, message, data, check, monkeypatch):
    monkeypatch.setitem(ATTACKS, "pixle", [Attack(search)])
    with pytest.raises(RunError, match=message):
        check(toys.VulnerableModel(), toys.make_policy(data, ["pixle"], thresholds={"min_robust_miou": 0.1}))
    report = Report.load("out")
    assert report.verdict == "error" and not report.scenarios["s"].attacks
    assert report.scenarios["s"].rules[0].passed is None


@given(st.integers(0, 10**6), st.integers(0, 40), st.integers(0, 100))
def test_budget_validation_matches_pixel_counts(seed, percent, class_percent):
    rng = np.random.default_rng(seed)
    labels, mask = rng.integers(3, size=(10, 10)), rng.random((10, 10)) < rng.random() / 4
    image = torch.zeros(10, 10, 3, dtype=torch.uint8)
    attacked = image.clone()
    attacked[..., seed % 3] = torch.from_numpy(mask)
    is_within_budget = mask.sum() <= percent and all(
        100 * mask[labels == k].sum() <= class_percent * (labels == k).sum() for k in range(3)
    )
    frame = make_sample("x", image, torch.from_numpy(labels), None, 3).frame
    threat = parse_budget({"sparsity": percent / 100, "class_sparsity": class_percent / 100, "queries": 1})
    assert (threat.excess(Perturbation(frame.image, attacked.numpy()), frame) is None) == is_within_budget
    projected = threat.project(attacked.numpy(), frame)
    assert threat.excess(Perturbation(frame.image, projected), frame) is None
    assert np.array_equal(projected, attacked) == is_within_budget


def install_documented_plugin(name, monkeypatch):
    """Install a module of docs/python.md with the entry points that follow it."""
    page = (ROOT / "docs/python.md").read_text()
    code, entries = re.search(rf"```python\n(# {name}.py.*?)```.*?```toml\n(.*?)```", page, re.S).groups()
    Path(f"{name}.py").write_text(code)
    Path(f"{name}-1.dist-info").mkdir()
    Path(f"{name}-1.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1")
    Path(f"{name}-1.dist-info/entry_points.txt").write_text(re.sub(r'project.entry-points.|"', "", entries))
    monkeypatch.syspath_prepend(Path.cwd())


def test_documented_threat_plugin_runs(data, check, monkeypatch):
    install_documented_plugin("band", monkeypatch)
    scenario = {"budget": {"band": 4, "queries": 20}, "thresholds": {"min_robust_miou": 0.99}}
    policy = toys.make_policy(data, scenarios={"s": scenario}, report_only=False)
    report = check(toys.VulnerableModel(), policy)
    assert report.verdict == "fail" and report.scenarios["s"].attacks["dead_band"].sparsity == pytest.approx(0.1)
    assert "a band of 4 rows" in Path("out/summary.md").read_text()
    assert segguard.replay("out", model=toys.VulnerableModel(), device="cpu") == 0
    scenario["budget"]["band"] = 2
    assert check(toys.VulnerableModel(), policy, transfer_from="out").scenarios["s"].attacks[
        "transfer"
    ].sparsity == pytest.approx(0.05)


def test_documented_attack_plugin_runs(data, check, monkeypatch):
    install_documented_plugin("stripes", monkeypatch)
    report = check(toys.VulnerableModel(), toys.make_policy(data, [{"name": "stripes", "longest_period": 5}]))
    assert report.scenarios["s"].attacks["stripes"].robust_miou < 0.9
    assert report.run.policy["scenarios"]["s"]["attacks"][0]["longest_period"] == 5


@pytest.mark.parametrize("threat", ["linf", "sparse"])
def test_documented_batched_plugin_runs(threat, data, check, monkeypatch):
    install_documented_plugin("segpgd", monkeypatch)
    monkeypatch.delitem(sys.modules, "segpgd", raising=False)
    if threat == "sparse":  # as the page describes
        code = (
            Path("segpgd.py")
            .read_text()
            .replace('"linf"', '"sparse"')
            .replace("import Grad", "import SparsePerturbation, Grad")
        )
        Path("segpgd.py").write_text(
            code.replace("SignedSteps(batch, max(batch.budget.epsilon))", "SparsePerturbation(batch)")
        )
    budget = {"epsilon": 36} if threat == "linf" else {"sparsity": 0.01}
    scenario = {"budget": budget | {"queries": 12}, "attacks": ["noise", "segpgd"]}
    attacks = check(toys.VulnerableModel(), toys.make_policy(data, scenarios={"s": scenario})).scenarios["s"].attacks
    assert attacks["segpgd"].queries == 12
    assert attacks["segpgd"].robust_miou < attacks["noise"].robust_miou - 0.05


def test_reported_query_count_matches_model_calls(data, check):
    policy = toys.make_policy(data, ["weave", "segpar"], queries=100)
    policy["scenarios"]["s"]["score_at"] = []
    result = check(toys.CountingModel(), policy, exact=True).scenarios["s"]
    assert [attack.queries for attack in result.attacks.values()] == [100, 100]
    clean, searched, scored = 3 + 8, 3 * 2 * 99, 3 * (2 + 1)  # with the probes
    scored += 3 * ATTACKED_REPEATS  # in each round
    assert clean + searched < toys.CountingModel.image_count <= clean + searched + scored


def test_batching_does_not_change_the_search(tmp_path, check, monkeypatch):
    root = toys.write_scenes(tmp_path / "mixed", [(40, 48), (33, 61), (40, 48)])
    policy = toys.make_policy(root, ["weave", "segpar"], queries=100)

    def get_attack_metrics(**options):
        return toys.extract_metrics(check(toys.VulnerableModel(), policy, exact=True, **options))[2]["s"]["attacks"]

    batched_metrics = get_attack_metrics()
    assert get_attack_metrics(batch_size=1) == batched_metrics
    assert [point["queries"] for point in batched_metrics["weave"]["curve"]] == [1, 2, 10, 25, 100]


def test_zero_budget_is_a_no_op_and_budget_rounding_to_zero_is_rejected(data, check):
    report = check(toys.VulnerableModel(), toys.make_policy(data, ["weave", "spgd"], sparsity=0))
    assert report.scenarios["s"].worst_case.robust_miou == report.clean.miou
    with pytest.raises(InputError, match="no pixel in every image"):
        check(toys.VulnerableModel(), toys.make_policy(data, sparsity=0.0001))


class InconsistentFastPathModel(toys.VulnerableModel):
    """Simulates a fast path that is correct on clean images but ignores perturbations."""

    def __init__(self, always):
        super().__init__()
        self.always = always

    def forward(self, images):
        if images.is_contiguous():
            return super().forward(images)
        return super().forward(1 - images if self.always else images * (images < 0.99))


@pytest.mark.parametrize("always", [True, False])
def test_inconsistent_fast_path_is_rejected(always, data, check):
    policy = toys.make_policy(data, ["segpar"], sparsity=0.05)
    report = check(InconsistentFastPathModel(always), policy)
    exact = check(toys.VulnerableModel(), policy, exact=True)
    assert report.run.search_paths == ["fp32"]
    assert report.scenarios["s"].worst_case == exact.scenarios["s"].worst_case
    assert any("repeated at a higher precision" in warning for warning in report.warnings) != always


class OutOfMemoryModel(toys.VulnerableModel):
    def forward(self, images):
        if len(images) > 1:
            raise torch.OutOfMemoryError("out of memory")
        return super().forward(images)


class UnbatchedModel(toys.VulnerableModel):
    def forward(self, images):
        return super().forward(images.reshape(1, 3, *images.shape[2:]))


@pytest.mark.parametrize("model", [OutOfMemoryModel, UnbatchedModel])
def test_batch_size_is_reduced_to_what_the_model_accepts(model, data, check):
    attacks = check(model(), toys.make_policy(data, ["weave", "spgd"])).scenarios["s"].attacks
    assert all(attack.queries == 30 and attack.robust_miou < 0.8 for attack in attacks.values())


def test_batch_norm_folding_preserves_outputs():
    from segguard.models.inference.optimization import fold_batch_norms

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.ReLU(True), nn.BatchNorm2d(4))
    images = torch.randn(2, 3, 9, 9)
    model(images)
    with torch.no_grad():
        before = model.eval()(images)
        fold_batch_norms(model, images)
        torch.testing.assert_close(model(images), before)
    assert [type(layer) for layer in model[1::3]] == [nn.Identity, nn.BatchNorm2d]


def test_resume_reuses_exactly_what_is_unchanged(data, check, tmp_path):
    root = Path(shutil.copytree(data, tmp_path / "copy"))
    settings = {"attacks": ["segpar", "weave"], "thresholds": {"min_robust_miou": 0.1}}
    first = check(toys.CountingModel(), toys.make_policy(root, **settings), deterministic=True)
    assert "reused_results" not in Path("out/report.json").read_text()

    def resume_check(model=None, **changes):
        toys.CountingModel.image_count = 0
        return check(
            model or toys.CountingModel(), toys.make_policy(root, **settings | changes), resume=True, deterministic=True
        )

    stricter = resume_check(thresholds={"min_robust_miou": 0.9})
    assert (stricter.verdict, stricter.reused_results) == ("fail", 6) and toys.CountingModel.image_count <= 8 + 3 * 9
    assert "Reused 6 stored" in stricter.warnings[0]

    damaged = next(Path("out/results", first.rounds[-1].key[:32]).iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-40])
    again = resume_check()
    assert again.reused_results == 5 and toys.extract_metrics(again) == toys.extract_metrics(first)

    settings["attacks"] = ["segpar", "pixle"]  # whose images do not depend on each other
    resume_check()
    Image.fromarray(toys.generate_scene(0)[1] % 2).save(root / "labels/0.png")
    assert resume_check().reused_results == 4
    retrained = toys.CountingModel()
    retrained.colour.bias.data += 0.01
    for change in ({"queries": 31}, {"sparsity": 0.03}, {"seed": 1}, {"model": retrained}):
        resume_check()
        assert resume_check(**change).reused_results == 0


def test_check_deletes_no_user_file(data, check):
    Path("out/results").mkdir(parents=True)
    Path("out/results/notes.txt").write_text("mine")
    check(toys.VulnerableModel(), toys.make_policy(data))
    report = check(toys.VulnerableModel(), toys.make_policy(data, ["noise"]))
    assert len(list(Path("out/results").iterdir())) == 1 + len(report.rounds)
    assert Path("out/results/notes.txt").read_text() == "mine"
