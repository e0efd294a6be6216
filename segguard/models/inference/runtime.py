"""The conditions of a forward pass: batch sizes, input channels, seeded generators, precision and unsafe kernels."""

import copy
import math
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from segguard.errors import InputError
from segguard.utils.pixel_format import RGB8

BACKWARD_MEMORY_FACTOR = 3  # the memory of a backward pass, in forward passes
BASE_CLASS_COUNT = 64  # above this count, the scores use more memory than the activations

CPU_BATCH_PIXELS = 400_000  # a larger batch is no faster
CPU_GRADIENT_BATCH_PIXELS = 260_000  # a larger batch is barely faster and stores more activations
GPU_BYTES_PER_PIXEL = 1500  # of an input, in a forward pass: an estimate, and a batch that does not fit is halved

_MAX_BATCH_IMAGE_PIXELS = {"cpu": 4_000_000, "cuda": 128_000_000}  # each image keeps full-size maps
_MAX_BATCH_IMAGES = {"cpu": 16, "cuda": 64}
_OUT_OF_MEMORY_PATTERNS = (
    "can't allocate memory",  # torch on a CPU
    "out of memory",  # torch on a GPU, which TorchScript and ONNX Runtime wrap in errors of their own
    "failed to allocate",  # ONNX Runtime's arena, and OpenCV
    "bad_alloc",
    "bad allocation",
    "alloc_failed",  # cuBLAS and cuDNN
    "int_max",
    "32-bit index",
    "canuse32bitindexmath",
)


MODEL_SEED = 0
_backends: Any = torch.backends
_PRECISION_BACKENDS = (
    *(_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn),
    *(_backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn),
)


_PROBE_SIZE = (64, 64)
_COMMON_CHANNEL_COUNTS = (3, 1, 4)
MAX_SAFE_KERNEL_SIDE = 7
CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d, torch.conv_transpose1d, torch.conv_transpose2d)


def compute_input_batch_size(pixel_count: int, num_classes: int, device: torch.device, gradients: bool = False) -> int:
    """Return the number of inputs of `pixel_count` pixels for one pass of the network."""
    cost = pixel_count * max(1, num_classes / BASE_CLASS_COUNT)
    if device.type != "cuda":
        return max(1, int((CPU_GRADIENT_BATCH_PIXELS if gradients else CPU_BATCH_PIXELS) / cost))
    cost *= BACKWARD_MEMORY_FACTOR if gradients else 1
    # A power of two divides common sample sizes. cuDNN is tuned anew for each batch size that occurs.
    return 1 << max(0, math.floor(math.log2(_get_gpu_bytes(device) / GPU_BYTES_PER_PIXEL / cost)))


def compute_image_batch_size(pixel_count: int, device: torch.device) -> int:
    """Return the maximum number of images of `pixel_count` pixels in one attack batch."""
    return max(
        1,
        min(
            _MAX_BATCH_IMAGE_PIXELS[_get_device_category(device)] // pixel_count,
            _MAX_BATCH_IMAGES[_get_device_category(device)],
        ),
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is an allocation or index-range failure, which a smaller batch may avoid."""
    message = str(error).lower()
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        pattern in message for pattern in _OUT_OF_MEMORY_PATTERNS
    )


def _get_gpu_bytes(device: torch.device) -> float:
    """Return the memory that this process may use, which is a part of the card's if helper processes share it."""
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.get_device_properties(index).total_memory * torch.cuda.get_per_process_memory_fraction(index)


def _get_device_category(device: torch.device) -> str:
    return "cuda" if device.type == "cuda" else "cpu"


@contextmanager
def seed_global_generators(device: torch.device) -> Iterator[None]:
    """Temporarily seed the global generators, so that a stochastic model is deterministic."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])
    with ExitStack() as stack:
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(MODEL_SEED)
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        np.random.seed(MODEL_SEED)
        stack.callback(random.setstate, random.getstate())
        random.seed(MODEL_SEED)
        yield


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Temporarily disable TF32 and the caller's autocast."""
    with _preserve_precision_flags(), ExitStack() as stack:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        for backend in _PRECISION_BACKENDS:
            backend.fp32_precision = "ieee"
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


@contextmanager
def synchronize_precision_flags() -> Iterator[None]:
    """Make the legacy matmul flag agree with `fp32_precision`, since Lightning reads it."""
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    with _preserve_precision_flags():
        torch.set_float32_matmul_precision("high" if allows_tf32 else "highest")
        yield


@contextmanager
def _preserve_precision_flags() -> Iterator[None]:
    """Restore `fp32_precision` and torch's legacy flags on exit. Reading a legacy flag raises if the two disagree."""
    precisions = [backend.fp32_precision for backend in _PRECISION_BACKENDS]
    _backends.cuda.matmul.fp32_precision = _backends.mkldnn.matmul.fp32_precision = "ieee"  # readable with any value
    matmul_precision = torch.get_float32_matmul_precision()
    _backends.cudnn.conv.fp32_precision = _backends.cudnn.rnn.fp32_precision = "tf32"
    try:
        cudnn_allows_tf32 = _backends.cudnn.allow_tf32
    except RuntimeError:
        cudnn_allows_tf32 = False

    def restore_flags() -> None:
        torch.set_float32_matmul_precision(matmul_precision)
        _backends.cudnn.allow_tf32 = cudnn_allows_tf32
        for backend, precision in zip(_PRECISION_BACKENDS, precisions, strict=True):
            backend.fp32_precision = precision

    restore_flags()
    try:
        yield
    finally:
        restore_flags()


class _ConvolutionInspector(TorchFunctionMode):
    """Detects wide depthwise convolutions, functional ones included. In bf16, oneDNN's hung with a 15×15 kernel."""

    has_wide_depthwise = False

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in CONVOLUTIONS:
            weight = args[1] if len(args) > 1 else kwargs["weight"]
            if weight.shape[1] == 1 and max(weight.shape[2:]) > MAX_SAFE_KERNEL_SIDE:
                self.has_wide_depthwise = True
                _reject_bfloat16(weight)
        return function(*args, **kwargs)


def has_wide_depthwise_convolution(network: nn.Module, inputs: Tensor) -> bool:
    """Run `network` once on the CPU. Raise before a wide depthwise convolution if the network itself uses bf16."""
    with _ConvolutionInspector() as inspector:
        network(inputs)
    return inspector.has_wide_depthwise


def _reject_bfloat16(weight: Tensor) -> None:
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
    if dtype == torch.bfloat16:
        raise InputError(
            f"The model runs a depthwise convolution with kernel size {tuple(weight.shape[2:])} in bfloat16, which "
            "can hang on this CPU. Run that layer in float32, or use a GPU."
        )


def copy_module[Module: nn.Module](module: Module) -> Module:
    """Return a deep copy, also of a module that keeps tensors of its last autograd graph, which `deepcopy` rejects."""
    attributes = (value for layer in nn.Module.modules(module) for value in vars(layer).values())
    detached = {id(value): value.detach() for value in attributes if isinstance(value, Tensor) and value.grad_fn}
    with torch.no_grad():  # or the copy of a TorchScript module's weights would be part of a graph
        return copy.deepcopy(module, detached)


def infer_channel_count(network: nn.Module, expected_count: int | None) -> int | None:
    """Return the input channel count of `network`, which is on the CPU, or None if it cannot be determined.

    The first convolution only suggests it: layers may be registered in any order, and a network may convert RGB to
    gray itself. So a doubtful network is run on each candidate count, first on `expected_count` or RGB.
    """
    counts = [
        weight.shape[1] * getattr(layer, "groups", 1)
        for layer in nn.Module.modules(network)
        if isinstance(weight := getattr(layer, "weight", None), Tensor) and weight.dim() == 4
    ]
    expected_count = expected_count or RGB8.channel_count
    if counts and counts[0] == min(counts) == expected_count:
        return expected_count
    for count in dict.fromkeys([expected_count, *counts[:1], *sorted(counts)[:1], *_COMMON_CHANNEL_COUNTS]):
        # A copy is probed, since a network may cache tensors of its first input's size.
        with suppress(Exception), torch.no_grad(), seed_global_generators(torch.device("cpu")), _ConvolutionInspector():
            copy_module(network)(torch.rand(1, count, *_PROBE_SIZE))
            return count
    return None
