"""The tables of a report, independent of the output format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from segguard.reporting import formatting
from segguard.reporting.formatting import format_change, format_count, format_interval, format_number, format_percent
from segguard.results.report import (
    ObjectMetrics,
    Report,
    RuleResult,
    ScenarioResult,
    SeverityPoint,
    SliceResult,
    TrackMetrics,
)

MAX_TRANSITION_CLASSES = 3  # in one cell
MAX_TREND_VALUES = 4  # in one cell
MAX_UNWRAPPED_LENGTH = 14  # of a cell, in characters
MAX_WORD_LENGTH = 30  # a longer word may break anywhere
RULE_COLUMN = "Rule"  # its cells are paths, which may wrap after a slash

Row = Mapping[str, str]  # cells by column title
ScenarioRule = tuple[str, RuleResult]  # a rule with its scenario's name


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    title: str = ""
    breach_count: int = 0  # the number of leading rows that show a breached rule

    @classmethod
    def from_rows(cls, title: str, rows: Iterable[Row]) -> Table:
        """Order the columns by first occurrence, and omit those that are empty in every row."""
        rows = list(rows)
        columns = dict.fromkeys(column for row in rows for column in row)
        header = [column for column in columns if any(row.get(column) for row in rows)]
        return cls(header, [[row.get(column, "") for column in header] for row in rows], title)

    @property
    def min_width(self) -> int:
        """The width in characters when the titles and the long cells wrap."""
        width = 0
        for index, title in enumerate(self.header):
            cell_widths = [_compute_min_cell_width(title, row[index]) for row in self.rows]
            width += max([*cell_widths, *map(len, title.split())], default=0) + 1
        return width


def choose_wrapping(title: str, cell: str) -> Literal["none", "words", "anywhere"]:
    """Return where a cell of the column `title` may wrap in the HTML report."""
    if len(cell) <= MAX_UNWRAPPED_LENGTH:
        return "none"
    return "words" if _measure_longest_word(title, cell) <= MAX_WORD_LENGTH else "anywhere"


def _measure_longest_word(title: str, cell: str) -> int:
    return max(map(len, (cell.replace("/", "/ ") if title == RULE_COLUMN else cell).split()), default=0)


def _compute_min_cell_width(title: str, cell: str) -> int:
    widths = {"none": len(cell), "words": _measure_longest_word(title, cell), "anywhere": MAX_UNWRAPPED_LENGTH}
    return widths[choose_wrapping(title, cell)]


def sort_rules(report: Report) -> list[ScenarioRule]:
    """Return every rule: first the breached ones, and then the waived ones."""
    return sorted(report.rules, key=lambda entry: (entry[1].passed is not False, not entry[1].waived))


def build_brief_rule_table(report: Report, rules: Sequence[ScenarioRule], with_trend: bool = False) -> Table:
    """List `rules`, which start with the breached ones, in the few columns that fit a console or a comment."""
    rows = []
    for name, rule in rules:
        full_row = _build_rule_row(name, report.scenarios[name], rule)
        earlier_values = report.get_earlier_values(name, rule)[-MAX_TREND_VALUES:] if with_trend else []
        row = {column: full_row[column] for column in ("Result", RULE_COLUMN, "Value", "Threshold")}
        row["Earlier runs"] = " → ".join(format_number(value, 0 if rule.is_integer else 3) for value in earlier_values)
        row["Cause"] = ", ".join(_list_breach_causes(rule)) if rule.passed is False else ""
        rows.append(row)
    return replace(Table.from_rows("Rules", rows), breach_count=len(report.breaches))


def _list_breach_causes(rule: RuleResult) -> Iterator[str]:
    if rule.is_beyond(rule.threshold):
        yield f"under {rule.attack}" if rule.attack else "under attack" if rule.attacked else "clean images"
        if rule.first_breached_severity:
            yield f"from severity {rule.first_breached_severity}"
        if rule.compares and rule.change:
            yield format_change(*rule.change)
    elif rule.bound and rule.bound.is_cause_of_breach:
        yield f"{format_percent(rule.bound.level)} confidence bound {format_number(rule.bound.value)}"
        if rule.required_sample:
            yield f"{formatting.format_required_sample(rule)} would settle it"
    if rule.waiver:
        yield "expired waiver" if rule.waiver.expired else "beyond its waiver"


def build_rule_table(report: Report) -> Table:
    rows = (_build_rule_row(name, report.scenarios[name], rule) for name, rule in sort_rules(report))
    return replace(Table.from_rows("Rules", rows), breach_count=len(report.breaches))


def _build_rule_row(scenario_name: str, scenario: ScenarioResult, rule: RuleResult) -> Row:
    is_measured = formatting.is_rule_measured(scenario, rule)
    return {
        "Result": formatting.format_rule_status(scenario, rule),
        RULE_COLUMN: rule.format_path(scenario_name),
        "Value": formatting.format_rule_value(rule) if is_measured else "",
        "Threshold": formatting.format_threshold(rule),
        "95% interval": format_interval(rule.interval) if is_measured else "",
        "Bound": format_number(rule.bound.value) if is_measured and rule.bound else "",
        "To settle": formatting.format_required_sample(rule) if is_measured and not rule.untested else "",
        "Change": formatting.format_rule_change(rule) if is_measured else "",
        "First breach": f"severity {rule.first_breached_severity}" if rule.first_breached_severity else "",
        "Worst attack": rule.attack or "",
        "Reason": rule.untested or "",
    }


def list_waivers(report: Report) -> list[str]:
    return [
        f"{rule.format_path(name)}. {formatting.describe_waiver(rule)}" for name, rule in report.rules if rule.waiver
    ]


def define_rule_statuses(report: Report) -> list[str]:
    """Return the definitions of the statuses in the rule table."""
    rules = [(report.scenarios[name], rule) for name, rule in report.rules]
    terms = {formatting.get_rule_status(*entry) for entry in rules}
    if any(formatting.is_rule_close(*entry) for entry in rules):
        terms.add(formatting.CLOSE)
    return [f'"{term}": {definition}' for term, definition in formatting.GLOSSARY.items() if term in terms]


def build_metric_table(report: Report) -> Table:
    """List each scenario's main metrics, which replace the rules where a policy has none. mIoU comes first."""
    rows = []
    for class_name in (None, *report.critical_classes):
        for name, scenario in report.scenarios.items():
            if not scenario.attacks:
                continue
            clean, worst_case = report.get_clean_metrics(scenario), scenario.worst_case
            objects = worst_case.objects.get(class_name) if class_name else None
            ious = (
                (clean.iou[class_name], worst_case.iou[class_name])
                if class_name
                else (clean.miou, worst_case.robust_miou)
            )
            row = {
                "Scenario": name,
                "Class": class_name or "(mean)",
                "IoU, clean → robust": format_change(*ious),
                "Detected objects": _format_detected_counts(objects) if objects else "",
            }
            rows.append(row)
    return Table.from_rows("Metrics", rows)


def build_overview_table(report: Report) -> Table:
    """List one row for each scenario."""
    return Table.from_rows("Scenarios", (_build_overview_row(report, *entry) for entry in report.scenarios.items()))


def _build_overview_row(report: Report, scenario_name: str, scenario: ScenarioResult) -> Row:
    row = {"Scenario": scenario_name, "Budget": scenario.description}
    if not scenario.attacks:
        return row | {"Against": formatting.NOT_RUN}
    return row | {
        "Against": formatting.describe_attacker(scenario),
        "mIoU": format_change(report.get_clean_metrics(scenario).miou, scenario.worst_case.robust_miou),
        "Detected objects": _format_detected_objects(scenario.worst_case.objects),
    }


def build_scenario_tables(report: Report, scenario: ScenarioResult, with_diagnostics: bool = False) -> list[Table]:
    """Return the non-empty tables. A scenario that never ran has none, since its worst case is the clean images."""
    if not scenario.attacks:
        return []
    class_rows = (
        {**_build_class_row(report, scenario, name), **(_build_diagnostics(scenario, name) if with_diagnostics else {})}
        for name in report.critical_classes
    )
    objects_by_class = scenario.worst_case.objects.items()
    track_rows = (
        _build_track_row(report, name, objects.tracks) for name, objects in objects_by_class if objects.tracks
    )
    tables = [
        Table.from_rows("Critical classes", class_rows),
        Table.from_rows("Objects", (_build_object_row(*entry) for entry in objects_by_class)),
        Table.from_rows("Tracks", track_rows),
        Table.from_rows(
            "Slices, weakest first", (_build_slice_row(report, *entry) for entry in scenario.slices.items())
        ),
        _build_attack_table(report, scenario),
        Table.from_rows("Severities", (_build_severity_row(report, point) for point in scenario.severity_curve)),
        _build_cloaking_table(scenario),
    ]
    return [table for table in tables if table.rows]


def _build_attack_table(report: Report, scenario: ScenarioResult) -> Table:
    name_column = "Corruption" if scenario.threat == "corruption" else "Attack"
    has_search = any(attack.searches for attack in scenario.attacks.values())
    rows = [{name_column: "(clean)", "mIoU": format_number(report.get_clean_metrics(scenario).miou)}]
    for key, attack in scenario.attacks.items():
        row = {
            name_column: key,
            "mIoU": format_number(attack.robust_miou),
            "Pixels changed": "" if scenario.changes_every_pixel else format_percent(attack.sparsity),
            "Queries": f"{attack.queries:,.0f}" if has_search else "",
            "Seconds": f"{attack.seconds:.1f}" if has_search else "",
            "Worst on": format_count(scenario.worst_case.wins.get(key, 0), "image"),
        }
        rows.append(row)
    rows.append({name_column: "(worst case)", "mIoU": format_number(scenario.worst_case.robust_miou)})
    return Table.from_rows(f"{name_column}s", rows)


def _build_severity_row(report: Report, point: SeverityPoint) -> Row:
    return {
        "Severity": str(point.severity),
        **{key: format_number(miou) for key, miou in point.attack_miou.items()},
        "Robust mIoU": format_number(point.robust_miou),
        **{f"{name} IoU": format_number(point.iou[name]) for name in report.critical_classes},
    }


def _build_cloaking_table(scenario: ScenarioResult) -> Table:
    rows = (
        {
            "Attack": key,
            "Class": metrics.class_name,
            "Epsilon": str(metrics.epsilon),
            "Images": str(metrics.images),
            "Cloaked": f"{metrics.cloaked_mean:.3f} ± {metrics.cloaked_std:.3f}",
            "Preserved": f"{metrics.preserved_mean:.3f} ± {metrics.preserved_std:.3f}",
        }
        for key, attack in scenario.attacks.items()
        for metrics in attack.cloaking
    )
    return Table.from_rows("Cloaking", rows)


def _build_class_row(report: Report, scenario: ScenarioResult, class_name: str) -> Row:
    worst_case = scenario.worst_case
    return {
        "Critical class": class_name,
        "Clean IoU": format_number(report.get_clean_metrics(scenario).iou[class_name]),
        "Robust IoU": format_number(worst_case.iou[class_name]),
        "Drop": format_number(report.get_iou_drop(scenario, class_name)),
        "Worst attack": next(iter(worst_case.class_wins[class_name]), ""),
    }


def _build_diagnostics(scenario: ScenarioResult, class_name: str) -> Row:
    """Return the cells that explain a class's drop. They are too wide for the text formats."""
    worst_case, zero_budget_fraction = scenario.worst_case, scenario.too_small.get(class_name)
    return {
        "Misclassified as": _format_transitions(worst_case.turned_into[class_name], class_name),
        "False positives from": _format_transitions(worst_case.taken_from.get(class_name, {}), class_name),
        "Zero budget in": f"{format_percent(zero_budget_fraction)} of images" if zero_budget_fraction else "",
    }


def _format_transitions(fractions: Mapping[str, float], excluded_class: str) -> str:
    cells = [f"{name} {format_percent(fraction)}" for name, fraction in fractions.items() if name != excluded_class]
    return ", ".join(cells[:MAX_TRANSITION_CLASSES])


def _build_object_row(class_name: str, objects: ObjectMetrics) -> Row:
    return {
        "Objects": class_name,
        "Annotated": str(objects.annotated),
        "Detected, clean": _format_recall(objects.found, objects.annotated),
        "Detected, attacked": _format_recall(objects.found - objects.lost, objects.annotated),
        **{size.title(): f"{bucket.found} → {bucket.found - bucket.lost}" for size, bucket in objects.by_size.items()},
        "False positives, clean": "" if objects.clean_false_positives is None else str(objects.clean_false_positives),
        "False positives, added": str(objects.phantoms),
    }


def _build_track_row(report: Report, class_name: str, tracks: TrackMetrics) -> Row:
    image_names = [report.images[index].name for index in tracks.robust.images]
    return {
        "Tracked class": class_name,
        "Tracks": str(tracks.count),
        "Longest track": format_count(tracks.max_frames, "frame"),
        "Missed run, clean": format_count(tracks.clean.frames, "frame"),
        "Missed run, attacked": format_count(tracks.robust.frames, "frame"),
        "Frames of that run": " to ".join(dict.fromkeys([*image_names[:1], *image_names[-1:]])),
    }


def _build_slice_row(report: Report, slice_name: str, result: SliceResult) -> Row:
    return {
        "Slice": slice_name,
        "Images": str(result.images),
        "mIoU": format_change(result.clean_miou, result.robust_miou),
        **{f"{name} IoU": format_change(result.clean_iou[name], result.iou[name]) for name in report.critical_classes},
        "Detected objects": _format_detected_objects(result.objects),
    }


def _format_recall(detected_count: int, annotated_count: int) -> str:
    return f"{detected_count} ({format_percent(detected_count / annotated_count)})" if annotated_count else "0"


def _format_detected_counts(objects: ObjectMetrics) -> str:
    return f"{objects.found} → {objects.found - objects.lost} of {objects.annotated}"


def _format_detected_objects(objects_by_class: Mapping[str, ObjectMetrics]) -> str:
    return ", ".join(
        f"{class_name} {_format_detected_counts(objects)}"
        for class_name, objects in objects_by_class.items()
        if objects.annotated
    )
