"""Tracking annotated objects through the consecutive frames of a video."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from segguard.metrics.objects import Box

MIN_BRANCH_IOU = 0.1  # of two boxes, for a region that splits from another or merges into it
MIN_CERTAIN_IOU = 0.3  # two boxes that match with this IoU are almost always one object
MAX_ID_CONFLICT_FRACTION = 1 / 3  # of such matches; with more, a clip's instance ids are not persistent


class Observation(NamedTuple):
    """One object in one frame."""

    image_index: int
    object_index: int  # among that image's objects
    box: Box
    instance_id: int | None = None


Link = tuple[Observation, Observation]  # in one frame and in the next
Predecessors = Mapping[Observation, Sequence[Observation]]  # the keys of a clip are in temporal order


def link_observations(frames: Sequence[Sequence[Observation]]) -> dict[Observation, list[Observation]]:
    """Map each observation of one class in consecutive `frames` to those of the same object in the previous frame."""
    match_frames = _match_by_id if _has_persistent_ids(frames) else _match_by_overlap
    predecessors: dict[Observation, list[Observation]] = {observation: [] for frame in frames for observation in frame}
    for previous_frame, frame in pairwise(frames):
        for previous, observation in match_frames(previous_frame, frame):
            predecessors[observation].append(previous)
    return predecessors


def find_longest_run(predecessors: Predecessors, members: Collection[Observation]) -> list[Observation]:
    """Return the longest chain of linked observations that are all in `members`, in temporal order."""
    lengths: dict[Observation, int] = {}
    for observation, previous in predecessors.items():
        if observation in members:
            lengths[observation] = 1 + max((lengths.get(entry, 0) for entry in previous), default=0)
    run, candidates = [], list(lengths)
    while candidates:
        run.append(max(candidates, key=lengths.__getitem__))
        candidates = [entry for entry in predecessors[run[-1]] if entry in lengths]
    return run[::-1]


def _has_persistent_ids(frames: Sequence[Sequence[Observation]]) -> bool:
    """Return False if the boxes show that each frame's instances were numbered independently."""
    match_count = conflict_count = recurring_count = replaced_count = 0
    for previous_frame, frame in pairwise(frames):
        recurring_ids = _collect_ids(previous_frame) & _collect_ids(frame)
        recurring_count += len(recurring_ids)
        for link in _match_by_overlap(previous_frame, frame, MIN_CERTAIN_IOU):
            ids = _collect_ids(link)
            match_count += bool(ids)
            conflict_count += len(ids) > 1 and not ids.isdisjoint(recurring_ids)
            replaced_count += len(ids) > 1 and ids.isdisjoint(recurring_ids)
    return recurring_count > replaced_count and conflict_count <= MAX_ID_CONFLICT_FRACTION * match_count


def _collect_ids(observations: Sequence[Observation]) -> set[int]:
    return {observation.instance_id for observation in observations if observation.instance_id}


def _match_by_id(previous_frame: Sequence[Observation], frame: Sequence[Observation]) -> list[Link]:
    """Link equal instance ids. An observation without an id is linked by overlap."""
    previous_by_id = {previous.instance_id: previous for previous in previous_frame if previous.instance_id}
    links = [(previous_by_id[entry.instance_id], entry) for entry in frame if entry.instance_id in previous_by_id]
    overlap_links = _match_by_overlap(previous_frame, frame)
    return links + [link for link in overlap_links if not all(entry.instance_id for entry in link)]


def _match_by_overlap(
    previous_frame: Sequence[Observation], frame: Sequence[Observation], min_iou: float = 0.0
) -> list[Link]:
    """Link each observation to its best match in the other frame, so that a track continues through a merge."""
    if not previous_frame or not frame:
        return []
    iou = _compute_box_iou(np.array([entry.box for entry in previous_frame]), np.array([entry.box for entry in frame]))
    is_best_successor = np.arange(len(frame)) == iou.argmax(axis=1)[:, None]
    is_best_predecessor = np.arange(len(previous_frame))[:, None] == iou.argmax(axis=0)
    is_branch = (is_best_successor | is_best_predecessor) & (iou >= MIN_BRANCH_IOU)
    is_linked = ((is_best_successor & is_best_predecessor) | is_branch) & (iou > min_iou)
    return [(previous_frame[row], frame[column]) for row, column in np.argwhere(is_linked).tolist()]


def _compute_box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the n×m IoU of n×4 and m×4 boxes."""
    first_start, first_size = first[:, None, :2], first[:, None, 2:]
    second_start, second_size = second[:, :2], second[:, 2:]
    overlap = np.minimum(first_start + first_size, second_start + second_size) - np.maximum(first_start, second_start)
    intersection = overlap.clip(min=0).prod(axis=-1)
    return intersection / (first_size.prod(axis=-1) + second_size.prod(axis=-1) - intersection)
