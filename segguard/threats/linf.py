"""The L∞ threat: every value may change by at most `epsilon`."""

from typing import Annotated

import numpy as np
from pydantic import Field

from segguard.config.base import one_or_more
from segguard.threats.base import CleanSample, Perturbation, Threat

Epsilon = Annotated[int, Field(ge=1, le=255)]
EPSILONS = (1, 2, 4, 8, 16)


class LinfThreat(Threat):
    kind = "linf"
    is_thread_safe = True
    supports_universal = True
    requires_full_precision = True

    epsilon: Annotated[tuple[Epsilon, ...], Field(min_length=1), one_or_more(Epsilon)]
    """The maximum change of any value, in 255ths of its range. `cloak` tries each of a list; others use the largest."""

    def describe(self) -> str:
        return f"L∞ noise, epsilon {', '.join(map(str, self.epsilon))}"

    def ladder(self) -> list[Threat]:
        return [self.model_copy(update={"epsilon": (epsilon,)}) for epsilon in EPSILONS]

    def excess(self, perturbation: Perturbation, sample: CleanSample) -> str | None:
        norm, epsilon = perturbation.linf_norm, max(self.epsilon)
        max_change = sample.pixel_format.compute_max_change(epsilon)
        return f"its L∞ norm is {norm}, but epsilon={epsilon} allows {max_change}" if norm > max_change else None

    def project(self, image: np.ndarray, sample: CleanSample) -> np.ndarray:
        clean, max_change = sample.image.astype(np.int32), sample.pixel_format.compute_max_change(max(self.epsilon))
        return np.clip(image, clean - max_change, clean + max_change).astype(sample.image.dtype)
