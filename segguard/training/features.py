"""Feature distillation (Romero et al., 2015, arXiv 1412.6550): a loss on the inputs of a network's late layers.

They carry far more of what the teacher has learned than its logits do. Early layers are left free, since they must
change in order to remove a perturbation.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

DEPTHS = 0.6, 0.8, 0.9  # of the distilled layers, as fractions of the convolutions and linear layers
MAX_VALUE_COUNT = 1 << 20  # a larger input is subsampled, since the teacher's are stored for every pending batch
MIN_MEAN_SQUARE = 1e-12


def select_distilled_layers(network: nn.Module, layers: Sequence[nn.Module]) -> list[str]:
    """Return the names of those at DEPTHS among `layers`, which are in execution order."""
    names = {layer: name for name, layer in network.named_modules()}
    candidates = [names[layer] for layer in dict.fromkeys(layers) if isinstance(layer, nn.Conv2d | nn.Linear)]
    indices = {int(depth * len(candidates)) for depth in DEPTHS} - {0}  # the first one's input is the image
    return [candidates[index] for index in indices]


@contextmanager
def record_features(network: nn.Module, layer_names: Sequence[str]) -> Iterator[list[Tensor]]:
    """Yield a list that receives a flat fp32 copy of each input of these layers."""
    features: list[Tensor] = []

    def record_input(_layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        for values in inputs[:1]:
            stride = values.numel() // MAX_VALUE_COUNT | 1  # odd, so that it seldom divides a side
            features.append(values.flatten()[::stride].to(torch.float32, copy=True))

    with ExitStack() as hooks:
        for name in layer_names:
            hooks.enter_context(network.get_submodule(name).register_forward_pre_hook(record_input))
        yield features


def compute_feature_loss(features: Sequence[Tensor], teacher_features: Sequence[Tensor]) -> Tensor | float:
    """Return the mean squared error, relative to the teacher's mean square in each layer."""
    errors = [
        (values - expected).square().mean() / expected.square().mean().clamp_min(MIN_MEAN_SQUARE)
        for values, expected in zip(features, teacher_features, strict=True)
    ]
    return sum(errors) / max(len(errors), 1)
