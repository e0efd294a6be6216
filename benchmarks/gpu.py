"""GPU query rates of stock mmseg networks with random weights on generated images. It needs no data.

The exit code is 1 if any case failed. With --device cpu and one --case, it measures a CPU in the same way.
"""

import tempfile
import time
import traceback
from pathlib import Path

import click
import torch
from speed import HEADER, time_attacks
from stock import STOCK_MODELS, write_stock_inputs

from segguard.engine.cluster import resolve_device
from segguard.policy import load_policy

ATTACKS = ("segpar", "weave", "auto")


def run_case(name: str, attacks: list[str], queries: int, images: int | None, device: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        model, root = write_stock_inputs(name, Path(directory), images or STOCK_MODELS[name].images)
        policy = {
            "report_only": True,
            "data": {"root": str(root), "ground_truth": "prediction"},
            "scenarios": {"sparse": {"budget": {"sparsity": 0.01, "queries": queries}}},
        }
        for timing in time_attacks(model, load_policy(policy), attacks, device):
            click.echo(timing)


@click.command(help=__doc__)
@click.option("--case", "cases", multiple=True, default=list(STOCK_MODELS), type=click.Choice(list(STOCK_MODELS)))
@click.option("--attack", "attacks", multiple=True, default=ATTACKS)
@click.option("--queries", default=100)
@click.option("--images", type=int, help="By default, a number that suits each network.")
@click.option("--minutes", default=3.0, help="No case starts after this long.")
@click.option("--device", default="cuda")
def main(cases: list[str], attacks: list[str], queries: int, images: int | None, minutes: float, device: str) -> None:
    on_gpu, started, failed = resolve_device(device) != "cpu", time.monotonic(), False
    torch.backends.cudnn.benchmark = True
    click.echo(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}\n\n{HEADER}")
    for name in cases:
        if time.monotonic() - started > 60 * minutes:
            click.echo(f"| {name} | not run: out of time |")
            continue
        try:
            run_case(name, attacks, queries, images, device)
        except Exception:
            traceback.print_exc()
            failed = True
        if on_gpu:
            click.echo(f"| {name} | peak GPU memory | {torch.cuda.max_memory_allocated() / 1e9:.1f} GB |")
            torch.cuda.reset_peak_memory_stats()
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
