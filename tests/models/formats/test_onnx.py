"""ONNX files: inference with ONNX Runtime, and the gradients of the torch surrogate."""

import os
from pathlib import Path
from types import SimpleNamespace

import onnx
import onnx.parser
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from segguard import InputError
from segguard.commands.inputs import open_model
from segguard.config.model import ModelSettings
from segguard.config.options import Options
from segguard.models.formats.onnx.surrogate import Interpreter, SurrogateError

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnxruntime = pytest.importorskip("onnxruntime")
quantization = pytest.importorskip("onnxruntime.quantization")
pytestmark = pytest.mark.filterwarnings("ignore")

CLASSES = ["a", "b", "c"]
IMAGES = torch.rand(2, 3, 24, 32, generator=torch.Generator().manual_seed(0))


class Network(nn.Module):
    """Has the layers of convolutional and transformer segmentation networks."""

    def __init__(self, preprocess=lambda images: images, postprocess=lambda logits: logits):
        super().__init__()
        torch.manual_seed(0)
        self.preprocess, self.postprocess = preprocess, postprocess
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.norm, self.projection, self.activation = nn.LayerNorm(8), nn.Linear(8, 8), nn.PReLU(8)
        self.head = nn.Conv2d(16, 3, 1)
        self.eval()

    def forward(self, images):
        features = self.stem(self.preprocess(images) * 4 - 2)
        tokens = F.gelu(self.projection(self.norm(features.flatten(2).transpose(1, 2))))
        tokens = (tokens @ tokens.transpose(1, 2)).softmax(-1) @ tokens
        context = self.activation(tokens.transpose(1, 2).reshape(features.shape))
        logits = self.head(torch.cat([features * features.mean((2, 3), keepdim=True).sigmoid(), context + features], 1))
        return self.postprocess(F.interpolate(logits, scale_factor=2.0, mode="bilinear"))


def export_model(module, example=IMAGES[:1], **options):
    torch.onnx.export(module, (example,), "m.onnx", input_names=["x"], verbose=False, **{"dynamo": False} | options)
    return "m.onnx"


def load_model(path="m.onnx", **settings):
    settings = {"classes": CLASSES, "mean": 0, "std": 1} | settings
    return open_model(path, ModelSettings(**settings), "folder", Options())[0]


def compute_gradient(network, images=IMAGES):
    images = images.clone().requires_grad_()
    logits = network(images)
    return torch.autograd.grad(logits.float().log_softmax(1)[:, 0].sum(), images)[0]


def assert_source_gradient(network, min_cosine=0.9999, images=IMAGES):
    cosine = F.cosine_similarity(compute_gradient(network, images).flatten(), compute_gradient(Network()).flatten(), 0)
    assert cosine > min_cosine


@pytest.mark.parametrize(("opset", "dynamo"), [(11, False), (13, False), (17, False), (20, False), (23, True)])
def test_surrogate_has_the_gradient_of_the_source(opset, dynamo):
    model = load_model(export_model(Network(), opset_version=opset, dynamo=dynamo))
    assert model.differentiable
    torch.testing.assert_close(model.network(IMAGES), Network()(IMAGES))
    torch.testing.assert_close(compute_gradient(model.network), compute_gradient(Network()), atol=1e-4, rtol=1e-3)


def test_dynamic_shapes_replay_without_host_synchronization():
    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert all(value.is_meta for value in args if isinstance(value, torch.Tensor)), function
            return function(*args, **kwargs or {})

    network = load_model(export_model(Network(), dynamic_axes={"x": [0, 2, 3]})).network
    for images in (IMAGES, IMAGES[:1, :, :16, :20], IMAGES.flip(3)):
        expected = compute_gradient(Network(), images)
        torch.testing.assert_close(compute_gradient(network, images), expected, atol=1e-4, rtol=1e-3)
    graph = onnx.load("m.onnx")
    interpreter, images = Interpreter(graph, "x", [graph.graph.output[0].name]), IMAGES.to("meta").requires_grad_()
    interpreter(images)  # a meta tensor has no values that the host could read
    with OperatorRecorder():
        assert next(iter(interpreter(images).values())).shape == IMAGES.shape


@pytest.mark.parametrize("scheme", ["QDQ", "QOperator", "dynamic"])
def test_gradients_pass_straight_through_quantization(scheme):
    export_model(Network(), opset_version=17)
    if scheme == "dynamic":
        quantization.quantize_dynamic("m.onnx", "int8.onnx", weight_type=quantization.QuantType.QUInt8)
    else:
        samples = iter({"x": image[None].numpy()} for image in IMAGES)
        reader = SimpleNamespace(get_next=lambda: next(samples, None))
        options = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static("m.onnx", "int8.onnx", reader, quantization.QuantFormat[scheme], **options)
    network = load_model("int8.onnx").network
    assert_source_gradient(network, min_cosine=0.9)
    (expected,) = onnxruntime.InferenceSession("int8.onnx").run(None, {"x": IMAGES[:1].numpy()})
    assert torch.equal(network(IMAGES[:1]), torch.from_numpy(expected))


@pytest.mark.parametrize(
    "postprocess",
    [
        lambda logits: logits.softmax(1),
        lambda logits: logits.argmax(1),
        lambda logits: (logits * 1).permute(0, 2, 3, 1).softmax(-1).argmax(-1, keepdim=True).byte(),
    ],
)
def test_final_softmax_or_argmax_exposes_its_logits(postprocess):
    network = load_model(export_model(Network(postprocess=postprocess))).network
    assert torch.equal(network(IMAGES).argmax(1), Network()(IMAGES).argmax(1))
    assert_source_gradient(network)


def test_declared_label_output_keeps_the_surrogate_gradient():
    model = load_model(export_model(Network(postprocess=lambda logits: logits.argmax(1))), outputs="labels")
    assert model.differentiable
    assert_source_gradient(model.network)


def test_final_threshold_exposes_its_margin():
    threshold = Network()(IMAGES)[:, 0].median().item() + 1e-4
    network = load_model(export_model(Network(postprocess=lambda x: x[:, :1] > threshold)), classes=["a", "b"]).network
    logits = network(IMAGES.clone().requires_grad_())
    assert logits.requires_grad
    torch.testing.assert_close(logits[:, 1] - logits[:, 0], Network()(IMAGES)[:, 0] - threshold)


def test_uint8_channels_last_input():
    pixels = (IMAGES * 255).round()
    module = Network(lambda x: x.permute(0, 3, 1, 2).float() / 255, lambda x: x.permute(0, 2, 3, 1))
    export_model(module, pixels[:1].permute(0, 2, 3, 1).byte())
    for settings in ({"mean": None, "std": None}, {"std": 0.00392157}):
        network = load_model(**settings).network
        torch.testing.assert_close(network(pixels), Network()(pixels / 255))
    assert_source_gradient(network, 0.99, pixels)
    with pytest.raises(InputError, match=r"uint8.*Remove model\.mean"):
        load_model()


def test_half_precision_input_and_output():
    network = load_model(export_model(Network(torch.Tensor.float, torch.Tensor.half), IMAGES[:1].half())).network
    torch.testing.assert_close(network(IMAGES), Network()(IMAGES).half(), atol=2e-3, rtol=0)
    assert_source_gradient(network, 0.99)


def write_graph(body, opset=19):
    header = f'<ir_version: 10, opset_import: ["": {opset}]> graph (float[2, 3, 24, 32] x) => (float[?, ?, ?, ?] y)'
    onnx.save(onnx.parser.parse_model(f"{header} {{{body}}}"), "m.onnx")
    return "m.onnx"


def format_integers(**constants):
    return " ".join(f"{name} = Constant<value_ints={values}>()" for name, values in constants.items())


RESIZES = [
    f'{target} y = Resize<mode="{mode}", coordinate_transformation_mode="{coordinates}", nearest_mode="{rounding}">({operands})'  # noqa: E501
    for target, operands in [
        (format_integers(sizes=[2, 3, 37, 13]), "x, , , sizes"),
        ("scales = Constant<value_floats=[1.0, 1.0, 1.7, 2.0]>()", "x, , scales"),
    ]
    for coordinates in ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
    for mode, rounding in [("linear", "floor"), ("nearest", "floor"), ("nearest", "round_prefer_floor")]
]
WEIGHTS = f"{format_integers(zero=[0, 0], three=[3, 3], axes=[2, 3])} w = Slice(x, zero, three, axes)"
GRAPHS = [
    *RESIZES,
    f'{WEIGHTS} y = Conv<auto_pad="SAME_UPPER", strides=[2, 2]>(x, w)',
    f'{WEIGHTS} y = Conv<auto_pad="SAME_LOWER", strides=[2, 2]>(x, w)',
    f"{WEIGHTS} y = Conv<pads=[0, 1, 2, 3], dilations=[2, 1]>(x, w)",
    f"{WEIGHTS} t = Transpose<perm=[1, 0, 2, 3]>(w) "
    "y = ConvTranspose<pads=[1, 0, 1, 2], strides=[2, 2], output_padding=[1, 1]>(x, t)",
    "y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1>(x)",
    'y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER">(x)',
    "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(x)",
    "y = AveragePool<kernel_shape=[3, 3], pads=[0, 0, 1, 2]>(x)",
    "y = AveragePool<kernel_shape=[3, 3], pads=[0, 0, 1, 2], count_include_pad=1>(x)",
    *(
        f'{format_integers(pads=[0, 0, 1, 2, 0, 0, 3, 4])} y = Pad<mode="{mode}">(x, pads)'
        for mode in ("constant", "reflect", "edge")
    ),
    f"{format_integers(starts=[-2, 1], ends=[-999, 9], axes=[3, -2], steps=[-3, 2])} "
    "y = Slice(x, starts, ends, axes, steps)",
    f"{format_integers(indices=[-1, 0, 1])} y = Gather<axis=1>(x, indices)",
    "a, b = Split<axis=1, num_outputs=2>(x) y = Concat<axis=1>(b, a)",
    "y = SpaceToDepth<blocksize=2>(x)",
    "s = SpaceToDepth<blocksize=4>(x) y = DepthToSpace<blocksize=2>(s)",
    "low = Constant<value_float=0.25>() high = Constant<value_float=0.5>() y = Clip(x, low, high)",
    f"{format_integers(axes=[1, -1])} y = ReduceL2(x, axes)",
    "h = HardSigmoid<alpha=2.0, beta=-0.5>(x) y = Selu(h)",
    "c = Constant<value=bool {0}>() y = If(c)<then_branch=a () => (float[?, ?, ?, ?] p) {p = Neg(x)}, "
    "else_branch=b () => (float[?, ?, ?, ?] q) {q = Exp(x)}>",
]


@pytest.mark.parametrize(("body", "opset"), [*((body, 19) for body in GRAPHS), ("y = Softmax<axis=1>(x)", 11)])
def test_operators_match_onnx_runtime(body, opset):
    (expected,) = onnxruntime.InferenceSession(write_graph(body, opset)).run(None, {"x": IMAGES.numpy()})
    interpreter = Interpreter(onnx.load("m.onnx"), "x", ["y"])
    for _call in ("trace", "replay"):
        actual = interpreter(IMAGES.clone().requires_grad_())["y"]
        assert actual.requires_grad
        torch.testing.assert_close(actual, torch.from_numpy(expected), atol=1e-4, rtol=1e-4)


def test_value_quantized_to_zero_keeps_the_gradient_finite():
    body = "s = Constant<value_float=0.5>() q = QuantizeLinear(x, s) d = DequantizeLinear(q, s) y = Sqrt(d)"
    gradient = compute_gradient(load_model(write_graph(body)).network)
    assert gradient.isfinite().all() and gradient.any()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = LRN<size=3>(x)", "operator LRN"),
        (
            f'{format_integers(sizes=[2, 3, 48, 64])} y = Resize<mode="cubic", cubic_coeff_a=-0.1>(x, , , sizes)',
            "'y' disagrees with ONNX Runtime",
        ),
    ],
)
def test_invalid_surrogate_names_the_cause_and_inference_still_works(body, message):
    model = load_model(write_graph(body))
    assert model.differentiable and model.network(IMAGES).isfinite().all()
    for _attempt in range(2):
        with pytest.raises(SurrogateError, match=message):
            compute_gradient(model.network)


def test_several_outputs_need_a_selection():
    export_model(Network(postprocess=lambda x: (-x, x, x.mean())), output_names=["early", "final", "mean"])
    with pytest.raises(InputError, match=r"early: shape \[1, 3, 24, 32\]; final: .*model\.use_output"):
        load_model().network(IMAGES)
    assert_source_gradient(load_model(use_output="final").network)
    torch.testing.assert_close(load_model(use_output=0).network(IMAGES), -Network()(IMAGES))
    with pytest.raises(InputError, match="'mean', is not scores or labels"):
        load_model(use_output="mean").network(IMAGES)


def test_training_mode_is_rejected():
    export_model(nn.BatchNorm2d(3), training=torch.onnx.TrainingMode.TRAINING, do_constant_folding=False)
    with pytest.raises(InputError, match="training mode"):
        load_model()


@pytest.mark.parametrize("name", ["weights.bin", "w" * 200])
def test_external_weights_are_used_and_hashed(name):
    onnx.save(
        onnx.load(export_model(Network())), "e.onnx", save_as_external_data=True, location=name, size_threshold=64
    )
    model = load_model("e.onnx")
    assert_source_gradient(model.network)
    Path(name).write_bytes(bytes(Path(name).stat().st_size))
    assert load_model("e.onnx").sha256 != model.sha256


def test_gpu_session_preloads_cuda_and_never_falls_back_to_the_cpu(monkeypatch):
    load_on_device, preload_calls = load_model(write_graph("y = Relu(x)")).network.inner._load, []
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: preload_calls.append(True))
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(InputError, match="needs onnxruntime-gpu"):
        load_on_device(torch.device("cuda", 99))
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(InputError, match="fell back to the CPU"):
        load_on_device(torch.device("cuda", 99))
    assert preload_calls == [True]


def test_telemetry_is_disabled(monkeypatch):
    values = []  # of the variable, which is restored after loading
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    monkeypatch.setattr(
        onnxruntime, "disable_telemetry_events", lambda: values.append(os.environ["ORT_DISABLE_TELEMETRY"])
    )
    load_model(write_graph("y = Relu(x)"))
    assert values == ["1"]
