"""What a release stored must open in every later one. Never regenerate `stored/`; add a directory beside it.

`format-1-complete` has three runs of one model and policy. `baseline` is the first baseline, `paused` was cancelled
with two searches suspended at 10 queries, and `check` resumed it with a baseline and transferred perturbations.
"""

import json
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

import segguard
from segguard.attacks.registry import ATTACKS, find_attack
from segguard.policy import load_policy
from segguard.results.store import StoreEntry
from tests.support import paths
from tests.support.paths import STORED

COMPLETE = paths.FIXTURES / "stored/format-1-complete"
STORED_WEAVE_VERSION = 2
RUNS = ["baseline", "paused", "check"]
MODEL_OPTIONS = {"config": COMPLETE / "config.py", "imports": ["stored_backbone"]}


@pytest.fixture
def check_stored_model(check, monkeypatch):
    monkeypatch.syspath_prepend(COMPLETE)
    options = {"baseline": COMPLETE / "baseline", **MODEL_OPTIONS}
    return lambda policy=COMPLETE / "policy.yaml", **overrides: check(
        COMPLETE / "model.pth", policy, **options | overrides
    )


def load_upgraded_policy():
    """Apply the upgrade step that keeps the meaning of the stored policy's class caps."""
    overrides = [f"scenarios.{name}.budget.class_area_source=prediction" for name in ("decision-based", "tight")]
    return load_policy(COMPLETE / "policy.yaml", overrides=overrides)


def assert_contains(loaded, stored, path="root"):
    """Every stored key must survive loading with its value. A later release may add keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in loaded, f"{path}.{key} is dropped"
            assert_contains(loaded[key], value, f"{path}.{key}")
    elif isinstance(stored, list):
        for index, pair in enumerate(zip(loaded, stored, strict=True)):
            assert_contains(*pair, f"{path}[{index}]")
    else:
        assert loaded == stored, path


def count_current_results(report):
    """Count the finished results whose attack still has the stored version."""
    attacks = [(scenario, attack) for scenario in report.scenarios.values() for attack in scenario.attacks.values()]
    return len(report.images) * sum(
        attack.finished and attack.version == find_attack(attack.name, scenario.threat, attack.access).version
        for scenario, attack in attacks
    )


def test_a_format_1_check_replays_and_serves_as_a_baseline(check):
    model = STORED / "toy.safetensors"
    assert segguard.replay(STORED / "check", model=model, data=STORED / "data", device="cpu") < 1e-3
    report = check(model, STORED / "policy.yaml", baseline=STORED / "check")
    assert report.clean == segguard.Report.load(STORED / "check").clean


@pytest.mark.parametrize("run", RUNS)
def test_every_stored_field_is_loaded(run):
    stored_report = json.loads((COMPLETE / run / "report.json").read_text())
    assert_contains(segguard.Report.load(COMPLETE / run).model_dump(mode="json"), stored_report)
    for path in (COMPLETE / run).glob("results/*/*.npz"):
        with zipfile.ZipFile(path) as archive:
            assert_contains(
                StoreEntry(path).read_result().model_dump(mode="json"), json.loads(archive.read("result.json"))
            )


@pytest.mark.parametrize("run", ["baseline", "check"])
def test_stored_perturbations_replay(run, monkeypatch):
    monkeypatch.syspath_prepend(COMPLETE)
    options = {"model": COMPLETE / "model.pth", "data": COMPLETE / "data", "device": "cpu", **MODEL_OPTIONS}
    assert segguard.replay(COMPLETE / run, **options) < 1e-3


def test_stored_run_serves_as_baseline_and_transfer_source(check_stored_model):
    # `auto` leaves this model an mIoU under the stored `max_regression` of 0.2, which could therefore never fail.
    policy = load_policy(COMPLETE / "policy.yaml", overrides=["scenarios.white-box.thresholds.max_regression=0.05"])
    report = check_stored_model(policy, transfer_from=[COMPLETE / "check"])
    regressions = [rule for _, rule in report.rules if rule.compares]
    assert len(regressions) == 3 and all(rule.passed for rule in regressions)
    assert any("another class_area_source" in warning for warning in report.warnings)
    stored_scenario = segguard.Report.load(COMPLETE / "check").scenarios["white-box"]
    assert report.scenarios["white-box"].worst_case.robust_miou <= stored_scenario.worst_case.robust_miou + 1e-9


@pytest.mark.parametrize("run", ["baseline", "paused"])
def test_resume_reuses_stored_results(run, check_stored_model):
    shutil.copytree(COMPLETE / run, "out")
    report = check_stored_model(load_upgraded_policy(), resume=True)
    assert report.reused_results == count_current_results(segguard.Report.load(COMPLETE / run)) > 0


def test_resume_repeats_a_suspended_search_of_an_older_version(check_stored_model):
    shutil.copytree(COMPLETE / "paused", "out")
    (suspended,) = (entry for entry in segguard.Report.load("out").rounds if entry.attack == "weave")
    report = check_stored_model(load_upgraded_policy(), resume=True)
    weave = report.scenarios["decision-based"].attacks["weave"]
    assert suspended not in report.rounds and weave.finished and weave.version > STORED_WEAVE_VERSION


def test_resume_continues_a_suspended_search_of_the_same_version(check_stored_model, monkeypatch):
    monkeypatch.setitem(ATTACKS, "weave", [replace(find_attack("weave", "sparse"), version=STORED_WEAVE_VERSION)])
    shutil.copytree(COMPLETE / "paused", "out")
    paused = segguard.Report.load("out")
    (suspended,) = (entry for entry in paused.rounds if entry.attack == "weave")
    report = check_stored_model(load_upgraded_policy(), resume=True)
    assert not suspended.last and suspended in report.rounds
    for path in (COMPLETE / "paused/results" / suspended.key[:32]).iterdir():
        resumed_path = Path("out", path.relative_to(COMPLETE / "paused"))
        assert (
            StoreEntry(resumed_path).read_result().seconds == StoreEntry(path).read_result().seconds
        )  # a repeat would be timed again


def test_later_format_is_rejected():
    Path("report.json").write_text('{"schema_version": 2}')
    with pytest.raises(segguard.InputError, match="later segguard"):
        segguard.Report.load("report.json")
