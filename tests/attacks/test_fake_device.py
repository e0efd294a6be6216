"""Every attack on every threat, on a device other than the host. See fake_device.py."""

from dataclasses import replace
from itertools import islice, pairwise, product

import numpy as np
import pytest
import torch

from segguard.attacks.run import create_task
from segguard.attacks.white_box import universal
from segguard.attacks.white_box.loop import GradientLoop
from segguard.models.inference.fast_path import FastPath
from segguard.threats import parse_budget
from segguard.training.minibatch_replay import ascend_training_loss
from tests.support import toys
from tests.support.attack_tasks import (
    FP32,
    SEARCHES,
    WHITE_BOX_SEARCHES,
    collect_results,
    create_samples,
    plan_search,
    start_search,
)
from tests.support.defenses import OCCLUSION_BUDGET, DefendedModel, OcclusionSensitiveModel, apply_median
from tests.support.fake_device import DEVICE, FakeGraph, use_fake_device

INITIALIZATION_QUERIES = 9  # each of which may synchronize
INPUT_SIZE = [27, 31]  # no divisor of the scenes' size


def create_scenes(count):
    return {seed: toys.generate_scene(seed) for seed in range(count)}


@pytest.mark.parametrize("search", [search for search in SEARCHES if search not in WHITE_BOX_SEARCHES])
def test_generator_stays_on_device_and_rarely_synchronizes(search):
    planned, model = plan_search(search, toys.VulnerableModel(), size=[20, 24])
    with use_fake_device() as device:
        runner = start_search(planned, model, create_samples(model, create_scenes(1), DEVICE))
        counts = [device.waits, *(device.waits for _ in runner.iterate_steps())]
        result = runner.runs[0].get_best_perturbation()
    assert result.mask.any()
    if planned.attack.targets_objects and planned.budget.kind == "sparse":  # each response decides the next query
        assert max(after - before for before, after in pairwise(counts)) == 1
    else:
        assert sum(after > before for before, after in pairwise(counts)) <= INITIALIZATION_QUERIES + len(counts) / 3


@pytest.mark.parametrize(
    ("search", "occludes"),
    [*product(WHITE_BOX_SEARCHES, [False]), ("auto-sparse-gradients", True), ("hide-sparse-gradients", True)],
)
def test_graph_replay_matches_eager_steps(search, occludes, monkeypatch):
    """The capture rejects a synchronization or a copy from the host, and the replay ignores rebound state."""
    monkeypatch.setattr("segguard.attacks.white_box.loop.MIN_CAPTURED_STEPS", 1)
    monkeypatch.setattr(FakeGraph, "replay_count", 0)
    if occludes:
        planned, model = plan_search(search, DefendedModel(apply_median, OcclusionSensitiveModel()), OCCLUSION_BUDGET)
    else:
        budget = {"epsilon": 8} if search.startswith("cloak") else {"queries": 22}
        planned, model = plan_search(search, toys.VulnerableModel(), budget, size=INPUT_SIZE)
    eager = collect_results(start_search(planned, model, create_samples(model, create_scenes(2))))
    with use_fake_device():
        samples = create_samples(model, create_scenes(2), DEVICE)
        replayed = collect_results(start_search(planned, model, samples, replace(FP32, graphed=True)))
    assert FakeGraph.replay_count >= 5
    np.testing.assert_equal(replayed, eager)


@pytest.mark.parametrize("search", WHITE_BOX_SEARCHES)
def test_launch_count_of_a_step_is_independent_of_batch_size(search, monkeypatch):
    step, launch_counts = GradientLoop.step, []

    def count_launches(loop):
        before = device.launch_count
        response = step(loop)
        launch_counts.append(device.launch_count - before)
        return response

    monkeypatch.setattr(GradientLoop, "step", count_launches)
    planned, model = plan_search(search, toys.VulnerableModel())
    for image_count in (1, 8):
        with use_fake_device() as device:
            steps = start_search(
                planned, model, create_samples(model, create_scenes(image_count), DEVICE)
            ).iterate_steps()
            expected_length = len(launch_counts) + 2
            while len(launch_counts) < expected_length:
                next(steps)
    assert launch_counts[1] == launch_counts[3] > 0


@pytest.mark.parametrize(
    "operation",
    [
        lambda values: values + torch.ones(3),
        lambda values: values.numpy(),
        lambda values: torch.rand(3, device=DEVICE, generator=torch.Generator()),
        lambda values: values.index_copy(0, values.long() * 0, values),
    ],
)
def test_fake_device_rejects_what_cuda_would(operation):
    with use_fake_device() as device:
        values = torch.arange(3.0, device=DEVICE)
        assert (values * 2).tolist() == [0, 2, 4] and device.waits == 1
        with pytest.raises((RuntimeError, TypeError, AssertionError)):
            operation(values)


@pytest.mark.parametrize(
    "operation",
    [
        lambda values: values.sum().item(),
        lambda values: values[values > 0],
        lambda values: values[[0, 1]],
        lambda values: values + torch.tensor([1.0, 2, 3], device=DEVICE),
    ],
)
def test_fake_capture_rejects_host_transfers(operation):
    with use_fake_device():
        values = torch.arange(3.0, device=DEVICE)
        with pytest.raises(RuntimeError, match="graph capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            operation(values)


def test_fake_replay_repeats_only_in_place_updates():
    with use_fake_device():
        updated, rebound, graph = torch.zeros(1, device=DEVICE), torch.zeros(1, device=DEVICE), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            updated.add_(1)
            rebound = rebound + 1
        for _ in range(3):
            graph.replay()
        assert (updated.item(), rebound.item()) == (3, 1)


@pytest.mark.parametrize("budget", [{"epsilon": 8}, {"pixels": 16}, {"patch": 0.02}], ids=str)
def test_universal_fit_stays_on_device_without_synchronizing(budget):
    search = f"auto-{parse_budget(budget | {'queries': 6}).kind}-gradients"
    planned, model = plan_search(search, toys.VulnerableModel(), size=INPUT_SIZE)
    planned = replace(planned, budget=parse_budget(budget | {"queries": 6, "universal": True}), queries=6)
    with use_fake_device() as device:
        samples = create_samples(model, create_scenes(2), DEVICE)
        tasks = [create_task(planned, sample, model) for sample in samples]
        counts = [device.waits for _ in universal.search(tasks, FastPath(model, FP32, samples[0].image), planned)]
    assert counts[-1] == counts[1]  # by then, each image is loaded and the patch location is chosen


@pytest.mark.parametrize("threat", ["sparse", "linf", "patch"])
def test_minibatch_replay_stays_on_device_without_synchronizing(threat):
    planned, model = plan_search(f"auto-{threat}-gradients", toys.VulnerableModel(), size=INPUT_SIZE)
    with use_fake_device() as device:
        samples, counts = create_samples(model, create_scenes(2), DEVICE), []
        tasks = {index: create_task(planned, sample, model) for index, sample in enumerate(samples)}
        for crops in islice(ascend_training_loss([sample.image for sample in samples], tasks, replay_count=6), 6):
            torch.stack(crops).sin().sum().backward()
            counts.append(device.waits)
    assert counts[-1] == counts[1]
