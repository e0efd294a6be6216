"""Loading a `Model` from a path, URL, import path or Python object, and opening a data set for it."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from segguard.config.data import DataSettings
from segguard.data import SegmentationDataset, open_dataset
from segguard.errors import InputError, MissingModelSettingError
from segguard.models.base import Model, NetworkModel
from segguard.models.checkpoint import extract_weights, read_checkpoint
from segguard.models.class_merging import merge_classes
from segguard.models.formats.ddcat import is_ddcat_checkpoint, load_ddcat_checkpoint
from segguard.models.formats.huggingface import download_snapshot, load_pretrained
from segguard.models.formats.loading import find_graph_reader, load_exported_model
from segguard.models.formats.mmseg.dataset import (
    build_data_settings,
    get_loader_options,
    ignores_orientation,
    require_same_pixels,
)
from segguard.models.formats.mmseg.registry import import_mmseg
from segguard.models.formats.mmseg.segmentor import find_config, load_mmseg_checkpoint
from segguard.models.formats.pytorch import load_factory_checkpoint, load_module
from segguard.models.formats.smp import is_smp_directory, load_smp_directory
from segguard.models.remote.function import load_function
from segguard.models.remote.model import load_remote_model
from segguard.models.spec import ModelSpec
from segguard.utils.files import hash_files, hash_values
from segguard.utils.logging import MODEL_TOKEN_VARIABLE, read_secret
from segguard.utils.pixel_format import PixelFormat
from segguard.utils.process import import_object

ModelSource = str | os.PathLike[str] | nn.Module | Callable[..., Any]
MODEL_SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors", ".onnx", ".pt2")


def is_served_model_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://", "grpc://")) or bool(re.match(r"[\w.-]+:\d+(/|$)", name))


def is_function_name(name: str) -> bool:
    """Return whether `name` has the form `package.module:function`."""
    return bool(re.fullmatch(r"[\w.]+:[^\W\d][\w.]*", name))


def validate_stored_model_name(stored_name: str, trust_code: bool) -> None:
    """Reject a model name from a report, which is untrusted, if it would import code or receive the token."""
    if is_function_name(stored_name) and not trust_code:
        raise InputError(f"The report names the Python function {stored_name}. To run it, pass it as --model.")
    if is_served_model_url(stored_name) and read_secret(MODEL_TOKEN_VARIABLE):
        raise InputError(
            f"The report names the server {stored_name}. To send it {MODEL_TOKEN_VARIABLE}, pass it as --model."
        )


def load_model(model: ModelSource, spec: ModelSpec, imports: Sequence[str] = ()) -> Model:
    if imports:
        import_mmseg()  # custom modules import mmseg.models
    for name in imports:
        import_object(name)
    loaded = _load_source(model, spec)
    if loaded.channel_count:
        loaded.set_pixel_format(PixelFormat(loaded.channel_count))
    if input_filter := spec.settings.input_filter:
        loaded.set_input_filter(input_filter.threshold)
        loaded.config_sha256 = hash_values(loaded.config_sha256, input_filter.model_dump())
    return merge_classes(loaded, spec.settings.merge) if spec.settings.merge else loaded


def _load_source(model: ModelSource, spec: ModelSpec) -> Model:
    if isinstance(model, str) and is_served_model_url(model):
        return load_remote_model(spec)
    if isinstance(model, str) and is_function_name(model) and not Path(model).exists():
        model = import_object(model.replace(".py:", ":"))
        if not callable(model):
            raise spec.create_error("it is not a function. Name one that takes an image and returns its labels.")
    if isinstance(model, nn.Module):
        return load_module(model, spec)
    if callable(model):
        return load_function(model, spec)
    path = Path(model)
    if path.is_file():
        return _load_file(path, spec)
    if _is_hub_id(path):
        path = download_snapshot(os.fspath(model), spec)
    if (path / "config.json").is_file():
        load_directory = load_smp_directory if is_smp_directory(path) else load_pretrained
        return _mark_trainable(load_directory(path, spec))
    if path.is_dir():
        raise spec.create_error(
            "this directory has no config.json, so save_pretrained did not write it. Name the model's file."
        )
    raise spec.create_error("no such file. Check the path given as --model.")


def _mark_trainable(model: NetworkModel) -> NetworkModel:
    model.trainable = True
    return model


def _is_hub_id(path: Path) -> bool:
    matches_pattern = re.fullmatch(r"\w[\w-]*/\w[\w.-]*", path.as_posix()) and path.suffix.lower() not in MODEL_SUFFIXES
    return bool(matches_pattern) and not path.parent.exists()


def _load_file(path: Path, spec: ModelSpec) -> NetworkModel:
    try:
        sha256 = hash_files(path)
    except OSError as error:
        raise spec.create_error(f"cannot read it: {error.strerror}.") from None
    if reader := find_graph_reader(path):
        return load_exported_model(path, reader, spec)
    checkpoint = read_checkpoint(path, spec)
    if isinstance(checkpoint, nn.Module):
        return load_module(checkpoint, spec)
    if spec.settings.factory:
        return _mark_trainable(load_factory_checkpoint(checkpoint, sha256, spec))
    if (config := find_config(checkpoint, spec)) is not None:
        return _mark_trainable(load_mmseg_checkpoint(checkpoint, config, sha256, spec))
    if is_ddcat_checkpoint(weights := extract_weights(checkpoint, spec)):
        return load_ddcat_checkpoint(weights, sha256, spec)
    raise spec.create_error(
        "it contains weights but does not describe the network. Pass its mmseg config with --config, or set "
        "model.factory in the policy.",
        MissingModelSettingError,
    )


def resolve_data_settings(model: Model, settings: DataSettings) -> DataSettings:
    """Complete the policy's `data` section from the model's mmseg config."""
    if settings.format == "mmseg":
        settings = build_data_settings(model.config, settings, len(model.classes), model.source)
    if settings.exif_orientation is None and ignores_orientation(model.config):
        settings = settings.model_copy(update={"exif_orientation": "ignore"})
    return settings


def open_model_dataset(model: Model, settings: DataSettings, seed: int) -> SegmentationDataset:
    settings = resolve_data_settings(model, settings)
    if model.reduces_zero_label and _is_label_shift_ambiguous(settings):
        raise InputError(
            f"{model.source}: its image processor sets do_reduce_labels, so it was trained on masks in which 0 is "
            "unlabelled. Set data.reduce_zero_label: true if that applies to your masks, or false if 0 is a class."
        )
    dataset = open_dataset(
        settings, model.classes, model.palette, seed, model.merged_into, model.channel_count, model.max_bit_depth
    )
    model.set_pixel_format(dataset.pixel_format)
    if options := get_loader_options(model.config):
        for sample in dataset.samples:
            require_same_pixels(options, sample.files.image, dataset.load_sample(sample)[0])
    return dataset


def _is_label_shift_ambiguous(settings: DataSettings) -> bool:
    reads_plain_masks = settings.format == "folder" and settings.ground_truth == "annotations"
    return reads_plain_masks and settings.reduce_zero_label is None and not settings.label_map
