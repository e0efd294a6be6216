"""The corruption effects. After incrementing `VERSION`, write its golden image with `SEGGUARD_PIN=1`."""

import os
import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from segguard.corruptions import LENS_NAMES, NAMES, SEVERITIES, STRENGTHS, VERSION, corrupt, list_supported_names
from segguard.utils.pixel_format import PixelFormat
from tests.support import paths


def generate_tiles(height, width):
    """Return the same colored tiles at any size."""
    tiles = np.random.default_rng(0).integers(20, 236, (9, 12, 3), dtype=np.uint8)
    return cv2.resize(tiles, (width, height), interpolation=cv2.INTER_NEAREST)


def compute_mean_distance(first, second):
    return np.abs(first.astype(float) - second).mean()


@pytest.mark.parametrize("group", ["corruptions", "lens"])
def test_output_matches_the_golden_image_of_its_version(group):
    names = [name for name in NAMES if (name in LENS_NAMES) == (group == "lens")]
    image = generate_tiles(135, 180)
    mosaic = np.vstack(
        [np.hstack([corrupt(image, name, severity, 7)[20:44, 60:92] for severity in SEVERITIES]) for name in names]
    )
    golden_path = paths.FIXTURES / "golden" / f"{group}-{VERSION}.png"
    if os.environ.get("SEGGUARD_PIN") and not golden_path.exists():
        Image.fromarray(mosaic).save(golden_path)
    difference = np.abs(mosaic.astype(int) - np.asarray(Image.open(golden_path)))
    assert difference.max() <= 1 and difference.mean() < 0.001  # processors round a few values differently


@pytest.mark.parametrize("name", NAMES)
def test_distortion_increases_with_severity(name):
    image = generate_tiles(180, 240)
    distortions = [compute_mean_distance(corrupt(image, name, severity, 0), image) for severity in SEVERITIES]
    assert distortions[0] > 0 and (np.diff(distortions) > 0).all()


@pytest.mark.parametrize("name", NAMES)
def test_minimum_severity_changes_a_small_image(name):
    assert compute_mean_distance(corrupt(generate_tiles(36, 48), name, 1, 0), generate_tiles(36, 48)) > 0


@pytest.mark.parametrize("name", NAMES)
def test_output_depends_only_on_the_seed(name):
    image = generate_tiles(90, 120)
    image.flags.writeable = False
    np.random.seed(0)
    first = corrupt(image, name, 3, 1)
    assert np.random.random() == np.random.RandomState(0).random()
    assert np.array_equal(corrupt(image, name, 3, 1), first)
    assert np.array_equal(corrupt(image, name, 3, 2), first) == (name in ("defocus_blur", "jpeg"))


@pytest.mark.parametrize("name", ["defocus_blur", "motion_blur", "fog", "glare", *LENS_NAMES])
def test_output_is_independent_of_resolution(name):
    small = corrupt(generate_tiles(180, 240), name, 4, 0)
    large = cv2.resize(corrupt(generate_tiles(720, 960), name, 4, 0), (240, 180), interpolation=cv2.INTER_AREA)
    assert compute_mean_distance(small, large) < 0.2 * compute_mean_distance(small, generate_tiles(180, 240))


def test_dead_pixels_keep_their_fraction_and_scale_with_the_image():
    for side, defect_area in [(256, 1), (1024, 4)]:
        dead = (corrupt(np.full((side, side, 3), 128, np.uint8), "dead_pixels", 3, 0) != 128).any(-1)
        assert dead.mean() == pytest.approx(STRENGTHS["dead_pixels"][2], rel=0.01)
        assert dead.sum() / ndimage.label(dead)[1] == pytest.approx(defect_area, rel=0.05)


@pytest.mark.parametrize("severity", SEVERITIES)
def test_mud_covers_the_specified_fraction(severity):
    soiled = corrupt(np.full((200, 300, 1), 200, np.uint8), "lens_soiling", severity, 0)
    is_covered = soiled < (200 + int(soiled.min())) / 2
    assert is_covered.mean() == pytest.approx(STRENGTHS["lens_soiling"][severity - 1], rel=0.15)


def test_sensor_noise_has_the_specified_deviation():
    noisy = corrupt(np.full((100, 100, 3), 128, np.uint8), "sensor_noise", 3, 0)
    assert noisy.std() == pytest.approx(STRENGTHS["sensor_noise"][2], rel=0.02)


@pytest.mark.parametrize("size", [(1, 1), (2, 300), (301, 3)])
def test_any_size_and_memory_layout_gives_contiguous_uint8(size):
    image = generate_tiles(*size)[::-1, :, ::-1]
    for name in NAMES:
        result = corrupt(image, name, 5, 2**63)
        assert (result.shape, result.dtype, result.flags.c_contiguous) == (image.shape, np.uint8, True)


@pytest.mark.parametrize(
    ("image", "name", "severity", "message"),
    [
        (generate_tiles(4, 4), "snow", 3, "snow"),
        (generate_tiles(4, 4), "fog", 0, "1 to 5"),
        (generate_tiles(4, 4) / 255, "fog", 3, "uint8"),
    ],
)
def test_invalid_arguments_are_rejected(image, name, severity, message):
    with pytest.raises(ValueError, match=message):
        corrupt(image, name, severity, 0)


def test_import_loads_neither_torch_nor_opencv():
    code = "import sys, segguard.corruptions; sys.exit(bool({'torch', 'cv2'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", list_supported_names(PixelFormat(3, 12)))
def test_12_bit_output_matches_8_bit_output(name):
    image = generate_tiles(90, 120)
    corrupted = corrupt(np.rint(image * (4095 / 255)).astype(np.uint16), name, 3, 0, bit_depth=12)
    assert corrupted.dtype == np.uint16 and corrupted.max() <= 4095
    assert np.abs(corrupted * (255 / 4095) - corrupt(image, name, 3, 0)).max() < 0.7


@pytest.mark.parametrize("channel_count", [1, 5, 150])
def test_every_channel_is_corrupted_or_the_name_is_rejected(channel_count):
    image = generate_tiles(36, 48)[..., :1].repeat(channel_count, axis=2)
    for name in NAMES:
        if channel_count > 1 and name in ("fog", "glare", "jpeg"):
            with pytest.raises(ValueError, match=f"{name} cannot be applied to {channel_count}-channel 8-bit"):
                corrupt(image, name, 3, 0)
        else:
            assert (corrupt(image, name, 3, 0) != image).any(axis=(0, 1)).tolist() == [True] * channel_count
