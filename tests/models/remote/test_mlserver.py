"""The client against MLServer. Its requirements conflict with segguard's, so it has its own environment."""

import json
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import urllib3
from urllib3.exceptions import HTTPError

from segguard import InputError
from segguard.config.model import ModelSettings
from segguard.models.loading import load_model
from segguard.models.spec import ModelSpec
from tests.support import toys
from tests.support.processes import find_free_port

LABELS = torch.randint(3, (9, 8, 12), generator=torch.Generator().manual_seed(0))
IMAGES = list((40 + 160 * torch.eye(3)).to(torch.uint8)[LABELS])

RUNTIME = """
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

class ChannelModel(MLModel):
    async def predict(self, request):
        values = NumpyCodec.decode_input(request.inputs[0])
        output = values.argmax(3) if self.name == "labels" else values
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("output", output)])
"""
INPUTS = {
    "logits": [{"name": "image", "datatype": "FP32", "shape": [-1, 3, 8, 12]}],
    "labels": [{"name": "image", "datatype": "UINT8", "shape": [-1, -1, -1, 3]}],
    "undeclared": [],
}


@pytest.fixture
def mlserver():
    if not shutil.which("mlserver"):
        pytest.skip("needs mlserver on the PATH")
    port = find_free_port()
    settings = {"host": "127.0.0.1", "http_port": port, "grpc_port": find_free_port(), "metrics_endpoint": None}
    Path("settings.json").write_text(json.dumps(settings | {"parallel_workers": 0}))
    for name, inputs in INPUTS.items():
        Path(name).mkdir()
        Path(name, "channel_model.py").write_text(RUNTIME)
        model = {
            "name": name,
            "implementation": "channel_model.ChannelModel",
            "inputs": inputs,
            "parameters": {"version": "v1"},
        }
        Path(name, "model-settings.json").write_text(json.dumps(model))
    with subprocess.Popen(["mlserver", "start", "."]) as server:
        try:
            wait_until_ready(server, f"http://127.0.0.1:{port}/v2/models")
            yield f"http://127.0.0.1:{port}/v2/models"
        finally:
            server.kill()


def wait_until_ready(server, models_url):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(HTTPError):
            if all(
                urllib3.request("GET", f"{models_url}/{name}/ready", retries=False).status == 200 for name in INPUTS
            ):
                return
        time.sleep(0.2)
    pytest.fail("MLServer did not start")


def predict_labels(url, mean=0, std=1):
    model = load_model(url, ModelSpec(url, ModelSettings(classes=toys.CLASSES, mean=mean, std=std)))
    return torch.stack(model.predict_all(IMAGES))


def test_mlserver_responds_with_logits_and_with_labels(mlserver):
    assert torch.equal(predict_labels(f"{mlserver}/logits"), LABELS)
    assert torch.equal(predict_labels(f"{mlserver}/labels/versions/v1", mean=None, std=None), LABELS)
    with pytest.raises(InputError, match="declares no input"):
        predict_labels(f"{mlserver}/undeclared")
    with pytest.raises(InputError, match="404"):
        predict_labels(f"{mlserver}/labels/versions/v2")
