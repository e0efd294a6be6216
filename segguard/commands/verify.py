"""`segguard verify`: whether a recorded check has passed a registered model under a policy. It runs no attack."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from segguard.config.options import Options
from segguard.errors import InputError
from segguard.policy import Policy, PolicySource, dump_policy, load_policy
from segguard.tracking.download import download_report
from segguard.tracking.registry import CheckRecord, hash_policy, read_records, remove_data_root

_MAX_LISTED_DIFFERENCES = 10


@dataclass(frozen=True)
class Verification:
    passed: bool
    lines: list[str]  # the result, then its details

    @property
    def exit_code(self) -> int:
        return 0 if self.passed else 1


class _NotVerifiedError(Exception):
    """Its arguments are the cause and any lines of detail."""


def verify_model(uri: str, policy_source: PolicySource, options: Options) -> Verification:
    policy = load_policy(policy_source, options.data, options.overrides)
    uri, records = read_records(uri)
    try:
        record = _find_passed_check(uri, policy, records, options)
    except _NotVerifiedError as error:
        cause, *details = error.args
        return Verification(False, [f"NOT VERIFIED {uri}: {cause}", *details])
    lines = [f"VERIFIED {uri}: it passed {_describe_check(record)}."]
    if record.expires:
        lines.append(f"The policy has a waiver, so this result is valid until {record.expires}.")
    if _is_data_missing(policy):
        lines.append(f"The data at {policy.data.root} is not on this machine, so only its path was compared.")
    other_failures = {other.policy_sha256: other for other in records if other.verdict == "fail"}
    other_failures.pop(record.policy_sha256, None)
    lines += [f"Under another policy, it failed {_describe_check(other)}." for other in other_failures.values()]
    return Verification(True, lines)


def _find_passed_check(uri: str, policy: Policy, records: Sequence[CheckRecord], options: Options) -> CheckRecord:
    """Narrow `records` down to the checks of the same policy, model and data. The latest must have passed."""
    records = _select_by_policy(records, policy)
    from segguard.commands.inputs import open_model  # imports torch
    from segguard.models.loading import open_model_dataset

    model, _ = open_model(uri, policy.model, policy.data.format, options)
    records = _select_records(records, "model_sha256", model.sha256, "its weights differ from those of")
    _reject_failure(records[-1])
    cause = "its --config, source code or library versions differ from those of"
    records = _select_records(records, "config_sha256", model.config_sha256, cause)
    if _is_data_missing(policy):
        records = _select_records(records, "data_root", policy.data.root, "data.root is missing and is not that of")
    else:
        dataset = open_model_dataset(model, policy.data, policy.seed)
        records = _select_records(records, "data_sha256", dataset.sha256, "the data differs from that of")
        cause = "the instance masks differ from those of"
        records = _select_records(records, "instances_sha256", dataset.instances_sha256, cause)
    latest = records[-1]
    for record in records:
        if record.inputs_sha256 == latest.inputs_sha256:  # a repetition that misses a breach does not disprove it
            _reject_failure(record)
    if latest.expires and latest.expires < datetime.now(UTC).date():
        raise _NotVerifiedError(f"a waiver in {_describe_check(latest)} expired after {latest.expires}.")
    return latest


def _select_by_policy(records: Sequence[CheckRecord], policy: Policy) -> list[CheckRecord]:
    """Return the records with a verdict under exactly `policy`."""
    values = dump_policy(policy)
    policy_sha256 = hash_policy(values)
    matches = [record for record in records if record.policy_sha256 == policy_sha256]
    if complete_matches := [record for record in matches if record.verdict != "error"]:
        return complete_matches
    if matches:
        raise _NotVerifiedError(f"there is no verdict from {_describe_check(matches[-1])}.")
    if not records:
        raise _NotVerifiedError("it has no record of a check that evaluated every rule. Run segguard check on it.")
    closest = ([record for record in records if record.policy == policy.name] or records)[-1]
    cause = f"the policy differs from that of {_describe_check(closest)}, whose verdict is {closest.verdict}."
    raise _NotVerifiedError(cause, *_describe_policy_differences(closest, values))


def _select_records(records: Sequence[CheckRecord], field: str, expected: str | None, cause: str) -> list[CheckRecord]:
    if matches := [record for record in records if getattr(record, field) == expected]:
        return matches
    difference = _format_difference(field, getattr(records[-1], field), expected)
    raise _NotVerifiedError(f"{cause} {_describe_check(records[-1])}.", difference)


def _reject_failure(record: CheckRecord) -> None:
    if record.verdict == "fail":
        raise _NotVerifiedError(f"it failed {_describe_check(record)}.", f"  The record is the tag {record.tag_key}.")


def _is_data_missing(policy: Policy) -> bool:
    return policy.data.root is not None and not Path(policy.data.root).exists()


def _describe_check(record: CheckRecord) -> str:
    baseline = f", baseline {record.baseline}" if record.baseline else ""
    return f"the check of {record.started:%Y-%m-%d %H:%M %Z} (policy '{record.policy}', run {record.run_id}{baseline})"


def _describe_policy_differences(record: CheckRecord, policy: Mapping[str, Any]) -> list[str]:
    try:
        checked_policy = download_report(record.run_id).run.policy
    except InputError as error:
        return [f"  The differences are unknown: {error}"]
    differences = list(_find_differences(remove_data_root(checked_policy), remove_data_root(policy)))
    omitted_count = len(differences) - _MAX_LISTED_DIFFERENCES
    return differences[:_MAX_LISTED_DIFFERENCES] + ([f"  and {omitted_count} more"] if omitted_count > 0 else [])


def _find_differences(checked: Any, current: Any, keys: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(checked, Mapping) and isinstance(current, Mapping):
        for key in {**checked, **current}:
            yield from _find_differences(checked.get(key), current.get(key), (*keys, key))
    elif checked != current:
        yield _format_difference(".".join(keys), checked, current)


def _format_difference(key: str, checked: Any, current: Any) -> str:
    checked_text, current_text = ("unset" if value is None else json.dumps(value) for value in (checked, current))
    return f"  {key}: {checked_text} in that check, {current_text} now"
