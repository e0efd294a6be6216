"""The contract of every attack, through the real runner, and the details of the reference attacks."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from segguard.attacks import ATTACKS, Edit, Gradient, InputGradient
from segguard.attacks.base import compute_change_mask
from segguard.attacks.reference import segpar
from segguard.attacks.reference.accumulation import CommittedState, compute_label_rewards
from segguard.attacks.reference.cloak import replace_class
from segguard.attacks.regions import Groups, apportion
from segguard.attacks.registry import find_attack, parse_attack
from tests.support import toys
from tests.support.attack_tasks import collect_results, create_runner, create_scene_task, render_proposal, run_search

SPARSE_ATTACKS = [
    name for name in ATTACKS if find_attack(name, "sparse") and not find_attack(name, "sparse").targets_objects
]
VARIANTS = [
    *SPARSE_ATTACKS,
    *({"name": "noise", "kind": kind} for kind in ("hot", "dead")),
    *({"name": name, "reward": "standard"} for name in ("segpar", "pixle", "sparse_rs")),
    {"name": "rfpar", "reward": "discrepancy", "cohort": True},
    {"name": "segpar", "pixels": "box", "box_rate": 0.002, "cohort": True, "pool": "all"},
    {"name": "sparse_rs", "steps": 1},
    {"name": "pointwise", "success_ratio": [0.1, 0.3, 0.5]},
    {"name": "sparse_evo", "success_ratio": [0.1, 0.5], "adapt": False},
    {"name": "spgd", "projected": False, "loss": "cross_entropy"},
]


def record_attack(runner):
    """Return the queries of the per-image generators, and each image's adversarial examples."""
    queries = [run.query for run in runner.runs]
    with torch.no_grad():
        for _ in runner.iterate_steps():
            queries += [run.query for run in runner.runs if run.is_running]
    return queries, collect_results(runner)


@pytest.mark.parametrize("entry", VARIANTS, ids=str)
def test_attack_respects_budget_and_access_and_is_deterministic(entry):
    budgets = [(2, 0.02, 0.02), (3, 0.001, 1.0), (7, 1.0, 1.0), (25, 0.05, 0.002), (60, 0.03, 0.2)]
    for seed, (max_queries, sparsity, class_sparsity) in enumerate(budgets):
        budget = {"queries": max_queries, "sparsity": sparsity, "class_sparsity": class_sparsity}
        seeds = [seed] if max_queries > 25 else [seed, seed + 1]
        runner = create_runner(entry, budget, seeds)
        (queries, results), (_, repeated_results) = (
            record_attack(runner),
            record_attack(create_runner(entry, budget, seeds)),
        )
        is_white_box = find_attack(parse_attack(entry).name, "sparse").access == "gradients"
        assert is_white_box or not any(isinstance(query, Gradient | InputGradient) for query in queries)
        assert all(len(query.pixels.unique()) == len(query.pixels) for query in queries if isinstance(query, Edit))
        for run, images, repeated_images in zip(runner.runs, results, repeated_results, strict=True):
            assert run.queries <= max_queries
            assert images.dtype == np.uint8 and np.array_equal(images, repeated_images)
            labels = run.sample.frame.prediction
            for mask in (images != run.sample.frame.image).any(-1):
                assert mask.sum() <= sparsity * mask.size
                assert all(mask[labels == k].sum() <= class_sparsity * (labels == k).sum() for k in range(3))


@pytest.mark.parametrize("name", [name for name in SPARSE_ATTACKS if name not in ("noise", "fabricate")])
def test_search_finds_known_vulnerability_and_spends_its_budget(name, data, check):
    policy = toys.make_policy(data, ["noise", name], sparsity=0.01, queries=120)
    attacks = check(toys.VulnerableModel(), policy).scenarios["s"].attacks
    assert attacks[name].robust_miou < attacks["noise"].robust_miou - 0.04
    assert attacks[name].queries == 120 and attacks[name].sparsity > 0.007
    robust_report = check(toys.RobustModel(), policy)
    assert robust_report.scenarios["s"].worst_case.robust_miou > robust_report.clean.miou - 0.03


@given(st.integers(0, 10**6))
def test_rewards_count_label_transitions(seed):
    clean, committed, candidate = torch.randint(3, (3, 50), generator=torch.Generator().manual_seed(seed))
    new = ((committed == clean) & (candidate != clean)).sum()
    reverted = ((committed != clean) & (candidate == clean)).sum()
    fluctuating = ((committed != clean) & (candidate != clean) & (candidate != committed)).sum()
    assert compute_label_rewards("discrepancy", clean, committed, candidate).sum() == new - reverted
    assert compute_label_rewards("standard", clean, committed, candidate).sum() == new + reverted + fluctuating


@given(st.integers(0, 60), st.lists(st.tuples(st.integers(1, 99), st.integers(0, 20)), min_size=1, max_size=6))
def test_apportion_reaches_total_within_caps(total, classes):
    weights, caps = np.array(classes).T
    counts = apportion(total, weights, caps)
    assert counts.sum() == min(total, caps.sum()) and (counts <= caps).all()


@given(st.integers(0, 10**6))
def test_grouped_top_k_matches_stable_sort(seed):
    rng = np.random.default_rng(seed)
    count = rng.choice([50, 5000])
    group, priority = rng.choice([0, 1, 3], count), rng.integers(-20, 20, count).astype(np.float32)
    sizes = np.bincount(group, minlength=4)
    counts, order = rng.integers(sizes + 1), np.argsort(-priority, kind="stable")
    expected = np.concatenate([order[group[order] == index][:count] for index, count in enumerate(counts)])
    assert (
        Groups(torch.from_numpy(group), sizes).select_top(torch.from_numpy(priority), counts).tolist()
        == expected.tolist()
    )


def test_sampling_covers_exactly_the_unchanged_pixels():
    task = create_scene_task(9, sparsity=0.3)
    used = task.regions.project(task.uniform(40 * 48))
    state = CommittedState(task, Edit(used, task.corners(len(used))), task.regions.labels, 1)
    assert sorted(torch.cat([state.sample_pixels(state.unchanged_counts), used]).tolist()) == list(range(40 * 48))


def test_agent_on_patches_matches_dense_convolutions():
    task = create_scene_task(9, sparsity=0.05)
    layers = [(torch.randn(shape) / 9, torch.randn(shape[0])) for shape in [(32, 27), (64, 288), (4, 64)]]
    dense = task.image.permute(2, 0, 1)[None] / 255
    for weight, bias in layers[:2]:
        dense = F.conv2d(dense, weight.view(len(weight), 3, 3, -1).permute(0, 3, 1, 2), bias, padding=1).relu()
    expected = F.linear(dense[0].flatten(1).T, *layers[2])
    actual = segpar.Patches(task.image, torch.arange(len(expected)), max_value=255).compute_outputs(layers)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_reinforce_learns_rewarded_color():
    task, counts = create_scene_task(9, sparsity=0.05), np.array([8, 0, 0, 0])
    settings = parse_attack({"name": "segpar", "learning_rate": 0.003})
    empty_edit = Edit(torch.arange(0), task.corners(0))
    step = segpar.SegparStep(CommittedState(task, empty_edit, task.regions.labels, 1), counts, counts > 0, settings)
    reds = []
    for _ in range(80):
        pixels, colors = step.propose_pixels(0)
        assert (task.regions.group[pixels] == 0).all() and len(pixels.unique()) == 8
        reds.append(colors[:, 0].float().mean() / 255)
        list(step.observe_rewards((reds[-1] - 0.5) * torch.eye(4)[0], torch.tensor(True), reds[-1]))
    assert np.mean(reds[:3]) < 0.8 and np.mean(reds[-10:]) > 0.95


def test_segpar_policy_gradient_matches_autograd():
    task, counts = create_scene_task(9, sparsity=0.05), np.array([3, 2, 1, 0])
    state = CommittedState(task, Edit(torch.arange(0), task.corners(0)), task.regions.labels, 1)
    step = segpar.SegparStep(state, counts, counts > 0, parse_attack("segpar"))
    action, rewards = step.sample_action(), torch.tensor([1.0, -2.0, 0.5, 0.0])
    pool, objective = step._pixels.tolist(), 0  # small enough that each pixel has its own row of the outputs
    for pixel, color in zip(action.pixels.tolist(), action.colors, strict=True):
        outputs, class_index = action.outputs[pool.index(pixel)], task.regions.group[pixel]
        normalizer = action.outputs[task.regions.group[pool] == class_index, 0].logsumexp(0)
        color_term = torch.distributions.Bernoulli(logits=outputs[1:]).log_prob(color / 255).sum()
        objective += rewards[class_index] * (outputs[0] - normalizer + color_term)
    torch.testing.assert_close(action.compute_gradient(rewards), torch.autograd.grad(objective, action.outputs)[0])


def test_segpar_skips_declared_background():
    task = create_scene_task(40, sparsity=0.05)
    task.background = 0
    run_search(segpar.search(task, parse_attack("segpar")), task)
    assert task.regions.labels[compute_change_mask(render_proposal(task, task.best), task.image)].unique().tolist() == [
        1,
        2,
    ]


def test_cloak_hides_a_class_within_epsilon(data, check):
    assert replace_class(torch.tensor([[0, 2, 2, 2, 2, 1]]), 2).tolist() == [[0, 0, 0, 1, 1, 1]]
    scenario = {
        "budget": {"epsilon": [4, 150]},
        "attacks": ["cloak", {"name": "cloak", "label": "inside", "region": "class"}],
        "thresholds": {"classes": {"person": {"max_cloaked": 0.5}}},
    }
    policy = toys.make_policy(data, ["noise"], report_only=False)
    policy["scenarios"]["cloaking"] = scenario
    report = check(toys.RobustModel(), policy)
    result = report.scenarios["cloaking"]
    weak, strong = result.attacks["cloak"].cloaking
    assert (weak.cloaked_mean, strong.cloaked_mean, strong.preserved_mean) == (0, 1, 1)
    assert result.attacks["inside"].sparsity == pytest.approx(144 / 1920)
    assert report.verdict == "fail" and result.rules[0].value == 1
    assert report.scenarios["s"].worst_case.iou["person"] > 0.5
    assert toys.extract_metrics(check(toys.RobustModel(), policy)) == toys.extract_metrics(report)
