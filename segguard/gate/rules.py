"""The released import path of `RuleKind`. The rules are declared in `segguard.policy.rules`."""

from segguard.policy.rules import RuleKind

__all__ = ["RuleKind"]
