"""The comparison of several models' reports on the same images: paired differences, as a table in each format."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from segguard.policy.rule_inputs import ModelMetrics, PooledMetric
from segguard.reporting import console
from segguard.reporting.formatting import format_count, format_headline, format_interval, format_list, format_number
from segguard.reporting.markdown import escape_markdown, render_table
from segguard.reporting.rendering import render_template
from segguard.reporting.tables import Table
from segguard.results.output_directory import write_output
from segguard.results.report import Report, Verdict

JSON_FILE, MARKDOWN_FILE, HTML_FILE = OUTPUT_FILES = ("compare.json", "compare.md", "compare.html")
MIN_IMAGES = 5  # for an interval to indicate significance
MIN_DIFFERENCE = 0.005  # rounding alone can shift every image by less in the same direction
METHOD_DESCRIPTION = (
    "Higher is better in every row. Each model was also scored on the others' perturbations. A difference is "
    f"significant if it is at least {MIN_DIFFERENCE} and its 95% paired interval excludes 0, which requires "
    f"at least {MIN_IMAGES} images. The interval does not cover the randomness of the attacks."
)

MAX_CONSOLE_ROWS = 12
ROBUST_RECALL = "share of objects kept"  # a value of `ComparisonRow.figure` in format 1
_METRIC_LABELS = {ROBUST_RECALL: "robust object recall"}
_VERDICT_CLAUSES = {"pass": "", "fail": " It fails the policy.", "error": " It has no verdict."}

MetricReader = Callable[[ModelMetrics, Report], PooledMetric]


class Difference(BaseModel):
    """A model's metric minus the reference model's."""

    value: float
    interval: tuple[float, float]  # 95%, from resampling the sequences, or else the images, in pairs
    real: bool | None  # significant, as in METHOD_DESCRIPTION. None if there are too few images


class ComparisonRow(BaseModel):
    scenario: str | None  # None for a clean metric
    slice: str | None
    class_name: str | None
    figure: str  # the name of the metric; higher is always better
    values: dict[str, float | None]  # by model
    differences: dict[str, Difference]  # by model, except the reference


class ComparedModel(BaseModel):
    model: str
    folder: str  # the output directory of its check, relative to the comparison
    verdict: Verdict
    headline: str


class Comparison(BaseModel):
    """The schema of `compare.json`."""

    schema_version: int = 1
    policy: str
    images: int
    models: dict[str, ComparedModel]  # the first is the reference
    rows: list[ComparisonRow]


def compare_reports(reports: Mapping[str, Report], directories: Mapping[str, str]) -> Comparison:
    """Compare each report with the first. Both arguments are keyed by model name."""
    reference = next(iter(reports.values()))
    models = {
        name: ComparedModel(
            model=report.run.model, folder=directories[name], verdict=report.verdict, headline=format_headline(report)
        )
        for name, report in reports.items()
    }
    rows = list(_compute_rows(reports, reference))
    return Comparison(policy=reference.name, images=len(reference.images), models=models, rows=rows)


def _compute_rows(reports: Mapping[str, Report], reference: Report) -> Iterator[ComparisonRow]:
    compute_row = partial(_compute_row, reports)
    for class_name in (None, *reference.critical_classes):
        metric_name = "clean IoU" if class_name else "clean mIoU"
        yield compute_row(None, None, class_name, metric_name, partial(_read_clean_iou, class_name))
    for name, scenario in reference.scenarios.items():
        for slice_name in (None, *sorted(scenario.slices)):
            yield compute_row(name, slice_name, None, "robust mIoU", partial(_read_robust_iou, None))
        for class_name in reference.critical_classes:
            yield compute_row(name, None, class_name, "robust IoU", partial(_read_robust_iou, class_name))
            if scenario.worst_case.objects[class_name].annotated:
                yield compute_row(name, None, class_name, ROBUST_RECALL, partial(_read_recall, class_name))


def _read_clean_iou(class_name: str | None, metrics: ModelMetrics, report: Report) -> PooledMetric:
    return metrics.build_iou_metric(np.array(report.clean_counts), class_name)


def _read_robust_iou(class_name: str | None, metrics: ModelMetrics, report: Report) -> PooledMetric:
    return metrics.get_robust_iou(class_name)


def _read_recall(class_name: str, metrics: ModelMetrics, report: Report) -> PooledMetric:
    return metrics.get_robust_recall(class_name)


def _compute_row(
    reports: Mapping[str, Report],
    scenario_name: str | None,
    slice_name: str | None,
    class_name: str | None,
    metric_name: str,
    read_metric: MetricReader,
) -> ComparisonRow:
    metrics = {}
    for model_name, report in reports.items():
        assert report.clean is not None
        scenario = report.scenarios[scenario_name or next(iter(report.scenarios))]
        clean = report.get_clean_metrics(scenario) if scenario_name else report.clean
        metrics[model_name] = read_metric(
            ModelMetrics.from_result(scenario, slice_name, clean, report.class_mean), report
        )
    (_, reference), *others = metrics.items()
    differences = {model_name: metric.subtract(reference) for model_name, metric in others}
    sequences = _list_sequences(next(iter(reports.values())), scenario_name, slice_name)
    return ComparisonRow(
        scenario=scenario_name,
        slice=slice_name,
        class_name=class_name,
        figure=metric_name,
        values={name: None if math.isnan(metric.value) else metric.value for name, metric in metrics.items()},
        differences={
            name: _test_difference(delta, sequences)
            for name, delta in differences.items()
            if not math.isnan(delta.value)
        },
    )


def _list_sequences(report: Report, scenario_name: str | None, slice_name: str | None) -> list[str | None]:
    sequences = [image.sequence for image in report.images]
    if scenario_name is None:
        return sequences
    scenario = report.scenarios[scenario_name]
    indices = scenario.slices[slice_name].members if slice_name else scenario.image_indices
    return [sequences[index] for index in indices]


def _test_difference(difference: PooledMetric, sequences: Sequence[str | None]) -> Difference:
    lower, upper = difference.estimate_error(sequences).compute_bounds()
    counts_by_image = difference.counts[0].reshape(len(difference.counts[0]), -1)
    has_enough_images = np.count_nonzero(counts_by_image.any(axis=1)) >= MIN_IMAGES
    is_significant = abs(difference.value) >= MIN_DIFFERENCE and not lower <= 0 <= upper
    return Difference(
        value=difference.value, interval=(lower, upper), real=is_significant if has_enough_images else None
    )


def write_comparison(comparison: Comparison, output_directory: Path) -> None:
    """Write `OUTPUT_FILES`. Each starts with the verdicts, since the better model may still fail."""
    description, (_, *others) = describe_comparison(comparison), comparison.models
    sections = [(summarize_differences(comparison, name), build_comparison_table(comparison, name)) for name in others]
    verdicts = (
        f"- **{escape_markdown(name)}**: {escape_markdown(model.headline)}" for name, model in comparison.models.items()
    )
    blocks = [f"## segguard compares {escape_markdown(description)}", "\n".join(verdicts)]
    for summary, table in sections:
        blocks += [escape_markdown(summary), render_table(table)]
    page = render_template(
        "compare.html.jinja",
        comparison=comparison,
        description=description,
        sections=sections,
        method=METHOD_DESCRIPTION,
    )
    write_output(output_directory, JSON_FILE, comparison.model_dump_json(indent=1).encode())
    write_output(output_directory, MARKDOWN_FILE, ("\n\n".join([*blocks, METHOD_DESCRIPTION]) + "\n").encode())
    write_output(output_directory, HTML_FILE, page.encode())


def print_comparison(comparison: Comparison, output_directory: Path) -> None:
    """Print the significant differences, and then each model's verdict."""
    _, *others = comparison.models
    for name in others:
        console.print_paragraph(summarize_differences(comparison, name), "bold")
        if (table := build_comparison_table(comparison, name, significant_only=True)).rows:
            console.print_table(table, MAX_CONSOLE_ROWS, HTML_FILE)
    for name, model in comparison.models.items():
        console.print_paragraph(f"{name}: {model.headline}", console.VERDICT_STYLES[model.verdict])
    console.print_line(f"Comparison: {output_directory / HTML_FILE}")


def describe_comparison(comparison: Comparison) -> str:
    images = format_count(comparison.images, "image")
    return f"{format_list(list(comparison.models))} under the policy {comparison.policy}, on {images}"


def summarize_differences(comparison: Comparison, model_name: str) -> str:
    """Count the significant differences from the reference model, and say so if the model does not pass."""
    differences = [row.differences[model_name] for row in comparison.rows if model_name in row.differences]
    significant_values = [difference.value for difference in differences if difference.real]
    better_count = sum(value > 0 for value in significant_values)
    return (
        f"{model_name} is significantly better than {next(iter(comparison.models))} in {better_count} of "
        f"{len(differences)} metrics, and significantly worse in {len(significant_values) - better_count}."
        + _VERDICT_CLAUSES[comparison.models[model_name].verdict]
    )


def build_comparison_table(comparison: Comparison, model_name: str, significant_only: bool = False) -> Table:
    """Compare one model with the reference. With `significant_only`, the regressions come first."""
    names, rows = [next(iter(comparison.models)), model_name], comparison.rows
    if significant_only:
        rows = [row for row in rows if model_name in row.differences and row.differences[model_name].real]
        rows.sort(key=lambda row: row.differences[model_name].value > 0)
    header = ["Scenario", "Metric", *names, "Difference", "95% interval", "Significant?"]
    cells = [_format_row(row, *names) for row in rows]
    return Table(header[:-1], [row[:-1] for row in cells]) if significant_only else Table(header, cells)


def _format_row(row: ComparisonRow, reference_name: str, model_name: str) -> list[str]:
    scenario = f"{row.scenario}, {row.slice}" if row.slice else row.scenario or "no attack"
    metric = " ".join(filter(None, (row.class_name, _METRIC_LABELS.get(row.figure, row.figure))))
    values = [format_number(row.values[name]) for name in (reference_name, model_name)]
    return [scenario, metric, *values, *_format_difference(row.differences.get(model_name))]


def _format_difference(difference: Difference | None) -> list[str]:
    if difference is None:
        return ["n/a", "", ""]
    direction = "yes, better" if difference.value > 0 else "yes, worse"
    significance = {True: direction, False: "no", None: "too few images"}[difference.real]
    return [f"{difference.value:+.3f}", format_interval(difference.interval), significance]
