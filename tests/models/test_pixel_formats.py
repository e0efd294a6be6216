"""Models of any channel count and bit depth receive the stored values."""

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pydantic import ValidationError
from torch import nn

from segguard import InputError
from segguard.config.model import ModelSettings
from segguard.models.adapters import InputFormat
from segguard.models.inference.fast_path import EXACT_MODE, FastPath, InferenceMode
from segguard.models.remote.cache_probe import reject_near_duplicate_cache
from segguard.models.spec import ModelSpec
from segguard.utils.pixel_format import PixelFormat
from tests.support.inference_server import MODEL_PATH, InferenceServer
from tests.support.networks import load_with_settings
from tests.support.processes import serve_http

CPU = torch.device("cpu")
SIZE = (32, 48)
SETTINGS = {"classes": ["a", "b", "c"], "mean": 0.5, "std": 0.25}
FORMATS = [PixelFormat(1, 8), PixelFormat(1, 16), PixelFormat(3, 12), PixelFormat(4, 8), PixelFormat(13, 14)]


def create_image(pixel_format):
    shape = (*SIZE, pixel_format.channel_count)
    return np.random.default_rng(0).integers(0, pixel_format.max_value + 1, shape).astype(pixel_format.storage_dtype)


def to_tensor(image, pixel_format):
    return torch.from_numpy(image.astype(pixel_format.dtype))


def create_convolution(channel_count):
    torch.manual_seed(0)
    return nn.Conv2d(channel_count, 3, 3, padding=1, bias=False).requires_grad_(False)


@pytest.mark.parametrize("size", [SIZE, (16, 24)])
@pytest.mark.parametrize("pixel_format", FORMATS, ids=str)
def test_exact_and_fast_paths_match_reference(pixel_format, size):
    network, pixels = create_convolution(pixel_format.channel_count), create_image(pixel_format)
    mean = np.linspace(0.4, 0.6, pixel_format.channel_count)
    resized = np.atleast_3d(cv2.resize(pixels, size[::-1]))
    inputs = torch.tensor((resized / pixel_format.max_value - mean) / 0.25, dtype=torch.float32).permute(2, 0, 1)
    expected = F.interpolate(network(inputs[None]), SIZE, mode="bilinear")[0].argmax(0)

    model = load_with_settings(network, SETTINGS | {"mean": mean.tolist(), "size": size})
    assert model.channel_count == pixel_format.channel_count
    model.set_pixel_format(pixel_format)
    image, view = to_tensor(pixels, pixel_format), model.get_view(SIZE, CPU)
    assert torch.equal(model.predict(image), expected)
    for mode in (EXACT_MODE, InferenceMode("fp32")):
        path = FastPath(model, mode, image)
        assert (path.predict_labels(image[None])[0] == expected).float().mean() > 0.99
        grid_labels = path.predict_grid_labels(view.resize_image(image)[None], view)[0]
        assert (grid_labels == network(inputs[None])[0].argmax(0)).float().mean() > 0.99

    pixel_indices, colors = torch.arange(0, 300, 3), image.flatten(0, 1)[-100:]
    perturbed = image.flatten(0, 1).index_copy(0, pixel_indices, colors).view_as(image)
    updated = view.apply_pixel_changes(view.resize_image(image), image, pixel_indices, colors)
    torch.testing.assert_close(updated, view.resize_image(perturbed), atol=1e-3, rtol=0)


class PreprocessingNetwork(nn.Module):
    """Registers its first layer last."""

    def __init__(self, body_channel_count, stem):
        super().__init__()
        self.body, self.stem = create_convolution(body_channel_count), stem

    def forward(self, images):
        return self.body(self.stem(images))


@pytest.mark.parametrize(
    ("network", "channel_count"),
    [
        (PreprocessingNetwork(1, lambda images: images.mean(1, keepdim=True)), 3),
        (PreprocessingNetwork(12, nn.PixelUnshuffle(2)), 3),
        (PreprocessingNetwork(3, nn.Conv2d(1, 3, 1)), 1),
        (PreprocessingNetwork(4, nn.PixelUnshuffle(2)), 1),
        (create_convolution(200), 200),
    ],
)
def test_channel_count_is_inferred(network, channel_count):
    assert load_with_settings(network, SETTINGS).channel_count == channel_count


@pytest.mark.parametrize(
    ("shape", "channel_count", "channels_last"),
    [
        ([1, 1, 64, 48], 1, False),
        ([1, 64, 48, 1], 1, True),
        ([None, None, None, 4], 4, True),
        ([None, 13, None, None], 13, False),
        ([1, 200, 64, 64], 200, False),
        ([1, None, 64, 48], None, False),
    ],
)
def test_channel_axis_is_located_in_declared_shape(shape, channel_count, channels_last):
    input_format = InputFormat.from_declaration(shape, "float32", ModelSpec("m", ModelSettings()))
    assert (input_format.channel_count, input_format.channels_last) == (channel_count, channels_last)


class RawValueNetwork(nn.Sequential):
    def forward(self, images):
        return super().forward(images.float() / 2048 - 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file_name", ["m.pt2", "m.onnx"])
def test_uint16_input_receives_stored_values_and_has_gradients(file_name):
    pixel_format = PixelFormat(4, 12)
    pixels, network = create_image(pixel_format), RawValueNetwork(create_convolution(4)).eval()
    inputs = torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous()
    program = torch.export.export(network, (inputs,))
    if file_name == "m.onnx":
        pytest.importorskip("onnxruntime")
        torch.onnx.export(program, f=file_name, verbose=False)
    else:
        torch.export.save(program, file_name)
    model, image = load_with_settings(file_name, {"classes": SETTINGS["classes"]}), to_tensor(pixels, pixel_format)
    model.set_pixel_format(pixel_format)
    assert torch.equal(model.predict(image), network(inputs)[0].argmax(0))
    levels = pixel_format.to_levels(image)[None].requires_grad_()
    assert torch.autograd.grad(FastPath(model, InferenceMode("fp32"), image).compute_logits(levels).sum(), levels)[
        0
    ].any()
    with pytest.raises(InputError, match=r"channel count is 4, but .* implies 2"):
        load_with_settings(file_name, {"classes": SETTINGS["classes"], "channel_count": 2})


def test_server_receives_stored_values():
    pixel_format = PixelFormat(4, 12)
    pixels = create_image(pixel_format)
    server = InferenceServer("UINT16", (-1, -1, -1, 4), model=lambda values: {"scores": values[..., 1:].argmax(3)})
    with serve_http(server.create_handler()) as origin:
        model = load_with_settings(origin + MODEL_PATH, {"classes": SETTINGS["classes"]})
        model.set_pixel_format(pixel_format)
        model.predict(to_tensor(pixels, pixel_format))
    assert (model.channel_count, model.max_bit_depth) == (4, 16)
    np.testing.assert_array_equal(server.inputs[-1][0], pixels, strict=True)


def test_function_receives_stored_values():
    pixel_format, received = PixelFormat(5, 12), []
    model = load_with_settings(
        lambda image: received.append(image) or image[..., 2:].argmax(2),
        {"classes": SETTINGS["classes"], "channel_count": 5, "merge": {"a": "b"}},
    )
    model.set_pixel_format(pixel_format)
    pixels = create_image(pixel_format)
    model.predict(to_tensor(pixels, pixel_format))
    np.testing.assert_array_equal(received[0], pixels, strict=True)
    reject_near_duplicate_cache(model, to_tensor(pixels, pixel_format))
    assert 255 < received[-1].max() <= pixel_format.max_value


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("channel_count", [1, 4])
def test_transformers_model_matches_its_processor(channel_count):
    import transformers

    torch.manual_seed(0)
    config = transformers.SegformerConfig(
        num_channels=channel_count, hidden_sizes=[8, 8, 10, 16], depths=[1] * 4, decoder_hidden_size=8, num_labels=3
    )
    processor = transformers.SegformerImageProcessorPil(
        size={"height": 64, "width": 64}, image_mean=[0.4] * channel_count, image_std=[0.2] * channel_count
    )
    transformers.SegformerForSemanticSegmentation(config).save_pretrained("model")
    processor.save_pretrained("model")
    pixels = create_image(PixelFormat(channel_count))
    expected = processor(pixels, input_data_format="channels_last", return_tensors="pt").pixel_values
    pipeline = load_with_settings("model", {}).pipeline
    torch.testing.assert_close(
        pipeline.prepare_windows(pipeline.resize_image(torch.tensor(pixels))[None], (64, 64)), expected
    )


def test_contradictory_channel_counts_are_rejected():
    with pytest.raises(InputError, match=r"channel count is 3, but model\.mean.* implies 2"):
        load_with_settings(create_convolution(3), SETTINGS | {"mean": [0.5, 0.5]})
    assert ModelSettings(mean=[0.1, 0.2, 0.3, 0.4], std=1).get_channel_count() == 4
    with pytest.raises(ValidationError, match=r"different channel counts, \[3, 4\]"):
        ModelSettings(mean=[0.1, 0.2, 0.3, 0.4], std=[0.1, 0.2, 0.3])
