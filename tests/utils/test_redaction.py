"""A known secret reaches no console, file or exception, whichever option or server it comes from."""

import base64
import html
import json
import traceback
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import quote

import pytest
import yaml

import segguard
from segguard import cli
from segguard.utils import logging as redaction
from segguard.utils.logging import MASK, MODEL_TOKEN_VARIABLE, _registered_secrets, redact, register_credentials
from tests.support import toys
from tests.support.processes import serve_http

SECRET = "planted-secret-4711"
TOKEN = f"{SECRET}/a+b&c=="
PATH_OPTIONS = {
    *("--model", "--policy", "--config", "--data", "--output", "--baseline", "--transfer-from", "--train"),
    *("--import", "--device", "--save-images", "--save-worst", "--save-objects"),
}


class EchoHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = f"{quote(self.path)} {self.headers['Authorization']} {quote(self.headers['Authorization'] or '')}"
        self.send_response(401)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def clear_registered_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_registered_secrets", set())


@pytest.fixture(scope="module")
def server():
    with serve_http(EchoHandler) as url:
        yield url


@pytest.fixture(params=["password", "query"])
def secret_url(request, server):
    url = f"{server}/report.json"
    return url.replace("//", f"//user:{SECRET}@") if request.param == "password" else f"{url}?signature={SECRET}"


def find_leaks(text):
    outputs = {str(path): f"{path} {path.read_bytes() if path.is_file() else ''}" for path in Path().rglob("*")}
    return [name for name, content in (outputs | {text: text}).items() if SECRET in content]


def format_exception_chain(error):
    if error is None:
        return ""
    chained = map(format_exception_chain, (error.__cause__, error.__context__))
    return "".join([*traceback.format_exception_only(error), repr(error), *chained])


@pytest.mark.parametrize(
    "encode",
    [
        lambda token: quote(token, safe=""),
        lambda token: quote(quote(token, safe=""), safe=""),
        lambda token: "".join(f"%{byte:02x}" for byte in token.encode()),
        lambda token: json.dumps(token)[1:-1].replace("/", "\\/").replace("=", "\\u003d"),
        lambda token: html.escape(token).replace("/", "&#x2F;").replace("+", "&#43;"),
        lambda token: token.encode().hex(),
        lambda token: base64.b64encode(token.encode()).decode(),
    ],
)
def test_encoded_token_is_masked(encode, monkeypatch):
    monkeypatch.setenv(MODEL_TOKEN_VARIABLE, TOKEN)
    assert redact(f"invalid token {encode(TOKEN)}.") == "invalid token ***."


@pytest.mark.parametrize("prefix", ["a:", "ab:", "abc:"])
def test_token_inside_base64_is_masked_at_every_offset(prefix, monkeypatch):
    monkeypatch.setenv(MODEL_TOKEN_VARIABLE, TOKEN)
    masked = redact(base64.b64encode(f"{prefix}{TOKEN}".encode()).decode())
    assert MASK in masked and len(masked) < 16


def test_text_without_credentials_is_unchanged():
    text = "models:/segmenter@champion runs:/1/a@b.pth /data/a@b/c?d package.module:function"
    register_credentials(*text.split())
    assert redact(text) == text


def test_no_command_option_leaks_a_url_credential(secret_url, arguments, command, data):
    check_arguments = arguments(attacks=["noise"], queries=2, critical_classes=["person"])
    assert command(*check_arguments, "--output=finished")[0] == 0
    inputs = ["--model=toy.pt", "--policy=policy.yaml"]
    command_arguments = {
        "check": check_arguments[1:],
        "replay": ["finished"],
        "init": ["--model=toy.pt", f"--data={data}"],
        "calibrate": inputs,
        "compare": [*inputs, "--model=other.pt", "--no-mlflow"],
        "benchmark": inputs,
        "harden": [*inputs, "--train=missing", "--output=hardened.pt", "--steps=1", "--no-mlflow"],
        "demo": [],
    }
    for name, base_arguments in command_arguments.items():
        for option in (parameter.opts[0] for parameter in cli.commands.commands[name].params):
            if option in PATH_OPTIONS:
                _registered_secrets.clear()
                code, printed = command(name, *base_arguments, option, secret_url)
                assert code != 1 and not find_leaks(printed), (name, option)
    for name in ("replay", "upload"):
        code, printed = command(name, secret_url)
        assert code == 2 and not find_leaks(printed)


@pytest.mark.parametrize("keyword", ["model", "policy", "config", "data", "output", "baseline", "transfer_from"])
@pytest.mark.parametrize("convert", [str, Path])
def test_python_exceptions_leak_no_url_credential(keyword, convert, secret_url, data, check):
    keywords = {"model": toys.VulnerableModel(), "policy": toys.make_policy(data), keyword: convert(secret_url)}
    with pytest.raises(segguard.InputError) as raised:
        check(**keywords)
    assert not find_leaks(format_exception_chain(raised.value))


def test_url_in_a_policy_is_masked_in_the_report(secret_url, check):
    with pytest.raises(segguard.InputError) as raised:
        check(toys.VulnerableModel(), toys.make_policy(secret_url))
    assert not find_leaks(format_exception_chain(raised.value))


def test_exception_chain_is_cut_only_if_it_contains_a_secret(data, check, monkeypatch):
    monkeypatch.setenv(MODEL_TOKEN_VARIABLE, TOKEN)
    for message in (quote(TOKEN), "harmless"):

        def predict_labels(image, message=message):
            raise ValueError(message)

        with pytest.raises(segguard.SegguardError) as raised:
            check(predict_labels, toys.make_policy(data, model={"classes": toys.CLASSES}))
        assert not find_leaks(format_exception_chain(raised.value))
        assert (raised.value.__cause__ is not None) == (message == "harmless")


def test_token_echoed_by_a_model_server_is_masked(server, data, command, monkeypatch):
    monkeypatch.setenv(MODEL_TOKEN_VARIABLE, TOKEN)
    Path("policy.yaml").write_text(yaml.safe_dump(toys.make_policy(data)))
    code, printed = command("check", f"--model={server}/v2/models/m", "--policy=policy.yaml", "--no-mlflow")
    assert code == 2 and "401" in printed and not find_leaks(printed)


@pytest.mark.parametrize("template", ["http://{}/?token=SECRET", "http://user:SECRET@{}", "user:SECRET@{}"])
def test_tracking_uri_credential_is_masked(template, server, arguments, command, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", template.format(server.removeprefix("http://")).replace("SECRET", SECRET))
    code, printed = command(*arguments(mlflow=True, attacks=["noise"], queries=2))
    assert code == 0 and "segguard upload" in printed and not find_leaks(printed)
    assert base64.b64encode(f"user:{SECRET}".encode()).decode()[8:-4] not in printed
