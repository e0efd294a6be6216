"""Records of checks, stored as tags of registered model versions and logged models."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

from pydantic import BaseModel

from segguard.errors import InputError
from segguard.reporting.formatting import is_awaiting_baseline
from segguard.results.report import Report, Verdict
from segguard.tracking.client import open_client, sanitize_key
from segguard.tracking.download import LOGGED_MODEL_URI, resolve_model_uri
from segguard.utils.files import hash_values

_VERDICT_TAG = "segguard.verdict"
_RECORD_TAG_PREFIX = "segguard.check."
_TAG_HASH_LENGTH = 16
_VERSION_URI = re.compile(r"models:/(?P<name>[^/]+)/(?P<version>\d+)")


class CheckRecord(BaseModel):
    """The verdict of one check, and the inputs for which it is valid."""

    verdict: Verdict
    run_id: str
    started: datetime
    policy: str
    policy_sha256: str
    model_sha256: str
    config_sha256: str
    data_root: str | None
    data_sha256: str
    instances_sha256: str
    baseline: str | None  # as the user named it
    baseline_sha256: str | None  # of the baseline's weights
    expires: date | None  # the last UTC date on which all of the policy's waivers apply

    @property
    def inputs_sha256(self) -> str:
        """Equal for two checks of which one repeats the other."""
        model_hashes = self.model_sha256, self.config_sha256, self.baseline_sha256
        return hash_values(self.policy_sha256, *model_hashes, self.data_sha256, self.instances_sha256)

    @property
    def tag_key(self) -> str:
        """Checks with different inputs or verdicts have different keys, so that neither overwrites the other."""
        return f"{_RECORD_TAG_PREFIX}{self.inputs_sha256[:_TAG_HASH_LENGTH]}.{self.verdict}"


def record_verdict(client: Any, report: Report, run_id: str) -> None:
    """Tag the model version that `report` checked, or the logged model and each of its versions."""
    if report.passed and not _has_evaluated_all_rules(report):
        return
    try:
        for entry in _find_entries(client, report.run.model):
            _write_record(entry, _create_record(report, run_id))
    except Exception as error:
        raise RuntimeError(f"the run is logged, but {report.run.model} could not be tagged: {error}") from error


def read_records(uri: str) -> tuple[str, list[CheckRecord]]:
    """Return `uri` with any alias resolved, and the records of its model, oldest first.

    The versions of one logged model have the same files, so they share their records.
    """
    with open_client(f"reading the checks of {uri}", InputError) as client:
        uri = resolve_model_uri(client, uri)
        if not (entries := _find_entries(client, uri)):
            raise InputError(
                f"{uri}: checks are recorded only for models:/NAME/VERSION, models:/NAME@ALIAS and models:/m-ID."
            )
        if isinstance(entries[0], _ModelVersion) and (logged_model_uri := entries[0].find_logged_model_uri()):
            entries += _find_entries(client, logged_model_uri)
        records = [record for entry in entries for record in _parse_records(entry.read_tags()).values()]
    return uri, sorted(records, key=lambda record: (record.started, record.verdict == "fail"))  # a tie is a failure


def hash_policy(policy: Mapping[str, Any]) -> str:
    """Hash a resolved policy without `data.root`, which differs between machines. `data_sha256` covers the data."""
    return hash_values(remove_data_root(policy))


def remove_data_root(policy: Mapping[str, Any]) -> dict[str, Any]:
    return {**policy, "data": {key: value for key, value in policy.get("data", {}).items() if key != "root"}}


@dataclass(frozen=True)
class _ModelVersion:
    client: Any
    name: str
    version: str

    def read_tags(self) -> dict[str, str]:
        return dict(self.client.get_model_version(self.name, self.version).tags)

    def set_tag(self, key: str, value: str) -> None:
        self.client.set_model_version_tag(self.name, self.version, key, value)

    def find_logged_model_uri(self) -> str | None:
        source = self.client.get_model_version(self.name, self.version).source
        return source if LOGGED_MODEL_URI.fullmatch(source) else None


@dataclass(frozen=True)
class _LoggedModel:
    client: Any
    model_id: str

    def read_tags(self) -> dict[str, str]:
        return dict(self.client.get_logged_model(self.model_id).tags)

    def set_tag(self, key: str, value: str) -> None:
        self.client.set_logged_model_tags(self.model_id, {key: value})

    def find_versions(self) -> list[_ModelVersion]:
        sources = f"models:/{self.model_id}", self.client.get_logged_model(self.model_id).artifact_location
        return [
            _ModelVersion(self.client, version.name, str(version.version))
            for source in sources
            for version in self.client.search_model_versions(f'source_path = "{source}"')
        ]


def _find_entries(client: Any, uri: str) -> list[_ModelVersion | _LoggedModel]:
    """Return the entries on which a check of `uri` is recorded. A file or a `runs:/` URI has none."""
    if match := _VERSION_URI.fullmatch(uri):
        return [_ModelVersion(client, match["name"], match["version"])]
    if match := LOGGED_MODEL_URI.fullmatch(uri):
        logged_model = _LoggedModel(client, match["model_id"])
        return [logged_model, *logged_model.find_versions()]
    return []


def _has_evaluated_all_rules(report: Report) -> bool:
    awaits_baseline = any(is_awaiting_baseline(report, rule) for _, rule in report.rules)
    return report.is_complete and bool(report.rules) and not awaits_baseline


def _create_record(report: Report, run_id: str) -> CheckRecord:
    run = report.run
    return CheckRecord(
        verdict=report.verdict,
        run_id=run_id,
        started=datetime.fromisoformat(run.started),
        policy=report.name,
        policy_sha256=hash_policy(run.policy),
        model_sha256=run.model_sha256,
        config_sha256=run.config_sha256,
        data_root=run.policy.get("data", {}).get("root"),
        data_sha256=run.data_sha256,
        instances_sha256=run.instances_sha256,
        baseline=run.baseline,
        baseline_sha256=report.baseline.model_sha256 if report.baseline else None,
        expires=min((date.fromisoformat(rule.waiver.expires) for _, rule in report.rules if rule.waiver), default=None),
    )


def _parse_records(tags: Mapping[str, str]) -> dict[str, CheckRecord]:
    return {
        key: CheckRecord.model_validate_json(value) for key, value in tags.items() if key.startswith(_RECORD_TAG_PREFIX)
    }


def _write_record(entry: _ModelVersion | _LoggedModel, record: CheckRecord) -> None:
    stored = _parse_records(entry.read_tags()).get(record.tag_key)
    if stored is None or stored.started <= record.started:  # `segguard upload` may send an older check
        entry.set_tag(record.tag_key, record.model_dump_json())
    for key in (_VERDICT_TAG, _format_policy_tag(record.policy)):
        if key not in _find_failed_tags(entry.read_tags()):
            entry.set_tag(key, record.verdict)
    # The registry has no compare-and-set, so this also restores a failure that a concurrent check has just recorded.
    for key in _find_failed_tags(entry.read_tags()):
        entry.set_tag(key, "fail")


def _format_policy_tag(policy_name: str) -> str:
    return f"segguard.{sanitize_key(policy_name)}.verdict"


def _find_failed_tags(tags: Mapping[str, str]) -> set[str]:
    """Return the verdict tags that must read `fail`: those that already do, and those of each recorded failure."""
    keys = {key for key, value in tags.items() if re.fullmatch(r"segguard\.(.+\.)?verdict", key) and value == "fail"}
    keys |= {_format_policy_tag(record.policy) for record in _parse_records(tags).values() if record.verdict == "fail"}
    return keys | {_VERDICT_TAG} if keys else keys
