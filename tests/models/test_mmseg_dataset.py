"""An mmseg config's data settings, compared with mmseg's own data set."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from segguard import InputError
from segguard.config.data import DataSettings
from segguard.models.formats.mmseg.registry import import_mmseg
from segguard.models.loading import open_model_dataset
from tests.support.networks import load_with_settings

pytestmark = pytest.mark.filterwarnings("ignore")
MASK = np.arange(8, dtype=np.uint8).repeat(8).reshape(8, 8)
IMAGE = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
SUBSET = ["tree", "wall", "sky"]  # of ADE20K


def create_config(loader=None, evaluator=None, **section):
    for directory, pixels in (("images", IMAGE), ("labels", MASK)):
        Path(directory).mkdir(exist_ok=True)
        cv2.imwrite(f"{directory}/a.png", pixels)
    dataset = {
        "type": "BaseSegDataset",
        "data_root": str(Path.cwd()),
        "img_suffix": ".png",
        "data_prefix": {"img_path": "images", "seg_map_path": "labels"},
        "metainfo": {"classes": list("abcdefgh")},
        "pipeline": [{"type": "LoadImageFromFile", **(loader or {})}, {"type": "LoadAnnotations"}],
    }
    return {
        "test_dataloader": {"dataset": dataset | section},
        "test_evaluator": {"type": "IoUMetric", **(evaluator or {})},
    }


def read_sample(config, **settings):
    classes = tuple(config["test_dataloader"]["dataset"]["metainfo"]["classes"])
    model = load_with_settings(np.zeros_like, {"classes": classes})
    dataset = open_model_dataset(replace(model, config=config), DataSettings(format="mmseg", **settings), 0)
    return dataset.load_sample(dataset.samples[0])


@pytest.mark.parametrize("evaluator", [{}, {"ignore_index": 0}, {"ignore_index": 2}], ids=str)
@pytest.mark.parametrize(
    "section",
    [
        {},
        {"ignore_index": 1},
        {"reduce_zero_label": True},
        {"type": "ADE20KDataset", "metainfo": {"classes": SUBSET}},
        {"type": "ADE20KDataset", "metainfo": {"classes": SUBSET}, "reduce_zero_label": False},
    ],
    ids=str,
)
def test_scored_labels_match_mmseg(section, evaluator):
    import_mmseg()
    from mmengine import DefaultScope
    from mmseg.registry import DATASETS

    dataset_config = create_config(evaluator=evaluator, **section)
    with DefaultScope.overwrite_default_scope("mmseg"):
        expected = DATASETS.build(dataset_config["test_dataloader"]["dataset"])[0]["gt_seg_map"].astype(int)
    expected[np.isin(expected, [255, evaluator.get("ignore_index", 255)])] = -1
    assert np.array_equal(read_sample(dataset_config)[1], expected)


def test_loader_arguments_are_rejected_only_if_they_change_pixels():
    for loader in ({"color_type": "unchanged"}, {"imdecode_backend": "pillow"}):
        assert np.array_equal(read_sample(create_config(loader))[0], IMAGE[..., ::-1])
    with pytest.raises(InputError, match=r"color_type='grayscale'.*other values"):
        read_sample(create_config({"color_type": "grayscale"}))
    config_16_bit = create_config({"color_type": "unchanged"})
    cv2.imwrite("images/a.png", IMAGE.astype(np.uint16) * 256)
    assert np.array_equal(read_sample(config_16_bit)[0], IMAGE[..., ::-1].astype(np.uint16) * 256)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"type": "OwnDataset"}, "OwnDataset.*--import"),
        ({"indices": 1}, "indices"),
        ({"pipeline": [{"type": "RemapLabels"}]}, "RemapLabels"),
        ({"ignore_index": 11}, "evaluator ignores 255"),
    ],
)
def test_unsupported_feature_is_rejected_by_name(section, message):
    with pytest.raises(InputError, match=message):
        read_sample(create_config(**section))
