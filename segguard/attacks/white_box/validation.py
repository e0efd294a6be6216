"""Selecting a backward mode whose gradient predicts the model's real response.

For any continuous model, the gradient integrated along a segment equals the finite difference between its ends. A
gradient that is zero, NaN, misplaced, or that covers only a part of the model, does not.
"""

import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

import torch
import torch.nn.functional as F
from numpy.polynomial.legendre import leggauss
from torch import Tensor
from torch.overrides import TorchFunctionMode

from segguard.errors import RunError
from segguard.models.base import Model
from segguard.models.inference.fast_path import EXACT_MODE, FastPath
from segguard.models.inference.gradients import BackwardMode, get_operation_name
from segguard.models.inference.pipeline import get_size
from segguard.models.inference.runtime import is_out_of_memory


class ProbeSettings(NamedTuple):
    amplitude: int  # of the noise, in levels
    block_side: int  # of the noise, in input pixels; blocks pass a median or JPEG
    node_count: int  # gradients taken along it


# Tried until one shows a valid gradient. More nodes serve a strongly nonlinear model, coarser noise a quantizing one.
PROBE_SETTINGS = ProbeSettings(2, 4, 2), ProbeSettings(2, 4, 8), ProbeSettings(8, 8, 8), ProbeSettings(16, 8, 8)
REGION_SIDE = 16  # in input pixels; a region of this size without any gradient is tested on its own
MIN_AGREEMENT, MAX_AGREEMENT = 0.8, 2  # the predicted response to noise, over the real one
SUFFICIENT_AGREEMENT = 0.9  # no other mode is tried once one reaches this
MIN_ASCENT_EFFECT = 0.2  # the real response to a step along the gradient, over the predicted one
MIN_ASCENT_BLOCKS = 16
MAX_UNCOVERED_RESPONSE = 0.02  # to noise in the regions without a gradient, as a fraction of the whole response
NOISE_SEED = 0

# Calls that may lose a gradient, the likeliest cause first.
_SUSPECT_OPERATIONS = ("numpy", "__array", "tolist", "argmax", "register_hook", "sign", "sqrt", "detach", "round")
_LIBRARY_DIRECTORIES = (Path(torch.__file__).parent, Path(__file__).parents[2])  # torch and segguard


class InvalidGradientError(RunError):
    """No backward mode gives a usable gradient. The message is the cause."""


class _UnusableGradientError(InvalidGradientError):
    """The gradient explains the response to noise and still fails, so coarser noise could only conceal the fault."""


def select_backward_mode(model: Model, images: Sequence[Tensor]) -> BackwardMode:
    """Return the mode whose gradient agrees best with finite differences on all of the H×W×channels `images`."""
    agreements: dict[BackwardMode, float] = {}
    causes = []
    for mode in get_args(BackwardMode):
        try:
            agreements[mode] = min(_GradientProbe(model, mode, image).measure_agreement() for image in images)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            causes.append(_describe_error(error, model, images[0]))
        if agreements.get(mode, 0) >= SUFFICIENT_AGREEMENT:
            break
    if not agreements:
        raise InvalidGradientError(causes[0])
    return max(agreements, key=agreements.__getitem__)


class _GradientProbe:
    """One backward mode on one image, in fp32."""

    def __init__(self, model: Model, mode: BackwardMode, image: Tensor) -> None:
        self._path = FastPath(model, EXACT_MODE, image, mode)
        self._view = model.get_view(get_size(image), image.device)
        self._input = self._view.resize_image(image)
        self._generator = torch.Generator().manual_seed(NOISE_SEED)

    def measure_agreement(self) -> float:
        """Return the fraction of the model's response to noise that the gradient explains, or raise."""
        errors = []
        for settings in PROBE_SETTINGS:
            try:
                return self._validate_gradient(*settings)
            except InvalidGradientError as error:
                errors.append(error)
                if isinstance(error, _UnusableGradientError) and settings.node_count == PROBE_SETTINGS[-1].node_count:
                    break
        raise errors[0]

    def _validate_gradient(self, amplitude: float, block_side: int, node_count: int) -> float:
        pixel_format = self._view.pixel_format
        amplitude *= pixel_format.measure_contrast(self._input)
        center = pixel_format.quantize_levels(self._input).clamp(amplitude, 255 - amplitude)
        draws = torch.randn(_pool_blocks(center, block_side).shape, generator=self._generator).to(center.device)
        noise = amplitude * _expand_blocks(draws.sign(), block_side, center)
        response = self._compute_difference(center, noise)
        energy = float(response.square().sum())
        gradient = self._integrate_gradient(center, noise, response, node_count)
        agreement = float((gradient * noise).sum()) / energy
        if not MIN_AGREEMENT <= agreement <= MAX_AGREEMENT:
            raise InvalidGradientError(f"it predicts {agreement:.0%} of the model's response to noise")

        is_uncovered = _pool_blocks(gradient.abs(), REGION_SIDE).sum(2, keepdim=True) == 0
        if is_uncovered.any():
            uncovered_response = self._compute_difference(
                center, noise * _expand_blocks(is_uncovered, REGION_SIDE, center)
            )
            if uncovered_response.square().sum() > MAX_UNCOVERED_RESPONSE * energy:
                raise _UnusableGradientError("it is zero or NaN in a part of the image to which the model responds")

        # A whole step along the gradient would leave the linear range, so take as many blocks as match the noise.
        block_gradients = _pool_blocks(gradient, block_side)
        fraction = energy / (amplitude * float(block_gradients.abs().sum()))
        is_taken = torch.special.ndtr(draws.flip(0, 1)) < max(fraction, MIN_ASCENT_BLOCKS / draws.numel())
        step = amplitude * _expand_blocks(block_gradients.sign() * is_taken, block_side, center)
        effect = float((self._compute_difference(center, step) * response).sum() / (gradient * step).sum())
        if effect < MIN_ASCENT_EFFECT:
            raise _UnusableGradientError(f"a step along it has {effect:.0%} of the predicted effect")
        return min(agreement, 1)

    def _compute_difference(self, center: Tensor, step: Tensor) -> Tensor:
        """Return the central difference of the logits, which keep their graph only to bypass a final activation."""
        forward, backward = (self._compute_logits(center + sign * step)[1].detach() for sign in (1, -1))
        return (forward - backward) / 2

    def _integrate_gradient(self, center: Tensor, step: Tensor, weights: Tensor, node_count: int) -> Tensor:
        """Return the mean, from `center - step` to `center + step`, of the gradient of the weighted logits."""
        gradient = torch.zeros_like(center)
        for node, node_weight in zip(*leggauss(node_count), strict=True):
            inputs, logits = self._compute_logits(center + float(node) * step)
            if not logits.requires_grad:
                raise InvalidGradientError("the output is not connected to the input")
            gradient += (
                float(node_weight) / 2 * torch.autograd.grad(logits, inputs, weights, materialize_grads=True)[0][0]
            )
        if not weights.any():
            raise InvalidGradientError("the model's output does not respond to noise")
        if not gradient.nan_to_num(0, 0, 0).any():
            raise InvalidGradientError("it is NaN" if gradient.isnan().any() else "it is zero")
        return gradient.nan_to_num(0, 0, 0)

    @torch.enable_grad()
    def _compute_logits(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        inputs = pixels[None].requires_grad_()
        return inputs, self._path.compute_grid_logits(inputs, self._view)


def _pool_blocks(values: Tensor, side: int) -> Tensor:
    """Sum h×w×channels values over square blocks."""
    return F.avg_pool2d(values.permute(2, 0, 1), side, ceil_mode=True, divisor_override=1).permute(1, 2, 0)


def _expand_blocks(values: Tensor, side: int, like: Tensor) -> Tensor:
    return values.repeat_interleave(side, 0).repeat_interleave(side, 1)[: like.shape[0], : like.shape[1]]


def _describe_error(error: Exception, model: Model, image: Tensor) -> str:
    if isinstance(error, InvalidGradientError):
        return f"{error}{_locate_suspect_operation(model, image)}"
    location = _format_location(traceback.extract_tb(error.__traceback__))
    return f"taking it raises {type(error).__name__}: {str(error).rstrip('.')}{location}"


class _SuspectOperationRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.locations: dict[str, str] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := get_operation_name(function)) in _SUSPECT_OPERATIONS:
            self.locations[name] = self.locations.get(name) or _format_location(traceback.extract_stack()[:-1])
        return function(*args, **kwargs or {})


def _locate_suspect_operation(model: Model, image: Tensor) -> str:
    with _SuspectOperationRecorder() as recorder:
        model.predict(image)
    suspects = (
        f"; the model calls `{name}`{recorder.locations[name]}"
        for name in _SUSPECT_OPERATIONS
        if recorder.locations.get(name)
    )
    return next(suspects, "")


def _format_location(frames: traceback.StackSummary | list[traceback.FrameSummary]) -> str:
    """Name the innermost line of the model's own code, which lies below the last call into a module."""
    for frame in reversed(frames):
        path = Path(frame.filename)
        if path.is_relative_to(_LIBRARY_DIRECTORIES[1]) and frame.name != "__torch_function__":
            break
        if path.is_file() and not any(map(path.is_relative_to, _LIBRARY_DIRECTORIES)):
            return f" at {path.name}:{frame.lineno}"
    return ""
