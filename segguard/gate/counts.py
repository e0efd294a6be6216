"""The IoU counts of every scored candidate, read from the result store one round at a time."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from segguard.metrics.iou import compute_iou, compute_iou_counts, compute_miou, find_zero_iou_classes
from segguard.metrics.tracks import Observation, Predecessors, link_observations
from segguard.metrics.worst_case import gather_selected, minimize_class_iou, minimize_miou
from segguard.results.report import ClassMean, RoundEntry
from segguard.results.store import Candidate, ImageResult, ResultStore
from segguard.threats import Threat


@dataclass(frozen=True)
class RoundCounts:
    """One round's results, by image."""

    index: int
    entry: RoundEntry
    results: list[ImageResult]
    counts: np.ndarray  # image × candidate × class × 2, padded with the clean counts
    transitions: list[list[np.ndarray]]  # by image and candidate: the label transitions that involve a reported class

    def select_images(self, image_indices: Sequence[int]) -> RoundCounts:
        return replace(
            self,
            results=[self.results[index] for index in image_indices],
            counts=self.counts[list(image_indices)],
            transitions=[self.transitions[index] for index in image_indices],
        )

    def limit_severity(self, max_severity: int) -> RoundCounts:
        """Remove the corruptions above `max_severity`. All images have the same ones, in the same order."""
        recipes = [candidate.recipe for candidate in self.results[0].candidates]
        indices = [index for index, recipe in enumerate(recipes) if not recipe or recipe["severity"] <= max_severity]
        return replace(
            self,
            results=[
                result.model_copy(update={"candidates": [result.candidates[index] for index in indices]})
                for result in self.results
            ],
            counts=self.counts[:, indices],
            transitions=[[tables[index] for index in indices] for tables in self.transitions],
        )


class RunCounts:
    """All completed rounds in the order in which they ran, starting with the clean round."""

    def __init__(
        self,
        store: ResultStore,
        image_keys: Sequence[str],
        classes: tuple[str, ...],
        reported_classes: Sequence[int],
        class_mean: ClassMean,
        sequences: Sequence[str | None] = (),
        clips: Sequence[Sequence[int]] = (),
        train_images: Mapping[int, str] = {},
    ) -> None:
        self.train_images = train_images  # of a universal scenario: the names by image index
        self.is_universal = False
        self.clips = clips  # the image indices of each run of consecutive frames
        self.sequences = sequences or [None] * len(image_keys)  # by image; None for an independent one
        self.store, self.image_keys, self.classes = store, image_keys, classes
        self.reported_classes = list(reported_classes)
        self.class_mean = class_mean
        self.rounds: list[RoundCounts] = []

    @property
    def clean(self) -> np.ndarray:
        """The clean counts, of shape image × class × 2."""
        return self.rounds[0].counts[:, 0]

    @cached_property
    def predecessors(self) -> dict[int, Predecessors]:
        """The links between the objects of consecutive frames, by reported class. It is empty without a clip."""
        return {class_index: self._link_objects(class_index) for class_index in self.reported_classes if self.clips}

    def _link_objects(self, class_index: int) -> Predecessors:
        def list_observations(image_index: int) -> list[Observation]:
            return [
                Observation(image_index, object_index, entry.box, entry.instance_id)
                for object_index, entry in enumerate(self.rounds[0].results[image_index].objects)
                if entry.class_index == class_index
            ]

        isolated_indices = set(range(len(self.image_keys))).difference(*self.clips)
        predecessors: dict[Observation, Sequence[Observation]] = {}
        for clip in (*self.clips, *([index] for index in sorted(isolated_indices))):
            predecessors |= link_observations([list_observations(image_index) for image_index in clip])
        return predecessors

    def limit_severity(self, scenario: str, max_severity: int) -> RunCounts:
        """Return a copy with only the clean round and the corruptions of `scenario` up to `max_severity`."""
        limited = copy(self)
        rounds = self.get_scenario_rounds(scenario)
        limited.rounds = [self.rounds[0], *(round_.limit_severity(max_severity) for round_ in rounds)]
        return limited

    def restrict_to_budget(self, budget: Threat) -> RunCounts:
        """Return a copy that, for a universal `budget`, selects no training image."""
        restricted = copy(self) if budget.universal else self
        restricted.is_universal |= budget.universal
        return restricted

    def list_scored_images(self, image_indices: Iterable[int] | None = None) -> list[int]:
        """Return those of `image_indices`, by default of all images, that the metrics cover."""
        indices = range(len(self.image_keys)) if image_indices is None else image_indices
        return [index for index in indices if not (self.is_universal and index in self.train_images)]

    def get_cap_areas(self, threat: Threat) -> np.ndarray:
        """Return the class areas from which `threat` derives its caps, of shape image × class."""
        results = self.rounds[0].results
        return np.array([result.annotated if threat.has_ground_truth_caps else result.areas for result in results])

    def read_clean_confusion(self) -> np.ndarray:
        entries = (self.store.get_entry(self.rounds[0].entry.key, key) for key in self.image_keys)
        return np.concatenate([entry.read_confusions(1)[0] for entry in entries])

    def is_complete(self, round_key: str) -> bool:
        return all(self.store.contains(round_key, key) for key in self.image_keys)

    def read_round(self, entry: RoundEntry) -> RoundCounts:
        """Read the round that follows those in `rounds`, without appending it."""
        store_entries = [self.store.get_entry(entry.key, key) for key in self.image_keys]
        results = [store_entry.read_result() for store_entry in store_entries]
        max_candidate_count = max(len(result.candidates) for result in results)
        counts = np.zeros((len(results), max_candidate_count, len(self.classes), 2), np.int64)
        counts += self.clean[:, None] if self.rounds else 0
        transitions = []
        for image_index, (store_entry, result) in enumerate(zip(store_entries, results, strict=True)):
            for candidate_index, confusion in enumerate(store_entry.read_confusions(len(result.candidates))):
                counts[image_index, candidate_index] = compute_iou_counts(confusion, len(self.classes))
            tables = store_entry.read_transitions(len(result.candidates))
            transitions.append([rows[np.isin(rows[:, :2], self.reported_classes).any(axis=1)] for rows in tables])
        return RoundCounts(len(self.rounds), entry, results, counts, transitions)

    def get_scenario_rounds(self, scenario: str) -> list[RoundCounts]:
        return [round_ for round_ in self.rounds if round_.entry.scenario == scenario]

    def select_counts(
        self, rounds: Sequence[RoundCounts], image_indices: Sequence[int] | None = None
    ) -> ScenarioCounts:
        """Gather the candidates of `rounds` for `image_indices`, by default for all images."""
        image_indices = self.list_scored_images(image_indices)
        selected = [round_.select_images(image_indices) for round_ in (self.rounds[0], *rounds)]
        always_included = find_zero_iou_classes(selected[0].counts[:, 0].sum(axis=0)) & (self.class_mean == "clean")
        return ScenarioCounts(
            self.classes,
            self.reported_classes,
            image_indices,
            selected,
            always_included,
            self.predecessors,
            self.is_universal,
        )


@dataclass(frozen=True)
class CandidateReference:
    """The location of one candidate: its round, its image, and its index among that image's candidates."""

    round: RoundCounts
    image_index: int  # into `round.results`
    index: int

    @property
    def candidate(self) -> Candidate:
        return self.round.results[self.image_index].candidates[self.index]

    @property
    def counts(self) -> np.ndarray:
        return self.round.counts[self.image_index, self.index]

    @property
    def transitions(self) -> np.ndarray:
        return self.round.transitions[self.image_index][self.index]


@dataclass(frozen=True)
class ScenarioCounts:
    """One scenario's candidates as a table with a row for each image. Column 0 is the clean image."""

    classes: tuple[str, ...]
    reported_classes: list[int]
    image_indices: list[int]  # of the rows, into the whole data set
    rounds: list[RoundCounts]  # starting with the clean round
    always_included: np.ndarray  # masks the classes that stay in the mean under every attack
    predecessors: Mapping[int, Predecessors]  # by class index, for the whole data set
    is_universal: bool = False  # a worst case takes the same column for every image
    only_column: tuple[int, int] | None = None  # the round and candidate indices to which `list_candidates` is limited

    @property
    def clean(self) -> np.ndarray:
        return self.rounds[0].counts[:, 0]

    @cached_property
    def _counts(self) -> np.ndarray:
        return np.concatenate([round_.counts for round_ in self.rounds], axis=1)

    @cached_property
    def _columns(self) -> list[tuple[RoundCounts, int]]:
        return [(round_, index) for round_ in self.rounds for index in range(round_.counts.shape[1])]

    def select_miou_worst_case(self) -> list[CandidateReference]:
        """Minimize the mIoU. Each round starts from the previous selection, so adding one never raises the result."""
        if self.is_universal:
            mious = compute_miou(self._counts.sum(axis=0), self.always_included)
            return self._resolve_columns(self._repeat_minimum(mious))
        selection, column_count = np.zeros(len(self.image_indices), int), 1
        for round_ in self.rounds[1:]:
            final_columns = np.array([column_count + len(result.candidates) - 1 for result in round_.results])
            column_count += round_.counts.shape[1]
            selection = minimize_miou(self._counts[:, :column_count], [selection, final_columns], self.always_included)
        return self._resolve_columns(selection)

    def select_class_worst_case(self, class_index: int) -> list[CandidateReference]:
        return self._resolve_columns(self._minimize_iou(self._counts[:, :, class_index]))

    def compute_class_worst_counts(self) -> np.ndarray:
        """Return counts of shape image × class × 2, each class under the selection that minimizes its IoU."""
        by_class = np.moveaxis(self._counts, 2, 0)
        return np.stack([gather_selected(counts, self._minimize_iou(counts)) for counts in by_class], axis=1)

    def list_candidates(self, image_index: int) -> list[CandidateReference]:
        """Return every candidate of one image except the clean one."""
        return [
            CandidateReference(round_, image_index, index)
            for round_ in self.rounds[1:]
            for index in range(len(round_.results[image_index].candidates))
            if self.only_column in (None, (round_.index, index))
        ]

    def list_alternatives(self) -> list[ScenarioCounts]:
        """Return the sets of candidates that an attacker can combine: all of them, or one universal pattern."""
        columns = [(round_.index, index) for round_, index in self._columns[1:]] if self.is_universal else []
        return [replace(self, only_column=column) for column in columns] or [self]

    def _minimize_iou(self, counts: np.ndarray) -> np.ndarray:
        return (
            self._repeat_minimum(compute_iou(counts.sum(axis=0))) if self.is_universal else minimize_class_iou(counts)
        )

    def _repeat_minimum(self, values: np.ndarray) -> np.ndarray:
        """Select, for every image, the column with the lowest of `values`."""
        return np.full(len(self.image_indices), np.nan_to_num(values, nan=np.inf).argmin())

    def _resolve_columns(self, selection: np.ndarray) -> list[CandidateReference]:
        references = []
        for image_index, column in enumerate(selection):
            round_, index = self._columns[column]
            if index >= len(round_.results[image_index].candidates):  # padding, which has the clean counts
                round_, index = self.rounds[0], 0
            references.append(CandidateReference(round_, image_index, index))
        return references
