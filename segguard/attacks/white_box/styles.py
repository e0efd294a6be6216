"""Choosing the block shape and amplitude of an L0 perturbation, for a model that filters its input.

Defective-pixel correction, a median or a clamp to the neighbors removes isolated extreme pixels. Such a model
responds to them at full amplitude no more than at a third, which the first two steps test. Only then are other styles
tried, each from the clean gradient, and the one that causes the largest IoU drop is used from there on.

The filter of `model.input_filter` is declared, so nothing depends on that test: both styles that pass it are tried.
"""

import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from itertools import takewhile

import torch
from torch import Tensor

from segguard.attacks.base import Task
from segguard.attacks.white_box.batch import BatchSearch, gather_planar_colors
from segguard.attacks.white_box.loop import TINY, GradientLoop, Response, StageSchedule
from segguard.attacks.white_box.sparse import FILTER_AMPLITUDE, SparsePerturbation, Style

DETECTION_STEPS = 2
REDUCED_AMPLITUDE = 1 / 3  # of the full one; at half, a normalization layer alone can look like a filter
MIN_AMPLITUDE_EFFECT = 0.18  # of the response, for the part that depends on the amplitude; less means a filter
MAX_REDUCED_AMPLITUDE_GAIN = 2  # a response this many times as large at the reduced amplitude means a filter too
MIN_REMOVED_FRACTION = 0.25  # of the selected pixels
PAIR_SHAPE = 2, 1  # passes a clamp to the neighbors' range
SMALL_BLOCK_SHAPE, LARGE_BLOCK_SHAPE = (2, 4), (5, 5)  # these pass a 3×3 and a 5×5 median
INITIAL_AMPLITUDE, AMPLITUDE_RANGE = 24, (6, 96)  # in levels; the range is bisected for a filter's threshold
BISECTION_STEPS = 3
ASCENT_STEPS = 3  # for a block shape, whose first step may show little even if it passes the filter
# Relative IoU drops: one that noise seldom causes, and one that ends the trials.
SIGNIFICANT_DROP, DECISIVE_DROP = 0.02, 0.06
MAX_TRIAL_STEPS = 2 * ASCENT_STEPS + BISECTION_STEPS + 2
MAX_DECLARED_TRIAL_STEPS = 12  # for each style that passes a declared filter


def list_declared_filter_styles(perturbation: SparsePerturbation, row: int) -> list[Style]:
    """Return the styles that pass the declared input filter and fit in a row's budget. The last one always does."""
    styles = Style(SMALL_BLOCK_SHAPE), Style(amplitude=FILTER_AMPLITUDE)
    return [style for style in styles if math.prod(style.block_shape) <= max(int(perturbation.limits[row]), 1)]


def draw_initial_styles(perturbation: SparsePerturbation) -> None:
    """Behind a declared filter, start each row with a random style that passes it. One-step searches need this."""
    if perturbation.batch.view.filter_threshold is not None:
        for row, task in enumerate(perturbation.batch.tasks):
            styles = list_declared_filter_styles(perturbation, row)
            perturbation.set_style(row, styles[task.rng.integers(len(styles))])


def detect_input_filters(
    loop: GradientLoop, perturbation: SparsePerturbation, clean: Response, compute_scores: Callable[[Tensor], Tensor]
) -> Generator[Sequence[Task], None, dict[int, float]]:
    """Take two steps on the initial pixels, at reduced and at full amplitude. Return each filtered row's score."""
    initial = [values.clone() for values in perturbation.parameters]
    input_pixels, colors, _ = perturbation.parameters
    reduced_colors = gather_planar_colors(loop.batch.inputs, input_pixels).lerp(colors, REDUCED_AMPLITUDE)
    colors.copy_(loop.batch.pixel_format.quantize_levels(reduced_colors))
    reduced = loop.step().logits
    yield loop.batch.tasks
    for target, values in zip(perturbation.parameters, initial, strict=True):
        target.copy_(values)
    full = loop.step().logits
    yield loop.batch.tasks
    effects = torch.stack([full - reduced, full - clean.logits, reduced - clean.logits]).norm(dim=2)  # 3×B×cells
    # A few pixels on edges pass a filter and dominate the whole response, so each pixel's own cell is tested too.
    view, is_selected = loop.batch.view, initial[2].any(1)
    cells = view.get_cell_indices(view.get_source_pixels(initial[0])[0][..., 0])
    is_removed = _indicates_filter(*effects.gather(2, cells.expand(3, -1, -1))) & is_selected
    removes_many = is_removed.sum(1) > MIN_REMOVED_FRACTION * is_selected.sum(1)
    is_filtered = removes_many | _indicates_filter(*effects.norm(dim=2)) | ~effects[1].any(1)
    is_filtered |= view.filter_threshold is not None
    scores = compute_scores(full).tolist()
    return {row: scores[row] for row, flag in enumerate(is_filtered.tolist()) if flag}


def _indicates_filter(amplitude_effect: Tensor, full_effect: Tensor, reduced_effect: Tensor) -> Tensor:
    is_flat = amplitude_effect < MIN_AMPLITUDE_EFFECT * full_effect
    return is_flat | (MAX_REDUCED_AMPLITUDE_GAIN * full_effect < reduced_effect)


class StyleSelector:
    """Runs the trials of some rows while the others take ordinary steps."""

    def __init__(self, perturbation: SparsePerturbation, baselines: Mapping[int, float], step_count: int) -> None:
        """`baselines` has the score of the default style in each row that needs trials, of `step_count` at most."""
        self._perturbation, self._baselines, self._steps_left = perturbation, baselines, step_count
        self._drops: dict[int, dict[Style, float]] = {}
        self._proposals: dict[int, Iterator[Style]] = {}
        self._has_declared_filter = perturbation.batch.view.filter_threshold is not None
        max_block_areas = perturbation.limits // perturbation.batch.view.min_source_pixel_count
        for row in baselines:
            if self._has_declared_filter:
                styles = list_declared_filter_styles(perturbation, row)
                trial_length = min(max(step_count // len(styles), 1), MAX_DECLARED_TRIAL_STEPS)
                self._drops[row] = {styles[-1]: -math.inf}
                self._proposals[row] = iter([style for style in styles for _ in range(trial_length)])
            else:
                self._drops[row] = {Style(): 0.0}
                self._proposals[row] = _propose_styles(self._drops[row], int(max_block_areas[row]))

    @property
    def rows(self) -> list[int]:
        """Those whose style is not chosen yet."""
        return list(self._proposals)

    def run(self, loop: GradientLoop, compute_scores: Callable[[Tensor], Tensor], step_count: int) -> BatchSearch:
        """Take `step_count` steps. Each synchronizes with the device as long as any trial is left."""
        while step_count and (styles := self._start_trials(loop.schedule)):
            scores = compute_scores(loop.step().logits).tolist()
            for row, style in styles.items():
                drop = 1 - scores[row] / max(self._baselines[row], TINY)
                self._drops[row][style] = max(drop, self._drops[row].get(style, drop))
            step_count, self._steps_left = step_count - 1, self._steps_left - 1
            yield loop.batch.tasks
        if not self._steps_left:
            self._start_trials(loop.schedule)  # of which none is left, so each row gets its best style
        yield from loop.run(step_count)

    def _start_trials(self, schedule: StageSchedule) -> dict[int, Style]:
        """Set and return each row's next style to try. A row without one gets its best style and leaves `rows`."""
        perturbation, styles, changed_rows = self._perturbation, {}, []
        for row in self.rows:
            if self._steps_left and (style := next(self._proposals[row], None)):
                styles[row] = style
            else:
                drops = self._drops[row]
                style = max(drops, key=drops.__getitem__) if self._has_declared_filter else _choose_best_style(drops)
                del self._proposals[row]
            if style != perturbation.styles[row]:
                perturbation.set_style(row, style)
                schedule.restart_row(row)
                changed_rows.append(row)
        if changed_rows:
            perturbation.reselect(changed_rows)
        return styles


def _propose_styles(drops: Mapping[Style, float], max_block_area: int) -> Iterator[Style]:
    """Yield styles in the order of the filters' prevalence, until one has a decisive IoU drop in `drops`."""
    trials = (
        _ascend_with_style(drops, Style(PAIR_SHAPE), min_drop=SIGNIFICANT_DROP),
        _bisect_amplitude(drops, INITIAL_AMPLITUDE, AMPLITUDE_RANGE[1]),
        _ascend_with_style(drops, Style(SMALL_BLOCK_SHAPE), min_drop=-math.inf),
        _bisect_amplitude(drops, INITIAL_AMPLITUDE // 2, INITIAL_AMPLITUDE),
        _bisect_amplitude(drops, AMPLITUDE_RANGE[0], INITIAL_AMPLITUDE // 2),
        [Style(LARGE_BLOCK_SHAPE)],
    )
    for styles in trials:
        yield from takewhile(lambda style: math.prod(style.block_shape) <= max_block_area, styles)
        if max(drops.values()) > DECISIVE_DROP:
            return


def _ascend_with_style(drops: Mapping[Style, float], style: Style, min_drop: float) -> Iterator[Style]:
    """Repeat `style` for up to `ASCENT_STEPS`, while its IoU drop exceeds `min_drop`."""
    for _ in range(ASCENT_STEPS):
        yield style
        if drops[style] <= min_drop:
            return


def _bisect_amplitude(drops: Mapping[Style, float], passing: int, removed: int) -> Iterator[Style]:
    """Try the amplitude `passing`. If it has a significant IoU drop, bisect for the largest one that passes."""
    yield Style(amplitude=passing)
    if drops[Style(amplitude=passing)] <= SIGNIFICANT_DROP:
        return
    for _ in range(BISECTION_STEPS):
        middle = round(math.sqrt(passing * removed))
        yield Style(amplitude=middle)
        if drops[Style(amplitude=middle)] > drops[Style(amplitude=passing)]:
            passing = middle
        else:
            removed = middle


def _choose_best_style(drops: Mapping[Style, float]) -> Style:
    """One step favors large blocks, whereas further steps gain more from many small ones."""
    return max(drops, key=lambda style: drops[style] / math.sqrt(math.prod(style.block_shape)))
