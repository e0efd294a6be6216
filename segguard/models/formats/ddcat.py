"""The adversarially trained PSPNet and DeepLabV3 (DDCAT and SAT), from their published checkpoint layout."""

import math
from collections import OrderedDict
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segguard.data.layouts import CITYSCAPES_CLASSES, VOC_CLASSES
from segguard.models.base import NetworkModel
from segguard.models.checkpoint import load_weights
from segguard.models.inference.pipeline import Pipeline, Size
from segguard.models.spec import ModelSpec
from segguard.utils.pixel_format import RGB8

_TRAINING_ONLY_MODULES = ("aux", "aux_cls1", "cls2", "mask1")
_EVALUATION_PROTOCOLS = {19: (CITYSCAPES_CLASSES, 1024, 449), 21: (VOC_CLASSES, 512, 473)}  # names, long side, crop


def is_ddcat_checkpoint(weights: dict[str, Tensor]) -> bool:
    return "layer0.6.weight" in weights and any(key.startswith(("ppm.", "aspp.")) for key in weights)


def load_ddcat_checkpoint(weights: dict[str, Tensor], sha256: str, spec: ModelSpec) -> NetworkModel:
    weights = {
        key.replace("cls1.", "cls."): value
        for key, value in weights.items()
        if key.split(".")[0] not in _TRAINING_ONLY_MODULES
    }
    num_classes = len(weights.get("cls.4.weight", ()))
    if num_classes not in _EVALUATION_PROTOCOLS:
        raise spec.create_error(f"a DDCAT or SAT model has 19 or 21 classes, not {num_classes}. Set model.factory.")
    classes, long_side, crop = _EVALUATION_PROTOCOLS[num_classes]
    stride = math.ceil(2 * crop / 3)
    pipeline = Pipeline(
        mean=(123.675, 116.28, 103.53),
        std=(58.395, 57.12, 57.375),
        channel_count=RGB8.channel_count,
        max_bit_depth=RGB8.bit_depth,
        resize=_LongSideResize(long_side),
        pad_to=(crop, crop),
        pad_centred=True,
        crop=(crop, crop),
        stride=(stride, stride),
        via_input=True,
        probabilities=True,
    )
    network = load_weights(DdcatNetwork(num_classes, "ppm.features.0.1.weight" in weights), weights, spec)
    return spec.create_network_model(network, sha256, pipeline, has_normalization=True, classes=classes)


@dataclass(frozen=True)
class _LongSideResize:
    length: int

    def __call__(self, size: Size) -> Size:
        return round(self.length / max(size) * size[0]), round(self.length / max(size) * size[1])


def _build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1, dilation: int = 1
) -> list[nn.Module]:
    padding = dilation * (kernel_size // 2)
    return [
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(),
    ]


class _Bottleneck(nn.Sequential):
    def __init__(self, in_channels: int, width: int, stride: int, dilation: int) -> None:
        layers = [
            *_build_conv_block(in_channels, width),
            *_build_conv_block(width, width, 3, stride, dilation),
            *_build_conv_block(width, 4 * width)[:2],
        ]
        names = [f"{kind}{index}" for index in "123" for kind in ("conv", "bn", "relu")]
        super().__init__(OrderedDict(zip(names, layers, strict=False)))
        self.downsample = nn.Sequential(
            *_build_conv_block(in_channels, 4 * width, 1, stride)[:2] if in_channels != 4 * width else []
        )

    def forward(self, inputs: Tensor) -> Tensor:
        *branch, shortcut = self
        features = inputs
        for layer in branch:
            features = layer(features)
        return F.relu(features + shortcut(inputs))


class DdcatNetwork(nn.Module):
    """A dilated ResNet-50 with a PSPNet or DeepLabV3 head. It returns the mean softmax over a horizontal flip."""

    def __init__(self, num_classes: int, is_pspnet: bool) -> None:
        super().__init__()
        self.layer0 = nn.Sequential(
            *_build_conv_block(3, 64, 3, 2),
            *_build_conv_block(64, 64, 3),
            *_build_conv_block(64, 128, 3),
            nn.MaxPool2d(3, 2, 1),
        )
        in_channels = 128
        for stage, (block_count, stride, dilation) in enumerate([(3, 1, 1), (4, 2, 1), (6, 1, 2), (3, 1, 4)]):
            width = 64 << stage
            other_blocks = (_Bottleneck(4 * width, width, 1, dilation) for _ in range(block_count - 1))
            self.add_module(
                f"layer{stage + 1}", nn.Sequential(_Bottleneck(in_channels, width, stride, dilation), *other_blocks)
            )
            in_channels = 4 * width
        self._is_pspnet = is_pspnet
        if is_pspnet:
            branches = [[nn.AdaptiveAvgPool2d(bins), *_build_conv_block(2048, 512)] for bins in (1, 2, 3, 6)]
            head, width = _build_conv_block(4096, 512, 3), 512
        else:
            dilated = (_build_conv_block(2048, 256, 3, dilation=rate) for rate in (6, 12, 18))
            branches = [
                _build_conv_block(2048, 256),
                *dilated,
                [nn.AdaptiveAvgPool2d(1), *_build_conv_block(2048, 256)],
            ]
            head, width = _build_conv_block(1280, 256), 256
        head_name, name = ("ppm", "features") if is_pspnet else ("aspp", "convs")
        self.add_module(head_name, nn.ModuleDict({name: nn.ModuleList(nn.Sequential(*layers) for layers in branches)}))
        self._branches_path = f"{head_name}.{name}"
        self.cls = nn.Sequential(*head, nn.Identity(), nn.Conv2d(width, num_classes, 1))

    def forward(self, inputs: Tensor) -> Tensor:
        features = torch.cat([inputs, inputs.flip(3)])
        for stage in range(5):
            features = self.get_submodule(f"layer{stage}")(features)
        context = [
            _resize_like(branch(features), features) for branch in self.get_submodule(self._branches_path).children()
        ]
        logits = self.cls(torch.cat([features, *context] if self._is_pspnet else context, dim=1))
        if logits.requires_grad:  # the logarithm of the same mean, which does not saturate
            unflipped, flipped = _resize_like(logits, inputs).log_softmax(1).chunk(2)
            return torch.logaddexp(unflipped, flipped.flip(3)) - math.log(2)
        unflipped, flipped = _resize_like(logits, inputs).softmax(1).chunk(2)
        return (unflipped + flipped.flip(3)) / 2


def _resize_like(features: Tensor, reference: Tensor) -> Tensor:
    return F.interpolate(features, reference.shape[2:], mode="bilinear", align_corners=True)
