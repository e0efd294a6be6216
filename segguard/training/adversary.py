"""`segguard.Adversary`: an attack step for a team's own training loop."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import Tensor, nn

from segguard.attacks.white_box.validation import InvalidGradientError, select_backward_mode
from segguard.data.label_mapping import IGNORED
from segguard.data.layouts import STANDARD_CLASSES
from segguard.errors import InputError
from segguard.models.adapters import NetworkAdapter
from segguard.models.base import NetworkModel
from segguard.models.formats.pytorch import unwrap_module
from segguard.models.inference.pipeline import get_size
from segguard.models.spec import ModelSpec
from segguard.policy import PolicySource, dump_policy, load_policy
from segguard.training.optimization import AutocastWrapper
from segguard.training.perturbation import DEFAULT_MIX, SINGLE_STEP_FACTORS, BatchPerturber, Treatment
from segguard.utils.overrides import temporary_attribute
from segguard.utils.pixel_format import MIN_BIT_DEPTH, PixelFormat

RANGE_TOLERANCE = 32  # the levels by which augmentation may pass black or white
MAX_OUT_OF_RANGE_FRACTION = 0.25  # of a batch's values; more means that it is normalized otherwise than the policy says


class Adversary:
    """Perturbs training batches within a policy's threats, taking its scenarios in turn.

    Args:
        policy: A YAML file, a packaged policy's name, or a dict of the same shape. Its data is not read.
        queries: The model calls for each searched image. Each costs up to a forward and a backward pass.
        mix: The treatments that images get in turn: "search", "noise" or "clean".
        model: Keys of the policy's `model` section. `classes`, `mean` and `std` are needed, here or there.

    Example:
        >>> adversary = segguard.Adversary("policy.yaml")  # doctest: +SKIP
        >>> loss = F.cross_entropy(network(adversary(network, images, labels)), labels)  # doctest: +SKIP
    """

    def __init__(
        self, policy: PolicySource, *, queries: int = 1, mix: Sequence[Treatment] = DEFAULT_MIX, **model: Any
    ) -> None:
        if queries < 1 or not mix or not set(mix) <= set(get_args(Treatment)):
            raise InputError(
                f"Adversary takes queries of 1 or more and a mix of {DEFAULT_MIX}, not {queries} and {mix!r}."
            )
        values = dump_policy(load_policy(policy, data="."))
        self._policy = load_policy(values | {"model": values["model"] | model})
        layout_classes = STANDARD_CLASSES.get(self._policy.data.format, ())
        self._spec = ModelSpec("Adversary", self._policy.model, layout_classes=layout_classes)
        self._classes = self._spec.resolve_classes()
        self._network = AutocastWrapper(nn.Identity(), None)  # each call puts its module inside
        self._model = NetworkModel(
            network=self._network,
            pipeline=replace(self._spec.resolve_pipeline(), resize=None),  # a batch already has the network's size
            classes=self._classes,
            source=self._spec.source,
            sha256="",
            config_sha256="",
        )
        if input_filter := self._policy.model.input_filter:
            self._model.set_input_filter(input_filter.threshold)
        self._perturber = BatchPerturber(
            self._policy, self._model, [self._policy.seed], SINGLE_STEP_FACTORS, queries, mix
        )
        self._has_backward_mode = False

    def __call__(self, module: nn.Module, images: Tensor, labels: Tensor | None = None) -> Tensor:
        """Return a perturbed copy of `images`, the normalized B×C×H×W batch that `module` takes.

        `labels` are B×H×W classes, of which any other value is ignored. They default to the module's prediction.
        With `model.input_filter`, the result is filtered too.
        The module's mode, gradients and BatchNorm statistics stay as they were.
        """
        _validate_batch(images, labels)
        self._set_channel_count(images.shape[1])
        device = images.device.type
        self._network.inner = NetworkAdapter(unwrap_module(module), self._spec, len(self._classes))
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        with _use_eval_mode(module), torch.no_grad(), torch.autocast(device, enabled=False):
            clean = self._denormalize(images)
            if not self._has_backward_mode:
                self._select_backward_mode(clean[0])
            self._network.dtype = dtype
            targets = (
                self._model.predict_all(list(clean)) if labels is None else list(self._mask_ignored_labels(labels))
            )
            perturbed = self._model.filter_images(torch.stack(self._perturber.perturb_batch(list(clean), targets)))
            before, after = (
                self._model.pipeline.normalize_images(batch, get_size(clean[0])) for batch in (clean, perturbed)
            )
            return images + (after - before).to(images.dtype)

    def _set_channel_count(self, channel_count: int) -> None:
        pixel_format = PixelFormat(channel_count, self._policy.data.bit_depth or MIN_BIT_DEPTH)
        if (expected := self._model.pipeline.channel_count) not in (None, channel_count):
            raise self._spec.create_error(f"the batch has {channel_count} channels, but the model takes {expected}.")
        if pixel_format != self._model.pixel_format:
            self._model.set_pixel_format(pixel_format)

    def _select_backward_mode(self, image: Tensor) -> None:
        """Validate the input gradient once, without autocast. An untrained module may fail, which is no error."""
        self._has_backward_mode = True
        try:
            self._model.backward_mode = select_backward_mode(self._model, [image])
        except InvalidGradientError as error:
            warnings.warn(f"Adversary: the module's input gradient is invalid: {error}.", stacklevel=3)

    def _denormalize(self, images: Tensor) -> Tensor:
        """Undo the normalization, giving B×H×W×C values."""
        mean, std = torch.tensor([self._model.pipeline.mean, self._model.pipeline.std], device=images.device)
        levels = images.permute(0, 2, 3, 1) * std + mean
        clamped = levels.clamp(0, 255)
        if ((levels - clamped).abs() > RANGE_TOLERANCE).float().mean() > MAX_OUT_OF_RANGE_FRACTION:
            raise self._spec.create_error(
                f"the batch spans {images.min():.3g} to {images.max():.3g}, which is no image under model.mean and "
                "model.std. Give the values with which the batch was normalized."
            )
        return self._model.pixel_format.to_values(self._model.pipeline.reorder_channels(clamped, -1)).contiguous()

    def _mask_ignored_labels(self, labels: Tensor) -> Tensor:
        labels = labels.long()
        return labels.masked_fill((labels < 0) | (labels >= len(self._classes)), IGNORED)


def _validate_batch(images: Tensor, labels: Tensor | None) -> None:
    if images.dim() != 4 or not images.is_floating_point():
        raise InputError(f"Adversary takes normalized B×C×H×W floats, not {images.dtype} of {list(images.shape)}.")
    if labels is not None and labels.shape != images[:, 0].shape:
        raise InputError(f"Adversary takes labels of shape {list(images[:, 0].shape)}, not {list(labels.shape)}.")


@contextmanager
def _use_eval_mode(module: nn.Module) -> Iterator[None]:
    """Unlike `eval` and then `train`, this keeps a layer that the caller has frozen as it is."""
    with ExitStack() as stack:
        for layer in nn.Module.modules(module):
            stack.enter_context(temporary_attribute(layer, "training", False))
        yield
