"""Models defined by the user's own code: a module in memory, or a factory with a checkpoint."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from segguard.models.adapters import NetworkAdapter
from segguard.models.base import NetworkModel
from segguard.models.checkpoint import InertObject, extract_weights, freeze_network, load_weights
from segguard.models.fingerprint import describe_layers, hash_weights
from segguard.models.formats.mmseg.segmentor import load_segmentor
from segguard.models.formats.torchscript import reject_training_traces, remove_traced_precision
from segguard.models.inference.pipeline import Pipeline
from segguard.models.inference.runtime import copy_module, infer_channel_count
from segguard.models.spec import ModelSpec
from segguard.utils.process import import_object

_LIGHTNING_CLI_KEYS = ("_instantiator", "_class_path")
_IMPORT_PATH_KEYS = ("_target_", "class_path")  # Hydra and LightningCLI import and call their values


def unwrap_module(module: nn.Module) -> nn.Module:
    """Return the network inside a compiled or data-parallel module."""
    module = getattr(module, "_orig_mod", module)
    return module.module if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) else module


def load_module(module: nn.Module, spec: ModelSpec) -> NetworkModel:
    """Load a copy of `module`, so that the caller's mode, buffers and device are unchanged."""
    network: Any = freeze_network(copy_module(unwrap_module(module)).cpu(), spec)
    if hasattr(network, "encode_decode") and hasattr(network, "cfg"):
        meta = getattr(network, "dataset_meta", None)
        return load_segmentor(network, network.cfg.to_dict(), meta, hash_weights(network), spec)
    return _create_model(network, hash_weights(network), spec)


def load_factory_checkpoint(checkpoint: Mapping[str, Any], sha256: str, spec: ModelSpec) -> NetworkModel:
    name = str(spec.settings.factory)
    factory = import_object(name)
    network = load_weights(_build_network(factory, checkpoint, spec), extract_weights(checkpoint, spec), spec)
    return _create_model(network, sha256, spec, factory, import_object(name.partition(":")[0]))


def _create_model(network: nn.Module, sha256: str, spec: ModelSpec, *builders: Any) -> NetworkModel:
    reject_training_traces(network, spec)
    network = remove_traced_precision(network, spec)
    return spec.create_network_model(
        NetworkAdapter(network, spec, len(spec.resolve_classes())),
        sha256,
        Pipeline(channel_count=infer_channel_count(network, spec.settings.get_channel_count())),
        identity=describe_layers(network),
        builders=builders,
        optimizable=not isinstance(network, torch.jit.ScriptModule),
    )


def _build_network(factory: Callable[..., Any], checkpoint: Mapping[str, Any], spec: ModelSpec) -> nn.Module:
    """Call `factory` with the stored hyperparameters that it accepts, overridden by `model.factory_kwargs`."""
    factory_kwargs = copy.deepcopy(spec.settings.factory_kwargs or {})  # the factory may modify its arguments
    stored = checkpoint.get("hyper_parameters")
    if not isinstance(stored, Mapping):
        return _call_factory(factory, factory_kwargs, spec)
    stored = {name: value for name, value in stored.items() if name not in (*_LIGHTNING_CLI_KEYS, *factory_kwargs)}
    namespace_parameter = checkpoint.get("hparams_name")

    def call_constructor(constructor: Callable[..., Any], values: Mapping[str, Any], /, **overrides: Any) -> Any:
        arguments = _select_arguments(constructor, values, namespace_parameter)
        _reject_code_arguments(arguments, spec)
        return _call_factory(constructor, arguments | overrides, spec)

    network = call_constructor(factory, stored, **factory_kwargs)
    if isinstance(factory, type) or not _is_lightning_module(network):
        return network
    if not (mismatches := _find_mismatches(network.hparams, stored)):
        return network
    # The factory constructs the LightningModule with other values. It can be bypassed if it does nothing else.
    if describe_layers(call_constructor(type(network), network.hparams)) != describe_layers(network):
        raise spec.create_error(
            f"the factory {spec.settings.factory} builds a module that differs from the checkpoint's "
            f"hyper_parameters ({', '.join(mismatches)}). Give the factory parameters of these names."
        )
    return call_constructor(type(network), {**network.hparams, **{name: stored[name] for name in mismatches}})


def _is_lightning_module(value: Any) -> bool:
    """Recognize an instance or a subclass, from either of Lightning's two packages."""
    return hasattr(value if isinstance(value, type) else type(value), "load_from_checkpoint")


def _find_mismatches(built: Mapping[str, Any], stored: Mapping[str, Any]) -> list[str]:
    """Return the names whose values differ, except for submodules and functions, which have no comparable value."""
    return [
        name
        for name, value in built.items()
        if name in stored and not callable(value) and repr(value) != repr(stored[name])
    ]


def _select_arguments(constructor: Any, values: Mapping[str, Any], namespace_parameter: Any) -> dict[str, Any]:
    """`namespace_parameter` names the one parameter that received all of `values`, if there was one."""
    parameters = inspect.signature(constructor).parameters
    variadic = {name for name, parameter in parameters.items() if parameter.kind is parameter.VAR_KEYWORD}
    names = parameters.keys() - variadic
    if namespace_parameter in names:
        from pytorch_lightning.utilities import AttributeDict

        return {namespace_parameter: AttributeDict(values)}
    accepts_all = variadic and _is_lightning_module(constructor)
    return {name: value for name, value in values.items() if accepts_all or name in names}


def _reject_code_arguments(arguments: dict[str, Any], spec: ModelSpec) -> None:
    for name, value in arguments.items():
        if not spec.trust_code and _requires_code(value):
            raise spec.create_error(
                f"'{name}' in its hyper_parameters is a Python object or an import path, so building the network "
                "would execute code. If you trust the file, pass --trust-code."
            )


def _call_factory(factory: Callable[..., Any], arguments: dict[str, Any], spec: ModelSpec) -> nn.Module:
    try:
        network = factory(**arguments)
        if _is_lightning_module(network):
            network.configure_model()
    except Exception as error:
        passed = f"with {list(arguments)}" if arguments else "without arguments"
        raise spec.create_error(
            f"the factory {spec.settings.factory} raised {type(error).__name__}: {error}. It was called {passed}. "
            "Arguments come from model.factory_kwargs and from a checkpoint's hyper_parameters."
        ) from error
    if not isinstance(network, nn.Module):
        raise spec.create_error(
            f"the factory {spec.settings.factory} returned a {type(network).__name__}, not an nn.Module."
        )
    return network


def _requires_code(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(key in _IMPORT_PATH_KEYS or _requires_code(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return any(map(_requires_code, value))
    return isinstance(value, InertObject) or value is InertObject
