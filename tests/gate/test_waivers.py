"""A waiver loosens one rule until its expiry date, and is recorded in every report."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import yaml

import segguard
from segguard import InputError, RunError
from segguard.policy import dump_policy, load_policy
from tests.support import toys

TODAY = datetime.now(UTC).date()
WAIVER = {
    "rule": "s/person/min_robust_iou",
    "threshold": 0.1,
    "reason": "night data is due",
    "owner": "perception",
    "expires": TODAY + timedelta(days=1),
}
EXPIRED = {"expires": TODAY - timedelta(days=1)}


def make_waived_policy(root, min_robust_iou=0.9, **changes):
    """Noise leaves `RobustModel` a person IoU of about 0.55."""
    thresholds = {
        "min_clean_miou": 0.5,
        "classes": {"person": {"min_robust_iou": min_robust_iou}},
        "slices": {"first": {"max_miou_drop": 0.5, "classes": {"road": {"min_clean_iou": 0.1}}}},
    }
    policy = toys.make_policy(root, ["noise"], thresholds=thresholds, critical_classes=["person"])
    policy["data"]["slices"] = {"first": "0*"}
    return policy | {"waivers": [WAIVER | changes]}


def test_waived_breach_passes_and_is_in_every_output_format(data, check):
    report = check(toys.RobustModel(), make_waived_policy(data))
    ((_, rule),) = report.waived_breaches
    assert report.passed and not report.breaches and not report.unprotected_classes
    assert rule.waiver.threshold < rule.value < rule.threshold == 0.9
    for name in ("report.json", "report.html", "summary.md", "junit.xml"):
        assert WAIVER["reason"] in Path("out", name).read_text(), name
    assert segguard.replay("out", model=toys.RobustModel(), device="cpu") == 0

    rule.waiver, rule.waived = None, False
    report.save(Path("out"))
    with pytest.raises(RunError, match="waiver"):
        segguard.replay("out", model=toys.RobustModel(), device="cpu")


@pytest.mark.parametrize(
    ("changes", "verdict", "is_waived", "unprotected_classes"),
    [
        ({"threshold": 0.8}, "fail", False, []),
        (EXPIRED, "fail", False, []),
        (EXPIRED | {"min_robust_iou": 0.2}, "fail", False, []),
        ({"min_robust_iou": 0.2}, "pass", False, []),
        ({"threshold": 0}, "pass", True, ["person"]),
    ],
    ids=["beyond-waiver", "expired", "expired-and-unneeded", "unneeded", "zero-threshold"],
)
def test_verdict_follows_the_waivers_threshold_and_expiry(
    changes, verdict, is_waived, unprotected_classes, data, check
):
    report = check(toys.RobustModel(), make_waived_policy(data, **changes))
    (rule,) = (rule for _, rule in report.rules if rule.waiver)
    assert (report.verdict, rule.waived, report.unprotected_classes) == (verdict, is_waived, unprotected_classes)
    assert rule.waiver.expired == ("expires" in changes)


def test_replay_uses_the_date_on_which_the_run_started(data, check):
    report = check(toys.RobustModel(), make_waived_policy(data))
    expires = report.run.policy["waivers"][0]["expires"] = report.waived_breaches[0][1].waiver.expires = "2020-01-01"
    report.run.started = f"{expires}T23:59:59+00:00"
    report.save(Path("out"))
    assert segguard.replay("out", model=toys.RobustModel(), device="cpu") == 0
    report.run.started = "2020-01-02T00:00:00+00:00"
    report.save(Path("out"))
    with pytest.raises(RunError, match="waiver"):
        segguard.replay("out", model=toys.RobustModel(), device="cpu")


def test_waiver_of_a_confidence_bound_applies_to_the_bound(data, check):
    policy = make_waived_policy(data) | {"confidence_level": 0.95}
    policy["scenarios"]["s"]["thresholds"].pop("slices")
    ((_, rule),) = check(toys.RobustModel(), policy).waived_breaches
    policy["waivers"][0]["threshold"] = (rule.bound.value + rule.value) / 2
    assert check(toys.RobustModel(), policy).verdict == "fail"


@pytest.mark.parametrize(
    ("path", "threshold", "expected"),
    [
        ("s/min_clean_miou", "10%", (None, None)),
        ("s/Person/min_robust_iou", "0.1", (None, "person")),
        ("s/slices/first/max_miou_drop", "60 %", ("first", None)),
        ("s/slices/first/road/min_clean_iou", "5e-2", ("first", "road")),
    ],
)
def test_rule_path_selects_exactly_one_rule(path, threshold, expected):
    Path("p.yaml").write_text(yaml.safe_dump(make_waived_policy(".", rule=path, threshold=threshold)))
    policy = load_policy("p.yaml")
    waived = [(rule.slice, rule.class_name) for rule in policy.scenarios["s"].rules if policy.find_waiver("s", rule)]
    assert waived == [expected] and load_policy(dump_policy(policy)) == policy


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rule": "s/person/min_robust_miou"}, "Did you mean 's/person/min_robust_iou'"),
        ({"rule": "s/*/min_robust_iou"}, "has no rule"),
        ({"threshold": 0.9}, "not looser"),
        ({"rule": "s/slices/first/max_miou_drop", "threshold": 60}, "not a fraction"),
        ({"expires": "01/03/2027"}, "YYYY-MM-DD"),
        ({"expires": "never"}, "YYYY-MM-DD"),
        ({"reason": "  "}, "waivers.0.reason"),
        ({"owner": None}, "waivers.0.owner"),
    ],
)
def test_invalid_waiver_is_rejected(changes, message):
    with pytest.raises(InputError, match=message):
        load_policy(make_waived_policy(".", **changes))


def test_second_waiver_of_a_rule_is_rejected():
    with pytest.raises(InputError, match="two waivers"):
        load_policy(make_waived_policy(".") | {"waivers": [WAIVER, WAIVER | {"threshold": 0.2}]})
