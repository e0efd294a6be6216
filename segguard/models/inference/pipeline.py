"""A network's preprocessing (resize, normalization, padding, sliding windows) and its inverse for the scores."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from segguard.models.inference.upsampling import AxisMapping, argmax_classes, sample_scores, upsample_labels
from segguard.utils.pixel_format import MAX_BIT_DEPTH, RGB8, PixelFormat, apply_opencv

Size = tuple[int, int]  # height, width
MAX_DENSE_SCORES = 1 << 22  # up to this count, all scores are computed, exactly as the model's library does
MAX_GPU_SCORES = 1 << 26  # the maximum number of full-size scores in GPU memory


@dataclass(frozen=True)
class Pipeline:
    """The transforms from an image to the network's input, and from its scores back to the image's size."""

    mean: tuple[float, ...] = (0.0, 0.0, 0.0)  # in levels, in the network's channel order
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    normalizes_values: bool = False  # the source's mean and std apply to stored values, whatever the bit depth
    bgr: bool = False  # the first three channels are reversed
    channel_count: int | None = None  # that the network takes; None if unknown
    max_bit_depth: int = MAX_BIT_DEPTH
    pixel_format: PixelFormat = RGB8  # of the images; see `adapt_to_format`
    resize: Callable[[Size], Size] | None = None  # from the image size to the input size
    resample: Callable[[np.ndarray, Size], np.ndarray] | None = None  # replaces cv2's bilinear resize
    antialias: bool = False  # whether `resample` antialiases; the fast path approximates it
    pad_to: Size = (0, 0)
    pad_divisor: int = 1
    pad_value: float = 0.0  # after normalization
    pad_centred: bool = False
    crop: Size | None = None  # sliding inference
    stride: Size | None = None  # None spaces the fewest windows evenly
    via_input: bool = False  # scores are first resized to the input size, as padding and sliding require
    align_corners: bool = False  # from the network's output to its input
    restore_align_corners: bool = False  # from the input size to the image size
    probabilities: bool = False  # the network ends in a softmax or a sigmoid
    threshold: float = 0.5  # on the probability of a single output channel
    _statistics_cache: dict[tuple[torch.device, int], Tensor] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def adapt_to_format(self, pixel_format: PixelFormat) -> Pipeline:
        """Return the pipeline for images of `pixel_format`, with a mean and a std in levels for each channel."""
        scale = self.pixel_format.values_per_level / pixel_format.values_per_level if self.normalizes_values else 1
        mean, std = (
            tuple(scale * value for value in broadcast_channels(values, pixel_format.channel_count))
            for values in (self.mean, self.std)
        )
        return replace(self, mean=mean, std=std, pixel_format=pixel_format)

    def reorder_channels(self, images: Tensor, dim: int) -> Tensor:
        """Convert between the stored channel order and the network's, in either direction."""
        extra_count = images.shape[dim] - RGB8.channel_count
        if not self.bgr or extra_count < 0:
            return images
        colors, extras = images.split([RGB8.channel_count, extra_count], dim)
        return torch.cat([colors.flip(dim), extras], dim) if extra_count else images.flip(dim)

    def compute_input_size(self, size: Size) -> Size:
        return self.resize(size) if self.resize else size

    def resize_image(self, image: Tensor) -> Tensor:
        """Resize one H×W×C image with the model library's own implementation."""
        size = self.compute_input_size(get_size(image))
        if size == get_size(image):
            return image
        pixels = image.cpu().numpy()
        if self.resample:
            pixels = np.atleast_3d(self.resample(pixels.astype(self.pixel_format.storage_dtype, copy=False), size))
        else:
            pixels = apply_opencv(lambda channels: cv2.resize(channels, size[::-1]), pixels)
        if pixels.dtype.kind == "f":
            return torch.tensor(pixels / self.pixel_format.values_per_level, device=image.device)
        return torch.tensor(pixels.astype(self.pixel_format.dtype, copy=False), device=image.device)

    def normalize_images(self, images: Tensor, size: Size) -> Tensor:
        """Convert B×H×W×C images to the network's input. Images not of `size` are resized on the device."""
        inputs = self.pixel_format.to_levels(images.permute(0, 3, 1, 2))
        if get_size(images[0]) != size:
            inputs = F.interpolate(inputs, size, mode="bilinear", antialias=self.antialias)
            inputs = inputs if images.is_floating_point() else self.pixel_format.round_levels(inputs)
        if (key := (images.device, size[1])) not in self._statistics_cache:
            # Tiled to whole rows, since broadcasting over a few interleaved channels is slow on a CPU.
            statistics = torch.tensor([self.mean, self.std], dtype=torch.float32, device=images.device)
            self._statistics_cache[key] = statistics[:, None, None].repeat(1, 1, size[1], 1).permute(0, 3, 1, 2)
        mean, std = self._statistics_cache[key]
        inputs = (self.reorder_channels(inputs, 1) - mean).div_(std)
        padding = self._compute_padding(size)
        return F.pad(inputs, padding, value=self.pad_value) if any(padding) else inputs

    def _compute_padding(self, size: Size) -> tuple[int, int, int, int]:
        rows, columns = (
            max(min_length - length, -length % self.pad_divisor)
            for length, min_length in zip(size, self.pad_to, strict=True)
        )
        top, left = (rows // 2, columns // 2) if self.pad_centred else (0, 0)
        return left, columns - left, top, rows - top

    def _compute_padded_size(self, size: Size) -> Size:
        left, right, top, bottom = self._compute_padding(size)
        return size[0] + top + bottom, size[1] + left + right

    def compute_windows(self, size: Size) -> list[tuple[slice, slice]]:
        """Return the sliding windows over the padded input. The last one ends at the edge."""
        padded = self._compute_padded_size(size)
        strides = self.stride or (None, None)
        rows, columns = (
            [slice(start, min(start + crop, length)) for start in _iterate_window_starts(length, crop, stride)]
            for length, crop, stride in zip(padded, self.crop or padded, strides, strict=True)
        )
        return [(row, column) for row in rows for column in columns]

    def compute_window_size(self, size: Size) -> Size:
        rows, columns = self.compute_windows(size)[0]
        return rows.stop, columns.stop

    def prepare_windows(self, images: Tensor, size: Size) -> Tensor:
        """Normalize B×H×W×C images at `size`, and concatenate their windows along the batch, window-major."""
        inputs = self.normalize_images(images, size)
        windows = [inputs[..., rows, columns] for rows, columns in self.compute_windows(size)]
        return windows[0] if len(windows) == 1 else torch.cat(windows)

    def merge_scores(self, outputs: Tensor, size: Size, image_size: Size) -> Tensor:
        """Merge the outputs for `prepare_windows` into B×K×H×W scores at `image_size`."""
        if not self.via_input:
            return _resize_scores(outputs.float(), image_size, self.restore_align_corners)
        windows = self.compute_windows(size)
        window = self.compute_window_size(size)
        if len(windows) == 1:
            merged = _resize_scores(outputs.float(), window, self.align_corners)
        else:
            window_outputs = outputs.chunk(len(windows))
            merged = outputs.new_zeros(
                (*window_outputs[0].shape[:2], *self._compute_padded_size(size)), dtype=torch.float32
            )
            counts = merged.new_zeros(merged.shape[2:])
            for window_output, (rows, columns) in zip(window_outputs, windows, strict=True):
                merged[..., rows, columns] += _resize_scores(window_output.float(), window, self.align_corners)
                counts[rows, columns] += 1
            merged = merged / counts
        left, _, top, _ = self._compute_padding(size)
        unpadded = merged[..., top : top + size[0], left : left + size[1]]
        return _resize_scores(unpadded, image_size, self.restore_align_corners)

    def compute_grid_scores(self, outputs: Tensor, size: Size, image_size: Size, grid: Size) -> Tensor:
        """Approximate `merge_scores` at the cell centers of `grid`, without upsampling to `image_size`."""
        rows, columns = (self._build_axis_mapping(axis, outputs, size, image_size) for axis in (0, 1))
        if rows.is_direct_resize(grid[0]) and columns.is_direct_resize(grid[1]):
            return outputs if outputs.shape[2:] == grid else _resize_scores(outputs.float(), grid, align_corners=False)
        return sample_scores(outputs, rows, columns, grid)

    def _build_axis_mapping(self, axis: int, outputs: Tensor, size: Size, image_size: Size) -> AxisMapping:
        """Return the mapping from output to image positions along the rows (axis 0) or the columns (axis 1)."""
        output = outputs.shape[2 + axis]
        if not self.via_input:
            return AxisMapping(output, output, (0,), range(output), image_size[axis], False, self.restore_align_corners)
        left, _, top, _ = self._compute_padding(size)
        padding = (top, left)[axis]
        return AxisMapping(
            output=output,
            window=self.compute_window_size(size)[axis],
            starts=tuple(sorted({window[axis].start for window in self.compute_windows(size)})),
            unpadded=range(padding, padding + size[axis]),
            target=image_size[axis],
            align_corners=self.align_corners,
            restore_align_corners=self.restore_align_corners,
        )

    def convert_to_logits(self, scores: Tensor) -> Tensor:
        """Return one logit for each class. Scores that require grad are logits already, even with `probabilities`."""
        if self.probabilities and not scores.requires_grad:
            scores = invert_probabilities(scores)
        if scores.shape[1] > 1:
            return scores
        threshold_logit = torch.full_like(scores, math.log(self.threshold / (1 - self.threshold)))
        return torch.cat([threshold_logit, scores], dim=1)

    def select_classes(self, scores: Tensor) -> Tensor:
        if scores.shape[1] > 1:
            return argmax_classes(scores)
        return ((scores if self.probabilities else scores.float().sigmoid())[:, 0] > self.threshold).long()

    def compute_labels(self, outputs: Tensor, size: Size, image_size: Size) -> Tensor:
        """Return the argmax of `merge_scores`, without materializing all scores of a large image."""
        num_classes = outputs.shape[1]
        pixel_count = max(math.prod(size), math.prod(image_size))
        if num_classes == 1 or outputs.shape[2:] == size == image_size or num_classes * pixel_count <= MAX_DENSE_SCORES:
            return self.select_classes(self.merge_scores(outputs, size, image_size))
        if outputs.device.type == "cpu":
            return upsample_labels(
                outputs, *(self._build_axis_mapping(axis, outputs, size, image_size) for axis in (0, 1))
            )
        return self._compute_labels_in_chunks(outputs, size, image_size)

    def _compute_labels_in_chunks(self, outputs: Tensor, size: Size, image_size: Size) -> Tensor:
        """Take the argmax over chunks of classes. On a GPU this beats `upsample_labels`, which synchronizes."""
        image_count = len(outputs) // len(self.compute_windows(size))
        pixel_count = image_count * max(math.prod(size), math.prod(image_size))
        chunk_size = max(1, MAX_GPU_SCORES // pixel_count)
        max_scores, labels = self.merge_scores(outputs[:, :chunk_size], size, image_size).max(1)
        for start in range(chunk_size, outputs.shape[1], chunk_size):
            chunk_scores, chunk_labels = self.merge_scores(
                outputs[:, start : start + chunk_size], size, image_size
            ).max(1)
            labels = torch.where(chunk_scores > max_scores, chunk_labels + start, labels)
            max_scores = torch.maximum(max_scores, chunk_scores)
        return labels


def invert_probabilities(probabilities: Tensor) -> Tensor:
    """Return finite logits for a softmax over several channels, or for a sigmoid on one."""
    return probabilities.clamp_min(1e-30).log() if probabilities.shape[1] > 1 else probabilities.logit(1e-7)


def get_size(image: Tensor) -> Size:
    return image.shape[0], image.shape[1]


def broadcast_channels(values: tuple[float, ...], channel_count: int) -> tuple[float, ...]:
    """Return one value for each channel. Equal `values` apply to any `channel_count`."""
    return values[:1] * channel_count if len(set(values)) == 1 else values


def _iterate_window_starts(length: int, crop: int, stride: int | None) -> Iterator[int]:
    last = max(length - crop, 0)
    if stride:
        yield from range(0, last, stride)
    elif gap_count := math.ceil(length / crop) - 1:
        overlap = ((gap_count + 1) * crop - length) / gap_count
        yield from (int(index * (crop - overlap)) for index in range(gap_count))  # rounded as by EoMT's processor
    yield last


def _resize_scores(scores: Tensor, size: Size, align_corners: bool) -> Tensor:
    if scores.shape[2:] == size:
        return scores
    return F.interpolate(scores, size, mode="bilinear", align_corners=align_corners)
