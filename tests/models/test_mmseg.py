"""MMSegmentation checkpoints, with mmseg's own inference as the reference."""

import os
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import torch
from mmengine import Config
from mmengine.logging import HistoryBuffer
from PIL import Image

import segguard
from segguard import InputError
from segguard.commands.inputs import open_model
from segguard.config.data import DataSettings
from segguard.config.model import ModelSettings
from segguard.config.options import Options
from segguard.demo.scenes import CLASSES, generate_street_scene
from segguard.models.formats.mmseg.registry import import_mmseg
from segguard.models.inference import pipeline
from segguard.models.inference.fast_path import FastPath, list_inference_modes
from segguard.models.loading import open_model_dataset
from segguard.utils.pixel_format import PixelFormat
from tests.support.processes import run_python

IMAGE = np.ascontiguousarray(generate_street_scene(0)[0][:117, :203])


@pytest.fixture
def checkpoint(demo):
    return torch.load(demo[0])


@pytest.fixture
def config(checkpoint):
    return Config.fromstring(checkpoint["meta"]["cfg"], ".py")


def load_checkpoint(content, model=None, legacy=False, **options):
    torch.save(content, "m.pth", _use_new_zipfile_serialization=not legacy)
    return open_model("m.pth", ModelSettings(**model or {}), "folder", Options(**options))[0]


def embed_config(checkpoint, config):
    return checkpoint | {"meta": checkpoint["meta"] | {"cfg": config.pretty_text}}


def build_reference_model(config, weights):
    import_mmseg()
    from mmseg.apis import init_model

    model = init_model(config.copy(), device="cpu")
    model.load_state_dict(weights)
    return model


def predict_reference_labels(model, rgb):
    from mmseg.apis import inference_model

    return inference_model(model, rgb[..., ::-1].copy()).pred_sem_seg.data[0].long()


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"model.data_preprocessor.bgr_to_rgb": False, "model.data_preprocessor.mean": [100, 120, 140]},
        {"model.decode_head.align_corners": True},
        {"model.test_cfg": {"mode": "slide", "crop_size": (64, 96), "stride": (48, 70)}},
        {"model.test_cfg": {"mode": "slide", "crop_size": (512, 96), "stride": (48, 70)}},
        {"model.data_preprocessor.test_cfg": {"size_divisor": 48}},
        {"model.data_preprocessor.test_cfg": {"size": (160, 260)}, "model.data_preprocessor.pad_val": 2},
        {"test_pipeline.1.keep_ratio": False, "test_pipeline.1.scale": (150, 100)},
        {"test_pipeline.0.to_float32": True},
        {"test_pipeline.2": {"type": "ResizeToMultiple", "size_divisor": 32}},
        {"model.decode_head.num_classes": 2, "model.decode_head.out_channels": 1},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore")
def test_exact_and_fast_paths_match_mmseg(checkpoint, config, change, monkeypatch):
    config.merge_from_dict(change)
    if "model.decode_head.out_channels" in change:
        checkpoint["meta"]["dataset_meta"] = {"classes": ["other", "sky"]}
        weights = checkpoint["state_dict"]
        weights |= {key: value[:1] for key, value in weights.items() if "conv_seg" in key}
    loaded, image = load_checkpoint(embed_config(checkpoint, config)), torch.from_numpy(IMAGE)
    expected = predict_reference_labels(build_reference_model(config, checkpoint["state_dict"]), IMAGE)
    assert len(expected.unique()) > 1
    assert torch.equal(loaded.predict(image), expected)
    monkeypatch.setattr(pipeline, "MAX_DENSE_SCORES", 0)  # as for a large image, where ties may break differently
    assert (loaded.predict(image) != expected).sum() <= 2
    for mode in list_inference_modes(loaded, torch.device("cpu")):
        labels = FastPath(loaded, mode, image).predict_labels(torch.stack([image.flip(1), image]))[1]
        assert (labels == expected).float().mean() > 0.98, mode


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("color_type", "pixel_format"),
    [("grayscale", PixelFormat(1, 8)), ("unchanged", PixelFormat(3, 12)), ("unchanged", PixelFormat(4, 16))],
    ids=str,
)
def test_other_pixel_formats_match_mmseg(checkpoint, config, color_type, pixel_format):
    channel_count, scale = pixel_format.channel_count, pixel_format.values_per_level
    pixels = (np.dstack([IMAGE, IMAGE])[..., :channel_count] * scale).astype(pixel_format.storage_dtype)
    Path("images").mkdir()
    Path("images/a.png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))
    config.model.backbone.in_channels = channel_count
    config.model.data_preprocessor.update(mean=[(100 + 9 * index) * scale for index in range(channel_count)])
    config.model.data_preprocessor.update(std=[60 * scale] * channel_count)
    config.test_pipeline[0].update(color_type=color_type, to_float32=True)
    weights = checkpoint["state_dict"]
    stem_name = next(iter(weights))
    weights[stem_name] = weights[stem_name].repeat(1, 2, 1, 1)[:, :channel_count]
    reference = build_reference_model(config, weights)
    from mmseg.apis import inference_model

    expected = inference_model(reference, "images/a.png").pred_sem_seg.data[0].long()
    model = load_checkpoint(embed_config(checkpoint, config))
    settings = DataSettings(root=".", ground_truth="prediction", bit_depth=pixel_format.bit_depth)
    image, _ = open_model_dataset(model, settings, 0)[0]
    assert len(expected.unique()) > 1
    assert (model.predict(torch.from_numpy(image)) != expected).sum() <= 2


def test_segmentor_in_memory_needs_no_settings(checkpoint, config):
    model = build_reference_model(config, checkpoint["state_dict"])
    model.dataset_meta = checkpoint["meta"]["dataset_meta"]
    loaded, _ = open_model(model, ModelSettings(), "folder", Options())
    assert loaded.classes == CLASSES
    assert torch.equal(loaded.predict(torch.from_numpy(IMAGE)), predict_reference_labels(model, IMAGE))


def test_metadata_prefixes_legacy_format_and_separate_config_load(checkpoint, config):
    image, weights = torch.from_numpy(IMAGE), checkpoint["state_dict"]
    expected = load_checkpoint(checkpoint).predict(image)
    hub = {"log_scalars": {"loss": HistoryBuffer([1.0], [1])}, "best": np.float64(0.5)}
    wrapped = checkpoint | {"message_hub": hub, "state_dict": {f"module.{k}": v for k, v in weights.items()}}
    assert torch.equal(load_checkpoint(wrapped).predict(image), expected)

    with pytest.raises(InputError, match="--config"):
        load_checkpoint(weights)
    config.dump("base.py")
    Path("c.py").write_text("_base_ = ['./base.py']\nmodel = dict(pretrained='open-mmlab://resnet18_v1c')")
    assert torch.equal(load_checkpoint(weights, config="c.py").predict(image), expected)

    preprocessor = config.model.pop("data_preprocessor")
    steps = [
        {"type": "Resize", "keep_ratio": True},
        {"type": "RandomFlip"},
        {"type": "Normalize", "mean": preprocessor.mean, "std": preprocessor.std, "to_rgb": True},
        {"type": "Collect", "keys": ["img"]},
    ]
    augment = {"type": "MultiScaleFlipAug", "img_scale": (256, 128), "flip": False, "transforms": steps}
    old = Config({"model": config.model, "data": {"test": {"pipeline": [{"type": "LoadImageFromFile"}, augment]}}})
    meta = {"config": old.pretty_text, "CLASSES": CLASSES, "PALETTE": np.zeros((8, 3))}
    loaded = load_checkpoint({"meta": meta, "state_dict": weights}, legacy=True)
    assert loaded.classes == CLASSES and torch.equal(loaded.predict(image), expected)

    with pytest.raises(InputError, match="never guesses"):
        load_checkpoint(embed_config(checkpoint, config))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda key, value: (key, value[:5] if "conv_seg" in key else value), r"wrong shape: .*conv_seg.weight \[5,"),
        (lambda key, value: (key.replace("decode_head", "other"), value), "missing: decode_head.*unexpected: other"),
        (lambda key, value: (key, value * torch.nan if "conv_seg.bias" in key else value), "NaN.*conv_seg.bias"),
    ],
)
def test_mismatched_weights_are_listed(checkpoint, corrupt, message):
    with pytest.raises(InputError, match=message):
        load_checkpoint(checkpoint | {"state_dict": dict(corrupt(*item) for item in checkpoint["state_dict"].items())})


NORMALIZE = {"type": "Normalize", "mean": [120] * 3, "std": [60] * 3}
PAD = {"type": "Pad", "size_divisor": 32}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.test_cfg": {"mode": "slide", "crop_size": (64, 64), "stride": (64, 80)}}, "exceeds crop_size"),
        ({"test_dataloader.dataset.pipeline": [{"type": "ResizeToMultiple"}]}, "test_pipeline.*test_dataloader"),
        ({"data.test.pipeline": [PAD, NORMALIZE]}, "Pad is supported only as the last step"),
        ({"data.test.pipeline": [NORMALIZE, PAD, {"type": "Resize"}]}, "Pad is supported only as the last step"),
        ({"model.type": "SegTTAModel", "model.module": {}}, "test-time augmentation"),
        ({"model.type": "SingleTeacherDistill", "model.architecture": {}}, r"model\.prefix"),
    ],
)
def test_unsupported_or_ambiguous_config_is_rejected(checkpoint, config, change, message):
    config.merge_from_dict(change)
    with pytest.raises(InputError, match=message):
        load_checkpoint(embed_config(checkpoint, config))


def test_policy_cannot_override_normalization(checkpoint):
    with pytest.raises(InputError, match=r"model\.mean .* the model's own mean"):
        load_checkpoint(checkpoint, {"mean": 0, "std": 1})


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_checkpoint_executes_no_code_unless_trusted(checkpoint, config):
    with_function_call = config.copy()
    with_function_call.model = config.model | {"neck": {"type": "os.mkdir", "path": "ran"}}
    unregistered = config.copy()
    unregistered.model = config.model | {"neck": {"type": "mmengine.mkdir_or_exist", "dir_name": "ran"}}
    with_code = checkpoint | {"meta": {"cfg": config.pretty_text + "\n__import__('os').mkdir('ran')"}}
    for untrusted in (
        checkpoint | {"x": Payload()},
        with_code,
        embed_config(checkpoint, with_function_call),
        embed_config(checkpoint, unregistered),
    ):
        with pytest.raises(InputError, match=r"--trust-code|--import"):
            load_checkpoint(untrusted)
        assert not Path("ran").exists()
    load_checkpoint(checkpoint | {"x": Payload()}, trust_code=True)
    assert Path("ran").exists()


@pytest.mark.parametrize(
    "change",
    [
        {"model.neck": {"_scope_": "mmseg", "type": "marks.Neck"}},
        {"model.neck": {"_scope_": "marks", "type": "FPN"}},
        {"model.neck": {"type": "mmseg.marks.Neck"}},
        {"model._scope_": "mmseg", "model.decode_head.act_cfg": {"_scope_": "mmengine", "type": "marks.Act"}},
        {"model.neck": {"type": "mmengine.utils.path.mkdir_or_exist", "dir_name": "ran"}},
        {"test_pipeline.1._scope_": "marks"},
        {"test_pipeline.1.type": "marks.Resize"},
    ],
    ids=str,
)
def test_no_scope_or_type_imports_a_package(checkpoint, config, change, monkeypatch, tmp_path):
    Path("marks.py").write_text("open('ran', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    config.merge_from_dict(change)
    with pytest.raises(InputError, match="--trust-code"):
        load_checkpoint(embed_config(checkpoint, config))
    assert not Path("ran").exists()


def test_pure_python_config_loads_from_file_and_from_dump(checkpoint, config):
    image = torch.from_numpy(IMAGE)
    config.dump("base.py")
    Path("c.py").write_text(
        "from mmcv.transforms import Resize\nfrom mmengine.config import read_base\n"
        "from mmseg.models import EncoderDecoder\nfrom torch.nn import SyncBatchNorm\n"
        "with read_base():\n    from .base import *\n"
        "model.update(type=EncoderDecoder, decode_head=dict(norm_cfg=dict(type=SyncBatchNorm)))\n"
        "test_pipeline[1].update(type=Resize)"
    )
    expected = load_checkpoint(checkpoint).predict(image)
    for trust_code in (False, True):
        assert torch.equal(load_checkpoint(checkpoint, config="c.py", trust_code=trust_code).predict(image), expected)
    assert torch.equal(load_checkpoint(embed_config(checkpoint, Config.fromfile("c.py"))).predict(image), expected)


def test_importing_segguard_lets_mmseg_import_without_compiled_ops():
    assert run_python("-c", "import segguard, mmcv._ext as ops; assert callable(ops.nms)").returncode == 0


def test_custom_modules_require_import_option(checkpoint, config):
    Path("own_heads.py").write_text(
        "from mmseg.models import FCNHead\nfrom mmseg.registry import MODELS\n"
        "@MODELS.register_module()\nclass OwnHead(FCNHead): pass"
    )
    config.model.decode_head.type = "OwnHead"
    config.custom_imports = {"imports": ["own_heads"]}
    with pytest.raises(InputError, match=r"OwnHead.*--import"):
        load_checkpoint(embed_config(checkpoint, config))
    assert load_checkpoint(embed_config(checkpoint, config), imports=["own_heads"]).classes == CLASSES


def test_missing_package_is_named(checkpoint, config):
    config.model.backbone = {"type": "mmpretrain.ConvNeXt"}
    with pytest.raises(InputError, match="needs the mmpretrain package"):
        load_checkpoint(embed_config(checkpoint, config))


def test_reported_miou_matches_mmseg_on_replayed_images(checkpoint, config, demo, check):
    root = demo[0].parent / "scenes"
    config.test_dataloader = {
        "dataset": {
            "type": "BaseSegDataset",
            "data_root": str(root),
            "img_suffix": ".png",
            "data_prefix": {"img_path": "images", "seg_map_path": "labels"},
        }
    }
    torch.save(embed_config(checkpoint, config), "m.pth")
    scenario = {
        "budget": {"sparsity": 0.05, "queries": 12, "class_area_source": "prediction"},
        "attacks": ["weave", "segpar"],
    }
    report = check(
        "m.pth", {"report_only": True, "data": {"format": "mmseg", "sample": 3}, "scenarios": {"s": scenario}}
    )
    assert segguard.replay("out", save_images="png", save_worst="worst") == 0

    model = build_reference_model(config, checkpoint["state_dict"])
    from mmseg.evaluation import IoUMetric

    result = report.scenarios["s"]
    directories = {f"png/s/{key}": attack for key, attack in result.attacks.items()} | {"worst/s": result.worst_case}
    for directory, reported in directories.items():
        totals = 0
        for entry in report.images:
            paths = (Path(directory), root / "images", root / "labels")
            attacked, clean, ground_truth = (np.array(Image.open(path / entry.name)) for path in paths)
            regions, changed = predict_reference_labels(model, clean).numpy(), (attacked != clean).any(axis=-1)
            assert all(20 * changed[regions == k].sum() <= (regions == k).sum() for k in range(8))
            labels = predict_reference_labels(model, attacked)
            totals += torch.stack(IoUMetric.intersect_and_union(labels, torch.from_numpy(ground_truth), 8, 255))
        assert float((totals[0] / totals[1]).nanmean()) == pytest.approx(reported.robust_miou, abs=1e-6)
        assert reported.robust_miou < report.clean.miou
