"""The one loop of every white-box search: apply a perturbation, query, track the best candidates, and step.

All state is in tensors with a batch axis, and a step only updates them in place. So a step launches the same
operations for any batch size, never synchronizes with the device, and can be replayed as a CUDA graph.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from segguard.attacks.base import MAX_ZERO_GRADIENT_FRACTION, Edit, Extra, Task
from segguard.attacks.white_box.batch import BatchSearch, ImageBatch
from segguard.errors import RunError
from segguard.models.inference.fast_path import FastPath

TINY = 1e-30
MIN_CAPTURED_STEPS = 12  # fewer do not amortize the capture of a CUDA graph


class Loss(Protocol):
    def __call__(self, logits: Tensor, progress: Tensor) -> tuple[Tensor, Tensor]:
        """Take B×C×cells logits. Return the scalar to maximize, and the B×objectives scores to minimize."""


class BatchPerturbation(ABC):
    """A threat's parameters for each image of a batch."""

    parameters: tuple[Tensor, ...]  # all that defines the current candidates
    optimizer_state: tuple[Tensor, ...] = ()  # zeroed when a stage starts
    smooths_relu = True  # BPDA for ReLU helps large local changes, whereas small ones need the true derivative

    def initialize(self, gradient: Tensor) -> None:  # noqa: B027
        """Set the first candidate, given the gradient at the clean inputs. By default, `parameters` are unchanged."""

    @abstractmethod
    def apply(self) -> Tensor:
        """Return the network's B×channels×N inputs."""

    @abstractmethod
    def update(self, gradient: Tensor, scores: Tensor, schedule: StageSchedule) -> None:
        """Step along the gradient at those inputs, and project onto the budget."""

    @abstractmethod
    def create_proposal(self, row: int, *parameters: Tensor) -> Tensor | Edit:
        """Turn one row's parameters into an attack's result, at the file's size."""

    def restart(self, is_restarted: Tensor, parameters: Sequence[Tensor]) -> None:
        """Set the `parameters` of the rows that `is_restarted` selects, and zero their optimizer state."""
        for current, values in zip(self.parameters, parameters, strict=True):
            assign_where(current, is_restarted, values)
        for state in self.optimizer_state:
            assign_where(state, is_restarted, state.new_zeros(()))


class StageSchedule:
    """How far each row is through its stage, which is a run of steps on one objective."""

    def __init__(self, batch: ImageBatch, length: int) -> None:
        self.lengths = torch.full((len(batch), 1), float(max(length, 1)), device=batch.device)
        self.positions = torch.zeros_like(self.lengths)

    @property
    def progress(self) -> Tensor:
        """B×1, from 0 to 1."""
        return (self.positions / self.lengths).clamp_max_(1)

    def restart_row(self, row: int) -> None:
        """Make the remaining steps of a row a stage of their own."""
        self.lengths[row].sub_(self.positions[row]).clamp_min_(1)
        self.positions[row].zero_()


class BestCandidateTracker:
    """For each row and objective, the parameters with the lowest score. Before any query, they are the initial ones."""

    def __init__(self, parameters: Sequence[Tensor], objective_count: int) -> None:
        self.parameters = [torch.stack([values] * objective_count, dim=1) for values in parameters]
        self.scores = parameters[0].new_full((len(parameters[0]), objective_count), torch.inf, dtype=torch.float32)

    def update(self, parameters: Sequence[Tensor], scores: Tensor) -> None:
        is_best = scores < self.scores
        for best, values in zip(
            (self.scores, *self.parameters), (scores, *(tensor[:, None] for tensor in parameters)), strict=True
        ):
            assign_where(best, is_best, values)

    def set_initial(self, parameters: Sequence[Tensor]) -> None:
        """Make `parameters` the result wherever no candidate has a score yet."""
        for best, values in zip(self.parameters, parameters, strict=True):
            assign_where(best, self.scores == torch.inf, values[:, None])

    def gather_parameters(self, objectives: Sequence[int]) -> list[Tensor]:
        """Return, for each row, the best parameters of one objective."""
        return [
            torch.stack([values[row, objective] for row, objective in enumerate(objectives)])
            for values in self.parameters
        ]

    def get_parameters(self, row: int, objective: int) -> list[Tensor]:
        return [values[row, objective] for values in self.parameters]


class Response(NamedTuple):
    """The result of one query of the whole batch."""

    logits: Tensor  # B×C×cells
    scores: Tensor  # B×objectives
    gradient: Tensor  # B×channels×N, scaled to a maximum magnitude of 1 in each row


class GradientLoop:
    """Maximizes `loss` over the parameters of `perturbation`."""

    def __init__(self, batch: ImageBatch, path: FastPath, perturbation: BatchPerturbation, loss: Loss) -> None:
        self.batch, self.perturbation, self.loss = batch, perturbation, loss
        self.schedule = StageSchedule(batch, 1)
        self.tracker: BestCandidateTracker | None = None
        self.scores = torch.empty(0, device=batch.device)  # of the last step
        self._path = path
        self._graph: torch.cuda.CUDAGraph | None = None
        self._counted_magnitudes = batch.to_device([[torch.inf], [0]]).float()  # all gradients, and the zero ones
        self._gradient_counts = torch.zeros(2, len(batch), device=batch.device)

    def query(self, inputs: Tensor, uncounted_rows: Iterable[int] = ()) -> Response:
        """Run one forward and backward pass. A zero gradient in `uncounted_rows` is not an error."""
        with torch.enable_grad():
            inputs = inputs.detach().requires_grad_()
            images = self.batch.unflatten_images(inputs)
            logits = self._path.compute_grid_logits(images, self.batch.view, self.perturbation.smooths_relu).flatten(2)
            loss, scores = self.loss(logits, self.schedule.progress)
            (gradient,) = torch.autograd.grad(loss, inputs)
        gradient = gradient.nan_to_num(0, 0, 0).contiguous()
        magnitudes = gradient.abs().amax((1, 2))
        counts = magnitudes <= self._counted_magnitudes
        for row in uncounted_rows:
            counts[:, row].zero_()
        self._gradient_counts.add_(counts)
        return Response(logits.detach(), scores.detach(), gradient / magnitudes.clamp_min(TINY)[:, None, None])

    def initialize(
        self, query_count: int, target_classes: Sequence[int] = ()
    ) -> Generator[Sequence[Task], None, Response]:
        """Begin a stage of `query_count` queries with one of the clean inputs, and track the results from there on."""
        self.schedule = StageSchedule(self.batch, query_count - 1)
        clean = self.query(self.batch.inputs)
        self.perturbation.initialize(clean.gradient)
        self.track_results(target_classes)
        yield self.batch.tasks
        return clean

    def step(self, substitutes: Mapping[int, Tensor] | None = None) -> Response:
        """`substitutes` has, for some rows, another search's channels×N input to query in place of the perturbation."""
        inputs, substitutes = self.perturbation.apply(), substitutes or {}
        for row, values in substitutes.items():
            inputs[row] = values
        response = self.query(inputs, substitutes)
        self.scores.resize_as_(response.scores).copy_(response.scores)
        for row in substitutes:
            self.scores[row].fill_(torch.inf)
        if self.tracker:
            self.tracker.update(self.perturbation.parameters, self.scores)
        self.perturbation.update(response.gradient, response.scores, self.schedule)
        self.schedule.positions.add_(1)
        return response

    def run(self, step_count: int, expected_step_count: int = 0) -> BatchSearch:
        """Take steps, of `expected_step_count` in all. Once there are many, the state may change only in place."""
        for index in range(step_count):
            if self._graph:
                self._graph.replay()
            else:
                self.step()
            yield self.batch.tasks
            amortizes_capture = max(step_count, expected_step_count) - index > MIN_CAPTURED_STEPS
            if self._path.mode.graphed and self._graph is None and amortizes_capture:
                self._graph = self._path.capture_graph(self.step)

    def release_graph(self) -> None:
        """Call this before any state is replaced, since a replay would still use the old tensors."""
        self._graph = None

    def start_stage(self, lengths: Sequence[float], parameters: Sequence[Tensor]) -> None:
        """Restart from `parameters` in each row whose length is positive."""
        new_lengths = self.batch.to_device(lengths).float()
        is_starting = new_lengths > 0
        assign_where(self.schedule.lengths, is_starting, new_lengths[:, None])
        self.schedule.positions.masked_fill_(is_starting[:, None], 0)
        self.perturbation.restart(is_starting, parameters)

    def track_results(self, target_classes: Sequence[int] = ()) -> BestCandidateTracker:
        """Make objective 0's best candidate each task's result, and those of the target classes its extras."""
        self.tracker = tracker = BestCandidateTracker(self.perturbation.parameters, 1 + len(target_classes))
        for row, task in enumerate(self.batch.tasks):
            task.best, *extras = (
                _bind_proposal(self.perturbation, row, tracker.get_parameters(row, objective))
                for objective in range(1 + len(target_classes))
            )
            task.extras = [Extra(*pair) for pair in zip(extras, target_classes, strict=True)]
        return tracker

    def require_gradients(self) -> None:
        """Raise if the gradient, which was valid on the probed images, vanished on one of these."""
        for task, (total, zeros) in zip(self.batch.tasks, self._gradient_counts.T.tolist(), strict=True):
            if total > 1 and zeros > MAX_ZERO_GRADIENT_FRACTION * total:
                raise RunError(
                    f"The model's gradient is zero or NaN in {zeros:.0f} of {total:.0f} queries on {task.frame.name}, "
                    "so the attack on that image is invalid. Either set `access: labels` in the scenario, or also "
                    "check a differentiable surrogate and pass that run as --transfer-from."
                )


def _bind_proposal(
    perturbation: BatchPerturbation, row: int, parameters: Sequence[Tensor]
) -> Callable[[], Tensor | Edit]:
    return partial(perturbation.create_proposal, row, *parameters)


def assign_where(target: Tensor, condition: Tensor, values: Tensor) -> None:
    """Overwrite the entries of `target` whose leading indices `condition` selects."""
    trailing_axes = (None,) * (target.dim() - condition.dim())
    torch.where(condition[(..., *trailing_axes)], values, target, out=target)
