"""Mapping of mask values, colors and categories to class indices. A color is packed as the integer 0xrrggbb."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segguard.config import cityscapes
from segguard.config.base import find_class_index
from segguard.config.data import DataSettings
from segguard.data.annotations import Category, ImageAnnotation
from segguard.data.io import is_raster_mask, open_image, pack_colors, read_mask, read_no_data_value
from segguard.errors import InputError

IGNORED = -1
UNKNOWN = -2
Palette = Sequence[Sequence[int]]
PaletteEntry = tuple[int, int]  # an index, and its color

_BACKGROUND = "background"
_GRAY_STEP = 0x010101  # a packed gray is its level times this
_VALUE_COUNT = 1 << 16
_MAX_LISTED_VALUES = 8  # in an error message
_MIN_INTERPOLATED_VALUES = 32  # this many unknown values or colors in one mask indicate interpolation
_JPEG_RINGING_VALUES = range(248, 255)  # what lossy compression makes of 255
_INTERPOLATION_HINT = (
    "If the masks were smoothed, resized or once saved as JPEG, export them again as PNG, with nearest-neighbor "
    "resizing."
)


class LabelMapping:
    """Lookup tables whose results are a class index, `IGNORED` or `UNKNOWN`."""

    def __init__(self, settings: DataSettings, classes: Sequence[str], palette: Palette | None) -> None:
        self.classes = classes
        self.ignore_index = 255 if settings.ignore_index is None else settings.ignore_index
        self.mapped_colors: dict[int, int] = {}  # those in data.label_map
        shift = int(bool(settings.reduce_zero_label))
        self._value_table = np.full(_VALUE_COUNT, UNKNOWN, np.int16)
        self._value_table[:shift] = IGNORED
        self._value_table[shift : shift + len(classes)] = np.arange(len(classes))
        self._other_values: dict[float, int] = {}  # negative, large or fractional ones
        if self.ignore_index != "nan":  # NaN is always ignored
            self._set_value(self.ignore_index, IGNORED)
        for value, target in settings.label_map.items():
            if value.startswith("#"):
                self.mapped_colors[int(value[1:], 16)] = self._parse_target(target)
            else:
                self._set_value(int(value), self._parse_target(target))
        self._color_table = _index_unique_colors(palette or ()) | self.mapped_colors
        if not shift:
            self._color_table |= {
                color: IGNORED for color, index in self._color_table.items() if index == self.ignore_index
            }

    def merge_class(self, source_class: int, target_class: int) -> None:
        """Map every value and color of `source_class` to `target_class`."""
        self._value_table[self._value_table == source_class] = target_class
        self._other_values = {
            value: target_class if index == source_class else index for value, index in self._other_values.items()
        }
        self._color_table = {
            color: target_class if index == source_class else index for color, index in self._color_table.items()
        }

    def map_values(self, values: np.ndarray) -> np.ndarray:
        if values.dtype in (np.uint8, np.uint16):
            return self._value_table.take(values)
        is_in_table = (values >= 0) & (values < _VALUE_COUNT)
        if values.dtype.kind == "f":
            is_in_table &= values == values.round()
        labels = np.full(values.shape, UNKNOWN, np.int16)
        labels[is_in_table] = self._value_table[values[is_in_table].astype(np.intp)]
        labels[np.isnan(values)] = IGNORED
        for value, label in self._other_values.items():
            labels[values == value] = label
        return labels

    def map_value(self, value: int) -> int:
        return int(self._value_table[value])

    def map_color(self, color: int) -> int:
        return self._color_table.get(color, UNKNOWN)

    def map_gray(self, color: int) -> int:
        """In masks that contain only grays, a gray is a value unless data.label_map lists it as a color."""
        return self.map_color(color) if color in self.mapped_colors else self.map_value(color // _GRAY_STEP)

    def _set_value(self, value: float, label: int) -> None:
        if isinstance(value, int) and 0 <= value < _VALUE_COUNT:
            self._value_table[value] = label
        else:
            self._other_values[value] = label

    def _parse_target(self, target: str) -> int:
        return IGNORED if target == str(self.ignore_index) else _parse_target(target, self.classes)


def _parse_target(target: str, classes: Sequence[str]) -> int:
    """Return the label of a value of data.label_map."""
    if target == "ignore":
        return IGNORED
    if not target.isdecimal():
        return find_class_index(target, classes)
    if int(target) >= len(classes):
        raise InputError(f"data.label_map gives class {target}, but the model's are 0 to {len(classes) - 1}.")
    return int(target)


def _index_unique_colors(palette: Palette) -> dict[int, int]:
    colors = pack_colors(np.reshape(palette, (-1, 3))).tolist()
    return {color: index for index, color in enumerate(colors) if colors.count(color) == 1}


@dataclass(frozen=True)
class MaskAppearance:
    """The colors of one mask. Whether colors or values denote the classes is decided over the whole data set."""

    path: Path
    has_color: bool = False  # it is an RGB file with a pixel that is not gray
    palette_entries: frozenset[PaletteEntry] = frozenset()  # those that a palette file uses


def inspect_mask(path: Path) -> MaskAppearance:
    if is_raster_mask(path):
        return MaskAppearance(path)
    with open_image(path) as image:
        if image.mode == "P":
            palette = np.reshape(image.getpalette() or [], (-1, 3))
            colors = dict(enumerate(pack_colors(palette).tolist()))  # indices beyond a short palette are black
            used_indices = np.flatnonzero(image.histogram()).tolist()
            entries = frozenset((index, colors.get(index, 0)) for index in used_indices)
            return MaskAppearance(path, palette_entries=entries)
        if len(image.getbands()) < 3:
            return MaskAppearance(path)
    values = read_mask(path)
    return MaskAppearance(path, has_color=bool((values != values[..., :1]).any()))


def _are_all_gray(appearances: Sequence[MaskAppearance]) -> bool:
    return not any(
        appearance.has_color or any(color % _GRAY_STEP for _, color in appearance.palette_entries)
        for appearance in appearances
    )


def _should_read_palette_colors(appearances: Sequence[MaskAppearance], mapping: LabelMapping) -> bool:
    """Return whether palette masks are read by color. Image editors and PNG optimizers reorder palettes."""
    entries = {entry for appearance in appearances for entry in appearance.palette_entries}
    palettes_differ = len(entries) > len(dict(entries))
    is_gray = _are_all_gray(appearances)
    map_color = mapping.map_gray if is_gray else mapping.map_color
    conflicts = {(index, color) for index, color in entries if map_color(color) != mapping.map_value(index)}
    if palettes_differ or any(color in mapping.mapped_colors for _, color in conflicts):
        return True
    is_binary = is_gray and len(mapping.classes) == 2
    if conflicts and not is_binary and all(map_color(color) != UNKNOWN for _, color in entries):
        index, color = min(conflicts)
        path = next(appearance.path for appearance in appearances if (index, color) in appearance.palette_entries)
        raise InputError(
            f"{path}: the palette index {index} and its color #{color:06x} denote different classes. Select one "
            "with data.palette_masks: indices or colours."
        )
    return False


class MaskReader:
    """Reads mask files as int16 class indices, with `IGNORED` for unscored pixels."""

    def __init__(self, mapping: LabelMapping, appearances: Sequence[MaskAppearance], palette_masks: str | None) -> None:
        """`appearances` describes every mask of the data set, and `palette_masks` is data.palette_masks."""
        self._mapping = mapping
        self._palette_as_colors = (
            palette_masks == "colours" if palette_masks else _should_read_palette_colors(appearances, mapping)
        )
        self._is_gray = _are_all_gray(
            [appearance for appearance in appearances if self._palette_as_colors or not appearance.palette_entries]
        )

    def read_labels(self, path: Path) -> np.ndarray:
        values = read_mask(path, self._palette_as_colors)
        if values.ndim == 3:
            return self._map_colors(values, path)
        labels = self._mapping.map_values(values)
        if labels.min() == UNKNOWN and (no_data_value := read_no_data_value(path)) is not None:
            labels[(labels == UNKNOWN) & (values == no_data_value)] = IGNORED  # a class is never ignored this way
        if labels.min() == UNKNOWN:
            raise self._build_unknown_values_error(path, values[labels == UNKNOWN])
        return labels

    def _map_colors(self, mask: np.ndarray, path: Path) -> np.ndarray:
        colors = pack_colors(mask)
        distinct_colors = np.unique(colors)
        map_color = self._mapping.map_gray if self._is_gray else self._mapping.map_color
        distinct_labels = np.array([map_color(color) for color in distinct_colors.tolist()], np.int16)
        labels = distinct_labels[distinct_colors.searchsorted(colors)]
        if distinct_labels.min() > UNKNOWN:
            return labels
        if self._is_gray:
            raise self._build_unknown_values_error(path, mask[labels == UNKNOWN])
        raise self._build_unknown_colors_error(path, distinct_colors[distinct_labels == UNKNOWN].tolist())

    def _build_unknown_values_error(self, path: Path, pixels: np.ndarray) -> InputError:
        values = [
            int(value) if value % 1 == 0 and abs(value) < 2**53 else value for value in np.unique(pixels).tolist()
        ]
        num_classes = len(self._mapping.classes)
        return InputError(
            f"{path}: the mask contains {', '.join(map(str, values[:_MAX_LISTED_VALUES]))}, but the model's classes "
            f"are 0 to {num_classes - 1} and data.ignore_index is {self._mapping.ignore_index}. "
            f"{_get_unknown_values_hint(values, num_classes)}{self._get_palette_hint()}"
        )

    def _build_unknown_colors_error(self, path: Path, colors: list[int]) -> InputError:
        hint = f'Map each such color with data.label_map, as in {{"#{colors[0]:06x}": CLASS}}, or to ignore.'
        if len(colors) >= _MIN_INTERPOLATED_VALUES:
            hint += f" {_INTERPOLATION_HINT}"
        return InputError(
            f"{path}: the color {tuple(colors[0].to_bytes(3, 'big'))} is not one class of the model's palette. "
            f"{hint}{self._get_palette_hint()}"
        )

    def _get_palette_hint(self) -> str:
        if not self._palette_as_colors:
            return ""
        return (
            " Palette masks are read by color where their palettes differ or the policy maps their colors; if "
            "their indices are the classes, set data.palette_masks: indices."
        )


def _get_unknown_values_hint(values: list[float], num_classes: int) -> str:
    """Describe the most likely cause of a mask's unknown `values`, which are in ascending order."""
    minimum, maximum = values[0], values[-1]
    if any(value > 0 and value % 1 for value in values):
        return f"These are fractions, not class indices. Save the masks as integers. {_INTERPOLATION_HINT}"
    if minimum < 0 or maximum >= _VALUE_COUNT:
        no_data_value = minimum if minimum < 0 else maximum
        return f"If {no_data_value} means unlabeled, set data.ignore_index: {no_data_value}."
    if len(values) >= _MIN_INTERPOLATED_VALUES:
        return f"{_INTERPOLATION_HINT} Otherwise check that data.labels is the directory of this model's class masks."
    if values == [num_classes]:
        return (
            f"If {num_classes} means unlabeled, set data.ignore_index: {num_classes}. If the masks count classes "
            "from 1, set data.reduce_zero_label: true."
        )
    if num_classes == len(cityscapes.CLASSES) and maximum in cityscapes.LABEL_IDS:
        return "If these are Cityscapes' labelIds, set data.label_map: cityscapes."
    hint = f"Map each value with data.label_map, as in {{{maximum}: CLASS}} or {{{maximum}: ignore}}."
    return f"{hint} {_INTERPOLATION_HINT}" if maximum in _JPEG_RINGING_VALUES else hint


class CategoryMapping:
    """Maps the shapes of COCO and YOLO annotations to classes: by data.label_map, or else by their category's name."""

    def __init__(self, settings: DataSettings, classes: Sequence[str], merged_into: Mapping[int, int]) -> None:
        self._classes = classes
        self._merged_into = merged_into
        self._ignore_index = settings.ignore_index
        self._explicit_labels = {key: _parse_target(target, classes) for key, target in settings.label_map.items()}
        self._background = settings.background or _BACKGROUND

    def map_shapes(self, annotation: ImageAnnotation) -> list[int]:
        return [self._map_category(shape.category, annotation.source) for shape in annotation.shapes]

    def rasterize_labels(self, annotation: ImageAnnotation, size: tuple[int, int]) -> np.ndarray:
        shape_ids = annotation.rasterize(size)
        background_label = IGNORED if shape_ids.all() else self._map_background(annotation.source)
        return np.array([background_label, *self.map_shapes(annotation)], np.int16)[shape_ids]

    def _map_category(self, category: Category, source: str) -> int:
        try:
            return self._find_label(category.name, (category.name, category.id))
        except InputError as error:
            raise InputError(
                f"{source}: {error} Map that category with data.label_map, as in {{{category.name}: CLASS}} or "
                f"{{{category.name}: ignore}}."
            ) from None

    def _map_background(self, source: str) -> int:
        try:
            return self._find_label(self._background, (_BACKGROUND,))
        except InputError as error:
            raise InputError(
                f"{source}: some pixels are outside every shape. {error} Name their class with data.background, or "
                f"leave them unscored with data.label_map: {{{_BACKGROUND}: ignore}}."
            ) from None

    def _find_label(self, class_name: str, keys: Sequence[str]) -> int:
        label = next((self._explicit_labels[key] for key in keys if key in self._explicit_labels), None)
        if label is None:
            label = find_class_index(class_name, self._classes)
        return IGNORED if label == self._ignore_index else self._merged_into.get(label, label)
