"""A universal perturbation: one pattern that is applied, unchanged, to every image of one size."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from segguard.threats.base import Threat
from segguard.threats.linf import LinfThreat
from segguard.threats.patch import PatchThreat
from segguard.threats.sparse import SparseThreat
from segguard.utils.pixel_format import PixelFormat


@dataclass(frozen=True)
class UniversalPattern:
    values: np.ndarray  # H×W×C int32: the colors of the pixels of `mask` or, without one, signed offsets
    mask: np.ndarray | None = None  # H×W
    train_groups: Sequence[str] = ()  # the names of the sequences and images on which it was fitted
    fit_seconds: float = 0.0
    search_path: str | None = None  # the inference mode of the fit

    @cached_property
    def sha256(self) -> str:
        mask_bytes = b"" if self.mask is None else self.mask.tobytes()
        return hashlib.sha256(self.values.tobytes() + mask_bytes).hexdigest()

    def apply(self, clean: np.ndarray, pixel_format: PixelFormat, is_excluded: np.ndarray | bool = False) -> np.ndarray:
        """Return the perturbed image. The pixels of the H×W mask `is_excluded` keep their clean values."""
        is_changed = ~np.asarray(is_excluded) & (True if self.mask is None else self.mask)
        values = (clean + self.values).clip(0, pixel_format.max_value) if self.mask is None else self.values
        return np.where(np.expand_dims(is_changed, -1), values, clean).astype(clean.dtype)

    def project(self, budget: Threat, pixel_format: PixelFormat) -> UniversalPattern:
        """Reduce the pattern to `budget`. Unlike `Threat.project`, this depends on no image."""
        if isinstance(budget, LinfThreat):
            max_change = pixel_format.compute_max_change(max(budget.epsilon))
            return replace(self, values=self.values.clip(-max_change, max_change))
        assert self.mask is not None and isinstance(budget, SparseThreat | PatchThreat)
        rows, columns = np.nonzero(self.mask)
        if isinstance(budget, PatchThreat):
            side = budget.compute_side_length(self.mask.shape)
            top, left = rows.min(initial=len(self.mask)), columns.min(initial=self.mask.shape[1])
            retained = np.flatnonzero((rows < top + side) & (columns < left + side))
        else:
            count = min(budget.compute_pixel_limits([self.mask.size])[0], len(rows))
            retained = np.arange(count) * len(rows) // max(count, 1)
        mask = np.zeros_like(self.mask)
        mask[rows[retained], columns[retained]] = True
        return replace(self, values=self.values * mask[..., None], mask=mask)
