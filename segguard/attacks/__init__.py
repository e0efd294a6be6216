"""The adversarial attacks, and the public interface for attack plugins."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from segguard.attacks.registry import ATTACKS, Attack
from segguard.attacks.settings import AttackSettings

if TYPE_CHECKING:
    from segguard.attacks.base import (
        Edit,
        Extra,
        Gradient,
        InputGradient,
        InputImage,
        InputSlope,
        Search,
        Slope,
        Task,
        painted,
    )

__all__ = [
    "ATTACKS",
    "Attack",
    "AttackSettings",
    "Edit",
    "Extra",
    "Gradient",
    "InputGradient",
    "InputImage",
    "InputSlope",
    "Search",
    "Slope",
    "Task",
    "painted",
]


def __getattr__(name: str) -> Any:
    """The contract needs torch, so it is imported on first use."""
    if name not in __all__:
        raise AttributeError(f"module 'segguard.attacks' has no attribute '{name}'")
    return getattr(import_module("segguard.attacks.base"), name)
