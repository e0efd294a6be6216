"""What `spgd` and `pgd0` share: a selection among the file's pixels, and its projection onto the L0 budget."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from segguard.attacks.base import Edit, Task
from segguard.attacks.white_box.batch import ImageBatch, create_edit, gather_planar_colors
from segguard.attacks.white_box.loop import BatchPerturbation
from segguard.attacks.white_box.selection import GroupTopK, rank_within_groups


class PixelSelection(BatchPerturbation):
    """Selects among the R pixels of the file that the model's resize reads, whose B×3×R colors are `clean`."""

    smooths_relu = False

    def __init__(self, batch: ImageBatch) -> None:
        self.batch = batch
        self._read_pixels = batch.view.get_read_pixels()
        self.clean = batch.pixel_format.to_levels(batch.images.index_select(2, self._read_pixels))
        limits = np.array([[task.regions.limit] for task in batch.tasks])
        caps = np.minimum([task.regions.caps for task in batch.tasks], limits)
        self._top_k = GroupTopK(batch, batch.cap_classes.index_select(1, self._read_pixels).long(), caps)
        self._limits = batch.to_device(limits)
        self._indices = torch.zeros_like(self._top_k.is_slot, dtype=torch.long)
        self.parameters = self._indices, gather_planar_colors(self.clean, self._indices), self._top_k.is_slot.clone()

    def project(self, priorities: Tensor, colors: Tensor) -> Tensor:
        """Give their `colors` to the pixels of highest non-negative priority that fit. Return them as a B×R mask."""
        indices = self._top_k.select(priorities)
        is_slot = self._top_k.is_slot
        is_selected = is_slot & (rank_within_groups((~is_slot).long(), priorities.gather(1, indices)) < self._limits)
        selected_colors = self.batch.pixel_format.quantize_levels(gather_planar_colors(colors, indices))
        for target, values in zip(self.parameters, (indices, selected_colors, is_selected), strict=True):
            target.copy_(values)
        return torch.zeros_like(priorities).scatter_add_(1, indices, is_selected.float())

    def backpropagate(self, gradient: Tensor) -> Tensor:
        """Turn the gradient at the network's inputs into that at the R pixels."""
        return self.batch.view.backpropagate_to_read_pixels(gradient.unflatten(2, self.batch.view.input_size)).flatten(
            2
        )

    def draw_samples(self, distribution: Callable[[Task], Tensor]) -> Tensor:
        """Draw from each image's own random stream."""
        return torch.stack([distribution(task) for task in self.batch.tasks])

    def apply(self) -> Tensor:
        indices, colors, is_selected = self.parameters
        return self.batch.apply_edits(self._read_pixels[indices], colors, is_selected)

    def create_proposal(self, row: int, *parameters: Tensor) -> Edit:
        indices, colors, is_selected = parameters
        return create_edit(self._read_pixels[indices], colors, is_selected, self.batch.pixel_format)
