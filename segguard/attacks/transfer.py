"""Transfer (Papernot et al., arXiv 1605.07277): another run's perturbations, projected onto this budget."""

from pathlib import Path

import torch

from segguard.attacks.base import Extra, Search, Task
from segguard.attacks.settings import TransferSettings
from segguard.results.transfer import load_staged_images


def search(task: Task, settings: TransferSettings) -> Search:
    """Submit every staged image. The one that changes the most labels is `task.best`."""
    candidates = []
    for image in load_staged_images(Path(settings.directory), task.frame.name, task.frame.image):
        projected = torch.tensor(task.budget.project(image, task.frame), device=task.image.device)
        labels = yield projected
        candidates.append((int((labels != task.regions.labels).sum()), projected))
    if candidates:
        candidates.sort(key=lambda entry: entry[0])
        task.best = candidates.pop()[1]
        task.extras = [Extra(image) for _, image in candidates]
