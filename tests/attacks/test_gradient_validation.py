"""An ordinary module gets a valid gradient, and a model without one cannot pass a scenario that expects gradients."""

import inspect
from functools import partial

import cv2
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from segguard import Report, RunError
from segguard.attacks.white_box.validation import InvalidGradientError, select_backward_mode
from segguard.config.model import ModelSettings
from segguard.models.base import NetworkModel
from segguard.models.inference.gradients import substitute_backward
from segguard.models.inference.pipeline import Pipeline
from segguard.models.loading import load_model
from segguard.models.spec import ModelSpec
from tests.support import toys
from tests.support.defenses import DefendedModel, compress_jpeg, create_opencv_defense, distort_gradient

BUDGETS = {"l0": {"pixels": 6}, "linf": {"epsilon": 16}, "patch": {"patch": 0.01}}
PASSING_THRESHOLDS = {"min_robust_miou": 0.1}


class CornerTrigger(toys.RobustModel):
    """Misses the person once the bottom right 4×4 pixels are redder than a road, which each of `BUDGETS` allows."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 3, 1, bias=False)
        self.first.weight.data = torch.eye(3).view(3, 3, 1, 1)

    def forward(self, images):
        images = self.first(images)
        logits, corner = self.colour(images), images[:, :, 36:40, 44:48].mean((2, 3), keepdim=True)
        redness = corner[:, :1] - corner[:, 1:2] + 40 / 255
        return torch.cat([logits[:, :2], logits[:, 2:] - 20 * redness], dim=1)


class Wrapper(nn.Module):
    def __init__(self, function, network=None):
        super().__init__()
        self.function, self.network = function, network or CornerTrigger()

    def forward(self, images):
        return self.function(self.network, images)


def normalize_in_place(network, images):
    images -= 0.5
    return network(images.div_(0.25) / 4 + 0.5)


def modify_saved_tensor(network, images):
    exponentials = images.exp()  # whose backward pass reads this result
    exponentials *= 2
    return network((exponentials / 2).log())


def pad_and_crop(network, images):
    return network(F.pad(images, (0, 16, 0, 24)))[..., :40, :48]


def cast_and_average_flips(network, images):
    pixels = (255 * images).round().to(torch.uint8)
    return (network(pixels / 255) + network(pixels.flip(3) / 255).flip(3)) / 2


def round_input(network, images):
    return network((63 * images).round() / 63)


def apply_numpy(network, images):
    return torch.from_numpy(network(images).detach().numpy() * 2)


def add_opaque_member(network, images):
    return network(images) + apply_numpy(network, images.flip(3)).flip(3)


def run_opaque_tile(network, images):
    return torch.cat([network(images[..., :32]), apply_numpy(network, images[..., 32:])], dim=3)


def raise_backward_error(_gradient):
    raise NotImplementedError("no backward kernel")


def draw_noise(gradient):
    return torch.randn(gradient.shape, generator=torch.Generator().manual_seed(0))


def create_policy(data, thresholds, budgets=BUDGETS, queries=8, **scenario):
    scenario |= {"attacks": ["auto"], "score_at": []} | ({"thresholds": thresholds} if thresholds else {})
    scenarios = {name: scenario | {"budget": BUDGETS[name] | {"queries": queries}} for name in budgets}
    return toys.make_policy(data, scenarios=scenarios, report_only=not thresholds)


def assert_white_box_breach(check, data, model, **settings):
    policy = create_policy(data, {"classes": {"person": {"min_robust_iou": 0.1}}})
    policy["model"] |= settings
    report = check(model, policy)
    results = {name: (result.access, result.rules[0].passed) for name, result in report.scenarios.items()}
    assert results == dict.fromkeys(BUDGETS, ("gradients", False))
    assert report.clean.iou["person"] > 0.4


DIFFERENTIABLE_MODELS = {
    "in_place_normalization": Wrapper(normalize_in_place),
    "modified_saved_tensor": Wrapper(modify_saved_tensor),
    "no_grad": Wrapper(torch.no_grad()(pad_and_crop)),
    "inference_mode": Wrapper(torch.inference_mode()(pad_and_crop)),
    "detached_input": DefendedModel(torch.detach, CornerTrigger()),
    "detached_output": Wrapper(lambda network, images: network(images).detach()),
    "rounding": Wrapper(round_input),
    "integer_cast": Wrapper(cast_and_average_flips),
    "jpeg": DefendedModel(create_opencv_defense(compress_jpeg), CornerTrigger()),
    "opencv": DefendedModel(create_opencv_defense(partial(cv2.convertScaleAbs, alpha=1.01)), CornerTrigger()),
    "saturated_softmax": Wrapper(lambda network, images: (200 * network(images)).softmax(1)),
    "saturated_sigmoid": Wrapper(lambda network, images: (12 * network(images) - 12).sigmoid()),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE_MODELS)
def test_ordinary_module_is_breached_with_gradients_under_every_threat(name, data, check):
    assert_white_box_breach(check, data, DIFFERENTIABLE_MODELS[name])


def test_exported_program_with_rounding_is_breached_with_gradients(data, check):
    program = torch.export.export(Wrapper(round_input).eval(), (torch.zeros(1, 3, 40, 48),))
    torch.export.save(program, "rounding.pt2")
    assert_white_box_breach(check, data, "rounding.pt2")


# Each model, and a pattern for the cause in its error message.
INVALID_MODELS = {
    "numpy": (Wrapper(apply_numpy, toys.RobustModel()), "not connected.*`numpy` at test_gradient_validation.py"),
    "zero": (distort_gradient(torch.zeros_like, toys.RobustModel()), "it is zero"),
    "nan": (distort_gradient(lambda gradient: gradient * torch.nan, toys.RobustModel()), "it is NaN"),
    "negated": (distort_gradient(torch.neg, toys.RobustModel()), "predicts -100%"),
    "shifted": (distort_gradient(lambda gradient: gradient.roll(9, 3), toys.RobustModel()), "predicts"),
    "random": (distort_gradient(draw_noise, toys.RobustModel()), "predicts"),
    "noisy": (
        distort_gradient(lambda gradient: gradient + 20 * gradient.std() * draw_noise(gradient), toys.RobustModel()),
        "predict",
    ),
    "ensemble_member": (Wrapper(add_opaque_member, toys.RobustModel()), "predicts 33%.*`numpy`"),
    "tile": (Wrapper(run_opaque_tile, toys.RobustModel()), "`numpy`"),
    "backward_error": (
        distort_gradient(raise_backward_error, toys.RobustModel()),
        "no backward kernel at test_gradient_v",
    ),
}


def assert_invalid_gradient(check, model, policy, cause, **options):
    with pytest.raises(RunError, match=cause) as error:
        check(model, policy, **options)
    assert "access: labels" in str(error.value) and "--transfer-from" in str(error.value)
    report = Report.load("out")
    assert report.verdict == "error" and {result.access for result in report.scenarios.values()} == {"labels"}
    return str(error.value)


@pytest.mark.parametrize("name", INVALID_MODELS)
def test_invalid_gradient_is_run_error_with_cause(name, data, check):
    model, cause = INVALID_MODELS[name]
    assert_invalid_gradient(check, model, create_policy(data, PASSING_THRESHOLDS, ["l0"], queries=3), cause)


@pytest.mark.parametrize("threat", ["linf", "patch"])
def test_invalid_gradient_error_names_model_line_under_every_threat(threat, data, check):
    policy, line = create_policy(data, PASSING_THRESHOLDS, [threat]), inspect.getsourcelines(apply_numpy)[1] + 1
    assert_invalid_gradient(check, INVALID_MODELS["numpy"][0], policy, rf"test_gradient_validation\.py:{line}\b")


def test_onnx_file_without_surrogate_is_run_error(data, check):
    pytest.importorskip("onnxruntime")
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3]>
        toy (float[1, 3, 40, 48] images) => (float[1, 3, 40, 48] logits)
        <float[3, 3, 1, 1] weight = {0, -2, 2, 0, 2, -2, 3, 3, 3}, float[3] bias = {0, 0, -6.5}> {
            convolved = Conv(images, weight, bias)
            logits = ai.onnx.ml.Scaler<offset = [0.0], scale = [2.0]>(convolved)
        }""")
    onnx.save(model, "scaler.onnx")
    assert_invalid_gradient(check, "scaler.onnx", create_policy(data, PASSING_THRESHOLDS, ["l0"]), "Scaler")


def test_declared_gradient_access_is_required_without_any_rule(data, check):
    model = INVALID_MODELS["zero"][0]
    assert_invalid_gradient(check, model, create_policy(data, None, ["l0"], access="gradients"), "it is zero")
    report = check(model, create_policy(data, None, ["l0"]))
    assert report.scenarios["l0"].access == "labels" and any("it is zero" in warning for warning in report.warnings)


def test_breach_outranks_invalid_gradient(data, check):
    policy = toys.make_policy(data, ["auto"], thresholds={"min_robust_miou": 0.7})
    report = check(Wrapper(apply_numpy, toys.VulnerableModel()), policy)
    assert (report.verdict, report.scenarios["s"].access) == ("fail", "labels")


def test_label_access_needs_no_gradient(data, check):
    assert check(INVALID_MODELS["numpy"][0], create_policy(data, PASSING_THRESHOLDS, access="labels")).passed


def test_only_transfer_from_white_box_run_replaces_gradient(data, check):
    model, policy = INVALID_MODELS["numpy"][0], create_policy(data, PASSING_THRESHOLDS, ["l0"])
    check(toys.RobustModel(), policy, output="white_box")
    assert check(model, policy, transfer_from=["white_box"]).passed
    check(toys.RobustModel(), create_policy(data, PASSING_THRESHOLDS, ["l0"], access="labels"), output="decision_based")
    with pytest.raises(RunError, match="not connected"):
        check(model, policy, transfer_from=["decision_based"])


@pytest.mark.parametrize("threat", BUDGETS)
def test_gradient_that_vanishes_on_unprobed_image_is_run_error(threat, tmp_path, check):
    def drop_gradient_of_narrow_images(gradient):
        return gradient * (gradient.shape[3] == 48)

    root = toys.write_scenes(tmp_path / "mixed", [(40, 48), (40, 48), (40, 44)])
    model = distort_gradient(drop_gradient_of_narrow_images, toys.RobustModel())
    with pytest.raises(RunError, match=r"zero or NaN in .* on 2\.png"):
        check(model, create_policy(root, PASSING_THRESHOLDS, [threat]))


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)

    def forward(self, features):
        return self.layer(features.flatten(2).mT).mT.reshape(features.shape)


LAYERS = {
    "group_norm": lambda: nn.GroupNorm(2, 8),
    "instance_norm": lambda: nn.InstanceNorm2d(8),
    "attention": SelfAttention,
    "max_pool": lambda: nn.MaxPool2d(3, 2, 1),
    "subsampling": lambda: nn.Conv2d(8, 8, 1, 4),
}
PIPELINES = {
    "plain": {},
    "sliding": {"via_input": True, "crop": (24, 24), "stride": (16, 16)},
    "padded": {"via_input": True, "pad_divisor": 32},
    "downsampled": {"resize": lambda _: (27, 31), "antialias": True},
    "upsampled": {"resize": lambda _: (64, 80)},
}


def create_random_model(seed, layer="group_norm", pipeline="plain", output_channels=3):
    torch.manual_seed(seed)
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), LAYERS[layer](), nn.Conv2d(8, 8, 3, 1, 1), nn.ReLU(inplace=True)]
    network = nn.Sequential(*layers, nn.Conv2d(8, output_channels, 1)).eval().requires_grad_(False)
    return NetworkModel(
        network=network,
        pipeline=Pipeline(mean=(128,) * 3, std=(64,) * 3, **PIPELINES[pipeline]),
        classes=tuple(toys.CLASSES[: max(output_channels, 2)]),
        source="random",
        sha256="",
        config_sha256="",
    )


def load_scene(seed):
    return torch.from_numpy(toys.generate_scene(seed)[0])


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("layer", LAYERS)
def test_valid_network_keeps_its_exact_gradient(layer, pipeline):
    for seed, output_channels in enumerate([3, 1, 3]):
        model = create_random_model(seed, layer, pipeline, output_channels)
        assert select_backward_mode(model, [load_scene(seed)]) == "exact"


@pytest.mark.parametrize("layer", ["group_norm", "attention", "max_pool"])
def test_tiny_and_constant_images_cause_no_false_alarm(layer):
    images = [load_scene(0)[:height, :width] for height, width in [(3, 3), (4, 4), (8, 8), (2, 40), (9, 17)]]
    images += [torch.full((40, 48, 3), value, dtype=torch.uint8) for value in (0, 128, 255)]
    errors = []
    for seed in range(4):
        for image in images:
            try:
                select_backward_mode(create_random_model(seed, layer), [image])
            except InvalidGradientError as error:
                errors.append((seed, tuple(image.shape), str(error)))
    assert errors == []


def test_merged_classes_cause_no_false_alarm():
    settings = ModelSettings(**toys.MODEL, merge={"road": ["sky"]})
    model = load_model(toys.VulnerableModel(), ModelSpec("toy", settings), ())
    assert select_backward_mode(model, [load_scene(0)]) == "exact"


@pytest.mark.parametrize("mode", ["straight_through", "input_bridge"])
def test_backward_mode_changes_no_output(mode):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.Conv2d(4, 4, 3), nn.PReLU(4), nn.Conv2d(4, 2, 1)]
    network = DefendedModel(lambda images: (8 * images).round().detach(), nn.Sequential(*layers))
    images = torch.rand(2, 3, 16, 16, requires_grad=True)
    with substitute_backward(images, mode, smooth_relu=True):
        logits = network(images)
    assert logits.equal(network(images)) and torch.autograd.grad(logits.sum(), images)[0].any()


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 1, 0]])
def test_input_bridge_follows_channel_order(order):
    images, network = load_scene(0).permute(2, 0, 1)[None].div(255).requires_grad_(), toys.RobustModel()
    (expected,) = torch.autograd.grad(network(images[:, order])[:, 0].sum(), images)
    with substitute_backward(images, "input_bridge"):
        logits = DefendedModel(create_opencv_defense(lambda pixels: pixels[..., order]), network)(images)
    torch.testing.assert_close(torch.autograd.grad(logits[:, 0].sum(), images)[0], expected)
