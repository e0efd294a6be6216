"""The report as one self-contained HTML page of under 10 MB."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import yaml
from markupsafe import Markup

from segguard.reporting import scope, tables
from segguard.reporting.charts import render_scenario_charts
from segguard.reporting.next_steps import suggest_next_steps
from segguard.reporting.rendering import render_template
from segguard.results.report import DetectedObject, Report, ScenarioResult

if TYPE_CHECKING:
    from segguard.reporting.examples import RenderedExample, RenderedObject
    from segguard.reporting.layers import EncodedLayer

MAX_SECTION_BYTES = 9_000_000  # of all scenarios' sections together, images included
MAX_EXPANDED_CLASSES = 20  # the others are in a collapsed element
MAX_CLASSES = 200


def render_report_page(
    report: Report,
    images: Sequence[RenderedExample] = (),
    objects: Sequence[RenderedObject] = (),
    patterns: Mapping[str, EncodedLayer] = {},
) -> str:
    return render_template(
        "report.html.jinja",
        report=report,
        scope=scope,
        next_steps=suggest_next_steps(report),
        sections=_render_sections(report, images, objects, patterns),
        policy=yaml.safe_dump(report.run.policy, sort_keys=False, allow_unicode=True),
    )


def _render_sections(
    report: Report,
    images: Sequence[RenderedExample],
    objects: Sequence[RenderedObject],
    patterns: Mapping[str, EncodedLayer],
) -> dict[str, Markup]:
    """Render the scenarios that fit `MAX_SECTION_BYTES`, starting with those that breach a rule."""
    sections, remaining_bytes = {}, MAX_SECTION_BYTES
    for name in dict.fromkeys([*dict(report.breaches), *report.scenarios]):
        scenario_images = [rendered for rendered in images if rendered.example.scenario_name == name]
        scenario_objects = [rendered for rendered in objects if rendered.example.scenario_name == name]
        section = _render_section(report, name, scenario_images, scenario_objects, patterns.get(name))
        remaining_bytes -= len(section.encode())
        if remaining_bytes < 0:
            break
        sections[name] = section
    return sections


def _render_section(
    report: Report,
    scenario_name: str,
    images: Sequence[RenderedExample],
    objects: Sequence[RenderedObject],
    pattern: EncodedLayer | None,
) -> Markup:
    scenario, galleries = report.scenarios[scenario_name], defaultdict(list)
    for rendered in images:
        galleries[rendered.example.gallery_title].append(rendered)
    return render_template(
        "scenario.html.jinja",
        report=report,
        scenario_name=scenario_name,
        scenario=scenario,
        scenario_tables=tables.build_scenario_tables(report, scenario, with_diagnostics=True),
        attack_descriptions=scope.describe_attacks(scenario),
        class_names=_rank_classes(report, scenario)[:MAX_CLASSES],
        expanded_count=max(MAX_EXPANDED_CLASSES, len(report.critical_classes)),
        charts=render_scenario_charts(scenario).values(),
        galleries=galleries,
        pattern=pattern,
        objects=sorted(objects, key=lambda rendered: _get_object_sort_key(scenario, rendered.example.missed)),
        object_legend={name: color for rendered in objects for name, color in rendered.legend.items()},
    )


def _get_object_sort_key(scenario: ScenarioResult, missed: DetectedObject) -> tuple[int, int]:
    """Sort by the pixels that hid the object, where that measures an attack, and then by descending area."""
    return (missed.pixels_to_hide or 0) if scenario.threat == "sparse" else 0, -missed.area


def _rank_classes(report: Report, scenario: ScenarioResult) -> list[str]:
    """Sort the classes that occur: critical classes first, and within each group by descending IoU drop."""

    def get_sort_key(class_name: str) -> tuple[bool, float]:
        return class_name not in report.critical_classes, -(report.get_iou_drop(scenario, class_name) or 0)

    return sorted((name for name, iou in scenario.worst_case.iou.items() if iou is not None), key=get_sort_key)
