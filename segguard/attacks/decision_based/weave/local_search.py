"""Local search: many moves in one query, each credited with the change of the IoU drop around it.

The search keeps a pool of pixels, about twice the budget, and a Gaussian estimate of each one's gain. A trial takes a
few new pixels, and fills the budget from the pool by Thompson sampling. Its response updates the estimates as a Kalman
filter would: a tile's residual is divided among the pixels that were added or removed near it, by their variances.
"""

import math
from itertools import cycle

import torch
from torch import Tensor

from segguard.attacks.base import Search, Task
from segguard.attacks.decision_based.weave.patterns import PatternModel, count_pattern_pixels, render_patterns
from segguard.attacks.decision_based.weave.scoring import TileGrid, Trial
from segguard.attacks.decision_based.weave.space import LocationSampler, PixelSet, sample_integers

MAX_MOVED_FRACTION = 0.15  # of the pixels, in one trial
MAX_MOVES_PER_TILE = 0.05  # since the effects of adjacent moves cannot be separated
MAX_EXPLORATION_SCALE = 1.3  # in standard deviations of a pixel's gain
FULL_EXPLORATION_QUERIES = 400  # a shorter search explores less, since it has fewer queries to exploit the result
GREEDY_INTERVAL = 12  # one trial in this many does not explore, which keeps the best candidate up to date
POOL_SIZE_FACTOR = 2.2  # times the budget
RETENTION_BONUS = 0.5  # in standard deviations: a pixel with an uncertain gain stays in the pool for longer
MIN_USAGE = 0.15  # a removed pixel stays in the pool until its usage is below this
INITIAL_CREDIT = 0.5  # the fraction of the IoU drop around them that is attributed to the first pixels
TRIAL_WEIGHT = 0.2  # in the moving averages that the next trial is compared with
MEASUREMENT_NOISE = 2  # as a number of untried pixels that might have moved in the same tile
BLUR_OVERLAP = 0.6  # a neighbor's variance counts with the blur's square, which sums to about this fraction of the blur
PROCESS_NOISE = 0.05  # the variance added at each trial, since a pixel's gain depends on its neighbors
VARIANCE_WEIGHT = 0.1  # of a trial, in the moving average of an untried pixel's variance

PATTERNS_PER_GROUP = 16  # parameter rows drawn for each group of classes, and shared among a trial's patterns
PATTERN_EXPLORATION_SCALE = 0.3
MAX_PIXELS_PER_MOVE = 4  # on average
MIN_PATTERN_PIXELS = 8  # so that a trial of one move can contain a pattern
SCATTERED_PIXELS_PER_MOVE = 2
TOURNAMENT_SIZE = 3  # candidates for a location, or for a pixel to copy
COPY_STRIDE = 4  # in input pixels: most networks' first layers treat positions this far apart alike
MAX_COPY_STRIDES = 3  # from a pixel to its copy
ACTIVITY_WEIGHT = 0.1  # of a trial, in the moving average of the activity
MIN_ACTIVITY = 0.05  # against a mean of 1
EPSILON = 1e-30


class PixelPool:
    """Pixels and the estimates of their gains. Fields are rows of two tensors, so that resizing is two operations."""

    def __init__(self, integers: Tensor, estimates: Tensor) -> None:
        self.integers, self.estimates = integers, estimates
        self.indices, self.colors, self.tiles, self.creation_steps = integers.unbind()
        # The mean gain, its variance as a fraction of an untried pixel's, and the fraction of recent trials with it.
        self.gains, self.variances, self.usages = estimates.unbind()
        self.pixels = PixelSet(self.indices, self.colors)

    def select(self, positions: Tensor) -> PixelPool:
        return PixelPool(self.integers.index_select(1, positions), self.estimates.index_select(1, positions))


class LocalSearch:
    """Improves the trial `start` for one objective."""

    def __init__(
        self, task: Task, grid: TileGrid, model: PatternModel, sampler: LocationSampler, objective: int, start: Trial
    ) -> None:
        self._task, self._grid, self._objective = task, grid, objective
        self._moves = MoveGenerator(task, grid, model, sampler)
        max_separable_moves = MAX_MOVES_PER_TILE * grid.size * sampler.image_fraction
        self._max_moves = min(max_separable_moves, MAX_MOVED_FRACTION * grid.space.limit)
        self._weights = grid.scorer.compute_flip_weights(objective, start)
        self._mean_drops = grid.compute_drop_map(self._weights, start)
        self._untried_estimate = torch.eye(3, device=task.image.device)[:, 1:2]  # a variance of 1, and zeros

        integers, estimates = self._create_entries(start.pixels, step=0)
        self._pool = pool = PixelPool(integers, estimates.clone())
        pixel_counts = grid.blur(grid.sum_by_tile(pool.tiles, pool.variances)).clamp_min(1)
        pool.gains.copy_(INITIAL_CREDIT * (grid.blur(self._mean_drops) / pixel_counts).take(pool.tiles))
        pool.usages.fill_(1)
        self._untried_variances = pool.gains.mean().square().repeat(grid.size)  # of a pixel's gain, in each tile
        self._blur_sums = grid.blur(torch.ones_like(self._untried_variances))

    def run(self, queries: int) -> Search:
        """Spend `queries`, annealing the number of new pixels and the exploration scale."""
        exploration_scale = MAX_EXPLORATION_SCALE * math.sqrt(min(1, queries / FULL_EXPLORATION_QUERIES))
        for step in range(1, queries + 1):
            is_greedy = step % GREEDY_INTERVAL == 0
            temperature = 0 if is_greedy else 1 - step / queries
            self._extend_pool(max(1, int(self._max_moves * temperature)), step)
            deviations = (self._untried_variances.take(self._pool.tiles) * self._pool.variances).sqrt()
            selection = self._select_pixels(exploration_scale * temperature * deviations, step)
            trial = yield from self._grid.scorer.query(self._pool.pixels.select(selection))
            self._update_estimates(trial, selection, step)
            self._prune_pool(deviations, selection)
            if is_greedy:
                self._relinearize_objective(trial)

    def _create_entries(self, pixels: PixelSet, step: int) -> tuple[Tensor, Tensor]:
        integers = torch.stack([*pixels, self._grid.get_tiles(pixels.indices), torch.full_like(pixels.indices, step)])
        return integers, self._untried_estimate.expand(-1, len(pixels.indices))

    def _extend_pool(self, move_count: int, step: int) -> None:
        pool = self._pool
        integers, estimates = self._create_entries(self._moves.propose_pixels(move_count, pool), step)
        self._pool = PixelPool(torch.cat([pool.integers, integers], 1), torch.cat([pool.estimates, estimates], 1))

    def _select_pixels(self, noise_scales: Tensor, step: int) -> Tensor:
        """Return the next trial as positions in the pool. The pixels of this `step` come first."""
        pool = self._pool
        # Pixels that were added to a tile together share their noise, so that a pattern stays or goes as a whole.
        noise = self._task.normal(self._grid.size + step).take(pool.tiles + pool.creation_steps)
        priority = pool.gains.addcmul(noise_scales, noise).masked_fill_(pool.creation_steps == step, torch.inf)
        return self._grid.space.project(pool.indices, priority)

    def _update_estimates(self, trial: Trial, selection: Tensor, step: int) -> None:
        """Compare `trial` with the recent ones, and update the estimates of the pixels in which it differs."""
        grid, pool = self._grid, self._pool
        usage_changes = torch.zeros_like(pool.usages).index_fill_(0, selection, 1) - pool.usages
        drop_changes = grid.compute_drop_map(self._weights, trial) - self._mean_drops
        covariances = usage_changes * pool.variances
        pixel_variances = usage_changes * covariances
        residuals = grid.blur(drop_changes - grid.sum_by_tile(pool.tiles, usage_changes * pool.gains))
        tile_variances = BLUR_OVERLAP * grid.blur(grid.sum_by_tile(pool.tiles, pixel_variances)) + MEASUREMENT_NOISE

        kalman_gains = covariances / torch.maximum(tile_variances.take(pool.tiles), pixel_variances + MEASUREMENT_NOISE)
        pool.gains.addcmul_(kalman_gains, residuals.take(pool.tiles))
        pool.variances.sub_(kalman_gains * covariances).mul_(1 - PROCESS_NOISE).add_(PROCESS_NOISE)
        pool.usages.add_(usage_changes, alpha=TRIAL_WEIGHT)
        self._mean_drops.add_(drop_changes, alpha=TRIAL_WEIGHT)
        untried_variances = grid.blur(residuals.square() / tile_variances) / self._blur_sums
        self._untried_variances.lerp_(untried_variances, max(VARIANCE_WEIGHT, 1 / (step + 1)))
        self._moves.update_activity(drop_changes)

    def _prune_pool(self, deviations: Tensor, selection: Tensor) -> None:
        """Keep the last trial's pixels, those that were removed recently, and the others with the highest gains."""
        pool, max_size = self._pool, int(POOL_SIZE_FACTOR * self._grid.space.limit) + 1
        if len(pool.indices) > max_size:
            priority = pool.gains.add(deviations, alpha=RETENTION_BONUS) + (pool.usages > MIN_USAGE)
            self._pool = pool.select(priority.index_fill_(0, selection, torch.inf).topk(max_size, sorted=False).indices)

    def _relinearize_objective(self, trial: Trial) -> None:
        """Linearize the IoU drop around `trial`, without attributing the difference to any pixel."""
        grid, old_weights = self._grid, self._weights
        self._weights = grid.scorer.compute_flip_weights(self._objective, trial)
        self._mean_drops += grid.compute_drop_map(self._weights, trial) - grid.compute_drop_map(old_weights, trial)


class MoveGenerator:
    """Proposes new pixels. Three kinds of move alternate:

    - patterns from the model, for networks that ignore single pixels;
    - scattered pixels of any extreme color, which find what the model has missed;
    - copies of effective pixels a few strides away, which keep their combination of phase and color.
    """

    def __init__(self, task: Task, grid: TileGrid, model: PatternModel, sampler: LocationSampler) -> None:
        self._task, self._grid, self._space, self._model, self._sampler = task, grid, grid.space, model, sampler
        self._activity = torch.zeros(grid.size, device=task.image.device)  # recent changes of each tile's IoU drop
        self._kinds = cycle(("pattern", "scatter", "copy"))

    def update_activity(self, drop_changes: Tensor) -> None:
        """Favor the tiles in which the prediction changed, since their margins are small."""
        activity = self._grid.blur(drop_changes.abs())
        self._activity.lerp_(activity / (activity.mean() + EPSILON), ACTIVITY_WEIGHT)

    def propose_pixels(self, move_count: int, pool: PixelPool) -> PixelSet:
        match next(self._kinds):
            case "pattern":
                return self._propose_patterns(move_count)
            case "scatter":
                count = SCATTERED_PIXELS_PER_MOVE * move_count
                return PixelSet(
                    self._sample_locations(count), sample_integers(self._task, self._space.color_count, count)
                )
            case _:
                return self._propose_copies(move_count, pool)

    def _propose_copies(self, count: int, pool: PixelPool) -> PixelSet:
        candidates = sample_integers(self._task, len(pool.gains), TOURNAMENT_SIZE, count)
        originals = pool.pixels.select(_select_winners(candidates, pool.gains.take(candidates)))
        rows, columns = self._space.get_coordinates(originals.indices)
        strides = sample_integers(self._task, 2 * MAX_COPY_STRIDES + 1, 2, count) - MAX_COPY_STRIDES
        row_shifts, column_shifts = (COPY_STRIDE * strides).unbind()
        return PixelSet(self._space.get_indices(rows + row_shifts, columns + column_shifts), originals.colors)

    def _propose_patterns(self, move_count: int) -> PixelSet:
        """A pattern of n pixels counts as √n moves."""
        space, locations = self._space, self._sample_locations(move_count)
        groups = self._model.class_groups.take(space.classes.take(locations))
        parameters = self._model.sample_parameters(PATTERNS_PER_GROUP, PATTERN_EXPLORATION_SCALE)
        rows = sample_integers(self._task, PATTERNS_PER_GROUP, move_count).add_(groups, alpha=PATTERNS_PER_GROUP)
        parameters = parameters.index_select(0, rows)
        sizes = count_pattern_pixels(parameters)
        moves = sizes.sqrt()
        is_used = moves.cumsum(0) - moves < move_count
        pixel_count = min(MAX_PIXELS_PER_MOVE * move_count + MIN_PATTERN_PIXELS, space.limit // 2 + 1)
        return render_patterns(space, locations, parameters, sizes * is_used, pixel_count, self._sampler.density)

    def _sample_locations(self, count: int) -> Tensor:
        candidates = self._sampler.sample_locations(TOURNAMENT_SIZE * count).view(TOURNAMENT_SIZE, count)
        activity = self._activity.take(self._grid.get_tiles(candidates)) + MIN_ACTIVITY
        return _select_winners(candidates, activity * self._task.uniform(TOURNAMENT_SIZE, count))


def _select_winners(candidates: Tensor, scores: Tensor) -> Tensor:
    """Return the candidate with the highest score in each column."""
    return candidates.gather(0, scores.max(0, keepdim=True).indices)[0]
