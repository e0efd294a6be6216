"""MLflow logging and downloads, against a server on loopback, an unreachable server and local stores."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import zipfile
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import mlflow
import pytest
import torch
import yaml

from segguard import InputError, Report, RunError
from segguard.results.report import BaselineEntry, WaiverEntry
from segguard.tracking.download import download_model, download_run
from segguard.tracking.registry import record_verdict
from segguard.tracking.upload import open_run, upload_report
from tests.support import toys
from tests.support.paths import ROOT
from tests.support.processes import find_free_port, run_python, serve_http

STORED = ROOT / "tests/fixtures/stored/format-1/check"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("server"), find_free_port()
    cli_arguments = [
        "server",
        "--host=127.0.0.1",
        f"--port={port}",
        "--workers=1",
        "--backend-store-uri=sqlite:///server.db",
    ]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    process = subprocess.Popen(
        [sys.executable, "-m", "mlflow", *cli_arguments], cwd=directory, env=environment, start_new_session=True
    )
    try:
        for _ in range(600):
            with socket.socket() as probe:
                if process.poll() is not None or probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture
def client(server, monkeypatch, request):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    return mlflow.MlflowClient(server)


def list_runs(client):
    return client.search_runs([client.get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT_NAME"]).experiment_id])


def test_check_logs_one_run_with_metrics_and_artifacts(client, arguments, command, monkeypatch):
    for name, value in {"SERVER_URL": "https://ci.example", "REPOSITORY": "a/b", "RUN_ID": "7", "SHA": "abc"}.items():
        monkeypatch.setenv(f"GITHUB_{name}", value)
    model = toys.MODEL | {"classes": ["person, rider", "person (rider)", "person"]}
    cli_arguments = arguments(
        mlflow=True, model=model, critical_classes=model["classes"], thresholds={"min_robust_miou": 0.9}
    )
    code, console_output = command(*cli_arguments)
    (run,), report = list_runs(client), Report.load("out")
    assert code == 1 and run.info.run_name == "FAIL policy: toy.pt"
    assert f"{client.tracking_uri}/#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}" in console_output
    metrics, tags, result = run.data.metrics, run.data.tags, report.scenarios["s"]
    assert run.data.params["checkpoint_sha256"] == report.run.model_sha256 and run.data.params["s/queries"] == "30"
    assert (metrics["clean_miou"], metrics["s/robust_miou"]) == (1, result.worst_case.robust_miou)
    assert metrics["s/attack/weave/queries"] == 30 and sum(key.startswith("s/iou_drop/") for key in metrics) == 3
    history = client.get_metric_history(run.info.run_id, "s/curve/weave/robust_miou")
    assert sorted((m.step, m.value) for m in history) == [
        (p.queries, p.robust_miou) for p in result.attacks["weave"].curve
    ]
    assert (tags["verdict"], tags["mlflow.source.git.commit"]) == ("fail", "abc") and "FAIL" in tags[
        "mlflow.note.content"
    ]
    assert tags["ci_url"] == "https://ci.example/a/b/actions/runs/7" and run.info.status == "FINISHED"
    artifacts = {artifact.path for artifact in client.list_artifacts(run.info.run_id)}
    assert artifacts == {"report.json", "report.html", "junit.xml", "summary.md", "images.json", "plots", "results.zip"}


def test_models_and_baselines_are_downloaded(client, arguments, command):
    command(*arguments("RobustModel", mlflow=True))
    run_id = list_runs(client)[0].info.run_id
    client.log_artifact(run_id, "toy.pt", "model")
    client.create_registered_model("toy")
    client.create_model_version("toy", f"runs:/{run_id}/model", run_id)
    client.set_registered_model_alias("toy", "next", "1")
    cli_arguments = [
        *arguments("VulnerableModel", mlflow=True, thresholds={"max_regression": 0.05}),
        "--baseline",
        run_id,
    ]
    for uri in (f"runs:/{run_id}/model/toy.pt", "models:/toy@next", "models:/toy/latest"):
        code, console_output = command(*cli_arguments, "--model", uri)
        assert code == 1, console_output
    assert client.get_model_version("toy", "1").tags["segguard.verdict"] == "fail"
    assert command(*cli_arguments, "--model", "models:/absent/1")[0] == 2
    code, console_output = command(*cli_arguments, "--transfer-from", run_id, "--no-mlflow")
    assert code == 1 and "transfer" in Report.load("out").scenarios["s"].attacks, console_output


@pytest.mark.parametrize("outage", ["connection refused", "timeout"])
def test_unreachable_server_preserves_verdict_for_later_upload(outage, client, arguments, command, monkeypatch):
    with socket.socket() as listener, monkeypatch.context() as patch:
        listener.bind(("127.0.0.1", 0))
        if outage == "timeout":
            listener.listen()
        patch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{listener.getsockname()[1]}")
        code, console_output = command(*arguments(mlflow=True, thresholds={"min_robust_miou": 0.1}))
        assert code == 0 and "segguard upload out" in console_output
        assert not any(
            "hunter2" in text for text in (console_output, *(path.read_text() for path in Path("out").glob("*.*")))
        )
    assert [command("upload", "out")[0] for _ in range(2)] == [0, 0]
    assert [run.data.tags["verdict"] for run in list_runs(client)] == ["pass"]


def test_run_link_exists_before_upload(client, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri.replace("://", "://me:hunter2@"))
    report = Report.load(STORED).model_copy(update={"verdict": "fail", "upper_bounds": True})
    link = open_run(report)
    assert link.url.startswith(f"{client.tracking_uri}/#/") and list_runs(client)[0].info.run_name == "NOT UPLOADED"
    assert upload_report(report, STORED) == link and "hunter2" not in repr(link)
    assert [run.info.run_name.split(report.name)[0] for run in list_runs(client)] == ["FAIL (stopped early) "]


def test_download_run_extracts_only_result_files(client):
    run_id = upload_report(Report.load(STORED), STORED).run_id
    directory = download_run(f"runs:/{run_id}")
    assert {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")} == {
        path.relative_to(STORED): path.read_bytes() for path in STORED.rglob("*.*")
    }
    for name, content in {"../escaped": b"", "results/0/0.npz": bytes(10_000)}.items():
        with zipfile.ZipFile("results.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(name, content)
        client.log_artifact(run_id, "results.zip")
        with pytest.raises(InputError, match="not written by segguard"):
            download_run(run_id)
    with pytest.raises(InputError, match=r"has no report\.json"):
        download_run(client.create_run("0").info.run_id)


def test_rejected_version_tag_is_retried_by_upload(client):
    report = Report.load(STORED)
    report.run.model = "models:/late/1"
    with pytest.raises(RunError, match="could not be tagged"):
        upload_report(report, STORED)
    client.create_registered_model("late")
    (run,) = list_runs(client)
    assert run.info.status == "FINISHED"
    client.create_model_version("late", f"runs:/{run.info.run_id}/model", run.info.run_id)
    upload_report(report, STORED)
    assert (
        len(list_runs(client)) == 1 and client.get_model_version("late", "1").tags["segguard.verdict"] == report.verdict
    )
    with pytest.raises(InputError, match="no version in the stage 'Staging'"):
        download_model("models:/late/Staging", [".pt"])


def test_recorded_failure_is_never_overwritten(client):
    run_id = open_run(Report.load(STORED)).run_id
    client.create_registered_model("gated")

    def upload_verdict(version, verdict, name="gate", first_baseline=False):
        report = Report.load(STORED).model_copy(update={"verdict": verdict, "name": name})
        report.run.model, report.run.first_baseline = f"models:/gated/{version}", first_baseline
        if first_baseline:
            _, rule = report.rules[0]
            rule.compares, rule.value = True, None
        record_verdict(client, report, "run")
        tags = client.get_model_version("gated", version).tags
        return [tags.get(f"segguard.{key}") for key in ("verdict", "gate.verdict", "other.verdict")]

    for tags in ({}, {"segguard.verdict": "fail", "segguard.gate.verdict": "fail"}):
        client.create_model_version("gated", f"runs:/{run_id}/model", run_id, tags=tags)
    assert upload_verdict("1", "pass", first_baseline=True) == [None, None, None]
    assert upload_verdict("1", "error") == ["error", "error", None]
    assert upload_verdict("1", "pass") == ["pass", "pass", None]
    assert upload_verdict("1", "fail") == ["fail", "fail", None]
    for version in ("1", "2"):  # the second has only the tags of an earlier release
        assert upload_verdict(version, "error") == upload_verdict(version, "pass") == ["fail", "fail", None]
        assert upload_verdict(version, "pass", "other") == ["fail", "fail", "pass"]


def log_toy_model(client):
    """Upload toy.pt as a logged model, and return its URI."""
    logged_model = client.create_logged_model("0")
    client.log_model_artifact(logged_model.model_id, "toy.pt")
    client.finalize_logged_model(logged_model.model_id, "READY")
    return logged_model.model_uri


def assert_verification(command, uri, expected_code, expected_text, *options):
    toys.CountingModel.image_count = 0
    code, console_output = command("verify", "--model", uri, "--policy", "policy.yaml", *options)
    assert code == expected_code and expected_text in console_output, console_output
    assert toys.CountingModel.image_count == 0


def test_candidate_is_promoted_only_under_the_policy_that_it_passed(client, arguments, command):
    def check_candidate(min_robust_miou):
        cli_arguments = arguments("CountingModel", mlflow=True, thresholds={"min_robust_miou": min_robust_miou})
        return command(*cli_arguments, "--model", "models:/road@candidate")[0]

    arguments("CountingModel", thresholds={"min_robust_miou": 0.1})
    version = mlflow.register_model(log_toy_model(client), "road").version
    client.set_registered_model_alias("road", "candidate", version)
    assert_verification(command, "models:/road@candidate", 1, "no record")
    assert check_candidate(0.1) == 0
    assert_verification(command, "models:/road@candidate", 0, "models:/road/1: it passed")
    client.set_registered_model_alias("road", "champion", version)
    assert_verification(command, "models:/road@champion", 0, list_runs(client)[0].info.run_id)

    arguments("CountingModel", thresholds={"min_robust_miou": 0.9})
    assert_verification(command, "models:/road/1", 1, "thresholds.min_robust_miou: 0.1 in that check, 0.9 now")
    assert check_candidate(0.9) == 1 and check_candidate(0.1) == 0
    assert_verification(command, "models:/road/1", 0, "Under another policy, it failed")
    arguments("CountingModel", thresholds={"min_robust_miou": 0.9})
    assert_verification(command, "models:/road/1", 1, "it failed the check")
    for uri in ("models:/road/2", "models:/road@absent", "toy.pt"):
        assert_verification(command, uri, 2, uri)


def test_verify_compares_weights_and_data_of_a_logged_model(client, arguments, command, data):
    cli_arguments = arguments("CountingModel", mlflow=True, thresholds={"min_robust_miou": 0.1})
    uri = log_toy_model(client)
    mlflow.register_model(uri, "logged")
    shutil.copytree(data, "copy")
    assert command(*cli_arguments, "--model", uri, "--data", "copy")[0] == 0
    assert client.get_model_version("logged", "1").tags["segguard.verdict"] == "pass"
    mlflow.register_model(uri, "logged")  # after the check
    for checked_uri in (uri, "models:/logged/1", "models:/logged/2"):
        assert_verification(command, checked_uri, 0, "it passed")

    toys.write_scenes(Path("copy"), [(40, 40)] * 3)
    assert_verification(command, uri, 1, "the data differs", "--data", "copy")
    shutil.rmtree("copy")
    assert_verification(command, uri, 0, "only its path was compared", "--data", "copy")
    assert_verification(command, uri, 1, "data.root is missing", "--data", "other")
    torch.save({key: value + 1 for key, value in torch.load("toy.pt").items()}, "toy.pt")
    client.log_model_artifact(uri.removeprefix("models:/"), "toy.pt")
    assert_verification(command, uri, 1, "its weights differ")


def test_verify_takes_the_latest_verdict_unless_it_repeats_a_failed_check(client, arguments, command):
    cli_arguments = arguments(mlflow=True, thresholds={"min_robust_miou": 0.1})
    uri = log_toy_model(client)
    assert command(*cli_arguments, "--model", uri)[0] == 0

    def record_check(year, verdict, baseline_sha256, waiver=None):
        report = Report.load("out").model_copy(update={"verdict": verdict})
        report.run.started = f"{year}-01-01T00:00:00+00:00"
        report.baseline = BaselineEntry(id="", started="", model="", model_sha256=baseline_sha256, git_commit=None)
        report.rules[0][1].waiver = waiver
        record_verdict(client, report, "run")

    for year, verdict, baseline_sha256, expected_code in [
        (3000, "error", "a", 0),
        (3001, "fail", "a", 1),
        (3002, "pass", "a", 1),
        (3003, "pass", "b", 0),
        (3005, "fail", "a", 1),
        (3001, "fail", "a", 1),  # a late upload of an earlier check
        (3005, "pass", "b", 1),
    ]:
        record_check(year, verdict, baseline_sha256)
        assert_verification(command, uri, expected_code, "it failed" if expected_code else "it passed")
    for expires, expected_code in [("3000-01-01", 0), ("2020-01-01", 1)]:
        waiver = WaiverEntry(threshold=0, reason="", owner="", expires=expires, expired=False)
        record_check(3006, "pass", "b", waiver)
        assert_verification(command, uri, expected_code, expires)


def test_concurrent_uploads_create_one_sqlite_store():
    processes = []
    for report_path in (STORED, ROOT / "tests/fixtures/stored/format-1-complete/check"):
        processes.append(subprocess.Popen([sys.executable, "-m", "segguard", "upload", report_path]))
    assert [process.wait(240) for process in processes] == [0, 0]
    client = mlflow.MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    assert len(client.search_runs([client.get_experiment_by_name("segguard").experiment_id])) == 2


def test_deleted_experiment_is_replaced_and_not_restored(client, monkeypatch):
    deleted = client.create_experiment(os.environ["MLFLOW_EXPERIMENT_NAME"])
    client.create_run(deleted)
    client.delete_experiment(deleted)
    link = open_run(Report.load(STORED))
    assert [run.info.run_id for run in list_runs(client)] == [link.run_id]
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", deleted)
    with pytest.raises(RunError, match="is deleted"):
        open_run(Report.load(STORED))


def test_existing_file_store_is_used(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        mlflow.MlflowClient(Path("mlruns").resolve().as_uri()).create_experiment("training")
    link = upload_report(Report.load(STORED), STORED)
    assert list(Path("mlruns").glob(f"*/{link.run_id}/artifacts/report.json")) and not Path("mlflow.db").exists()


def test_retry_after_header_is_ignored(monkeypatch):
    class RateLimitedHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_response(429)
            self.send_header("Retry-After", "3600")
            self.end_headers()

    sleep_durations = []
    monkeypatch.setattr(time, "sleep", sleep_durations.append)
    with serve_http(RateLimitedHandler) as url, pytest.raises(RunError, match="429"):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        open_run(Report.load(STORED))
    assert sum(sleep_durations) < 10


def test_demo_logs_locally_without_telemetry():
    script = """
from segguard import demo
from segguard.cli import run
demo.SCENE_COUNT = 2  # too few for its thresholds; .ci/run tests that the whole demo passes
run(["demo"])
from mlflow.telemetry import get_telemetry_client
print(get_telemetry_client())
"""
    removed_variables = ("MLFLOW_DISABLE_TELEMETRY", "CI", "PYTEST_CURRENT_TEST", "GITHUB_ACTIONS")
    environment = {name: value for name, value in os.environ.items() if name not in removed_variables}
    process = run_python("-c", script, env=environment)
    assert process.stdout.startswith("$ segguard check --model") and process.stdout.endswith("\nNone\n"), process.stderr
    client = mlflow.MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    (run,) = client.search_runs([client.get_experiment_by_name("segguard").experiment_id])
    assert run.data.metrics["sparse/attack/auto/robust_miou"] < run.data.metrics["sparse/attack/segpar/robust_miou"]


def test_verify_compares_instance_masks(client, arguments, command, data):
    shutil.copytree(data, "copy")
    shutil.copytree("copy/labels", "copy/instances")
    settings = {"root": "copy", "instances": "instances"}
    cli_arguments = arguments("CountingModel", mlflow=True, thresholds={"min_robust_miou": 0.1})
    Path("policy.yaml").write_text(yaml.safe_dump(yaml.safe_load(Path("policy.yaml").read_text()) | {"data": settings}))
    uri = log_toy_model(client)
    assert command(*cli_arguments, "--model", uri)[0] == 0
    assert_verification(command, uri, 0, "it passed")
    shutil.copy("copy/instances/1.png", "copy/instances/0.png")
    assert_verification(command, uri, 1, "the instance masks differ")
