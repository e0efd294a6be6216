"""How far each attack lowers a model's metrics, at equal budgets. Prints one Markdown table for each model.

The policy gives the model's settings, the data and the critical classes. A row has R.MIoU on the way and at the
end, then each critical class's worst-case IoU under that attack alone. Values are means over the seeds, and ±
is half their range. An attack is written as in a policy, so '{name: weave, without: focus}' is an ablation.
"""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click
import numpy as np
import yaml

import segguard
from segguard.policy import dump_policy, load_policy

SCORE_AT = (2, 10, 25, 50, 100, 200, 500)
SCENARIO = "strength"


def check_each_seed(model: str, policy: dict[str, Any], seeds: int, device: str) -> list[Any]:
    with tempfile.TemporaryDirectory() as output:
        options = {"output": output, "device": device, "mlflow": False, "quiet": True}
        return [segguard.check(model, policy | {"seed": seed}, **options) for seed in range(seeds)]


def get_miou_at(attack: Any, queries: int) -> float:
    """An attack that stops early, as `noise` does, keeps its last value."""
    return next((point.robust_miou for point in attack.curve if point.queries == queries), attack.robust_miou)


def format_cells(reports: list[Any], score_at: list[int]) -> dict[str, str]:
    """Return one row's cells by their column."""
    scenarios = [report.scenarios[SCENARIO] for report in reports]
    attacks = [attack for scenario in scenarios for attack in scenario.attacks.values()]
    final_mious = [attack.robust_miou for attack in attacks]
    cells = {"Clean": format_mean(report.clean.miou for report in reports)}
    cells |= {f"at {queries}": format_mean(get_miou_at(attack, queries) for attack in attacks) for queries in score_at}
    cells["At the end"] = f"{format_mean(final_mious)} ± {np.ptp(final_mious) / 2:.3f}"
    for name in reports[0].critical_classes:
        cells[name] = format_mean(scenario.worst_case.iou[name] or 0 for scenario in scenarios)
    return cells


def format_mean(values: Iterable[float]) -> str:
    return f"{np.mean(list(values)):.3f}"


def print_row(cells: Iterable[str]) -> None:
    click.echo(f"| {' | '.join(cells)} |")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", "models", multiple=True, required=True)
@click.option("--policy", required=True)
@click.option("--data")
@click.option("--attack", "attacks", multiple=True, default=["auto", "weave", "segpar", "spgd"])
@click.option("--sparsity", default=0.01)
@click.option("--class-sparsity", type=float, help="Defaults to --sparsity.")
@click.option("--queries", default=200)
@click.option("--seeds", default=3)
@click.option("--device", default="auto")
def main(
    models: list[str], policy: str, data: str | None, attacks: list[str], seeds: int, device: str, **budget: Any
) -> None:
    common = dump_policy(load_policy(policy, data)) | {"report_only": True}
    score_at = [queries for queries in SCORE_AT if queries < budget["queries"]]
    for model in models:
        click.echo(f"\n{Path(model).name}\n")
        for index, attack in enumerate(attacks):
            scenario = {"budget": budget, "attacks": [yaml.safe_load(attack)], "score_at": score_at}
            reports = check_each_seed(model, common | {"scenarios": {SCENARIO: scenario}}, seeds, device)
            row = {"Attack": f"`{attack}`"} | format_cells(reports, score_at)
            if not index:
                print_row(row)
                print_row("---" for _ in row)
            print_row(row.values())


if __name__ == "__main__":
    main()
