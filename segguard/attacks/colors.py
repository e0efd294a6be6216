"""The extreme colors of a pixel format, in which every channel is 0 or the maximum value."""

from functools import cache

import numpy as np

from segguard.utils.pixel_format import PixelFormat

MAX_COLOR_BITS = 13  # Sentinel-2's band count. With more channels, adjacent ones share a bit of a color's index.
# Each bit of a basic color is the parity of its 3-bit index under one mask. For RGB, that gives all eight colors.
_PARITY_MASKS = (0b001, 0b010, 0b100, 0b111)
BASIC_COLOR_COUNT = 8


def get_channel_bits(pixel_format: PixelFormat) -> np.ndarray:
    """Return for each channel the bit of a color's index that sets it to the maximum."""
    channel_count = pixel_format.channel_count
    return np.arange(channel_count) * min(channel_count, MAX_COLOR_BITS) // channel_count


@cache
def list_extreme_colors(pixel_format: PixelFormat) -> np.ndarray:
    """Return the n×C extreme colors by index: black is the first, and white the last."""
    bits = get_channel_bits(pixel_format)
    indices = np.arange(2 << bits[-1])
    return ((indices[:, None] >> bits & 1) * pixel_format.max_value).astype(pixel_format.dtype)


def list_basic_colors(pixel_format: PixelFormat) -> np.ndarray:
    """Return the indices of eight extreme colors, in which any three adjacent channels take every combination."""
    bits = np.unique(get_channel_bits(pixel_format))
    masked = np.arange(BASIC_COLOR_COUNT)[:, None] & np.resize(_PARITY_MASKS, len(bits))
    return (np.bitwise_count(masked) % 2) @ (1 << bits)
