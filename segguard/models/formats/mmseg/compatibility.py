"""What mmsegmentation 1.2.2 needs in order to import on current Python without a compile step.

- mmengine and mmcv call `pkgutil.find_loader`, which Python 3.14 removed. They only compare its result with None.
- mmseg imports `mmcv._ext`, the compiled operators that mmcv-lite omits, although few models call them.
- To execute a config whose base is in a package, mmengine locates it with `pkg_resources`, which setuptools removed.
"""

import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from segguard.errors import InputError
from segguard.utils.overrides import temporary_attribute


class _MissingOpsImporter:
    """Finds and loads `mmcv._ext`. It is last in `sys.meta_path`, so a compiled module takes precedence."""

    def find_spec(self, name: str, *_arguments: Any, **_keywords: Any) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader) if name == "mmcv._ext" else None

    def create_module(self, _spec: ModuleSpec) -> None:
        """Use the default module creation."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _create_missing_op


def _create_missing_op(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def raise_missing_op(*_arguments: Any, **_keywords: Any) -> NoReturn:
        raise InputError(f"The model needs mmcv's compiled op '{name}'. Install the full mmcv in place of mmcv-lite.")

    return raise_missing_op


def enable_mmseg_import() -> None:
    vars(pkgutil).setdefault("find_loader", find_spec)
    sys.meta_path.append(_MissingOpsImporter())


def find_package_directory(package: str) -> Path:
    """Locate a package without importing it."""
    if not ((module_spec := find_spec(package)) and module_spec.origin):
        raise ValueError(f"its base is in the package '{package}', which is not installed")
    return Path(module_spec.origin).parent


@contextmanager
def replace_pkg_resources() -> Iterator[None]:
    """Make mmengine's config reader locate packages with importlib."""
    reader = import_module("mmengine.config.config")
    packages = {name: package for package, name in import_module("mmengine.config.utils").MODULE2PACKAGE.items()}

    def get_installed_path(name: str) -> str:
        return str(find_package_directory(packages.get(name, name)))

    with (
        temporary_attribute(reader, "get_installed_path", get_installed_path),
        temporary_attribute(reader, "is_installed", lambda name: bool(get_installed_path(name))),
    ):
        yield
