"""The whole budget spent at random, with no search. The control for every other attack."""

import torch
from torch import Tensor

from segguard.attacks.base import Edit, Search, Task
from segguard.attacks.decision_based.patch import PatchSpace
from segguard.attacks.settings import NoiseSettings


def search(task: Task, settings: NoiseSettings) -> Search:
    """Sensor faults: change random pixels."""
    pixels = task.regions.project(task.uniform(task.regions.labels.numel()))
    task.best = Edit(pixels, _sample_colors(task, settings, len(pixels)))
    yield from ()


def sample_linf_noise(task: Task, settings: NoiseSettings) -> Search:
    """Move every pixel towards its color as far as epsilon allows."""
    colors = _sample_colors(task, settings, task.regions.labels.numel()).view_as(task.image)
    clean, max_change = task.image.int(), task.pixel_format.compute_max_change(max(task.budget.epsilon))
    task.best = colors.int().clamp(clean - max_change, clean + max_change).to(task.image.dtype)
    yield from ()


def sample_patch(task: Task, settings: NoiseSettings) -> Search:
    """Fill one square at a random allowed location."""
    pixels = PatchSpace(task).get_pixels(0)
    task.best = Edit(pixels, _sample_colors(task, settings, len(pixels)))
    yield from ()


def _sample_colors(task: Task, settings: NoiseSettings, count: int) -> Tensor:
    colors = task.corners(count)
    if settings.kind == "random":
        return colors
    return torch.full_like(colors, task.pixel_format.max_value if settings.kind == "hot" else 0)
