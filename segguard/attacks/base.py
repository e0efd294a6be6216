"""The contract between an attack and the engine.

An attack is a generator. It yields one query at a time and is sent the response; it has no reference to the model.

    Query              Response
    H×W×C values        H×W labels
    Edit               labels on `task.view.grid`; its cost is that of the network alone
    InputImage         the same, for a dense perturbation
    Gradient           Slope
    InputGradient      InputSlope; its cost is that of the network alone
    None               None; a barrier for the images of a cohort, which counts as no query
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from segguard.attacks.regions import Regions
from segguard.models.inference.view import View
from segguard.threats import CleanSample, RenderParameters
from segguard.utils.pixel_format import PixelFormat

MIOU = 0  # the index of a search's first objective; each later one is the IoU of one class of `Task.focus`
MAX_ZERO_GRADIENT_FRACTION = 0.5  # of an image's white-box queries; with more, its result is invalid


class Edit(NamedTuple):
    """A sparse perturbation: n distinct row-major `pixels` of the clean image, set to n×C integer `colours`."""

    pixels: Tensor
    colours: Tensor


class InputImage(NamedTuple):
    """A float h×w×C image of levels at `view.input_size`."""

    image: Tensor


class Gradient(NamedTuple):
    """A white-box query: the gradient of `loss`, a function of class×H×W logits, at a float H×W×C image."""

    image: Tensor
    loss: Callable[[Tensor], Tensor]


class Slope(NamedTuple):
    """The response to a `Gradient`."""

    loss: Tensor
    gradient: Tensor


class InputGradient(NamedTuple):
    """A `Gradient` at the network's resolution: `image` has `view.input_size`, and the logits are on `view.grid`."""

    image: Tensor
    loss: Callable[[Tensor], Tensor]


class InputSlope(NamedTuple):
    """The response to an `InputGradient`."""

    loss: Tensor
    gradient: Tensor
    logits: Tensor


# An attack's result: H×W×C values, an edit, the threat's own parameters, or a function that returns one of those.
Proposal = Tensor | Edit | RenderParameters | Callable[[], Tensor | Edit]
Query = Tensor | Edit | InputImage | Gradient | InputGradient
Search = Generator[Query | None, Any]


class TargetObject(NamedTuple):
    """An annotated object that the model detects on the clean image."""

    class_index: int
    pixels: Tensor  # row-major indices
    min_true_positives: int  # with fewer true-positive pixels, it is missed
    object_index: int  # among all the objects of the image


class Extra(NamedTuple):
    """A further adversarial example for the worst case, which may have one class as its `target`."""

    image: Proposal
    target: int | None = None
    epsilon: int | None = None  # for `cloak`: the L∞ bound within which it hides the class
    # For `hide`: the example is skipped if the model misses this object in an earlier one with no more pixels.
    hidden_object: TargetObject | None = None


@dataclass
class Task:
    """One image to attack, and the attack's results for it."""

    image: Tensor  # H×W×C values
    regions: Regions
    view: View
    budget: Any  # the scenario's threat model, of the kind that the attack declares
    frame: CleanSample  # the argument of `budget.project`
    queries: int  # remaining, in this round and all later ones
    generator: torch.Generator  # for random numbers on the device
    rng: np.random.Generator  # for random numbers on the host
    focus: tuple[int, ...] = ()  # the target classes, which are attacked one at a time
    objects: tuple[TargetObject, ...] = ()
    min_object_area: int = 1  # in the file's pixels, for a predicted region to count as a false positive
    background: int | None = None
    truth: Tensor | None = None  # the ground truth, for white-box attacks only; negative where ignored
    shared: dict[str, Any] = field(default_factory=dict)  # common to all images of a cohort
    previous_queries: int = 0  # before the last suspension point, without the clean query
    state: dict[str, Tensor] = field(default_factory=dict)  # stored at a suspension point; keep it small and current
    peer_states: tuple[dict[str, Tensor], ...] = ()  # of some other images, at the last suspension point
    round_queries: int = 0  # of `queries`, those before the next suspension point

    best: Any = field(init=False)  # a `Proposal`: the best adversarial example so far, always within the budget
    extras: list[Extra] = field(init=False, default_factory=list)
    reverted: list[Tensor] = field(init=False, default_factory=list)  # labels that each step restored to the clean one
    untried_objects: list[int] = field(init=False, default_factory=list)  # each `object_index` that got no query

    def __post_init__(self) -> None:
        self.best = self.image

    @property
    def pixel_format(self) -> PixelFormat:
        return self.frame.pixel_format

    @cached_property
    def protected(self) -> Tensor:
        """The H×W mask of pixels that a patch may not cover."""
        return torch.tensor(self.frame.protected_mask, device=self.image.device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.image.device)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.image.device)

    def corners(self, count: int) -> Tensor:
        """Draw `count` extreme colors, which are the corners of the color cube."""
        return self.create_extreme_colors(self.uniform(count, self.pixel_format.channel_count) < 0.5)

    def create_extreme_colors(self, is_maximum: Tensor) -> Tensor:
        """Return values that are the maximum where `is_maximum` is true, and 0 elsewhere."""
        return is_maximum.to(self.image.dtype) * self.pixel_format.max_value


def painted(image: Tensor, pixels: Tensor, colours: Tensor) -> Tensor:
    """Return a copy of `image` with the row-major `pixels` set to n×C `colours`."""
    return image.flatten(0, 1).index_copy(0, pixels, colours).view(image.shape)


def gather_colors(image: Tensor, pixels: Tensor) -> Tensor:
    return image.flatten(0, 1).index_select(0, pixels)


def compute_change_mask(image: Tensor, clean: Tensor) -> Tensor:
    """Return the H×W mask of pixels that differ in any channel."""
    return reduce(torch.bitwise_or, (image != clean).unbind(-1))  # faster than any() over channels
