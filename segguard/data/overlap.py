"""Rejecting training images that are copies of the gate's, under any name, format or size."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import cv2
import numpy as np
from scipy.spatial import KDTree

from segguard.data.dataset import map_in_threads
from segguard.data.io import read_image
from segguard.errors import InputError

THUMBNAIL_SIZE = (16, 16)
MIN_CONTRAST = 1.0  # in stored values
# Differences between thumbnails, in standard deviations of their pixels:
MAX_CANDIDATE_RMS = 0.3  # up to which a pair is compared again at one size
MAX_COPY_DIFFERENCE = 0.1  # of any one pixel in that comparison
CANDIDATE_COUNT = 3
INTERPOLATIONS = (cv2.INTER_AREA, cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_NEAREST, cv2.INTER_NEAREST_EXACT)


def reject_overlap(training: Sequence[Path], gate: Sequence[Path]) -> None:
    """A model that was trained on the gate's images would pass it and be no more robust."""
    thumbnails = np.stack(map_in_threads(lambda path: _compute_thumbnail(_read_gray(path)), gate))
    tree = KDTree(np.concatenate([thumbnails, thumbnails[..., ::-1]]).reshape(2 * len(gate), -1))
    max_distance = MAX_CANDIDATE_RMS * np.sqrt(tree.m)

    def find_original(path: Path) -> Path | None:
        image = _read_gray(path)
        distances, indices = tree.query(
            _compute_thumbnail(image).ravel(), CANDIDATE_COUNT, distance_upper_bound=max_distance
        )
        candidates = dict.fromkeys(gate[index % len(gate)] for index in indices[np.isfinite(distances)])
        return next((candidate for candidate in candidates if _is_copy(image, _read_gray(candidate))), None)

    originals = zip(training, map_in_threads(find_original, training), strict=True)
    if copies := [(path, original) for path, original in originals if original]:
        path, original = copies[0]
        raise InputError(
            f"{path}: it is a copy of {original}, which is in the gate's data ({len(copies):,} of "
            f"{len(training):,} training images are). Training on it would make a pass meaningless. Remove such "
            "images from --train."
        )


def _is_copy(first: np.ndarray, second: np.ndarray) -> bool:
    """Repeat the resizing that may have made one from the other, since each interpolation aliases differently."""
    for source, target in ((first, second), (second, first)):
        expected = _compute_thumbnail(target)
        interpolations = INTERPOLATIONS[:1] if source.shape == target.shape else INTERPOLATIONS
        for image, interpolation in product((source, source[:, ::-1]), interpolations):
            actual = _compute_thumbnail(cv2.resize(image, target.shape[::-1], interpolation=interpolation))
            if any(np.abs(view - expected).max() <= MAX_COPY_DIFFERENCE for view in (actual, actual[:, ::-1])):
                return True
    return False


def _read_gray(path: Path) -> np.ndarray:
    """Return the luma of an RGB image, or else the mean of the bands."""
    pixels = read_image(path, upright=True).pixels
    if pixels.shape[2] in (3, 4):
        return cv2.cvtColor(pixels[..., :3], cv2.COLOR_RGB2GRAY)
    return pixels.mean(axis=2, dtype=np.float32)


def _compute_thumbnail(gray: np.ndarray) -> np.ndarray:
    """Standardize brightness and contrast, so that dark or low-contrast images do not all match."""
    small = cv2.resize(gray.astype(np.float32), THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
    return (small - small.mean()) / max(float(small.std()), MIN_CONTRAST)
