"""The image layers of an adversarial example: their cropping, drawing and encoding within a size limit."""

import colorsys
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import cv2
import numpy as np
from PIL import Image

from segguard.threats import Perturbation
from segguard.threats.universal import UniversalPattern
from segguard.utils.pixel_format import MAX_LEVEL, RGB8, PixelFormat

Box = tuple[int, int, int, int]  # top, left, height, width

MIN_OBJECT_MARGIN = 12  # pixels
DISTANT_ERROR_WEIGHT = 0.01  # of a misclassified pixel with no changed pixel in the same crop

MAX_ENCODED_SIDE = 2048
JPEG_QUALITY, WEBP_QUALITY = 80, 60
MAX_STRIP_SIDE = 256  # of one layer in a strip
STRIP_BYTES_PER_PIXEL, LOSSLESS_STRIP_BYTES_PER_PIXEL = 0.8, 3  # minimum estimates, for all layers together
DISPLAY_PERCENTILES = (0.5, 99.5)  # of the values of an image with more than 8 bits, shown as black and white
MIN_PNG_BYTES_PER_PIXEL = 3  # of a clean and an attacked photograph together
IGNORE_INDEX = 255  # the last entry of a PNG palette, which stays black
MARKER_COLOR = (255, 0, 255)
MARKER_RADII_PER_WIDTH = 160  # makes a marker visible in a thumbnail
MAX_MARKED_FRACTION = 0.25  # of the image area


# Cropping


@dataclass(frozen=True)
class ExampleArrays:
    """The H×W×C images and the H×W class indices of an example."""

    clean_image: np.ndarray
    attacked_image: np.ndarray
    clean_prediction: np.ndarray
    attacked_prediction: np.ndarray
    annotation: np.ndarray | None  # negative where ignored

    @property
    def size(self) -> tuple[int, int]:
        height, width = self.clean_prediction.shape
        return height, width

    @cached_property
    def changed_mask(self) -> np.ndarray:
        return Perturbation(self.clean_image, self.attacked_image).mask

    def crop_to_window(self, window: Box) -> ExampleArrays:
        top, left, height, width = window
        region = np.s_[top : top + height, left : left + width]
        images = self.clean_image[region], self.attacked_image[region]
        predictions = self.clean_prediction[region], self.attacked_prediction[region]
        return ExampleArrays(*images, *predictions, None if self.annotation is None else self.annotation[region])

    def find_error_window(self, class_index: int | None, height: int, width: int) -> Box:
        """Return the window with the most misclassified pixels (of `class_index`, if given) near a changed pixel."""
        height, width = min(height, self.size[0]), min(width, self.size[1])
        error_density: np.ndarray = self._compute_error_weights(class_index).astype(np.float32)
        for _ in range(2):  # two box filters make a triangular one, which centers the errors in the window
            error_density = cv2.blur(error_density, (width // 2 + 1, height // 2 + 1), borderType=cv2.BORDER_CONSTANT)
        kernel = np.ones((height // 2 + 1, width // 2 + 1), np.uint8)
        is_near_change = cv2.dilate(self.changed_mask.view(np.uint8), kernel)
        weights = np.where(is_near_change, np.float32(1), np.float32(DISTANT_ERROR_WEIGHT))
        row, column = divmod(int(np.argmax(error_density * weights)), self.size[1])
        return self._center_window(row, column, height, width)

    def find_object_window(self, object_box: Box) -> Box:
        """Return a square around `object_box`, clipped to the image size."""
        top, left, height, width = object_box
        side = max(height, width) + 2 * max(MIN_OBJECT_MARGIN, max(height, width) // 4)
        row, column = top + height // 2, left + width // 2
        return self._center_window(row, column, min(side, self.size[0]), min(side, self.size[1]))

    def _compute_error_weights(self, class_index: int | None) -> np.ndarray:
        """Weight the pixels that the attack misclassified or, if there are none, all misclassified pixels."""
        ground_truth = self.clean_prediction if self.annotation is None else self.annotation
        errors = (self.attacked_prediction != ground_truth) & (ground_truth >= 0)
        if class_index is not None:
            errors &= (ground_truth == class_index) | (self.attacked_prediction == class_index)
        induced_errors = errors & (self.clean_prediction == ground_truth)
        if induced_errors.any():
            errors = induced_errors
        if class_index is not None:
            return errors
        class_indices = ground_truth.clip(0)
        return errors / np.bincount(class_indices.ravel())[class_indices]  # mIoU weights all classes equally

    def _center_window(self, row: int, column: int, height: int, width: int) -> Box:
        """Return the window centered on (`row`, `column`), shifted to lie inside the image."""
        top = min(max(row - height // 2, 0), self.size[0] - height)
        left = min(max(column - width // 2, 0), self.size[1] - width)
        return top, left, height, width


# Encoding


@dataclass(frozen=True)
class EncodedLayer:
    name: str  # as viewer.js refers to it
    caption: str
    media_type: str
    content: bytes


@dataclass(frozen=True)
class LayerStack:
    layers: list[EncodedLayer]
    is_lossless: bool
    downsampling_factor: int

    @property
    def byte_count(self) -> int:
        return sum(len(layer.content) for layer in self.layers)


@dataclass(frozen=True)
class LayerStrip:
    """All layers side by side in one WebP image, which is compact enough for thousands of objects."""

    captions: dict[str, str]  # by layer name, from left to right
    content: bytes
    is_lossless: bool
    downsampling_factor: int


@dataclass(frozen=True)
class DisplayMapping:
    """Converts an image in any pixel format to 8-bit RGB. The default leaves an 8-bit RGB image unchanged."""

    channels: tuple[int, ...] = (0, 1, 2)
    value_range: tuple[int, int] = (0, MAX_LEVEL)  # shown from black to white
    description: str = ""

    @classmethod
    def from_image(cls, clean_image: np.ndarray, pixel_format: PixelFormat) -> DisplayMapping:
        """Show the first three channels, or else the first. Beyond 8 bits, stretch the range that the image uses."""
        mapping, notes = cls(), []
        if pixel_format.channel_count < len(mapping.channels):
            mapping = replace(mapping, channels=(0, 0, 0))
        if pixel_format.channel_count > len(set(mapping.channels)):
            notes.append(f"first {len(set(mapping.channels))} of {pixel_format.channel_count} channels")
        if pixel_format.max_value > MAX_LEVEL:
            values = clean_image[..., mapping.channels]
            minimum, maximum = np.percentile(values, DISPLAY_PERCENTILES).astype(int).tolist()
            mapping = replace(mapping, value_range=(minimum, max(maximum, minimum + 1)))
            notes.append(f"values {minimum} to {maximum}")
        return replace(mapping, description=f" ({', '.join(notes)})" if notes else "")

    def convert_image(self, image: np.ndarray) -> np.ndarray:
        if self == DisplayMapping():
            return image
        return np.interp(image[..., self.channels], self.value_range, (0, MAX_LEVEL)).round().astype(np.uint8)


@dataclass(frozen=True)
class LayerEncoder:
    class_colors: np.ndarray
    is_dense: bool  # nearly every pixel changes, so the difference is shown instead of markers
    display: DisplayMapping = field(default_factory=DisplayMapping)

    def encode_within_limit(self, arrays: ExampleArrays, max_bytes: int) -> LayerStack:
        """Encode losslessly if that fits `max_bytes`, else as JPEG at the highest resolution that fits."""
        if MIN_PNG_BYTES_PER_PIXEL * math.prod(arrays.size) <= max_bytes:
            stack = self.encode_layers(arrays)
            if stack.byte_count <= max_bytes:
                return stack
        factor = math.ceil(max(arrays.size) / MAX_ENCODED_SIDE)
        while (stack := self.encode_layers(arrays, False, factor)).byte_count > max_bytes and factor < max(arrays.size):
            factor *= 2
        return stack

    def encode_layers(self, arrays: ExampleArrays, lossless: bool = True, downsampling_factor: int = 1) -> LayerStack:
        layers = []
        for name, (caption, image) in self._draw_layers(arrays, downsampling_factor).items():
            image_format = "png" if lossless or image.mode == "P" else "jpeg"
            content = _encode_image(image, image_format, quality=JPEG_QUALITY, compress_level=3)
            layers.append(EncodedLayer(name, caption, f"image/{image_format}", content))
        return LayerStack(layers, lossless, downsampling_factor)

    def encode_strip(self, arrays: ExampleArrays, max_bytes: int) -> LayerStrip:
        """Encode all layers as one image of about `max_bytes` at most, losslessly if that fits."""
        pixel_count = math.prod(arrays.size)
        if max(arrays.size) <= MAX_STRIP_SIDE and LOSSLESS_STRIP_BYTES_PER_PIXEL * pixel_count <= max_bytes:
            strip = self._encode_strip(arrays, True, 1)
            if len(strip.content) <= max_bytes:
                return strip
        min_factors = max(arrays.size) / MAX_STRIP_SIDE, math.sqrt(STRIP_BYTES_PER_PIXEL * pixel_count / max_bytes)
        factor = math.ceil(max(min_factors))
        while len((strip := self._encode_strip(arrays, False, factor)).content) > max_bytes and factor < max(
            arrays.size
        ):
            factor += math.ceil(factor / 2)
        return strip

    def _encode_strip(self, arrays: ExampleArrays, lossless: bool, downsampling_factor: int) -> LayerStrip:
        layers = self._draw_layers(arrays, downsampling_factor)
        image = Image.fromarray(np.hstack([np.asarray(layer.convert("RGBA")) for _, layer in layers.values()]))
        content = _encode_image(image, "webp", lossless=lossless, quality=WEBP_QUALITY, method=1)
        captions = {name: caption for name, (caption, _) in layers.items()}
        return LayerStrip(captions, content, lossless, downsampling_factor)

    def _draw_layers(self, arrays: ExampleArrays, downsampling_factor: int) -> dict[str, tuple[str, Image.Image]]:
        """Return each layer's caption and image, by the name that viewer.js uses."""

        def draw_image(pixels: np.ndarray) -> Image.Image:
            return Image.fromarray(pixels).reduce(downsampling_factor)

        def draw_labels(labels: np.ndarray) -> Image.Image:
            return self._colorize_labels(labels[::downsampling_factor, ::downsampling_factor])

        display = self.display
        layers = {
            "clean": (f"Clean{display.description}", draw_image(display.convert_image(arrays.clean_image))),
            "attacked": (f"Attacked{display.description}", draw_image(display.convert_image(arrays.attacked_image))),
            "clean-labels": ("Clean prediction", draw_labels(arrays.clean_prediction)),
            "attacked-labels": ("Attacked prediction", draw_labels(arrays.attacked_prediction)),
        }
        if self.is_dense:
            layers["changes"] = "Change, amplified (black is none)", draw_image(_amplify_difference(arrays))
        else:
            layers["changes"] = (
                "Changed pixels, marked in pink",
                _draw_markers(arrays.changed_mask, downsampling_factor),
            )
        if arrays.annotation is not None:
            layers["annotation"] = "Annotation (black is ignored)", draw_labels(arrays.annotation)
        return layers

    def _colorize_labels(self, labels: np.ndarray) -> Image.Image:
        indices = labels % IGNORE_INDEX if len(self.class_colors) > IGNORE_INDEX else labels
        image = Image.fromarray(np.where(labels < 0, IGNORE_INDEX, indices).astype(np.uint8))
        image.putpalette(self.class_colors[:IGNORE_INDEX].tobytes().ljust(3 * (IGNORE_INDEX + 1), b"\0"))
        return image


def encode_pattern(pattern: UniversalPattern, pixel_format: PixelFormat, max_bytes: int) -> EncodedLayer:
    """Draw a universal perturbation on gray. If it exceeds `max_bytes`, crop it: downsampling would erase it."""
    if pattern.mask is None:
        caption, fractions = "Offsets, amplified", 0.5 + pattern.values / (2 * max(np.abs(pattern.values).max(), 1))
    else:
        caption, fractions = (
            "Changed pixels",
            np.where(pattern.mask[..., None], pattern.values / pixel_format.max_value, 0.5),
        )
    channels = [0, 1, 2] if pixel_format.channel_count >= RGB8.channel_count else [0, 0, 0]
    pixels, caption = (MAX_LEVEL * fractions[..., channels]).round().astype(np.uint8), f"{caption} (gray is no change)"
    height, width = pixels.shape[:2]
    while len(content := _encode_image(Image.fromarray(pixels[:height, :width]), "png")) > max_bytes:
        height, width = (height + 1) // 2, (width + 1) // 2
    crop = "" if height == len(pixels) else f", in the top left {width}×{height} pixels"
    return EncodedLayer("pattern", caption + crop, "image/png", content)


def create_class_colors(palette: Sequence[Sequence[int]] | None, num_classes: int) -> np.ndarray:
    """Return `palette`, or else hues a golden angle apart. The colors repeat after a PNG palette's 255 entries."""
    default_palette = [
        colorsys.hsv_to_rgb(index * 0.618 % 1, 0.55 + 0.2 * (index % 3), 240 - 50 * (index % 2))
        for index in range(num_classes)
    ]
    return np.resize(np.array(palette or default_palette).astype(np.uint8)[:IGNORE_INDEX], (num_classes, 3))


def _amplify_difference(arrays: ExampleArrays) -> np.ndarray:
    """Return the change of each channel of an RGB image, or else the largest change of any channel."""
    difference = np.maximum(arrays.clean_image, arrays.attacked_image) - np.minimum(
        arrays.clean_image, arrays.attacked_image
    )
    if difference.shape[2] != RGB8.channel_count:
        difference = difference.max(axis=2)
    return cv2.convertScaleAbs(difference, alpha=255 / max(int(difference.max()), 1))


def _draw_markers(changed_mask: np.ndarray, downsampling_factor: int) -> Image.Image:
    """Return a transparent image with a ring around each changed pixel, or the pixel itself if there are many."""
    kernel = np.ones((downsampling_factor, downsampling_factor), np.uint8)
    max_pooled = cv2.dilate(changed_mask.astype(np.uint8), kernel, anchor=(0, 0))
    markers = max_pooled[::downsampling_factor, ::downsampling_factor]
    max_radius = int(math.sqrt(MAX_MARKED_FRACTION * markers.size / max(int(np.count_nonzero(markers)), 1)) / 2)
    if (radius := min(max_radius, max(2, markers.shape[1] // MARKER_RADII_PER_WIDTH))) >= 2:
        markers = _dilate_mask(markers, radius) - _dilate_mask(markers, radius // 2)
    image = Image.fromarray(np.ascontiguousarray(markers))
    image.putpalette([0, 0, 0, *MARKER_COLOR])
    image.info["transparency"] = 0
    return image


def _dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    return cv2.dilate(mask, np.ones((2 * radius + 1, 2 * radius + 1), np.uint8))


def _encode_image(image: Image.Image, image_format: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()
