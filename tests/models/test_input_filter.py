"""`model.input_filter` and `segguard.DefectivePixelCorrection`."""

from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
import yaml

import segguard
from segguard import InputError
from segguard.attacks.runner import attack_batch
from segguard.attacks.sample import make_sample
from segguard.commands.inputs import open_model
from segguard.config.options import Options
from segguard.models.inference.fast_path import FastPath, InferenceMode
from segguard.models.inference.input_filter import apply_input_filter
from segguard.planning import plan_attacks
from segguard.policy import load_policy
from segguard.utils.pixel_format import PixelFormat, apply_opencv
from tests.support import toys

pytestmark = pytest.mark.filterwarnings("ignore")
FILTER_NAME = "defective_pixel_correction"


def filter_with_opencv(image, max_difference):
    medians = apply_opencv(lambda channels: cv2.medianBlur(np.ascontiguousarray(channels), 3), image)
    return np.where(np.abs(image.astype(int) - medians).max(2, keepdims=True) > max_difference, medians, image)


def create_policy(input_filter=FILTER_NAME, attacks=("auto",), model=None, **settings):
    return toys.make_policy(".", attacks, model=toys.MODEL | {"input_filter": input_filter} | (model or {}), **settings)


def load_model(source, policy):
    return open_model(source, load_policy(policy).model, "directory", Options())[0]


@pytest.mark.parametrize("pixel_format", [PixelFormat(3, 8), PixelFormat(1, 12), PixelFormat(6, 16)], ids=str)
@pytest.mark.parametrize("threshold", [0, 12])
def test_filter_matches_opencv(pixel_format, threshold):
    shape = 50, 61, pixel_format.channel_count
    image = np.random.default_rng(0).integers(pixel_format.max_value // 8, size=shape, dtype=pixel_format.dtype)
    expected = filter_with_opencv(image, pixel_format.compute_max_change(threshold))
    assert np.array_equal(apply_input_filter(torch.tensor(image)[None], threshold, pixel_format)[0], expected)


@pytest.mark.parametrize("threshold", [0, 40])
def test_gradient_matches_that_of_the_exportable_module(threshold):
    generator = torch.Generator().manual_seed(0)
    images, weights = (255 * torch.rand(2, 2, 3, 9, 11, generator=generator)).unbind()
    expected = segguard.DefectivePixelCorrection(threshold)(images.requires_grad_())
    filtered = apply_input_filter(images.permute(0, 2, 3, 1), threshold, PixelFormat(3, 8)).permute(0, 3, 1, 2)
    torch.testing.assert_close(*(torch.autograd.grad(outputs, images, weights) for outputs in (filtered, expected)))


def test_exported_filter_matches_opencv_at_another_size():
    module, example = segguard.DefectivePixelCorrection(12, max_value=1).eval(), (torch.rand(2, 3, 8, 9),)
    program = torch.export.export(module, example, dynamic_shapes=[dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)])
    torch.onnx.export(program, f="filter.onnx", input_names=["images"], verbose=False)
    image = np.random.default_rng(0).integers(40, size=(30, 41, 3), dtype=np.uint8)
    inputs = torch.tensor(image).permute(2, 0, 1).expand(3, -1, -1, -1).contiguous() / 255
    (onnx_outputs,) = onnxruntime.InferenceSession("filter.onnx").run(None, {"images": inputs.numpy()})
    for outputs in (program.module()(inputs).numpy(), onnx_outputs):
        assert np.array_equal((255 * outputs[0]).round().transpose(1, 2, 0), filter_with_opencv(image, 12))


def predict_with_function(image):
    return toys.VulnerableModel()(torch.tensor(image).permute(2, 0, 1)[None] / 255)[0].argmax(0).numpy()


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        (toys.VulnerableModel(), {}),
        (toys.VulnerableModel(), {"size": [80, 96]}),
        (toys.VulnerableModel(), {"size": [20, 24], "merge": {"sky": "road"}}),
        (predict_with_function, {"mean": None, "std": None}),
    ],
)
def test_filter_precedes_the_preprocessing_on_both_paths(source, settings):
    image = toys.generate_scene(0)[0]
    image[2:38:6, 2:46:6] = 255
    filtered, plain = (load_model(source, create_policy(name, model=settings)) for name in (FILTER_NAME, None))
    expected = plain.predict(torch.tensor(filter_with_opencv(image, 12)))
    image = torch.tensor(image)
    assert torch.equal(filtered.predict(image), expected)
    assert filtered.config_sha256 != plain.config_sha256
    assert not filtered.get_view((40, 48), image.device).downsamples
    if filtered.differentiable:
        labels = FastPath(filtered, InferenceMode("fp32"), image).predict_labels(image[None])[0]
        assert (labels == expected).float().mean() > 0.99


def test_one_step_attacks_use_both_styles_that_pass_the_filter():
    policy = create_policy({"threshold": 20}, queries=2, sparsity=0.05)
    model, image = load_model(toys.RobustModel(), policy), torch.tensor(toys.generate_scene(0)[0])
    samples = [make_sample(str(index), image, model.predict(image), None, 3) for index in range(8)]
    (planned,) = plan_attacks(load_policy(policy), model)
    amplitudes = []
    for attacked in attack_batch(planned, samples, model, FastPath(model, InferenceMode("fp32"), image)):
        is_changed, is_passed = (attacked != image).any(2), (model.filter_image(attacked) == attacked).all(2)
        assert (is_changed & is_passed).sum() > 0.3 * is_changed.sum()
        amplitudes.append(float((attacked.float() - image).abs().amax(2)[is_changed].median()))
    assert min(amplitudes) < 40 and max(amplitudes) > 100


def test_filter_file_is_relative_to_its_policy_and_inlined():
    Path("gate").mkdir()
    Path("gate/filter.json").write_text('{"name": "defective_pixel_correction", "threshold": 4.5}')
    Path("gate/policy.yaml").write_text(yaml.safe_dump(create_policy("filter.json")))
    assert load_policy("gate/policy.yaml").model.input_filter.threshold == 4.5


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (create_policy("median"), f"model.input_filter.*{FILTER_NAME}"),
        (create_policy("other.json"), "has no threshold"),
        (create_policy({"threshold": -1}), "model.input_filter.threshold"),
        (create_policy(attacks=["noise", "segpar"]), "adapts to model.input_filter"),
    ],
)
def test_invalid_filter_setting_is_rejected(policy, message):
    Path("other.json").write_text('{"name": "defective_pixel_correction"}')
    with pytest.raises(InputError, match=message):
        load_policy(policy)
