"""Pattern search: the whole budget as small regular patterns, whose parameters are learned for each class.

Networks respond far more to regular patterns than to scattered pixels, and a pattern has few parameters. The image
is divided into blocks, and a zone is the part of one block that one group of classes covers. A query tries other
parameters in every zone, and a Bayesian linear model learns from the IoU drop in each.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor

from segguard.attacks.base import MIOU, Task
from segguard.attacks.colors import BASIC_COLOR_COUNT
from segguard.attacks.decision_based.weave.scoring import FlipWeights, TileGrid, Trial, TrialQuery
from segguard.attacks.decision_based.weave.space import (
    LocationSampler,
    PerturbationSpace,
    PixelSet,
    concatenate,
    create_tile_map,
)
from segguard.attacks.regions import sum_by_class, to_device

FARTHEST_COLOR = BASIC_COLOR_COUNT  # after the basic colors: the extreme color that differs most from the pixel's own
PHASE_PERIOD = 8  # in input pixels
MAX_OCCUPANCY = 0.8  # of a phase's positions; where patterns need more, the period is halved

BLOCK_SHAPE = 3, 3
BLOCK_COUNT = math.prod(BLOCK_SHAPE)
EXPLORATION_SCALE = 0.5
OVERSAMPLING = 2  # pixels rendered for each of the budget's, since some collide and some exceed a class's cap
MIN_RENDERED_PIXELS = 16

SINGLE_CLASS_GROUPS = 5  # each of the largest classes is a group; all other classes are one more
REMAINDER_GROUP = -1  # that group's identifier; the others have their class's index
EFFECT_SIZE = 0.15  # the unit of the priors, in standard deviations of the IoU drop
NOISE_VARIANCE = 0.5  # the fraction of the drop's variance that the parameters do not explain
GROUP_EXPLORATION_SCALE = 0.5  # relative to that of the common effects: a block's classes do best with like patterns
PEER_WEIGHT = 0.5  # of another image's statistics
MIN_VARIANCE = 0.1  # of a group's drop, as a fraction of the groups' mean
EPSILON = 1e-12

# Keys of the attack state. Suspended searches store them, so they never change.
STATISTICS, GROUP_IDS = "weave_evidence", "weave_groups"


class PatternSearch:
    def __init__(self, grid: TileGrid, model: PatternModel, sampler: LocationSampler) -> None:
        self._grid, self._model, self._sampler = grid, model, sampler
        self._space, self._scorer = grid.space, grid.scorer
        clean = self._scorer.clean
        self._tile_blocks = create_tile_map(grid.shape, BLOCK_SHAPE, clean.device).tiles
        label_blocks = create_tile_map(clean.shape, BLOCK_SHAPE, clean.device).tiles.view_as(clean)
        self._label_zones = model.class_groups.take(clean) * BLOCK_COUNT + label_blocks
        zone_areas = self._sum_by_zone(torch.ones_like(clean, dtype=torch.float32))
        self._zone_areas = zone_areas.clamp_min(1)
        # A larger zone gives a more precise measurement, though less than in proportion. A whole block has weight 1.
        block_fractions = zone_areas / (clean.numel() / BLOCK_COUNT)
        self._zone_weights = 2 * block_fractions / (1 + block_fractions)
        self._flip_weights: FlipWeights | None = None  # fixed by the first trial, so that all are comparable
        indices = sampler.fill_budget()
        self._noise = PixelSet(indices, self._space.get_farthest_colors(indices))

    def query_new_pattern(self) -> TrialQuery:
        """Query new patterns over the whole image, and update the model with the response."""
        parameters = self._model.sample_parameters(BLOCK_COUNT, EXPLORATION_SCALE)
        trial = yield from self._scorer.query(self._fill_budget(parameters, self._sampler, self._noise))
        self._model.update_posterior(parameters, self._compute_zone_drops(trial), self._zone_weights)
        return trial

    def sample_pixels(self, sampler: LocationSampler, fallback: PixelSet) -> PixelSet:
        """Return new patterns at the locations of `sampler`."""
        return self._fill_budget(self._model.sample_parameters(BLOCK_COUNT, EXPLORATION_SCALE), sampler, fallback)

    def _fill_budget(self, zone_parameters: Tensor, sampler: LocationSampler, fallback: PixelSet) -> PixelSet:
        """Spend the budget on patterns, and on `fallback` pixels in any class where those are too few."""
        space = self._space
        count = max(OVERSAMPLING * space.limit, MIN_RENDERED_PIXELS)
        locations = sampler.sample_locations(count)
        groups = self._model.class_groups.take(space.classes.take(locations))
        zones = self._tile_blocks.take(self._grid.get_tiles(locations)).add_(groups, alpha=BLOCK_COUNT)
        parameters = zone_parameters.index_select(0, zones)
        sizes = count_pattern_pixels(parameters)
        rendered = render_patterns(space, locations, parameters, sizes * _thin_by_size(sizes), count, sampler.density)
        candidates = concatenate(rendered, fallback)
        priority = torch.arange(0, -len(candidates.indices), -1, dtype=torch.float32, device=locations.device)
        return candidates.select(space.project(candidates.indices, priority))

    def _compute_zone_drops(self, trial: Trial) -> Tensor:
        """Return about the square root of the flipped fraction of each zone. The root stabilizes the variance."""
        weights = self._flip_weights = self._flip_weights or self._scorer.compute_flip_weights(MIOU, trial)
        flips = self._scorer.compute_label_drops(weights, trial) * self._scorer.confidence / weights.false_negative
        return (self._sum_by_zone(flips) / self._zone_areas).sqrt()

    def _sum_by_zone(self, values: Tensor) -> Tensor:
        return sum_by_class(values, self._label_zones, self._model.group_count * BLOCK_COUNT)


def _thin_by_size(sizes: Tensor) -> Tensor:
    """Select the first pattern, and one in n of those with n pixels, so that every zone gets the same density."""
    running_counts = sizes.reciprocal().cumsum(0).ceil()
    return running_counts.diff(prepend=running_counts.new_zeros(1)) > 0


class ParameterPrior(NamedTuple):
    """The values of one pattern parameter, and a Gaussian prior over their effects on the IoU drop."""

    values: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray
    class_deviation: float  # how far one class's effects differ from those common to all


def _create_side_prior() -> ParameterPrior:
    """Small patterns are likelier to be effective, and similar lengths have similar effects."""
    lengths = np.array([1, 2, 3, 4, 8])
    covariance = np.eye(len(lengths)) + np.exp(-(np.log2(lengths[:, None] / lengths) ** 2) / 2)
    return ParameterPrior(lengths, np.array([0.9, 0.1, 0, 0, -0.9]), covariance, class_deviation=0.4)


def _create_phase_prior() -> ParameterPrior:
    """Phases half a period apart are equivalent in a network's first layers."""
    phases = np.arange(PHASE_PERIOD)
    is_equivalent = (phases[:, None] - phases) % (PHASE_PERIOD // 2) == 0
    covariance = (np.eye(PHASE_PERIOD) + is_equivalent) / 2
    return ParameterPrior(phases, np.zeros(PHASE_PERIOD), covariance, class_deviation=0.7)


def _create_color_prior() -> ParameterPrior:
    """The largest change is likeliest to be effective, but each class is vulnerable to colors of its own."""
    colors = np.arange(FARTHEST_COLOR + 1)
    return ParameterPrior(colors, 1.5 * (colors == FARTHEST_COLOR), np.eye(len(colors)), class_deviation=1.4)


SIDE_PRIOR, PHASE_PRIOR = _create_side_prior(), _create_phase_prior()
STEP_PRIOR = ParameterPrior(np.array([1, 2, 4]), np.array([1.5, 0, 0]), np.eye(3), class_deviation=0.4)
# A pattern is height × width input pixels of one color. Its parameters are one row of these columns. A step of 1 is
# solid. A phase is the first row or column modulo PHASE_PERIOD: strided layers read some far more than others.
PRIORS = SIDE_PRIOR, SIDE_PRIOR, STEP_PRIOR, STEP_PRIOR, PHASE_PRIOR, PHASE_PRIOR, _create_color_prior()
HEIGHT, WIDTH, ROW_STEP, COLUMN_STEP, ROW_PHASE, COLUMN_PHASE, COLOR = range(len(PRIORS))


def count_pattern_pixels(parameters: Tensor) -> Tensor:
    return parameters[:, HEIGHT] * parameters[:, WIDTH]


def render_patterns(
    space: PerturbationSpace, locations: Tensor, parameters: Tensor, sizes: Tensor, pixel_count: int, density: float
) -> PixelSet:
    """Return the first `pixel_count` pixels of the patterns, each shifted into phase near its location.

    `sizes` is 0 for a pattern to skip. If the patterns have too few pixels, the last one repeats. `density` is the
    fraction of the input pixels around the locations that the budget covers.
    """
    ends = sizes.cumsum(0)
    positions = torch.arange(pixel_count, device=sizes.device).minimum(ends[-1] - 1)
    patterns = torch.searchsorted(ends, positions, right=True)
    offsets = positions - (ends - sizes).index_select(0, patterns)
    parameters = parameters.index_select(0, patterns).T.contiguous()  # from here on, rows and columns are stacked
    sides, steps, phases = (parameters[first : first + 2] for first in (HEIGHT, ROW_STEP, ROW_PHASE))
    row_offsets = offsets // parameters[WIDTH]
    offsets = torch.stack([row_offsets, offsets - row_offsets * parameters[WIDTH]])

    max_periods = (sizes.index_select(0, patterns) * (MAX_OCCUPANCY / density)).sqrt()
    periods = 1 << max_periods.log2().clamp(0, math.log2(PHASE_PERIOD)).long()
    centers = torch.stack(space.get_coordinates(locations.index_select(0, patterns)))
    earliest = centers - ((sides * steps) >> 1) - (periods >> 1)
    starts = earliest + ((phases - earliest) & (periods - 1))
    indices = space.get_indices(*starts.addcmul_(offsets, steps).unbind())
    basic_colors = space.basic_colors.take(parameters[COLOR] % BASIC_COLOR_COUNT)
    is_farthest = parameters[COLOR] == FARTHEST_COLOR
    return PixelSet(indices, torch.where(is_farthest, space.get_farthest_colors(indices), basic_colors))


# The model has one feature for each value of each parameter.
_FEATURE_VALUES = np.concatenate([prior.values for prior in PRIORS])
_FEATURE_PARAMETERS = np.repeat(np.arange(len(PRIORS)), [len(prior.values) for prior in PRIORS])
_FEATURE_MASKS = np.where(np.arange(len(PRIORS))[:, None] == _FEATURE_PARAMETERS, 0, -np.inf).astype(np.float32)


def _compute_joint_priors() -> tuple[np.ndarray, np.ndarray]:
    """Return the common effects' prior as normal equations, and the precision of a group's deviation from them."""
    covariance = block_diag(*(prior.covariance for prior in PRIORS))
    count = len(SIDE_PRIOR.values)
    heights, widths = slice(count), slice(count, 2 * count)
    # Where tall patterns are effective, wide ones are likely to be too.
    covariance[heights, widths] = covariance[widths, heights] = SIDE_PRIOR.covariance - np.eye(count)
    mean = EFFECT_SIZE * np.concatenate([prior.mean for prior in PRIORS])
    precision = np.linalg.inv(EFFECT_SIZE**2 * covariance)
    deviations = np.array([prior.class_deviation for prior in PRIORS])[_FEATURE_PARAMETERS]
    deviation_precision = precision / np.outer(deviations, deviations)
    return np.column_stack([precision, precision @ mean]).astype(np.float32), deviation_precision.astype(np.float32)


_COMMON_PRIOR, _DEVIATION_PRECISION = _compute_joint_priors()


class PatternModel:
    """One image's posterior over the effect of each parameter value: common effects plus a deviation for each group.

    Its sufficient statistics are each group's normal equations [XᵀX | Xᵀy], so those from before a suspension and
    those of other images are added to them. Rows of parameters are ordered by group, with equally many for each.
    """

    def __init__(self, task: Task) -> None:
        self._task, image = task, task.image
        largest = np.argsort(-task.regions.sizes, kind="stable")[:SINGLE_CLASS_GROUPS]
        class_groups = np.full(len(task.regions.sizes) + 1, len(largest))  # the last is for pixels of mixed class
        class_groups[largest] = np.arange(len(largest))
        self.group_count = len(largest) + 1
        self.class_groups = to_device(class_groups, image)
        self._group_ids = to_device(np.append(largest, REMAINDER_GROUP), image)

        self._feature_values = to_device(_FEATURE_VALUES, image)
        self._feature_parameters = to_device(_FEATURE_PARAMETERS, image)
        self._feature_masks = to_device(_FEATURE_MASKS, image)
        self._common_prior = to_device(_COMMON_PRIOR, image)
        self._deviation_precision = to_device(_DEVIATION_PRECISION, image)
        self._identity = torch.eye(len(_FEATURE_VALUES), device=image.device)

        self._resumed_statistics = self._read_statistics(task.state)
        self._peer_statistics = PEER_WEIGHT * sum(map(self._read_statistics, task.peer_states))
        self._moments = RunningMoments()
        self._fit_posterior(self._resumed_statistics)

    def sample_parameters(self, count: int, exploration_scale: float) -> Tensor:
        """Draw `count` rows for each group by Thompson sampling. A scale under 1 stays nearer the posterior mean."""
        normal, feature_count = self._task.normal, len(_FEATURE_VALUES)
        common = self._common_mean + exploration_scale * normal(count, feature_count) @ self._common_root
        targets = common @ self._deviation_precision + self._group_targets[:, None]
        means = targets @ self._group_roots.mT @ self._group_roots
        noise = GROUP_EXPLORATION_SCALE * exploration_scale * normal(self.group_count, count, feature_count)
        effects = means + noise @ self._group_roots
        best_features = (effects.view(-1, 1, feature_count) + self._feature_masks).max(2).indices
        return self._feature_values.take(best_features)

    def update_posterior(self, parameters: Tensor, drops: Tensor, weights: Tensor) -> None:
        """Add the IoU drop that each row of `parameters` caused in its zone. Zones always have the same order."""
        features = parameters.index_select(1, self._feature_parameters) == self._feature_values
        rows = torch.column_stack([features.float(), drops])
        self._moments.add_rows(rows.unflatten(0, (self.group_count, -1)), weights.view(self.group_count, -1))

        # Each group's drop is divided by its own standard deviation, which makes it comparable between images.
        variance = self._moments.compute_last_variance()
        deviation = (variance + MIN_VARIANCE * variance.mean() + EPSILON).sqrt()
        statistics = self._moments.products[:, :-1] / NOISE_VARIANCE
        statistics[:, :, -1].div_(deviation[:, None])
        statistics += self._resumed_statistics
        self._task.state.update({STATISTICS: statistics, GROUP_IDS: self._group_ids})
        self._fit_posterior(statistics)

    def _read_statistics(self, state: dict[str, Tensor]) -> Tensor:
        """Return an attack state's statistics for the groups that this image has too."""
        if STATISTICS not in state:
            return self._common_prior.new_zeros(self.group_count, *self._common_prior.shape)
        is_same_group = self._group_ids[:, None] == state[GROUP_IDS]
        return torch.tensordot(is_same_group.float(), state[STATISTICS], dims=1)

    def _fit_posterior(self, image_statistics: Tensor) -> None:
        statistics = image_statistics + self._peer_statistics
        common = self._common_prior + statistics.sum(0)
        self._common_root = self._compute_covariance_root(common[:, :-1])
        self._common_mean = self._common_root.T @ (self._common_root @ common[:, -1])
        self._group_roots = self._compute_covariance_root(statistics[..., :-1] + self._deviation_precision)
        self._group_targets = statistics[..., -1]

    def _compute_covariance_root(self, precision: Tensor) -> Tensor:
        """Return R such that RᵀR is the inverse of `precision`, without synchronizing with the device."""
        return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(precision).L, self._identity, upper=False)


class RunningMoments:
    """Each group's weighted sums of products, of rows centered on their own zone's mean (Welford's method).

    Centering credits parameters only with their advantage over the others that were tried in the same zone.
    """

    products: Tensor

    def __init__(self) -> None:
        self._count = 0

    def add_rows(self, rows: Tensor, weights: Tensor) -> None:
        """Add group × zone × column values with group × zone weights."""
        if not self._count:
            self._means, self._total_weights = rows, weights.sum(1)
            self.products = rows.new_zeros(len(rows), rows.shape[2], rows.shape[2])
        self._count += 1
        centered = rows - self._means
        self._means = self._means + centered / self._count
        self.products += (1 - 1 / self._count) * (weights[..., None] * centered).mT @ centered

    def compute_last_variance(self) -> Tensor:
        """Return each group's variance of the last column."""
        return self.products[:, -1, -1] / ((self._count - 1) * self._total_weights + EPSILON)
