"""The directory layouts of standard data sets, each expressed as the `data` settings that it implies."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segguard.config import cityscapes
from segguard.config.base import to_list
from segguard.config.data import DataSettings
from segguard.data.annotations import read_yolo_config
from segguard.data.factory import IMAGE_DIRECTORY, MASK_DIRECTORY
from segguard.errors import InputError

CITYSCAPES_CLASSES = cityscapes.CLASSES
VOC_CLASSES = (
    "background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip
_VALIDATION_SPLITS = ("val", "validation")
_YOLO_FILES = ("data.yaml", "data.yml", "dataset.yaml")
_COCO_FILE_GLOBS = (  # COCO's own name, then those of common export tools
    "annotations/instances_{split}*.json",
    "{split}*/_annotations.coco.json",
    "annotations/{split}*.json",
    "{split}*.json",
)
_BDD100K_DIRECTORIES = (  # of the images and the masks, in its several releases
    ("images/10k", "labels/sem_seg/masks"),
    ("seg/images", "seg/labels"),
    ("10k", "labels"),
    ("images", "labels"),
)
_FACTORY_SETTINGS = {"images": IMAGE_DIRECTORY, "labels": MASK_DIRECTORY} | dict.fromkeys(
    ("image_suffix", "label_suffix", "instances", "instance_suffix")
)


@dataclass(frozen=True)
class Layout:
    markers: tuple[str, ...]  # globs; a data root in which one matches has this layout
    build_settings: Callable[[Path, str, DataSettings], dict[str, Any]]  # from the root, the split and the policy's
    classes: tuple[str, ...] = ()  # in the order of the mask values, if segguard knows their names
    requires_all_classes: bool = False  # a model with another class count needs data.label_map


def _build_cityscapes_settings(root: Path, split: str, settings: DataSettings) -> dict[str, Any]:
    labels = settings.labels or f"gtFine/{split}"
    has_train_ids = any((root / labels).rglob("*_gtFine_labelTrainIds.png"))
    suffix = settings.label_suffix or f"_gtFine_label{'Train' if has_train_ids else ''}Ids.png"
    return {
        "images": f"leftImg8bit/{split}",
        "labels": labels,
        "image_suffix": "_leftImg8bit.png",
        "label_suffix": suffix,
        "label_map": cityscapes.TO_TRAIN_IDS if suffix.endswith("labelIds.png") else {},
    }


def _build_voc_settings(root: Path, split: str, settings: DataSettings) -> dict[str, Any]:
    has_splits = settings.split is not None or (root / "ImageSets/Segmentation").exists()
    return {
        "images": "JPEGImages",
        "labels": "SegmentationClass",
        "list": f"ImageSets/Segmentation/{split}.txt" if has_splits else None,
        "label_map": {"#e0e0c0": "ignore"},
    }


def _build_ade20k_settings(root: Path, split: str, settings: DataSettings) -> dict[str, Any]:
    split = {"val": "validation", "train": "training"}.get(split, split)
    return {"images": f"images/{split}", "labels": f"annotations/{split}", "reduce_zero_label": True}


def _build_bdd100k_settings(root: Path, split: str, settings: DataSettings) -> dict[str, Any]:
    existing = (pair for pair in _BDD100K_DIRECTORIES if (root / pair[0] / split).is_dir())
    images, labels = (f"{directory}/{split}" for directory in next(existing, _BDD100K_DIRECTORIES[0]))
    has_suffix = any((root / (settings.labels or labels)).glob("*_train_id.png"))
    return {"images": images, "labels": labels, "label_suffix": "_train_id.png" if has_suffix else None}


def _build_coco_settings(root: Path, split: str, settings: DataSettings) -> dict[str, Any]:
    if settings.annotation_file:
        return {}
    for glob in _COCO_FILE_GLOBS:
        if len(paths := list(root.glob(glob.format(split=split)))) == 1:
            return {"annotation_file": paths[0].relative_to(root).as_posix()}
        if paths:
            break
    raise InputError(f"{root}: there is no single COCO file for the split '{split}'. Set data.annotation_file.")


def _build_yolo_settings(root: Path, split: str, settings: DataSettings) -> dict[str, Any]:
    name = settings.annotation_file or next((name for name in _YOLO_FILES if (root / name).is_file()), _YOLO_FILES[0])
    implied = {"annotation_file": name, "exif_orientation": "apply"}  # Ultralytics applies it
    if settings.images:
        images = Path(settings.images)
    elif (images := _find_yolo_split(root / name, split)).is_file():  # a list of paths under `images`
        implied["list"], images = str(images), images.with_name("images")
    labels = list(images.parts)
    if "images" in labels:
        labels[-1 - labels[::-1].index("images")] = "labels"
    return implied | {"images": str(images), "labels": str(Path(*labels))}


def _find_yolo_split(config_path: Path, split: str) -> Path:
    """Look beside the file first, because its `path` is often that of the machine that wrote it."""
    config = read_yolo_config(config_path)
    entries = list(filter(None, to_list(config.model_dump(include={"train", "val", "test"}).get(split))))
    if len(entries) != 1:
        raise InputError(f"{config_path}: it has {len(entries)} paths for '{split}', not one. Set data.images.")
    directory, entry = config_path.parent.absolute(), entries[0]
    candidates = (directory / entry.removeprefix("../"), directory / config.path / entry)  # Roboflow writes "../"
    return next((path for path in candidates if path.exists()), candidates[0])


# By `data.format`.
LAYOUTS = {
    "cityscapes": Layout(("leftImg8bit",), _build_cityscapes_settings, CITYSCAPES_CLASSES, requires_all_classes=True),
    "voc": Layout(("JPEGImages",), _build_voc_settings, VOC_CLASSES),
    "ade20k": Layout(("annotations/validation",), _build_ade20k_settings),
    "bdd100k": Layout(
        ("labels/sem_seg", "seg/labels"), _build_bdd100k_settings, CITYSCAPES_CLASSES, requires_all_classes=True
    ),
    "yolo": Layout(_YOLO_FILES, _build_yolo_settings),
    "coco": Layout(("annotations/instances_*.json", "*/_annotations.coco.json"), _build_coco_settings),
}
STANDARD_CLASSES = {name: layout.classes for name, layout in LAYOUTS.items()}


def detect_layout(root: Path) -> str:
    """Return the `data.format` of the directory `root`."""
    has_masks = any(
        any(root.glob(glob)) for glob in ("labels/*.png", "labels/*.tif", "labels/*/*.png", "labels/*/*.tif")
    )
    if has_masks and (root / "images").is_dir():
        return "folder"
    return next((name for name, layout in LAYOUTS.items() if _find_marker(root, layout)), "folder")


def _find_marker(root: Path, layout: Layout) -> Path | None:
    return next((path.relative_to(root) for glob in layout.markers for path in root.glob(glob)), None)


def resolve_layout(settings: DataSettings) -> DataSettings:
    """Add the keys that `settings.format` implies. Keys that the policy sets take precedence."""
    if settings.factory:
        return settings.model_copy(update=_FACTORY_SETTINGS)
    if settings.root is None:
        raise InputError("The policy has no data.root. Set it, or pass --data.")
    root = Path(settings.root)
    if not root.is_dir():
        raise InputError(f"{root}: the data directory does not exist. Correct data.root, or pass --data.")
    split = "val" if settings.split is None or settings.split in _VALIDATION_SPLITS else settings.split
    if settings.format not in LAYOUTS:
        return _resolve_generic_layout(root, split, settings)
    implied = LAYOUTS[settings.format].build_settings(root, split, settings)
    explicit = settings.model_dump(exclude_defaults=True)
    label_map = implied.get("label_map", {}) | settings.label_map
    return settings.model_copy(update=implied | explicit | {"label_map": label_map})


def _resolve_generic_layout(root: Path, split: str, settings: DataSettings) -> DataSettings:
    images, labels = settings.images or "images", settings.labels or "labels"
    uses_defaults = settings.images is None and settings.labels is None and settings.ground_truth == "annotations"
    if uses_defaults and (name := detect_layout(root)) in LAYOUTS:
        raise InputError(
            f"{root} has no masks in a labels directory, but it has {_find_marker(root, LAYOUTS[name])}. Set "
            f"data.format: {name}."
        )
    if split == "val":
        split = next((name for name in _VALIDATION_SPLITS if (root / images / name).is_dir()), "")
    directories = {"images": images, "labels": labels, "instances": settings.instances}
    return settings.model_copy(update={key: str(Path(path, split)) for key, path in directories.items() if path})


def validate_classes(settings: DataSettings, classes: tuple[str, ...]) -> None:
    """Reject a model whose `classes` cannot be those that the mask values denote."""
    if settings.label_map:
        return
    has_label_ids = settings.format != "cityscapes" and (settings.label_suffix or "").endswith("gtFine_labelIds.png")
    if has_label_ids and len(classes) == len(cityscapes.CLASSES):
        raise InputError("data.label_suffix names Cityscapes' labelIds, not classes. Set data.label_map: cityscapes.")
    if (layout := LAYOUTS.get(settings.format)) is None:
        return
    is_reordered = classes != layout.classes and set(classes) == set(layout.classes)
    if is_reordered or (layout.requires_all_classes and len(classes) != len(layout.classes)):
        raise InputError(
            f"data.format is {settings.format}, but the model's {len(classes)} classes are not its "
            f"{len(layout.classes)} in their usual order. Use a matching model, or map mask values to classes with "
            "data.label_map."
        )
