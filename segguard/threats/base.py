"""The interface of a threat model: validate an image against the budget, project one into it, and describe it."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, model_validator

from segguard.config.base import Queries, Section, create_key_error
from segguard.utils.pixel_format import RGB8, PixelFormat

RenderParameters = dict[str, Any]  # from which a threat renders an image; stored instead of its pixels


@dataclass(frozen=True)
class CleanSample:
    """The clean image against which a budget is measured."""

    name: str
    image: np.ndarray  # H×W×C values
    prediction: np.ndarray  # H×W
    class_areas: np.ndarray  # the pixel count of each class in `prediction`
    protected_mask: np.ndarray  # H×W, true where the ground truth is a critical class
    pixel_format: PixelFormat = RGB8
    annotation: np.ndarray | None = None  # H×W, -1 where ignored; None if the data set has no masks
    sequence: str | None = None  # its video sequence

    @cached_property
    def annotated_areas(self) -> np.ndarray:
        """The pixel count of each class in `annotation`, followed by that of the ignored pixels."""
        assert self.annotation is not None
        return np.roll(np.bincount(self.annotation.ravel() + 1, minlength=len(self.class_areas) + 1), -1)


class Perturbation:
    """An attacked image and the clean image from which it was made."""

    def __init__(self, clean: np.ndarray, image: np.ndarray, parameters: RenderParameters | None = None) -> None:
        self.clean, self.image, self.parameters = clean, image, parameters

    @cached_property
    def mask(self) -> np.ndarray:
        """H×W, true where a pixel differs in any channel."""
        return reduce(np.logical_or, np.moveaxis(self.image != self.clean, 2, 0))  # faster than any() over channels

    @cached_property
    def pixels(self) -> np.ndarray:
        """The row-major indices of the changed pixels."""
        return np.flatnonzero(self.mask)

    @cached_property
    def pixel_count(self) -> int:
        """The L0 norm, in pixels."""
        return int(np.count_nonzero(self.mask))

    @cached_property
    def linf_norm(self) -> int:
        """The largest absolute change of a value."""
        return int((np.maximum(self.image, self.clean) - np.minimum(self.image, self.clean)).max())

    @cached_property
    def packed(self) -> tuple[np.ndarray, np.ndarray]:
        """The mask as packed bits, and the changed pixels' n×C colors."""
        return np.packbits(self.mask), self.image.reshape(-1, self.image.shape[2]).take(self.pixels, axis=0)


class Threat(Section):
    """A scenario's `budget`: what an attack may change in each image, and how often it may query the model."""

    kind: ClassVar[str]  # what an attack declares as its `threat`
    suite: ClassVar[tuple[str, ...]] = ("noise", "auto")  # for a scenario that lists no attacks
    is_transferable: ClassVar[bool] = True  # its perturbations are stored as pixels, which another run can apply
    requires_full_precision: ClassVar[bool] = False  # half precision would round its perturbations to zero
    protects_critical_classes: ClassVar[bool] = False  # it reads `CleanSample.protected_mask`
    supports_universal: ClassVar[bool] = False  # `UniversalPattern` can represent its perturbations
    is_thread_safe: ClassVar[bool] = False  # its methods may run in several threads at once

    queries: Queries | None = None
    """Model calls per image and attack, the clean one included."""
    universal: bool = Field(default=False, exclude_if=lambda universal: not universal)
    """Fit one perturbation on some images, with `queries` in all, and score it unchanged on the others."""

    @model_validator(mode="after")
    def _validate_universal(self) -> Threat:
        if self.universal and not self.supports_universal:
            raise create_key_error("universal", "universal needs a budget of sparsity, pixels, epsilon or patch.")
        if self.universal and self.is_zero:
            raise create_key_error("universal", "the budget is zero, so there is no universal perturbation to fit.")
        return self

    @abstractmethod
    def describe(self) -> str:
        """Return a short description of the budget, for a heading."""

    @abstractmethod
    def excess(self, perturbation: Perturbation, sample: CleanSample, /) -> str | None:
        """Describe how `perturbation` exceeds the budget, or return None if it does not."""

    def project(self, image: np.ndarray, sample: CleanSample, /) -> np.ndarray:
        """Return the image within the budget that is nearest to `image`. Required if `is_transferable`."""
        raise NotImplementedError(f"a {self.kind} budget takes parameters, not images")

    def render(self, parameters: RenderParameters, clean: np.ndarray, pixel_format: PixelFormat) -> np.ndarray:
        """Apply `parameters` to the `clean` image. Required only for a threat that stores parameters."""
        raise NotImplementedError(f"a {self.kind} budget takes images, not parameters")

    def validate_pixel_format(self, pixel_format: PixelFormat) -> None:
        """Raise an `InputError` if the budget is undefined for images in `pixel_format`."""

    def expand_attack(self, attack: str) -> list[dict[str, Any]] | None:
        """Return the entries of `attacks` that replace the name `attack`, or None to keep it."""
        return None

    def ladder(self) -> list[Threat]:
        """Return the budgets among which `calibrate` selects, in ascending order."""
        return [self]

    def compute_pixel_limits(self, class_areas: Sequence[int] | np.ndarray) -> tuple[int, np.ndarray]:
        """Return the maximum number of changed pixels in total, and in each class of `class_areas`."""
        return int(np.sum(class_areas)), np.asarray(class_areas)

    @property
    def has_ground_truth_caps(self) -> bool:
        """Whether its class caps apply to the annotated classes, where there are masks, and not the predicted ones."""
        return False

    def get_cap_classes(self, sample: CleanSample) -> tuple[np.ndarray, np.ndarray]:
        """Return the class whose cap each pixel counts against, in row-major order, and the classes' areas.

        Ignored pixels form one more class, whose index -1 selects the last area.
        """
        if self.has_ground_truth_caps and sample.annotation is not None:
            return sample.annotation.ravel(), sample.annotated_areas
        return sample.prediction.ravel(), sample.class_areas

    def allows_changes(self, sample: CleanSample) -> bool:
        """Return whether any pixel of `sample` may change."""
        return self.compute_pixel_limits(self.get_cap_classes(sample)[1])[0] > 0

    @property
    def is_zero(self) -> bool:
        """Whether the policy explicitly sets a budget of zero."""
        return False
