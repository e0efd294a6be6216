"""How many steps SegPAR takes in a given number of queries."""

import pytest

from tests.support import toys


@pytest.mark.parametrize(("cohort", "min_steps", "max_steps"), [(False, 3, 3), (True, 5, 15)])
def test_cohort_takes_steps_until_its_queries_are_spent(cohort, min_steps, max_steps, data, check):
    attack = {"name": "segpar", "pixels": "box", "cohort": cohort}
    report = check(toys.VulnerableModel(), toys.make_policy(data, [attack], sparsity=0.5, queries=30))
    result = report.scenarios["s"].attacks["segpar"]
    assert result.queries == 30 and min_steps <= len(result.reverted_per_step) <= max_steps
