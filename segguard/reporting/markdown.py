"""The report as Markdown, for job summaries, pull-request comments and the MLflow run's description."""

import html
import re
from collections.abc import Iterator, Sequence
from urllib.parse import quote

from segguard.reporting import formatting, scope, tables
from segguard.reporting.next_steps import suggest_next_steps, wrap_command
from segguard.results.report import Report
from segguard.utils.logging import escape_control_characters

MAX_ROWS, MAX_BRIEF_ROWS, MAX_LIST_ITEMS = 60, 12, 6
COMMAND_WIDTH = 90  # columns, which a comment's code block shows without scrolling
# Markdown syntax, and what GitHub turns into links, mentions, emoji or math.
_SPECIAL_CHARACTERS = re.compile(r"[\\`*\[\]|~$#@]|:(?=[/a-z])|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])")


def escape_markdown(text: str) -> str:
    return html.escape(_SPECIAL_CHARACTERS.sub(r"\\\g<0>", escape_control_characters(text)), quote=False)


def render_table(table: tables.Table, max_rows: int | None = None) -> str:
    rows = table.rows[:max_rows]
    lines = [[*map(escape_markdown, table.header)], ["---"] * len(table.header)]
    lines += [[*map(escape_markdown, row)] for row in rows]
    text = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    if omitted_count := len(table.rows) - len(rows):
        text += f"\n\n{formatting.format_count(omitted_count, 'more row')} in report.html."
    return text


def render_summary(report: Report, details: bool = True) -> str:
    """Render one screen for a pull-request comment and, with `details`, every rule and scenario after it."""
    blocks = [
        *_render_verdict(report, MAX_ROWS if details else MAX_LIST_ITEMS),
        *(_render_details(report) if details else ()),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _render_verdict(report: Report, max_list_items: int) -> Iterator[str]:
    yield f"## segguard, {escape_markdown(report.name)}: {escape_markdown(formatting.format_headline(report))}"
    yield _render_list([f"Note: {note}" for note in formatting.collect_notes(report)], max_list_items)
    if report.rules:
        table = tables.build_brief_rule_table(report, tables.sort_rules(report), with_trend=True)
        breach_count = len(report.breaches) + len(report.waived_breaches)
        yield render_table(table, min(max(breach_count, MAX_BRIEF_ROWS), MAX_ROWS))
    elif report.scenarios:
        yield render_table(tables.build_metric_table(report), MAX_BRIEF_ROWS)
    yield _render_list(tables.list_waivers(report), max_list_items)
    yield escape_markdown(formatting.describe_baseline(report) or "")
    if untested := scope.list_untested(report):
        yield f"**Not tested**\n\n{_render_list(untested, max_list_items)}"
    for step in suggest_next_steps(report)[:1]:
        yield f"**Next: {step.title}.** {escape_markdown(step.description)}"
        yield "\n".join(f"    {escape_control_characters(line)}" for line in wrap_command(step, COMMAND_WIDTH))
    if url := report.run.mlflow_url:
        yield f"[This run in MLflow]({quote(url, safe=':/#%[]')})"


def _render_list(items: Sequence[str], max_count: int = MAX_ROWS) -> str:
    lines = [f"- {escape_markdown(item)}" for item in items[:max_count]]
    if omitted_count := len(items[max_count:]):
        lines.append(f"- {omitted_count} more in report.html.")
    return "\n".join(lines)


def _render_details(report: Report) -> Iterator[str]:
    if report.rules:
        yield "### Rules"
        yield _render_list([formatting.describe_breach(*breach) for breach in report.breaches])
        yield render_table(tables.build_rule_table(report), MAX_ROWS)
        yield _render_list(tables.define_rule_statuses(report))
    for name, scenario in report.scenarios.items():
        yield f"### {escape_markdown(name)}: {escape_markdown(formatting.format_scenario_heading(scenario))}"
        yield from map(escape_markdown, formatting.describe_missed_objects(scenario))
        yield from (render_table(table, MAX_ROWS) for table in tables.build_scenario_tables(report, scenario))
