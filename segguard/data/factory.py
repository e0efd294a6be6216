"""`data.factory`: samples from the user's own torch `Dataset` or `LightningDataModule`.

Each sample is read once and exported as TIFF files, which are then evaluated like any directory. So the data set need
not be picklable, thread-safe or indexable, and a sample cannot change between two reads.
"""

import inspect
import random
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

from segguard.config.data import DataSettings
from segguard.data.export import encode_image
from segguard.errors import InputError, SegguardError
from segguard.utils import limits
from segguard.utils.pixel_format import MIN_BIT_DEPTH
from segguard.utils.process import import_object

IMAGE_DIRECTORY, MASK_DIRECTORY = "images", "labels"

_SEED = 0  # not the policy's, so that the data does not change with it
_MASK_KEYS = ("mask", "label")
_SAMPLE_NAME = re.compile(r"\w[\w .-]*(/\w[\w .-]*)*")
_STAGES = {"val": "validate", "test": "test", "train": "fit"}  # by split
_MAX_ROUNDING_ERROR = 0.01  # in levels, of a floating-point image that was divided by its maximum value


class ExportDirectory:
    """A temporary directory that is deleted with this object. A pickled copy does not delete it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="segguard-data.factory-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def export_samples(settings: DataSettings) -> ExportDirectory:
    """Write each sample of `settings.factory` as `images/NAME.tif` and, if annotated, `labels/NAME.tif`."""
    directory = ExportDirectory()
    sample_count = 0
    with _seed_generators():
        for index, sample in enumerate(_generate_samples(settings)):
            source = f"data.factory {settings.factory}, sample {index}"
            if index == limits.MAX_FACTORY_SAMPLES:
                raise InputError(f"{source}: a factory gives at most {index:,} samples. Return a finite subset.")
            _write_sample(sample, directory.path, _get_file_name(sample, index, source), settings, source)
            sample_count += 1
    if not sample_count:
        raise InputError(f"data.factory {settings.factory}: it gave no samples.")
    return directory


def accepts_root(factory_name: str) -> bool:
    return "root" in inspect.signature(import_object(factory_name)).parameters


@contextmanager
def _seed_generators() -> Iterator[None]:
    """Make a random split or augmentation repeatable, and restore the caller's random state afterwards."""
    from pytorch_lightning.utilities.seed import isolate_rng  # slow to import

    with isolate_rng(include_cuda=False):
        random.seed(_SEED)
        np.random.seed(_SEED)
        torch.default_generator.manual_seed(_SEED)
        yield


def _generate_samples(settings: DataSettings) -> Iterator[Any]:
    """Yield the samples, and convert any exception from the user's code to an `InputError`."""
    name = str(settings.factory)
    try:
        arguments = {"root": settings.root} if settings.root and accepts_root(name) else {}
        source = import_object(name)(**arguments)
        if hasattr(source, "val_dataloader"):  # a LightningDataModule, from either of Lightning's packages
            for loader in _create_loaders(source, settings.split):
                yield from _iterate_loader_samples(loader)
        else:
            yield from _iterate_loader_samples(source)
    except SegguardError, MemoryError:
        raise
    except Exception as error:
        raise InputError(f"data.factory {name}: {type(error).__name__}: {error}") from error


def _create_loaders(datamodule: Any, split: str | None) -> Iterable[Any]:
    if split is None:
        has_validation = not getattr(datamodule.val_dataloader, "__qualname__", "").startswith("DataHooks.")
        split = "val" if has_validation else "test"
    split = {"validation": "val", "training": "train"}.get(split, split)
    if split not in _STAGES:
        raise InputError(f"data.split is '{split}', but a LightningDataModule has only {', '.join(_STAGES)}.")
    datamodule.prepare_data()
    datamodule.setup(_STAGES[split])
    create_loaders = getattr(datamodule, f"{split}_dataloader")
    try:
        loaders = create_loaders()
    except AttributeError, LookupError, TypeError:
        loaders = None
    if loaders is None or getattr(loaders, "dataset", ()) is None:
        datamodule.setup("fit")  # many modules create their validation set only in this stage
        loaders = create_loaders()
    if isinstance(loaders, Mapping):
        return loaders.values()
    return loaders if isinstance(loaders, Sequence) else [loaders]


def _iterate_loader_samples(source: Any) -> Iterable[Any]:
    """Return the samples of a data set, or those that a loader selects, without its shuffling and batching."""
    dataset: Any = source.dataset if isinstance(source, DataLoader) else source
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        return dataset
    if isinstance(source, DataLoader) and not isinstance(source.sampler, RandomSampler | DistributedSampler):
        if source.batch_size is None and source.batch_sampler is not None:
            indices = {index for batch in source.batch_sampler for index in batch}
        else:
            indices = set(source.sampler)
        return (dataset[index] for index in sorted(map(int, indices)))
    return (dataset[index] for index in range(len(dataset)))


def _get_file_name(sample: Any, index: int, source: str) -> str:
    """A sample's name selects it for slices and sequences. It defaults to the index."""
    name = str(sample["name"]) if isinstance(sample, Mapping) and "name" in sample else f"{index:06}"
    if not _SAMPLE_NAME.fullmatch(name):
        raise InputError(f"{source}: its name '{name}' is not a relative path of letters, digits, spaces and `_.-`.")
    return f"{name}.tif"


def _write_sample(sample: Any, directory: Path, file_name: str, settings: DataSettings, source: str) -> None:
    if (directory / IMAGE_DIRECTORY / file_name).exists():
        raise InputError(f"{source}: an earlier sample has the same name, {file_name}.")
    image, mask = _unpack_sample(sample)
    mask_values = None
    if settings.ground_truth == "annotations":
        if mask is None:
            raise InputError(
                f"{source}: expected (image, mask), or a dict with those keys, but got a {type(sample).__name__} "
                "without a mask. For images alone, set data.ground_truth: prediction."
            )
        mask_values = _convert_mask(mask, source)
    pixels = _convert_image(image, mask_values, settings.bit_depth, source)
    _write_tiff(directory / IMAGE_DIRECTORY / file_name, pixels)
    if mask_values is not None:
        _write_tiff(directory / MASK_DIRECTORY / file_name, np.atleast_3d(mask_values))


def _unpack_sample(sample: Any) -> tuple[Any, Any]:
    if isinstance(sample, Mapping):
        return sample.get("image"), next((sample[key] for key in _MASK_KEYS if key in sample), None)
    if isinstance(sample, tuple | list):
        image, mask, *_ = list(sample) + [None] * 2
        return image, mask
    return sample, None


def _convert_to_array(value: Any, description: str) -> np.ndarray:
    array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3) or not array.size:
        raise InputError(
            f"{description} is a {type(value).__name__} of shape {list(array.shape)} and type {array.dtype}, but it "
            "must be a numeric array with 2 or 3 axes. Return one sample at a time, and a volume slice by slice."
        )
    return array


def _convert_mask(mask: Any, source: str) -> np.ndarray:
    """Return H×W values or H×W×3 colors."""
    values = _convert_to_array(mask, f"{source}: the mask")
    if values.ndim == 3 and 1 in (values.shape[0], values.shape[2]):
        values = values.squeeze(0 if values.shape[0] == 1 else 2)
    if values.ndim == 3 and (values.shape[2], values.dtype) != (3, np.uint8):
        raise InputError(f"{source}: the mask has shape {list(values.shape)}, but it must be H×W class indices.")
    fits_byte = values.dtype.kind != "f" and values.min() >= 0 and values.max() <= np.iinfo(np.uint8).max
    return values.astype(np.uint8) if fits_byte else values


def _convert_image(image: Any, mask: np.ndarray | None, bit_depth: int | None, source: str) -> np.ndarray:
    """Return H×W×C unsigned integers."""
    if isinstance(image, Image.Image) and image.mode in ("1", "P", "CMYK", "YCbCr"):
        image = image.convert("RGB")
    pixels = _convert_to_array(image, f"{source}: the image")
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    else:  # a tensor is C×H×W and an array H×W×C, unless only the other layout has the mask's size
        layouts = [pixels, np.moveaxis(pixels, 0, 2)][:: -1 if isinstance(image, torch.Tensor) else 1]
        pixels = next((layout for layout in layouts if mask is None or layout.shape[:2] == mask.shape[:2]), layouts[0])
    if pixels.dtype in (np.uint8, np.uint16):
        return pixels
    max_value = 2 ** (bit_depth or MIN_BIT_DEPTH) - 1
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:  # as from torchvision's ToTensor
        levels = pixels.astype(np.float64) * max_value
        if np.abs(levels - levels.round()).max() <= _MAX_ROUNDING_ERROR:
            return levels.round().astype(np.min_scalar_type(max_value))
    raise InputError(
        f"{source}: the image contains {pixels.dtype} values from {pixels.min():g} to {pixels.max():g}, but attacks "
        f"need the stored pixels: uint8, uint16, or those divided by {max_value}. Remove any normalization, which "
        "belongs in model.mean and model.std, and round the values."
    )


def _write_tiff(path: Path, values: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_image(values, ".tif"))
