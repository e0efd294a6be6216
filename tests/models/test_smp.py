"""A segmentation-models-pytorch directory, compared with that library's own loader."""

import json
import sys
from pathlib import Path

import cv2
import pytest
import torch

from segguard import InputError
from tests.support.networks import IMAGE, SETTINGS, assert_labels, load_with_settings, normalize_image

NORMALIZE = {"__class_fullname__": "Normalize", "mean": SETTINGS["mean"], "std": [0.25] * 3, "max_pixel_value": 255.0}
RESIZE = {"__class_fullname__": "Resize", "height": 64, "width": 128, "interpolation": cv2.INTER_LINEAR}


@pytest.fixture
def reference_network():
    smp = pytest.importorskip("segmentation_models_pytorch")
    torch.manual_seed(0)
    network = smp.Unet("resnet18", encoder_depth=2, encoder_weights=None, decoder_channels=(8, 8), classes=3)
    network.save_pretrained("model")
    reference = smp.from_pretrained("model").eval()
    update_config(encoder_weights="imagenet")  # loading must not download them
    return reference


def update_config(**changes):
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_preprocessing(*steps):
    Path("model/albumentations_config_eval.json").write_text(json.dumps({"transform": {"transforms": steps}}))


def test_directory_matches_library(reference_network):
    expected = reference_network(normalize_image())[0].argmax(0)
    assert len(expected.unique()) > 1
    assert (load_with_settings("model").predict(torch.from_numpy(IMAGE)) != expected).sum() <= 2  # rounding
    with pytest.raises(InputError, match="never guesses"):
        load_with_settings("model", {"classes": SETTINGS["classes"]})


def test_saved_preprocessing_is_applied_or_rejected(reference_network):
    write_preprocessing(RESIZE, NORMALIZE)
    scores = reference_network(normalize_image(cv2.resize(IMAGE, (128, 64))))
    assert_labels("model", scores, {"classes": SETTINGS["classes"]})
    write_preprocessing({"__class_fullname__": "LongestMaxSize", "max_size": 128}, NORMALIZE)
    with pytest.raises(InputError, match=r"LongestMaxSize.*model\.size"):
        load_with_settings("model")
    assert_labels("model", scores, size=[64, 128])


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"classes": 5}, "wrong shape: segmentation_head"), ({"_model_class": "create_model"}, "has no model")],
)
def test_mismatched_config_is_rejected(reference_network, changes, message):
    update_config(**changes)
    with pytest.raises(InputError, match=message):
        load_with_settings("model")


def test_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "segmentation_models_pytorch", None)
    Path("model").mkdir()
    Path("model/config.json").write_text('{"_model_class": "Unet"}')
    with pytest.raises(InputError, match="segmentation-models-pytorch"):
        load_with_settings("model")
