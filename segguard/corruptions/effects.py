"""One function for each corruption: from an image, a strength and a generator to unrounded levels.

The image is H×W×C levels: uint8 at 8 bits, and float32 at a higher bit depth.
"""

import math

import cv2
import numpy as np
from numpy.random import Generator

from segguard.utils.pixel_format import apply_opencv

GAMMA = 2.2  # between levels and linear intensity
KERNEL_SUPERSAMPLING = 16  # kernels are rasterized this much larger, for subpixel accuracy
MIN_BLUR_RADIUS = 0.7  # in pixels; a kernel within one pixel would leave a small image unchanged
SENSOR_SIDE = 512  # on images whose shorter side is longer, a photosite spans several pixels

MAX_MOTION_ANGLE = math.radians(30)  # from the horizontal
HORIZON = 0.5  # as a fraction of the height
MIN_ROAD_DISTANCE = 0.25  # of the bottom row, as a fraction of the background's distance
FOG_COLOR = np.array([196, 200, 204], np.float32)
FOG_GRID_SHAPE = (3, 5)  # of the random density field
FOG_DENSITY_VARIATION = 0.25
NOISE_PER_STOP = 1.5  # standard deviation at mid gray, in levels, for each stop of underexposure
SUN_COLOR = np.array([1.0, 0.9, 0.72], np.float32)
SUN_INTENSITY = 2.0  # at the halo's center, as a multiple of white
READ_NOISE_FRACTION = 0.25  # of the variance at mid gray; it does not depend on the signal


def apply_defocus_blur(image: np.ndarray, radius: float, rng: Generator) -> np.ndarray:
    """Convolve with a disk kernel."""
    radius = max(radius * _get_shorter_side(image), MIN_BLUR_RADIUS)
    y, x = _build_kernel_coordinates(radius)
    return _convolve_intensity(image, np.hypot(y, x) <= radius)


def apply_motion_blur(image: np.ndarray, length: float, rng: Generator) -> np.ndarray:
    """Convolve with a line one pixel wide. It is centered, so that objects stay aligned with the ground truth."""
    radius = max(length * _get_shorter_side(image) / 2, MIN_BLUR_RADIUS)
    angle = rng.uniform(-MAX_MOTION_ANGLE, MAX_MOTION_ANGLE)
    y, x = _build_kernel_coordinates(radius)
    parallel = x * math.cos(angle) + y * math.sin(angle)
    perpendicular = y * math.cos(angle) - x * math.sin(angle)
    return _convolve_intensity(image, (abs(parallel) <= radius) & (abs(perpendicular) <= 0.5))


def apply_fog(image: np.ndarray, optical_depth: float, rng: Generator) -> np.ndarray:
    """Add fog of varying density by Koschmieder's law, assuming a road that runs to a distant background."""
    height, width = image.shape[:2]
    distance = np.interp(np.linspace(0, 1, height), [HORIZON, 1], [1, MIN_ROAD_DISTANCE]).astype(np.float32)
    grid = rng.uniform(1 - FOG_DENSITY_VARIATION, 1 + FOG_DENSITY_VARIATION, FOG_GRID_SHAPE).astype(np.float32)
    density = cv2.resize(grid, (width, height), interpolation=cv2.INTER_CUBIC)
    transmission = np.exp(-optical_depth * density * distance[:, None])
    color = _match_channels(FOG_COLOR, image)
    return color + (image - color) * transmission[..., None]


def apply_low_light(image: np.ndarray, stops: float, rng: Generator) -> np.ndarray:
    """Underexpose by `stops`, and add the corresponding sensor noise."""
    darkened = image * np.float32(2 ** (-stops / GAMMA))
    return apply_sensor_noise(darkened, NOISE_PER_STOP * stops, rng)


def apply_glare(image: np.ndarray, radius: float, rng: Generator) -> np.ndarray:
    """Add the halo of a low sun, which saturates nearby pixels and lowers the contrast of the others."""
    height, width = image.shape[:2]
    radius *= _get_shorter_side(image)
    y = np.arange(height, dtype=np.float32) - rng.uniform(0.2, HORIZON) * height
    x = np.arange(width, dtype=np.float32) - rng.uniform(0.2, 0.8) * width
    squared_distance = (y[:, None] ** 2 + x**2) / radius**2
    halo = SUN_INTENSITY / (1 + 4 * squared_distance) ** 1.25
    return _encode_gamma(_decode_gamma(image) + halo[..., None] * _match_channels(SUN_COLOR, image))


def apply_sensor_noise(image: np.ndarray, deviation: float, rng: Generator) -> np.ndarray:
    """Add read noise, and shot noise whose variance grows with the signal."""
    shape = (*_compute_sensor_size(image), image.shape[2])
    noise = _upsample_photosites(rng.standard_normal(shape, dtype=np.float32), image)
    variance = READ_NOISE_FRACTION + image * np.float32((1 - READ_NOISE_FRACTION) / 128)
    return image + deviation * np.sqrt(variance) * noise


def apply_jpeg(image: np.ndarray, quality: int, rng: Generator) -> np.ndarray:
    """Compress at the image's own size, as the camera's encoder would."""
    conversion = cv2.COLOR_GRAY2BGR if image.shape[2] == 1 else cv2.COLOR_RGB2BGR
    bgr = cv2.cvtColor(image.astype(np.uint8, copy=False), conversion)
    _, encoded = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB))[..., : image.shape[2]]


def apply_dead_pixels(image: np.ndarray, fraction: float, rng: Generator) -> np.ndarray:
    """Set each channel of a `fraction` of the photosites to its minimum or maximum."""
    row_count, column_count = _compute_sensor_size(image)
    stuck_values = rng.integers(0, 2, (row_count, column_count, image.shape[2]), dtype=np.uint8) * 255
    is_dead = np.zeros((row_count, column_count, 1), np.uint8)
    is_dead.flat[rng.permutation(is_dead.size)[: math.ceil(fraction * is_dead.size)]] = 1
    return np.where(_upsample_photosites(is_dead, image), _upsample_photosites(stuck_values, image), image)


def _match_channels(color: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Return an RGB `color` unchanged, or as a gray if `image` has one channel."""
    return color.mean(keepdims=True) if image.shape[2] == 1 else color


def _get_shorter_side(image: np.ndarray) -> int:
    return min(image.shape[:2])


def _compute_sensor_size(image: np.ndarray) -> tuple[int, int]:
    """Return the row and column counts of the photosites, each of which covers a square of whole pixels."""
    photosite_side = max(1, round(_get_shorter_side(image) / SENSOR_SIDE))
    return math.ceil(image.shape[0] / photosite_side), math.ceil(image.shape[1] / photosite_side)


def _upsample_photosites(photosites: np.ndarray, image: np.ndarray) -> np.ndarray:
    height, width = image.shape[:2]
    return apply_opencv(lambda part: cv2.resize(part, (width, height), interpolation=cv2.INTER_NEAREST), photosites)


def _decode_gamma(image: np.ndarray) -> np.ndarray:
    if image.dtype != np.uint8:
        return (image / 255) ** GAMMA
    return cv2.LUT(image.reshape(len(image), -1), np.linspace(0, 1, 256, dtype=np.float32) ** GAMMA).reshape(
        image.shape
    )


def _encode_gamma(intensity: np.ndarray) -> np.ndarray:
    return 255 * intensity.clip(0, 1) ** (1 / GAMMA)


def _build_kernel_coordinates(radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Return a column and a row of supersampled offsets, in pixels, from the center of a kernel."""
    side = 2 * math.ceil(radius) + 1
    offsets = (np.arange(side * KERNEL_SUPERSAMPLING) + 0.5) / KERNEL_SUPERSAMPLING - side / 2
    return offsets[:, None], offsets[None]


def _convolve_intensity(image: np.ndarray, kernel_mask: np.ndarray) -> np.ndarray:
    """Blur by a mask over `_build_kernel_coordinates`. A lens mixes linear intensities, so highlights bloom."""
    side = len(kernel_mask) // KERNEL_SUPERSAMPLING
    kernel = cv2.resize(kernel_mask.astype(np.float32), (side, side), interpolation=cv2.INTER_AREA)
    return _encode_gamma(apply_opencv(lambda part: cv2.filter2D(part, -1, kernel / kernel.sum()), _decode_gamma(image)))
