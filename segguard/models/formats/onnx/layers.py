"""ONNX's convolution, pooling, normalization, resampling and attention operators in torch.

The calling convention is that of `operators`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from segguard.models.formats.onnx.operators import Operator


def _resolve_window(
    values: Tensor,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
) -> tuple[list[int], list[int], list[int], list[int]]:
    """Return the strides, the dilations, and the padding before and after each spatial axis."""
    rank = len(kernel_shape)
    strides, dilations, pads = list(strides or [1] * rank), list(dilations or [1] * rank), list(pads or [0] * 2 * rank)
    if not auto_pad.startswith("SAME"):
        return strides, dilations, pads[:rank], pads[rank:]
    totals = [
        max(0, (math.ceil(size / stride) - 1) * stride + (kernel - 1) * dilation + 1 - size)
        for size, kernel, stride, dilation in zip(values.shape[2:], kernel_shape, strides, dilations, strict=True)
    ]
    smaller, larger = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (strides, dilations, smaller, larger) if auto_pad == "SAME_UPPER" else (strides, dilations, larger, smaller)


def _pad_spatially(values: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    padding = [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair]
    return F.pad(values, padding, value=value) if any(padding) else values


def apply_convolution(
    values: Tensor, weight: Tensor, bias: Tensor | None = None, group: int = 1, **window: Any
) -> Tensor:
    window.update(kernel_shape=weight.shape[2:])
    strides, dilations, before, after = _resolve_window(values, **window)
    if before != after:
        values, before = _pad_spatially(values, before, after), [0] * len(before)
    return getattr(F, f"conv{len(strides)}d")(values, weight, bias, strides, before, dilations, group)


def _apply_transposed_convolution(
    values: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    group: int = 1,
    output_padding: Sequence[int] | int = 0,
    **window: Any,
) -> Tensor:
    window.update(kernel_shape=weight.shape[2:])
    strides, dilations, before, after = _resolve_window(values, **window)
    convolve = getattr(F, f"conv_transpose{len(strides)}d")
    outputs = convolve(values, weight, bias, strides, 0, output_padding, group, dilations)
    return _pad_spatially(outputs, [-amount for amount in before], [-amount for amount in after])


def _apply_max_pool(
    values: Tensor, kernel_shape: Sequence[int], ceil_mode: int = 0, storage_order: int = 0, **window: Any
) -> Tensor:
    strides, dilations, before, after = _resolve_window(values, kernel_shape, **window)
    if before != after:
        values, before = _pad_spatially(values, before, after, -math.inf), [0] * len(before)
    return getattr(F, f"max_pool{len(strides)}d")(values, kernel_shape, strides, before, dilations, bool(ceil_mode))


def apply_average_pool(
    values: Tensor, kernel_shape: Sequence[int], ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Tensor:
    strides, _, before, after = _resolve_window(values, kernel_shape, **window)
    pool = getattr(F, f"avg_pool{len(strides)}d")
    if before == after:
        return pool(values, kernel_shape, strides, before, bool(ceil_mode), bool(count_include_pad))
    counted = _pad_spatially(torch.ones_like(values[:1, :1]), before, after, count_include_pad)
    means, fractions = (
        pool(tensor, kernel_shape, strides, 0, bool(ceil_mode))
        for tensor in (_pad_spatially(values, before, after), counted)
    )
    return means / fractions


def apply_global_average_pool(values: Tensor) -> Tensor:
    return values.mean(list(range(2, values.dim())), keepdim=True)


def apply_gemm(
    first: Tensor,
    second: Tensor,
    bias: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = alpha * (first.T if transA else first) @ (second.T if transB else second)
    return product if bias is None else product + beta * bias


def _apply_prelu(values: Tensor, slope: Tensor) -> Tensor:
    is_per_channel = values.dim() == 4 and slope.dim() >= 3 and slope.shape[-3] == slope.numel()
    if is_per_channel or slope.numel() == 1:
        return F.prelu(values, slope.flatten())
    return torch.where(values < 0, values * slope, values)


def _apply_batch_norm(
    values: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    **_training_settings: Any,
) -> Tensor:
    return F.batch_norm(values, mean, variance, scale, bias, eps=epsilon)


def _apply_group_norm(
    values: Tensor, scale: Tensor, bias: Tensor, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    repeats = values.shape[1] // len(scale)  # opset 18 has one scale for each group
    return F.group_norm(values, num_groups, scale.repeat_interleave(repeats), bias.repeat_interleave(repeats), epsilon)


def _apply_layer_norm(
    values: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    scaled = F.layer_norm(values, values.shape[axis:], eps=epsilon) * scale
    return scaled if bias is None else scaled + bias


def _apply_rms_norm(
    values: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return F.rms_norm(values, values.shape[axis:], eps=epsilon) * scale


def _apply_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    **_diagnostic_settings: Any,
) -> Tensor:
    has_merged_heads = query.dim() == 3
    if has_merged_heads:
        query = query.unflatten(2, (q_num_heads, -1)).transpose(1, 2)
        key, value = (tensor.unflatten(2, (kv_num_heads, -1)).transpose(1, 2) for tensor in (key, value))
    outputs = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=bool(is_causal), scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    return outputs.transpose(1, 2).flatten(2) if has_merged_heads else outputs


def _sample_grid(
    values: Tensor, grid: Tensor, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    torch_mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(values, grid, torch_mode, padding_mode, bool(align_corners))


def _resize_tensor(
    values: Tensor,
    _roi: Any = None,
    scales: Sequence[float] | None = None,
    sizes: Sequence[int] | None = None,
    *,
    axes: Sequence[int] | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    antialias: int = 0,
    **_boundary_settings: Any,
) -> Tensor:
    output_shape, axis_scales = list(values.shape), [1.0] * values.dim()
    for index, axis in enumerate(axes or range(values.dim())):
        if sizes:
            output_shape[axis], axis_scales[axis] = sizes[index], sizes[index] / values.shape[axis]
        elif scales:
            output_shape[axis], axis_scales[axis] = _scale_size(values.shape[axis], scales[index]), scales[index]
    align_corners = coordinate_transformation_mode == "align_corners"
    has_torch_coordinates = (align_corners or coordinate_transformation_mode.endswith("half_pixel")) and all(
        math.isclose(size * scale, target, rel_tol=1e-6)
        for size, scale, target in zip(values.shape, axis_scales, output_shape, strict=True)
    )
    is_spatial = values.dim() == 4 and axis_scales[:2] == [1, 1] and min(output_shape[2:]) > 1
    if mode == "cubic" or antialias or (mode == "linear" and is_spatial and has_torch_coordinates):
        return F.interpolate(values, output_shape[2:], None, f"bi{mode}", align_corners, antialias=bool(antialias))
    for axis, (size, scale) in enumerate(zip(output_shape, axis_scales, strict=True)):
        if scale != 1:
            positions = torch.arange(size, device=values.device, dtype=torch.float32)
            coordinates = _transform_coordinates(positions, values.shape[axis], scale, coordinate_transformation_mode)
            values = _resample_axis(values, axis, coordinates, nearest_mode if mode == "nearest" else None)
    return values


def _scale_size(size: int, scale: float) -> int:
    return int(np.float32(size) * np.float32(scale))  # in ONNX Runtime's precision, which decides the rounding


def _transform_coordinates(positions: Tensor, input_size: int, scale: float, mode: str) -> Tensor:
    """Return the input coordinate of each output position along one axis."""
    match mode:
        case "asymmetric":
            return positions / scale
        case "align_corners":
            return positions * (input_size - 1) / max(len(positions) - 1, 1)
        case "pytorch_half_pixel" if len(positions) == 1:
            return positions
        case "half_pixel" | "pytorch_half_pixel":
            return (positions + 0.5) / scale - 0.5
        case "tf_half_pixel_for_nn":
            return (positions + 0.5) / scale
    raise NotImplementedError(f"coordinate_transformation_mode={mode} is not supported")


def _resample_axis(values: Tensor, axis: int, coordinates: Tensor, nearest_mode: str | None) -> Tensor:
    """Sample `axis` at `coordinates`, by linear interpolation if `nearest_mode` is None."""
    coordinates = coordinates.clamp(0, values.shape[axis] - 1)
    match nearest_mode:
        case "floor":
            indices = coordinates.floor()
        case "ceil":
            indices = coordinates.ceil()
        case "round_prefer_floor":
            indices = (coordinates - 0.5).ceil()
        case "round_prefer_ceil":
            indices = (coordinates + 0.5).floor()
        case _:
            lower, upper = (_resample_axis(values, axis, coordinates, mode) for mode in ("floor", "ceil"))
            return lower + (upper - lower) * coordinates.frac().reshape(-1, *[1] * (values.dim() - axis - 1))
    return values.index_select(axis, indices.long())


LAYER_OPERATORS: dict[str, Operator] = {
    "Attention": Operator(_apply_attention),
    "AveragePool": Operator(apply_average_pool),
    "BatchNormalization": Operator(_apply_batch_norm),
    "Conv": Operator(apply_convolution),
    "ConvTranspose": Operator(_apply_transposed_convolution),
    "Gemm": Operator(apply_gemm),
    "GlobalAveragePool": Operator(apply_global_average_pool),
    "GlobalMaxPool": Operator(lambda x: x.amax(list(range(2, x.dim())), keepdim=True)),
    "GridSample": Operator(_sample_grid),
    "GroupNormalization": Operator(_apply_group_norm),
    "InstanceNormalization": Operator(
        lambda x, scale, bias, epsilon=1e-5: F.instance_norm(x, weight=scale, bias=bias, eps=epsilon)
    ),
    "LayerNormalization": Operator(_apply_layer_norm),
    "MatMul": Operator(torch.matmul),
    "MaxPool": Operator(_apply_max_pool),
    "PRelu": Operator(_apply_prelu),
    "RMSNormalization": Operator(_apply_rms_norm),
    "Resize": Operator(_resize_tensor, 1),
}
