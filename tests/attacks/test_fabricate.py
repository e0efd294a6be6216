"""`fabricate`, on a model for which the maximum number of false-positive regions is known."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from segguard.attacks.false_positives import ConnectedRegions
from segguard.metrics.objects import count_false_positives
from tests.support import toys
from tests.support.attack_tasks import collect_results, create_runner, create_samples, plan_search, start_search
from tests.support.defenses import DefendedModel, clamp_to_neighbors

PERSON = 2
MIN_AREA = 20


@settings(derandomize=True)
@given(st.integers(0, 10**6))
def test_region_areas_match_opencv(seed):
    rng = np.random.default_rng(seed)
    is_predicted = cv2.dilate((rng.random((24, 30)) < 0.02).astype(np.uint8), np.ones(rng.integers(1, 5, 2)))
    is_expected = rng.random(is_predicted.shape) < 0.02
    count, labels = cv2.connectedComponents(is_predicted, connectivity=8)
    expected = [2 * (labels == label).sum() * (not is_expected[labels == label].any()) for label in range(1, count)]
    regions = ConnectedRegions(torch.from_numpy(is_predicted).bool()[None])
    areas = regions.compute_false_positive_areas(2, torch.from_numpy(is_expected))
    assert sorted(areas[regions.is_root].tolist()) == sorted(expected)


def count_fabricated_people(search, network, budget):
    """Return the false-positive regions in the best adversarial example of one scene."""
    planned, model = plan_search(search, network, budget)
    (sample,) = create_samples(model, {0: toys.generate_scene(0)}, min_area=MIN_AREA)
    ((image,),) = collect_results(start_search(planned, model, [sample]))
    prediction = model.predict(torch.from_numpy(image)).numpy()
    return count_false_positives(prediction, sample.frame.prediction, sample.host_ground_truth, PERSON, MIN_AREA)


@pytest.mark.parametrize(("access", "min_count"), [("gradients", 6), ("labels", 7)])
def test_most_pixels_of_an_l0_budget_create_a_separate_region(access, min_count):
    """One white pixel creates a region of 25 pixels, so eight pixels create at most eight."""
    budget = {"sparsity": 8.5 / (40 * 48), "class_sparsity": 1, "queries": 60}
    assert count_fabricated_people(f"fabricate-sparse-{access}", toys.VulnerableModel(), budget) >= min_count


def test_white_box_search_passes_an_input_filter():
    network = DefendedModel(clamp_to_neighbors, toys.VulnerableModel())
    budget = {"sparsity": 8.5 / (40 * 48), "class_sparsity": 1, "queries": 30}
    assert count_fabricated_people("fabricate-sparse-gradients", network, budget) >= 3


@pytest.mark.parametrize(
    ("search", "budget", "min_count"),
    [
        ("fabricate-linf-gradients", {"epsilon": 120}, 5),
        ("fabricate-linf-labels", {"epsilon": 120}, 2),
        ("fabricate-patch-gradients", {"patch": 0.1}, 2),
        ("fabricate-patch-labels", {"patch": 0.1}, 1),
    ],
)
def test_dense_perturbation_creates_separate_regions(search, budget, min_count):
    """Brightening everything that the budget allows would merge the regions with the real person."""
    assert count_fabricated_people(search, toys.VulnerableModel(), budget | {"queries": 60}) >= min_count


def test_each_target_class_gets_queries_and_one_adversarial_example():
    runner = create_runner("fabricate", {"pixels": 5, "queries": 12}, seeds=[0])
    (images,) = collect_results(runner)
    assert runner.runs[0].queries == 12 and len(images) == 2
    assert [extra.target for extra in runner.runs[0].task.extras] == [PERSON]
