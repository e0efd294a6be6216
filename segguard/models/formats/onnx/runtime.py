"""Loading ONNX files. ONNX Runtime computes every prediction, and a torch surrogate computes gradients."""

import os
import re
from functools import cached_property, lru_cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from segguard.models.adapters import InputFormat
from segguard.models.formats.graph import Graph, build_training_mode_error
from segguard.models.spec import ModelSpec

if TYPE_CHECKING:
    from segguard.models.formats.onnx.surrogate import Surrogate


_CUDA_PROVIDER = "CUDAExecutionProvider"
_TYPE_NAMES = {"float": "float32", "double": "float64"}
# ONNX Runtime does not expose these two fields of the graph, so they are found by their protobuf encoding.
_EXTERNAL_LOCATION = re.compile(rb"\n\x08location\x12(?:[\x00-\x7f]|[\x80-\xff][\x01-\x7f])")
_TRAINING_MODE = b"\n\rtraining_mode\x18\x01"


def read_onnx(path: Path, spec: ModelSpec) -> Graph:
    @lru_cache(maxsize=1)
    def load_network(device: torch.device) -> _OnnxNetwork:
        return _OnnxNetwork(path, _Session(path, device, spec))

    session = load_network(torch.device("cpu")).session
    content = path.read_bytes()
    if _TRAINING_MODE in content:
        raise build_training_mode_error("BatchNormalization", spec)
    return Graph(
        load_network,
        InputFormat.from_declaration(session.input_shape, session.input_type_name, spec),
        external_weights=[path.parent / name for name in _find_external_files(content)],
        has_surrogate=True,
    )


class _OnnxNetwork:
    """Runs the surrogate when autograd records the call, and ONNX Runtime otherwise."""

    def __init__(self, path: Path, session: _Session) -> None:
        self._path = path
        self.session = session

    def __call__(self, inputs: Tensor) -> dict[str, Tensor]:
        needs_gradient = inputs.requires_grad and torch.is_grad_enabled()
        return self._surrogate(inputs) if needs_gradient else self.session(inputs)

    @cached_property
    def _surrogate(self) -> Surrogate:
        from segguard.models.formats.onnx.surrogate import Surrogate  # imports the optional `onnx` package

        return Surrogate(self._path, self.session, self.session.input_name, self.session.output_names)


def _find_external_files(content: bytes) -> list[str]:
    names = set()
    for match in _EXTERNAL_LOCATION.finditer(content):
        varint = match[0].partition(b"\x12")[2]
        length = sum((byte & 0x7F) << (7 * index) for index, byte in enumerate(varint))
        names.add(content[match.end() : match.end() + length].decode())
    return sorted(names)


class _Session:
    """An ONNX Runtime session with one input, which runs on `device` or raises an error."""

    def __init__(self, path: Path, device: torch.device, spec: ModelSpec) -> None:
        self._session = _create_session(path, device, spec)
        inputs = self._session.get_inputs()
        if len(inputs) != 1:
            names = ", ".join(declaration.name for declaration in inputs)
            raise spec.create_error(
                f"the graph has {len(inputs)} inputs ({names}). Export it with the image as its only input."
            )
        type_name = inputs[0].type.removeprefix("tensor(").removesuffix(")")
        self.input_name: str = inputs[0].name
        self.input_shape: list[int | str | None] = inputs[0].shape
        self.input_type_name: str = _TYPE_NAMES.get(type_name, type_name)
        self.output_names = [output.name for output in self._session.get_outputs() if output.type.startswith("tensor")]

    def __call__(self, inputs: Tensor) -> dict[str, Tensor]:
        array = inputs.numpy(force=True).astype(self.input_type_name, copy=False)
        outputs = self._session.run(self.output_names, {self.input_name: array})
        tensors = [torch.from_numpy(output).to(inputs.device) for output in outputs]
        return dict(zip(self.output_names, tensors, strict=True))


def _create_session(path: Path, device: torch.device, spec: ModelSpec) -> Any:
    onnxruntime = _import_runtime(spec)
    on_gpu = device.type == "cuda"
    provider: Any = "CPUExecutionProvider"
    if on_gpu:
        if _CUDA_PROVIDER not in onnxruntime.get_available_providers():
            raise spec.create_error(
                "ONNX on a GPU needs onnxruntime-gpu. Install the `onnx-gpu` extra, or pass --device cpu."
            )
        onnxruntime.preload_dlls()  # the CUDA and cuDNN libraries from pip are not on the linker's search path
        provider = (_CUDA_PROVIDER, {"device_id": device.index or 0, "use_tf32": 0})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch shares the cores
    session = onnxruntime.InferenceSession(path, options, [provider])
    if on_gpu and _CUDA_PROVIDER not in session.get_providers():
        raise spec.create_error(
            "ONNX Runtime could not start CUDA and fell back to the CPU. Install the onnxruntime-gpu that "
            "matches this machine's CUDA and cuDNN, or pass --device cpu."
        )
    session.disable_fallback()  # otherwise a failed run moves the session to the CPU permanently
    return session


def _import_runtime(spec: ModelSpec) -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, when the library initializes
    try:
        import onnxruntime
    except ImportError:
        raise spec.create_error(
            "ONNX files need onnxruntime. Install segguard's `onnx` extra, on Python 3.14: onnxruntime has no "
            "build for 3.15 yet."
        ) from None
    onnxruntime.disable_telemetry_events()  # in case the caller imported it first
    return onnxruntime
