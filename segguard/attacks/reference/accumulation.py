"""The loop that SegPAR, RFPAR, Pixle and Sparse-RS share: try a few pixels at a time, commit the best."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from segguard.attacks.base import Edit, Search, Task, gather_colors
from segguard.attacks.regions import apportion, sum_by_class, to_device
from segguard.attacks.settings import AccumulationSettings, Reward

REWARD_SCALE = 25


def compute_label_rewards(kind: Reward, clean: Tensor, committed: Tensor, candidate: Tensor) -> Tensor:
    """Standard: 1 for any change of label. Discrepancy: 1 for a new flip, -1 for a reverted one."""
    if kind == "standard":
        return candidate != committed
    return (candidate != clean).view(torch.int8) - (committed != clean).view(torch.int8)


class Trial(NamedTuple):
    """One step's candidate: the pixels that it adds, the labels that it got, and its reward."""

    pixels: Tensor
    colors: Tensor
    labels: Tensor
    reward: Tensor

    def select_where(self, condition: Tensor, other: Trial) -> Trial:
        return Trial(*(torch.where(condition, *pair) for pair in zip(self, other, strict=True)))


class CommittedState:
    """The edit so far, its labels on the grid, and the remaining budget. Creating one synchronizes with the device."""

    def __init__(self, task: Task, edit: Edit, labels: Tensor, steps: int) -> None:
        self.task, self.edit, self.labels, self.steps = task, edit, labels, steps
        self.spent = task.regions.count_by_group(edit.pixels).cpu().numpy()
        self.remaining_pixels = task.regions.limit - len(edit.pixels)
        self.unchanged_counts = task.regions.sizes - self.spent

    def divide_budget_evenly(self) -> np.ndarray:
        """Return this step's pixel count for each class: the remaining budget divided by the remaining steps."""
        remaining_caps = np.maximum(self.task.regions.quotas - self.spent, 0)
        return apportion(math.ceil(self.remaining_pixels / self.steps), remaining_caps, remaining_caps)

    def sample_pixels(self, counts: np.ndarray) -> Tensor:
        """Draw `counts[k]` distinct unchanged pixels of each class k, class after class."""
        starts = np.cumsum(self.unchanged_counts) - self.unchanged_counts
        by_class = [
            starts[index] + self.task.rng.choice(self.unchanged_counts[index], counts[index], replace=False)
            for index in np.flatnonzero(counts)
        ]
        ranks = to_device(np.concatenate([np.empty(0, np.int64), *by_class]), self.labels)  # among unchanged pixels
        return self.task.regions.members[ranks + torch.searchsorted(self._unchanged_before, ranks, right=True)]

    @cached_property
    def _unchanged_before(self) -> Tensor:
        """For each changed pixel in the order of `regions.members`, the unchanged ones that come before it."""
        member_indices = self.task.regions.member_indices[self.edit.pixels].sort().values
        return member_indices - torch.arange(len(member_indices), device=member_indices.device)

    def extend_edit(self, pixels: Tensor, colors: Tensor) -> Edit:
        return Edit(torch.cat([self.edit.pixels, pixels]), torch.cat([self.edit.colours, colors]))

    def commit_trial(self, best: Trial) -> Edit:
        """Add the pixels that a trial changes, unless its reward is negative. Only more pixels leave a plateau."""
        is_changed = (best.colors != gather_colors(self.task.image, best.pixels)).any(1)
        indices = (is_changed & (best.reward >= 0)).nonzero()[:, 0]
        return self.extend_edit(best.pixels[indices], best.colors[indices])


class Step(ABC):
    """One step's way of making candidates. By default the reward is over the whole image."""

    def __init__(self, state: CommittedState, counts: np.ndarray) -> None:
        self.state, self.task, self.counts = state, state.task, counts
        self.count = int(counts.sum())
        self.max_steps = math.ceil(state.remaining_pixels / max(self.count, 1))  # that the remaining pixels can fill
        weight = 1 / (REWARD_SCALE * max(self.count, 1))
        self.weights = torch.full((len(counts),), weight, device=state.labels.device)  # of each class's reward

    @abstractmethod
    def propose_pixels(self, progress: float) -> tuple[Tensor, Tensor]:
        """Return `count` distinct unchanged pixels and their colors; `progress` runs from 0 to 1 through the step."""

    def observe_rewards(self, rewards: Tensor, improved: Tensor, best: Tensor) -> Generator[None]:
        """Observe the last candidate's outcome. `rewards` contains each class's part of its reward."""
        yield from ()

    def is_finished(self, query_count: int, allotted_queries: int) -> bool:
        """Return whether to commit, given this step's `allotted_queries`."""
        return query_count >= allotted_queries


def accumulate(task: Task, settings: AccumulationSettings, create_step: Callable[[CommittedState], Step]) -> Search:
    remaining_queries = task.queries
    steps = settings.count_steps(task.queries)
    labels = clean = task.view.sample_on_grid(task.regions.labels)
    pixels_in_cell = task.regions.labels.numel() / clean.numel()
    edit = Edit(clean.new_empty(0), task.image.new_empty(0, task.pixel_format.channel_count))
    while remaining_queries and steps:
        state = CommittedState(task, edit, labels, steps)
        step = create_step(state)
        if not step.count:
            return
        # A small budget runs out of pixels before steps; its fewer steps get the queries.
        allotted_queries = remaining_queries // min(steps, step.max_steps)
        best, query_count = yield from _find_best_trial(
            step, settings.reward, clean, allotted_queries, remaining_queries
        )
        task.best = edit = state.commit_trial(best)
        labels = torch.where(best.reward >= 0, best.labels, labels)
        reverted = ((state.labels != clean) & (labels == clean)).sum()
        task.reverted.append((reverted * pixels_in_cell).round().long())
        remaining_queries, steps = remaining_queries - query_count, steps - 1


def _find_best_trial(
    step: Step, reward: Reward, clean: Tensor, allotted_queries: int, max_queries: int
) -> Generator[Edit | None, Tensor, tuple[Trial, int]]:
    """Query one step's candidates, and return the best with the number of queries."""
    state, best, query_count = step.state, None, 0
    while best is None or not (query_count == max_queries or step.is_finished(query_count, allotted_queries)):
        pixels, colors = step.propose_pixels(min(query_count / max(allotted_queries, 1), 1))
        labels = yield state.extend_edit(pixels, colors)
        query_count += 1
        label_rewards = compute_label_rewards(reward, clean, state.labels, labels)
        rewards = sum_by_class(label_rewards, clean, len(step.counts)) * step.weights
        trial = Trial(pixels, colors, labels, rewards.sum())
        improved = trial.reward > (-math.inf if best is None else best.reward)
        best = trial if best is None else trial.select_where(improved, best)
        if state.steps == 1:
            step.task.best = partial(state.commit_trial, best)
        yield from step.observe_rewards(rewards, improved, best.reward)
    return best, query_count
