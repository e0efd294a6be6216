"""The training data: discovered under --train, split for validation, and served as batches of random crops."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from segguard.config.data import SHAPE_FORMATS, DataSettings
from segguard.data import SampleInfo, SegmentationDataset
from segguard.data.discovery import find_sample_files
from segguard.data.factory import accepts_root
from segguard.data.layouts import resolve_layout
from segguard.data.overlap import reject_overlap
from segguard.errors import InputError
from segguard.models.base import Model
from segguard.models.inference.pipeline import Pipeline, Size
from segguard.models.loading import open_model_dataset, resolve_data_settings
from segguard.models.spec import FixedResize
from segguard.policy import Policy
from segguard.utils.files import hash_values

VALIDATION_FRACTION = 0.1
MAX_VALIDATION_SAMPLES = 100
CROP_SIDE_MULTIPLE = 32  # which encoder-decoder networks need
MIN_CROP_SIDE, MAX_CROP_SIDE = 96, 512
MAX_CACHED_PIXELS = 100_000_000  # of decoded images, in each process
_GATE_SPLIT_PATTERN = re.compile(r"(?<![a-z])(validation|valid|val|testing|test)(?![a-z])")
_TRAINING_SPLITS = ("train", "training")


@dataclass(frozen=True)
class TrainingData:
    dataset: SegmentationDataset
    training_samples: list[SampleInfo]
    validation_samples: list[SampleInfo]
    critical_indices: list[int]  # of the critical classes, and of any other that a rule names

    @property
    def median_image_size(self) -> Size:
        sizes = sorted((sample.size for sample in self.training_samples), key=math.prod)
        return sizes[len(sizes) // 2]


def load_training_data(root: Path, policy: Policy, model: Model) -> TrainingData:
    if not root.is_dir():
        raise InputError(f"{root}: the training directory does not exist. Correct --train.")
    gate_settings = resolve_layout(resolve_data_settings(model, policy.data))
    try:
        dataset = open_model_dataset(model, _derive_training_settings(root, gate_settings), policy.seed)
    except InputError as error:
        raise InputError(f"--train {root}: {error}") from None
    gate_files = find_sample_files(gate_settings)
    reject_overlap([sample.files.image for sample in dataset.samples], [files.image for files in gate_files])
    if len(dataset.samples) < 2:
        raise InputError(f"--train {root}: it contains 1 image, but training and validation need at least 2.")
    samples = sorted(dataset.samples, key=lambda sample: hash_values(policy.seed, sample.name))
    validation_count = min(math.ceil(VALIDATION_FRACTION * len(samples)), MAX_VALIDATION_SAMPLES)
    critical_indices = policy.get_reported_classes(model.classes)
    return TrainingData(dataset, samples[validation_count:], samples[:validation_count], critical_indices)


def _derive_training_settings(root: Path, gate_settings: DataSettings) -> DataSettings:
    """Read files as the gate does, from the training split of its layout or else from `images` and `labels`."""
    unfiltered: dict[str, Any] = {"sample": None, "slices": {}, "instances": None}
    if gate_settings.format in SHAPE_FORMATS or (gate_settings.factory and accepts_root(gate_settings.factory)):
        annotation_file = gate_settings.annotation_file
        if annotation_file:
            annotation_file = _find_first_existing(root, [*_substitute_split(annotation_file), annotation_file])
        split = {"root": str(root.resolve()), "split": "train", "annotation_file": annotation_file}
        return gate_settings.model_copy(update=split | unfiltered | dict.fromkeys(("images", "labels", "list")))
    paths = {
        "root": str(root.resolve()),
        "images": _find_training_directory(root, str(gate_settings.images), default="images"),
        "labels": _find_training_directory(root, str(gate_settings.labels), default="labels"),
        "list": _find_first_existing(root, _substitute_split(gate_settings.list)) if gate_settings.list else None,
    }
    return gate_settings.model_copy(update=paths | unfiltered | {"format": "folder", "factory": None, "split": None})


def _find_training_directory(root: Path, gate_directory: str, default: str) -> str:
    split_directories = [f"{default}/{split}" for split in _TRAINING_SPLITS]
    candidates = [*_substitute_split(gate_directory), *split_directories, gate_directory]
    return _find_first_existing(root, candidates) or default


def _substitute_split(path: str) -> list[str]:
    """Turn `leftImg8bit/val` into `leftImg8bit/train`, and the like."""
    return [_GATE_SPLIT_PATTERN.sub(split, path) for split in _TRAINING_SPLITS if _GATE_SPLIT_PATTERN.search(path)]


def _find_first_existing(root: Path, paths: list[str]) -> str | None:
    return next((path for path in paths if not Path(path).is_absolute() and (root / path).exists()), None)


def load_to_device(
    pixels: np.ndarray, ground_truth: np.ndarray | None, teacher: Model, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return an image and its target classes. Without a ground truth, the target is the teacher's prediction."""
    image = torch.tensor(pixels, device=device)
    return image, teacher.predict(image) if ground_truth is None else torch.tensor(ground_truth, device=device).long()


@dataclass(frozen=True)
class CropConfig:
    """Crops are cut at the file's resolution, where budgets apply, and reach the network at its deployed scale."""

    input_size: Size
    deployed_pipeline: Pipeline
    pipeline: Pipeline  # from a crop to the network

    def compute_crop_size(self, image_size: Size) -> Size:
        sides = zip(image_size, self.input_size, self.deployed_pipeline.compute_input_size(image_size), strict=True)
        height, width = (min(math.ceil(side * input_side / resized), side) for side, input_side, resized in sides)
        return height, width


def list_crop_configs(deployed: Pipeline, image_size: Size) -> list[CropConfig]:
    """Return crops of half the network input's sides, which are faster, then crops of the whole network input."""
    resized = deployed.compute_input_size(image_size)
    height, width = map(min, resized, deployed.compute_window_size(resized), strict=False)
    full_size, half_size = (height, width), (_halve_side(height), _halve_side(width))
    unpadded = replace(deployed, pad_to=(0, 0), crop=None, stride=None)
    return [
        CropConfig(size, deployed, replace(pipeline, resize=FixedResize(size), resample=None))
        for size, pipeline in ((half_size, unpadded), (full_size, deployed))
    ]


def _halve_side(side: int) -> int:
    rounded = CROP_SIDE_MULTIPLE * round(side / 2 / CROP_SIDE_MULTIPLE)
    return min(int(np.clip(rounded, MIN_CROP_SIDE, MAX_CROP_SIDE)), side)


class Crop(NamedTuple):
    """Arrays, since tensors would leave a loader's process through shared memory, of which containers have little."""

    image: np.ndarray  # H×W×C values
    ground_truth: np.ndarray | None  # H×W, negative where ignored


class CropBatchDataset(IterableDataset[list[Crop]]):
    """An infinite stream of batches of random crops, half of which are flipped horizontally.

    Every second crop contains a critical class, if any is annotated.
    """

    def __init__(self, data: TrainingData, crop_config: CropConfig, batch_size: int, seed: Sequence[int]) -> None:
        self._data, self._batch_size, self._seed = data, batch_size, seed
        # Only the sizes go to a loader's process: a pipeline contains tensors on the device.
        self._crop_sizes = {sample.size: crop_config.compute_crop_size(sample.size) for sample in data.training_samples}

    def __iter__(self) -> Iterator[list[Crop]]:
        worker = get_worker_info()
        crops = self._generate_crops(np.random.default_rng([*self._seed, worker.id if worker else 0]))
        while True:
            yield list(islice(crops, self._batch_size))

    def _generate_crops(self, rng: np.random.Generator) -> Iterator[Crop]:
        samples = self._data.training_samples
        cache_size = MAX_CACHED_PIXELS // max(math.prod(sample.size) for sample in samples)
        load_sample = lru_cache(cache_size)(self._data.dataset.load_sample)
        # The square root of its area, so that neither distant objects nor a few near ones dominate a class's crops.
        weights = np.sqrt([sample.class_areas for sample in samples]).T
        critical_indices = [index for index in self._data.critical_indices if weights[index].any()]
        while True:
            for index in rng.permutation(len(samples)):
                yield self._draw_crop(*load_sample(samples[index]), rng)
                if critical_indices:
                    class_index = int(rng.choice(critical_indices))
                    sample = samples[rng.choice(len(samples), p=weights[class_index] / weights[class_index].sum())]
                    yield self._draw_crop(*load_sample(sample), rng, class_index)

    def _draw_crop(
        self,
        image: np.ndarray,
        ground_truth: np.ndarray | None,
        rng: np.random.Generator,
        class_index: int | None = None,
    ) -> Crop:
        """With a `class_index`, the crop contains a pixel of that class."""
        height, width = crop_size = self._crop_sizes[image.shape[0], image.shape[1]]
        max_corner = np.subtract(image.shape[:2], crop_size)
        if class_index is None:
            top, left = rng.integers(max_corner + 1)
        else:
            pixel = rng.choice(np.argwhere(ground_truth == class_index))
            top, left = np.clip(pixel - rng.integers(crop_size), 0, max_corner)
        column_step = rng.choice([1, -1])

        def crop_array(values: np.ndarray) -> np.ndarray:
            return values[top : top + height, left : left + width][:, ::column_step].copy()

        return Crop(crop_array(image), None if ground_truth is None else crop_array(ground_truth))
