"""Linking objects between consecutive frames, and the longest run along the links."""

import itertools
import random

import pytest

from segguard.metrics.tracks import Observation, find_longest_run, link_observations


def build_frames(*frames):
    """Each object is (left, instance id), or (left, instance id, width). Boxes are 10×10 by default."""

    def build_observation(image_index, object_index, left, instance_id, width=10):
        return Observation(image_index, object_index, (0, left, 10, width), instance_id)

    return [
        [build_observation(image_index, index, *entry) for index, entry in enumerate(frame)]
        for image_index, frame in enumerate(frames)
    ]


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        pytest.param([[(0, None)], [(9, None)], [(18, None)]], 3, id="any overlap"),
        pytest.param([[(0, None)], [(10, None)], [(20, None)]], 1, id="no overlap"),
        pytest.param([[(0, None)], [], [(0, None)]], 1, id="absent in one frame"),
        pytest.param([[(0, 7)], [(50, 7)], [(100, 7)]], 3, id="id without overlap"),
        pytest.param([[(0, 1)], [(0, 1)], [(0, 2)], [(0, 2)]], 2, id="another instance at the same position"),
        pytest.param([[(0, 1)], [(0, 2)], [(0, 3)]], 3, id="a new id in every frame"),
        pytest.param([[(0, 1), (50, 2)], [(0, 2), (50, 1)], [(0, 1), (50, 2)]], 3, id="renumbered ids"),
        pytest.param([[(0, 1)], [(0, 1)], [(0, None)], [(0, 1)]], 4, id="a frame without the id"),
        pytest.param([[(0, None), (12, None, 20)], [(0, None, 32)], [(0, None), (12, None, 20)]], 3, id="merge"),
    ],
)
def test_run_length_of_the_first_object_in_each_frame(frames, expected):
    frames = build_frames(*frames)
    assert len(find_longest_run(link_observations(frames), {frame[0] for frame in frames if frame})) == expected


def test_overlapping_neighbors_keep_separate_tracks():
    frames = build_frames(*[[(0, None), (5, None)]] * 4)
    alternating = {frame[index % 2] for index, frame in enumerate(frames)}
    assert len(find_longest_run(link_observations(frames), alternating)) == 1


@pytest.mark.parametrize("seed", range(10))
def test_longest_run_matches_a_scan_of_known_trajectories(seed):
    rng = random.Random(seed)
    frames = build_frames(*[[(40 * lane + 3 * time, None) for lane in range(3)] for time in range(20)])
    missed = {observation for frame in frames for observation in frame if rng.random() < 0.6}
    expected = max(
        len(list(group))
        for trajectory in zip(*frames, strict=True)
        for is_missed, group in itertools.groupby(trajectory, missed.__contains__)
        if is_missed
    )
    for frame in frames:
        rng.shuffle(frame)
    assert len(find_longest_run(link_observations(frames), missed)) == expected
