"""The channel count and bit depth of a data set's images, and the two scales on which pixels are expressed.

An integer image contains *values*, as they are stored: H×W×C, from 0 to `max_value`. A floating-point image contains
*levels*: 255ths of that range, at every bit depth. Budgets are validated on values. Searches, gradients, `epsilon`
and a model's mean and standard deviation are in levels. At 8 bits the two scales are equal.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:  # a policy is validated without importing torch
    import torch
    from torch import Tensor

MAX_LEVEL = 255
MIN_BIT_DEPTH, MAX_BIT_DEPTH = 8, 16
MAX_OPENCV_CHANNELS = 4  # that every OpenCV function supports


@dataclass(frozen=True)
class PixelFormat:
    channel_count: int = 3
    bit_depth: int = 8

    def __str__(self) -> str:
        return f"{self.channel_count}-channel {self.bit_depth}-bit"

    @property
    def max_value(self) -> int:
        return (1 << self.bit_depth) - 1

    @property
    def values_per_level(self) -> float:
        return self.max_value / MAX_LEVEL

    @property
    def storage_dtype(self) -> np.dtype:
        """The type of values in a file, and for libraries such as OpenCV."""
        return np.min_scalar_type(self.max_value)

    @property
    def dtype(self) -> np.dtype:
        """The type of values in memory. It is not uint16, for which torch lacks most operators."""
        return np.dtype(np.uint8 if self.bit_depth == MIN_BIT_DEPTH else np.int32)

    @property
    def tensor_dtype(self) -> torch.dtype:
        import torch

        return getattr(torch, self.dtype.name)

    def compute_max_change(self, epsilon: int) -> int:
        """Return the largest change of a value that does not exceed `epsilon` levels."""
        return epsilon * self.max_value // MAX_LEVEL

    def to_levels(self, image: Tensor) -> Tensor:
        """Convert values to float32 levels. A floating-point `image` contains levels already."""
        if image.is_floating_point() or self.max_value == MAX_LEVEL:
            return image.float()
        return image / self.values_per_level

    def to_values(self, levels: Tensor) -> Tensor:
        """Convert `levels` to the nearest values within the range."""
        return (levels.float() * self.values_per_level).round_().clamp_(0, self.max_value).to(self.tensor_dtype)

    def quantize_levels(self, levels: Tensor) -> Tensor:
        """Round `levels`, or changes in levels, to those of the nearest whole values."""
        if self.max_value == MAX_LEVEL:
            return levels.round()
        return (levels * self.values_per_level).round_() / self.values_per_level

    def to_changes(self, levels: Tensor, epsilon: int) -> Tensor:
        """Convert changes in `levels` to signed changes of values that do not exceed `epsilon`."""
        max_change = self.compute_max_change(epsilon)
        changes = (levels.float() * self.values_per_level).round_().clamp_(-max_change, max_change)
        return changes.short() if self.max_value == MAX_LEVEL else changes.int()

    def apply_changes(self, image: Tensor, changes: Tensor) -> Tensor:
        """Add the result of `to_changes` to an integer `image`, within the range."""
        return (image + changes).clamp_(0, self.max_value).to(image.dtype)

    def measure_contrast(self, levels: Tensor) -> float:
        """Return the fraction of the range that an image uses, rounded up to a power of two. At 8 bits it is 1.

        A thermal image may span a single level, so an amplitude that is meant to be small is scaled by this.
        """
        if self.max_value == MAX_LEVEL:
            return 1
        fraction = max(float(levels.max() - levels.min()) / MAX_LEVEL, 1 / self.values_per_level)
        return min(2.0 ** math.ceil(math.log2(fraction)), 1)

    def round_levels(self, levels: Tensor) -> Tensor:
        """Round `levels` to those of whole values, with halves going up as in a resize of integer pixels."""
        if self.max_value == MAX_LEVEL:
            return (levels + 0.5).floor_()
        return (levels * self.values_per_level + 0.5).floor_() / self.values_per_level


RGB8 = PixelFormat()


def apply_opencv(function: Callable[[np.ndarray], np.ndarray], image: np.ndarray) -> np.ndarray:
    """Apply a per-channel OpenCV `function`, such as a resize, to an H×W×C `image` in any pixel format."""
    supported = image.astype(np.uint16) if image.dtype == np.int32 else image
    starts = range(0, image.shape[2], MAX_OPENCV_CHANNELS)
    parts = [np.atleast_3d(function(supported[..., start : start + MAX_OPENCV_CHANNELS])) for start in starts]
    return (parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)).astype(image.dtype, copy=False)
