"""A pass requires that every declared rule was tested, on a model whose outputs can be trusted."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import segguard
from segguard import InputError, Report, RunError
from segguard.attacks import ATTACKS, Attack, painted
from segguard.metrics.agreement import predictions_agree
from segguard.policy import load_policy
from tests.support import toys

CLEAN_MINIMUM = {"min_clean_miou": 0.3}


class NoPersonModel(toys.VulnerableModel):
    def forward(self, images):
        return super().forward(images) - torch.tensor([0, 0, 99.0]).view(1, 3, 1, 1)


def make_unannotated_policy(data, **settings):
    policy = toys.make_policy(data, **settings)
    policy["data"]["ground_truth"] = "prediction"
    return policy


@pytest.mark.parametrize(
    ("model", "thresholds"),
    [
        (NoPersonModel, CLEAN_MINIMUM | {"classes": {"person": {"max_iou_drop": 0.1}}}),
        (NoPersonModel, CLEAN_MINIMUM | {"classes": {"person": {"max_objects_lost": 0.1}}}),
        (toys.VulnerableModel, CLEAN_MINIMUM | {"min_robust_miou": 0}),
        (toys.VulnerableModel, CLEAN_MINIMUM | {"max_miou_drop": 1}),
        (toys.VulnerableModel, CLEAN_MINIMUM | {"classes": {"person": {"max_objects_lost": 1}}}),
    ],
    ids=str,
)
def test_a_rule_that_cannot_fail_is_rejected_without_attacking(model, thresholds, data, check):
    with pytest.raises(InputError, match=r"cannot fail|cannot be tested"):
        check(model(), toys.make_policy(data, thresholds=thresholds))
    report = Report.load("out")
    minimum, untested = report.scenarios["s"].rules
    assert (report.verdict, minimum.passed, untested.passed, report.run.total_queries) == ("error", True, None, 0)


def test_a_breach_takes_precedence_over_a_validation_error(data, check):
    thresholds = {"min_robust_miou": 0.9, "max_miou_drop": 1}
    report = check(toys.VulnerableModel(), toys.make_policy(data, thresholds=thresholds))
    assert report.verdict == "fail" and any("cannot fail" in warning for warning in report.warnings)
    with pytest.raises(InputError, match="cannot fail"):
        check(
            toys.RobustModel(), toys.make_policy(data, sparsity=0.005, thresholds=thresholds | {"min_robust_miou": 0.5})
        )


def test_drop_rule_with_zero_budget_is_rejected(data, check):
    with pytest.raises(InputError, match="allows no change"):
        check(
            toys.VulnerableModel(),
            toys.make_policy(data, sparsity=0, thresholds=CLEAN_MINIMUM | {"max_miou_drop": 0.1}),
        )


def test_without_annotations_a_clean_minimum_is_rejected(data, check):
    with pytest.raises(InputError, match="always 1"):
        check(toys.RobustModel(), make_unannotated_policy(data, thresholds=CLEAN_MINIMUM | {"min_robust_miou": 0.5}))


@pytest.mark.parametrize("policy", [toys.make_policy, make_unannotated_policy])
def test_a_model_that_ignores_its_input_is_rejected(policy, data, check):
    with pytest.raises(InputError, match="ignores its input"):
        check(lambda image: toys.generate_scene(0)[1], policy(data, thresholds={"min_robust_miou": 0.3}))


def test_policy_with_only_drop_rules_is_rejected_with_a_valid_threshold_suggestion(data, check):
    policy = toys.make_policy(data, sparsity=0.005, thresholds={"max_miou_drop": 0.2})
    with pytest.raises(InputError, match="neither a minimum threshold nor a baseline") as error:
        check(toys.RobustModel(), policy)
    policy["scenarios"]["s"]["thresholds"] |= yaml.safe_load(str(error.value).partition("thresholds: ")[2])
    assert check(toys.RobustModel(), policy).passed


def test_a_rule_without_a_value_stays_in_the_report(data, check):
    check(NoPersonModel(), make_unannotated_policy(data, critical_classes=["person"]), output="base")
    policy = make_unannotated_policy(data, thresholds={"classes": {"person": {"max_regression": 0}}})
    with pytest.raises(InputError, match="cannot be tested"):
        check(toys.VulnerableModel(), policy, baseline="base")
    (rule,) = Report.load("out").scenarios["s"].rules
    assert rule.value is None and rule.passed is None and rule.untested


def search_without_result(task, _):
    for _ in range(task.queries):
        yield task.image


def search_skipping_one_result(task, _):
    pixels = task.regions.project(task.uniform(task.regions.labels.numel()))
    image = painted(task.image, pixels, torch.full((len(pixels), 3), 255, dtype=torch.uint8))
    yield image
    if task.frame.name != "1.png":
        task.best = image


@pytest.mark.parametrize("search", [search_without_result, search_skipping_one_result])
def test_attack_without_a_result_is_a_run_error(search, data, check, monkeypatch):
    monkeypatch.setitem(ATTACKS, "pixle", [Attack(search)])
    with pytest.raises(RunError, match=r"set task\.best"):
        check(toys.VulnerableModel(), toys.make_policy(data, ["pixle"], thresholds={"min_robust_miou": 0.1}))


class RandomShiftModel(toys.VulnerableModel):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, images):
        return super().forward(images.roll(self.draw(), 3))


@pytest.mark.parametrize(
    "draw", [lambda: int(torch.randint(-1, 2, ())), lambda: np.random.randint(-1, 2), lambda: random.randint(-1, 1)]
)
def test_a_random_model_is_seeded_and_replays(draw, data, check):
    assert check(RandomShiftModel(draw), toys.make_policy(data, thresholds={"min_robust_miou": 0.8})).verdict == "fail"
    assert segguard.replay("out", model=RandomShiftModel(draw), device="cpu") == 0


def predict_labels(image):
    return toys.VulnerableModel()(torch.from_numpy(image).permute(2, 0, 1)[None] / 255)[0].argmax(0).numpy()


@pytest.mark.parametrize("only_when_attacked", [False, True])
def test_randomness_that_cannot_be_seeded_is_exit_3(only_when_attacked, data, check):
    shifts = random.Random(0)

    def predict_image(image):
        attacked = (image == 255).any()
        return np.roll(predict_labels(image), shifts.randrange(3) if attacked or not only_when_attacked else 0, axis=0)

    with pytest.raises(RunError, match="repeated outputs differ"):
        check(predict_image, toys.make_policy(data, thresholds={"min_robust_miou": 0.1}))


def test_a_few_nondeterministic_pixels_are_tolerated(data, check):
    calls = iter(range(10**6))

    def predict_image(image):
        labels = predict_labels(image)
        labels[0, :2] = next(calls) % 2
        return labels

    assert check(predict_image, toys.make_policy(data, thresholds={"min_robust_miou": 0.1})).passed


def test_nondeterministic_small_class_exceeds_rounding_tolerance():
    labels = np.zeros((1024, 2048), np.uint8)
    labels[:20, :10] = 1
    assert not predictions_agree(labels, np.zeros_like(labels)) and predictions_agree(labels, labels.copy())


class NegatedInputGradientModel(toys.VulnerableModel):
    def forward(self, images):
        return super().forward(2 * images.detach() - images)  # the same labels, the opposite gradient


class NegatedOutputGradientModel(toys.VulnerableModel):
    def forward(self, images):
        logits = super().forward(images)
        if logits.requires_grad:
            logits.register_hook(torch.neg)
        return logits


def test_negated_gradients_are_replaced_or_rejected(data, check):
    policy = toys.make_policy(data, ["spgd"], thresholds={"min_robust_miou": 0.1})
    expected, replaced = (
        check(model, policy).scenarios["s"].worst_case
        for model in (toys.VulnerableModel(), NegatedInputGradientModel())
    )
    assert replaced.robust_miou == pytest.approx(expected.robust_miou, abs=0.01) and expected.robust_miou < 0.9
    with pytest.raises(RunError, match="no valid gradient"):
        check(NegatedOutputGradientModel(), policy)


class InconsistentFastPathModel(toys.VulnerableModel):
    """Simulates a fast path that misses the weakness, which is in under 3% of the labels."""

    def forward(self, images):
        return super().forward(images if images.is_contiguous() else images * (images < 0.99))


def test_a_fast_path_that_misses_a_small_attack_is_rejected_early(tmp_path, check):
    root = toys.write_scenes(tmp_path / "wide", [(160, 200)] * 2)
    policy = toys.make_policy(root, sparsity=0.002, queries=36, critical_classes=["person"])
    report, exact = (
        check(InconsistentFastPathModel(), policy),
        check(toys.VulnerableModel(), policy, exact=True, output="exact"),
    )
    assert report.run.search_paths == ["fp32"]
    assert report.scenarios["s"].worst_case.iou == exact.scenarios["s"].worst_case.iou
    stored = [np.load(path) for path in Path("out/results", report.rounds[-1].key[:32]).iterdir()]
    assert all(json.loads(archive["result.json"])["discarded_queries"] <= 6 for archive in stored)


def test_calibrate_gives_every_critical_class_a_rule_or_reports_the_cause(arguments, command):
    command_line = arguments(critical_classes=["person", "road"], queries=8)
    assert command("calibrate", "--model", "toy.pt", "--policy", "policy.yaml")[0] == 0
    classes = load_policy("calibrated.yaml").scenarios["s"].thresholds.classes
    assert list(classes) == ["person", "road"] and all(rules.min_robust_iou for rules in classes.values())
    assert classes["person"].min_robust_object_recall == 0.5
    weights = toys.RobustModel().state_dict()
    weights["colour.bias"][2] = -99
    torch.save(weights, "toy.pt")
    assert command(*command_line, "--policy", "calibrated.yaml")[0] == 1
    code, output = command("calibrate", "--model", "toy.pt", "--policy", "policy.yaml", "--output", "no-person.yaml")
    assert code == 2 and "the clean IoU of 'person' is 0.000" in output and not Path("no-person.yaml").exists()


@pytest.mark.parametrize("factory", ["untrusted:build", "out.untrusted:build", "antigravity:geohash"])
def test_replay_runs_no_code_that_came_with_the_report(factory, arguments, command, monkeypatch):
    command(*arguments())
    Path("out/untrusted.py").write_text("open('marker', 'w').close()")
    report = Report.load("out")
    report.run.policy["model"]["factory"] = factory
    report.save(Path("out"))
    monkeypatch.syspath_prepend("out")
    code, output = command("replay", "out")
    assert code == 2 and "--trust-code" in output and not Path("marker").exists()


def test_replay_calls_no_function_that_the_report_names(arguments, command):
    command(*arguments())
    report = Report.load("out")
    report.run.model = "tests.support.toys:generate_scene"
    report.save(Path("out"))
    code, output = command("replay", "out")
    assert code == 2 and "--model" in output
