"""`data.sequence_pattern`, and how `data.sample` is spread over the sequences."""

from collections import Counter

import pytest
from pydantic import ValidationError

from segguard import InputError
from segguard.config.data import DataSettings
from segguard.data.sampling import find_sequence
from tests.support.sample_files import load_samples, write_sample


@pytest.mark.parametrize(
    ("name", "pattern", "expected"),
    [
        ("0001TP_008550.png", r"^(\w+?)_\d+", "0001TP"),
        ("dusk/0001TP_008550.png", r"^(\w+?)_\d+", "0001TP"),
        ("drive 7/000001.png", r"^([^/]+)", "drive 7"),
        ("ulm/ulm_000012_000019_leftImg8bit.png", None, "ulm_000012"),
        ("ulm/ulm_000012_000019_leftImg8bit.png", "none", None),
        ("0001TP_008550.png", None, None),
    ],
)
def test_sequence_is_the_first_group_of_the_pattern(name, pattern, expected):
    assert find_sequence(name, pattern) == expected


@pytest.mark.parametrize(("pattern", "message"), [("(a", "not a valid regular expression"), (r"^\w+", "has no group")])
def test_invalid_pattern_is_rejected(pattern, message):
    with pytest.raises(ValidationError, match=message):
        DataSettings(sequence_pattern=pattern)


def test_image_outside_every_sequence_is_rejected():
    write_sample("a_1")
    write_sample("extra")
    with pytest.raises(InputError, match=r"extra\.png: data\.sequence_pattern"):
        load_samples(sequence_pattern=r"^(\w+?)_\d+")


def test_sample_takes_from_each_sequence_in_turn():
    for sequence, length in {"a": 20, "b": 3, "c": 3, "d": 1}.items():
        for index in range(length):
            write_sample(f"{sequence}_{index}")
    for seed in range(3):
        names = load_samples(seed=seed, sample=7, sequence_pattern=r"^(\w)_")
        assert Counter(name[0] for name in names) == {"a": 2, "b": 2, "c": 2, "d": 1}
    samples = [
        list(load_samples(seed=seed, sample=7, sample_seed=fixed)) for seed, fixed in ((1, None), (2, 1), (2, None))
    ]
    assert samples[0] == samples[1] != samples[2]
