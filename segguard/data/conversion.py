"""Selection of a data set's pixel format, and conversion of each stored image to it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from segguard.errors import InputError
from segguard.utils.pixel_format import MIN_BIT_DEPTH, RGB8, PixelFormat

_ALPHA_CHANNEL_COUNTS = (2, 4)  # gray or RGB, followed by a channel that a model may not take
_MIN_UPPER_BYTE_RANGE = 64  # of a 16-bit image that is reduced to 8 bits; 14-bit data never reaches it


class StoredImage(NamedTuple):
    """An image before any conversion."""

    pixels: np.ndarray  # H×W×C
    bit_depth: int
    source: str  # for error messages
    rounds_to_byte: bool = False  # OpenCV rounds a 16-bit RGB TIFF to 8 bits, and truncates any other file

    @classmethod
    def from_array(cls, pixels: np.ndarray, source: str, bit_depth: int | None = None) -> StoredImage:
        """Validate H×W or H×W×C `pixels`. `bit_depth` defaults to the width of their type."""
        if pixels.dtype not in (np.uint8, np.uint16):
            raise InputError(
                f"{source}: the image contains {pixels.dtype} values, but attacks need unsigned integers of 8 or 16 "
                "bits. Convert the images, or return converted ones from data.factory."
            )
        return cls(np.atleast_3d(pixels), bit_depth or 8 * pixels.itemsize, source)


@dataclass(frozen=True)
class ImageConverter:
    pixel_format: PixelFormat
    stored_bit_depth: int | None  # of every image; None if 16-bit images are reduced to their upper byte

    def convert_image(self, image: StoredImage) -> np.ndarray:
        """Return `image` as a contiguous array in `pixel_format`."""
        pixels = self._convert_bit_depth(image._replace(pixels=self._convert_channels(image)))
        return np.ascontiguousarray(pixels, self.pixel_format.dtype)

    def _convert_channels(self, image: StoredImage) -> np.ndarray:
        pixels, expected_count = image.pixels, self.pixel_format.channel_count
        if pixels.shape[2] in _ALPHA_CHANNEL_COUNTS and pixels.shape[2] != expected_count:
            pixels = pixels[..., :-1]
        if pixels.shape[2] == expected_count:
            return pixels
        if (pixels.shape[2], expected_count) == (1, 3):
            return pixels.repeat(3, axis=2)
        if (pixels.shape[2], expected_count) == (3, 1) and (pixels == pixels[..., :1]).all():
            return pixels[..., :1]
        raise InputError(
            f"{image.source}: the image's channel count is {image.pixels.shape[2]}, but the model takes "
            f"{expected_count}. Save the images with the model's channels, or select those in data.factory."
        )

    def _convert_bit_depth(self, image: StoredImage) -> np.ndarray:
        if self.stored_bit_depth is None:
            return image.pixels if image.bit_depth == MIN_BIT_DEPTH else _extract_upper_byte(image)
        if image.bit_depth != self.stored_bit_depth:
            raise InputError(
                f"{image.source}: the image has {image.bit_depth} bits per value, but the first image has "
                f"{self.stored_bit_depth}. Save all images at one bit depth."
            )
        if self.pixel_format.bit_depth < image.bit_depth and image.pixels.max() > self.pixel_format.max_value:
            raise InputError(
                f"{image.source}: the image contains {image.pixels.max()}, but data.bit_depth is "
                f"{self.pixel_format.bit_depth}, which allows at most {self.pixel_format.max_value}. Correct "
                f"data.bit_depth, or remove it if the values are scaled to {image.bit_depth} bits."
            )
        return image.pixels


def _extract_upper_byte(image: StoredImage) -> np.ndarray:
    """Reduce the depth as OpenCV does for an 8-bit model, unless the lower bits contain the signal."""
    upper_bytes = np.rint(image.pixels / 257) if image.rounds_to_byte else image.pixels >> 8
    if np.ptp(upper_bytes) < _MIN_UPPER_BYTE_RANGE:
        raise InputError(
            f"{image.source}: the model takes 8-bit images, and this one contains only {image.pixels.min()} to "
            f"{image.pixels.max()}, so its upper 8 bits are nearly constant. Convert the images to 8-bit, scaled as "
            "they are for the deployed model."
        )
    return upper_bytes


def create_image_converter(
    first_image: StoredImage, bit_depth: int | None, channel_count: int | None, max_bit_depth: int
) -> ImageConverter:
    """Select the pixel format from data.bit_depth, and the model's `channel_count` and `max_bit_depth`.

    A model whose `channel_count` is unknown gets 8-bit gray, RGB and RGBA images as RGB, and others as stored.
    """
    if bit_depth and bit_depth > first_image.bit_depth:
        raise InputError(
            f"{first_image.source}: the image has {first_image.bit_depth} bits per value, but data.bit_depth is "
            f"{bit_depth}. Correct data.bit_depth, or remove it."
        )
    if bit_depth and bit_depth > max_bit_depth:
        raise InputError(
            f"data.bit_depth is {bit_depth}, but the model takes {max_bit_depth}-bit images. Convert the images as "
            "they are for the deployed model, and remove data.bit_depth."
        )
    uses_upper_byte = bit_depth is None and max_bit_depth == MIN_BIT_DEPTH
    bit_depth = bit_depth or min(first_image.bit_depth, max_bit_depth)
    stored_count = first_image.pixels.shape[2]
    is_photograph = bit_depth == MIN_BIT_DEPTH and stored_count <= max(_ALPHA_CHANNEL_COUNTS)
    channel_count = channel_count or (RGB8.channel_count if is_photograph else stored_count)
    return ImageConverter(PixelFormat(channel_count, bit_depth), None if uses_upper_byte else first_image.bit_depth)
