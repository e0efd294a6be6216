"""What SegPAR and RFPAR share: an agent initialized for each step and trained until its reward stalls."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from segguard.attacks.base import Task
from segguard.attacks.reference.accumulation import CommittedState, Step
from segguard.attacks.settings import AgentSettings

Layer = tuple[Tensor, Tensor]  # weight, bias
ADAM_OPTIONS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0, "amsgrad": False}


class Action(NamedTuple):
    pixels: Tensor
    colors: Tensor
    outputs: Tensor  # differentiable with respect to the agent's weights
    # Maps each class's reward to the gradient of the sum of reward × log-probability with respect to `outputs`.
    compute_gradient: Callable[[Tensor], Tensor]


class Agent:
    """One step's weights and optimizer state, for one image or for a whole cohort."""

    def __init__(self, task: Task, shapes: Sequence[tuple[int, ...]], rates: Sequence[float], tolerance: float) -> None:
        self.layers = [_initialize_layer(task, shape) for shape in shapes]
        self._parameters = [parameter for layer in self.layers for parameter in layer]
        self._rates = np.repeat(rates, 2).tolist()
        self._moments = [[torch.zeros_like(parameter) for parameter in self._parameters] for _ in range(2)]
        self._step_counts = [parameter.new_zeros(()) for parameter in self._parameters]
        self._tolerance = tolerance
        self._actions: list[tuple[Action, Tensor]] = []  # with their rewards, since the last update
        self._best_rewards: list[list[Tensor]] = [[]]  # by query and image, since stalls were last counted
        self._best_reward, self._stall_count = np.float32(0), 0

    def record_outcome(self, action: Action, rewards: Tensor, best_reward: Tensor) -> None:
        self._actions.append((action, rewards))
        self._best_rewards[-1].append(best_reward)

    def end_query(self) -> None:
        """Every image of a cohort calls this, after all have recorded their outcomes."""
        if self._best_rewards[-1]:
            self._best_rewards.append([])

    def update_weights(self) -> None:
        """Take one Adam step of REINFORCE on the recorded outcomes, without a baseline or an entropy term."""
        if not self._actions:
            return
        outputs = [action.outputs for action, _ in self._actions]
        output_gradients = [action.compute_gradient(rewards) for action, rewards in self._actions]
        gradients = torch.autograd.grad(outputs, self._parameters, output_gradients)
        self._actions = []
        state = self._parameters, [gradient.contiguous() for gradient in gradients], *self._moments, self._step_counts
        for rate in set(self._rates):  # the functional form, since `torch.optim.Adam` costs more than these layers
            selected = (list(compress(values, map(rate.__eq__, self._rates))) for values in state)
            weights, grads, means, variances, steps = selected
            with torch.no_grad():
                adam(weights, grads, means, variances, [], steps, lr=rate, maximize=True, fused=True, **ADAM_OPTIONS)

    def count_stalls(self) -> int:
        """Return for how many queries the best reward has not improved. This synchronizes with the device."""
        for rewards in self._read_best_rewards():
            best_reward = rewards.clip(0).mean()
            gain = (best_reward - self._best_reward) / max(self._best_reward, np.float32(1e-8))
            self._stall_count = self._stall_count + 1 if gain <= self._tolerance else 0
            self._best_reward = best_reward
        return self._stall_count

    def _read_best_rewards(self) -> list[np.ndarray]:
        by_query, self._best_rewards = self._best_rewards[:-1], self._best_rewards[-1:]
        if not by_query:
            return []
        values = torch.stack([reward for rewards in by_query for reward in rewards]).cpu().numpy()
        return np.split(values, np.cumsum([len(rewards) for rewards in by_query[:-1]], dtype=int))


def _initialize_layer(task: Task, shape: tuple[int, ...]) -> Layer:
    """PyTorch's default initialization, from the task's own random stream."""
    bound = float(np.prod(shape[1:])) ** -0.5
    weight, bias = (
        torch.empty(size, device=task.image.device).uniform_(-bound, bound, generator=task.generator).requires_grad_()
        for size in (shape, shape[:1])
    )
    return weight, bias


class LearningStep(Step):
    """A step whose candidates come from an agent."""

    def __init__(
        self,
        state: CommittedState,
        counts: np.ndarray,
        settings: AgentSettings,
        shapes: Sequence[tuple[int, ...]],
        rates: Sequence[float],
    ) -> None:
        super().__init__(state, counts)
        self._settings = settings
        shared = self.task.shared
        if shared.get("step") != state.steps:
            shared.update(step=state.steps, agent=Agent(self.task, shapes, rates, settings.tolerance))
        self.agent: Agent = shared["agent"]

    @abstractmethod
    def sample_action(self) -> Action:
        """Draw `count` distinct unchanged pixels and their colors from the agent's policy."""

    def propose_pixels(self, progress: float) -> tuple[Tensor, Tensor]:
        self.agent.update_weights()  # only now, since a step's last outcome would train an agent that is discarded
        with torch.enable_grad():
            self._action = self.sample_action()
        return self._action.pixels, self._action.colors

    def observe_rewards(self, rewards: Tensor, improved: Tensor, best: Tensor) -> Generator[None]:
        self.agent.record_outcome(self._action, rewards, best)
        if self._settings.cohort:
            yield None
        self.agent.end_query()

    def is_finished(self, query_count: int, allotted_queries: int) -> bool:
        # Alone, an image stalls after about three queries, which would leave most of its queries unspent.
        may_finish = self._settings.cohort or query_count >= allotted_queries
        return may_finish and self.agent.count_stalls() >= self._settings.patience
