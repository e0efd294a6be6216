"""Coordinate and gradient transforms between an image's resolution and the network's."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from segguard.models.inference.pipeline import Size
from segguard.utils.pixel_format import RGB8, PixelFormat

MIN_WEIGHT = 1e-6  # a weight below this is rounding error


class AxisDownsampler:
    """`F.interpolate`'s bilinear downsampling along one axis, as a table that can be applied to single pixels."""

    def __init__(self, length: int, input_length: int, antialias: bool, device: torch.device) -> None:
        scale = length / input_length
        targets, weights = _compute_axis_taps(length, input_length, filter_radius=scale if antialias else 1)
        sources, source_weights = _compute_axis_sources(targets[:, 0], weights[:, 0], input_length)
        self.targets = targets.to(device)  # length × k: the input positions that read each image position
        self.weights = weights.to(device)  # length × k, in descending order
        self.sources = sources.to(device)  # input_length × k: the image positions nearest to each input position
        self.source_weights = source_weights.to(device)  # input_length × k, in descending order
        self.read_positions = weights.any(1).nonzero()[:, 0].to(device)  # the image positions with non-zero weight
        self._read_taps = list(
            zip(self.targets[self.read_positions].T, self.weights[self.read_positions].T, strict=True)
        )

    def compute_mixing_matrix(self) -> Tensor:
        """Return the matrix of nearest-neighbor upsampling followed by this downsampling."""
        matrix = self.weights.new_zeros(len(self.sources), len(self.sources))
        return matrix.index_put_((self.targets, self.targets[:, :1]), self.weights, accumulate=True)

    def backpropagate(self, gradient: Tensor) -> Tensor:
        """Map a gradient over input positions, on the last axis, to a gradient over `read_positions`."""
        first, *others = (gradient.index_select(-1, targets) * weights for targets, weights in self._read_taps)
        return sum(others, first)


def _compute_axis_taps(length: int, input_length: int, filter_radius: float) -> tuple[Tensor, Tensor]:
    """Return the two nearest input positions of each image position, and their triangle-filter weights."""
    scale = length / input_length
    centers = (torch.arange(length, dtype=torch.float64) + 0.5) / scale
    nearest = centers.long()
    second = torch.where(centers - nearest < 0.5, nearest - 1, nearest + 1)
    targets = torch.stack([nearest, second], dim=1)
    weights = 1 - (centers[:, None] - targets - 0.5).abs() * scale / filter_radius
    weights = weights * ((weights > MIN_WEIGHT) & (targets >= 0) & (targets < input_length))
    targets = targets.clamp(0, input_length - 1)
    totals = weights.new_zeros(input_length).index_add(0, targets.flatten(), weights.flatten())
    return _drop_empty_columns(targets, (weights / totals[targets]).float())


def _compute_axis_sources(nearest: Tensor, weights: Tensor, input_length: int) -> tuple[Tensor, Tensor]:
    """Return the image positions nearest to each input position, and their weights."""
    inputs = torch.arange(input_length)
    starts = torch.searchsorted(nearest.contiguous(), inputs)
    ends = torch.searchsorted(nearest.contiguous(), inputs, right=True)
    sources = starts[:, None] + torch.arange(math.ceil(len(nearest) / input_length))
    is_valid = sources < ends[:, None]
    sources = torch.where(is_valid, sources, starts[:, None])
    sorted_weights, order = (weights[sources] * is_valid).sort(dim=1, descending=True, stable=True)
    return _drop_empty_columns(sources.gather(1, order), sorted_weights)


def _drop_empty_columns(positions: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    is_used = weights.any(0)
    return positions[:, is_used], weights[:, is_used]


class View:
    """Relates three resolutions of one image. Pixel and cell indices are row-major.

    `size` is the image's, at which budgets apply and metrics are computed. `input_size` is the network's, but at most
    `size`. `grid` is the resolution of the responses to queries, and at most `input_size`.
    """

    def __init__(
        self,
        size: Size,
        device: torch.device,
        input_size: Size | None = None,
        grid: Size | None = None,
        antialias: bool = False,
        pixel_format: PixelFormat = RGB8,
        filter_threshold: float | None = None,
    ) -> None:
        self.pixel_format = pixel_format
        self.filter_threshold = filter_threshold  # of the model's input filter, to which attacks adapt
        self.size = size
        self.input_size = input_size or size
        self.grid = grid or self.input_size
        self._antialias = antialias
        self._rows = AxisDownsampler(size[0], self.input_size[0], antialias, device)
        self._columns = AxisDownsampler(size[1], self.input_size[1], antialias, device)
        self._cell_rows = _compute_nearest_indices(size[0], self.grid[0], device)
        self._cell_columns = _compute_nearest_indices(size[1], self.grid[1], device)
        self._center_rows = _compute_nearest_indices(self.grid[0], size[0], device)
        self._center_columns = _compute_nearest_indices(self.grid[1], size[1], device)

    @property
    def downsamples(self) -> bool:
        return self.input_size != self.size

    @property
    def mixes_input_pixels(self) -> bool:
        """Whether any image pixel contributes to two input pixels."""
        return any(axis.targets.shape[1] > 1 for axis in self.axes)

    @property
    def min_source_pixel_count(self) -> int:
        """The minimum number of image pixels that contribute to an input pixel with over half the maximum weight."""
        axis_weights = self._rows.source_weights, self._columns.source_weights
        rows, columns = (int((weights > weights[:, :1] / 2).sum(1).min()) for weights in axis_weights)
        return rows * columns

    @property
    def axes(self) -> tuple[AxisDownsampler, AxisDownsampler]:
        """The downsamplers of the rows and of the columns."""
        return self._rows, self._columns

    def resize_image(self, image: Tensor) -> Tensor:
        """Return an H×W×C image at `input_size`, as floating-point levels."""
        if not self.downsamples:
            return self.pixel_format.to_levels(image)
        planes = self.pixel_format.to_levels(image[None].permute(0, 3, 1, 2))
        resized = F.interpolate(planes, self.input_size, mode="bilinear", antialias=self._antialias)
        return resized[0].permute(1, 2, 0).contiguous()

    def apply_pixel_changes(self, resized: Tensor, image: Tensor, pixels: Tensor, colors: Tensor) -> Tensor:
        """Given `resize_image(image)`, return the resize of `image` with n distinct `pixels` set to n×C `colors`."""
        levels = self.pixel_format.to_levels(colors)
        if not self.downsamples:
            return resized.flatten(0, 1).index_copy(0, pixels, levels).view_as(resized)
        changes = levels - self.pixel_format.to_levels(image.flatten(0, 1).index_select(0, pixels))
        targets, weights = self.compute_taps(pixels)
        weighted_changes = weights[:, :, None] * changes[:, None]
        return resized.flatten(0, 1).index_add(0, targets.flatten(), weighted_changes.flatten(0, 1)).view_as(resized)

    def backpropagate_to_pixels(self, gradient: Tensor, pixels: Tensor) -> Tensor:
        """Map an h×w×C gradient at `input_size` to the n×C gradient at the image's `pixels`."""
        targets, weights = self.compute_taps(pixels)
        tap_gradients = gradient.flatten(0, 1).index_select(0, targets.flatten())
        return (tap_gradients.unflatten(0, targets.shape) * weights[:, :, None]).sum(1)

    def get_read_pixels(self) -> Tensor:
        """Return the indices of all image pixels that the resize reads."""
        return _ravel_indices(self._rows.read_positions[None], self._columns.read_positions[None], self.size)[0]

    def backpropagate_to_read_pixels(self, gradient: Tensor) -> Tensor:
        """Map a …×h×w gradient at `input_size` to the gradient at the rows and columns that the resize reads."""
        return self._rows.backpropagate(self._columns.backpropagate(gradient).mT).mT if self.downsamples else gradient

    def get_source_pixels(self, input_pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the n×k image pixels nearest to each of n input pixels, and their n×k weights.

        No image pixel has a weight for two input pixels. Short rows are padded with entries of weight 0.
        """
        rows, columns = _unravel_indices(input_pixels, self.input_size)
        pixels = _ravel_indices(self._rows.sources[rows], self._columns.sources[columns], self.size)
        return pixels, _compute_outer_products(self._rows.source_weights[rows], self._columns.source_weights[columns])

    def upsample_values(self, values: Tensor) -> Tensor:
        """Upsample h×w×… values at `input_size` to H×W×… by nearest neighbor."""
        if not self.downsamples:
            return values
        return values.index_select(1, self._columns.targets[:, 0]).index_select(0, self._rows.targets[:, 0])

    def sample_on_grid(self, values: Tensor) -> Tensor:
        """Sample an H×W map at the cell centers of `grid`."""
        if self.grid == self.size:
            return values
        return values.index_select(0, self._center_rows).index_select(1, self._center_columns)

    def get_cell_indices(self, pixels: Tensor) -> Tensor:
        """Return the index of the grid cell that contains each of the image's `pixels`."""
        rows, columns = _unravel_indices(pixels, self.size)
        return self._cell_rows[rows] * self.grid[1] + self._cell_columns[columns]

    def get_input_coordinates(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the row and column of the input pixel that contains each of the image's `pixels`."""
        rows, columns = _unravel_indices(pixels, self.size)
        return self._rows.targets[rows, 0], self._columns.targets[columns, 0]

    def compute_taps(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the n×k input pixels that read each of the image's `pixels`, and their n×k weights."""
        rows, columns = _unravel_indices(pixels, self.size)
        targets = _ravel_indices(self._rows.targets[rows], self._columns.targets[columns], self.input_size)
        return targets, _compute_outer_products(self._rows.weights[rows], self._columns.weights[columns])


def _compute_nearest_indices(length: int, target_length: int, device: torch.device) -> Tensor:
    """For each of `length` positions, return the one of `target_length` positions that contains its center."""
    return (2 * torch.arange(length, device=device) + 1) * target_length // (2 * length)


def _unravel_indices(pixels: Tensor, size: Size) -> tuple[Tensor, Tensor]:
    rows = pixels // size[1]
    return rows, pixels - rows * size[1]


def _ravel_indices(rows: Tensor, columns: Tensor, size: Size) -> Tensor:
    return (rows[..., None] * size[1] + columns[..., None, :]).flatten(-2)


def _compute_outer_products(row_weights: Tensor, column_weights: Tensor) -> Tensor:
    return (row_weights[..., None] * column_weights[..., None, :]).flatten(-2)
