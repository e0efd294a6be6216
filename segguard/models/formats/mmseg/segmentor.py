"""Loading an mmseg checkpoint or segmentor, and converting its config's preprocessing to a `Pipeline`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from segguard.models.base import NetworkModel
from segguard.models.checkpoint import extract_weights, load_weights
from segguard.models.formats.mmseg.config import Config, read_config_file, read_config_text
from segguard.models.formats.mmseg.dataset import (
    NO_OP_STEPS,
    RESIZE_STEPS,
    get_image_loader,
    get_metainfo,
    get_test_dataset,
    get_test_steps,
    get_widest_pixel_format,
)
from segguard.models.formats.mmseg.registry import build_section, build_segmentor, get_type_name
from segguard.models.inference.pipeline import Pipeline, Size
from segguard.models.spec import ModelSpec
from segguard.utils.pixel_format import RGB8

_STANDARD_PREPROCESSORS = ("", "SegDataPreProcessor")
_NORMALIZATION_KEYS = ("mean", "bgr_to_rgb", "rgb_to_bgr")


class ResizeTransforms:
    """The config's own resize transforms, so that the exact path reproduces mmseg's pixel values."""

    def __init__(self, steps: list[Config], to_float32: bool, spec: ModelSpec) -> None:
        from mmseg.registry import TRANSFORMS

        self._transforms = [build_section(TRANSFORMS, step, spec) for step in steps]
        self._to_float32 = to_float32
        self._sizes: dict[Size, Size] = {}

    def resize_image(self, image: np.ndarray, _size: Size | None = None) -> np.ndarray:
        image = image.astype(np.float32) if self._to_float32 else image
        results = {"img": image, "img_shape": image.shape[:2], "ori_shape": image.shape[:2]}
        for transform in self._transforms:
            results = transform(results)
        return np.asarray(results["img"])

    def compute_size(self, image_size: Size) -> Size:
        if image_size not in self._sizes:
            self._sizes[image_size] = self.resize_image(np.zeros((*image_size, 3), np.uint8)).shape[:2]
        return self._sizes[image_size]


def read_pipeline(config: Config, segmentor: Any, spec: ModelSpec) -> tuple[Pipeline, bool]:
    """Return the pipeline, and whether the config defines the normalization."""
    steps = _flatten_steps(get_test_steps(config), spec)
    if not steps and not spec.settings.size:
        raise spec.create_error(
            "its config has no test_pipeline, so the input size is unknown. Pass the whole config with "
            "--config, or set model.size in the policy."
        )
    _validate_pipelines_agree(config, spec)
    _validate_padding_order(steps, spec)
    inputs = _read_input_settings(config, steps, spec)
    padding = inputs.get("test_cfg") or {}
    sliding = segmentor.test_cfg if (segmentor.test_cfg or {}).get("mode") == "slide" else None
    if sliding and any(stride > crop for stride, crop in zip(sliding["stride"], sliding["crop_size"], strict=True)):
        raise spec.create_error(
            f"its test_cfg has stride={sliding['stride']}, which exceeds crop_size={sliding['crop_size']}, so some "
            "pixels are in no window. Pass a config with a smaller stride with --config."
        )
    min_height, min_width = padding.get("size") or (0, 0)
    resizes = [step for step in steps if get_type_name(step) in RESIZE_STEPS]
    resize = ResizeTransforms(resizes, bool(get_image_loader(config).get("to_float32")), spec) if resizes else None
    pixel_format = get_widest_pixel_format(config)
    channel_count = pixel_format.channel_count
    converts_to_rgb = channel_count == RGB8.channel_count and (inputs.get("bgr_to_rgb") or inputs.get("rgb_to_bgr"))
    pipeline = Pipeline(
        mean=tuple(np.broadcast_to(inputs.get("mean") or 0, channel_count).tolist()),
        std=tuple(np.broadcast_to(inputs["std"] if inputs.get("mean") else 1, channel_count).tolist()),
        normalizes_values=True,
        bgr=not converts_to_rgb,
        channel_count=channel_count,
        max_bit_depth=pixel_format.bit_depth,
        resize=resize.compute_size if resize else None,
        resample=resize.resize_image if resize else None,
        pad_to=(min_height, min_width),
        pad_divisor=padding.get("size_divisor") or 1,
        pad_value=inputs.get("pad_val", 0),
        crop=tuple(sliding["crop_size"]) if sliding else None,
        stride=tuple(sliding["stride"]) if sliding else None,
        via_input=True,
        align_corners=segmentor.align_corners,
        restore_align_corners=segmentor.align_corners,
        threshold=getattr(segmentor.decode_head, "threshold", None) or 0.3,
    )
    return pipeline, get_type_name(inputs) in _STANDARD_PREPROCESSORS and bool(inputs.keys() - {"test_cfg", "pad_val"})


def _validate_pipelines_agree(config: Config, spec: ModelSpec) -> None:
    """In 1.x, `tools/test.py` runs the data loader's pipeline and `inference_model` runs `test_pipeline`."""
    pipelines = config.get("test_pipeline"), get_test_dataset(config).get("pipeline")
    if "data" in config or not all(pipelines):
        return
    ignored = (*NO_OP_STEPS, *(RESIZE_STEPS if spec.settings.size else ()))
    inference_steps, loader_steps = (
        [_normalize_step(step) for step in steps or () if get_type_name(step) not in ignored] for steps in pipelines
    )
    if inference_steps != loader_steps:
        raise spec.create_error(
            f"its test_pipeline applies {inference_steps}, but the pipeline of its test_dataloader applies "
            f"{loader_steps}. Pass a config with the deployed pipeline in both with --config."
        )


def _normalize_step(step: Config) -> Config:
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in step.items()}
    return arguments | {"type": get_type_name(step)}


def _validate_padding_order(steps: list[Config], spec: ModelSpec) -> None:
    """`Pipeline` pads once, after it has resized and normalised."""
    names = [get_type_name(step) for step in steps if get_type_name(step) not in NO_OP_STEPS]
    if "Pad" in names and ("Pad" in names[:-1] or "Normalize" not in names):
        raise spec.create_error(
            f"its test pipeline is {names}, but Pad is supported only as the last step, after Normalize. Before "
            "Normalize, pad_val is a pixel value. Pass a config in that order with --config."
        )


def _read_input_settings(config: Config, steps: list[Config], spec: ModelSpec) -> Config:
    """Return the data preprocessor's arguments, with 0.x's steps written as such, and reject any other step."""
    inputs = dict(config["model"].get("data_preprocessor") or config.get("data_preprocessor") or {})
    if get_type_name(inputs) not in _STANDARD_PREPROCESSORS and not spec.settings.mean:
        raise spec.create_error(
            f"its data preprocessor is a '{get_type_name(inputs)}', which segguard does not run. If it only "
            "normalizes, set model.mean, model.std and model.channels in the policy."
        )
    for step in steps:
        match get_type_name(step):
            case "Normalize" if not any(inputs.get(key) for key in _NORMALIZATION_KEYS):
                inputs |= {"mean": step["mean"], "std": step["std"], "bgr_to_rgb": step.get("to_rgb", True)}
            case "Pad" if "data" in config:
                inputs |= {"test_cfg": step, "pad_val": step.get("pad_val", 0)}
            case step_type if step_type not in (*RESIZE_STEPS, *NO_OP_STEPS):
                raise spec.create_error(
                    f"its test pipeline has a '{step_type}' step, which segguard cannot apply there. Pass a config "
                    "without it with --config."
                )
    return inputs


def _flatten_steps(steps: list[Config], spec: ModelSpec) -> list[Config]:
    """Rewrite 0.x's `MultiScaleFlipAug` as the plain steps that it runs."""
    flat_steps = []
    for step in steps:
        if get_type_name(step) != "MultiScaleFlipAug":
            flat_steps.append(step)
            continue
        scale, ratios = step.get("img_scale"), np.atleast_1d(step.get("img_ratios") or 1.0).tolist()
        scales = [] if scale is None else np.reshape(scale, (-1, 2)).tolist()
        if step.get("flip") or len(ratios) > 1 or len(scales) > 1:
            raise spec.create_error("its config uses test-time augmentation. Pass a single-scale one with --config.")
        size = {"scale": tuple(int(side * ratios[0]) for side in scales[0])} if scales else {"scale_factor": ratios[0]}
        for inner in step["transforms"]:
            if inner["type"] == "Resize":
                if inner.get("min_size"):
                    raise spec.create_error(
                        "its Resize has a min_size, which 1.x lacks. Pass a 1.x config with --config."
                    )
                flat_steps.append({"type": "Resize", "keep_ratio": inner.get("keep_ratio", True), **size})
            elif inner["type"] != "RandomFlip":  # MultiScaleFlipAug has switched it off
                flat_steps.append(inner)
    return flat_steps


class SegmentorAdapter(nn.Module):
    """Returns a segmentor's scores, at the decode head's resolution if `predict` would only resize them."""

    def __init__(self, segmentor: Any) -> None:
        from mmseg.models import EncoderDecoder
        from mmseg.models.decode_heads.decode_head import BaseDecodeHead

        super().__init__()
        self.segmentor = segmentor
        head = type(segmentor.decode_head)
        self._has_standard_head = type(segmentor).encode_decode is EncoderDecoder.encode_decode and all(
            getattr(head, name, None) is getattr(BaseDecodeHead, name) for name in ("predict", "predict_by_feat")
        )

    def forward(self, inputs: Tensor) -> Tensor:
        if self._has_standard_head:
            return self.segmentor.decode_head(self.segmentor.extract_feat(inputs))
        shapes = dict.fromkeys(("img_shape", "ori_shape", "pad_shape"), inputs.shape[2:])
        return self.segmentor.encode_decode(inputs, [shapes] * len(inputs))


def find_config(checkpoint: Mapping[str, Any], spec: ModelSpec) -> Config | None:
    """Return the config given with --config, else the one in the checkpoint, if there is one."""
    if spec.config:
        return read_config_file(spec.config, spec.trust_code)
    text = _get_meta(checkpoint).get("cfg") or _get_meta(checkpoint).get("config")
    return read_config_text(text, spec.source, spec.trust_code) if isinstance(text, str) else None


def load_mmseg_checkpoint(checkpoint: Mapping[str, Any], config: Config, sha256: str, spec: ModelSpec) -> NetworkModel:
    if not isinstance(config.get("model"), dict):
        raise spec.create_error("its config has no `model`. Pass the model's whole config with --config.")
    if "module" in config["model"] and "TTA" in get_type_name(config["model"]):
        raise spec.create_error(
            "its config uses test-time augmentation. Pass the config of `model.module` with --config."
        )
    if "architecture" in config["model"]:
        raise spec.create_error(
            f"its model is a '{get_type_name(config['model'])}', which wraps the segmentor. Pass the segmentor's own "
            "config with --config, and set model.prefix to architecture."
        )
    model = {"test_cfg": config.get("test_cfg") if "data" in config else None, **config["model"]}
    model["test_cfg"] = model["test_cfg"] or {"mode": "whole"}
    segmentor = load_weights(build_segmentor(model, spec), extract_weights(checkpoint, spec), spec)
    meta = _get_meta(checkpoint)
    names = meta.get("dataset_meta") or {"classes": meta.get("CLASSES"), "palette": meta.get("PALETTE")}
    try:
        return load_segmentor(segmentor, config, names, sha256, spec)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise spec.create_error(f"its config or meta is not valid: {type(error).__name__}: {error}.") from error


def load_segmentor(segmentor: Any, config: Config, meta: Any, sha256: str, spec: ModelSpec) -> NetworkModel:
    num_classes = max(segmentor.out_channels, 2)
    meta = meta if isinstance(meta, Mapping) and isinstance(meta.get("classes"), list | tuple) else get_metainfo(config)
    classes = spec.resolve_classes(meta.get("classes") or spec.layout_classes or list(map(str, range(num_classes))))
    if len(classes) != num_classes:
        raise spec.create_error(
            f"the model has {num_classes} classes but {len(classes)} class names. List the right ones in the "
            "policy under model.classes."
        )
    palette = meta.get("palette")
    pipeline, has_normalization = read_pipeline(config, segmentor, spec)
    hashed_keys = (
        "model",
        "test_cfg",
        "test_pipeline",
        "data_preprocessor",
        "test_dataloader",
        "val_dataloader",
        "data",
    )
    return spec.create_network_model(
        SegmentorAdapter(segmentor),
        sha256,
        pipeline,
        has_normalization=has_normalization,
        classes=classes,
        identity=repr([config.get(key) for key in hashed_keys]),
        palette=tuple(map(tuple, palette))
        if isinstance(palette, list | tuple) and len(palette) == num_classes
        else None,
        config=config,
    )


def _get_meta(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    return meta if isinstance(meta := checkpoint.get("meta"), Mapping) else {}
