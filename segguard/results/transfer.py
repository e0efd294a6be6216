"""Other runs' perturbations. They are staged in a temporary directory, because a check may overwrite their source."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from segguard.results.report import ImageEntry, Report, Selection, WorstCase
from segguard.results.store import ResultStore, apply_changed_pixels
from segguard.threats.universal import UniversalPattern
from segguard.utils.files import hash_values


@dataclass(frozen=True)
class TransferSource:
    """A run whose perturbations are transferred, such as one named by `--transfer-from`."""

    name: str
    report: Report
    store: ResultStore

    def match_scenarios(self, name: str, threat: str, universal: bool = False) -> list[str]:
        """Return the scenario with this `name` and `threat` or, if there is none, all scenarios of `threat`."""
        results = self.report.scenarios.items()
        matches = [key for key, result in results if (result.threat, result.is_universal) == (threat, universal)]
        return [name] if name in matches else matches

    def find_image(self, image: ImageEntry) -> int | None:
        """Return the index of this run's image of the same name and size."""
        return self._image_indices.get((image.name, image.height, image.width))

    def read_perturbations(self, scenario: str, image: ImageEntry) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the masks and colors that the scenario's worst cases selected for `image`."""
        if (image_index := self.find_image(image)) is not None and not self.report.scenarios[scenario].is_universal:
            image_key = self.report.images[image_index].key
            for round_index, candidate_index in self._list_candidates(scenario, image_index):
                entry = self.store.get_entry(self.report.rounds[round_index].key, image_key)
                yield entry.read_changed_pixels(candidate_index)

    def read_patterns(self, scenario: str) -> Iterator[UniversalPattern]:
        """Yield the fitted and the transferred perturbations of a universal scenario."""
        result = self.report.scenarios[scenario]
        image_key = self.report.images[result.image_indices[0]].key
        for round_ in self.report.rounds:
            if round_.scenario == scenario:
                entry = self.store.get_entry(round_.key, image_key)
                patterns = map(entry.read_pattern, range(len(entry.read_result().candidates)))
                yield from (pattern for pattern in patterns if pattern.train_groups)

    @cached_property
    def _image_indices(self) -> dict[tuple[str, int, int], int]:
        return {(image.name, image.height, image.width): index for index, image in enumerate(self.report.images)}

    def _list_candidates(self, scenario: str, image_index: int) -> list[tuple[int, int]]:
        """Return (round, candidate) indices: first those that a metric selected, then each search's final ones."""
        result = self.report.scenarios[scenario]
        worst_case = result.worst_case
        selections = _list_selections(worst_case, image_index)
        for slice_result in result.slices.values():
            if image_index in slice_result.members:
                row = slice_result.members.index(image_index)
                selections += _list_selections(slice_result, row)
        for metrics in worst_case.objects.values():
            objects = (detected for detected in metrics.each if detected.image == image_index)
            selections += [detected.hidden_by for detected in objects if detected.hidden_by]
        indices = [(selection.round, selection.candidate) for selection in selections if selection.attack]
        for round_index, round_ in enumerate(self.report.rounds):
            if round_.scenario == scenario and round_.last and result.attacks[str(round_.attack)].searches:
                entry = self.store.get_entry(round_.key, self.report.images[image_index].key)
                candidates = entry.read_result().candidates
                indices += [(round_index, index) for index, candidate in enumerate(candidates) if candidate.extra]
                indices.append((round_index, len(candidates) - 1))
        return indices


def stage_perturbations(
    source: TransferSource, scenario: str, threat: str, images: Sequence[ImageEntry], directory: Path
) -> list[str]:
    """Add a source's distinct perturbations for one scenario to `directory`, and return the hashes of all."""
    hashes = []
    for image in images:
        image_directory = directory / hash_values(image.name)
        image_directory.mkdir(parents=True, exist_ok=True)
        for source_scenario in source.match_scenarios(scenario, threat):
            for mask, colors in source.read_perturbations(source_scenario, image):
                content_hash = hashlib.sha256(mask.tobytes() + colors.tobytes()).hexdigest()
                hashes.append(content_hash)
                staged_names = [path.stem for path in image_directory.iterdir()]
                if not any(name.endswith(content_hash) for name in staged_names):
                    np.savez(image_directory / f"{len(staged_names):06}-{content_hash}", mask=mask, colors=colors)
    return hashes


def load_staged_images(directory: Path, image_name: str, clean_image: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `clean_image` with each staged perturbation applied, in the order of staging."""
    for path in sorted((directory / hash_values(image_name)).iterdir()):
        with np.load(path) as archive:
            yield apply_changed_pixels(clean_image, archive["mask"], archive["colors"])


def count_max_staged(directory: Path) -> int:
    """Return the largest number of staged perturbations of any image."""
    return max(len(list(image_directory.iterdir())) for image_directory in directory.iterdir())


def _list_selections(worst_case: WorstCase, row: int) -> list[Selection]:
    """Return the candidates that the mIoU and each class selected for one image."""
    return [worst_case.picks[row], *(selections[row] for selections in worst_case.class_picks.values())]
