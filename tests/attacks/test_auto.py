"""`auto` against an L0 budget, on toys whose vulnerability is known, with and without an input filter."""

from functools import partial

import cv2
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import toys
from tests.support.defenses import (
    BlueSensitiveModel,
    DefendedModel,
    apply_median,
    clamp_to_neighbors,
    correct_defective_pixels,
    create_opencv_defense,
)


class ThreePixelTrigger(toys.RobustModel):
    """Misses the person once three particular pixels are magenta, which random search never finds."""

    def __init__(self):
        super().__init__()
        mask = torch.zeros(40, 48)
        mask[[0, 36, 36], [6, 3, 42]] = 1
        self.register_buffer("mask", mask)
        self.magenta = nn.Conv2d(3, 1, 1, bias=False)
        self.magenta.weight.data = torch.tensor([1, -1, 1.0]).view(1, 3, 1, 1)

    def forward(self, images):
        logits = self.colour(images)
        level = (self.magenta(images) * self.mask).sum((2, 3), keepdim=True)
        return torch.cat([logits[:, :2], logits[:, 2:] - 0.7 * level], dim=1)


class ModerateColorTrigger(toys.RobustModel):
    """Like a hardened network, it resists extreme colors. One olive pixel turns its 5×5 neighborhood to sky."""

    def forward(self, images):
        logits = self.colour(images)
        distances = (images - torch.tensor([121, 161, 91])[:, None, None] / 255).norm(dim=1, keepdim=True)
        trigger = 3 * torch.exp(-((distances / 0.15) ** 2))
        return torch.cat([logits[:, :1] + 25 * F.avg_pool2d(trigger, 5, 1, 2), logits[:, 1:]], dim=1)


@pytest.fixture
def attack(data, check):
    def run(model, name="auto", queries=30, sparsity=0.02, **budget):
        policy = toys.make_policy(data, [name], sparsity, queries, critical_classes=["person"])
        policy["scenarios"]["s"]["budget"] |= {"class_sparsity": 0.05, **budget}
        result = check(model, policy, deterministic=True).scenarios["s"]
        assert name != "auto" or result.access == "gradients"
        return result.worst_case

    return run


def test_three_queries_find_what_decision_based_search_misses(attack):
    assert attack(ThreePixelTrigger(), queries=3).iou["person"] < 0.05
    assert attack(ThreePixelTrigger(), "weave").iou["person"] > 0.4


def test_ten_queries_find_a_vulnerability_that_the_gradient_misses(data, check):
    report = check(toys.VulnerableModel(), toys.make_policy(data, ["auto"], queries=10))
    assert report.scenarios["s"].worst_case.robust_miou < 0.9


def test_search_finds_a_vulnerability_between_the_clean_and_the_extreme_colors(attack):
    auto_iou, noise_iou = (attack(ModerateColorTrigger(), name).iou["road"] for name in ("auto", "noise"))
    assert auto_iou < 0.8 * noise_iou


def test_gradient_passes_quantized_features(attack):
    model = ThreePixelTrigger()
    for layer in (model.magenta, model.colour):
        layer.register_forward_hook(lambda _layer, _inputs, features: (32 * features).floor() / 32)
    assert attack(model).iou["person"] < 0.05


@pytest.mark.parametrize(
    "defense", [apply_median, create_opencv_defense(partial(cv2.medianBlur, ksize=3))], ids=["torch", "opencv"]
)
def test_blocks_pass_a_median(defense, attack):
    model = DefendedModel(defense, toys.VulnerableModel())
    assert attack(model, sparsity=0.04).iou["person"] < 0.7 * attack(model, "noise", sparsity=0.04).iou["person"]


@pytest.mark.parametrize(("defense", "min_fraction"), [(correct_defective_pixels, 0.7), (clamp_to_neighbors, 0.45)])
def test_low_amplitude_and_pairs_pass_their_filters(defense, min_fraction, attack):
    """Low-amplitude pixels can do all that extreme ones do without the filter, and pairs 30 of each 50 pixels."""
    model = DefendedModel(defense, BlueSensitiveModel())
    # The larger cap of the annotated person would draw the pixels away from the road, which is measured here.
    attack = partial(attack, sparsity=0.01, class_area_source="prediction")
    noise_iou = attack(model, "noise").iou["road"]
    filtered, unfiltered = (noise_iou - attack(each).iou["road"] for each in (model, BlueSensitiveModel()))
    assert filtered > min_fraction * unfiltered > 0.05


def test_search_selects_the_pixels_that_downsampling_reads(check, tmp_path):
    """Fourfold downsampling reads 2×2 of every 4×4 pixels, so the three input pixels take twelve and no fewer."""
    root = toys.write_scenes(tmp_path / "large")
    for path in root.glob("*/*.png"):
        cv2.imwrite(path, cv2.imread(path, cv2.IMREAD_UNCHANGED).repeat(4, 0).repeat(4, 1))
    policy = toys.make_policy(root, ["auto"], critical_classes=["person"])
    policy["scenarios"]["s"]["budget"] = {"pixels": 12, "queries": 20}
    policy["model"]["size"] = [40, 48]
    assert check(ThreePixelTrigger(), policy).scenarios["s"].worst_case.iou["person"] < 0.05


def test_default_suite_finds_a_vulnerability_that_a_valid_gradient_misses(data, check):
    policy = toys.make_policy(data, queries=150, critical_classes=["person"])
    del policy["scenarios"]["s"]["attacks"]
    policy["scenarios"]["s"]["budget"]["class_sparsity"] = 0.05
    assert check(toys.ContextSensitiveModel(), policy).scenarios["s"].worst_case.iou["person"] < 0.05


def test_fail_fast_has_a_verdict_at_the_first_suspension_point(data, check):
    thresholds = {"classes": {"person": {"min_robust_iou": 0.2}}}
    policy = toys.make_policy(data, ["auto"], queries=1000, thresholds=thresholds)
    report = check(ThreePixelTrigger(), policy, fail_fast=True)
    assert report.verdict == "fail" and report.run.total_queries <= 3 * 11
