"""Decision-based `hide` lists the objects for which it had no query."""

import pytest
import torch

from segguard.attacks.base import TargetObject
from segguard.attacks.registry import find_attack, parse_attack
from tests.support.attack_tasks import create_task, run_search

BUDGETS = {"sparse": {"pixels": 6}, "patch": {"patch": 0.01}}


@pytest.mark.parametrize(("threat", "queries", "expected"), [("sparse", 50, []), ("patch", 50, []), ("patch", 20, [2])])
def test_objects_beyond_the_queries_are_listed_as_untried(threat, queries, expected):
    """Three square objects of ascending size, none of which can be hidden."""
    labels = torch.zeros(24, 24 * 3, dtype=torch.long)
    targets = []
    for index in range(3):
        area = slice(8, 13 + index), slice(24 * index + 8, 25 * index + 13)
        labels[area] = 1
        targets.append(TargetObject(1, torch.arange(labels.numel()).view_as(labels)[area].flatten(), 4, index))
    image = torch.full((*labels.shape, 3), 100, dtype=torch.uint8)
    task = create_task(image, labels, 2, queries + 1, **BUDGETS[threat])
    task.objects = tuple(targets)
    search = find_attack("hide", threat, "labels").load_search()(task, parse_attack("hide"))
    assert len(run_search(search, task, lambda _: labels)) <= queries
    assert task.untried_objects == expected
