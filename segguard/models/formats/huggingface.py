"""A `transformers` segmentation model or mask classifier, with its image processor's preprocessing."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from segguard.errors import InputError
from segguard.models.adapters import NetworkAdapter
from segguard.models.base import NetworkModel
from segguard.models.checkpoint import freeze_network
from segguard.models.inference.pipeline import Pipeline, Size
from segguard.models.spec import ModelSpec
from segguard.utils.files import hash_files
from segguard.utils.pixel_format import MAX_BIT_DEPTH, MIN_BIT_DEPTH, RGB8

_FILE_PATTERNS = ["*.json", "*.safetensors", "*.bin", "*.py"]
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
ADAPTER_CONFIG = "adapter_config.json"
_CROP_AND_PAD_STEPS = ("do_center_crop", "do_pad", "do_split_image")
_COLOR_STEPS = ("do_rescale", "do_normalize", "do_flip_channel_order")
_UNCROPPED_MODEL_TYPES = ("mobilevit", "mobilevitv2", "mobilenet_v2")  # these accept the whole image
_MASK_CLASSIFIER_TYPES = ("detr", "eomt", "eomt_dinov3", "mask2former", "maskformer")
_MISSING_EXTRA_MESSAGE = "Hugging Face models need segguard's `transformers` extra. Install it."
_PROBE_SIZE = (32, 32)
_PROBE_COLOR = (200, 120, 40)
_COLOR_TOLERANCE = 0.5  # allows for fp32 rounding with a 16-bit mean


class _ProcessorResize:
    """The image processor's own resize."""

    def __init__(self, processor: Any, channel_count: int) -> None:
        self._channel_count = channel_count
        self._processor = processor
        self._sizes: dict[Size, Size] = {}

    def resize_image(self, image: np.ndarray, _size: Size | None = None) -> np.ndarray:
        return _run_processor(self._processor, image, disabled_steps=(*_CROP_AND_PAD_STEPS, *_COLOR_STEPS))

    def compute_size(self, image_size: Size) -> Size:
        if image_size not in self._sizes:
            blank_image = np.zeros((*image_size, self._channel_count), np.uint8)
            self._sizes[image_size] = self.resize_image(blank_image).shape[:2]
        return self._sizes[image_size]


def download_snapshot(hub_id: str, spec: ModelSpec) -> Path:
    try:
        import huggingface_hub

        return Path(huggingface_hub.snapshot_download(hub_id, allow_patterns=_FILE_PATTERNS))
    except ImportError:
        raise spec.create_error(_MISSING_EXTRA_MESSAGE) from None
    except Exception as error:
        raise spec.create_error(
            f"neither a model file nor a model on the Hugging Face Hub: {type(error).__name__}: {error}"
        ) from error


def load_pretrained(directory: Path, spec: ModelSpec) -> NetworkModel:
    try:
        import transformers
    except ImportError:
        raise spec.create_error(_MISSING_EXTRA_MESSAGE) from None
    transformers.logging.disable_progress_bar()
    try:
        _require_adapter_support(directory, spec)
        network, loading_info = _select_model_class(directory, spec).from_pretrained(
            directory, output_loading_info=True, trust_remote_code=spec.trust_code
        )
        processor = None
        if any((directory / name).exists() for name in PROCESSOR_FILES):
            from transformers.models.auto.image_processing_auto import AutoImageProcessor

            # By default the backend, and with it the resize, depends on whether torchvision is installed.
            processor = AutoImageProcessor.from_pretrained(directory, backend="pil", trust_remote_code=spec.trust_code)
    except InputError:
        raise
    except Exception as error:
        raise spec.create_error(f"not a transformers segmentation model: {type(error).__name__}: {error}") from error
    if keys := sorted(
        map(str, (*loading_info["missing_keys"], *loading_info["unexpected_keys"], *loading_info["mismatched_keys"]))
    ):
        raise spec.create_error(f"the weights do not fit the model: {', '.join(keys[:8])}. Use a fine-tuned one.")
    classes = spec.resolve_classes([network.config.id2label[index] for index in range(network.config.num_labels)])
    files = sorted(path for pattern in _FILE_PATTERNS for path in directory.glob(pattern))
    settings = spec.settings.model_copy(update={"output_extent": "whole"})  # as transformers' post-processing has it
    return spec.create_network_model(
        NetworkAdapter(freeze_network(network, spec), replace(spec, settings=settings), len(classes)),
        hash_files(*files),
        _read_pipeline(processor, network.config, spec),
        has_normalization=processor is not None,
        classes=classes,
        reduces_zero_label=bool(getattr(processor, "do_reduce_labels", False)),
    )


def _select_model_class(directory: Path, spec: ModelSpec) -> Any:
    import transformers

    model_type = transformers.PreTrainedConfig.get_config_dict(directory)[0].get("model_type")
    if model_type == "oneformer":
        raise spec.create_error(
            "OneFormer takes a task prompt as a second input. Wrap it in a module that passes `task_inputs` and "
            "returns its output, and give that module to segguard.check or as model.factory."
        )
    if model_type in _MASK_CLASSIFIER_TYPES:
        return transformers.AutoModelForUniversalSegmentation
    return transformers.AutoModelForSemanticSegmentation


def _require_adapter_support(directory: Path, spec: ModelSpec) -> None:
    """Without peft, transformers ignores an adapter and loads the base model."""
    if (directory / ADAPTER_CONFIG).exists() and find_spec("peft") is None:
        raise spec.create_error(
            f"it contains a PEFT adapter ({ADAPTER_CONFIG}), which cannot be applied without the peft package. "
            "Install peft, or save the model after merge_and_unload()."
        )


def _read_pipeline(processor: Any, config: Any, spec: ModelSpec) -> Pipeline:
    channel_count = getattr(getattr(config, "backbone_config", None) or config, "num_channels", RGB8.channel_count)
    if processor is None:
        return Pipeline(channel_count=channel_count)
    crops = getattr(processor, "do_center_crop", False) and processor.crop_size != processor.size
    splits = getattr(processor, "do_split_image", False)  # into square windows, which need no padding
    pads_to_batch = config.model_type == "detr"  # which leaves a single image unchanged
    steps = {
        "pad_size": getattr(processor, "pad_size", None),
        "do_center_crop": crops and config.model_type not in _UNCROPPED_MODEL_TYPES,
        "do_pad": getattr(processor, "do_pad", False) and not (splits or pads_to_batch),
    }
    for step, applies in steps.items():
        if applies and not spec.settings.size:
            raise spec.create_error(
                f"its image processor sets {step}, so its labels would not line up with the image. Set "
                "model.size in the policy."
            )
    resize = _ProcessorResize(processor, channel_count)
    mean, std, bgr = _measure_normalization(processor, channel_count, spec)
    takes_deep_images = (
        getattr(processor, "do_rescale", False) and round(1 / processor.rescale_factor) > RGB8.max_value + 1
    )
    return Pipeline(
        mean=mean,
        std=std,
        normalizes_values=True,
        bgr=bgr,
        channel_count=channel_count,
        max_bit_depth=MAX_BIT_DEPTH if takes_deep_images else MIN_BIT_DEPTH,
        resize=resize.compute_size,
        resample=resize.resize_image,
        antialias=True,
        crop=(processor.size["shortest_edge"],) * 2 if splits else None,
        via_input=splits,
    )


def _measure_normalization(processor: Any, channel_count: int, spec: ModelSpec) -> tuple[Any, Any, bool]:
    """Measure mean, std and whether the order is BGR, since some processors ignore their own settings."""

    def process_color(color: np.ndarray | int) -> np.ndarray:
        image = np.full((*_PROBE_SIZE, channel_count), color, np.uint8)
        processed = _run_processor(processor, image, disabled_steps=(*_CROP_AND_PAD_STEPS, "do_resize"))
        return processed[0, 0].astype(np.float64)

    black = process_color(0)
    std = RGB8.max_value / (process_color(RGB8.max_value) - black)
    mean = -black * std
    color = np.resize(_PROBE_COLOR, channel_count)
    recovered_color = process_color(color) * std + mean
    bgr = channel_count == RGB8.channel_count and np.allclose(recovered_color, color[::-1], atol=_COLOR_TOLERANCE)
    if not (bgr or np.allclose(recovered_color, color, atol=_COLOR_TOLERANCE)):
        raise spec.create_error("its image processor changes colors by more than a mean and a std. Export the model.")
    return tuple(mean.tolist()), tuple(std.tolist()), bgr


def _run_processor(processor: Any, image: np.ndarray, disabled_steps: Sequence[str]) -> np.ndarray:
    """Run the processor on an H×W×C image with some of its steps switched off."""
    overrides: dict[str, Any] = {step: False for step in disabled_steps if getattr(processor, step, False)}
    if getattr(processor, "pad_size", None):
        overrides["pad_size"] = None
    processed = processor(images=image, return_tensors="np", input_data_format="channels_last", **overrides)
    return processed.pixel_values[0].transpose(1, 2, 0)
