"""Runs of missed frames, persistent corruptions and severity curves, on clips whose results are known."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import segguard
from segguard import InputError
from segguard.attacks import ATTACKS, Attack, Edit
from segguard.corruptions import LENS_NAMES, PERSISTENT_NAMES
from segguard.data.sampling import find_previous_frames
from segguard.results.store import ResultStore
from segguard.threats import parse_budget
from tests.support import toys

KEY = "max_consecutive_missed_frames"
PATTERN = r"^(\w+?)_\d+"
PERSON = 2


def write_clip(root, sequence, frame_numbers, invisible=(), speed=2, has_instances=False, level=235):
    """An 8×8 person walks to the right. In the `invisible` frames it is annotated, but has the road's color."""
    for index, number in enumerate(frame_numbers):
        labels = np.zeros((32, 64), np.uint8)
        labels[12:] = 1
        image = toys.COLORS[labels].astype(np.uint8)
        labels[16:24, speed * index : speed * index + 8] = PERSON
        if number not in invisible:
            image[labels == PERSON] = level
        instances = {"instances": 7 * (labels == PERSON).astype(np.uint8)} if has_instances else {}
        for directory, pixels in {"images": image, "labels": labels, **instances}.items():
            (root / directory).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / directory / f"{sequence}_{number}.png")
    return root


def make_video_policy(root, rules, budget=None, **data):
    scenario = {"budget": budget} if budget else {"budget": {"pixels": 64, "queries": 2}, "attacks": ["pixle"]}
    scenario["thresholds"] = {"min_clean_miou": 0.3, "classes": {"person": rules}}
    policy = toys.make_policy(root, scenarios={"s": scenario}, report_only=False)
    policy["data"] |= {"sequence_pattern": PATTERN} | data
    return policy


@pytest.fixture
def root(tmp_path):
    return tmp_path / "video"


@pytest.fixture
def occluded_frames(monkeypatch):
    """`pixle` occludes the person in the images whose names the test adds to this set."""
    names = set()

    def search(task, _settings):
        pixels = (task.regions.labels.flatten() == PERSON).nonzero()[:, 0]
        pixels = pixels if task.frame.name in names else pixels[:1]
        task.best = Edit(pixels, task.image.new_zeros(len(pixels), 3))
        yield task.best

    monkeypatch.setitem(ATTACKS, "pixle", [Attack(search)])
    monkeypatch.delitem(ATTACKS, "hide")
    return names


def test_clean_and_attacked_runs_are_reported_in_every_format(root, occluded_frames, check):
    write_clip(root, "a", range(5, 14), invisible={8, 9, 13})
    write_clip(root, "b", range(14, 18), invisible={14})
    occluded_frames |= {"a_10.png", "a_11.png", "a_6.png"}
    report = check(toys.RobustModel(), make_video_policy(root, {KEY: 3}))
    ((_, rule),) = report.breaches
    tracks = report.scenarios["s"].worst_case.objects["person"].tracks
    assert (rule.value, rule.attack, rule.interval) == (4, "pixle", None)
    assert (tracks.count, tracks.max_frames, tracks.clean.frames) == (2, 9, 2)
    assert [report.images[index].name for index in tracks.robust.images] == [f"a_{n}.png" for n in range(8, 12)]
    for name in ("report.html", "summary.md", "junit.xml"):
        text = Path("out", name).read_text()
        assert "a_8.png to a_11.png" in text and "longest run of missed frames is 4, above" in text
    assert segguard.replay("out", model=toys.RobustModel(), device="cpu") == 0
    assert check(toys.RobustModel(), make_video_policy(root, {KEY: 4})).passed


def test_slice_counts_only_its_own_frames_and_needs_no_confidence_bound(root, occluded_frames, check):
    write_clip(root, "a", range(9), invisible={2, 3, 4, 5})
    policy = make_video_policy(root, {KEY: 4}, slices={"late": "a_[4-8]"}) | {"confidence_level": 0.95}
    policy["scenarios"]["s"]["thresholds"]["slices"] = {"late": {"classes": {"person": {KEY: 2}}}}
    policy["scenarios"]["s"]["thresholds"]["min_clean_miou"] = 0.99
    _, whole, sliced = check(toys.RobustModel(), policy, fail_fast=False).scenarios["s"].rules
    assert [(rule.value, rule.passed) for rule in (whole, sliced)] == [(4, True), (2, True)]


def test_instance_ids_track_an_object_without_overlap(root, occluded_frames, check):
    write_clip(root, "a", range(5), invisible={1, 2, 3}, speed=12, has_instances=True)
    report = check(toys.RobustModel(), make_video_policy(root, {KEY: 2}, instances="instances"))
    assert [rule.value for _, rule in report.breaches] == [3]


@pytest.mark.parametrize(
    ("frame_numbers", "data", "message"),
    [
        (range(3), {}, "cannot fail, because the longest track has 3 "),
        ([0, 1, 2, 50, 51, 52], {}, "the longest track has 3 "),
        (range(24), {"sample": 4}, "data.sample"),
        (range(8), {"sequence_pattern": "none"}, "data.sequence_pattern"),
    ],
)
def test_rule_is_rejected_without_a_long_enough_track(frame_numbers, data, message, root, occluded_frames, check):
    write_clip(root, "a", frame_numbers)
    with pytest.raises(InputError, match=message):
        check(toys.RobustModel(), make_video_policy(root, {KEY: 3}, **data))


def test_untried_objects_count_as_missed(root, occluded_frames, check, monkeypatch):
    def skip_objects(task, _settings):
        yield task.image
        if task.frame.name in ("a_1.png", "a_2.png"):
            task.untried_objects = [target.object_index for target in task.objects]

    monkeypatch.setitem(ATTACKS, "hide", [Attack(skip_objects, targets_objects=True)])
    write_clip(root, "a", range(6), invisible={3})
    assert check(toys.RobustModel(), make_video_policy(root, {KEY: 3})).passed
    with pytest.raises(InputError, match="no query for 2 of its objects"):
        check(toys.RobustModel(), make_video_policy(root, {KEY: 2}))


@pytest.mark.parametrize(
    ("names", "expected_pairs"),
    [
        (["a_10", "b_1", "a_9"], {"a_10": "a_9"}),
        (["a_30", "a_60", "a_90", "a_150"], {"a_60": "a_30", "a_90": "a_60"}),
        (
            ["a_1000_left8", "a_1033_left8", "a_1067_left8"],
            {"a_1033_left8": "a_1000_left8", "a_1067_left8": "a_1033_left8"},
        ),
        (["a_01-59", "a_02-00"], {"a_02-00": "a_01-59"}),
    ],
)
def test_previous_frames_follow_the_frame_numbers(names, expected_pairs):
    assert find_previous_frames(names, "^([ab])_") == expected_pairs


def test_only_persistent_corruptions_are_constant_within_a_sequence(root, check):
    for sequence in "ab":
        write_clip(root, sequence, range(2), speed=0)
    budget = {"corruptions": [*PERSISTENT_NAMES, "fog"], "severity": [1, 5]}
    report = check(toys.RobustModel(), make_video_policy(root, {"min_clean_iou": 0.5}, budget))
    for entry in report.rounds[1:]:
        results = [ResultStore(Path("out")).get_entry(entry.key, image.key).read_result() for image in report.images]
        seeds = [{candidate.recipe["seed"] for candidate in result.candidates} for result in results]
        assert len(set.union(*seeds)) == (4 if entry.attack == "fog" else 2)
        assert (seeds[0] == seeds[1]) == (entry.attack != "fog")


def test_severity_curve_matches_separate_checks(root, check):
    write_clip(root, "a", range(6), level=200)  # 16 levels above the model's decision boundary

    def check_severity(severity):
        rules = {"min_clean_iou": 0.5, "min_robust_iou": 0.9, "max_iou_drop": 0.5, KEY: 2}
        policy = make_video_policy(root, rules, {"corruptions": "condensation", "severity": severity})
        return check(toys.RobustModel(), policy).scenarios["s"]

    separate = {severity: check_severity(severity) for severity in (1, 3, 5)}
    combined = check_severity([5, 1, 3])
    assert [point.severity for point in combined.severity_curve] == [1, 3, 5]
    for point in combined.severity_curve:
        assert point.attack_miou == {"condensation": separate[point.severity].attacks["condensation"].robust_miou}
        assert point.robust_miou == separate[point.severity].worst_case.robust_miou
    expected = [
        next((severity for severity, result in separate.items() if not result.rules[index].passed), None)
        for index in range(len(combined.rules))
    ]
    assert [rule.first_breached_severity for rule in combined.rules] == expected == [None, None, 3, 3, 3]
    assert "first at severity 3" in Path("out/summary.md").read_text()
    assert segguard.replay("out", model=toys.RobustModel(), device="cpu") == 0


def test_all_and_a_single_severity_are_stored_as_in_format_1():
    names = ["defocus_blur", "motion_blur", "fog", "low_light", "glare", "sensor_noise", "jpeg", "dead_pixels"]
    stored = parse_budget({"corruptions": "all"}).model_dump(mode="json", exclude_none=True)
    assert stored == {"corruptions": names, "severity": 3}
    assert parse_budget({"corruptions": ["all", *LENS_NAMES]}).corruptions == (*names, *LENS_NAMES)


@pytest.mark.parametrize("severity", [[], [1, 6], 0, [2.5], "1-3"])
def test_invalid_severities_are_rejected(severity):
    with pytest.raises(ValueError, match="severity"):
        parse_budget({"corruptions": "fog", "severity": severity})
