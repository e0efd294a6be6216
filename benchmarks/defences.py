"""`auto` behind five input filters, beside a plain reference attack that is tailored to each. Prints a Markdown table.

The filter goes inside the model's network, and `auto` is told nothing about it. The reference is sPGD on blocks, with
the identity as the filter's backward pass (BPDA), and is run with every block shape and amplitude that could suit the
filter. Its column has the best run. Each value is a worst-case robust mIoU, so lower is stronger.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import segguard
from segguard.attacks import ATTACKS, Attack, AttackSettings, Gradient, Search, Task, painted
from segguard.commands.inputs import load_inputs
from segguard.config.options import Options
from segguard.models.base import NetworkModel
from segguard.policy import dump_policy, load_policy

JPEG_QUALITY = 75
ROUNDING_STEP = 17  # gray levels; leaves 4 bits in a channel
DEFECT_THRESHOLD = 40  # gray levels from the local median
COLOR_STEP, SCORE_STEP = 0.25, 0.25  # sPGD's
Filter = Callable[[Tensor], Tensor]  # on B×3×H×W images, from 0 to 255


def extract_windows(images: Tensor) -> Tensor:
    return F.pad(images, (1, 1, 1, 1), mode="replicate").unfold(2, 3, 1).unfold(3, 3, 1).flatten(4)


def apply_median(images: Tensor) -> Tensor:
    return extract_windows(images).median(4).values


def compress_jpeg(images: Tensor) -> Tensor:
    pixels = images.detach().round().clamp(0, 255).byte().permute(0, 2, 3, 1).cpu().numpy()
    files = [cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1] for image in pixels]
    decoded = np.stack([cv2.imdecode(file, cv2.IMREAD_COLOR) for file in files])
    return torch.from_numpy(decoded).permute(0, 3, 1, 2).to(images)


def round_colors(images: Tensor) -> Tensor:
    return (images / ROUNDING_STEP).round() * ROUNDING_STEP


def clamp_to_neighbors(images: Tensor) -> Tensor:
    windows = extract_windows(images)
    neighbors = torch.cat([windows[..., :4], windows[..., 5:]], dim=4)
    return images.clamp(neighbors.min(4).values, neighbors.max(4).values)


def correct_defective_pixels(images: Tensor) -> Tensor:
    medians = apply_median(images)
    return torch.where((images - medians).abs() > DEFECT_THRESHOLD, medians, images)


class Style(NamedTuple):
    block_shape: tuple[int, int] = (1, 1)
    amplitude: int = 255  # gray levels from the local median


DEFENCES: dict[str, tuple[Filter, list[Style]]] = {
    "median": (apply_median, [Style((2, 3)), Style((3, 3))]),
    "jpeg": (compress_jpeg, [Style(), Style((2, 2))]),
    "rounding": (round_colors, [Style()]),
    "neighbor_clamp": (clamp_to_neighbors, [Style((2, 1)), Style((2, 2))]),
    "defective_pixels": (correct_defective_pixels, [Style(amplitude=DEFECT_THRESHOLD - 8), Style((3, 3))]),
}


class DefendedNetwork(nn.Module):
    """Takes normalized inputs, like the network inside it."""

    def __init__(self, model: NetworkModel, input_filter: Filter) -> None:
        super().__init__()
        self.network, self._input_filter = model.network, input_filter
        self.moments = nn.Buffer(torch.tensor([model.pipeline.mean, model.pipeline.std]).float()[..., None, None])

    def forward(self, inputs: Tensor) -> Tensor:
        mean, std = self.moments
        return self.network((self._input_filter(inputs * std + mean) - mean) / std)


def run_block_spgd(style: Style, task: Task, _settings: AttackSettings) -> Search:
    """sPGD with a class-balanced cross-entropy, where the file's pixels of a block share one score and one color."""
    assert task.truth is not None
    truth = task.truth.clamp_min(-1)
    weights = 1 / (torch.bincount(truth[truth >= 0], minlength=task.regions.num_classes) + 0.002 * truth.numel())
    rows, columns = (
        torch.arange(side, device=truth.device) // step
        for side, step in zip(truth.shape, style.block_shape, strict=True)
    )
    blocks = (rows[:, None] * len(columns) + columns).flatten()
    clean = task.image.flatten(0, 1).float()
    medians = apply_median(task.image.permute(2, 0, 1)[None].float())[0].flatten(1).T
    lowest, highest = (medians - style.amplitude).clamp(0, 255), (medians + style.amplitude).clamp(0, 255)
    blend, scores, max_loss = task.uniform(*clean.shape), task.normal(len(clean)), -np.inf

    def compute_loss(logits: Tensor) -> Tensor:
        return F.cross_entropy(logits[None], truth[None], weights, ignore_index=-1)

    for _ in range(task.queries):
        colors, pixels = lowest.lerp(highest, blend[blocks]).round(), task.regions.project(F.softplus(scores)[blocks])
        image = painted(task.image, pixels, colors[pixels].to(torch.uint8))
        loss, gradient = yield Gradient(image.float(), compute_loss)
        if loss > max_loss:
            task.best, max_loss = image, loss
        gradient, soft_mask = gradient.flatten(0, 1), scores.sigmoid()
        gains = torch.zeros_like(scores).index_add(0, blocks, (gradient * (colors - clean)).sum(1))
        direction = F.normalize(soft_mask * (1 - soft_mask) * gains, dim=0, eps=1e-30)
        scores = scores + SCORE_STEP * len(scores) ** 0.5 * direction
        blend = (blend + COLOR_STEP * torch.zeros_like(blend).index_add(0, blocks, gradient).sign()).clamp(0, 1)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, input_filter: Filter, images: Tensor) -> Tensor:
        return input_filter(images)

    @staticmethod
    def backward(_context: Any, gradient: Tensor) -> tuple[None, Tensor]:  # type: ignore[override]
        return None, gradient


def describe_preprocessing(model: NetworkModel, size: tuple[int, int]) -> dict[str, Any]:
    """Return the policy's `model` section for the bare network, on images of this size."""
    pipeline = model.pipeline
    if pipeline.crop or pipeline.pad_divisor > 1 or any(pipeline.pad_to):
        raise click.UsageError(f"{model.source} pads or slides over its input, which this benchmark does not repeat.")
    return {
        "classes": model.classes,
        "mean": [value / 255 for value in pipeline.mean],
        "std": [value / 255 for value in pipeline.std],
        "channels": "bgr" if pipeline.bgr else "rgb",
        "size": pipeline.compute_input_size(size),
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", "source", required=True, type=Path)
@click.option("--policy", "policy_file", required=True, help="Gives the model's settings and the data.")
@click.option("--data")
@click.option("--defence", "defences", multiple=True, type=click.Choice(list(DEFENCES)), default=list(DEFENCES))
@click.option("--sparsity", default=0.01)
@click.option("--queries", default=50, help="For `auto`, and for each run of the reference.")
@click.option("--device", default="auto")
def main(source: Path, policy_file: str, data: str | None, defences: list[str], device: str, **budget: float) -> None:
    policy = load_policy(policy_file, data)
    inputs = load_inputs(source, policy, Options())
    model = inputs.model
    if not isinstance(model, NetworkModel):
        raise click.UsageError(f"{model.source} is not a PyTorch network, so no filter can go inside it.")
    settings = describe_preprocessing(model, inputs.reader.dataset.samples[0].size)

    def run_check(input_filter: Filter, attack: str) -> segguard.Report:
        scenarios = {"s": {"budget": budget, "attacks": [attack], "access": "gradients", "score_at": []}}
        values = dump_policy(policy) | {"model": settings, "scenarios": scenarios, "report_only": True}
        with tempfile.TemporaryDirectory() as output:
            network = DefendedNetwork(model, input_filter).eval()
            return segguard.check(network, values, output=output, device=device, mlflow=False, quiet=True)

    click.echo(f"{source.name}\n\n| Defence | Clean | `auto` | Tailored sPGD |\n|---|---|---|---|")
    for name in defences:
        input_filter, styles = DEFENCES[name]
        report, reference_mious = run_check(input_filter, "auto"), []
        for style in styles:
            ATTACKS["block_spgd"] = [Attack(partial(run_block_spgd, style), access="gradients")]
            reference = run_check(partial(StraightThrough.apply, input_filter), "block_spgd")
            reference_mious.append(reference.scenarios["s"].worst_case.robust_miou)
        assert report.clean is not None
        mious = report.clean.miou, report.scenarios["s"].worst_case.robust_miou, min(reference_mious)
        click.echo(f"| {name} | {' | '.join(f'{miou:.3f}' for miou in mious)} |")


if __name__ == "__main__":
    main()
