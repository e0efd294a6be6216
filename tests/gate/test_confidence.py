"""Sampling error and convergence in a check's rules and verdict."""

from pathlib import Path

import pytest

from segguard import InputError
from segguard.gate.confidence import find_unconverged_search
from segguard.reporting.formatting import collect_notes, format_headline
from segguard.reporting.next_steps import suggest_next_steps
from segguard.results.report import CurvePoint
from tests.support import toys
from tests.support.sample_files import write_sample

SEQUENCE_COUNT, FRAME_COUNT = 4, 3


@pytest.fixture
def check_clean_rule(check):
    """Check a clean mIoU rule on sequences of identical frames, whose annotations differ in quality."""
    image, labels = toys.generate_scene(0)
    for sequence in range(SEQUENCE_COUNT):
        mask = labels.copy()
        mask[:, : 2 * sequence] = 2
        for frame in range(FRAME_COUNT):
            write_sample(f"drive{sequence}_{frame}", image, mask)

    def run_check(threshold, pattern=None, **overrides):
        policy = toys.make_policy(".", ["noise"], thresholds={"min_clean_miou": threshold}, **overrides)
        policy["data"] |= {"sequence_pattern": pattern} if pattern else {}
        report = check(toys.RobustModel(), policy)
        return report, report.rules[0][1]

    return run_check


def test_rule_passes_only_if_its_bound_does(check_clean_rule):
    _, independent = check_clean_rule(0.1, confidence_level=0.95)
    report, correlated = check_clean_rule(0.1, r"^(\w+?)_\d+", confidence_level="95%")
    assert report.passed and report.images[3].sequence == "drive1" and correlated.required_sample is None
    assert correlated.interval[0] < correlated.bound.value < independent.interval[0] < independent.bound.value

    threshold = (correlated.bound.value + independent.interval[0]) / 2
    assert check_clean_rule(threshold, confidence_level=0.95)[0].passed
    report, rule = check_clean_rule(threshold, r"^(\w+?)_\d+")
    assert report.passed and rule.close and rule.bound is None
    sample = rule.required_sample
    assert sample.sequences > SEQUENCE_COUNT and sample.images > SEQUENCE_COUNT * FRAME_COUNT
    assert f"about {sample.images} images in {sample.sequences} sequences" in Path("out/summary.md").read_text()

    report, rule = check_clean_rule(threshold, r"^(\w+?)_\d+", confidence_level=0.95)
    assert report.exit_code == 1 and rule.passed is False and rule.value > threshold
    assert [step.title for step in suggest_next_steps(report)][:-1] == ["Enlarge the sample"]
    for name in ("summary.md", "junit.xml", "report.html"):
        assert f"95% confidence bound of {rule.bound.value:.3f} is below" in Path("out", name).read_text()


def test_single_sequence_cannot_pass_a_confidence_level(check_clean_rule):
    assert check_clean_rule(0.1, "^(drive)")[1].interval == (0, 1)
    with pytest.raises(InputError, match="two sequences or more"):
        check_clean_rule(0.1, "^(drive)", confidence_level=0.95)


def test_pass_names_a_search_that_was_still_improving(data, check):
    policy = toys.make_policy(data, ["sparse_rs", "pixle"], queries=4, thresholds={"min_robust_miou": 0.01})
    report = check(toys.RobustModel(), policy)
    scenario = report.scenarios["s"]
    scenario.budget["queries"] = 100

    def find_search(**curves):
        for key, values in curves.items():
            attack = scenario.attacks[key]
            attack.robust_miou = values[-1]
            attack.curve = [
                CurvePoint(queries=queries, robust_miou=value, iou={}, sparsity=0)
                for queries, value in zip((1, 50, 99, 100), values, strict=True)
            ]
        return find_unconverged_search(scenario)

    assert find_search(sparse_rs=(0.9, 0.505, 0.5, 0.5), pixle=(0.9, 0.8, 0.7, 0.7)) is None
    assert find_search(pixle=(0.9, 0.8, 0.6, 0.6)).attack == "pixle"  # it would overtake the other
    scenario.unconverged_search = find_search(sparse_rs=(0.9, 0.55, 0.5, 0.5), pixle=(0.9, 0.9, 0.9, 0.9))
    assert "the search had not converged in s" in format_headline(report)
    assert any("From query 50 to 100" in note and "0.550 → 0.500" in note for note in collect_notes(report))
    scenario.rules[0].attacked = False
    assert find_unconverged_search(scenario) is None


def test_check_distinguishes_a_short_search_from_a_converged_one(data, check):
    def check_with_queries(model, queries):
        policy = toys.make_policy(data, ["auto"], queries=queries, thresholds={"min_robust_miou": 0.001})
        return format_headline(check(model, policy))

    assert "not converged" in check_with_queries(toys.VulnerableModel(), 2)
    assert "converged" not in check_with_queries(toys.RobustModel(), 40)
