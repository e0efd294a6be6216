"""The inputs of a rule: one scenario's metrics as functions of per-image counts, so that they can be resampled."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from segguard.metrics.confidence import Estimate, estimate_metric
from segguard.metrics.iou import compute_iou, compute_miou, find_zero_iou_classes
from segguard.results.report import (
    ClassMean,
    CleanMetrics,
    ComparedCounts,
    IouCounts,
    ScenarioResult,
    TrackMetrics,
    WorstCase,
    WorstCaseSet,
)

ANNOTATED, DETECTED, MISSED = range(3)  # the columns of `ObjectMetrics.counts`


@dataclass(frozen=True)
class PooledMetric:
    """A metric as a function of counts that are summed over images."""

    function: Callable[..., np.ndarray]
    counts: tuple[np.ndarray, ...]  # the arguments of `function`, by image
    worst_possible: float = 0.0  # the bound that no attack can exceed
    change: tuple[float, float] | None = None  # for a difference: its two operands
    clean_change: tuple[float, float] | None = None  # for a regression: the two models' clean values
    object_count: int | None = None  # if the metric is a fraction of that many objects

    @classmethod
    def from_ratio(cls, numerators: np.ndarray, denominators: np.ndarray, worst_possible: float = 0.0) -> PooledMetric:
        """Return the sum of `numerators` divided by the sum of `denominators`, which is how an IoU is computed."""
        return cls(compute_iou, (np.stack([numerators, denominators], axis=-1),), worst_possible)

    @classmethod
    def from_objects(cls, numerators: np.ndarray, totals: np.ndarray, worst_possible: float = 0.0) -> PooledMetric:
        """Return the fraction of the objects in `totals` that `numerators` counts."""
        return replace(cls.from_ratio(numerators, totals, worst_possible), object_count=int(totals.sum()))

    @classmethod
    def from_value(cls, value: float, worst_possible: float) -> PooledMetric:
        """Return a metric that is no function of sums, such as a maximum, and so cannot be resampled."""
        return cls(partial(np.array, value), (), worst_possible)

    @property
    def value(self) -> float:
        """The metric over all images, or NaN where it is undefined."""
        return float(self.function(*(counts.sum(axis=0) for counts in self.counts)))

    def estimate_error(self, sequences: Sequence[str | None]) -> Estimate:
        """Return the value with its sampling error. `sequences` has an entry for each image of `counts`."""
        value_range = (-1.0, 1.0) if self.change else (0.0, max(1.0, self.worst_possible))
        estimate = estimate_metric(self.function, self.counts, sequences)
        return replace(estimate, value_range=value_range, trial_count=self.object_count)

    def subtract(self, other: PooledMetric) -> PooledMetric:
        """Return the paired difference of two metrics that have one argument each."""

        def compute_difference(minuend_counts: np.ndarray, subtrahend_counts: np.ndarray) -> np.ndarray:
            return self.function(minuend_counts) - other.function(subtrahend_counts)

        max_difference = self.value - other.worst_possible
        return PooledMetric(compute_difference, self.counts + other.counts, max_difference, (self.value, other.value))


@dataclass(frozen=True)
class ModelMetrics:
    """One model's metrics in one scenario, over all images or one slice. A `class_name` of None selects the mIoU."""

    worst_case: WorstCase
    clean_iou: Mapping[str, float | None]
    clean_miou: float
    always_included: np.ndarray  # masks the classes that stay in the mean under every attack
    assumed_missed: np.ndarray | int = 0  # by image: additional objects that count as missed

    @classmethod
    def from_result(
        cls, result: ScenarioResult | WorstCaseSet, slice_name: str | None, clean: CleanMetrics, class_mean: ClassMean
    ) -> ModelMetrics:
        worst_case = result.worst_case
        if slice_name:
            worst_case = slice_result = result.slices[slice_name]
            clean = CleanMetrics(miou=slice_result.clean_miou, iou=slice_result.clean_iou)
        always_included = np.array([value == 0 for value in clean.iou.values()]) & (class_mean == "clean")
        return cls(worst_case, clean.iou, clean.miou, always_included)

    def build_iou_metric(self, counts: np.ndarray, class_name: str | None) -> PooledMetric:
        """Return the IoU of `counts`, which have the shape image × class × 2."""
        if class_name is None:
            return PooledMetric(partial(compute_miou, always_included=self.always_included), (counts,))
        return PooledMetric(compute_iou, (counts[:, list(self.clean_iou).index(class_name)],))

    def get_clean_iou(self, class_name: str | None) -> float:
        return self.clean_miou if class_name is None else self.clean_iou[class_name] or 0.0

    def get_robust_iou(self, class_name: str | None) -> PooledMetric:
        counts = self.worst_case.pooled_counts if class_name is None else self.worst_case.class_counts
        return self.build_iou_metric(np.array(counts), class_name)

    def get_clean_recall(self, class_name: str | None) -> PooledMetric:
        """Return the fraction of the annotated objects that are detected in the clean images."""
        counts = self._get_object_counts(class_name)
        return PooledMetric.from_objects(counts[:, DETECTED], counts[:, ANNOTATED])

    def get_robust_recall(self, class_name: str | None) -> PooledMetric:
        """Return the fraction of the annotated objects that are detected, and missed under no attack."""
        counts = self._get_object_counts(class_name)
        return PooledMetric.from_objects(counts[:, DETECTED] - counts[:, MISSED], counts[:, ANNOTATED])

    def get_missed_fraction(self, class_name: str | None) -> PooledMetric:
        """Return the fraction of the detected objects that are missed under some attack."""
        counts = self._get_object_counts(class_name)
        return PooledMetric.from_objects(counts[:, MISSED], counts[:, DETECTED], worst_possible=1.0)

    def _get_object_counts(self, class_name: str | None) -> np.ndarray:
        counts = np.array(self.worst_case.objects[str(class_name)].counts)
        counts[:, MISSED] += self.assumed_missed
        return counts


@dataclass(frozen=True)
class ComparedMetrics:
    """One side of a regression rule. A `class_name` of None selects the mIoU."""

    counts: ComparedCounts
    classes: list[str]
    class_mean: ClassMean
    assumed_missed: np.ndarray | int = 0  # by image: additional objects that count as missed

    def get_clean_iou(self, class_name: str | None) -> float:
        return float(np.nan_to_num(self._build_iou_metric(self.counts.clean_counts, class_name).value))

    def get_robust_iou(self, class_name: str | None) -> PooledMetric:
        counts = self.counts.pooled_counts if class_name is None else self.counts.class_counts
        return self._build_iou_metric(counts, class_name)

    def get_clean_recall(self, class_name: str | None) -> float:
        counts = np.array(self.counts.object_counts[str(class_name)])
        return PooledMetric.from_ratio(counts[:, DETECTED], counts[:, ANNOTATED]).value

    def get_robust_recall(self, class_name: str | None) -> PooledMetric:
        counts = np.array(self.counts.object_counts[str(class_name)])
        robust_counts = counts[:, DETECTED] - counts[:, MISSED] - self.assumed_missed
        return PooledMetric.from_ratio(robust_counts, counts[:, ANNOTATED])

    def _build_iou_metric(self, counts: IouCounts, class_name: str | None) -> PooledMetric:
        if class_name is not None:
            return PooledMetric(compute_iou, (np.array(counts)[:, self.classes.index(class_name)],))
        is_zero = find_zero_iou_classes(np.sum(self.counts.clean_counts, axis=0))
        always_included = is_zero & (self.class_mean == "clean")
        return PooledMetric(partial(compute_miou, always_included=always_included), (np.array(counts),))


@dataclass(frozen=True)
class RuleInputs:
    """Everything that a rule can read."""

    current: ModelMetrics
    clean_counts: np.ndarray
    comparison: tuple[ComparedMetrics, ComparedMetrics] | None  # for a regression: the baseline and the current model
    get_cloaked_fraction: Callable[[str], PooledMetric]  # takes a class name
    get_false_positive_rate: Callable[[str], PooledMetric]  # takes a class name
    get_pessimistic_tracks: Callable[[str], TrackMetrics | None]  # in which every untried object is missed
    assumes_missed: bool = False

    def get_longest_missed_run(self, class_name: str) -> PooledMetric:
        """Return the most consecutive frames in which one object is not detected, or is missed under attack."""
        tracks = self.current.worst_case.objects[class_name].tracks
        if self.assumes_missed:
            tracks = self.get_pessimistic_tracks(class_name)
        if tracks is None:
            return PooledMetric.from_value(math.nan, math.nan)
        return PooledMetric.from_value(tracks.robust.frames, worst_possible=tracks.max_frames)

    def get_clean_iou(self, class_name: str | None) -> PooledMetric:
        return self.current.build_iou_metric(self.clean_counts, class_name)

    def assume_missed(self, object_counts: np.ndarray) -> RuleInputs:
        """Return the inputs with `object_counts` additional missed objects, by image, for the current model."""
        if self.comparison:
            baseline, current = self.comparison
            return replace(self, comparison=(baseline, replace(current, assumed_missed=object_counts)))
        return replace(self, current=replace(self.current, assumed_missed=object_counts), assumes_missed=True)
