"""Adapting a third-party network's input and output formats to the interface of `NetworkModel`."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segguard.errors import InputError
from segguard.models.inference.gradients import ActivationTracker, LogitFunction, attach_identity_gradient
from segguard.models.inference.pipeline import Pipeline, Size, invert_probabilities
from segguard.models.mask_queries import (
    TRANSFORMERS_MASK_SIZES,
    MaskQueries,
    compute_semantic_scores,
    find_mask_queries,
)
from segguard.models.spec import FixedResize, ModelSpec
from segguard.utils.pixel_format import MAX_BIT_DEPTH, MIN_BIT_DEPTH, RGB8

_UINT8_STD = 1 / 255  # the `std` that leaves 0-255 values as they are


_CONVENTIONAL_NAMES = ("out", "logits")  # torchvision's and transformers' names for the final scores
_SOFTMAX_SUM_TOLERANCE = 0.02  # how far from 1 a softmax may sum in half precision
_PROBE_TRANSLATION = 16  # in input pixels; a multiple of the usual pooling strides
_MAX_CROP_ERROR_RATIO = 0.5


@dataclass(frozen=True)
class InputFormat:
    """The input tensor that an exported or served model declares."""

    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    batch: int | None = None  # None where any number of images is accepted
    size: Size | None = None
    channel_count: int | None = None

    @classmethod
    def from_declaration(cls, shape: Sequence[Any], type_name: str, spec: ModelSpec) -> InputFormat:
        """Read a declaration. Only a positive integer is a static dimension; `get_type_name` is such as "float16"."""
        if type_name not in ("float16", "float32", "float64", "uint8", "uint16"):
            raise spec.create_error(
                f"its input has type {type_name}. Export it with a floating-point, uint8 or uint16 input."
            )
        dimensions = [size if isinstance(size, int) and size > 0 else None for size in shape]
        if len(dimensions) != 4:
            raise spec.create_error(f"its input has shape {list(shape)}. Export it with one B×C×H×W or B×H×W×C input.")
        batch, *axes = dimensions
        channels_last = _is_channels_last(axes, spec.settings.get_channel_count() or RGB8.channel_count)
        channel_count, height, width = [axes[2], *axes[:2]] if channels_last else axes
        size = (height, width) if height and width else None
        if size and spec.settings.size not in (None, size):
            raise spec.create_error(f"it takes only {list(size)} images, not model.size. Remove that setting.")
        input_format = cls(getattr(torch, type_name), channels_last, batch, size, channel_count)
        if input_format.is_integer:
            _reject_normalization(type_name, spec)
        return input_format

    @property
    def is_integer(self) -> bool:
        """Whether the model takes raw pixel values, and so needs no mean and std."""
        return not self.dtype.is_floating_point

    def create_pipeline(self) -> Pipeline:
        return Pipeline(
            normalizes_values=self.is_integer,
            channel_count=self.channel_count,
            max_bit_depth=MIN_BIT_DEPTH if self.dtype == torch.uint8 else MAX_BIT_DEPTH,
            resize=FixedResize(self.size) if self.size else None,
        )

    def convert(self, inputs: Tensor) -> Tensor:
        """Convert a normalized B×C×h×w batch to the declared layout and dtype."""
        if self.is_integer:
            inputs = attach_identity_gradient(inputs.round().clamp(0, torch.iinfo(self.dtype).max), inputs)
        if self.channels_last:
            inputs = inputs.permute(0, 2, 3, 1)
        keeps_gradient = self.is_integer and inputs.requires_grad  # an integer tensor cannot have one
        return (inputs if keeps_gradient else inputs.to(self.dtype)).contiguous()


def _is_channels_last(axes: Sequence[int | None], expected_count: int) -> bool:
    """Locate the channels among the three `axes` of an image: by `expected_count`, or else by their lengths."""
    first, middle, last = axes
    if expected_count in (first, last):
        return first != expected_count
    if first is None or last is None:
        return last is not None and middle is None  # the height and the width are dynamic together
    return last < first and last != middle


def _reject_normalization(type_name: str, spec: ModelSpec) -> None:
    mean, std = spec.settings.mean or (), spec.settings.std or ()
    if any(mean) or not all(math.isclose(value, _UINT8_STD, rel_tol=1e-3) for value in std):
        raise spec.create_error(
            f"its input is {type_name}, so it normalizes images itself. Remove model.mean and model.std."
        )


class OutputReader:
    """Turns a tensor, or a sequence or mapping of tensors, into B×K×h×w scores that span the whole input."""

    def __init__(self, spec: ModelSpec, num_classes: int) -> None:
        self._spec = spec
        self._settings = spec.settings
        self._num_classes = num_classes
        self._undeclared_softmax: bool | None = None  # decided on the first output that is not constant
        self._is_extent_validated = self._settings.output_extent is not None
        self._are_queries_validated = False

    def read_scores(self, returned: Any, input_size: Size) -> Tensor:
        if queries := self._select_queries(returned):
            return self._read_queries(queries, type(returned), input_size)
        output = self._to_channels_first(self.select_output(returned), input_size)
        scores = self._encode_one_hot(output) if self._contains_labels(output) else self._convert_scores(output)
        return self._apply_extent(scores, input_size)

    def read_logits(self, output: Tensor, compute_logits: LogitFunction, input_size: Size) -> Tensor:
        """Return the logits behind `output`, a final activation's result, in the layout of `read_scores`."""
        single_channel = self._to_channels_first(output, input_size).shape[1] == 1
        return self._apply_extent(self._to_channels_first(compute_logits(single_channel), input_size), input_size)

    def validate_extent(self, compute_scores: Callable[[Tensor], Tensor], inputs: Tensor, scores: Tensor) -> None:
        """Reject, on the first non-constant input, a cropped output whose size alone suggests a stride."""
        stride = round(inputs.shape[3] / scores.shape[3])
        if self._is_extent_validated or stride < 2 or (inputs[:1] == inputs[:1, :, :1, :1]).all():
            return
        if _is_cropped(compute_scores, inputs[:1], stride):
            raise self._spec.create_error(
                f"its output for a {list(inputs.shape[2:])} input is a crop, not a downsampled map: it moves too far "
                "when the input is translated. Set model.output_extent to centre or top_left."
            )
        self._is_extent_validated = True

    def read_labels(self, returned: Any, size: Size) -> Tensor | None:
        """Return B×H×W labels if the model returned valid labels of `size`, which avoids one-hot encoding."""
        output = self.select_output(returned)
        if output.is_floating_point() or self._settings.outputs not in (None, "labels"):
            return None
        if (
            output.shape[1:] not in (size, (1, *size), (*size, 1))
            or output.min() < 0
            or output.max() >= self._num_classes
        ):
            return None
        return output.reshape(-1, *size).long()

    def select_output(self, returned: Any) -> Tensor:
        """Return the tensor that has the prediction: scores, labels, or the masks of a mask classifier."""
        if queries := self._select_queries(returned):
            return queries.mask_logits
        outputs = _name_outputs(returned)
        if (selected := self._settings.use_output) is not None:
            outputs_by_index: dict[int | str, Any] = dict(enumerate(outputs.values()))
            if not self._list_layouts(output := outputs_by_index.get(selected, outputs.get(str(selected)))):
                raise self._create_error(
                    outputs, f"and model.use_output, {selected!r}, is not scores or labels among them."
                )
            return torch.as_tensor(output)
        candidates = [name for name, output in outputs.items() if self._list_layouts(output)]
        if conventional := [name for name in _CONVENTIONAL_NAMES if name in outputs]:
            candidates = [name for name in conventional[:1] if name in candidates]
        if not candidates:
            raise self._create_no_candidate_error(outputs)
        if len(candidates) > 1:
            raise self._create_error(
                outputs,
                "and several of these outputs could be its prediction. Name the deployed one under "
                "model.use_output (0 for the first).",
            )
        return outputs[candidates[0]]

    def _select_queries(self, returned: Any) -> MaskQueries | None:
        outputs = _name_outputs(returned)
        has_scores = any(getattr(outputs.get(name), "ndim", None) == 4 for name in _CONVENTIONAL_NAMES)
        if has_scores or self._settings.use_output is not None:
            return None
        return find_mask_queries(outputs, self._num_classes)

    def _read_queries(self, queries: MaskQueries, output_class: type, input_size: Size) -> Tensor:
        if not self._are_queries_validated:
            self._validate_queries(queries)
        self._are_queries_validated = self._is_extent_validated = True
        if not output_class.__module__.startswith("transformers."):  # whose masks always span the input
            queries = queries._replace(mask_logits=self._apply_extent(queries.mask_logits, input_size))
        return compute_semantic_scores(queries, TRANSFORMERS_MASK_SIZES.get(output_class.__name__, input_size))

    def _validate_queries(self, queries: MaskQueries) -> None:
        if (logit_count := queries.class_logits.shape[2]) != self._num_classes + 1:
            raise self._create_error(
                queries._asdict(),
                f"so each query has {logit_count} class logits, but {self._num_classes} classes and a last one for "
                "'no object' are expected. List one name for each class under model.classes.",
            )
        minimum, maximum = queries.mask_logits.aminmax()
        if self._settings.outputs != "logits" and 0 <= minimum < maximum <= 1:
            raise self._create_error(
                queries._asdict(),
                "with masks between 0 and 1 only. Return the logits before the sigmoid and the softmax or, if these "
                "are logits, set model.outputs to logits.",
            )

    def _list_layouts(self, output: Any) -> list[Tensor]:
        """Return each B×K×h×w view of `output` whose channel count matches the classes."""
        if not isinstance(output, Tensor) or output.dim() not in (3, 4):
            return []
        if output.dim() == 3:
            return [output[:, None]]
        layouts = {"channels_first": output, "channels_last": output.permute(0, 3, 1, 2)}
        return [
            view
            for name, view in layouts.items()
            if self._settings.output_layout in (None, name) and view.shape[1] in (1, self._num_classes)
        ]

    def _to_channels_first(self, output: Tensor, input_size: Size) -> Tensor:
        layouts = self._list_layouts(output)
        if len(layouts) > 1:
            layouts = [view for view in layouts if _is_scaled_copy(view, input_size)]
        if len(layouts) != 1:
            raise self._create_error({0: output}, "which could be B×C×H×W or B×H×W×C. Set model.output_layout.")
        return layouts[0]

    def _contains_labels(self, output: Tensor) -> bool:
        one_logit = self._num_classes == 2 and output.is_floating_point() and self._settings.outputs != "labels"
        return output.shape[1] == 1 and not one_logit

    def _encode_one_hot(self, labels: Tensor) -> Tensor:
        if self._settings.outputs in ("logits", "probabilities"):
            raise self._create_error({0: labels}, "which is one label per pixel. Set model.outputs to labels.")
        scores = labels.float() == torch.arange(self._num_classes, device=labels.device)[:, None, None]
        if not scores.any(dim=1).all():
            raise self._create_error(
                {0: labels},
                f"with one channel whose values are not all classes 0 to {self._num_classes - 1}. List one name for "
                "each class under model.classes.",
            )
        return scores.float()

    def _convert_scores(self, output: Tensor) -> Tensor:
        scores = output if output.is_floating_point() else output.float()  # quantised, or one-hot
        if self._undeclared_softmax is None and scores.min() < scores.max():
            self._undeclared_softmax = not self._settings.outputs and _are_probabilities(scores)
        if self._undeclared_softmax and scores.shape[1] == 1:
            raise self._create_error(
                {0: output},
                "with values between 0 and 1 only, which as logits would all mean the second class. Set "
                "model.outputs to probabilities, labels or logits.",
            )
        if scores.requires_grad and (self._undeclared_softmax or self._settings.outputs == "probabilities"):
            return invert_probabilities(scores.float())  # a second softmax would flatten the gradient
        return scores

    def _apply_extent(self, scores: Tensor, input_size: Size) -> Tensor:
        extent = self._settings.output_extent
        if extent == "whole" or (extent is None and _is_scaled_copy(scores, input_size)):
            return scores
        if extent is None:
            raise self._spec.create_error(
                f"it returns a {list(scores.shape[2:])} map for a {list(input_size)} input, which could be a crop "
                "or a stretched copy. Set model.output_extent to whole, centre or top_left."
            )
        rows, columns = input_size[0] - scores.shape[2], input_size[1] - scores.shape[3]
        top, left = (rows // 2, columns // 2) if extent == "centre" else (0, 0)
        return F.pad(scores, (left, columns - left, top, rows - top), mode="replicate")

    def _create_no_candidate_error(self, outputs: Mapping[Any, Any]) -> InputError:
        first = next(iter(outputs.values()), None)
        if isinstance(first, Tensor) and first.dim() == 4:
            return self._spec.create_error(
                f"the model returns {first.shape[1]} channels but has {self._num_classes} class names (the output has "
                f"{_describe_output(first)}). List one name for each class under model.classes."
            )
        return self._create_error(
            outputs, "but it must return scores or labels: alone, in a tuple or dict, or as .logits."
        )

    def _create_error(self, outputs: Mapping[Any, Any], problem: str) -> InputError:
        described = [
            f"{name}: {_describe_output(output)}" if len(outputs) > 1 else _describe_output(output)
            for name, output in outputs.items()
        ]
        return self._spec.create_error(f"the model returns {'; '.join(described) or 'nothing'}, {problem}")


def _name_outputs(returned: Any) -> dict[Any, Any]:
    if isinstance(returned, Mapping):
        return dict(returned)
    if hasattr(returned, "_asdict"):
        return returned._asdict()
    if any(hasattr(returned, name) for name in ("pred_masks", "masks_queries_logits")):
        return dict(vars(returned))
    if hasattr(returned, "logits"):
        return {"logits": returned.logits}
    return dict(enumerate(returned if isinstance(returned, tuple | list) else [returned]))


def _describe_output(output: Any) -> str:
    return f"shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"


def _are_probabilities(scores: Tensor) -> bool:
    if scores.min() < 0 or scores.max() > 1:
        return False
    return scores.shape[1] == 1 or bool(((scores.sum(dim=1) - 1).abs() < _SOFTMAX_SUM_TOLERANCE).all())


def _is_cropped(compute_scores: Callable[[Tensor], Tensor], inputs: Tensor, stride: int) -> bool:
    """Return whether translating `inputs` moves the scores further than `stride` implies."""
    scores = compute_scores(inputs.clone()).float()
    max_shift = min(scores.shape[2:]) // 2
    if max_shift < 2:
        return False
    expected_shift = min(max(_PROBE_TRANSLATION // stride, 1), max_shift // 2)
    translation = expected_shift * stride
    translated = compute_scores(inputs.roll((translation, translation), (2, 3))).float()

    def compute_error(shift: int) -> float:
        return float((translated[..., shift:, shift:] - scores[..., :-shift, :-shift]).abs().mean())

    crop_shifts = [shift for factor in range(2, stride + 1) if (shift := factor * expected_shift) <= max_shift]
    return min(map(compute_error, crop_shifts)) < _MAX_CROP_ERROR_RATIO * compute_error(expected_shift)


def _is_scaled_copy(scores: Tensor, input_size: Size) -> bool:
    """Return whether one whole stride relates both sides of the map to the input's, to within a cell."""
    small, large = sorted([tuple(scores.shape[2:]), input_size])
    strides = range(1, large[0] // max(small[0] - 1, 1) + 1)
    return any(abs(large[0] / s - small[0]) <= 1 and abs(large[1] / s - small[1]) <= 1 for s in strides)


class NetworkAdapter(nn.Module):
    """Takes B×C×h×w batches of any length and returns B×K×h'×w' scores, whatever `inner` takes and returns.

    Scores that require grad are logits: those before the network's final activation, if it has one.
    """

    def __init__(
        self, inner: nn.Module, spec: ModelSpec, num_classes: int, input_format: InputFormat | None = None
    ) -> None:
        super().__init__()
        self.inner = inner
        self._input_format = input_format
        self._batch_size = (input_format.batch if input_format else None) or spec.settings.batch
        self._reader = OutputReader(spec, num_classes)
        self._may_end_in_activation = True  # until a differentiable output shows otherwise

    def forward(self, inputs: Tensor) -> Tensor:
        scores = self._compute_batches(inputs)
        if not torch.is_grad_enabled():
            self._reader.validate_extent(self._compute_batches, inputs, scores)
        return scores

    def _compute_batches(self, inputs: Tensor) -> Tensor:
        if self._batch_size is None:
            return self._compute_scores(inputs)
        padding = inputs[:1].expand(-len(inputs) % self._batch_size, -1, -1, -1)
        batches = torch.cat([inputs, padding]).split(self._batch_size)
        return torch.cat([self._compute_scores(batch) for batch in batches])[: len(inputs)]

    def _compute_scores(self, inputs: Tensor) -> Tensor:
        input_size = inputs.shape[2], inputs.shape[3]
        tracker = ActivationTracker() if self._may_end_in_activation and torch.is_grad_enabled() else None
        with tracker or nullcontext():
            returned: Any = self.inner(self._input_format.convert(inputs) if self._input_format else inputs)
        if tracker and (output := self._reader.select_output(returned)).requires_grad:
            if compute_logits := tracker.get_logit_function(output):
                return self._reader.read_logits(output, compute_logits, input_size)
            self._may_end_in_activation = False
        return self._reader.read_scores(returned, input_size)
