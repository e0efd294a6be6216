"""Model formats, compared with the predictions of their own libraries."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import cv2
import pytest
import pytorch_lightning as pl
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from segguard import InputError
from segguard.commands.inputs import open_model
from segguard.config.data import DataSettings
from segguard.config.model import ModelSettings
from segguard.config.options import Options
from segguard.models.formats.ddcat import DdcatNetwork
from segguard.models.loading import open_model_dataset
from tests.support import paths, toys
from tests.support.networks import (
    IMAGE,
    WrappedNetwork,
    assert_labels,
    build_network,
    load_with_settings,
    normalize_image,
)

pytestmark = pytest.mark.filterwarnings("ignore")


class LightningNetwork(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = build_network()

    def forward(self, images):
        return self.net(images)


def test_weights_files_with_a_factory():
    trainer = pl.Trainer(barebones=True, accelerator="cpu")
    trainer.strategy.connect(LightningNetwork())
    trainer.save_checkpoint("m.ckpt")
    torch.save(build_network().state_dict(), "m.pt")
    safetensors.torch.save_file(build_network().state_dict(), "m.safetensors")
    scores = build_network().eval()(normalize_image())
    for file in ("m.ckpt", "m.pt", "m.safetensors"):
        assert_labels(file, scores, factory="tests.support.networks:build_network")
    assert_labels("m.ckpt", scores, factory="tests.models.test_formats:LightningNetwork")


def test_file_with_two_networks_requires_prefix():
    weights = build_network().state_dict()
    torch.save({f"{owner}.{key}": value for owner in ("model", "ema") for key, value in weights.items()}, "m.pt")
    scores = build_network().eval()(normalize_image())
    with pytest.raises(InputError, match=r"model\.prefix"):
        assert_labels("m.pt", scores, factory="tests.support.networks:build_network")
    assert_labels("m.pt", scores, factory="tests.support.networks:build_network", prefix="ema")


def build_lraspp():
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    return lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=3)


def build_unet():
    from segmentation_models_pytorch import Unet

    return Unet("resnet18", encoder_weights=None, classes=3)


def calibrate_batch_norms(model, images=None):
    """Fit a random network's BatchNorm statistics to the image, so that it predicts several classes."""
    images = normalize_image() if images is None else images
    for layer in model.modules():
        layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.cat([images, -images]))
    return model.eval()


@pytest.mark.parametrize(
    ("library", "factory"), [("torchvision", build_lraspp), ("segmentation_models_pytorch", build_unet)]
)
def test_model_zoos(library, factory):
    pytest.importorskip(library)
    torch.manual_seed(0)
    model = calibrate_batch_norms(factory())
    torch.save(model.state_dict(), "m.pt")
    output = model(normalize_image())
    assert_labels(
        "m.pt",
        output["out"] if factory is build_lraspp else output,
        factory=f"tests.models.test_formats:{factory.__name__}",
    )


@pytest.mark.parametrize("fixed", [True, False])
def test_torch_export_and_onnx(fixed):
    example = normalize_image(cv2.resize(IMAGE, (80, 64)) if fixed else IMAGE).repeat(2, 1, 1, 1)
    dynamic_dimensions = None if fixed else [dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)]
    program = torch.export.export(build_network().eval(), (example,), dynamic_shapes=dynamic_dimensions)
    torch.export.save(program, "m.pt2")
    assert_labels("m.pt2", torch.export.load("m.pt2").module()(example))
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.onnx.export(program, f="m.onnx", verbose=False)
    session = onnxruntime.InferenceSession("m.onnx")
    assert_labels("m.onnx", torch.from_numpy(session.run(None, {session.get_inputs()[0].name: example.numpy()})[0]))
    if fixed:
        with pytest.raises(InputError, match=r"takes only \[64, 80\]"):
            assert_labels("m.onnx", example, size=32)


def test_program_exported_in_training_mode_is_rejected():
    torch.export.save(torch.export.export(build_network(), (normalize_image(),)), "m.pt2")
    with pytest.raises(InputError, match="training mode"):
        assert_labels("m.pt2", normalize_image())


def test_transformers_directory_and_hub_id_load(monkeypatch):
    import huggingface_hub
    import transformers

    torch.manual_seed(0)
    config = transformers.SegformerConfig(
        hidden_sizes=[8, 8, 10, 16], depths=[1] * 4, decoder_hidden_size=8, id2label=dict(enumerate("abc"))
    )
    model = calibrate_batch_norms(transformers.SegformerForSemanticSegmentation(config))
    processor = transformers.SegformerImageProcessor(size={"height": 64, "width": 128})
    model.save_pretrained("folder")
    processor.save_pretrained("folder")
    scores = model(**processor(IMAGE, return_tensors="pt")).logits
    assert_labels("folder", scores, {})
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: {"team/model": "folder"}[name])
    assert_labels("team/model", scores, {})
    transformers.SegformerImageProcessor(do_reduce_labels=True).save_pretrained("folder")
    with pytest.raises(InputError, match=r"do_reduce_labels.*data\.reduce_zero_label"):
        open_model_dataset(load_with_settings("folder", {}), DataSettings(root="."), 0)
    model.segformer.save_pretrained("backbone")
    with pytest.raises(InputError, match="do not fit the model: decode_head"):
        assert_labels("backbone", scores)


@pytest.mark.parametrize("family", ["MobileViT", "MobileNetV2"])
def test_mobile_transformers_skip_center_crop(family):
    import transformers

    torch.manual_seed(0)
    small = (
        {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7} if family == "MobileViT" else {"depth_multiplier": 0.25}
    )
    config = getattr(transformers, f"{family}Config")(
        id2label=dict(enumerate("abc")), output_stride=16, initializer_range=0.5, **small
    )
    processor = getattr(transformers, f"{family}ImageProcessor")(size=64, crop_size=56, do_normalize=True)
    pixel_values = processor(IMAGE, do_center_crop=False, return_tensors="pt").pixel_values
    model = calibrate_batch_norms(getattr(transformers, f"{family}ForSemanticSegmentation")(config), pixel_values)
    model.segmentation_head.classifier.convolution.bias.data -= model(pixel_values).logits.mean((0, 2, 3))
    model.save_pretrained("folder")
    processor.save_pretrained("folder")
    expected = F.interpolate(model(pixel_values).logits, IMAGE.shape[:2], mode="bilinear")[0].argmax(0)
    assert len(expected.unique()) > 1
    loaded, image = load_with_settings("folder", {}), torch.from_numpy(IMAGE)
    windows = loaded.pipeline.prepare_windows(loaded.pipeline.resize_image(image)[None], pixel_values.shape[2:])
    torch.testing.assert_close(windows, pixel_values)
    assert (loaded.predict(image) == expected).float().mean() > 0.99  # a deep random network magnifies rounding


@pytest.mark.parametrize(
    "wrap", [lambda x: (x, None), lambda x: {"aux": -x, "out": x}, lambda x: SimpleNamespace(logits=x)]
)
def test_output_containers(wrap):
    assert_labels(WrappedNetwork(wrap), build_network().eval()(normalize_image()))


def test_one_channel_channel_order_and_size():
    scores = build_network().eval()(normalize_image())
    margin = scores[:, 1:2] - scores[:, 1:2].median()
    binary = torch.cat([0 * margin, margin], dim=1)
    assert_labels(WrappedNetwork(lambda x: x[:, 1] - scores[:, 1].median().item()), binary, classes=["no", "yes"])
    resized = cv2.resize(IMAGE[..., ::-1], (120, 80))
    assert_labels(build_network(), build_network().eval()(normalize_image(resized)), channels="bgr", size=[80, 120])


def test_function_model_supports_only_decision_based_attacks(data, check):
    def label(image):
        return toys.VulnerableModel()(torch.from_numpy(image).permute(2, 0, 1)[None] / 255)[0].argmax(0).numpy()

    report = check(label, toys.make_policy(data))
    assert report.clean.miou == 1 and report.scenarios["s"].worst_case.robust_miou < 0.8
    with pytest.raises(InputError, match="needs gradients"):
        check(label, toys.make_policy(data, ["spgd"]))


def test_module_in_memory_is_not_modified(data, check):
    model = nn.Sequential(toys.VulnerableModel(), nn.BatchNorm2d(3), nn.Dropout(0.9)).train()
    model.last = model(torch.rand(2, 3, 8, 8)).sum()
    model[1].reset_running_stats()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    assert check(model, toys.make_policy(data)).clean.miou == 1
    assert all(layer.training for layer in model.modules()) and model[0].colour.weight.requires_grad
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


@pytest.mark.parametrize(
    ("create_file", "message"),
    [
        (lambda: None, "no such file"),
        (lambda: Path("m.pt").write_text("version https://git-lfs"), "Git LFS"),
        (lambda: torch.save(build_network(), "m.pt"), "--trust-code"),
        (lambda: torch.save([1], "m.pt"), "not weights"),
        (lambda: shutil.copy(paths.FIXTURES / "torchscript/scripted.pt", "m.pt"), "never guesses"),
    ],
)
def test_invalid_model_file_error_names_cause(create_file, message):
    create_file()
    with pytest.raises(InputError, match=message):
        open_model("m.pt", ModelSettings(classes=["a", "b"]), "folder", Options())


@pytest.mark.parametrize(("is_pspnet", "head"), [(True, "cls."), (False, "cls1.")])
def test_ddcat_checkpoint_loads_from_published_layout(is_pspnet, head):
    weights = DdcatNetwork(21, is_pspnet).half().state_dict()
    shapes = {key: list(value.shape) for key, value in weights.items()}
    assert shapes["layer0.6.weight"] == [128, 64, 3, 3] and shapes["layer4.0.downsample.0.weight"] == [2048, 1024, 1, 1]
    assert shapes["cls.0.weight"] == ([512, 4096, 3, 3] if is_pspnet else [256, 1280, 1, 1])
    stored = {"module." + key.replace("cls.", head): value for key, value in weights.items()}
    torch.save({"state_dict": stored | {"module.aux.0.weight": torch.zeros(1)}}, "m.pth")
    loaded, _ = open_model("m.pth", ModelSettings(), "folder", Options())
    size = loaded.pipeline.compute_input_size((375, 500))
    assert size == (384, 512) and loaded.classes[15] == "person"
    assert [columns.start for _, columns in loaded.pipeline.compute_windows(size)] == [0, 39]
    image = torch.randn(1, 3, 17, 17)
    torch.testing.assert_close(loaded.network(image), loaded.network(image.flip(3)).flip(3))
