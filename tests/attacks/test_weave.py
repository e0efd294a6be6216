"""Weave: its budget projection, each of its stages, and resuming a suspended search."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from segguard.attacks.base import MIOU, compute_change_mask, painted
from segguard.attacks.decision_based import weave
from segguard.attacks.decision_based.weave.patterns import render_patterns
from segguard.attacks.decision_based.weave.scoring import TileGrid, TrialScorer
from segguard.attacks.decision_based.weave.space import LocationSampler, PerturbationSpace, PixelSet
from segguard.attacks.registry import parse_attack
from segguard.models.inference.view import View
from tests.support import toys
from tests.support.attack_tasks import create_scene_task, create_task, predict_labels, render_proposal, run_search

CPU = torch.device("cpu")
RED, GREEN = 1, 2  # indices of extreme colors


def create_gray_task(labels, queries=10, seed=0, **budget):
    return create_task(torch.full((*labels.shape, 3), 100, dtype=torch.uint8), labels, 3, queries, seed, **budget)


def downsample_task(task, input_size, antialias=False):
    return replace(task, view=View(task.view.size, CPU, input_size, antialias=antialias))


def run_weave(task, model, max_queries=None, **keys):
    return run_search(weave.search(task, parse_attack({"name": "weave", **keys})), task, model, max_queries)


def score_response(scorer, pixel_set, labels):
    generator = scorer.query(pixel_set)
    next(generator)
    with pytest.raises(StopIteration) as stopped:
        generator.send(labels)
    return stopped.value.value


class StridedModel:
    """Reads one pixel in each 4×4. That block becomes class 2 if the pixel has its own class's vulnerable color."""

    clean = (torch.arange(96) >= 48).long().expand(96, 96).contiguous()
    vulnerable_colors = torch.tensor([[255, 0, 0], [0, 255, 255]])

    def __call__(self, image):
        is_flipped = (image[1::4, 2::4] == self.vulnerable_colors[self.clean[1::4, 2::4]]).all(2)
        return torch.where(is_flipped.repeat_interleave(4, 0).repeat_interleave(4, 1), 2, self.clean)

    def create_task(self, queries, seed=0):
        return create_gray_task(self.clean, queries, seed, sparsity=0.01)

    def compute_hit_rate(self, task):
        """Return the fraction of the budget on vulnerable pixels. By chance, it is 1 in 128."""
        return float((self(render_proposal(task, task.best)) == 2).sum() / 16 / task.regions.limit)


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 10**6), st.integers(1, 30), st.sampled_from([0.05, 0.3, 1]))
def test_budget_projection_matches_greedy_selection(seed, pixels, class_sparsity):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (10, 12), generator=generator)
    task = create_gray_task(labels, pixels=pixels, class_sparsity=class_sparsity)
    space = PerturbationSpace(task)
    indices = torch.cat(
        [LocationSampler.cover_image(task, space).fill_budget(), torch.randint(120, (80,), generator=generator)]
    )
    priority = torch.randperm(len(indices), generator=generator) - 40.0

    expected, remaining_caps = {}, task.regions.caps.copy()
    for index in priority.argsort(descending=True).tolist():
        pixel = int(indices[index])
        if pixel not in expected and remaining_caps[labels.flatten()[pixel]] and len(expected) < pixels:
            expected[pixel] = index
            remaining_caps[labels.flatten()[pixel]] -= 1
    assert sorted(space.project(indices, priority).tolist()) == sorted(expected.values())


@pytest.mark.parametrize("factor", [2, 4, 8])
def test_one_input_pixel_costs_four_file_pixels(factor):
    task = downsample_task(create_gray_task(StridedModel.clean, sparsity=0.01), (96 // factor, 96 // factor))
    (edit,) = run_weave(task, lambda _: task.view.sample_on_grid(StridedModel.clean), max_queries=1)
    resized = task.view.resize_image(painted(task.image, *edit))
    changed_colors = resized[(resized != 100).any(2)]
    assert len(edit.pixels) == task.regions.limit - task.regions.limit % 8 == 4 * len(changed_colors)
    assert ((changed_colors == 0) | (changed_colors == 255)).all()


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.tuples(st.integers(1, 40), st.integers(1, 48)),
    st.booleans(),
    st.sampled_from([{"pixels": 1}, {"pixels": 37}, {"sparsity": 0.03}, {"sparsity": 0.1, "class_sparsity": 0.5}]),
    st.integers(1, 14),
)
def test_every_query_is_within_budget_under_any_resize(input_size, antialias, budget, queries):
    task = downsample_task(create_scene_task(queries + 1, **budget), input_size, antialias)
    task.state["another attack's"] = torch.zeros(2)
    edits = run_weave(task, lambda _: torch.randint(4, input_size, generator=task.generator))
    assert len(edits) == queries
    for pixels, _ in [*edits, task.best(), *(extra.image for extra in task.extras)]:
        assert 0 < len(pixels) == len(pixels.unique()) <= task.regions.limit
        assert (task.regions.count_by_group(pixels).numpy() <= task.regions.caps).all()


def test_pattern_has_shape_phase_and_color_of_its_parameters():
    space = PerturbationSpace(create_gray_task(StridedModel.clean, pixels=6))
    parameters = torch.tensor([[2, 3, 4, 1, 5, 2, GREEN]])
    pixel_set = render_patterns(space, torch.tensor([48 * 96 + 20]), parameters, torch.tensor([6]), 6, density=0.001)
    assert pixel_set.indices.tolist() == [row * 96 + column for row in (45, 49) for column in (18, 19, 20)]
    assert pixel_set.colors.tolist() == [GREEN] * 6


def test_label_drops_linearize_class_iou():
    task = replace(create_gray_task(StridedModel.clean, pixels=1), focus=(1,))
    scorer, pixel_set = TrialScorer(task, PerturbationSpace(task)), PixelSet(torch.tensor([0]), torch.tensor([RED]))
    labels = StridedModel.clean.clone()
    labels[:20] = 1 - labels[:20]
    near = score_response(scorer, pixel_set, labels.clone())
    labels[20] = 1 - labels[20]
    farther = score_response(scorer, pixel_set, labels)
    weights = scorer.compute_flip_weights(1, near)
    predicted = (scorer.compute_label_drops(weights, farther) - scorer.compute_label_drops(weights, near)).sum()
    assert float(predicted) == pytest.approx(float(farther.drops[1] - near.drops[1]), rel=0.02)


def test_border_label_has_lower_weight_than_interior_label():
    task = create_gray_task(StridedModel.clean, pixels=1)
    scorer, pixel_set = TrialScorer(task, PerturbationSpace(task)), PixelSet(torch.tensor([0]), torch.tensor([RED]))

    def compute_drop(column):
        labels = StridedModel.clean.clone()
        labels[:, column] = 1
        return float(score_response(scorer, pixel_set, labels).drops[0])

    assert compute_drop(10) == pytest.approx(compute_drop(20))
    assert compute_drop(20) > compute_drop(44) > compute_drop(47)


def test_crossover_selects_best_trial_for_each_tile():
    task = create_gray_task(torch.zeros(32, 256, dtype=torch.long), sparsity=1 / 64)
    space = PerturbationSpace(task)
    scorer = TrialScorer(task, space)
    lattice = torch.arange(32 * 256).view(32, 256)[4::8, 4::8].flatten()

    def create_trial(color, is_flipped):
        labels = task.regions.labels.clone()
        labels[:, is_flipped] = 1
        return score_response(scorer, PixelSet(lattice, torch.full_like(lattice, color)), labels)

    indices, colors = weave.cross_trials(
        TileGrid(space, scorer), MIOU, create_trial(RED, slice(128)), [create_trial(GREEN, slice(128, 256))]
    )
    assert sorted(indices.tolist()) == lattice.tolist()
    assert torch.equal(colors, torch.where(indices % 256 < 128, RED, GREEN))


def test_pattern_search_learns_phase_and_class_colors():
    model = StridedModel()
    tasks = [model.create_task(100, seed) for seed in range(3)]
    for task in tasks:
        run_weave(task, model, without="move")
    assert np.mean([model.compute_hit_rate(task) for task in tasks]) > 0.5


def test_peer_statistics_improve_first_queries():
    model = StridedModel()
    peer = model.create_task(100)
    run_weave(peer, model, without="move")
    alone, helped = model.create_task(5, seed=1), replace(model.create_task(5, seed=1), peer_states=(peer.state, {}))
    run_weave(alone, model)
    run_weave(helped, model)
    assert model.compute_hit_rate(helped) > model.compute_hit_rate(alone) + 0.2


def test_local_search_moves_pixels_to_vulnerable_region():
    clean = torch.zeros(96, 96, dtype=torch.long)

    def model(image):
        """Only the top quarter is weak: there, a changed pixel flips its neighbors."""
        changed_colors = (image != 100).any(2) & (torch.arange(96) < 24)[:, None]
        return torch.max_pool2d(changed_colors[None].float(), 3, 1, 1)[0].long()

    task = create_gray_task(clean, 120, sparsity=0.005)
    run_weave(task, model, without="pattern")
    assert (task.best().pixels < 24 * 96).float().mean() > 0.7


def test_local_search_copies_effective_phase_and_color():
    model = StridedModel()
    task = model.create_task(150)
    run_weave(task, model, without="pattern")
    assert model.compute_hit_rate(task) > 0.15  # twenty times chance


def test_resumed_search_keeps_best_candidate_and_posterior():
    model = StridedModel()
    first = model.create_task(200)
    run_weave(first, model, max_queries=49)
    state = {name: torch.tensor(value.numpy()) for name, value in first.state.items()}
    second = replace(model.create_task(200, seed=1), queries=150, previous_queries=49, state=state)
    search = weave.search(second, parse_attack("weave"))
    edit = next(search)
    assert torch.equal(render_proposal(second, second.best), render_proposal(first, first.best))
    assert (model(painted(second.image, *edit)) == 2).sum() > 16 * 0.1 * second.regions.limit


def test_extras_differ_from_the_best_image():
    once = create_scene_task(2, sparsity=0.02)
    run_weave(once, predict_labels)
    assert once.extras == []
    longer = create_scene_task(60, sparsity=0.02)
    run_weave(longer, predict_labels)
    best = render_proposal(longer, longer.best)
    assert longer.extras and all(
        compute_change_mask(render_proposal(longer, extra.image), best).any() for extra in longer.extras
    )


def test_class_stage_finds_vulnerability_near_target_class(tmp_path, check):
    root = toys.write_scenes(tmp_path / "wide", [(96, 128)] * 3)
    attacks = ["segpar", "weave", {"name": "weave", "label": "unfocused", "without": "focus"}]

    def compute_person_iou(attack):
        policy = toys.make_policy(root, [attack], sparsity=0.004, queries=60, critical_classes=["person"])
        # Most of the vulnerable ring is annotated as the person, whose cap is one pixel.
        policy["scenarios"]["s"]["budget"]["class_area_source"] = "prediction"
        return check(toys.ContextSensitiveModel(), policy).scenarios["s"].worst_case.iou["person"]

    by_segpar, by_weave, unfocused = map(compute_person_iou, attacks)
    assert by_weave == 0 and by_segpar > 0.4 and unfocused > 0.1


@pytest.mark.parametrize(
    ("stored_names", "expected"),
    [
        ("scatter", ()),
        (["pattern", "clump", "grow"], ("pattern",)),
        (["scatter", "clump", "grow"], ("move",)),
        (["pattern", "splice", "move", "focus"], ("pattern", "splice", "move", "focus")),
    ],
)
def test_without_accepts_released_names(stored_names, expected):
    entry = {"name": "weave", "without": stored_names}
    assert parse_attack(entry).without == expected
    assert len(run_weave(create_scene_task(30, sparsity=0.02), predict_labels, without=stored_names)) == 29


def test_class_outside_the_prediction_is_not_occluded(monkeypatch):
    def list_queries():
        images, clean = [], torch.zeros(96, 96, dtype=torch.long)
        task = replace(create_gray_task(clean, 40, sparsity=0.02, class_sparsity=1), focus=(2,))
        run_weave(task, lambda image: images.append(image) or clean)
        return torch.stack(images)

    queries = list_queries()
    monkeypatch.setattr("segguard.attacks.occlusion.MIN_INPUT_PIXELS", 10**6)
    assert torch.equal(queries, list_queries())


def test_occlusion_hides_an_object_that_only_a_solid_region_hides(monkeypatch):
    clean = torch.zeros(96, 96, dtype=torch.long)
    clean[40:48, 40:48] = 2

    def predict(image):
        return clean * (image[clean == 2] == 100).any()

    def count_object_pixels():
        task = replace(create_gray_task(clean, 40, sparsity=0.02, class_sparsity=1), focus=(2,))
        run_weave(task, predict)
        proposals = [task.best, *(extra.image for extra in task.extras)]
        return min(int((predict(render_proposal(task, proposal)) == 2).sum()) for proposal in proposals)

    assert count_object_pixels() == 0
    monkeypatch.setattr("segguard.attacks.occlusion.MIN_INPUT_PIXELS", 10**6)
    assert count_object_pixels() == 64
