"""Charts as SVG. Embedded in a page they inherit its text color, and as files they have a white background."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from segguard.reporting.formatting import compute_miss_rate_curves
from segguard.reporting.rendering import render_template
from segguard.results.report import ScenarioResult

LineSeries = Mapping[str, Sequence[tuple[float, float]]]  # (x, y) points by legend label

# Legible on both light and dark backgrounds.
COLORS = ("#2f81f7", "#e8590c", "#2da44e", "#bf4bd6", "#b8860b", "#12a5b0", "#e5487f", "#8a8f98")
DASH_PATTERNS = ("none", "6 3", "2 3")
MAX_TICK_INTERVALS = 6
GRID_COLUMNS = 3


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: list[float]
    is_logarithmic: bool = False

    @classmethod
    def create_linear(cls, title: str, values: Sequence[float]) -> Axis:
        """Cover `values` and zero, with a tick step of 1, 2 or 5 times a power of ten."""
        minimum, maximum = min([0, *values]), max([0, *values])
        span = maximum - minimum or 1
        magnitude = 10 ** math.floor(math.log10(span / MAX_TICK_INTERVALS))
        step = next(factor * magnitude for factor in (1, 2, 5, 10) if span / (factor * magnitude) <= MAX_TICK_INTERVALS)
        tick_indices = range(math.floor(minimum / step), math.ceil((minimum + span) / step) + 1)
        return cls(title, [index * step for index in tick_indices])

    @classmethod
    def create_logarithmic(cls, title: str, values: Sequence[float]) -> Axis:
        """Cover `values`, which are counts, with powers of ten from 1."""
        max_exponent = math.ceil(math.log10(max([10, *values])))
        return cls(title, [10**exponent for exponent in range(max_exponent + 1)], is_logarithmic=True)

    def compute_offset(self, value: float, length: float) -> float:
        """Return the distance of `value` from the origin of an axis that is `length` units long."""
        if self.is_logarithmic:
            return round(length * math.log(max(value, 1), self.ticks[-1]), 1)
        return round(length * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 1)


def render_line_chart(title: str, series: LineSeries, x_title: str, y_title: str, log_x: bool = False) -> Markup:
    points = [point for line in series.values() for point in line]
    x_axis = (Axis.create_logarithmic if log_x else Axis.create_linear)(x_title, [x for x, _ in points])
    y_axis = Axis.create_linear(y_title, [y for _, y in points])
    return render_template(
        "lines.svg.jinja", title=title, series=series, x_axis=x_axis, y_axis=y_axis, format_stroke=_format_stroke
    )


def render_line_chart_grid(title: str, panels: Mapping[str, LineSeries], x_title: str, y_title: str) -> Markup:
    """Draw one titled chart for each of `panels`, with shared axes and legend. All must have the same series."""
    points = [point for series in panels.values() for line in series.values() for point in line]
    context = {
        "x_axis": Axis.create_linear(x_title, [x for x, _ in points]),
        "y_axis": Axis.create_linear(y_title, [y for _, y in points]),
        "format_stroke": _format_stroke,
    }
    charts = [
        render_template("lines.svg.jinja", title=panel_title, series=series, is_panel=True, **context)
        for panel_title, series in panels.items()
    ]
    labels = list(next(iter(panels.values())))
    return render_template("grid.svg.jinja", title=title, charts=charts, labels=labels, columns=GRID_COLUMNS, **context)


def render_bar_chart(title: str, series: Mapping[str, Mapping[str, float]], value_title: str) -> Markup:
    """Draw grouped horizontal bars. Each entry of `series` must have a value for every group."""
    x_axis = Axis.create_linear(value_title, [value for values in series.values() for value in values.values()])
    groups = list(next(iter(series.values())))
    return render_template(
        "bars.svg.jinja", title=title, series=series, groups=groups, x_axis=x_axis, format_stroke=_format_stroke
    )


def _format_stroke(series_index: int) -> Markup:
    """Return the SVG attributes that distinguish a series from the others."""
    cycle_index, color_index = divmod(series_index, len(COLORS))
    dash_pattern = DASH_PATTERNS[cycle_index % len(DASH_PATTERNS)]
    return Markup('stroke="{}" stroke-dasharray="{}"').format(COLORS[color_index], dash_pattern)


def render_scenario_charts(scenario: ScenarioResult) -> dict[str, Markup]:
    """Return the charts that apply to the scenario's threat, by file stem."""
    charts = {}
    if series := _compute_miss_rate_series(scenario):
        title = "Missed objects by changed pixels"
        charts["objects"] = render_line_chart(title, series, "pixels changed", "detected objects missed (%)", True)
    if series := compute_cloaking_series(scenario):
        charts["epsilon"] = render_line_chart("Cloaking by epsilon", series, "epsilon (of 255)", "fraction of pixels")
    if series := _compute_severity_series(scenario):
        charts["severity"] = render_line_chart("mIoU by severity", series, "severity", "mIoU")
    # A cloaking attack submits one image for each class and epsilon, so it has no curve over queries.
    attacks = {key: attack for key, attack in scenario.attacks.items() if not attack.cloaking}
    if not any(attack.searches for attack in attacks.values()):
        return charts
    curves = {key: attack.curve for key, attack in attacks.items()}
    series = {key: [(point.queries, point.robust_miou) for point in curve] for key, curve in curves.items()}
    charts["queries"] = render_line_chart("mIoU by queries", series, "queries", "mIoU", log_x=True)
    if scenario.threat == "sparse":
        series = {key: [(100 * point.sparsity, point.robust_miou) for point in curve] for key, curve in curves.items()}
        charts["sparsity"] = render_line_chart("mIoU by sparsity", series, "pixels changed (%)", "mIoU")
    return charts


def _compute_miss_rate_series(scenario: ScenarioResult) -> LineSeries:
    """Return step functions, since the miss rate between two measured pixel counts is unknown."""
    curves, series = compute_miss_rate_curves(scenario), {}
    for class_name, curve in curves.items():
        points = [(1, 0.0)]
        for pixel_count, miss_rate in curve.items():
            points += [(pixel_count, points[-1][1]), (pixel_count, 100 * miss_rate)]
        max_pixel_count = max(map(max, curves.values()))
        series[class_name] = [*points, (max_pixel_count, points[-1][1])]
    return series


def _compute_severity_series(scenario: ScenarioResult) -> LineSeries:
    series: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for point in scenario.severity_curve:
        for label, miou in (*point.attack_miou.items(), ("(worst case)", point.robust_miou)):
            series[label].append((point.severity, miou))
    return series


def compute_cloaking_series(scenario: ScenarioResult) -> LineSeries:
    series: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for key, attack in scenario.attacks.items():
        for metrics in attack.cloaking:
            series[f"{key}: {metrics.class_name} cloaked"].append((metrics.epsilon, metrics.cloaked_mean))
            series[f"{key}: all but {metrics.class_name} preserved"].append((metrics.epsilon, metrics.preserved_mean))
    return series
