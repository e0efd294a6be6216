"""Water and dirt on the lens. The signatures are those of `effects`.

They are far out of focus, so each is rendered at a low resolution, and then composited over the sharp image. Their
brightness follows from the scene's, so they apply to any channels.
"""

import math

import cv2
import numpy as np
from numpy.random import Generator

from segguard.utils.pixel_format import apply_opencv

MAX_LAYER_SIDE = 256  # the shorter side at which a layer is rendered

# Lengths are fractions of the shorter side.
DROP_RADIUS_RANGE = (0.022, 0.08)
MAX_DROP_ELONGATION = 1.45  # its height divided by its width
DROP_TAPER = 0.18  # how much wider its lower half is
DROP_EDGE_WIDTH = 0.3  # of its radius
DROP_FIELD_OF_VIEW = 3.5  # the radius of the scene that a drop shows, as a multiple of its own
DROP_RIM_SHADE = 0.3  # the fraction of the light that total internal reflection removes at its rim
DROP_BLUR = 0.014

SOIL_FEATURE_SIZES = (0.22, 0.09, 0.035, 0.015)
SOIL_EDGE_WIDTH = 1.0  # in standard deviations of the noise field
SOIL_FILM_WIDTH = 1.1  # the same, for the translucent film around an opaque spot
SOIL_MAX_OPACITY = 0.93
SOIL_BRIGHTNESS = 0.45  # relative to the scene's mean
SOIL_TINT = np.array([1.15, 0.95, 0.7], np.float32)
SOIL_BLUR = 0.012

CONDENSATION_FEATURE_SIZES = (0.6, 0.25, 0.08, 0.012)
CONDENSATION_VARIATION = 0.55  # the standard deviation of the logarithm of its optical depth
CONDENSATION_BLUR = 0.025
VEIL_FRACTION = 0.4  # of the scattered light; it is spread over the whole image
VEIL_PERCENTILE = 85  # of the scene's levels, since the brightest regions dominate the veil

NOISE_AMPLITUDE_EXPONENT = 0.8  # an octave's amplitude is its feature size to this power


def apply_rain_drops(image: np.ndarray, density: float, rng: Generator) -> np.ndarray:
    """Add `density` drops for each square of the shorter side. Each shows an inverted wide-angle view of the scene."""
    scene = _blur(_downsample(image), DROP_BLUR)
    height, width = scene.shape[:2]
    side = min(height, width)
    colors, opacity = np.zeros_like(scene), np.zeros((height, width, 1), np.float32)
    min_radius, max_radius = DROP_RADIUS_RANGE
    for row, column, size, elongation in rng.random((math.ceil(density * height * width / side**2), 4)):
        center_y, center_x = row * height, column * width
        radius_x = side * min_radius * (max_radius / min_radius) ** size
        radius_y = radius_x * (1 + (MAX_DROP_ELONGATION - 1) * elongation)
        rows = _list_covered_indices(center_y, radius_y, height)[:, None]
        columns = _list_covered_indices(center_x, radius_x * (1 + DROP_TAPER), width)
        offset_y, offset_x = rows + 0.5 - center_y, columns + 0.5 - center_x
        half_width = radius_x * (1 + DROP_TAPER * np.tanh(offset_y / radius_y))
        distance = np.hypot(offset_y / radius_y, offset_x / half_width)[..., None]  # 1 at the rim
        source_rows = (center_y - DROP_FIELD_OF_VIEW * offset_y).clip(0, height - 1).astype(int)
        source_columns = (center_x - DROP_FIELD_OF_VIEW * offset_x).clip(0, width - 1).astype(int)
        refracted = scene[source_rows, source_columns] * (1 - DROP_RIM_SHADE * distance.clip(max=1) ** 4)
        alpha = _apply_smoothstep((1 - distance) / DROP_EDGE_WIDTH)
        colors[rows, columns] += alpha * (refracted - colors[rows, columns])
        opacity[rows, columns] += alpha * (1 - opacity[rows, columns])
    return _composite(image, colors, opacity)


def apply_lens_soiling(image: np.ndarray, coverage: float, rng: Generator) -> np.ndarray:
    """Cover the fraction `coverage` of the image with mud, which a film that blurs the scene surrounds."""
    scene = _downsample(image)
    noise = _generate_fractal_noise(scene, SOIL_FEATURE_SIZES, rng)
    thickness = noise - np.quantile(noise, 1 - coverage)
    mud_opacity = SOIL_MAX_OPACITY * _apply_smoothstep(0.5 + thickness / SOIL_EDGE_WIDTH)
    film_opacity = _apply_smoothstep(1 + thickness / SOIL_FILM_WIDTH)
    mud_color = SOIL_BRIGHTNESS * scene.mean() * (SOIL_TINT if image.shape[2] == len(SOIL_TINT) else 1)
    colors = mud_opacity * mud_color + (1 - mud_opacity) * film_opacity * _blur(scene, SOIL_BLUR)
    return _composite(image, colors, mud_opacity + (1 - mud_opacity) * film_opacity)


def apply_condensation(image: np.ndarray, optical_depth: float, rng: Generator) -> np.ndarray:
    """Add an uneven film of droplets, which scatters a part of the light into a wide blur and a veil."""
    scene = _downsample(image)
    noise = _generate_fractal_noise(scene, CONDENSATION_FEATURE_SIZES, rng)
    opacity = 1 - np.exp(-optical_depth * np.exp(CONDENSATION_VARIATION * noise))
    veil = np.percentile(scene, VEIL_PERCENTILE, axis=(0, 1))
    scattered = (1 - VEIL_FRACTION) * _blur(scene, CONDENSATION_BLUR) + VEIL_FRACTION * veil
    return _composite(image, opacity * scattered, opacity)


def _downsample(image: np.ndarray) -> np.ndarray:
    scale = min(1, MAX_LAYER_SIDE / min(image.shape[:2]))
    return _resize(image, round(scale * image.shape[0]), round(scale * image.shape[1]), cv2.INTER_AREA)


def _composite(image: np.ndarray, colors: np.ndarray, opacity: np.ndarray) -> np.ndarray:
    """Upsample a layer, whose `colors` are premultiplied by its `opacity`, and place it over `image`."""
    height, width = image.shape[:2]
    colors, opacity = (_resize(values, height, width, cv2.INTER_LINEAR) for values in (colors, opacity))
    return image * (1 - opacity) + colors


def _resize(values: np.ndarray, height: int, width: int, interpolation: int) -> np.ndarray:
    values = values.astype(np.float32, copy=False)
    return apply_opencv(lambda part: cv2.resize(part, (width, height), interpolation=interpolation), values)


def _blur(scene: np.ndarray, deviation: float) -> np.ndarray:
    return apply_opencv(lambda part: cv2.GaussianBlur(part, (0, 0), deviation * min(scene.shape[:2])), scene)


def _generate_fractal_noise(scene: np.ndarray, feature_sizes: tuple[float, ...], rng: Generator) -> np.ndarray:
    """Return a smooth H×W×1 field of mean 0 and standard deviation 1, with one octave for each of `feature_sizes`."""
    height, width = scene.shape[:2]
    noise = np.zeros((height, width, 1), np.float32)
    for size in feature_sizes:
        grid_shape = [math.ceil(length / min(height, width) / size) + 1 for length in (height, width)]
        grid = rng.standard_normal((*grid_shape, 1), dtype=np.float32)
        noise += size**NOISE_AMPLITUDE_EXPONENT * _resize(grid, height, width, cv2.INTER_CUBIC)
    return (noise - noise.mean()) / (noise.std() or 1)


def _list_covered_indices(center: float, radius: float, length: int) -> np.ndarray:
    return np.arange(max(math.floor(center - radius), 0), min(math.ceil(center + radius), length))


def _apply_smoothstep(values: np.ndarray) -> np.ndarray:
    """Rise smoothly from 0 at a value of 0 to 1 at a value of 1."""
    values = values.clip(0, 1)
    return values * values * (3 - 2 * values)
