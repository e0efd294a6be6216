import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from segguard import InputError, RunError
from segguard.config.data import DataSettings
from segguard.data import open_dataset
from segguard.data.dataset import SampleFileReader
from segguard.data.layouts import CITYSCAPES_CLASSES, VOC_CLASSES
from tests.support import toys
from tests.support.sample_files import IMAGE, LABELS, save_image, write_sample

NAMES = ["0001TP_1", "0001TP_2", "7", "Seq05 [b]", "night/0001TP_3", "night/far/x_rain"]
IDS = np.resize(np.array([0, 1, 2, 300], np.uint16), LABELS.shape)


def open_test_dataset(classes=toys.CLASSES, seed=0, **settings):
    return open_dataset(DataSettings(root=str(Path.cwd()), **settings), tuple(classes), None, seed)


def get_slice_names(dataset, name):
    return [dataset.samples[index].name.removesuffix(".png") for index in dataset.slices[name]]


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ("0001TP*", [0, 1, 4]),
        ("**/0001TP_?.png", [0, 1, 4]),
        ("*_rain", [5]),
        ("night", [4, 5]),
        ("night/", [4, 5]),
        ("images/night/far/*", [5]),
        ("night\\far\\*", [5]),
        (["Seq05 [b].png", 7, "*_1"], [0, 2, 3]),
        ("lists/part.txt", [1, 4]),
        ({"list": "lists/part.txt"}, [1, 4]),
        (["lists/part.txt", "7"], [1, 2, 4]),
    ],
)
def test_slice_accepts_globs_names_and_list_files(entries, expected):
    for name in NAMES:
        write_sample(name)
    Path("lists").mkdir()
    Path("lists/part.txt").write_text("night/0001TP_3.png\n0001TP_2\n")
    assert open_test_dataset(slices={"part": entries}).slices == {"part": expected}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"slices": {"dusk": "c*"}}, r"slices.dusk: 'c\*' matches no image .* look like 'a.png'"),
        ({"slices": {"dusk": ["a", "dusk.txt"]}}, "'dusk.txt' matches no image and is not a list file"),
        ({"slices": {"dusk": "empty.txt"}}, "the list is empty"),
        ({"slices": {"dusk": "b"}, "list": "a.txt"}, "slices.dusk: the slice is empty"),
        ({"slices": {"day": "a", "dusk": "b"}, "sample": 1}, "no image for the slice"),
    ],
)
def test_empty_slice_is_rejected(settings, message):
    write_sample("a"), write_sample("b")
    Path("a.txt").write_text("a")
    Path("empty.txt").touch()
    with pytest.raises(InputError, match=message):
        open_test_dataset(**settings)


@pytest.mark.parametrize("seed", range(3))
def test_subset_covers_each_slice_and_its_classes(seed):
    for index in range(12):
        write_sample(f"day{index}", mask=LABELS if index == 7 else LABELS % 2)
    write_sample("dusk0", mask=LABELS % 2), write_sample("dusk1"), write_sample("fog", mask=LABELS % 2)
    dataset = open_test_dataset(seed=seed, sample=3, slices={"day": "day*", "dusk": "dusk*", "fog": "fog"})
    assert (
        get_slice_names(dataset, "fog"),
        len(get_slice_names(dataset, "day")),
        len(get_slice_names(dataset, "dusk")),
    ) == (["fog"], 1, 1)
    dataset = open_test_dataset(seed=seed, sample=4, slices={"day": "day*", "dusk": "dusk*"})
    assert "day7" in get_slice_names(dataset, "day") and "dusk1" in get_slice_names(dataset, "dusk")


@pytest.mark.parametrize(
    ("path", "settings"),
    [("objects/a.png", {"instances": "objects"}), ("labels/a_ids.png", {"instance_suffix": "_ids"})],
)
def test_instance_masks_have_a_separate_hash(path, settings):
    write_sample()
    without_instances = open_test_dataset()
    assert (
        without_instances.load_instances(without_instances.samples[0]) is None
        and without_instances.samples[0].instances_key is None
    )
    save_image(path, IDS)
    dataset = pickle.loads(pickle.dumps(open_test_dataset(**settings)))
    assert (
        np.array_equal(dataset.load_instances(dataset.samples[0]), IDS) and dataset.sha256 == without_instances.sha256
    )
    save_image(path, IDS // 2)
    assert open_test_dataset(**settings).samples[0].instances_key != dataset.samples[0].instances_key
    with pytest.raises(RunError, match="changed during the run"):
        dataset.load_instances(dataset.samples[0])
    save_image(path, IDS[1:])
    with pytest.raises(InputError, match="one size"):
        open_test_dataset(**settings)


def test_cityscapes_crowds_are_not_instances():
    for name in ("ulm/a", "ulm/b"):
        save_image(f"leftImg8bit/val/{name}_leftImg8bit.png", IMAGE)
        save_image(f"gtFine/val/{name}_gtFine_labelIds.png", LABELS + 24)
    assert open_test_dataset(CITYSCAPES_CLASSES, format="cityscapes").samples[0].instances_key is None
    ids = np.array([24, 25000, 26001], np.uint16)[LABELS]
    save_image("gtFine/val/ulm/a_gtFine_instanceIds.png", ids)
    with pytest.raises(InputError, match=r"no instance mask at .*b_gtFine_instanceIds\.png"):
        open_test_dataset(CITYSCAPES_CLASSES, format="cityscapes")
    save_image("gtFine/val/ulm/b_gtFine_instanceIds.png", ids)
    dataset = open_test_dataset(CITYSCAPES_CLASSES, format="cityscapes")
    assert np.array_equal(dataset.load_instances(dataset.samples[0]), np.array([0, 25000, 26001])[LABELS])


def test_voc_borders_are_not_instances():
    save_image("JPEGImages/a.jpg", IMAGE)
    save_image("SegmentationClass/a.png", LABELS)
    save_image("SegmentationObject/a.png", np.array([0, 255, 2], np.uint8)[LABELS])
    Path("val.txt").write_text("a")
    dataset = open_test_dataset(VOC_CLASSES, format="voc", list="val.txt")
    assert np.array_equal(dataset.load_instances(dataset.samples[0]), np.array([0, 0, 2])[LABELS])


def test_sample_is_rehashed_only_if_its_file_signature_changed(monkeypatch):
    write_sample()
    dataset, inspect_sample, calls = open_test_dataset(), SampleFileReader.inspect_sample, []
    monkeypatch.setattr(
        SampleFileReader, "inspect_sample", lambda *arguments: calls.append(1) or inspect_sample(*arguments)
    )
    dataset.load_sample(dataset.samples[0])
    assert not calls
    os.utime("images/a.png", (0, 0))
    assert np.array_equal(dataset.load_sample(dataset.samples[0])[0], IMAGE) and calls
