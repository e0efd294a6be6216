"""The strategies that hide one object. They alternate, and each continues for as long as it makes progress.

1. Style search tries whole perturbations of one style, and bisects the size of any that hides the object.
2. Local search prunes the best perturbation and moves a few of its pixels at a time.
3. For an object that resists both, dense search starts far over the budget and prunes.
"""

import itertools
import math
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

from segguard.attacks.colors import list_extreme_colors
from segguard.attacks.decision_based.hide.objects import (
    ObjectSearch,
    Response,
    SparsePerturbation,
    Trial,
    Trials,
    Window,
    merge_perturbations,
)
from segguard.utils.pixel_format import PixelFormat

WINDOW_MARGIN = 8  # around an object's box, in input pixels
PATIENCE_UNITS = 20  # into which an object's trials are divided
MAX_PATIENCE = 6
MIN_RECALL_DROP = 0.03  # a smaller one is no progress
MAX_SIZE_RATIO = 0.9  # hiding the object with this fraction of the last size is progress, even over the budget

UNSATURATED_RANGE = (24, 231)  # in levels
MAX_HUE_COUNT = 14  # all those of four channels

WIDE_DECAY, NARROW_DECAY = 2.0, 0.25  # the distance from the object, in input pixels, that divides a weight by e
RANK_PENALTY = 1e6  # for an input pixel that does not match the style, which is used only when no other is left
BISECTION_LOWER_BOUND = 0.1  # of a size that hides the object, until one fails
BISECTION_TOLERANCE = 0.7  # a bisection ends when a size that fails is this fraction of one that succeeds

PRUNING_CHUNKS, MAX_RETAINED_FRACTION = 16, 0.75  # pruning ends if more must stay of at least this many chunks
INITIAL_REMOVED_FRACTION = 0.1  # of the best perturbation
MOVE_PATIENCE, FINAL_MOVE_PATIENCE = 4, 20  # moves without progress before fewer pixels are removed; if only one was
MAX_MOVED_FRACTION = 0.15  # of a perturbation's input pixels, in one move
RECOLOR_PROBABILITY, CLUSTER_PROBABILITY = 0.2, 0.5  # that a move recolors pixels, or puts them beside others


@dataclass
class Strategy:
    trials: Trials
    patience: int  # the units of trials without progress that end its turn; 0 once it has no more trials
    is_fallback: bool = False  # only for a resistant object
    _response: Response | None = None  # to its last trial
    _last_size: int = 0  # of its last perturbation that hid the object

    def run_turn(self, search: ObjectSearch, patience_unit: int) -> Trials:
        """Progress doubles the patience of the next turn, and its absence halves it."""
        stall_count, has_progressed = 0, False
        recall = min(search.min_recall, 1)
        while stall_count < patience_unit * self.patience and not search.is_finished:
            try:
                trial = self.trials.send(self._response)  # type: ignore[arg-type]
            except StopIteration:
                self.patience = 0
                return
            max_pixels = search.max_pixels
            self._response = yield from search.query(trial)
            stall_count += 1
            if self._response.is_hidden:
                if len(trial.perturbation) <= MAX_SIZE_RATIO * self._last_size:
                    stall_count = 0
                self._last_size = len(trial.perturbation)
            has_lower_recall = not search.is_hidden and search.min_recall < recall - MIN_RECALL_DROP
            if search.max_pixels < max_pixels or has_lower_recall:
                stall_count, has_progressed, recall = 0, True, search.min_recall
        self.patience = min(2 * self.patience, MAX_PATIENCE) if has_progressed else math.ceil(self.patience / 2)


def generate_trials(search: ObjectSearch, expected_count: int) -> Trials:
    """Yield one object's trials, of which about `expected_count` will be queried."""
    window = search.create_window(WINDOW_MARGIN)
    default_style = Style(_create_palettes(search.space.pixel_format).extreme)
    search.closest = _sample_style(search, window, default_style, search.max_pixels)  # the result if none is queried
    strategies = [
        Strategy(_search_styles(search, window), patience=4),
        Strategy(_search_locally(search, window), patience=3),
        Strategy(_search_densely(search, window), patience=2, is_fallback=True),
    ]
    patience_unit = max(2, expected_count // PATIENCE_UNITS)
    while not search.is_finished:
        for strategy in strategies:
            if not strategy.is_fallback or search.is_resistant:
                yield from strategy.run_turn(search, patience_unit)


class Palettes(NamedTuple):
    """Each palette is an n×C array of colors."""

    extreme: np.ndarray
    white: np.ndarray
    black: np.ndarray
    hues: tuple[np.ndarray, ...]  # each is one extreme color other than those two
    unsaturated: np.ndarray  # these pass a filter of saturated pixels


@cache
def _create_palettes(pixel_format: PixelFormat) -> Palettes:
    extreme = list_extreme_colors(pixel_format)[::-1, ::-1].copy()
    hues = extreme[1:-1]
    if len(hues) > MAX_HUE_COUNT:
        hues = np.random.default_rng(0).choice(hues, MAX_HUE_COUNT, replace=False)
    minimum, maximum = map(pixel_format.compute_max_change, UNSATURATED_RANGE)
    return Palettes(extreme, extreme[:1], extreme[-1:], tuple(hues[:, None]), extreme.clip(minimum, maximum))


class Style(NamedTuple):
    palette: np.ndarray
    region: Literal["on", "around", "both"] = "on"
    side: int = 1  # of a block of one color, which passes a filter that removes single pixels
    period: tuple[int, int] = (1, 1)  # of a lattice, in rows and columns of blocks; its points are used first


def _list_initial_styles(palettes: Palettes) -> list[Style]:
    """One hue is often far more effective than mixed colors, but which one depends on the model and the class."""
    return [
        Style(palettes.extreme),
        Style(palettes.white),
        Style(palettes.extreme, "around"),
        *map(Style, palettes.hues),
        Style(palettes.extreme, side=3),
        Style(palettes.black),
        Style(palettes.white, "around"),
        Style(palettes.unsaturated),
        Style(palettes.white, side=3),
        Style(palettes.black, "around"),
    ]


STYLE_MUTATIONS = {
    "region": ("on", "around", "both", "both"),
    "side": (1, 2, 3),
    "period": ((1, 1), (2, 2), (2, 2), (3, 3), (2, 1), (4, 1), (1, 2)),
}


def _search_styles(search: ObjectSearch, window: Window) -> Trials:
    """Try the initial styles, then mutate the best one, always with somewhat fewer pixels than any has needed."""
    palettes = _create_palettes(search.space.pixel_format)
    initial_styles = _list_initial_styles(palettes)
    count, best_style, min_score = search.max_pixels, initial_styles[0], math.inf
    for index in itertools.count():
        style = (
            initial_styles[index] if index < len(initial_styles) else _mutate_style(best_style, palettes, search.rng)
        )
        perturbation = _sample_style(search, window, style, count)
        response = yield Trial(perturbation)
        if response.is_hidden:
            failed_size, min_score = yield from _bisect_size(perturbation)
            count, best_style = max(failed_size, 1), style
        elif response.score <= min_score:
            best_style, min_score = style, response.score


def _sample_style(search: ObjectSearch, window: Window, style: Style, count: int) -> SparsePerturbation:
    """Draw `count` pixels in the style's region. Those near the object are more likely."""
    blocks = window.get_blocks(style.side)
    rows, columns = np.divmod(blocks, math.ceil(window.shape[1] / style.side))
    is_off_lattice = (rows % style.period[0] > 0) | (columns % style.period[1] > 0)
    is_on_object = window.distances == 0
    is_outside_region = {"on": ~is_on_object, "around": is_on_object, "both": np.zeros_like(is_on_object)}[style.region]
    distances = np.bincount(blocks, window.distances) / np.bincount(blocks)
    decay = WIDE_DECAY if style.region == "both" else NARROW_DECAY
    ranks = distances / decay - search.rng.gumbel(size=len(distances))
    order = np.argsort(ranks[blocks] + RANK_PENALTY * (2 * is_outside_region + is_off_lattice), kind="stable")
    if not search.space.has_caps:
        order = order[:count]
    colors = search.rng.choice(style.palette, len(distances))[blocks[order]]
    return search.space.project(search.space.create_perturbation(window.input_pixels[order], colors), count)


def _mutate_style(style: Style, palettes: Palettes, rng: np.random.Generator) -> Style:
    all_palettes = (palettes.extreme, palettes.unsaturated, palettes.white, palettes.black, *palettes.hues)
    mutations = [("palette", all_palettes), *STYLE_MUTATIONS.items()]
    field, values = mutations[rng.integers(len(mutations))]
    value: Any = values[rng.integers(len(values))]
    return style._replace(**{field: value})


def _bisect_size(perturbation: SparsePerturbation) -> Generator[Trial, Response, tuple[int, float]]:
    """Search for the shortest prefix that hides the object. Return the longest size that failed, and its score."""
    low, low_score, high = 0, math.inf, len(perturbation)
    while low < min(high - 1, BISECTION_TOLERANCE * high):
        size = max(int(math.sqrt(max(low, BISECTION_LOWER_BOUND * high) * high)), low + 1)
        response = yield Trial(perturbation[:size])
        if response.is_hidden:
            high = size
        else:
            low, low_score = size, response.score
    return low, low_score


def _search_locally(search: ObjectSearch, window: Window) -> Trials:
    """Improve the perturbation with the lowest score or, once one hides the object, a smaller copy of that."""
    cumulative_weights = np.exp(-window.distances.astype(float) / WIDE_DECAY).cumsum()
    if search.is_hidden:
        yield from _prune_pixels(search, search.best)
    while True:
        best = search.best
        if not search.is_hidden:
            yield Trial(_move_pixels(search, window, cumulative_weights, best, search.max_pixels))
            continue
        removed_count = math.ceil(INITIAL_REMOVED_FRACTION * len(best))
        while search.best is best:
            order = np.roll(np.argsort(best.input_pixels, kind="stable"), search.rng.integers(len(best)))
            current = best[order[removed_count:]]
            count, score, stall_count = len(current), (yield Trial(current)).score, 0
            while search.best is best and stall_count < (MOVE_PATIENCE if removed_count > 1 else FINAL_MOVE_PATIENCE):
                moved = _move_pixels(search, window, cumulative_weights, current, count)
                response = yield Trial(moved)
                stall_count = 0 if response.score < score else stall_count + 1
                if response.score <= score:
                    current, score = moved, response.score
            removed_count = math.ceil(removed_count / 2)


def _move_pixels(
    search: ObjectSearch, window: Window, cumulative_weights: np.ndarray, current: SparsePerturbation, count: int
) -> SparsePerturbation:
    """Recolor or relocate a few input pixels. `cumulative_weights` is over the locations of `window`."""
    rng, space = search.rng, search.space
    extreme_colors = _create_palettes(space.pixel_format).extreme
    input_pixels, first_indices = np.unique(current.input_pixels, return_index=True)
    removed = rng.permutation(input_pixels)[: math.ceil(MAX_MOVED_FRACTION * rng.random() * len(input_pixels))]
    added_count = 4 * (len(removed) + 1)  # some are in use already, or in a class at its cap
    choice = rng.random() if current else 1
    if choice < RECOLOR_PROBABILITY:
        added, colors = removed, rng.choice(extreme_colors, len(removed))
    elif choice < RECOLOR_PROBABILITY + CLUSTER_PROBABILITY:
        parents = rng.integers(len(input_pixels), size=added_count)
        offsets = rng.integers(-1, 2, (added_count, 2)) @ (space.size[1], 1)
        added = (input_pixels[parents] + offsets).clip(0, math.prod(space.size) - 1)
        colors = current.colors[first_indices[parents]]
    else:
        locations = np.searchsorted(cumulative_weights, cumulative_weights[-1] * rng.random(added_count))
        added = window.input_pixels[locations]
        colors = rng.choice(current.colors if current and rng.random() < 0.5 else extreme_colors, added_count)
    is_removed = np.isin(current.input_pixels, removed)
    merged = merge_perturbations(current[~is_removed], space.create_perturbation(added, colors), current[is_removed])
    return space.project(merged, count)


def _prune_pixels(search: ObjectSearch, current: SparsePerturbation, is_exclusive: bool = False) -> Trials:
    """Remove ever smaller chunks of adjacent pixels while the object stays hidden (Zeller and Hildebrandt, 2002)."""
    current = current[np.argsort(current.input_pixels, kind="stable")]
    chunk_size = len(current)
    while chunk_size > 1 and len(current) > 1:
        chunk_size, initial_size, start = math.ceil(min(chunk_size, len(current)) / 2), len(current), 0
        while start < len(current) and chunk_size < len(current):
            remainder = current[np.r_[:start, start + chunk_size : len(current)]]
            if (yield Trial(remainder, is_exclusive)).is_hidden:
                current = remainder
            else:
                start += chunk_size
        has_stalled = (
            initial_size >= PRUNING_CHUNKS * chunk_size and len(current) > MAX_RETAINED_FRACTION * initial_size
        )
        if has_stalled and current is not search.best:
            return


def _search_densely(search: ObjectSearch, window: Window) -> Trials:
    """Start far over the budget, to find a vulnerability to a few particular pixels."""
    extreme, white, black, hues, _ = _create_palettes(search.space.pixel_format)
    for palettes in ((white, black, extreme), hues):
        yield from _fill_and_prune(search, window, palettes, is_exclusive=False)
        if search.budget.allows_exclusive_queries:
            whole_image = search.create_window(max(search.space.size))
            yield from _fill_and_prune(search, whole_image, palettes, is_exclusive=True)


def _fill_and_prune(search: ObjectSearch, window: Window, palettes: Iterable[np.ndarray], is_exclusive: bool) -> Trials:
    for palette in palettes:
        for input_pixels in (window.input_pixels[window.distances > 0], window.input_pixels[window.distances == 0]):
            perturbation = search.space.create_perturbation(input_pixels, search.rng.choice(palette, len(input_pixels)))
            if perturbation and (yield Trial(perturbation, is_exclusive)).is_hidden:
                yield from _prune_pixels(search, perturbation, is_exclusive)
