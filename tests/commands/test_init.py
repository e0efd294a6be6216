"""The shipped policies by name, and `init` for a copy of one or for a plain state dict."""

from pathlib import Path

import pytest

from segguard import InputError
from segguard.commands import dry_run
from segguard.commands.dry_run import CostEstimate
from segguard.config.options import Options
from segguard.policy import load_policy
from tests.support import toys
from tests.support.paths import ROOT


def test_a_shipped_policy_is_found_by_name_unless_the_user_has_that_file():
    Path("driving").mkdir()
    assert load_policy("driving", "data") == load_policy(ROOT / "policies/driving.yaml", "data")
    Path("pull-request").write_bytes((ROOT / "policies/paper-voc.yaml").read_bytes())
    assert load_policy("pull-request", "data").name == "paper-voc"


@pytest.mark.parametrize(
    ("source", "hint"),
    [("policies/driving.yaml", "--policy driving"), ("./driving", "--policy driving"), ("drivng", "driving, paper")],
)
def test_a_missing_file_is_never_replaced_by_a_shipped_one(source, hint):
    with pytest.raises(InputError, match=f"No such file.*{hint}"):
        load_policy(source, "data")


def test_init_copies_a_shipped_policy(command):
    Path("my: data\\1").mkdir()
    command_line = ["init", "--policy", "driving", "--data", "my: data\\1", "--output", "gates/p.yaml"]
    assert [command(*command_line)[0] for _ in range(2)] == [0, 2]
    assert load_policy("gates/p.yaml") == load_policy("driving", "my: data\\1")
    for invalid_arguments in ([], ["--policy", "drivng"], ["--policy", "driving", "--model", "m.pth"]):
        assert command("init", *invalid_arguments)[0] == 2 and not Path("policy.yaml").exists()


def test_init_keeps_a_symbolic_link_to_the_data(command, data):
    Path("linked").symlink_to(data)
    assert command("init", "--policy", "driving", "--data", "linked", "--output", "gates/p.yaml")[0] == 0
    assert 'root: "../linked"' in Path("gates/p.yaml").read_text()
    assert data.samefile(load_policy("gates/p.yaml").data.root)


@pytest.fixture
def init(arguments, command, data):
    arguments()
    command_line = [
        "init",
        "--model",
        "toy.pt",
        "--data",
        data,
        "--output",
        "p.yaml",
        "--factory",
        "tests.support.toys:RobustModel",
    ]
    return lambda *extra_arguments: command(*command_line, "--classes", ", ".join(toys.CLASSES), *extra_arguments)


def test_a_state_dict_gets_measured_thresholds(init, command, check, data):
    assert init("--mean", "0", "--std", "1,1,1")[0] == 0
    policy = load_policy("p.yaml")
    scenario = policy.scenarios["sparse"]
    assert policy.scenarios["camera"].budget.kind == "corruption"
    assert "attacks:" not in Path("p.yaml").read_text()  # so that it follows the default suite
    clean = check(toys.RobustModel(), toys.make_policy(data, attacks=["noise"])).clean.miou
    assert scenario.thresholds.min_clean_miou == pytest.approx(0.95 * clean, abs=1e-3)
    assert scenario.thresholds.min_robust_miou == pytest.approx(0.5 * clean, abs=1e-3)
    assert policy.model.classes == tuple(toys.MODEL["classes"]) and "person" in policy.critical_classes
    assert command("check", "--model", "toy.pt", "--policy", "p.yaml", "--dry-run")[0] == 0


def test_init_writes_given_settings_and_names_the_missing_options(init):
    code, output = init()
    assert code == 0 and "--mean" in output and load_policy("p.yaml").model.factory == "tests.support.toys:RobustModel"


@pytest.mark.parametrize(("mean", "message"), [("123.7", "0-1 scale"), ("0.5,0.5", "channel count")])
def test_init_rejects_invalid_model_settings(mean, message, init):
    code, output = init("--mean", mean, "--std", "1")
    assert code == 2 and message in output and not Path("p.yaml").exists()


def test_init_writes_no_policy_for_a_misconfigured_model(init):
    swapped_channel_arguments = ["--mean", "1,0,0", "--std", "0.001,1,1", "--channels", "bgr"]
    code, output = init(*swapped_channel_arguments)
    assert code == 2 and "chance" in output and not Path("p.yaml").exists()


@pytest.mark.parametrize("edits_file", [False, True])
def test_second_call_completes_a_partial_policy(edits_file, init):
    assert init()[0] == 0
    text = Path("p.yaml").read_text().replace("seed: 0", "seed: 7  # the user's comment")
    text = text.replace("min_robust_miou: 0.25", "min_robust_miou: 0.11", 1)
    Path("p.yaml").write_text(text.replace("model:\n", "model:\n  mean: 0\n  std: 1\n") if edits_file else text)
    code, output = init(*([] if edits_file else ["--mean", "0", "--std", "1"]))
    assert code == 0 and "clean mIoU" in output

    policy, text = load_policy("p.yaml"), Path("p.yaml").read_text()
    sparse, camera = (scenario.thresholds for scenario in policy.scenarios.values())
    assert sparse.min_clean_miou > 0.7 and camera.min_robust_miou > 0.35 and policy.critical_classes == ("person",)
    assert sparse.min_robust_miou == 0.11 and "seed: 7  # the user's comment" in text and "partial" not in text
    assert init("--mean", "0", "--std", "1")[0] == 2 and Path("p.yaml").read_text() == text


@pytest.mark.parametrize(("minutes", "expected_size"), [(100, (200, 3)), (10, (100, 3)), (2, (20, 2)), (1, None)])
def test_policy_is_sized_for_the_time_limit(minutes, expected_size, init, monkeypatch):
    """Each image costs one second for each query and 10 more."""
    monkeypatch.setattr(dry_run, "estimate_costs", lambda *_: [CostEstimate("sparse", "auto", 600, 630, 600)])
    monkeypatch.setattr(Options, "remaining_seconds", property(lambda options: 60 * (options.max_minutes or 1)))
    code, output = init("--mean", "0", "--std", "1", "--max-minutes", minutes)
    if expected_size is None:
        assert code == 2 and "needs about 1.7" in output and not Path("p.yaml").exists()
    else:
        policy = load_policy("p.yaml")
        assert (policy.scenarios["sparse"].budget.queries, policy.data.sample) == expected_size
