"""Reading checkpoint files: the legacy format, several networks in one file, and Lightning's hyperparameters."""

import os
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from segguard import InputError, replay
from segguard.config.model import ModelSettings
from segguard.models.checkpoint import read_checkpoint
from segguard.models.loading import load_model
from segguard.models.spec import ModelSpec
from segguard.policy import load_policy
from tests.support import toys


def save_legacy(content):
    torch.save(content, "m.pth", _use_new_zipfile_serialization=False)
    return Path("m.pth")


def read_untrusted(path):
    return read_checkpoint(path, ModelSpec(str(path), ModelSettings()))


def test_legacy_checkpoint_preserves_dtypes_views_and_shared_storage():
    matrix = torch.arange(12.0).view(3, 4)
    tensors = {"matrix": matrix, "view": matrix[1:].T, "half": matrix.half(), "count": torch.tensor(7)}
    tensors |= {"empty": torch.zeros(0), "parameter": nn.Parameter(-matrix)}
    path = save_legacy(tensors)
    path.write_bytes(path.read_bytes().replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:1"))
    loaded = read_untrusted(path)
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    assert loaded["view"].data_ptr() == loaded["matrix"][1].data_ptr()


class DirectoryCreator:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_legacy_checkpoint_executes_no_code():
    for content in ({"payload": DirectoryCreator()}, nn.Conv2d(1, 1, 1)):
        with pytest.raises(InputError, match="--trust-code"):
            read_untrusted(save_legacy(content))
    assert not Path("executed").exists()


@pytest.mark.parametrize("missing_bytes", [1, 3000, 4100])
def test_truncated_legacy_checkpoint_is_rejected(missing_bytes):
    path = save_legacy({"weight": torch.ones(1000)})
    path.write_bytes(path.read_bytes()[:-missing_bytes])
    with pytest.raises(InputError, match="truncated"):
        read_untrusted(path)


def create_convolution(dilation=4):
    layer = nn.Conv2d(3, 3, 3, padding=dilation, dilation=dilation, bias=False)
    nn.init.ones_(layer.weight)
    return layer


class DilatedModule(pl.LightningModule):
    def __init__(self, dilation=4, learning_rate=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.net = create_convolution(dilation)


class NamespaceModule(pl.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)
        self.net = create_convolution(config.dilation)


def create_default_module():
    return DilatedModule()


def create_modified_module():
    module = DilatedModule()
    module.net.padding_mode = "reflect"
    return module


def load_network(factory="create_convolution", **settings):
    settings = ModelSettings(
        factory=f"tests.models.test_checkpoint:{factory}", classes=list("abc"), mean=0, std=1, **settings
    )
    return load_model("m.pth", ModelSpec("m.pth", settings)).network.inner


def save_lightning_checkpoint(module):
    trainer = pl.Trainer(barebones=True, accelerator="cpu")
    trainer.strategy.connect(module)
    trainer.save_checkpoint("m.pth")


@pytest.mark.filterwarnings("ignore")
def test_hyperparameters_reach_the_factory():
    save_lightning_checkpoint(DilatedModule(dilation=1))
    assert load_network("DilatedModule").net.dilation == (1, 1)
    assert load_network("create_default_module").net.dilation == (1, 1)
    assert load_network("create_convolution").dilation == (1, 1)
    with pytest.raises(InputError, match=r"hyper_parameters \(dilation\)"):
        load_network("create_modified_module")
    save_lightning_checkpoint(NamespaceModule(Namespace(dilation=2)))
    assert load_network("NamespaceModule").net.dilation == (2, 2)


@pytest.mark.filterwarnings("ignore")
def test_factory_kwargs_override_defaults_and_hyperparameters():
    torch.save(create_convolution().state_dict(), "m.pth")
    assert load_network(factory_kwargs={"dilation": 2}).dilation == (2, 2)
    with pytest.raises(InputError, match=r"unexpected keyword argument 'dilaton'.*model\.factory_kwargs"):
        load_network(factory_kwargs={"dilaton": 2})
    save_lightning_checkpoint(DilatedModule(dilation=1, learning_rate=0.5))
    module = load_network("DilatedModule", factory_kwargs={"dilation": 3})
    assert (module.net.dilation, module.hparams.learning_rate) == ((3, 3), 0.5)


def test_factory_kwargs_are_typed_by_their_yaml_syntax():
    Path("p.yaml").write_text(
        "report_only: true\ndata: {root: .}\nscenarios: {s: {budget: {epsilon: 1, queries: 10}}}\n"
        "model: {factory: 'm:f', factory_kwargs: {a: 20, b: 1e-3, c: no, d: None, e: '18', f: [1, 2.5], g: b0}}"
    )
    arguments = load_policy("p.yaml", overrides=["model.factory_kwargs.h=3"]).model.factory_kwargs
    assert repr(list(arguments.values())) == repr([20, 0.001, False, None, "18", [1, 2.5], "b0", 3])


def create_toy_model(name):
    return getattr(toys, name)()


def test_replay_passes_stored_factory_kwargs_only_to_own_code(data, check):
    torch.save(create_toy_model("RobustModel").state_dict(), "m.pth")
    policy = toys.make_policy(data, ["noise"])
    policy["model"] |= {"factory": f"{__name__}:create_toy_model", "factory_kwargs": {"name": "RobustModel"}}
    check("m.pth", policy)
    assert replay("out", device="cpu") == 0
    report_path = Path("out/report.json")
    report_path.write_text(report_path.read_text().replace(":create_toy_model", ":os.mkdir"))
    with pytest.raises(InputError, match=r"factory_kwargs.*--trust-code"):
        replay("out", device="cpu")


@pytest.mark.parametrize("value", [np.int64(1), {"_target_": "os.mkdir"}])
def test_hyperparameter_that_needs_code_is_rejected(value):
    torch.save({"state_dict": create_convolution().state_dict(), "hyper_parameters": {"dilation": value}}, "m.pth")
    with pytest.raises(InputError, match=r"'dilation' in its hyper_parameters.*--trust-code"):
        load_network()


RAW_WEIGHTS, EMA_WEIGHTS = ({"weight": torch.full((3, 3, 3, 3), value)} for value in (1.0, 2.0))


@pytest.mark.parametrize(
    ("entry", "prefix"),
    [
        ({"model_ema": EMA_WEIGHTS}, "model_ema"),
        ({"teacher": {"module.weight": EMA_WEIGHTS["weight"], "n_averaged": torch.tensor(3)}}, "teacher"),
        ({"callbacks": {"EMA": {"state": EMA_WEIGHTS}}}, "callbacks.EMA.state"),
    ],
)
def test_second_set_of_weights_requires_a_prefix(entry, prefix):
    torch.save({"model": RAW_WEIGHTS, **entry}, "m.pth")
    with pytest.raises(InputError, match=rf"'model' and '{prefix}.*model\.prefix"):
        load_network()
    assert torch.equal(load_network(prefix=prefix).weight, EMA_WEIGHTS["weight"])
    assert torch.equal(load_network(prefix="model").weight, RAW_WEIGHTS["weight"])


def test_unnamed_moving_average_requires_a_prefix():
    torch.save({"model": RAW_WEIGHTS, "ema": {"shadow_params": [EMA_WEIGHTS["weight"]]}}, "m.pth")
    with pytest.raises(InputError, match=r"ema\.shadow_params"):
        load_network()


@pytest.mark.parametrize(
    "entry",
    [
        {"model_ema": EMA_WEIGHTS},
        {"optimizer": {"state": {0: {"exp_avg": RAW_WEIGHTS["weight"]}}}},
        {"current_model_state": RAW_WEIGHTS},
        {"meta": {}, "ema_state_dict": RAW_WEIGHTS},
    ],
    ids=["identical copy", "optimizer", "Lightning WeightAveraging", "mmengine EMAHook"],
)
def test_unambiguous_state_dict_needs_no_prefix(entry):
    torch.save({"state_dict": EMA_WEIGHTS, **entry}, "m.pth")
    assert torch.equal(load_network().weight, EMA_WEIGHTS["weight"])
