"""TorchScript and torch.export files, archives that contain code, and preprocessing from a config."""

import io
import json
import pickle
import shutil
import sys
import zipfile
from functools import cache
from pathlib import Path

import cv2
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from segguard import InputError
from tests.support import paths
from tests.support.networks import IMAGE, SETTINGS, assert_labels, build_network, load_with_settings, normalize_image

pytestmark = pytest.mark.filterwarnings("ignore")
LOGITS = build_network().eval()(normalize_image())
FIXTURES = paths.FIXTURES / "torchscript"
MARKER_CODE = "open('ran', 'w').close()"


class DynamicNetwork(nn.Module):
    """Exports with shape arithmetic, guards, constants and subgraphs, in addition to plain operators."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"first-part": build_network()})
        self.norm, self.offset = nn.InstanceNorm2d(3), torch.ones(1)

    def forward(self, images):
        with torch.no_grad():
            offset = self.offset.clamp(min=-torch.inf) * 2
        scores = F.interpolate(self.parts["first-part"](images), scale_factor=1.5, mode="bilinear")
        scores = F.interpolate(self.norm(scores), (images.shape[2] // 2, images.shape[3] // 2), mode="nearest")
        return {"out": scores + offset, "aux/features": -scores}


@cache
def export_archive_members():
    dynamic_shapes = [dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)]
    program = torch.export.export(
        DynamicNetwork().eval(), (normalize_image().repeat(2, 1, 1, 1),), dynamic_shapes=dynamic_shapes
    )
    torch.export.save(program, content := io.BytesIO())
    with zipfile.ZipFile(content) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def write_archive(modify=lambda program, members: None):
    members = dict(export_archive_members())
    program = json.loads(members["models/model.json"])
    modify(program, members)
    with zipfile.ZipFile("m.pt2", "w") as archive:
        for name, content in (members | {"models/model.json": json.dumps(program)}).items():
            archive.writestr(f"m/{name}", content)


def replace_text(old, new):
    def modify(program, _members):
        assert old in json.dumps(program)
        program.update(json.loads(json.dumps(program).replace(old, json.dumps(new)[1:-1])))

    return modify


class Payload:
    def __reduce__(self):
        return eval, (MARKER_CODE,)


def serialize_value(value):
    torch.save(value, content := io.BytesIO())
    return content.getvalue()


def add_guard(program, _members):
    program["guards_code"].append(f"{MARKER_CODE} is None")


def set_shape_expression(text):
    def modify(program, _members):
        program["graph_module"]["graph"]["tensor_values"]["images"]["sizes"][0]["as_expr"]["expr_str"] = text

    return modify


def update_signature(**changes):
    return lambda program, _: program["graph_module"]["module_call_graph"][0]["signature"].update(changes)


def set_output_type(kind, context):
    return update_signature(out_spec=json.dumps([1, {"type": kind, "context": context, "children_spec": []}]))


def add_function_call(program, _members):
    argument = {"name": "", "arg": {"as_string": "ran"}, "kind": 1}
    node = {"target": "torch.os.mkdir", "inputs": [argument], "outputs": [], "metadata": {}}
    program["graph_module"]["graph"]["nodes"].append(node)


def add_pickled_constant(_program, members):
    entry = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True, "tensor_meta": None}
    members["data/constants/model_constants_config.json"] = json.dumps({"config": {"offset": entry}})
    members["data/constants/opaque_obj_0"] = pickle.dumps(Payload())


def set_sample_inputs(value):
    return lambda _, members: members.update({"data/sample_inputs/model.pt": serialize_value(value)})


INJECTIONS = {
    "guard": add_guard,
    "shape expression": set_shape_expression(MARKER_CODE),
    "string in a shape expression": set_shape_expression(f'Max("{MARKER_CODE}", 1)'),
    "shape expression in a mapping": set_shape_expression({"as_string": MARKER_CODE}),
    "argument name": update_signature(forward_arg_names=[f"images, other={MARKER_CODE}"]),
    "parameter name": replace_text("parts.first-part.3", f'parts.x"+str({MARKER_CODE})+"'),
    "node target": add_function_call,
    "operator that writes files": replace_text("aten.relu.default", "aten.from_file.default"),
    "enum import": set_output_type("builtins.dict", json.dumps([{"__enum__": True, "fqn": "marks:A", "name": "a"}])),
    "default factory import": set_output_type(
        "collections.defaultdict", {"default_factory_module": "marks", "default_factory_name": "A", "dict_context": []}
    ),
    "pickled constant": add_pickled_constant,
    "pickled sample input": set_sample_inputs((Payload(),)),
    "key of a sample input": set_sample_inputs((({f'"+str({MARKER_CODE})+"': normalize_image()},), {})),
    "compiled library": lambda _, members: members.update({"data/aotinductor/model/model.so": b""}),
}


def test_standard_export_loads_without_trust_code():
    write_archive()
    assert_labels("m.pt2", DynamicNetwork().eval()(normalize_image())["out"])
    assert load_with_settings("m.pt2").differentiable


@pytest.mark.parametrize("modify", INJECTIONS.values(), ids=INJECTIONS)
def test_injected_code_is_rejected_without_executing(modify, monkeypatch, tmp_path):
    Path("marks.py").write_text(MARKER_CODE)
    monkeypatch.syspath_prepend(tmp_path)
    write_archive(modify)
    with pytest.raises(InputError, match=r"--trust-code|[Ww]eights.only|image alone"):
        load_with_settings("m.pt2").predict(torch.from_numpy(IMAGE))
    assert not Path("ran").exists()


def test_renamed_archive_executes_code_only_with_trust_code():
    write_archive(add_guard)
    for name in ("m.pth", "m.safetensors"):
        with pytest.raises(InputError, match=r"guards_code.*--trust-code"):
            load_with_settings(shutil.copy("m.pt2", name))
    assert not Path("ran").exists()
    load_with_settings("m.pth", trust_code=True).predict(torch.from_numpy(IMAGE))
    assert Path("ran").exists()


@pytest.mark.parametrize("trust_code", [False, True])
def test_program_exported_on_a_gpu_loads_on_the_cpu(trust_code, monkeypatch):
    def move_to_gpu(program, members):
        cpu, gpu = '{"type": "cpu", "index": null}', '{"type": "cuda", "index": 7}'
        program.update(json.loads(json.dumps(program).replace(cpu, gpu)))
        for name in ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json"):
            assert cpu.encode() in members[name]
            members[name] = members[name].replace(cpu.encode(), gpu.encode())
        with monkeypatch.context() as patch:
            patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:7")
            members["data/sample_inputs/model.pt"] = serialize_value(((normalize_image().repeat(2, 1, 1, 1),), {}))

    write_archive(move_to_gpu)
    model = load_with_settings("m.pt2", trust_code=trust_code)
    torch.testing.assert_close(model.network(normalize_image()), DynamicNetwork().eval()(normalize_image())["out"])


@pytest.mark.parametrize("bounds", [{"max": 4}, {"min": 3, "max": 4}])
def test_program_with_a_bounded_batch_accepts_any_batch_size(bounds):
    images, dimensions = torch.randn(9, 3, 16, 16), [{0: torch.export.Dim("batch", **bounds)}]
    torch.export.save(torch.export.export(build_network().eval(), (images[:3],), dynamic_shapes=dimensions), "m.pt2")
    model = load_with_settings("m.pt2")
    for batch_size in (1, 4, 9):
        torch.testing.assert_close(model.network(images[:batch_size]), build_network().eval()(images[:batch_size]))


class Uint8InputNetwork(nn.Sequential):
    def forward(self, images):
        return super().forward(images.float() / 255)


def test_program_with_a_uint8_input_has_gradients():
    source, images = Uint8InputNetwork(build_network()).eval(), torch.randint(256, (1, 3, 16, 16), dtype=torch.uint8)
    torch.export.save(torch.export.export(source, (images,)), "m.pt2")
    model, images = load_with_settings("m.pt2", {"classes": SETTINGS["classes"]}), images.float().requires_grad_()
    actual, expected = (torch.autograd.grad(module(images).sum(), images) for module in (model.network, source))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["scripted.pt", "traced.pt", "frozen.pt"])
def test_torchscript_loads_without_trust(name):
    assert_labels(FIXTURES / name, LOGITS)


@pytest.mark.parametrize("layer", ["BatchNorm2d", "Dropout2d", "InstanceNorm2d"])
def test_trace_in_training_mode_is_rejected(layer):
    path = FIXTURES / f"training_{layer}.pt"
    module = torch.jit._serialization.load(path).eval()
    for source in (path, module, nn.Sequential(module)):
        with pytest.raises(InputError, match="training mode"):
            load_with_settings(source)


def test_frozen_torchscript_is_loaded_for_the_device_of_its_inputs(monkeypatch):
    def record_device(file, map_location):
        devices.append(map_location)
        return torch.jit._serialization.load(file)

    model, devices = load_with_settings(FIXTURES / "frozen.pt"), []
    monkeypatch.setattr("segguard.models.formats.torchscript.load_script_module", record_device)
    model.network.inner._load(torch.device("meta"))
    assert devices == [torch.device("meta")]


def record_convolutions(network):
    class ConvolutionRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "convolution" in function.name():
                operator_names.append(function.name())
            return function(*args, **kwargs or {})

    operator_names = []
    with ConvolutionRecorder():
        torch.testing.assert_close(network(normalize_image()), LOGITS)
    return operator_names


def test_trace_follows_the_current_tf32_setting():
    """Only `_convolution` has an `allow_tf32` argument."""
    module = torch.jit._serialization.load(FIXTURES / "traced.pt")
    assert record_convolutions(module) == ["aten::_convolution"] * 2
    for source in (FIXTURES / "traced.pt", module, nn.Sequential(nn.Identity(), module)):
        assert record_convolutions(load_with_settings(source).network) == ["aten::convolution"] * 2
    assert record_convolutions(module) == ["aten::_convolution"] * 2


def write_torchscript(*statements):
    """Write a TorchScript file whose `__setstate__` starts with `statements`."""
    signature = b"state: bool) -> NoneType:\n"
    body = "".join(f"    {statement}\n" for statement in statements).encode()
    with zipfile.ZipFile(FIXTURES / "custom_state.pt") as source, zipfile.ZipFile("m.pt", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(signature, signature + body))


@pytest.mark.parametrize(
    "statements",
    [
        ['torch.save(1, "ran")'],
        ['ops.aten.save(1, "ran")'],
        ["alias = torch", 'alias . save(1, "ran")'],
        ['getattr(torch, "save")(1, "ran")'],
        ['getattr(torch, "sa" "ve")(1, "ran")'],
        [r'getattr(torch, "\163ave")(1, "ran")'],
        ["(torch. # comment", 'save(1, "ran"))'],
        ["_0 = ['\"', str(torch.save(1, \"ran\")), '\"']"],
        ['_0 = torch.from_file("ran", True, 4)', "print(_0)"],
    ],
)
def test_torchscript_writes_files_only_when_trusted(statements):
    write_torchscript(*statements)
    with pytest.raises(InputError, match="--trust-code"):
        load_with_settings("m.pt")
    assert not Path("ran").exists()
    load_with_settings("m.pt", trust_code=True)
    assert Path("ran").exists()


@pytest.mark.parametrize(
    "statement", ["ops.custom.run()", "alias = ops", "__torch__.torch.classes.c10d.Work()", "alias = __torch__.torch"]
)
def test_torchscript_custom_operators_and_classes_are_rejected(statement):
    write_torchscript(statement)
    with pytest.raises(InputError, match="--trust-code"):
        load_with_settings("m.pt")


def test_torchscript_strings_are_not_screened_as_code():
    write_torchscript(r'message = "don\'t call torch.save # or \"ops\""')
    assert_labels("m.pt", normalize_image())


def test_onnx_file_without_onnxruntime_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    Path("m.onnx").touch()
    with pytest.raises(InputError, match=r"^m\.onnx: ONNX files need onnxruntime.*`onnx` extra.*3\.14[^\n]*$"):
        load_with_settings("m.onnx")


NORMALIZATION = {"mean": [255 * value for value in SETTINGS["mean"]], "std": [255 * SETTINGS["std"]] * 3}
MMSEG_CONFIG = f"""
model = dict(data_preprocessor=dict(bgr_to_rgb=True, **{NORMALIZATION}), decode_head=dict(num_classes=3))
test_pipeline = [dict(type="LoadImageFromFile"), dict(type="Resize", scale=(80, 80), keep_ratio=True)]
test_dataloader = dict(dataset=dict(type="BaseSegDataset", metainfo=dict(classes=["x", "y", "z"])))
"""


def write_mmdeploy_pipeline(*steps):
    transforms = [{"type": "LoadImageFromFile"}, *steps, {"type": "Normalize", "to_rgb": True, **NORMALIZATION}]
    tasks = [{"module": "Transform", "transforms": transforms}, {"module": "mmseg", "params": {"num_classes": 3}}]
    Path("pipeline.json").write_text(json.dumps({"pipeline": {"tasks": tasks}}))


def assert_input_size(model, height, width):
    scores = build_network().eval()(normalize_image(cv2.resize(IMAGE, (width, height))))
    for size in ((height, width), IMAGE.shape[:2]):
        scores = F.interpolate(scores, size, mode="bilinear")
    assert torch.equal(model.predict(torch.from_numpy(IMAGE)), scores[0].argmax(0))


def test_mmseg_config_gives_classes_and_preprocessing():
    Path("config.py").write_text(MMSEG_CONFIG)
    model = load_with_settings(FIXTURES / "traced.pt", {}, config="config.py")
    assert model.classes == ("x", "y", "z")
    assert_input_size(model, 48, 80)
    Path("config.py").write_text(MMSEG_CONFIG.replace("(80, 80)", "(40, 40)"))
    assert load_with_settings(FIXTURES / "traced.pt", {}, config="config.py").config_sha256 != model.config_sha256


def test_static_input_size_replaces_the_scale_of_the_config():
    Path("config.py").write_text(MMSEG_CONFIG)
    torch.export.save(torch.export.export(build_network().eval(), (torch.zeros(1, 3, 32, 32),)), "m.pt2")
    assert_input_size(load_with_settings("m.pt2", {}, config="config.py"), 32, 32)


def test_mmdeploy_pipeline_beside_the_model_gives_preprocessing():
    shutil.copy(FIXTURES / "traced.pt", "m.pt")
    write_mmdeploy_pipeline({"type": "Resize", "size": [40, 64], "keep_ratio": False})
    assert_input_size(load_with_settings("m.pt", {}), 40, 64)
    write_mmdeploy_pipeline({"type": "CenterCrop", "crop_size": 8})
    with pytest.raises(InputError, match=r"pipeline\.json.*CenterCrop"):
        load_with_settings("m.pt")
    Path("pipeline.json").write_text("{")
    with pytest.raises(InputError, match=r"pipeline\.json is not a valid config"):
        load_with_settings("m.pt")
    Path("pipeline.json").write_text('{"stages": []}')  # another tool's file
    assert_labels("m.pt", LOGITS)
