"""`auto` against a patch, beside the best of ten PGD patches at random locations, at a fifth of their steps.

The policy gives the data and the critical classes. Every value is a worst-case R.MIoU over all of a method's runs.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import segguard
from segguard.attacks.sample import Sample, compact_labels
from segguard.commands.inputs import load_inputs
from segguard.config.options import Options
from segguard.metrics.iou import compute_iou_counts_from_masks, compute_miou
from segguard.metrics.worst_case import gather_selected, minimize_miou
from segguard.models.base import Model
from segguard.models.inference.fast_path import FastPath, InferenceMode
from segguard.policy import Policy, dump_policy, load_policy
from segguard.threats.patch import PatchThreat, find_unprotected_squares

PATCHES = 10
STEP_SIZES = 64, 8  # the first and the last, in gray levels
STEP_FRACTION = 0.2  # that `auto` gets
SCENARIOS = {"`auto`": {"attacks": ["auto"]}, "Decision-based": {"attacks": ["auto"], "access": "labels"}}


def generate_pgd_patches(path: FastPath, sample: Sample, fraction: float, steps: int) -> Iterator[Tensor]:
    """Raise the cross-entropy from random colors at random free locations, and yield each one's best iterate."""
    side, free = find_unprotected_squares(
        sample.frame.protected_mask, PatchThreat(patch=fraction, queries=1).compute_side_length(sample.size)
    )
    corners = np.argwhere(free)
    for top, left in corners[torch.randint(len(corners), (PATCHES,))]:
        square = slice(top, top + side), slice(left, left + side)
        colors, max_loss = 255 * torch.rand(side, side, 3).to(sample.image.device), -np.inf
        for size in np.linspace(*STEP_SIZES, steps):
            image = sample.image.float()
            image[square] = colors.round()
            logits = path.compute_logits(image.requires_grad_()[None])
            loss = F.cross_entropy(logits, sample.long_ground_truth.clamp_min(-1)[None], ignore_index=-1)
            if loss > max_loss:
                best, max_loss = image.detach(), loss.detach()
            colors = (colors + size * torch.autograd.grad(loss, image)[0][square].sign()).clamp(0, 255)
        yield best


def count_intersections(model: Model, sample: Sample, image: Tensor) -> np.ndarray:
    """Return each class's intersection and union, with `image` rounded to bytes."""
    labels = model.predict(image.round().to(torch.uint8).contiguous())
    return compute_iou_counts_from_masks(
        sample.long_ground_truth.cpu().numpy(), labels.cpu().numpy(), len(model.classes)
    )


def compute_worst_miou(counts: np.ndarray) -> float:
    """Take image × run × class × 2 counts."""
    return float(compute_miou(gather_selected(counts, minimize_miou(counts)).sum(axis=0)))


def measure_auto_miou(source: str, policy: Policy, scenario: dict[str, Any], device: str) -> float:
    values = dump_policy(policy) | {"report_only": True, "scenarios": {"s": scenario}}
    with tempfile.TemporaryDirectory() as output:
        report = segguard.check(source, values, output=output, device=device, mlflow=False, quiet=True)
    return report.scenarios["s"].worst_case.robust_miou


def load_samples(source: str, policy: Policy, device: str) -> tuple[Model, list[Sample], FastPath]:
    inputs = load_inputs(source, policy, Options())
    model, samples = inputs.model, []
    model.to(torch.device(device))
    for info in inputs.reader.dataset.samples:
        decoded = inputs.reader.decode(info).to(torch.device(device))
        prediction = compact_labels(model.predict(decoded.image), len(model.classes)).cpu().numpy()
        samples.append(inputs.reader.attach_prediction(decoded, prediction).make_sample())
    return model, samples, FastPath(model, InferenceMode("fp32, folded", optimized=True), samples[0].image)


@click.command(help=__doc__)
@click.option("--model", "sources", multiple=True, required=True)
@click.option("--policy", "policy_file", required=True)
@click.option("--data", help="Replaces the policy's data.root.")
@click.option("--patch", default=0.01)
@click.option("--steps", default=25, help="For each of the ten patches.")
@click.option("--device", default="cpu")
def main(sources: list[str], policy_file: str, data: str | None, patch: float, steps: int, device: str) -> None:
    policy = load_policy(policy_file, data)
    budget = {"patch": patch, "queries": round(STEP_FRACTION * PATCHES * steps)}
    click.echo(f"| Model | Ten PGD patches | {' | '.join(SCENARIOS)} |\n|---|---|---|---|")
    for source in sources:
        torch.manual_seed(policy.seed)
        model, samples, path = load_samples(source, policy, device)
        counts = [
            [count_intersections(model, sample, image) for image in generate_pgd_patches(path, sample, patch, steps)]
            for sample in samples
        ]
        ours = [
            measure_auto_miou(source, policy, scenario | {"budget": budget}, device) for scenario in SCENARIOS.values()
        ]
        cells = " | ".join(f"{value:.4f}" for value in (compute_worst_miou(np.array(counts)), *ours))
        click.echo(f"| {Path(source).stem} | {cells} |")


if __name__ == "__main__":
    main()
