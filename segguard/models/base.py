"""The `Model` interface through which every model is attacked and scored, and its implementation for networks."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from segguard.errors import InputError, RunError
from segguard.models.inference.gradients import BackwardMode
from segguard.models.inference.input_filter import apply_input_filter
from segguard.models.inference.pipeline import Pipeline, Size, get_size
from segguard.models.inference.runtime import (
    compute_image_batch_size,
    compute_input_batch_size,
    has_wide_depthwise_convolution,
    seed_global_generators,
    use_full_precision,
)
from segguard.models.inference.view import View
from segguard.utils import limits
from segguard.utils.pixel_format import MAX_BIT_DEPTH, RGB8, PixelFormat

# A grid finer than the network's output resolves boundary shifts, which strengthens decision-based attacks.
MIN_GRID_STRIDE = 2  # in input pixels; a smaller stride gives no stronger attack
MAX_GRID_CELLS = 1 << 17
MAX_SCORES_PER_PIXEL = 10  # per input pixel; keeps upsampling cheap relative to the forward pass


@dataclass(kw_only=True)
class Model(ABC):
    """Maps an image to a class index for each pixel. A `NetworkModel` also provides logits and the fast path."""

    classes: tuple[str, ...]
    source: str  # the path, URI or name given as --model
    sha256: str  # of the weights
    config_sha256: str  # of the settings and source code that affect a prediction
    palette: tuple[tuple[int, int, int], ...] | None = None
    config: dict[str, Any] = field(default_factory=dict)  # an mmseg model's resolved config
    reduces_zero_label: bool = False  # the training masks were shifted down by one
    merged_into: dict[int, int] = field(default_factory=dict)  # from a merged class index to its target index
    differentiable: bool = False  # whether white-box attacks can compute gradients
    backward_mode: BackwardMode = "exact"  # set by gradient validation
    trainable: bool = False  # the weights can be fine-tuned and saved in the source format
    concurrency: int = 1  # the number of concurrent requests in `predict_all`
    channel_count: int | None = None  # of the images that the model takes; None if unknown
    max_bit_depth: int = MAX_BIT_DEPTH
    pixel_format: PixelFormat = RGB8  # of the images that it receives; see `set_pixel_format`
    filter_threshold: float | None = None  # of `model.input_filter`, in levels; see `set_input_filter`
    preprocessing_from: str | None = None  # the source of the model whose preprocessing an exported graph took
    _views: dict[tuple[Size, torch.device], View] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if not 2 <= len(self.classes) <= limits.MAX_CLASSES:
            raise InputError(
                f"{self.source}: {len(self.classes)} class names. A model has 2 to {limits.MAX_CLASSES:,}; "
                "list them under model.classes."
            )
        if duplicates := [name for name, count in Counter(self.classes).items() if count > 1]:
            self.classes = tuple(
                f"{name} ({index})" if name in duplicates else name for index, name in enumerate(self.classes)
            )

    @abstractmethod
    def to(self, device: torch.device) -> None:
        """Prepare the model for images on `device`."""

    @abstractmethod
    def predict(self, image: Tensor) -> Tensor:
        """Return the H×W prediction for one H×W×C image on the exact path, which all reported metrics use."""

    def predict_all(self, images: Sequence[Tensor]) -> list[Tensor]:
        """Return `predict` of each image. A remote model sends the requests concurrently."""
        return [self.predict(image) for image in images]

    def set_pixel_format(self, pixel_format: PixelFormat) -> None:
        """Prepare for a data set's images, which must satisfy `channel_count` and `max_bit_depth`."""
        self.pixel_format = pixel_format
        self._views.clear()

    def set_input_filter(self, threshold: float | None) -> None:
        """Apply defective-pixel correction to each image first, or no filter for None. No hash is updated."""
        self.filter_threshold = threshold
        self._views.clear()

    def filter_image(self, image: Tensor) -> Tensor:
        """Apply the input filter, if any, to one H×W×C image."""
        return image if self.filter_threshold is None else self.filter_images(image[None])[0]

    def filter_images(self, images: Tensor) -> Tensor:
        """Apply the input filter, if any, to B×H×W×C values or levels at the image size."""
        return apply_input_filter(images, self.filter_threshold, self.pixel_format)

    def get_view(self, size: Size, device: torch.device) -> View:
        """Return the cached `View` for images of `size`. The model must be on `device`."""
        if (size, device) not in self._views:
            self._views[size, device] = self._create_view(size, device)
        return self._views[size, device]

    def compute_batch_size(self, size: Size, device: torch.device, gradients: bool) -> int:
        """Return the number of images of `size` to attack in one batch."""
        input_batch_size = compute_input_batch_size(
            self._count_input_pixels(size), len(self.classes), device, gradients
        )
        return max(self.concurrency, min(input_batch_size, compute_image_batch_size(math.prod(size), device)))

    def supports_bfloat16(self, size: Size, device: torch.device) -> bool:
        """Return whether the fast path may use bf16 for images of `size` on `device`."""
        return False

    def _create_view(self, size: Size, device: torch.device) -> View:
        return View(size, device, pixel_format=self.pixel_format)

    def _count_input_pixels(self, size: Size) -> int:
        return math.prod(size)


@dataclass(kw_only=True)
class NetworkModel(Model):
    """A network and its pipeline. `network` maps a normalized B×C×h×w batch to B×K×h'×w' scores, for any B."""

    network: nn.Module
    pipeline: Pipeline
    differentiable: bool = True
    optimizable: bool = True  # an eager module, which the fast path may copy, fold and cast
    _output_sizes: dict[Size, Size] = field(default_factory=dict, init=False, repr=False)  # by input size
    _has_wide_depthwise: bool | None = field(default=None, init=False, repr=False)  # None before the first CPU pass

    def to(self, device: torch.device) -> None:
        self.network.to(device)

    def set_pixel_format(self, pixel_format: PixelFormat) -> None:
        super().set_pixel_format(pixel_format)
        self.pipeline = self.pipeline.adapt_to_format(pixel_format)

    @torch.no_grad()
    def predict(self, image: Tensor) -> Tensor:
        """Predict in fp32, with batch size 1 and the model's own preprocessing."""
        resized = self.pipeline.resize_image(self.filter_image(image))
        size = get_size(resized)
        outputs = self._run_network(self.pipeline.prepare_windows(resized[None], size))
        self._validate_outputs(outputs)
        with use_full_precision(image.device):
            return self.pipeline.compute_labels(outputs, size, get_size(image))[0]

    def supports_bfloat16(self, size: Size, device: torch.device) -> bool:
        self.get_view(size, device)  # runs the network, unless it has already run
        return device.type != "cpu" or not self._has_wide_depthwise

    def _count_input_pixels(self, size: Size) -> int:
        resized = self.pipeline.compute_input_size(size)
        return len(self.pipeline.compute_windows(resized)) * math.prod(self.pipeline.compute_window_size(resized))

    def _create_view(self, size: Size, device: torch.device) -> View:
        resized_size = self.pipeline.compute_input_size(size)
        input_size = _clamp_size(resized_size, size)
        window_size = self.pipeline.compute_window_size(resized_size)
        if window_size not in self._output_sizes:
            self._run_network(torch.zeros((1, self.pixel_format.channel_count, *window_size), device=device))
        output_size = self._output_sizes[window_size]
        stride = _compute_grid_stride(input_size, len(self.classes))
        rows, columns = (
            math.ceil(max(resized_size[axis] * output_size[axis] / window_size[axis], input_size[axis] / stride))
            for axis in (0, 1)
        )
        grid = _clamp_size((rows, columns), input_size)
        if self.filter_threshold is not None:  # the filter precedes the resize, so attacks work at the image size
            input_size = size
        return View(size, device, input_size, grid, self.pipeline.antialias, self.pixel_format, self.filter_threshold)

    @torch.no_grad()
    def _run_network(self, windows: Tensor) -> Tensor:
        with seed_global_generators(windows.device), use_full_precision(windows.device):
            if self._has_wide_depthwise is None and windows.is_cpu and torch.cpu._is_avx512_bf16_supported():
                self._has_wide_depthwise = has_wide_depthwise_convolution(
                    self.network, windows[:1].contiguous().clone()
                )
            window_outputs = [self.network(window[None].contiguous()) for window in windows]
        outputs = window_outputs[0] if len(window_outputs) == 1 else torch.cat(window_outputs)
        self._output_sizes[get_size(windows[0, 0])] = get_size(outputs[0, 0])
        return outputs

    def _validate_outputs(self, outputs: Tensor) -> None:
        if max(outputs.shape[1], 2) != len(self.classes):
            raise InputError(
                f"{self.source}: the model returns {outputs.shape[1]} channels but has {len(self.classes)} "
                "class names. List one name for each class under model.classes."
            )
        if not torch.stack(outputs.aminmax()).isfinite().all():
            raise RunError(f"{self.source}: the model returned non-finite outputs (NaN or infinity).")


def _compute_grid_stride(size: Size, num_classes: int) -> int:
    pixels_per_cell = max(MIN_GRID_STRIDE**2, math.prod(size) / MAX_GRID_CELLS, num_classes / MAX_SCORES_PER_PIXEL)
    return math.ceil(math.sqrt(pixels_per_cell))


def _clamp_size(size: Size, max_size: Size) -> Size:
    return min(size[0], max_size[0]), min(size[1], max_size[1])
