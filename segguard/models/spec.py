"""The user's description of a model, and its combination with a loader's results into a `NetworkModel`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from segguard.config.model import ModelSettings
from segguard.errors import InputError, MissingModelSettingError
from segguard.models.base import NetworkModel
from segguard.models.fingerprint import hash_network_source
from segguard.models.inference.pipeline import Pipeline, Size, broadcast_channels
from segguard.utils.files import hash_values
from segguard.utils.pixel_format import MAX_LEVEL

_NORMALIZATION_RTOL, _NORMALIZATION_ATOL = 0.02, 0.05  # on the 0-255 scale; allows for rounded values


@dataclass(frozen=True)
class FixedResize:
    size: Size

    def __call__(self, _image_size: Size) -> Size:
        return self.size


@dataclass(frozen=True)
class SourceModel:
    """What a graph that was exported from a model does not contain."""

    source: str
    config_sha256: str
    pipeline: Pipeline
    classes: tuple[str, ...]
    palette: tuple[tuple[int, int, int], ...] | None
    config: dict[str, Any]
    reduces_zero_label: bool

    @classmethod
    def from_model(cls, model: NetworkModel) -> SourceModel:
        values = {field.name: getattr(model, field.name) for field in fields(cls)}
        source = str(Path(model.source).resolve()) if Path(model.source).exists() else model.source
        values["source"] = source
        return cls(**values)


@dataclass(frozen=True)
class ModelSpec:
    source: str
    settings: ModelSettings
    config: Path | None = None
    trust_code: bool = False
    layout_classes: Sequence[str] = ()  # the standard names of the data's layout, if it has any
    exported_from: SourceModel | None = None  # describes an exported graph that has no config

    def create_error(self, message: str, error_class: type[InputError] = InputError) -> InputError:
        return error_class(f"{self.source}: {message}")

    def resolve_classes(self, stored_classes: Sequence[str] | None = None) -> tuple[str, ...]:
        if not (names := self.settings.classes or stored_classes or self.layout_classes):
            raise self.create_error(
                "the class names are unknown. List them in the policy under model.classes.", MissingModelSettingError
            )
        return tuple(map(str, names))

    def resolve_pipeline(self, stored_pipeline: Pipeline | None = None, *, has_normalization: bool = False) -> Pipeline:
        """Apply the policy to the file's `stored_pipeline`, whose mean and std count only with `has_normalization`."""
        settings = self.settings
        changes: dict[str, Any] = {"channel_count": self.resolve_channel_count(stored_pipeline)}
        if stored_pipeline and has_normalization:
            self._validate_normalization(stored_pipeline)
        if settings.mean and settings.std:
            changes["mean"] = tuple(MAX_LEVEL * value for value in settings.mean)
            changes["std"] = tuple(MAX_LEVEL * value for value in settings.std)
            if not has_normalization:
                changes["normalizes_values"] = False
        elif not has_normalization:
            raise self.create_error(
                "the model does not define its input normalization, and segguard never guesses. Set "
                "model.mean and model.std in the policy, on the 0-1 scale (0 and 1 for plain 0-1 input).",
                MissingModelSettingError,
            )
        if settings.size:
            changes |= {"resize": FixedResize(settings.size), "resample": None, "antialias": False}
        if settings.channels:
            changes["bgr"] = settings.channels == "bgr"
        if settings.outputs:
            changes["probabilities"] = settings.outputs == "probabilities"
        if settings.threshold:
            changes["threshold"] = settings.threshold
        return replace(stored_pipeline or Pipeline(), **changes)

    def resolve_channel_count(self, stored_pipeline: Pipeline | None = None) -> int | None:
        """Return the channel count that the policy or the file gives. Reject a contradiction between them."""
        policy_count = self.settings.get_channel_count()
        stored_count = stored_pipeline.channel_count if stored_pipeline else None
        if policy_count and stored_count and policy_count != stored_count:
            raise self.create_error(
                f"its input's channel count is {stored_count}, but model.mean, model.std or model.channel_count "
                f"implies {policy_count}. Give one value for each channel, or one for all."
            )
        return policy_count or stored_count

    def _validate_normalization(self, stored_pipeline: Pipeline) -> None:
        """Reject a policy that contradicts the file, since the network was trained on the file's values."""
        settings = self.settings
        for key, policy_values, stored_values in (
            ("mean", settings.mean, stored_pipeline.mean),
            ("std", settings.std, stored_pipeline.std),
        ):
            if policy_values and not _are_levels_close(policy_values, stored_values):
                raise self.create_error(
                    f"model.{key} is {list(policy_values)}, but the model's own {key} is "
                    f"{[round(value / MAX_LEVEL, 4) for value in stored_values]}. Remove model.mean and model.std from "
                    "the policy."
                )
        stored_order = "bgr" if stored_pipeline.bgr else "rgb"
        if any(stored_pipeline.mean) and settings.channels not in (None, stored_order):
            raise self.create_error(
                f"model.channels is {settings.channels}, but the model's own channel order is {stored_order}. "
                "Remove model.channels from the policy."
            )

    def create_network_model(
        self,
        network: nn.Module,
        sha256: str,
        pipeline: Pipeline | None = None,
        *,
        has_normalization: bool = False,
        classes: Sequence[str] | None = None,
        identity: Any = None,
        builders: Sequence[Any] = (),
        has_surrogate: bool = False,
        **model_fields: Any,
    ) -> NetworkModel:
        """Combine a loader's results with the policy.

        `identity` is any further data that affects predictions, and `builders` the code that constructed `network`.
        Both are part of `config_sha256`.
        """
        pipeline = self.resolve_pipeline(pipeline, has_normalization=has_normalization)
        names = self.resolve_classes(classes)
        source_hash = hash_network_source(network, *builders)
        return NetworkModel(
            network=network,
            pipeline=pipeline,
            channel_count=pipeline.channel_count,
            max_bit_depth=pipeline.max_bit_depth,
            classes=names,
            source=self.source,
            sha256=sha256,
            config_sha256=hash_values(self.settings.model_dump(exclude_none=True), names, identity, source_hash),
            differentiable=has_surrogate or self.settings.outputs != "labels",
            **model_fields,
        )


def _are_levels_close(fractions: tuple[float, ...], levels: tuple[float, ...]) -> bool:
    expected = MAX_LEVEL * np.array(broadcast_channels(fractions, len(levels)))
    actual = broadcast_channels(levels, len(expected))
    return len(actual) == len(expected) and np.allclose(expected, actual, _NORMALIZATION_RTOL, _NORMALIZATION_ATOL)
