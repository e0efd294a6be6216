"""The stages of the white-box `hide`: its relaxed queries, and what it records for each object."""

import numpy as np
import pytest
import torch

from segguard.attacks.white_box.hide.objects import ObjectSearch, Selection
from segguard.attacks.white_box.hide.perturbation import ObjectPerturbation
from tests.support import toys
from tests.support.attack_tasks import collect_results, create_samples, plan_search, start_search

PIXEL_LIMIT = 4


def test_relaxed_query_exceeds_the_budget_and_never_counts_as_a_miss(monkeypatch):
    budget = {"sparsity": (PIXEL_LIMIT + 0.1) / (40 * 48), "class_sparsity": 1, "queries": 60}
    planned, model = plan_search("hide-sparse-gradients", toys.RobustModel(), budget)
    changed_counts, apply, update = [], ObjectPerturbation.apply, ObjectPerturbation.update

    def apply_and_count(perturbation):
        inputs = apply(perturbation)
        changed_counts.append(int(((inputs - perturbation.batch.inputs).abs() > 0.01).any(1).sum()))
        return inputs

    def update_as_if_missed_beyond_the_budget(perturbation, gradient, scores, schedule):
        score = -0.05 if changed_counts[-1] > PIXEL_LIMIT else 1
        update(perturbation, torch.randn_like(gradient), torch.full_like(scores, score), schedule)

    monkeypatch.setattr(ObjectPerturbation, "apply", apply_and_count)
    monkeypatch.setattr(ObjectPerturbation, "update", update_as_if_missed_beyond_the_budget)
    monkeypatch.setattr("segguard.attacks.white_box.hide.DETECTION_STEPS", 100)
    torch.manual_seed(0)
    runner = start_search(planned, model, create_samples(model, {0: toys.generate_scene(0)}))
    collect_results(runner)
    assert max(changed_counts) > PIXEL_LIMIT >= changed_counts[-1]
    assert not runner.runs[0].task.extras


def create_missed_object(pixel_count, is_alone):
    search, hiding = ObjectSearch(None, np.zeros(4), clean_margin=1), Selection([], pixel_count, score=-0.1)
    search.lowest = hiding
    search.record_miss(hiding, is_alone, max_count=12)
    return search


def test_unconfirmed_miss_with_most_of_the_budget_is_attacked_before_other_misses():
    doubtful = create_missed_object(12, is_alone=False).get_priority()
    assert doubtful < create_missed_object(3, is_alone=False).get_priority()
    assert doubtful < create_missed_object(12, is_alone=True).get_priority()


@pytest.mark.parametrize("is_confirmed", [False, True])
def test_detection_refutes_only_an_unconfirmed_miss_which_stays_a_candidate(is_confirmed):
    search = create_missed_object(12, is_alone=is_confirmed)
    hiding = search.hiding
    search.record_detection(Selection([], 12, score=0.5), 12, momentum=None)
    assert (search.hiding is hiding) == is_confirmed
    assert hiding in search.get_candidates()
