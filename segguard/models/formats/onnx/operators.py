"""ONNX's elementwise, reduction and indexing operators in torch.

A function takes a node's inputs by position and its attributes by their ONNX names, so a parameter such as `axes`
serves both the opsets where it is an attribute and those where it is an input. An attribute that a function does
not declare raises an error. An integer tensor that has a gradient is stored as float32.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor

from segguard.models.inference.gradients import attach_identity_gradient


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    tensor_count: int | None = None  # inputs after this many are constants, passed as Python numbers and lists


def get_dtype(onnx_type: int) -> torch.dtype:
    name = onnx.helper.tensor_dtype_to_np_dtype(onnx_type).name
    return torch.float32 if "float" in name else getattr(torch, name)


def _cast_to_dtype(values: Tensor, dtype: torch.dtype) -> Tensor:
    if values.requires_grad and not dtype.is_floating_point and dtype != torch.bool:
        return attach_identity_gradient(values.trunc(), values)
    return values.to(dtype)


def _create_constant(**attributes: Any) -> Tensor:
    (value,) = attributes.values()
    return torch.as_tensor(value)


def _fill_shape(shape: list[int], value: Tensor | None = None) -> Tensor:
    return torch.zeros(shape) if value is None else value.reshape(()).expand(shape).contiguous()


def _divide_tensors(dividend: Tensor, divisor: Tensor) -> Tensor:
    is_integer = not dividend.is_floating_point() and not divisor.is_floating_point()
    return torch.div(dividend, divisor, rounding_mode="trunc" if is_integer else None)


def _clip_values(values: Tensor, minimum: Tensor | None = None, maximum: Tensor | None = None) -> Tensor:
    if values.requires_grad and minimum is not None:
        values, minimum = F.relu(values - minimum) + minimum, None  # BPDA recognizes ReLU6 in this form
    return values if minimum is None and maximum is None else values.clamp(minimum, maximum)


def _apply_softmax(function: Callable[..., Tensor], values: Tensor, axis: int = -1, flatten: bool = False) -> Tensor:
    return function(values.flatten(axis), -1).reshape(values.shape) if flatten else function(values, axis)


def _reduce_axes(
    function: Callable[..., Tensor],
    values: Tensor,
    axes: Sequence[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    if not axes and noop_with_empty_axes:
        return values
    return function(values, dim=axes or list(range(values.dim())), keepdim=bool(keepdims))


def _multiply_along_axes(values: Tensor, dim: Sequence[int], keepdim: bool) -> Tensor:
    for axis in dim:
        values = values.prod(axis, keepdim=True)
    return values if keepdim else values.squeeze(tuple(dim))


def _find_extremum(
    function: Callable[..., Tensor], values: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    if select_last_index:
        return values.shape[axis] - 1 - function(values.flip(axis), axis, bool(keepdims))
    return function(values, axis, bool(keepdims))


def _reshape_tensor(values: Tensor, shape: list[int], allowzero: int = 0) -> Tensor:
    return values.reshape([size if size or allowzero else values.shape[axis] for axis, size in enumerate(shape)])


def _insert_axes(values: Tensor, axes: list[int] | int) -> Tensor:
    axes = [axes] if isinstance(axes, int) else axes
    return reduce(torch.unsqueeze, sorted(axis % (values.dim() + len(axes)) for axis in axes), values)


def _slice_tensor(
    values: Tensor, starts: list[int], ends: list[int], axes: list[int] | None = None, steps: list[int] | None = None
) -> Tensor:
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        size = values.shape[axis]
        start, end, step = slice(start, end, step).indices(size)
        if step < 0:  # torch has no negative steps
            values, start, end, step = values.flip(axis), size - 1 - start, size - 1 - end, -step
        values = values[(slice(None),) * (axis % values.dim()) + (slice(start, end, step),)]
    return values


def _split_tensor(values: Tensor, split: list[int] | None = None, *, axis: int = 0, num_outputs: int) -> Any:
    return values.split(split or math.ceil(values.shape[axis] / num_outputs), axis)


def _gather_slices(values: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= values.dim()
    selected = values.index_select(axis, indices.long().flatten() % values.shape[axis])
    return selected.reshape((*values.shape[:axis], *indices.shape, *values.shape[axis + 1 :]))


def _gather_points(values: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        raise NotImplementedError(f"batch_dims={batch_dims} is not supported")
    return values[indices.long().unbind(-1)]


def _scatter_points(values: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    return values.index_put(indices.long().unbind(-1), updates, accumulate={"none": False, "add": True}[reduction])


def _pad_tensor(
    values: Tensor, pads: list[int], value: Any = None, axes: list[int] | None = None, mode: str = "constant"
) -> Tensor:
    padded_axes = [axis % values.dim() for axis in axes or range(values.dim())]
    amounts = dict(zip(padded_axes, zip(pads[: len(padded_axes)], pads[len(padded_axes) :], strict=True), strict=True))
    padding = [amount for axis in reversed(range(values.dim())) for amount in amounts.get(axis, (0, 0))]
    if mode == "constant":
        return F.pad(values, padding, value=value[0] if isinstance(value, list) else value)
    torch_mode = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}[mode]
    return F.pad(values[None], padding[:-2], torch_mode)[0]  # these modes pad all axes but the first two


def _move_depth_to_space(values: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        values = values.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(values, blocksize)


def _move_space_to_depth(values: Tensor, blocksize: int) -> Tensor:
    return F.pixel_unshuffle(values, blocksize).unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "And": torch.logical_and,
    "Cast": lambda x, to, saturate=1: _cast_to_dtype(x, get_dtype(to)),
    "CastLike": lambda x, target, saturate=1: _cast_to_dtype(x, target.dtype),
    "Ceil": lambda x: attach_identity_gradient(x.ceil(), x),
    "Celu": F.celu,
    "Clip": _clip_values,
    "Cos": torch.cos,
    "Div": _divide_tensors,
    "Dropout": lambda x, *_settings, **_attributes: x,
    "Elu": F.elu,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Floor": lambda x: attach_identity_gradient(x.floor(), x),
    "Gelu": F.gelu,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": F.hardswish,
    "Identity": lambda x: x,
    "IsNaN": torch.isnan,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "Max": lambda *tensors: reduce(torch.maximum, tensors),
    "Mean": lambda *tensors: reduce(torch.add, tensors) / len(tensors),
    "Min": lambda *tensors: reduce(torch.minimum, tensors),
    "Mish": F.mish,
    "Mod": lambda x, y, fmod=0: torch.fmod(x, y) if fmod else torch.remainder(x, y),
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Pow": lambda x, exponent: x.pow(exponent).to(x.dtype),
    "Reciprocal": torch.reciprocal,
    "Relu": F.relu,
    "Round": lambda x: attach_identity_gradient(x.round(), x),
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: gamma * F.elu(x, alpha),
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Sum": lambda *tensors: reduce(torch.add, tensors),
    "Tanh": torch.tanh,
    "Where": torch.where,
    "Xor": torch.logical_xor,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceL1": partial(torch.linalg.vector_norm, ord=1),
    "ReduceL2": torch.linalg.vector_norm,
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceMax": torch.amax,
    "ReduceMean": torch.mean,
    "ReduceMin": torch.amin,
    "ReduceProd": _multiply_along_axes,
    "ReduceSum": torch.sum,
    "ReduceSumSquare": lambda x, **options: x.square().sum(**options),
}
TENSOR_OPERATORS: dict[str, Operator] = {
    **{name: Operator(function) for name, function in _ELEMENTWISE.items()},
    **{name: Operator(partial(_reduce_axes, function), 1) for name, function in _REDUCTIONS.items()},
    "ArgMax": Operator(partial(_find_extremum, torch.argmax)),
    "ArgMin": Operator(partial(_find_extremum, torch.argmin)),
    "Concat": Operator(lambda *tensors, axis: torch.cat(tensors, axis)),
    "Constant": Operator(_create_constant),
    "ConstantOfShape": Operator(_fill_shape, 0),
    "CumSum": Operator(lambda x, axis, exclusive=0, reverse=0: x.cumsum(axis), 1),
    "DepthToSpace": Operator(_move_depth_to_space),
    "Einsum": Operator(lambda *tensors, equation: torch.einsum(equation, *tensors)),
    "Expand": Operator(lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)), 1),
    "Flatten": Operator(lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1)),
    "Gather": Operator(_gather_slices),
    "GatherElements": Operator(lambda x, indices, axis=0: x.gather(axis, indices.long() % x.shape[axis])),
    "GatherND": Operator(_gather_points),
    "LogSoftmax": Operator(partial(_apply_softmax, F.log_softmax)),
    "Pad": Operator(_pad_tensor, 1),
    "Range": Operator(torch.arange, 0),
    "Reshape": Operator(_reshape_tensor, 1),
    "ScatterND": Operator(_scatter_points),
    "Shape": Operator(lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64)),
    "Size": Operator(lambda x: torch.tensor(x.numel())),
    "Slice": Operator(_slice_tensor, 1),
    "Softmax": Operator(partial(_apply_softmax, F.softmax)),
    "SpaceToDepth": Operator(_move_space_to_depth),
    "Split": Operator(_split_tensor, 1),
    "Squeeze": Operator(lambda x, axes=None: x.squeeze(axes) if axes else x.squeeze(), 1),
    "Tile": Operator(torch.tile, 1),
    "TopK": Operator(lambda x, k, axis=-1, largest=1, sorted=1: x.topk(k[0], axis, bool(largest)), 1),
    "Transpose": Operator(lambda x, perm=None: x.permute(perm or list(reversed(range(x.dim()))))),
    "Unsqueeze": Operator(_insert_axes, 1),
}
