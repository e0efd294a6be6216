"""The network that is fine-tuned: its crop size, its precision, its loss and its learning rates."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segguard.data.label_mapping import IGNORED
from segguard.errors import InputError
from segguard.models.base import NetworkModel
from segguard.models.inference.fast_path import list_inference_modes
from segguard.models.inference.gradients import substitute_backward
from segguard.models.inference.pipeline import Size
from segguard.models.inference.upsampling import argmax_classes
from segguard.training.datamodule import CropConfig, list_crop_configs
from segguard.training.features import compute_feature_loss, record_features, select_distilled_layers
from segguard.training.soap import is_preconditioned


class LearningRate(NamedTuple):
    """A step moves each weight by about its learning rate. Both limits are relative, so they suit any network."""

    weight_change: float  # relative to the weights' scale
    logit_change: float  # relative to the logits' norm, for a random step of one parameter


# The stem decides whether a changed pixel enters the network at all, and has the most to learn.
STEM_RATE = LearningRate(0.12, 0.03)
PRECONDITIONED_RATE = LearningRate(0.025, 0.008)
DEFAULT_RATE = LearningRate(0.005, 0.001)
STEM_LAYER_COUNT = 3
LATE_LAYER_DEPTH = 0.5  # from here to the last layer, the factor on the learning rate goes from 1 to `last_layer_rate`
MIN_WEIGHT_SCALE = 0.01
BIAS_SCALE = 0.1  # the weight scale assumed for biases and normalization layers
SENSITIVITY_PROBE_COUNT = 3
WARMUP_STEPS = 30
DECAY_FRACTION = 0.7  # the last fraction of the training, over which the learning rate falls to zero
LOSS_STRIDE = 2  # input pixels between those that the loss scores
MIN_CLASS_FREQUENCY = 0.002  # a rarer class gets the weight of this frequency
PRIORITY_CLASS_FACTOR = 3  # on the weight of a class with a breached rule
GRADIENT_TOLERANCE = 0.2  # on the relative error in bf16, where rounding alone causes a few hundredths
DISTILLATION_WEIGHT = 0.5
TEMPERATURE = 2  # softens the teacher's probabilities, so that its runner-up classes count too


class Targets(NamedTuple):
    """What a batch is trained towards, at every LOSS_STRIDE-th input pixel."""

    labels: Tensor  # B×h×w
    teacher_probabilities: Tensor  # B×C×h×w, for the clean crops
    teacher_labels: Tensor  # B×h×w, their most probable classes
    teacher_features: list[Tensor]  # empty if none are distilled
    feature_weight: float


class AutocastWrapper(nn.Module):
    """Runs `inner` under autocast to `dtype`, which the attack runner switches off, or without autocast for None."""

    def __init__(self, inner: nn.Module, dtype: torch.dtype | None, channels_last: bool = False) -> None:
        super().__init__()
        self.inner, self.dtype, self.channels_last = inner, dtype, channels_last

    def forward(self, inputs: Tensor) -> Tensor:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        # A cast that was cached during an attack, without gradients, would detach the weights from the loss.
        with torch.autocast(inputs.device.type, self.dtype, enabled=self.dtype is not None, cache_enabled=False):
            return self.inner(inputs.contiguous(memory_format=layout))


class Student:
    """`model` is the trainable copy of the teacher, and `crop_model` is that copy as attacks on crops query it."""

    def __init__(
        self, teacher: NetworkModel, image_size: Size, device: torch.device, class_areas: np.ndarray | None
    ) -> None:
        self.model, self._device = copy.deepcopy(teacher), device
        self.network = self.model.network
        weights = torch.ones(len(teacher.classes)) if class_areas is None else _compute_class_weights(class_areas)
        self._class_weights = self._balanced_weights = weights.to(device)
        self.network.requires_grad_(True)
        self._student, self._teacher = AutocastWrapper(self.network, None), AutocastWrapper(teacher.network, None)
        self._distilled_layers: list[str] = []  # the first trial step finds them
        self._select_crop_config(teacher, image_size)
        self._distilled_layers = select_distilled_layers(self.network, self._layers)
        self._select_precision(any(mode.dtype == torch.bfloat16 for mode in list_inference_modes(teacher, device)))
        self.network.zero_grad()

    def _select_crop_config(self, teacher: NetworkModel, image_size: Size) -> None:
        """Select the smallest crops on which a trial step succeeds."""
        for crop_config in list_crop_configs(teacher.pipeline, image_size):
            self.crop_config: CropConfig = crop_config
            self.crop_model = replace(teacher, network=self._student, pipeline=crop_config.pipeline)
            self.crop_model.backward_mode = teacher.backward_mode
            try:
                self._layers = self._trace_layers()
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                continue
            for parameter in self.network.parameters():
                parameter.requires_grad_(parameter.grad is not None)  # an auxiliary head is never run
            return
        raise InputError(f"{teacher.source}: the model cannot be trained, as a first step fails. {cause}")

    def _trace_layers(self) -> list[nn.Module]:
        """Run a trial step, and return the layers in execution order."""
        layers: list[nn.Module] = []
        with ExitStack() as hooks:
            for layer in nn.Module.modules(self.network):
                hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _inputs: layers.append(layer)))
            if not self._compute_trial_gradient().isfinite().all():
                raise FloatingPointError("the gradient is not finite")
        return layers

    def _select_precision(self, supports_bfloat16: bool) -> None:
        """Use bf16 and channels-last only where they give fp32's gradient. Some dilated CPU convolutions do not."""
        expected = self._compute_trial_gradient()
        bfloat16_settings = [(torch.bfloat16, True), (torch.bfloat16, False)] if supports_bfloat16 else []
        for dtype, channels_last in (*bfloat16_settings, (None, True)):
            self._set_precision(dtype, channels_last)
            with suppress(Exception):
                if (self._compute_trial_gradient() - expected).norm() <= GRADIENT_TOLERANCE * expected.norm():
                    return
        self._set_precision(None, channels_last=False)

    def _set_precision(self, dtype: torch.dtype | None, channels_last: bool) -> None:
        for network in (self._student, self._teacher):
            network.dtype, network.channels_last = dtype, channels_last

    def _compute_trial_gradient(self) -> Tensor:
        """Return the gradient of all weights, for the same two crops of noise each time."""
        pixel_format = self.model.pixel_format
        shape = (2, *self.crop_config.input_size, pixel_format.channel_count)
        noise = np.random.default_rng(0).integers(pixel_format.max_value + 1, size=shape, dtype=pixel_format.dtype)
        crops = torch.tensor(noise, device=self._device).unbind()
        self.network.zero_grad()
        targets = self.create_targets(crops, [torch.zeros_like(crop[..., 0]) for crop in crops], feature_weight=1)
        self.compute_loss(crops, targets).backward()
        gradients = (parameter.grad for parameter in self.network.parameters())
        return torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])

    def prioritize_classes(self, class_indices: Sequence[int]) -> None:
        """Multiply the loss of these classes by PRIORITY_CLASS_FACTOR, and restore that of the others."""
        self._class_weights = self._balanced_weights.clone()
        self._class_weights[list(class_indices)] *= PRIORITY_CLASS_FACTOR

    @torch.no_grad()
    def create_targets(self, clean: Sequence[Tensor], labels: Sequence[Tensor], feature_weight: float) -> Targets:
        layer_names = self._distilled_layers if feature_weight else []
        with record_features(self._teacher.inner, layer_names) as features:
            probabilities = (self._compute_logits(self._teacher, clean) / TEMPERATURE).softmax(dim=1)
        grid = probabilities.shape[2:]
        resized = [F.interpolate(classes[None, None].float(), grid, mode="nearest-exact") for classes in labels]
        grid_labels = torch.cat(resized)[:, 0].long()
        return Targets(grid_labels, probabilities, argmax_classes(probabilities), features, feature_weight)

    def compute_loss(self, perturbed: Sequence[Tensor], targets: Targets) -> Tensor:
        """Return the perturbed crops' loss against the labels, and the teacher's clean probabilities and features.

        The last two terms, distillation, preserve what the teacher has learned beyond these training images.
        """
        layer_names = self._distilled_layers if targets.teacher_features else []
        with record_features(self.network, layer_names) as features:
            logits = self._compute_logits(self._student, self._filter_crops(perturbed))
        supervised_loss = F.cross_entropy(
            logits, targets.labels, self._class_weights, ignore_index=IGNORED, reduction="none"
        )
        soft_loss = F.cross_entropy(logits / TEMPERATURE, targets.teacher_probabilities, reduction="none")
        distillation_loss = TEMPERATURE**2 * self._class_weights[targets.teacher_labels] * soft_loss
        output_loss = torch.lerp(supervised_loss, distillation_loss, DISTILLATION_WEIGHT).mean()
        return output_loss + targets.feature_weight * compute_feature_loss(features, targets.teacher_features)

    def _filter_crops(self, crops: Sequence[Tensor]) -> list[Tensor]:
        """The teacher gets unfiltered crops, so that the student learns to recover what the input filter costs."""
        return [self.model.filter_image(crop) for crop in crops]

    def _compute_logits(self, network: nn.Module, crops: Sequence[Tensor]) -> Tensor:
        pipeline, size = self.crop_config.pipeline, self.crop_config.input_size
        grid = size[0] // LOSS_STRIDE, size[1] // LOSS_STRIDE
        windows = torch.cat([pipeline.prepare_windows(crop[None], size) for crop in crops])
        with substitute_backward(windows, self.crop_model.backward_mode if windows.requires_grad else "exact"):
            outputs = network(windows)
        return pipeline.convert_to_logits(pipeline.compute_grid_scores(outputs, size, size, grid).float())

    def create_parameter_groups(self, crops: Sequence[Tensor], last_layer_rate: float) -> list[dict[str, Any]]:
        """Return a group for each trainable parameter, with its peak learning rate."""
        parameters = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        ordered = dict.fromkeys(parameter for layer in self._layers for parameter in layer.parameters(recurse=False))
        stem = set([parameter for parameter in ordered if parameter.dim() > 1][:STEM_LAYER_COUNT])
        depths = {parameter: index / len(ordered) for index, parameter in enumerate(ordered)}
        groups = []
        for parameter, sensitivity in zip(parameters, self._measure_sensitivities(parameters, crops), strict=True):
            rate = PRECONDITIONED_RATE if is_preconditioned(parameter) else DEFAULT_RATE
            rate = STEM_RATE if parameter in stem else rate
            learning_rate = rate.weight_change * _measure_weight_scale(parameter)
            if learning_rate * sensitivity > rate.logit_change:
                learning_rate = rate.logit_change / sensitivity
            depth_factor = np.interp(depths.get(parameter, 0), (LATE_LAYER_DEPTH, 1), (1, last_layer_rate))
            groups.append({"params": [parameter], "lr": learning_rate * float(depth_factor)})
        return groups

    def _measure_sensitivities(self, parameters: Sequence[Tensor], crops: Sequence[Tensor]) -> list[float]:
        """Return the logits' relative change for a random step of ±1 in each parameter, by Hutchinson's estimator."""
        squared_norms = []
        for _ in range(SENSITIVITY_PROBE_COUNT):
            logits = self._compute_logits(self._student, self._filter_crops(crops))
            probe = torch.randn_like(logits) / logits.detach().norm()
            gradients = torch.autograd.grad(logits, parameters, probe, materialize_grads=True)
            squared_norms.append(torch.stack([gradient.square().sum() for gradient in gradients]))
        return torch.stack(squared_norms).mean(0).sqrt().tolist()


def compute_learning_rate_factor(progress: float, step: int) -> float:
    """Return the fraction of the peak learning rate, after `step` steps and the fraction `progress` of the training."""
    return min((step + 1) / WARMUP_STEPS, (1 - progress) / DECAY_FRACTION, 1)


def _measure_weight_scale(parameter: Tensor) -> float:
    if parameter.dim() <= 1:
        return BIAS_SCALE
    return max(float(parameter.detach().square().mean().sqrt()), MIN_WEIGHT_SCALE)


def _compute_class_weights(class_areas: np.ndarray) -> Tensor:
    """Weight rare classes more, as mIoU does, so that robustness is not gained at their cost. The mean weight is 1."""
    frequencies = torch.tensor(class_areas / class_areas.sum(), dtype=torch.float32)
    weights = frequencies.clamp_min(MIN_CLASS_FREQUENCY).rsqrt()
    return weights / (weights * frequencies).sum()
