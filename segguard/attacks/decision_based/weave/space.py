"""Weave's perturbation space: the pixels that it may change, the budget projection, and sampling of locations.

Weave changes pixels of the network's input. One costs the file pixels that the resize reads for it: fourfold bilinear
downsampling reads 2×2 of every 4×4. Without downsampling, input pixels are file pixels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from segguard.attacks.base import Edit, Task, gather_colors
from segguard.attacks.colors import get_channel_bits, list_basic_colors, list_extreme_colors
from segguard.attacks.regions import apportion, argsort_by_group, to_device
from segguard.models.inference.view import AxisDownsampler

MAX_INT32_COLOR_COUNT = 16  # with more colors, the packed pixels of the largest image need 64 bits
MIN_INPUT_PIXELS = 8  # each changes fewer file pixels until the budget covers this many
MAX_LOCATIONS = 1 << 16  # a larger image is subsampled
LOCATIONS_PER_PIXEL = 2  # the minimum for each pixel of a class's budget, if the class is large enough


class PixelSet(NamedTuple):
    """Row-major indices of input pixels, and the index of each one's color in `list_extreme_colors`."""

    indices: Tensor
    colors: Tensor

    def select(self, positions: Tensor) -> PixelSet:
        return PixelSet(self.indices.index_select(0, positions), self.colors.index_select(0, positions))

    def pack(self, color_count: int) -> Tensor:
        """Return one integer for each pixel."""
        packed = self.colors.add(self.indices, alpha=color_count)
        return packed.int() if color_count <= MAX_INT32_COLOR_COUNT else packed

    @classmethod
    def unpack(cls, packed: Tensor, color_count: int) -> PixelSet:
        packed = packed.long()
        return cls(packed // color_count, packed % color_count)


def concatenate(*pixel_sets: PixelSet) -> PixelSet:
    return PixelSet(*map(torch.cat, zip(*pixel_sets, strict=True)))


class PerturbationSpace:
    """One image's input pixels, and its budget counted in them: `limit` in total, and `caps` for each class."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.height, self.width = task.view.input_size
        rows, columns = map(_get_source_lines, task.view.axes)
        self._compute_budget(rows, columns)
        while self.limit < MIN_INPUT_PIXELS and self._cost > 1:
            rows, columns = (lines[:, : (lines.shape[1] + 1) // 2] for lines in (rows, columns))
            self._compute_budget(rows, columns)
        self._caps = to_device(np.append(self.caps, 0), task.image)
        colors = list_extreme_colors(task.pixel_format)
        self.color_count = len(colors)
        self.basic_colors = to_device(list_basic_colors(task.pixel_format), task.image)
        self._colors = to_device(colors, task.image)
        bits, first_channels = np.unique(get_channel_bits(task.pixel_format), return_index=True)
        channel_weights = np.zeros(task.pixel_format.channel_count, int)
        channel_weights[first_channels] = 1 << bits
        self._channel_weights = to_device(channel_weights, task.image)  # in a color's index
        self._first_positions = torch.empty_like(self.classes, dtype=torch.int32)

    def _compute_budget(self, rows: Tensor, columns: Tensor) -> None:
        """Map each input pixel to the file's `rows` and `columns` that are listed for it."""
        regions, view = self._task.regions, self._task.view
        self._cost = rows.shape[1] * columns.shape[1]
        self.classes = regions.group
        if view.downsamples:
            row_starts, columns = (rows.T * view.size[1]).int().contiguous(), columns.T.int().contiguous()
            self._sources = (row_starts[:, None, :, None] + columns[None, :, None, :]).reshape(self._cost, -1)
            self.classes = _get_input_classes(regions.group, self._sources, mixed_class=len(regions.sizes))
        self.areas = torch.bincount(self.classes, minlength=len(regions.sizes) + 1)[:-1].cpu().numpy()
        self.caps = np.minimum(regions.caps // self._cost, self.areas)
        self.limit = min(regions.limit // self._cost, int(self.caps.sum()))

    def get_coordinates(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        rows = indices // self.width
        return rows, indices.sub(rows, alpha=self.width)

    def get_indices(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return the indices of the input pixels at these coordinates, clamped to the image."""
        return columns.clamp(0, self.width - 1).add_(rows.clamp(0, self.height - 1), alpha=self.width)

    def get_farthest_colors(self, indices: Tensor) -> Tensor:
        """Return the extreme color that differs most from each pixel's clean color."""
        file_pixels = self._sources[0].index_select(0, indices) if self._task.view.downsamples else indices
        is_dark = gather_colors(self._task.image, file_pixels) <= self._task.pixel_format.max_value // 2
        return (is_dark * self._channel_weights).sum(1)

    def create_edit(self, pixels: PixelSet) -> Edit:
        file_pixels, colors = pixels.indices, self._colors.index_select(0, pixels.colors)
        if self._task.view.downsamples:
            file_pixels = self._sources.index_select(1, pixels.indices).T.flatten().long()
            colors = colors.repeat_interleave(self._cost, dim=0)
        return Edit(file_pixels, colors)

    def project(self, indices: Tensor, priority: Tensor) -> Tensor:
        """Return the positions in `indices` of the `limit` distinct pixels of highest priority within the caps.

        `indices` must contain a perturbation that spends the whole budget, so that there are enough.
        """
        classes = self.classes.index_select(0, indices)
        order = argsort_by_group(classes, priority)
        classes = classes.index_select(0, order)
        is_first = self._mark_first_occurrences(indices.index_select(0, order))
        counts = is_first.long()
        class_counts = torch.zeros_like(self._caps).scatter_add_(0, classes, counts)
        max_running_counts = class_counts.cumsum(0).sub_(class_counts).add_(self._caps)
        is_allowed = is_first & (counts.cumsum(0) <= max_running_counts.index_select(0, classes))
        priority = priority.index_select(0, order).masked_fill_(~is_allowed, -torch.inf)
        return order.index_select(0, priority.topk(self.limit, sorted=False).indices)

    def _mark_first_occurrences(self, indices: Tensor) -> Tensor:
        positions = torch.arange(len(indices), dtype=torch.int32, device=indices.device)
        self._first_positions.scatter_reduce_(0, indices, positions, "amin", include_self=False)
        return self._first_positions.index_select(0, indices) == positions


def _get_source_lines(axis: AxisDownsampler) -> Tensor:
    """Return the file's rows or columns that each input line reads: equally many for each, by falling weight."""
    median_count = int((axis.source_weights > 0).sum(1).median())
    disjoint_count = len(axis.targets) // len(axis.sources)
    return axis.sources[:, : min(median_count, disjoint_count)]


def _get_input_classes(labels: Tensor, sources: Tensor, mixed_class: int) -> Tensor:
    """Return each input pixel's class, or `mixed_class`, whose cap is 0, if its sources lie in several."""
    classes = labels.index_select(0, sources[0])
    for file_pixels in sources[1:]:
        classes.masked_fill_(labels.index_select(0, file_pixels) != classes, mixed_class)
    return classes


class LocationSampler:
    """Candidate locations for each class, drawn in proportion to the `quotas` that divide the budget."""

    def __init__(self, task: Task, space: PerturbationSpace, locations: list[np.ndarray], areas: np.ndarray) -> None:
        """`areas` are the input pixels of each class that its `locations` represent."""
        self._task, self._space, self._locations, self._areas = task, space, locations, areas
        # Where the total binds before the caps do, small classes get a larger fraction, since mIoU weighs all alike.
        self.quotas = apportion(space.limit, np.sqrt(areas), space.caps)
        self.density = float(np.average(self.quotas / np.maximum(areas, 1), weights=self.quotas))
        self.image_fraction = areas.sum() / space.areas.sum()

        # A slot is one pixel of the budget, so a uniform draw of slots draws the classes by their quotas.
        self._counts = counts = np.array([len(indices) for indices in locations])
        self._indices = to_device(np.concatenate(locations), task.image)
        self._slot_starts = to_device(np.repeat(np.cumsum(counts) - counts, self.quotas), task.image)
        self._slot_counts = to_device(np.repeat(counts, self.quotas).astype(float), task.image)

    @classmethod
    def cover_image(cls, task: Task, space: PerturbationSpace) -> LocationSampler:
        by_class = np.argsort(space.classes.short().cpu().numpy(), kind="stable")
        members = np.split(by_class, np.cumsum(space.areas))[:-1]  # pixels of mixed class come last
        subsampled_counts = np.ceil(space.areas * min(1, MAX_LOCATIONS / len(by_class))).astype(int)
        min_counts = np.minimum(LOCATIONS_PER_PIXEL * np.minimum(space.caps, space.limit), space.areas)
        counts = np.maximum(subsampled_counts, min_counts)
        locations = [task.rng.choice(*pair, replace=False) for pair in zip(members, counts, strict=True)]
        return cls(task, space, locations, space.areas)

    def restrict_to_class(self, target: int, tile_map: TileMap, radii: Sequence[int]) -> list[LocationSampler]:
        """Return, for each radius in tiles, a sampler of the locations within it of the class `target`."""
        if not len(self._locations[target]):
            return [self]
        tiles = np.split(tile_map.tiles.take(self._indices).cpu().numpy(), np.cumsum(self._counts)[:-1])
        is_outside = np.ones(tile_map.shape, bool)
        is_outside.flat[tiles[target]] = False
        tile_distances = np.ceil(distance_transform_edt(is_outside)).astype(np.int16).ravel()
        distances = [tile_distances[class_tiles] for class_tiles in tiles]
        nearest_first = [
            indices[np.argsort(class_distances, kind="stable")]
            for indices, class_distances in zip(self._locations, distances, strict=True)
        ]
        near_counts = ([np.count_nonzero(values <= radius) for values in distances] for radius in radii)
        return [
            self._truncate_locations(nearest_first, np.array(near) / np.maximum(self._counts, 1))
            for near in near_counts
        ]

    def _truncate_locations(self, ordered: list[np.ndarray], fractions: np.ndarray) -> LocationSampler:
        """Keep the first `fractions` of each class's locations, and more where a class's quota needs more."""
        areas = np.maximum(fractions * self._areas, np.minimum(self._areas, 1))
        quotas = apportion(self._space.limit, np.sqrt(areas), self._space.caps)
        areas = np.clip(LOCATIONS_PER_PIXEL * quotas, areas, self._areas)
        counts = np.ceil(areas / np.maximum(self._areas, 1) * self._counts).astype(int)
        locations = [indices[:count] for indices, count in zip(ordered, counts, strict=True)]
        return LocationSampler(self._task, self._space, locations, areas)

    def sample_locations(self, count: int) -> Tensor:
        slots = sample_integers(self._task, self._space.limit, count)
        ranks = (self._task.uniform(count) * self._slot_counts.index_select(0, slots)).long()
        return self._indices.index_select(0, self._slot_starts.index_select(0, slots) + ranks)

    def fill_budget(self) -> Tensor:
        """Return distinct locations that spend the whole budget."""
        by_class = [indices[:quota] for indices, quota in zip(self._locations, self.quotas, strict=True)]
        return to_device(np.concatenate(by_class), self._indices)


class TileMap(NamedTuple):
    """A division of the input into `shape` rows and columns of tiles."""

    shape: tuple[int, int]
    tiles: Tensor  # the row-major index of each input pixel's tile


def create_tile_map(size: Sequence[int], shape: tuple[int, int], device: torch.device) -> TileMap:
    rows, columns = (torch.arange(side, device=device) * count // side for side, count in zip(size, shape, strict=True))
    return TileMap(shape, (rows[:, None] * shape[1] + columns).flatten())


def sample_integers(task: Task, bound: int, *shape: int) -> Tensor:
    return torch.randint(bound, shape, generator=task.generator, device=task.image.device)
