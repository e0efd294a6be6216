"""The searches for L∞ perturbations and for patches, on models whose vulnerability is known."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from segguard.attacks.decision_based.linf import LinfSpace
from segguard.models.inference.view import View
from segguard.threats.linf import LinfThreat
from segguard.threats.patch import find_unprotected_squares
from tests.support import toys
from tests.support.defenses import DefendedModel, create_opencv_defense, distort_gradient


class StripeSensitiveModel(toys.RobustModel):
    """The only L∞ vulnerability: all turns to person when rows differ in brightness from their neighbors."""

    def forward(self, images):
        scores = self.colour(images)
        rows = images.mean((1, 3), keepdim=True)
        contrast = 400 * rows.diff(dim=2).abs().clamp_max(0.04).mean(2, keepdim=True)
        return torch.cat([scores[:, :2], scores[:, 2:] + contrast], dim=1)


class CornerSensitiveModel(toys.RobustModel):
    """The only way to hide the person: redden the 4×4 pixels in the bottom right corner."""

    def forward(self, images):
        scores = self.colour(images)
        corner = images[:, :, -4:, -4:].mean((2, 3), keepdim=True)
        redness = corner[:, :1] - corner[:, 1:2]
        return torch.cat([scores[:, :2], scores[:, 2:] - 5 * redness], dim=1)


class RoundingModel(toys.RobustModel):
    def forward(self, images):
        return self.colour((images * 255).round() / 255)


@pytest.fixture
def attack(data, check):
    def run(model, budget, access="gradients", attacks=("auto",), **top):
        scenarios = {"s": {"budget": budget, "attacks": list(attacks)} | ({"access": access} if access else {})}
        policy = toys.make_policy(data, critical_classes=["person"], scenarios=scenarios) | top
        return check(model, policy).scenarios["s"]

    return run


@pytest.mark.parametrize(("model", "queries"), [(toys.RobustModel, 2), (toys.RobustModel, 30), (RoundingModel, 30)])
def test_linf_search_flips_every_pixel_that_a_linear_model_allows(model, queries, attack):
    """Road turns to sky where green leads blue by at most twice epsilon, and nothing else can change it."""
    epsilon = 33
    roads = [image[labels == 1].astype(int) for image, labels in map(toys.generate_scene, range(3))]
    unflippable_count = sum(np.sum(road[:, 1] - road[:, 2] > 2 * epsilon) for road in roads)
    ties = sum(np.sum(road[:, 1] - road[:, 2] == 2 * epsilon) for road in roads)
    scenario = attack(model(), {"epsilon": [2, epsilon], "queries": queries})
    road_true_positives = np.array(scenario.worst_case.pooled_counts)[:, 1, 0].sum()
    assert unflippable_count <= road_true_positives <= unflippable_count + ties < 0.8 * sum(map(len, roads))


def test_decision_based_search_finds_the_pattern_that_white_noise_misses(attack):
    results = attack(StripeSensitiveModel(), {"epsilon": 6, "queries": 60}, "labels", ["noise", "auto"]).attacks
    assert results["auto"].robust_miou < 0.15 and results["noise"].robust_miou > 0.5


@pytest.mark.parametrize("budget", [{"epsilon": 6, "queries": 60}, {"patch": 0.1, "queries": 60}], ids=str)
def test_invalid_gradient_selects_decision_based_search(budget, attack):
    expected = attack(StripeSensitiveModel(), budget, "labels").worst_case.robust_miou
    result = attack(distort_gradient(torch.neg, StripeSensitiveModel()), budget, access=None)
    assert (result.access, result.worst_case.robust_miou) == ("labels", expected)


def test_partial_gradient_does_not_hide_an_linf_vulnerability(attack):
    """A bridge to the first convolution restores the gradient of the colors, but not that of the stripes."""
    model = DefendedModel(create_opencv_defense(np.copy), StripeSensitiveModel())
    assert attack(model, {"epsilon": 6, "queries": 60}, access=None).worst_case.robust_miou < 0.15


def test_patch_search_finds_vulnerable_location_and_color(attack):
    scenario = attack(CornerSensitiveModel(), {"patch": 0.01, "queries": 30}, attacks=["noise", "auto"])
    assert scenario.worst_case.iou["person"] < 0.01 and scenario.attacks["noise"].iou["person"] > 0.5


class TwoCornerSensitiveModel(toys.RobustModel):
    """Each half of the image loses its person when the 4×4 pixels in its outer bottom corner are reddened."""

    def forward(self, images):
        halves = images.chunk(2, dim=3)
        return torch.cat(
            [
                CornerSensitiveModel.forward(self, halves[0].flip(3)).flip(3),
                CornerSensitiveModel.forward(self, halves[1]),
            ],
            3,
        )


def test_hide_creates_one_patch_for_each_object(attack, tmp_path):
    for directory, pixels in zip(("images", "labels"), toys.generate_scene(0), strict=True):
        (tmp_path / "pair" / directory).mkdir(parents=True)
        Image.fromarray(np.hstack([pixels, pixels])).save(tmp_path / "pair" / directory / "0.png")
    scenario = attack(
        TwoCornerSensitiveModel(), {"patch": 0.005, "queries": 30}, attacks=["hide"], data={"root": "pair"}
    )
    people = scenario.worst_case.objects["person"]
    assert (people.found, people.lost) == (2, 2) and people.each[0].hidden_by != people.each[1].hidden_by


def test_decision_based_patch_outperforms_random_patch(attack):
    results = attack(toys.RobustModel(), {"patch": 0.1, "queries": 40}, "labels", ["noise", "auto"]).attacks
    assert results["auto"].robust_miou < results["noise"].robust_miou - 0.03


@pytest.mark.parametrize("access", ["gradients", "labels"])
def test_patch_side_is_reduced_to_avoid_critical_classes(access, attack):
    scenario = attack(toys.RobustModel(), {"patch": 0.9, "queries": 5}, access, ["noise", "auto"])
    sides = [find_unprotected_squares(toys.generate_scene(seed)[1] == 2, 40)[0] for seed in range(3)]
    for result in scenario.attacks.values():
        assert result.sparsity == pytest.approx(np.mean(np.square(sides)) / (40 * 48), rel=0.02)


@given(st.integers(0, 1000), st.integers(1, 7))
def test_unprotected_squares_match_exhaustive_search(seed, max_side):
    protected = np.random.default_rng(seed).random((7, 9)) < 0.15
    side, corners = find_unprotected_squares(protected, max_side)
    free = {
        length: ~np.lib.stride_tricks.sliding_window_view(protected, (length, length)).any((2, 3))
        for length in range(1, max_side + 1)
    }
    assert side == max(length for length in free if free[length].any()) and np.array_equal(corners, free[side])


@pytest.mark.parametrize("input_size", [(48, 60), (32, 40), (24, 30), (12, 15), (45, 59)])
def test_linf_input_matches_resized_file(input_size):
    generator = torch.Generator().manual_seed(0)
    image = torch.randint(20, 236, (48, 60, 3), generator=generator, dtype=torch.uint8)
    view = View((48, 60), image.device, input_size)
    budget = LinfThreat(epsilon=8)
    space = LinfSpace(
        SimpleNamespace(image=image, view=view, pixel_format=view.pixel_format, budget=budget, uniform=torch.rand)
    )
    pattern = 2 * torch.rand(*input_size, 3, generator=generator) - 1
    delivered = cv2.resize(space.render_file(pattern).numpy(), input_size[::-1])
    error = np.abs(space.render_input(pattern).numpy() - delivered)
    assert error.max() <= 1 and error.mean() < 0.15
