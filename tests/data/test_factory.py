"""`data.factory`: torch data sets and Lightning data modules."""

import gc
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, random_split

from segguard import InputError, replay
from segguard.config.data import DataSettings
from segguard.data import open_dataset
from tests.support import toys

SCENES = [toys.generate_scene(seed) for seed in range(3)]


def create_scenes():
    return SCENES


@pytest.fixture
def open_source(monkeypatch):
    def open_factory_dataset(source, **settings):
        monkeypatch.setitem(globals(), "create_scenes", lambda: source)
        return open_dataset(DataSettings(factory=f"{__name__}:create_scenes", **settings), tuple(toys.CLASSES), None, 0)

    return open_factory_dataset


def assert_scenes(dataset, scenes=SCENES):
    for index, (image, mask) in zip(range(len(dataset)), scenes, strict=True):
        assert np.array_equal(dataset[index][0], image) and np.array_equal(dataset[index][1], mask)


def convert_to_tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1)


SAMPLE_FORMATS = {
    "tensors": lambda image, mask: (convert_to_tensor(image), torch.from_numpy(mask).long()),
    "unit range": lambda image, mask: (convert_to_tensor(image) / 255, torch.from_numpy(mask).float()[None]),
    "channels-last tensor": lambda image, mask: (torch.from_numpy(image), mask[..., None]),
    "channels-first array": lambda image, mask: [image.transpose(2, 0, 1), mask, "metadata"],
    "pillow": lambda image, mask: (Image.fromarray(image), Image.fromarray(mask).convert("P")),
    "dict": lambda image, mask: {"image": image, "label": mask},
}


@pytest.mark.parametrize("convert_sample", SAMPLE_FORMATS.values(), ids=SAMPLE_FORMATS)
def test_sample_formats_give_equal_pixels(open_source, convert_sample):
    assert_scenes(open_source([convert_sample(*scene) for scene in SCENES]))


@pytest.mark.parametrize("channel_count", [1, 3, 4, 6])
def test_twelve_bit_bands_and_negative_ignore_index(open_source, channel_count):
    image = np.random.default_rng(0).integers(0, 4096, (40, 48, channel_count), np.uint16)
    mask = np.where(image[..., 0] < 99, -1, SCENES[0][1].astype(int))
    assert_scenes(open_source([(image, mask)], bit_depth=12, ignore_index=-1), [(image, mask)])


def test_iterable_dataset_is_read_once_and_deleted_with_the_dataset(open_source):
    class SceneStream(IterableDataset):
        def __iter__(self):
            return scene_iterator

    scene_iterator = iter(SCENES)
    dataset = open_source(SceneStream())
    assert_scenes(pickle.loads(pickle.dumps(dataset)))
    assert_scenes(dataset)
    image_path = dataset.samples[0].files.image
    del dataset
    gc.collect()
    assert not image_path.exists()


class SceneModule(LightningDataModule):
    def setup(self, stage):
        if stage == "fit":
            self.scenes = SCENES

    def val_dataloader(self):
        return DataLoader(self.scenes, batch_size=2, shuffle=True, drop_last=True)

    def test_dataloader(self):
        return DataLoader(SCENES, sampler=SubsetRandomSampler([2, 1]))


def test_datamodule_gives_the_samples_of_its_split(open_source):
    assert_scenes(open_source(SceneModule()))
    assert_scenes(open_source(SceneModule(), split="test"), SCENES[1:])
    assert_scenes(
        open_source(LightningDataModule.from_datasets(test_dataset=torch.utils.data.Subset(SCENES, [0]))), SCENES[:1]
    )


def test_random_split_is_repeatable_and_restores_the_generator(open_source):
    class RandomSplitModule(LightningDataModule):
        def val_dataloader(self):
            return DataLoader(random_split(SCENES * 3, [4, 5])[0])

    hashes = set()
    for seed in range(3):
        state = torch.manual_seed(seed).get_state()
        hashes.add(open_source(RandomSplitModule()).sha256)
        assert torch.equal(torch.get_rng_state(), state)
    assert len(hashes) == 1


def test_sample_names_select_slices(open_source):
    samples = [
        {"image": image, "mask": mask, "name": f"scan{index % 2}/{index}"} for index, (image, mask) in enumerate(SCENES)
    ]
    dataset = open_source(samples, slices={"first": "scan0"}, root=".")
    assert dataset.slices == {"first": [0, 1]} and "no parameter `root`" in dataset.warnings[0]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no samples"),
        (None, "TypeError"),
        ([SCENES[0][0]], "without a mask"),
        ([(SCENES[0][0] / 64 - 2, SCENES[0][1])], r"sample 0.*model\.mean"),
        ([(SCENES[0][0] / 300, SCENES[0][1])], "round the values"),
        ([(SCENES[0][0][None], SCENES[0][1])], r"shape \[1, 40, 48, 3\]"),
        ([(SCENES[0][0], np.zeros((3, 40, 48)))], "H×W class indices"),
        ([(SCENES[0][0], SCENES[0][1][1:])], "48×39"),
        ([(SCENES[0][0], SCENES[0][1] + 7)], "contains 7"),
        ([{"image": SCENES[0][0], "mask": SCENES[0][1], "name": "../a"}], "not a relative path"),
        ([{"image": SCENES[0][0], "mask": SCENES[0][1], "name": "a"}] * 2, "same name"),
    ],
)
def test_invalid_samples_are_rejected(open_source, source, message):
    with pytest.raises(InputError, match=message) as error_info:
        open_source(source)
    assert "data.factory" in str(error_info.value)


@pytest.mark.parametrize(
    ("path", "format_name"),
    [("images/a.nii.gz", "NIfTI"), ("imagesTr/a.nii", "NIfTI"), ("p/1/a.DCM", "DICOM"), ("val-0.tar", "WebDataset")],
)
def test_directory_of_another_format_names_the_factory(path, format_name):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).touch()
    with pytest.raises(InputError, match=rf"{format_name}.*data\.factory"):
        open_dataset(DataSettings(root="."), tuple(toys.CLASSES), None, 0)


def test_check_and_replay_read_the_factory(data, check):
    policy = toys.make_policy(data)
    expected = check(toys.VulnerableModel(), policy, output="expected")
    report = check(toys.VulnerableModel(), policy | {"data": {"factory": f"{__name__}:create_scenes"}})
    assert report.clean == expected.clean and len(report.images) == len(SCENES)
    assert replay("out", model=toys.VulnerableModel(), device="cpu") == 0
    Path("out/injected.py").touch()
    with pytest.raises(InputError, match="--trust-code"):
        replay("out", model=toys.VulnerableModel(), device="cpu")
