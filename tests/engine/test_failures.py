"""No failure ends in exit 0, in exit 1 without a breach, or in a traceback."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from segguard import Report
from tests.support import toys
from tests.support.processes import run_python

PASSING_THRESHOLDS = {"min_robust_miou": 0.1}


@pytest.mark.parametrize(
    ("failure", "code", "message"),
    [
        ("raise", 3, "the model broke"),
        ("exit 0", 3, "SystemExit"),
        ("exit 1", 3, "SystemExit"),
        ("nan", 3, "non-finite"),
        ("memory", 3, "out of memory"),
        ("signal SIGTERM", 143, "cancelled"),
        ("signal SIGINT", 130, "cancelled"),
        ("swallowed SIGTERM", 143, "cancelled"),
    ],
)
@pytest.mark.parametrize("when", ["midway", "last call"])
def test_model_failure_sets_the_exit_code(failure, code, message, when, arguments, command, monkeypatch):
    check_arguments = arguments("FailingModel", thresholds=PASSING_THRESHOLDS)
    handler = signal.getsignal(signal.SIGTERM)
    assert command(*check_arguments)[0] == 0
    calls, toys.CountingModel.image_count = toys.CountingModel.image_count, 0
    monkeypatch.setenv("TOY_FAULT", failure)
    monkeypatch.setenv("TOY_AFTER", str(calls // 2 if when == "midway" else calls - 1))
    exit_code, printed = command(*check_arguments)
    assert exit_code == code and message in printed
    assert Report.load("out").verdict == "error" and 'errors="1"' in Path("out/junit.xml").read_text()
    assert signal.getsignal(signal.SIGTERM) is handler


def test_breach_verified_before_a_crash_is_reported(arguments, command, monkeypatch):
    monkeypatch.setenv("TOY_FAULT", "raise")
    monkeypatch.setenv("TOY_AFTER", "60")
    code, printed = command(
        *arguments("FailingModel", attacks=["noise", "segpar"], thresholds={"min_robust_miou": 0.99})
    )
    assert code == 1 and "the model broke" in printed and Report.load("out").upper_bounds


@pytest.mark.parametrize(("name", "status"), [("SIGKILL", -9), ("SIGTERM", 143)])
def test_killed_process_resumes_to_the_same_metrics(name, status, arguments, command):
    check_arguments = [
        *arguments("FailingModel", attacks=["weave", "segpar"], thresholds=PASSING_THRESHOLDS),
        "--deterministic",
    ]
    assert command(*check_arguments)[0] == 0
    uninterrupted = Report.load("out")
    killed = run_python(
        "-m", "segguard", *check_arguments, env=os.environ | {"TOY_FAULT": f"signal {name}", "TOY_AFTER": "170"}
    )
    assert killed.returncode == status and Report.load("out").verdict == "error"
    assert command(*check_arguments, "--resume")[0] == 0
    resumed = Report.load("out")
    assert 0 < resumed.reused_results < 6 and toys.extract_metrics(resumed) == toys.extract_metrics(uninterrupted)


@pytest.mark.parametrize("write_count", [0, 6, 8, 10, 13])
def test_full_disk_leaves_no_verdict_and_is_resumable(write_count, arguments, command, monkeypatch):
    check_arguments = arguments(thresholds=PASSING_THRESHOLDS)
    assert command(*check_arguments)[0] == 0
    uninterrupted, remaining_writes = Report.load("out"), iter(range(write_count))

    def fsync(_file):
        if next(remaining_writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        code, printed = command(*check_arguments)
    assert code == 3 and "No space left" in printed
    assert not any(Path("out", name).exists() for name in ("report.json", "junit.xml", "summary.md"))
    assert command(*check_arguments, "--resume")[0] == 0
    assert Report.load("out").scenarios["s"].worst_case == uninterrupted.scenarios["s"].worst_case


@pytest.mark.parametrize(
    "extra_arguments",
    [
        ["--model", "missing.pth"],
        ["--model", "policy.yaml"],
        ["--policy", "toy.pt"],
        ["--data", "missing"],
        ["--device", "cuda:99"],
        ["--device", "tpu"],
        ["--baseline", "policy.yaml"],
        ["--import", "missing"],
    ],
    ids=" ".join,
)
def test_input_error_rotates_the_report_and_keeps_stored_results(extra_arguments, arguments, command):
    check_arguments = arguments(thresholds=PASSING_THRESHOLDS)
    command(*check_arguments)
    for _ in range(2):
        code, printed = command(*check_arguments, *extra_arguments)
        assert code == 2 and printed.count("\n") == 1 and extra_arguments[1].split(":")[0].lower() in printed.lower()
    assert Report.load("out").verdict == "error" and Report.load("out/report.previous.json").passed
    command(*check_arguments, "--resume")
    assert Report.load("out").reused_results == 3


@pytest.mark.parametrize(
    "check_arguments", [["check"], ["chek"], [], ["replay", "nowhere"], ["upload", "nowhere"]], ids=str
)
def test_invalid_usage_exits_with_2(check_arguments, command):
    assert command(*check_arguments)[0] == 2


def test_a_closed_or_ascii_stdout_changes_no_verdict(arguments):
    check_arguments = [sys.executable, "-m", "segguard", *arguments(thresholds=PASSING_THRESHOLDS)]
    with subprocess.Popen(
        check_arguments, stdout=subprocess.PIPE, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    ) as process:
        process.stdout.close()
    assert process.returncode == 0 and Report.load("out").passed


def test_locked_output_directory_is_rejected(arguments, command):
    with FileLock("out/.lock"):
        code, printed = command(*arguments())
    assert code == 2 and "another check" in printed and not Path("out/report.json").exists()


def test_replay_detects_an_edited_report_and_another_model(arguments, command):
    command(*arguments(thresholds=PASSING_THRESHOLDS))
    assert command("replay", "out")[0] == 0
    report = Report.load("out")
    report.scenarios["s"].worst_case.robust_miou += 0.1
    report.save(Path("out"))
    code, printed = command("replay", "out")
    assert code == 3 and "s.worst_case.robust_miou" in printed
    torch.save({"state_dict": toys.RobustModel().state_dict()}, "toy.pt")
    assert command("replay", "out")[0] == 2
