"""ONNX's and ONNX Runtime's quantized operators in torch, with straight-through gradients.

Rounding has the derivative 1. Saturation keeps its own, because quantizers use it in place of a ReLU.
The calling convention is that of `operators`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from segguard.models.formats.onnx.layers import (
    apply_average_pool,
    apply_convolution,
    apply_gemm,
    apply_global_average_pool,
)
from segguard.models.formats.onnx.operators import TENSOR_OPERATORS, Operator, get_dtype
from segguard.models.inference.gradients import attach_identity_gradient

_UINT8_MAX = 255


def _broadcast_parameter(parameter: Tensor, values: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Shape a scale or zero point, which is per tensor, per axis or per block, to broadcast over `values`."""
    if block_size:
        return parameter.float().repeat_interleave(block_size, axis).narrow(axis, 0, values.shape[axis])
    if parameter.numel() == 1:
        return parameter.float().reshape(())
    return parameter.float().reshape(-1, *[1] * (values.dim() - 1 - axis % values.dim()))


def _subtract_zero_point(values: Tensor, zero_point: Tensor | None, axis: int = 1, block_size: int = 0) -> Tensor:
    if zero_point is None:
        return values.float()
    return values.float() - _broadcast_parameter(zero_point, values, axis, block_size)


def _dequantize_tensor(
    values: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    steps = _subtract_zero_point(values, zero_point, axis, block_size)
    return steps * _broadcast_parameter(scale, values, axis, block_size)


def _quantize_tensor(
    values: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Tensor:
    if zero_point is None:
        zero_point = torch.zeros_like(scale, dtype=get_dtype(output_dtype) if output_dtype else torch.uint8)
    limits = torch.iinfo(zero_point.dtype)
    offset = _broadcast_parameter(zero_point, values, axis, block_size)
    steps = values / _broadcast_parameter(scale, values, axis, block_size)
    rounded = (steps.round() + offset).clamp(limits.min, limits.max)
    quantized = attach_identity_gradient(rounded, (steps + offset).clamp(limits.min, limits.max))
    if quantized.requires_grad:  # a variance that rounds to 0 has no finite derivative in a later Sqrt or Div
        quantized.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
    return quantized


def _quantize_dynamically(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    with torch.no_grad():
        minimum, maximum = values.min().clamp(max=0), values.max().clamp(min=0)
        scale = torch.where(maximum > minimum, (maximum - minimum) / _UINT8_MAX, 1)
        zero_point = (-minimum / scale).round()
    steps = values / scale
    return attach_identity_gradient((steps.round() + zero_point).clamp(0, _UINT8_MAX), steps), scale, zero_point


def _convolve_integers(
    values: Tensor,
    weight: Tensor,
    zero_point: Tensor | None = None,
    weight_zero_point: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    weight = _subtract_zero_point(weight, weight_zero_point, axis=0)
    return apply_convolution(_subtract_zero_point(values, zero_point), weight, **attributes)


def _multiply_integer_matrices(
    first: Tensor, second: Tensor, first_zero_point: Tensor | None = None, second_zero_point: Tensor | None = None
) -> Tensor:
    return _subtract_zero_point(first, first_zero_point, -2) @ _subtract_zero_point(second, second_zero_point, -1)


# The fused operators below take each quantized tensor as three operands: its values, scale and zero point.


def _apply_quantized_convolution(*operands: Any, **attributes: Any) -> Tensor:
    values, weight = _dequantize_tensor(*operands[:3]), _dequantize_tensor(*operands[3:6], axis=0)
    bias = operands[8] * operands[1] * operands[4] if len(operands) > 8 and operands[8] is not None else None
    return _quantize_tensor(apply_convolution(values, weight, bias, **attributes), *operands[6:8])


def _apply_quantized_gemm(*operands: Any, alpha: float = 1, **attributes: Any) -> Tensor:
    first = _dequantize_tensor(*operands[:3])
    second = _dequantize_tensor(*operands[3:6], axis=0 if attributes.get("transB") else 1)
    bias = operands[6] * operands[1] * operands[4] if len(operands) > 6 and operands[6] is not None else None
    product = apply_gemm(first, second, bias, alpha=alpha, beta=alpha, **attributes)
    return _quantize_tensor(product, *operands[7:]) if len(operands) > 7 else product


def _apply_quantized_unary(
    function: Callable[..., Tensor], *operands: Any, channels_last: int = 0, **attributes: Any
) -> Tensor:
    if channels_last:
        raise NotImplementedError("channels_last=1 is not supported")
    return _quantize_tensor(function(_dequantize_tensor(*operands[:3]), **attributes), *operands[3:])


def _apply_quantized_binary(function: Callable[..., Tensor], *operands: Any) -> Tensor:
    first, second = _dequantize_tensor(*operands[:3], axis=-2), _dequantize_tensor(*operands[3:6], axis=-1)
    return _quantize_tensor(function(first, second), *operands[6:])


def _concatenate_quantized(scale: Tensor, zero_point: Tensor, *operands: Any, axis: int) -> Tensor:
    tensors = [_dequantize_tensor(*operands[start : start + 3]) for start in range(0, len(operands), 3)]
    return _quantize_tensor(torch.cat(tensors, axis), scale, zero_point)


_UNARY: dict[str, Callable[..., Tensor]] = {
    "QLinearAveragePool": apply_average_pool,
    "QLinearGlobalAveragePool": apply_global_average_pool,
    "QLinearLeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "QLinearSigmoid": torch.sigmoid,
    "QLinearSoftmax": lambda x, opset, axis=-1: TENSOR_OPERATORS["Softmax"].function(x, axis, flatten=opset < 13),
}
_BINARY: dict[str, Callable[..., Tensor]] = {
    "QLinearAdd": torch.add,
    "QLinearMatMul": torch.matmul,
    "QLinearMul": torch.mul,
}
QUANTIZED_OPERATORS: dict[str, Operator] = {
    **{name: Operator(partial(_apply_quantized_unary, function)) for name, function in _UNARY.items()},
    **{name: Operator(partial(_apply_quantized_binary, function)) for name, function in _BINARY.items()},
    "ConvInteger": Operator(_convolve_integers),
    "DequantizeLinear": Operator(_dequantize_tensor),
    "DynamicQuantizeLinear": Operator(_quantize_dynamically),
    "MatMulInteger": Operator(_multiply_integer_matrices),
    "QGemm": Operator(_apply_quantized_gemm),
    "QLinearConcat": Operator(_concatenate_quantized),
    "QLinearConv": Operator(_apply_quantized_convolution),
    "QuantizeLinear": Operator(_quantize_tensor),
}
