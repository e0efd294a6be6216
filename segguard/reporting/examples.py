"""The adversarial examples of the HTML report: which ones it shows, and how they share its size limit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import zip_longest

import numpy as np

from segguard.reporting.formatting import format_change, format_count, format_percent
from segguard.reporting.layers import (
    Box,
    DisplayMapping,
    EncodedLayer,
    ExampleArrays,
    LayerEncoder,
    LayerStack,
    LayerStrip,
    create_class_colors,
    encode_pattern,
)
from segguard.results.report import DetectedObject, ObjectMetrics, Report, ScenarioResult, Selection, WorstCase
from segguard.results.store import ReportImageReader
from segguard.threats import parse_budget
from segguard.utils.process import count_cpus

MAX_IMAGE_EXAMPLES, MAX_OBJECT_EXAMPLES = 12, 2_400
MAX_GALLERY_SIZE = 4
LARGE_IMAGE_PIXELS = 1_000_000  # above this, the number of whole images is halved, so that each has enough bytes
IMAGE_BYTES, CROP_BYTES, OBJECT_BYTES = 2_400_000, 1_000_000, 2_000_000  # totals, before base64 adds a third
PATTERN_BYTES = 400_000  # of each universal perturbation
MAX_LEGEND_CLASSES = 20

CROP_SIZE = (160, 240)


# Selection


@dataclass(frozen=True)
class Example:
    """One image with one stored perturbation."""

    scenario_name: str
    gallery_title: str
    caption: str
    image_index: int  # into Report.images
    selection: Selection
    class_name: str | None = None  # the class whose errors it shows


@dataclass(frozen=True)
class ObjectExample:
    """One missed object, with the stored perturbation that hides it."""

    scenario_name: str
    class_name: str
    missed: DetectedObject
    selection: Selection


@dataclass(frozen=True)
class _RankingMetric:
    """The metric by which a gallery ranks images. Rules on the same metric compare equal, and share a gallery."""

    scenario_name: str
    class_name: str | None = None  # None for mIoU
    slice_name: str | None = None
    counts_objects: bool = False
    is_attacked: bool = True
    rule_name: str | None = field(default=None, compare=False)

    @property
    def label(self) -> str:
        return f"{self.class_name} IoU" if self.class_name else "mIoU"

    @property
    def gallery_title(self) -> str:
        suffix = f", for {self.rule_name}" if self.rule_name else ""
        if self.counts_objects:
            return f"Images with the most missed {self.class_name} objects{suffix}"
        criterion = f"largest {self.label} drop" if self.is_attacked else f"lowest clean {self.label}"
        return f"Images with the {criterion}{suffix}"

    def create_example(self, caption: str, image_index: int, selection: Selection) -> Example:
        return Example(self.scenario_name, self.gallery_title, caption, image_index, selection, self.class_name)


def select_worst_images(report: Report, max_count: int) -> list[Example]:
    """Return the images that contribute most to each breached rule, in order of rank."""
    galleries = []
    for metric in dict.fromkeys(_list_ranking_metrics(report)):
        rank_images = _rank_by_missed_objects if metric.counts_objects else _rank_by_iou
        galleries.append(rank_images(report.scenarios[metric.scenario_name], metric))
    return _interleave_galleries([gallery[:MAX_GALLERY_SIZE] for gallery in galleries])[:max_count]


def select_missed_objects(report: Report, max_count: int) -> list[ObjectExample]:
    """Return the missed objects. If there are too many, prefer scenarios with rules, and then large objects."""
    examples: list[ObjectExample] = []
    for has_rules in (True, False):
        galleries = [
            list(_list_object_examples(name, scenario, class_name))
            for name, scenario in report.scenarios.items()
            if bool(scenario.rules) == has_rules
            for class_name in scenario.worst_case.objects
        ]
        examples += _interleave_galleries(galleries)
    return examples[:max_count]


def _interleave_galleries[Item](galleries: Sequence[list[Item]]) -> list[Item]:
    """Merge round-robin, so that truncating the result removes the lowest ranks of every gallery."""
    examples_by_rank = zip_longest(*galleries)
    return [example for examples in examples_by_rank for example in examples if example]


def _list_ranking_metrics(report: Report) -> Iterator[_RankingMetric]:
    """Yield the metric of each breached rule, then for each other scenario its cloaked classes or else mIoU."""
    for name, rule in report.breaches:
        class_selections = report.scenarios[name].worst_case.class_picks  # empty in reports of 0.1.0
        class_name = rule.class_name if rule.class_name in class_selections else None
        counts_missed_objects = rule.counts_objects and rule.attacked
        yield _RankingMetric(name, class_name, rule.slice, counts_missed_objects, rule.attacked, rule.rule)
    breached_scenarios = dict(report.breaches)
    for name, scenario in report.scenarios.items():
        if name not in breached_scenarios:
            cloaked_classes = {row.class_name for attack in scenario.attacks.values() for row in attack.cloaking}
            class_names = filter(cloaked_classes.__contains__, scenario.worst_case.class_picks)
            yield from [_RankingMetric(name, class_name) for class_name in class_names] or [_RankingMetric(name)]


def _rank_by_iou(scenario: ScenarioResult, metric: _RankingMetric) -> list[Example]:
    worst_case = _get_worst_case(scenario, metric.slice_name)
    image_indices = scenario.slices[metric.slice_name].members if metric.slice_name else scenario.image_indices
    image_metrics = _list_image_metrics(worst_case, metric.class_name)
    scored_examples = []
    for image_index, (selection, clean, robust) in zip(image_indices, image_metrics, strict=True):
        caption = f"{metric.label} {format_change(clean, robust)} {_describe_selection(scenario, selection)}"
        example = metric.create_example(caption, image_index, selection)
        if metric.is_attacked and selection.attack:
            scored_examples.append(((robust or 0) - (clean or 0), example))
        elif not metric.is_attacked and clean is not None:
            scored_examples.append((clean, example))
    return [example for _, example in sorted(scored_examples, key=lambda entry: entry[0])]


def _rank_by_missed_objects(scenario: ScenarioResult, metric: _RankingMetric) -> list[Example]:
    objects = _get_worst_case(scenario, metric.slice_name).objects[str(metric.class_name)]
    selections_by_image = defaultdict(list)
    for missed, selection in _sort_missed_objects(objects):
        selections_by_image[missed.image].append(selection)
    examples = []
    for image_index, selections in sorted(selections_by_image.items(), key=lambda entry: -len(entry[1])):
        detected_count = sum(detected.image == image_index for detected in objects.each)
        total = format_count(detected_count, f"{metric.class_name} object")
        cause = f"here {selections[0].attack} hides {'the largest' if selections[1:] else 'it'}"
        caption = f"{len(selections)} of {total} missed; {cause}"
        examples.append(metric.create_example(caption, image_index, selections[0]))
    return examples


def _list_object_examples(scenario_name: str, scenario: ScenarioResult, class_name: str) -> Iterator[ObjectExample]:
    for missed, selection in _sort_missed_objects(scenario.worst_case.objects[class_name]):
        yield ObjectExample(scenario_name, class_name, missed, selection)


def _get_worst_case(scenario: ScenarioResult, slice_name: str | None) -> WorstCase:
    return scenario.slices[slice_name] if slice_name else scenario.worst_case


def _list_image_metrics(
    worst_case: WorstCase, class_name: str | None
) -> list[tuple[Selection, float | None, float | None]]:
    """Return each image's worst-case selection with its clean and robust IoU, or mIoU if `class_name` is None."""
    if class_name:
        selections = worst_case.class_picks[class_name]
        return [(selection, selection.clean_iou, selection.robust_iou) for selection in selections]
    return [(selection, selection.clean_miou, selection.robust_miou) for selection in worst_case.picks]


def _describe_selection(scenario: ScenarioResult, selection: Selection) -> str:
    if selection.attack is None:
        return "with no attack"
    if scenario.changes_every_pixel:
        return f"under {selection.attack}"
    return f"under {selection.attack}, with {format_percent(selection.sparsity)} of pixels changed"


def _sort_missed_objects(objects: ObjectMetrics) -> list[tuple[DetectedObject, Selection]]:
    """Return the missed objects by descending area, each with the perturbation that hides it."""
    missed_objects = [(detected, detected.hidden_by) for detected in objects.each if detected.hidden_by]
    return sorted(missed_objects, key=lambda entry: -entry[0].area)


# Rendering


@dataclass(frozen=True)
class Panel:
    """The layers of one window of an image."""

    title: str
    window: Box  # in image coordinates
    stack: LayerStack
    outline: Box | None = None  # the crop, in image coordinates


@dataclass(frozen=True)
class RenderedExample:
    example: Example
    panels: list[Panel]
    legend: dict[str, str]  # hexadecimal colors by class name


@dataclass(frozen=True)
class RenderedObject:
    example: ObjectExample
    window: Box  # around the object, in image coordinates
    strip: LayerStrip
    legend: dict[str, str]


class ExampleRenderer:
    """Renders a report's examples, which share a fixed number of bytes at any image size."""

    def __init__(self, image_reader: ReportImageReader) -> None:
        self._image_reader, self._report = image_reader, image_reader.report
        self._class_names = list(self._report.clean.iou) if self._report.clean else []
        self._class_colors = create_class_colors(self._report.palette, len(self._class_names))
        self._load_clean_sample = lru_cache(maxsize=count_cpus())(image_reader.load_clean_sample)
        self._load_clean_prediction = lru_cache(maxsize=count_cpus())(image_reader.load_prediction)

    def render_images(self) -> list[RenderedExample]:
        """Return the worst images, in order of rank."""
        divisor = 2 if any(image.height * image.width > LARGE_IMAGE_PIXELS for image in self._report.images) else 1
        examples = select_worst_images(self._report, MAX_IMAGE_EXAMPLES // divisor)
        with self._create_thread_pool() as pool:
            return list(pool.map(lambda example: self._render_image(example, len(examples)), examples))

    def render_objects(self) -> list[RenderedObject]:
        """Return the missed objects, in the order of their images. Each perturbation is loaded once."""
        examples = select_missed_objects(self._report, MAX_OBJECT_EXAMPLES)
        groups = defaultdict(list)
        for example in sorted(examples, key=lambda example: example.missed.image):
            key = example.missed.image, example.scenario_name, example.selection.round, example.selection.candidate
            groups[key].append(example)
        with self._create_thread_pool() as pool:
            rendered_groups = pool.map(lambda group: self._render_objects(group, len(examples)), groups.values())
            return [rendered for group in rendered_groups for rendered in group]

    def render_patterns(self) -> dict[str, EncodedLayer]:
        """Return the worst perturbation of each universal scenario."""
        layers = {}
        for name, scenario in self._report.scenarios.items():
            if scenario.perturbation_file:
                selection = scenario.worst_case.picks[0]
                entry = self._image_reader.get_entry(scenario.image_indices[0], selection.round)
                pattern = entry.read_pattern(selection.candidate)
                layers[name] = encode_pattern(pattern, self._image_reader.dataset.pixel_format, PATTERN_BYTES)
        return layers

    def _create_thread_pool(self) -> ThreadPoolExecutor:
        threats = [parse_budget(scenario.budget) for scenario in self._report.scenarios.values()]
        return ThreadPoolExecutor(count_cpus() if all(threat.is_thread_safe for threat in threats) else 1)

    def _render_image(self, example: Example, total_count: int) -> RenderedExample:
        arrays = self._load_arrays(example.image_index, example.selection)
        encoder = self._create_encoder(example.scenario_name, arrays)
        class_index = self._class_names.index(example.class_name) if example.class_name else None
        height, width = (min(limit, (side + 1) // 2) for limit, side in zip(CROP_SIZE, arrays.size, strict=True))
        while True:  # the crop stays lossless, so it shrinks until it fits
            window = arrays.find_error_window(class_index, height, width)
            crop_stack = encoder.encode_layers(arrays.crop_to_window(window))
            if crop_stack.byte_count <= CROP_BYTES // total_count:
                break
            height, width = 2 * height // 3 + 1, 2 * width // 3 + 1
        image_stack = encoder.encode_within_limit(arrays, IMAGE_BYTES // total_count)
        panels = [
            Panel("Whole image", (0, 0, *arrays.size), image_stack, window),
            Panel("The outlined failure", window, crop_stack),
        ]
        return RenderedExample(example, panels, self._build_legend(arrays))

    def _render_objects(self, examples: Sequence[ObjectExample], total_count: int) -> list[RenderedObject]:
        """Render `examples`, which share one image and one perturbation."""
        arrays = self._load_arrays(examples[0].missed.image, examples[0].selection)
        encoder, rendered_objects = self._create_encoder(examples[0].scenario_name, arrays), []
        for example in examples:
            window = arrays.find_object_window(example.missed.box)
            crop = arrays.crop_to_window(window)
            strip = encoder.encode_strip(crop, OBJECT_BYTES // total_count)
            rendered_objects.append(RenderedObject(example, window, strip, self._build_legend(crop)))
        return rendered_objects

    def _load_arrays(self, image_index: int, selection: Selection) -> ExampleArrays:
        reader, candidate = self._image_reader, (image_index, selection.round, selection.candidate)
        clean_image, annotation = self._load_clean_sample(image_index)
        predictions = self._load_clean_prediction(image_index), reader.load_prediction(*candidate)
        return ExampleArrays(clean_image, reader.load_attacked_image(*candidate, clean_image), *predictions, annotation)

    def _create_encoder(self, scenario_name: str, arrays: ExampleArrays) -> LayerEncoder:
        is_dense = self._report.scenarios[scenario_name].changes_every_pixel
        display = DisplayMapping.from_image(arrays.clean_image, self._image_reader.dataset.pixel_format)
        return LayerEncoder(self._class_colors, is_dense, display)

    def _build_legend(self, arrays: ExampleArrays) -> dict[str, str]:
        """List the classes with the largest area in the predictions and the annotation."""
        areas = np.zeros(len(self._class_names), int)
        for labels in (arrays.clean_prediction, arrays.attacked_prediction, arrays.annotation):
            if labels is not None:
                areas += np.bincount(labels[labels >= 0], minlength=len(areas))
        class_indices = [index for index in np.argsort(-areas, kind="stable")[:MAX_LEGEND_CLASSES] if areas[index]]
        return {self._class_names[index]: self._class_colors[index].tobytes().hex() for index in class_indices}
