"""RFPAR (Song, Ko and Jung, arXiv 2502.07821).

An agent draws positions and colors from one Gaussian over the whole image.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from segguard.attacks.base import Search, Task, gather_colors, painted
from segguard.attacks.reference.accumulation import CommittedState, accumulate
from segguard.attacks.reference.reinforce import Action, LearningStep
from segguard.attacks.regions import to_device
from segguard.attacks.settings import RfparSettings

PUBLISHED_VIEW = 224
IMAGENET_MOMENTS = np.array([[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]], np.float32)


class RfparStep(LearningStep):
    def __init__(self, state: CommittedState, settings: RfparSettings) -> None:
        view, rate = settings.view, settings.learning_rate
        pixel_format = state.task.pixel_format
        channel_count = pixel_format.channel_count
        action_length = 2 + channel_count  # a row, a column and a color
        shapes = [(32, channel_count, 3, 3), (64, 32, 3, 3), (512, 64 * (view // 4) ** 2), (2 * action_length, 512)]
        # Adam moves a layer's output in proportion to its inputs, so a smaller view needs a larger rate.
        rates = [rate, rate, rate * (PUBLISHED_VIEW / view) ** 2, rate]
        super().__init__(state, state.divide_budget_evenly(), settings, shapes, rates)
        margin = view // 14  # the published 256 pixels, cropped to 224
        image = pixel_format.to_levels(painted(self.task.image, *state.edit).permute(2, 0, 1)[None])
        resized = F.interpolate(image, view + 2 * margin, mode="bilinear", antialias=True)
        mean, deviation = to_device(IMAGENET_MOMENTS.take(range(channel_count), 1, mode="wrap"), image)[..., None, None]
        self._view = (resized[..., margin : margin + view, margin : margin + view] - mean) / deviation
        self._remaining_caps = to_device(self.task.regions.caps - state.spent, image)
        self._spares = state.sample_pixels(self.counts)

    def sample_action(self) -> Action:
        hidden = self._view
        for weight, bias in self.agent.layers[:2]:
            hidden = F.max_pool2d(F.conv2d(hidden, weight, bias, padding=1).relu(), 2)
        hidden = F.linear(hidden.flatten(1), *self.agent.layers[2]).relu()
        mean, log_deviation = F.linear(hidden, *self.agent.layers[3]).chunk(2, dim=1)
        mean, deviation = mean.clamp(-8, 8), log_deviation.clamp(np.log(0.1), np.log(10)).exp()
        action = (mean + deviation * self.task.normal(self.count, mean.shape[1])).detach()
        log_density = (-(((action - mean) / deviation) ** 2) / 2 - deviation.log()).sum()
        height, width = self.task.image.shape[:2]
        rows, columns = (
            (side * action[:, axis].sigmoid() - 1).long().clamp(0, side - 1)
            for axis, side in enumerate((height, width))
        )
        pixels, colors = self._project_writes(
            rows * width + columns, self.task.create_extreme_colors(action[:, 2:] > 0)
        )
        return Action(pixels, colors, log_density, torch.sum)

    def _project_writes(self, pixels: Tensor, colors: Tensor) -> tuple[Tensor, Tensor]:
        """Replace each write that is not allowed with one that sets a spare pixel to its clean color."""
        pixels = torch.cat([torch.where(self._mark_allowed_writes(pixels), pixels, -1), self._spares])
        colors = torch.cat([colors, gather_colors(self.task.image, self._spares)])
        usable = (pixels >= 0) & (_count_earlier_equals(pixels) == 0)
        selection = usable.argsort(descending=True, stable=True)[: self.count]
        return pixels[selection], colors[selection]

    def _mark_allowed_writes(self, pixels: Tensor) -> Tensor:
        """Return which writes are the first to their pixel, and fit their class's cap."""
        committed = self.state.edit.pixels
        new = _count_earlier_equals(torch.cat([committed, pixels]))[len(committed) :] == 0
        classes = self.task.regions.group[pixels]
        return new & (_count_earlier_equals(torch.where(new, classes, -1)) < self._remaining_caps[classes])


def _count_earlier_equals(values: Tensor) -> Tensor:
    """Count for each value the equal ones before it."""
    ordered, order = values.sort(stable=True)
    counts = torch.arange(len(values), device=values.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(counts).scatter_(0, order, counts)


def search(task: Task, settings: RfparSettings) -> Search:
    return accumulate(task, settings, lambda state: RfparStep(state, settings))
