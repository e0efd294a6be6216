"""Free adversarial training (Shafahi et al., 2019, arXiv 1904.12843): each batch is trained on several times.

A step's backward pass yields the gradient at the crops too, which advances their attack without a query of its own.
Unlike in the paper, the replays of a batch are interleaved with those of others, since consecutive ones overfit.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from segguard.attacks.base import Task
from segguard.attacks.plan import PlannedAttack
from segguard.attacks.white_box.batch import ImageBatch
from segguard.attacks.white_box.linf import LinfPerturbation
from segguard.attacks.white_box.loop import BatchPerturbation, StageSchedule
from segguard.attacks.white_box.losses import IouLoss
from segguard.attacks.white_box.occlusion import compute_iou_priorities
from segguard.attacks.white_box.patch import PatchPerturbation
from segguard.attacks.white_box.sparse import SparsePerturbation
from segguard.attacks.white_box.styles import draw_initial_styles
from segguard.models.inference.pipeline import Size

SHUFFLED_BATCH_COUNT = 6  # the next step is drawn from the pending steps of this many whole batches
SWAP_FRACTIONS = 0.4, 0.1  # of an L0 perturbation's pixels, in the first and last step
OCCLUDED_FRACTION = 0.5  # of the crops with an L0 perturbation, behind an input filter


def replay_batches[Batch](batches: Iterable[tuple[Batch, int]], rng: np.random.Generator) -> Iterator[Batch]:
    """Take an infinite stream of batches and replay counts. Yield each batch that often, through a shuffle buffer."""
    buffer: list[Batch] = []
    for batch, replay_count in batches:
        buffer += [batch] * replay_count
        while len(buffer) > SHUFFLED_BATCH_COUNT * replay_count:
            yield buffer.pop(rng.integers(len(buffer)))


def supports_ascent(planned: PlannedAttack) -> bool:
    """This is false for a corruption, a plugin's threat, and a model without a valid gradient."""
    return planned.attack.batched and planned.budget.kind in _PERTURBATIONS


def ascend_training_loss(
    images: Sequence[Tensor], tasks: Mapping[int, Task], replay_count: int
) -> Iterator[list[Tensor]]:
    """Yield `images` with each one that has a task replaced by h×w×C levels, which are clean at first.

    The levels must get their gradient before the next are requested.
    """
    indices_by_size: dict[Size, list[int]] = defaultdict(list)
    for index, task in tasks.items():
        indices_by_size[task.view.size].append(index)
    batches = (ImageBatch([tasks[index] for index in indices]) for indices in indices_by_size.values())
    searches = [_ascend_batch(batch, replay_count) for batch in batches]
    while True:
        perturbed = dict(zip(chain(*indices_by_size.values()), chain(*map(next, searches)), strict=True))
        yield [perturbed.get(index, image) for index, image in enumerate(images)]


def _ascend_batch(batch: ImageBatch, replay_count: int) -> Iterator[Tensor]:
    perturbation, schedule = _PERTURBATIONS[batch.budget.kind](batch), StageSchedule(batch, replay_count)
    inputs = batch.inputs.clone()
    yield batch.unflatten_images(inputs.requires_grad_())
    perturbation.initialize(_get_gradient(inputs))
    while True:
        inputs = perturbation.apply()
        yield batch.unflatten_images(inputs.requires_grad_())
        perturbation.update(_get_gradient(inputs), inputs.new_empty(len(batch), 0), schedule)  # without objectives
        schedule.positions.add_(1)


def _get_gradient(inputs: Tensor) -> Tensor:
    """A model that detaches its input has none."""
    return torch.zeros_like(inputs) if inputs.grad is None else inputs.grad


class RandomStylePerturbation(SparsePerturbation):
    """Behind an input filter, draws each row's style, since a check uses whichever causes the largest IoU drop."""

    def initialize(self, gradient: Tensor, retained: Sequence[Sequence[list[Tensor]]] = ()) -> None:
        batch = self.batch
        self.set_swap_fractions(SWAP_FRACTIONS)
        draw_initial_styles(self)
        super().initialize(gradient, retained)
        if batch.view.filter_threshold is not None:
            is_occluded = {row: task.rng.random() < OCCLUDED_FRACTION for row, task in enumerate(batch.tasks)}
            self.occlude(is_occluded, self.project_occlusion(compute_iou_priorities(batch, IouLoss(batch))))


_PERTURBATIONS: dict[str, Callable[[ImageBatch], BatchPerturbation]] = {
    "sparse": RandomStylePerturbation,
    "linf": lambda batch: LinfPerturbation(batch, max(batch.budget.epsilon)),
    "patch": PatchPerturbation,
}
