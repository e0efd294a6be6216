"""The objective of `segguard harden`, its optimizer, its weight interpolation, and its priorities."""

import math
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from segguard.commands.inputs import open_model
from segguard.config.options import Options
from segguard.policy import load_policy
from segguard.training import optimization, perturbation
from segguard.training.selection import compute_drop_bound, find_max_interpolation
from segguard.training.soap import Soap
from segguard.training.validation import ImageCounts, summarize_counts
from tests.support import toys


def create_counts(sky=80, person=60):
    """The IoUs are percentages."""
    return np.array([[sky, 100], [70, 100], [person, 100]])


def summarize_attack(thresholds, clean=None, missed=0, gate_miou=1, **attacked):
    """Of ten annotated persons, eight are detected."""
    pixels = np.stack([create_counts() if clean is None else clean, create_counts(**attacked)])
    image = ImageCounts(pixels, np.array([[0, 0, 0], [0, 0, 0], [10, 8, missed]]))
    policy = load_policy(toys.make_policy(".", ["auto"], thresholds=thresholds))
    return summarize_counts(policy, toys.CLASSES, [{"s": image}], gate_miou)


@pytest.mark.parametrize(
    ("thresholds", "expected"),
    [
        ({"min_clean_miou": 0.6}, 0.1),
        ({"min_robust_miou": 0.6}, -0.1),
        ({"max_miou_drop": 0.5}, 0.3),
        ({"classes": {"person": {"min_robust_iou": 0.1}}}, 0.2),
        ({"classes": {"person": {"min_clean_object_recall": 0.5}}}, 0.3),
        ({"classes": {"person": {"min_robust_object_recall": 0.5}}}, 0.1),
        ({"classes": {"person": {"max_objects_lost": 0.1}}}, -0.15),
        ({"min_robust_miou": 0.1, "max_regression": 0.5}, -math.inf),
        ({"classes": {"person": {"max_false_positives_per_image": 9}}}, -math.inf),
    ],
)
def test_margin_of_each_rule_kind(thresholds, expected):
    assert summarize_attack(thresholds, sky=50, person=30, missed=2).min_margin == pytest.approx(expected)


def test_breached_class_outranks_a_higher_miou():
    thresholds = {"min_robust_miou": 0.2, "classes": {"person": {"min_robust_iou": 0.4}}}
    higher_miou, higher_class = (
        summarize_attack(thresholds, sky=sky, person=person) for sky, person in ((80, 10), (30, 20))
    )
    assert higher_miou.robust_miou > higher_class.robust_miou and higher_miou.score < higher_class.score
    assert higher_class.breached_classes == (2,) and higher_class.breached_scenarios == ("s",)


def test_margin_is_discounted_if_the_validation_images_are_easier_than_the_gate():
    result = summarize_attack({"min_robust_miou": 0.4}, sky=50, person=30, gate_miou=0.35)
    assert result.robust_miou == pytest.approx(0.5) and result.min_margin == pytest.approx(0.25 - 0.4)


def test_regression_sums_the_excess_clean_drop_and_the_robust_drop():
    summarize = partial(summarize_attack, {"min_robust_miou": 0.9})
    original = summarize(sky=50, person=10)
    assert summarize(create_counts(sky=77), sky=50, person=20).compute_regression(original, 0.02) == 0
    assert summarize(create_counts(sky=65), sky=20, person=10).compute_regression(original, 0.02) == pytest.approx(0.13)


@pytest.mark.parametrize(("intersections", "margin"), [([49] * 4, 0.002), ([48, 48, 50, 50], 0.01359), ([49], 0.015)])
def test_clean_drop_has_a_margin_for_other_images(intersections, margin):
    counts = np.array([[[intersection, 100]] for intersection in intersections])
    original_counts = np.broadcast_to([50, 100], counts.shape)
    assert compute_drop_bound(original_counts, counts, 0.02) == pytest.approx(0.01 + margin, abs=1e-5)


def test_soap_outperforms_adam_on_correlated_inputs():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(256, 1, generator=generator) + 0.03 * torch.randn(256, 9, generator=generator)
    expected = torch.randn(4, 1, 3, 3, generator=generator)

    def compute_weight_error(create_optimizer):
        weight = nn.Parameter(torch.zeros_like(expected))
        optimizer = create_optimizer([{"params": [weight], "lr": 0.05}])
        for _ in range(150):
            optimizer.zero_grad()
            (inputs @ (weight - expected).flatten(1).T).square().mean().backward()
            optimizer.step()
        return (weight - expected).norm() / expected.norm()

    assert compute_weight_error(Soap) < 0.1 < compute_weight_error(torch.optim.Adam)


@pytest.mark.parametrize(
    ("rejected_range", "expected"), [((0, 0), 1), ((3.5, 9), 0.6), ((1.1, 9), 0), ((4.7, 9), 0.9), ((2, 4.5), 1)]
)
def test_interpolation_is_the_largest_within_the_limit(rejected_range, expected):
    network = nn.Linear(1, 1, bias=False)
    original, trained = ({"weight": torch.tensor([[value]])} for value in (1.0, 5.0))
    fraction = find_max_interpolation(
        network, original, trained, lambda: not rejected_range[0] < network.weight.item() < rejected_range[1]
    )
    assert fraction == expected


@pytest.mark.parametrize("distillation_weight", [0.0, 1.0])
def test_priority_class_is_weighted_in_both_terms_of_the_loss(distillation_weight, monkeypatch):
    monkeypatch.setattr(optimization, "DISTILLATION_WEIGHT", distillation_weight)
    model = open_model(toys.RobustModel(), load_policy(toys.make_policy(".")).model, "directory", Options())[0]
    student = optimization.Student(model, (40, 48), torch.device("cpu"), None)
    road = toys.CLASSES.index("road")
    images = [torch.tensor(toys.COLORS[road], dtype=torch.uint8).expand(40, 48, 3)]
    targets = student.create_targets(images, [torch.full((40, 48), road)], feature_weight=0)
    losses = []
    for class_indices in ([], [toys.CLASSES.index("sky")], [road]):
        student.prioritize_classes(class_indices)
        losses.append(student.compute_loss(images, targets).item())
    assert losses[1:] == pytest.approx([losses[0], optimization.PRIORITY_CLASS_FACTOR * losses[0]])


def test_breached_scenario_gets_twice_the_batches(monkeypatch):
    policy = load_policy(
        toys.make_policy(".", scenarios={name: {"budget": toys.BUDGETS[name]} for name in ("sparse", "linf")})
    )
    model = open_model(toys.VulnerableModel(), policy.model, "directory", Options())[0]
    counts = Counter()
    monkeypatch.setattr(perturbation, "attack_batch", lambda planned, *_: counts.update([planned.scenario]) or [])
    perturber = perturbation.BatchPerturber(policy, model, [0], perturbation.REPLAY_FACTORS, mix=["clean"])
    perturber.prioritize_scenarios(["linf"])
    for _ in range(6):
        perturber.perturb_batch(*([torch.tensor(array)] for array in toys.generate_scene(0)))
    assert counts["linf"] == 2 * counts["sparse"] > 0
