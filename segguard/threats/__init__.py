"""Threat models, one in each module: what an attacker may change in an image. Nothing here imports torch."""

from importlib.metadata import entry_points
from typing import Any

from segguard.config.base import create_key_error
from segguard.errors import format_suggestion
from segguard.threats.base import CleanSample, Perturbation, RenderParameters, Threat
from segguard.threats.corruption import CorruptionThreat
from segguard.threats.linf import LinfThreat
from segguard.threats.patch import PatchThreat
from segguard.threats.sparse import SparseThreat

__all__ = ["THREATS", "CleanSample", "Perturbation", "RenderParameters", "Threat", "parse_budget"]

ENTRY_POINT_GROUP = "segguard.threats"

# The key of a policy's `budget` that selects each threat.
THREATS: dict[str, type[Threat]] = {
    "sparsity": SparseThreat,
    "pixels": SparseThreat,
    "epsilon": LinfThreat,
    "patch": PatchThreat,
    "corruptions": CorruptionThreat,
}


def parse_budget(budget: Any) -> Threat:
    """Validate a scenario's `budget` as the one threat that its keys select."""
    if isinstance(budget, Threat):
        return budget
    if not isinstance(budget, dict):
        raise ValueError("a budget is a mapping, such as {sparsity: 0.01, queries: 100}.")
    # Format 1 stores `epsilon: []` in every sparse budget.
    values = {key: value for key, value in budget.items() if (key, value) != ("epsilon", [])}
    threat_types = {key: THREATS[key] for key in values if key in THREATS} or _load_plugin_threats(values)
    if len(threat_types) > 1:
        first_key, second_key, *_ = threat_types
        raise create_key_error(
            second_key, f"a budget has {first_key} or {second_key}, not both. Give each its own scenario."
        )
    (threat_type,) = threat_types.values()
    return threat_type.model_validate(values)


def _load_plugin_threats(values: dict[str, Any]) -> dict[str, type[Threat]]:
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if threat_types := {key: plugins[key].load() for key in values if key in plugins.names}:
        return threat_types
    valid_keys = dict.fromkeys([*plugins.names, *(key for threat in THREATS.values() for key in threat.model_fields)])
    for key in values:
        if key not in valid_keys:
            raise create_key_error(key, f"unknown key '{key}'. {format_suggestion(str(key), valid_keys)}")
    raise ValueError(f"a budget needs one of {', '.join(THREATS)}, as in {{sparsity: 0.01, queries: 100}}.")
