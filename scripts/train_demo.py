"""Train a small MMSegmentation model on the generated street scenes.

python scripts/train_demo.py segguard/demo/model.pth          # the bundled checkpoint
python scripts/train_demo.py --network segformer small.pth    # the transformer of the benchmarks
"""

from pathlib import Path

import click
import numpy as np
import torch
import torch.nn.functional as F
from mmengine import Config

from segguard.config.model import ModelSettings
from segguard.demo.scenes import CLASSES, HEIGHT, PALETTE, WIDTH, generate_street_scene
from segguard.models.formats.mmseg.registry import build_segmentor
from segguard.models.spec import ModelSpec

MEAN, STD = 120.0, 60.0
HEAD = {"channels": 32, "num_classes": len(CLASSES), "norm_cfg": {"type": "BN"}, "dropout_ratio": 0}
NETWORKS = {
    "fcn": {
        "backbone": {
            "type": "ResNetV1c",
            "depth": 18,
            "stem_channels": 16,
            "base_channels": 16,
            "num_stages": 3,
            "strides": (1, 2, 1),
            "dilations": (1, 1, 2),
            "out_indices": (0, 2),
        },
        "decode_head": {
            **HEAD,
            "type": "FCNHead",
            "in_channels": [16, 64],
            "in_index": [0, 1],
            "input_transform": "resize_concat",
            "num_convs": 1,
            "concat_input": False,
        },
    },
    "segformer": {
        "backbone": {
            "type": "MixVisionTransformer",
            "embed_dims": 16,
            "num_stages": 3,
            "num_layers": [1, 1, 2],
            "num_heads": [1, 2, 4],
            "patch_sizes": [7, 3, 3],
            "strides": [4, 2, 2],
            "sr_ratios": [8, 4, 2],
            "mlp_ratio": 2,
            "out_indices": (0, 1, 2),
        },
        "decode_head": {**HEAD, "type": "SegformerHead", "in_channels": [16, 32, 64], "in_index": [0, 1, 2]},
    },
}


@click.command()
@click.argument("output", type=Path)
@click.option("--network", type=click.Choice(list(NETWORKS)), default="fcn")
@click.option("--steps", default=1200)
def main(output: Path, network: str, steps: int) -> None:
    torch.manual_seed(0)
    preprocessor = {"type": "SegDataPreProcessor", "mean": [MEAN] * 3, "std": [STD] * 3, "bgr_to_rgb": True}
    config = {
        "default_scope": "mmseg",
        "model": {
            "type": "EncoderDecoder",
            "data_preprocessor": preprocessor,
            "test_cfg": {"mode": "whole"},
            **NETWORKS[network],
        },
        "test_pipeline": [
            {"type": "LoadImageFromFile"},
            {"type": "Resize", "scale": (WIDTH, HEIGHT), "keep_ratio": True},
            {"type": "LoadAnnotations"},
            {"type": "PackSegInputs"},
        ],
    }
    model = build_segmentor(config["model"], ModelSpec(network, ModelSettings())).to(memory_format=torch.channels_last)
    images, labels = (
        torch.from_numpy(np.stack(arrays))
        for arrays in zip(*map(generate_street_scene, range(10_000, 10_800)), strict=True)
    )
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps)
    for step in range(steps):
        batch = torch.randint(len(images), (4,))
        pixels = images[batch].float()
        faulty = torch.rand(*pixels.shape[:3], 1) < 0.02 * torch.rand(4, 1, 1, 1) ** 2  # sensor faults
        pixels = torch.where(faulty, 255 * torch.randint_like(pixels, 2), pixels)
        logits = model.decode_head(model.extract_feat((pixels.permute(0, 3, 1, 2) - MEAN) / STD))
        loss = F.cross_entropy(F.interpolate(logits, (HEIGHT, WIDTH), mode="bilinear"), labels[batch].long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 200 == 0:
            click.echo(f"step {step}: loss {loss.item():.3f}")
    meta = {
        "cfg": Config(config).pretty_text,
        "dataset_meta": {"classes": CLASSES, "palette": list(map(list, PALETTE.values()))},
    }
    weights = {
        key: value.half().contiguous() if value.is_floating_point() else value
        for key, value in model.state_dict().items()
    }
    torch.save({"meta": meta, "state_dict": weights}, output)


if __name__ == "__main__":
    main()
