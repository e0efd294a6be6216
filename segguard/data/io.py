"""Decoding of image, mask and instance files, and validation of their alignment."""

import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import ExifTags, Image, UnidentifiedImageError

from segguard.data.conversion import StoredImage
from segguard.errors import InputError
from segguard.utils import limits
from segguard.utils.pixel_format import MIN_BIT_DEPTH

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_IMAGE_PIXELS is stricter

CITYSCAPES_INSTANCE_SUFFIX = "_gtFine_instanceIds.png"
VOC_INSTANCE_DIRECTORY = "SegmentationObject"
_CITYSCAPES_MIN_INSTANCE_ID = 1000  # a smaller value is a class id: stuff, or a crowd region
_VOC_BORDER_ID = 255

# imagecodecs raises subclasses of RuntimeError, and tifffile a LookupError for a file without pages.
_DECODING_ERRORS = (OSError, SyntaxError, ValueError, RuntimeError, LookupError, struct.error, cv2.error)
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIFF_BAND_AXES = ("S", "C", "I", "Q")  # tifffile's codes for samples, channels, plain pages and an unnamed axis
_LFS_POINTER_PREFIX = b"version https://git-lfs"
_TRANSFORMED_ORIENTATIONS = range(2, 9)  # EXIF orientations other than "as stored"
_TRANSPOSED_ORIENTATIONS = range(5, 9)
_FLIPPED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}  # by orientation, after any transposition


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open a file's header with Pillow, and convert any decoding error inside the block to an `InputError`."""
    with _convert_decoding_errors(path), Image.open(path) as image:
        if image.width * image.height > limits.MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        yield image


@contextmanager
def _open_tiff(path: Path) -> Iterator[tifffile.TiffPageSeries]:
    with _convert_decoding_errors(path), tifffile.TiffFile(path) as file:
        series = file.series[0]
        if series.keyframe.imagelength * series.keyframe.imagewidth > limits.MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        if series.size > limits.MAX_IMAGE_VALUES:
            raise InputError(f"{path}: an image has at most {limits.MAX_IMAGE_VALUES:,} values in all bands. Tile it.")
        yield series


@contextmanager
def _convert_decoding_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise InputError(f"{path}: an image has at most {limits.MAX_IMAGE_PIXELS:,} pixels. Tile it.") from None
    except UnidentifiedImageError:
        hint = "It is a Git LFS pointer. Run `git lfs pull`." if _starts_with(path, _LFS_POINTER_PREFIX) else None
        raise InputError(f"{path}: not a readable image. {hint or 'Replace or remove it.'}") from None
    except _DECODING_ERRORS as error:
        raise InputError(f"{path}: not a readable image ({error}). Replace or remove it.") from None


def _starts_with(path: Path, *prefixes: bytes) -> bool:
    with _convert_decoding_errors(path), path.open("rb") as file:
        return file.read(max(map(len, prefixes))).startswith(prefixes)


def is_tiff(path: Path) -> bool:
    return _starts_with(path, *_TIFF_SIGNATURES)


def validate_image(path: Path) -> None:
    """Reject a truncated image, whose missing part a decoder would fill in."""
    if is_tiff(path):
        with _open_tiff(path) as series:
            for page in series:
                if page is None or max(np.add(page.dataoffsets, page.databytecounts)) > path.stat().st_size:
                    raise OSError("the file is truncated")
        return
    with open_image(path) as header:
        if header.format == "PNG":
            header.verify()
        else:
            header.load()


def read_image(path: Path, upright: bool) -> StoredImage:
    """Return every channel at its stored depth, with colors in RGB order. `upright` applies the EXIF orientation."""
    if is_tiff(path):
        return _read_tiff_image(path)
    with open_image(path) as header:
        if header.format != "PNG" or header.mode not in ("LA", "RGBA"):
            is_gray = header.mode != "P" and Image.getmodebase(header.mode) == "L"
            return StoredImage.from_array(_decode_with_opencv(path, is_gray, upright), str(path))
        import imagecodecs

        pixels = imagecodecs.png_decode(path.read_bytes())  # OpenCV drops or expands the alpha channel
    orientation = read_exif_orientation(path) if upright else 1
    return StoredImage.from_array(_apply_orientation(pixels, orientation), str(path))


def _decode_with_opencv(path: Path, is_gray: bool, upright: bool = True) -> np.ndarray:
    flags = cv2.IMREAD_ANYDEPTH | (0 if upright else cv2.IMREAD_IGNORE_ORIENTATION)
    flags |= cv2.IMREAD_GRAYSCALE if is_gray else cv2.IMREAD_COLOR
    if (pixels := cv2.imdecode(np.fromfile(path, np.uint8), flags)) is None:
        raise OSError("OpenCV cannot decode it")
    return pixels if is_gray else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def _read_tiff_image(path: Path) -> StoredImage:
    with _open_tiff(path) as series:
        page = series.keyframe
        has_plain_values = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
        if len(series) == 1 and not (has_plain_values and page.bitspersample >= MIN_BIT_DEPTH):
            return StoredImage.from_array(_decode_with_opencv(path, is_gray=False), str(path))  # palette, YCbCr, CMYK
    pixels = _apply_orientation(read_tiff(path), read_exif_orientation(path))
    image = StoredImage.from_array(pixels, str(path), page.bitspersample)
    return image._replace(rounds_to_byte=page.photometric == tifffile.PHOTOMETRIC.RGB)


def read_tiff(path: Path) -> np.ndarray:
    """Return a TIFF's H×W×C values in their stored type. Bands may be interleaved, planar or one in each page."""
    with _open_tiff(path) as series:
        if series.ndim == 2:
            return series.asarray()[..., None]
        band_axis = series.axes.strip("YX")
        if band_axis not in _TIFF_BAND_AXES:
            raise InputError(
                f"{path}: the TIFF is a stack of images (axes {series.axes}). Save each as its own file, or read "
                "them in data.factory."
            )
        # tifffile writes an H×W×C array without options as H pages, and reports the axes of a C×H×W one.
        is_channels_last = series.axes[-1] == band_axis or (band_axis == "Q" and series.shape[2] < series.shape[0])
        return series.asarray() if is_channels_last else np.moveaxis(series.asarray(), 0, 2)


def _apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in _TRANSPOSED_ORIENTATIONS:
        pixels = pixels.swapaxes(0, 1)
    return np.flip(pixels, _FLIPPED_AXES.get(orientation, ()))


def read_mask(path: Path, palette_as_colors: bool = False) -> np.ndarray:
    """Return H×W values, which for a palette file are its indices, or H×W×3 colors."""
    if is_raster_mask(path):
        bands = read_tiff(path)
        if bands.shape[2] > 1:
            raise InputError(f"{path}: the mask has several pages or bands. Save it as one, with class indices.")
        return _apply_orientation(bands[..., 0], read_exif_orientation(path))
    with open_image(path) as image:
        if image.format == "JPEG":
            raise InputError(f"{path}: JPEG blurs a mask's values. Export the masks from the annotations as PNG.")
        if getattr(image, "n_frames", 1) > 1:
            raise InputError(f"{path}: the mask has several pages. Save it as one, with a class index in each pixel.")
        values = np.asarray(image.convert("RGBA") if palette_as_colors and image.mode == "P" else image)
    if values.ndim == 3:
        return _remove_alpha(path, values)
    return values != 0 if values.dtype == bool else values


def is_raster_mask(path: Path) -> bool:
    """Return whether `path` is a TIFF of signed, wide or floating-point values, which Pillow may misread."""
    if not is_tiff(path):
        return False
    with _open_tiff(path) as series:
        return series.dtype not in (bool, np.uint8, np.uint16)


def read_no_data_value(path: Path) -> float | None:
    """Return the no-data value that a GeoTIFF declares."""
    if not is_tiff(path):
        return None
    with _open_tiff(path) as series:
        text = series.keyframe.tags.valueof("GDAL_NODATA")
        return None if text is None else float(text)


def _remove_alpha(path: Path, values: np.ndarray) -> np.ndarray:
    if values.shape[2] == 3:
        return values
    colors, alpha = values[..., :-1], values[..., -1]
    if np.ptp(alpha) and (colors == colors[0, 0]).all():
        raise InputError(f"{path}: the mask is in its alpha channel alone. Save that channel as a grayscale PNG.")
    return colors if colors.shape[2] == 3 else colors[..., 0]


def pack_colors(colors: np.ndarray) -> np.ndarray:
    """Convert RGB triples, along the last axis, to the integers 0xrrggbb."""
    red, green, blue = np.moveaxis(colors.astype(np.int32), -1, 0)
    return (red << 16) | (green << 8) | blue


def read_instances(path: Path) -> np.ndarray:
    """Return H×W int32 instance ids, with 0 for no instance. In an RGB file each color but black is one instance."""
    values = read_mask(path)
    if values.dtype.kind == "f":
        values = np.where(values > 0, values, 0)  # NaN and negative no-data values are no instance
        if not np.array_equal(values, values.round()):
            raise InputError(f"{path}: the mask contains fractions, not instance ids. Save it as integers.")
    instance_ids = pack_colors(values) if values.ndim == 3 else values.astype(np.int32)
    if _uses_cityscapes_ids(path, values):
        instance_ids[instance_ids < _CITYSCAPES_MIN_INSTANCE_ID] = 0
    elif path.parent.name == VOC_INSTANCE_DIRECTORY:
        instance_ids[instance_ids == _VOC_BORDER_ID] = 0
    return instance_ids.clip(min=0)


def _uses_cityscapes_ids(path: Path, values: np.ndarray) -> bool:
    """Other data sets use Cityscapes' file suffix too, some with its ids and some with ids from 1."""
    if not path.name.endswith("instanceIds.png") or values.dtype.itemsize == 1:
        return False
    return path.name.endswith(CITYSCAPES_INSTANCE_SUFFIX) or bool(values.max() >= _CITYSCAPES_MIN_INSTANCE_ID)


def require_aligned(
    image_path: Path, image: np.ndarray, mask_source: Path | str, mask_size: tuple[int, ...], exif_setting: str | None
) -> None:
    """Reject a mask whose size or orientation may differ from its image's.

    `mask_source` is a mask file, or the description of another annotation. `exif_setting` is data.exif_orientation.
    """
    height, width = image.shape[:2]
    orientation = read_exif_orientation(image_path)
    if mask_size != (height, width):
        hint = "Save them at one size and orientation."
        if orientation in _TRANSPOSED_ORIENTATIONS and mask_size == (width, height) and exif_setting != "ignore":
            hint = "If the masks were drawn on the images as stored, set data.exif_orientation: ignore."
        raise InputError(
            f"{image_path} is {width}×{height} (after any EXIF rotation), but its mask {mask_source} is "
            f"{mask_size[1]}×{mask_size[0]}. {hint}"
        )
    changes_size = orientation in _TRANSPOSED_ORIENTATIONS and height != width
    if exif_setting is None and orientation in _TRANSFORMED_ORIENTATIONS and not changes_size:
        raise InputError(
            f"{image_path}: its EXIF orientation ({orientation}) rotates or mirrors it, and its mask would fit either "
            "way. Set data.exif_orientation: apply if the masks were drawn on the upright images, as mmseg "
            "assumes, or ignore if on the images as stored."
        )
    mask_orientation = read_exif_orientation(mask_source) if isinstance(mask_source, Path) else 1
    if exif_setting is None and mask_orientation in _TRANSFORMED_ORIENTATIONS:
        raise InputError(
            f"{mask_source}: the mask has an EXIF orientation, which viewers apply and training code does not. Save "
            "it without one, in the orientation of its image."
        )
    if exif_setting == "ignore" and orientation in _TRANSFORMED_ORIENTATIONS and is_tiff(image_path):
        raise InputError(f"{image_path}: a TIFF's orientation cannot be ignored. Remove the tag, or save it as PNG.")


def read_exif_orientation(path: Path) -> int:
    """Return the orientation tag, which is 1 for a file that is stored upright."""
    if is_tiff(path):
        with _open_tiff(path) as series:
            return int(series.keyframe.tags.valueof("Orientation", 1))
    with open_image(path) as header:
        exif = Image.Image.getexif(header)  # a PNG's own method decodes every pixel first
        return exif.get(ExifTags.Base.Orientation, 1)
