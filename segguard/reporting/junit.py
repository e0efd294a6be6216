"""The report as JUnit XML: one test case for each rule, and an erroring one for a run without a verdict."""

from collections.abc import Iterator
from xml.etree import ElementTree

from segguard.reporting import formatting, scope, tables
from segguard.results.report import Report, RuleResult
from segguard.utils.logging import escape_control_characters

_TAGS_BY_COUNTER = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render_junit_xml(report: Report) -> bytes:
    root = ElementTree.Element("testsuites")
    suite = _add_element(root, "testsuite", name=f"segguard.{report.name}", time=f"{report.run.seconds:.1f}")
    for scenario_name, rule in report.rules:
        test_case = _add_element(suite, "testcase", classname=scenario_name, name=rule.rule)
        if not rule.passed or rule.waived:
            tag, message = _describe_result(report, scenario_name, rule)
            _add_element(test_case, tag, message=message)
    if report.error:
        test_case = _add_element(suite, "testcase", classname="segguard", name="evaluation")
        _add_element(test_case, "error", message=report.error)
    for counter, tag in _TAGS_BY_COUNTER.items():
        suite.set(counter, str(len(suite.findall(f".//{tag}"))))
    _add_element(suite, "system-out").text = "\n".join(map(escape_control_characters, _render_output_lines(report)))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)


def _add_element(parent: ElementTree.Element, tag: str, **attributes: str) -> ElementTree.Element:
    escaped_attributes = {name: escape_control_characters(value) for name, value in attributes.items()}
    return ElementTree.SubElement(parent, tag, escaped_attributes)


def _describe_result(report: Report, scenario_name: str, rule: RuleResult) -> tuple[str, str]:
    """Return the XML tag and the message for a rule that did not pass, or passed only by a waiver."""
    if rule.passed is False:
        return "failure", formatting.describe_breach(scenario_name, rule)
    if rule.waived:
        return "skipped", f"{formatting.WAIVED} {formatting.describe_breach(scenario_name, rule)}"
    if rule.untested:
        tag = "skipped" if formatting.is_awaiting_baseline(report, rule) else "error"
        return tag, f"Not tested: {rule.untested}."
    status = formatting.get_rule_status(report.scenarios[scenario_name], rule)
    return "skipped", f"{status}: {formatting.GLOSSARY[status]}"


def _render_output_lines(report: Report) -> Iterator[str]:
    yield formatting.format_headline(report)
    yield from filter(None, [report.run.mlflow_url, *formatting.collect_notes(report)])
    yield from _render_table_lines(tables.build_rule_table(report))
    yield from filter(None, [*tables.list_waivers(report), formatting.describe_baseline(report)])
    yield from scope.list_untested(report)
    for name, scenario in report.scenarios.items():
        yield f"Scenario {name}: {formatting.format_scenario_heading(scenario)}"
        for table in tables.build_scenario_tables(report, scenario):
            yield from _render_table_lines(table)
        yield from formatting.describe_missed_objects(scenario)


def _render_table_lines(table: tables.Table) -> Iterator[str]:
    """Prefix each cell with its column title, since CI systems show this text in a proportional font."""
    for row in table.rows:
        yield "  " + "; ".join(f"{title}: {cell}" for title, cell in zip(table.header, row, strict=True) if cell)
