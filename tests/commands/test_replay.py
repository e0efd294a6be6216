"""`segguard replay` recomputes the verdict."""

import json
from pathlib import Path

import pytest

import segguard
from segguard import RunError
from tests.support import toys

BREACHED_RULES = {"absolute": {"min_robust_miou": 0.95}, "regression": {"max_regression": 0.01}}


def edit_report(values, edit):
    """Make the last rule's breach read as a pass, changing the fields that `edit` names."""
    rules = values["scenarios"]["s"]["rules"]
    values["verdict"] = "pass"
    if edit != "verdict":
        rules[-1]["passed"] = True
    match edit:
        case "threshold":
            rules[-1]["threshold"] = 0 if rules[-1]["floor"] else 1
        case "value":
            rules[-1]["value"] = rules[-1]["threshold"]
        case "deleted rule":
            del rules[-1]
        case "deleted scenario":
            values["scenarios"] = {}
        case "deleted baseline":
            values["baseline"] = None


@pytest.mark.parametrize("kind", BREACHED_RULES)
def test_edited_verdict_is_detected(kind, data, check):
    policy = toys.make_policy(data, thresholds={"min_clean_miou": 0.1} | BREACHED_RULES[kind])
    assert check(toys.VulnerableModel(), policy, baseline=toys.RobustModel()).verdict == "fail"
    assert segguard.replay("out", model=toys.VulnerableModel(), device="cpu") == 0
    content = Path("out/report.json").read_text()
    for edit in ("verdict", "passed", "threshold", "value", "deleted rule", "deleted scenario", "deleted baseline"):
        values = json.loads(content)
        edit_report(values, edit)
        Path("out/report.json").write_text(json.dumps(values))
        with pytest.raises(RunError, match="does not reproduce"):
            segguard.replay("out", model=toys.VulnerableModel(), device="cpu")


def test_error_or_failure_without_cause_is_detected(data, check):
    report = check(toys.VulnerableModel(), toys.make_policy(data, ["noise"], thresholds={"min_robust_miou": 0.1}))
    for update in ({"verdict": "fail"}, {"error": "The model crashed."}, {"upper_bounds": True}):
        report.model_copy(update=update).save(Path("out"))
        with pytest.raises(RunError, match="verdict"):
            segguard.replay("out", model=toys.VulnerableModel(), device="cpu")
