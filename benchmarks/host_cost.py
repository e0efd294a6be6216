"""The tensor operations that a check launches and the host's own time, which bound its speed on any GPU.

The images are upsampled to 2048x1024 and the network is two small convolutions, so nearly all the cost is segguard's.
Host time is the main thread's CPU time outside torch's kernels. A case is an L0 attack's name, linf, patch or weather.
"""

import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import segguard

CLASSES = [f"c{index}" for index in range(20)]
IMAGE_SIZE = (2048, 1024)
MEAN, STD = 0.45, 0.225
CORRUPTIONS = ["fog", "glare", "low_light", "motion_blur", "sensor_noise"]
CALIBRATION_CALLS = 20_000
DISPATCH_FRACTION = 0.8  # of the calibration loop's time outside kernels; the rest is the loop itself


class OperationCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.call_count, self.launch_count, self.kernel_seconds = 0, 0, 0.0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start_time = time.thread_time()
        result = operation(*args, **(kwargs or {}))
        self.kernel_seconds += time.thread_time() - start_time
        self.call_count += 1
        self.launch_count += not operation.is_view and "empty" not in operation.__name__
        return result


def measure_counter_overhead() -> float:
    """Return the seconds that `OperationCounter` adds to one operation."""
    tensor, counter = torch.zeros(1), OperationCounter()
    with counter:
        start_time = time.thread_time()
        for _ in range(CALIBRATION_CALLS):
            tensor.add_(1)
        host_seconds = time.thread_time() - start_time - counter.kernel_seconds
    return DISPATCH_FRACTION * host_seconds / CALIBRATION_CALLS


def write_images(source_directory: Path, root: Path, image_count: int) -> None:
    """Upsample the images and add sensor noise, so that they take as long to decode as real ones."""
    (root / "images").mkdir()
    for index, source in enumerate(islice(cycle(sorted(source_directory.iterdir())), image_count)):
        image = np.array(Image.open(source).convert("RGB").resize(IMAGE_SIZE, Image.Resampling.BICUBIC))
        noisy_image = (image + np.random.default_rng(index).integers(-2, 3, image.shape)).clip(0, 255)
        Image.fromarray(noisy_image.astype(np.uint8)).save(root / f"images/{index}.png", compress_level=1)


@torch.no_grad()
def create_network() -> nn.Module:
    torch.manual_seed(0)
    stem, classifier = nn.Conv2d(3, 16, 8, 8), nn.Conv2d(16, len(CLASSES), 1)
    stem.weight.copy_(8 * stem.weight.mean((2, 3), keepdim=True) + 0.1 * stem.weight)  # mostly a low-pass filter
    classifier.get_parameter("bias").zero_()
    return nn.Sequential(stem, nn.ReLU(), classifier).eval()


def create_scenario(case: str, queries: int) -> dict[str, Any]:
    budgets = {
        "linf": {"epsilon": 2, "queries": queries},
        "patch": {"patch": 0.01, "queries": queries},
        "weather": {"corruptions": CORRUPTIONS, "severity": 3},
    }
    if case in budgets:
        return {"budget": budgets[case]}
    return {"budget": {"sparsity": 0.0005, "class_sparsity": 0.005, "queries": queries}, "attacks": [case]}


def measure_case(case: str, root: Path, image_count: int, queries: int) -> tuple[float, float]:
    """Return the launches for each query, and the host seconds for each image."""
    network = create_network()
    first_image = torch.tensor(np.array(Image.open(root / "images/0.png"))).permute(2, 0, 1)[None] / 255
    largest_classes = network((first_image - MEAN) / STD).argmax(1).flatten().bincount().topk(3).indices
    policy = {
        "report_only": True,
        "model": {"classes": CLASSES, "size": [512, 1024], "mean": MEAN, "std": STD},
        "data": {"root": str(root), "ground_truth": "prediction"},
        "critical_classes": [CLASSES[index] for index in largest_classes[1:]],
        "scenarios": {"s": create_scenario(case, queries)},
    }
    options: dict[str, Any] = {"mlflow": False, "quiet": True, "device": "cpu", "batch_size": image_count}
    overhead_seconds, counter = measure_counter_overhead(), OperationCounter()
    start_time = time.thread_time()
    with counter:
        report = segguard.check(network, policy, output=root / f"report-{case}", **options)
    host_seconds = time.thread_time() - start_time - counter.kernel_seconds - overhead_seconds * counter.call_count
    return counter.launch_count / report.run.total_queries, host_seconds / image_count


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("image_directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--case", "cases", multiple=True, default=["auto", "linf", "patch", "weave", "segpar", "weather"])
@click.option("--images", "image_count", default=8)
@click.option("--queries", default=100)
def main(image_directory: Path, cases: list[str], image_count: int, queries: int) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary_name:
        root = Path(temporary_name)
        write_images(image_directory, root, image_count)
        measure_case("noise", root, image_count, 2)  # warm-up: imports and first calls
        click.echo("| Case | Operations for each query | Host seconds for each image |\n|---|---|---|")
        for case in cases:
            launch_count, host_seconds = measure_case(case, root, image_count, queries)
            click.echo(f"| {case} | {launch_count:.0f} | {host_seconds:.2f} |")


if __name__ == "__main__":
    main()
