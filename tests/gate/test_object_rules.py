"""The rules on object recall and false positives, and the classes that no rule protects."""

import pytest
import torch
from PIL import Image

import segguard
from segguard import InputError
from segguard.attacks import ATTACKS, Attack, Edit, Extra
from tests.support import toys

MIN_CLEAN = {"min_clean_miou": 0.3}
WHITE = 255
RECALL_KEYS = ["min_clean_object_recall", "min_robust_object_recall"]


def make_person_policy(root, rules, **overrides):
    scenario = {"budget": {"pixels": 150, "queries": 2}, "attacks": ["pixle"]}
    scenario["thresholds"] = MIN_CLEAN | {"classes": {"person": rules}}
    return toys.make_policy(root, scenarios={"s": scenario}, report_only=False, **overrides)


def edit_image(root, index, area, color):
    image = toys.generate_scene(index)[0]
    image[area] = color
    Image.fromarray(image).save(root / f"images/{index}.png")


@pytest.fixture
def data(tmp_path):
    """Replaces the shared scenes, because these tests edit the files."""
    return toys.write_scenes(tmp_path / "scenes")


@pytest.fixture
def scripted_attacks(monkeypatch):
    """In image 0, `pixle` occludes the person in one candidate, and adds a white 5×5 square in another."""

    def search(task, _settings):
        person = (task.regions.labels.flatten() == 2).nonzero()[:, 0]
        square = (48 * torch.arange(5)[:, None] + torch.arange(5)).flatten()
        task.best = Edit(square[:1], torch.zeros(1, 3, dtype=torch.uint8))
        if task.frame.name == "0.png":
            occlusion = Edit(person, torch.zeros(len(person), 3, dtype=torch.uint8))
            task.extras = [Extra(occlusion, 2), Extra(Edit(square, torch.full((25, 3), WHITE, dtype=torch.uint8)), 2)]
        yield task.best

    monkeypatch.setitem(ATTACKS, "pixle", [Attack(search)])
    monkeypatch.delitem(ATTACKS, "hide")
    monkeypatch.delitem(ATTACKS, "fabricate")


def test_recalls_are_fractions_of_the_annotated_objects(scripted_attacks, data, check):
    """Of three people, one is missed without an attack and one under it."""
    edit_image(data, 1, toys.generate_scene(1)[1] == 2, toys.COLORS[1])
    report = check(toys.RobustModel(), make_person_policy(data, dict.fromkeys(RECALL_KEYS, 0.5)))
    _, clean, robust = report.scenarios["s"].rules
    assert (clean.value, clean.passed, clean.attack) == (pytest.approx(2 / 3), True, None)
    assert (robust.value, robust.passed, robust.attack) == (pytest.approx(1 / 3), False, "pixle")


def test_false_positives_are_the_clean_ones_plus_those_that_an_attack_adds(scripted_attacks, data, check):
    edit_image(data, 2, (slice(35, 40), slice(0, 5)), WHITE)
    policy = make_person_policy(data, {"max_false_positives_per_image": 0.5})
    report = check(toys.RobustModel(), policy)
    ((_, rule),) = report.breaches
    objects = report.scenarios["s"].worst_case.objects["person"]
    assert (rule.value, rule.attack) == (pytest.approx(2 / 3), "pixle")
    assert (objects.clean_false_positives, objects.phantoms) == (1, 1)
    assert segguard.replay("out", model=toys.RobustModel(), device="cpu") == 0
    resumed = check(toys.RobustModel(), make_person_policy(data, {"max_false_positives_per_image": 2}), resume=True)
    assert resumed.passed and resumed.reused_results and resumed.rules[-1][1].value == rule.value


def test_false_positive_rule_needs_no_annotated_object_but_a_recall_does(scripted_attacks, data, check):
    for index in range(3):
        Image.fromarray(toys.generate_scene(index)[1].clip(0, 1)).save(data / f"labels/{index}.png")
    report = check(toys.RobustModel(), make_person_policy(data, {"max_false_positives_per_image": 0}))
    assert report.breaches[0][1].value == pytest.approx(4 / 3)
    with pytest.raises(InputError, match="cannot be tested"):
        check(toys.RobustModel(), make_person_policy(data, {"min_robust_object_recall": 0.5}))


@pytest.mark.parametrize("key", RECALL_KEYS)
def test_recall_without_objects_of_min_area_cannot_pass(key, scripted_attacks, data, check):
    with pytest.raises(InputError, match=r"objects\.min_area"):
        check(toys.RobustModel(), make_person_policy(data, {key: 0.5}, objects={"min_area": 1000}))


@pytest.mark.parametrize(
    ("rules", "is_protected"),
    [
        ({"min_robust_iou": 0.01}, True),
        ({"max_objects_lost": 0.99}, True),
        ({"min_robust_object_recall": 0.5}, True),
        ({"min_robust_iou": 0.002, "max_objects_lost": 0.996}, False),
        ({"min_clean_iou": 0.3, "min_clean_object_recall": 0.5, "max_false_positives_per_image": 1}, False),
    ],
    ids=str,
)
def test_class_is_protected_only_by_a_robust_rule_that_limits_its_loss(
    rules, is_protected, scripted_attacks, data, check
):
    report = check(toys.RobustModel(), make_person_policy(data, rules, critical_classes=["road", "Person"]))
    assert report.passed and report.unprotected_classes == (["road"] if is_protected else ["road", "person"])


def test_report_only_run_does_not_print_pass(arguments, command):
    exit_code, output = command(*arguments("RobustModel", attacks=["noise"], critical_classes=["person"]))
    report = segguard.Report.load("out")
    assert exit_code == 0 and "PASS" not in output
    assert report.report_only and report.unprotected_classes == ["person"]
