"""The L0 threat: a limited number of pixels may take any color."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from segguard.config.base import ANY_CASE, UnitFraction, create_key_error, parse_integer
from segguard.threats.base import CleanSample, Perturbation, Threat
from segguard.utils import limits

SPARSITIES = (0.00002, 0.00005, 0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05)
PIXEL_COUNTS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000)


def compute_max_pixel_count(fraction: float, area: int) -> int:
    """Round `fraction` of `area` down exactly: 0.29 of 100 is 29, where floating point gives 28."""
    return math.floor(Fraction(str(fraction)) * int(area))


class SparseThreat(Threat):
    kind = "sparse"
    is_thread_safe = True
    supports_universal = True
    suite = ("noise", "auto", "segpar")

    sparsity: UnitFraction | None = None
    """The fraction of an image's pixels that may change."""
    pixels: Annotated[int, Field(ge=0, le=limits.MAX_IMAGE_PIXELS), BeforeValidator(parse_integer)] | None = None
    """The number of pixels that may change, instead of `sparsity`."""
    class_sparsity: UnitFraction | None = None
    """The fraction of each class that may change. Defaults to `sparsity`; with `pixels` or `universal`, to 1."""
    class_area_source: Annotated[Literal["ground_truth", "prediction"], ANY_CASE] = "ground_truth"
    """The label map that `class_sparsity` applies to. With `prediction`, the budget depends on the model."""

    @model_validator(mode="before")
    @classmethod
    def _set_default_class_sparsity(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("class_sparsity") is None and "sparsity" in values:
            is_universal = TypeAdapter(bool).validate_python(values.get("universal") or False)
            return values if is_universal else {**values, "class_sparsity": values["sparsity"]}
        return values

    @model_validator(mode="after")
    def _validate_required_keys(self) -> SparseThreat:
        if (self.sparsity is None and self.pixels is None) or self.queries is None:
            raise ValueError("a budget needs sparsity and queries, as in {sparsity: 0.01, queries: 100}.")
        if self.universal and self.class_sparsity not in (None, 1):
            message = (
                "universal pixels stay in place whichever class is behind them, so no class cap applies. Remove it."
            )
            raise create_key_error("class_sparsity", message)
        return self

    @property
    def is_zero(self) -> bool:
        return not (self.sparsity or self.pixels)

    @property
    def has_ground_truth_caps(self) -> bool:
        has_caps = self.class_sparsity not in (None, 1) and not self.is_zero
        return has_caps and self.class_area_source == "ground_truth"

    def describe(self) -> str:
        if self.sparsity is None:
            total = f"{self.pixels:,} pixel{'' if self.pixels == 1 else 's'}"
        else:
            total = f"{100 * self.sparsity:.3g}% of pixels"
        return total if self.class_sparsity is None else f"{total}, {100 * self.class_sparsity:.3g}% of each class"

    def ladder(self) -> list[Threat]:
        """A `class_sparsity` that differs from `sparsity` is kept."""
        if self.sparsity is None:
            return [self.model_copy(update={"pixels": count}) for count in PIXEL_COUNTS]
        keys = ["sparsity", "class_sparsity"] if self.class_sparsity == self.sparsity else ["sparsity"]
        return [self.model_copy(update=dict.fromkeys(keys, sparsity)) for sparsity in SPARSITIES]

    def compute_pixel_limits(self, class_areas: Sequence[int] | np.ndarray) -> tuple[int, np.ndarray]:
        class_fraction = 1 if self.class_sparsity is None else self.class_sparsity
        class_limits = np.array([compute_max_pixel_count(class_fraction, area) for area in class_areas])
        total = compute_max_pixel_count(self.sparsity or 0, sum(class_areas)) if self.pixels is None else self.pixels
        return min(total, int(class_limits.sum())), class_limits

    def excess(self, perturbation: Perturbation, sample: CleanSample) -> str | None:
        cap_classes, areas = self.get_cap_classes(sample)
        total_limit, class_limits = self.compute_pixel_limits(areas)
        if len(perturbation.pixels) > total_limit:
            return f"it changed {len(perturbation.pixels)} pixels, of {total_limit} allowed"
        counts = np.bincount(cap_classes[perturbation.pixels].astype(int) % len(areas), minlength=len(areas))
        for index in np.flatnonzero(counts > class_limits):
            scope = f"pixels of class {index}" if index < len(sample.class_areas) else "ignored pixels"
            return f"it changed {counts[index]} {scope}, of {class_limits[index]} allowed"
        return None

    def project(self, image: np.ndarray, sample: CleanSample) -> np.ndarray:
        """Keep the largest changes within each class's limit and the total limit."""
        cap_classes, areas = self.get_cap_classes(sample)
        total_limit, class_limits = self.compute_pixel_limits(areas)
        clean, attacked = (values.reshape(-1, image.shape[2]) for values in (sample.image, image))
        pixels = Perturbation(sample.image, image).pixels
        distances = np.abs(attacked[pixels].astype(np.int32) - clean[pixels]).sum(axis=1)
        pixels = pixels[np.argsort(-distances, kind="stable")]
        classes = cap_classes[pixels]
        is_within_limit = np.ones(len(pixels), bool)
        for class_index in np.unique(classes):
            is_within_limit[np.flatnonzero(classes == class_index)[class_limits[class_index] :]] = False
        selected_pixels = pixels[is_within_limit][:total_limit]
        projected = clean.copy()
        projected[selected_pixels] = attacked[selected_pixels]
        return projected.reshape(image.shape)
