"""Loading files that contain their own graph: TorchScript, `torch.export` and ONNX.

A graph has no classes or preprocessing. They come from an mmseg config or from mmdeploy's `pipeline.json`.
"""

import json
import zipfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from segguard.config.base import to_list
from segguard.errors import InputError
from segguard.models.adapters import InputFormat, NetworkAdapter
from segguard.models.base import NetworkModel
from segguard.models.formats.graph import Graph, PerDeviceNetwork
from segguard.models.formats.mmseg.config import Config, read_config_file
from segguard.models.formats.mmseg.dataset import get_metainfo
from segguard.models.formats.mmseg.segmentor import read_pipeline
from segguard.models.formats.onnx.runtime import read_onnx
from segguard.models.formats.program import read_program
from segguard.models.formats.torchscript import read_torchscript
from segguard.models.inference.pipeline import Pipeline
from segguard.models.spec import ModelSpec, SourceModel
from segguard.utils.files import hash_files

GraphReader = Callable[[Path, ModelSpec], Graph]
_MMDEPLOY_FILE_NAME = "pipeline.json"


def find_graph_reader(path: Path) -> GraphReader | None:
    """Return the reader for `path`, or None if it contains weights only."""
    if path.suffix.lower() == ".onnx":
        return read_onnx
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        names = {name.partition("/")[2] for name in archive.namelist()}
    if "constants.pkl" in names:
        return read_torchscript
    return read_program if "archive_format" in names or path.suffix.lower() == ".pt2" else None


def load_exported_model(path: Path, read_graph: GraphReader, spec: ModelSpec) -> NetworkModel:
    try:
        graph = read_graph(path, spec)
    except InputError, MemoryError:
        raise
    except Exception as error:
        raise spec.create_error(f"cannot load the graph: {type(error).__name__}: {error}") from error
    preprocessing = _read_preprocessing(path, graph.input_format, spec)
    if graph.input_format.is_integer and "preprocessing_from" in preprocessing:
        # The graph normalizes its own input, so the policy's values describe only the source model.
        spec = replace(spec, settings=spec.settings.model_copy(update={"mean": None, "std": None}))
    num_classes = len(spec.resolve_classes(preprocessing.get("classes")))
    return spec.create_network_model(
        NetworkAdapter(PerDeviceNetwork(graph.load), spec, num_classes, graph.input_format),
        hash_files(path, *graph.external_weights),
        has_surrogate=graph.has_surrogate,
        optimizable=False,
        **preprocessing,
    )


def _read_preprocessing(path: Path, input_format: InputFormat, spec: ModelSpec) -> dict[str, Any]:
    """Return the arguments of `ModelSpec.create_network_model` that give the preprocessing and the classes."""
    config_path = spec.config or path.with_name(_MMDEPLOY_FILE_NAME)
    try:
        config = read_config_file(spec.config, spec.trust_code) if spec.config else _read_mmdeploy_config(config_path)
        if config is None and spec.exported_from:
            return _copy_preprocessing(spec.exported_from, input_format, spec)
        if config is None:
            return {"pipeline": input_format.create_pipeline(), "has_normalization": input_format.is_integer}
        return _convert_config(config, input_format, replace(spec, source=f"{spec.source} with {config_path}"))
    except (AttributeError, LookupError, OSError, TypeError, ValueError) as error:
        raise spec.create_error(f"{config_path} is not a valid config: {type(error).__name__}: {error}.") from error


def _copy_preprocessing(model: SourceModel, input_format: InputFormat, spec: ModelSpec) -> dict[str, Any]:
    return {
        "pipeline": _fit_to_input(model.pipeline, input_format, spec),
        "has_normalization": True,
        "classes": model.classes,
        "palette": model.palette,
        "identity": model.config_sha256,
        "config": model.config,
        "reduces_zero_label": model.reduces_zero_label,
        "preprocessing_from": model.source,
    }


def _read_mmdeploy_config(path: Path) -> Config | None:
    """Return the mmseg config that is equivalent to `path`, or None if that is not a file from mmdeploy."""
    match json.loads(path.read_bytes()) if path.is_file() else None:
        case {"pipeline": {"tasks": list(tasks)}}:
            steps = [step for task in tasks for step in task.get("transforms", ())]
            head: Config = next((task.get("params", {}) for task in tasks if task.get("module") == "mmseg"), {})
            return {"model": {"decode_head": head}, "test_pipeline": list(map(_convert_mmdeploy_step, steps))}
    return None


def _convert_mmdeploy_step(step: Config) -> Config:
    if step["type"] != "Resize":
        return step
    height, width = step["size"]
    interpolation = step.get("interpolation", "bilinear")
    keep_ratio = step.get("keep_ratio", False)
    return {"type": "Resize", "scale": (width, height), "keep_ratio": keep_ratio, "interpolation": interpolation}


def _convert_config(config: Config, input_format: InputFormat, spec: ModelSpec) -> dict[str, Any]:
    if not isinstance(config.get("model"), dict):
        raise spec.create_error("the config has no `model`. Pass the model's whole config with --config.")
    head = to_list(config["model"].get("decode_head") or {})[-1]
    segmentor_settings = SimpleNamespace(
        test_cfg=config["model"].get("test_cfg") or config.get("test_cfg"),
        align_corners=head.get("align_corners", False),
        decode_head=SimpleNamespace(threshold=head.get("threshold")),
    )
    pipeline, has_normalization = read_pipeline(config, segmentor_settings, spec)
    metadata = get_metainfo(config)
    classes = metadata.get("classes") or spec.layout_classes or list(map(str, range(head.get("num_classes", 0))))
    palette = metadata.get("palette") or ()
    return {
        "pipeline": _fit_to_input(pipeline, input_format, spec),
        "has_normalization": has_normalization or input_format.is_integer,
        "classes": classes,
        "palette": tuple(map(tuple, palette)) if len(palette) == len(spec.resolve_classes(classes)) else None,
        "identity": repr(config),
        "config": config,
    }


def _fit_to_input(pipeline: Pipeline, input_format: InputFormat, spec: ModelSpec) -> Pipeline:
    """Adapt the source model's `pipeline` to the type and the shape of the graph's input."""
    if input_format.channel_count and pipeline.channel_count not in (None, input_format.channel_count):
        raise spec.create_error(
            f"the graph's channel count is {input_format.channel_count}, but the config's image loader gives "
            f"{pipeline.channel_count}. Pass the config that it was exported from."
        )
    if input_format.is_integer:
        if not spec.settings.channels:
            raise spec.create_error(
                "the input has an integer type, so the config does not give its channel order. Set model.channels."
            )
        max_bit_depth = min(pipeline.max_bit_depth, input_format.create_pipeline().max_bit_depth)
        pipeline = replace(pipeline, mean=Pipeline.mean, std=Pipeline.std, max_bit_depth=max_bit_depth)
    if input_format.size not in (None, pipeline.crop):  # as in mmdeploy, a static shape replaces the config's scale
        pipeline = _resize_to_input(pipeline, input_format)
    return pipeline


def _resize_to_input(pipeline: Pipeline, input_format: InputFormat) -> Pipeline:
    """Fit every image to the graph's static input size: by padding if the config pads to it, else by resizing."""
    if pipeline.pad_to == input_format.size:
        return replace(pipeline, crop=None, stride=None)
    resize = input_format.create_pipeline().resize
    return replace(pipeline, resize=resize, resample=None, pad_to=(0, 0), pad_divisor=1, crop=None, stride=None)
