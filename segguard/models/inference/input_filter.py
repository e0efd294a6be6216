"""Defective-pixel correction: the input filter of `model.input_filter`, and a module for a team's own pipeline."""

from functools import reduce
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segguard.config.model import DEFAULT_FILTER_THRESHOLD
from segguard.utils.pixel_format import MAX_LEVEL, PixelFormat

# In levels: above float32's rounding error, and below one value at 16 bits. A difference equal to the threshold passes.
THRESHOLD_TOLERANCE = 1e-3


class DefectivePixelCorrection(nn.Module):
    """Replaces each pixel that differs from its 3×3 median by more than `threshold`, in any channel, by that median.

    It maps B×C×H×W floats from 0 to `max_value` to the same, and belongs before any resize or normalization.

    Args:
        threshold: In levels, which are 255ths of `max_value`. With 0, this is a median filter.
        max_value: The value of white, such as 1, 255 or 4095.
    """

    def __init__(self, threshold: float = DEFAULT_FILTER_THRESHOLD, max_value: float = MAX_LEVEL) -> None:
        super().__init__()
        if not (0 <= threshold <= MAX_LEVEL and max_value > 0):
            raise ValueError(f"Expected 0 <= threshold <= {MAX_LEVEL} and max_value > 0, not {threshold}, {max_value}.")
        self.threshold, self.max_value = threshold, max_value

    def forward(self, images: Tensor) -> Tensor:
        return self.replace_defects(images, compute_medians(images))

    def replace_defects(self, images: Tensor, medians: Tensor) -> Tensor:
        max_difference = (self.threshold + THRESHOLD_TOLERANCE) * self.max_value / MAX_LEVEL
        is_defective = (images - medians).abs().amax(1, keepdim=True) > max_difference
        return torch.where(is_defective, medians, images)

    def extra_repr(self) -> str:
        return f"threshold={self.threshold:g}, max_value={self.max_value:g}"


def apply_input_filter(images: Tensor, threshold: float | None, pixel_format: PixelFormat) -> Tensor:
    """Filter B×H×W×C values or levels. A `threshold` of None means that there is no filter."""
    if threshold is None:
        return images
    levels = pixel_format.to_levels(images).permute(0, 3, 1, 2).contiguous()
    medians = _MedianFunction.apply(_pad_borders(levels))
    filtered = DefectivePixelCorrection(threshold).replace_defects(levels, medians).permute(0, 2, 3, 1)
    return filtered if images.is_floating_point() else pixel_format.to_values(filtered).contiguous()


class _MedianFunction(torch.autograd.Function):
    """Divides a median's gradient among the neighbors that equal it. Autograd through the sorting network is slow."""

    @staticmethod
    def forward(context: Any, padded: Tensor) -> Tensor:
        medians = _select_medians(padded)
        context.save_for_backward(padded, medians)
        return medians

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        padded, medians = context.saved_tensors
        is_median = [torch.eq(values, medians, out=torch.empty_like(medians)) for values in _list_neighbors(padded)]
        shares, padded_gradient = gradient / reduce(torch.add, is_median), torch.zeros_like(padded)
        for target, mask in zip(_list_neighbors(padded_gradient), is_median, strict=True):
            target.addcmul_(mask, shares)
        return padded_gradient


def _list_neighbors(padded: Tensor) -> list[Tensor]:
    """Return a view for each of a 3×3 window's positions."""
    height, width = padded.shape[2] - 2, padded.shape[3] - 2
    return [padded[..., top : top + height, left : left + width] for top, left in product(range(3), repeat=2)]


def compute_medians(images: Tensor) -> Tensor:
    """Return the 3×3 medians of B×C×H×W `images`."""
    return _select_medians(_pad_borders(images))


def _pad_borders(images: Tensor) -> Tensor:
    return F.pad(images, (1, 1, 1, 1), mode="replicate")


def _select_medians(padded: Tensor) -> Tensor:
    """Return each window's median by a sorting network, since ONNX has no median operator."""
    top, center, bottom = padded[:, :, :-2], padded[:, :, 1:-1], padded[:, :, 2:]
    lower, upper = torch.minimum(top, center), torch.maximum(top, center)
    column_medians = torch.maximum(lower, torch.minimum(upper, bottom))
    return _compute_median_of_three(
        reduce(torch.maximum, _shift_columns(torch.minimum(lower, bottom))),
        _compute_median_of_three(*_shift_columns(column_medians)),
        reduce(torch.minimum, _shift_columns(torch.maximum(upper, bottom))),
    )


def _shift_columns(padded: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return padded[..., :-2], padded[..., 1:-1], padded[..., 2:]


def _compute_median_of_three(first: Tensor, second: Tensor, third: Tensor) -> Tensor:
    return torch.maximum(torch.minimum(first, second), torch.minimum(torch.maximum(first, second), third))
