import gc
import os
import sys
from functools import partial

import pytest
import torch
import yaml
from hypothesis import settings

import segguard
from segguard import cli
from segguard.demo import write_demo
from tests.support import toys
from tests.support.paths import FIXTURES, ROOT

pytest_plugins = ["pytester"]
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
gc.set_threshold(100_000)  # each full collection traverses torch, transformers and MLflow
torch.set_num_threads(1)  # the toys are too small to parallelize
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", HF_HUB_OFFLINE="1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _isolated_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(FIXTURES)]))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "fsync", lambda _file: None)  # no test outlives a power failure
    toys.CountingModel.image_count = 0
    yield
    if mlflow := sys.modules.get("mlflow"):  # Lightning's MLFlowLogger sets the process-wide URI
        mlflow.set_tracking_uri(None)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return toys.write_scenes(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The bundled checkpoint, the policy that it passes and the one that it fails."""
    return write_demo(tmp_path_factory.mktemp("demo"))


@pytest.fixture
def check():
    return partial(segguard.check, output="out", device="cpu", mlflow=False, quiet=True)


@pytest.fixture
def arguments(tmp_path, data):
    """Save a toy's weights and a policy, and return the `check` arguments for them."""

    def write_inputs(toy="VulnerableModel", mlflow=False, **settings):
        values = toys.make_policy(data, **settings)
        values["model"]["factory"] = f"tests.support.toys:{toy}"
        torch.save(toys.RobustModel().state_dict(), tmp_path / "toy.pt")
        (tmp_path / "policy.yaml").write_text(yaml.safe_dump(values))
        arguments = ["check", "--model", "toy.pt", "--policy", "policy.yaml", "--output", "out", "--device", "cpu"]
        return arguments + ([] if mlflow else ["--no-mlflow"])

    return write_inputs


@pytest.fixture
def command(capsys):
    """Run the CLI in this process, and return its exit code and all that it printed."""

    def run_command(*arguments):
        code = cli.run([str(word) for word in arguments])
        output = "".join(capsys.readouterr())
        assert "Traceback" not in output
        return code, output

    return run_command
