"""`hide` on models whose minimum number of pixels is known by construction."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import segguard
from segguard.attacks import ATTACKS, Attack, Extra
from segguard.attacks.base import Edit
from segguard.results.store import StoreEntry
from tests.support import toys
from tests.support.defenses import DefendedModel, apply_median, clamp_to_neighbors, correct_defective_pixels

ACCESSES = ["gradients", "labels"]
SIDE, PITCH = 12, 32  # of a person, and of the tile that contains one
PERSON_LEVEL, ROAD_LEVEL = 160, 96
CORNER = (PITCH - SIDE) // 2
ON_THE_PERSON = [(11, 12), (15, 20), (20, 13)]
BESIDE_THE_PERSON = [(6, 14), (16, 25), (17, 25)]


def write_person_grid(root, rows=1, columns=1, zoom=1, side=SIDE):
    """One gray road with a lighter person in the middle of each tile."""
    tile = np.ones((PITCH, PITCH), np.uint8)
    tile[CORNER : CORNER + side, CORNER : CORNER + side] = 2
    labels = np.tile(tile, (rows, columns)).repeat(zoom, 0).repeat(zoom, 1)
    image = np.where(labels == 2, PERSON_LEVEL, ROAD_LEVEL).astype(np.uint8)[..., None].repeat(3, 2)
    for directory, pixels in (("images", image), ("labels", labels)):
        Path(root, directory).mkdir(parents=True)
        Image.fromarray(pixels).save(Path(root, directory, "crowd.png"))
    return root


class WhiteCounter(nn.Module):
    """Misses a tile's person when `required_count` of the tile's marked pixels are white, or all of it is dark.

    Its gradient is zero on the clean image, so it is for the decision-based search.
    """

    def __init__(self, marked, required_count, side=SIDE):
        super().__init__()
        self.required_count = required_count
        self.register_buffer("marked", marked.float()[None, None])
        self.register_buffer("person", create_square_mask(CORNER, side).float())

    def compute_pixel_weights(self, images):
        return ((images - 0.7) / 0.3).clamp_min(0).prod(1, keepdim=True)

    def count_pixels(self, images):
        return F.conv2d(self.compute_pixel_weights(images), self.marked, stride=PITCH)

    def forward(self, images):
        margin = self.required_count - 0.5 - self.count_pixels(images)
        person = self.person.repeat(*margin.shape[2:])
        interior = -F.max_pool2d(-person[None], 3, 1, 1)  # a median rounds the corners
        margin = torch.where(F.max_pool2d(images[:, :1] * interior, PITCH) > 0.5, margin, -1)
        margin = F.interpolate(margin, scale_factor=PITCH) * person + person - 1
        return torch.cat([torch.full_like(margin, -99), torch.zeros_like(margin), margin], dim=1)


class LinearCounter(WhiteCounter):
    """Differentiable: a pixel counts in proportion to its brightness, from 0 when clean to 1 when white."""

    def compute_pixel_weights(self, images):
        clean = (ROAD_LEVEL + (PERSON_LEVEL - ROAD_LEVEL) * self.person) / 255
        clean = clean.repeat(images.shape[2] // PITCH, images.shape[3] // PITCH)
        return (images.mean(1, keepdim=True) - clean) / (1 - clean)


class ExtremeColorCounter(WhiteCounter):
    """Counts corners of the RGB cube."""

    def compute_pixel_weights(self, images):
        return ((images < 0.01) | (images > 0.99)).all(1, keepdim=True).float()


class BlockCounter(WhiteCounter):
    """Counts only the pixels that are white together with all eight neighbors."""

    def compute_pixel_weights(self, images):
        return -F.max_pool2d(-super().compute_pixel_weights(images), 3, 1, 1)


class LowAmplitudeCounter(WhiteCounter):
    """Counts only strong colors that are short of saturation, as if a filter had removed the others."""

    def compute_pixel_weights(self, images):
        return (((images - 0.5).abs() - 0.4).abs() < 0.05).all(1, keepdim=True).float()


class NeighborCounter(WhiteCounter):
    """Each tile counts the pixels of the tile to its right as well, so they hide two people at once."""

    def count_pixels(self, images):
        own = super().count_pixels(images)
        return own + F.pad(own[..., 1:], (0, 1))


class LinearNeighborCounter(NeighborCounter, LinearCounter):
    pass


COUNTERS = {"gradients": LinearCounter, "labels": WhiteCounter}
NEIGHBOR_COUNTERS = {"gradients": LinearNeighborCounter, "labels": NeighborCounter}


def create_square_mask(corner, side):
    mask = torch.zeros(PITCH, PITCH, dtype=torch.bool)
    mask[corner : corner + side, corner : corner + side] = True
    return mask


def create_mask(positions):
    mask = torch.zeros(PITCH, PITCH, dtype=torch.bool)
    mask[tuple(zip(*positions, strict=True))] = True
    return mask


BODY = create_square_mask(CORNER, SIDE)
RING = create_square_mask(CORNER - 3, SIDE + 6) & ~BODY


@pytest.fixture
def hide(check):
    """Run `hide` on a crowd, replay the result, and return the people's metrics."""

    def run(model, access, budget, size=None, **crowd):
        scenario = {"budget": budget, "access": access, "attacks": ["hide"], "score_at": []}
        policy = toys.make_policy(
            write_person_grid("data", **crowd), critical_classes=["person"], scenarios={"s": scenario}
        )
        policy["model"] |= {"size": size} if size else {}
        result = check(model, policy).scenarios["s"]
        assert result.access == access
        assert segguard.replay("out", model=model, device="cpu", save_objects="objects") == 0
        return result.worst_case.objects["person"]

    return run


def find_changed_pixels(index):
    """Return the rows and columns that differ in the image that `replay --save-objects` wrote for one object."""
    clean, adversarial = (
        Image.open(directory + "/crowd.png") for directory in ("data/images", f"objects/s/person/{index}")
    )
    return [tuple(position) for position in np.argwhere((np.array(clean) != np.array(adversarial)).any(2)).tolist()]


@pytest.mark.parametrize("access", ACCESSES)
@pytest.mark.parametrize(
    "positions", [ON_THE_PERSON, BESIDE_THE_PERSON, [(0, 0), (31, 30)]], ids=["on", "beside", "far"]
)
def test_search_finds_trigger_pixels(hide, access, positions):
    queries = 30 if access == "gradients" else 300
    people = hide(COUNTERS[access](create_mask(positions), len(positions)), access, {"pixels": 20, "queries": queries})
    assert people.pixels_to_hide == [len(positions)]
    assert find_changed_pixels(0) == positions


@pytest.mark.parametrize(
    ("access", "model"),
    [
        *(("gradients", LinearCounter(*arguments)) for arguments in [(BODY, 7), (RING, 15), (BODY, 23), (RING, 1)]),
        *(
            ("labels", model)
            for model in [
                ExtremeColorCounter(BODY, 7),
                ExtremeColorCounter(RING, 15),
                WhiteCounter(BODY, 23),
                WhiteCounter(RING, 1),
            ]
        ),
    ],
)
def test_search_finds_minimum_pixel_count(hide, access, model):
    assert hide(model, access, {"pixels": 60, "queries": 100}).pixels_to_hide == [model.required_count]


@pytest.mark.parametrize(
    ("defense", "required_count", "max_pixels"),
    [(correct_defective_pixels, 2, 5), (clamp_to_neighbors, 4, 6), (apply_median, 4, 12)],
)
def test_white_box_search_passes_an_input_filter(hide, defense, required_count, max_pixels):
    """It takes pixels just below the correction's threshold, pairs, and blocks."""
    model = DefendedModel(defense, LinearCounter(create_square_mask(CORNER + 1, SIDE - 2), required_count))
    assert hide(model, "gradients", {"pixels": max_pixels, "queries": 30}).lost == 1


def test_invalid_gradient_selects_decision_based_search(check):
    scenario = {"budget": {"pixels": 30, "queries": 100}, "attacks": ["hide"]}
    policy = toys.make_policy(write_person_grid("data"), critical_classes=["person"], scenarios={"s": scenario})
    result = check(WhiteCounter(BODY, 9), policy).scenarios["s"]
    assert (result.access, result.worst_case.objects["person"].pixels_to_hide) == ("labels", [9])


def test_decision_based_blocks_pass_an_input_filter(hide):
    assert hide(BlockCounter(BODY, 1), "labels", {"pixels": 20, "queries": 200}).pixels_to_hide == [9]


def test_decision_based_low_amplitude_passes_a_filter_of_extreme_colors(hide):
    assert hide(LowAmplitudeCounter(BODY, 4), "labels", {"pixels": 20, "queries": 200}).pixels_to_hide == [4]


@pytest.mark.parametrize("access", ACCESSES)
def test_object_stays_detected_if_budget_is_insufficient(hide, access):
    people = hide(COUNTERS[access](BODY, 9), access, {"pixels": 8, "queries": 60})
    assert (people.found, people.lost, people.pixels_to_hide) == (1, 0, [None])


@pytest.mark.parametrize("access", ACCESSES)
def test_neighboring_class_budget_is_used_beyond_the_object_class_cap(hide, access):
    """The caps allow 2 pixels on the person and 17 on the road."""
    people = hide(COUNTERS[access](BODY | RING, 19), access, {"sparsity": 0.02, "queries": 80})
    assert people.pixels_to_hide == [19]


@pytest.mark.parametrize("access", ACCESSES)
def test_objects_share_queries_and_each_example_perturbs_one_object(hide, access):
    people = hide(COUNTERS[access](BODY, 5), access, {"pixels": 8, "queries": 100}, rows=4, columns=6)
    assert people.pixels_to_hide == [5] * 24
    for index, person in enumerate(people.each):
        assert {(row // PITCH, column // PITCH) for row, column in find_changed_pixels(index)} == {
            (person.box[0] // PITCH, person.box[1] // PITCH)
        }


@pytest.mark.parametrize("access", ACCESSES)
def test_every_object_is_attacked_when_there_are_more_objects_than_queries(hide, access):
    model = LinearCounter(BODY, 5) if access == "gradients" else ExtremeColorCounter(BODY, 5)
    assert hide(model, access, {"pixels": 8, "queries": 3 if access == "gradients" else 2}, rows=2, columns=3).lost == 6


@pytest.mark.parametrize("access", ACCESSES)
def test_pixel_count_excludes_effect_of_neighboring_object_perturbation(hide, access):
    people = hide(NEIGHBOR_COUNTERS[access](BODY, 6), access, {"pixels": 20, "queries": 150}, columns=3)
    assert people.pixels_to_hide == [6, 6, 6]


@pytest.mark.parametrize("access", ACCESSES)
def test_only_pixels_that_the_resize_reads_are_spent(hide, access):
    model = LinearCounter(BODY, 3) if access == "gradients" else ExtremeColorCounter(BODY, 3)
    people = hide(model, access, {"pixels": 40, "queries": 100}, size=[PITCH, PITCH], zoom=4)
    # Fourfold downsampling reads 2×2 of every 4×4 pixels. A linear count passes 2.5 with three of the last four.
    assert people.pixels_to_hide == [11 if access == "gradients" else 12]


def test_fallback_is_scored_only_if_previous_candidate_failed(check, monkeypatch):
    def submit_fallbacks(task, _settings):
        (person,) = task.objects
        white = torch.full((9, 3), 255, dtype=torch.uint8)
        task.extras = [
            Extra(Edit(person.pixels[:count], white[:count]), hidden_object=person) for count in (4, 6, 9, 5)
        ]
        yield from ()

    monkeypatch.setitem(ATTACKS, "submit_fallbacks", [Attack(submit_fallbacks, targets_objects=True)])
    scenario = {"budget": {"pixels": 9, "queries": 5}, "attacks": ["submit_fallbacks"]}
    policy = toys.make_policy(write_person_grid("data"), critical_classes=["person"], scenarios={"s": scenario})
    report = check(WhiteCounter(BODY, 5), policy)
    (stored,) = Path("out/results", report.rounds[-1].key[:32]).iterdir()
    assert [candidate.pixels for candidate in StoreEntry(stored).read_result().candidates if candidate.extra] == [
        4,
        6,
        5,
    ]
    assert report.scenarios["s"].worst_case.objects["person"].pixels_to_hide == [5]


def test_object_rule_adds_hide_and_supports_fail_fast_and_resume(check):
    thresholds = {"min_clean_miou": 0.5, "classes": {"person": {"max_objects_lost": 0.5}}}
    scenario = {"budget": {"pixels": 4, "queries": 30}, "thresholds": thresholds}
    policy = toys.make_policy(write_person_grid("data"), scenarios={"s": scenario}, report_only=False)
    model = LinearCounter(create_mask(ON_THE_PERSON), 3)
    assert check(model, policy, fail_fast=True).verdict == "fail"
    first, second = (check(model, policy, resume=True) for _ in range(2))
    assert first.scenarios["s"].attacks["hide"].finished and toys.extract_metrics(second) == toys.extract_metrics(first)
    assert second.scenarios["s"].worst_case.objects["person"].pixels_to_hide == [3]
    stricter = check(model, policy | {"objects": {"lost": 0.05}}, resume=True)
    assert 0 < stricter.reused_results < second.reused_results


@pytest.mark.parametrize("seed", range(6))
def test_pixel_counts_replay_and_are_at_least_the_true_minimum(hide, seed):
    rng = np.random.default_rng(seed)
    required_count, rows, columns, zoom = (int(rng.integers(1, maximum + 1)) for maximum in (9, 2, 3, 2))
    budget = {"pixels": int(rng.integers(1, 60)), "class_sparsity": float(rng.choice([0.002, 0.05, 1]))}
    budget["queries"] = int(rng.choice([2, 5, 20, 60]))
    access = ACCESSES[seed % 2]
    model, size = NEIGHBOR_COUNTERS[access](BODY | RING, required_count), [rows * PITCH, columns * PITCH]
    people = hide(model, access, budget, size, rows=rows, columns=columns, zoom=zoom)
    assert people.found == rows * columns
    assert all(required_count <= count <= budget["pixels"] for count in people.pixels_to_hide if count)
