"""Feature distillation: which layers it reads, and its loss."""

import copy

import pytest
import torch
from torch import nn

from segguard.training.features import compute_feature_loss, record_features, select_distilled_layers


def create_network(convolution_count):
    torch.manual_seed(0)
    pairs = ((nn.Conv2d(3, 3, 3, padding=1), nn.ReLU(inplace=True)) for _ in range(convolution_count))
    return nn.Sequential(*(layer for pair in pairs for layer in pair))


def compute_features(network, images):
    with record_features(network, select_distilled_layers(network, list(network))) as features:
        network(images)
    return features


@pytest.mark.parametrize(("convolution_count", "expected"), [(1, set()), (2, {"2"}), (10, {"12", "16", "18"})])
def test_only_late_layers_are_distilled(convolution_count, expected):
    network = create_network(convolution_count)
    assert set(select_distilled_layers(network, list(network))) == expected


@pytest.mark.parametrize("max_value_count", [100, 10**6])
def test_loss_is_the_relative_error_and_reaches_the_first_layer(max_value_count, monkeypatch):
    monkeypatch.setattr("segguard.training.features.MAX_VALUE_COUNT", max_value_count)
    teacher, images = create_network(2), torch.rand(2, 3, 16, 16)
    student = copy.deepcopy(teacher)
    with torch.no_grad():
        expected = compute_features(teacher, images)
        assert compute_feature_loss(compute_features(student, images), expected) == 0
        for parameter in student[0].parameters():
            parameter.mul_(1.5)
    loss = compute_feature_loss(compute_features(student, images), expected)
    loss.backward()
    assert loss.item() == pytest.approx(0.5**2)
    assert student[0].weight.grad.any()
    assert len(expected[0]) <= 2 * max_value_count
