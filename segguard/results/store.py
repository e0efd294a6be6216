"""The result store, `results/<round key>/<image key>.npz`: one archive for each round and image.

A universal round also has `universal-<candidate index>.npz`, from which its images' colors are derived.

The gate, `--resume`, `replay` and the HTML report read it. The models' field names and the archives' member names are
format 1: they cannot be renamed.
"""

import io
import json
import re
import threading
import weakref
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import BaseModel

from segguard.errors import InputError
from segguard.results.report import Report
from segguard.threats import Perturbation, Threat, parse_budget
from segguard.threats.base import RenderParameters
from segguard.threats.universal import UniversalPattern
from segguard.utils.files import write_atomically
from segguard.utils.pixel_format import PixelFormat

if TYPE_CHECKING:  # a policy error is reported without importing torch
    from segguard.data.dataset import SegmentationDataset

RESULTS_DIRECTORY = "results"
KEY_LENGTH = 32  # hexadecimal digits of the hashes that name directories and files
_KEY_PATTERN = f"[0-9a-f]{{{KEY_LENGTH}}}"
_PATTERN_FILE = "universal-{}.npz"
_RESULT_MEMBER = "result.json"
_ATTACK_STATE_PREFIX = "memo."


class Candidate(BaseModel):
    """One scored image. Its arrays' names start with its index in `ImageResult.candidates`."""

    queries: int
    extra: bool = False  # it targets one class or object, and is not a point of the attack's curve
    sparsity: float = 0.0
    pixels: int = 0  # the number of changed pixels
    recipe: RenderParameters | None = None  # for a threat that stores parameters instead of pixels
    pattern_sha256: str | None = None  # of a universal perturbation, which is stored once for all images
    target: int | None = None
    epsilon: int | None = None
    cloaked: float | None = None
    preserved: float | None = None
    right: list[int] = []  # the true-positive pixel count of each object
    phantoms: dict[int, int] = {}  # the false-positive object count, by class index


class StoredObject(BaseModel):
    class_index: int
    area: int
    box: tuple[int, int, int, int]
    instance_id: int | None = None  # its value in the instance mask


class ImageResult(BaseModel):
    """The `result.json` of one archive."""

    version: Literal[1] = 1
    queries: int = 1
    seconds: float = 0.0
    candidates: list[Candidate] = []
    search_path: str | None = None
    flips_compared: bool = False  # the search passed the per-class consistency check against the exact path
    discarded_queries: int = 0  # of attempts that were repeated in a more precise inference mode
    reverted: list[int] = []
    zero_gradients: int = 0
    untried_objects: list[int] = []  # indices into the clean round's `objects` for which `hide` made no query
    # The clean round only:
    areas: list[int] = []  # the predicted pixel count of each class
    annotated: list[int] = []  # the ground-truth pixel count of each class
    objects: list[StoredObject] = []
    false_positives: dict[int, int] = {}  # by class index: predicted objects that overlap no annotated pixel of it
    room: dict[str, bool] = {}  # by scenario: whether its budget allows any change to this image


@dataclass(frozen=True)
class ScoredCandidate:
    """A candidate and its arrays."""

    candidate: Candidate
    labels: np.ndarray
    confusion: np.ndarray  # rows of (true class, predicted class, pixel count)
    flips: np.ndarray  # label transitions: rows of (true class, new class, 1 if it was correct, pixel count)
    mask: np.ndarray | None = None  # the changed pixels, as packed bits
    colors: np.ndarray | None = None

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays by their names in a format-1 archive."""
        arrays = {"labels": self.labels, "confusion": self.confusion, "flips": self.flips}
        if self.mask is not None and self.colors is not None:
            arrays |= {"mask": self.mask} | ({} if self.candidate.pattern_sha256 else {"colours": self.colors})
        return arrays


@dataclass(frozen=True)
class CompletedResult:
    """The content of one archive. `result.candidates` is replaced by those of `scored` when it is written."""

    result: ImageResult
    scored: Sequence[ScoredCandidate]
    attack_state: Mapping[str, np.ndarray] = field(default_factory=dict)


class ArchiveBuilder:
    """Builds an archive in memory. Arrays are compressed as they are added, from any thread."""

    def __init__(self) -> None:
        self._content = io.BytesIO()
        self._zip_file = zipfile.ZipFile(self._content, "w", zipfile.ZIP_DEFLATED, compresslevel=1)
        weakref.finalize(self, self._zip_file.close)  # the garbage collector could close `_content` first
        self._candidates: dict[int, Candidate] = {}
        self._lock = threading.Lock()

    def add_candidate(self, index: int, scored: ScoredCandidate) -> None:
        self._candidates[index] = scored.candidate
        self._add_arrays(f"{index}.", scored.get_arrays())

    def build_content(self, result: ImageResult, attack_state: Mapping[str, np.ndarray]) -> bytes:
        """Return the file's content. `result.candidates` is replaced by the candidates that were added."""
        candidates = [self._candidates[index] for index in range(len(self._candidates))]
        self._add_arrays(_ATTACK_STATE_PREFIX, attack_state)
        self._zip_file.writestr(_RESULT_MEMBER, result.model_copy(update={"candidates": candidates}).model_dump_json())
        self._zip_file.close()
        return self._content.getvalue()

    def _add_arrays(self, prefix: str, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in arrays.items():
            with self._lock, self._zip_file.open(f"{prefix}{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


class StoreEntry:
    """Reads and writes one archive."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read_result(self) -> ImageResult:
        return ImageResult.model_validate_json(*self._read_members(_RESULT_MEMBER))

    def read_prediction(self, candidate_index: int = 0) -> np.ndarray:
        return self._read_members(f"{candidate_index}.labels")[0]

    def read_confusions(self, candidate_count: int) -> list[np.ndarray]:
        return self._read_members(*(f"{index}.confusion" for index in range(candidate_count)))

    def read_transitions(self, candidate_count: int) -> list[np.ndarray]:
        return self._read_members(*(f"{index}.flips" for index in range(candidate_count)))

    def read_attack_state(self) -> dict[str, np.ndarray]:
        with np.load(self.path) as archive:
            names = [name for name in archive if name.startswith(_ATTACK_STATE_PREFIX)]
            return {name.removeprefix(_ATTACK_STATE_PREFIX): archive[name] for name in names}

    def read_changed_pixels(self, candidate_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a candidate's changed pixels as packed bits, and their colors."""
        mask, colors = self._read_members(f"{candidate_index}.mask", f"{candidate_index}.colours")
        return mask, colors

    def read_perturbation(
        self, candidate_index: int, clean_image: np.ndarray, threat: Threat, pixel_format: PixelFormat
    ) -> Perturbation:
        candidate = self.read_result().candidates[candidate_index]
        if candidate.pattern_sha256:
            (mask,), size = self._read_members(f"{candidate_index}.mask"), clean_image.shape[:2]
            is_unchanged = np.unpackbits(mask, count=size[0] * size[1]).reshape(size) == 0
            return Perturbation(
                clean_image, self.read_pattern(candidate_index).apply(clean_image, pixel_format, is_unchanged)
            )
        if parameters := candidate.recipe:
            return Perturbation(clean_image, threat.render(parameters, clean_image, pixel_format), parameters)
        return Perturbation(clean_image, apply_changed_pixels(clean_image, *self.read_changed_pixels(candidate_index)))

    def read_pattern(self, candidate_index: int) -> UniversalPattern:
        """Return the universal perturbation with which a candidate was scored."""
        path = get_pattern_path(self.path.parent, candidate_index)
        pattern = read_pattern(path)
        if pattern.sha256 != self.read_result().candidates[candidate_index].pattern_sha256:
            raise InputError(f"{path}: this is not the perturbation that was scored. Run the check again.")
        return pattern

    def is_intact(self) -> bool:
        """Return whether the archive exists and all of its checksums are valid."""
        try:
            with zipfile.ZipFile(self.path) as archive:
                return archive.testzip() is None
        except Exception:
            return False

    def write(self, completed: CompletedResult) -> None:
        builder = ArchiveBuilder()
        for index, scored in enumerate(completed.scored):
            builder.add_candidate(index, scored)
        self.write_archive(builder, completed.result, completed.attack_state)

    def write_archive(
        self, builder: ArchiveBuilder, result: ImageResult, attack_state: Mapping[str, np.ndarray]
    ) -> None:
        write_atomically(self.path, builder.build_content(result, attack_state))

    def _read_members(self, *names: str) -> list:
        try:
            with self.path.open("rb") as file, np.load(file) as archive:
                return [archive[name] for name in names]
        except Exception as error:
            message = f"{self.path}: the stored result is missing or damaged ({error}). Run the check again."
            raise InputError(message) from None


class ResultStore:
    """The archives under one output directory."""

    def __init__(self, output: Path) -> None:
        self.directory = output / RESULTS_DIRECTORY

    def get_entry(self, round_key: str, image_key: str) -> StoreEntry:
        return StoreEntry(self.get_round_directory(round_key) / f"{image_key[:KEY_LENGTH]}.npz")

    def get_round_directory(self, round_key: str) -> Path:
        return self.directory / round_key[:KEY_LENGTH]

    def contains(self, round_key: str, image_key: str) -> bool:
        return self.get_entry(round_key, image_key).path.exists()

    def delete_rounds(self, round_keys: Iterable[str], *, invert: bool = False) -> None:
        """Delete these rounds or, with `invert`, all other rounds. Files that the store did not write are kept."""
        names = {key[:KEY_LENGTH] for key in round_keys}
        for directory in self.directory.glob("*"):
            if re.fullmatch(_KEY_PATTERN, directory.name) and (directory.name in names) != invert:
                for path in directory.glob("*"):
                    if re.fullmatch(rf"\.?({_KEY_PATTERN}|universal-\d+)\.(npz|partial)", path.name):
                        path.unlink()
                with suppress(OSError):
                    directory.rmdir()


@dataclass(frozen=True)
class ReportImageReader:
    """Reconstructs a report's images and predictions. Indices refer to `Report.images` and `Report.rounds`."""

    report: Report
    store: ResultStore
    dataset: SegmentationDataset

    def get_entry(self, image_index: int, round_index: int) -> StoreEntry:
        return self.store.get_entry(self.report.rounds[round_index].key, self.report.images[image_index].key)

    def load_clean_sample(self, image_index: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the H×W×C image and, if it has one, its annotation, in which ignored pixels are negative."""
        return self.dataset.load_sample(self.dataset.samples[image_index])

    def load_attacked_image(
        self, image_index: int, round_index: int, candidate_index: int, clean_image: np.ndarray
    ) -> np.ndarray:
        scenario = self.report.rounds[round_index].scenario
        if scenario is None:
            return clean_image
        threat = parse_budget(self.report.scenarios[scenario].budget)
        entry = self.get_entry(image_index, round_index)
        return entry.read_perturbation(candidate_index, clean_image, threat, self.dataset.pixel_format).image

    def load_prediction(self, image_index: int, round_index: int = 0, candidate_index: int = 0) -> np.ndarray:
        """Return the stored prediction, by default of the clean image."""
        return self.get_entry(image_index, round_index).read_prediction(candidate_index)


def apply_changed_pixels(clean_image: np.ndarray, mask: np.ndarray, colors: np.ndarray) -> np.ndarray:
    """Return a copy of `clean_image` with `colors` at the pixels of the bit-packed `mask`."""
    image = clean_image.copy()
    image.reshape(-1, image.shape[2])[np.flatnonzero(np.unpackbits(mask))] = colors
    return image


def get_pattern_path(directory: Path, index: int) -> Path:
    return directory / _PATTERN_FILE.format(index)


def list_pattern_paths(directory: Path) -> list[Path]:
    """Return the universal perturbations in `directory`, by candidate index."""
    return list(takewhile(Path.exists, (get_pattern_path(directory, index) for index in count())))


def write_pattern(path: Path, pattern: UniversalPattern) -> None:
    fields, content = asdict(pattern), io.BytesIO()
    arrays = {name: array for name in ("values", "mask") if (array := fields.pop(name)) is not None}
    np.savez_compressed(content, fit=json.dumps(fields), **arrays)
    write_atomically(path, content.getvalue())


def read_pattern(path: Path) -> UniversalPattern:
    try:
        with path.open("rb") as file, np.load(file) as archive:
            return UniversalPattern(archive["values"], archive.get("mask"), **json.loads(archive["fit"].item()))
    except Exception as error:
        raise InputError(f"{path}: the perturbation is missing or damaged ({error}). Run the check again.") from None
