"""Every attack, replay, the report and `harden` on images other than 8-bit RGB."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
import torch.nn.functional as F
import yaml
from torch import nn

import segguard
from segguard.attacks import ATTACKS, Attack
from segguard.data import open_dataset
from segguard.models import loading
from segguard.utils.overrides import temporary_attribute
from segguard.utils.pixel_format import RGB8, PixelFormat
from tests.support import toys
from tests.support.sample_files import save_image

GRAY_12_BIT, FOUR_BANDS, SIX_BANDS_16_BIT = PixelFormat(1, 12), PixelFormat(4, 8), PixelFormat(6, 16)
CLASS_INTENSITIES = np.array([0.2, 0.4, 0.8])  # in every channel, as fractions of the range
BUDGETS = {
    "sparse": {"sparsity": 0.03, "queries": 16},
    "linf": {"epsilon": 30, "queries": 10},
    "patch": {"patch": 0.03, "queries": 16},
    "corruption": {"corruptions": ["dead_pixels", "low_light", "motion_blur"], "severity": 5},
}


class LastChannelModel(nn.Module):
    """Reads only the last channel. Its weakness: a pixel near 0 there suppresses `person` in the 9×9 around it."""

    def __init__(self, channel_count, offset=0, gain=1):
        super().__init__()
        self.select = nn.Conv2d(channel_count, 1, 1)
        self.select.weight.data = gain * torch.eye(channel_count)[-1].view(1, -1, 1, 1)
        self.select.bias.data.fill_(-gain * offset)

    def forward(self, images):
        intensity = self.select(images)
        local_minimum = -F.max_pool2d(-intensity, 9, 1, 4)
        person = 40 * (intensity - 0.6) + 30 * (local_minimum - 0.3)
        return torch.cat([10 * (0.3 - intensity), 0 * intensity, person], dim=1)


def create_four_band_model():
    return LastChannelModel(4)


def write_samples(root, pixel_format, seeds=(0, 1), intensities=CLASS_INTENSITIES):
    """Write gray images as PNG and others as TIFF. Return the images by seed."""
    images = {}
    for seed in seeds:
        labels = toys.generate_scene(seed)[1]
        noise = np.random.default_rng(seed).integers(2, size=(*labels.shape, pixel_format.channel_count))
        images[seed] = (pixel_format.max_value * intensities[labels, None] + noise).astype(pixel_format.storage_dtype)
        save_image(f"{root}/labels/{seed}.png", labels)
        Path(root, "images").mkdir(exist_ok=True)
        if pixel_format.channel_count == 1:
            save_image(f"{root}/images/{seed}.png", images[seed][..., 0])
        else:
            tifffile.imwrite(f"{root}/images/{seed}.tif", images[seed], photometric="minisblack", planarconfig="contig")
    return images


def create_policy(pixel_format, scenarios):
    data = {"root": "bands", "bit_depth": pixel_format.bit_depth}
    return toys.make_policy("bands", scenarios=scenarios, critical_classes=["person"]) | {"data": data}


def list_all_scenarios():
    """Return one scenario for each threat and access, with all of its attacks."""
    scenarios = {"corruption": {"budget": BUDGETS["corruption"]}}
    for name, attacks in ATTACKS.items():
        for attack in attacks:
            if attack.threat != "corruption" and name != "cloak":
                scenario = {"budget": BUDGETS[attack.threat], "access": attack.access, "attacks": [], "score_at": []}
                scenarios.setdefault(f"{attack.threat} {attack.access}", scenario)["attacks"].append(name)
    return scenarios | {"cloak": {"budget": {"epsilon": 30}, "attacks": ["cloak"]}}


@pytest.mark.parametrize(
    ("pixel_format", "image_count"), [(GRAY_12_BIT, 1), (FOUR_BANDS, 1), (SIX_BANDS_16_BIT, 2)], ids=str
)
def test_every_attack_stays_within_its_budget_and_replays(pixel_format, image_count, check):
    images = write_samples("bands", pixel_format, seeds=range(image_count))
    model = LastChannelModel(pixel_format.channel_count)
    report = check(model, create_policy(pixel_format, list_all_scenarios()))
    assert report.clean.miou == 1 and report.run.pixel_format == pixel_format
    for name, scenario in report.scenarios.items():
        assert all(attack.robust_miou < 1 for attack in scenario.attacks.values()), name
        assert scenario.access == name.partition(" ")[2] or name in ("cloak", "corruption")
    for access in ("gradients", "labels"):
        assert report.scenarios[f"sparse {access}"].worst_case.objects["person"].lost == len(images)
        assert report.scenarios[f"linf {access}"].attacks["auto"].robust_miou < 0.6
    assert "data:image/png" in Path("out/report.html").read_text()

    for _ in range(2):  # the second replay replaces the first one's files
        assert segguard.replay("out", model=model, device="cpu", save_images="attacked") == 0
    for seed, clean in images.items():
        sparse, dense = (
            np.atleast_3d(imagecodecs.imread(next(Path("attacked", name, "noise").glob(f"{seed}.*"))))
            for name in ("sparse labels", "linf labels")
        )
        assert sparse.dtype == clean.dtype
        assert np.unique(sparse[sparse != clean]).tolist() == [0, pixel_format.max_value]
        assert np.abs(dense.astype(int) - clean).max() == 30 * pixel_format.max_value // 255


def test_gradient_is_valid_on_thermal_images_that_span_one_level(check):
    pixel_format, offset, gain = PixelFormat(1, 16), 0.45, 255
    write_samples("bands", pixel_format, intensities=offset + CLASS_INTENSITIES / gain)
    policy = create_policy(pixel_format, {"s": {"budget": BUDGETS["sparse"], "attacks": ["auto"]}})
    report = check(nn.Sequential(LastChannelModel(1, offset, gain), nn.Tanh()), policy)
    assert report.clean.miou == 1 and report.scenarios["s"].access == "gradients"
    assert report.scenarios["s"].worst_case.iou["person"] < 0.1


def test_value_above_the_bit_depth_raises_run_error(check, monkeypatch):
    def search(task, settings):
        task.best = task.image.clone()
        task.best[0, 0] = 4096
        yield from ()

    write_samples("bands", GRAY_12_BIT)
    monkeypatch.setitem(ATTACKS, "overflow", [Attack(search)])
    policy = create_policy(GRAY_12_BIT, {"s": {"budget": BUDGETS["sparse"], "attacks": ["overflow"]}})
    with pytest.raises(segguard.RunError, match="to 4096, but the range is 0 to 4095"):
        check(LastChannelModel(1), policy)


def test_undefined_corruption_is_rejected_by_name(check):
    write_samples("bands", FOUR_BANDS)
    policy = create_policy(FOUR_BANDS, {"s": {"budget": {"corruptions": ["fog", "dead_pixels"]}}})
    with pytest.raises(segguard.InputError, match="has fog, which cannot be applied to 4-channel 8-bit images"):
        check(LastChannelModel(4), policy)


def test_perturbations_transfer_only_within_a_pixel_format(check):
    scenarios = {"s": {"budget": BUDGETS["sparse"], "attacks": ["noise"]}}
    write_samples("bands", GRAY_12_BIT)
    source = check(LastChannelModel(1), create_policy(GRAY_12_BIT, scenarios), output="source").scenarios["s"]
    target = check(LastChannelModel(1), create_policy(GRAY_12_BIT, scenarios), transfer_from="source").scenarios["s"]
    assert target.attacks["transfer"].robust_miou == source.worst_case.robust_miou
    write_samples("bands", PixelFormat(1, 8))
    with pytest.raises(segguard.InputError, match="attacked 1-channel 12-bit images"):
        check(LastChannelModel(1), create_policy(PixelFormat(1, 8), scenarios), transfer_from="source")


@pytest.mark.filterwarnings("ignore")
def test_harden_trains_on_four_12_bit_bands(command):
    pixel_format = PixelFormat(4, 12)
    write_samples("bands", pixel_format)
    write_samples("train", pixel_format, seeds=range(10, 14))
    scenarios = {name: {"budget": budget | {"queries": 3}} for name, budget in BUDGETS.items()}
    policy = create_policy(pixel_format, scenarios)
    policy["model"]["factory"] = f"{__name__}:create_four_band_model"
    Path("policy.yaml").write_text(yaml.safe_dump(policy))
    torch.save(create_four_band_model().state_dict(), "model.pt")
    arguments = ["--model=model.pt", "--policy=policy.yaml", "--train=train", "--output=hardened.pt", "--steps=24"]
    code, printed = command("harden", *arguments, "--device=cpu", "--no-mlflow")
    assert code == 0 and "mIoU 1.000 clean" in printed, printed
    assert torch.load("hardened.pt")["select.weight"].shape == (1, 4, 1, 1)


@pytest.mark.parametrize("pixel_format", [GRAY_12_BIT, SIX_BANDS_16_BIT], ids=str)
def test_adversary_perturbs_a_batch_of_any_channel_count(pixel_format):
    images = torch.tensor(np.stack([*write_samples("bands", pixel_format).values()]) / pixel_format.max_value)
    images = images.permute(0, 3, 1, 2).float()
    adversary = segguard.Adversary(create_policy(pixel_format, {"s": {"budget": BUDGETS["linf"]}}), mix=["search"])
    changes = adversary(LastChannelModel(pixel_format.channel_count), images) - images
    assert float(changes.abs().max()) == pytest.approx(30 / 255, abs=1e-3)


def test_report_of_a_release_that_read_the_upper_byte_replays(check):
    write_samples("bands", PixelFormat(3, 16))
    model, policy = LastChannelModel(3), toys.make_policy("bands", attacks=["noise"])
    with temporary_attribute(loading, "open_dataset", lambda *arguments: open_dataset(*arguments[:6], 8)):
        assert check(model, policy).run.pixel_format == RGB8
    assert segguard.replay("out", model=model, device="cpu") == 0
