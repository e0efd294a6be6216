"""Annotations that are shapes and not mask files: COCO JSON and YOLO polygons."""

import codecs
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, NamedTuple

import cv2
import numpy as np
import yaml
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, PositiveInt, ValidationError

from segguard.errors import InputError

Size = tuple[int, int]  # height and width

_MIN_POLYGON_COORDINATES = 6
_MAX_COCO_OVERSHOOT = 4  # times the image's longer side; pycocotools allocates memory for a polygon's whole perimeter
_MAX_YOLO_OVERSHOOT = 0.01  # as in Ultralytics
_YOLO_BOX_COORDINATES = 4
_COMPRESSED_COUNTS = re.compile(r"[0-o]*[0-O]")  # 6-bit characters, of which the last has no continuation bit


class Category(NamedTuple):
    id: str
    name: str


@dataclass(frozen=True)
class Shape:
    """One annotated object, or a crowd of them."""

    category: Category
    is_crowd: bool

    def rasterize(self, size: Size) -> np.ndarray:
        """Return an H×W boolean mask, or raise `ValueError` if the shape does not fit an image of `size`."""
        raise NotImplementedError


@dataclass(frozen=True)
class ImageAnnotation:
    source: str  # for error messages
    shapes: tuple[Shape, ...]
    size: Size | None = None  # of the image, if the file declares it
    has_file: bool = True  # YOLO needs no label file for an image without objects

    def rasterize(self, size: Size) -> np.ndarray:
        """Return H×W int32 indices into `shapes`, plus one, with 0 for an uncovered pixel.

        A smaller shape covers a larger one, so that the result does not depend on their order in the file.
        """
        try:
            shape_pixels = [np.flatnonzero(shape.rasterize(size)) for shape in self.shapes]
        except ValueError as error:
            raise InputError(f"{self.source}: {error}. Export the annotations again.") from None
        shape_ids = np.zeros(size, np.int32)
        for index in sorted(range(len(self.shapes)), key=lambda index: -len(shape_pixels[index])):
            shape_ids.ravel()[shape_pixels[index]] = index + 1
        return shape_ids

    def rasterize_instances(self, size: Size) -> np.ndarray:
        """Return H×W int32 instance ids, with 0 for no instance. A crowd is not one."""
        instance_ids = [0 if shape.is_crowd else index + 1 for index, shape in enumerate(self.shapes)]
        return np.array([0, *instance_ids], np.int32)[self.rasterize(size)]


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise InputError(f"{path}: cannot read the annotations: {error.strerror}.") from None


def _format_validation_error(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")


# COCO

_CocoId = Annotated[str, Field(coerce_numbers_to_str=True)]


class _CocoRle(BaseModel):
    size: tuple[PositiveInt, PositiveInt]
    counts: str | list[NonNegativeInt]


class _CocoImage(BaseModel):
    id: _CocoId
    file_name: str
    height: int | None = None
    width: int | None = None


class _CocoCategory(BaseModel):
    id: _CocoId
    name: _CocoId


class _CocoAnnotation(BaseModel):
    image_id: _CocoId
    category_id: _CocoId
    segmentation: _CocoRle | list[list[FiniteFloat]] | list[FiniteFloat] | None = None
    iscrowd: bool | None = None


class _CocoFile(BaseModel):
    images: list[_CocoImage]
    categories: list[_CocoCategory]
    annotations: list[_CocoAnnotation] = []


@dataclass(frozen=True)
class _CocoPolygons(Shape):
    polygons: list[list[float]]  # x and y in turn, in pixels

    def rasterize(self, size: Size) -> np.ndarray:
        from pycocotools import mask as coco_mask

        polygons = [polygon for polygon in self.polygons if len(polygon) >= _MIN_POLYGON_COORDINATES]
        if not polygons:  # a point or a line has no area
            return np.zeros(size, bool)
        if any(len(polygon) % 2 for polygon in polygons):
            raise ValueError("a polygon has an odd number of coordinates")
        if max(abs(value) for polygon in polygons for value in polygon) > _MAX_COCO_OVERSHOOT * max(size):
            raise ValueError(f"a polygon lies far outside the {size[1]}×{size[0]} image")
        return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(polygons, *size))) == 1


@dataclass(frozen=True)
class _CocoRunLengths(Shape):
    size: Size
    counts: str | list[int]

    def rasterize(self, size: Size) -> np.ndarray:
        """pycocotools leaves the pixels after the last run uninitialized, so the total length is validated."""
        from pycocotools import mask as coco_mask

        if self.size != size:
            raise ValueError(
                f"a run-length encoding is {self.size[1]}×{self.size[0]}, but the image {size[1]}×{size[0]}"
            )
        rle: Any = {"size": list(size), "counts": self.counts}
        if isinstance(self.counts, list):
            if sum(self.counts) == math.prod(size):
                return coco_mask.decode(coco_mask.frPyObjects(rle, *size)) == 1
        elif _COMPRESSED_COUNTS.fullmatch(self.counts):
            mask = coco_mask.decode(rle) == 1
            if coco_mask.encode(mask.view(np.uint8))["counts"] == self.counts.encode():
                return mask
        raise ValueError(f"the counts of a run-length encoding do not cover the {size[1]}×{size[0]} image")


def read_coco_file(path: Path) -> dict[str, ImageAnnotation]:
    """Return the annotation of each image, by its `file_name`."""
    try:
        content = _CocoFile.model_validate_json(_read_bytes(path))
    except ValidationError as error:
        raise InputError(f"{path}: not a COCO instance annotation file ({_format_validation_error(error)}).") from None
    categories = {category.id: Category(category.id, category.name) for category in content.categories}
    names = {image.id: _validate_file_name(image.file_name, path) for image in content.images}
    if len(set(names.values())) < len(content.images) or len(categories) < len(content.categories):
        raise InputError(f"{path}: two images have the same id or file_name, or two categories the same id.")
    shapes = defaultdict(list)
    for index, annotation in enumerate(content.annotations):
        location = f"{path}: annotations[{index}]"
        if annotation.image_id not in names:
            raise InputError(f"{location} has image_id {annotation.image_id}, which is not in `images`.")
        if annotation.category_id not in categories:
            raise InputError(f"{location} has category_id {annotation.category_id}, which is not in `categories`.")
        shapes[annotation.image_id].append(_create_coco_shape(annotation, categories[annotation.category_id], location))
    return {
        names[image.id]: ImageAnnotation(
            f"{path} ({image.file_name})",
            tuple(shapes[image.id]),
            (image.height, image.width) if image.height and image.width else None,
        )
        for image in content.images
    }


def _validate_file_name(file_name: str, path: Path) -> str:
    """An image's name is also the path of its exported copies, so it must stay inside a directory."""
    name = PurePosixPath(file_name.replace("\\", "/"))
    if name.is_absolute() or ".." in name.parts or not name.name:
        raise InputError(f"{path}: the file_name '{file_name}' is not a path under the image directory. Correct it.")
    return name.as_posix()


def _create_coco_shape(annotation: _CocoAnnotation, category: Category, location: str) -> Shape:
    segmentation: Any = annotation.segmentation
    is_crowd = bool(annotation.iscrowd)
    if not segmentation:
        raise InputError(f"{location} has no segmentation. A bounding box does not give an object's pixels.")
    if isinstance(segmentation, _CocoRle):
        return _CocoRunLengths(category, is_crowd, segmentation.size, segmentation.counts)
    return _CocoPolygons(category, is_crowd, segmentation if isinstance(segmentation[0], list) else [segmentation])


# YOLO


class YoloConfig(BaseModel):
    """A `data.yaml`."""

    names: dict[int, str] | list[str]
    path: str = ""
    train: str | list[str] = ""
    val: str | list[str] = ""
    test: str | list[str] = ""

    @property
    def categories(self) -> dict[int, Category]:
        names = self.names if isinstance(self.names, dict) else dict(enumerate(self.names))
        return {index: Category(str(index), name) for index, name in names.items()}


@dataclass(frozen=True)
class _YoloPolygon(Shape):
    coordinates: list[float]  # x and y in turn, as fractions of the width and the height

    def rasterize(self, size: Size) -> np.ndarray:
        """Fill as Ultralytics does for training: vertices are truncated, and the outline is included."""
        vertices = np.array(self.coordinates, np.float32).reshape(-1, 2) * np.array(size[::-1], np.float32)
        return cv2.fillPoly(np.zeros(size, np.uint8), [vertices.astype(np.int32)], (1,)).view(bool)


def read_yolo_config(path: Path) -> YoloConfig:
    try:
        return YoloConfig.model_validate(yaml.load(_read_bytes(path), yaml.BaseLoader))  # every scalar is a string
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not valid YAML ({' '.join(str(error).split())}).") from None
    except ValidationError as error:
        raise InputError(f"{path}: not a YOLO data set file ({_format_validation_error(error)}).") from None


def read_yolo_labels(path: Path, categories: dict[int, Category]) -> ImageAnnotation:
    lines = enumerate(_read_bytes(path).decode(errors="replace").splitlines(), start=1)
    shapes = (
        _parse_yolo_line(line, categories, f"{path}:{line_number}") for line_number, line in lines if line.strip()
    )
    return ImageAnnotation(str(path), tuple(shapes))


def _parse_yolo_line(line: str, categories: dict[int, Category], location: str) -> Shape:
    try:
        class_id, *coordinates = map(float, line.split())
    except ValueError:
        raise InputError(f"{location}: expected numbers, as in `CLASS x1 y1 x2 y2 x3 y3`.") from None
    if class_id not in categories:
        raise InputError(f"{location}: class {class_id:g} is not in the `names` of the YOLO data set file.")
    if len(coordinates) == _YOLO_BOX_COORDINATES:
        raise InputError(f"{location}: this is a bounding box, not a polygon. Export the labels for segmentation.")
    if len(coordinates) < _MIN_POLYGON_COORDINATES or len(coordinates) % 2:
        raise InputError(f"{location}: a polygon needs at least 3 pairs of x and y, not {len(coordinates)} values.")
    if not all(-_MAX_YOLO_OVERSHOOT <= value <= 1 + _MAX_YOLO_OVERSHOOT for value in coordinates):
        raise InputError(f"{location}: coordinates must be fractions of the image's width and height, from 0 to 1.")
    return _YoloPolygon(categories[int(class_id)], is_crowd=False, coordinates=coordinates)
