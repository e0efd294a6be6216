"""Each rule's value in the earlier MLflow runs of the same policy and data."""

from datetime import UTC, datetime
from typing import Any

from segguard.results.report import Report, RuleResult, TrendEntry
from segguard.tracking.client import sanitize_key
from segguard.tracking.registry import hash_policy
from segguard.utils.files import hash_values

SERIES_TAG = "segguard_series"  # only on complete checks, since a run that stopped early has only upper bounds
MAX_EARLIER_RUNS = 9
_RULE_PREFIX = "_rules"
_MAX_KEY_LENGTH = 250  # MLflow's limit


def hash_series(report: Report) -> str:
    """Identify the runs whose values are comparable. A changed threshold or waiver continues the series."""
    scenarios = {
        name: {key: value for key, value in scenario.items() if key != "thresholds"}
        for name, scenario in report.run.policy.get("scenarios", {}).items()
    }
    policy = {**report.run.policy, "scenarios": scenarios, "waivers": None}
    return hash_values(hash_policy(policy), report.run.data_sha256)


def format_rule_key(scenario_name: str, rule: RuleResult) -> str:
    """Return the name of the metric that has the rule's value."""
    key = "/".join(map(sanitize_key, rule.format_path(scenario_name).split("/")))
    return f"{_RULE_PREFIX}/{key if len(_RULE_PREFIX + key) < _MAX_KEY_LENGTH else sanitize_key(key)}"


def load_trend(client: Any, run: Any, report: Report) -> list[TrendEntry]:
    """Return the latest complete checks of `report`'s series that precede its `run`, the oldest first."""
    if not report.rules:
        return []
    query = (
        f"tags.{SERIES_TAG} = '{hash_series(report)}' and attributes.status = 'FINISHED' "
        f"and attributes.start_time <= {run.info.start_time}"
    )
    runs = client.search_runs(
        [run.info.experiment_id], query, max_results=MAX_EARLIER_RUNS, order_by=["start_time DESC", "end_time DESC"]
    )
    keys = {rule.format_path(name): format_rule_key(name, rule) for name, rule in report.rules}
    return [
        TrendEntry(
            run_id=earlier.info.run_id,
            started=datetime.fromtimestamp(earlier.info.start_time / 1000, UTC).isoformat(timespec="seconds"),
            values={path: earlier.data.metrics[key] for path, key in keys.items() if key in earlier.data.metrics},
        )
        for earlier in reversed(runs)
    ]
