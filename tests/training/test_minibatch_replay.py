"""Minibatch replay: the order of the steps, and the attacks that the training's own gradient advances."""

from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pytest
import torch
from torch import nn

from segguard.commands.inputs import open_model
from segguard.config.options import Options
from segguard.policy import load_policy
from segguard.training.minibatch_replay import SHUFFLED_BATCH_COUNT, replay_batches
from segguard.training.optimization import Student
from segguard.training.perturbation import BatchPerturber, BudgetFactors, plan_training_attacks
from tests.support import toys
from tests.training.test_harden import QuantizedModel, make_threat_policy

SIZE = 40, 48
REPLAY_COUNT = 6


@pytest.mark.parametrize("seed", range(3))
def test_each_batch_is_replayed_as_often_as_requested_and_interleaved(seed):
    requested = [6, 12] * 200
    steps = list(replay_batches(enumerate(requested), np.random.default_rng(seed)))
    replay_counts = Counter(steps)
    pending = [replay_count - replay_counts[index] for index, replay_count in enumerate(requested)]
    assert min(pending) == 0 and sum(pending) <= SHUFFLED_BATCH_COUNT * max(requested)
    assert not any(pending[: len(pending) // 2])
    assert np.mean([first == second for first, second in pairwise(steps)]) < 0.25


def replay_one_batch(network, threat, backward_mode="exact", sizes=(SIZE, SIZE), filter_threshold=None):
    """Return the clean crops, and each replay's crops and loss. The weights stay fixed."""
    policy = load_policy(make_threat_policy(threat))
    model = open_model(network, policy.model, "directory", Options())[0]
    model.backward_mode = backward_mode
    model.set_input_filter(filter_threshold)
    student = Student(model, SIZE, torch.device("cpu"), None)
    scenes = [
        [torch.tensor(array[:rows, :columns]) for array in toys.generate_scene(seed)]
        for seed, (rows, columns) in enumerate(sizes)
    ]
    images, labels = [image for image, _ in scenes], [classes.long() for _, classes in scenes]
    perturber = BatchPerturber(policy, student.crop_model, [0], BudgetFactors(1, 1), mix=["search"])
    batches, recipe = perturber.start_replays(images, labels)
    targets, replays = student.create_targets(images, labels, recipe.feature_weight), []
    for crops in islice(batches, recipe.replay_count):
        loss = student.compute_loss(crops, targets)
        loss.backward()
        replays.append(([crop.detach() for crop in crops], loss.item()))
    return images, *zip(*replays, strict=True)


@pytest.mark.parametrize(
    ("threat", "filter_threshold", "max_pixel_fraction", "max_levels"),
    [("sparse", None, 0.02, 255), ("sparse", 12, 0.02, 255), ("linf", None, 1, 20), ("patch", None, 0.02, 255)],
)
def test_replays_raise_the_loss_within_the_budget(threat, filter_threshold, max_pixel_fraction, max_levels):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 3, 3, padding=1))
    nn.init.normal_(network[0].weight)  # a nearly linear network would leave nothing to gain after the first step
    images, replays, losses = replay_one_batch(network, threat, filter_threshold=filter_threshold)
    changes = torch.stack([torch.stack(crops) - torch.stack(images) for crops in replays]).abs().amax(4)
    assert not changes[0].any() and changes.max() <= max_levels
    assert (changes > 0).float().mean((2, 3)).max() <= max_pixel_fraction
    assert losses[0] < losses[1] < losses[-1]


@pytest.mark.parametrize("occluded_fraction", [0, 1])
def test_only_an_occlusion_keeps_its_pixels_and_covers_the_smallest_class(occluded_fraction, monkeypatch):
    monkeypatch.setattr("segguard.training.minibatch_replay.OCCLUDED_FRACTION", occluded_fraction)
    images, replays, _ = replay_one_batch(toys.VulnerableModel(), "sparse", filter_threshold=0)
    first, last = ((replays[index][0] != images[0]).any(2) for index in (1, -1))
    is_person = torch.tensor(toys.generate_scene(0)[1]) == toys.CLASSES.index("person")
    assert (last.any() and not (last & ~first).any() and first[is_person].any()) == bool(occluded_fraction)


def test_replays_ascend_through_quantization():
    exact, straight_through = (
        replay_one_batch(QuantizedModel(), "linf", mode)[2] for mode in ("exact", "straight_through")
    )
    assert straight_through[-1] > 1.2 * exact[-1]


def test_crops_of_different_sizes_keep_their_order():
    images, replays, _ = replay_one_batch(toys.VulnerableModel(), "linf", sizes=[SIZE, (32, 40), SIZE])
    assert all((crop - image).abs().max() <= 20 for crop, image in zip(replays[-1], images, strict=True))


def test_each_replay_of_a_corruption_is_drawn_anew():
    _, replays, losses = replay_one_batch(toys.VulnerableModel(), "corruption")
    assert len(replays) == REPLAY_COUNT and len(set(losses)) > REPLAY_COUNT / 2


def test_a_crop_that_no_patch_may_cover_stays_clean():
    policy = load_policy(make_threat_policy("patch") | {"critical_classes": ["person"]})
    model = open_model(toys.VulnerableModel(), policy.model, "directory", Options())[0]
    image, labels = torch.tensor(toys.generate_scene(0)[0]), torch.full(SIZE, toys.CLASSES.index("person"))
    replays, _ = BatchPerturber(policy, model, [0], BudgetFactors(1, 1)).start_replays([image], [labels])
    assert all(crop is image for (crop,) in islice(replays, REPLAY_COUNT))


@pytest.mark.parametrize(("threat", "clean_count"), [("sparse", 0), ("patch", 0), ("linf", 2)])
def test_clean_crops_and_feature_distillation_depend_on_the_threat(threat, clean_count):
    policy = load_policy(make_threat_policy(threat))
    model = open_model(toys.VulnerableModel(), policy.model, "directory", Options())[0]
    image, labels = map(torch.tensor, toys.generate_scene(0))
    perturber = BatchPerturber(policy, model, [0], BudgetFactors(1, 1))
    replays, recipe = perturber.start_replays([image] * 6, [labels.long()] * 6)
    assert sum(crop is image for crop in next(replays)) == clean_count
    assert (recipe.feature_weight == 0) == (threat == "patch")


@pytest.mark.parametrize(
    ("threat", "filter_threshold", "expected"),
    [("sparse", None, (12, 16)), ("sparse", 0, (6, 6)), ("linf", None, (6, 6))],
)
def test_only_an_unfiltered_l0_threat_gets_more_replays_and_clean_steps(threat, filter_threshold, expected):
    policy = load_policy(make_threat_policy(threat))
    model = open_model(toys.VulnerableModel(), policy.model, "directory", Options())[0]
    model.set_input_filter(filter_threshold)
    (scenario,) = plan_training_attacks(policy, model, 1).values()
    assert (scenario.recipe.replay_count, scenario.recipe.step_count) == expected


@pytest.mark.parametrize(("other_threat", "step_count", "last_layer_rate"), [("sparse", 16, 0), ("linf", 12, 1)])
def test_another_threat_removes_clean_steps_and_restores_the_late_rates(other_threat, step_count, last_layer_rate):
    values = make_threat_policy("sparse")
    (values["scenarios"]["other"],) = make_threat_policy(other_threat)["scenarios"].values()
    policy = load_policy(values)
    model = open_model(toys.VulnerableModel(), policy.model, "directory", Options())[0]
    recipe = next(iter(plan_training_attacks(policy, model, 1).values())).recipe
    assert recipe.step_count == step_count
    assert BatchPerturber(policy, model, [0], BudgetFactors(1, 1)).last_layer_rate == last_layer_rate
