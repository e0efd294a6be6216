"""Stock mmseg configs with random weights, made to predict a realistic number of classes."""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from mmengine import Config
from PIL import Image

from segguard.config.model import ModelSettings
from segguard.demo.scenes import generate_street_scene
from segguard.models.formats.mmseg.config import read_config_file
from segguard.models.formats.mmseg.registry import build_segmentor
from segguard.models.spec import ModelSpec

CONFIGS = Path(str(find_spec("mmseg").origin)).parent / ".mim/configs"


class StockModel(NamedTuple):
    config: str
    size: tuple[int, int]  # of the images
    images: int  # enough for a batch on a GPU
    downsampling: int = 1  # replaces the config's own resize


_FAST_SCNN = "fastscnn/fast_scnn_8xb4-160k_cityscapes-512x1024.py"
STOCK_MODELS = {
    "fast-scnn-half": StockModel(_FAST_SCNN, (1024, 2048), 8, downsampling=2),
    "pspnet-r18": StockModel("pspnet/pspnet_r18-d8_4xb2-80k_cityscapes-512x1024.py", (1024, 2048), 4),
    "segformer-b5": StockModel("segformer/segformer_mit-b5_8xb2-160k_ade20k-640x640.py", (640, 640), 4),
    "unet": StockModel("unet/unet-s5-d16_fcn_4xb4-160k_cityscapes-512x1024.py", (1024, 2048), 2),
    "deeplabv3-r50": StockModel("deeplabv3/deeplabv3_r50-d8_4xb2-80k_cityscapes-512x1024.py", (1024, 2048), 32),
    "deeplabv3-r101": StockModel("deeplabv3/deeplabv3_r101-d8_4xb2-80k_cityscapes-512x1024.py", (1024, 2048), 2),
}


def write_checkpoint(stock: StockModel, path: Path) -> None:
    torch.manual_seed(0)
    config_path = CONFIGS / stock.config
    config = read_config_file(config_path)
    if stock.downsampling > 1:
        resize = next(step for step in config["test_dataloader"]["dataset"]["pipeline"] if step["type"] == "Resize")
        resize["scale"] = tuple(side // stock.downsampling for side in stock.size[::-1])
        config["test_pipeline"] = config["test_dataloader"]["dataset"]["pipeline"]
    model = build_segmentor(config["model"], ModelSpec(config_path.name, ModelSettings())).eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.train().momentum = 1.0
        if hasattr(layer, "downsample") and hasattr(layer, "norm2"):  # damp residual branches, as training does
            getattr(layer, "norm3", layer.norm2).weight.data *= 0.1
    images = torch.from_numpy(np.stack([generate_street_scene(seed, 2)[0] for seed in range(2)])).permute(0, 3, 1, 2)
    with torch.no_grad():
        logits = model.decode_head(model.extract_feat((images.contiguous() - 120.0) / 60))
        model.decode_head.conv_seg.bias -= logits.mean((0, 2, 3))
    torch.save({"meta": {"cfg": Config(config).pretty_text}, "state_dict": model.state_dict()}, path)


def write_stock_inputs(name: str, directory: Path, images: int) -> tuple[Path, Path]:
    """Return a checkpoint and a data directory without annotations."""
    height, width = STOCK_MODELS[name].size
    write_checkpoint(STOCK_MODELS[name], directory / f"{name}.pth")
    (directory / name / "images").mkdir(parents=True)
    for seed in range(images):
        Image.fromarray(generate_street_scene(seed, 8)[0][-height:, :width]).save(
            directory / name / f"images/{seed}.png", compress_level=1
        )
    return directory / f"{name}.pth", directory / name
