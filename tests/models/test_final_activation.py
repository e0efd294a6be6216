"""A saturated final activation must not hide the logits from white-box attacks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from segguard.config.model import ModelSettings
from segguard.models.inference.fast_path import FastPath, InferenceMode
from segguard.models.loading import load_model
from segguard.models.spec import ModelSpec

IMAGE = torch.randint(0, 256, (12, 16, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
INPUTS = IMAGE.permute(2, 0, 1)[None] / 255


class SaturatedNetwork(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, images):
        return self.head(2000 * (images - 0.5))


def load_network(source, class_count, **settings):
    settings = ModelSettings(classes=list("abc"[:class_count]), mean=0, std=1, **settings)
    return load_model(source, ModelSpec("network", settings))


def compute_margins_and_gradient(model):
    images = IMAGE[None].float().requires_grad_()
    logits = FastPath(model, InferenceMode("fp32"), IMAGE).compute_logits(images)
    margins = logits - logits[:, :1]
    return margins, torch.autograd.grad(margins.square().sum(), images)


def assert_same_logits(model, reference):
    torch.testing.assert_close(*map(compute_margins_and_gradient, (model, reference)), rtol=1e-3, atol=1e-2)


def upsample(scores):
    return F.interpolate(scores, scale_factor=2, mode="bilinear")


@pytest.mark.parametrize("outputs", [None, "probabilities"])
@pytest.mark.parametrize(
    ("head", "reference_head"),
    [
        (nn.Softmax(1), nn.Identity()),
        (torch.sigmoid_, nn.Identity()),
        (lambda z: (z.tanh() + 1) / 2, lambda z: 2 * z),
        (lambda z: z.log_softmax(1).exp(), nn.Identity()),
        (lambda z: z.permute(0, 2, 3, 1).softmax(-1).contiguous(), nn.Identity()),
        (lambda z: {"aux": z, "out": upsample(z.softmax(1))}, upsample),
        (lambda z: (z.softmax(1) + z.flip(3).softmax(1).flip(3)) / 2, nn.Identity()),
    ],
)
def test_multiclass_activation_yields_its_input(head, reference_head, outputs):
    model = load_network(SaturatedNetwork(head), 3, outputs=outputs)
    assert_same_logits(model, load_network(SaturatedNetwork(reference_head), 3))


@pytest.mark.parametrize(
    ("head", "reference_head", "outputs"),
    [
        (lambda z: z[:, 0].sigmoid(), lambda z: z[:, :1], "probabilities"),
        (lambda z: z[:, :2].softmax(1)[:, 1:], lambda z: z[:, 1:2] - z[:, :1], "probabilities"),
        (lambda z: torch.cat([1 - (p := z[:, :1].sigmoid()), p], 1), lambda z: 2 * z[:, :1], None),
        (lambda z: z[:, :1].tanh(), lambda z: 2 * z[:, :1], "logits"),
    ],
)
def test_binary_activation_yields_log_odds(head, reference_head, outputs):
    model = load_network(SaturatedNetwork(head), 2, outputs=outputs)
    assert_same_logits(model, load_network(SaturatedNetwork(reference_head), 2))


def test_exported_activation_yields_its_input():
    torch.export.save(torch.export.export(SaturatedNetwork(lambda z: upsample(z.softmax(1))), (INPUTS,)), "m.pt2")
    assert_same_logits(load_network("m.pt2", 3), load_network(SaturatedNetwork(upsample), 3))


def test_prediction_uses_the_saturated_output():
    network = SaturatedNetwork(torch.sigmoid)
    expected = network(INPUTS)[0].argmax(0)
    assert not torch.equal(expected, INPUTS[0].argmax(0))  # ties between saturated channels
    assert torch.equal(load_network(network, 3).predict(IMAGE), expected)


@pytest.mark.parametrize(
    "head", [lambda z: z * z.sigmoid(), lambda z: z.tanh().mul_(torch.tensor([[[1]], [[2]], [[3]]]))]
)
def test_inner_activation_is_unchanged(head):
    network = SaturatedNetwork(head)
    scores = load_network(network, 3).network(INPUTS.clone().requires_grad_())
    assert torch.equal(scores, network(INPUTS))
