"""A rule passes only if it was attacked, and a baseline is compared only where the comparison is valid."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from segguard import InputError, Report
from segguard.attacks import ATTACKS, Attack
from segguard.policy import load_policy
from tests.support import toys

MIN_CLEAN = {"min_clean_miou": 0.3}
REGRESSION = MIN_CLEAN | {"max_regression": 0.5}


@pytest.mark.parametrize("critical_classes", [[], ["person"]])
def test_hide_alone_satisfies_no_iou_threshold(critical_classes, data, check):
    policy = toys.make_policy(data, ["hide"], 0.005, 6, {"min_robust_miou": 0.3}, critical_classes=critical_classes)
    with pytest.raises(InputError, match="min_robust_miou cannot be tested"):
        check(toys.RobustModel(), policy)


def test_false_positive_rule_does_not_make_an_iou_rule_testable(data, check):
    thresholds = {"min_robust_miou": 0.3, "classes": {"person": {"max_false_positives_per_image": 9}}}
    with pytest.raises(InputError, match=r"min_robust_miou cannot be tested.* hide or fabricate"):
        check(toys.RobustModel(), toys.make_policy(data, ["hide"], 0.005, 6, thresholds))


def test_false_positive_rule_is_breached_only_through_its_own_search(data, check):
    """Dead pixels cause no false positive, and one white pixel causes one in `VulnerableModel`."""
    thresholds = MIN_CLEAN | {"classes": {"person": {"max_false_positives_per_image": 0.5}}}
    policy = toys.make_policy(data, [{"name": "noise", "kind": "dead"}], 0.005, 10, thresholds)
    assert check(toys.RobustModel(), policy).passed
    ((_, rule),) = check(toys.VulnerableModel(), policy).breaches
    assert rule.value >= 1 and rule.attack == "fabricate"


def test_object_rule_adds_hide_to_listed_attacks(data):
    policy = load_policy(
        toys.make_policy(data, ["noise"], thresholds={"classes": {"person": {"max_objects_lost": 0.5}}})
    )
    assert [attack.name for attack in policy.scenarios["s"].suite] == ["noise", "hide"]


def skip_object_in_first_image(task, _):
    yield task.image
    if task.frame.name == "0.png":
        task.untried_objects = [target.object_index for target in task.objects]


@pytest.mark.parametrize(
    ("key", "loose", "strict"),
    [
        ("max_objects_lost", 0.34, 0.33),
        ("max_objects_regression", 0.34, 0.33),
        ("min_robust_object_recall", 0.66, 0.67),
    ],
)
def test_untried_objects_satisfy_no_rule(key, loose, strict, data, check, monkeypatch):
    monkeypatch.setitem(ATTACKS, "hide", [Attack(skip_object_in_first_image, targets_objects=True)])

    def check_threshold(threshold, **options):
        thresholds = MIN_CLEAN | {"classes": {"person": {key: threshold}}}
        return check(
            toys.VulnerableModel(), toys.make_policy(data, ["hide"], queries=4, thresholds=thresholds), **options
        )

    check_threshold(loose, first_baseline=True, output="base")
    assert check_threshold(loose, baseline="base").passed  # one of three objects is untried
    with pytest.raises(InputError, match=r"no query for 1 of its objects.*queries: \d+, not 4") as error:
        check_threshold(strict, baseline="base")
    assert int(re.search(r"queries: (\d+)", str(error.value))[1]) > 4


def test_untested_regression_rule_does_not_replace_an_absolute_threshold(data, check):
    policy = toys.make_policy(data, ["noise"], queries=2, thresholds={"max_regression": 0.1})
    with pytest.raises(InputError, match="neither a minimum threshold nor a baseline"):
        check(toys.RobustModel(), policy, first_baseline=True)


def test_only_a_weaker_baseline_is_accepted(data, check):
    def check_access(access, **options):
        policy = toys.make_policy(data, ["auto"], queries=4, thresholds=REGRESSION)
        policy["scenarios"]["s"]["access"] = access
        return check(toys.VulnerableModel(), policy, **options)

    check_access("labels", first_baseline=True, output="labels")
    baseline = check_access("gradients", baseline="labels", output="gradients")
    assert baseline.passed and any("access 'labels', not 'gradients'" in warning for warning in baseline.warnings)
    with pytest.raises(InputError, match="had access 'gradients'"):
        check_access("labels", baseline="gradients")

    baseline.scenarios["s"].attacks["auto"].version -= 1
    baseline.save(Path("gradients"))
    report = check_access("gradients", baseline="gradients")
    assert report.passed and any(re.search("ran version .* baseline again", warning) for warning in report.warnings)


def test_baseline_with_other_instance_masks_is_rejected(check):
    root = toys.write_scenes(Path("data"), [(40, 48)])
    is_person = toys.generate_scene(0)[1] == toys.CLASSES.index("person")
    column = np.cumsum(is_person, axis=1)
    for directory, split_column in (("halves", 8), ("uneven", 5)):
        (root / directory).mkdir()
        Image.fromarray((is_person * (1 + (column > split_column))).astype(np.uint8)).save(root / directory / "0.png")

    def check_instances(instances, **options):
        thresholds = MIN_CLEAN | {"classes": {"person": {"max_objects_regression": 0.1}}}
        policy = toys.make_policy(root, ["hide"], 0.01, 30, thresholds)
        policy["data"]["instances"] = instances
        return check(toys.VulnerableModel(), policy, **options)

    check_instances("halves", first_baseline=True, output="base")
    assert check_instances("halves", baseline="base").passed
    for instances in (None, "uneven"):
        with pytest.raises(InputError, match=r"objects in 0\.png differ"):
            check_instances(instances, baseline="base")
        assert Report.load("out").verdict == "error"
