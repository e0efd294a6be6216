"""Importing mmseg and building config sections through its registries, without executing other code."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from torch import nn

from segguard.errors import InputError
from segguard.models.spec import ModelSpec
from segguard.utils.overrides import temporary_attribute

_OPENMMLAB_SCOPES = ("mmseg", "mmcv", "mmengine", "mmdet", "mmpretrain", "mmcls")
_REQUIRED_PACKAGES = {"MaskFormerHead": "mmdet", "Mask2FormerHead": "mmdet", "TIMMBackbone": "timm"}
_UNPICKLING_TYPES = ("VPD",)  # their constructors unpickle files that the config names
# Files to download or unpickle while building. The checkpoint replaces all that they would set.
_TRAINING_ONLY_KEYS = ("pretrained", "init_cfg", "checkpoint_path", "class_weight")


def import_mmseg() -> None:
    """Import mmseg and register its models, data sets and transforms."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from mmseg.utils import register_all_modules

        register_all_modules(init_default_scope=False)


def get_type_name(section: dict[str, Any]) -> str:
    """Return a section's `type` without the scope or module that may precede it."""
    return str(section.get("type", "")).rpartition(".")[2]


def build_segmentor(model: dict[str, Any], spec: ModelSpec) -> nn.Module:
    import_mmseg()
    from mmengine.model import revert_sync_batchnorm
    from mmseg.registry import MODELS

    return revert_sync_batchnorm(
        build_section(MODELS, {key: item for key, item in model.items() if key != "train_cfg"}, spec)
    )


def build_section(registry: Any, section: dict[str, Any], spec: ModelSpec) -> Any:
    """Build one section of a config with one of mmseg's registries."""
    from mmengine import ConfigDict, DefaultScope

    settings = ConfigDict(_sanitize_section(section, spec))
    try:
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            stack.enter_context(DefaultScope.overwrite_default_scope("mmseg"))
            if not spec.trust_code:
                stack.enter_context(_restrict_to_registered_classes())
            return registry.build(settings)
    except InputError:
        raise
    except Exception as error:
        if unknown := re.search(r"([\w.]+) is not in the \S+ registry|Cannot find ([\w.]+) in registry", str(error)):
            name = unknown[1] or unknown[2]
            trust_hint = " or, if you trust the file, pass --trust-code" if "." in name else ""
            raise spec.create_error(
                f"mmseg has no module '{name}'. If it is your own, name the Python module that registers it with "
                f"--import{trust_hint}."
            ) from None
        raise spec.create_error(f"its config does not build: {type(error).__name__}: {error}") from error


@contextmanager
def _restrict_to_registered_classes() -> Iterator[None]:
    """Disable the two ways in which mmengine's registries execute code that a config names.

    For `type="pkg.name"` or `_scope_="pkg"` they import `pkg.registry`, and they call any object with a dotted
    `type`, such as "os.system".
    """
    registries = import_module("mmengine.registry.registry")
    with (
        temporary_attribute(registries, "import_module", _import_known_scope),
        temporary_attribute(registries, "get_object_from_string", find_registered_class),
    ):
        yield


def _import_known_scope(name: str) -> ModuleType:
    if not _is_known_scope(name.partition(".")[0]):
        raise ModuleNotFoundError(name)
    return import_module(name)


def _is_known_scope(scope: str) -> bool:
    """Return whether `scope` is an OpenMMLab package, or a package whose registry is already imported."""
    return scope in _OPENMMLAB_SCOPES or f"{scope}.registry" in sys.modules


def find_registered_class(dotted_name: str) -> type | None:
    """Find a class as pure-Python configs name it, if it is imported, and registered or a layer of torch."""
    from mmengine.registry import DATASETS, MODELS, TRANSFORMS

    module, _, name = dotted_name.rpartition(".")
    candidate = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if not isinstance(candidate, type):
        return None
    registries = [registry for root in (DATASETS, MODELS, TRANSFORMS) for registry in (root, *root.children.values())]
    is_registered = any(candidate in registry.module_dict.values() for registry in registries)
    return candidate if is_registered or candidate.__module__.startswith("torch.nn.modules.") else None


def _sanitize_section(value: Any, spec: ModelSpec) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_sanitize_section(item, spec) for item in value)
    if not isinstance(value, dict):
        return value
    type_name, scope = get_type_name(value), str(value.get("_scope_") or "")
    is_unknown_scope = scope and not _is_known_scope(scope)
    if (is_unknown_scope or type_name in _UNPICKLING_TYPES) and not spec.trust_code:
        origin = f" from '{scope}'" if is_unknown_scope else ""
        raise spec.create_error(
            f"building '{type_name}' would execute code{origin}. If you trust the file, pass --trust-code."
        )
    package = _REQUIRED_PACKAGES.get(type_name) or scope or str(value.get("type")).partition(".")[0]
    if package in (*_OPENMMLAB_SCOPES, "timm") and find_spec(package) is None:
        raise spec.create_error(f"'{value.get('type')}' needs the {package} package. Install it.")
    return {key: _sanitize_section(item, spec) for key, item in value.items() if key not in _TRAINING_ONLY_KEYS}
