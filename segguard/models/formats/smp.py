"""A directory that segmentation-models-pytorch's `save_pretrained` wrote."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from torch import nn

from segguard.models.adapters import NetworkAdapter
from segguard.models.base import NetworkModel
from segguard.models.checkpoint import extract_weights, load_weights, read_checkpoint
from segguard.models.inference.pipeline import Pipeline
from segguard.models.spec import FixedResize, ModelSpec
from segguard.utils.files import hash_files
from segguard.utils.pixel_format import MAX_BIT_DEPTH, MIN_BIT_DEPTH, RGB8

_CLASS_KEY = "_model_class"  # in config.json; transformers does not write it
_WEIGHTS_FILE_NAME = "model.safetensors"
ALBUMENTATIONS_FILE_NAME = "albumentations_config_eval.json"
_FILE_NAMES = ("config.json", _WEIGHTS_FILE_NAME, ALBUMENTATIONS_FILE_NAME)
_GEOMETRIC_STEPS = ("Resize", "LongestMaxSize", "SmallestMaxSize", "PadIfNeeded", "CenterCrop")


def is_smp_directory(directory: Path) -> bool:
    try:
        return _CLASS_KEY in _read_config(directory)
    except OSError, ValueError, TypeError:
        return False


def load_smp_directory(directory: Path, spec: ModelSpec) -> NetworkModel:
    config, weights_path = _read_config(directory), directory / _WEIGHTS_FILE_NAME
    network: Any = _build_network(config, spec)
    load_weights(network, extract_weights(_read_weights(weights_path, spec), spec), spec)
    network.name_or_path = str(directory)  # as in transformers; `harden` copies the preprocessing from there
    pipeline, has_normalization = _read_pipeline(directory / ALBUMENTATIONS_FILE_NAME, spec)
    files = [path for name in _FILE_NAMES if (path := directory / name).exists()]
    return spec.create_network_model(
        NetworkAdapter(network, spec, len(spec.resolve_classes())),
        hash_files(*files),
        replace(pipeline, channel_count=config.get("in_channels", RGB8.channel_count)),
        has_normalization=has_normalization,
    )


def _read_config(directory: Path) -> dict[str, Any]:
    return json.loads((directory / "config.json").read_bytes())


def _read_weights(path: Path, spec: ModelSpec) -> Any:
    if not path.is_file():
        raise spec.create_error(f"it has no {_WEIGHTS_FILE_NAME}. Save the model with save_pretrained.")
    return read_checkpoint(path, spec)


def _build_network(config: dict[str, Any], spec: ModelSpec) -> nn.Module:
    """Build the network without downloading the encoder's pretrained weights, which the saved ones replace."""
    try:
        import segmentation_models_pytorch as smp
    except ImportError:
        raise spec.create_error(
            "it is a segmentation-models-pytorch model, which needs that package. Install segguard's `smp` extra."
        ) from None
    model_class = getattr(smp, str(config[_CLASS_KEY]), None)
    if not (isinstance(model_class, type) and issubclass(model_class, smp.base.SegmentationModel)):
        raise spec.create_error(
            f"segmentation-models-pytorch {smp.__version__} has no model '{config[_CLASS_KEY]}'. For your own "
            f"subclass, set model.factory and pass its {_WEIGHTS_FILE_NAME} as --model."
        )
    arguments = {name: value for name, value in config.items() if not name.startswith("_")}
    try:
        return model_class(**arguments | {"encoder_weights": None})
    except Exception as error:
        raise spec.create_error(f"its config.json does not build: {type(error).__name__}: {error}") from error


def _read_pipeline(path: Path, spec: ModelSpec) -> tuple[Pipeline, bool]:
    """Return the pipeline of a saved Albumentations transform, if any, and whether it defines the normalization."""
    pipeline, has_normalization = Pipeline(), False
    try:
        steps = json.loads(path.read_bytes())["transform"]["transforms"] if path.exists() else []
        for step in steps:
            match step["__class_fullname__"].rpartition(".")[2]:
                case "Normalize" if step.get("normalization", "standard") == "standard" and not has_normalization:
                    mean, std = (step["max_pixel_value"] * np.atleast_1d(step[key]) for key in ("mean", "std"))
                    pipeline = replace(
                        pipeline,
                        mean=tuple(mean.tolist()),
                        std=tuple(std.tolist()),
                        normalizes_values=True,
                        max_bit_depth=MIN_BIT_DEPTH if step["max_pixel_value"] == RGB8.max_value else MAX_BIT_DEPTH,
                    )
                    has_normalization = True
                case "Resize" if step["interpolation"] == cv2.INTER_LINEAR and not pipeline.resize:
                    pipeline = replace(pipeline, resize=FixedResize((step["height"], step["width"])))
                case name if name != "ToTensorV2" and not (name in _GEOMETRIC_STEPS and spec.settings.size):
                    hint = "Set model.size to replace it" if name in _GEOMETRIC_STEPS else "Export the model with it"
                    raise spec.create_error(f"{path.name} has a '{name}' step that segguard cannot apply. {hint}.")
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise spec.create_error(f"{path.name} is not valid: {type(error).__name__}: {error}.") from error
    return pipeline, has_normalization
