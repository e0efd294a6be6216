"""Detecting a service that returns a cached prediction for a near-duplicate image.

Every adversarial example is a near-duplicate of an image already sent, so such a service looks perfectly robust.
Unchanged predictions alone are no evidence, since a robust model has them too. Each test below looks for behavior
that a stateless model is very unlikely to have, on synthetic images that the service has not seen.
"""

from collections import Counter
from collections.abc import Callable, Iterator

import cv2
import numpy as np
import torch
from torch import Tensor

from segguard.errors import RunError
from segguard.models.base import Model, NetworkModel

type Predict = Callable[[np.ndarray], np.ndarray]

_SEED = 0
_MAX_BRIGHTNESS_OFFSET = 48  # in gray levels, for each channel of a probe image

_TRANSLATION_TRIALS = 12
_MIN_STALE_TRANSLATIONS = 5
_MAX_TRACKED_TRANSLATIONS = 2
_MIN_BOUNDARY_CORNERS = 32
_MIN_CORNER_FRACTION = 0.5  # of the boundary; that of a map of blocks is far lower

_OFFSETS = (1, 2, 4, 8, 16, 32)  # in gray levels
_OFFSET_DIRECTION = np.array([1, 1, -1])  # changes both brightness and hue
_OFFSET_TRIALS = 24
_MAX_OFFSET_OUTLIERS = 4


def reject_near_duplicate_cache(model: Model, image: Tensor) -> None:
    """Raise `RunError` if the predictions of a server or a function are cached. `image` is one H×W×C sample."""
    if isinstance(model, NetworkModel):
        return

    def predict(levels: np.ndarray) -> np.ndarray:
        return model.predict(model.pixel_format.to_values(torch.from_numpy(levels))).numpy()

    probe_images = _generate_probe_images(model.pixel_format.to_levels(image).cpu().numpy())
    if _ignores_translation(predict, probe_images):
        evidence = "its class boundaries do not move when the image is translated by one pixel"
    elif offset := _find_constant_radius(predict, probe_images):
        evidence = f"its prediction for each new image stays identical until the pixels differ by {offset} gray levels"
    else:
        return
    raise RunError(
        f"{model.source}: the model returns cached predictions for near-duplicate images: {evidence}. No "
        "adversarial example would reach the network. Disable the cache for the check."
    )


def _generate_probe_images(image: np.ndarray) -> Iterator[np.ndarray]:
    """Yield randomly rotated and recolored copies, whose class boundaries are oblique."""
    generator = np.random.default_rng(_SEED)
    height, width = image.shape[:2]
    while True:
        angle = generator.uniform(35, 55) + 90 * generator.integers(4)
        rotation = cv2.getRotationMatrix2D(tuple(generator.uniform(0.3, 0.7, 2) * (width, height)), angle, 1)
        planes = np.moveaxis(image, 2, 0)
        rotated = np.dstack(
            [cv2.warpAffine(plane, rotation, (width, height), borderMode=cv2.BORDER_REFLECT) for plane in planes]
        )
        offset = generator.uniform(-_MAX_BRIGHTNESS_OFFSET, _MAX_BRIGHTNESS_OFFSET, len(planes))
        yield (128 + generator.uniform(0.5, 0.8) * (rotated - 128.0) + offset).round()


def _ignores_translation(predict: Predict, probe_images: Iterator[np.ndarray]) -> bool:
    """A prediction with pixel-accurate boundaries moves with its image, unless a thumbnail or a hash selected it."""
    stale_count = tracked_count = 0
    for _ in range(_TRANSLATION_TRIALS):
        image = next(probe_images)
        prediction = predict(image)
        translated = np.pad(image, ((0, 0), (1, 0), (0, 0)), mode="edge")[:, :-1]
        if not np.array_equal(predict(translated), prediction):
            tracked_count += 1
        elif _has_pixel_accurate_boundaries(prediction):
            stale_count += 1
        if stale_count == _MIN_STALE_TRANSLATIONS or tracked_count > _MAX_TRACKED_TRANSLATIONS:
            break
    return stale_count == _MIN_STALE_TRANSLATIONS


def _has_pixel_accurate_boundaries(prediction: np.ndarray) -> bool:
    horizontal_changes = prediction[:-1, :-1] != prediction[:-1, 1:]
    vertical_changes = prediction[:-1, :-1] != prediction[1:, :-1]
    next_row_changes = prediction[1:, :-1] != prediction[1:, 1:]
    corner_count = (horizontal_changes != next_row_changes).sum()
    boundary_length = horizontal_changes.sum() + vertical_changes.sum()
    return bool(corner_count >= max(_MIN_BOUNDARY_CORNERS, _MIN_CORNER_FRACTION * boundary_length))


def _find_constant_radius(predict: Predict, probe_images: Iterator[np.ndarray]) -> int | None:
    """Return the offset at which the prediction first changes, if that is the same for nearly every image.

    A cache centers a region of constant predictions on each image that it stores. For a stateless model a random
    image is anywhere in its region, so the first change is in (r, 2r] with probability at most 1/2. That it is so in
    20 of 24 trials has probability below 0.001.
    """
    radius_counts: Counter[int] = Counter()
    for trial_count in range(1, _OFFSET_TRIALS + 1):
        image = next(probe_images)
        prediction = predict(image)
        for offset in _OFFSETS:
            if not np.array_equal(predict(image + offset * np.resize(_OFFSET_DIRECTION, image.shape[2])), prediction):
                if offset > _OFFSETS[0]:
                    radius_counts[offset] += 1
                break
        if trial_count - max(radius_counts.values(), default=0) > _MAX_OFFSET_OUTLIERS:
            return None
    return radius_counts.most_common(1)[0][0]
