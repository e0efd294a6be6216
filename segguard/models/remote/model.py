"""A model on an Open Inference Protocol server, such as Triton, KServe or MLServer."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor
from urllib3 import BaseHTTPResponse

from segguard.config.model import ClientSettings
from segguard.errors import InputError, RunError
from segguard.metrics.agreement import predictions_agree
from segguard.models.adapters import InputFormat, OutputReader
from segguard.models.base import Model
from segguard.models.inference.pipeline import Pipeline, Size, get_size
from segguard.models.inference.view import View
from segguard.models.remote import protocol
from segguard.models.remote.protocol import INPUT_HINT, Connection, InternalServerError, RequestRejectedError
from segguard.models.remote.retry import call_all
from segguard.models.spec import ModelSpec
from segguard.utils.files import hash_values
from segguard.utils.logging import MODEL_TOKEN_VARIABLE
from segguard.utils.pixel_format import PixelFormat

_MAX_RETRIES_OF_NEW_SHAPE = 3  # after status 500, before the shape counts as rejected
_MODEL_URL = re.compile(
    r"(?P<origin>(?i:https?)://(?:[\w.-]+|\[[\da-fA-F:]+\])(?::\d{1,5})?)"
    r"(?P<model>(?:/[^/?#\s]+)*/v2/models/[^/?#\s]+(?:/versions/[^/?#\s]+)?)(?:/infer)?/?"
)
_FUNCTION_HINT = "For any other interface, write a client and pass it as --model package.module:function."
_DEFAULT_CONCURRENCY = 32  # images in concurrent requests
_MAX_BATCH_PIXELS = 1 << 20  # above this, a request's transfer time exceeds its latency
_MAX_CONCURRENT_SCORES = 1 << 28  # bounds the memory of concurrent responses


def load_remote_model(spec: ModelSpec) -> RemoteModel:
    client = spec.settings.client or ClientSettings()
    concurrency = client.concurrency or _DEFAULT_CONCURRENCY
    endpoint = Endpoint(spec, client, max_connections=concurrency)
    input_format = endpoint.get_input_format()
    classes = spec.resolve_classes()
    settings = spec.settings.model_dump(exclude_none=True, exclude={"client"})
    pipeline = spec.resolve_pipeline(input_format.create_pipeline(), has_normalization=input_format.is_integer)
    return RemoteModel(
        endpoint=endpoint,
        input_format=input_format,
        output_reader=OutputReader(spec, len(classes)),
        pipeline=pipeline,
        channel_count=pipeline.channel_count,
        max_bit_depth=pipeline.max_bit_depth,
        static_batch_size=input_format.batch or spec.settings.batch,
        max_batch_size=min(client.max_batch, concurrency),
        retry_timeout=client.patience,
        concurrency=concurrency,
        classes=classes,
        source=spec.source,
        sha256="",
        # The origin is excluded, since it often changes with a server restart or a forwarded port.
        config_sha256=hash_values(endpoint.path, endpoint.metadata.model_dump(), settings, classes),
    )


@dataclass(kw_only=True)
class RemoteModel(Model):
    """Predicts through an endpoint, with concurrent requests for batches of images."""

    endpoint: Endpoint
    input_format: InputFormat
    output_reader: OutputReader
    pipeline: Pipeline
    static_batch_size: int | None  # the static batch size of the input, if it has one
    max_batch_size: int
    retry_timeout: float
    _validated_batch_size: int = field(default=1, init=False, repr=False)

    def to(self, device: torch.device) -> None:
        """Requests are made on the host, wherever the attack runs."""

    def set_pixel_format(self, pixel_format: PixelFormat) -> None:
        super().set_pixel_format(pixel_format)
        self.pipeline = self.pipeline.adapt_to_format(pixel_format)

    def predict(self, image: Tensor) -> Tensor:
        return self.predict_all([image])[0]

    def predict_all(self, images: Sequence[Tensor]) -> list[Tensor]:
        batches = self._group_batches([self.filter_image(image).cpu() for image in images])
        try:
            responses = self._send_batches(batches)
            self._validate_batching(batches, responses)
        except RequestRejectedError:
            if self.static_batch_size or len(batches) == len(images):
                raise
            self.max_batch_size = max(map(len, batches)) // 2  # metadata does not give a server's limit
            return self.predict_all(images)
        predictions = [prediction for response in responses for prediction in response]
        return [prediction.to(image.device) for prediction, image in zip(predictions, images, strict=True)]

    def _send_batches(self, batches: Sequence[list[Tensor]]) -> list[Tensor]:
        concurrency = self._compute_concurrency(batches)
        return call_all(
            self._predict_batch, batches, concurrency=concurrency, retry_timeout=self.retry_timeout, source=self.source
        )

    def _validate_batching(self, batches: Sequence[list[Tensor]], responses: Sequence[Tensor]) -> None:
        """Require that each image of a batch gets the prediction that it gets alone, once for each batch size."""
        for batch, response in zip(batches, responses, strict=True):
            if len(batch) <= self._validated_batch_size:
                continue
            expected = [labels[0] for labels in self._send_batches([[image] for image in batch])]
            if not all(map(predictions_agree, expected, response, strict=True)):
                raise RequestRejectedError(
                    f"{self.source}: its prediction for an image in a batch of {len(batch)} differs from that for the "
                    "same image alone. Fix the server's batching, or deploy the model with a batch size of 1."
                )
            # Equal predictions would not reveal a wrong order.
            if not all(predictions_agree(expected[0], labels) for labels in expected[1:]):
                self._validated_batch_size = len(batch)

    def _create_view(self, size: Size, device: torch.device) -> View:
        """The client does the resizing, so an attack may know which of a file's pixels reach the server."""
        height, width = self.pipeline.compute_input_size(size) if self.filter_threshold is None else size
        return View(
            size, device, input_size=(min(height, size[0]), min(width, size[1])), pixel_format=self.pixel_format
        )

    def _count_input_pixels(self, size: Size) -> int:
        return math.prod(self.pipeline.compute_input_size(size))

    def _compute_concurrency(self, batches: Sequence[Sequence[Tensor]]) -> int:
        batch_size = max(map(len, batches), default=1)
        pixel_count = max((self._count_input_pixels(get_size(batch[0])) for batch in batches), default=1)
        max_image_count = _MAX_CONCURRENT_SCORES // (pixel_count * len(self.classes))
        return max(1, min(self.concurrency, max_image_count) // batch_size)

    def _group_batches(self, images: Sequence[Tensor]) -> list[list[Tensor]]:
        """Group consecutive images of equal size."""
        batches: list[list[Tensor]] = []
        for image in images:
            pixel_count = self._count_input_pixels(get_size(image))
            capacity = self.static_batch_size or min(self.max_batch_size, _MAX_BATCH_PIXELS // pixel_count)
            if batches and len(batches[-1]) < capacity and batches[-1][0].shape == image.shape:
                batches[-1].append(image)
            else:
                batches.append([image])
        return batches

    def _predict_batch(self, batch: list[Tensor]) -> Tensor:
        padding = batch[:1] * (self.static_batch_size - len(batch)) if self.static_batch_size else []
        resized = torch.stack([self.pipeline.resize_image(image) for image in batch + padding])
        size = get_size(resized[0])
        labels = self._infer_labels(self.pipeline.normalize_images(resized, size), size, get_size(batch[0]))
        if len(labels) != len(resized):
            raise RequestRejectedError(
                f"{self.source}: the server returned {len(labels)} predictions for {len(resized)} images."
            )
        return labels[: len(batch)]

    def _compute_scores(self, single_input: Tensor) -> Tensor:
        inputs = self.input_format.convert(single_input.expand(self.static_batch_size or 1, -1, -1, -1))
        return self.output_reader.read_scores(self.endpoint.run_inference(inputs), get_size(single_input[0, 0]))

    def _infer_labels(self, inputs: Tensor, size: Size, original_size: Size) -> Tensor:
        outputs = self.endpoint.run_inference(self.input_format.convert(inputs))
        if size == original_size and (labels := self.output_reader.read_labels(outputs, size)) is not None:
            return labels
        scores = self.output_reader.read_scores(outputs, size)
        if not scores.isfinite().all():
            raise RunError(f"{self.source}: the model returned non-finite outputs (NaN or infinity).")
        self.output_reader.validate_extent(self._compute_scores, inputs, scores)
        return self.pipeline.compute_labels(scores, size, original_size)


class Endpoint:
    """The metadata and inference requests of one model on a server."""

    def __init__(self, spec: ModelSpec, client: ClientSettings, max_connections: int) -> None:
        if not (url_match := _MODEL_URL.fullmatch(spec.source)):
            raise InputError(
                f"{spec.source}: a served model's URL is http(s)://HOST/v2/models/NAME, optionally with "
                f"/versions/VERSION. Pass a token in {MODEL_TOKEN_VARIABLE}, never in the URL. {_FUNCTION_HINT}"
            )
        self._spec = spec
        self._connection = Connection(url_match["origin"], max_connections, client.timeout)
        self.path = url_match["model"]
        self.metadata = self._read_metadata(client.patience)
        self._input = self._get_single_input()
        self._binary_options: tuple[bool, ...] = (True, False)
        self._accepted_shapes: set[torch.Size] = set()
        self._failure_counts: Counter[torch.Size] = Counter()
        self._is_unbatched = len(self._input.shape) == 3
        self._model_versions: set[str | int] = set()

    def get_input_format(self) -> InputFormat:
        shape = [1, *self._input.shape] if self._is_unbatched else self._input.shape
        return InputFormat.from_declaration(shape, protocol.DATATYPES[self._input.datatype].name, self._spec)

    def run_inference(self, inputs: Tensor) -> dict[str, Tensor | None]:
        """Send one request. Return the outputs in the order of the metadata."""
        output_names = [output.name for output in self.metadata.outputs or ()]
        selected_output = self._spec.settings.use_output
        values = (inputs[0] if self._is_unbatched else inputs).numpy()
        try:
            response = self._send_request(values, str(selected_output) if selected_output in output_names else None)
        except InternalServerError as error:
            if inputs.shape in self._accepted_shapes:
                raise
            self._failure_counts[inputs.shape] += 1
            if self._failure_counts[inputs.shape] <= _MAX_RETRIES_OF_NEW_SHAPE:
                raise
            raise self._spec.create_error(
                f"{error}, for every input of shape {list(inputs.shape)}. {INPUT_HINT}", RequestRejectedError
            ) from None
        self._accepted_shapes.add(inputs.shape)
        try:
            outputs, version = protocol.decode_response(
                response.data, response.headers.get(protocol.JSON_LENGTH_HEADER)
            )
        except (ValueError, TypeError, OverflowError) as error:
            raise RunError(
                f"{self._spec.source}: its response violates the protocol: {_describe_error(error)}."
            ) from None
        self._require_one_version(version)
        return {name: self._convert_output(outputs[name]) for name in [*output_names, *outputs] if name in outputs}

    def _send_request(self, values: np.ndarray, output_name: str | None) -> BaseHTTPResponse:
        """Try binary tensors, then JSON, and keep the encoding that works. KServe does not advertise binary ones."""
        errors: list[Exception] = []
        for binary in self._binary_options:
            request = protocol.encode_request(self._input, values, output_name, binary)
            try:
                response = self._connection.send_request(f"{self.path}/infer", *request)
            except (RequestRejectedError, InternalServerError) as error:
                errors.append(error)
            else:
                self._binary_options = (binary,)
                return response
        message = " As JSON: ".join(dict.fromkeys(map(str, errors)))
        if transient_errors := [error for error in errors if isinstance(error, InternalServerError)]:
            raise InternalServerError(message, transient_errors[0].retry_after)
        raise RequestRejectedError(message)

    def _convert_output(self, values: np.ndarray | None) -> Tensor | None:
        if values is None:
            return None
        tensor = torch.from_numpy(values.astype(np.float32 if values.dtype.kind == "f" else np.int64))
        return tensor[None] if self._is_unbatched else tensor

    def _require_one_version(self, version: str | int | None) -> None:
        if version:
            self._model_versions.add(version)
        if len(self._model_versions) > 1:
            raise RunError(
                f"{self._spec.source}: more than one version of the model responded. Add /versions/VERSION to the URL."
            )

    def _read_metadata(self, retry_timeout: float) -> protocol.ModelMetadata:
        (response,) = call_all(
            self._connection.send_request,
            [self.path],
            concurrency=1,
            retry_timeout=retry_timeout,
            source=self._spec.source,
        )
        try:
            return protocol.ModelMetadata.model_validate_json(response.data)
        except ValidationError as error:
            problem = (
                f"its response is not Open Inference Protocol metadata ({_describe_error(error)}). {_FUNCTION_HINT}"
            )
            raise self._spec.create_error(problem) from None

    def _get_single_input(self) -> protocol.TensorMetadata:
        inputs = self.metadata.inputs or []
        if len(inputs) != 1 or inputs[0].datatype not in protocol.DATATYPES:
            description = ", ".join(f"{tensor.name} ({tensor.datatype})" for tensor in inputs) or "no input"
            raise self._spec.create_error(
                f"its metadata declares {description}. It must declare one input, a tensor of pixels. {_FUNCTION_HINT}"
            )
        return inputs[0]


def _describe_error(error: Exception) -> str:
    """Describe a malformed message without the content that pydantic would quote."""
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return " ".join([*map(str, first["loc"]), first["msg"]])
    return str(error)
