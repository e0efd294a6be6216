"""The policy's `data` section."""

import math
import re
from itertools import filterfalse
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from segguard.config import cityscapes
from segguard.config.base import ANY_CASE, Name, Section, create_key_error, parse_integer, to_list
from segguard.utils.pixel_format import MAX_BIT_DEPTH, MIN_BIT_DEPTH

NO_SEQUENCES = "none"  # the `sequence_pattern` of independent images

SHAPE_FORMATS = ("coco", "yolo")  # their annotations are shapes with a category, not mask files
_MASK_VALUE = re.compile(r"-?\d{1,10}|#[0-9a-fA-F]{6}")  # an integer, or a color as "#rrggbb"

LabelKey = Annotated[str, BeforeValidator(str)]  # a mask value or, in `SHAPE_FORMATS`, a category's name or id
NUMBER_AS_TEXT = BeforeValidator(lambda value: str(value) if isinstance(value, int) else value)
Target = Annotated[str, NUMBER_AS_TEXT]
LabelMap = Annotated[
    dict[LabelKey, Target],
    BeforeValidator(
        lambda value: cityscapes.TO_NAMES if value == "cityscapes" else value,
        json_schema_input_type=dict[LabelKey, Target] | Literal["cityscapes"],
    ),
]


def _slice_entries(value: Any) -> Any:
    """`{list: FILE}` is equivalent to `FILE`."""
    return to_list(value["list"] if isinstance(value, dict) and set(value) == {"list"} else value)


SliceEntry = Annotated[str, Field(min_length=1), NUMBER_AS_TEXT]
Slice = Annotated[
    tuple[SliceEntry, ...],
    Field(min_length=1),
    BeforeValidator(_slice_entries, json_schema_input_type=str | list[str] | dict[Literal["list"], str]),
]


def _parse_sample_size(value: Any) -> Any:
    return None if value == "all" else parse_integer(value)


def _parse_ignore_index(value: Any) -> Any:
    """NaN is stored as text, since JSON has no such number."""
    if value is None or type(value) is int:
        return value
    try:
        number = float(str(value))
    except ValueError:
        raise ValueError(f"'{value}' is not a number.") from None
    return "nan" if math.isnan(number) else int(number) if number.is_integer() and abs(number) < 2**53 else number


def _validate_sequence_pattern(pattern: str) -> str:
    if pattern.casefold() == NO_SEQUENCES:
        return NO_SEQUENCES
    try:
        group_count = re.compile(pattern).groups
    except re.error as error:
        raise ValueError(f"'{pattern}' is not a valid regular expression: {error}.") from None
    if not group_count:
        raise ValueError(f"'{pattern}' has no group. Put the part that names the sequence in parentheses.")
    return pattern


class DataSettings(Section):
    """Where the images and their annotations are, and how mask values become classes."""

    format: Annotated[
        Literal["folder", "cityscapes", "ade20k", "voc", "bdd100k", "coco", "yolo", "mmseg"], ANY_CASE
    ] = "folder"
    """The layout under `root`. `mmseg` reads it from the test data set of the model's config."""
    factory: str | None = Field(default=None, pattern=r"^[\w.]+:[\w.]+$")
    """`package.module:name`, which returns a torch Dataset or a LightningDataModule. It replaces `format`."""
    root: str | None = None
    """The data set's directory. `--data` replaces it."""
    split: str | None = None
    """Defaults to the layout's validation split."""
    annotation_file: str | None = None
    """The COCO JSON file or YOLO's data.yaml, under `root`."""
    images: str | None = None
    """The image directory, under `root`."""
    labels: str | None = None
    """The mask directory, under `root`."""
    image_suffix: str | None = None
    """The end of an image's file name, such as `_rgb.jpg`. Defaults to any image extension."""
    label_suffix: str | None = None
    """What replaces `image_suffix` in the mask's file name."""
    instances: str | None = None
    """The directory of instance masks, under `root`. Those of Cityscapes and VOC are found without it."""
    instance_suffix: str | None = None
    """What replaces `image_suffix` in the instance mask's file name."""
    list: str | None = None
    """A text file under `root` that names the images to use, one to a line."""
    slices: dict[Annotated[Name, NUMBER_AS_TEXT], Slice] = Field(default_factory=dict)
    """Named parts of the data. Each is a glob, an image name or a list file under `root`, or a list of them."""
    ignore_index: Annotated[int | float | Literal["nan"] | None, BeforeValidator(_parse_ignore_index)] = None
    """The mask value that is left out of every score. Defaults to 255."""
    reduce_zero_label: bool | None = None
    """Ignore mask value 0 and shift the others down by one, as ADE20K needs."""
    label_map: LabelMap = Field(default_factory=dict)
    """Mask value, "#rrggbb" or category to class index, class name or `ignore`. `cityscapes` maps its labelIds."""
    palette_masks: Literal["indices", "colours"] | None = None
    """Whether a palette mask's indices or colors give the class, if the files are ambiguous."""
    bit_depth: int | None = Field(default=None, ge=MIN_BIT_DEPTH, le=MAX_BIT_DEPTH)
    """The sensor's bits per value, such as 12 in 16-bit files. It sets the full range. Defaults to the files' own."""
    exif_orientation: Literal["apply", "ignore"] | None = None
    """Whether masks fit the images turned upright or as stored, if their sizes are ambiguous."""
    sample: Annotated[PositiveInt | None, BeforeValidator(_parse_sample_size)] = None
    """The size of a seeded subset that covers every slice, and every class it can. Defaults to all images."""
    sample_seed: NonNegativeInt | None = None
    """The seed of `sample`, to keep the same images under another `seed`. Defaults to the policy's `seed`."""
    sequence_pattern: Annotated[str, AfterValidator(_validate_sequence_pattern)] | None = None
    """A regular expression whose first group names an image's video sequence, or `none`. Defaults to Cityscapes'."""
    ground_truth: Literal["annotations", "prediction"] = "annotations"
    """`prediction` reads no masks and scores against the model's own clean prediction."""
    background: str | None = None
    """The class of pixels outside every COCO or YOLO shape. SegPAR attacks it only if nothing else is predicted."""

    @model_validator(mode="after")
    def _validate_format_keys(self) -> Self:
        if self.factory and self.format != "folder":
            raise create_key_error("factory", f"it replaces data.format, which is {self.format}. Remove one.")
        if self.format in SHAPE_FORMATS:
            return self
        if self.annotation_file:
            raise create_key_error("annotation_file", "it needs data.format: coco or yolo.")
        for key in filterfalse(_MASK_VALUE.fullmatch, self.label_map):
            raise create_key_error("label_map", f"the key '{key}' is neither an integer nor a \"#rrggbb\" color.")
        return self
