"""init and --dry-run."""

from pathlib import Path

from segguard.policy import load_policy


def test_init_writes_a_policy_that_a_dry_run_accepts(demo, command):
    command_line = ["--model", demo[0], "--data", demo[0].parent / "scenes", "--output", "gates/p.yaml"]
    assert command("init", *command_line)[0] == 0
    policy = load_policy("gates/p.yaml")
    assert policy.critical_classes == ("car", "person", "traffic sign")
    assert 0.85 < policy.scenarios["sparse"].thresholds.min_clean_miou < 0.93
    assert command("init", *command_line)[0] == 2
    code, output = command("check", "--model", demo[0], "--policy", "gates/p.yaml", "--dry-run")
    assert code == 0 and "3,240" in output and not Path("reports").exists() and not Path("mlflow.db").exists()


def test_init_writes_hints_for_missing_model_settings(arguments, command, data):
    arguments()
    assert command("init", "--model", "toy.pt", "--data", data, "--output", "p.yaml")[0] == 0
    code, output = command("check", "--model", "toy.pt", "--policy", "p.yaml", "--dry-run")
    assert code == 2 and "model.factory" in output and "# mean:" in Path("p.yaml").read_text()


def test_a_dry_run_runs_the_validations_that_need_predictions(arguments, command):
    assert command(*arguments(sparsity=0.0001), "--dry-run")[0] == 2
