"""Helper processes give the results of one process, and the main process replaces them when they cannot."""

import sys
from types import SimpleNamespace

import pytest
import torch

from segguard.engine import helper_processes
from segguard.engine.worker import Worker
from segguard.models.base import NetworkModel
from tests.support import toys


@pytest.fixture
def processed_rounds(monkeypatch):
    """The rounds that the main process runs itself."""
    names, process = set(), Worker.process_batch

    def record_round(worker, round_, batch, on_queries):
        names.update(str(round_) for _ in batch)
        process(worker, round_, batch, on_queries)

    monkeypatch.setattr(Worker, "process_batch", record_round)
    return names


def test_helpers_give_the_results_of_one_process(data, check, monkeypatch, processed_rounds):
    policy = toys.make_policy(data, ["noise", "weave"], queries=40)
    monkeypatch.setenv(helper_processes.COUNT_VARIABLE, "2")
    delegated = check(toys.VulnerableModel(), policy, deterministic=True)
    assert processed_rounds == {"clean", "s: noise"}
    monkeypatch.delenv(helper_processes.COUNT_VARIABLE)
    single_process = check(toys.VulnerableModel(), policy, deterministic=True)
    assert (
        toys.extract_metrics(delegated) == toys.extract_metrics(single_process)
        and delegated.run.total_queries == single_process.run.total_queries
    )


def test_results_of_a_model_that_differs_in_a_helper_are_discarded(data, check, monkeypatch, caplog):
    forward = toys.VulnerableModel.forward
    monkeypatch.setattr(toys.VulnerableModel, "forward", lambda model, images: forward(model, images * (images < 0.99)))
    policy = toys.make_policy(data, ["segpar"], sparsity=0.05, queries=10)
    expected = toys.extract_metrics(check(toys.VulnerableModel(), policy))
    monkeypatch.setenv(helper_processes.COUNT_VARIABLE, "1")
    assert toys.extract_metrics(check(toys.VulnerableModel(), policy)) == expected
    assert "continues in one process" in caplog.text


def test_the_main_process_replaces_a_helper_that_exits(data, check, monkeypatch, processed_rounds):
    monkeypatch.setenv(helper_processes.COUNT_VARIABLE, "2")
    popen = helper_processes.Popen
    monkeypatch.setattr(
        helper_processes, "Popen", lambda _, **options: popen([sys.executable, "-c", "exit(1)"], **options)
    )
    report = check(toys.VulnerableModel(), toys.make_policy(data, ["weave"], queries=40))
    assert "s: weave" in processed_rounds and report.scenarios["s"].attacks["weave"].queries == 40


@pytest.mark.parametrize("module_name", ["__main__", __name__])
def test_unpicklable_model_starts_no_helper(module_name, data, check, monkeypatch):
    model_class = type("ScriptModel", (toys.VulnerableModel,), {"__module__": module_name})
    monkeypatch.setattr(sys.modules["__main__"], "ScriptModel", model_class, raising=False)
    monkeypatch.setenv(helper_processes.COUNT_VARIABLE, "2")
    monkeypatch.setattr(helper_processes, "Popen", None)
    assert (
        check(model_class(), toys.make_policy(data, ["pixle"], queries=3)).scenarios["s"].attacks["pixle"].queries == 3
    )


@pytest.mark.parametrize(
    ("queries", "seconds", "free_gigabytes", "cpu_count", "expected"),
    [
        (200, 0.005, 80, 16, 4),
        (100, 0.005, 80, 16, 0),
        (200, 0.07, 80, 16, 2),
        (200, 0.005, 13, 16, 3),
        (200, 0.005, 80, 2, 0),
    ],
)
def test_helper_count_depends_on_work_and_resources(queries, seconds, free_gigabytes, cpu_count, expected, monkeypatch):
    attack = SimpleNamespace(is_search=True, batched=False)
    round_ = SimpleNamespace(key="0", queries=queries, planned=SimpleNamespace(attack=attack, cohort=False))
    reader = SimpleNamespace(dataset=SimpleNamespace(samples=[SimpleNamespace(key="0")] * 32))
    context = SimpleNamespace(reader=reader, rounds=[round_], store=SimpleNamespace(contains=lambda *_: False))
    monkeypatch.setattr(helper_processes, "_time_prediction", lambda *_: seconds)
    monkeypatch.setattr(helper_processes, "count_cpus", lambda: cpu_count)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gigabytes << 30, 80 << 30))
    model = NetworkModel.__new__(NetworkModel)
    assert helper_processes.choose_helper_count(context, model, torch.device("cuda")) == expected
    assert helper_processes.choose_helper_count(context, model, torch.device("cpu")) == 0
