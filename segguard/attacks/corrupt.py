"""One common corruption, in the manner of Hendrycks and Dietterich (arXiv 1903.12261). It searches nothing."""

from segguard.attacks.base import Extra, Search, Task
from segguard.attacks.settings import CorruptSettings

SEED_COUNT = 1 << 31


def search(task: Task, settings: CorruptSettings) -> Search:
    seed = int(task.rng.integers(SEED_COUNT))
    *milder, task.best = (
        {"corruption": settings.corruption, "severity": severity, "seed": seed} for severity in task.budget.severity
    )
    task.extras = [Extra(parameters) for parameters in milder]
    yield from ()
