"""Video sequences, and the selection of a subset of the samples that covers slices, classes and sequences."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from statistics import median_low

import numpy as np

from segguard.config import cityscapes
from segguard.config.data import NO_SEQUENCES, DataSettings
from segguard.data.discovery import SampleFiles
from segguard.errors import InputError
from segguard.metrics.confidence import index_clusters
from segguard.utils.files import hash_values

MAX_STEP_RATIO = 1.5  # a frame number that rises by more than this multiple of the usual step follows a gap
MIN_TRAIN_IMAGES = 2  # a pattern that is fitted on one image is not universal
TARGET_TRAIN_IMAGES = 64  # or half of the images, if that is fewer
_DIGITS = re.compile(r"(\d+)")


def find_sequence(image_name: str, pattern: str | None) -> str | None:
    """Return the video sequence that `pattern` finds in the image's relative path, or else in its file name.

    Without a pattern, only images with Cityscapes' names have a sequence.
    """
    if pattern == NO_SEQUENCES:
        return None
    for text in (image_name, image_name.rpartition("/")[2]):
        if (match := re.search(pattern or cityscapes.SEQUENCE_PATTERN, text)) and match[1]:
            return match[1]
    if pattern:
        raise InputError(
            f"{image_name}: data.sequence_pattern '{pattern}' finds no sequence in this name. Its first group must "
            "match part of every image's name."
        )
    return None


def find_previous_frames(image_names: Iterable[str], pattern: str | None) -> dict[str, str]:
    """Map each image's name to that of the frame directly before it. Only a declared `pattern` identifies video."""
    names_by_sequence = defaultdict(list)
    for name in image_names:
        if pattern and (sequence := find_sequence(name, pattern)):
            names_by_sequence[sequence].append(name)
    return {name: previous for names in names_by_sequence.values() for previous, name in _list_consecutive_pairs(names)}


def _list_consecutive_pairs(names: Iterable[str]) -> list[tuple[str, str]]:
    """Pair the neighbors in natural order, except across a gap. Gaps are known if the names differ in one number."""
    ordered = sorted(names, key=_split_numbers)
    pairs = list(pairwise(ordered))
    columns = zip(*(map(int, _DIGITS.findall(name)) for name in ordered), strict=False)
    varying_columns = [numbers for numbers in columns if len(set(numbers)) > 1]
    if len(varying_columns) != 1:
        return pairs
    steps = [abs(number - previous) for previous, number in pairwise(varying_columns[0])]
    max_step = MAX_STEP_RATIO * median_low(filter(None, steps))
    return [pair for pair, step in zip(pairs, steps, strict=True) if step <= max_step]


def _split_numbers(name: str) -> list[str | int]:
    """Return the key of the natural order, in which frame_9 precedes frame_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(_DIGITS.split(name))]


def select_train_indices(groups: Sequence[str]) -> list[int]:
    """Return the images on which a universal perturbation is fitted, given each one's sequence or else its name.

    A group is never divided, and one always remains for scoring. The result depends on no seed, so that all runs on
    the same images can share their perturbations.
    """
    sizes, target_count = Counter(groups), min(len(groups) / 2, TARGET_TRAIN_IMAGES)
    train_groups: set[str] = set()
    train_count = 0
    for group in sorted(sizes, key=hash_values):
        is_nearer = train_count + sizes[group] / 2 < target_count
        if (is_nearer or train_count < MIN_TRAIN_IMAGES) and len(train_groups) + 1 < len(sizes):
            train_groups.add(group)
            train_count += sizes[group]
    return [index for index, group in enumerate(groups) if group in train_groups]


def select_subset(shuffled: Sequence[SampleFiles], has_class: np.ndarray, settings: DataSettings) -> list[SampleFiles]:
    """Return `settings.sample` samples, in name order. `has_class` is a boolean array of sample × class."""
    size, slice_names = settings.sample or len(shuffled), list(settings.slices)
    clusters = index_clusters([find_sequence(files.name, settings.sequence_pattern) for files in shuffled])
    is_in_slice = np.array([[name in files.slices for name in slice_names] for files in shuffled], bool)
    has_class_in_slice = (is_in_slice[:, :, None] & has_class[:, None, :]).reshape(len(shuffled), -1)
    rows = _select_covering_rows([is_in_slice, has_class, has_class_in_slice], clusters, size)
    for column, name in enumerate(slice_names):
        if not is_in_slice[rows, column].any():
            raise InputError(
                f"data.sample is {size}, which leaves no image for the slice '{name}'. Raise it to at least "
                f"{len(slice_names)}, the number of slices."
            )
    return sorted((shuffled[row] for row in rows), key=lambda files: files.name)


def _select_covering_rows(tables: Sequence[np.ndarray], clusters: np.ndarray, row_count: int) -> list[int]:
    """Greedily select the rows that cover the most uncovered columns, then fill up from each cluster in turn.

    Each of `tables` only breaks the ties of those before it. Remaining ties go to the cluster with the fewest
    selected rows, and then to the earliest row.
    """
    selected: list[int] = []
    cluster_counts = np.zeros(clusters.max() + 1, int)
    while len(selected) < row_count:
        gains = [table[:, ~table[selected].any(axis=0)].sum(axis=1) for table in tables]
        if not np.any(gains):
            break
        row_gains = list(zip(*gains, -cluster_counts[clusters], strict=True))
        selected.append(row_gains.index(max(row_gains)))
        cluster_counts[clusters[selected[-1]]] += 1
    ranks_in_cluster = {}
    for row in sorted(set(range(len(clusters))) - set(selected)):
        ranks_in_cluster[row] = cluster_counts[clusters[row]]
        cluster_counts[clusters[row]] += 1
    return [*selected, *sorted(ranks_in_cluster, key=ranks_in_cluster.__getitem__)][:row_count]
