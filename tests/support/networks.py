"""A small random network, and helpers that load it and compare its predictions."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from segguard.commands.inputs import open_model
from segguard.config.model import ModelSettings
from segguard.config.options import Options
from segguard.demo.scenes import generate_street_scene
from segguard.models.inference.fast_path import FastPath, InferenceMode

IMAGE = np.ascontiguousarray(generate_street_scene(1)[0][:96, :160])
SETTINGS = {"classes": ["a", "b", "c"], "mean": [0.4, 0.5, 0.6], "std": 0.25}


def build_network():
    torch.manual_seed(3)
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 3, 1, bias=False))


def normalize_image(image=IMAGE):
    return ((torch.from_numpy(image) / 255 - torch.tensor(SETTINGS["mean"])) / 0.25).permute(2, 0, 1)[None].contiguous()


def load_with_settings(source, settings=SETTINGS, **options):
    return open_model(source, ModelSettings(**settings), "folder", Options(**options))[0]


def assert_labels(model, scores, settings=SETTINGS, **extra_settings):
    expected = F.interpolate(scores.detach(), IMAGE.shape[:2], mode="bilinear")[0].argmax(0)
    loaded = load_with_settings(model, settings | extra_settings)
    image = torch.from_numpy(IMAGE)
    assert len(expected.unique()) > 1
    assert torch.equal(loaded.predict(image), expected)
    batched = FastPath(loaded, InferenceMode("fp32"), image).predict_labels(torch.stack([image] * 3))
    assert (batched == expected).float().mean() > 0.97


class WrappedNetwork(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.net, self.wrap = build_network().eval(), wrap

    def forward(self, images):
        return self.wrap(self.net(images))
