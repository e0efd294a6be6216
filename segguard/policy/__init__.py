"""YAML to validated, frozen settings. Nothing here imports torch."""

from segguard.attacks.settings import AttackSettings
from segguard.config.base import find_class_index
from segguard.config.data import DataSettings
from segguard.config.model import ModelSettings
from segguard.policy.loading import PolicySource, dump_policy, load_policy
from segguard.policy.schema import Policy, Scenario

__all__ = [
    "AttackSettings",
    "DataSettings",
    "ModelSettings",
    "Policy",
    "PolicySource",
    "Scenario",
    "dump_policy",
    "find_class_index",
    "load_policy",
]
