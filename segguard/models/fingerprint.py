"""Hashes of a network's weights, settings and source code. A changed hash invalidates stored results."""

import argparse
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from segguard.utils.files import hash_files

_FRAMEWORKS = ("torch", "mmseg", "mmcv", "mmengine", "builtins", "segguard")
_MODULE_INTERNALS = frozenset([*vars(nn.Module()), "_flat_weights"])  # the latter lists an RNN's parameters
_REPARAMETRIZATION_SUFFIXES = ("_orig", "_g")  # pruning, spectral_norm and weight_norm derive `weight` from these
_TRAINING_PACKAGES = ("pytorch_lightning", "lightning", "lightning_fabric", "torchmetrics")
_MAX_SETTING_DEPTH = 8  # levels of containers and config objects


def hash_weights(network: nn.Module) -> str:
    hasher = hashlib.sha256()
    for name, value in (*network.named_parameters(), *network.named_buffers()):
        hasher.update(name.encode())
        hasher.update(_get_tensor_bytes(value))
    return hasher.hexdigest()


def describe_layers(network: nn.Module) -> list[Any]:
    """List each layer's class and plain attributes, such as a kernel size, a constant tensor or a config object."""
    return [
        [
            type(layer).__qualname__,
            [(name, text) for name, value in _get_attributes(layer) if (text := _describe_setting(value))],
        ]
        for layer in nn.Module.modules(network)  # a network may have an attribute of that name
    ]


def hash_network_source(network: nn.Module, *builders: Any) -> str:
    """Hash the code of the layers and `builders`."""
    layers = list(nn.Module.modules(network))
    functions = [value for layer in layers for _, value in _get_attributes(layer) if inspect.isfunction(value)]
    return hash_source_files([*map(type, layers), *functions, *builders])


def hash_source_files(definitions: Iterable[Any]) -> str:
    """Hash the files that define these classes and functions, and the user's own files that those import."""
    modules = _find_modules(definitions)
    pending = set(filter(_is_user_module, modules))
    while pending:
        imported = _find_modules(vars(pending.pop()).values())
        pending |= set(filter(_is_user_module, imported - modules))
        modules |= pending
    return hash_files(*sorted(set(map(_get_file, modules))))


def is_user_code(definition: Any) -> bool:
    """Return whether a class or function is defined outside the standard library and the installed packages."""
    return any(map(_is_user_module, _find_modules([definition])))


def _get_tensor_bytes(tensor: torch.Tensor) -> bytes:
    if tensor.is_meta:
        return b""
    values = tensor.detach().to_dense().flatten().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return values.view(torch.uint8).numpy().tobytes()


def _get_attributes(layer: nn.Module) -> list[tuple[str, Any]]:
    """Return the plain attributes, except those that torch derives from the parameters."""
    attributes = vars(layer)
    parameters = attributes.get("_parameters", ())
    return [
        (name, value)
        for name, value in attributes.items()
        if name not in _MODULE_INTERNALS
        and not any(name + suffix in parameters for suffix in _REPARAMETRIZATION_SUFFIXES)
    ]


def _describe_setting(value: Any, ancestors: tuple[Any, ...] = ()) -> str:
    """Serialize a setting identically in every process. Library state, such as a logger, gives "".

    A tensor may be a constant or a cache. Both are hashed, since a needless invalidation only costs time.
    """
    if value is None or isinstance(value, int | float | str | slice):
        return repr(value)
    if isinstance(value, Enum | PurePath | np.generic | range):
        return str(value)
    if isinstance(value, np.ndarray):
        return repr(value.tolist())
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {list(value.shape)} {hashlib.sha256(_get_tensor_bytes(value)).hexdigest()}"
    if len(ancestors) == _MAX_SETTING_DEPTH or any(value is ancestor for ancestor in ancestors):
        return ""

    def describe(item: Any) -> str:
        return _describe_setting(item, (*ancestors, value))

    if inspect.isbuiltin(value):
        return value.__qualname__
    if inspect.isfunction(value):
        return value.__qualname__ + describe(_get_closure_values(value))
    if isinstance(value, Mapping):
        items = [f"[{describe(key)}, {text}]" for key, item in value.items() if (text := describe(item))]
    elif isinstance(value, list | tuple):
        items = list(filter(None, map(describe, value)))
    elif isinstance(value, set | frozenset):
        items = sorted(filter(None, map(describe, value)))
    else:
        fields = _get_config_fields(value)
        return describe(fields) if fields else ""
    return f"[{', '.join(items)}]" if items else ""


def _get_closure_values(function: Any) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable is unassigned
            values.append(cell.cell_contents)
    return [value for value in values if not callable(value)]


def _get_config_fields(value: Any) -> dict[str, Any]:
    """Return the fields of a namespace, a partial or an object of a user's or a model library's class."""
    if isinstance(value, SimpleNamespace | argparse.Namespace):
        return vars(value)
    if isinstance(value, partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    config_class = value if isinstance(value, type) else type(value)
    package = config_class.__module__.partition(".")[0]
    is_library_state = package in ("torch", *_TRAINING_PACKAGES) or package in sys.stdlib_module_names
    if is_library_state or issubclass(config_class, nn.Module):
        return {}
    members = inspect.getmembers_static(value)
    fields = {name: member for name, member in members if not (name.startswith("__") or inspect.isroutine(member))}
    slots = {name: getattr(value, name, None) for name in fields if inspect.ismemberdescriptor(fields[name])}
    return fields | slots


def _find_modules(values: Iterable[Any]) -> set[ModuleType]:
    """Return the modules that are among `values` or define one, if they have a file and are no framework's."""
    definitions = (value for value in values if issubclass(type(value), ModuleType | type) or inspect.isfunction(value))
    modules = {value if inspect.ismodule(value) else sys.modules.get(value.__module__) for value in definitions}
    return {
        module
        for module in modules
        if module and module.__name__.partition(".")[0] not in _FRAMEWORKS and _get_file(module).is_file()
    }


def _get_file(module: ModuleType) -> Path:
    return Path(vars(module).get("__file__") or "")


def _is_user_module(module: ModuleType) -> bool:
    path = _get_file(module)
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not installed and not path.is_relative_to(sysconfig.get_path("stdlib"))
