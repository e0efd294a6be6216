"""Queries a second over whole attacks, scoring and storing included, beside the optimized bare network's rate.

Each attack runs as a check of its own, on the policy's model settings, data and budgets.
"""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import torch

import segguard
from segguard.commands.inputs import Inputs, load_inputs
from segguard.config.options import Options
from segguard.engine.cluster import resolve_device
from segguard.models.inference.fast_path import FastPath, list_inference_modes
from segguard.models.inference.optimization import GRAPH_CAPTURE_THRESHOLD
from segguard.models.inference.runtime import use_full_precision
from segguard.policy import Policy, load_policy

BARE_SECONDS = {"cpu": 3, "cuda": 0.5}
HEADER = (
    "| Model | Attack | Mode | Queries/s | Bare | Of bare | Whole check | Of bare |\n|---|---|---|---|---|---|---|---|"
)


@dataclass(frozen=True)
class Timing:
    model: str
    attack: str
    mode: str
    rate: float
    bare_rate: float
    check_seconds: float
    query_count: int

    @property
    def fraction(self) -> float:
        return self.rate / self.bare_rate

    def __str__(self) -> str:
        rates = f"{self.rate:.4g} | {self.bare_rate:.4g} | {self.fraction:.0%}"
        whole_check = f"{self.check_seconds:.1f} s | {self.query_count / self.check_seconds / self.bare_rate:.0%}"
        return f"| {self.model} | {self.attack} | {self.mode} | {rates} | {whole_check} |"


def measure_call_rate(call: Callable[[], Any], device: torch.device) -> float:
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    for _ in range(GRAPH_CAPTURE_THRESHOLD + 2 if device.type == "cuda" else 1):
        call()
    synchronize()
    calls, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < BARE_SECONDS[device.type]:
        call()
        synchronize()
        calls += 1
    return calls / elapsed


def measure_bare_rate(inputs: Inputs, mode_name: str, gradients: bool, device: torch.device) -> float:
    """Return the images a second of the network alone, in the search's mode and batch size.

    It is the very network that the search runs, with its replacement layers.
    """
    model, samples = inputs.model, inputs.reader.dataset.samples
    model.to(device)
    image, size = inputs.reader.decode(samples[0]).image.to(device), samples[0].size
    batch = min(len(samples), model.compute_batch_size(size, device, gradients))
    mode = next(mode for mode in list_inference_modes(model, device) if mode.name == mode_name)
    path = FastPath(model, mode, image)
    windows = path.prepare_windows(image.expand(batch, -1, -1, -1), size).requires_grad_(gradients)

    def run_network() -> None:
        outputs = path.forward(windows)
        if gradients:
            torch.autograd.grad(outputs, windows, outputs.detach())

    with use_full_precision(device):
        return batch * measure_call_rate(run_network, device)


def time_attacks(model: Path, policy: Policy, attacks: Sequence[str], device: str) -> Iterator[Timing]:
    """Time `attacks`, or else the policy's own, under settings of its budgets."""
    inputs, torch_device = load_inputs(model, policy, Options()), torch.device(resolve_device(device))
    values = policy.model_dump(mode="json", exclude_unset=True) | {"report_only": True}
    for name, scenario in values["scenarios"].items():
        for attack in attacks or [settings.model_dump(mode="json") for settings in policy.scenarios[name].suite]:
            single_attack_policy = values | {"scenarios": {name: scenario | {"attacks": [attack], "thresholds": {}}}}
            with tempfile.TemporaryDirectory() as output:
                report = segguard.check(
                    model, single_attack_policy, output=output, device=device, mlflow=False, quiet=True
                )
            if not report.run.search_paths:  # a control, which makes no query
                continue
            ((key, result),) = report.scenarios[name].attacks.items()
            bare = {
                mode: measure_bare_rate(inputs, mode, result.access == "gradients", torch_device)
                for mode in report.run.search_paths
            }
            rate = report.run.total_queries / result.seconds
            modes, run = " then ".join(bare), report.run
            yield Timing(model.stem, f"{name}: {key}", modes, rate, max(bare.values()), run.seconds, run.total_queries)


@click.command(help=__doc__)
@click.option("--model", "models", multiple=True, required=True, type=Path)
@click.option("--policy", required=True, help="Its thresholds are ignored.")
@click.option("--data", help="Replaces the policy's data.root.")
@click.option("--attack", "attacks", multiple=True, help="Replaces the policy's attacks.")
@click.option("--device", default="auto")
@click.option("--runs", default=1, help="Each row is then the run of median fraction. A shared machine needs several.")
def main(models: list[Path], policy: str, data: str | None, attacks: list[str], device: str, runs: int) -> None:
    torch.backends.cudnn.benchmark = True
    click.echo(HEADER)
    for model in models:
        tables = [list(time_attacks(model, load_policy(policy, data), attacks, device)) for _ in range(runs)]
        for row in zip(*tables, strict=True):
            click.echo(sorted(row, key=lambda timing: timing.fraction)[(runs - 1) // 2])


if __name__ == "__main__":
    main()
