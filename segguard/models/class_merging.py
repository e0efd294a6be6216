"""Changing a model's classes: merging them for `model.merge`, and giving a baseline those of the checked model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn

from segguard.config.base import find_class_index
from segguard.errors import InputError
from segguard.models.base import Model, NetworkModel
from segguard.models.inference.pipeline import Size
from segguard.models.inference.view import View
from segguard.utils.files import hash_values
from segguard.utils.pixel_format import PixelFormat


@dataclass(kw_only=True)
class MergedModel(Model):
    """Merges classes in the predictions of `unmerged`."""

    unmerged: Model

    def to(self, device: torch.device) -> None:
        self.unmerged.to(device)

    def set_pixel_format(self, pixel_format: PixelFormat) -> None:
        super().set_pixel_format(pixel_format)
        self.unmerged.set_pixel_format(pixel_format)

    def set_input_filter(self, threshold: float | None) -> None:
        super().set_input_filter(threshold)
        self.unmerged.set_input_filter(threshold)

    def predict(self, image: Tensor) -> Tensor:
        return self._merge_labels(self.unmerged.predict(image))

    def predict_all(self, images: Sequence[Tensor]) -> list[Tensor]:
        return [self._merge_labels(labels) for labels in self.unmerged.predict_all(images)]

    def get_view(self, size: Size, device: torch.device) -> View:
        return self.unmerged.get_view(size, device)

    def _merge_labels(self, labels: Tensor) -> Tensor:
        for source, target in self.merged_into.items():
            labels = labels.masked_fill(labels == source, target)
        return labels


@dataclass(kw_only=True)
class MergedNetworkModel(MergedModel, NetworkModel):
    """`network` merges scores for the fast path only, since a maximum does not commute with the resize of scores."""


class _GroupMaximum(nn.Module):
    """Assigns each target class its group's maximum score, and each merged class the minimum over all classes."""

    def __init__(self, inner: nn.Module, merged_into: Mapping[int, int]) -> None:
        super().__init__()
        self.inner = inner
        self._merged_into = merged_into

    def forward(self, inputs: Tensor) -> Tensor:
        scores = self.inner(inputs)
        channels = list(scores.unbind(dim=1))
        min_scores = scores.amin(dim=1)
        for source, target in self._merged_into.items():
            channels[target] = torch.maximum(channels[target], channels[source])
            channels[source] = min_scores
        return torch.stack(channels, dim=1)


@dataclass(kw_only=True)
class ExpandedModel(MergedModel):
    """Translates the predictions of `unmerged` to a class list that contains all of its classes."""

    def _merge_labels(self, labels: Tensor) -> Tensor:
        indices = torch.tensor([self.classes.index(name) for name in self.unmerged.classes], device=labels.device)
        return indices[labels.long()]


@dataclass(kw_only=True)
class ExpandedNetworkModel(ExpandedModel, NetworkModel):
    """`network` has the expanded classes too, for the fast path."""


class _ClassExpansion(nn.Module):
    """Reorders the scores, and assigns each added class the minimum over all classes."""

    def __init__(self, inner: nn.Module, channel_indices: Sequence[int | None]) -> None:
        super().__init__()
        self.inner = inner
        self._channel_indices = channel_indices

    def forward(self, inputs: Tensor) -> Tensor:
        scores = self.inner(inputs)
        min_scores = scores.amin(dim=1)
        return torch.stack([min_scores if index is None else scores[:, index] for index in self._channel_indices], 1)


def expand_classes(model: Model, classes: tuple[str, ...]) -> Model:
    """Return a model that predicts indices into `classes`, which must contain all classes of `model`."""
    if model.classes == classes:
        return model
    # A binary model can have a single output channel, which cannot be reordered.
    has_scores = isinstance(model, NetworkModel) and len(model.classes) > 2
    arguments: dict[str, Any] = {
        "classes": classes,
        "palette": None,
        "merged_into": {},
        "differentiable": model.differentiable and has_scores,
    }
    if isinstance(model, NetworkModel) and has_scores:
        indices = [model.classes.index(name) if name in model.classes else None for name in classes]
        return _wrap_model(
            ExpandedNetworkModel, model, classes, network=_ClassExpansion(model.network, indices), **arguments
        )
    return _wrap_model(ExpandedModel, model, classes, **arguments)


def merge_classes(model: Model, groups: Mapping[str, Sequence[str]]) -> Model:
    """Class indices are unchanged, so masks and palettes stay valid."""
    merged_into = _build_merge_map(groups, model.classes)
    if isinstance(model, NetworkModel):
        network = _GroupMaximum(model.network, merged_into)
        return _wrap_model(MergedNetworkModel, model, groups, merged_into=merged_into, network=network)
    return _wrap_model(MergedModel, model, groups, merged_into=merged_into)


def _wrap_model(model_class: type[MergedModel], model: Model, identity: Any, /, **changes: Any) -> Model:
    """Copy the fields of `model` into a `model_class`. `identity` is added to its hash."""
    arguments: dict[str, Any] = {
        field.name: getattr(model, field.name, None) for field in fields(model_class) if field.init
    }
    arguments |= {"unmerged": model, "config_sha256": hash_values(model.config_sha256, identity)}
    return model_class(**arguments | changes)


def _build_merge_map(groups: Mapping[str, Sequence[str]], classes: Sequence[str]) -> dict[int, int]:
    target_indices = {name: find_class_index(name, classes) for name in groups}
    merged_into: dict[int, int] = {}
    for name, members in groups.items():
        for index in sorted({find_class_index(member, classes) for member in members} - {target_indices[name]}):
            if index in merged_into or index in target_indices.values():
                raise InputError(f"model.merge has '{classes[index]}' in two groups. Keep it in one.")
            merged_into[index] = target_indices[name]
    if len(classes) - len(merged_into) < 2:
        raise InputError("model.merge leaves one class, which no attack could change. Keep two or more.")
    return merged_into
