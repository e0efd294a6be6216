"""The annotated objects of an image, their true-positive pixels, and false-positive regions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import cv2
import numpy as np

Box = tuple[int, int, int, int]  # top, left, height, width


class AnnotatedObject(NamedTuple):
    class_index: int
    pixels: np.ndarray  # row-major indices
    box: Box
    instance_id: int | None = None


@dataclass(frozen=True)
class ObjectSet:
    """The objects of some classes in one image, with the settings that define them."""

    members: tuple[AnnotatedObject, ...] = ()
    classes: tuple[int, ...] = ()
    min_area: int = 1
    detected_fraction: float = 0.5
    missed_fraction: float = 0.1

    def count_true_positives(self, prediction: np.ndarray) -> list[int]:
        """Count each object's pixels that `prediction` assigns to its class."""
        flattened = prediction.ravel()
        return [int(np.count_nonzero(flattened[member.pixels] == member.class_index)) for member in self.members]

    def compute_detection_flags(self, prediction: np.ndarray) -> list[bool]:
        """Return for each object whether at least `detected_fraction` of its pixels are true positives."""
        return [
            count >= compute_min_pixel_count(self.detected_fraction, len(member.pixels))
            for member, count in zip(self.members, self.count_true_positives(prediction), strict=True)
        ]

    def compute_miss_flags(self, true_positives: Sequence[int]) -> list[bool]:
        """Return for each object whether less than `missed_fraction` of its pixels are true positives."""
        return [
            count < compute_min_pixel_count(self.missed_fraction, len(member.pixels))
            for member, count in zip(self.members, true_positives, strict=True)
        ]


def compute_min_pixel_count(fraction: float, area: int) -> int:
    """Round `fraction` of `area` up exactly: 0.07 of 100 is 7, where floating point gives 8."""
    return math.ceil(Fraction(str(fraction)) * area)


def find_objects(
    ground_truth: np.ndarray, instances: np.ndarray | None, class_index: int, min_area: int
) -> Iterator[AnnotatedObject]:
    """Yield a class's annotated instances, then its connected components that belong to no instance."""
    image_width = ground_truth.shape[1]
    class_mask = ground_truth == class_index
    if instances is not None:
        pixels = np.flatnonzero(class_mask & (instances > 0))
        instance_ids = instances.ravel()[pixels]
        for instance_id in np.unique(instance_ids):
            if len(instance_pixels := pixels[instance_ids == instance_id]) >= min_area:
                box = _compute_box(instance_pixels, image_width)
                yield AnnotatedObject(class_index, instance_pixels, box, int(instance_id))
        class_mask &= instances == 0
    for (top, left, height, width), component in _find_components(class_mask, min_area):
        rows, columns = np.nonzero(component)
        yield AnnotatedObject(class_index, (rows + top) * image_width + columns + left, (top, left, height, width))


def count_false_positives(
    prediction: np.ndarray, clean_prediction: np.ndarray, ground_truth: np.ndarray, class_index: int, min_area: int
) -> int:
    """Count the components predicted as a class that overlap it in neither `ground_truth` nor `clean_prediction`."""
    _, component_ids = cv2.connectedComponents((prediction == class_index).view(np.uint8), connectivity=8)
    component_ids = component_ids.ravel()
    is_expected = ((ground_truth == class_index) | (clean_prediction == class_index)).ravel()
    is_annotated = ground_truth.ravel() >= 0
    # Counting runs of equal pixels is several times faster than counting pixels.
    is_start = np.ones(len(component_ids), bool)
    is_start[1:] = component_ids[1:] != component_ids[:-1]
    for values in (is_expected, is_annotated):
        is_start[1:] |= values[1:] != values[:-1]
    starts = np.flatnonzero(is_start)
    run_lengths = np.diff(starts, append=len(component_ids))
    annotated_areas = np.bincount(component_ids[starts], run_lengths * is_annotated[starts])
    is_false_positive = (np.bincount(component_ids[starts], is_expected[starts]) == 0) & (annotated_areas >= min_area)
    return int(np.count_nonzero(is_false_positive[1:]))  # component 0 is the background


def _find_components(mask: np.ndarray, min_area: int) -> Iterator[tuple[Box, np.ndarray]]:
    """Yield the box of each 8-connected component of at least `min_area` pixels, and its mask within that box."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    if width * height < min_area:
        return
    cropped = mask[top : top + height, left : left + width].view(np.uint8)
    _, component_ids, statistics, _ = cv2.connectedComponentsWithStats(cropped, connectivity=8)
    for component_id in 1 + np.flatnonzero(statistics[1:, cv2.CC_STAT_AREA] >= min_area):
        x, y, box_width, box_height, _ = statistics[component_id].tolist()
        component = component_ids[y : y + box_height, x : x + box_width] == component_id
        yield (top + y, left + x, box_height, box_width), component


def _compute_box(pixels: np.ndarray, image_width: int) -> Box:
    rows, columns = np.divmod(pixels, image_width)
    return int(rows.min()), int(columns.min()), int(np.ptp(rows)) + 1, int(np.ptp(columns)) + 1
