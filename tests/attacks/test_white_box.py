"""Properties of the batched white-box core that are independent of its tuning."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from segguard.attacks.run import ResumePoint, create_task
from segguard.attacks.white_box.batch import ImageBatch
from segguard.attacks.white_box.losses import IouLoss
from segguard.attacks.white_box.selection import GroupTopK, rank_within_groups
from segguard.metrics.objects import ObjectSet, find_objects
from tests.support import toys
from tests.support.attack_tasks import WHITE_BOX_SEARCHES, collect_results, create_samples, plan_search, start_search
from tests.support.defenses import (
    OCCLUSION_BUDGET,
    BlueSensitiveModel,
    DefendedModel,
    OcclusionSensitiveModel,
    apply_median,
    clamp_to_neighbors,
    correct_defective_pixels,
)

ANY_QUERY_COUNT_SEARCHES = [search for search in WHITE_BOX_SEARCHES if not search.startswith("cloak")]
ROAD, PERSON = 1, 2
GROUP_COUNT = 4


def draw_groups_and_scores(seed):
    rng = np.random.default_rng(seed)
    shape = 3, rng.choice([1, 8, 200])
    return rng.choice([0, 1, 3], shape), rng.integers(0, 30, shape).astype(np.float32) * 2.0 ** rng.integers(-90, 90)


@given(st.integers(0, 10**6))
def test_group_top_k_matches_stable_sort(seed):
    groups, scores = draw_groups_and_scores(seed)
    max_counts = np.random.default_rng(seed).integers(0, groups.shape[1] // 2 + 2, (len(groups), GROUP_COUNT))
    top_k = GroupTopK(SimpleNamespace(to_device=torch.from_numpy), torch.from_numpy(groups), max_counts)
    selected = top_k.select(torch.from_numpy(scores).float())
    for row, order in enumerate(np.argsort(-scores, kind="stable")):
        expected = [order[groups[row, order] == group][:count] for group, count in enumerate(max_counts[row])]
        assert selected[row, top_k.is_slot[row]].tolist() == np.concatenate(expected).tolist()


@given(st.integers(0, 10**6), st.booleans())
def test_rank_within_groups_counts_preceding_entries(seed, share_ties):
    groups, scores = draw_groups_and_scores(seed)
    is_earlier = np.tri(groups.shape[1], k=-1, dtype=bool) & (not share_ties)
    precedes = (scores[:, None] > scores[..., None]) | (scores[:, None] == scores[..., None]) & is_earlier
    expected = (precedes & (groups[:, None] == groups[..., None])).sum(2)
    ranks = rank_within_groups(torch.from_numpy(groups), torch.from_numpy(scores).float(), share_ties)
    assert ranks.tolist() == expected.tolist()


def create_crowded_scene(person_count):
    """A scene whose people are 4×4 squares, in rows of seven."""
    image, labels = toys.generate_scene(0)
    labels = np.where(np.arange(40)[:, None] < 16, 0, np.ones_like(labels))
    for index in range(person_count):
        top, left = 2 + 7 * (index // 7), 2 + 6 * (index % 7)
        labels[top : top + 4, left : left + 4] = PERSON
    noise = np.random.default_rng(person_count).integers(-8, 9, image.shape)
    return (toys.COLORS[labels] + noise).astype(np.uint8), labels


def create_mixed_scenes():
    """They differ in size, class caps and object count."""
    scenes = [
        toys.generate_scene(0),
        toys.generate_scene(1, (32, 36)),
        toys.generate_scene(2),
        *map(create_crowded_scene, (0, 3, 9)),
    ]
    return dict(enumerate(scenes))


def assert_batch_invariance(planned, model, scenes):
    samples = create_samples(model, scenes)
    batched = collect_results(start_search(planned, model, samples))
    for sample, actual in zip(samples, batched, strict=True):
        (expected,) = collect_results(start_search(planned, model, [sample]))
        np.testing.assert_equal(actual, expected, err_msg=f"scene {sample.name}")


@pytest.mark.parametrize("search", WHITE_BOX_SEARCHES)
def test_result_is_independent_of_batch(search):
    budget = {"epsilon": 4} if search.startswith("cloak") else {"queries": 24}
    assert_batch_invariance(*plan_search(search, toys.VulnerableModel(), budget), create_mixed_scenes())


def filter_images_with_dark_corner(images):
    is_dark = images[:, :, -4:, :4].mean((1, 2, 3), keepdim=True) < 0.15
    return torch.where(is_dark, clamp_to_neighbors(images), images)


@pytest.mark.parametrize("search", ["auto-sparse-gradients", "hide-sparse-gradients"])
def test_filtered_row_does_not_change_unfiltered_row(search):
    scenes = {seed: toys.generate_scene(seed) for seed in range(2)}
    scenes[1][0][-4:, :4] = (0, 20, 0)
    assert_batch_invariance(
        *plan_search(search, DefendedModel(filter_images_with_dark_corner, toys.VulnerableModel())), scenes
    )


@pytest.mark.parametrize("search", ["auto-sparse-gradients", "hide-sparse-gradients"])
def test_occlusion_is_independent_of_batch(search):
    model = DefendedModel(apply_median, OcclusionSensitiveModel())
    assert_batch_invariance(*plan_search(search, model, OCCLUSION_BUDGET), create_mixed_scenes())


@pytest.mark.parametrize("search", ["auto-sparse-gradients", "hide-sparse-gradients"])
def test_occlusion_hides_a_person_that_the_gradient_does_not(search, monkeypatch):
    planned, model = plan_search(search, DefendedModel(apply_median, OcclusionSensitiveModel()), OCCLUSION_BUDGET)
    samples = create_samples(model, {seed: toys.generate_scene(seed) for seed in range(2)})

    def count_person_pixels():
        results = collect_results(start_search(planned, model, samples))
        return sum(min((model.predict(torch.from_numpy(image)) == PERSON).sum() for image in row) for row in results)

    occluded_count = count_person_pixels()
    monkeypatch.setattr("segguard.attacks.occlusion.MIN_INPUT_PIXELS", 10**6)
    assert occluded_count < count_person_pixels() / 3


def compute_accuracy(model, sample, image):
    return float((model.predict(torch.from_numpy(image)) == sample.prediction).float().mean())


@pytest.mark.parametrize(
    ("defense", "stops"),
    [
        (torch.clone, (2, 3, 4)),
        (torch.clone, (10, 25)),
        (clamp_to_neighbors, (10,)),
        (correct_defective_pixels, (10, 30)),
    ],
)
def test_resumed_search_matches_strength_of_uninterrupted_one(defense, stops):
    """Each image resumes alone, so its state must not depend on the batch that saved it."""
    planned, model = plan_search("auto-sparse-gradients", DefendedModel(defense, BlueSensitiveModel()), {"queries": 50})
    samples = create_samples(model, {seed: toys.generate_scene(seed) for seed in range(2)})
    resume_points = [ResumePoint()] * len(samples)
    for stop in stops:
        runner = start_search(planned, model, samples, stop=stop, resume_points=resume_points)
        collect_results(runner)
        assert [run.queries for run in runner.runs] == [stop] * len(samples)
        states = [{name: values.numpy() for name, values in run.task.state.items()} for run in runner.runs]
        resume_points = [ResumePoint(stop, state) for state in states]
    uninterrupted = collect_results(start_search(planned, model, samples))
    drops = np.zeros(2)
    for sample, resume_point, expected in zip(samples, resume_points, uninterrupted, strict=True):
        runner = start_search(planned, model, [sample], resume_points=[resume_point])
        (resumed,) = collect_results(runner)
        assert runner.runs[0].queries == 50
        drops += [1 - compute_accuracy(model, sample, images[0]) for images in (resumed, expected)]
    assert drops[0] > 0.75 * drops[1] > 0


@pytest.mark.parametrize("search", ANY_QUERY_COUNT_SEARCHES)
def test_small_query_budget_is_spent_and_changes_the_image(search):
    planned, model = plan_search(search, toys.VulnerableModel())
    samples = create_samples(model, {0: toys.generate_scene(0)})
    for queries in range(2, 13):
        runner = start_search(replace(planned, queries=queries), model, samples)
        (images,) = collect_results(runner)
        assert runner.runs[0].queries == queries
        assert (images != samples[0].frame.image).any() or runner.runs[0].task.untried_objects


@pytest.mark.parametrize("search", [search for search in WHITE_BOX_SEARCHES if "sparse" in search])
@pytest.mark.parametrize(("input_size", "antialias"), [((40, 48), False), ((27, 31), False), ((17, 23), True)])
def test_class_caps_are_respected_under_any_resize(search, input_size, antialias):
    """A class_sparsity of 0.0025 leaves the person no pixel, and the sky and the road one or two."""
    planned, model = plan_search(
        search, toys.VulnerableModel(), {"class_sparsity": 0.0025, "queries": 8}, size=input_size
    )
    model = replace(model, pipeline=replace(model.pipeline, antialias=antialias))
    samples = create_samples(model, {seed: toys.generate_scene(seed) for seed in range(2)})
    for sample, images in zip(samples, collect_results(start_search(planned, model, samples)), strict=True):
        caps = (0.0025 * np.bincount(sample.host_ground_truth.ravel())).astype(int)
        counts = [
            np.bincount(sample.host_ground_truth[mask], minlength=3) for mask in (images != sample.frame.image).any(3)
        ]
        assert caps[PERSON] == 0 and (counts <= caps).all() and np.any(counts)


@pytest.mark.parametrize("search", [search for search in ANY_QUERY_COUNT_SEARCHES if not search.startswith("hide")])
def test_image_without_annotation_is_attacked_against_its_prediction(search):
    budgets = {"linf": {"epsilon": 40}, "sparse": {"class_area_source": "prediction"}, "patch": {}}
    planned, model = plan_search(search, toys.VulnerableModel(), budgets[search.split("-")[1]] | {"queries": 10})
    image, labels = toys.generate_scene(0)
    (sample,) = create_samples(model, {0: (image, np.full(labels.shape, -1, np.int16))})
    (images,) = collect_results(start_search(planned, model, [sample]))
    assert compute_accuracy(model, sample, images[0]) < 0.99


@pytest.mark.parametrize("search", ["hide-sparse-gradients", "hide-patch-gradients"])
def test_image_without_objects_takes_no_query(search):
    planned, model = plan_search(search, toys.RobustModel())
    samples = create_samples(model, {count: create_crowded_scene(count) for count in (0, 1)})
    runner = start_search(planned, model, samples)
    assert (collect_results(runner)[0] == samples[0].frame.image).all()
    assert [run.queries for run in runner.runs] == [1, planned.queries]


@pytest.mark.parametrize(("search", "queries"), [("hide-sparse-gradients", 6), ("hide-patch-gradients", 10)])
def test_run_attacks_only_its_object_classes_and_lists_the_others_as_untried(search, queries):
    """The road is the last and largest object, and its box contains every person."""
    planned, model = plan_search(search, toys.RobustModel(), {"queries": queries})
    image, labels = create_crowded_scene(35)
    labels[:16], image[:16] = 0, toys.COLORS[0]
    members = [member for index in (PERSON, ROAD) for member in find_objects(labels, None, index, min_area=1)]
    (sample,) = create_samples(model, {0: (image, labels)})
    samples = [replace(sample, objects=ObjectSet(tuple(members)))]
    runner = start_search(replace(planned, object_classes=(ROAD,)), model, samples)
    collect_results(runner)
    assert sorted(runner.runs[0].untried_objects) == list(range(len(members) - 1))


def test_steepened_tail_moves_weight_from_large_margins_to_small_ones_as_a_stage_ends():
    planned, model = plan_search("auto-linf-gradients", toys.VulnerableModel())
    (sample,) = create_samples(model, {0: toys.generate_scene(0)})
    batch = ImageBatch([create_task(planned, sample, model)])
    classes = batch.sample_ground_truth(batch.target_classes).clamp_min(0)
    margins = torch.linspace(0.01, 2, classes.shape[1])[None]

    def compute_weight_ratio(steepens_tail, progress):
        logits = torch.zeros(1, batch.num_classes, margins.shape[1]).scatter_(1, classes[:, None], margins[:, None])
        loss, _ = IouLoss(batch, steepens_tail=steepens_tail)(logits.requires_grad_(), torch.tensor([[progress]]))
        weights = torch.autograd.grad(loss, logits)[0].abs().amax(1)[0]
        return float(weights[-1] / weights[0])

    assert compute_weight_ratio(True, 0.0) == compute_weight_ratio(False, 0.0)
    assert compute_weight_ratio(True, 1.0) < 0.01 * compute_weight_ratio(False, 1.0)
