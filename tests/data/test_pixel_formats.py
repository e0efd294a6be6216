"""Images of any channel count and bit depth are loaded as stored, or converted to what the model takes."""

from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from segguard import InputError
from segguard.config.data import DataSettings
from segguard.data import open_dataset
from segguard.utils.pixel_format import PixelFormat
from tests.support import toys
from tests.support.sample_files import IMAGE, LABELS, save_image


@pytest.fixture(autouse=True)
def write_mask():
    save_image("labels/a.png", LABELS)
    Path("images").mkdir()


def generate_pixels(channel_count, bit_depth):
    values = np.random.default_rng(0).integers(1 << bit_depth, size=(*LABELS.shape, channel_count))
    return values.astype(np.uint8 if bit_depth == 8 else np.uint16)


def write_png(pixels, name="a"):
    Path(f"images/{name}.png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))


def open_images(channel_count=None, max_bit_depth=16, **settings):
    return open_dataset(
        DataSettings(root=".", **settings), tuple(toys.CLASSES), None, 0, None, channel_count, max_bit_depth
    )


@pytest.mark.parametrize("bit_depth", [8, 16])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_png_is_loaded_as_stored(channel_count, bit_depth):
    write_png(pixels := generate_pixels(channel_count, bit_depth))
    dataset = open_images(channel_count)
    assert dataset.pixel_format == PixelFormat(channel_count, bit_depth) and np.array_equal(dataset[0][0], pixels)


TIFF_LAYOUTS = {
    "interleaved": lambda pixels: (
        pixels,
        {"photometric": "minisblack", "planarconfig": "contig", "compression": "lzw"},
    ),
    "planar": lambda pixels: (np.moveaxis(pixels, 2, 0), {"photometric": "minisblack", "planarconfig": "separate"}),
    "pages": lambda pixels: (np.moveaxis(pixels, 2, 0), {"photometric": "minisblack", "metadata": None}),
    "default": lambda pixels: (pixels, {}),
    "big-endian tiles": lambda pixels: (pixels, {"planarconfig": "contig", "tile": (16, 16), "byteorder": ">"}),
}


@pytest.mark.parametrize("layout", TIFF_LAYOUTS)
@pytest.mark.parametrize(("channel_count", "bit_depth"), [(2, 16), (3, 8), (3, 16), (4, 8), (13, 16)])
def test_tiff_is_loaded_as_stored(channel_count, bit_depth, layout):
    pixels = generate_pixels(channel_count, bit_depth)
    data, options = TIFF_LAYOUTS[layout](pixels)
    tifffile.imwrite("images/a.tif", data, **options)
    assert np.array_equal(open_images(channel_count)[0][0], pixels)


@pytest.mark.parametrize(
    ("mode", "options"),
    [("RGB", {}), ("RGB", {"compression": "jpeg"}), ("YCbCr", {}), ("P", {}), ("L", {}), ("1", {}), ("CMYK", {})],
)
def test_8_bit_tiff_matches_opencv(mode, options):
    save_image("images/a.tif", Image.fromarray(IMAGE).convert(mode), **options)
    assert np.array_equal(open_images()[0][0], cv2.imread("images/a.tif")[..., ::-1])


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_orientation_of_four_channels_matches_pillow(orientation, name):
    image = Image.fromarray(generate_pixels(4, 8))
    exif = image.getexif()
    exif[0x0112] = orientation
    save_image(f"images/{name}", image, exif=exif)
    assert np.array_equal(open_images(4, ground_truth="prediction")[0][0], ImageOps.exif_transpose(image))


def test_bit_depth_sets_the_range_and_the_hash():
    tifffile.imwrite("images/a.tif", pixels := generate_pixels(1, 12))
    default, explicit = open_images(), open_images(bit_depth=12)
    assert (default.pixel_format.max_value, explicit.pixel_format.max_value) == (65535, 4095)
    assert np.array_equal(explicit[0][0], pixels) and default.sha256 != explicit.sha256
    tifffile.imwrite("images/a.tif", pixels[..., 0], bitspersample=12)
    assert open_images().sha256 == explicit.sha256


@pytest.mark.parametrize(
    ("stored", "channel_count", "expected"),
    [([0], 3, [0, 0, 0]), ([0], None, [0, 0, 0]), ([0, 0, 0], 1, [0]), ([0, 1], 1, [0]), ([0, 1, 2, 0], 3, [0, 1, 2])],
)
def test_channels_are_converted_for_the_model(stored, channel_count, expected):
    write_png(IMAGE[..., stored])
    assert np.array_equal(open_images(channel_count)[0][0], IMAGE[..., expected])


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.ppm"])
def test_8_bit_model_gets_the_image_that_opencv_loads(name):
    cv2.imwrite(f"images/{name}", generate_pixels(3, 16))
    image, _ = open_images(max_bit_depth=8)[0]
    assert image.dtype == np.uint8 and np.array_equal(image, cv2.imread(f"images/{name}")[..., ::-1])


@pytest.mark.parametrize(
    ("pixels", "arguments", "message"),
    [
        (IMAGE.astype(np.uint16) * 64, {"max_bit_depth": 8}, "upper 8 bits are nearly constant"),
        (generate_pixels(3, 12), {"max_bit_depth": 8, "bit_depth": 12}, "the model takes 8-bit images"),
        (generate_pixels(3, 14), {"bit_depth": 12}, "data.bit_depth is 12, which allows at most 4095"),
        (IMAGE, {"bit_depth": 12}, "has 8 bits per value, but data.bit_depth is 12"),
        (IMAGE, {"channel_count": 1}, "channel count is 3, but the model takes 1"),
        (IMAGE, {"channel_count": 4}, "channel count is 3, but the model takes 4"),
        (generate_pixels(5, 8), {"channel_count": 3}, "channel count is 5, but the model takes 3"),
        (IMAGE[..., 0].astype(np.float32), {}, "float32 values"),
        (IMAGE[..., 0].astype(np.int16), {}, "int16 values"),
        (np.stack([IMAGE, IMAGE]), {}, "stack of images"),
    ],
)
def test_unsupported_image_is_rejected_with_its_cause(pixels, arguments, message):
    tifffile.imwrite("images/a.tif", pixels)
    with pytest.raises(InputError, match=message):
        open_images(**arguments)


def test_mixed_bit_depths_are_rejected():
    write_png(IMAGE)
    write_png(generate_pixels(3, 16), "b")
    with pytest.raises(InputError, match=r"b\.png: the image has 16 bits per value"):
        open_images(ground_truth="prediction")


@pytest.mark.parametrize("compression", [None, "lzw", "zlib"])
@pytest.mark.parametrize("size", [6, 40, 3000])
def test_truncated_tiff_is_rejected(size, compression):
    tifffile.imwrite("images/a.tif", generate_pixels(5, 16), planarconfig="contig", compression=compression)
    Path("images/a.tif").write_bytes(Path("images/a.tif").read_bytes()[:size])
    with pytest.raises(InputError, match="not a readable image"):
        open_images()
