"""`segguard harden`, beside plain PGD adversarial training (Madry et al., arXiv 1706.06083) for the same time.

`harden` gates on the policy's data. Every result is then checked on --test, which no method has seen: the clean mIoU
on all of its images, and the policy's attacks on a sample of them.

The baseline trains on the crops that `harden` uses, with the cross-entropy and fixed BatchNorm statistics. Every crop
is attacked at the scenario's own budget: by PGD for `epsilon` or in a random `patch`, and by PGD0 (arXiv 1909.05040)
for `sparsity`. Corruptions have no PGD form, so their baseline trains at an epsilon of 2. If the policy has
`model.input_filter`, the baseline is attacked and trained behind it.
"""

import math
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import segguard
from segguard.commands.dry_run import run_clean_round
from segguard.commands.harden import HardenOptions, harden_model
from segguard.commands.inputs import load_inputs
from segguard.config.options import Options
from segguard.data.label_mapping import IGNORED
from segguard.metrics.iou import compute_miou
from segguard.models.base import NetworkModel
from segguard.policy import Policy, dump_policy, load_policy
from segguard.threats import Threat
from segguard.threats.linf import LinfThreat
from segguard.threats.patch import PatchThreat
from segguard.threats.sparse import SparseThreat
from segguard.training.datamodule import CropBatchDataset, list_crop_configs, load_training_data
from segguard.training.export import create_checkpoint_writer
from segguard.training.module import TrainingDuration

OPTIONS = Options(mlflow=False, trust_code=True, device="cpu", requires_verdict=False)
MAX_CLEAN_DROP = 0.02
BATCH_SIZE = 6
ATTACK_STEPS = 3
LEARNING_RATE = 3e-4  # Adam's, which decays linearly to zero
CORRUPTION_EPSILON = 2
PGD_STEP_FACTOR = 2.5  # the sum of the steps, in units of epsilon
PGD0_STEP = 120_000  # the L1 norm of a step on a 32×32 image, in levels

type LossFunction = Callable[[Tensor], Tensor]


def attack_with_pgd(images: Tensor, compute_loss: LossFunction, epsilon: Tensor | int) -> Tensor:
    """Take and return B×H×W×C levels."""
    lower, upper = (images - epsilon).clamp_min(0), (images + epsilon).clamp_max(255)
    adversarial = lower.lerp(upper, torch.rand_like(images))
    for _ in range(ATTACK_STEPS):
        (gradient,) = torch.autograd.grad(compute_loss(adversarial.requires_grad_()), adversarial)
        step = PGD_STEP_FACTOR * (upper - lower) / 2 / ATTACK_STEPS * gradient.sign()
        adversarial = (adversarial.detach() + step).clamp(lower, upper)
    return adversarial


def attack_with_pgd0(images: Tensor, compute_loss: LossFunction, sparsity: float) -> Tensor:
    pixel_count, adversarial = math.prod(images.shape[1:3]), images.clone()
    for _ in range(ATTACK_STEPS):
        (gradient,) = torch.autograd.grad(compute_loss(adversarial.requires_grad_()), adversarial)
        step = PGD0_STEP * pixel_count / 32**2 * F.normalize(gradient, p=1, dim=(1, 2, 3), eps=1e-30)
        changes = adversarial.detach() + step - images
        clamped = (images + changes).clamp(0, 255) - images
        gains = (changes.square() - (changes - clamped).square()).sum(3).flatten(1)
        pixels = gains.topk(math.ceil(sparsity * pixel_count)).indices
        adversarial = images + clamped * torch.zeros_like(gains).scatter_(1, pixels, 1).view_as(images[..., :1])
    return adversarial


def draw_patch_masks(images: Tensor, side: int) -> Tensor:
    masks = torch.zeros_like(images)
    for mask in masks:
        top, left = (int(torch.randint(max(length - side, 0) + 1, ())) for length in mask.shape[:2])
        mask[top : top + side, left : left + side] = 1
    return masks


def train_with_pgd(source: Path, policy: Policy, train: Path, minutes: float, output: Path) -> None:
    inputs = load_inputs(source, policy, OPTIONS)
    model = inputs.model
    writer = create_checkpoint_writer(model, source, inputs.loader.spec, output)
    assert isinstance(model, NetworkModel)
    data = load_training_data(train, policy, model)
    crop_config = list_crop_configs(model.pipeline, data.median_image_size)[0]
    pipeline, size = crop_config.pipeline, crop_config.input_size
    optimizer = torch.optim.Adam(model.network.requires_grad_().parameters(), LEARNING_RATE)

    def take_step(images: Tensor, labels: Tensor, budget: Threat) -> None:
        def compute_loss(pixels: Tensor) -> Tensor:
            outputs = model.network(pipeline.prepare_windows(model.filter_images(pixels), size))
            scores = pipeline.merge_scores(outputs, size, labels.shape[1:])
            return F.cross_entropy(pipeline.convert_to_logits(scores), labels, ignore_index=IGNORED)

        if isinstance(budget, SparseThreat):
            sparsity = budget.sparsity or budget.pixels / math.prod(data.median_image_size)
            adversarial = attack_with_pgd0(images, compute_loss, sparsity)
        elif isinstance(budget, PatchThreat):
            masks = draw_patch_masks(images, budget.compute_side_length(data.median_image_size))
            adversarial = attack_with_pgd(images, compute_loss, 255 * masks)
        else:
            epsilon = max(budget.epsilon) if isinstance(budget, LinfThreat) else CORRUPTION_EPSILON
            adversarial = attack_with_pgd(images, compute_loss, epsilon)
        optimizer.zero_grad()
        compute_loss(adversarial).backward()
        optimizer.step()

    torch.manual_seed(policy.seed)
    budgets, start = cycle(scenario.budget for scenario in policy.scenarios.values()), time.monotonic()
    for crops, budget in zip(CropBatchDataset(data, crop_config, BATCH_SIZE, [policy.seed]), budgets, strict=False):
        if (progress := (time.monotonic() - start) / 60 / minutes) >= 1:
            break
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - progress)
        images, labels = (torch.tensor(np.stack(arrays)) for arrays in zip(*crops, strict=True))
        take_step(model.pixel_format.to_levels(images), labels.long(), budget)
    writer.write_checkpoint(model.network.state_dict(), output)


def limit_queries(policy: Policy, queries: int | None) -> dict[str, Any]:
    """Return the policy's values, with `auto` alone at `queries` in each scenario that has a search."""
    values = dump_policy(policy)
    for name, scenario in values["scenarios"].items():
        if queries and isinstance(policy.scenarios[name].budget, SparseThreat | LinfThreat | PatchThreat):
            scenario |= {"budget": scenario["budget"] | {"queries": queries}, "attacks": ["auto"]}
    return values


def print_metrics(source: Path, values: dict[str, Any], sample_count: int, output: Path) -> None:
    inputs = load_inputs(source, load_policy(values), OPTIONS)
    with run_clean_round(inputs, OPTIONS) as evaluation:
        clean_miou = compute_miou(evaluation.gate.run.clean.sum(axis=0))
    values["data"]["sample"] = sample_count
    report = segguard.check(source, values, output=output, device="cpu", mlflow=False, quiet=True, trust_code=True)
    click.echo(f"{output.parent.name}: clean mIoU {clean_miou:.3f}, and {report.clean.miou:.3f} on the sample")
    for name, scenario in report.scenarios.items():
        ious = (
            f"{class_name} {scenario.worst_case.iou[class_name] or 0:.3f} of {report.clean.iou[class_name] or 0:.3f}"
            for class_name in report.critical_classes
        )
        click.echo(f"  {name}: robust mIoU {scenario.worst_case.robust_miou:.3f}; {', '.join(ious)}")


@click.command(help=__doc__)
@click.argument("method", type=click.Choice(["original", "harden", "filter", "pgd"]))
@click.option("--model", "source", required=True, type=Path)
@click.option("--policy", "policy_file", required=True, help="Its data needs annotations.")
@click.option("--train", required=True, type=Path)
@click.option("--test", required=True, type=Path)
@click.option("--output", required=True, type=Path, help="A new directory for the weights and the reports.")
@click.option("--minutes", default=10.0, show_default=True)
@click.option("--sample", "sample_count", default=4, show_default=True, help="The images of --test that are attacked.")
@click.option("--gate-queries", type=int, help="Shorten `harden`'s own checks to this many queries of `auto`.")
@click.option("--test-queries", type=int, help="Likewise for --test, which makes the robust mIoU an upper bound.")
def main(
    method: str,
    source: Path,
    policy_file: str,
    train: Path,
    test: Path,
    output: Path,
    minutes: float,
    sample_count: int,
    gate_queries: int | None,
    test_queries: int | None,
) -> None:
    policy, weights = load_policy(policy_file), output / source.name
    values = limit_queries(policy, test_queries)
    values["data"]["root"] = str(test)
    if method == "pgd":
        train_with_pgd(source, policy, train, minutes, weights)
    elif method != "original":
        duration, has_filter = TrainingDuration(minutes), method == "filter"
        settings = HardenOptions(train, weights, duration, MAX_CLEAN_DROP, BATCH_SIZE, has_filter)
        if harden_model(str(source), limit_queries(policy, gate_queries), settings, OPTIONS):
            return
        if settings.filter_path.exists():
            values["model"]["input_filter"] = str(settings.filter_path.resolve())
    print_metrics(weights if weights.exists() else source, values, sample_count, output / "test")


if __name__ == "__main__":
    main()
