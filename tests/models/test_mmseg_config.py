import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmengine import Config

from segguard import InputError
from segguard.models.formats.mmseg.config import read_config_file, read_config_text

MMSEG_CONFIG_DIRECTORY = Path(find_spec("mmseg").origin).parent / ".mim/configs"
names = st.from_regex(r"k[a-z_]{0,5}", fullmatch=True)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(names, inner, max_size=3),
)


def test_one_config_per_family_matches_mmengine():
    paths = [
        max(directory.glob("*.py"))
        for directory in sorted(MMSEG_CONFIG_DIRECTORY.glob("[a-z]*"))
        if any(directory.glob("*.py"))
    ]
    assert len(paths) > 40
    for path in paths:
        assert read_config_file(path) == Config.fromfile(path, import_custom_modules=False).to_dict(), path


@given(st.dictionaries(names, values, max_size=4))
def test_literal_values_round_trip(config):
    assert read_config_text("\n".join(f"{name} = {value!r}" for name, value in config.items()), "x") == config


@given(st.lists(st.sampled_from([*"a=()[]{},.*+:\n 1", "dict", "'s'", " for ", " in ", "range"]), max_size=14))
def test_any_text_gives_values_or_an_input_error(parts):
    try:
        assert isinstance(read_config_text("a = " + "".join(parts), "x"), dict)
    except InputError as error:
        assert str(error).startswith("x ")


@pytest.mark.parametrize(
    "text",
    [
        "import os",
        "a = open('ran', 'w')",
        "a = __import__('os').mkdir('ran')",
        "a = ().__class__",
        "a = 'x'.join",
        "a = (lambda: 1)()",
        "a = 9 ** 9 ** 9",
        "a = [0] * 999999999999",
        "a = list(range(999999999999))",
        "a = [[0 for x in range(99999)] for y in range(99999)]",
        "a = [0, 0]\n" + "a = [a, a]\n" * 60,
        "a = 99\n" + "a = a * a\n" * 60,
        "a = " + "(" * 5000,
        "a = " + "-" * 100_000 + "1",
        "a = " + "[" * 150 + "]" * 150,
        "a = 0\n" + "a = dict(a=a)\n" * 300,
        "from shutil import rmtree",
        "from marks import run\na = run()",
        "with open('ran', 'w'): pass",
        "a = " + "1+" * 100_000 + "1",
    ],
    ids=lambda text: text[:30],
)
def test_code_and_resource_exhaustion_are_rejected(text):
    with pytest.raises(InputError):
        read_config_text(text, "x")
    assert not Path("ran").exists()


def test_pure_python_config_matches_mmengine():
    Path("bases").mkdir()
    Path("own").mkdir()
    Path("bases/net.py").write_text(
        "from mmseg.models import FCNHead as Head\nsize = (1, 2)\nother = dict(a=dict(b=1))\n"
        "model = dict(head=dict(type=Head, channels=4), neck=dict(a=1))"
    )
    Path("own/c.py").write_text(
        "import torch.nn as nn\nfrom mmengine.config import read_base\n"
        "with read_base():\n    from ..bases.net import *\n    from ..bases.net import size as crop\n"
        "model.update(head=dict(channels=crop[1], act=dict(type=nn.ReLU)), aux=dict(type=Head))\n"
        "other.merge(dict(a=dict(_delete_=True, c=2)))\nmodel.neck.a = 5"
    )
    assert read_config_file(Path("own/c.py")) == Config.fromfile("own/c.py").to_dict()


def test_code_runs_only_when_trusted():
    Path("c.py").write_text("a = sorted([2, 1])")
    with pytest.raises(InputError, match=r"line 1.*--trust-code"):
        read_config_file(Path("c.py"))
    assert read_config_file(Path("c.py"), trust_code=True)["a"] == [1, 2]


def test_package_base_loads_and_circular_base_is_rejected():
    Path("c.py").write_text("_base_ = 'mmseg::_base_/models/fcn_r50-d8.py'\nmodel = dict(backbone=dict(depth=18))")
    backbone = read_config_file(Path("c.py"))["model"]["backbone"]
    assert (backbone["depth"], backbone["type"]) == (18, "ResNetV1c")
    Path("c.py").write_text("_base_ = 'c.py'")
    with pytest.raises(InputError, match="include each other"):
        read_config_file(Path("c.py"))


def test_executed_config_finds_its_base_without_pkg_resources(monkeypatch):
    monkeypatch.setitem(sys.modules, "pkg_resources", None)
    Path("c.py").write_text("_base_ = ['mmseg::_base_/models/fcn_r50-d8.py']\nside = 2 ** 3")
    config = read_config_file(Path("c.py"), trust_code=True)
    assert config["side"] == 8 and config["model"]["decode_head"]["type"] == "FCNHead"
