"""What the stages of `hide` have found for each object."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from segguard.attacks.base import TargetObject

STAGE_PENALTY = 0.3  # added to an object's score for each stage that it has had, when the next objects are chosen
DOUBTFUL_BUDGET_FRACTION = 0.5  # an object that took more may be detected without the help of other objects' pixels
NEAR_MISS_SCORE = 0.05  # a candidate below this is scored on the exact path


class Selection(NamedTuple):
    """One object's part of the parameters of a `SparsePerturbation`."""

    parameters: list[Tensor]
    pixel_count: int
    score: float


class Momentum(NamedTuple):
    """One object's part of the optimizer state, at the input pixels with the highest gain."""

    input_pixels: Tensor
    direction: Tensor
    gain: Tensor


@dataclass(eq=False)
class ObjectSearch:
    """What the stages so far have found for one object."""

    target: TargetObject
    box: np.ndarray  # top, left, bottom and right, in input pixels
    clean_margin: float
    stage_count: int = 0
    start: Selection | None = None  # of its next stage
    momentum: Momentum | None = None  # for its next stage, while it is detected
    lowest: Selection | None = None  # by score
    hiding: Selection | None = None  # the smallest that hid it, in the last stage in which any did
    is_confirmed: bool = False  # `hiding` had no help from other objects' pixels
    is_doubtful: bool = False  # it may have had such help, and too little of the budget is left to replace that
    fallbacks: list[Selection] = field(default_factory=list)  # larger ones, in case `hiding` fails alone
    refuted: Selection | None = None  # the last `hiding` that failed beside other objects' pixels

    def get_priority(self) -> tuple[bool, float]:
        """Order the objects that may still be detected first: untried ones, and those nearest to a score of zero."""
        is_missed = self.hiding is not None and not self.is_doubtful
        score = 0 if is_missed else abs(self.lowest.score) if self.lowest else -np.inf
        return is_missed, score + STAGE_PENALTY * self.stage_count

    def record_miss(self, hiding: Selection, is_alone: bool, max_count: int) -> None:
        if self.hiding and self.is_confirmed:
            self.fallbacks[0] = self.hiding
        self.start, self.hiding, self.momentum = hiding, hiding, None
        self.is_confirmed = is_alone
        self.is_doubtful = not is_alone and hiding.pixel_count > DOUBTFUL_BUDGET_FRACTION * max_count

    def record_detection(self, lowest: Selection, pixel_count: int, momentum: Momentum) -> None:
        """Record a stage that did not hide the object, which refutes an unconfirmed miss."""
        if self.hiding and not self.is_confirmed:
            self.refuted, self.hiding, self.lowest = self.hiding, None, lowest
        self.start, self.momentum = lowest._replace(pixel_count=pixel_count), momentum

    def get_candidates(self) -> list[Selection]:
        """Return what the exact path should try, until one hides the object."""
        candidates = list(filter(None, [self.hiding, *self.fallbacks, self.refuted]))
        if self.lowest and not NEAR_MISS_SCORE < self.lowest.score < np.inf:
            candidates.append(self.lowest)
        return sorted(candidates, key=lambda selection: selection.pixel_count)


def tabulate_objects(rows: Sequence[Sequence[ObjectSearch]], get_value: Callable[[ObjectSearch], float]) -> np.ndarray:
    """Return a B×objects table, padded with zeros."""
    table = np.zeros((len(rows), max(map(len, rows))), np.float32)
    for index, row in enumerate(rows):
        table[index, : len(row)] = list(map(get_value, row))
    return table


def enumerate_objects(rows: Sequence[Sequence[ObjectSearch]]) -> Iterator[tuple[int, int, ObjectSearch]]:
    """Yield each object with its row and region."""
    for row, searches in enumerate(rows):
        for region, search in enumerate(searches):
            yield row, region, search
