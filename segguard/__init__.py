"""The robustness gate for semantic-segmentation models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from segguard.errors import GateFailed, InputError, RunError, SegguardError
from segguard.models.formats.mmseg.compatibility import enable_mmseg_import

if TYPE_CHECKING:
    from segguard.callback import SegguardCallback
    from segguard.commands.check import check
    from segguard.commands.replay import replay
    from segguard.models.inference.input_filter import DefectivePixelCorrection
    from segguard.results.report import Report
    from segguard.training.adversary import Adversary

__all__ = [
    "Adversary",
    "DefectivePixelCorrection",
    "GateFailed",
    "InputError",
    "Report",
    "RunError",
    "SegguardCallback",
    "SegguardError",
    "check",
    "replay",
]

# Imported on first use, so that `segguard --help` and the pytest plugin start quickly.
_LAZY_MODULES = {
    "Adversary": "training.adversary",
    "check": "commands.check",
    "DefectivePixelCorrection": "models.inference.input_filter",
    "replay": "commands.replay",
    "Report": "results.report",
    "SegguardCallback": "callback",
}

enable_mmseg_import()  # here, so that the caller's own `import mmseg.apis` works too


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'segguard' has no attribute '{name}'")
    return getattr(import_module(f"segguard.{_LAZY_MODULES[name]}"), name)
