"""The GitHub Action: its own script as a runner would start it, and its comment on a mock of GitHub's API."""

import json
import os
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import torch
import yaml

from segguard import Report, cli
from segguard.config.options import OPTION_SPECS
from segguard.github.__main__ import format_min_sparse_miou, main
from tests.support.paths import ROOT
from tests.support.processes import serve_http

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
STEPS = {step.get("id", step["name"]): step for step in ACTION["runs"]["steps"]}
BOT = "github-actions[bot]"


def build_environment(step_id="check", setup_python="", **inputs):
    values = {name: definition.get("default", "") for name, definition in ACTION["inputs"].items()}
    values |= {"github-token": "t0ken"} | {name.replace("_", "-"): value for name, value in inputs.items()}
    context = {f"inputs.{name}": value for name, value in values.items()}
    context["steps.python.outputs.python-path"] = setup_python
    variables = {name: context[expression.strip("${ }")] for name, expression in STEPS[step_id]["env"].items()}
    return variables | {"GITHUB_OUTPUT": "outputs", "GITHUB_STEP_SUMMARY": "summary"}


def read_outputs():
    return dict(line.split("=", 1) for line in Path("outputs").read_text().splitlines())


def run_script(programs, step_id="check", action=ROOT, **inputs):
    script = STEPS[step_id]["run"]
    assert "${{" not in script
    runner = {"PATH": f"{programs}:{os.environ['PATH']}", "GITHUB_ACTION_PATH": str(action), "RUNNER_TEMP": "temp"}
    variables = os.environ | build_environment(step_id, **inputs) | runner | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(["bash", "-e", "-o", "pipefail", "-c", script], env=variables, capture_output=True, text=True)


def write_program(name, body):
    path = Path("scripts", name)
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture(autouse=True)
def github(monkeypatch):
    """Pull request 5 of a/b. `error_status` is the status with which writes are rejected; `user` owns the token."""
    state = SimpleNamespace(comments=[], error_status=None, user=BOT)

    class Api(BaseHTTPRequestHandler):
        def send_json(self, status, content=None):
            self.send_response(status if self.headers["Authorization"] == "Bearer t0ken" else 401)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def do_GET(self):
            url = urlsplit(self.path)
            if url.path == "/user":
                return self.send_json(403 if state.user == BOT else 200, {"login": state.user})
            assert url.path == "/repos/a/b/issues/5/comments"
            size, page = (int(parse_qs(url.query)[key][0]) for key in ("per_page", "page"))
            self.send_json(200, state.comments[size * (page - 1) : size * page])

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["body"]
            if state.error_status or len(body.encode()) > 65536:
                return self.send_json(state.error_status or 422)
            if (self.command, self.path) == ("POST", "/repos/a/b/issues/5/comments"):
                add_comment(state, state.user, body)
            else:
                state.comments[int(self.path.removeprefix("/repos/a/b/issues/comments/"))]["body"] = body
            self.send_json(200, {})

        do_PATCH = do_POST

    Path("event.json").write_text(json.dumps({"pull_request": {"number": 5, "head": {"sha": "c0ffee"}}}))
    with serve_http(Api) as url:
        variables = {"API_URL": url, "SERVER_URL": url, "REPOSITORY": "a/b", "RUN_ID": "7", "EVENT_PATH": "event.json"}
        for name, value in variables.items():
            monkeypatch.setenv(f"GITHUB_{name}", value)
        yield state


def add_comment(github, author, body):
    github.comments.append({"id": len(github.comments), "user": {"login": author}, "body": body})


def create_report(*breached_in):
    """A report with one breach in each of these scenarios, or a pass."""
    report = Report.load(ROOT / "tests/fixtures/stored/format-1/check")
    scenario = next(
        scenario for scenario in report.scenarios.values() if scenario.rules and "sparsity" in scenario.budget
    )
    scenario.rules = [scenario.rules[0].model_copy(update={"passed": not breached_in})]
    report.scenarios = {name: scenario.model_copy(deep=True) for name in breached_in or ["s"]}
    report.verdict = "fail" if breached_in else "pass"
    return report


@pytest.fixture
def step(monkeypatch, capsys):
    """Run the step in this process, around a check that leaves `report`, or exits 2 without one."""

    def run_step(report, **inputs):
        result = SimpleNamespace()

        def fake_check(arguments):
            result.arguments = arguments
            assert "t0ken" not in os.environ.values()
            if report is None:
                return 2
            report.run.id = os.urandom(16).hex()
            report.save(Path(os.environ["SEGGUARD_OUTPUT"]))
            return report.exit_code

        monkeypatch.setattr(cli, "run", fake_check)
        for name, value in build_environment(model="m", policy="p", **inputs).items():
            monkeypatch.setenv(name, value)
        result.code = main()
        result.lines = capsys.readouterr().out.splitlines()
        return result

    return run_step


def test_the_action_reports_a_breach_and_a_missing_gpu(arguments, github):
    arguments(thresholds={"min_robust_miou": 0.9, "classes": {"person": {"max_iou_drop": 0.1}}})
    model = Path("toy.pt").rename("a $(touch ran) 'model'.pt")
    result = run_script(Path(sys.executable).parent, model=str(model), policy="policy.yaml", device="cpu")
    assert result.returncode == 1 and result.stdout.count("\n::error title=segguard::s: ") == 2, result.stderr
    assert read_outputs()["verdict"] == "fail" and float(read_outputs()["robust-miou"]) < 0.9
    assert "FAIL: 2 of 2" in Path("summary").read_text() and "FAIL: 2 of 2" in github.comments[0]["body"]
    assert Path(read_outputs()["report"]).exists() and not Path("ran").exists()
    result = run_script(Path(sys.executable).parent, model=str(model), policy="policy.yaml")
    assert (result.returncode, read_outputs()["verdict"], read_outputs()["robust-miou"]) == (2, "error", "")
    assert "CUDA" in result.stdout and ["CUDA" in comment["body"] for comment in github.comments] == [True]


@pytest.mark.parametrize(
    ("device", "has_gpu", "extra"),
    [("cuda:1", False, "onnx-gpu"), ("auto", True, "onnx-gpu"), ("auto", False, "onnx"), ("cpu", True, "onnx")],
)
def test_setup_uses_the_actions_python_and_the_devices_onnx_runtime(device, has_gpu, extra, tmp_path):
    write_program("nvidia-smi", f"exit {int(not has_gpu)}")
    write_program("setup", "echo $1 $PYTHON ${LD_LIBRARY_PATH%%:*} $SEGGUARD_GITHUB_TOKEN; exit 1")
    result = run_script(tmp_path / "scripts", action=tmp_path, setup_python="/cache/bin/python", device=device)
    assert (result.returncode, result.stdout) == (3, f"{extra} /cache/bin/python /cache/lib\n")
    assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()


def test_python_is_set_up_only_for_a_job_without_segguard(tmp_path):
    write_program("python3", "exit 1")
    run_script(tmp_path / "scripts", "job")
    assert "has-segguard" not in read_outputs()
    run_script(Path(sys.executable).parent, "job")
    assert read_outputs()["has-segguard"] == "true"
    assert STEPS["python"]["if"] == "steps.job.outputs.has-segguard != 'true'"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("gate 1", "gate 1"), ("./reports/night/", "reports-night"), ('a\\:*?"<>|,\r\né', "a-----------é")],
)
def test_artifact_name_and_cache_key_have_no_invalid_characters(name, expected, tmp_path):
    write_program("python3", "exit 1")
    assert run_script(tmp_path / "scripts", "job", name=name).returncode == 0
    assert read_outputs() == {"artifact": expected}
    options = [option for step in STEPS.values() for option in step.get("with", {}).items()]
    names = [value for key, value in options if key in ("name", "key", "restore-keys")]
    assert len(names) == 4 and all(value.startswith("${{ steps.job.outputs.artifact }}") for value in names)


def test_action_declares_every_option_that_it_reads():
    names = {spec.flag_name for spec in OPTION_SPECS.values() if spec.is_action_input} - {"output"}
    assert ACTION["inputs"].keys() == names | {"model", "policy", "name", "comment", "github-token"}
    for name in names:
        assert STEPS["check"]["env"]["SEGGUARD_" + name.upper().replace("-", "_")] == f"${{{{ inputs.{name} }}}}"


def test_inputs_become_options(step):
    lists = {"import": "a.b\n", "transfer_from": "main run\r\n\n runs:/1\n"}
    arguments = step(None, trust_code="True", first_baseline="true", **lists).arguments
    expected = [
        "--first-baseline",
        "--transfer-from=main run",
        "--transfer-from=runs:/1",
        "--import=a.b",
        "--trust-code",
    ]
    assert arguments[-5:] == expected and "--trust-code" not in step(None).arguments
    result = step(None, fail_fast="yes")
    assert result.code == 2 and "true or false" in result.lines[0]


@pytest.mark.parametrize("breaches", [9, 10, 11, 25])
def test_ten_annotations_name_every_breach(breaches, step):
    names = [f"scenario-{index}" for index in range(breaches)]
    lines = step(create_report(*names)).lines
    assert len(lines) == min(breaches, 10) and all(f"{name}: " in "".join(lines) for name in names)


def test_a_long_annotation_is_truncated_with_a_notice(step):
    last_line = step(create_report(*(f"100%-{index}" for index in range(200)))).lines[-1]
    message = unquote(last_line.removeprefix("::error title=segguard::"))
    assert len(message) == 4096 and message.startswith("191 more breaches:\n100%-9: ")
    assert message.endswith("The rest is in the job summary or the log.")


@pytest.mark.parametrize("option", ["model", "policy", "baseline", "fail_fast"])
def test_credentials_in_an_input_are_not_published(option, arguments, github, monkeypatch, capsys):
    arguments()
    url = os.environ["GITHUB_API_URL"].replace("://", "://user:s3cret@") + "/user?signature=s3cret"
    inputs = {"model": "toy.pt", "policy": "policy.yaml", "device": "cpu", option: url}
    for name, value in build_environment(**inputs).items():
        monkeypatch.setenv(name, value)
    assert main() == 2
    published = [*capsys.readouterr(), *(comment["body"] for comment in github.comments)]
    published += [path.read_text() for path in map(Path, ("summary", "outputs")) if path.exists()]
    assert "::error" in published[0] and "s3cret" not in "".join(published)


def test_robust_miou_is_the_lowest_sparse_scenario_that_ran():
    report = create_report("fraction", "count", "patch", "never ran")
    budgets = [{"sparsity": 0.1}, {"pixels": 5}, {"patch": 0.1}, {"sparsity": 0.1}]
    for scenario, budget, miou in zip(report.scenarios.values(), budgets, (0.4, 0.3, 0.2, 0.1), strict=True):
        scenario.budget, scenario.worst_case.robust_miou = budget | {"queries": 9}, miou
    report.scenarios["never ran"].attacks = {}
    assert format_min_sparse_miou(report) == "0.3000"


@pytest.mark.parametrize("user", [BOT, "owner-of-a-personal-token"])
def test_each_gate_keeps_one_comment(user, step, github):
    github.user = user
    for index in range(150):
        add_comment(github, "reviewer", f"remark {index}")
    step(create_report("@team"))
    first = github.comments[150]["body"]
    assert "FAIL" in first and "c0ffee" in first and "/a/b/actions/runs/7" in first and "@team" not in first
    github.comments[0]["body"] = first  # a reviewer pastes it
    step(create_report())
    step(create_report("s"), name="other")
    assert ["PASS" in comment["body"] for comment in github.comments[150:]] == [True, False]
    assert github.comments[0]["body"] == first


def test_an_earlier_report_is_not_published_as_this_runs(step, github):
    step(create_report())
    assert step(None).code == 2 and read_outputs() == {"verdict": "error", "robust-miou": "", "report": ""}
    (comment,) = github.comments
    assert "ERROR" in comment["body"] and "PASS" not in comment["body"]


def test_a_long_comment_is_truncated(step, github):
    report = create_report("s")
    report.warnings = ["é" * 5000] * 20
    step(report)
    assert "FAIL" in github.comments[0]["body"] and "The rest is in report.html" in github.comments[0]["body"]


@pytest.mark.parametrize("status", [403, 500])
@pytest.mark.parametrize("breached_in", [(), ("s",)])
def test_a_rejected_comment_changes_no_verdict(status, breached_in, step, github):
    github.error_status = status
    result = step(create_report(*breached_in))
    assert (
        result.code == len(breached_in) and result.lines[-1].startswith("::warning") and str(status) in result.lines[-1]
    )


def test_no_comment_when_turned_off_or_outside_a_pull_request(step, github):
    assert step(create_report(), comment="false").lines == []
    Path("event.json").write_text('{"ref": "refs/heads/main"}')
    assert step(create_report()).lines == [] and github.comments == []


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_workflows_and_the_actions_inputs_lint():
    result = subprocess.run(["actionlint", *ROOT.glob(".github/*/*.yml")], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")


def test_example_workflows_pair_a_pull_request_with_main(arguments, data, github, monkeypatch):
    def run_workflow(name):
        """Run the Action's step with the example's inputs, after its shell steps that do not call GitHub."""
        (job,) = yaml.safe_load((ROOT / ".github/examples" / name).read_text())["jobs"].values()
        for script in (step["run"] for step in job["steps"] if "run" in step and "env" not in step):
            subprocess.run(["bash", "-e", "-c", script], check=True)
        inputs = {
            key: str(value).replace("${{ runner.temp }}", "temp") for key, value in job["steps"][-1]["with"].items()
        }
        for key, value in build_environment(**inputs | {"data": str(data), "device": "cpu"}).items():
            monkeypatch.setenv(key, value)
        return main()

    def commit_model(person_bias):
        weights = torch.load("toy.pt")
        weights["colour.bias"][2] += person_bias
        torch.save(weights, "checkpoints/latest.pth")

    monkeypatch.setattr("segguard.commands.check.open_run", lambda _: None)  # MLflow's first start is slow
    Path("checkpoints").mkdir()
    arguments(queries=8, thresholds={"min_clean_miou": 0.1, "max_regression": 0.01})
    commit_model(0)
    assert run_workflow("baseline.yml") == 0
    shutil.move("segguard-baseline", "temp/baseline")
    for person_bias, expected_code in ((1e-6, 0), (-9, 1)):
        commit_model(person_bias)
        assert run_workflow("review.yml") == expected_code
        assert "Both models were scored" in github.comments[-1]["body"]
