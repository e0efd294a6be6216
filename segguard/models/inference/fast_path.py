"""The fast path: the approximate, batched predictions with which attacks search."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from segguard.models.base import Model, NetworkModel
from segguard.models.inference.gradients import BackwardMode, substitute_backward
from segguard.models.inference.optimization import CudaGraphRunner, create_optimized_copy
from segguard.models.inference.pipeline import Size, get_size
from segguard.models.inference.runtime import (
    compute_input_batch_size,
    is_out_of_memory,
    seed_global_generators,
    use_full_precision,
)
from segguard.models.inference.view import View
from segguard.utils.overrides import temporary_attribute


@dataclass(frozen=True)
class InferenceMode:
    """A combination of precision and optimizations for the fast path."""

    name: str
    dtype: torch.dtype = torch.float32
    optimized: bool = False  # channels-last, with BatchNorm folded
    replaces_layers: bool = False  # replacement layers for slow CPU kernels
    mixed: bool = False  # autocast, for networks that create fp32 tensors
    graphed: bool = False
    exact: bool = False


EXACT_MODE = InferenceMode("exact", exact=True)


def list_inference_modes(model: Model, device: torch.device, half_precision: bool = True) -> list[InferenceMode]:
    """Return the modes that `model` supports on `device`, fastest first."""
    if not isinstance(model, NetworkModel) or model.concurrency > 1:
        return [EXACT_MODE]
    fp32_modes = [InferenceMode("fp32"), EXACT_MODE]
    if not model.optimizable:
        return fp32_modes
    half_precision_modes = []
    if half_precision and device.type == "cuda":
        half_precision_modes = [
            InferenceMode("fp16, CUDA graph", torch.float16, optimized=True, graphed=True),
            InferenceMode("fp16", torch.float16, optimized=True),
            InferenceMode("bf16, CUDA graph", torch.bfloat16, optimized=True, graphed=True),
            InferenceMode("bf16", torch.bfloat16, optimized=True),
            InferenceMode("fp16, mixed", torch.float16, optimized=True, mixed=True),
        ]
        if not torch.cuda.is_bf16_supported(including_emulation=False):  # emulated, it is slower than fp32
            half_precision_modes = [mode for mode in half_precision_modes if mode.dtype != torch.bfloat16]
    elif half_precision and device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        half_precision_modes = [
            InferenceMode("bf16", torch.bfloat16, optimized=True, replaces_layers=True),
            InferenceMode("bf16, mixed", torch.bfloat16, optimized=True, mixed=True),
        ]
    return [
        *half_precision_modes,
        InferenceMode("fp32, folded", optimized=True, replaces_layers=device.type == "cpu"),
        *fp32_modes,
    ]


class FastPath:
    """Predicts batches of one size in one mode. Only the exact mode synchronizes with the device.

    `images` are B×H×W×C at the image size, and `inputs` are B×h×w×C floating-point levels at `view.input_size`.
    """

    def __init__(
        self, model: Model, mode: InferenceMode, example: Tensor, backward_mode: BackwardMode | None = None
    ) -> None:
        self.mode = mode
        self._backward_mode = backward_mode or model.backward_mode
        self._is_capturing = False
        self._model = model
        self._max_output_sum = torch.zeros((), device=example.device)  # not finite once any output was not
        self._max_windows = 1 if mode.exact else 1 << 30  # in one forward pass; halved on running out of memory
        self._layout = torch.channels_last if mode.optimized else torch.contiguous_format
        self._dtype = torch.float32 if mode.mixed else mode.dtype
        if isinstance(model, NetworkModel):
            self._pipeline = model.pipeline
            self._set_network(self._prepare_network(model, example))

    @torch.no_grad()
    def predict_labels(self, images: Tensor) -> Tensor:
        """Return B×H×W labels."""
        if self.mode.exact:
            return torch.stack(self._model.predict_all(list(images)))
        size = get_size(images[0])
        return self._pipeline.compute_labels(
            self._compute_outputs(images, size), self._pipeline.compute_input_size(size), size
        )

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return differentiable B×C×H×W logits."""
        size = get_size(images[0])
        scores = self._pipeline.merge_scores(
            self._compute_outputs(images, size), self._pipeline.compute_input_size(size), size
        )
        return self._pipeline.convert_to_logits(scores)

    @torch.no_grad()
    def predict_grid_labels(self, inputs: Tensor, view: View) -> Tensor:
        """Return labels on `view.grid`."""
        inputs = self._model.pixel_format.round_levels(inputs) if view.downsamples or self.mode.exact else inputs
        if not self.mode.exact:
            return self._pipeline.select_classes(self._compute_grid_scores(inputs, view))
        images = self._model.pixel_format.to_values(inputs)
        if view.downsamples and not isinstance(self._model, NetworkModel):
            return self.predict_labels(images)  # a served model's grid is its input
        if view.downsamples:
            return self._pipeline.select_classes(self._compute_grid_scores(images, view))
        return torch.stack([view.sample_on_grid(labels) for labels in self.predict_labels(images)])

    def compute_grid_logits(self, inputs: Tensor, view: View, smooth_relu: bool = False) -> Tensor:
        """Return differentiable fp32 logits on `view.grid`, with the classes second."""
        return self._pipeline.convert_to_logits(self._compute_grid_scores(inputs, view, smooth_relu).float())

    def pop_finite_flag(self) -> bool:
        """Return whether all outputs since the last call were finite. This synchronizes with the device."""
        is_finite = math.isfinite(self._max_output_sum)
        self._max_output_sum.zero_()
        return is_finite

    def capture_graph(self, function: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """Record, without running it, a function that queries this path."""
        graph = torch.cuda.CUDAGraph()
        with (
            temporary_attribute(self, "_is_capturing", True),
            torch.cuda.graph(graph, capture_error_mode="thread_local"),
        ):
            function()
        return graph

    def prepare_windows(self, images: Tensor, size: Size) -> Tensor:
        """Return the network's input, all sliding windows, for `images` or `inputs` with image size `size`."""
        windows = self._pipeline.prepare_windows(
            self._model.filter_images(images), self._pipeline.compute_input_size(size)
        )
        return windows.to(self._dtype).contiguous(memory_format=self._layout)

    def forward(self, windows: Tensor, smooth_relu: bool = False) -> Tensor:
        """Run the network on `windows`, in the largest chunks that fit in memory."""
        forward = (
            partial(self._forward_differentiably, smooth_relu=smooth_relu)
            if windows.requires_grad
            else self._graphed_network
        )
        max_chunk_size = compute_input_batch_size(windows[0, 0].numel(), len(self._model.classes), windows.device)
        if windows.requires_grad:  # every chunk's activations would be kept, so chunks save no memory
            max_chunk_size = len(windows)
        while True:
            chunk_size = min(self._max_windows, max_chunk_size, len(windows))
            try:
                outputs = [forward(chunk) for chunk in windows.split(chunk_size)]
                return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
            except Exception as error:
                if not is_out_of_memory(error) or chunk_size == 1:
                    raise
                self._max_windows = chunk_size // 2

    def _forward_differentiably(self, windows: Tensor, smooth_relu: bool) -> Tensor:
        with substitute_backward(windows, self._backward_mode, smooth_relu):
            return self._network(windows.clone())  # which the network may change in place

    def _prepare_network(self, model: NetworkModel, example: Tensor) -> nn.Module:
        if not self.mode.optimized:
            return model.network
        with seed_global_generators(example.device):
            window = self.prepare_windows(example[None], get_size(example))[:1].float()
            return create_optimized_copy(model.network, window, self._dtype, self.mode.replaces_layers)

    def _set_network(self, module: nn.Module) -> None:
        self._network: Callable[[Tensor], Tensor] = module
        if self.mode.mixed:
            self._network = torch.autocast(self._max_output_sum.device.type, self.mode.dtype)(module)
        self._graphed_network = CudaGraphRunner(self._network) if self.mode.graphed else self._network

    def _compute_grid_scores(self, inputs: Tensor, view: View, smooth_relu: bool = False) -> Tensor:
        outputs = self._compute_outputs(inputs, view.size, smooth_relu)
        return self._pipeline.compute_grid_scores(
            outputs, self._pipeline.compute_input_size(view.size), view.size, view.grid
        )

    def _compute_outputs(self, images: Tensor, size: Size, smooth_relu: bool = False) -> Tensor:
        windows = self.prepare_windows(images, size)
        # Seeding cannot be captured in a CUDA graph.
        seeding = nullcontext() if self._is_capturing else seed_global_generators(images.device)
        with seeding, use_full_precision(images.device):
            outputs = self.forward(windows, smooth_relu)
        sum_dtype = torch.float32 if outputs.dtype == torch.float16 else None  # only fp16's sum could overflow
        torch.maximum(self._max_output_sum, outputs.detach().sum(dtype=sum_dtype).abs(), out=self._max_output_sum)
        return outputs
