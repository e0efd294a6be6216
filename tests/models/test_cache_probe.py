"""A service with a near-duplicate cache is detected, and stateless models are not, however robust."""

import cv2
import numpy as np
import pytest
import torch

from segguard import RunError
from segguard.config.model import ModelSettings
from segguard.models.loading import load_model
from segguard.models.remote.cache_probe import reject_near_duplicate_cache
from segguard.models.spec import ModelSpec
from tests.support import toys


def label_by_color(image):
    return np.square(image[:, :, None].astype(float) - toys.COLORS).sum(3).argmin(2)


def create_thumbnail(image, side=4):
    return cv2.resize(image.astype(np.float32), (side, side), interpolation=cv2.INTER_AREA)


def label_blocks(image, side):
    labels = label_by_color(create_thumbnail(image, side))
    return cv2.resize(labels.astype(np.uint8), image.shape[1::-1], interpolation=cv2.INTER_NEAREST)


def probe_function(function, seed=0):
    model = load_model(function, ModelSpec("service", ModelSettings(classes=toys.CLASSES)))
    reject_near_duplicate_cache(model, torch.from_numpy(toys.generate_scene(seed, (64, 96))[0]))


@pytest.mark.parametrize(
    ("compute_key", "tolerance"),
    [
        (create_thumbnail, 6),
        (lambda image: image.astype(np.float32), 6),
        (lambda image: create_thumbnail(image, 2) // 64, 1),
    ],
    ids=["thumbnail distance", "pixel distance", "hash"],
)
def test_near_duplicate_cache_is_rejected(compute_key, tolerance):
    cache = []

    def label_with_cache(image):
        key = compute_key(image)
        for stored_key, labels in cache:
            if np.abs(stored_key - key).max() < tolerance:
                return labels
        cache.append((key, label_by_color(image)))
        return cache[-1][1]

    with pytest.raises(RunError, match="cached predictions for near-duplicate images"):
        probe_function(label_with_cache)


@pytest.mark.parametrize(
    "function",
    [
        label_by_color,
        lambda image: label_by_color(image // 64 * 64 + 32),
        lambda image: label_by_color(cv2.medianBlur(image, 9)),
        lambda image: label_blocks(image, 2),
        lambda image: label_blocks(image, 8),
        lambda image: np.zeros(image.shape[:2]),
    ],
    ids=["per pixel", "quantized", "median filter", "4 blocks", "64 blocks", "constant"],
)
def test_stateless_model_is_accepted(function):
    for seed in range(2):
        probe_function(function, seed)
