"""Class caps follow the ground truth, so that a budget does not depend on the model under test."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import segguard
from segguard.attacks import ATTACKS
from segguard.threats import CleanSample, Perturbation, parse_budget
from tests.support import toys

CLASS_SPARSITY = 0.02
IGNORED = 255
SPARSE_SEARCHES = [(name, attack.access) for name in ATTACKS for attack in ATTACKS[name] if attack.threat == "sparse"]


class LowRecallModel(toys.RobustModel):
    """Predicts the person only in every eighth row."""

    def forward(self, images):
        logits = super().forward(images)
        is_suppressed = (torch.arange(images.shape[2]) % 8 > 0)[:, None]
        return torch.cat([logits[:, :2], logits[:, 2:] - 99 * is_suppressed], dim=1)


@pytest.fixture
def scene(tmp_path):
    """One scene whose first three rows are ignored: its directory, image and mask."""
    root = toys.write_scenes(tmp_path / "scene", [(40, 48)])
    image, mask = toys.generate_scene(0)
    mask[:3] = IGNORED
    Image.fromarray(mask).save(root / "labels/0.png")
    return root, image, mask


def count_changes(path, image, mask):
    is_changed = (np.array(Image.open(path)) != image).any(axis=2)
    return np.array([is_changed[mask == value].sum() for value in np.unique(mask)])


def compute_caps(mask):
    return (CLASS_SPARSITY * np.unique(mask, return_counts=True)[1]).astype(int)


@pytest.mark.parametrize("model_class", [toys.VulnerableModel, LowRecallModel])
def test_every_model_meets_the_same_caps(model_class, scene, check):
    root, image, mask = scene
    check(model_class(), toys.make_policy(root, ["noise"], CLASS_SPARSITY))
    segguard.replay("out", model=model_class(), device="cpu", save_images="images")
    assert count_changes("images/s/noise/0.png", image, mask).tolist() == compute_caps(mask).tolist()


def test_every_sparse_search_respects_the_annotated_caps(scene, check):
    root, image, mask = scene
    budget = {"sparsity": CLASS_SPARSITY, "queries": 12}
    scenarios = {
        access: {
            "budget": budget,
            "access": access,
            "attacks": [name for name, own in SPARSE_SEARCHES if own == access],
        }
        for access in ("labels", "gradients")
    }
    check(toys.VulnerableModel(), toys.make_policy(root, scenarios=scenarios, critical_classes=["person"]))
    segguard.replay("out", model=toys.VulnerableModel(), device="cpu", save_images="images")
    paths = list(Path("images").glob("*/*/0.png"))
    assert len(paths) == len(SPARSE_SEARCHES)
    assert all((count_changes(path, image, mask) <= compute_caps(mask)).all() for path in paths)


def test_model_with_lower_recall_breaches_its_rule_instead_of_leaving_it_untestable(scene, check):
    thresholds = {"classes": {"person": {"min_robust_iou": 0.3}}}
    policy = toys.make_policy(scene[0], ["noise"], CLASS_SPARSITY, thresholds=thresholds)
    assert check(toys.RobustModel(), policy).passed
    assert check(LowRecallModel(), policy).verdict == "fail"
    policy["scenarios"]["s"]["budget"]["class_area_source"] = "prediction"
    assert check(LowRecallModel(), policy).scenarios["s"].too_small == {"person": 1}


def test_resume_reuses_no_result_of_another_class_area_source(scene, check):
    policy = toys.make_policy(scene[0], ["noise"], CLASS_SPARSITY)
    check(toys.RobustModel(), policy)
    policy["scenarios"]["s"]["budget"]["class_area_source"] = "prediction"
    assert check(toys.RobustModel(), policy, resume=True).reused_results == 0


def test_ignored_pixels_have_a_cap_of_their_own():
    annotation = np.repeat([-1, 0], [10, 30]).reshape(4, 10).astype(np.int16)
    image, prediction = np.zeros((4, 10, 3), np.uint8), np.ones((4, 10), np.uint8)
    sample = CleanSample("x", image, prediction, np.array([0, 40]), prediction < 0, annotation=annotation)
    threat = parse_budget({"sparsity": 0.2, "queries": 2})
    projected = threat.project(image + 1, sample)
    assert [projected[annotation == value, 0].sum() for value in (-1, 0)] == [2, 6]
    attacked = image.copy()
    attacked[0, :3] = 1
    assert "3 ignored pixels, of 2 allowed" in threat.excess(Perturbation(image, attacked), sample)
