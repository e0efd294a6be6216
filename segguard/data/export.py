"""Lossless encoding of images in any pixel format. A file contains the hash of its pixels, which reveals any edit."""

import hashlib
import io
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL.PngImagePlugin import putchunk

from segguard.utils.pixel_format import RGB8, PixelFormat

PIXEL_HASH_KEY = "segguard-pixels-sha256"
_TIFF_SUFFIXES = (".tif", ".tiff")
_PNG_CHANNEL_ORDERS = {1: [0], 3: [2, 1, 0], 4: [2, 1, 0, 3]}  # as OpenCV takes them, by channel count
_PNG_HEADER_LENGTH = 33  # the signature and the IHDR chunk
_COMPRESSION_LEVEL = 1  # the fastest


def select_suffix(source_suffix: str, pixel_format: PixelFormat) -> str:
    """Use PNG for 8-bit RGB, and for any other image that fits in one and was not a TIFF."""
    requires_tiff = source_suffix.lower() in _TIFF_SUFFIXES or pixel_format.channel_count not in _PNG_CHANNEL_ORDERS
    return ".tif" if requires_tiff and pixel_format != RGB8 else ".png"


def encode_image(pixels: np.ndarray, suffix: str) -> bytes:
    """Return the content of a file with `suffix` for H×W×C `pixels`. A PNG takes uint8 or uint16."""
    content = io.BytesIO()
    if suffix in _TIFF_SUFFIXES:
        channel_count = pixels.shape[2]
        tifffile.imwrite(
            content,
            pixels[..., 0] if channel_count == 1 else pixels,
            photometric="rgb" if channel_count == RGB8.channel_count else "minisblack",
            planarconfig=None if channel_count == 1 else "contig",
            compression="zlib",
            compressionargs={"level": _COMPRESSION_LEVEL},
            description=f"{PIXEL_HASH_KEY}={_hash_pixels(pixels)}",
            metadata=None,
        )
    else:
        reordered = pixels[..., _PNG_CHANNEL_ORDERS[pixels.shape[2]]]
        png = cv2.imencode(suffix, reordered, [cv2.IMWRITE_PNG_COMPRESSION, _COMPRESSION_LEVEL])[1].tobytes()
        content.write(png[:_PNG_HEADER_LENGTH])
        putchunk(content, b"tEXt", f"{PIXEL_HASH_KEY}\0{_hash_pixels(pixels)}".encode())
        content.write(png[_PNG_HEADER_LENGTH:])
    return content.getvalue()


def contains_pixel_hash(path: Path, pixels: np.ndarray) -> bool:
    """Return whether the file at `path`, which decodes to `pixels`, is an unedited result of `encode_image`."""
    return _hash_pixels(pixels).encode() in path.read_bytes()


def _hash_pixels(pixels: np.ndarray) -> str:
    return hashlib.sha256(pixels.tobytes()).hexdigest()
