"""Models on an Open Inference Protocol server: encodings, batching, retries and credentials."""

import ssl
import threading
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from http.server import HTTPServer
from ipaddress import ip_address
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from segguard import InputError, RunError, replay
from segguard.config.model import ModelSettings
from segguard.models.inference.fast_path import EXACT_MODE, FastPath
from segguard.models.loading import load_model
from segguard.models.remote import retry
from segguard.models.spec import ModelSpec
from tests.support import toys
from tests.support.inference_server import MODEL_PATH, InferenceServer, build_response
from tests.support.processes import find_free_port, serve_http

TOKEN = "s3cret-t0ken"
LABELS = torch.from_numpy(np.random.default_rng(0).integers(0, 3, (9, 8, 12)))
IMAGES = list((40 + 160 * torch.eye(3)).to(torch.uint8)[LABELS])
UINT8_INPUT = {"datatype": "UINT8", "shape": (-1, -1, -1, 3)}


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda server: stack.enter_context(serve_http(server.create_handler())) + MODEL_PATH


def load_served_model(url, **settings):
    settings = {"classes": toys.CLASSES, "mean": 0, "std": 1} | settings
    return load_model(url, ModelSpec(url, ModelSettings(**settings)))


def predicts_expected_labels(model):
    return torch.equal(torch.stack(model.predict_all(IMAGES)), LABELS)


def respond_in_sequence(*responses):
    remaining = iter(responses)
    return lambda: next(remaining, None)


@pytest.mark.parametrize("binary", [False, True], ids=["json", "binary"])
@pytest.mark.parametrize(
    "server_options",
    [
        {},
        {"datatype": "FP16", "shape": (-1, 8, 12, 3)},
        {"shape": (2, 3, 8, 12)},
        {"max_batch_size": 1},
        {"model": lambda values: {"scores": values[:1]}},
        UINT8_INPUT | {"model": lambda values: {"labels": values.argmax(3)}},
        UINT8_INPUT | {"shape": (-1, -1, 3), "model": lambda values: {"labels": values.argmax(2).astype("<u2")}},
    ],
    ids=["plain", "half, channels last", "fixed batch", "batch limit", "first only", "bytes to labels", "no batch"],
)
def test_input_formats_give_equal_predictions(serve, server_options, binary):
    settings = {"mean": None, "std": None} if server_options.get("datatype") == "UINT8" else {}
    assert predicts_expected_labels(
        load_served_model(serve(InferenceServer(binary=binary, **server_options)), **settings)
    )


def test_input_is_normalized_and_resized_to_declared_shape(serve):
    server = InferenceServer(shape=(-1, 3, 4, 6))
    image = torch.tensor([51, 102, 255], dtype=torch.uint8).expand(8, 12, 3)
    labels = load_served_model(serve(server) + "/infer", mean=0.2, std=0.4, channels="bgr").predict(image)
    assert server.inputs[0].shape == (1, 3, 4, 6) and server.inputs[0][0, :, 0, 0] == pytest.approx([2, 0.5, 0])
    assert torch.equal(labels, torch.zeros(8, 12))


def test_fast_path_predicts_at_declared_input_size(serve):
    model = load_served_model(serve(InferenceServer(shape=(-1, 3, 8, 12))))
    image = IMAGES[0].repeat_interleave(2, 0).repeat_interleave(2, 1)
    view = model.get_view((16, 24), image.device)
    assert torch.equal(
        FastPath(model, EXACT_MODE, image).predict_grid_labels(view.resize_image(image)[None], view)[0], LABELS[0]
    )


@pytest.mark.parametrize("binary", [False, True])
def test_output_is_selected_by_name_or_declared_index(serve, binary):
    url = serve(
        InferenceServer(binary=binary, outputs=("aux", "final"), model=lambda values: {"final": values, "aux": -values})
    )
    with pytest.raises(InputError, match="use_output"):
        predicts_expected_labels(load_served_model(url))
    assert predicts_expected_labels(load_served_model(url, use_output="final")) and predicts_expected_labels(
        load_served_model(url, use_output=1)
    )


def test_batches_are_concurrent_and_grouped_by_image_size(serve):
    barrier = threading.Barrier(4, timeout=20)
    server = InferenceServer()
    model = load_served_model(serve(server))
    assert predicts_expected_labels(model)  # validates the server's batching
    server.inputs.clear()
    server.inject_response = lambda: barrier.wait() and None
    labels = model.predict_all([*IMAGES, IMAGES[0][:4]])
    assert sorted(map(len, server.inputs)) == [1, 1, 4, 4]
    assert all(map(torch.equal, labels, [*LABELS, LABELS[0][:4]], strict=False))


def test_transient_errors_are_retried(serve):
    truncated_response = (200, b"{", {"Content-Length": 9, "Connection": "close"})
    failures = respond_in_sequence(
        build_response({}, 503, {"Retry-After": "soon"}),
        truncated_response,
        build_response({}, 429, {"Retry-After": 1}),
    )
    model, start_time = load_served_model(serve(InferenceServer(inject_response=failures))), time.monotonic()
    assert predicts_expected_labels(model) and time.monotonic() - start_time >= 1


@pytest.mark.parametrize(
    ("server_options", "message"),
    [
        (
            {"inject_response": lambda: build_response({"error": "busy"}, 429, {"Retry-After": 86400})},
            "429.*busy.*--resume",
        ),
        ({"latency": 1}, "no response.*timed out"),
        ({"inject_response": lambda: (200, b"<html>", {})}, "violates the protocol"),
        (
            {"inject_response": lambda: build_response({"outputs": [{"name": "a", "datatype": "FP32", "shape": [9]}]})},
            "protocol",
        ),
        ({"model": lambda values: {"scores": values * np.nan}}, "non-finite"),
    ],
)
def test_persistent_error_raises_run_error(serve, server_options, message):
    model = load_served_model(
        serve(InferenceServer(**server_options)),
        client={"patience": 0.1, "timeout": 0.3 if "latency" in server_options else 20},
    )
    with pytest.raises(RunError, match=message):
        predicts_expected_labels(model)


def test_out_of_range_labels_are_rejected(serve):
    model = load_served_model(serve(InferenceServer(model=lambda values: {"labels": values.argmax(1) + 1})))
    with pytest.raises(InputError, match="not all classes 0 to 2"):
        predicts_expected_labels(model)


def test_retries_succeed_against_concurrency_limit_of_one(serve):
    lock = threading.Lock()

    def limit_concurrency():
        if not lock.acquire(blocking=False):
            return build_response({}, 429)
        time.sleep(0.02)
        lock.release()

    assert predicts_expected_labels(
        load_served_model(serve(InferenceServer(shape=(1, 3, -1, -1), inject_response=limit_concurrency)))
    )


@pytest.mark.parametrize("reorder_batch", [lambda values: values[[0] * len(values)], lambda values: values[::-1]])
def test_batch_with_predictions_of_other_images_is_detected(serve, reorder_batch):
    def predict_batch(values):
        return {"scores": reorder_batch(values)}

    assert predicts_expected_labels(load_served_model(serve(InferenceServer(model=predict_batch))))
    with pytest.raises(InputError, match="batch of 2 differs from that for the same image alone"):
        predicts_expected_labels(load_served_model(serve(InferenceServer(model=predict_batch, shape=(2, 3, 8, 12)))))


def test_status_500_is_retried_only_while_it_may_be_transient(serve, monkeypatch):
    monkeypatch.setattr(retry, "_INITIAL_BACKOFF_SECONDS", 0.001)
    assert predicts_expected_labels(load_served_model(serve(InferenceServer(invalid_json_status=500))))
    assert predicts_expected_labels(load_served_model(serve(InferenceServer(max_batch_size=2, batch_limit_status=500))))
    with pytest.raises(InputError, match=r"500.*wrong size.*every input of shape \[1, 3, 8, 12\]"):
        load_served_model(
            serve(InferenceServer(inject_response=lambda: build_response({"error": "wrong size"}, 500)))
        ).predict(IMAGES[0])
    server = InferenceServer(binary=True, inject_response=respond_in_sequence(None, *[build_response({}, 500)] * 5))
    model = load_served_model(serve(server))
    assert torch.equal(model.predict(IMAGES[0]), model.predict(IMAGES[0]))


def test_status_501_is_not_retried(serve):
    server = InferenceServer(binary=True, inject_response=lambda: build_response({}, 501))
    with pytest.raises(InputError, match="501"):
        load_served_model(serve(server)).predict(IMAGES[0])
    assert len(server.request_headers) == 3  # metadata, binary and JSON


def test_cropped_output_is_not_read_as_a_stride(serve):
    with pytest.raises(InputError, match=r"model\.output_extent"):
        load_served_model(serve(InferenceServer(model=lambda values: {"scores": values[..., 2:-2, 3:-3]}))).predict(
            IMAGES[0]
        )


def test_certificate_that_fails_strict_verification_names_the_cause(monkeypatch):
    """The authority lacks keyUsage and key identifiers, as one from a plain `openssl req -x509` may."""
    key = ec.generate_private_key(ec.SECP256R1())
    authority, host = (x509.Name.from_rfc4514_string(f"CN={name}") for name in ("authority", "host"))
    now = datetime.now(UTC)
    for path, subject, extension in [
        ("authority.pem", authority, x509.BasicConstraints(ca=True, path_length=None)),
        ("host.pem", host, x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])),
    ]:
        builder = x509.CertificateBuilder(
            authority, subject, key.public_key(), 1, now - timedelta(1), now + timedelta(1)
        )
        certificate = builder.add_extension(extension, critical=False).sign(key, hashes.SHA256())
        Path(path).write_bytes(certificate.public_bytes(Encoding.PEM))
    Path("key.pem").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("host.pem", "key.pem")
    monkeypatch.setenv("SSL_CERT_FILE", "authority.pem")
    with HTTPServer(("127.0.0.1", 0), InferenceServer().create_handler()) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(InputError, match=r"strictly by RFC 5280.*Reissue"):
            load_served_model(f"https://127.0.0.1:{server.server_port}{MODEL_PATH}")


def test_model_version_change_raises_run_error(serve):
    server = InferenceServer()
    model = load_served_model(serve(server))
    assert predicts_expected_labels(model)
    server.version = "2"
    with pytest.raises(RunError, match="more than one version"):
        predicts_expected_labels(model)


def test_invalid_url_or_metadata_raises_input_error(serve):
    url = serve(InferenceServer())
    for invalid_url, message in [
        (url + "s", "404.*unknown model"),
        (url.removesuffix(MODEL_PATH), "/v2/models/NAME"),
        (url.removeprefix("http://"), "/v2/models/NAME"),
        (url.replace("//", f"//me:{TOKEN}@"), r"^http://\*\*\*@.*never in the URL"),
        (f"http://127.0.0.1:{find_free_port()}{MODEL_PATH}", "cannot connect"),
        (
            serve(InferenceServer(datatype="UINT8_INPUT", shape=(-1,))),
            r"image \(UINT8_INPUT\).*package.module:function",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            load_served_model(invalid_url)
    with pytest.raises(InputError, match="never guesses"):
        load_served_model(url, mean=None, std=None)


def test_token_is_redacted_and_not_sent_to_redirect_target(serve, monkeypatch):
    monkeypatch.setenv("SEGGUARD_MODEL_TOKEN", TOKEN + "\n")
    redirect_target = InferenceServer()
    server = InferenceServer(
        inject_response=respond_in_sequence(
            build_response({}, 307, {"Location": serve(redirect_target)}), build_response({"error": TOKEN}, 401)
        )
    )
    model = load_served_model(serve(server))
    for message in ("not followed", r'"\*\*\*".*SEGGUARD_MODEL_TOKEN'):
        with pytest.raises(InputError, match=message):
            model.predict(IMAGES[0])
    assert {headers["Authorization"] for headers in server.request_headers} == {
        f"Bearer {TOKEN}"
    } and not redirect_target.request_headers


def test_check_resumes_after_outage_and_stores_no_token(serve, data, command, monkeypatch):
    monkeypatch.setenv("SEGGUARD_MODEL_TOKEN", TOKEN)
    network = toys.VulnerableModel().requires_grad_(False)
    server = InferenceServer(binary=True, model=lambda values: {"scores": network(torch.tensor(values)).numpy()})
    policy = toys.make_policy(data, ["noise", "segpar"], queries=10)
    policy["model"]["client"] = {"patience": 0}
    Path("policy.yaml").write_text(yaml.safe_dump(policy))
    arguments = ["check", "--model", serve(server), "--policy", "policy.yaml", "--device", "cpu", "--no-mlflow"]
    uninterrupted_code, _ = command(*arguments, "--output", "uninterrupted")
    request_count = len(server.inputs)

    server.inject_response = lambda: (
        build_response({"error": TOKEN}, 503) if len(server.inputs) > 1.7 * request_count else None
    )
    code, console_output = command(*arguments, "--output", "out")
    assert code == 3 and "--resume" in console_output and TOKEN not in console_output
    assert not any(TOKEN.encode() in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    server.inject_response = lambda: None
    assert command(*arguments, "--output", "out", "--resume")[0] == uninterrupted_code < 2

    with pytest.raises(InputError, match="--model"):
        replay("out", device="cpu")
    assert replay("out", model=arguments[2], device="cpu") == 0
