"""Class cloaking (Fischer et al., arXiv 1703.01101): an L∞ perturbation hides a class behind its neighbors."""

from collections.abc import Sequence

import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from segguard.attacks.base import Extra, Task
from segguard.attacks.settings import CloakSettings, count_cloak_iterations
from segguard.attacks.white_box.batch import BatchSearch, ImageBatch
from segguard.attacks.white_box.linf import LinfPerturbation
from segguard.attacks.white_box.loop import GradientLoop, StageSchedule
from segguard.attacks.white_box.losses import CrossEntropyLoss
from segguard.models.inference.fast_path import FastPath


def search(tasks: Sequence[Task], path: FastPath, settings: CloakSettings) -> BatchSearch:
    target_classes, epsilons = tasks[0].focus, sorted(tasks[0].budget.epsilon)
    min_queries = len(target_classes) * sum(map(count_cloak_iterations, epsilons))
    for target in reversed(target_classes):  # the first class, at the largest epsilon, gives the attack's last image
        matching_tasks = [task for task in tasks if 0 < task.regions.sizes[target] < task.regions.sizes.sum()]
        if not matching_tasks:
            continue
        batch = ImageBatch(matching_tasks)
        targets = [
            batch.view.sample_on_grid(replace_class(task.regions.labels, target)).flatten() for task in matching_tasks
        ]
        loss = CrossEntropyLoss(torch.stack(targets), sign=-1)
        for epsilon in epsilons:
            perturbation = CloakPerturbation(batch, epsilon, target if settings.region == "class" else None)
            loop = GradientLoop(batch, path, perturbation, loss)
            # Queries beyond the minimum are divided in proportion.
            yield from loop.run(count_cloak_iterations(epsilon) * tasks[0].queries // min_queries)
            loop.require_gradients()
            for row, task in enumerate(matching_tasks):
                task.best = perturbation.create_proposal(row, perturbation.offsets[row])
                task.extras.append(Extra(task.best, target, epsilon))


def replace_class(prediction: Tensor, target: int) -> Tensor:
    """Give each pixel of the class the label of the nearest pixel outside it."""
    is_inside = (prediction == target).cpu().numpy()
    nearest = torch.from_numpy(distance_transform_edt(is_inside, return_distances=False, return_indices=True))
    rows, columns = nearest.to(prediction.device).long()
    return prediction[rows, columns]


class CloakPerturbation(LinfPerturbation):
    """Takes signed steps of one level, in the whole image or within one predicted class."""

    def __init__(self, batch: ImageBatch, epsilon: int, region_class: int | None) -> None:
        super().__init__(batch, epsilon)
        predictions = batch.clean_predictions
        self._is_allowed = predictions >= 0 if region_class is None else predictions == region_class
        sources, _ = batch.view.get_source_pixels(torch.arange(batch.inputs.shape[2], device=batch.device))
        self._step_sizes = self._is_allowed[:, None, sources[:, 0]].float()

    def update(self, gradient: Tensor, scores: Tensor, schedule: StageSchedule) -> None:
        self.offsets.add_(self.backpropagate(gradient).sign() * self._step_sizes).clamp_(-self.epsilon, self.epsilon)

    def create_proposal(self, row: int, *parameters: Tensor) -> Tensor:
        clean = self._batch.tasks[row].image
        return torch.where(
            self._is_allowed[row].view(*clean.shape[:2], 1), super().create_proposal(row, *parameters), clean
        )
