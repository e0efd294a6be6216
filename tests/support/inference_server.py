"""A small Open Inference Protocol server, written from the specification, whose logits are its input."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from typing import Any

import numpy as np

DATATYPES = {"UINT8": "u1", "UINT16": "<u2", "INT64": "<i8", "FP16": "<f2", "FP32": "<f4"}
MODEL_PATH = "/v2/models/channels"


@dataclass
class InferenceServer:
    datatype: str = "FP32"
    shape: tuple = (-1, 3, -1, -1)
    binary: bool = False  # accepts binary tensors only, without advertising them; otherwise JSON only
    invalid_json_status: int = 422
    batch_limit_status: int = 400
    model: Any = lambda values: {"scores": values}
    outputs: tuple = ("scores",)
    max_batch_size: int = 64
    latency: float = 0
    version: str = "1"
    inject_response: Any = lambda: None  # called before each inference; may return a (status, body, headers)
    request_headers: list = field(default_factory=list)
    inputs: list = field(default_factory=list)

    def get_metadata(self, path):
        if path != MODEL_PATH:
            return build_response({"error": "unknown model"}, 404)
        inputs = [{"name": "image", "datatype": self.datatype, "shape": self.shape}]
        outputs = [{"name": name, "datatype": "FP32", "shape": [-1] * 4} for name in self.outputs]
        return build_response({"name": "channels", "platform": "numpy", "inputs": inputs, "outputs": outputs})

    def run_inference(self, body, headers):
        if "Inference-Header-Content-Length" in headers and not self.binary:
            return build_response({"error": "invalid JSON"}, self.invalid_json_status)
        time.sleep(self.latency)
        if injected_response := self.inject_response():
            return injected_response
        length = int(headers.get("Inference-Header-Content-Length", len(body)))
        request = json.loads(body[:length])
        (tensor,) = request["inputs"]
        assert (tensor["name"], tensor["datatype"]) == ("image", self.datatype)
        if self.binary and "data" in tensor:
            return build_response({"error": "send binary data"}, 400)
        assert all(declared_size in (-1, size) for declared_size, size in zip(self.shape, tensor["shape"], strict=True))
        if len(self.shape) == 4 and tensor["shape"][0] > self.max_batch_size:
            return build_response({"error": f"batch-size must be <= {self.max_batch_size}"}, self.batch_limit_status)
        if self.binary:
            assert tensor["parameters"]["binary_data_size"] == len(body) - length
        dtype = DATATYPES[self.datatype]
        values = np.frombuffer(body[length:], dtype) if self.binary else np.array(tensor["data"], dtype)
        self.inputs.append(values.reshape(tensor["shape"]))
        outputs = self.model(values.reshape(tensor["shape"]))
        names = [output["name"] for output in request.get("outputs", [])] or outputs
        binary = request.get("parameters", {}).get("binary_data_output", False)
        return self.encode_outputs({name: outputs[name] for name in names}, binary)

    def encode_outputs(self, outputs, binary):
        tensors = []
        for name, values in outputs.items():
            datatype = next(key for key, dtype in DATATYPES.items() if values.dtype == dtype)
            content = {"parameters": {"binary_data_size": values.nbytes}} if binary else {"data": values.tolist()}
            tensors.append({"name": name, "datatype": datatype, "shape": values.shape, **content})
        status, body, headers = build_response(
            {"model_name": "channels", "model_version": self.version, "outputs": tensors}
        )
        if binary:
            headers = {"Inference-Header-Content-Length": len(body)}
            body += b"".join(values.tobytes() for values in outputs.values())
        return status, body, headers

    def create_handler(server):
        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def handle(self):
                with suppress(ConnectionError):  # the client has timed out
                    super().handle()

            def do_GET(self):
                self.write_response(*server.get_metadata(self.path))

            def do_POST(self):
                assert self.path == f"{MODEL_PATH}/infer"
                body = self.rfile.read(int(self.headers["Content-Length"]))
                self.write_response(*server.run_inference(body, self.headers))

            def write_response(self, status, body, headers):
                server.request_headers.append(self.headers)
                self.send_response(status)
                for name, value in ({"Content-Length": len(body)} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *arguments):
                pass

        return Handler


def build_response(content, status=200, headers=None):
    return status, json.dumps(content).encode(), headers or {}
