"""The decision-based L∞ attack, after Square Attack (Andriushchenko et al., 2020, arXiv 1912.00049).

Square Attack tries one square at a time. A segmentation shows where the IoU drop occurs, so here each query tries a
wave on the whole image, and every tile in which it beats the best pattern so far keeps it.
"""

from collections.abc import Generator
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from segguard.attacks.base import InputImage, Search, Task
from segguard.attacks.decision_based.dense import BestCandidateTracker, Objectives, Wave
from segguard.attacks.settings import AttackSettings

ROUND_LENGTH = 10  # queries; the last one is the crossover, since tiles affect their neighbors
TILE_ROW_RANGE = (2, 8)  # each query divides the image into a random number of rows of square tiles
PARENT_COUNT = 4  # the waves with the largest IoU drop, which are mutated
MUTATION_PROBABILITY = 0.7  # otherwise a wave is new


def search(task: Task, _settings: AttackSettings) -> Search:
    return LinfSearch(task, Objectives(task)).run()


class LinfSpace:
    """One value for each input pixel, which is added to all the file's pixels that lie in it."""

    def __init__(self, task: Task) -> None:
        self._image, self._view, self._pixel_format = task.image, task.view, task.pixel_format
        self._epsilon = max(task.budget.epsilon)
        self._resized = task.view.resize_image(task.image)
        probe = task.uniform(*self._resized.shape)
        self._is_blurred = not torch.allclose(self._resample_noise(probe), probe, atol=1e-3)

    def render_input(self, pattern: Tensor) -> Tensor:
        """Return the adversarial example at `view.input_size`."""
        noise = self._scale_pattern(pattern)
        if not self._view.downsamples:
            return (self._resized + noise).clamp_(0, 255)
        noise = self._resample_noise(noise) if self._is_blurred else noise
        return self._pixel_format.round_levels(self._resized + noise).clamp_(0, 255)

    def render_file(self, pattern: Tensor) -> Tensor:
        """Return the adversarial example at the file's size."""
        changes = self._pixel_format.to_changes(self._scale_pattern(pattern), self._epsilon)
        return self._pixel_format.apply_changes(self._image, self._view.upsample_values(changes))

    def _scale_pattern(self, pattern: Tensor) -> Tensor:
        return (self._epsilon * pattern).round_()

    def _resample_noise(self, noise: Tensor) -> Tensor:
        """Upsample and downsample `noise`. That is the identity, unless the resize reads across input pixels."""
        return self._view.resize_image(self._view.upsample_values(noise))


class LinfCandidate(NamedTuple):
    space: LinfSpace
    pattern: Tensor

    def create_proposal(self) -> Tensor:
        return self.space.render_file(self.pattern)


class LinfSearch:
    def __init__(self, task: Task, objectives: Objectives) -> None:
        self._task, self._space, self._objectives = task, LinfSpace(task), objectives
        initial = LinfCandidate(self._space, task.normal(*task.view.input_size, task.pixel_format.channel_count).sign())
        self._tracker = BestCandidateTracker(task, self._objectives, initial)
        self._pattern = torch.zeros_like(initial.pattern)
        self._drops = torch.full_like(objectives.label_weights, -1)  # on the grid; the first wave exceeds it
        self._parents: list[tuple[float, Wave]] = []

    def run(self) -> Search:
        for start in range(0, self._task.queries, ROUND_LENGTH):
            count = min(ROUND_LENGTH, self._task.queries - start)
            yield from self._query_waves(max(count - 1, 1))
            if count > 1:
                self._drops = yield from self._query_pattern(self._pattern)
        self._task.extras += self._tracker.get_class_candidates()

    def _query_waves(self, count: int) -> Search:
        waves, total_drops = [self._sample_wave() for _ in range(count)], []
        for wave in waves:
            pattern = wave.render_pattern(self._task.view.input_size, self._pattern.device)
            drops = yield from self._query_pattern(pattern)
            self._keep_better_tiles(pattern, drops)
            total_drops.append(drops.sum())
        scored_waves = zip(torch.stack(total_drops).tolist(), waves, strict=True)
        self._parents = sorted([*scored_waves, *self._parents], key=itemgetter(0), reverse=True)[:PARENT_COUNT]

    def _sample_wave(self) -> Wave:
        rng = self._task.rng
        parents = [wave for drop, wave in self._parents if drop > 0]
        if parents and rng.random() < MUTATION_PROBABILITY:
            return parents[rng.integers(len(parents))].mutate(rng)
        return Wave.sample(rng, self._task.pixel_format.channel_count)

    def _query_pattern(self, pattern: Tensor) -> Generator[InputImage, Any, Tensor]:
        """Return the IoU drop that `pattern` causes at each label of the grid."""
        labels = yield InputImage(self._space.render_input(pattern))
        self._tracker.submit(LinfCandidate(self._space, pattern), labels)
        return self._objectives.compute_label_drops(labels)

    def _keep_better_tiles(self, pattern: Tensor, drops: Tensor) -> None:
        height, width = drops.shape
        rows = int(self._task.rng.integers(*TILE_ROW_RANGE, endpoint=True))
        tile_shape = min(rows, height), min(max(round(rows * width / height), 1), width)
        gains = F.adaptive_avg_pool2d((drops - self._drops)[None, None], tile_shape)
        grid_mask, input_mask = (F.interpolate(gains, values.shape[:2])[0, 0] > 0 for values in (drops, pattern))
        self._drops = torch.where(grid_mask, drops, self._drops)
        self._pattern = torch.where(input_mask[..., None], pattern, self._pattern)
