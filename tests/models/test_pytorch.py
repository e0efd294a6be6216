"""A user's own network: how its output is read and merged, and what its fingerprint covers."""

import importlib
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

from segguard import InputError
from tests.support import toys
from tests.support.networks import (
    IMAGE,
    SETTINGS,
    WrappedNetwork,
    assert_labels,
    build_network,
    load_with_settings,
    normalize_image,
)

SCORES = build_network().eval()(normalize_image()).detach()
PIXELS = torch.from_numpy(IMAGE)


def upsample_scores(scores):
    return F.interpolate(scores, IMAGE.shape[:2], mode="bilinear")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x.permute(0, 2, 3, 1),
        lambda x: (x.repeat(1, 2, 1, 1), x),
        lambda x: upsample_scores(x).softmax(1),
        lambda x: upsample_scores(x).argmax(1),
        lambda x: upsample_scores(x).argmax(1).float()[..., None],
        lambda x: upsample_scores(x).argmax(1, keepdim=True).to(torch.uint8),
        lambda x: F.one_hot(upsample_scores(x).argmax(1), 3).permute(0, 3, 1, 2),
    ],
)
def test_unambiguous_output_needs_no_settings(wrap):
    assert torch.equal(load_with_settings(WrappedNetwork(wrap)).predict(PIXELS), upsample_scores(SCORES)[0].argmax(0))


@pytest.mark.parametrize(
    ("wrap", "settings", "message"),
    [
        (lambda x: [-x, x], {}, r"model\.use_output"),
        (lambda x: x[..., 4:-4, 4:-4], {}, r"\[40, 72\] map.*model\.output_extent"),
        (lambda x: upsample_scores(x)[..., 24:-24, 40:-40], {}, r"is a crop.*model\.output_extent"),
        (lambda x: x[..., :24, :40], {}, r"is a crop.*model\.output_extent"),
        (lambda x: x[..., :3, :3], {"size": 6}, r"model\.output_layout"),
        (lambda x: x[:, :1].sigmoid(), {"classes": ["no", "yes"]}, r"model\.outputs"),
        (lambda x: x[:, :1], {}, "not all classes 0 to 2"),
        (lambda x: x.argmax(1) + 1, {}, "not all classes 0 to 2"),
        (lambda x: x[:, :2], {}, "2 channels but has 3 class names"),
        (lambda x: None, {}, "must return scores or labels"),
    ],
)
def test_ambiguous_or_invalid_output_is_rejected(wrap, settings, message):
    with pytest.raises(InputError, match=message):
        load_with_settings(WrappedNetwork(wrap), SETTINGS | settings).predict(PIXELS)


def test_settings_resolve_ambiguous_output():
    assert_labels(WrappedNetwork(lambda x: [-x, x]), SCORES, use_output=1)
    squeezed = F.interpolate(SCORES, (40, 40))
    assert_labels(WrappedNetwork(lambda x: F.interpolate(x, (40, 40))), squeezed, output_extent="whole")
    expected = upsample_scores(SCORES)[0].argmax(0)
    for extent, region in {"centre": slice(4, -4), "top_left": slice(0, -8)}.items():
        model = load_with_settings(
            WrappedNetwork(lambda x, region=region: upsample_scores(x)[..., region, region]),
            SETTINGS | {"output_extent": extent},
        )
        assert torch.equal(model.predict(PIXELS)[region, region], expected[region, region])


def test_undeclared_softmax_has_logit_gradients():
    def compute_gradient(wrap):
        images = normalize_image().requires_grad_()
        load_with_settings(WrappedNetwork(wrap)).network(images).log_softmax(1)[:, 0].sum().backward()
        return images.grad

    torch.testing.assert_close(
        compute_gradient(lambda x: x.softmax(1)), compute_gradient(lambda x: x), atol=1e-5, rtol=1e-4
    )


def test_classes_are_merged_after_upsampling():
    model = load_with_settings(build_network(), SETTINGS | {"merge": {"c": "A"}})
    unmerged = upsample_scores(SCORES)[0].argmax(0)
    assert torch.equal(model.predict(PIXELS), torch.where(unmerged == 0, 2, unmerged))
    coarse = SCORES.argmax(1)
    assert torch.equal(model.network(normalize_image()).argmax(1), torch.where(coarse == 0, 2, coarse))
    for merge, message in [({"a": "b", "c": "b"}, "two groups"), ({"a": ["b", "c"]}, "one class"), ({"a": "d"}, "'d'")]:
        with pytest.raises(InputError, match=message):
            load_with_settings(build_network(), SETTINGS | {"merge": merge})


def test_merging_applies_to_masks_and_to_functions(data, check):
    def predict_swapped_labels(image):
        labels = toys.VulnerableModel()(torch.from_numpy(image).permute(2, 0, 1)[None] / 255)[0].argmax(0)
        return torch.tensor([1, 0, 2])[labels]

    policy = toys.make_policy(data, queries=4)
    policy["model"]["merge"] = {"road": ["sky"]}
    for model in (predict_swapped_labels, toys.VulnerableModel()):
        assert check(model, policy).clean.miou == 1


class ModulesAttributeNetwork(nn.Module):
    """Like the published ESPNet, it keeps a list under the name of `nn.Module.modules`."""

    def __init__(self):
        super().__init__()
        self.net = build_network()
        self.modules = list(self.net)

    def forward(self, images):
        for layer in self.modules:
            images = layer(images * 180 if layer is self.modules[0] else images)
        return images


def test_network_may_shadow_modules_and_have_std_above_one():
    torch.save(ModulesAttributeNetwork().state_dict(), "m.pt")
    assert_labels("m.pt", SCORES, factory="tests.models.test_pytorch:ModulesAttributeNetwork", std=45)
    assert_labels(ModulesAttributeNetwork(), SCORES, std=45)


def test_fingerprint_covers_plain_attributes():
    def compute_fingerprint(**attributes):
        model = build_network()
        vars(model[0]).update(attributes)
        return load_with_settings(model).config_sha256

    changes = [{}, {"padding": (0, 1)}, {"order": [0, 1]}, {"order": [1, 0]}, {"act": F.relu}, {"act": F.gelu}]
    assert len({compute_fingerprint(**change) for change in changes}) == len(changes)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("reparametrize", [nn.utils.weight_norm, partial(prune.identity, name="weight")])
def test_fingerprint_ignores_stale_derived_weight(reparametrize):
    first, second = (reparametrize(nn.Conv2d(3, 3, 1)) for _ in range(2))
    second.load_state_dict(first.state_dict())
    assert not torch.equal(first.weight, second.weight)
    assert load_with_settings(first).config_sha256 == load_with_settings(second).config_sha256


@dataclass(slots=True)
class SlottedConfig:
    gain: float


@pytest.mark.parametrize(
    "create_config",
    [
        lambda gain: SimpleNamespace(gain=gain),
        lambda gain: SimpleNamespace(head=SimpleNamespace(gains=torch.tensor([gain]))),
        lambda gain: torch.tensor(gain).expand(1),
        lambda gain: [torch.full((2, 2), gain, dtype=torch.bfloat16)],
        lambda gain: {"mask": torch.tensor([0, gain]).to_sparse()},
        lambda gain: np.full(2000, gain),
        lambda gain: (lambda gains: lambda values: gains * values)(torch.tensor(gain)),
        SlottedConfig,
        lambda gain: type("Config", (), {"gain": gain})(),
        lambda gain: {"a": {"b": {"c": gain}}, "empty": []},
        lambda gain: partial(torch.mul, other=gain),
        lambda gain: lambda values: gain * values,
    ],
)
def test_fingerprint_covers_config_objects_and_plain_tensors(create_config):
    def compute_fingerprint(gain):
        model = build_network()
        model.config = create_config(gain)
        return load_with_settings(model).config_sha256

    assert compute_fingerprint(1) == compute_fingerprint(1) != compute_fingerprint(2)


@pytest.mark.parametrize("edited", ["own_factory", "own_helper"])
def test_fingerprint_covers_factory_and_its_imports(edited, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    Path("own_helper.py").write_text("from torch import nn\ndef layer(): return nn.Conv2d(3, 3, 1)\n")
    Path("own_factory.py").write_text("from own_helper import layer\ndef build(): return layer()\n")
    importlib.invalidate_caches()
    torch.save(nn.Conv2d(3, 3, 1).state_dict(), "m.pt")
    settings = SETTINGS | {"factory": "own_factory:build"}
    before = load_with_settings("m.pt", settings).config_sha256
    assert load_with_settings("m.pt", settings).config_sha256 == before
    with Path(f"{edited}.py").open("a") as file:
        file.write("edited = True")
    assert load_with_settings("m.pt", settings).config_sha256 != before
    del sys.modules["own_factory"], sys.modules["own_helper"]
