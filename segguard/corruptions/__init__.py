"""Weather and camera corruptions at five severities, after Hendrycks and Dietterich (arXiv 1903.12261).

Policies are validated against `NAMES`, so this module defers the import of OpenCV, which `effects` and `lens` use.
"""

import numpy as np

from segguard.utils.pixel_format import MAX_BIT_DEPTH, MIN_BIT_DEPTH, PixelFormat

VERSION = 1  # stored runs contain parameters and no pixels, so increment it whenever any output changes

# The parameter of `apply_NAME` at severities 1 to 5. Lengths are fractions of the image's shorter side.
STRENGTHS = {
    "defocus_blur": (0.004, 0.006, 0.009, 0.013, 0.019),  # radius of the blur circle
    "motion_blur": (0.01, 0.018, 0.028, 0.045, 0.07),  # length of the streak
    "fog": (0.3, 0.6, 1.0, 1.5, 2.2),  # optical depth of the background
    "low_light": (0.8, 1.6, 2.5, 3.5, 4.5),  # underexposure in stops
    "glare": (0.1, 0.17, 0.25, 0.35, 0.48),  # radius of the halo
    "sensor_noise": (6.0, 10.0, 16.0, 24.0, 36.0),  # standard deviation at mid gray, in levels
    "jpeg": (40, 25, 15, 10, 6),  # quality
    "dead_pixels": (0.0005, 0.0015, 0.004, 0.01, 0.025),  # fraction of the sensor
    "rain_drops": (4, 9, 18, 32, 55),  # drops in a square of the shorter side
    "lens_soiling": (0.015, 0.04, 0.09, 0.17, 0.3),  # fraction of the image that mud covers
    "condensation": (0.2, 0.45, 0.8, 1.3, 2.1),  # median optical depth of the film
}
NAMES = tuple(STRENGTHS)
LENS_NAMES = ("rain_drops", "lens_soiling", "condensation")
PERSISTENT_NAMES = ("dead_pixels", *LENS_NAMES)  # all frames of a video sequence have the same random parameters
SEVERITIES = range(1, 6)

# The other corruptions treat every channel alike, so they apply to any pixel format.
_VISIBLE_LIGHT_NAMES = ("fog", "glare", "jpeg")  # defined for gray and RGB images
_8_BIT_NAMES = ("jpeg",)


def list_supported_names(pixel_format: PixelFormat) -> list[str]:
    """Return the corruptions that are defined for images in `pixel_format`."""
    return [
        name
        for name in NAMES
        if (name not in _VISIBLE_LIGHT_NAMES or pixel_format.channel_count in (1, 3))
        and (name not in _8_BIT_NAMES or pixel_format.bit_depth == MIN_BIT_DEPTH)
    ]


def corrupt(image: np.ndarray, name: str, severity: int, seed: int, bit_depth: int | None = None) -> np.ndarray:
    """Return a corrupted copy of an H×W×C integer `image`, whose `bit_depth` defaults to the width of its type.

    `seed` determines the random parameters, such as the sun's position, identically at every `severity`.
    """
    import cv2

    from segguard.corruptions import effects, lens

    if name not in NAMES:
        raise ValueError(f"{name!r} is not a corruption. Choose from {', '.join(NAMES)}.")
    if severity not in SEVERITIES:
        raise ValueError(f"severity must be an integer from 1 to 5, not {severity!r}.")
    bit_depth = bit_depth or 8 * image.itemsize
    if image.ndim != 3 or image.dtype.kind not in "ui" or not MIN_BIT_DEPTH <= bit_depth <= MAX_BIT_DEPTH:
        raise ValueError(f"image must be H×W×C uint8 or uint16, not {image.dtype} of shape {image.shape}.")
    pixel_format = PixelFormat(image.shape[2], bit_depth)
    if name not in list_supported_names(pixel_format):
        raise ValueError(f"{name} cannot be applied to {pixel_format} images.")

    scale = pixel_format.values_per_level
    levels = image if image.dtype == np.uint8 else image.astype(np.float32) / np.float32(scale)
    apply_effect = getattr(lens if name in LENS_NAMES else effects, f"apply_{name}")
    corrupted = apply_effect(levels, STRENGTHS[name][severity - 1], np.random.default_rng(seed))
    rows = corrupted.reshape(len(image), -1)
    depth = cv2.CV_8U if bit_depth == MIN_BIT_DEPTH else cv2.CV_16U
    values = cv2.addWeighted(rows, scale, rows, 0, 0, dtype=depth)  # scales, rounds and clips in one pass
    if pixel_format.max_value < np.iinfo(values.dtype).max:
        values = values.clip(max=pixel_format.max_value)
    return values.astype(image.dtype, copy=False).reshape(image.shape)
