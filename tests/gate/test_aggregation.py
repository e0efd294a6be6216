"""Label transitions, means, objects and slices, each compared with an independent count."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

import segguard
from segguard import InputError, Report
from segguard.attacks import ATTACKS, Attack, Edit, Extra
from segguard.metrics.iou import compute_miou, find_zero_iou_classes
from segguard.metrics.objects import count_false_positives, find_objects
from tests.support import toys


def predict_file(model, path):
    return model(torch.tensor(np.array(Image.open(path))).permute(2, 0, 1)[None] / 255)[0].argmax(0).numpy()


def test_label_transitions_exclude_clean_errors(data, check):
    model = toys.RobustModel()  # it misses the boundary of every person
    report = check(model, toys.make_policy(data, ["noise"], sparsity=0.2, critical_classes=["person"]))
    segguard.replay("out", model=model, device="cpu", save_images="images")
    directories = data / "images", Path("images/s/noise")
    clean, attacked = (
        np.stack([predict_file(model, directory / f"{n}.png") for n in range(3)]) for directory in directories
    )
    person = np.stack([toys.generate_scene(n)[1] for n in range(3)]) == 2
    worst = report.scenarios["s"].worst_case
    false_negatives, false_positives = person & (clean == 2) & (attacked != 2), ~person & (clean != 2) & (attacked == 2)
    assert sum(worst.turned_into["person"].values()) == pytest.approx(false_negatives.sum() / person.sum())
    assert sum(worst.taken_from["person"].values()) == pytest.approx(false_positives.sum() / person.sum())


def test_class_with_zero_clean_iou_stays_in_the_robust_mean():
    clean, attacked = np.array([[90, 100], [0, 10], [0, 0]]), np.array([[80, 100], [0, 0], [0, 0]])
    assert compute_miou(attacked) > compute_miou(clean) == 0.45
    assert compute_miou(attacked, find_zero_iou_classes(clean)) == 0.4


def test_a_cancelled_run_counts_its_queries(arguments, command, monkeypatch):
    monkeypatch.setenv("TOY_FAULT", "signal SIGTERM")
    monkeypatch.setenv("TOY_AFTER", "70")
    assert command(*arguments("FailingModel", attacks=["segpar"], thresholds={"min_robust_miou": 0.1}))[0] == 143
    assert 30 < Report.load("out").run.total_queries <= 70


@given(st.integers(0, 10**6))
def test_objects_match_scipy_connected_components(seed):
    ground_truth = np.random.default_rng(seed).integers(-1, 2, (12, 14)).astype(np.int16)
    component_ids, count = ndimage.label(ground_truth == 1, np.ones((3, 3)))
    regions = [np.flatnonzero(component_ids == component_id).tolist() for component_id in range(1, count + 1)]
    actual = [entry.pixels.tolist() for entry in find_objects(ground_truth, None, 1, min_area=3)]
    assert sorted(actual) == sorted(region for region in regions if len(region) >= 3)


def test_instance_ids_separate_adjacent_objects():
    ground_truth, instances = np.ones((4, 9), np.int16), np.repeat([7, 8, 0], 3)[None].repeat(4, axis=0)
    assert [entry.box for entry in find_objects(ground_truth, instances, 1, 5)] == [
        (0, 0, 4, 3),
        (0, 3, 4, 3),
        (0, 6, 4, 3),
    ]


def test_false_positive_overlaps_no_pixel_of_its_class():
    ground_truth, labels = np.zeros((2, 6, 30), np.int16)
    ground_truth[:, :3], ground_truth[:, 20:24] = 1, -1
    labels[:, :6] = labels[:, 10:14] = labels[:, 20:24] = labels[0, 28] = 1  # overlapping, counted, ignored, small
    assert count_false_positives(labels, (ground_truth == 1).astype(int), ground_truth, 1, min_area=4) == 1


def occlude_person(task, _):
    """Hides the first image's person with all its 144 pixels, and then with the 120 that are just enough."""
    pixels = (task.regions.group == 2).nonzero()[:, 0]
    counts = (144, 120, 100) if task.frame.name == "0.png" else (100,)
    edits = [Edit(pixels[:count], torch.zeros(count, 3, dtype=torch.uint8)) for count in counts]
    task.extras, task.best = [Extra(edit, 2) for edit in edits], edits[0]
    yield task.best


def test_objects_are_counted_and_gated(data, check, monkeypatch):
    monkeypatch.setitem(ATTACKS, "pixle", [Attack(occlude_person)])
    thresholds = {"min_clean_miou": 0.5, "classes": {"person": {"max_objects_lost": 0.3}}}
    scenario = {"budget": {"pixels": 150, "queries": 2}, "attacks": ["pixle"], "thresholds": thresholds}
    policy = toys.make_policy(data, scenarios={"s": scenario}, report_only=False)
    report = check(toys.RobustModel(), policy, output="base")
    objects = report.scenarios["s"].worst_case.objects["person"]
    assert (objects.found, objects.lost, objects.pixels_to_hide) == (3, 1, [120, None, None])
    assert report.breaches[0][1].value == pytest.approx(1 / 3) and objects.by_size["large"].lost == 1

    segguard.replay("base", model=toys.RobustModel(), device="cpu", save_objects="objects")
    hidden = Path("objects/s/person/0/0.png")
    assert (np.array(Image.open(hidden)) != toys.generate_scene(0)[0]).any(axis=-1).sum() == 120
    assert (predict_file(toys.RobustModel(), hidden) == 2).sum() < 0.1 * 256

    stricter = check(toys.RobustModel(), policy | {"objects": {"lost": 0.2}})
    assert stricter.scenarios["s"].worst_case.objects["person"].pixels_to_hide == [100] * 3

    thresholds["classes"]["person"] = {"max_objects_regression": 0.1}
    same = check(toys.RobustModel(), policy, baseline="base").scenarios["s"].rules[1]
    assert same.passed and same.change == pytest.approx((2 / 3, 2 / 3))
    with pytest.raises(InputError, match="counts objects differently"):
        check(toys.RobustModel(), policy | {"objects": {"lost": 0.2}}, baseline="base")


def make_sliced_policy(data, thresholds=None):
    policy = toys.make_policy(data, ["pixle"], thresholds=thresholds, critical_classes=["person"])
    policy["data"]["slices"] = {"first": "0*", "rest": ["1*", "2*"]}
    return policy


def test_slice_metrics_equal_a_check_of_its_images(data, check, tmp_path):
    result = check(toys.VulnerableModel(), make_sliced_policy(data), deterministic=True).scenarios["s"]
    one = toys.write_scenes(tmp_path / "one", [(40, 48)])
    alone = check(
        toys.VulnerableModel(), toys.make_policy(one, ["pixle"], critical_classes=["person"]), deterministic=True
    )
    first, worst = result.slices["first"], alone.scenarios["s"].worst_case
    assert (first.images, first.clean_miou, first.robust_miou) == (1, alone.clean.miou, worst.robust_miou)
    assert first.iou == worst.iou and first.objects == worst.objects
    robust_mious = [entry.robust_miou for entry in result.slices.values()]
    assert robust_mious == sorted(robust_mious)


def test_slice_rules_read_the_slice_metrics(data, check):
    robust_iou = (
        check(toys.VulnerableModel(), make_sliced_policy(data), output="base")
        .scenarios["s"]
        .slices["rest"]
        .iou["person"]
    )
    rules = {"max_regression": 0.01, "classes": {"person": {"min_robust_iou": robust_iou + 0.01}}}
    report = check(toys.VulnerableModel(), make_sliced_policy(data, {"slices": {"rest": rules}}), baseline="base")
    regression, minimum = report.scenarios["s"].rules
    assert (regression.rule, regression.value) == ("slices.rest.max_regression", 0)
    assert (minimum.rule, minimum.value, minimum.passed) == (
        "slices.rest.classes.person.min_robust_iou",
        robust_iou,
        False,
    )
    with pytest.raises(InputError, match="Did you mean 'rest'"):
        check(toys.VulnerableModel(), make_sliced_policy(data, {"slices": {"rst": rules}}))
