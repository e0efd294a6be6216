"""A model given as a Python function: loading, fingerprint, concurrency and retries."""

import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch

from segguard import InputError, RunError, replay
from segguard.config.model import ModelSettings
from segguard.models.loading import load_model
from segguard.models.spec import ModelSpec
from tests.support import toys

LABELS = torch.randint(3, (9, 8, 12), generator=torch.Generator().manual_seed(0))
IMAGES = list((40 + 160 * torch.eye(3)).to(torch.uint8)[LABELS])
CLIENT = "def label(image):\n    return image.argmax(2)\n\n\ndef build(): ...\n"


def load_named_function(name, **settings):
    return load_model(name, ModelSpec(name, ModelSettings(classes=toys.CLASSES, **settings)))


def predicts_expected_labels(model):
    return torch.equal(torch.stack(model.predict_all(IMAGES)), LABELS)


def load_function_model(function, **client):
    return load_model(function, ModelSpec("<function>", ModelSettings(classes=toys.CLASSES, client=client)))


@pytest.fixture
def client_module(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_client.py").write_text(CLIENT)
    yield
    sys.modules.pop("my_client", None)


def test_function_loads_from_import_path(client_module):
    assert predicts_expected_labels(load_named_function("my_client:label")) and predicts_expected_labels(
        load_named_function("my_client.py:label")
    )
    for name, message in [("build", "model.factory"), ("__name__", "not a function"), ("lable", "Cannot import")]:
        with pytest.raises(InputError, match=message):
            load_named_function(f"my_client:{name}")


def test_fingerprint_changes_with_source_code(client_module):
    def compute_fingerprints(**settings):
        named = load_named_function("my_client:label", **settings)
        return {named.config_sha256, load_function_model(partial(named.function)).config_sha256}

    first = compute_fingerprints()
    del sys.modules["my_client"]
    assert compute_fingerprints(client={"concurrency": 4}) == first
    Path("my_client.py").write_text(CLIENT + "SCALE = 2\n")
    assert not compute_fingerprints() & first


def test_replay_does_not_import_stored_function_name(client_module, data, check):
    check("my_client:label", toys.make_policy(data, ["noise"]))
    del sys.modules["my_client"]
    with pytest.raises(InputError, match="--model"):
        replay("out", device="cpu")
    assert "my_client" not in sys.modules
    assert replay("out", model="my_client:label", device="cpu") == 0


def test_calls_are_concurrent_only_if_configured():
    threads, barrier = set(), threading.Barrier(3, timeout=20)
    assert predicts_expected_labels(
        load_function_model(lambda image: threads.add(threading.current_thread()) or image.argmax(2))
    )
    assert threads == {threading.current_thread()}
    assert predicts_expected_labels(
        load_function_model(lambda image: image.argmax(2) + 0 * barrier.wait(), concurrency=3)
    )


class ClientError(Exception):
    pass


def create_failing_function(*errors):
    remaining = list(errors)

    def label(image):
        if remaining:
            image[:] = 0
            raise remaining.pop()
        return image.argmax(2)

    return label


def test_only_transient_errors_are_retried():
    assert predicts_expected_labels(
        load_function_model(create_failing_function(ConnectionResetError(), ClientError("503")))
    )
    with pytest.raises(KeyError):
        predicts_expected_labels(load_function_model(create_failing_function(KeyError("labels")), concurrency=4))
    with pytest.raises(RunError, match=r"ClientError: 503 .*--resume"):
        predicts_expected_labels(load_function_model(create_failing_function(*[ClientError("503")] * 9), patience=0.05))


def test_function_may_reuse_output_buffer():
    buffer = torch.empty(IMAGES[0].shape[:2], dtype=torch.long)
    assert predicts_expected_labels(load_function_model(lambda image: buffer.copy_(torch.from_numpy(image.argmax(2)))))
