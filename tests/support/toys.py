"""Tiny scenes, and models whose behavior on them is known by construction."""

import os
import signal
import time

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

CLASSES = ["sky", "road", "person"]
COLORS = np.array([(40, 60, 150), (70, 110, 40), (235, 235, 235)])
MODEL = {"classes": CLASSES, "mean": 0, "std": 1}


def generate_scene(seed, size=(40, 48)):
    """Sky over road, with a bright person whose label extends two pixels beyond it."""
    rng = np.random.default_rng(seed)
    labels = np.zeros(size, np.uint8)
    labels[rng.integers(size[0] // 3, size[0] // 2) :] = 1
    image = COLORS[labels]
    top, left = rng.integers(4, size[0] - 20), rng.integers(4, size[1] - 20)
    image[top + 2 : top + 14, left + 2 : left + 14] = COLORS[2]
    labels[top : top + 16, left : left + 16] = 2
    return (image + rng.integers(-8, 9, image.shape)).astype(np.uint8), labels


def write_scenes(root, sizes=((40, 48),) * 3):
    for seed, size in enumerate(sizes):
        for directory, pixels in zip(("images", "labels"), generate_scene(seed, size), strict=True):
            (root / directory).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / directory / f"{seed}.png")
    return root


class RobustModel(nn.Module):
    """Predicts each pixel from its own color, so an attack can flip only the pixels that it changes."""

    def __init__(self):
        super().__init__()
        self.colour = nn.Conv2d(3, 3, 1)
        self.colour.weight.data = torch.tensor([[0, -2, 2], [0, 2, -2], [3, 3, 3.0]])[..., None, None]
        self.colour.bias.data = torch.tensor([0, 0, -6.5])

    def forward(self, images):
        return self.colour(images)


class VulnerableModel(RobustModel):
    """The planted weakness: one nearly white pixel makes a person of the 5×5 pixels around it."""

    def forward(self, images):
        logits = self.colour(images)
        return torch.cat([logits[:, :2], F.max_pool2d(logits[:, 2:], 5, 1, 2)], dim=1)


class SaturationFilterModel(VulnerableModel):
    """Has the clean predictions of `VulnerableModel`, but ignores the saturated pixels that attacks use."""

    def forward(self, images):
        return super().forward(images * (images < 0.97))


class IntegerModel(RobustModel):
    """`VulnerableModel` in integer arithmetic, so that its prediction does not depend on any build's rounding."""

    def forward(self, images):
        red, green, blue = (255 * images).round().long().split(1, dim=1)
        person = F.max_pool2d((3 * (red + green + blue) - 1657).float(), 5, 1, 2)
        return torch.cat([2.0 * (blue - green) + 0.25, 2.0 * (green - blue) - 0.25, person], dim=1)


class ContextSensitiveModel(RobustModel):
    """The only weakness: the person vanishes once 15 pixels of the road or sky beside it are saturated."""

    def forward(self, images):
        logits = self.colour(images)
        saturated = ((images == 0) | (images == 1)).all(1, keepdim=True).float()
        body = (logits[:, 2:] > 1).float() * (1 - saturated)
        ring = F.max_pool2d(body, 7, 1, 3) - body
        hidden = (ring * saturated).sum((1, 2, 3), keepdim=True) >= 15
        return torch.cat([logits[:, :2], logits[:, 2:] - 10 * hidden], dim=1)


class CountingModel(VulnerableModel):
    """Counts the images that it and its copies see."""

    image_count = 0

    def forward(self, images):
        CountingModel.image_count += len(images)
        return super().forward(images)


class FailingModel(CountingModel):
    """Valid until it has seen $TOY_AFTER images. From then on it does what $TOY_FAULT says."""

    def forward(self, images):
        logits = super().forward(images)
        if CountingModel.image_count <= int(os.environ.get("TOY_AFTER", 20)):
            return logits
        match os.environ.get("TOY_FAULT", "").split():
            case ["raise"]:
                raise RuntimeError("the model broke")
            case ["exit", code]:
                raise SystemExit(int(code))
            case ["nan"]:
                return logits * torch.nan
            case ["memory"]:
                raise torch.OutOfMemoryError("out of memory")
            case ["signal", name]:
                os.kill(os.getpid(), signal.Signals[name])
            case ["swallowed", name]:
                try:
                    os.kill(os.getpid(), signal.Signals[name])
                    time.sleep(1)
                except BaseException:
                    pass
        return logits


def make_policy(root, attacks=("weave",), sparsity=0.02, queries=30, thresholds=None, **overrides):
    scenario = {"budget": {"sparsity": sparsity, "queries": queries}, "attacks": list(attacks)}
    gate = {"thresholds": thresholds} if thresholds else {}
    values = {"model": dict(MODEL), "data": {"root": str(root)}, "scenarios": {"s": scenario | gate}}
    return values | {"report_only": not thresholds} | overrides


BUDGETS = {
    "sparse": {"sparsity": 0.02, "queries": 30},
    "linf": {"epsilon": 20, "queries": 30},
    "patch": {"patch": 0.02, "queries": 30},
    "corruption": {"corruptions": ["fog"]},
}


def make_scenario(name, attack):
    """A scenario that runs one search of the registry."""
    entry = {"name": name, "corruption": "fog"} if name == "corrupt" else name
    budget = {"epsilon": 20} if name == "cloak" else BUDGETS[attack.threat]
    return {"budget": budget, "access": attack.access, "attacks": [entry]}


def extract_metrics(report):
    """A report's results without its timings."""
    scenarios = report.model_dump()["scenarios"]
    for scenario in scenarios.values():
        for attack in scenario["attacks"].values():
            del attack["seconds"]
    return report.verdict, report.clean, scenarios
