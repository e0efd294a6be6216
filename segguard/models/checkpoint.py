"""Reading a checkpoint without executing code, and loading its weights strictly."""

import io
import pickle
import re
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor, nn
from torch._weights_only_unpickler import Unpickler
from torch.serialization import MAGIC_NUMBER

from segguard.models.spec import ModelSpec

# Training metadata in checkpoints. Each name is unpickled as an `InertObject`.
_TRAINING_METADATA_GLOBALS = [
    "mmengine.logging.history_buffer.HistoryBuffer",
    "builtins.getattr",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
    *(f"{module}.WindowsPath" for module in ("pathlib", "pathlib._local")),
]
# Plain values among a checkpoint's hyperparameters, which a hardened copy must keep.
_ALLOWED_GLOBALS: list[Any] = [Namespace, *((Path, f"{module}.PosixPath") for module in ("pathlib", "pathlib._local"))]
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model_state", "model")
_MAX_NESTING_DEPTH = 5
_EMA_KEY_PATTERN = re.compile(r"(?<![a-z])(ema|EMA)|shadow_params")


_MAGIC_PICKLE = pickle.dumps(MAGIC_NUMBER, protocol=2)
_HEADER_PICKLE_COUNT = 3
_ELEMENT_COUNT_BYTES = 8


class InertObject:
    """Replaces an object that cannot be unpickled without executing code."""

    def __init__(self, *_arguments: Any) -> None:
        pass

    def __setstate__(self, _state: Any) -> None:
        pass

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle as an empty mapping, which every loader accepts."""
        return OrderedDict, ()


def read_checkpoint(path: Path, spec: ModelSpec) -> Mapping[str, Any] | nn.Module:
    """Return the file's content. Only under `trust_code` can that be a whole pickled module."""
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(
            [*_ALLOWED_GLOBALS, *((InertObject, name) for name in _TRAINING_METADATA_GLOBALS)]
        ):
            if _is_legacy_checkpoint(path) and not spec.trust_code:
                content = _read_legacy_checkpoint(path)
            else:
                content = torch.load(path, map_location="cpu", weights_only=not spec.trust_code)
    except MemoryError:
        raise
    except Exception as error:
        if blocked := re.search(r"GLOBAL ([\w.]+)|persistent_load of storage", str(error)):
            raise spec.create_error(
                f"loading it would execute code ({blocked[1] or 'a pickled module'}). Save the state dict alone "
                "or, if you trust the file, pass --trust-code."
            ) from None
        raise spec.create_error(
            f"not a readable checkpoint ({type(error).__name__}). It may be truncated, or a Git LFS pointer; "
            "fetch it again."
        ) from error
    if not isinstance(content, Mapping | nn.Module):
        raise spec.create_error(f"it contains a {type(content).__name__}, not weights. Save the state dict.")
    return content


def extract_weights(content: Mapping[str, Any], spec: ModelSpec) -> dict[str, Tensor]:
    """Return the checkpoint's state dict, or the one under `model.prefix`, without the prefixes of wrappers."""
    state_key = next((key for key in _STATE_DICT_KEYS if isinstance(content.get(key), Mapping)), None)
    state = content[state_key] if state_key else content
    weights = _strip_wrappers({str(key): value for key, value in state.items() if isinstance(value, Tensor)})
    if prefix := spec.settings.prefix:
        prefix = prefix.removesuffix(".") + "."
        weights = _strip_wrappers(
            _select_prefix(weights, prefix) or _select_prefix(dict(_flatten_tensors(content)), prefix)
        )
    if not weights:
        location = f" under '{prefix}'" if prefix else ""
        raise spec.create_error(
            f"it contains no weights{location}. Its keys are {_format_keys(list(map(str, content)))}; "
            "model.prefix selects one."
        )
    if not prefix and (alternative := _find_alternative_weights(content, state_key, weights)):
        raise spec.create_error(
            f"it contains two different sets of weights for the network, '{state_key or 'its top level'}' and "
            f"'{alternative}'. Set model.prefix to the deployed one."
        )
    return weights


def _strip_wrappers(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Remove what `torch.compile`, `DataParallel` and `AveragedModel` add to a state dict."""
    weights = {key.replace("_orig_mod.", ""): value for key, value in weights.items() if key != "n_averaged"}
    return _select_prefix(weights, "module.") if all(key.startswith("module.") for key in weights) else weights


def _flatten_tensors(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in nested containers with its dotted path."""
    if isinstance(value, Tensor):
        yield ".".join(path), value
    elif isinstance(value, Mapping | list | tuple) and len(path) < _MAX_NESTING_DEPTH:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten_tensors(item, (*path, str(key)))


def _find_alternative_weights(
    content: Mapping[str, Any], state_key: str | None, weights: dict[str, Tensor]
) -> str | None:
    """Return the prefix of another copy of `weights` with different values, such as a moving average."""
    # Lightning's WeightAveraging and mmengine's EMAHook save the deployed average as `state_dict`, and the raw
    # weights under these keys.
    ignored_keys = (state_key, "current_model_state", "ema_state_dict" if "meta" in content else None)
    entries = {
        key: value for key, value in content.items() if key not in ignored_keys and not isinstance(value, Tensor)
    }
    tensors = dict(_flatten_tensors(entries))
    while len(prefixes := {key.partition(".")[0] for key in weights}) == 1 and all("." in key for key in weights):
        weights = _select_prefix(weights, f"{prefixes.pop()}.")
    largest_name = max(weights, key=lambda name: weights[name].numel())
    for path in (path for path, tensor in tensors.items() if tensor.shape == weights[largest_name].shape):
        if path.endswith(f".{largest_name}"):
            candidate = _select_prefix(tensors, path.removesuffix(largest_name))
            if any(not torch.equal(weights[name], candidate[name]) for name in weights.keys() & candidate.keys()):
                return path.removesuffix(f".{largest_name}")
    ema_paths = (path for path in tensors if _EMA_KEY_PATTERN.search(path) and path.rpartition(".")[2].isdigit())
    return next((path.rpartition(".")[0] for path in ema_paths), None)  # a list of parameters, without their names


def align_weight_names(expected: Mapping[str, Tensor], weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Strip a prefix common to all `weights`, such as a LightningModule's attribute, until they match `expected`."""
    while not weights.keys() & expected.keys() and len(prefixes := {key.split(".")[0] for key in weights}) == 1:
        weights = _select_prefix(weights, f"{prefixes.pop()}.")
    return weights


def load_weights(network: nn.Module, weights: dict[str, Tensor], spec: ModelSpec) -> nn.Module:
    """Load `weights` into `network` and freeze it. Reject missing, unexpected and misshapen weights."""
    expected = network.state_dict()
    weights = align_weight_names(expected, weights)
    shape_mismatches = {
        key: f"{key} {list(value.shape)} for {list(expected[key].shape)}"
        for key, value in weights.items()
        if key in expected and value.shape != expected[key].shape
    }
    loaded = network.float().load_state_dict(
        {key: value for key, value in weights.items() if key not in shape_mismatches}, strict=False
    )
    errors = {
        "wrong shape": list(shape_mismatches.values()),
        "missing": [key for key in loaded.missing_keys if key not in shape_mismatches],
        "unexpected": loaded.unexpected_keys,
    }
    if details := "; ".join(f"{kind}: {_format_keys(keys)}" for kind, keys in errors.items() if keys):
        raise spec.create_error(
            f"the weights do not fit the model ({details}). Use the config or factory that they were trained "
            "with; model.prefix selects one network from a file that contains several."
        )
    return freeze_network(network, spec)


def freeze_network(network: nn.Module, spec: ModelSpec) -> nn.Module:
    """Put `network` in fp32 and evaluation mode without parameter gradients. Reject non-finite weights."""
    state = network.state_dict()
    non_finite_keys = [key for key, value in state.items() if isinstance(value, Tensor) and not value.isfinite().all()]
    if non_finite_keys:
        raise spec.create_error(
            f"NaN or infinite weights in {_format_keys(non_finite_keys)}. Use an earlier checkpoint."
        )
    for parameter in network.parameters():
        parameter.requires_grad_(False)
    network.float().eval()  # not chained: mmseg's train() overrides return None
    return network


def _select_prefix(weights: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


def _format_keys(keys: list[str]) -> str:
    return ", ".join(keys[:8]) + (f" and {len(keys) - 8} more" if len(keys) > 8 else "")


def _is_legacy_checkpoint(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC_PICKLE)) == _MAGIC_PICKLE


def _read_legacy_checkpoint(path: Path) -> Any:
    """Read the format from before torch 1.6, which `torch.load(weights_only=True)` rejects, onto the CPU.

    The file is five pickles (magic number, protocol version, system information, content, storage keys), then each
    storage's element count and bytes. torch's restricted unpickler reads the pickles with the usual allowlist.
    """
    with path.open("rb") as file:
        unpickler = _StorageUnpickler(file, path.stat().st_size)
        for _ in range(_HEADER_PICKLE_COUNT):
            unpickler.load()
        content = unpickler.load()
        storage_keys = unpickler.load()
        if sorted(storage_keys) != sorted(unpickler.buffers):
            raise pickle.UnpicklingError("The stored storage keys differ from those that the tensors use.")
        for key in storage_keys:
            buffer = unpickler.buffers[key]
            file.seek(_ELEMENT_COUNT_BYTES, io.SEEK_CUR)
            if file.readinto(buffer.numpy().data) != len(buffer):
                raise EOFError(f"The file ends inside storage {key}.")
    torch._utils._validate_loaded_sparse_tensors()
    return content


class _StorageUnpickler(Unpickler):
    """Builds tensors on zeroed `buffers`, which the caller fills from the end of the file."""

    def __init__(self, file: BinaryIO, file_size: int) -> None:
        super().__init__(file, encoding="utf-8")
        self.buffers: dict[str, torch.Tensor] = {}
        self._remaining_bytes = file_size

    def persistent_load(self, persistent_id: Any) -> torch.TypedStorage:
        _, storage_type, key, _device, element_count, view = persistent_id
        dtype = storage_type.dtype
        if key not in self.buffers:
            byte_count = element_count * dtype.itemsize
            self._remaining_bytes -= byte_count
            if self._remaining_bytes < 0:
                raise EOFError("The declared storages are larger than the file.")
            self.buffers[key] = torch.zeros(byte_count, dtype=torch.uint8)
            self.buffers[key].numpy()  # makes the storage non-resizable, so that no tensor can extend beyond it
        storage = self.buffers[key].untyped_storage()
        if view is not None:  # written by torch 0.4 and earlier
            _, offset, length = view
            storage = storage[offset * dtype.itemsize : (offset + length) * dtype.itemsize]
        return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
