"""The L0 perturbation. Like sPGD (Zhong and Liu, arXiv 2405.05075), one gradient both selects pixels and colors them.

Each step keeps the selected pixels with the highest estimated gain, and swaps the others for the best new ones. A new
pixel starts one step from its clean color. The gradient predicts the effect of such a step far better than that of an
extreme color, which a hardened network has often learned to ignore.
"""

import math
from collections.abc import Callable, Container, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from segguard.attacks.base import Edit
from segguard.attacks.white_box.batch import ImageBatch, create_edit, expand_channels, gather_planar_colors
from segguard.attacks.white_box.loop import TINY, BatchPerturbation, StageSchedule, assign_where
from segguard.attacks.white_box.losses import sum_by_group
from segguard.attacks.white_box.selection import GroupTopK, rank_within_groups
from segguard.models.inference.input_filter import compute_medians
from segguard.models.inference.pipeline import Size

MAX_AMPLITUDE = 255
FILTER_AMPLITUDE = 0  # stands for the largest amplitude that the model's declared input filter passes
MOMENTUM = 0.7
SWAP_FRACTIONS = 0.6, 0.03  # of the selected pixels, in a stage's first and last step
MIN_SWAPPED_PIXELS = 2  # input pixels in that last step; with fewer, most queries would repeat the previous one
RESTART_SWAP_FRACTIONS = 0.35, 0.1  # in a stage that starts from a best candidate
COLOR_STEP = 51  # in levels
OFF_PEAK_WEIGHT = 1e-3  # of a pixel beside a better one, whose effect it would repeat
PHASE_PERIOD = 4  # the stride of a typical network's first layers
PHASE_EXPONENT = 0.5  # a higher one is stronger on a vulnerable network, but weaker on a hardened one
SHORTLIST_SURPLUS = 1.25  # an input pixel on a class border reads pixels that count against another cap
MIN_RETAINED_GAIN = 1e-9
JITTER = 0.01  # scatters the first selection where gains are equal, as in a uniform region
RETAINED_PRIORITY = 2.0**60  # multiplies the score of a retained pixel
SAMPLED_ROUNDINGS = 64  # random offsets drawn ahead for each row, and used in turn


class Style(NamedTuple):
    """Pixels form blocks of one color, at most `amplitude` levels from the local median."""

    block_shape: Size = (1, 1)
    amplitude: int = MAX_AMPLITUDE


class SparsePerturbation(BatchPerturbation):
    """Selects among the network's input pixels. Each costs the file's pixels that the resize reads for it.

    The input pixels can be divided into regions, each of which has the whole budget. At first there is one.
    """

    def __init__(self, batch: ImageBatch) -> None:
        self.batch = batch
        self._view = batch.view
        self._caps = np.stack([np.minimum(task.regions.caps, task.regions.limit) for task in batch.tasks])
        self.limits = np.array([task.regions.limit for task in batch.tasks])
        self._has_class_caps = np.array(
            [(np.minimum(task.regions.sizes, task.regions.limit) > task.regions.caps).any() for task in batch.tasks]
        )
        self._device_caps = batch.to_device(self._caps)
        all_pixels = torch.arange(batch.inputs.shape[2], device=batch.device)
        self._sources, self._source_weights = self._view.get_source_pixels(all_pixels)
        self._input_classes = batch.cap_classes[:, self._sources[:, 0]].long()
        self._direction = torch.zeros_like(batch.inputs)  # a running sum of gradients
        self._gain = torch.zeros_like(batch.inputs[:, 0])  # and of what each pixel's color adds to the loss
        self.optimizer_state = self._direction, self._gain
        first_fraction, last_fraction = SWAP_FRACTIONS
        min_fractions = MIN_SWAPPED_PIXELS * self._view.min_source_pixel_count / self.limits.clip(1)
        last_fractions = batch.to_device(min_fractions.clip(last_fraction, first_fraction)[:, None]).float()
        self.swap_fractions = torch.full_like(last_fractions, first_fraction), last_fractions
        self._roundings = batch.to_device([task.rng.random(SAMPLED_ROUNDINGS, np.float32) for task in batch.tasks])
        self._phases = [
            F.one_hot(torch.arange(side, device=batch.device) % PHASE_PERIOD, PHASE_PERIOD).float()
            for side in self._view.input_size
        ]
        rows, columns = (F.normalize(phases, p=1, dim=0) for phases in self._phases)
        self._phase_means = rows.T, columns  # these average each phase
        self._jitter = 1 + JITTER * torch.stack([task.uniform(len(all_pixels)) for task in batch.tasks])
        self.styles = [Style()] * len(batch)
        # Until a row gets another style, these take no map, which saves memory and operations in every step.
        self._blocks: Tensor | None = None  # B×N, the index of each pixel's block
        self._median_range: Tensor | None = None
        self._color_range = self._gain.new_zeros(()), self._gain.new_full((), MAX_AMPLITUDE)  # broadcast to B×C×N
        self.divide_into_regions(torch.zeros_like(self._input_classes), self.limits[:, None])

    def divide_into_regions(self, regions: Tensor, max_counts: np.ndarray) -> None:
        """Take each input pixel's region, and the B×regions budgets in file pixels. This clears the selection."""
        batch, pixel_cost = self.batch, self._view.min_source_pixel_count
        self._regions = regions
        self.pixel_counts = batch.to_device(max_counts)  # what each region may select now
        surplus = SHORTLIST_SURPLUS if self._view.downsamples else 1
        group_caps = np.minimum(
            np.where(self._has_class_caps[:, None], self._caps, self.limits[:, None])[:, None], max_counts[..., None]
        )
        groups = regions * batch.cap_count + self._input_classes * batch.to_device(self._has_class_caps)[:, None]
        shortlist_sizes = np.ceil(surplus * group_caps / pixel_cost).astype(int).reshape(len(batch), -1)
        self._shortlist = GroupTopK(batch, groups, shortlist_sizes)
        self.slot_counts = self._shortlist.slot_counts
        is_slot = self._shortlist.is_slot
        self._input_pixels = torch.zeros_like(is_slot, dtype=torch.long)
        self._colors = self._gain.new_zeros(len(batch), batch.pixel_format.channel_count, is_slot.shape[1])
        self._is_selected = is_slot.new_zeros(len(batch), self._sources.shape[1], is_slot.shape[1])  # each source
        self.parameters = self._input_pixels, self._colors, self._is_selected

    def set_style(self, row: int, style: Style) -> None:
        self.styles[row] = style
        self._apply_style(row, *style)

    def _apply_style(self, row: int, block_shape: Size, amplitude: int) -> None:
        self._set_amplitude(row, amplitude)
        self._set_block_shape(row, block_shape)

    def _set_amplitude(self, row: int, amplitude: int) -> None:
        levels = self._convert_amplitude(row, amplitude)
        if amplitude < MAX_AMPLITUDE and self._median_range is None:
            self._median_range = _compute_median_range(self.batch)
            lower, upper = (bound.expand_as(self._direction).clone() for bound in self._color_range)
            self._color_range = lower, upper
        if self._median_range is not None:
            for bound, median, sign in zip(self._color_range, self._median_range, (-1, 1), strict=True):
                torch.clamp(median[row] + sign * levels, 0, MAX_AMPLITUDE, out=bound[row])

    def _set_block_shape(self, row: int, block_shape: Size) -> None:
        if block_shape != (1, 1) and self._blocks is None:
            self._blocks = torch.arange(self._gain.shape[1], device=self.batch.device).repeat(len(self.batch), 1)
        if self._blocks is not None:
            rows, columns = (
                torch.arange(side, device=self.batch.device) // step
                for side, step in zip(self._view.input_size, block_shape, strict=True)
            )
            self._blocks[row] = (rows[:, None] * len(columns) + columns).flatten()

    def _convert_amplitude(self, row: int, amplitude: int) -> float:
        """Return a style's amplitude in levels."""
        pixel_format, threshold = self.batch.pixel_format, self._view.filter_threshold
        if amplitude == FILTER_AMPLITUDE and threshold is not None:
            return math.floor(threshold * pixel_format.values_per_level) / pixel_format.values_per_level
        return amplitude * (1 if amplitude == MAX_AMPLITUDE else pixel_format.measure_contrast(self.batch.inputs[row]))

    def set_swap_fractions(self, fractions: tuple[float, float]) -> None:
        for target, value in zip(self.swap_fractions, fractions, strict=True):
            target.fill_(value)

    def restart(self, is_restarted: Tensor, parameters: Sequence[Tensor]) -> None:
        super().restart(is_restarted, parameters)
        for fractions, value in zip(self.swap_fractions, RESTART_SWAP_FRACTIONS, strict=True):
            fractions.masked_fill_(is_restarted[:, None], value)

    def initialize(self, gradient: Tensor, retained: Sequence[Sequence[list[Tensor]]] = ()) -> None:
        """Start along the clean gradient. `retained` has each row's earlier parameters, which have priority."""
        self._direction.copy_(_normalize_gradient(self._sum_over_blocks(gradient)))
        self.reselect(range(len(self.batch)), retained)

    def reselect(self, rows: Container[int], retained: Sequence[Sequence[list[Tensor]]] = ()) -> None:
        """In these rows, select all pixels again by the accumulated gradient, with non-maximum suppression."""
        is_reselected = self.batch.to_device([row in rows for row in range(len(self.batch))])
        direction = F.normalize(self._sum_over_blocks(self._direction), dim=(1, 2), eps=TINY)
        colors = torch.where(direction <= 0, *self._color_range)
        gain = self._sum_over_blocks((direction * (colors - self.batch.inputs)).sum(1) * self._jitter)
        scores = self._sum_over_blocks(self._suppress_non_maxima(gain))
        for row, selections in enumerate(retained):
            for input_pixels, retained_colors, _ in selections:
                scores[row].index_fill_(0, input_pixels, RETAINED_PRIORITY)
                colors[row].index_copy_(1, input_pixels, retained_colors)
        values = (direction, gain, *self._project(scores, colors))
        for target, value in zip((*self.optimizer_state, *self.parameters), values, strict=True):
            assign_where(target, is_reselected, value)

    def project_occlusion(self, priorities: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the parameters that select the highest B×N `priorities`, one color step from the clean image."""
        return self._project(priorities, self._step_clean_colors().clamp_(0, MAX_AMPLITUDE))

    def occlude(self, is_occluded: Mapping[int, bool], occlusion: Sequence[Tensor]) -> None:
        """Restart the flagged rows from `occlusion`, where only colors change. Others listed return to their style."""
        for row, flag in is_occluded.items():
            self._apply_style(row, *(Style() if flag else self.styles[row]))
        is_restarted = self.batch.to_device([is_occluded.get(row, False) for row in range(len(self.batch))])
        self.restart(is_restarted, occlusion)
        for fractions in self.swap_fractions:
            fractions.masked_fill_(is_restarted[:, None], TINY)

    def get_slot_regions(self) -> Tensor:
        return self._regions.gather(1, self._input_pixels)

    def apply(self) -> Tensor:
        pixels = self._sources[self._input_pixels].mT.flatten(1)
        colors = self._colors.repeat(1, 1, self._sources.shape[1])
        return self.batch.apply_edits(pixels, colors, self._is_selected.flatten(1))

    def create_proposal(self, row: int, *parameters: Tensor) -> Edit:
        input_pixels, colors, is_selected = parameters
        pixels = self._sources[input_pixels].T.flatten()
        return create_edit(
            pixels, colors.repeat(1, self._sources.shape[1]), is_selected.flatten(), self.batch.pixel_format
        )

    def update(self, gradient: Tensor, scores: Tensor, schedule: StageSchedule) -> None:
        is_current = self._is_selected.any(1)
        colors = self._accumulate_gradient(gradient, is_current)
        neighborhood_gain = self._combine_neighbors(self._gain, torch.add)  # less noisy than a pixel's own
        gain = self._gain.add(neighborhood_gain, alpha=1 / 9)
        gain = self._sum_over_blocks(gain * self._compute_phase_weights()).clamp_min_(0)
        priorities = self._compute_priorities(gain, is_current, schedule)
        for target, values in zip(self.parameters, self._project(priorities, colors), strict=True):
            target.copy_(values)

    def _compute_priorities(self, gain: Tensor, is_current: Tensor, schedule: StageSchedule) -> Tensor:
        """Rank the retained ones of the current pixels first, and then all others by `gain`, which is overwritten."""
        current_gain = gain.gather(1, self._input_pixels) * is_current
        is_retained = self._select_retained(current_gain, is_current, schedule)
        # A dropped pixel is excluded, or the search could stall.
        gain.scatter_add_(1, self._input_pixels, -current_gain)
        priorities = self._sum_over_blocks(self._suppress_non_maxima(gain))
        retained_priorities = RETAINED_PRIORITY * (current_gain + MIN_RETAINED_GAIN)
        return priorities.scatter_add_(1, self._input_pixels, is_retained * retained_priorities)

    def _accumulate_gradient(self, gradient: Tensor, is_current: Tensor) -> Tensor:
        """Add a gradient to the running sums, and return the color that each input pixel should get."""
        gradient = _normalize_gradient(self._sum_over_blocks(gradient))
        torch.add(gradient, self._direction, alpha=MOMENTUM, out=self._direction)
        changes = (self._colors - gather_planar_colors(self.batch.inputs, self._input_pixels)) * is_current[:, None]
        colors = self._step_clean_colors()
        colors.scatter_add_(2, expand_channels(self._input_pixels, colors), changes).clamp_(*self._color_range)
        gain = self._sum_over_blocks((gradient * (colors - self.batch.inputs)).sum(1))
        torch.add(gain, self._gain, alpha=MOMENTUM, out=self._gain)
        return colors

    def _step_clean_colors(self) -> Tensor:
        """Move every clean color one step along the accumulated gradient, unclamped. A zero gradient darkens it."""
        return (self.batch.inputs - COLOR_STEP).add_(self._direction > 0, alpha=2 * COLOR_STEP)

    def _compute_swap_fractions(self, schedule: StageSchedule) -> Tensor:
        """Return, as B×regions, the fraction of the selected pixels that this step replaces."""
        first, last = self.swap_fractions
        return first * (last / first) ** schedule.progress

    def _select_retained(self, current_gain: Tensor, is_current: Tensor, schedule: StageSchedule) -> Tensor:
        """Keep the best pixels of each class. Gradients differ in size between classes, so each is ranked alone."""
        swap_fractions = self._compute_swap_fractions(schedule).repeat_interleave(self.batch.cap_count, dim=1)
        group_count = self.pixel_counts.shape[1] * self.batch.cap_count
        groups = self.get_slot_regions() * self.batch.cap_count + self._input_classes.gather(1, self._input_pixels)
        rounding = self._roundings.gather(1, schedule.positions.long() % SAMPLED_ROUNDINGS)
        retained_counts = (1 - swap_fractions) * sum_by_group(groups, is_current.float(), group_count) - rounding
        return is_current & (
            rank_within_groups(groups, current_gain, share_ties=True) < retained_counts.gather(1, groups)
        )

    def _project(self, priorities: Tensor, colors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the parameters that select the highest `priorities` within the class caps and the regions' counts."""
        priorities = priorities.clamp_min_(TINY)
        input_pixels = self._shortlist.select(priorities)
        slot_priorities = priorities.gather(1, input_pixels) * self._shortlist.is_slot
        scores = (slot_priorities[..., None] * self._source_weights[input_pixels]).flatten(1)
        regions = self._regions.gather(1, input_pixels).repeat_interleave(self._sources.shape[1], dim=1)
        if self._view.downsamples and self._has_class_caps.any():  # otherwise the shortlist is within the caps already
            classes = self.batch.cap_classes.gather(1, self._sources[input_pixels].flatten(1)).long()
            class_ranks = rank_within_groups(regions * self.batch.cap_count + classes, scores)
            scores = scores * (class_ranks < self._device_caps.gather(1, classes))
        is_selected = (scores > 0) & (rank_within_groups(regions, scores) < self.pixel_counts.gather(1, regions))
        is_selected = is_selected.unflatten(1, (-1, self._sources.shape[1])).mT
        selected_colors = self.batch.pixel_format.quantize_levels(gather_planar_colors(colors, input_pixels))
        return input_pixels, selected_colors, is_selected

    def _sum_over_blocks(self, values: Tensor) -> Tensor:
        """Replace B×N or B×channels×N values by their sum over each block."""
        if self._blocks is None:
            return values
        blocks = self._blocks if values.dim() == 2 else expand_channels(self._blocks, values)
        return torch.zeros_like(values).scatter_add_(-1, blocks, values).gather(-1, blocks)

    def _suppress_non_maxima(self, gain: Tensor) -> Tensor:
        return torch.where(gain == self._combine_neighbors(gain, torch.maximum), gain, OFF_PEAK_WEIGHT * gain)

    def _combine_neighbors(self, values: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Combine the values of each 3×3 neighborhood. On a CPU, this is several times as fast as pooling."""
        padded = F.pad(values.unflatten(1, self._view.input_size), (1, 1, 1, 1))
        rows = combine(combine(padded[:, :-2], padded[:, 1:-1]), padded[:, 2:])
        return combine(combine(rows[..., :-2], rows[..., 1:-1]), rows[..., 2:]).flatten(1)

    def _compute_phase_weights(self) -> Tensor:
        """Weight each pixel by the mean gain of its phase, the pixels that strided layers treat alike."""
        rows, columns = self._phases
        means = (
            self._phase_means[0] @ self._gain.unflatten(1, self._view.input_size) @ self._phase_means[1]
        ).clamp_min_(TINY)
        weights = (means / means.amax((1, 2), keepdim=True)) ** PHASE_EXPONENT
        return (rows @ weights @ columns.T).flatten(1)


def _normalize_gradient(gradient: Tensor) -> Tensor:
    """Take the square root of each pixel's norm, and scale to unit length, so that no spike dominates the sums."""
    norms = gradient.square().sum(1, keepdim=True).sqrt_()
    return gradient * (norms * norms.sum(2, keepdim=True)).clamp_min_(TINY).rsqrt_()


def _compute_median_range(batch: ImageBatch) -> Tensor:
    """Return 2×B×C×N 3×3 medians. Behind a declared filter, each pixel is set to black, and then to white."""
    images = batch.inputs.unflatten(2, batch.view.input_size)
    if batch.view.filter_threshold is None:
        return compute_medians(images).flatten(2).expand(2, -1, -1, -1)
    bounds = images.new_empty(2, *images.shape)
    for row, column in product(range(2), repeat=2):  # pixels that are 2 apart are outside each other's window
        for bound, color in zip(bounds, (0, MAX_AMPLITUDE), strict=True):
            changed = images.clone()
            changed[..., row::2, column::2] = color
            bound[..., row::2, column::2] = compute_medians(changed)[..., row::2, column::2]
    return bounds.flatten(3)
