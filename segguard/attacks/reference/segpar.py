"""SegPAR (arXiv 2608.11285): a convolutional agent places pixels in each class that the budget caps."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import find_objects
from torch import Tensor

from segguard.attacks.base import Search, Task, painted
from segguard.attacks.reference.accumulation import REWARD_SCALE, CommittedState, accumulate
from segguard.attacks.reference.reinforce import Action, Layer, LearningStep
from segguard.attacks.regions import Groups, apportion, sum_by_class, to_device
from segguard.attacks.settings import SegparSettings
from segguard.models.inference.pipeline import Size

# The pixels that a step evaluates and chooses among, so that the agent costs little beside a small network.
MAX_EVALUATED_PIXELS = 128
MAX_POOL_SIZE = 4096
EPSILON = 1e-30


class Patches:
    """The agent's receptive fields at some pixels, so that it costs those pixels and not the image."""

    def __init__(self, image: Tensor, pixels: Tensor, max_value: int) -> None:
        height, width = image.shape[:2]
        offsets = torch.arange(-2, 3, device=image.device)
        rows, columns = ((pixels // width)[:, None, None] + offsets[:, None], (pixels % width)[:, None, None] + offsets)
        is_inside = ((rows >= 0) & (rows < height) & (columns >= 0) & (columns < width))[..., None]
        neighborhoods = image[rows.clamp(0, height - 1), columns.clamp(0, width - 1)] * is_inside / max_value
        self._windows = neighborhoods.unfold(1, 3, 1).unfold(2, 3, 1).permute(0, 1, 2, 4, 5, 3).flatten(3).flatten(1, 2)
        self._is_inside = is_inside[:, 1:4, 1:4].reshape(-1, 9, 1).float()

    def compute_outputs(self, layers: list[Layer]) -> Tensor:
        """Return the n×(1+C) values that the zero-padded convolutions have at the pixels."""
        hidden = F.linear(self._windows, *layers[0]).relu() * self._is_inside
        return F.linear(F.linear(hidden.flatten(1), *layers[1]).relu_(), *layers[2])


class SegparStep(LearningStep):
    """Draws its candidates from a pool: a uniform sample of each class's unchanged pixels."""

    def __init__(self, state: CommittedState, counts: np.ndarray, active: np.ndarray, settings: SegparSettings) -> None:
        channel_count = state.task.pixel_format.channel_count
        # Two 3×3 convolutions and a 1×1, as matrices over (row, column, channel).
        shapes = [(32, 9 * channel_count), (64, 9 * 32), (1 + channel_count, 64)]
        super().__init__(state, counts, settings, shapes, [settings.learning_rate] * 3)
        task, evaluates_all = self.task, settings.pool == "all"
        sizes = _compute_pool_sizes(state.unchanged_counts, counts, settings)
        self._pixels = state.sample_pixels(sizes)
        self._pool = Groups(task.regions.group[self._pixels], sizes)
        evaluated, self._output_rows = _select_evaluated_pixels(
            self._pixels, task.view.size, len(self._pixels) if evaluates_all else MAX_EVALUATED_PIXELS
        )
        self._patches = Patches(painted(task.image, *state.edit), evaluated, task.pixel_format.max_value)
        # How many of each class's pool use each row of the outputs.
        self._row_counts = torch.zeros((len(counts), len(evaluated)), device=evaluated.device)
        self._row_counts.index_put_(
            (self._pool.group, self._output_rows), self._row_counts.new_ones(()), accumulate=True
        )
        self._class_counts = to_device(counts, evaluated)
        self._pixel_classes = to_device(np.repeat(np.arange(len(counts)), counts)[:, None], evaluated)
        classes = np.count_nonzero(task.regions.sizes)
        self.weights = to_device(
            (active / (REWARD_SCALE * np.maximum(counts, 1) * classes)).astype(np.float32), evaluated
        )

    def sample_action(self) -> Action:
        outputs = self._patches.compute_outputs(self.agent.layers)
        location_logits, color_logits = outputs.detach().tensor_split([1], dim=1)
        masses = (location_logits - location_logits.max()).exp_().clamp_min_(EPSILON).view(-1)
        # The largest of these keys are a draw without replacement, in proportion to the masses.
        keys = self.task.uniform(len(self._pixels)).log_().div_(masses.index_select(0, self._output_rows))
        selection = self._pool.select_top(keys, self.counts)
        rows = self._output_rows.index_select(0, selection)
        bit_probabilities = color_logits.index_select(0, rows).sigmoid_()
        bits = (self.task.uniform(*bit_probabilities.shape) < bit_probabilities).view(torch.uint8)

        def compute_gradient(rewards: Tensor) -> Tensor:
            """Differentiate the log-softmax over each class's pool, and the Bernoulli log-probability of each bit."""
            pixel_gradients = F.pad(bits - bit_probabilities, (1, 0), value=1) * rewards.take(self._pixel_classes)
            gradient = torch.zeros_like(outputs).index_add_(0, rows, pixel_gradients)
            class_weights = rewards * self._class_counts / (self._row_counts @ masses).clamp_min_(EPSILON)
            gradient[:, 0].addcmul_(masses, class_weights @ self._row_counts, value=-1)
            return gradient

        return Action(
            self._pixels.index_select(0, selection), self.task.create_extreme_colors(bits), outputs, compute_gradient
        )


def _compute_pool_sizes(unchanged_counts: np.ndarray, counts: np.ndarray, settings: SegparSettings) -> np.ndarray:
    if settings.pool == "all":
        return unchanged_counts * (counts > 0)
    max_factor = max(2, MAX_POOL_SIZE // max(int(counts.sum()), 1))
    return np.minimum(unchanged_counts, counts * min(settings.pool, max_factor))


def _select_evaluated_pixels(pixels: Tensor, size: Size, max_count: int) -> tuple[Tensor, Tensor]:
    """Return the pixels that the agent evaluates, and the row of its outputs that each of `pixels` uses.

    Beyond `max_count`, the pixels of a tile use the outputs of its center, as in the paper on a large class.
    """
    if len(pixels) <= max_count:
        return pixels, torch.arange(len(pixels), device=pixels.device)
    height, width = size
    side = math.ceil(math.sqrt(height * width / max_count))
    rows, columns = (
        (torch.arange(0, length, side, device=pixels.device) + side // 2).clamp_max(length - 1) for length in size
    )
    tiles = pixels // width // side * len(columns) + pixels % width // side
    return (rows[:, None] * width + columns).flatten(), tiles


def search(task: Task, settings: SegparSettings) -> Search:
    regions = task.regions
    active = regions.sizes > 0
    if task.background is not None and regions.sizes[task.background] < regions.sizes.sum():
        active[task.background] = False
    clean = task.view.sample_on_grid(regions.labels)
    box_counts = _compute_box_counts(task, settings.box_rate) if settings.pixels == "box" else None

    def create_step(state: CommittedState) -> SegparStep:
        areas, true_positives = (sum_by_class(labels == clean, clean, len(active)) for labels in (clean, state.labels))
        is_eliminated = (areas > 0) & (true_positives == 0)
        active[is_eliminated.cpu().numpy()] = False  # even if a later step restores the class
        remaining_caps = (regions.caps - state.spent) * active
        if box_counts is None:
            remaining_caps = apportion(state.remaining_pixels, remaining_caps, remaining_caps)
            counts = -(-remaining_caps // state.steps)
        else:
            requested = np.minimum(box_counts, remaining_caps)
            counts = apportion(state.remaining_pixels, requested, requested)
        step = SegparStep(state, counts, active, settings)
        step.max_steps = int(min(remaining_caps.max(), state.remaining_pixels))
        return step

    return accumulate(task, settings, create_step)


def _compute_box_counts(task: Task, rate: float) -> np.ndarray:
    boxes = find_objects(task.regions.group.view_as(task.regions.labels).cpu().numpy() + 1, len(task.regions.sizes))
    spans = [np.prod([side.stop - side.start - 1 for side in box]) if box else 0 for box in boxes]
    return np.maximum(1, np.floor(rate * np.array(spans))).astype(int)
