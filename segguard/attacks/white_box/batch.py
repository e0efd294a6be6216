"""The images of one white-box search, stacked along a batch axis.

Shapes in this package: B images, C classes, and N pixels of the network's input. Colors are planar
(B×channels×N) levels from 0 to 255, and pixels are indexed row by row.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from segguard.attacks.base import Edit, Task
from segguard.attacks.regions import to_device
from segguard.utils.pixel_format import PixelFormat

BatchSearch = Iterator[Sequence[Task]]  # yields the queried tasks after each step


class ImageBatch:
    """`tasks` share one image size, threat model, list of target classes and query count."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        first = tasks[0]
        self.tasks = tasks
        self.view, self.device, self.budget = first.view, first.image.device, first.budget
        self.target_classes = first.focus
        self.pixel_format = first.pixel_format
        self.num_classes, self.cap_count = first.regions.num_classes, len(first.regions.caps)
        self.inputs = torch.stack([self.view.resize_image(task.image).flatten(0, 1).T for task in tasks])

    def __len__(self) -> int:
        return len(self.tasks)

    @cached_property
    def images(self) -> Tensor:
        """The clean files, as planar values."""
        return torch.stack([task.image for task in self.tasks]).flatten(1, 2).mT

    @cached_property
    def clean_predictions(self) -> Tensor:
        """The predicted class of each of the file's pixels."""
        return torch.stack([task.regions.labels.short() for task in self.tasks]).flatten(1)

    @cached_property
    def cap_classes(self) -> Tensor:
        """The index of the cap that each of the file's pixels counts against."""
        return torch.stack([task.regions.group.short() for task in self.tasks])

    def get_ground_truth(self, row: int) -> Tensor:
        """Return the annotation at the file's size, or the clean prediction if no pixel is annotated."""
        task = self.tasks[row]
        assert task.truth is not None
        return torch.where((task.truth >= 0).any(), task.truth, task.regions.labels)

    def sample_ground_truth(self, priority_classes: Sequence[int] = ()) -> Tensor:
        """Return the ground truth of the grid's cells. A priority class gets every cell in which it has a pixel."""
        priorities = np.full(self.num_classes + 1, -1, np.float32)  # the last entry is for ignored pixels
        priorities[list(priority_classes)] = priority_classes
        lookup, rows = self.to_device(priorities), []
        for ground_truth in map(self.get_ground_truth, range(len(self))):
            sampled = self.view.sample_on_grid(ground_truth)
            if priority_classes and sampled.shape != ground_truth.shape:
                pooled = F.adaptive_max_pool2d(lookup[ground_truth][None], self.view.grid)[0].long()
                sampled = torch.where(pooled >= 0, pooled, sampled)
            rows.append(sampled.flatten())
        return torch.stack(rows)

    def to_device(self, values: Any) -> Tensor:
        """Copy an array or nested lists to the device without synchronizing."""
        return to_device(np.array(values), self.inputs)

    def unflatten_images(self, inputs: Tensor) -> Tensor:
        """Return a B×h×w×channels view of B×channels×N `inputs`."""
        return inputs.unflatten(2, self.view.input_size).permute(0, 2, 3, 1)

    def apply_edits(self, pixels: Tensor, colors: Tensor, is_selected: Tensor) -> Tensor:
        """Return the inputs with each selected one of the file's B×M `pixels` set to its color."""
        clean_colors = self.pixel_format.to_levels(gather_planar_colors(self.images, pixels))
        changes = (colors - clean_colors) * is_selected[:, None]
        if self.view.downsamples:
            pixels, weights = self.view.compute_taps(pixels)
            pixels, changes = pixels.flatten(1), (changes[..., None] * weights[:, None]).flatten(2)
        return self.inputs.scatter_add(2, expand_channels(pixels, changes), changes)

    def gather_gradient(self, gradient: Tensor, pixels: Tensor) -> Tensor:
        """Turn a gradient at the inputs into the gradient at the file's B×M `pixels`."""
        if not self.view.downsamples:
            return gather_planar_colors(gradient, pixels)
        targets, weights = self.view.compute_taps(pixels)
        tap_gradients = gather_planar_colors(gradient, targets.flatten(1)).unflatten(2, weights.shape[1:])
        return (tap_gradients * weights[:, None]).sum(3)


def expand_channels(pixels: Tensor, colors: Tensor) -> Tensor:
    """Repeat B×M `pixels` for each channel of `colors`."""
    return pixels[:, None].expand(-1, colors.shape[1], -1)


def gather_planar_colors(colors: Tensor, pixels: Tensor) -> Tensor:
    return colors.gather(2, expand_channels(pixels, colors))


def create_edit(pixels: Tensor, colors: Tensor, is_selected: Tensor, pixel_format: PixelFormat) -> Edit:
    """Turn one row of the arguments of `apply_edits` into an attack's result."""
    (indices,) = is_selected.nonzero(as_tuple=True)
    return Edit(pixels[indices], pixel_format.to_values(colors.T[indices]))


def stack_padded(rows: Sequence[Tensor], length: int) -> Tensor:
    """Stack tensors whose last axes differ, padded with zeros to `length`."""
    return torch.stack([F.pad(row, (0, length - row.shape[-1])) for row in rows])
