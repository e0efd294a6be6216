"""Discovery of each sample's files: directory scans, pairing of images with masks, list files and slices.

A file's *name* is its path relative to its directory. Its *stem* is the name without the suffix and the extension, and
is equal for an image and its masks.
"""

import csv
import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path, PurePosixPath

from segguard.config.data import SHAPE_FORMATS, DataSettings
from segguard.data import factory
from segguard.data.annotations import ImageAnnotation, read_coco_file, read_yolo_config, read_yolo_labels
from segguard.data.io import CITYSCAPES_INSTANCE_SUFFIX, VOC_INSTANCE_DIRECTORY
from segguard.errors import InputError

IMAGE_EXTENSIONS = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
MASK_EXTENSIONS = (".png", ".tif", ".tiff", ".bmp", ".gif", ".pgm")

_CITYSCAPES_LABEL_SUFFIXES = ("_gtFine_labelIds.png", "_gtFine_labelTrainIds.png")
_VOC_LABEL_DIRECTORY = "SegmentationClass"
_COLUMN_SEPARATORS = "\t,; "
_SEPARATOR_PATTERN = re.compile(f"[{_COLUMN_SEPARATORS}]+")
_NUMERIC_COLUMNS_PATTERN = re.compile(r"[-+.\d\s]+")
_MAX_PATH_LENGTH = 4096
_YOLO_CLASS_LIST_STEM = "classes"  # labeling tools write classes.txt among the labels
_FACTORY_FORMATS = {  # segguard has no reader for these
    "NIfTI": (".nii", ".nii.gz"),
    "DICOM": (".dcm", ".dicom", ".ima", "dicomdir"),
    "WebDataset": (".tar", ".tar.gz"),
    "volume or array": (".mha", ".mhd", ".nrrd", ".h5", ".hdf5", ".npy", ".npz", ".parquet", ".tfrecord"),
}
_MAX_INSPECTED_FILES = 1000  # in the search for those formats
_FACTORY_HINT = "Set data.factory to a function that returns a torch Dataset of (image, mask) from them."


@dataclass(frozen=True)
class SampleFiles:
    name: str  # of the image
    image: Path
    mask: Path | None
    instances: Path | None
    slices: frozenset[str]
    annotation: ImageAnnotation | None = field(default=None, compare=False)  # in place of `mask`
    export_directory: factory.ExportDirectory | None = field(default=None, compare=False)  # keeps the files alive

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.image, self.mask, self.instances) if path]


@dataclass(frozen=True)
class FileIndex:
    """The files under `directory` whose names end in one of `endings`."""

    directory: Path
    endings: tuple[str, ...]
    paths_by_stem: dict[str, list[Path]]

    @property
    def stems(self) -> set[str]:
        return set(self.paths_by_stem)

    @property
    def paths(self) -> set[Path]:
        return {path for paths in self.paths_by_stem.values() for path in paths}

    def get_path(self, stem: str) -> Path:
        path, *duplicates = self.paths_by_stem[stem]
        if duplicates:
            raise InputError(f"{path} and {duplicates[0].name} have the same name. Remove or rename one.")
        return path

    def get_name(self, stem: str) -> str:
        return _normalize_name(self.paths_by_stem[stem][0].relative_to(self.directory).as_posix())

    def exclude_paths(self, excluded: Collection[Path]) -> FileIndex:
        """Return the index without the files of another kind that share its directory."""
        remaining = {
            stem: [path for path in paths if path not in excluded] for stem, paths in self.paths_by_stem.items()
        }
        return replace(self, paths_by_stem={stem: paths for stem, paths in remaining.items() if paths})

    def make_relative(self, user_path: str) -> str:
        """Convert a path that is relative to `directory`, or to any of its parents, to one relative to `directory`."""
        path = _normalize_name(PurePosixPath(user_path.replace("\\", "/")).as_posix().lstrip("/"))
        parts = self.directory.parts[1:] if self.directory.is_absolute() else self.directory.parts
        prefixes = (_normalize_name("/".join(parts[start:])) + "/" for start in range(len(parts)))
        return path.removeprefix(next(filter(path.startswith, prefixes), ""))

    def find_stem(self, user_path: str) -> str | None:
        """Return the stem of the file that `user_path` identifies by its stem, its name or a longer path."""
        names = (_normalize_name(user_path), self.make_relative(user_path))
        candidates = (stem for name in names for stem in (name, _strip_ending(name, self.endings)))
        return next((stem for stem in candidates if stem in self.paths_by_stem), None)


def find_sample_files(settings: DataSettings) -> list[SampleFiles]:
    """Return the samples in name order. `settings` must come from `resolve_layout`."""
    root, export_directory = Path(settings.root or ""), None
    if settings.factory:
        export_directory = factory.export_samples(settings)
        images, masks, instances = _scan_layout(export_directory.path, settings)
    elif settings.format in SHAPE_FORMATS:
        return _find_shape_samples(root, settings)
    else:
        images, masks, instances = _scan_layout(root, settings)
    stems = _select_stems(root, settings, images)
    if masks:
        _require_annotations(stems, images, masks, "mask", "data.label_suffix")
    if masks and not settings.list:
        _reject_unpaired_masks(images, masks)
    if instances:
        _require_annotations(stems, images, instances, "instance mask", "data.instance_suffix")
    return [
        replace(
            files,
            mask=masks.get_path(stem) if masks else None,
            instances=instances.get_path(stem) if instances else None,
            export_directory=export_directory,
        )
        for stem, files in _describe_images(root, settings, images, stems).items()
    ]


def _select_stems(root: Path, settings: DataSettings, images: FileIndex) -> set[str]:
    stems = read_list_file(root / settings.list, images, settings.labels) if settings.list else images.stems
    if not stems:
        raise InputError(
            f"{images.directory}: no images to check, as no name there ends in {', '.join(images.endings)}. Correct "
            "data.root, data.images or data.image_suffix, or read another format in data.factory."
        )
    return stems


def _describe_images(root: Path, settings: DataSettings, images: FileIndex, stems: set[str]) -> dict[str, SampleFiles]:
    """Return the samples without their annotations, by stem and in name order."""
    slices = {name: _resolve_slice(name, entries, root, images, stems) for name, entries in settings.slices.items()}
    return {
        stem: SampleFiles(
            name=images.get_name(stem),
            image=images.get_path(stem),
            mask=None,
            instances=None,
            slices=frozenset(name for name, members in slices.items() if stem in members),
        )
        for stem in sorted(stems, key=images.get_name)
    }


def _reject_factory_formats(directory: Path) -> None:
    for path in islice(directory.rglob("*"), _MAX_INSPECTED_FILES):
        for format_name, endings in _FACTORY_FORMATS.items():
            if path.name.lower().endswith(endings):
                raise InputError(f"{path}: segguard has no reader for {format_name} files. {_FACTORY_HINT}")


# COCO and YOLO


def _find_shape_samples(root: Path, settings: DataSettings) -> list[SampleFiles]:
    index_annotations = _index_coco_annotations if settings.format == "coco" else _index_yolo_annotations
    images, annotations = index_annotations(root, settings)
    samples = _describe_images(root, settings, images, _select_stems(root, settings, images))
    for files in samples.values():
        if not files.image.exists():
            raise InputError(
                f"{files.image}: it is in {settings.annotation_file}, but does not exist. Restore it, correct "
                "data.images, or name the images to check in a data.list file."
            )
    if settings.ground_truth == "prediction":
        return list(samples.values())
    return [replace(files, annotation=annotations[stem]) for stem, files in samples.items()]


def _index_coco_annotations(root: Path, settings: DataSettings) -> tuple[FileIndex, dict[str, ImageAnnotation]]:
    """The images are those that the file lists, since their directory may contain other splits too."""
    path = root / str(settings.annotation_file)
    annotations_by_name = read_coco_file(path)
    if not annotations_by_name:
        raise InputError(f"{path}: it lists no images.")
    directory = root / settings.images if settings.images else _find_coco_images(root, path, annotations_by_name)
    paths_by_stem: dict[str, list[Path]] = {}
    annotations = {}
    for name, annotation in annotations_by_name.items():
        stem = _strip_ending(name, IMAGE_EXTENSIONS) or name
        paths_by_stem.setdefault(stem, []).append(directory / name)
        annotations[stem] = annotation
    return FileIndex(directory, IMAGE_EXTENSIONS, paths_by_stem), annotations


def _find_coco_images(root: Path, annotation_path: Path, names: Collection[str]) -> Path:
    """Return the first usual directory that has a listed image. The images of instances_val2017.json are in val2017."""
    split = annotation_path.stem.rpartition("_")[2]
    parent = annotation_path.parent
    candidates = (root / "images" / split, root / split, parent / "images", parent, root / "images", root)
    return next((directory for directory in candidates if any((directory / name).is_file() for name in names)), root)


def _index_yolo_annotations(root: Path, settings: DataSettings) -> tuple[FileIndex, dict[str, ImageAnnotation]]:
    hint = f"Check data.root and the directories in {settings.annotation_file}."
    images = scan_directory(root / str(settings.images), settings.image_suffix, IMAGE_EXTENSIONS, hint)
    if settings.ground_truth == "prediction":
        return images, {}
    labels = scan_directory(root / str(settings.labels), settings.label_suffix, (".txt",), hint)
    stems = _select_stems(root, settings, images)
    if not stems & labels.stems:
        raise InputError(f"{labels.directory}: it has no .txt file for any image in {images.directory}. {hint}")
    if not settings.list:
        _reject_unpaired_masks(images, labels.exclude_paths(labels.paths_by_stem.get(_YOLO_CLASS_LIST_STEM, ())))
    categories = read_yolo_config(root / str(settings.annotation_file)).categories
    annotations = {stem: ImageAnnotation(str(images.get_path(stem)), (), has_file=False) for stem in stems}
    annotations |= {stem: read_yolo_labels(labels.get_path(stem), categories) for stem in sorted(stems & labels.stems)}
    return images, annotations


# Directory scans


def _scan_layout(root: Path, settings: DataSettings) -> tuple[FileIndex, FileIndex | None, FileIndex | None]:
    """Return the images, masks and instance masks. In a shared directory, their suffixes distinguish them."""
    hint = "Check data.format, data.root and data.images, or read another format in data.factory."
    if not (root / str(settings.images)).is_dir():
        _reject_factory_formats(root)
    images = scan_directory(root / str(settings.images), settings.image_suffix, IMAGE_EXTENSIONS, hint)
    if not images.stems:
        _reject_factory_formats(images.directory)
    if settings.ground_truth == "prediction":
        return images, None, None
    hint = "Check data.format, data.root and data.labels. Without masks, set data.ground_truth: prediction."
    masks = scan_directory(root / str(settings.labels), settings.label_suffix, MASK_EXTENSIONS, hint)
    instances = _scan_instances(root, settings)
    if images.directory.samefile(masks.directory) or masks.directory.is_relative_to(images.directory):
        images = images.exclude_paths(masks.paths)
    elif images.directory.is_relative_to(masks.directory):
        masks = masks.exclude_paths(images.paths)
    if instances:
        images, masks = images.exclude_paths(instances.paths), masks.exclude_paths(instances.paths)
    return images, masks, instances


def _scan_instances(root: Path, settings: DataSettings) -> FileIndex | None:
    """Return the instance masks that the policy names, else those that accompany Cityscapes' or VOC's masks."""
    hint = "Check data.root and data.instances."
    label_directory = root / str(settings.labels)
    is_cityscapes = settings.label_suffix in _CITYSCAPES_LABEL_SUFFIXES
    suffix = settings.instance_suffix or (CITYSCAPES_INSTANCE_SUFFIX if is_cityscapes else None)
    if settings.instances:
        return scan_directory(root / settings.instances, suffix, MASK_EXTENSIONS, hint)
    if settings.instance_suffix:
        return scan_directory(label_directory, suffix, MASK_EXTENSIONS, hint)
    if is_cityscapes:
        directory = label_directory
    elif label_directory.name == _VOC_LABEL_DIRECTORY and label_directory.with_name(VOC_INSTANCE_DIRECTORY).is_dir():
        directory = label_directory.with_name(VOC_INSTANCE_DIRECTORY)
    else:
        return None
    instances = scan_directory(directory, suffix, MASK_EXTENSIONS, hint)
    return instances if instances.paths_by_stem else None


def scan_directory(directory: Path, suffix: str | None, extensions: tuple[str, ...], hint: str) -> FileIndex:
    """Index the non-hidden files, at any depth, whose names end in `suffix` and one of `extensions`."""

    def raise_input_error(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}. {hint}")

    suffix = suffix or ""
    has_extension = suffix.lower().endswith((*IMAGE_EXTENSIONS, *MASK_EXTENSIONS, *extensions))
    endings = (suffix,) if has_extension else tuple(suffix + extension for extension in extensions)
    paths_by_stem: dict[str, list[Path]] = {}
    for parent, subdirectories, file_names in os.walk(directory, onerror=raise_input_error, followlinks=True):
        subdirectories[:] = [name for name in subdirectories if not name.startswith((".", "__MACOSX"))]
        for name in subdirectories:
            _reject_symlink_cycle(Path(parent, name))
        for path in (Path(parent, name) for name in sorted(file_names) if not name.startswith(".")):
            if (stem := _strip_ending(path.relative_to(directory).as_posix(), endings)) is not None:
                paths_by_stem.setdefault(stem, []).append(path)
    return FileIndex(directory, endings, paths_by_stem)


def _reject_symlink_cycle(directory: Path) -> None:
    """A link to a directory on the current path would list the same files repeatedly."""
    if directory.is_symlink():
        target = directory.resolve()
        if any(parent.resolve().is_relative_to(target) for parent in directory.parents):
            raise InputError(f"{directory}: this symbolic link to {target} forms a cycle. Remove the link.")


def _normalize_name(name: str) -> str:
    """macOS stores accents as two code points, and a name may contain bytes that are not UTF-8."""
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))


def _strip_ending(name: str, endings: tuple[str, ...]) -> str | None:
    for ending in endings:
        if name.lower().endswith(ending.lower()):
            return _normalize_name(name[: -len(ending)])
    return None


# Pairing


def _require_annotations(stems: set[str], images: FileIndex, annotations: FileIndex, kind: str, key: str) -> None:
    if missing := stems - annotations.stems:
        stem = min(missing)
        expected_path = annotations.directory / f"{stem}{annotations.endings[0]}"
        hint = _suggest_suffixes(images.get_path(stem), expected_path.parent, key) if missing == stems else None
        raise InputError(
            f"{images.get_path(stem)}: it has no {kind} at {expected_path}. "
            + (hint or f"Add the {kind}, remove the image, or correct {key}.")
        )


def _suggest_suffixes(image_path: Path, directory: Path, key: str) -> str | None:
    """Find the file in `directory` whose name is most similar to the image's, and the suffixes that pair the two."""
    names = sorted(path.name for path in directory.glob("*") if path != image_path)
    prefixes = [image_path.name[: separator.start()] for separator in re.finditer(r"[._-]", image_path.name)]
    for prefix in reversed(prefixes):
        pattern = re.compile(re.escape(prefix) + r"[._-]\D")
        if not (similar_names := [name for name in names if pattern.match(name)]):
            continue
        if not (mask_names := [name for name in similar_names if name.lower().endswith(MASK_EXTENSIONS)]):
            return f"{similar_names[0]} is not in a format for masks. Save them as PNG, or read them in data.factory."
        suffixes = " or ".join(name.removeprefix(prefix) for name in mask_names)
        image_suffix = image_path.name.removeprefix(prefix)
        image_setting = "" if prefix == image_path.stem else f"data.image_suffix: {image_suffix} and "
        return f"To pair it with a file of a similar name, set {image_setting}{key}: {suffixes}."
    return None


def _reject_unpaired_masks(images: FileIndex, masks: FileIndex) -> None:
    """A mask without an image means that part of the data is missing, and would not be evaluated."""
    if unpaired := masks.stems - images.stems:
        raise InputError(
            f"{masks.paths_by_stem[min(unpaired)][0]}: its image is missing from {images.directory} ({len(unpaired)} "
            f"of {len(masks.stems)} masks have none). Restore the images, or name those to check in a data.list file."
        )


# List files


def read_list_file(path: Path, images: FileIndex, label_directory: str | None = None) -> set[str]:
    """Return the stems of the images that a file lists, one in each line.

    Further columns are skipped, and so are lines that name a listed image's annotation in `label_directory`.
    """
    stems, unmatched_lines = set(), {}
    for line_number, line in enumerate(_read_lines(path), start=1):
        if not line.strip(_COLUMN_SEPARATORS) or line.startswith("#"):
            continue
        stem = images.find_stem(line) or next(filter(None, map(images.find_stem, _list_candidate_names(line))), None)
        if stem is None:
            unmatched_lines[line_number] = line
        else:
            stems.add(stem)
    for line_number, line in unmatched_lines.items():
        if not (label_directory and _is_annotation_path(line, label_directory, stems)):
            raise InputError(
                f"{path}:{line_number}: there is no image '{line}' in {images.directory}. Restore the image, correct "
                "the line, or start it with # if it is a heading."
            )
    if not stems:
        raise InputError(f"{path}: the list is empty. Name one image in each line.")
    return stems


def _is_annotation_path(line: str, label_directory: str, stems: set[str]) -> bool:
    """Return whether `line` is a path in `label_directory` that consists of one of `stems` and a suffix."""
    path = PurePosixPath(_normalize_name(line.replace("\\", "/")))
    if not path.is_relative_to(label_directory):
        return False
    name = path.relative_to(label_directory).as_posix()
    return any(name[: separator.start()] in stems for separator in re.finditer(r"[._-]", name))


def _read_lines(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except OSError as error:
        raise InputError(f"{path}: cannot read the list of images: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: the list of images is not UTF-8 text. Save it as UTF-8.") from None


def _list_candidate_names(line: str) -> list[str]:
    """Return each text that could be the line's first column, longest first, since a name may contain separators."""
    line = line[:_MAX_PATH_LENGTH]
    if line.startswith('"'):
        return [next(csv.reader([line], delimiter=separator))[0].strip() for separator in _COLUMN_SEPARATORS]
    splits = ((line[: match.start()], match[0], line[match.end() :]) for match in _SEPARATOR_PATTERN.finditer(line))
    return [name for name, separator, remainder in splits if _is_column_boundary(name, separator, remainder)][::-1]


def _is_column_boundary(name: str, separator: str, remainder: str) -> bool:
    """Distinguish `a labels/a.png` and `a 1`, which have two columns, from the names `a copy.png` and `a (2)`."""
    if not remainder or "\t" in separator or name.lower().endswith(IMAGE_EXTENSIONS):
        return True
    next_token = _SEPARATOR_PATTERN.split(remainder)[0]
    if "/" in next_token:
        return True
    is_mask_name = next_token.startswith(name)
    if separator.strip():
        return is_mask_name or not next_token.lower().endswith(IMAGE_EXTENSIONS)
    return is_mask_name or bool(_NUMERIC_COLUMNS_PATTERN.fullmatch(remainder))


# Slices


def _resolve_slice(name: str, entries: Sequence[str], root: Path, images: FileIndex, all_stems: set[str]) -> set[str]:
    """Return those of `all_stems` that a slice's globs, image names and list files select."""
    stems: set[str] = set()
    for entry in entries:
        if not (matches := _resolve_slice_entry(entry, root, images)):
            raise InputError(
                f"data.slices.{name}: '{entry}' matches no image and is not a list file in {root}. Image names "
                f"look like '{images.get_name(min(all_stems))}'. Correct it, or remove it."
            )
        stems |= matches
    if not stems & all_stems:
        raise InputError(f"data.slices.{name}: the slice is empty, as none of its images is in data.list.")
    return stems & all_stems


def _resolve_slice_entry(entry: str, root: Path, images: FileIndex) -> set[str]:
    if stem := images.find_stem(entry):
        return {stem}
    if not entry.lower().endswith(IMAGE_EXTENSIONS) and (root / entry).is_file():
        return read_list_file(root / entry, images)
    glob = images.make_relative(entry)
    globs = {glob, glob.replace("**/", "")}  # `**/` also matches zero directories
    return {stem for stem in images.stems if any(_matches_glob(glob, images.get_name(stem), stem) for glob in globs)}


def _matches_glob(glob: str, name: str, stem: str) -> bool:
    """Match `glob` against `name` and `stem`, with and without their directories, and against those directories."""
    path = PurePosixPath(name)
    candidates = (name, stem, path.name, PurePosixPath(stem).name, *map(str, path.parents[:-1]))
    return any(fnmatchcase(candidate, glob) for candidate in candidates)
