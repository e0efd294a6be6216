"""Train a gray and a multi-band model on generated scenes, and run `init`, `check` and `harden` on each.

Usage, from the repository root: python -m benchmarks.pixel_formats OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from segguard import cli
from segguard.data.export import encode_image
from segguard.demo.scenes import CLASSES, generate_street_scene
from segguard.utils.pixel_format import PixelFormat

CAMERAS = {"gray": (PixelFormat(1, 12), ".png"), "bands": (PixelFormat(5, 16), ".tif")}
TEST_SEEDS, TRAINING_SEEDS = range(4), range(10_000, 10_060)
TRAINING_STEPS, HARDENING_STEPS = 400, 300
MEAN, STD = 0.45, 0.2
INFRARED_REFLECTANCE = {"sky": 0.1, "vegetation": 0.9, "person": 0.6}  # any other class has 0.35


def build_network(channel_count: int) -> nn.Module:
    def build_block(input_count: int, stride: int = 1, dilation: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(input_count, 24, 3, stride, dilation, dilation, bias=False), nn.BatchNorm2d(24), nn.ReLU()]

    stem = [*build_block(channel_count, stride=2), *build_block(24, stride=2)]
    context = [layer for dilation in (1, 2, 4) for layer in build_block(24, dilation=dilation)]
    return nn.Sequential(*stem, *context, nn.Conv2d(24, len(CLASSES), 1))


def build_gray_network() -> nn.Module:
    return build_network(CAMERAS["gray"][0].channel_count)


def build_bands_network() -> nn.Module:
    return build_network(CAMERAS["bands"][0].channel_count)


def generate_sample(seed: int, pixel_format: PixelFormat) -> tuple[np.ndarray, np.ndarray]:
    """Return a scene as its brightness, or as RGB with a red-edge and a near-infrared band, and its labels."""
    rgb, labels = generate_street_scene(seed)
    brightness = rgb.mean(axis=2) / 255
    infrared = np.array([INFRARED_REFLECTANCE.get(name, 0.35) for name in CLASSES])[labels] * (0.5 + brightness)
    red_edge = (rgb[..., 0] / 255 + infrared) / 2
    bands = np.dstack([brightness] if pixel_format.channel_count == 1 else [rgb / 255, red_edge, infrared])
    bands += np.random.default_rng(seed).normal(0, 0.004, bands.shape)
    return (pixel_format.max_value * bands.clip(0, 1)).round().astype(np.uint16), labels


def write_samples(root: Path, seeds: range, pixel_format: PixelFormat, suffix: str) -> None:
    for directory in ("images", "labels"):
        (root / directory).mkdir(parents=True)
    for seed in seeds:
        image, labels = generate_sample(seed, pixel_format)
        (root / f"images/{seed}{suffix}").write_bytes(encode_image(image, suffix))
        Image.fromarray(labels).save(root / f"labels/{seed}.png")


def train_network(pixel_format: PixelFormat) -> nn.Module:
    torch.manual_seed(0)
    images, labels = map(np.stack, zip(*(generate_sample(seed, pixel_format) for seed in TRAINING_SEEDS), strict=True))
    inputs = (torch.tensor(images / pixel_format.max_value).float().permute(0, 3, 1, 2) - MEAN) / STD
    targets = torch.tensor(labels[:, 2::4, 2::4]).long()
    network = build_network(pixel_format.channel_count)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=TRAINING_STEPS)
    for _ in range(TRAINING_STEPS):
        batch = torch.randint(len(inputs), (4,))
        optimizer.zero_grad()
        F.cross_entropy(network(inputs[batch]), targets[batch]).backward()
        optimizer.step()
        schedule.step()
    return network


def run_command(*arguments: object) -> None:
    if (exit_code := cli.run([str(argument) for argument in arguments])) not in (0, 1):
        raise SystemExit(exit_code)


def main(output_directory: Path) -> None:
    for name, (pixel_format, suffix) in CAMERAS.items():
        root = output_directory / name
        write_samples(root / "test", TEST_SEEDS, pixel_format, suffix)
        write_samples(root / "train", TRAINING_SEEDS, pixel_format, suffix)
        torch.save(train_network(pixel_format).state_dict(), root / "model.pt")
        model, policy = f"--model={root}/model.pt", f"{root}/policy.yaml"
        description = [
            f"--factory=benchmarks.pixel_formats:build_{name}_network",
            f"--classes={','.join(CLASSES)}",
            f"--mean={MEAN}",
            f"--std={STD}",
            f"--bit-depth={pixel_format.bit_depth}",
        ]
        run_command("init", model, *description, f"--data={root}/test", f"--output={policy}")
        common = [model, f"--policy={policy}", "--no-mlflow"]
        run_command("check", *common, f"--output={root}/check")
        run_command("replay", root / "check", f"--save-worst={root}/worst")
        training = [f"--train={root}/train", f"--steps={HARDENING_STEPS}"]
        run_command("harden", *common, *training, f"--output={root}/hardened.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
