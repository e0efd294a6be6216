"""One clean sample on a device, and a perturbation of it. Attacks get copies, so they cannot alter either."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from segguard.attacks.base import Edit, compute_change_mask, gather_colors, painted
from segguard.metrics.objects import ObjectSet
from segguard.threats import CleanSample, Perturbation, RenderParameters
from segguard.utils.pixel_format import RGB8, PixelFormat


@dataclass(frozen=True)
class Sample:
    """The label maps have the smallest type that fits, since a whole batch of them stays on the device."""

    image: Tensor  # H×W×C values
    ground_truth: Tensor  # H×W; -1 where ignored, and the clean prediction where there is no annotation
    prediction: Tensor  # H×W, for the clean image
    frame: CleanSample  # on the host, for the threat
    host_ground_truth: np.ndarray
    objects: ObjectSet

    @property
    def name(self) -> str:
        return self.frame.name

    @property
    def size(self) -> tuple[int, int]:
        return self.image.shape[0], self.image.shape[1]

    @property
    def long_ground_truth(self) -> Tensor:
        """A new int64 copy of `ground_truth`."""
        return self.ground_truth.long()

    @property
    def long_prediction(self) -> Tensor:
        """A new int64 copy of `prediction`."""
        return self.prediction.long()


class DevicePerturbation(Perturbation):
    """A perturbation that is measured on the sample's device. `image` is copied to the host only if it is read."""

    def __init__(self, sample: Sample, adversarial: Tensor | Edit, parameters: RenderParameters | None = None) -> None:
        self.clean, self.parameters = sample.frame.image, parameters
        self._clean_tensor, self._max_value = sample.image, sample.frame.pixel_format.max_value
        if isinstance(adversarial, Edit):
            self.tensor = painted(sample.image, *adversarial)
            is_changed = compute_change_mask(
                gather_colors(self.tensor, adversarial.pixels), gather_colors(sample.image, adversarial.pixels)
            )
            self._mask = is_changed.new_zeros(sample.prediction.numel()).index_copy_(0, adversarial.pixels, is_changed)
        else:
            self.tensor = adversarial.to(sample.image.device, copy=True, memory_format=torch.contiguous_format)
            self._mask = compute_change_mask(self.tensor, sample.image).flatten()
        self.mask = self._mask.view(sample.size).cpu().numpy()

    @classmethod
    def from_array(
        cls, sample: Sample, image: np.ndarray, recipe: RenderParameters | None = None
    ) -> DevicePerturbation:
        return cls(sample, torch.from_numpy(np.require(image, requirements=["C", "W"])), recipe)

    @cached_property
    def image(self) -> np.ndarray:  # type: ignore[override]
        return self.tensor.cpu().numpy()

    @cached_property
    def linf_norm(self) -> int:
        return int((self.tensor.maximum(self._clean_tensor) - self.tensor.minimum(self._clean_tensor)).max())

    @cached_property
    def packed(self) -> tuple[np.ndarray, np.ndarray]:
        return np.packbits(self.mask), gather_colors(self.tensor, self._mask.nonzero()[:, 0]).cpu().numpy()

    def describe_range_error(self) -> str | None:
        """Describe values outside the pixel format's range, which a type wider than 8 bits can contain."""
        if self.tensor.dtype == torch.uint8:
            return None
        minimum, maximum = torch.stack(self.tensor.aminmax()).tolist()
        is_valid = minimum >= 0 and maximum <= self._max_value
        return None if is_valid else f"its values span {minimum} to {maximum}, but the range is 0 to {self._max_value}"


def make_frame(
    name: str,
    image: np.ndarray,
    prediction: np.ndarray,
    annotation: np.ndarray | None,
    num_classes: int,
    critical_classes: Sequence[int],
    pixel_format: PixelFormat,
) -> CleanSample:
    """Describe a clean image for its threat. This uses no device, so any thread may call it."""
    ground_truth = prediction if annotation is None else annotation
    protected = np.zeros(ground_truth.shape, bool)
    for class_index in critical_classes:
        protected |= ground_truth == class_index
    areas = np.bincount(prediction.ravel(), minlength=num_classes)
    image, prediction, areas, protected = map(_view_read_only, (image, prediction, areas, protected))
    annotation = None if annotation is None else _view_read_only(annotation)
    return CleanSample(name, image, prediction, areas, protected, pixel_format, annotation)


def make_sample(
    name: str,
    image: Tensor,
    prediction: Tensor,
    ground_truth: Tensor | None,
    num_classes: int,
    critical_classes: Sequence[int] = (),
    objects: ObjectSet | None = None,
    pixel_format: PixelFormat = RGB8,
) -> Sample:
    """Gather an image, the model's prediction for it and its annotation, all on one device."""
    prediction = compact_labels(prediction, num_classes)
    ground_truth = prediction if ground_truth is None else ground_truth.short()
    host_image, host_prediction, host_ground_truth = (
        values.cpu().numpy() for values in (image, prediction, ground_truth)
    )
    annotation = None if ground_truth is prediction else host_ground_truth
    frame = make_frame(name, host_image, host_prediction, annotation, num_classes, critical_classes, pixel_format)
    return Sample(image, ground_truth, prediction, frame, host_ground_truth, objects or ObjectSet())


def compact_labels(labels: Tensor, num_classes: int) -> Tensor:
    return labels.to(torch.uint8 if num_classes <= 256 else torch.int16)


def _view_read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
