"""Several workers produce one report, with the metrics of a single process."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest

from segguard import InputError, Report
from tests.support import toys
from tests.support.processes import find_free_port, run_python


class RejectedInWorker(toys.VulnerableModel):
    def forward(self, images):
        if multiprocessing.parent_process():
            raise InputError("first line\nsecond line")
        return super().forward(images)


@pytest.fixture
def check_arguments(arguments):
    attacks = ["noise", "weave", "segpar", {"name": "rfpar", "cohort": True}]
    inputs = arguments("FailingModel", attacks=attacks, thresholds={"min_robust_miou": 0.9})
    return [*inputs, "--set", "data.sample=2", "--deterministic"]


@pytest.fixture
def single_process_metrics(check_arguments, command):
    assert command(*check_arguments, "--output", "single")[0] == 1
    return toys.extract_metrics(Report.load("single"))


def run_concurrently(commands):
    """Run (arguments, environment) pairs at once, and return their exit codes and output."""
    processes = [
        subprocess.Popen(
            [sys.executable, *check_arguments],
            env=os.environ | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for check_arguments, env in commands
    ]
    try:
        printed = "".join(process.communicate(timeout=200)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], printed


def test_run_with_a_killed_worker_resumes_in_one_process(check_arguments, single_process_metrics, command):
    fault = {"TOY_FAULT": "signal SIGKILL", "TOY_AFTER": "100"}
    killed = run_python("-m", "segguard", *check_arguments, "--devices", 2, env=os.environ | fault)
    assert killed.returncode == 1 and Report.load("out").error and Report.load("out").upper_bounds, killed.stderr
    assert "distributed" not in killed.stderr.lower()
    code, printed = command(*check_arguments, "--resume")
    assert code == 1, printed
    assert toys.extract_metrics(Report.load("out")) == single_process_metrics and Report.load("out").reused_results


def test_two_torchrun_nodes_log_one_run(check_arguments, single_process_metrics):
    import mlflow

    launch = [
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_port()}",
    ]
    codes, printed = run_concurrently(
        ([*launch, f"--node-rank={rank}", "-m", "segguard", *check_arguments, "--mlflow"], {}) for rank in (0, 1)
    )
    assert codes == [1, 1] and printed.count("FAIL: ") == 1, printed
    assert toys.extract_metrics(Report.load("out")) == single_process_metrics and Report.load("out").run.workers == 2
    client = mlflow.MlflowClient(f"sqlite:///{Path('mlflow.db').resolve()}")
    assert len(client.search_runs([client.get_experiment_by_name("segguard").experiment_id])) == 1


def test_more_slurm_tasks_than_images_fail_fast_with_the_same_exit_code(check_arguments):
    job = {"NTASKS": 2, "STEP_NUM_TASKS": 2, "NODELIST": "127.0.0.1", "JOB_ID": 1, "NODEID": 0}
    tasks = [{f"SLURM_{key}": str(value) for key, value in (job | {"PROCID": n, "LOCALID": n}).items()} for n in (0, 1)]
    port = {"MASTER_PORT": str(find_free_port())}
    codes, printed = run_concurrently(
        (["-m", "segguard", *check_arguments, "--set", "data.sample=1", "--fail-fast"], task | port) for task in tasks
    )
    assert codes == [1, 1] and Report.load("out").upper_bounds and not Report.load("out").error, printed


def test_input_error_of_a_spawned_worker_keeps_its_exit_code(data, check):
    with pytest.raises(InputError, match=r"^first line\nsecond line$"):
        check(RejectedInWorker(), toys.make_policy(data, ["noise"]), devices=2)
