"""The CUDA paths. These are skipped without a GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import segguard
from segguard.commands.inputs import open_model
from segguard.config.model import ModelSettings
from segguard.config.options import Options
from segguard.demo.scenes import generate_street_scene
from segguard.engine import helper_processes
from segguard.engine.worker import Worker
from segguard.models.inference.fast_path import FastPath, list_inference_modes
from segguard.models.inference.optimization import GRAPH_CAPTURE_THRESHOLD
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

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda")
FASTEST_GRADIENT_MODE, FULL_PRECISION_MODE = "bf16, CUDA graph", "fp32, folded"


def test_every_mode_agrees_with_the_exact_path_and_never_synchronizes(demo):
    model = open_model(demo[0], ModelSettings(), "folder", Options())[0]
    model.to(DEVICE)
    images = torch.stack([torch.from_numpy(generate_street_scene(seed)[0]) for seed in range(4)]).to(DEVICE)
    expected = torch.stack([model.predict(image) for image in images])
    for mode in list_inference_modes(model, DEVICE)[:-1]:
        path = FastPath(model, mode, images[0])
        for _ in range(GRAPH_CAPTURE_THRESHOLD + 2):
            path.predict_labels(images.flip(0))
        torch.cuda.set_sync_debug_mode("error")
        try:
            labels = path.predict_labels(images)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert (labels == expected).float().mean() > 0.99 and path.pop_finite_flag(), mode


@pytest.mark.parametrize("search", SEARCHES)
def test_attack_runs_in_the_fastest_mode_and_replays_on_a_cpu(search, data, check):
    """A failed capture only selects a slower mode, so the mode is asserted too."""
    name, attack = SEARCHES[search]
    policy = toys.make_policy(data, critical_classes=["person"], scenarios={"s": toys.make_scenario(name, attack)})
    report = check(toys.VulnerableModel(), policy, device=DEVICE.type)
    (result,) = report.scenarios["s"].attacks.values()
    assert result.finished and result.access == attack.access and result.sparsity > 0
    expected_mode = FULL_PRECISION_MODE if attack.threat == "linf" else FASTEST_GRADIENT_MODE
    assert not attack.batched or report.run.search_paths == [expected_mode]
    assert segguard.replay("out", model=toys.VulnerableModel(), device="cpu") < 1e-3


@pytest.mark.parametrize("search", WHITE_BOX_SEARCHES)
def test_graph_replay_matches_eager_steps(search, monkeypatch):
    """Atomic additions make CUDA's sums vary, so this compares the fractions of changed predictions."""
    replay, replayed_graphs = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replayed_graphs.append(replay(graph)))
    monkeypatch.setattr("segguard.attacks.white_box.loop.MIN_CAPTURED_STEPS", 1)
    budget = {"epsilon": 80 if search.startswith("cloak") else 36} if "linf" in search else {}
    planned, model = plan_search(search, toys.VulnerableModel(), budget, size=[27, 31])
    samples = create_samples(model, {seed: toys.generate_scene(seed) for seed in range(4)}, DEVICE)

    def measure_changed_fraction(mode):
        results = collect_results(start_search(planned, model, samples, mode))
        predictions = (model.predict(torch.from_numpy(images[0]).to(DEVICE)).cpu().numpy() for images in results)
        return np.mean([labels != sample.frame.prediction for labels, sample in zip(predictions, samples, strict=True)])

    eager, replayed = map(measure_changed_fraction, (FP32, replace(FP32, graphed=True)))
    assert len(replayed_graphs) >= 5 and replayed == pytest.approx(eager, rel=0.2, abs=0.002)


def test_helper_processes_match_one_process(data, check, monkeypatch, caplog):
    policy, process, own_rounds = toys.make_policy(data, ["weave"], queries=40), Worker.process_batch, set()

    def record_round(worker, round_, batch, on_queries):
        own_rounds.update(str(round_) for _ in batch)
        process(worker, round_, batch, on_queries)

    monkeypatch.setenv(helper_processes.COUNT_VARIABLE, "0")
    expected = check(toys.VulnerableModel(), policy, device=DEVICE.type, deterministic=True)
    monkeypatch.setenv(helper_processes.COUNT_VARIABLE, "2")
    monkeypatch.setattr(Worker, "process_batch", record_round)
    actual = check(toys.VulnerableModel(), policy, device=DEVICE.type, deterministic=True)
    assert own_rounds == {"clean"}, caplog.text
    assert toys.extract_metrics(actual) == toys.extract_metrics(expected)


def test_fast_path_is_as_strong_as_the_exact_one(demo, check):
    fast, exact = (check(*demo[:2], device=DEVICE.type, exact=exact).scenarios["sparse"] for exact in (False, True))
    assert fast.worst_case.robust_miou == pytest.approx(exact.worst_case.robust_miou, abs=0.01)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_count_each_image_once(demo, check):
    one, two = (check(*demo[:2], device=DEVICE.type, devices=count) for count in (1, 2))
    assert two.clean == one.clean and two.run.total_queries == one.run.total_queries
