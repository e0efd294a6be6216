"""Verdicts, rules, objects and slices in the text formats."""

import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest

from segguard import InputError, Report
from segguard.attacks import ATTACKS
from segguard.reporting import console, junit, markdown, scope, tables
from segguard.reporting.formatting import (
    describe_missed_objects,
    format_count,
    format_headline,
    format_interval,
    format_percent,
)
from segguard.reporting.next_steps import NextStep, wrap_command
from segguard.tracking.upload import build_image_table, collect_metrics, collect_tags
from tests.support import paths, toys

MIN_MIOU_RULE = {"min_robust_miou": 0.01}
SPARSE_BUDGET = {"sparsity": 0.02, "queries": 4}


def make_policy(data, **scenarios):
    return toys.make_policy(data, report_only=False, scenarios=scenarios, critical_classes=["person"])


def make_scenario(attack, thresholds=MIN_MIOU_RULE, budget=SPARSE_BUDGET):
    return {"budget": budget, "attacks": [attack], "thresholds": thresholds}


def read_junit_results():
    cases = ElementTree.parse("out/junit.xml").iter("testcase")
    return {case.get("name"): [child.tag for child in case] for case in cases}


def test_headline_names_the_threat_model_of_each_scenario_with_rules(data, check, capsys):
    scenarios = {
        "white": make_scenario("spgd"),
        "black": make_scenario("sparse_rs"),
        "control": make_scenario("noise"),
        "fog": make_scenario("auto", budget={"corruptions": ["fog"]}),
        "zero": make_scenario("noise", budget={"sparsity": 0, "queries": 1}),
    }
    report = check(toys.RobustModel(), make_policy(data, **scenarios), quiet=False)
    line = (
        "PASS: 5 of 5 rules hold against an attacker with gradients (white), a decision-based attacker with labels "
        "only (black), noise only, with no search (control), corruptions only, with no search (fog) and no attacker, "
        "with a zero budget (zero)"
    )
    files = [Path("out", name).read_text() for name in ("summary.md", "junit.xml", "report.html")]
    printed = " ".join(capsys.readouterr().out.split())
    assert all(line in output for output in (printed, *files, collect_tags(report)["verdict_line"]))
    assert "| Corruption | mIoU | Worst on |" in files[0]

    report.unprotected_classes, report.scenarios["black"].unconverged_search = [], None
    for name in scenarios.keys() - {"black"}:
        report.scenarios[name].unconverged_search = None
        report.scenarios[name].rules = []
    assert format_headline(report) == "PASS: 1 of 1 rule holds against a decision-based attacker with labels only"
    report.scenarios["black"].rules[0].attacked = False
    suffix = "; decision-based attacks only in black"
    assert format_headline(report) == f"PASS: 1 of 1 rule holds against no attacker, on the clean images{suffix}"


def test_report_only_run_is_not_called_a_pass(data, check, capsys):
    report = check(toys.RobustModel(), toys.make_policy(data, ["noise"], critical_classes=["person"]), quiet=False)
    files = [Path("out", name).read_text() for name in ("summary.md", "junit.xml", "report.html")]
    assert report.exit_code == 0
    for output in (capsys.readouterr().out, *files):
        assert "REPORT ONLY: the policy has no rule to test" in output and "PASS" not in output


def test_first_baseline_is_reported_and_a_regression_shows_both_values(data, check):
    policy = make_policy(data, s=make_scenario("noise", MIN_MIOU_RULE | {"max_regression": 0.001}))
    first = check(toys.VulnerableModel(), policy, first_baseline=True)
    assert format_headline(first).endswith("; no baseline, so 1 regression rule not tested")
    assert read_junit_results() == {"min_robust_miou": [], "max_regression": ["skipped"]}

    Path("out").rename("main")
    second = check(toys.RobustModel(), policy, baseline="main")
    robust = [report.scenarios["s"].worst_case.robust_miou for report in (first, second)]
    summary = Path("out/summary.md").read_text()
    assert "{:.3f} → {:.3f}, clean {:.3f} → {:.3f}".format(*robust, first.clean.miou, second.clean.miou) in summary
    assert "Baseline: main, " in summary and first.run.started in summary


def test_rule_that_cannot_fail_is_a_junit_error_with_its_reason(data, check):
    with pytest.raises(InputError):
        check(toys.RobustModel(), make_policy(data, s=make_scenario("noise", MIN_MIOU_RULE | {"max_miou_drop": 0.99})))
    assert read_junit_results()["max_miou_drop"] == ["error"]
    *_, row = (line for line in Path("out/summary.md").read_text().splitlines() if line.startswith("| not tested"))
    assert "no attack could" in row and "0.99" in row


def test_scenario_that_never_ran_shows_no_metric(data, check, capsys):
    scenarios = {
        "a": make_scenario("noise", {"min_clean_miou": 0.999}),
        "b": make_scenario("spgd", {"max_miou_drop": 0.1}),
    }
    report = check(toys.RobustModel(), make_policy(data, **scenarios), fail_fast=True, quiet=False)
    files = [Path("out", name).read_text() for name in ("summary.md", "junit.xml")]
    for output in (capsys.readouterr().out, *files):
        assert "not run" in output and "0.000" not in output
    assert not [metric for metric in collect_metrics(report) if "robust" in metric.key and metric.value]
    assert build_image_table(report) == {}


def test_objects_and_slices_appear_in_every_text_format(data, check):
    policy = make_policy(data, s=make_scenario("noise"))
    policy["data"]["slices"] = {"first": "0*", "rest": "[12]*"}
    report = check(toys.RobustModel(), policy)
    result = report.scenarios["s"]
    objects = result.worst_case.objects["person"]

    def describe_pixel_counts(*pixels):
        objects.pixels_to_hide, objects.found, objects.annotated = list(pixels), len(pixels), len(pixels)
        objects.lost = len(pixels) - pixels.count(None)
        return "".join(describe_missed_objects(result))

    assert describe_pixel_counts(None, None) == ""
    assert describe_pixel_counts(1) == "The one detected person object is missed with 1 changed pixel."
    assert (
        describe_pixel_counts(7, None, None)
        == "1 of the 3 detected person objects is missed with 7 changed pixels or fewer."
    )
    sentence = describe_pixel_counts(30, 2, None, 9, 9)
    assert sentence == "At least half of the 5 detected person objects are missed with 9 changed pixels or fewer."
    for output in (markdown.render_summary(report), junit.render_junit_xml(report).decode()):
        weakest, strongest = (
            output.index(f"{slice_result.clean_miou:.3f} → {slice_result.robust_miou:.3f}")
            for slice_result in result.slices.values()
        )
        assert sentence in output and "1 (20%)" in output and "False positives" in output and weakest < strongest

    metrics = {(key, step): value for key, value, step in collect_metrics(report)}
    assert [metrics["s/objects/person/lost_by_pixels", pixels] for pixels in (2, 9, 30)] == [0.2, 0.6, 0.8]
    assert metrics["_headline/most_objects_lost/person", 0] == metrics["s/objects/person/lost", 0] == 4
    assert metrics["s/slice/first/robust_miou", 0] == result.slices["first"].robust_miou
    assert build_image_table(report)["robust_iou/person"][0] == result.slices["first"].iou["person"]


def test_format_1_report_renders_in_the_text_formats():
    report = Report.load(paths.FIXTURES / "stored/format-1/check")
    line = format_headline(report)
    assert (
        "attacker with" in line
        and line in markdown.render_summary(report)
        and line in junit.render_junit_xml(report).decode()
    )
    assert build_image_table(report)["image"]


def test_console_and_comment_fit_one_screen_with_every_breach(data, check, capsys):
    thresholds = {"min_clean_miou": 0.01, "classes": {"person": {"min_robust_iou": 0.99, "max_iou_drop": 0.001}}}
    scenarios = {"a scenario with a rather long name " * 2: make_scenario("spgd", thresholds)}
    report = check(toys.VulnerableModel(), make_policy(data, **scenarios, ungated=make_scenario("noise", {})))
    report.run.model_in_memory, report.run.model = False, "a directory/" * 5 + "model.pt"
    console.print_report(report, Path("out"))
    printed, comment = capsys.readouterr().out, markdown.render_summary(report, details=False)
    assert max(map(len, printed.splitlines())) <= 100 and len(report.breaches) == 2
    for output in (printed, comment):
        assert len(output.splitlines()) <= 24 and "no rule: ungated" in output and "L∞ perturbations, patches" in output
        assert all(f"{rule.value:.3f}" in output and f" {rule.threshold}" in output for _, rule in report.breaches)
    assert "Misclassified as" not in markdown.render_summary(report) + junit.render_junit_xml(report).decode()
    assert "Misclassified as</th>" in Path("out/report.html").read_text()


def test_wrapped_command_has_the_same_arguments():
    step = NextStep("", "", shlex.join(["segguard", "replay", "it's $HOME", *["--model", "a b; c" * 5] * 4]))
    lines = wrap_command(step, 60)
    assert len(lines) == 5 and max(map(len, lines)) <= 60
    assert shlex.split("\n".join(lines).replace("\\\n", "")) == shlex.split(step.command)


def test_fail_fast_report_says_how_early_it_stopped(data, check, capsys):
    scenario = make_scenario("weave", {"min_robust_miou": 0.99}, {"sparsity": 0.02, "queries": 1000})
    report = check(toys.VulnerableModel(), make_policy(data, s=scenario), fail_fast=True, quiet=False)
    progress = f"s stopped at {report.scenarios['s'].attacks['weave'].queries:.0f} (weave) of 1,000 queries"
    for output in (" ".join(capsys.readouterr().out.split()), Path("out/report.html").read_text()):
        assert progress in output and "missed objects are lower bounds" in output


def test_every_built_in_attack_has_a_description():
    assert ATTACKS.keys() <= scope.ATTACK_DESCRIPTIONS.keys()


def test_percentages_intervals_and_plurals_are_formatted():
    assert [format_percent(fraction) for fraction in (0.00125, 0.9999, 10.4)] == ["0.125%", "100%", "1040%"]
    assert format_interval((-0.017, -0.0001)) == "-0.017 to 0.000"
    assert [format_count(count, "image") for count in (0, 1, 1000)] == ["0 images", "1 image", "1,000 images"]


def test_console_wraps_other_columns_before_a_rule_name(capsys):
    rule_name = "sparse/pedestrian/max_objects_regression"
    row = ["BREACHED (close)", rule_name, "0.323", "≤ 0.05", "under hide, 0.452 → 0.129"]
    console.print_table(tables.Table(["Result", tables.RULE_COLUMN, "Value", "Threshold", "Cause"], [row]))
    printed = capsys.readouterr().out
    assert rule_name in printed and max(map(len, printed.splitlines())) <= console.MAX_WIDTH
