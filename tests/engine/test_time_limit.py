"""`--max-minutes`, on a clock that advances with each image that the model sees."""

import pytest

from segguard import InputError, Report, RunError
from segguard.config.options import Options
from tests.support import toys


@pytest.fixture(autouse=True)
def _use_one_minute_per_image(monkeypatch):
    def get_remaining_seconds(self):
        return 60 * ((self.max_minutes or float("inf")) - toys.CountingModel.image_count)

    monkeypatch.setattr(Options, "remaining_seconds", property(get_remaining_seconds))


def test_time_limit_exits_with_3_and_is_resumable(arguments, command):
    check_arguments = arguments("CountingModel", attacks=["weave", "segpar"], thresholds={"min_robust_miou": 0.1})
    check_arguments.append("--deterministic")
    assert command(*check_arguments)[0] == 0
    uninterrupted, toys.CountingModel.image_count = Report.load("out"), 0

    exit_code, printed = command(*check_arguments, "--max-minutes", 170)
    assert exit_code == 3 and "--resume" in printed and Report.load("out").verdict == "error"
    assert toys.CountingModel.image_count < 170 + 10
    exit_code, printed = command(*check_arguments, "--max-minutes", 1, "--resume")
    assert exit_code == 3 and "verified the stored results" in printed

    assert command(*check_arguments, "--resume")[0] == 0
    resumed = Report.load("out")
    assert 0 < resumed.reused_results < 6 and toys.extract_metrics(resumed) == toys.extract_metrics(uninterrupted)


def test_breach_proven_before_the_time_limit_fails(data, check):
    policy = toys.make_policy(data, ["noise", "segpar"], thresholds={"min_robust_miou": 0.99})
    report = check(toys.CountingModel(), policy, max_minutes=60)
    assert report.verdict == "fail" and report.upper_bounds and "--max-minutes 60" in report.error


def test_time_limit_in_the_clean_round_is_a_run_error(data, check):
    with pytest.raises(RunError, match="0 of 6 results"):
        check(toys.CountingModel(), toys.make_policy(data), max_minutes=1)


@pytest.mark.parametrize("minutes", [0, -1, float("nan")])
def test_time_limit_must_be_positive(minutes, data, check):
    with pytest.raises(InputError, match="max_minutes"):
        check(toys.CountingModel(), toys.make_policy(data), max_minutes=minutes)
