"""Optimized implementations give the same results as the reference ones."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from segguard.attacks.regions import argsort_by_group
from segguard.models.inference.gradients import substitute_backward
from segguard.models.inference.optimization import create_replacement_layer
from segguard.utils import limits
from tests.support import toys

LAYERS = {
    "prelu": lambda: nn.PReLU(5),
    "shared slope": nn.PReLU,
    "norm": lambda: nn.BatchNorm2d(5),
    "norm without weights": lambda: nn.BatchNorm2d(5, affine=False),
    "average": lambda: nn.AvgPool2d(3, 2, 1),
}


def compute_gradient(layer, values, output_gradient, smooth_relu):
    with substitute_backward(values, "exact", smooth_relu):
        outputs = layer(values)
    return torch.autograd.grad(outputs, values, output_gradient)


@pytest.mark.parametrize("smooth_relu", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_replacement_layer_has_same_outputs_and_gradients(name, smooth_relu):
    torch.manual_seed(0)
    layer = LAYERS[name]().requires_grad_(False).eval()
    for values in layer.state_dict().values():
        values.copy_(2 * torch.rand(values.shape) + 0.1)
    replacement = create_replacement_layer(layer)
    assert replacement is not layer
    for width in (11, 8):
        values = torch.randn(2, 5, 9, width).contiguous(memory_format=torch.channels_last)
        with torch.inference_mode():
            torch.testing.assert_close(replacement(values), layer(values))
        values.requires_grad_()
        arguments = values, torch.randn_like(layer(values)), smooth_relu
        torch.testing.assert_close(compute_gradient(replacement, *arguments), compute_gradient(layer, *arguments))


@pytest.mark.parametrize(
    "layer",
    [
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(15, 1, 7),
        nn.BatchNorm2d(5, track_running_stats=False).eval(),
        nn.BatchNorm2d(5).train(),
        type("Own", (nn.PReLU,), {})(),
    ],
)
def test_layer_without_equivalent_is_not_replaced(layer):
    assert create_replacement_layer(layer) is layer


def test_shared_prelu_accepts_different_channel_counts():
    layer = nn.PReLU().requires_grad_(False)
    replacement = create_replacement_layer(layer)
    for values in (torch.randn(1, 3, 4, 4), torch.randn(1, 5, 4, 4), torch.randn(2, 6)):
        torch.testing.assert_close(replacement(values), layer(values))


@given(
    st.lists(st.tuples(st.sampled_from([0, 1, limits.MAX_CLASSES]), st.floats(width=32, allow_nan=False)), min_size=1)
)
def test_argsort_by_group_matches_stable_sort(entries):
    groups, priority = (
        torch.tensor([group for group, _ in entries]),
        torch.tensor([value + 0.0 for _, value in entries]),
    )
    expected = sorted(range(len(entries)), key=lambda index: (entries[index][0], -entries[index][1]))
    assert argsort_by_group(groups, priority).tolist() == expected


@pytest.mark.parametrize("name", ["spgd", "pgd0"])
def test_reference_gradient_attacks_beat_noise_through_downsampling(name, tmp_path, check):
    root = toys.write_scenes(tmp_path / "large", [(160, 192)] * 2)
    policy = toys.make_policy(root, ["noise", name])
    policy["model"]["size"] = [40, 48]
    attacks = check(toys.VulnerableModel(), policy).scenarios["s"].attacks
    assert attacks[name].robust_miou < attacks["noise"].robust_miou - 0.03
