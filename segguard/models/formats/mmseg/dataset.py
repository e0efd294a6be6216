"""An mmseg config's test data set: class names, palette, file locations and loader settings."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np

from segguard.config.base import to_list
from segguard.config.data import DataSettings
from segguard.errors import InputError
from segguard.models.formats.mmseg.config import Config
from segguard.models.formats.mmseg.registry import find_registered_class, get_type_name, import_mmseg
from segguard.utils.pixel_format import MAX_BIT_DEPTH, MIN_BIT_DEPTH, RGB8, PixelFormat

_DEFAULT_IGNORE_INDEX = 255  # mmseg also assigns it to every pixel that it drops
_MAX_DECODER_DIFFERENCE = 1.0  # the mean difference between two JPEG decoders, in gray levels


RESIZE_STEPS = ("Resize", "ResizeToMultiple", "ResizeShortestEdge")
_IMAGE_LOADERS = ("LoadImageFromFile", "LoadImageFromNDArray")
NO_OP_STEPS = (*_IMAGE_LOADERS, "LoadAnnotations", "PackSegInputs", "ImageToTensor", "DefaultFormatBundle", "Collect")
KNOWN_STEPS = (*RESIZE_STEPS, *NO_OP_STEPS, "MultiScaleFlipAug", "Normalize", "Pad")


def _find_dataset_class(section: Config) -> Any:
    import_mmseg()
    from mmseg.registry import DATASETS

    name = str(section.get("type"))
    return DATASETS.module_dict.get(name.removeprefix("mmseg.")) or find_registered_class(name)


def get_metainfo(config: Config) -> dict[str, Any]:
    """Return `classes` and `palette`, as far as the config knows them."""
    section = get_test_dataset(config)
    legacy_metainfo = {key: section[key] for key in ("classes", "palette") if section.get(key)}
    return {
        **getattr(_find_dataset_class(section), "METAINFO", {}),
        **legacy_metainfo,
        **(section.get("metainfo") or {}),
    }


def build_data_settings(config: Config, policy_settings: DataSettings, num_classes: int, source: str) -> DataSettings:
    """Convert `format: mmseg` to the directory layout in `config`. `policy_settings` take precedence."""
    dataset_class = _find_dataset_class(get_test_dataset(config))
    parameters = inspect.signature(dataset_class).parameters.values() if dataset_class else ()
    section = {
        parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty
    } | get_test_dataset(config)
    prefix = section.get("data_prefix") or {}
    if not (images := prefix.get("img_path") or section.get("img_dir")):
        raise InputError(
            f"{source}: data.format is mmseg, but the model's config names no test image directory. Pass the "
            "whole config with --config, or describe the data with format: folder."
        )
    if problem := _describe_unsupported_feature(section, dataset_class, policy_settings):
        raise InputError(f"{source}: data.format is mmseg, but {problem}, or describe the data with format: folder.")
    shift = _shifts_labels(section) if policy_settings.reduce_zero_label is None else policy_settings.reduce_zero_label
    ignore_index = (
        _resolve_ignore_index(config, section, num_classes, source) if policy_settings.ignore_index is None else None
    )
    label_map = _build_subset_label_map(dataset_class, get_metainfo(config).get("classes") or [], shift)
    if ignore_index is not None and ignore_index != _DEFAULT_IGNORE_INDEX and (shift or label_map):
        label_map |= _build_ignore_map(ignore_index, label_map, shift)
        ignore_index = _DEFAULT_IGNORE_INDEX
    config_settings = {
        "root": str(Path(section.get("data_root") or "").resolve()),
        "images": images,
        "labels": prefix.get("seg_map_path") or section.get("ann_dir"),
        "image_suffix": section.get("img_suffix"),
        "label_suffix": section.get("seg_map_suffix"),
        "list": section.get("ann_file") or section.get("split") or None,
        "ignore_index": ignore_index,
        "reduce_zero_label": shift,
    }
    fixed_settings = {"format": "folder", "label_map": label_map | policy_settings.label_map}
    return DataSettings.model_validate(
        config_settings | policy_settings.model_dump(exclude_defaults=True) | fixed_settings
    )


def _describe_unsupported_feature(section: Config, dataset_class: Any, policy_settings: DataSettings) -> str | None:
    """Return the cause and a hint if mmseg would evaluate other files or labels than segguard."""
    from mmseg.datasets import BaseSegDataset

    name = get_type_name(section)
    if dataset_class is None and name not in ("", "CustomDataset"):  # the second is 0.x's plain data set
        return f"the defaults of '{name}' are unknown. Name the module that registers it with --import"
    if dataset_class and dataset_class.load_data_list is not BaseSegDataset.load_data_list and not policy_settings.list:
        return f"'{name}' finds its files in its own way. Name them in data.list"
    if section.get("indices") is not None and not (policy_settings.list or policy_settings.sample):
        return "its data set keeps only some images (`indices`). Set data.list or data.sample"
    for step in section.get("pipeline") or ():
        if get_type_name(step) not in KNOWN_STEPS:
            return f"its data set's pipeline has a '{get_type_name(step)}' step. Pass a config without it with --config"
    return None


def _shifts_labels(section: Config) -> bool:
    loaders = [step for step in section.get("pipeline") or () if get_type_name(step) == "LoadAnnotations"]
    return any(part.get("reduce_zero_label") for part in (section, *loaders))


def _resolve_ignore_index(config: Config, section: Config, num_classes: int, source: str) -> int:
    """Return the label excluded from the metrics. In 1.x that is the evaluator's; the data set's is unused."""
    dataset_index = section.get("ignore_index", _DEFAULT_IGNORE_INDEX)
    evaluators = config.get("test_evaluator") or config.get("val_evaluator")
    if not evaluators:
        return dataset_index
    evaluator_index = to_list(evaluators)[0].get("ignore_index", _DEFAULT_IGNORE_INDEX)
    if dataset_index >= num_classes and dataset_index not in (_DEFAULT_IGNORE_INDEX, evaluator_index):
        raise InputError(
            f"{source}: its data set ignores {dataset_index}, which is no class, but its evaluator ignores "
            f"{evaluator_index}. Set data.ignore_index to the value that means unlabelled."
        )
    return evaluator_index


def _build_subset_label_map(dataset_class: Any, classes: list[str], shift: bool) -> dict[str, str]:
    """Map mask values as mmseg does for some of a stock data set's classes: it shifts first, then renumbers."""
    default_classes = list(getattr(dataset_class, "METAINFO", {}).get("classes") or ())
    if not default_classes or default_classes == list(classes):
        return {}
    return {
        str(value): str(classes.index(name)) if name in classes else "ignore"
        for value, name in enumerate(default_classes, start=shift)
    }


def _build_ignore_map(label: int, label_map: dict[str, str], shift: bool) -> dict[str, str]:
    """Ignore the mask value that becomes `label`, since the evaluator sees masks shifted and renumbered."""
    values = [value for value, target in ({str(label + shift): str(label)} | label_map).items() if target == str(label)]
    return dict.fromkeys(values, "ignore")


def ignores_orientation(config: Config) -> bool:
    color_type = get_image_loader(config).get("color_type", "color")
    return color_type == "unchanged" or color_type.endswith("ignore_orientation")


def get_widest_pixel_format(config: Config) -> PixelFormat:
    """Return the channel count and the maximum bit depth that the image loader passes to the network."""
    color_type = get_image_loader(config).get("color_type", "color")
    if color_type != "unchanged":
        return PixelFormat(1, MIN_BIT_DEPTH) if color_type.startswith("grayscale") else RGB8
    backbone = config["model"].get("backbone") or {}
    return PixelFormat(backbone.get("in_channels", RGB8.channel_count), MAX_BIT_DEPTH)


def get_loader_options(config: Config) -> dict[str, str]:
    """Return the image loader's arguments that can change what it reads from a file."""
    loader, defaults = get_image_loader(config), {"color_type": "color", "imdecode_backend": "cv2"}
    return {key: loader[key] for key, default in defaults.items() if loader.get(key, default) != default}


def require_same_pixels(options: dict[str, str], path: Path, image: np.ndarray) -> None:
    """Reject a file that mmseg's loader, with `options`, decodes to other values than the H×W×C `image`."""
    from mmcv.transforms import LoadImageFromFile

    loaded = np.atleast_3d(LoadImageFromFile(**options)({"img_path": str(path)})["img"])
    reordered = np.dstack([loaded[..., :3][..., ::-1], loaded[..., 3:]]).astype(np.float32)  # from BGR or BGRA
    if loaded.shape != image.shape or np.abs(reordered - image).mean() > _MAX_DECODER_DIFFERENCE:
        arguments = ", ".join(f"{key}={value!r}" for key, value in options.items())
        raise InputError(
            f"{path}: with {arguments}, the model's config reads it as {loaded.dtype} of shape {list(loaded.shape)}, "
            f"with other values than the image of shape {list(image.shape)} that attacks modify. Save it as a PNG "
            "with the channels that the model takes."
        )


def get_test_dataset(config: Config) -> Config:
    """Return the config's test data set section, of either generation."""
    loader = config.get("test_dataloader") or config.get("val_dataloader") or {}
    return loader.get("dataset") or config.get("data", {}).get("test") or {}


def get_test_steps(config: Config) -> list[Config]:
    dataset_steps = get_test_dataset(config).get("pipeline")
    if "data" in config:  # 0.x runs the data set's pipeline; 1.x's inference_model runs test_pipeline
        return dataset_steps or config.get("test_pipeline") or []
    return config.get("test_pipeline") or dataset_steps or []


def get_image_loader(config: Config) -> Config:
    """Return the arguments of the step that reads images, from either of the config's test pipelines."""
    steps = [*(get_test_dataset(config).get("pipeline") or ()), *get_test_steps(config)]
    return {key: value for step in steps if get_type_name(step) in _IMAGE_LOADERS for key, value in step.items()}
