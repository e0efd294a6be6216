"""SparseEvo (Vo et al., arXiv 2202.00091).

A population of subsets of the noise evolves towards the closest one that still succeeds.
"""

import torch

from segguard.attacks.base import Search, Task
from segguard.attacks.reference.reduction import Reduction, sweep_success_ratios
from segguard.attacks.settings import SparseEvoSettings

POPULATION_SIZE = 10
INITIAL_CLEARED_FRACTION = 0.004
CROSSOVER_RATE = 0.9
INITIAL_MUTATION_RATE = 0.01
MAX_MUTATION_RATE = 0.05


def _reduce_noise(run: Reduction) -> Search:
    task, start = run.task, run.mask
    if not len(start):
        return
    population = start.repeat(POPULATION_SIZE, 1)
    for index in range(min(POPULATION_SIZE, run.remaining_queries // 4)):
        individual = start & (task.uniform(len(start)) >= INITIAL_CLEARED_FRACTION)
        population[index] = torch.where((yield from run.query_success(individual)), individual, start)
    costs = population.float() @ run.distance
    # A rate below `min_rate` could not reach the budget before the queries run out.
    min_rate = min(5 / max(run.queries, 1), 0.5) if run.adapt else 0.0
    rate, failures = torch.full_like(costs[0], max(INITIAL_MUTATION_RATE, min_rate)), torch.zeros_like(costs[0])
    while True:
        ranked = costs.argsort(stable=True)
        run.mask = population.index_select(0, ranked[:1])[0]
        if not run.remaining_queries:
            return
        first, second = (
            population.index_select(0, ranked[rank : rank + 1])[0]
            for rank in 1 + task.rng.choice(POPULATION_SIZE - 1, 2, replace=False)
        )
        child = torch.where(task.uniform(len(start)) < CROSSOVER_RATE, first, second) & run.mask
        draws = task.uniform(len(start)) + ~run.get_removable_mask()
        child &= (draws > torch.maximum(rate, draws.min())) | (draws >= 1)  # clears at least one pixel
        cost, worst = child.float() @ run.distance, ranked[-1:]
        success = (yield from run.query_success(child)) & (cost < costs.max())
        population.index_copy_(0, worst, torch.where(success, child, population.index_select(0, worst)))
        costs.index_copy_(0, worst, torch.where(success, cost, costs.index_select(0, worst)))
        failures = torch.where(success, 0, failures % 10 + 1)
        rate = torch.where(success, rate * 1.5, torch.where(failures == 10, rate / 2, rate))
        rate = rate.clamp(min_rate, max(MAX_MUTATION_RATE, min_rate))


def search(task: Task, settings: SparseEvoSettings) -> Search:
    return sweep_success_ratios(task, settings, _reduce_noise)
