"""Upsampling a network's outputs to labels without computing every class's scores at the full size.

Upsampling, window averaging and unpadding are separable and have non-negative weights. So a pixel whose source
positions all have the same argmax has that argmax too, and its scores are not needed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

BAND_WIDTH_RANGE = (4, 16)  # the minimum and maximum side of a block, in pixels
MAX_CHUNK_SCORES = 1 << 21  # per chunk, to fit in the CPU cache
AXIS_CACHE_SIZE = 8
MAX_TRANSPOSED_CLASSES = 32  # above this, transposing channels-last scores costs more than it saves
TRANSPOSE_CHUNK_PIXELS = 64  # to fit in the CPU cache


@dataclass(frozen=True)
class AxisMapping:
    """The linear map from output positions to `target` positions along one axis."""

    output: int  # the length of one window's output
    window: int
    starts: tuple[int, ...]  # of the windows in the padded input
    unpadded: range
    target: int
    align_corners: bool  # from the output to the window
    restore_align_corners: bool  # from the window to the target

    def is_direct_resize(self, cell_count: int) -> bool:
        """Return whether one resize of the output gives the scores at the centers of `cell_count` cells."""
        is_single_window = len(self.starts) == 1 and len(self.unpadded) == self.window
        return is_single_window and (
            cell_count == self.output or not (self.align_corners or self.restore_align_corners)
        )


def argmax_classes(scores: Tensor) -> Tensor:
    """Return `scores.argmax(1)`. On a CPU, max pooling is several times faster, since it vectorizes over pixels."""
    num_classes, by_class = scores.shape[1], scores.flatten(2)
    is_channels_last = by_class.stride(1) == 1
    if scores.device.type != "cpu" or not scores.numel() or (is_channels_last and num_classes > MAX_TRANSPOSED_CLASSES):
        return scores.max(1).indices
    if is_channels_last and scores.numel() % (TRANSPOSE_CHUNK_PIXELS * num_classes) == 0:
        by_class = by_class.mT.reshape(-1, TRANSPOSE_CHUNK_PIXELS, num_classes).mT
    pixels_as_channels = by_class.contiguous().unsqueeze(2).permute(0, 3, 1, 2)
    _, indices = F.max_pool2d(pixels_as_channels, (num_classes, 1), return_indices=True)
    return indices.reshape(len(scores), *scores.shape[2:])


def sample_scores(outputs: Tensor, rows: AxisMapping, columns: AxisMapping, grid: tuple[int, int]) -> Tensor:
    """Return the scores at the cell centers of `grid`, given the outputs for `Pipeline.prepare_windows`."""
    row_weights = _compute_cell_weights(rows, grid[0], outputs.device)
    column_weights = _compute_cell_weights(columns, grid[1], outputs.device)
    return row_weights.T @ _tile_outputs(outputs, rows, columns) @ column_weights


def upsample_labels(outputs: Tensor, rows: AxisMapping, columns: AxisMapping) -> Tensor:
    """Return the argmax at each target pixel. Scores are computed only for blocks whose sources disagree."""
    row_bands, column_bands = _build_bands(rows), _build_bands(columns)
    tiled_outputs = _tile_outputs(outputs, rows, columns)
    labels = torch.empty((len(tiled_outputs), rows.target, columns.target), dtype=torch.long)
    for index, scores in enumerate(tiled_outputs):
        blocks = _label_blocks(scores, row_bands, column_bands)
        labels[index] = blocks.flatten(2).flatten(0, 1)[row_bands.target_slice, column_bands.target_slice]
    return labels


def _tile_outputs(outputs: Tensor, rows: AxisMapping, columns: AxisMapping) -> Tensor:
    """Arrange the outputs of each image's windows in one tiled map."""
    by_window = outputs.float().unflatten(0, (len(rows.starts), len(columns.starts), -1))
    return by_window.permute(2, 3, 0, 4, 1, 5).flatten(4).flatten(2, 3)


@lru_cache(AXIS_CACHE_SIZE)
def _compute_cell_weights(mapping: AxisMapping, cell_count: int, device: torch.device) -> Tensor:
    return _interpolate_rows(_compute_axis_weights(mapping), cell_count, align_corners=False).to(device)


def _compute_axis_weights(mapping: AxisMapping) -> Tensor:
    """Return the weight of each tiled-output position (row) for each target position (column)."""
    in_window = _interpolate_rows(torch.eye(mapping.output), mapping.window, mapping.align_corners)
    last = mapping.starts[-1]
    in_padded = torch.cat([F.pad(in_window, (start, last - start)) for start in mapping.starts])
    averaged = in_padded / in_padded.sum(0)
    unpadded = averaged[:, mapping.unpadded.start : mapping.unpadded.stop]
    return _interpolate_rows(unpadded, mapping.target, mapping.restore_align_corners)


def _interpolate_rows(rows: Tensor, length: int, align_corners: bool) -> Tensor:
    return F.interpolate(rows[None], length, mode="linear", align_corners=align_corners)[0]


@dataclass(frozen=True)
class _Bands:
    """An axis's target positions in n bands of equal width, each of which reads k tiled-output positions."""

    sources: Tensor  # n×k
    weights: Tensor  # n×width×k
    target_slice: slice  # the first and the last band extend beyond the target


@lru_cache(AXIS_CACHE_SIZE)
def _build_bands(mapping: AxisMapping) -> _Bands:
    scale = mapping.window / mapping.output * mapping.target / len(mapping.unpadded)
    width = min(max(round(scale), BAND_WIDTH_RANGE[0]), BAND_WIDTH_RANGE[1])
    offset = -round(scale / 2) % width  # aligns bands between output centers, which minimizes k
    count = -(-(offset + mapping.target) // width)
    positions = (torch.arange(count * width) - offset).clamp(0, mapping.target - 1)
    weights = _compute_axis_weights(mapping).T[positions].unflatten(0, (count, width))
    totals = weights.sum(1)
    max_weights, sources = totals.topk(int(totals.count_nonzero(1).max()))
    weights = weights.gather(2, sources[:, None].expand(-1, width, -1))
    sources = torch.where(max_weights > 0, sources, sources[:, :1])  # a zero-weight source must not cause disagreement
    return _Bands(sources, weights, slice(offset, offset + mapping.target))


def _label_blocks(scores: Tensor, rows: _Bands, columns: _Bands) -> Tensor:
    """Turn C×h×w scores into labels, indexed by row band, row, column band and column."""
    min_labels, max_labels = _compute_label_range(argmax_classes(scores[None])[0].short(), rows, columns)
    height, width = rows.weights.shape[1], columns.weights.shape[1]
    blocks = (
        min_labels.repeat_interleave(width, 1).repeat_interleave(height, 0).view(len(min_labels), height, -1, width)
    )
    row, column = (min_labels != max_labels).nonzero().unbind(1)
    if len(row):
        labels = [argmax_classes(chunk).short() for chunk in _score_blocks(scores, rows, columns, row, column)]
        blocks[row, :, column] = torch.cat(labels).view(-1, height, width)
    return blocks


def _compute_label_range(labels: Tensor, rows: _Bands, columns: _Bands) -> tuple[Tensor, Tensor]:
    """Return the minimum and maximum label among each block's sources."""
    min_labels = max_labels = labels
    for bands in (rows, columns):
        min_labels = min_labels[bands.sources.T].amin(0).T.contiguous()
        max_labels = max_labels[bands.sources.T].amax(0).T.contiguous()
    return min_labels, max_labels


def _score_blocks(scores: Tensor, rows: _Bands, columns: _Bands, row: Tensor, column: Tensor) -> Iterator[Tensor]:
    """Yield the scores of the blocks in these bands, a chunk at a time, indexed by pixel row, class and column."""
    class_count, height, width = len(scores), rows.weights.shape[1], columns.weights.shape[1]
    sources = scores.permute(1, 2, 0)[rows.sources[row][:, :, None], columns.sources[column][:, None]]
    sources = sources.mT.flatten(1, 2)  # indexed by block, source row and class, and source column
    chunk_size = max(1, MAX_CHUNK_SCORES // (height * width * class_count))
    chunks = (values.split(chunk_size) for values in (sources, rows.weights[row], columns.weights.mT[column]))
    for chunk, row_weights, column_weights in zip(*chunks, strict=True):
        source_rows = (chunk @ column_weights).view(len(chunk), -1, class_count * width)
        yield (row_weights @ source_rows).view(-1, class_count, width)
