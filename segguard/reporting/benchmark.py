"""The tables and charts of `segguard benchmark`, as Markdown, CSV and SVG. Metrics are averaged over the seeds."""

import csv
import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from statistics import fmean, stdev

from segguard.reporting.charts import (
    LineSeries,
    compute_cloaking_series,
    render_bar_chart,
    render_line_chart,
    render_line_chart_grid,
)
from segguard.reporting.formatting import collect_notes, format_budget, format_count, format_list, format_number
from segguard.reporting.markdown import escape_markdown, render_table
from segguard.reporting.tables import Row, Table
from segguard.results.output_directory import write_output
from segguard.results.report import AttackResult, CleanMetrics, CurvePoint, Report
from segguard.threats.sparse import SparseThreat
from segguard.utils.logging import escape_control_characters

MARKDOWN_FILE = "benchmark.md"
GATE_SCENARIO, SWEEP_SCENARIO, CLOAK_SCENARIO = "gate", "sweep", "cloak"
NUM_SPARSITY_LEVELS = 5  # the white-box attacks divide the queries among them
LEVEL_SCENARIOS = [f"white-box {level} of {NUM_SPARSITY_LEVELS}" for level in range(1, NUM_SPARSITY_LEVELS + 1)]
REWARD_ATTACKS = ("segpar", "rfpar", "pixle", "sparse_rs")
REWARDS = ("standard", "discrepancy")
REDUCTION_ATTACKS = ("pointwise", "sparse_evo")
CLOAK_REGIONS = ("image", "class")
MAX_CHART_CLASSES = 24  # in the grid of curves; the CSV file has all


def format_variant_key(attack_name: str, variant: str) -> str:
    """Return the label of an attack that the benchmark runs with several settings."""
    return f"{attack_name} {variant}"


@dataclass(frozen=True)
class AttackRuns:
    """One attack in one scenario, with a result for each seed."""

    scenario_name: str
    key: str
    results: list[AttackResult]

    def average_curve(self) -> list[CurvePoint]:
        """Average the seeds' curves as step functions of the query count."""
        curve = []
        for queries in sorted({point.queries for result in self.results for point in result.curve}):
            points = [_get_curve_point(result.curve, queries) for result in self.results]
            mean_point = CurvePoint(
                queries=queries,
                robust_miou=fmean(point.robust_miou for point in points),
                iou={name: fmean(point.iou[name] or 0 for point in points) for name in points[0].iou},
                sparsity=fmean(point.sparsity for point in points),
            )
            curve.append(mean_point)
        return curve


def _get_curve_point(curve: Sequence[CurvePoint], queries: int) -> CurvePoint:
    return next((point for point in reversed(curve) if point.queries <= queries), curve[0])


@dataclass(frozen=True)
class ModelResults:
    """One model's reports, which differ only in the seed of the attacks."""

    reports: Sequence[Report]
    budget: SparseThreat
    notes: Sequence[str] = ()  # on the attacks that could not run

    @property
    def clean(self) -> CleanMetrics:
        assert self.reports[0].clean is not None
        return self.reports[0].clean

    def list_attacks(self, *scenario_names: str) -> list[AttackRuns]:
        """Return the attacks of those `scenario_names` that ran."""
        scenarios = self.reports[0].scenarios
        return [
            AttackRuns(name, key, [report.scenarios[name].attacks[key] for report in self.reports])
            for name in scenario_names
            if name in scenarios
            for key in scenarios[name].attacks
        ]

    def list_budgeted_attacks(self) -> list[AttackRuns]:
        """Return the attacks with the benchmark's full pixel budget."""
        return self.list_attacks(GATE_SCENARIO, LEVEL_SCENARIOS[-1])

    def list_other_attacks(self) -> list[AttackRuns]:
        """Return the attacks that the policy lists under other budgets."""
        standard_names = (GATE_SCENARIO, SWEEP_SCENARIO, CLOAK_SCENARIO, *LEVEL_SCENARIOS)
        return self.list_attacks(*(name for name in self.reports[0].scenarios if name not in standard_names))

    def list_charted_attacks(self) -> list[AttackRuns]:
        """Return the attacks with all the queries, and only the discrepancy reward where both rewards ran."""
        omitted_keys = [format_variant_key(name, "standard") for name in REWARD_ATTACKS]
        return [runs for runs in self.list_attacks(GATE_SCENARIO) if runs.key not in omitted_keys]


# Tables


def _summarize_seeds(column: str, values: Iterable[float | None], decimals: int = 3) -> Row:
    """Return the cells for the mean and, with several seeds, the sample standard deviation."""
    defined_values = [value for value in values if value is not None]
    return {
        column: format_number(fmean(defined_values) if defined_values else None, decimals),
        f"{column} SD": format_number(stdev(defined_values), decimals) if len(defined_values) > 1 else "",
    }


def _summarize_attack(model: ModelResults, runs: AttackRuns) -> Row:
    return {
        "MIoU": format_number(model.clean.miou),
        **_summarize_seeds("R.MIoU", (result.robust_miou for result in runs.results)),
        **_summarize_seeds("Sparsity (%)", (100 * result.sparsity for result in runs.results), 2),
        "Queries": format_number(fmean(result.queries for result in runs.results), 0),
    }


def _list_attack_rows(model: ModelResults) -> Iterator[Row]:
    for runs in model.list_budgeted_attacks():
        yield {"Attack": runs.key, "Access": runs.results[0].access, **_summarize_attack(model, runs)}
    for runs in model.list_other_attacks():
        row = {"Attack": runs.key, "Access": runs.results[0].access, **_summarize_attack(model, runs)}
        yield row | {"Other budget": format_budget(model.reports[0].scenarios[runs.scenario_name])}


def _list_class_rows(model: ModelResults) -> Iterator[Row]:
    for class_name, clean_iou in model.clean.iou.items():
        for runs in model.list_budgeted_attacks():
            robust_cells = _summarize_seeds("Robust IoU", (result.iou[class_name] for result in runs.results))
            yield {"Class": class_name, "Attack": runs.key, "Clean IoU": format_number(clean_iou), **robust_cells}


def _list_reward_rows(model: ModelResults) -> Iterator[Row]:
    results_by_key = {runs.key: runs.results for runs in model.list_attacks(GATE_SCENARIO)}
    for name in REWARD_ATTACKS:
        row = {"Attack": name}
        results_by_reward = {reward: results_by_key[format_variant_key(name, reward)] for reward in REWARDS}
        for reward, results in results_by_reward.items():
            row |= _summarize_seeds(f"R.MIoU, {reward}", (result.robust_miou for result in results))
        for reward, results in results_by_reward.items():
            row |= _summarize_seeds(f"Reverted pixels, {reward}", (sum(run.reverted_per_step) for run in results), 0)
        yield row


def _list_sparsity_rows(model: ModelResults) -> Iterator[Row]:
    for runs in sorted(model.list_attacks(*LEVEL_SCENARIOS), key=lambda runs: runs.key):
        sparsity = model.reports[0].scenarios[runs.scenario_name].budget["sparsity"]
        yield {"Attack": runs.key, "Budget (%)": f"{100 * sparsity:g}", **_summarize_attack(model, runs)}


def _list_sweep_rows(model: ModelResults) -> Iterator[Row]:
    def compute_excess_sparsity(runs: AttackRuns) -> float:
        return fmean(result.sparsity for result in runs.results) - (model.budget.sparsity or 0)

    for name in REDUCTION_ATTACKS:
        sweep = [runs for runs in model.list_attacks(SWEEP_SCENARIO) if runs.results[0].name == name]
        nearest = min(sweep, key=lambda runs: abs(compute_excess_sparsity(runs)))
        total_queries = sum(fmean(result.queries for result in runs.results) for runs in sweep)
        yield {
            "Attack": name,
            "Success ratio": nearest.key.removeprefix(format_variant_key(name, "")),
            **_summarize_attack(model, nearest),
            "Queries of the sweep": format_number(total_queries, 0),
            "Over budget": "yes" if compute_excess_sparsity(nearest) > 0 else "no",
        }


def _list_cloaking_rows(model: ModelResults) -> Iterator[Row]:
    """As in the paper, "SD" is over the images."""
    for region, runs in zip(CLOAK_REGIONS, model.list_attacks(CLOAK_SCENARIO), strict=False):
        for by_seed in zip(*(result.cloaking for result in runs.results), strict=True):
            cloaked = [metrics.cloaked_mean for metrics in by_seed]
            yield {
                "Noise on": region,
                "Class": by_seed[0].class_name,
                "Epsilon": str(by_seed[0].epsilon),
                "Cloaked": format_number(fmean(cloaked)),
                "Cloaked SD": format_number(fmean(metrics.cloaked_std for metrics in by_seed)),
                "Preserved": format_number(fmean(metrics.preserved_mean for metrics in by_seed)),
                "Preserved SD": format_number(fmean(metrics.preserved_std for metrics in by_seed)),
                "Cloaked SD over seeds": format_number(stdev(cloaked)) if len(cloaked) > 1 else "",
            }


# Charts


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str
    points: Table | None = None


def _create_line_chart(title: str, series: LineSeries, x_title: str, y_title: str) -> Chart | None:
    if not series:
        return None
    rows = [[key, f"{x:g}", f"{y:g}"] for key, points in series.items() for x, y in points]
    return Chart(title, render_line_chart(title, series, x_title, y_title), Table(["Line", x_title, y_title], rows))


def _draw_class_drops(model: ModelResults) -> Chart:
    title, drops = "IoU drop by class", {}
    for runs in model.list_charted_attacks():
        robust_iou = runs.average_curve()[-1].iou
        drops[runs.key] = {name: iou - (robust_iou[name] or 0) for name, iou in model.clean.iou.items() if iou}
    return Chart(title, render_bar_chart(title, drops, "IoU drop"))


def _draw_class_curves(model: ModelResults) -> Chart:
    critical_classes = model.reports[0].critical_classes
    class_names = [name for name, iou in model.clean.iou.items() if iou is not None]
    class_names.sort(key=lambda name: name not in critical_classes)
    curves = {runs.key: runs.average_curve() for runs in model.list_charted_attacks()}
    series_by_class = {
        name: {key: [(point.queries, point.iou[name] or 0) for point in curve] for key, curve in curves.items()}
        for name in class_names
    }
    rows = [
        [name, key, str(queries), f"{iou:g}"]
        for name, series in series_by_class.items()
        for key, points in series.items()
        for queries, iou in points
    ]
    title = "IoU of each class by queries (Figure 4)"
    charted_series = {name: series_by_class[name] for name in class_names[:MAX_CHART_CLASSES]}
    svg = render_line_chart_grid(title, charted_series, "queries", "IoU")
    return Chart(title, svg, Table(["Class", "Line", "queries", "IoU"], rows))


def _draw_reverted_pixels(model: ModelResults) -> Chart | None:
    series = {}
    for runs in model.list_attacks(GATE_SCENARIO):
        steps = list(zip_longest(*(result.reverted_per_step for result in runs.results), fillvalue=0.0))
        if len(steps) > 1:
            series[runs.key] = list(enumerate(map(fmean, steps), start=1))
    return _create_line_chart("Reverted pixels per step (Figure 5)", series, "step", "reverted pixels")


def _draw_sparsity_curves(model: ModelResults) -> Chart | None:
    """An attack that accumulates pixels gives a curve. Any other gives one point for each budget."""
    series: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for runs in (*model.list_charted_attacks(), *model.list_attacks(*LEVEL_SCENARIOS)):
        curve = runs.average_curve()
        points = curve if runs.results[0].reverted_per_step else curve[-1:]
        series[runs.key] += [(100 * point.sparsity, point.robust_miou) for point in points]
    return _create_line_chart("mIoU by sparsity (Figure 6)", series, "pixels changed (%)", "mIoU")


def _draw_cloaking_curves(model: ModelResults) -> Chart | None:
    if CLOAK_SCENARIO not in model.reports[0].scenarios:
        return None
    series_by_seed = [compute_cloaking_series(report.scenarios[CLOAK_SCENARIO]) for report in model.reports]
    mean_series = {
        label: [
            (epsilon, fmean(series[label][index][1] for series in series_by_seed))
            for index, (epsilon, _) in enumerate(points)
        ]
        for label, points in series_by_seed[0].items()
    }
    return _create_line_chart("Cloaked and preserved by epsilon", mean_series, "epsilon (of 255)", "fraction")


# Output files


@dataclass(frozen=True)
class TableSpec:
    title: str
    list_rows: Callable[[ModelResults], Iterator[Row]]
    charts: Mapping[str, Callable[[ModelResults], Chart | None]]  # by file stem
    is_default: bool = True


TABLES = {
    "attacks": TableSpec("Every attack (Tables 1 and 2)", _list_attack_rows, {}),
    "sweep": TableSpec(
        "The paper's looser protocol: a sweep of full runs with no pixel budget, nearest to the target sparsity",
        _list_sweep_rows,
        {},
        is_default=False,
    ),
    "rewards": TableSpec(
        "Standard against discrepancy reward (Table 3)", _list_reward_rows, {"reverted": _draw_reverted_pixels}
    ),
    "sparsity": TableSpec("White-box attacks by sparsity", _list_sparsity_rows, {"sparsity": _draw_sparsity_curves}),
    "cloaking": TableSpec("Cloaking", _list_cloaking_rows, {"epsilon": _draw_cloaking_curves}, is_default=False),
    "classes": TableSpec(
        "IoU by class", _list_class_rows, {"classes": _draw_class_drops, "curves": _draw_class_curves}
    ),
}


def build_benchmark_table(table_name: str, models: Mapping[str, ModelResults]) -> Table:
    spec = TABLES[table_name]
    rows = ({"Model": name, **row} for name, model in models.items() for row in spec.list_rows(model))
    return Table.from_rows(spec.title, rows)


def list_benchmark_files(model_count: int) -> set[str]:
    """Return the name of every file that `write_benchmark_files` may write."""
    stems = [stem for spec in TABLES.values() for stem in spec.charts]
    chart_files = (
        f"{stem}-{index + 1}.{suffix}" for stem in stems for index in range(model_count) for suffix in ("csv", "svg")
    )
    return {MARKDOWN_FILE, *(f"{name}.csv" for name in TABLES), *chart_files}


def write_benchmark_files(
    models: Mapping[str, ModelResults], table_names: Sequence[str], output_directory: Path
) -> list[Path]:
    """Write the tables and their charts, and return the files' paths."""
    blocks, files = _render_introduction(next(iter(models.values()))), {}
    for table_name in table_names:
        if (table := build_benchmark_table(table_name, models)).rows:
            files[f"{table_name}.csv"] = render_csv(table)
            blocks += [f"## {table.title}", render_table(table)]
    chart_functions = {stem: draw for name in table_names for stem, draw in TABLES[name].charts.items()}
    for model_number, (name, model) in enumerate(models.items(), start=1):
        notes = dict.fromkeys([*model.notes, *(note for report in model.reports for note in collect_notes(report))])
        model_blocks = [f"> {escape_markdown(note)}" for note in notes]
        for stem, draw_chart in chart_functions.items():
            if chart := draw_chart(model):
                files[f"{stem}-{model_number}.svg"] = chart.svg.encode()
                if chart.points:
                    files[f"{stem}-{model_number}.csv"] = render_csv(chart.points)
                model_blocks += [f"### {chart.title}", f"![{chart.title}]({stem}-{model_number}.svg)"]
        blocks += [f"## Model {escape_markdown(name)}", *model_blocks] if model_blocks else []
    files[MARKDOWN_FILE] = ("\n\n".join(blocks) + "\n").encode()
    for file_name, content in files.items():
        write_output(output_directory, file_name, content)
    return [output_directory / file_name for file_name in files]


def _render_introduction(model: ModelResults) -> list[str]:
    report, seeds = model.reports[0], [str(report.run.seed) for report in model.reports]
    setup = f"{format_count(len(report.images), 'image')}; {model.budget.describe()}, {model.budget.queries:,} queries."
    if len(seeds) > 1:
        setup += f" Values are means over the seeds {format_list(seeds)}, and SD is their sample standard deviation."
    return [f"# Benchmark: {escape_markdown(report.name)}", setup]


def render_csv(table: Table) -> bytes:
    """Prefix with an apostrophe any cell that a spreadsheet would run as a formula. No metric here is negative."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    for row in (table.header, *table.rows):
        cells = map(escape_control_characters, row)
        writer.writerow(f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell for cell in cells)
    return buffer.getvalue().encode()
