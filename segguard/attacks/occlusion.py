"""Occlusion: an L0 budget spent on solid regions over the pixels that count most, of which only the colors change.

It resembles the rectangular occlusion attack (Wu, Tong and Vorobeychik, 2020, arXiv 1909.09552). On a model that is
trained behind an input filter, neither gradients nor local moves lead to such regions, so they are selected directly.
"""

import math

import torch.nn.functional as F
from torch import Tensor

from segguard.attacks.base import Task

MIN_INPUT_PIXELS = 50  # fewer occlude nothing
NARROW_RADIUS, WIDE_RADIUS = 3, 12  # of two blurs, in input pixels
WIDE_WEIGHT = 0.1  # enough to center a region on an object that the budget cannot cover


def can_occlude(task: Task) -> bool:
    """The result is the same for all images of one size."""
    pixel_limit, _ = task.budget.compute_pixel_limits([math.prod(task.view.size)])
    return pixel_limit >= MIN_INPUT_PIXELS * task.view.min_source_pixel_count


def compute_occlusion_priorities(weights: Tensor) -> Tensor:
    """Blur the B×1×h×w weights of the input pixels, so that the highest of the B×N results form solid regions."""
    return _blur(weights, NARROW_RADIUS).add_(_blur(weights, WIDE_RADIUS), alpha=WIDE_WEIGHT).flatten(1)


def _blur(images: Tensor, radius: int) -> Tensor:
    """Apply a box filter twice, which approximates a Gaussian one."""
    side, images = 2 * radius + 1, F.pad(images, [2 * radius] * 4)
    for kernel_size in [(side, 1), (1, side)] * 2:
        images = F.avg_pool2d(images, kernel_size, stride=1)
    return images
