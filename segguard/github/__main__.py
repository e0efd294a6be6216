"""The Action's step: run the check, then publish its annotations, summary, outputs and comment."""

import os
import sys
import uuid
from pathlib import Path

from segguard import cli
from segguard.errors import InputError, RunError
from segguard.github import comment, inputs
from segguard.reporting import markdown
from segguard.reporting.formatting import describe_breach
from segguard.results.report import REPORT_FILE, Report
from segguard.utils.logging import escape_ci_commands, escape_control_characters, redact

MAX_ANNOTATIONS = 10  # GitHub shows no more errors of one step
MAX_ANNOTATION_CHARACTERS = 4096  # the runner silently truncates a longer one
MAX_JOB_SUMMARY_BYTES = 1_000_000  # GitHub drops a summary over 1 MiB
_ANNOTATION_TRUNCATED = "…\nThe rest is in the job summary or the log."
_SUMMARY_TRUNCATED = "\n\nThe rest is in report.html.\n"


def main() -> int:
    try:
        return _check_and_publish()
    except InputError as error:
        _print_annotation("error", str(error))
        return error.exit_code
    except Exception as error:  # an uncaught one would exit 1, which means a breach
        _print_annotation("error", f"The results could not be published: {type(error).__name__}: {error}")
        return RunError.exit_code


def _check_and_publish() -> int:
    token = os.environ.pop("SEGGUARD_GITHUB_TOKEN", "")  # the model's code has no use for it
    output = Path(inputs.get_value("output") or "reports")
    arguments, is_comment_enabled = inputs.build_check_arguments(), inputs.get_flag("comment")
    previous_report = _load_report(output)
    code = cli.run(arguments)
    verdict = {0: "pass", 1: "fail"}.get(code, "error")
    report = _load_new_report(output, previous_report, verdict)

    if report:
        _annotate_report(report)
    else:
        _print_annotation("error", f"segguard exited with code {code} and left no report of its own. See the log.")
    _append_to_file("GITHUB_STEP_SUMMARY", _render_summary(report, MAX_JOB_SUMMARY_BYTES))
    _set_output("verdict", verdict)
    _set_output("robust-miou", format_min_sparse_miou(report) if report and verdict != "error" else "")
    _set_output("report", str(output / REPORT_FILE) if report else "")
    if is_comment_enabled and token:
        _publish_comment(_render_summary(report, comment.MAX_SUMMARY_BYTES, details=False), str(output), token)
    return code


def _load_report(output: Path) -> Report | None:
    try:
        return Report.load(output)
    except InputError:
        return None


def _load_new_report(output: Path, previous_report: Report | None, verdict: str) -> Report | None:
    """Return None for a previous run's report, which remains when the check rejects the output directory."""
    report = _load_report(output)
    if report is None or (previous_report and previous_report.run.id == report.run.id):
        return None
    return report if report.verdict == verdict else None


def _print_annotation(level: str, *lines: str) -> None:
    message = "\n".join(escape_ci_commands(escape_control_characters(redact(line))) for line in lines)
    if len(message) > MAX_ANNOTATION_CHARACTERS:
        message = message[: MAX_ANNOTATION_CHARACTERS - len(_ANNOTATION_TRUNCATED)] + _ANNOTATION_TRUNCATED
    escaped = message.replace("%", "%25").replace("\n", "%0A")
    print(f"::{level} title=segguard::{escaped}")


def _annotate_report(report: Report) -> None:
    """One annotation for each breach. The last that GitHub shows lists the remaining breaches."""
    messages = [report.error] if report.error else []
    messages += [describe_breach(*entry) for entry in report.breaches]
    individual, rest = messages[: MAX_ANNOTATIONS - 1], messages[MAX_ANNOTATIONS - 1 :]
    for message in individual:
        _print_annotation("error", message)
    if len(rest) > 1:
        rest.insert(0, f"{len(rest)} more breaches:")
    if rest:
        _print_annotation("error", *rest)
    if report.waived_breaches:
        _print_annotation("warning", *(describe_breach(*entry) for entry in report.waived_breaches))


def _render_summary(report: Report | None, max_bytes: int, details: bool = True) -> str:
    """Return the summary, truncated to `max_bytes`. The verdict comes first, so it remains."""
    if report is None:
        return "## segguard: ERROR: no verdict\n\nThe check left no report. See the log.\n"
    text = markdown.render_summary(report, details).encode()
    if len(text) <= max_bytes:
        return text.decode()
    whole_lines, _, _ = text[: max_bytes - len(_SUMMARY_TRUNCATED)].rpartition(b"\n")
    return whole_lines.decode() + _SUMMARY_TRUNCATED


def format_min_sparse_miou(report: Report) -> str:
    """A scenario that never ran has only the clean mIoU, so it is excluded."""
    miou_values = [
        scenario.worst_case.robust_miou
        for scenario in report.scenarios.values()
        if scenario.attacks and any(scenario.budget.get(key) is not None for key in ("sparsity", "pixels"))
    ]
    return f"{min(miou_values):.4f}" if miou_values else ""


def _publish_comment(summary: str, name: str, token: str) -> None:
    """An error here does not change the verdict."""
    try:
        comment.upsert_comment(summary, name, token)
    except Exception as error:
        _print_annotation(
            "warning",
            f"The comment was not updated ({str(error).replace(token, '***')}). The verdict is unchanged.",
            "The job needs `pull-requests: write`, which a fork's run does not get. `comment: false` turns this off.",
        )


def _set_output(name: str, value: str) -> None:
    delimiter = uuid.uuid4().hex
    _append_to_file(
        "GITHUB_OUTPUT", f"{name}<<{delimiter}\n{value}\n{delimiter}\n" if "\n" in value else f"{name}={value}\n"
    )


def _append_to_file(variable: str, text: str) -> None:
    with Path(os.environ[variable]).open("a", encoding="utf-8") as file:
        file.write(text)


if __name__ == "__main__":
    sys.exit(main())
