"""Console output. User-supplied names are passed as `Text`, so that rich does not parse them as markup."""

import os
import shutil
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from segguard.reporting import formatting, scope, tables
from segguard.reporting.formatting import format_number
from segguard.reporting.next_steps import suggest_next_steps, wrap_command
from segguard.results.output_directory import HTML_FILE
from segguard.results.report import Report
from segguard.utils.logging import create_escaping_stream, escape_control_characters, redact

MAX_WIDTH = 100  # columns, which a CI log shows without wrapping
WIDE_TABLE_WIDTH = 240  # for a grid of measurements, whose numbers must not wrap
MAX_BREACH_ROWS, MAX_TABLE_ROWS, MAX_LIST_ITEMS = 20, 10, 6
_INDENT = "  "
VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "error": "bold yellow"}


class _PipeSafeConsole(Console):
    def on_broken_pipe(self) -> None:
        """Discard further output when the reader, such as `head`, closes the pipe. rich would exit with code 1."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def _create_console(stderr: bool = False, max_width: int = MAX_WIDTH) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    width = min(shutil.get_terminal_size().columns, max_width) if stream.isatty() else max_width
    return _PipeSafeConsole(file=create_escaping_stream(stream), width=width)


def print_line(text: str, style: str = "", stderr: bool = False) -> None:
    _create_console(stderr).print(Text(escape_control_characters(text), style), soft_wrap=True)


def print_paragraph(text: str, style: str = "", indent: str = "") -> None:
    """Print `text` within `MAX_WIDTH`, with a hanging indent."""
    width = _create_console().width
    text = redact(escape_control_characters(text))  # before wrapping, which could split a secret
    for line in textwrap.wrap(
        text, width, initial_indent=indent, subsequent_indent=indent + _INDENT, break_on_hyphens=False
    ):
        print_line(line, style)


def print_warning(text: str) -> None:
    print_line(f"Warning: {text}", "yellow", stderr=True)


def print_table(
    table: tables.Table, max_rows: int | None = None, full_file: str = HTML_FILE, max_width: int = MAX_WIDTH
) -> None:
    rich_table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    console = _create_console(max_width=max_width)
    rows = [[Text(escape_control_characters(cell)) for cell in row] for row in table.rows[:max_rows]]
    for index, title in enumerate(table.header):
        # A rule's name is pasted into a waiver, so the other columns wrap first.
        is_unbroken = title == tables.RULE_COLUMN and all(row[index].cell_len <= console.width // 2 for row in rows)
        rich_table.add_column(Text(escape_control_characters(title)), overflow="fold", no_wrap=is_unbroken)
    for index, row in enumerate(rows):
        rich_table.add_row(*row, style="red" if index < table.breach_count else "")
    console.print(rich_table)
    if omitted_count := len(table.rows) - rich_table.row_count:
        print_line(f"... and {omitted_count} more in {full_file}")
    print_line("")


def print_report(report: Report, output_directory: Path) -> None:
    """Print one screen: the verdict, the rules that decided it, what was not tested, and the next command."""
    _print_items([f"Note: {note}" for note in formatting.collect_notes(report)], "yellow")
    _print_verdict(report)
    if untested := scope.list_untested(report):
        print_line("Not tested", "bold")
        _print_items([f"- {item}" for item in untested])
    for step in suggest_next_steps(report)[:1]:
        print_paragraph(f"Next: {step.title}" + ("" if step.command else f". {step.description}"), "bold")
        for line in wrap_command(step, MAX_WIDTH - len(_INDENT)):
            print_line(_INDENT + line)
    print_line(f"Report: {output_directory / HTML_FILE}")


def _print_verdict(report: Report) -> None:
    """Print the headline, and the breached and waived rules. Without any, print the other rules or the metrics."""
    headline, *qualifiers = formatting.list_headline_clauses(report)
    print_paragraph(headline, _get_verdict_style(report))
    for qualifier in qualifiers:
        print_paragraph(f"- {qualifier}", "yellow")
    print_line("")
    if breaches := [*report.breaches, *report.waived_breaches]:
        print_table(tables.build_brief_rule_table(report, breaches), MAX_BREACH_ROWS)
    elif report.rules:
        close_rules_first = sorted(report.rules, key=lambda entry: not entry[1].close)
        print_table(tables.build_brief_rule_table(report, close_rules_first), MAX_TABLE_ROWS)
    elif report.scenarios:
        print_table(tables.build_metric_table(report), MAX_TABLE_ROWS)
    _print_items(tables.list_waivers(report), "yellow")
    print_paragraph(formatting.describe_baseline(report) or "", "dim")


def _print_items(items: Sequence[str], style: str = "") -> None:
    for item in items[:MAX_LIST_ITEMS]:
        print_paragraph(item, style)
    if omitted_count := len(items[MAX_LIST_ITEMS:]):
        print_line(f"... and {omitted_count} more in {HTML_FILE}", style)


def _get_verdict_style(report: Report) -> str:
    return "bold" if report.passed and report.report_only else VERDICT_STYLES[report.verdict]


def print_hardening_summary(before: Report, after: Report) -> None:
    """Print the metrics of the original and the hardened model, and the verdict of the latter."""
    original_metrics = _collect_summary_metrics(before)
    rows = [
        [name, format_number(original_metrics.get(name)), format_number(value)]
        for name, value in _collect_summary_metrics(after).items()
    ]
    rows.append(["Gate", formatting.format_verdict(before), formatting.format_verdict(after)])
    print_table(tables.Table(["", "Before", "After"], rows))
    print_line("The new model's gate:")
    _print_verdict(after)
    if after.error:
        print_warning(after.error)
    print_line(f"Report: {Path(after.run.output, HTML_FILE)}")


def _collect_summary_metrics(report: Report) -> dict[str, float | None]:
    metrics: dict[str, float | None] = {"Clean mIoU": report.clean.miou if report.clean else None}
    for scenario_name, scenario in report.scenarios.items():
        metrics[f"{scenario_name}: robust mIoU"] = scenario.worst_case.robust_miou
        for class_name in report.critical_classes:
            metrics[f"{scenario_name}: robust IoU of {class_name}"] = scenario.worst_case.iou[class_name]
    return metrics
