"""Each command loads a model once and hashes the data once, and the options have one declaration."""

import inspect
from collections import Counter
from pathlib import Path

import pytest

import segguard
from segguard import cli
from segguard.commands import inputs
from segguard.config.options import OPTION_SPECS, Options
from segguard.evaluation import evaluate_model
from segguard.policy import load_policy
from segguard.results.store import ResultStore
from tests.support import toys

MODEL = ["--model", "toy.pt"]
POLICY = ["--policy", "policy.yaml"]
MODEL_SETTINGS = ["--factory", "tests.support.toys:RobustModel", "--classes", "sky,road,person", "--mean=0", "--std=1"]


@pytest.fixture
def call_counts(monkeypatch):
    counts = Counter()

    def count_calls(name):
        function = getattr(inputs, name)

        def call_function(*arguments):
            counts[name] += 1
            return function(*arguments)

        monkeypatch.setattr(inputs, name, call_function)

    count_calls("load_model")
    count_calls("open_model_dataset")
    return counts


@pytest.mark.parametrize(
    ("command_line", "model_count"),
    [
        (["check", *MODEL, *POLICY, "--no-mlflow"], 1),
        (["check", *MODEL, *POLICY, "--dry-run"], 1),
        (["init", *MODEL, *MODEL_SETTINGS, "--output", "new.yaml"], 1),
        (["calibrate", *MODEL, *POLICY], 1),
        (["compare", *MODEL, "--model", "copy.pt", *POLICY, "--no-mlflow"], 2),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_command_loads_each_model_and_the_data_once(command_line, model_count, arguments, command, data, call_counts):
    arguments(queries=4, critical_classes=["person"])
    Path("copy.pt").write_bytes(Path("toy.pt").read_bytes())
    code, output = command(*command_line, "--data", data)
    assert code == 0, output
    assert call_counts == {"load_model": model_count, "open_model_dataset": 1}


def test_evaluate_model_matches_check_and_writes_only_results(data, check):
    values = toys.make_policy(data, queries=4, thresholds={"min_robust_miou": 0.9})
    loaded = inputs.load_inputs(toys.VulnerableModel(), load_policy(values), Options())
    options = Options(device="cpu", quiet=True)
    report = evaluate_model(loaded.model, loaded.dataset, loaded.policy, ResultStore(Path("store")), options)
    assert [str(path) for path in Path().glob("*/*")] == ["store/results"] and report.verdict == "fail"
    assert toys.extract_metrics(report) == toys.extract_metrics(check(toys.VulnerableModel(), values))


def test_set_overrides_the_policy_and_is_recorded(arguments, command):
    command_line = arguments(queries=4, thresholds={"min_robust_miou": 0.1})
    assert command(*command_line, "--set", "scenarios.s.thresholds.min_robust_miou=0.99")[0] == 1
    assert "--set scenarios.s.thresholds.min_robust_miou=0.99" in segguard.Report.load("out").run.command


def test_python_and_the_command_line_have_the_same_options():
    keywords = list(inspect.signature(segguard.check).parameters)
    assert [*keywords, "dry_run"] == [parameter.name for parameter in cli.check.params]
    assert all(f"    {spec.name}: {spec.description}\n" in segguard.check.__doc__ for spec in OPTION_SPECS.values())
    with pytest.raises(TypeError, match="requires_verdict"):
        segguard.check("toy.pt", "policy.yaml", requires_verdict=False)
