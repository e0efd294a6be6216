"""A policy's `waivers`: exceptions to single rules, each with a looser threshold, an owner and an expiry date."""

from datetime import date
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StringConstraints

from segguard.config.base import Section, normalize_name, parse_fraction
from segguard.policy.rules import Rule

RequiredText = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1000)]


def _parse_threshold(value: Any) -> Any:
    return parse_fraction(value) if str(value).strip().endswith("%") else value


def _parse_date(value: Any) -> date:
    """Pydantic would also accept a number, as a Unix time."""
    try:
        return date.fromisoformat(str(value))
    except ValueError:
        raise ValueError(f"'{value}' is not a date. Write it as YYYY-MM-DD.") from None


class Waiver(Section):
    """Until `expires`, a rule passes at `threshold`, and every report shows the waived breach."""

    rule: RequiredText
    """`SCENARIO/KEY` or `SCENARIO/CLASS/KEY`. For a slice, `SCENARIO/slices/NAME` replaces `SCENARIO`."""
    threshold: Annotated[float, Field(ge=0), BeforeValidator(_parse_threshold, json_schema_input_type=float | str)]
    """It must be looser than the rule's own."""
    reason: RequiredText
    owner: RequiredText
    expires: Annotated[date, BeforeValidator(_parse_date)]
    """The last UTC date on which the waiver applies. From the next, the rule fails until the waiver is removed."""

    def refers_to(self, scenario: str, rule: Rule) -> bool:
        """Class names are compared as elsewhere in a policy, regardless of case and underscores."""
        if rule.class_name is None:
            return self.rule == format_rule_path(scenario, rule)
        prefix, suffix = f"{_format_scope(scenario, rule)}/", f"/{rule.key}"
        if not (self.rule.startswith(prefix) and self.rule.endswith(suffix)):
            return False
        return normalize_name(self.rule[len(prefix) : -len(suffix)]) == normalize_name(rule.class_name)


def format_rule_path(scenario: str, rule: Rule) -> str:
    """Return the value of `Waiver.rule` that refers to `rule`."""
    return "/".join(filter(None, (_format_scope(scenario, rule), rule.class_name, rule.key)))


def _format_scope(scenario: str, rule: Rule) -> str:
    return f"{scenario}/slices/{rule.slice}" if rule.slice else scenario
