"""The L0 perturbation of one stage of `hide`, with a region and a pixel count for each object."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from segguard.attacks.occlusion import compute_occlusion_priorities
from segguard.attacks.white_box.hide.objects import (
    Momentum,
    ObjectSearch,
    Selection,
    enumerate_objects,
    tabulate_objects,
)
from segguard.attacks.white_box.loop import StageSchedule, assign_where
from segguard.attacks.white_box.losses import sum_by_group
from segguard.attacks.white_box.relaxation import RelaxedPerturbation
from segguard.attacks.white_box.sparse import SparsePerturbation

INITIAL_INPUT_PIXELS = 16
GROWTH_STEPS, MIN_GROWTH = 5, 1.5  # an object's pixel count can grow to the whole budget in this many steps
MAX_SHRINKAGE, SHRINKAGE_DECAY = 0.4, 0.7  # of the smallest count that hid an object; it decays after each failure
SWAP_FRACTIONS = 0.12, 0.08
RELAXED_FRACTION = 2 / 3  # of an object's first stage, while the whole budget does not hide it
RELAXED_MISS_SCORE = -0.1  # a relaxed score below this ends the relaxation
ROLLBACK_MARGIN = 0.1  # of the clean margin: a candidate this much worse than the best is replaced by the best
MOMENTUM_PIXEL_COUNT = 4096  # stored for each object, since a whole map for each would not fit on the device
DISTANCE_SCALE = 16  # in input pixels: how fast the clean gradient, which is that of all objects, loses its weight

MISSED_SCORE = -0.02  # of the clean margin, so that the exact path's rounding does not restore the object


def _copy_slots(targets: Sequence[Tensor], is_copied: Tensor, sources: Sequence[Tensor]) -> None:
    """Copy the B×slots that `is_copied` selects between two sets of a `SparsePerturbation`'s parameters."""
    for target, source in zip(targets, sources, strict=True):
        torch.where(is_copied if target.dim() == 2 else is_copied[:, None], source, target, out=target)


class RegionTracker:
    """A best-candidate tracker in which each region of a sparse perturbation has its own best candidate."""

    def __init__(self, perturbation: SparsePerturbation) -> None:
        self._perturbation, self.slot_regions = perturbation, perturbation.get_slot_regions()
        self.parameters = [values.clone() for values in perturbation.parameters]
        self.scores = torch.full_like(perturbation.pixel_counts, torch.inf, dtype=torch.float32)

    def update(self, is_better: Tensor, scores: Tensor) -> None:
        assign_where(self.scores, is_better, scores)
        _copy_slots(self.parameters, is_better.gather(1, self.slot_regions), self._perturbation.parameters)

    def get_selection(self, row: int, region: int) -> Selection:
        """This synchronizes with the device."""
        *_, is_selected = self.parameters
        is_selected = is_selected[row] & (self.slot_regions[row] == region)
        (slots,) = is_selected.any(0).nonzero(as_tuple=True)
        parameters = [values[row].index_select(-1, slots) for values in self.parameters]
        return Selection(parameters, int(is_selected.sum()), float(self.scores[row, region]))


class ObjectPerturbation(RelaxedPerturbation):
    """Has one region for each object of a stage, and adapts each one's pixel count."""

    def assign_objects(self, searches: Sequence[Sequence[ObjectSearch]], clean_gradient: Tensor) -> None:
        """Start each object from its last stage's result, or else along the clean gradient near it."""
        batch, limits = self.batch, self.limits[:, None]
        distances, regions = map(torch.stack, zip(*map(self._find_nearest_objects, searches), strict=True))
        max_counts = limits * tabulate_objects(searches, lambda _: 1).astype(int)
        self.divide_into_regions(regions, max_counts)
        self._max_counts = self.pixel_counts.clone()
        initial_count = INITIAL_INPUT_PIXELS * batch.view.min_source_pixel_count
        counts = tabulate_objects(searches, lambda search: search.start.pixel_count if search.start else initial_count)
        counts = np.minimum(counts.clip(1), max_counts)
        self.pixel_counts.copy_(batch.to_device(counts))
        self._growths = batch.to_device(((limits / counts.clip(1)) ** (1 / GROWTH_STEPS)).clip(MIN_GROWTH)).float()
        self._hiding_counts = torch.full_like(self._growths, torch.inf)
        self._shrinkages = torch.full_like(self._growths, MAX_SHRINKAGE)
        self._relaxation_ends = torch.zeros_like(self._growths)  # as positions in the stage
        self.set_swap_fractions(SWAP_FRACTIONS)
        gradient = clean_gradient / (1 + (distances[:, None] / DISTANCE_SCALE) ** 4)
        self.initialize(gradient, [[search.start.parameters for search in row if search.start] for row in searches])
        # The clean gradient would mislead an object that continues from an earlier stage.
        self._is_new = batch.to_device(tabulate_objects(searches, lambda search: search.start is None))
        is_new = self._is_new.gather(1, regions)
        self._direction.mul_(is_new[:, None])
        self._gain.mul_(is_new)
        for row, region, search in enumerate_objects(searches):
            if search.momentum:
                self._restore_momentum(row, region, search.momentum)
        self._hiding, self._lowest = RegionTracker(self), RegionTracker(self)

    def _save_momentum(self, row: int, region: int) -> Momentum:
        is_inside = self._regions[row] == region
        gain, pixels = (self._gain[row] * is_inside).topk(min(MOMENTUM_PIXEL_COUNT, len(is_inside)))
        return Momentum(pixels, self._direction[row, :, pixels] * is_inside[pixels], gain)

    def _restore_momentum(self, row: int, region: int, momentum: Momentum) -> None:
        is_inside = self._regions[row, momentum.input_pixels] == region
        self._direction[row].index_add_(1, momentum.input_pixels, momentum.direction * is_inside)
        self._gain[row].index_add_(0, momentum.input_pixels, momentum.gain * is_inside)

    def schedule_relaxation(self, filtered_rows: Collection[int], schedule: StageSchedule, step_count: int) -> None:
        """Allow it for new objects in the first of the next `step_count` steps. A filter would remove its changes."""
        self._relaxation_ends.copy_(self._is_new * (schedule.positions + round(RELAXED_FRACTION * step_count)))
        for row in filtered_rows:
            self._relaxation_ends[row].zero_()

    def occlude_objects(self, searches: Sequence[Sequence[ObjectSearch]], rows: Collection[int]) -> None:
        """In these rows, start each object from the whole budget as a solid region."""
        if not rows:
            return
        view = self.batch.view
        masks = self._gain.new_zeros(len(searches), 1, *view.input_size)
        for row in rows:
            self.pixel_counts[row] = self._max_counts[row]
            pixels = torch.cat([search.target.pixels for search in searches[row]])
            masks[row, 0].index_put_(view.get_input_coordinates(pixels), masks.new_ones(()))
        self.occlude(dict.fromkeys(rows, True), self.project_occlusion(compute_occlusion_priorities(masks)))

    def _find_nearest_objects(self, searches: Sequence[ObjectSearch]) -> tuple[Tensor, Tensor]:
        """Return each input pixel's distance from the nearest box, and that box's index. Small boxes win ties."""
        boxes = self.batch.to_device([search.box for search in searches]).float()
        squares = []
        for axis, side in enumerate(self.batch.view.input_size):
            first, last = boxes[:, axis, None], boxes[:, axis + 2, None]
            positions = torch.arange(side, device=boxes.device)
            squares.append(torch.maximum(first - positions, positions - last).relu().square() + (last - first) / side)
        squared_distances, indices = (squares[0][:, :, None] + squares[1][:, None]).flatten(1).min(0)
        return squared_distances.sqrt(), indices

    def update(self, gradient: Tensor, scores: Tensor, schedule: StageSchedule) -> None:
        has_whole_budget = self.pixel_counts == self._max_counts
        self._relaxation_ends.mul_(scores > RELAXED_MISS_SCORE)
        scores = scores.masked_fill(self.is_relaxed, torch.inf)
        *_, is_selected = self.parameters
        counts = sum_by_group(self._hiding.slot_regions, is_selected.sum(1).float(), scores.shape[1])
        is_missed = scores < MISSED_SCORE
        is_smallest = is_missed & (counts < self._hiding_counts)
        self._hiding.update(is_smallest, scores)
        self._lowest.update(scores < self._lowest.scores, scores)
        assign_where(self._hiding_counts, is_smallest, counts)
        self._shrinkages.mul_(torch.where(is_missed, 2, SHRINKAGE_DECAY)).clamp_max_(MAX_SHRINKAGE)
        shrunk = ((1 - self._shrinkages) * self._hiding_counts).floor().clamp_min(1)
        grown = (self._growths * self.pixel_counts).ceil()
        is_detected = self._hiding_counts == torch.inf
        self.pixel_counts.copy_(torch.where(is_detected, grown, shrunk).minimum(self._max_counts))
        self._roll_back((scores > self._lowest.scores + ROLLBACK_MARGIN) & is_detected & ~self.is_relaxed)
        self.is_relaxed.copy_(is_detected & has_whole_budget & (schedule.positions + 1 < self._relaxation_ends))
        super().update(gradient, scores, schedule)

    def _compute_swap_fractions(self, schedule: StageSchedule) -> Tensor:
        """A missed object's pixels only shrink in number. A new pixel would be dropped before it reached its color."""
        return super()._compute_swap_fractions(schedule) * (self._hiding_counts == torch.inf)

    def _roll_back(self, is_worse: Tensor) -> None:
        """Restore the best candidate of each region that `is_worse`, and zero the gain of the pixels that failed."""
        is_worse_slot = is_worse.gather(1, self._lowest.slot_regions)
        has_failed = is_worse_slot & self._is_selected.any(1)
        factors = torch.ones_like(self._gain).scatter_(1, self._input_pixels, (~has_failed).float())
        _copy_slots(self.parameters, is_worse_slot, self._lowest.parameters)
        self._gain.mul_(factors.scatter_(1, self._input_pixels, 1.0))

    def record_results(self, searches: Sequence[Sequence[ObjectSearch]]) -> None:
        """Give each object its part of the stage's results. This synchronizes with the device."""
        pixel_counts = self.pixel_counts.tolist()
        for row, region, search in enumerate_objects(searches):
            search.stage_count += 1
            lowest, hiding = self._lowest.get_selection(row, region), self._hiding.get_selection(row, region)
            if search.lowest is None or lowest.score < search.lowest.score:
                search.lowest = lowest
            if hiding.score < np.inf:
                search.record_miss(hiding, len(searches[row]) == 1, int(self.limits[row]))
            else:
                search.record_detection(lowest, pixel_counts[row][region], self._save_momentum(row, region))
        self._record_fallbacks(searches)

    def _record_fallbacks(self, searches: Sequence[Sequence[ObjectSearch]]) -> None:
        """Give each newly missed object a candidate with the whole budget. This replaces the current selection."""
        newly_missed = [
            (row, region, search, search.hiding)
            for row, region, search in enumerate_objects(searches)
            if search.hiding and not search.fallbacks
        ]
        if not newly_missed:
            return
        self.pixel_counts.copy_(self._max_counts)
        self.reselect(range(len(searches)))
        whole_budget = RegionTracker(self)  # never queried, but it needs no help where far fewer pixels sufficed
        for row, region, search, hiding in newly_missed:
            search.fallbacks = [hiding, whole_budget.get_selection(row, region)]
