"""Substitute backward passes. The network's outputs are unchanged; only their gradient differs.

- `substitute_backward` replaces derivatives that are zero or missing. This is backward pass differentiable
  approximation, or BPDA (Athalye, Carlini and Wagner, 2018, arXiv 1802.00420).
- `ActivationTracker` recovers the logits before a final activation, whose saturated output has no usable gradient.

Operations inside TorchScript are not intercepted and keep their own derivatives.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

# exact:            the model's own gradient.
# straight_through: rounding, integer casts, `detach` and `no_grad` pass the gradient on, and in-place updates are safe.
# input_bridge:     the same without the casts, and an image that has lost its gradient counts as a plain resize.
BackwardMode = Literal["exact", "straight_through", "input_bridge"]

# Of the first rectifiers' derivatives, per standard deviation of their input. Deeper layers see a changed pixel as a
# small change, for which their own derivative is right.
SHARPNESSES = 1, 3, 5
SAMPLING_STRIDE = 5  # rows and columns between the samples from which statistics are taken
MIN_STANDARD_DEVIATION = 1e-4
MIN_IMAGE_CORRELATION = 0.8  # with the input, for a three-channel tensor to count as a form of it

# Matching by name covers functions, methods, their in-place forms and the operators of an exported graph alike.
_RECTIFIERS = {"relu", "leaky_relu", "prelu"}
_ROUNDINGS = {"round", "floor", "ceil", "trunc"}
_CASTS = {"to", "type", "_to_copy", "byte", "char", "short", "int", "long"}
_DETACHMENTS = {"detach", "data"}
_QUERIES = {"__get__", "__len__", "size", "dim", "numpy", "__array__"}
_NUMPY_EXPORTS = {"numpy", "__array"}


# Computes log-odds if its argument (`single_channel`) is true, and otherwise logits to be compared across classes.
type LogitFunction = Callable[[bool], Tensor]

_SOFTMAXES = {"softmax", "log_softmax"}
# tanh(z) = 2·sigmoid(2z) - 1
_SIGMOID_GAINS = {"sigmoid": 1, "expit": 1, "log_sigmoid": 1, "hardsigmoid": 1, "tanh": 2}
# Applied to the logits as they were to the activation's output.
_LAYOUT_OPERATIONS = {
    *("interpolate", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_nearest2d"),
    *("permute", "transpose", "movedim", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("getitem", "slice", "select", "narrow", "flip", "cat", "concat", "stack", "mean"),
}
# With positive scalar operands these are non-decreasing, so they leave the order of the logits unchanged.
_MONOTONIC_OPERATIONS = {
    *("log", "exp", "clamp", "clamp_min", "clip", "add", "radd", "iadd", "mul", "rmul", "imul"),
    *("div", "truediv", "itruediv"),
    *("contiguous", "clone", "detach", "alias", "to", "to_copy", "float", "half", "double"),
}
_SUMS = {"add", "iadd"}


@contextmanager
def substitute_backward(inputs: Tensor, mode: BackwardMode, smooth_relu: bool = False) -> Iterator[None]:
    """Give the forward pass on `inputs` that runs inside the block the backward pass of `mode`."""
    with ExitStack() as stack:
        if mode != "exact":
            stack.enter_context(saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor))
            stack.enter_context(_StraightThrough() if mode == "straight_through" else _InputBridge(inputs))
        if smooth_relu:
            stack.enter_context(_SmoothRelu())
        yield


def get_operation_name(function: Any) -> str:
    """Return "round" for `torch.round`, `Tensor.round_` and `aten.round.default`, and a property's own name."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name.partition(".")[0].rstrip("_")


class _StraightThrough(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_grad_enabled() or function is torch._C._set_grad_enabled:
            return self._call(function, args, kwargs or {})
        with torch.inference_mode(False):  # this enables gradients as well
            return self._call(function, args, kwargs or {})

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not _requires_grad(args):
            return function(*args, **kwargs)
        name, values = get_operation_name(function), args[0]
        operation = partial(_apply_to_first_argument, function, args, kwargs)
        if name in _ROUNDINGS:
            return _CustomDerivative.apply(values, operation, 1)
        if name in _DETACHMENTS:
            return values
        result = operation(values.detach() if name in _NUMPY_EXPORTS else values)
        if name in _CASTS and isinstance(result, Tensor) and not result.is_floating_point():
            return self._cast_to_integer(values, result)
        return result

    def _cast_to_integer(self, values: Tensor, integers: Tensor) -> Tensor:
        """Keep the integers in a floating-point tensor, which can have a gradient."""
        if integers.dtype == torch.bool:
            return integers
        return _CustomDerivative.apply(values, lambda _: integers.float(), 1)


class _InputBridge(_StraightThrough):
    """For preprocessing that leaves torch, such as JPEG or an OpenCV filter."""

    def __init__(self, inputs: Tensor) -> None:
        super().__init__()
        self._inputs = inputs
        self._is_bridged = False

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = get_operation_name(function)
        if args and self._is_image(args[0]) and not _is_query_or_in_place(function):
            is_first_convolution = name == "conv2d" and not self._is_bridged
            if is_first_convolution or not args[0].requires_grad:
                args, self._is_bridged = (_attach_resize_gradient(args[0], self._inputs), *args[1:]), True
        return super()._call(function, args, kwargs)

    def _is_image(self, values: Any) -> bool:
        is_float = isinstance(values, Tensor) and values.is_floating_point()
        return is_float and values.shape[:2] == self._inputs.shape[:2] and _is_feature_map(values)

    def _cast_to_integer(self, values: Tensor, integers: Tensor) -> Tensor:
        return integers


class _SmoothRelu(TorchFunctionMode):
    """Gives the first rectifiers a sigmoid derivative: a replaced pixel activates units that the true one ignores."""

    def __init__(self) -> None:
        super().__init__()
        self._layer_count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = get_operation_name(function) if self._layer_count < len(SHARPNESSES) else None
        if name not in _RECTIFIERS or not _requires_grad(args) or not _is_feature_map(args[0]):
            return function(*args, **kwargs or {})
        operation = partial(_apply_to_first_argument, function, args, kwargs or {})
        derivative = _compute_smooth_step(args[0].detach(), SHARPNESSES[self._layer_count])
        self._layer_count += 1
        if name != "relu":
            negative_slope = -operation(-torch.ones_like(derivative[:1, :, :1, :1]))
            derivative = torch.addcmul(negative_slope, derivative, 1 - negative_slope)
        return _CustomDerivative.apply(args[0], operation, derivative)


class _CustomDerivative(torch.autograd.Function):
    """Applies an elementwise `operation`, in place or not, and uses `derivative` in the backward pass."""

    @staticmethod
    def forward(context: Any, values: Tensor, operation: Callable[..., Tensor], derivative: Tensor | int) -> Tensor:
        context.derivative = derivative
        result = operation(values)
        if result is values:
            context.mark_dirty(values)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * context.derivative, None, None


def _apply_to_first_argument(function: Any, args: Any, kwargs: dict[str, Any], values: Tensor) -> Any:
    return function(values, *args[1:], **kwargs)


def _is_query_or_in_place(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    is_in_place = name.startswith(("__i", "__set")) if name.startswith("__") else name.partition(".")[0].endswith("_")
    return is_in_place or name in _QUERIES


def _requires_grad(args: Any) -> bool:
    return bool(args) and isinstance(args[0], Tensor) and args[0].requires_grad


def _is_feature_map(values: Tensor) -> bool:
    return values.dim() == 4 and min(values.shape[2:]) > SAMPLING_STRIDE


def _compute_smooth_step(values: Tensor, sharpness: float) -> Tensor:
    deviation = values[..., ::SAMPLING_STRIDE, ::SAMPLING_STRIDE].float().std((1, 2, 3), keepdim=True)
    return (values / (deviation / sharpness).clamp_min_(MIN_STANDARD_DEVIATION).to(values.dtype)).sigmoid_()


def _attach_resize_gradient(values: Tensor, inputs: Tensor) -> Tensor:
    """Return `values`, with the gradient of a bilinear resize of `inputs` in the same channel order and orientation."""
    resized = F.interpolate(inputs, values.shape[2:], mode="bilinear").to(values.dtype)
    variants = torch.stack([resized, resized.flip(1), resized.flip(3), resized.flip(1, 3)])  # BGR, mirrored, both
    similarities = (
        (_standardize_planes(variants) * _standardize_planes(values)).sum(3, keepdim=True).mean(2, keepdim=True)
    )
    similarity, best_variant = similarities[..., None].max(0)
    substitute = variants.gather(0, best_variant.expand_as(variants[:1]))[0]
    value_deviation, input_deviation = (planes.detach().std((2, 3), keepdim=True) for planes in (values, substitute))
    scale = value_deviation / input_deviation.clamp_min(MIN_STANDARD_DEVIATION)  # of any normalization in between
    return values.detach() + (similarity > MIN_IMAGE_CORRELATION) * scale * (substitute - substitute.detach())


def _standardize_planes(images: Tensor) -> Tensor:
    """Return samples of each channel, without the channel's mean and scale."""
    planes = images.detach()[..., ::SAMPLING_STRIDE, ::SAMPLING_STRIDE].flatten(-2).float()
    return F.normalize(planes - planes.mean(-1, keepdim=True), dim=-1)


@dataclass(frozen=True)
class _Association:
    compute_logits: LogitFunction
    version: int  # of the tensor; a later in-place operation invalidates the association


class ActivationTracker(TorchFunctionMode):
    """Associates each activation's output in one forward pass with a function that computes its logits.

    The association propagates through layout and monotonic operations. No tensor's values are read, so the tracker
    never synchronizes with the device.
    """

    def __init__(self) -> None:
        super().__init__()
        self._associations = WeakTensorKeyDictionary()

    def get_logit_function(self, value: Any) -> LogitFunction | None:
        """Return the function that computes the logits of `value`, or None if it is not an activation's output."""
        association = self._associations.get(value) if isinstance(value, Tensor) else None
        return association.compute_logits if association and association.version == value._version else None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        compute_logits = self._derive_logit_function(function, args, kwargs) if args else None
        result = function(*args, **kwargs)
        if compute_logits and isinstance(result, Tensor) and result.requires_grad:
            self._associations[result] = _Association(compute_logits, result._version)
        return result

    def _derive_logit_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> LogitFunction | None:
        full_name = getattr(function, "__name__", "").partition(".")[0]  # an ATen overload is "sigmoid.default"
        name = full_name.strip("_").removeprefix("special_")
        first, *others = args
        if name in _SOFTMAXES:
            dim = others[0] if others else kwargs.get("dim")
            return lambda single_channel: _compute_softmax_logits(first, 1 if dim is None else dim, single_channel)
        if name in _SIGMOID_GAINS:
            logits = first.clone() if full_name.endswith("_") or kwargs.get("inplace") else first
            return lambda _: _SIGMOID_GAINS[name] * logits
        if name in _LAYOUT_OPERATIONS and isinstance(first, list | tuple):
            parts: list[Any] = [self.get_logit_function(part) for part in first]
            if not all(parts):
                return None
            return lambda single_channel: function([part(single_channel) for part in parts], *others, **kwargs)
        if not (source := self.get_logit_function(first)):
            return None
        if name in _LAYOUT_OPERATIONS:
            return lambda single_channel: function(source(single_channel), *others, **kwargs)
        if name == "rsub":  # 1 - p, the other class of a binary output
            return lambda single_channel: -source(single_channel)
        if name in _SUMS and others and (addend := self.get_logit_function(others[0])):  # an ensemble, or flip TTA
            return lambda single_channel: (source(single_channel) + addend(single_channel)) / 2
        return source if name in _MONOTONIC_OPERATIONS and not any(map(_may_reorder, others)) else None


def _may_reorder(operand: Any) -> bool:
    return isinstance(operand, Tensor) or (isinstance(operand, int | float) and operand < 0)


def _compute_softmax_logits(logits: Tensor, dim: int, single_channel: bool) -> Tensor:
    """For a single channel, the margin over the strongest other class; with two classes that is the log-odds."""
    if not single_channel or logits.shape[dim] == 1:
        return logits.log_softmax(dim)
    highest, runner_up = logits.topk(2, dim).values.split(1, dim)
    return logits - torch.where(logits == highest, runner_up, highest)


def attach_identity_gradient(values: Tensor, source: Tensor) -> Tensor:
    """Return `values`, with the gradient passed straight through to `source`."""
    return source + (values - source).detach() if source.requires_grad else values
