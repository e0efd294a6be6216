"""The data set of an evaluation: selected, decoded once to validate and hash it, then loaded one sample at a time."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from torch.utils.data import Dataset

from segguard.config.data import SHAPE_FORMATS, DataSettings
from segguard.data.conversion import ImageConverter, create_image_converter
from segguard.data.discovery import SampleFiles, find_sample_files
from segguard.data.factory import accepts_root
from segguard.data.io import read_image, read_instances, require_aligned, validate_image
from segguard.data.label_mapping import IGNORED, CategoryMapping, LabelMapping, MaskReader, Palette, inspect_mask
from segguard.data.layouts import resolve_layout, validate_classes
from segguard.data.sampling import find_previous_frames, find_sequence, select_subset, select_train_indices
from segguard.errors import InputError, RunError
from segguard.utils.files import hash_values
from segguard.utils.pixel_format import MAX_BIT_DEPTH, MIN_BIT_DEPTH, PixelFormat
from segguard.utils.process import count_cpus

_MAX_THREADS = 16  # each keeps one decoded image in memory

FileSignature = tuple[int, int, int]  # size, mtime and ctime
ImageAndLabels = tuple[np.ndarray, np.ndarray | None]  # H×W×C, and H×W class indices if the sample is annotated


@dataclass(frozen=True)
class SampleInfo:
    """The files, hashes and size of one sample, without its pixels."""

    files: SampleFiles
    key: str  # hash of the name, the pixels and the labels
    instances_key: str | None  # hash of the instance ids, if the layout has them
    size: tuple[int, int]
    file_signatures: tuple[FileSignature, ...] = field(compare=False)  # at the time of hashing
    sequence: str | None = field(default=None, compare=False)  # the video sequence; None for an independent image
    previous_frame: str | None = field(default=None, compare=False)  # the name of an image, which may not be sampled
    class_areas: tuple[int, ...] = field(default=(), compare=False)  # in annotated pixels

    @property
    def group(self) -> str:
        """The unit that a split never divides."""
        return self.sequence or self.name

    @property
    def name(self) -> str:
        return self.files.name


@dataclass(frozen=True)
class SampleFileReader:
    image_converter: ImageConverter
    label_reader: MaskReader | CategoryMapping
    exif_orientation: str | None

    def read_sample(self, files: SampleFiles) -> ImageAndLabels:
        stored_image = read_image(files.image, upright=self.exif_orientation != "ignore")
        image = self.image_converter.convert_image(stored_image)
        if isinstance(self.label_reader, MaskReader):
            return image, self.label_reader.read_labels(files.mask) if files.mask else None
        if (annotation := files.annotation) is None:
            return image, None
        size = annotation.size or image.shape[:2]
        require_aligned(files.image, image, annotation.source, size, self.exif_orientation)
        return image, self.label_reader.rasterize_labels(annotation, size)

    def inspect_sample(self, files: SampleFiles) -> tuple[SampleInfo, np.ndarray | None]:
        """Decode, validate and hash a sample's files. Return its description and its labels."""
        file_signatures = _read_file_signatures(files)
        validate_image(files.image)
        image, labels = self.read_sample(files)
        hasher = hashlib.sha256(f"{files.name} {image.shape}".encode())
        hasher.update(image.data)
        if (bit_depth := self.image_converter.pixel_format.bit_depth) != MIN_BIT_DEPTH:
            hasher.update(bytes([bit_depth]))
        instances, instances_key = _read_instance_ids(files, image.shape[:2]), None
        for path, values in ((files.mask, labels), (files.instances, instances)):
            if path and values is not None:
                require_aligned(files.image, image, path, values.shape, self.exif_orientation)
        if labels is not None:
            hasher.update(labels.tobytes())
        if instances is not None:
            instances_key = hashlib.sha256(instances.tobytes()).hexdigest()
        return SampleInfo(files, hasher.hexdigest(), instances_key, image.shape[:2], file_signatures), labels

    def require_unchanged(self, sample: SampleInfo) -> None:
        """Raise if the content of `sample` changed. It is hashed again only if a file's signature changed."""
        is_touched = _read_file_signatures(sample.files) != sample.file_signatures
        if is_touched and self.inspect_sample(sample.files)[0] != sample:
            raise RunError(f"{sample.files.image}: the image or its mask changed during the run.")


def _read_instance_ids(files: SampleFiles, size: tuple[int, int]) -> np.ndarray | None:
    if files.instances:
        return read_instances(files.instances)
    return files.annotation.rasterize_instances(size) if files.annotation else None


def _read_file_signatures(files: SampleFiles) -> tuple[FileSignature, ...]:
    try:
        statuses = [path.stat() for path in files.paths]
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Restore it, or the file that it links to.") from None
    # ctime also changes when a copy preserves the old mtime
    return tuple((status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses)


@dataclass(frozen=True)
class SegmentationDataset(Dataset[ImageAndLabels]):
    """The validated samples, in name order."""

    samples: list[SampleInfo]
    slices: dict[str, list[int]]  # indices into `samples`, never empty
    reader: SampleFileReader
    class_pixel_counts: np.ndarray | None  # annotated pixels of each class; None without annotations
    warnings: list[str]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> ImageAndLabels:
        return self.load_sample(self.samples[index])

    @property
    def pixel_format(self) -> PixelFormat:
        return self.reader.image_converter.pixel_format

    @property
    def sequences(self) -> list[str | None]:
        return [sample.sequence for sample in self.samples]

    @cached_property
    def train_indices(self) -> list[int]:
        """The samples on which a universal perturbation is fitted. It is scored on the others."""
        return select_train_indices([sample.group for sample in self.samples])

    @property
    def train_images(self) -> dict[int, str]:
        """The names of those samples, by index."""
        return {index: self.samples[index].name for index in self.train_indices}

    @property
    def clips(self) -> list[list[int]]:
        """The indices of each maximal run of two or more consecutive frames, in temporal order."""
        indices = {sample.name: index for index, sample in enumerate(self.samples)}
        next_indices = {
            indices[sample.previous_frame]: index
            for index, sample in enumerate(self.samples)
            if sample.previous_frame in indices
        }
        clips = [[index] for index in sorted(next_indices.keys() - next_indices.values())]
        for clip in clips:
            while clip[-1] in next_indices:
                clip.append(next_indices[clip[-1]])
        return clips

    @property
    def sha256(self) -> str:
        return hash_values([sample.key for sample in self.samples])

    @property
    def instances_sha256(self) -> str:
        """The hash of the instance masks, which `sha256` omits."""
        return hash_values([sample.instances_key for sample in self.samples])

    def load_sample(self, sample: SampleInfo) -> ImageAndLabels:
        image, labels = self.reader.read_sample(sample.files)
        self.reader.require_unchanged(sample)
        return image, labels

    def load_instances(self, sample: SampleInfo) -> np.ndarray | None:
        """Return H×W instance ids, with 0 for no instance, or None if the layout has none."""
        instance_ids = _read_instance_ids(sample.files, sample.size)
        self.reader.require_unchanged(sample)
        return instance_ids


def open_dataset(
    settings: DataSettings,
    classes: tuple[str, ...],
    palette: Palette | None,
    seed: int,
    merged_into: Mapping[int, int] | None = None,
    channel_count: int | None = None,
    max_bit_depth: int = MAX_BIT_DEPTH,
) -> SegmentationDataset:
    """Find, select and validate the samples.

    `merged_into` maps a class index to the one that replaces it. `channel_count` and `max_bit_depth` describe the
    images that the model takes.
    """
    validate_classes(settings, classes)
    settings = resolve_layout(settings)
    all_files = find_sample_files(settings)
    label_reader = _create_label_reader(settings, all_files, classes, palette, merged_into or {})

    def find_present_classes(files: SampleFiles) -> np.ndarray:
        labels = None
        if isinstance(label_reader, MaskReader):
            labels = label_reader.read_labels(files.mask) if files.mask else None
        elif files.annotation:
            labels = np.array(label_reader.map_shapes(files.annotation), int)
        return _count_pixels(labels, len(classes))[1:] > 0

    def inspect_and_count(files: SampleFiles) -> tuple[SampleInfo, np.ndarray]:
        sample, labels = reader.inspect_sample(files)
        sequence = find_sequence(files.name, settings.sequence_pattern)
        counts = _count_pixels(labels, len(classes))
        previous_frame, class_areas = previous_frames.get(files.name), tuple(counts[1:].tolist())
        return replace(sample, sequence=sequence, previous_frame=previous_frame, class_areas=class_areas), counts

    previous_frames = find_previous_frames((files.name for files in all_files), settings.sequence_pattern)
    if settings.sample and settings.sample < len(all_files):
        sample_seed = seed if settings.sample_seed is None else settings.sample_seed
        all_files.sort(key=lambda files: hash_values(sample_seed, files.name))
        has_class = np.array(map_in_threads(find_present_classes, all_files))
        all_files = select_subset(all_files, has_class, settings)
    first_image = read_image(all_files[0].image, upright=False)
    converter = create_image_converter(first_image, settings.bit_depth, channel_count, max_bit_depth)
    reader = SampleFileReader(converter, label_reader, settings.exif_orientation)
    slices = {
        name: [index for index, files in enumerate(all_files) if name in files.slices] for name in settings.slices
    }
    samples, sample_counts = zip(*map_in_threads(inspect_and_count, all_files), strict=True)
    warnings = _list_source_warnings(settings, all_files)
    if settings.ground_truth == "prediction":
        return SegmentationDataset(list(samples), slices, reader, None, warnings)
    pixel_counts = np.sum(sample_counts, axis=0)
    if settings.format in SHAPE_FORMATS:
        _require_covered_pixels(samples, pixel_counts)
    else:
        warnings += _validate_pixel_counts(pixel_counts, settings, classes, all_files[0])
    return SegmentationDataset(list(samples), slices, reader, pixel_counts[1:], warnings)


def _create_label_reader(
    settings: DataSettings,
    all_files: list[SampleFiles],
    classes: tuple[str, ...],
    palette: Palette | None,
    merged_into: Mapping[int, int],
) -> MaskReader | CategoryMapping:
    if settings.format in SHAPE_FORMATS:
        return CategoryMapping(settings, classes, merged_into)
    mapping = LabelMapping(settings, classes, palette)
    for source_class, target_class in merged_into.items():
        mapping.merge_class(source_class, target_class)
    appearances = map_in_threads(inspect_mask, [files.mask for files in all_files if files.mask])
    return MaskReader(mapping, appearances, settings.palette_masks)


def _list_source_warnings(settings: DataSettings, all_files: list[SampleFiles]) -> list[str]:
    if settings.factory and settings.root and not accepts_root(settings.factory):
        return [f"The data does not come from {settings.root}, as data.factory has no parameter `root`."]
    if names := [files.name for files in all_files if files.annotation and not files.annotation.has_file]:
        return [f"{len(names)} image(s), such as {names[0]}, have no label file and count as background, as in YOLO."]
    return []


def _require_covered_pixels(samples: Sequence[SampleInfo], pixel_counts: np.ndarray) -> None:
    """Reject annotations that leave only the background to be scored, as those in the wrong units do."""
    shape_ids = (annotation.rasterize(sample.size) for sample in samples if (annotation := sample.files.annotation))
    if not pixel_counts[1:].any() or not any(ids.any() for ids in shape_ids):
        raise InputError(
            f"{samples[0].files.image.parent}: no shape covers a scored pixel of these images. Check "
            "data.annotation_file, data.label_map and the units of the coordinates."
        )


def _count_pixels(labels: np.ndarray | None, num_classes: int) -> np.ndarray:
    """Return the number of ignored pixels, followed by that of each class."""
    if labels is None:
        return np.zeros(num_classes + 1, int)
    return np.bincount(labels.ravel() - IGNORED, minlength=num_classes + 1)


def _validate_pixel_counts(
    pixel_counts: np.ndarray, settings: DataSettings, classes: tuple[str, ...], first_files: SampleFiles
) -> list[str]:
    """Reject masks that were certainly misread, and return warnings for those that may have been."""
    ignored_count, class_counts = pixel_counts[0], pixel_counts[1:]
    if len(classes) == 2 and ignored_count and not class_counts[1] and settings.ignore_index in (None, 255):
        raise InputError(
            f"{first_files.mask}: the masks contain only 0 and 255, and 255 means 'ignore', so '{classes[1]}' would "
            "never be scored. Set data.label_map: {255: 1}."
        )
    if not class_counts.any():
        raise InputError(f"{first_files.mask}: every pixel of every mask is ignored. Correct data.ignore_index.")
    if settings.reduce_zero_label and not class_counts[-1]:
        return [
            f"The last class, '{classes[-1]}', is empty after the labels were shifted down by one. If the masks "
            "were already shifted, set data.reduce_zero_label: false."
        ]
    return []


def map_in_threads[Argument, Result](
    function: Callable[[Argument], Result], arguments: Iterable[Argument]
) -> list[Result]:
    with ThreadPoolExecutor(min(count_cpus(), _MAX_THREADS)) as pool:
        return list(pool.map(function, arguments))
