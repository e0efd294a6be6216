"""`segguard benchmark`."""

import csv
import statistics
from pathlib import Path
from xml.etree import ElementTree

import pytest

from segguard import Report
from segguard.attacks.registry import ATTACKS, Attack
from segguard.commands.benchmark import _PolicyBuilder
from segguard.policy import load_policy
from segguard.reporting.benchmark import list_benchmark_files
from segguard.results.output_directory import read_manifest
from tests.support import toys

COMMAND = ["benchmark", "--model", "toy.pt", "--policy", "policy.yaml", "--output", "out", "--device", "cpu"]


def read_table(name):
    return list(csv.DictReader(Path("out", f"{name}.csv").read_text().splitlines()))


def test_all_tables_have_a_row_for_every_listed_attack(arguments, command):
    attacks = [
        *({"name": name, "success_ratio": [0.1, 0.6]} for name in ("pointwise", "sparse_evo")),
        *({"name": "noise", "label": f"{kind} pixels", "kind": kind} for kind in ("hot", "dead")),
        *("auto", "segpar"),
    ]
    scenarios = {
        "sparse": {"budget": {"sparsity": 0.05, "queries": 20}, "attacks": attacks},
        "linf": {"budget": {"epsilon": 2, "queries": 2}, "attacks": ["auto"]},
    }
    arguments(scenarios=scenarios, critical_classes=["person"])
    code, output = command(*COMMAND, "--tables", "all", "--no-mlflow")
    assert code == 0 and "hot pixels" in output, output

    *rows, linf_row = read_table("attacks")
    rows = {row["Attack"]: row for row in rows}
    assert len(rows) == 19 and rows.keys() >= {"auto", "hot pixels", "dead pixels", "segpar discrepancy"}
    assert all(float(row["Sparsity (%)"]) <= 5 and "R.MIoU SD" not in row for row in rows.values())
    assert linf_row["Attack"] == "auto" and "2 queries" in linf_row["Other budget"]
    weave = Report.load("out/toy").scenarios["gate"].attacks["weave"]
    assert float(rows["weave"]["R.MIoU"]) == pytest.approx(weave.robust_miou, abs=5e-4)
    assert [row["Queries of the sweep"] for row in read_table("sweep")] == ["40", "40"]
    assert [len(read_table(name)) for name in ("rewards", "cloaking", "sparsity")] == [4, 2, 15]

    points = [row for row in read_table("curves-1") if (row["Class"], row["Line"]) == ("person", "weave")]
    assert [float(row["IoU"]) for row in points] == pytest.approx([point.iou["person"] for point in weave.curve], 1e-5)
    assert read_manifest(Path("out")).files.keys() <= list_benchmark_files(1)
    charts = list(Path("out").glob("*.svg"))
    assert len(charts) == 5 and all(ElementTree.parse(chart).getroot().tag.endswith("svg") for chart in charts)


def test_seeds_share_the_sample_and_their_spread_reaches_mlflow(arguments, command, data):
    import mlflow

    arguments(queries=4, seed=5, data={"root": str(data), "sample": 1})
    code, output = command(*COMMAND, "--tables", "rewards", "--seeds", 3, "--quiet")
    assert code == 0, output
    reports = [Report.load(directory) for directory in ("out/toy", "out/toy/seed-6", "out/toy/seed-7")]
    assert [report.run.seed for report in reports] == [5, 6, 7] and list(reports[0].scenarios) == ["gate"]
    assert len({report.run.data_sha256 for report in reports}) == 1 and not Path("out/attacks.csv").exists()
    assert command("replay", "out/toy/seed-7", "--trust-code")[0] == 0

    values = [report.scenarios["gate"].attacks["sparse_rs standard"].robust_miou for report in reports]
    mean, deviation = statistics.mean(values), statistics.stdev(values)
    row = read_table("rewards")[-1]
    assert deviation > 0 and (row["R.MIoU, standard"], row["R.MIoU, standard SD"]) == (
        f"{mean:.3f}",
        f"{deviation:.3f}",
    )

    client = mlflow.MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    runs = client.search_runs([client.get_experiment_by_name("segguard").experiment_id])
    (parent,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    assert len(runs) == 4 and parent.data.metrics["toy/sparse_rs standard/robust_miou_sd"] == pytest.approx(deviation)
    assert {"benchmark.md", "rewards.csv"} <= {artifact.path for artifact in client.list_artifacts(parent.info.run_id)}


def test_dry_run_counts_the_queries_of_all_seeds_and_writes_nothing(arguments, command):
    arguments(queries=5)
    code, output = command(*COMMAND, "--tables", "rewards", "--seeds", 2, "--dry-run")
    assert code == 0 and f" {8 * 5 * 3 * 2} " in output and not Path("out").exists() and not Path("mlflow.db").exists()
    code, output = command(*COMMAND, "--tables", "attacks,swep")
    assert code == 2 and "Did you mean 'sweep'?" in output


def test_model_without_gradients_gets_a_note_for_the_omitted_attacks(data, monkeypatch):
    monkeypatch.setitem(ATTACKS, "plugin", [Attack("noise")])
    attacks = ["plugin", {"name": "spgd", "label": "long spgd"}]
    builder = _PolicyBuilder(load_policy(toys.make_policy(data, attacks)), ["attacks"])
    (scenario,) = builder.build_policy(has_gradients=False).scenarios.values()
    assert scenario.attacks[-1].key == "plugin"
    assert "long spgd, pgd0, spgd projected" in builder.describe_omitted_attacks()[0]
