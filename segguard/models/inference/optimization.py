"""Inference optimizations: BatchNorm folding, channels-last weights, CUDA graphs and CPU replacement layers.

Some channels-last CPU kernels vectorize over one pixel's channels, of which real-time networks have too few, and
their backward passes compute gradients of frozen weights. The replacement layers vectorize over rows of pixels.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.utils import _pair
from torch.nn.utils.fusion import fuse_conv_bn_eval

SIMD_CHANNELS = 32  # the vector width of a kernel; remaining channels are processed as scalars
MAX_CONVOLVED_CHANNELS = 8  # up to this count, a convolution is faster than pooling
HALVING_POOL_SHAPE = (
    (3, 3),
    (2, 2),
    (1, 1),
)  # kernel, stride, padding. With a wide kernel, oneDNN's convolution can hang


GRAPH_CAPTURE_THRESHOLD = 10  # consecutive calls with one shape, after which capturing a graph is worth its cost


class ChannelConstants:
    """One constant per channel, or one for all channels, tiled along a row of pixels."""

    def __init__(self, constants: Tensor) -> None:
        self._constants = constants.detach()
        self._row = self._constants.new_empty(0, 0, 0, 0)

    def get_row(self, values: Tensor) -> Tensor:
        """Return a cached channels-last 1×C×1×W tensor that broadcasts over B×C×H×W `values`."""
        _, channels, _, width = values.shape
        if self._row.shape != (1, channels, 1, width) or self._row.dtype != values.dtype:
            with torch.inference_mode(False):  # a backward pass cannot use inference tensors
                pixels = self._constants.to(values.dtype).expand(1, 1, width, channels)
                self._row = pixels.clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)
        return self._row


class RowwisePrelu(nn.Module):
    def __init__(self, layer: nn.PReLU) -> None:
        super().__init__()
        self.prelu, self._negative_slopes = layer, ChannelConstants(layer.weight)

    def forward(self, values: Tensor) -> Tensor:
        if values.dim() == 4 and (values.requires_grad or values.shape[1] % SIMD_CHANNELS):
            return values.relu().lerp(values, self._negative_slopes.get_row(values))
        return self.prelu(values)


class RowwiseBatchNorm(nn.Module):
    """A BatchNorm in evaluation mode that could not be folded into a convolution."""

    def __init__(self, layer: nn.BatchNorm2d) -> None:
        super().__init__()
        assert layer.running_mean is not None and layer.running_var is not None
        weight, bias = (layer.weight, layer.bias) if layer.affine else (1, 0)
        scale = weight * (layer.running_var + layer.eps).rsqrt()
        self._scale, self._shift = ChannelConstants(scale), ChannelConstants(bias - layer.running_mean * scale)

    def forward(self, values: Tensor) -> Tensor:
        return torch.addcmul(self._shift.get_row(values), values, self._scale.get_row(values))


class ConvolutionalAvgPool(nn.Module):
    """Average pooling of an input with few channels, computed as a depthwise convolution."""

    def __init__(self, layer: nn.AvgPool2d) -> None:
        super().__init__()
        self.pooling = layer

    def forward(self, values: Tensor) -> Tensor:
        pooling, channels = self.pooling, values.shape[-3]
        if channels > MAX_CONVOLVED_CHANNELS:
            return pooling(values)
        window = _pair(pooling.kernel_size)
        weights = values.new_full((channels, 1, *window), 1 / math.prod(window))
        return F.conv2d(values, weights, stride=pooling.stride, padding=pooling.padding, groups=channels)


def create_replacement_layer(layer: nn.Module) -> nn.Module:
    """Return an equivalent faster layer, or `layer` itself. Subclasses may override `forward` and are not replaced."""
    if type(layer) is nn.PReLU:
        return RowwisePrelu(layer)
    if type(layer) is nn.BatchNorm2d and layer.running_mean is not None and not layer.training:
        return RowwiseBatchNorm(layer)
    if type(layer) is nn.AvgPool2d and _is_standard_halving_pool(layer):
        return ConvolutionalAvgPool(layer)
    return layer


def _is_standard_halving_pool(pooling: nn.AvgPool2d) -> bool:
    shape = _pair(pooling.kernel_size), _pair(pooling.stride), _pair(pooling.padding)
    return (
        shape == HALVING_POOL_SHAPE
        and pooling.count_include_pad
        and not (pooling.ceil_mode or pooling.divisor_override)
    )


@torch.no_grad()
def create_optimized_copy(
    network: nn.Module, example: Tensor, dtype: torch.dtype, replace_layers: bool = False
) -> nn.Module:
    """Return a BatchNorm-folded, channels-last copy in `dtype`. `example` is an fp32 input for tracing."""
    optimized = copy.deepcopy(network)
    fold_batch_norms(optimized, example)
    if replace_layers:
        for parent in _list_layers(optimized):
            for name, layer in list(parent.named_children()):
                setattr(parent, name, create_replacement_layer(layer))
    optimized.to(dtype=dtype)
    for layer in _list_layers(optimized):
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.data.contiguous(memory_format=torch.channels_last)
    return optimized


class CudaGraphRunner:
    """Captures and replays a CUDA graph for a repeated input shape. Other shapes run eagerly."""

    def __init__(self, network: Callable[[Tensor], Tensor]) -> None:
        self._network = network
        self._shape, self._repeat_count = torch.Size(), 0
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        self._repeat_count = self._repeat_count + 1 if inputs.shape == self._shape else 0
        self._shape = inputs.shape
        if self._captured is None or self._captured[1].shape != inputs.shape:
            if self._repeat_count < GRAPH_CAPTURE_THRESHOLD:
                return self._network(inputs)
            self._captured = None  # frees the previous graph's memory
            graph, static_inputs = torch.cuda.CUDAGraph(), inputs.clone()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._captured = graph, static_inputs, self._network(static_inputs)
        graph, static_inputs, outputs = self._captured
        static_inputs.copy_(inputs)
        graph.replay()
        return outputs.clone()


def fold_batch_norms(network: nn.Module, inputs: Tensor) -> None:
    """Fold each BatchNorm into the convolution that directly precedes it in a forward pass on `inputs`.

    A convolution whose output has a second consumer is folded incorrectly, which the consistency check detects.
    """
    call_counts: Counter[nn.Module] = Counter()
    last_convolution: list[tuple[nn.Conv2d, Tensor, int]] = []
    convolution_by_norm: dict[Any, nn.Conv2d] = {}

    def record_call(layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        call_counts[layer] += 1
        if isinstance(layer, nn.Conv2d):
            last_convolution[:] = [(layer, output, output._version)]
        elif (
            last_convolution
            and arguments[0] is last_convolution[0][1]
            and arguments[0]._version == last_convolution[0][2]
        ):
            convolution_by_norm[layer] = last_convolution[0][0]

    layers = [layer for layer in _list_layers(network) if _is_foldable(layer)]
    hooks = [layer.register_forward_hook(record_call) for layer in layers]
    network(inputs.contiguous())
    for hook in hooks:
        hook.remove()
    for parent in _list_layers(network):
        children: list[tuple[str, Any]] = list(parent.named_children())
        for name, norm in children:
            if norm in convolution_by_norm and call_counts[norm] == call_counts[convolution_by_norm[norm]] == 1:
                folded = fuse_conv_bn_eval(convolution_by_norm[norm], norm)
                convolution_by_norm[norm].weight, convolution_by_norm[norm].bias = (
                    folded.requires_grad_(False).weight,
                    folded.bias,
                )
                setattr(parent, name, nn.Identity())
                call_counts[norm] = 0


def _is_foldable(layer: nn.Module) -> bool:
    if isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm) or type(layer).__name__ == "_BatchNormXd":
        return layer.running_mean is not None and type(layer).__module__.startswith(("torch", "mmengine"))
    return isinstance(layer, nn.Conv2d) and type(layer).__module__.startswith(
        ("torch.nn.modules", "mmcv.cnn.bricks.wrappers")
    )


def _list_layers(network: nn.Module) -> list[nn.Module]:
    return list(nn.Module.modules(network))  # some networks, such as ESPNet, have an attribute of that name
