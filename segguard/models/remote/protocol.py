"""The Open Inference Protocol over HTTP: messages, connection and errors, with Triton's binary tensor extension.

https://github.com/kserve/open-inference-protocol/blob/main/specification/protocol/inference_rest.md
https://github.com/triton-inference-server/server/blob/main/docs/protocol/extension_binary_data.md
"""

import io
import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import numpy as np
import urllib3
from pydantic import BaseModel
from pydantic_core import from_json, to_json
from urllib3 import BaseHTTPResponse
from urllib3.exceptions import HTTPError, InvalidHeader, NewConnectionError, SSLError

from segguard.errors import InputError
from segguard.models.remote.retry import TransientError
from segguard.utils.logging import MODEL_TOKEN_VARIABLE, read_secret, redact

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"  # the length of the JSON that precedes the binary tensors
DATATYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}

_TRANSIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS, *range(HTTPStatus.BAD_GATEWAY, 600))
INPUT_HINT = "Check that the model's metadata declares the actual input shape, or set model.size."
_MAX_QUOTED_CHARACTERS = 300
_STRICT_VERIFY_CODES = range(78, 95)  # OpenSSL's errors under VERIFY_X509_STRICT, such as a missing key identifier


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]  # -1 is a dynamic dimension


class ModelMetadata(BaseModel):
    name: str
    versions: list[str] | None = None
    inputs: list[TensorMetadata] | None = None
    outputs: list[TensorMetadata] | None = None


class _OutputTensor(TensorMetadata):
    parameters: dict[str, Any] | None = None
    data: Any = None


class _InferenceResponse(BaseModel):
    model_version: str | int | None = None
    outputs: list[_OutputTensor]


def encode_request(
    metadata: TensorMetadata, values: np.ndarray, output_name: str | None, binary: bool
) -> tuple[bytes, dict[str, str]]:
    """Return the body and headers of a request for `output_name`, or for all outputs if that is None."""
    tensor: dict[str, Any] = {"name": metadata.name, "datatype": metadata.datatype, "shape": values.shape}
    request: dict[str, Any] = {"inputs": [tensor]}
    if output_name:
        request["outputs"] = [{"name": output_name}]
    if not binary:
        tensor["data"] = values.ravel().tolist()
        return to_json(request), {"Content-Type": "application/json"}
    content = values.astype(DATATYPES[metadata.datatype], copy=False).tobytes()
    tensor["parameters"] = {"binary_data_size": len(content)}
    request["parameters"] = {"binary_data_output": True}
    for requested in request.get("outputs", ()):
        requested["parameters"] = {"binary_data": True}
    header = to_json(request)
    return header + content, {"Content-Type": "application/octet-stream", JSON_LENGTH_HEADER: str(len(header))}


def decode_response(body: bytes, header_length: str | None) -> tuple[dict[str, np.ndarray | None], str | int | None]:
    """Return the outputs by name, with None for a non-numeric one, and the model version."""
    stream = io.BytesIO(body)
    response = _InferenceResponse.model_validate(from_json(stream.read(int(header_length or -1))))
    return {output.name: _decode_output(output, stream) for output in response.outputs}, response.model_version


def _decode_output(output: _OutputTensor, binary_stream: io.BytesIO) -> np.ndarray | None:
    size = (output.parameters or {}).get("binary_data_size")
    content = None if size is None else binary_stream.read(size)
    if (dtype := DATATYPES.get(output.datatype)) is None:
        return None
    values = np.array(output.data, dtype) if content is None else np.frombuffer(content, dtype)
    return values.reshape(output.shape)


class RequestRejectedError(InputError):
    """The server cannot process this request, but may accept another encoding or batch size."""


class InternalServerError(TransientError):
    """Status 500, which servers return both for a transient failure and for an input that the model rejects."""


class Connection:
    """Sends requests to `origin` only, with no redirect or proxy, so that no other host receives the token."""

    def __init__(self, origin: str, max_connections: int, timeout: float) -> None:
        self._origin = origin
        self._timeout = timeout
        self._pool = urllib3.connection_from_url(origin, maxsize=max_connections, timeout=timeout, retries=False)
        self._has_connected = False

    def send_request(self, path: str, body: bytes | None = None, headers: Mapping[str, str] = {}) -> BaseHTTPResponse:
        """POST `body`, or GET without one, and return a successful response."""
        method = "GET" if body is None else "POST"
        try:
            response = self._pool.urlopen(method, path, body, {**headers, **_get_auth_headers()}, redirect=False)
        except HTTPError as error:
            raise self._classify_connection_error(error) from None
        self._has_connected = True
        if response.status != HTTPStatus.OK:
            raise self._classify_status(path, response)
        return response

    def _classify_connection_error(self, error: HTTPError) -> Exception:
        if self._has_connected or not isinstance(error, NewConnectionError | SSLError):
            return TransientError(f"no response within model.client.timeout={self._timeout:g} s: {error}")
        cause = error.args[0] if isinstance(error, SSLError) else error.__cause__ or error
        if getattr(cause, "verify_code", None) in _STRICT_VERIFY_CODES:
            hint = (
                "Python verifies certificates strictly by RFC 5280, unlike curl. Reissue the certificate authority "
                "with critical basicConstraints and keyUsage, and every certificate with key identifiers."
            )
        elif isinstance(error, SSLError):
            hint = "For a private certificate authority, set SSL_CERT_FILE."
        else:
            hint = "Check the URL and that the server is running."
        return InputError(f"{self._origin}: cannot connect ({cause}). {hint}")

    def _classify_status(self, path: str, response: BaseHTTPResponse) -> Exception:
        body_excerpt = " ".join(redact(response.data.decode(errors="replace")).split())[:_MAX_QUOTED_CHARACTERS]
        description = f"the server responded {response.status} {body_excerpt}".strip()
        if response.status == HTTPStatus.INTERNAL_SERVER_ERROR:
            return InternalServerError(description, _parse_retry_after(response))
        if response.status in _TRANSIENT_STATUSES:
            return TransientError(description, _parse_retry_after(response))
        message = f"{self._origin}{path}: {description}."
        if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return InputError(f"{message} Set {MODEL_TOKEN_VARIABLE} to a valid bearer token.")
        if location := response.get_redirect_location():
            return InputError(
                f"{message} It redirects to {location} and redirects are not followed. Pass the final URL."
            )
        if response.status == HTTPStatus.NOT_FOUND:
            return InputError(f"{message} Check the model's name and version in the URL.")
        return RequestRejectedError(f"{message} {INPUT_HINT}")


def _get_auth_headers() -> dict[str, str]:
    token = read_secret(MODEL_TOKEN_VARIABLE)
    if not re.fullmatch(r"[!-~]*", token):
        raise InputError(
            f"{MODEL_TOKEN_VARIABLE} contains whitespace or a non-ASCII character. Set it to the token alone."
        )
    return {"Authorization": f"Bearer {token}"} if token else {}


def _parse_retry_after(response: BaseHTTPResponse) -> float:
    try:
        return urllib3.Retry().get_retry_after(response) or 0.0
    except InvalidHeader:
        return 0.0
